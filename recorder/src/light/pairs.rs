//! Turns a pair of events into an operation's own time, on the host's clock.
//!
//! A pair is *exact* if the host had handed over all three before the GPU reached the first. Otherwise the GPU's wait for
//! the host has to be taken off, which leaves about a microsecond of doubt. So an idle stream is first *padded*.

use cuflow_format::Interval;

/// From a call's start to that of its work on an idle GPU, in nanoseconds.
pub const LATENCY: i64 = 4_000;
pub const SHORTEST: i64 = 500;
/// By how much an exact pair reads long.
pub const PAIR_EXCESS: i64 = 2_400;
pub const MEMSET_EXCESS: i64 = 1_150;
/// It also holds a stream's move to or from a copy engine, which takes from nothing to twice this.
pub const ENGINE_SWITCH: i64 = 3_700;
/// A stream that is this far behind the host needs no padding, and would lose the time of it.
const FAR_BEHIND: i64 = 100_000;
/// A call hands over a launch or an event in about this time, or more on a slow host or with cold caches.
const QUICK_CALL: i64 = 2_000;
const SLOW_CALL: i64 = 20_000;
/// The clocks are known to about this.
const CLOCK_ERROR: i64 = 2_000;
/// An event that comes this close to the end of its call most likely found the GPU idle.
const NEARLY_IDLE: i64 = 10_000;
/// A second event that comes this soon after its call was waited for.
const AT_ONCE: i64 = 500;
/// A second event that takes the host longer may hide the end of a short kernel.
const HOST_DELAY: i64 = PAIR_EXCESS + 1_000;
/// No delay matters to work that is this many times as long.
const HOST_DELAY_ONE_IN: i64 = 10;
/// Two clocks drift apart by at most one part in this many.
const DRIFT_ONE_IN: i64 = 10_000;
/// An event that is later than this on a stream that seems idle has more likely waited for another stream.
const MOST_DRIFT: i64 = 500_000;

/// What the first event of a pair came after.
#[derive(Clone, Copy, PartialEq)]
pub enum Ahead {
    Nothing,
    /// By the estimates of the stream's work.
    LikelyNothing,
    Padding,
    Unknown,
}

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
    pub fn host_time(&mut self, on_gpu: i64, call: Interval, seen: i64, ahead: Ahead) -> i64 {
        let was_idle = ahead == Ahead::Nothing;
        let drift_since = |then: &mut i64| (call.start - std::mem::replace(then, call.start)).max(0) / DRIFT_ONE_IN;
        let (earliest, drift) = (call.start + QUICK_CALL, if was_idle { drift_since(&mut self.checked) } else { 0 });
        let least = self.least.map_or(earliest, |least| earliest.max((on_gpu + least - drift).min(seen)));
        self.least = Some(least - on_gpu);
        let late = on_gpu + self.likely - call.end;
        let most_late = match ahead {
            Ahead::LikelyNothing => NEARLY_IDLE + MOST_DRIFT.min((call.start - self.corrected) / DRIFT_ONE_IN),
            Ahead::Padding => 0,
            _ => NEARLY_IDLE,
        };
        if was_idle || least == earliest {
            (self.likely, self.corrected) =
                (call.end.clamp(least - QUICK_CALL, least + SLOW_CALL) - on_gpu, call.start);
        } else if late.abs() < most_late {
            let drift = drift_since(&mut self.corrected);
            self.likely -= late.clamp(-drift, drift);
        }
        self.likely = self.likely.min(seen - on_gpu);
        on_gpu + self.likely
    }
}

/// How a call stands to its work.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Manner {
    /// It hands the work over as it returns, and may load its code first.
    #[default]
    Queues,
    /// The work may begin during it.
    Starts,
    /// It also waits for the work.
    Waits,
}

/// What the host knows of a pair.
#[derive(Clone, Copy, Default)]
pub struct Pair {
    /// The call that recorded the first event, with any padding.
    pub opening: Interval,
    /// The ends of the operation's own call, and of that which recorded the second.
    pub returned: i64,
    pub closed: i64,
    pub manner: Manner,
    /// By how much it reads long, with no switch.
    pub excess: i64,
    pub switches_engine: bool,
    pub is_padded: bool,
    /// Its call goes on for some microseconds after the work has begun.
    pub is_copy: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Measured {
    pub time: Interval,
    /// It followed other work at once.
    pub was_queued: bool,
    pub is_exact: bool,
    pub was_far_behind: bool,
    pub switches_engine: bool,
}

/// An operation's own time, from the events around it. None if the host's own delays may hide its start or its end.
pub fn between_events(events: Interval, pair: Pair) -> Option<Measured> {
    let Pair { opening, returned, closed, manner, switches_engine, is_padded, .. } = pair;
    let excess = pair.excess + if switches_engine { ENGINE_SWITCH } else { 0 };
    let submitted = if manner == Manner::Queues { returned } else { returned.min(opening.end + QUICK_CALL) };
    // An idle GPU waits for all of the call, which is known far better than how the clocks stand.
    let was_idle = events.start < opening.end + CLOCK_ERROR;
    let first = if was_idle { opening.end } else { events.start };
    let waited_for_host = first + events.duration() < closed + AT_ONCE;
    let second = if waited_for_host && manner == Manner::Waits { returned } else { first + events.duration() };
    let (end, duration) = (second - excess / 2, (second - first.max(submitted) - excess).max(SHORTEST));
    let matters = |delay: i64, usual: i64| delay > usual.max(duration / HOST_DELAY_ONE_IN);
    let may_hide_end = match manner {
        Manner::Queues if pair.is_copy => true,
        Manner::Queues => matters(closed - returned, HOST_DELAY) || matters(returned - opening.end, SLOW_CALL),
        Manner::Starts => matters(closed - returned, SLOW_CALL),
        Manner::Waits => false,
    };
    // A padded stream is not idle, so the thread was held up or the clocks have drifted.
    let is_hidden =
        was_idle && (is_padded || matters(opening.duration(), SLOW_CALL)) || waited_for_host && may_hide_end;
    (!is_hidden).then_some(Measured {
        time: Interval::new(end - duration, end),
        was_queued: !is_padded && first > submitted + LATENCY,
        is_exact: first >= closed,
        was_far_behind: first > closed + FAR_BEHIND,
        switches_engine,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXCESS: i64 = 2_500;

    /// The first event's call ends at zero.
    fn measured(events: [i64; 2], [opening, returned, record]: [i64; 3], manner: Manner) -> Option<i64> {
        let (opening, closed) = (Interval::new(-opening, 0), returned + record);
        let pair = Pair { opening, returned, closed, manner, excess: EXCESS, ..Pair::default() };
        between_events(Interval::new(events[0], events[1]), pair).map(|it| it.time.duration())
    }

    /// The clocks are taken to be `skew` off.
    fn on_idle_gpu(kernel: i64, launch: i64, record: i64, skew: i64) -> Option<i64> {
        let second = launch + record.max(EXCESS + kernel);
        measured([skew, skew + second], [record, launch, record], Manner::Queues)
    }

    #[test]
    fn the_hosts_delays_are_not_a_kernels_time() {
        for (launch, skew) in [(2_200, 0), (6_000, 1_500), (20_000, -8_000), (5_000_000, 0)] {
            let kernels = [1_000, 12_000, 255_000];
            assert_eq!(kernels.map(|kernel| on_idle_gpu(kernel, launch, 3_000, skew)), kernels.map(Some));
        }
        assert_eq!([1_000, 4_000].map(|kernel| on_idle_gpu(kernel, 6_000, 5_000, 0)), [None, Some(4_000)]);
    }

    #[test]
    fn a_thread_that_is_held_up_after_handing_something_over_measures_nothing() {
        assert_eq!(measured([-2_000_000, 11_500], [2_003_000, 6_000, 3_000], Manner::Queues), None);
        assert_eq!(measured([0, 2_003_000], [3_000, 2_000_000, 3_000], Manner::Queues), None);
        assert_eq!(measured([0, 2_020_000], [3_000, 20_000, 2_000_000], Manner::Starts), None);
    }

    #[test]
    fn a_copy_that_may_have_ended_within_its_call_measures_nothing() {
        let (opening, returned, closed) = (Interval::new(-3_000, 0), 15_000, 17_500);
        let pair = Pair { opening, returned, closed, excess: EXCESS, is_copy: true, ..Pair::default() };
        let measured = |end| between_events(Interval::new(0, end), pair).map(|it| it.time.duration());
        assert_eq!([closed, 60_000].map(measured), [None, Some(42_500)]);
    }

    #[test]
    fn work_behind_other_work_or_within_its_call_keeps_its_time() {
        assert_eq!(measured([50_000, 64_500], [30_000, 6_000, 8_000], Manner::Queues), Some(12_000));
        assert_eq!(measured([3_000, 20_500], [3_000, 6_000, 8_000], Manner::Queues), Some(12_000));
        assert_eq!(measured([0, 904_500], [3_000, 20_000, 8_000], Manner::Starts), Some(900_000));
        for record in [3_000, 8_000, 2_000_000] {
            assert_eq!(measured([0, 30_500 + record], [3_000, 30_500, record], Manner::Waits), Some(26_000));
        }
    }

    #[test]
    fn slow_calls_and_late_returns_leave_the_clocks_as_they_stand() {
        let mut offset = ClockOffset::default();
        // The event's time and its call's, in microseconds.
        let mut error = |event: i64, start: i64, end: i64, ahead| {
            let call = Interval::new(start * 1000, end * 1000);
            offset.host_time(event * 1000 - 77, call, i64::MAX / 2, ahead) - event * 1000
        };
        assert_eq!(error(109, 100, 109, Ahead::Nothing), 0);
        assert_eq!(error(203, 200, 203, Ahead::Unknown), 0);
        assert_eq!(error(304, 300, 350, Ahead::Unknown), 0);
        assert_eq!(error(500, 400, 403, Ahead::Unknown), 0);
        assert_eq!(error(20_012, 20_000, 20_012, Ahead::Nothing), 0);
        assert_eq!(error(20_101, 20_100, 20_101, Ahead::Unknown), 0);
        assert_eq!(error(90_008, 90_000, 90_002, Ahead::Padding), 0);
    }

    #[test]
    fn short_kernels_keep_their_time_while_the_clocks_drift_between_checks() {
        for rate in [0.99996, 1.00004] {
            let mut offset = ClockOffset::default();
            for sample in 0..1000 {
                let (start, record) = (sample * 14_000_000, 3_000 + sample * 7_919 % 6_000);
                let (opening, call) = (Interval::new(start, start + record), 4_000 + sample * 104_729 % 9_000);
                let on_gpu = (opening.end as f64 * rate) as i64;
                let ahead = if sample % 18 == 0 { Ahead::Nothing } else { Ahead::Unknown };
                let first = offset.host_time(on_gpu, opening, i64::MAX / 2, ahead);
                let events = Interval::new(first, first + call + EXCESS + 1_500);
                let returned = opening.end + call;
                let pair = Pair { opening, returned, closed: returned + 3_000, excess: EXCESS, ..Pair::default() };
                assert_eq!(between_events(events, pair).unwrap().time.duration(), 1_500);
            }
        }
    }

    #[test]
    fn the_offset_follows_a_clock_that_drifts_either_way() {
        for rate in [0.99995, 1.00005] {
            let mut offset = ClockOffset::default();
            let mut error = |host: i64| {
                let call = Interval::new(host - QUICK_CALL, host);
                offset.host_time((host as f64 * rate) as i64, call, i64::MAX / 2, Ahead::Nothing) - host
            };
            assert!((1..1000).all(|tenth| error(tenth * 100_000_000).abs() < 10));
        }
    }
}
