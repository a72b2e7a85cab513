//! Turns the user's selection into a view: the part of a timeline that a reading command works on.

pub(crate) mod counts;
pub(crate) mod filter;
pub(crate) mod off_timeline;

use std::collections::BTreeSet;
use std::sync::Arc;

use cuflow_format::{Batch, Call, Correlation, Event, Flow, Interval, Kind, Span};
use cuflow_meaning::match_range_name;
use rayon::iter::Either;
use rayon::prelude::*;

use crate::catalog::ChunkEntry;
use crate::chunks::decoded::{holds_annotations, is_gpu_work};
use crate::links::{CallQuery, Linker};
use crate::select::filter::{ALWAYS, LaunchWindow, ProcessFilter};
use crate::{DecodedChunk, Process, ProcessIndex, Row, StepChoice, Timeline};

/// The default is everything.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub from: Option<TimeBound>,
    pub to: Option<TimeBound>,
    pub range: Option<RangeChoice>,
    pub step: Option<StepChoice>,
    /// Empty for all processes.
    pub ranks: Vec<std::ops::RangeInclusive<u32>>,
    /// Categories to leave out.
    pub excluded: Vec<String>,
}

/// In nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeBound {
    SinceStart(i64),
    /// Since 1970, UTC.
    Wall(i64),
}

/// `NAME` or `NAME:N`: the Nth range of that name in each process, from 1. If no range has exactly that name, names
/// such as `NAME#7` match.
#[derive(Clone, Debug)]
pub struct RangeChoice(pub String);

#[derive(Debug, thiserror::Error)]
pub enum SelectError {
    #[error("the trace has no wall clock; give a time since its start, such as 2.5s")]
    NoWallClock,
    #[error("--from is later than --to")]
    Backwards,
    #[error("the window is outside the trace, which lasts {:?}", std::time::Duration::from_nanos(*.length as u64))]
    OutsideTrace { length: i64 },
    #[error("no process has rank {wanted}; {}", list("the ranks are", "none has a rank", .found))]
    NoSuchRank { wanted: u32, found: Vec<String> },
    #[error("no range is named {wanted:?}; {}", list("some names are", "the trace has no ranges", .found))]
    NoSuchRange { wanted: String, found: Vec<String> },
    #[error("there is no range {number} of {name:?}: they count from 1 to {count}")]
    NoSuchOccurrence { name: String, number: usize, count: usize },
    #[error("there are no steps here: none is marked, and no sequence of launches repeats")]
    NoSteps,
    #[error("there is no step {number}: the first here is {first} and the last is {last}")]
    NoSuchStep { number: u64, first: u64, last: u64 },
}

fn list(lead: &str, otherwise: &str, items: &[String]) -> String {
    if items.is_empty() { otherwise.into() } else { format!("{lead} {}", items.join(", ")) }
}

/// The selected part of a timeline. Slices that cross its edge stay whole.
#[derive(Clone)]
pub struct View<'t> {
    pub(crate) timeline: &'t Timeline,
    pub(crate) filters: Vec<ProcessFilter>,
}

impl Timeline {
    pub fn select(&self, selection: &Selection) -> Result<View<'_>, SelectError> {
        let (window, excluded) = (self.window(selection)?, Arc::<[String]>::from(&*selection.excluded));
        let filter = |process| ProcessFilter::new(process, window, excluded.clone());
        let view =
            View { timeline: self, filters: self.with_ranks(&selection.ranks)?.into_iter().map(filter).collect() };
        // Finding a range or a step reads chunks that are not selected.
        self.read_state.cache.expect(0);
        if selection.range.is_some() || selection.step.is_some() {
            self.decode_if_small();
        }
        let view = match &selection.range {
            Some(choice) => view.within_range(choice)?,
            None => view,
        };
        let view = match selection.step {
            Some(choice) => view.within_step(choice)?,
            None => view,
        };
        let chunks = view.filters.iter().flat_map(|filter| view.chunks(filter));
        self.read_state.cache.expect(chunks.filter_map(ChunkEntry::decoded_bytes).fold(0, usize::saturating_add));
        Ok(view)
    }

    /// A search would decode the chunks one at a time, and some more than once.
    fn decode_if_small(&self) {
        let chunks = || {
            self.processes.iter().flat_map(|process| &process.chunks).filter_map(|it| Some((it, it.decoded_bytes()?)))
        };
        if self.read_state.cache.hold_all(chunks().map(|(_, bytes)| bytes).fold(0, usize::saturating_add)) {
            Vec::from_iter(chunks()).into_par_iter().with_max_len(1).for_each(|(entry, _)| _ = self.decoded(entry));
        }
    }

    pub fn everything(&self) -> View<'_> {
        let filter = |process| ProcessFilter::new(process, ALWAYS, Arc::default());
        View { timeline: self, filters: (0..self.processes.len()).map(filter).collect() }
    }

    /// Whether any span or arrow has this category. Those are the kinds of event that store their own.
    pub fn has_own_category(&self, category: &str) -> bool {
        let chunks = self.processes.par_iter().flat_map(|process| &process.chunks);
        (chunks.filter(|entry| matches!(entry.header.kind, Span::KIND | Flow::KIND)))
            .filter_map(|entry| self.decoded(entry))
            .any(|chunk| chunk.rows().any(|row| chunk.category(row) == category))
    }

    fn window(&self, selection: &Selection) -> Result<Interval, SelectError> {
        let resolve = |moment, otherwise| match moment {
            None => Ok(otherwise),
            Some(TimeBound::SinceStart(time)) => Ok(time),
            Some(TimeBound::Wall(time)) => Ok(time.saturating_sub(self.wall_start.ok_or(SelectError::NoWallClock)?)),
        };
        let window = Interval::new(resolve(selection.from, ALWAYS.start)?, resolve(selection.to, ALWAYS.end)?);
        match self.span() {
            _ if !window.is_timed() => Err(SelectError::Backwards),
            span if span.is_timed() && !span.overlaps(window) => Err(SelectError::OutsideTrace { length: span.end }),
            _ => Ok(window),
        }
    }

    fn with_ranks(&self, wanted: &[std::ops::RangeInclusive<u32>]) -> Result<Vec<usize>, SelectError> {
        let mut ranks: Vec<_> = self.processes.iter().filter_map(|process| process.rank).collect();
        ranks.dedup();
        if let Some(missing) = wanted.iter().find(|wanted| !ranks.iter().any(|rank| wanted.contains(rank))) {
            let found = ranks.iter().map(u32::to_string).collect();
            return Err(SelectError::NoSuchRank { wanted: *missing.start(), found });
        }
        let is_wanted = |rank: Option<u32>| wanted.iter().any(|wanted| rank.is_some_and(|rank| wanted.contains(&rank)));
        Ok((0..self.processes.len()).filter(|&at| wanted.is_empty() || is_wanted(self.processes[at].rank)).collect())
    }
}

impl<'t> View<'t> {
    pub fn timeline(&self) -> &'t Timeline {
        self.timeline
    }

    /// The selected processes, in the timeline's order.
    pub fn processes(&self) -> impl ExactSizeIterator<Item = &'t Process> {
        self.filters.iter().map(|filter| self.process(filter))
    }

    pub fn process_indexes(&self) -> impl Iterator<Item = ProcessIndex> + Clone + use<> {
        (0..self.filters.len()).map(ProcessIndex)
    }

    pub(crate) fn process(&self, filter: &ProcessFilter) -> &'t Process {
        &self.timeline.processes[filter.process]
    }

    /// The chunks that can hold a selected event.
    pub(crate) fn chunks(&self, filter: &ProcessFilter) -> impl Iterator<Item = &'t ChunkEntry> {
        self.chunks_of(filter, |_| true)
    }

    /// The same, of some kinds.
    pub(crate) fn chunks_of(
        &self,
        filter: &ProcessFilter,
        is_wanted: impl Fn(Kind) -> bool + Copy,
    ) -> impl Iterator<Item = &'t ChunkEntry> {
        let process = self.process(filter);
        let is_own_kind = move |entry: &&ChunkEntry| is_wanted(entry.header.kind);
        if filter.is_all_time() {
            return Either::Left(process.chunks_of(is_wanted).chain(process.other_chunks.iter().filter(is_own_kind)));
        }
        let near = process.chunks_during(filter.reach()).into_iter().chain(process.other_chunks_during(filter.reach()));
        let may_hold = |it: &&ChunkEntry| filter.may_hold(it.header.kind, process.to_timeline(it.header.time));
        Either::Right(near.filter(is_own_kind).filter(may_hold))
    }

    /// The selected time on the host, within the trace. Untimed if there is none.
    pub fn span(&self) -> Interval {
        self.process_indexes().map(|index| self.span_of(index)).fold(Interval::EMPTY, Interval::cover)
    }

    /// How many of the job's ranks it has, and how many there are, if it lacks some.
    pub fn absent_ranks(&self) -> Option<(u32, u32)> {
        let here = BTreeSet::from_iter(self.processes().filter_map(|process| process.rank)).len() as u32;
        let all = self.processes().filter_map(|process| process.world_size).max()?;
        (0 < here && here < all).then_some((here, all))
    }

    /// [`View::span`] for one process.
    pub fn span_of(&self, index: ProcessIndex) -> Interval {
        let filter = &self.filters[index.0];
        let window = Interval::clip(filter.window, self.process(filter).span());
        filter.launch_windows.iter().map(|launch_window| launch_window.host).fold(window, Interval::clip)
    }

    /// What a viewer should show first, if less than all time is selected. Slices may reach far beyond it.
    pub fn focus(&self) -> Option<Interval> {
        let launched = self
            .filters
            .iter()
            .filter_map(|filter| Some(Interval::clip(filter.launch_windows.last()?.gpu, filter.window)));
        let focus = launched.fold(self.span(), Interval::cover);
        (focus.duration() > 0 && !self.filters.iter().all(ProcessFilter::is_all_time)).then_some(focus)
    }

    /// Covers the selected GPU work, within any [`View::focus`]. Untimed if there is none.
    pub fn gpu_span(&self) -> Interval {
        let of_process = |filter: &ProcessFilter| {
            let work = self.chunks_of(filter, is_gpu_work);
            self.process(filter).to_timeline(work.map(|entry| entry.header.time).fold(Interval::EMPTY, Interval::cover))
        };
        Interval::clip(
            self.filters.iter().map(of_process).fold(Interval::EMPTY, Interval::cover),
            self.focus().unwrap_or(ALWAYS),
        )
    }

    /// Whether a category is selected. This also answers for the categories of derived slices.
    pub fn shows_category(&self, category: &str) -> bool {
        // It is the same for every process.
        self.filters.first().is_none_or(|filter| filter.shows_category(category))
    }

    /// A view of everything that one process did within `window`, whatever time this view selects.
    pub fn around(&self, index: ProcessIndex, window: Interval) -> Self {
        Self {
            timeline: self.timeline,
            filters: vec![ProcessFilter { window, launch_windows: Vec::new(), ..self.filters[index.0].clone() }],
        }
    }

    /// The selected calls of one process that start in `host`, which is half open, with the work that they launched.
    pub fn launched_in(&self, index: ProcessIndex, host: Interval) -> Self {
        let filter = &self.filters[index.0];
        let is_all = host == Interval::new(i64::MIN, i64::MAX);
        Self {
            timeline: self.timeline,
            filters: vec![if is_all { filter.clone() } else { self.within(filter, host, true) }],
        }
    }

    /// The same, whatever time this view selects.
    pub fn ever_launched_in(&self, index: ProcessIndex, host: Interval) -> Self {
        self.around(index, ALWAYS).launched_in(ProcessIndex(0), host)
    }

    /// A view of each process.
    pub fn split_by_process(&self) -> Vec<Self> {
        self.filters.iter().map(|filter| Self { timeline: self.timeline, filters: vec![filter.clone()] }).collect()
    }

    /// A view of each rank's processes, followed by a view of the processes that have no rank.
    pub fn split_by_rank(&self) -> Vec<Self> {
        let ranks = self.filters.chunk_by(|a, b| self.process(a).rank == self.process(b).rank);
        ranks.map(|filters| Self { timeline: self.timeline, filters: filters.into() }).collect()
    }

    /// Cuts [`View::span`] into parts that each last `length`, and returns the one numbered `part`.
    ///
    /// GPU work goes with its launch, so every call, operation and arrow is in exactly one part. A range is in every
    /// part that it overlaps.
    pub fn nth_part(&self, length: i64, part: i64) -> Self {
        let span = self.span();
        let start = span.start.saturating_add(length.saturating_mul(part));
        let end = start.saturating_add(length);
        let host = Interval::new(if part == 0 { i64::MIN } else { start }, if end > span.end { i64::MAX } else { end });
        let filters = self.filters.par_iter().map(|filter| self.within(filter, host, true)).collect();
        Self { timeline: self.timeline, filters }
    }

    /// Whether a moment or stretch of one of [`View::processes`], in timeline time, is selected.
    pub fn reaches(&self, process: &Process, time: Interval) -> bool {
        self.filters.iter().any(|filter| std::ptr::eq(self.process(filter), process) && filter.holds_call("", time))
    }

    /// Calls `visit` for a process's rows of any kind of event, selected or not, each with its timeline time. With
    /// `ids`, only chunks that may hold one of them are read.
    pub fn rows<E: Event>(
        &self,
        process: &Process,
        ids: Option<std::ops::RangeInclusive<Correlation>>,
        mut visit: impl FnMut(&Batch<E>, &E, Interval),
    ) {
        let is_wanted = |ChunkEntry { header, .. }: &&ChunkEntry| {
            let held = header.correlations();
            header.kind == E::KIND
                && ids.as_ref().is_none_or(|ids| ids.start() <= held.end() && held.start() <= ids.end())
        };
        let chunks = process
            .chunks_of(|kind| kind == E::KIND)
            .chain(&process.other_chunks)
            .chain(&process.graph_nodes)
            .filter(is_wanted);
        for batch in chunks.filter_map(|entry| self.timeline.batch::<E>(entry)) {
            batch.rows.iter().for_each(|row| visit(&batch, row, process.to_timeline(row.time())));
        }
    }

    /// Like [`View::rows`], for the chunks off the timeline that reach into `time`.
    pub fn rows_near<E: Event>(&self, process: &Process, time: Interval, mut visit: impl FnMut(&E, Interval)) {
        let near = process.other_chunks_during(time).into_iter().filter(|entry| entry.header.kind == E::KIND);
        for batch in near.filter_map(|entry| self.timeline.batch::<E>(entry)) {
            batch.rows.iter().for_each(|row| visit(row, process.to_timeline(row.time())));
        }
    }

    fn within_range(self, RangeChoice(choice): &RangeChoice) -> Result<Self, SelectError> {
        let find = |name| self.filters.par_iter().map(|filter| self.ranges_named(filter, name)).collect::<Vec<_>>();
        let (mut name, mut number, mut found) = (choice.as_str(), 1, find(choice));
        // A name may itself end in a colon and a number.
        let numbered = choice.rsplit_once(':').and_then(|(name, number)| Some((name, number.parse::<usize>().ok()?)));
        if let Some(numbered) = numbered.filter(|_| found.iter().all(Vec::is_empty)) {
            (name, number) = numbered;
            found = find(name);
        }
        let count = found.iter().map(Vec::len).max().unwrap_or(0);
        if count == 0 {
            return Err(SelectError::NoSuchRange { wanted: name.into(), found: self.some_range_names() });
        }
        if !(1..=count).contains(&number) {
            return Err(SelectError::NoSuchOccurrence { name: name.into(), number, count });
        }
        let narrow = |(filter, ranges): (&ProcessFilter, Vec<Interval>)| {
            let range = ranges.get(number - 1)?;
            Some(self.within(filter, Interval::new(range.start, range.end.max(range.start + 1)), false))
        };
        let filters = self.filters.par_iter().zip(found).filter_map(narrow).collect();
        Ok(Self { timeline: self.timeline, filters })
    }

    /// The ranges with this name in the whole process, in order of start. If none has exactly this name, names with a
    /// number or a counter added match too.
    fn ranges_named(&self, filter: &ProcessFilter, name: &str) -> Vec<Interval> {
        let process = self.process(filter);
        let matching = |chunk: &DecodedChunk, row: Row| {
            let found = match_range_name(name, process.annotation(chunk, row)?.as_bytes())?;
            Some((found, process.to_timeline(row.time()))).filter(|(_, time)| time.is_timed())
        };
        let chunks = process.chunks.par_iter().filter(|entry| holds_annotations(entry.header.kind));
        let mut ranges: Vec<_> = (chunks.filter_map(|entry| self.timeline.decoded(entry)))
            .flat_map_iter(|chunk| Vec::from_iter(chunk.rows().filter_map(|row| matching(&chunk, row))))
            .collect();
        ranges.sort_unstable_by_key(|&(found, time)| (found, time.start, -time.end));
        ranges.iter().take_while(|range| range.0 == ranges[0].0).map(|&(_, time)| time).collect()
    }

    fn some_range_names(&self) -> Vec<String> {
        let chunks = self.processes().flat_map(|process| &process.chunks);
        let mut names = Vec::new();
        for chunk in
            chunks.filter(|entry| holds_annotations(entry.header.kind)).filter_map(|at| self.timeline.decoded(at))
        {
            for text in chunk.rows().filter_map(|row| chunk.annotation(row)) {
                let name = format!("{:?}", chunk.text(text).chars().take(60).collect::<String>());
                if !names.contains(&name) {
                    names.push(name);
                }
                if names.len() == 8 {
                    return names;
                }
            }
        }
        names
    }

    /// Narrows a filter to an interval of the host's time and the work launched in it.
    pub(crate) fn within(&self, filter: &ProcessFilter, host: Interval, is_tile: bool) -> ProcessFilter {
        let process = self.process(filter);
        let mut launch_window = LaunchWindow { host, gpu: Interval::EMPTY, is_tile, step: None };
        let reach = |entry: &ChunkEntry| {
            let chunk = self.timeline.decoded(entry)?;
            let keys = chunk.keys().filter(|&(_, time, _)| launch_window.holds(process.to_timeline(time).start));
            let callers = keys.map(|(id, time, row)| CallQuery::new(id, time, entry.first_row + u64::from(row), 0));
            let linker = Linker { timeline: self.timeline, process, near: entry.header.time.start };
            linker.find_work(callers.collect()).into_iter().map(|work| work.time).reduce(Interval::cover)
        };
        let calls = process.chunks_during(host).into_par_iter().filter(|entry| entry.header.kind == Call::KIND);
        launch_window.gpu = process.to_timeline(calls.filter_map(reach).reduce(|| Interval::EMPTY, Interval::cover));
        let mut filter = filter.clone();
        filter.launch_windows.push(launch_window);
        filter
    }
}
