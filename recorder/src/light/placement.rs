//! Puts timed operations on the host's clock, and lays the untimed ones out between them.

use cuflow_format::Interval;

/// From a call's start to that of its work on an idle GPU, and from one operation to the next, in nanoseconds.
const LATENCY: i64 = 4_000;
const GAP: i64 = 1_000;
/// By how much a pair of events reads long behind other work.
const PAIR_EXCESS: i64 = 2_200;
/// The least that a call takes to hand over its work.
const QUICK_CALL: i64 = 2_200;
/// From the call that records an event to the event, on an idle GPU.
const EVENT_LATENCY: i64 = 2_000;
/// A slow call adds up to this.
const LONGEST_LEAD: i64 = 20_000;
/// The clocks are known to about this.
const CLOCK_ERROR: i64 = 2_000;
/// A thread that took this long to record an event was held up. That matters if it is over one part in this many of the work.
const HOST_DELAY: i64 = 6_000;
const HOST_DELAY_ONE_IN: i64 = 10;
const SHORTEST: i64 = 500;
/// Any estimate may be short by one part in this many.
const SLACK_ONE_IN: i64 = 4;
/// Two clocks drift apart by at most one part in this many.
const DRIFT_ONE_IN: i64 = 10_000;

/// What the host's clock is ahead of a GPU's by.
#[derive(Default)]
pub struct ClockOffset {
    /// The least that it can be. It goes by the starts of calls, since a thread may be held up before their ends.
    least: Option<i64>,
    /// How much more it is by the end of the call that showed that.
    lead: i64,
    /// When it was last known closely.
    checked: i64,
}

impl ClockOffset {
    /// Returns an event's time on the host's clock. It came before it was `seen`, and on an idle stream as its `call` ended.
    pub fn host_time(&mut self, on_gpu: i64, call: Interval, seen: i64, was_idle: bool) -> i64 {
        let drift = if was_idle { (call.start - self.checked).max(0) / DRIFT_ONE_IN } else { 0 };
        self.checked = if was_idle { call.start } else { self.checked };
        let earliest = call.start + EVENT_LATENCY;
        let time = self.least.map_or(earliest, |least| earliest.max((on_gpu + least - drift).min(seen)));
        self.least = Some(time - on_gpu);
        if was_idle || time == earliest {
            self.lead = (call.end - time).clamp(0, LONGEST_LEAD);
        }
        time + self.lead
    }
}

/// An operation's own time, from the events around it, and whether it followed other work at once. `call` is from when the
/// first event had been asked for to the return of its own call, and the second had been at `closed`. None if the second
/// event waited for the host.
pub fn between_events(events: Interval, call: Interval, closed: i64, runs_in_call: bool) -> Option<(Interval, bool)> {
    // A kernel's call may load its code first, while other work may run during its call.
    let submitted = if runs_in_call { call.end.min(call.start + QUICK_CALL) } else { call.end };
    // An idle GPU waits for all of the call. That is known far better than how the two clocks stand.
    let idle = (submitted - if events.start < call.start + CLOCK_ERROR { call.start } else { events.start }).max(0);
    let (end, duration) = (events.end - PAIR_EXCESS / 2, (events.duration() - PAIR_EXCESS - idle).max(SHORTEST));
    let is_host_late = closed - call.end > HOST_DELAY.max(duration / HOST_DELAY_ONE_IN);
    let was_queued = events.start > submitted + LATENCY;
    (!is_host_late || events.end > closed + LATENCY).then_some((Interval::new(end - duration, end), was_queued))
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

    /// On an idle GPU, whose clock is taken to be `skew` off. The host takes `launch` for the call, and `record` for an event.
    fn measured(kernel: i64, launch: i64, record: i64, skew: i64) -> Option<i64> {
        let second = (launch + PAIR_EXCESS + kernel).max(launch + record);
        let (events, call) = (Interval::new(skew, skew + second), Interval::new(0, launch));
        between_events(events, call, launch + record, false).map(|(time, _)| time.duration())
    }

    #[test]
    fn the_hosts_delays_are_not_a_kernels_time() {
        for (launch, skew) in [(2_200, 0), (6_000, 1_500), (20_000, -8_000), (5_000_000, 0)] {
            let kernels = [1_000, 12_000, 255_000];
            assert_eq!(kernels.map(|kernel| measured(kernel, launch, 3_000, skew)), kernels.map(Some));
        }
        let held_up = [1_000, 40_000].map(|kernel| measured(kernel, 6_000, 12_000, 0));
        assert_eq!(held_up, [None, Some(40_000)]);
    }

    #[test]
    fn work_behind_other_work_or_within_its_call_keeps_its_time() {
        let measure = |start, end, returned, runs_in_call| {
            between_events(Interval::new(start, end), Interval::new(0, returned), returned + 8_000, runs_in_call)
                .map(|(time, was_queued)| (time.duration(), was_queued))
        };
        assert_eq!(measure(50_000, 64_200, 6_000, false), Some((12_000, true)));
        assert_eq!(measure(3_000, 20_200, 6_000, false), Some((12_000, false)));
        assert_eq!(measure(0, 1_008_000, 1_000_000, true), Some((1_003_600, false)));
    }

    #[test]
    fn slow_calls_and_late_returns_leave_the_clocks_as_they_stand() {
        let mut offset = ClockOffset::default();
        // The event's time and its call's, in microseconds.
        let mut error = |event: i64, start: i64, end: i64, was_idle| {
            let call = Interval::new(start * 1000, end * 1000);
            offset.host_time(event * 1000 - 77, call, i64::MAX / 2, was_idle) - event * 1000
        };
        assert_eq!(error(109, 100, 109, true), 0);
        assert_eq!(error(203, 200, 203, false), 0);
        assert_eq!(error(304, 300, 350, false), 0);
        assert_eq!(error(500, 400, 403, false), 0);
        assert_eq!(error(20_012, 20_000, 20_012, true), 0);
    }

    #[test]
    fn the_offset_follows_a_clock_that_drifts_either_way() {
        for rate in [0.99995, 1.00005] {
            let mut offset = ClockOffset::default();
            let mut error = |host: i64| {
                let call = Interval::new(host - EVENT_LATENCY, host);
                offset.host_time((host as f64 * rate) as i64, call, i64::MAX / 2, true) - host
            };
            assert!((1..1000).all(|tenth| error(tenth * 100_000_000).abs() < 10));
        }
    }
}
