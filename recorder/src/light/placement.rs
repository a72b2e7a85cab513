//! Puts timed operations on the host's clock, and lays the untimed ones out between them.

use cuflow_format::Interval;

/// From a call's start to that of its work on an idle GPU, and from one operation to the next, in nanoseconds.
const LATENCY: i64 = 4_000;
const GAP: i64 = 1_000;
/// By how much a pair of events reads long: behind other work, and on an idle GPU.
const PAIR_EXCESS: i64 = 2_200;
const IDLE_PAIR_EXCESS: i64 = 4_400;
/// From the call that records an event to the event, on an idle GPU.
const EVENT_LATENCY: i64 = 2_000;
/// A thread that took this long to record an event was held up.
const HOST_DELAY: i64 = 20_000;
const SHORTEST: i64 = 500;
/// Any estimate may be short by one part in this many.
const SLACK_ONE_IN: i64 = 4;
/// Two clocks drift apart by at most one part in this many.
const DRIFT_ONE_IN: i64 = 10_000;

/// What the host's clock is ahead of a GPU's by.
#[derive(Default)]
pub struct ClockOffset {
    offset: Option<i64>,
    /// When it was last known closely.
    checked: i64,
}

impl ClockOffset {
    /// Returns an event's time on the host's clock. It came `between` being asked for and being seen, and on an idle stream
    /// at once.
    pub fn host_time(&mut self, on_gpu: i64, between: Interval, was_idle: bool) -> i64 {
        let recorded = between.start;
        let drift = if was_idle { (recorded - self.checked).max(0) / DRIFT_ONE_IN } else { 0 };
        self.checked = if was_idle { recorded } else { self.checked };
        let least = recorded + EVENT_LATENCY - on_gpu;
        on_gpu
            + *self
                .offset
                .insert(self.offset.map_or(least, |offset| least.max((offset - drift).min(between.end - on_gpu))))
    }
}

/// An operation's own time, from the events around it, and whether it followed other work at once. `recorded` spans the calls
/// that asked for them, and its own call returned at `returned`. None if the second event waited for the host.
pub fn between_events(
    events: Interval,
    recorded: Interval,
    returned: i64,
    runs_in_call: bool,
) -> Option<(Interval, bool)> {
    // A kernel's call may load its code first, while other work may run during its call.
    let submitted = if runs_in_call { recorded.start } else { returned };
    let was_queued = events.start > submitted + LATENCY;
    let excess = if was_queued { PAIR_EXCESS } else { IDLE_PAIR_EXCESS + (submitted - events.start - LATENCY).max(0) };
    let (end, is_host_late) = (events.end - PAIR_EXCESS / 2, recorded.end - returned > HOST_DELAY);
    let time = Interval::new(end - (events.duration() - excess).max(SHORTEST), end);
    (!is_host_late || events.end > recorded.end + LATENCY).then_some((time, was_queued))
}

/// A moment by which a stream had done all the operations that are being laid out.
#[derive(Clone, Copy)]
pub struct Limit {
    pub time: i64,
    /// The last of them ended just then.
    pub is_tight: bool,
}

#[derive(Clone, Copy)]
pub struct Untimed {
    pub launched: i64,
    pub duration: i64,
    /// The longest that its like has taken.
    pub longest: i64,
}

/// `free` is when the work before them ended. What the estimates miss `limit` by goes mostly to those that vary.
pub fn lay_out(operations: &[Untimed], free: i64, limit: Limit) -> Vec<Interval> {
    let mut times = Vec::<Interval>::with_capacity(operations.len());
    // Those from here on run back to back, so only they decide when the last one ends.
    let mut run = 0;
    for (index, &Untimed { launched, duration, .. }) in operations.iter().enumerate() {
        let queued = times.last().map_or(free, |last| last.end) + GAP;
        run = if launched + LATENCY > queued { index } else { run };
        let start = queued.max(launched + LATENCY);
        times.push(Interval::new(start, start + duration));
    }
    let Some(mut start) = times.get(run).map(|first| first.start) else { return times };
    let (first, end) = (start, limit.time - GAP);
    let room = |it: &Untimed| (it.longest - it.duration).max(0) + it.duration / SLACK_ONE_IN + 1;
    let (missing, all_room) = (end - times[times.len() - 1].end, operations[run..].iter().map(room).sum::<i64>());
    // With more missing, something else held the stream up.
    if missing >= 0 && !(limit.is_tight && missing <= all_room) {
        return times;
    }
    for (time, operation) in times[run..].iter_mut().zip(&operations[run..]) {
        let share = (missing as f64 * room(operation) as f64 / all_room as f64) as i64;
        *time = Interval::new(start, start + (operation.duration + share).max(SHORTEST));
        start = time.end + GAP;
    }
    let scale = ((end - first) as f64 / (start - GAP - first) as f64).clamp(0.0, 1.0);
    let squeezed = |time: i64| first + ((time - first) as f64 * scale) as i64;
    for (time, Untimed { launched, .. }) in times[run..].iter_mut().zip(&operations[run..]) {
        *time = Interval::new(squeezed(time.start).max(*launched), squeezed(time.end).max(*launched));
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;

    fn durations(operations: &[(i64, i64)], time: i64, is_tight: bool) -> Vec<i64> {
        let steady = |&(launched, duration)| Untimed { launched, duration, longest: duration };
        let operations = Vec::from_iter(operations.iter().map(steady));
        lay_out(&operations, 0, Limit { time, is_tight }).iter().map(|time| time.duration() / 1000).collect()
    }

    #[test]
    fn missing_time_goes_to_the_operation_that_varies() {
        let operations = [100_000, 1_000_000].map(|longest| Untimed { launched: 0, duration: 100_000, longest });
        let times = lay_out(&operations, 0, Limit { time: 1_106_000, is_tight: true });
        assert_eq!(Vec::from_iter(times.iter().map(|time| time.duration() / 10_000)), [12, 97]);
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

    #[test]
    fn the_hosts_delays_are_not_a_kernels_time() {
        let measure =
            |end, returned| between_events(Interval::new(0, end), Interval::new(0, 5_002_000), returned, false);
        let loaded_first = measure(5_012_400, 5_000_000).map(|(time, was_queued)| (time.duration(), was_queued));
        assert_eq!(loaded_first, Some((12_000, false)));
        assert_eq!(measure(5_003_000, 4_000), None);
    }

    #[test]
    fn the_offset_follows_a_clock_that_drifts_either_way() {
        for rate in [0.99995, 1.00005] {
            let mut offset = ClockOffset::default();
            let mut error = |host: i64| {
                offset.host_time((host as f64 * rate) as i64, Interval::new(host - EVENT_LATENCY, i64::MAX / 2), true)
                    - host
            };
            assert!((1..1000).all(|tenth| error(tenth * 100_000_000).abs() < 10));
        }
    }
}
