//! What a process is, what its things are called, and what it lost.

use crate::{Args, Interval, Symbol, Text};

event! {
    /// The process behind a [`crate::SourceId`].
    Process = 2 {
        1 => host: Text,
        2 => pid: i64,
        3 => rank: Option<u32>,
        4 => world_size: Option<u32>,
        /// Short, such as `python train.py`.
        5 => name: Text,
        /// The command line, quoted for a shell.
        6 => command: Text,
        7 => job: Text,
        8 => pod: Text,
        /// Processes with the same nonzero number read the same clock.
        9 => clock: u64,
        /// The tool that measured the events, such as `cuflow 0.1.0`.
        10 => producer: Text,
        11 => args: Args,
        /// A random number that all processes of one `cuflow record` share, or 0.
        12 => run: u64,
        /// The user asked for `command` to be kept whole, so exports show all of it too.
        13 => full_command: bool,
        /// The size of a page of its host. Zero if unknown.
        14 => page_bytes: u32,
        /// It was recorded with `--light`, so some of its GPU work has an [`ESTIMATE_ERROR`].
        15 => is_light: bool,
    }
}

event! {
    /// One moment on both the process's clock and the wall clock.
    Anchor = 3 {
        1 => time: i64,
        /// Nanoseconds since 1970, UTC.
        2 => wall: i64,
    }
}

event! {
    /// A kernel's name as the producer gave it, mangled or not, or a function's.
    SymbolName = 4 {
        1 => symbol: Symbol,
        2 => name: Text,
    }
}

/// The ids that an importer gives to threads that a file names instead of numbering. They differ from file to file.
pub const NAMED_THREADS: std::ops::Range<i64> = 1_000_000_000..1_000_000_000 + (1 << 20);

choice! {
    Subject {
        Unknown = 0,
        Thread = 1,
        /// The label's `parent` is the device, if known; streams are numbered within a process.
        Stream = 2,
        Context = 3,
        Device = 4,
        /// An NVTX domain.
        Domain = 5,
        /// An NVTX category. The label's `parent` is its domain.
        Category = 6,
    }
}

event! {
    /// A name that the program gave to something. A later label replaces an earlier one.
    Label = 5 {
        1 => subject: Subject,
        2 => id: i64,
        3 => parent: Option<u32>,
        4 => name: Text,
        /// When it was given, if that is known.
        5 => time: i64,
    }
}

event! {
    /// A GPU, numbered as its process sees it. Zero is unknown.
    Device = 6 {
        1 => id: u32,
        2 => name: Text,
        3 => uuid: Text,
        4 => memory_bytes: u64,
        5 => compute_major: u32,
        6 => compute_minor: u32,
        7 => multiprocessors: u32,
        8 => warp_size: u32,
        9 => warps_per_multiprocessor: u32,
        10 => blocks_per_multiprocessor: u32,
        11 => registers_per_multiprocessor: u32,
        12 => shared_bytes_per_multiprocessor: u32,
        13 => args: Args,
    }
}

event! {
    Context = 7 {
        1 => id: u32,
        2 => device: u32,
        /// The id of its null stream.
        3 => default_stream: Option<u32>,
    }
}

choice! {
    /// A kind that we do not know may be a kind of loss.
    NoteKind else Incomplete {
        /// Worth knowing; nothing was lost.
        Remark = 0,
        /// `count` events happened and are not in the file.
        Dropped = 1,
        /// Recording failed or stopped early, or the imported file was cut: an unknown number of events is missing.
        Incomplete = 2,
        /// `count` records were seen and left out, having no meaning here.
        Skipped = 3,
        /// Recording was off, on purpose, during `time`.
        Gap = 4,
        /// The process died without closing its file, and all that it had recorded was saved.
        Recovered = 5,
        /// CUPTI was attached, so GPU work was being watched for. The text gives the versions.
        Attached = 6,
        /// The process was alive at `time`, and its file had not been closed. It has no text.
        LastSeen = 7,
        /// For this time `--light` left all GPU work to CUPTI.
        Detail = 8,
        /// Where a GPU core dump found the warps that explain most.
        Warps = 9,
    }
}

event! {
    /// Loss is data. `text` says what happened, in words for the user.
    Note = 8 {
        1 => kind: NoteKind,
        2 => time: Interval,
        3 => count: u64,
        4 => text: Text,
    }
}

event! {
    /// One file of a rotated recording. A row is written as it opens, and another with its whole time as it closes.
    Segment = 9 {
        /// From 1.
        1 => number: u64,
        2 => time: Interval,
    }
}

/// The argument of GPU work that ran, but was not timed: the standard error of its estimated duration, in nanoseconds.
pub const ESTIMATE_ERROR: &str = "estimate error ns";
