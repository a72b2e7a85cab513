//! Tells the host's stalls, and its runs of launches, from the rest of its time.

use std::ops::Range;

use cuflow_format::Interval;
use cuflow_meaning::CallKind;
use cuflow_meaning::torch::{clears_gradients, is_fused_kernel};
use cuflow_timeline::DenseMap;

use super::events::{Call, Events, STALL, Work};
use super::gpu::median;
use super::hidden_waits::phases_in;
use super::label::{Labels, Pace, What};
use super::run_starts::{self, Replaced, RunStart};
use super::sleeps::is_at_work;
use crate::idle::stalls::Size;

/// A framework's own stalls, as an optimizer's pass over its parameters, grow with the launches around them. They come to
/// at most one part in this many of the other code between those.
const DISPATCH_STALLS_ONE_IN: i64 = 5;
/// A stall has most likely made the data of an upload that is among this many launches after it.
const LAUNCHES_BEFORE_UPLOAD: usize = 4;
/// If the usual code between launches is longer, the rest is the program's own work, and not its framework's.
const LONGEST_USUAL_DISPATCH: i64 = 25_000;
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
    /// The framework's usual code between two launches.
    pub dispatch: i64,
    is_compiled: bool,
}

impl Paces {
    pub fn new(events: &Events, labels: &Labels, steady: Option<Interval>) -> Self {
        let latest = |latest: &mut i64, end: i64| {
            *latest = end.max(*latest);
            Some(*latest)
        };
        let busy_until = events.work.iter().map(|work| work.time.end).scan(i64::MIN, latest).collect();
        Self { busy_until, steady, dispatch: usual_dispatch(events), is_compiled: is_compiled(events, labels) }
    }

    /// A stall lasts from a launch or a wait to the next, whatever other calls lie in it. A graph would replace the code
    /// from after the first launch of a run to its last, but for most stalls. A wait or one of `cuts` ends a run.
    /// If it `trains`, its steps have a backward pass.
    pub fn of_code(
        &self,
        events: &Events,
        labels: &Labels,
        own: &[usize],
        cuts: &[i64],
        trains: bool,
        is_between_steps: impl Fn(i64) -> bool,
    ) -> Code {
        let calls = || own.iter().map(|&call| &events.calls[call]);
        let code_in = |time: Interval, allocating: i64| {
            time.duration().saturating_sub(allocating).saturating_sub(events.pauses.within(time))
        };
        let pace_of = |time, code| if code >= STALL { Pace::Stall(self.size(events, time)) } else { Pace::Plain };
        let mut since = cuts.first().copied().or(calls().next().map(|call| call.time.start)).unwrap_or_default();
        let (mut paces, mut later_cuts, mut allocating) = (Vec::new(), cuts.iter().peekable(), 0i64);
        let (mut run, mut follows_launch, mut follows_cut) = (Run::default(), false, false);
        let mut starts = Vec::<RunStart>::new();
        for (at, call) in calls().enumerate() {
            follows_cut |= std::iter::from_fn(|| later_cuts.next_if(|&&cut| cut <= call.time.start)).count() > 0;
            if launches_or_waits(events, call) {
                let (time, launches) = (Interval::new(since, call.time.start), is_capturable(events, call));
                let (code, is_run) = (code_in(time, allocating), launches && follows_launch && !follows_cut);
                let mut pace = pace_of(time, code);
                let between = [paces.len().saturating_sub(1), at].map(|at| &events.calls[own[at]]);
                let unnamed = || unnamed(events, labels, between, time);
                let uploads = || uploads_soon(events, &own[at..]);
                if !is_run {
                    run.end(&mut paces);
                    if launches {
                        let code = if code >= STALL && uploads() { Vec::new() } else { unnamed() };
                        // torch.compile's own graphs, which its users will ask for, leave all the code around them.
                        let (stays, step) = (self.is_compiled || uploads(), later_cuts.len());
                        starts.push(RunStart { time, code, stays, step, launches: 1, dispatch: 0 });
                    }
                } else if pace == Pace::Plain {
                    (pace, run.dispatch) = (Pace::Dispatch, run.dispatch.saturating_add(code.max(0)));
                    if let Some(start) = starts.last_mut() {
                        (start.launches, start.dispatch) = (start.launches + 1, run.dispatch);
                    }
                } else if !uploads() && time.duration() - unnamed().iter().map(|it| it.duration()).sum::<i64>() < STALL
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
        Code {
            paces,
            last_pace,
            replaced: run_starts::replaced(&starts, &rest, cuts, self.dispatch, trains, is_between_steps),
        }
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

/// From one launch of a thread to its next, unless it waits between them.
fn usual_dispatch(events: &Events) -> i64 {
    let (mut launched, mut times) = (DenseMap::<i64, Option<i64>>::default(), Vec::new());
    for call in events.calls.iter().filter(|call| launches_or_waits(events, call)) {
        let end = is_capturable(events, call).then_some(call.time.end);
        let last_end = std::mem::replace(launched.entry_of_repeated(call.thread, || None), end);
        times.extend(last_end.filter(|_| end.is_some()).map(|last_end| call.time.start - last_end));
    }
    let usual = median(times);
    usual.unwrap_or(0).clamp(0, LONGEST_USUAL_DISPATCH)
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

fn launches_or_waits(events: &Events, call: &Call) -> bool {
    !call.work.is_empty() || call.kind == CallKind::GraphLaunch || waits(events, call)
}

fn is_capturable(events: &Events, call: &Call) -> bool {
    !call.work.is_empty() && call.kind != CallKind::GraphLaunch && !waits(events, call)
}
