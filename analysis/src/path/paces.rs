//! Tells the host's stalls, and its runs of launches, from the rest of its time.

use cuflow_format::Interval;
use cuflow_meaning::CallKind;

use super::events::{Call, Events, STALL};
use super::label::Pace;
use crate::idle::stalls::Size;

pub struct Paces {
    /// For each of [`Events::work`], when it and all that started before it had ended.
    busy_until: Vec<i64>,
    steady: Option<Interval>,
}

impl Paces {
    pub fn new(events: &Events, steady: Option<Interval>) -> Self {
        let latest = |latest: &mut i64, end: i64| {
            *latest = end.max(*latest);
            Some(*latest)
        };
        let busy_until = events.work.iter().map(|work| work.time.end).scan(i64::MIN, latest).collect();
        Self { busy_until, steady }
    }

    /// The pace of the code before each of `calls`, and of that after the last.
    ///
    /// A stall lasts from a launch or a wait to the next, whatever other calls lie in it. A graph would replace the code
    /// from after the first launch of a run to its last. A wait, a stall or one of `cuts` ends a run.
    pub fn of_code(&self, events: &Events, calls: &[usize], cuts: &[i64]) -> (Vec<Pace>, Pace) {
        let calls = || calls.iter().map(|&call| &events.calls[call]);
        let pace_of = |time: Interval, allocating: i64| match time
            .duration()
            .saturating_sub(allocating)
            .saturating_sub(events.pauses.within(time))
        {
            STALL.. => Pace::Stall(self.size(events, time)),
            _ => Pace::Plain,
        };
        let mut since = cuts.first().copied().or(calls().next().map(|call| call.time.start)).unwrap_or_default();
        let (mut paces, mut later_cuts, mut is_run, mut allocating) = (Vec::new(), cuts.iter().peekable(), false, 0i64);
        for (at, call) in calls().enumerate() {
            is_run &= std::iter::from_fn(|| later_cuts.next_if(|&&cut| cut <= call.time.start)).count() == 0;
            if !call.work.is_empty() || call.kind == CallKind::GraphLaunch || waits(events, call) {
                let (pace, launches) =
                    (pace_of(Interval::new(since, call.time.start), allocating), is_capturable(events, call));
                paces.resize(at + 1, if is_run && launches && pace == Pace::Plain { Pace::Dispatch } else { pace });
                (since, is_run, allocating) = (call.time.end, launches, 0);
            } else if call.kind == CallKind::Allocation {
                allocating = allocating.saturating_add(call.time.duration());
            }
        }
        let end = cuts.last().copied().max(calls().next_back().map(|call| call.time.end));
        let last = pace_of(Interval::new(since, end.unwrap_or(since)), allocating);
        paces.resize(calls().len(), last);
        (paces, last)
    }

    /// `code` is the pace of the code before it.
    pub fn of_call(&self, events: &Events, call: &Call, code: Pace) -> Pace {
        let (is_long, allocates) = (call.time.duration() >= STALL, call.kind == CallKind::Allocation);
        match code {
            _ if events.blocking_copy(call).is_some_and(|(_, copy)| copy.is_large()) => Pace::Copying,
            _ if is_long && allocates => Pace::SlowAllocation(self.size(events, call.time)),
            _ if waits(events, call) => Pace::Plain,
            Pace::Stall(_) if call.work.is_empty() && !allocates => code,
            _ if is_long => Pace::Stall(self.size(events, call.time)),
            Pace::Dispatch => code,
            _ => Pace::Plain,
        }
    }

    /// By the part of `time` in which the GPU had run out of work, as findings measure it.
    #[cold]
    fn size(&self, events: &Events, time: Interval) -> Size {
        if self.steady.is_some_and(|steady| !(steady.start..=steady.end).contains(&time.start.midpoint(time.end))) {
            return Size::UNSTEADY;
        }
        let started = &events.work[..events.work.partition_point(|work| work.time.start < time.end)];
        // A slow launch's own work may start before the call returns.
        let last = started.iter().rposition(|work| work.issued < time.start);
        let idle = Interval::new(last.map_or(time.start, |last| self.busy_until[last].max(time.start)), time.end);
        Size::of(idle.duration().saturating_sub(events.pauses.within(idle)))
    }
}

fn waits(events: &Events, call: &Call) -> bool {
    call.kind.is_sync() || call.is_free || events.blocking_copy(call).is_some() || call.is_batch() || call.mpi.is_some()
}

pub fn is_capturable(events: &Events, call: &Call) -> bool {
    !call.work.is_empty() && call.kind != CallKind::GraphLaunch && !waits(events, call)
}
