//! What a thread of the program did.

use crate::{Args, Correlation, Interval, Number, Symbol, Text};

choice! {
    Api {
        Runtime = 0,
        Driver = 1,
    }
}

event! {
    /// A call into CUDA.
    Call = 68, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        3 => thread: i64,
        /// It had not returned when recording ended, which is then its end.
        4 => open: bool,
        5 => args: Args,
        /// Without a version suffix such as `_v7000`.
        6 => name: Symbol,
        7 => api: Api,
        /// A `cudaError_t` or `CUresult`.
        8 => result: u32,
    }
}

choice! {
    RangeStyle {
        /// Push and pop: it nests within its thread and domain.
        Nested = 0,
        /// Start and end: it may overlap others, and end on another thread.
        Free = 1,
        /// A moment.
        Mark = 2,
        /// A CUPTI external correlation id, from the start of the first call that it tagged to the end of
        /// the last. It nests within its thread and kind. The payload is the id, and the category its kind.
        External = 3,
    }
}

event! {
    /// An NVTX range or mark.
    Range = 69, indexed by time {
        1 => time: Interval,
        /// Where it began.
        3 => thread: i64,
        /// It had not been closed when recording ended, which is then its end.
        4 => open: bool,
        5 => args: Args,
        6 => name: Text,
        7 => style: RangeStyle,
        /// Zero is the default domain. Domains and categories are named by [`crate::Label`].
        8 => domain: u32,
        9 => category: u32,
        10 => payload: Option<Number>,
        /// ARGB.
        11 => color: Option<u32>,
        /// Where it ended, if that was another thread; else zero.
        12 => end_thread: i64,
        /// Of an external id: how many of its kind are around it. Nested ones may have the very same times.
        13 => depth: u32,
    }
}
