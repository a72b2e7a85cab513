//! Tells the host's stalls, and its runs of launches, from the rest of its time.

use std::ops::Range;

use cuflow_format::Interval;
use cuflow_meaning::CallKind;

use super::events::{Call, Events, STALL, Work};
use super::hidden_waits::phases_in;
use super::label::{Labels, Pace};
use super::sleeps::is_at_work;
use crate::idle::stalls::Size;

/// A framework's own stalls, as an optimizer's pass over its parameters, grow with the launches around them. They come to
/// at most one part in this many of the other code between those.
const DISPATCH_STALLS_ONE_IN: i64 = 5;
/// A stall has most likely made the data of an upload that is among this many launches after it.
const LAUNCHES_BEFORE_UPLOAD: usize = 4;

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
    /// from after the first launch of a run to its last, but for most stalls. A wait or one of `cuts` ends a run.
    pub fn of_code(&self, events: &Events, labels: &Labels, own: &[usize], cuts: &[i64]) -> (Vec<Pace>, Pace) {
        let calls = || own.iter().map(|&call| &events.calls[call]);
        let code_in = |time: Interval, allocating: i64| {
            time.duration().saturating_sub(allocating).saturating_sub(events.pauses.within(time))
        };
        let pace_of = |time, code| if code >= STALL { Pace::Stall(self.size(events, time)) } else { Pace::Plain };
        let mut since = cuts.first().copied().or(calls().next().map(|call| call.time.start)).unwrap_or_default();
        let (mut paces, mut later_cuts, mut allocating) = (Vec::new(), cuts.iter().peekable(), 0i64);
        let (mut run, mut follows_launch, mut follows_cut) = (Run::default(), false, false);
        for (at, call) in calls().enumerate() {
            follows_cut |= std::iter::from_fn(|| later_cuts.next_if(|&&cut| cut <= call.time.start)).count() > 0;
            if !call.work.is_empty() || call.kind == CallKind::GraphLaunch || waits(events, call) {
                let (time, launches) = (Interval::new(since, call.time.start), is_capturable(events, call));
                let (code, is_run) = (code_in(time, allocating), launches && follows_launch && !follows_cut);
                let mut pace = pace_of(time, code);
                (!is_run).then(|| run.end(&mut paces));
                if is_run && pace == Pace::Plain {
                    (pace, run.dispatch) = (Pace::Dispatch, run.dispatch.saturating_add(code));
                } else if (is_run || launches && follows_cut)
                    && code >= STALL
                    && !is_own_work(events, labels, own, paces.len()..at + 1, time)
                {
                    run.stalls.push((code, paces.len()..at + 1));
                }
                paces.resize(at + 1, pace);
                (since, follows_launch, follows_cut, allocating) = (call.time.end, launches, false, 0);
            } else if call.kind == CallKind::Allocation {
                allocating = allocating.saturating_add(call.time.duration());
            }
        }
        run.end(&mut paces);
        let end = cuts.last().copied().max(calls().next_back().map(|call| call.time.end));
        let rest = Interval::new(since, end.unwrap_or(since));
        let last = pace_of(rest, code_in(rest, allocating));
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
            Pace::Stall(_) | Pace::DispatchStall(_) if call.work.is_empty() && !allocates => code,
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

/// Launches with no wait or cut between them.
#[derive(Default)]
struct Run {
    /// The code between them, without the stalls.
    dispatch: i64,
    /// The length of each, and the positions of its paces.
    stalls: Vec<(i64, Range<usize>)>,
}

impl Run {
    fn end(&mut self, paces: &mut [Pace]) {
        let mut allowed = std::mem::take(&mut self.dispatch) / DISPATCH_STALLS_ONE_IN;
        self.stalls.sort_by_key(|stall| stall.0);
        for (length, positions) in self.stalls.drain(..) {
            allowed = allowed.saturating_sub(length);
            if let (0.., Pace::Stall(size)) = (allowed, paces[positions.start]) {
                paces[positions].fill(Pace::DispatchStall(size));
            }
        }
    }
}

/// Whether the stall before some of `calls`, of which the last launches, makes data, or is long enough by phases
/// that hold no call.
fn is_own_work(events: &Events, labels: &Labels, calls: &[usize], stall: Range<usize>, time: Interval) -> bool {
    let call = |&at: &usize| &events.calls[at];
    let mut later = calls[stall.end - 1..].iter().flat_map(|at| events.work_of(call(at))).take(LAUNCHES_BEFORE_UPLOAD);
    let [last, next] = [stall.start.saturating_sub(1), stall.end - 1].map(|at| call(&calls[at]));
    let phases = phases_in(events, next.thread, time);
    let named = phases.iter().filter(|part| is_at_work(events, labels, [last, next], part.start));
    later.any(Work::is_upload) || named.map(|part| part.duration()).sum::<i64>() >= STALL
}

fn waits(events: &Events, call: &Call) -> bool {
    call.kind.is_sync() || call.is_free || events.blocking_copy(call).is_some() || call.is_batch() || call.mpi.is_some()
}

pub fn is_capturable(events: &Events, call: &Call) -> bool {
    !call.work.is_empty() && call.kind != CallKind::GraphLaunch && !waits(events, call)
}
