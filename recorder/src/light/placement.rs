//! Lays untimed operations out between the timed ones.

use cuflow_format::Interval;

use super::pairs::{ENGINE_SWITCH, LATENCY, SHORTEST};

/// From one operation to the next, in nanoseconds.
const GAP: i64 = 1_000;
/// The same from one stream to another.
pub const HAND_OVER: i64 = 3_000;
/// Any estimate may be short by one part in this many.
const SLACK_ONE_IN: i64 = 4;

/// A moment by which a stream had done all the operations that are being laid out.
#[derive(Clone, Copy)]
pub struct Limit {
    pub time: i64,
    /// The last of them ended just then.
    pub is_tight: bool,
}

impl Limit {
    pub const NONE: Self = Self { time: i64::MAX / 2, is_tight: false };
}

/// A stream waits for something else.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hold {
    pub until: i64,
    pub is_measured: bool,
}

impl Hold {
    pub const UNKNOWN: Self = Self { until: 0, is_measured: false };
}

#[derive(Clone, Copy, Default)]
pub struct Untimed {
    pub launched: i64,
    pub hold: Option<Hold>,
    pub duration: i64,
    /// The longest that its like has taken.
    pub longest: i64,
    pub switches_engine: bool,
}

impl Untimed {
    /// From the end of the operation before it.
    fn gap(&self) -> i64 {
        GAP + if self.switches_engine { ENGINE_SWITCH } else { 0 }
    }
}

/// `free` is when the work before them ended. What the estimates miss `limit` by goes mostly to those that vary.
pub fn lay_out(operations: &[Untimed], free: i64, limit: Limit) -> Vec<Interval> {
    // The end of a wait may be only an estimate, so it leaves room for what follows it.
    let mut rest = operations.iter().map(|it| it.gap() + it.duration).sum::<i64>();
    let mut times = Vec::<Interval>::with_capacity(operations.len());
    // Those from here on run back to back, so only they decide when the last one ends.
    let mut run = 0;
    for (index, operation @ &Untimed { launched, hold, duration, .. }) in operations.iter().enumerate() {
        let queued = times.last().map_or(free, |last| last.end) + operation.gap();
        let released = |hold: Hold| (hold.until + HAND_OVER).min(limit.time - if hold.is_measured { 0 } else { rest });
        let ready = (launched + LATENCY).max(hold.map_or(0, released));
        run = if ready > queued { index } else { run };
        times.push(Interval::new(queued.max(ready), queued.max(ready) + duration));
        rest -= operation.gap() + duration;
    }
    let Some(first) = times.get(run).map(|first| first.start) else { return times };
    let is_tight = limit.is_tight && operations[run..].iter().all(|it| it.hold.is_none_or(|hold| hold.is_measured));
    let end = limit.time - GAP;
    let room = |it: &Untimed| (it.longest - it.duration).max(0) + it.duration / SLACK_ONE_IN + 1;
    let (missing, all_room) = (end - times[times.len() - 1].end, operations[run..].iter().map(room).sum::<i64>());
    // With more missing, something else held the stream up.
    if missing >= 0 && !(is_tight && missing <= all_room) {
        return times;
    }
    let mut free = first - operations[run].gap();
    for (time, operation) in times[run..].iter_mut().zip(&operations[run..]) {
        let (start, share) =
            (free + operation.gap(), (missing as f64 * room(operation) as f64 / all_room as f64) as i64);
        *time = Interval::new(start, start + (operation.duration + share).max(SHORTEST));
        free = time.end;
    }
    let scale = ((end - first) as f64 / (free - first) as f64).clamp(0.0, 1.0);
    let squeezed = |time: i64| first + ((time - first) as f64 * scale) as i64;
    times[run..].iter_mut().for_each(|time| *time = Interval::new(squeezed(time.start), squeezed(time.end)));
    // The limit may come sooner after a launch than the usual latency.
    for (time, Untimed { launched, .. }) in times.iter_mut().zip(operations) {
        let within = |time: i64| time.min(limit.time).max(*launched);
        *time = Interval::new(within(time.start), within(time.end));
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;

    fn durations(operations: &[(i64, i64)], time: i64, is_tight: bool) -> Vec<i64> {
        let steady = |&(launched, duration)| Untimed { launched, duration, longest: duration, ..Untimed::default() };
        let operations = Vec::from_iter(operations.iter().map(steady));
        lay_out(&operations, 0, Limit { time, is_tight }).iter().map(|time| time.duration() / 1000).collect()
    }

    #[test]
    fn missing_time_goes_to_the_operation_that_varies() {
        let operations =
            [100_000, 1_000_000].map(|longest| Untimed { duration: 100_000, longest, ..Untimed::default() });
        let times = lay_out(&operations, 0, Limit { time: 1_106_000, is_tight: true });
        assert_eq!(Vec::from_iter(times.iter().map(|time| time.duration() / 10_000)), [12, 97]);
    }

    #[test]
    fn a_move_to_another_engine_is_no_operations_time() {
        let operation = |switches_engine| Untimed { duration: 20_000, switches_engine, ..Untimed::default() };
        let times = lay_out(&[false, true, true].map(operation), 0, Limit { time: 74_400, is_tight: true });
        assert_eq!(times, [4_000, 28_700, 53_400].map(|start| Interval::new(start, start + 20_000)));
    }

    #[test]
    fn nothing_is_placed_after_a_limit_that_comes_soon_after_its_launch() {
        let operations =
            [10_000, 12_000].map(|launched| Untimed { launched, duration: 500, longest: 500, ..Untimed::default() });
        let times = lay_out(&operations, 0, Limit { time: 13_000, is_tight: false });
        assert_eq!(times, [Interval::at(13_000); 2]);
    }

    #[test]
    fn a_wait_gives_way_to_a_limit_and_takes_the_time_that_is_missing_unless_it_was_measured() {
        let placed = |time, is_measured| {
            let hold = Some(Hold { until: 497_000, is_measured });
            lay_out(
                &[Untimed { hold, duration: 100_000, longest: 200_000, ..Untimed::default() }],
                0,
                Limit { time, is_tight: true },
            )
        };
        assert_eq!(placed(651_000, false), [Interval::new(500_000, 600_000)]);
        assert_eq!(placed(651_000, true), [Interval::new(500_000, 650_000)]);
        assert_eq!(placed(401_000, false), [Interval::new(300_000, 400_000)]);
    }

    #[test]
    fn only_the_last_run_is_fitted_to_what_is_known() {
        let operations = [(0, 50_000), (996_000, 99_500), (999_000, 99_500)];
        assert_eq!(durations(&operations, 5_000_000, false), [50, 99, 99]);
        assert_eq!(durations(&operations, 1_101_000, false), [50, 49, 49]);
        assert_eq!(durations(&operations, 1_221_000, true), [50, 109, 109]);
        // Something else held the stream up.
        assert_eq!(durations(&operations, 5_000_000, true), [50, 99, 99]);
    }
}
