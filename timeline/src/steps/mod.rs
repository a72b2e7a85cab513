//! The steps of a program's main loop: those that it marked, or else those that its launches show.

mod cycle;
mod lag;
mod launches;
mod layers;
mod marked;
mod optimizers;
mod select;
mod similarity;
mod splitter;
mod warm_up;

use std::sync::{Arc, OnceLock};

use cuflow_format::{Call, Event, Interval, NoteKind};
use rayon::prelude::*;

pub use self::select::StepChoice;
use crate::catalog::ChunkEntry;
use crate::select::filter::{ALWAYS, ProcessFilter};
use crate::{DecodedChunk, Process, Row, Timeline, View, map_in_order};

/// A process with at most this many events is searched whole, so its steps are the same in any window. In a larger
/// process only the window is searched, which keeps a window cheap.
const SMALL_PROCESS: u64 = 5_000_000;
/// The most steps that are kept over all processes. Each process may still keep [`FEWEST_KEPT`].
const MOST_KEPT: usize = 250_000;
const FEWEST_KEPT: usize = 10_000;

/// In timeline time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The program's own number, if its marks count upwards. Otherwise steps are numbered from 0.
    pub number: u64,
    pub time: Interval,
    /// Half open. Work belongs to the step in which it was launched.
    pub launches: Interval,
    /// cuflow paused the program during this step, to inspect a kernel.
    pub is_distorted: bool,
}

impl Step {
    fn new(number: u64, time: Interval, launches: Interval) -> Self {
        Self { number, time, launches, is_distorted: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum StepOrigin {
    /// Nothing is marked, and nothing repeats.
    #[default]
    None,
    /// Ranges of this name.
    Marked(String),
    /// Each ends with the optimiser's step.
    Optimizer,
    /// From a sequence of this many launches that repeats.
    Inferred(usize),
}

/// The steps of one process.
#[derive(Debug, Default)]
pub struct Steps {
    /// In order, and without overlaps.
    pub all: Vec<Step>,
    pub origin: StepOrigin,
    /// How many of the first ones are warm-up.
    pub warm_up: usize,
    /// There were too many, so the later ones are missing.
    pub is_cut_short: bool,
    /// Recording was paused during every step. If only some steps hold a pause, those are left out instead.
    pub cross_pauses: bool,
    /// The GPU lags behind their marks, so each ends when its work does.
    pub outlast_marks: bool,
    /// They are inferred, and look like the layers of a single pass.
    pub may_be_layers: bool,
    /// There are no steps, but this many layers of a single pass.
    pub layers: Option<usize>,
    /// Only the selected window was searched.
    pub is_of_window: bool,
    /// With no calls recorded, work belongs to the step in which it started.
    pub lacks_calls: bool,
}

/// Shared by the filters that are narrowed from one selection.
pub(crate) type CachedSteps = Arc<OnceLock<Arc<Steps>>>;

/// Where steps are looked for.
struct StepSearch<'a> {
    timeline: &'a Timeline,
    process: &'a Process,
    filter: &'a ProcessFilter,
    /// All of the process, whatever is selected.
    whole: View<'a>,
    window: Interval,
    /// In order. No step spans one.
    pauses: Vec<Interval>,
    lacks_calls: bool,
    limit: usize,
    /// Otherwise all matrix products count as one name, since a library chooses among them by the shapes.
    tells_products_apart: bool,
    /// Outside its windows of detail, `--light` has only whole graphs. So a replay inside must look the same.
    takes_graphs_whole: bool,
}

impl<'a> StepSearch<'a> {
    fn chunks(&self, is_wanted: fn(cuflow_format::Kind) -> bool) -> Vec<&'a ChunkEntry> {
        self.chunks_in(is_wanted, self.window)
    }

    fn chunks_in(&self, is_wanted: fn(cuflow_format::Kind) -> bool, time: Interval) -> Vec<&'a ChunkEntry> {
        const CHUNKS_AT_ONCE: usize = 4096;
        let is_near = |entry: &ChunkEntry| {
            let own = self.process.to_timeline(entry.header.time);
            own.overlaps(time) && own.overlaps(self.window)
        };
        let all = self.process.chunks.par_iter().with_min_len(CHUNKS_AT_ONCE);
        all.filter(|entry| is_wanted(entry.header.kind) && is_near(entry)).collect()
    }

    /// `time` is half open.
    fn rows_starting_in(
        &self,
        is_wanted: fn(cuflow_format::Kind) -> bool,
        time: Interval,
        mut each: impl FnMut(&DecodedChunk, Row),
    ) {
        for chunk in self.chunks_in(is_wanted, time).into_iter().filter_map(|entry| self.timeline.decoded(entry)) {
            let starts_in = |row: &Row| (time.start..time.end).contains(&self.process.to_timeline(row.time()).start);
            chunk.rows().filter(starts_in).for_each(|row| each(&chunk, row));
        }
    }

    #[inline]
    fn is_paused_in(&self, time: Interval) -> bool {
        let next = self.pauses.get(self.pauses.partition_point(|pause| pause.end <= time.start));
        next.is_some_and(|pause| pause.start < time.end)
    }
}

/// Reads parts side by side, and hands on the results in order and in batches that depend only on the data. `read` also
/// says how many rows it has read. It stops once `take` returns false.
fn in_batches<P: Sync, T: Send>(
    parts: &[P],
    read: impl Fn(&P) -> (u64, Vec<T>) + Sync,
    mut take: impl FnMut(Vec<T>) -> bool + Send,
) {
    const BATCH_ROWS: u64 = 1 << 17;
    let (mut batch, mut rows, mut parts_left) = (Vec::new(), 0, parts.len());
    _ = map_in_order(parts, read, |(more_rows, mut more)| {
        batch.append(&mut more);
        (rows, parts_left) = (rows + more_rows, parts_left - 1);
        if rows < BATCH_ROWS && parts_left > 0 {
            return Ok(());
        }
        rows = 0;
        take(std::mem::take(&mut batch)).then_some(()).ok_or(())
    });
}

/// How many of the first chunks are needed to hold `rows` rows.
fn chunks_holding<'a>(chunks: impl Iterator<Item = &'a ChunkEntry>, rows: u64) -> usize {
    let mut held = 0;
    chunks.map(|entry| u64::from(entry.header.rows)).take_while(|more| (held < rows, held += more).0).count()
}

fn rows_in<'a>(chunks: impl IntoIterator<Item = &'a ChunkEntry>) -> u64 {
    chunks.into_iter().map(|entry| u64::from(entry.header.rows)).sum()
}

/// The lower of two middle values, so that it is one that occurs.
fn median<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = Vec::from_iter(values);
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

impl Steps {
    fn find(timeline: &Timeline, filter: &ProcessFilter) -> Self {
        let process = &timeline.processes[filter.process];
        let gaps = process.notes.iter().filter(|note| note.kind == NoteKind::Gap);
        let mut pauses = Vec::from_iter(gaps.filter_map(|note| process.time_of(note)));
        pauses.sort_unstable_by_key(|pause| pause.end);
        let mut search = StepSearch {
            timeline,
            process,
            filter,
            whole: View { timeline, filters: vec![ProcessFilter::new(filter.process, ALWAYS, Arc::default())] },
            window: if process.totals(|_| true).rows <= SMALL_PROCESS { ALWAYS } else { filter.window },
            pauses,
            lacks_calls: process.chunks_of(|kind| kind == Call::KIND).next().is_none(),
            limit: (MOST_KEPT / timeline.processes.len()).max(FEWEST_KEPT),
            tells_products_apart: false,
            takes_graphs_whole: process.details().next().is_some(),
        };
        let mut steps = marked::find(&search).or_else(|| splitter::infer(&mut search)).unwrap_or_default();
        steps.is_cut_short |= steps.all.len() > search.limit;
        steps.all.truncate(search.limit);
        steps.is_of_window = search.window.start > process.span().start;
        steps.lacks_calls = search.lacks_calls;
        for (time, _) in process.inspections() {
            let first = steps.all.partition_point(|step| step.time.end <= time.start);
            let reached = steps.all[first..].iter_mut().take_while(|step| step.time.start < time.end);
            reached.for_each(|step| step.is_distorted = true);
        }
        if !steps.is_of_window {
            steps.warm_up = warm_up::length(&Vec::from_iter(steps.all.iter().map(|step| step.time.duration())));
        }
        steps
    }

    /// The indexes of the steps that lie wholly in `time`.
    fn within(&self, time: Interval) -> std::ops::Range<usize> {
        let first = self.all.partition_point(|step| step.time.start < time.start);
        first..self.all.partition_point(|step| step.time.end <= time.end).max(first)
    }
}

/// The steps of one process of a view.
#[derive(Clone)]
pub struct SelectedSteps {
    pub steps: Arc<Steps>,
    /// The indexes of the steps that lie wholly in the window. A step is compared with these.
    pub in_window: std::ops::Range<usize>,
    /// The part of `in_window` whose launches are all selected.
    pub whole: std::ops::Range<usize>,
    /// The indexes of the steps that have any part in the view.
    pub reached: std::ops::Range<usize>,
}

impl View<'_> {
    /// The steps of each of [`View::processes`]. The first call reads the ranges, and also the launches if no range
    /// marks a step.
    pub fn steps(&self) -> Vec<SelectedSteps> {
        self.filters.par_iter().map(|filter| self.steps_of(filter)).collect()
    }

    /// Like [`View::steps`], but None for a process that lies outside the window, or whose steps could only be found by
    /// reading more events than a viewer can show.
    pub fn steps_if_cheap(&self) -> Vec<Option<SelectedSteps>> {
        let is_cheap = |filter: &ProcessFilter| {
            let in_window = ProcessFilter { launch_windows: Vec::new(), ..filter.clone() };
            let is_shown = filter.window.overlaps(self.process(filter).span());
            filter.steps.get().is_some() || is_shown && rows_in(self.chunks(&in_window)) <= SMALL_PROCESS
        };
        self.filters.par_iter().map(|filter| is_cheap(filter).then(|| self.steps_of(filter))).collect()
    }

    fn steps_of(&self, filter: &ProcessFilter) -> SelectedSteps {
        // Not inside `get_or_init`: a thread that waits for its parallel work may take up a job that asks again.
        let steps = filter.steps.get().cloned().unwrap_or_else(|| Arc::new(Steps::find(self.timeline, filter)));
        filter.steps.get_or_init(|| steps.clone());
        let (all, in_window) = (&steps.all, steps.within(filter.window));
        let index_range = |is_before: &dyn Fn(&Step) -> bool, is_not_after: &dyn Fn(&Step) -> bool| {
            all.partition_point(is_before)..all.partition_point(is_not_after)
        };
        let narrow = |a: std::ops::Range<usize>, b: std::ops::Range<usize>| {
            let start = a.start.max(b.start);
            start..a.end.min(b.end).max(start)
        };
        let mut whole = in_window.clone();
        let mut reached =
            index_range(&|step| step.time.end < filter.window.start, &|step| step.time.start <= filter.window.end);
        for host in filter.launch_windows.iter().map(|launch_window| launch_window.host) {
            whole = narrow(whole, index_range(&|it| it.launches.start < host.start, &|it| it.launches.end <= host.end));
            reached =
                narrow(reached, index_range(&|it| it.launches.end <= host.start, &|it| it.launches.start < host.end));
        }
        SelectedSteps { steps, in_window, whole, reached }
    }
}
