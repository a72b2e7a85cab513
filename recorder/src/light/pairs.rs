//! Turns a pair of events into an operation's own time, on the host's clock.

use cuflow_format::Interval;

/// From a call's start to that of its work on an idle GPU, in nanoseconds.
pub const LATENCY: i64 = 4_000;
pub const SHORTEST: i64 = 500;
/// By how much a pair of events reads long behind other work. It differs between kernels by about the next.
const PAIR_EXCESS: i64 = 2_500;
pub const PAIR_ERROR: i64 = 500;
/// A call hands over a launch or an event in about this time, or more on a slow host or with cold caches.
const QUICK_CALL: i64 = 2_000;
const SLOW_CALL: i64 = 20_000;
/// The clocks are known to about this.
const CLOCK_ERROR: i64 = 2_000;
/// An event that comes this close to the end of its call most likely found the GPU idle.
const NEARLY_IDLE: i64 = 10_000;
/// A second event that takes the host longer may hide the end of a short kernel, or of work that is this many times as long.
const HOST_DELAY: i64 = PAIR_EXCESS + 1_000;
const HOST_DELAY_ONE_IN: i64 = 10;
/// Two clocks drift apart by at most one part in this many.
const DRIFT_ONE_IN: i64 = 10_000;

/// What the host's clock is ahead of a GPU's by.
#[derive(Default)]
pub struct ClockOffset {
    /// It goes by the starts of calls, since a thread may be held up before their ends.
    least: Option<i64>,
    /// When a stream was last known to be idle.
    checked: i64,
    /// It goes by their ends, which is when an idle GPU gets an event.
    likely: i64,
    /// When that was last corrected.
    corrected: i64,
}

impl ClockOffset {
    /// Returns the time on the host's clock of an event that `call` recorded. It came before it was `seen`.
    pub fn host_time(&mut self, on_gpu: i64, call: Interval, seen: i64, was_idle: bool) -> i64 {
        let drift_since = |then: &mut i64| (call.start - std::mem::replace(then, call.start)).max(0) / DRIFT_ONE_IN;
        let (earliest, drift) = (call.start + QUICK_CALL, if was_idle { drift_since(&mut self.checked) } else { 0 });
        let least = self.least.map_or(earliest, |least| earliest.max((on_gpu + least - drift).min(seen)));
        self.least = Some(least - on_gpu);
        let late = on_gpu + self.likely - call.end;
        if was_idle || least == earliest {
            (self.likely, self.corrected) =
                (call.end.clamp(least - QUICK_CALL, least + SLOW_CALL) - on_gpu, call.start);
        } else if late.abs() < NEARLY_IDLE {
            let drift = drift_since(&mut self.corrected);
            self.likely -= late.clamp(-drift, drift);
        }
        self.likely = self.likely.min(seen - on_gpu);
        on_gpu + self.likely
    }
}

/// An operation's own time, from the events around it, and whether it followed other work at once. `call` is from when the
/// first event had been recorded to the return of its own call, and the second had been at `closed`. None if the second
/// event waited for the host.
pub fn between_events(events: Interval, call: Interval, closed: i64, runs_in_call: bool) -> Option<(Interval, bool)> {
    // A kernel's call may load its code first, while other work may run during its call.
    let submitted = if runs_in_call { call.end.min(call.start + QUICK_CALL) } else { call.end };
    // An idle GPU waits for all of the call, which is known far better than how the clocks stand.
    let start = if events.start < call.start + CLOCK_ERROR { call.start } else { events.start };
    let second = start + events.duration();
    let (end, duration) = (second - PAIR_EXCESS / 2, (second - start.max(submitted) - PAIR_EXCESS).max(SHORTEST));
    let is_hidden = closed - call.end > HOST_DELAY.max(duration / HOST_DELAY_ONE_IN) && second < closed + PAIR_ERROR;
    (!is_hidden).then_some((Interval::new(end - duration, end), start > submitted + LATENCY))
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let held_up = [1_000, 4_000].map(|kernel| measured(kernel, 6_000, 5_000, 0));
        assert_eq!(held_up, [None, Some(4_000)]);
    }

    #[test]
    fn work_behind_other_work_or_within_its_call_keeps_its_time() {
        let measure = |start, end, returned, runs_in_call| {
            between_events(Interval::new(start, end), Interval::new(0, returned), returned + 8_000, runs_in_call)
                .map(|(time, was_queued)| (time.duration(), was_queued))
        };
        assert_eq!(measure(50_000, 64_500, 6_000, false), Some((12_000, true)));
        assert_eq!(measure(3_000, 20_500, 6_000, false), Some((12_000, false)));
        assert_eq!(measure(0, 1_008_000, 1_000_000, true), Some((1_003_500, false)));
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
        assert_eq!(error(20_101, 20_100, 20_101, false), 0);
    }

    #[test]
    fn short_kernels_keep_their_time_while_the_clocks_drift_between_checks() {
        for rate in [0.99996, 1.00004] {
            let mut offset = ClockOffset::default();
            for sample in 0..1000 {
                let (start, record) = (sample * 14_000_000, 3_000 + sample * 7_919 % 6_000);
                let (opening, call) = (Interval::new(start, start + record), 4_000 + sample * 104_729 % 9_000);
                let on_gpu = (opening.end as f64 * rate) as i64;
                let first = offset.host_time(on_gpu, opening, i64::MAX / 2, sample % 18 == 0);
                let events = Interval::new(first, first + call + PAIR_EXCESS + 1_500);
                let call = Interval::new(opening.end, opening.end + call);
                assert_eq!(between_events(events, call, call.end + 3_000, false).unwrap().0.duration(), 1_500);
            }
        }
    }

    #[test]
    fn the_offset_follows_a_clock_that_drifts_either_way() {
        for rate in [0.99995, 1.00005] {
            let mut offset = ClockOffset::default();
            let mut error = |host: i64| {
                let call = Interval::new(host - QUICK_CALL, host);
                offset.host_time((host as f64 * rate) as i64, call, i64::MAX / 2, true) - host
            };
            assert!((1..1000).all(|tenth| error(tenth * 100_000_000).abs() < 10));
        }
    }
}
