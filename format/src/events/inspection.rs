//! What looking inside a kernel did to a process, and what replaying one found.

use crate::{Correlation, Interval, Memory, Symbol, Text};

event! {
    /// A stretch in which cuflow had the GPU to itself. A row is written as it begins, and another with its whole time.
    Inspection = 12 {
        1 => time: Interval,
        /// Of the launch, if it was for one. Every run of its kernel has this id, as has cuflow's own GPU work.
        2 => correlation: Option<Correlation>,
        /// In words for the user, such as `--replay`.
        3 => cause: Text,
    }
}

event! {
    /// A launch that was run several times from one checkpoint. Its time is a moment in its call.
    Replay = 80, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        6 => name: Symbol,
        /// They are the first kernels with this correlation and name. The very first is the program's own.
        7 => runs: u32,
        /// Those that left memory otherwise than the first.
        8 => differing_runs: u32,
        /// Of the program's memory.
        9 => checkpoint_bytes: u64,
        10 => save_ns: i64,
        /// The mean.
        11 => restore_ns: i64,
        /// This and the rest are of the first difference in the first run that differed, which counts from 1.
        12 => differing_run: u32,
        /// Of the allocation.
        13 => address: u64,
        14 => bytes: u64,
        15 => memory: Memory,
        /// Among the process's allocations, from 1. Zero for a variable.
        16 => allocation: u64,
        17 => allocated_at: i64,
        18 => variable: Text,
        19 => offset: u64,
        /// The byte that differs lies up to this much beyond `offset`.
        20 => uncertainty: u64,
    }
}

event! {
    /// A chosen launch that an instrument left alone, or gave up on. Its time is a moment in its call.
    Skipped = 81, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        6 => name: Symbol,
        /// The option that asked for the instrument, such as `--replay`.
        7 => instrument: Text,
        8 => reason: Text,
    }
}
