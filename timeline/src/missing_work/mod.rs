//! Finds launches that succeeded and whose GPU work is not in the trace, although it should be.
//!
//! Healthy traces have launches with no work too: those captured into a graph, and those still queued when tracing
//! stopped. So work counts as missing only if a wait or an exit shows that it had run, or if it is long overdue.
//! Times are on the process's own clock.

mod causes;
mod evidence;

use std::sync::{Mutex, OnceLock, PoisonError};

use cuflow_format::{Call, Correlation, Event, GraphRun, Health, Interval, Kernel, Kind, NoteKind};
use rayon::prelude::*;

use self::evidence::Evidence;
use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;
use crate::select::filter::ProcessFilter;
use crate::{CountsByProcess, Process, Timeline, View};

const MILLISECOND: i64 = 1_000_000;
/// The recorder has written finished work within this time.
const WRITTEN_WITHIN: i64 = 2000 * MILLISECOND;
/// Profilers cut by time, and the GPU's clock is not quite the host's. An edge is this long, or a twentieth of a
/// window.
const LONGEST_EDGE: i64 = 100 * MILLISECOND;
/// Chunks of calls that are read on each side of a selection, for the captures and waits that reach into it.
const CHUNKS_AROUND: usize = 4;
/// A quick search reads this many chunks of calls spread over a long process, and its last few.
const CHUNKS_SAMPLED: usize = 16;
/// The most chunks that are sampled over all processes.
const ALL_CHUNKS_SAMPLED: usize = 128;

/// The selected launches of one process that have no GPU work, leaving out those captured into a graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MissingWork {
    /// Launches whose work should be in the trace.
    pub lost: u64,
    /// How many of those are copies.
    pub lost_copies: u64,
    /// The time of the first lost kernel or graph launch, in timeline time.
    pub first_lost: i64,
    /// False if no kernel or graph replay of the process was recorded at all.
    pub has_kernels: bool,
    /// Launches whose work may lie beyond an edge of the trace, or that may have run nothing.
    pub explained: u64,
}

impl View<'_> {
    /// Reads every selected chunk once, and so also finds all damage in them. Both lists follow [`View::processes`].
    /// `progress` is told of rows as they are read.
    pub fn check(&self, progress: &(dyn Fn(u64) + Sync)) -> (CountsByProcess, Vec<MissingWork>) {
        let of_process = |(filter, detector): (&ProcessFilter, Option<Detector>)| {
            let Some(detector) = detector else {
                return (self.count_process(filter, progress, &|_| {}), MissingWork::default());
            };
            let mut unread =
                foldhash::HashMap::from_iter(detector.selected_calls().into_iter().map(|it| (it.first_row, it)));
            let evidence = Mutex::new(Evidence::default());
            let read = |entry| {
                let (more, mut all) = (detector.read(entry).0, evidence.lock().unwrap_or_else(PoisonError::into_inner));
                *all = std::mem::take(&mut *all).merge(more);
            };
            let counts = self
                .count_process(filter, progress, &|it| unread.get(&it.first_row).copied().into_iter().for_each(read));
            self.chunks(filter).for_each(|entry| _ = unread.remove(&entry.first_row));
            unread.into_values().for_each(read);
            (counts, detector.judge(evidence.into_inner().unwrap_or_else(PoisonError::into_inner)).missing)
        };
        self.filters.par_iter().zip(self.detectors()).map(of_process).unzip()
    }

    /// A long process is read in full only if a sample of it is suspect. So a short hole can be missed.
    pub fn quick_missing_work(&self) -> Vec<MissingWork> {
        let sampled = (ALL_CHUNKS_SAMPLED / self.filters.len().max(1)).clamp(2, CHUNKS_SAMPLED);
        let count = |detector: Detector| {
            let chunks = detector.selected_calls();
            if chunks.len() > 2 * (sampled + CHUNKS_AROUND) {
                let (spread, last) = chunks.split_at(chunks.len() - CHUNKS_AROUND);
                let step = spread.len() / sampled;
                let sample =
                    detector.count(&Vec::from_iter(spread[step / 2..].iter().step_by(step).chain(last).copied()));
                // A sample cannot tell where a capture ends.
                if sample.missing.lost == 0 && sample.captured == 0 {
                    return MissingWork::default();
                }
            }
            detector.count(&chunks).missing
        };
        self.detectors().into_par_iter().map(|detector| detector.map(count).unwrap_or_default()).collect()
    }

    fn detectors(&self) -> Vec<Option<Detector<'_>>> {
        // An import may have failed to assign GPU work to the process that launched it. The processes of one import
        // share a clock.
        let ownerless = self.timeline.processes.iter().filter(|process| {
            let has = |is_wanted: fn(Kind) -> bool| process.chunks_of(is_wanted).next().is_some();
            process.is_imported() && has(runs_kernels) && !has(|kind| kind == Call::KIND)
        });
        let confused = foldhash::HashSet::from_iter(ownerless.map(|process| process.clock));
        let of_process = |filter| {
            let process = self.process(filter);
            let is_confused = process.is_imported() && confused.contains(&process.clock);
            (!is_confused).then(|| Detector::new(self.timeline, process, filter))?
        };
        self.filters.par_iter().map(of_process).collect()
    }
}

fn runs_kernels(kind: Kind) -> bool {
    matches!(kind, Kernel::KIND | GraphRun::KIND)
}

fn is_damaged(health: &Health) -> bool {
    !health.damage.is_empty() || health.inherited.iter().any(|(_, source)| is_damaged(source))
}

/// Looks for missing work in one process. It holds what the chunk headers say.
struct Detector<'t> {
    timeline: &'t Timeline,
    process: &'t Process,
    filter: &'t ProcessFilter,
    /// The stretches between its gaps, in order. There is at least one.
    windows: Vec<Interval>,
    /// The highest id and the latest end of its kernels and graph replays, if it has any.
    last_kernel: Option<(Correlation, i64)>,
    /// All its kernels were launched before the trace began, so how far the GPU lags is unknown.
    is_lag_unknown: bool,
    is_recording: bool,
    has_exited: bool,
    /// Work that ended later may not have been written yet.
    settled: i64,
    /// Work that was launched earlier may be in a part that was dropped.
    kept_from: i64,
    pending: OnceLock<foldhash::HashSet<Correlation>>,
}

impl<'t> Detector<'t> {
    /// None if missing work would mean nothing: a loss is known already, or work cannot be matched with launches.
    fn new(timeline: &'t Timeline, process: &'t Process, filter: &'t ProcessFilter) -> Option<Self> {
        let (all_calls, kernels) = (process.totals(|kind| kind == Call::KIND), process.totals(runs_kernels));
        let calls = all_calls.time;
        let is_lossy = process.notes.iter().any(|note| match note.kind {
            NoteKind::Dropped | NoteKind::Incomplete => true,
            NoteKind::Gap => !note.time.is_timed(),
            _ => false,
        });
        if !calls.is_timed()
            || is_lossy
            || process.inputs.iter().any(|&input| is_damaged(timeline.input(input).store.health()))
            || kernels.lacks_ids
        {
            return None;
        }

        let covered = calls.cover(process.totals(is_gpu_work).time);
        let gaps = process.notes.iter().filter(|note| note.kind == NoteKind::Gap);
        let mut gaps = Vec::from_iter(gaps.map(|note| note.time).filter(|gap| gap.start < covered.end));
        gaps.sort_by_key(|gap| gap.start);
        let starts = [covered.start].into_iter().chain(gaps.iter().map(|gap| gap.end.max(covered.start)));
        let ends = gaps.iter().map(|gap| gap.start).chain([covered.end]);
        let windows = starts.zip(ends).map(|(start, end)| Interval::new(start, end)).collect();

        let highest_id = kernels.highest_id;
        let is_recording = process.is_recorded();
        let has_exited = is_recording && timeline.shows_exit_of(process);
        let is_unsettled = is_recording && !has_exited;
        // Nothing marks a file as a snapshot. A snapshot holds the chunks that end after some time, so its calls begin
        // late.
        let begins_late = calls.start.saturating_sub(process.anchored.start) > LONGEST_EDGE;
        let may_be_snapshot = is_recording && begins_late && (is_unsettled || highest_id.is_some());
        let lacks_beginning = may_be_snapshot || process.first_segment > Some(1);
        Some(Self {
            timeline,
            process,
            filter,
            windows,
            last_kernel: highest_id.map(|id| (id, kernels.time.end)),
            is_lag_unknown: highest_id.is_some_and(|id| id < all_calls.lowest_id),
            is_recording,
            has_exited,
            settled: if is_unsettled { timeline.last_seen(process).saturating_sub(WRITTEN_WITHIN) } else { i64::MAX },
            kept_from: if lacks_beginning { process.totals(|_| true).first_end } else { i64::MIN },
            pending: OnceLock::new(),
        })
    }

    fn selected_calls(&self) -> Vec<&'t ChunkEntry> {
        let calls = Vec::from_iter(self.process.chunks_of(|kind| kind == Call::KIND));
        let is_selected =
            |entry: &&ChunkEntry| self.filter.may_hold(Call::KIND, self.process.to_timeline(entry.header.time));
        match calls.iter().position(is_selected).zip(calls.iter().rposition(is_selected)) {
            Some((first, last)) => {
                calls[first.saturating_sub(CHUNKS_AROUND)..calls.len().min(last + 1 + CHUNKS_AROUND)].into()
            }
            None => Vec::new(),
        }
    }

    fn window_at(&self, time: i64) -> usize {
        self.windows.partition_point(|window| window.end < time).min(self.windows.len() - 1)
    }
}
