//! Tells why each launch has no work, and which of those causes are a loss.

use cuflow_format::{Event, Interval, Memcpy, Span};
use cuflow_meaning::CallKind;
use rayon::prelude::*;

use super::evidence::{Evidence, Launch};
use super::{Detector, LONGEST_EDGE, MissingWork, WRITTEN_WITHIN, runs_kernels};
use crate::catalog::ChunkEntry;

/// With no wait to show that they ran, fewer launches may simply be behind one long kernel.
const MANY_OVERDUE: u64 = 8;
/// A few copies may have no bytes, or go from host to host.
const MANY_COPIES: u64 = 8;

/// Why a launch has no work.
#[derive(Clone, Copy)]
enum Cause {
    Captured,
    Edge,
    /// No kernel came after it, and it may have been queued when tracing stopped.
    Queued,
    /// A later wait for the whole device, or an exit, shows that it had run.
    Lost,
    /// Some stream was waited for, but maybe not the launch's own. Or the launch was of a graph, which may be empty.
    ProbablyLost,
    /// The work is later than that of any other launch. Or it had run, but so near the end that a skewed clock may have
    /// cut it off.
    Overdue,
    /// A graph may be empty, or hold only host nodes and events.
    GraphAmongKernels,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// The count and the first start of the selected launches, by [`Cause`].
    by_cause: [(u64, Option<i64>); 7],
    /// Work that was due is missing after the last kernel.
    has_stopped: bool,
    /// Copy calls whose work, if they had any, should be in the trace.
    copies: u64,
}

impl Tally {
    fn merge(self, other: Self) -> Self {
        let (a, b) = (self.by_cause, other.by_cause);
        Self {
            by_cause: std::array::from_fn(|at| (a[at].0 + b[at].0, a[at].1.into_iter().chain(b[at].1).min())),
            has_stopped: self.has_stopped || other.has_stopped,
            copies: self.copies + other.copies,
        }
    }

    fn add(&mut self, cause: Cause, start: i64, is_after_kernels: bool) {
        let (count, first) = &mut self.by_cause[cause as usize];
        (*count, *first) = (*count + 1, Some(first.map_or(start, |first| first.min(start))));
        self.has_stopped |= is_after_kernels && !matches!(cause, Cause::Captured | Cause::Edge | Cause::Queued);
    }

    fn count(&self, cause: Cause) -> u64 {
        self.by_cause[cause as usize].0
    }
}

#[derive(Default)]
pub(super) struct Counted {
    pub missing: MissingWork,
    pub captured: u64,
}

impl<'t> Detector<'t> {
    /// Reads the chunks once for evidence, and then reads again those with a launch that lacks work, so that no launch
    /// is kept in memory.
    pub(super) fn count(&self, chunks: &[&'t ChunkEntry]) -> Counted {
        self.judge(chunks.par_iter().map(|entry| self.read(entry).0).reduce(Evidence::default, Evidence::merge))
    }

    pub(super) fn judge(&self, mut evidence: Evidence<'t>) -> Counted {
        if evidence.chunks.is_empty() || self.has_kernels_as_ranges() {
            return Counted::default();
        }
        evidence.graph_calls.sort_by_key(|&(time, _)| time);
        let captures = self.captures(&evidence.graph_calls);
        let is_stuck = self.is_recording && self.timeline.ends_stuck(self.process);
        let tally_of = |entry: &&'t ChunkEntry| {
            let is_selected = |launch: &Launch| self.filter.holds_call("", self.process.to_timeline(launch.time));
            let mut tally = Tally::default();
            for launch in self.read(entry).1.into_iter().filter(is_selected) {
                let cause = self.cause(launch, &evidence, &captures, is_stuck);
                if launch.kind.is_copy() {
                    tally.copies += u64::from(matches!(cause, Cause::Lost | Cause::ProbablyLost | Cause::Overdue));
                } else {
                    tally.add(cause, launch.time.start, self.is_after_kernels(launch));
                }
            }
            tally
        };
        let tally = evidence.chunks.par_iter().map(tally_of).reduce(Tally::default, Tally::merge);

        let losses = Vec::from_iter(self.losses(&tally, &evidence).map(|cause| tally.by_cause[cause as usize]));
        let lost = losses.iter().map(|(count, _)| count).sum::<u64>();
        let first = losses.iter().filter_map(|&(_, first)| first).min();
        let first_lost = first.map_or(0, |first| self.process.to_timeline(Interval::at(first)).start);
        let captured = tally.count(Cause::Captured);
        let explained = tally.by_cause.iter().map(|(count, _)| count).sum::<u64>() - captured - lost;
        let lost_copies = if self.lacks_copies(&tally, &evidence) { tally.copies } else { 0 };
        Counted {
            missing: MissingWork {
                lost: lost + lost_copies,
                lost_copies,
                first_lost,
                has_kernels: self.last_kernel.is_some(),
                explained,
            },
            captured,
        }
    }

    /// No trace says what a call copied, and some calls copy nothing. So a loss shows only if most copy calls have no
    /// work.
    fn lacks_copies(&self, tally: &Tally, evidence: &Evidence) -> bool {
        tally.copies >= MANY_COPIES.max(evidence.copies + 1)
            && !self.process.totals(|kind| kind == Memcpy::KIND).lacks_ids
    }

    fn is_after_kernels(&self, launch: Launch) -> bool {
        self.last_kernel.is_none_or(|(id, _)| id < launch.id)
    }

    fn cause(&self, launch: Launch, evidence: &Evidence, captures: &[Interval], is_stuck: bool) -> Cause {
        let Interval { start, end } = launch.time;
        if captures.get(captures.partition_point(|it| it.end < start)).is_some_and(|it| it.start <= start) {
            return Cause::Captured;
        }
        let index = self.window_at(start);
        let (window, waits) = (self.windows[index], evidence.waits.get(&index).copied().unwrap_or_default());
        let length = window.end.saturating_sub(window.start).max(0);
        let is_after_kernels = self.is_after_kernels(launch);
        // When its work would have begun, at the earliest.
        let due = self.last_kernel.filter(|_| is_after_kernels).map_or(end, |(_, last_end)| last_end.max(end));
        let edge = (length / 20).min(LONGEST_EDGE);
        let is_at_edge = due.saturating_add(edge) >= window.end || start < window.start.saturating_add(edge);
        let is_waited_for = waits.device >= Some(end)
            || launch.kind == CallKind::BlockingCopy && end <= self.settled
            || self.has_exited && !is_stuck && index + 1 == self.windows.len();
        let patience = if self.is_recording { WRITTEN_WITHIN } else { (length / 5).min(WRITTEN_WITHIN) };
        let deadline = due.max(end.saturating_add(evidence.longest_delay)).saturating_add(patience);
        let not_due = if is_after_kernels && !is_stuck && end <= self.settled { Cause::Queued } else { Cause::Edge };
        let is_overdue = deadline < window.end && !self.is_lag_unknown;
        let is_graph = launch.kind == CallKind::GraphLaunch;
        let cause = match () {
            () if start <= self.kept_from => return Cause::Edge,
            () if is_at_edge && self.last_kernel.is_some() => match waits.device >= Some(end) && is_after_kernels {
                true => Cause::Overdue,
                false => return not_due,
            },
            () if is_waited_for => Cause::Lost,
            () if is_stuck => return not_due,
            () if is_after_kernels && waits.stream >= Some(due) => Cause::ProbablyLost,
            () if is_overdue && waits.stream >= Some(end) => Cause::ProbablyLost,
            // Records are lost a buffer at a time. A lone launch may be on a stream that is blocked.
            () if is_overdue && !launch.is_isolated => Cause::Overdue,
            () => return not_due,
        };
        match cause {
            // The kernels in a conditional node have no id, so for a graph only time tells.
            _ if is_graph && self.last_kernel.is_some_and(|(_, last_end)| start < last_end) => Cause::GraphAmongKernels,
            Cause::Lost if is_graph => Cause::ProbablyLost,
            _ => cause,
        }
    }

    /// The causes that count as loss, given how many launches have each.
    fn losses(&self, tally: &Tally, evidence: &Evidence) -> impl Iterator<Item = Cause> {
        let [sure, probable, overdue, graphs] =
            [Cause::Lost, Cause::ProbablyLost, Cause::Overdue, Cause::GraphAmongKernels].map(|it| tally.count(it));
        // A few launches may be on a stream that nothing waited for, or be replays of an empty graph.
        let few = if self.last_kernel.is_some() { 2 } else { 0 };
        let is_loss = sure > 0 || probable > few || probable + overdue >= MANY_OVERDUE.max(evidence.launches / 100 + 1);
        // CUPTI can give a replay's kernels no id, or that of another call.
        let kernels = self.process.chunks_of(runs_kernels);
        let unmatched =
            kernels.map(|entry| u64::from(entry.header.rows)).sum::<u64>().saturating_sub(evidence.operations);
        let lacks_graphs = graphs > (evidence.graph_launches / 2).max(2).max(unmatched);
        let causes = [Cause::Lost, Cause::ProbablyLost, Cause::Overdue].into_iter().filter(move |_| is_loss);
        let queued = (tally.has_stopped && (is_loss || lacks_graphs)).then_some(Cause::Queued);
        causes.chain(lacks_graphs.then_some(Cause::GraphAmongKernels)).chain(queued)
    }

    /// When some stream was being captured, in order. Any thread can launch into such a stream, and that runs nothing.
    fn captures(&self, calls: &[(i64, CallKind)]) -> Vec<Interval> {
        // torch.profiler does not record the driver's captures, so only what follows them shows.
        let sees_captures = self.is_recording || calls.iter().any(|&(_, kind)| kind != CallKind::Instantiate);
        let mut captures = Vec::<Interval>::new();
        for calls in calls.chunk_by(|a, b| self.window_at(a.0) == self.window_at(b.0)) {
            let (window, mut depth) = (self.windows[self.window_at(calls[0].0)], 0);
            let first = captures.len();
            for &(time, kind) in calls.iter().filter(|call| call.1 != CallKind::Instantiate || !sees_captures) {
                if kind == CallKind::BeginCapture {
                    captures.extend((depth == 0).then_some(Interval::new(time, window.end)));
                    depth += 1;
                } else if depth == 0 {
                    // The capture began before the window did.
                    captures.truncate(first);
                    captures.push(Interval::new(window.start, time));
                } else {
                    depth -= 1;
                    captures.last_mut().filter(|_| depth == 0).into_iter().for_each(|capture| capture.end = time);
                }
            }
        }
        captures
    }

    /// With CUPTI's range profiler, torch.profiler writes kernels as ranges that have no id.
    fn has_kernels_as_ranges(&self) -> bool {
        let spans = self.process.chunks_of(|kind| kind == Span::KIND);
        self.last_kernel.is_none()
            && (spans.filter_map(|entry| self.timeline.decoded(entry)))
                .any(|chunk| chunk.rows().any(|row| chunk.category(row) == "cuda_profiler_range"))
    }
}
