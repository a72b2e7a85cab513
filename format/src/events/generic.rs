//! Events that mean nothing special to cuflow: other tools' operators, frames and counters, and CUPTI's overhead.

use crate::{Args, Correlation, Interval, Number, Text};

choice! {
    SpanStyle {
        /// It belongs on its track, nested if it can be.
        Complete = 0,
        /// It may overlap others without nesting. Spans with one category share a track.
        Async = 1,
        Instant = 2,
    }
}

event! {
    Span = 70, indexed by time and correlation {
        1 => time: Interval,
        /// The call that it belongs to, if any. A span is not a launch.
        2 => correlation: Option<Correlation>,
        /// A thread id, or a stream id if there is a `device`.
        3 => track: i64,
        /// It had not ended when the trace did, which is then its end.
        4 => open: bool,
        5 => args: Args,
        6 => name: Text,
        7 => style: SpanStyle,
        8 => category: Text,
        9 => device: Option<u32>,
    }
}

event! {
    /// One sample of a named series. Its time is a moment.
    Counter = 71, indexed by time {
        1 => time: Interval,
        6 => name: Text,
        7 => value: Option<Number>,
        8 => unit: Text,
        9 => device: Option<u32>,
    }
}

choice! {
    FlowStep {
        Start = 0,
        Through = 1,
        /// It ends in the slice around this moment.
        End = 2,
        /// It ends in the first slice of the track to start at or after this moment.
        EndAtNext = 3,
    }
}

event! {
    /// One point of an arrow that is not a launch, such as forward to backward. Its time is a moment.
    Flow = 72, indexed by time and id {
        1 => time: Interval,
        /// Shared by the points of one arrow, within a process. Unrelated to the ids of calls.
        2 => id: Option<Correlation>,
        /// A thread id, or a stream id if there is a `device`.
        3 => track: i64,
        6 => name: Text,
        7 => step: FlowStep,
        8 => category: Text,
        9 => device: Option<u32>,
    }
}
