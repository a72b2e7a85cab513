//! Tells the host's stalls, and its runs of launches, from the rest of its time.

use std::ops::Range;

use cuflow_format::Interval;
use cuflow_meaning::CallKind;
use cuflow_meaning::torch::{clears_gradients, is_fused_kernel};

use super::events::{Call, Events, STALL, Work};
use super::hidden_waits::phases_in;
use super::label::{Labels, Pace, What};
use super::run_starts::{Replaced, RunStarts};
use super::sleeps::is_at_work;
use crate::idle::stalls::Size;

/// A framework's own stalls, as an optimizer's pass over its parameters, grow with the launches around them. They come to
/// at most one part in this many of the other code between those.
const DISPATCH_STALLS_ONE_IN: i64 = 5;
/// A stall has most likely made the data of an upload that is among this many launches after it.
const LAUNCHES_BEFORE_UPLOAD: usize = 4;
/// A model is compiled as a whole, and not just in a few operators, if over one operation in this many is Inductor's.
const FUSED_ONE_IN: usize = 5;

/// The code between a team's calls.
pub struct Code {
    /// Of that before each call, and of that after the last.
    pub paces: Vec<Pace>,
    pub last_pace: Pace,
    /// The parts of that before each run of launches that a graph takes with the run.
    pub replaced: Vec<Replaced>,
}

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

    /// A stall lasts from a launch or a wait to the next, whatever other calls lie in it. A graph would replace the code
    /// from after the first launch of a run to its last, but for most stalls. A wait or one of `cuts` ends a run.
    pub fn of_code(
        &self,
        events: &Events,
        labels: &Labels,
        own: &[usize],
        cuts: &[i64],
        training_steps: usize,
    ) -> Code {
        let calls = || own.iter().map(|&call| &events.calls[call]);
        let code_in = |time: Interval, allocating: i64| {
            time.duration().saturating_sub(allocating).saturating_sub(events.pauses.within(time))
        };
        let pace_of = |time, code| if code >= STALL { Pace::Stall(self.size(events, time)) } else { Pace::Plain };
        let mut since = cuts.first().copied().or(calls().next().map(|call| call.time.start)).unwrap_or_default();
        let (mut paces, mut later_cuts, mut allocating) = (Vec::new(), cuts.iter().peekable(), 0i64);
        let (mut run, mut follows_launch, mut follows_cut) = (Run::default(), false, false);
        let (mut starts, mut is_new_step) = (RunStarts::default(), false);
        for (at, call) in calls().enumerate() {
            follows_cut |= std::iter::from_fn(|| later_cuts.next_if(|&&cut| cut <= call.time.start)).count() > 0;
            if !call.work.is_empty() || call.kind == CallKind::GraphLaunch || waits(events, call) {
                let (time, launches) = (Interval::new(since, call.time.start), is_capturable(events, call));
                let (code, is_run) = (code_in(time, allocating), launches && follows_launch && !follows_cut);
                let mut pace = pace_of(time, code);
                let between = [paces.len().saturating_sub(1), at].map(|at| &events.calls[own[at]]);
                let unnamed = || unnamed(events, labels, between, time);
                let makes_data = || code >= STALL && uploads_soon(events, &own[at..]);
                is_new_step |= follows_cut;
                if !is_run {
                    run.end(&mut paces);
                    if launches && (makes_data() || events.work_of(call).any(Work::is_upload)) {
                        starts.add(time, Vec::new(), false);
                    } else if launches {
                        starts.add(time, unnamed(), std::mem::take(&mut is_new_step));
                    }
                } else if pace == Pace::Plain {
                    (pace, run.dispatch) = (Pace::Dispatch, run.dispatch.saturating_add(code));
                    starts.add_launch(code);
                } else if !makes_data()
                    && time.duration() - unnamed().iter().map(|it| it.duration()).sum::<i64>() < STALL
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
        let last_pace = pace_of(rest, code_in(rest, allocating));
        paces.resize(calls().len(), last_pace);
        let rest = calls().next_back().map_or(Vec::new(), |last| unnamed(events, labels, [last; 2], rest));
        Code { paces, last_pace, replaced: starts.replaced(&rest, cuts, training_steps, is_compiled(events, labels)) }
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

fn is_compiled(events: &Events, labels: &Labels) -> bool {
    let fused = Vec::from_iter(labels.kernels.iter().map(|(name, _)| is_fused_kernel(&name.short)));
    let is_fused = |work: &&Work| matches!(work.what, What::Kernel(index) if fused[index as usize]);
    events.work.iter().filter(is_fused).count() * FUSED_ONE_IN > events.work.len()
}

fn uploads_soon(events: &Events, calls: &[usize]) -> bool {
    calls.iter().flat_map(|&at| events.work_of(&events.calls[at])).take(LAUNCHES_BEFORE_UPLOAD).any(Work::is_upload)
}

/// The parts of the `time` between two calls in which no phase names work of the program's own.
fn unnamed(events: &Events, labels: &Labels, [last, next]: [&Call; 2], time: Interval) -> Vec<Interval> {
    let phase_at = |time| labels.phase_name(events.places.at(next.thread, next.thread, Interval::at(time)));
    let mut parts = phases_in(events, next.thread, time);
    parts.retain(|part| {
        !is_at_work(events, labels, [last, next], part.start) || phase_at(part.start).is_some_and(clears_gradients)
    });
    parts
}

fn waits(events: &Events, call: &Call) -> bool {
    call.kind.is_sync() || call.is_free || events.blocking_copy(call).is_some() || call.is_batch() || call.mpi.is_some()
}

pub fn is_capturable(events: &Events, call: &Call) -> bool {
    !call.work.is_empty() && call.kind != CallKind::GraphLaunch && !waits(events, call)
}
