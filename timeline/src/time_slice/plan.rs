//! Cuts a view into time slices of about equal size.
//!
//! A chunk's header says only which time it covers, and one long range makes that the whole run. So each chunk is first
//! scanned, to learn when its rows start. A quick plan skips the scan where the header gives a fair estimate.

use std::sync::atomic::{AtomicU64, Ordering};

use cuflow_format::{Call, ChunkHeader, Event, Interval, Sample, Symbol};
use rayon::prelude::*;

use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;
use crate::select::filter::ProcessFilter;
use crate::util::sort::sort_nearly_sorted;
use crate::{DecodedChunk, DenseMap, Process, Row, Timeline, View};

/// Large enough that what a time slice costs by itself is small, and small enough to stay in a core's cache.
const SLICE_EVENTS: usize = 1 << 15;
/// An output may repeat a kernel's name at each launch, so this many bytes of name weigh as much as an event.
const NAME_BYTES: usize = 512;
/// An output draws a slice for each frame that changes.
const SLICES_PER_SAMPLE: usize = 16;
const RUN_EVENTS: usize = 512;
/// A run also ends at a gap longer than this part of its chunk's time.
const GAP_SHARE: i64 = 16;
/// Shorter gaps hold too few events of other chunks to matter.
const SMALLEST_GAP: i64 = 10_000_000;
/// A quick plan still scans a chunk that reaches past the starts of this many later ones of its kind.
const MAX_OVERLAPPED: usize = 8;

/// A time slice that has not been read yet: the selected events of one process that start in a stretch of time.
pub struct SlicePlan<'v> {
    pub(crate) timeline: &'v Timeline,
    pub(crate) filter: &'v ProcessFilter,
    pub(crate) starts: Interval,
    pub(crate) chunks: Vec<&'v ChunkEntry>,
    /// The first row number of each chunk that begins in this time slice and was estimated rather than scanned.
    pub(crate) estimated: Vec<u64>,
    /// How many rows of the estimated chunks have no time. Loading the time slice counts them.
    pub(crate) untimed: AtomicU64,
    events: usize,
    weight: usize,
    process_index: usize,
}

/// Rows of one chunk that start close together.
struct RowRun<'v> {
    starts: Interval,
    events: usize,
    weight: usize,
    entry: &'v ChunkEntry,
    /// The number of its chunk's first row, if this is the first run of one that was estimated rather than scanned.
    begins_estimate: Option<u64>,
}

/// The selected rows of one chunk.
#[derive(Default)]
struct Starts {
    starts: Vec<i64>,
    name_lengths: DenseMap<Symbol, usize>,
    name_bytes: usize,
    /// Rows that have no time.
    untimed_rows: u64,
}

impl Starts {
    #[inline(always)]
    fn add(&mut self, process: &Process, time: Interval, kernel: Option<Symbol>) {
        self.starts.push(time.start);
        self.name_bytes += kernel.map_or(0, |name| *self.name_lengths.entry(name, || process.symbol(name).full.len()));
    }
}

impl<'v> SlicePlan<'v> {
    /// The plan of a time slice with no events.
    pub(crate) fn empty(timeline: &'v Timeline, filter: &'v ProcessFilter) -> Self {
        let (chunks, estimated, untimed, events, weight, process_index) = Default::default();
        Self { timeline, filter, starts: Interval::EMPTY, chunks, estimated, untimed, events, weight, process_index }
    }

    pub fn process(&self) -> &'v Process {
        &self.timeline.processes[self.filter.process]
    }

    pub fn process_index(&self) -> crate::ProcessIndex {
        crate::ProcessIndex(self.process_index)
    }

    /// Roughly how many events it holds.
    pub fn events(&self) -> usize {
        self.events
    }

    /// No event of it starts earlier.
    pub fn start(&self) -> i64 {
        self.starts.start
    }
}

/// A view, divided into time slices.
#[derive(Default)]
pub struct Plan<'v> {
    /// Process by process, each in time order.
    pub time_slices: Vec<SlicePlan<'v>>,
    untimed: u64,
}

impl Plan<'_> {
    /// Events that are in no time slice because they have no time. A quick plan knows once all of it has been loaded.
    pub fn untimed(&self) -> u64 {
        self.untimed + self.time_slices.iter().map(|plan| plan.untimed.load(Ordering::Relaxed)).sum::<u64>()
    }
}

impl View<'_> {
    /// Reads every selected chunk. `progress` is told of rows as they are read.
    pub fn plan(&self, progress: &(dyn Fn(u64) + Sync)) -> Plan<'_> {
        self.plan_of(&|_| true, progress)
    }

    /// For a reader that needs no exact [`SlicePlan::events`], and no list of damage before it starts. It reads few of
    /// the chunks of calls and GPU work.
    pub fn quick_plan(&self, progress: &(dyn Fn(u64) + Sync)) -> Plan<'_> {
        self.plan_with(&|_| true, true, progress)
    }

    /// Plans only the events in the chunks that `wants` accepts. Their launches and phases are still looked up in every
    /// chunk.
    pub fn plan_of(&self, wants: &(dyn Fn(&ChunkHeader) -> bool + Sync), progress: &(dyn Fn(u64) + Sync)) -> Plan<'_> {
        self.plan_with(wants, false, progress)
    }

    fn plan_with(
        &self,
        wants: &(dyn Fn(&ChunkHeader) -> bool + Sync),
        is_quick: bool,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Plan<'_> {
        let untimed = AtomicU64::new(0);
        let of_process = |(index, filter)| {
            let chunks = self.chunks(filter).filter(|it| wants(self.timeline.stored_header(it)));
            self.plan_process(index, chunks.collect(), is_quick, &untimed, progress)
        };
        let time_slices = self.filters.par_iter().enumerate().flat_map_iter(of_process).collect();
        Plan { time_slices, untimed: untimed.into_inner() }
    }

    /// A quick plan of some chunks of the first process.
    pub(crate) fn plan_chunks<'v>(&'v self, chunks: &[&'v ChunkEntry]) -> Vec<SlicePlan<'v>> {
        self.plan_process(0, chunks.into(), true, &AtomicU64::new(0), &|_| {})
    }

    fn plan_process<'v>(
        &'v self,
        process_index: usize,
        mut chunks: Vec<&'v ChunkEntry>,
        is_quick: bool,
        untimed: &AtomicU64,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Vec<SlicePlan<'v>> {
        let filter = &self.filters[process_index];
        chunks.par_sort_by_cached_key(|entry| entry.header.kind);
        let runs_of = |index: usize| {
            let entry = chunks[index];
            let ChunkEntry { header, .. } = entry;
            progress(header.rows.into());
            let later = chunks.get(index + MAX_OVERLAPPED).filter(|later| later.header.kind == header.kind);
            let is_compact = later.is_none_or(|later| header.time.end < later.header.time.start);
            let has_short_events = header.kind == Call::KIND || is_gpu_work(header.kind);
            let time = self.process(filter).to_timeline(header.time);
            let is_whole = filter.is_only_a_window() && filter.is_all_time() && time.is_timed();
            match is_quick && is_compact && has_short_events && is_whole {
                true => estimate(entry, time),
                false => self.scan(filter, entry, untimed),
            }
        };
        self.cut(process_index, filter, (0..chunks.len()).into_par_iter().flat_map_iter(runs_of).collect())
    }

    fn cut<'v>(
        &'v self,
        process_index: usize,
        filter: &'v ProcessFilter,
        mut runs: Vec<RowRun<'v>>,
    ) -> Vec<SlicePlan<'v>> {
        runs.par_sort_by_key(|run| run.starts.start);
        let mut plans: Vec<SlicePlan> = Vec::new();
        for run in &runs {
            match plans.last_mut() {
                Some(last) if last.weight < SLICE_EVENTS || last.starts.start == run.starts.start => {
                    last.events += run.events;
                    last.weight += run.weight;
                }
                last => {
                    if let Some(last) = last {
                        last.starts.end = run.starts.start - 1;
                    }
                    plans.push(SlicePlan {
                        starts: Interval::new(run.starts.start, i64::MAX),
                        events: run.events,
                        weight: run.weight,
                        process_index,
                        ..SlicePlan::empty(self.timeline, filter)
                    });
                }
            }
        }
        let mut first = 0;
        for run in &runs {
            first += usize::from(plans[first].starts.end < run.starts.start);
            plans[first].estimated.extend(run.begins_estimate);
            for plan in plans[first..].iter_mut().take_while(|plan| plan.starts.start <= run.starts.end) {
                plan.chunks.push(run.entry);
            }
        }
        plans.par_iter_mut().for_each(|plan| {
            plan.chunks.sort_unstable_by_key(|entry| entry.first_row);
            plan.chunks.dedup_by_key(|entry| entry.first_row);
            plan.chunks.shrink_to_fit();
        });
        plans
    }

    fn scan<'v>(&self, filter: &ProcessFilter, entry: &'v ChunkEntry, untimed: &AtomicU64) -> Vec<RowRun<'v>> {
        let Starts { mut starts, name_bytes, untimed_rows, .. } =
            self.read_times(filter, entry).or_else(|| self.read_rows(filter, entry)).unwrap_or_default();
        untimed.fetch_add(untimed_rows, Ordering::Relaxed);
        sort_nearly_sorted(&mut starts, |&start| start);
        let slices_per_row = if entry.header.kind == Sample::KIND { SLICES_PER_SAMPLE } else { 1 };
        let gap = starts.last().map_or(0, |last| (last - starts[0]) / GAP_SHARE);
        let runs = starts.chunk_by(|a, b| b - a <= gap.max(SMALLEST_GAP)).flat_map(|dense| dense.chunks(RUN_EVENTS));
        let describe = |run: &[i64]| RowRun {
            starts: Interval::new(run[0], run[run.len() - 1]),
            events: run.len(),
            weight: run.len() * slices_per_row + name_bytes / starts.len() * run.len() / NAME_BYTES,
            entry,
            begins_estimate: None,
        };
        runs.map(describe).collect()
    }

    /// Decodes only times and names. None if whole rows are needed, either to apply the selection or to report damage.
    fn read_times(&self, filter: &ProcessFilter, entry: &ChunkEntry) -> Option<Starts> {
        DecodedChunk::row_bytes(entry.header.kind).filter(|_| filter.is_only_a_window())?;
        let chunk = self.timeline.input(entry.address.input).store.read(entry.address.chunk_index).ok()?;
        let (process, times, names) = (self.process(filter), chunk.times().ok()?, chunk.kernel_names().ok()?);
        let mut found = Starts { starts: Vec::with_capacity(times.len()), ..Starts::default() };
        for (row, time) in times.into_iter().map(process.to_timeline_in_loop()).enumerate() {
            if time.overlaps(filter.window) {
                found.add(process, time, names.get(row).copied());
            }
            found.untimed_rows += u64::from(!time.is_timed() && filter.is_all_time());
        }
        Some(found)
    }

    fn read_rows(&self, filter: &ProcessFilter, entry: &ChunkEntry) -> Option<Starts> {
        let (chunk, mut found) = (self.timeline.decoded(entry)?, Starts::default());
        let untimed_rows = self.for_each_selected_row(filter, entry, &chunk, false, |row, time, _| {
            found.add(self.process(filter), time, if let Row::Kernel(kernel) = row { Some(kernel.name) } else { None });
        });
        Some(Starts { untimed_rows, ..found })
    }
}

/// Assumes that the starts of a chunk's rows are spread evenly over `time`.
fn estimate(entry: &ChunkEntry, time: Interval) -> Vec<RowRun<'_>> {
    let rows = entry.header.rows as usize;
    let moment = |row: usize| time.start + (i128::from(time.duration()) * row as i128 / rows as i128) as i64;
    let run = |first: usize| {
        let events = RUN_EVENTS.min(rows - first);
        let starts = Interval::new(moment(first), moment(first + events));
        RowRun { starts, events, weight: events, entry, begins_estimate: (first == 0).then_some(entry.first_row) }
    };
    (0..rows).step_by(RUN_EVENTS).map(run).collect()
}
