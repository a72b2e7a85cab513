//! Counts what a view holds. Chunks are counted one by one, in any order.

use cuflow_format::{
    Allocation, Call, Counter, Event, Flow, GraphRun, Interval, Kernel, Kind, Memcpy, Memset, PLAIN_KINDS, Paging,
    Range, RangeStyle, Sample, Span,
};
use rayon::prelude::*;

use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;
use crate::links::{Linker, WorkQuery};
use crate::select::filter::ProcessFilter;
use crate::{DecodedChunk, ProcessIndex, Row, View};

/// An untimed event is counted only under `untimed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Counts {
    pub kernels: u64,
    pub copies: u64,
    pub memsets: u64,
    pub graph_runs: u64,
    pub api_calls: u64,
    pub ranges: u64,
    pub marks: u64,
    /// Migrations, page faults and the like.
    pub unified_events: u64,
    /// Allocations, frees, their names and the sizes of pools.
    pub memory_events: u64,
    /// Samples of host stacks.
    pub stacks: u64,
    /// Spans, counter samples and points of arrows.
    pub other: u64,
    /// Ranges, calls and spans that never ended.
    pub open: u64,
    pub untimed: u64,
    /// GPU work with no recorded launch.
    pub unlinked: u64,
    /// GPU work that seems to start before its launch.
    pub skewed: u64,
    /// Events of kinds that only a newer cuflow knows.
    pub unknown: u64,
    /// Rows that are no slices, such as hardware counters. A chunk that is selected in part counts in full.
    #[serde(skip_serializing_if = "PlainRows::is_empty")]
    pub rows: PlainRows,
}

/// A count of rows for each of [`PLAIN_KINDS`]. JSON lists the kinds that have rows, under the names of their tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlainRows([u64; PLAIN_KINDS.len()]);

impl PlainRows {
    pub fn of(&self, kind: Kind) -> u64 {
        kind.plain_index().map_or(0, |index| self.0[index])
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl serde::Serialize for PlainRows {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(PLAIN_KINDS.iter().map(|kind| kind.table).zip(self.0).filter(|&(_, rows)| rows > 0))
    }
}

/// The [`Counts`] of each of [`View::processes`].
pub type CountsByProcess = Vec<Counts>;

impl Counts {
    /// The number of events that are on the timeline.
    pub fn events(&self) -> u64 {
        self.gpu_work()
            + self.api_calls
            + self.ranges
            + self.marks
            + self.unified_events
            + self.memory_events
            + self.stacks
            + self.other
    }

    pub fn gpu_work(&self) -> u64 {
        self.kernels + self.copies + self.memsets + self.graph_runs
    }

    #[inline]
    fn of_kind(&mut self, kind: Kind) -> &mut u64 {
        match kind {
            Kernel::KIND => &mut self.kernels,
            Memcpy::KIND => &mut self.copies,
            Memset::KIND => &mut self.memsets,
            GraphRun::KIND => &mut self.graph_runs,
            Call::KIND => &mut self.api_calls,
            Range::KIND => &mut self.ranges,
            Paging::KIND => &mut self.unified_events,
            Allocation::KIND => &mut self.memory_events,
            Sample::KIND => &mut self.stacks,
            Span::KIND | Counter::KIND | Flow::KIND => &mut self.other,
            _ => match kind.plain_index() {
                Some(index) => &mut self.rows.0[index],
                None => &mut self.unknown,
            },
        }
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            kernels: a.kernels + b.kernels,
            copies: a.copies + b.copies,
            memsets: a.memsets + b.memsets,
            graph_runs: a.graph_runs + b.graph_runs,
            api_calls: a.api_calls + b.api_calls,
            ranges: a.ranges + b.ranges,
            marks: a.marks + b.marks,
            unified_events: a.unified_events + b.unified_events,
            memory_events: a.memory_events + b.memory_events,
            stacks: a.stacks + b.stacks,
            other: a.other + b.other,
            open: a.open + b.open,
            untimed: a.untimed + b.untimed,
            unlinked: a.unlinked + b.unlinked,
            skewed: a.skewed + b.skewed,
            unknown: a.unknown + b.unknown,
            rows: PlainRows(std::array::from_fn(|index| a.rows.0[index] + b.rows.0[index])),
        })
    }
}

impl View<'_> {
    /// Counts from chunk headers alone, so it takes no time. Untimed events count under their kind, marks count as
    /// ranges, and a chunk that is selected in part counts in full.
    pub fn quick_counts(&self) -> CountsByProcess {
        let count = |filter: &ProcessFilter| {
            let mut counts = Counts::default();
            let is_summed = |kind| filter.is_all_time() && DecodedChunk::row_bytes(kind).is_some();
            for (kind, totals) in self.process(filter).kinds().iter().filter(|(kind, _)| is_summed(*kind)) {
                *counts.of_kind(*kind) += totals.rows;
            }
            for ChunkEntry { header, .. } in self.counted_chunks(filter, |kind| !is_summed(kind)) {
                *counts.of_kind(header.kind) += u64::from(header.rows);
            }
            counts
        };
        self.filters.iter().map(count).collect()
    }

    /// A lower bound, from the headers of the chunks that lie wholly in `time`.
    pub fn fewest_events_during(&self, process: ProcessIndex, time: Interval) -> u64 {
        let process = self.process(&self.filters[process.0]);
        let is_inside = |entry: &&ChunkEntry| {
            let own = process.to_timeline(entry.header.time);
            time.start <= own.start && own.end <= time.end
        };
        process.chunks_during(time).into_iter().filter(is_inside).map(|entry| u64::from(entry.header.rows)).sum()
    }

    /// Reads every selected chunk, and so also finds all damage in them. `progress` is told of rows as they are read.
    pub fn counts(&self, progress: &(dyn Fn(u64) + Sync)) -> CountsByProcess {
        self.filters.par_iter().map(|filter| self.count_process(filter, progress, &|_| {})).collect()
    }

    /// Calls `also` for each chunk while the chunk is still in the cache.
    pub(crate) fn count_process(
        &self,
        filter: &ProcessFilter,
        progress: &(dyn Fn(u64) + Sync),
        also: &(dyn Fn(&ChunkEntry) + Sync),
    ) -> Counts {
        let callers = self.process(filter).memory.chunks.iter().filter(|_| filter.is_all_time());
        callers.flat_map(ChunkEntry::addresses).for_each(|address| self.timeline.verify(address));
        // `par_bridge` keeps the threads on neighbouring chunks, so that they share the chunks of calls that they look
        // up.
        let chunks =
            self.counted_chunks(filter, |_| true).par_bridge().inspect(|entry| progress(entry.header.rows.into()));
        chunks.map(|entry| (self.count(filter, entry), also(entry)).0).sum()
    }

    fn counted_chunks<'s>(
        &'s self,
        filter: &'s ProcessFilter,
        is_wanted: impl Fn(Kind) -> bool + Copy,
    ) -> impl Iterator<Item = &'s ChunkEntry> {
        let process = self.process(filter);
        let nodes = process.graph_nodes.iter();
        self.chunks_of(filter, is_wanted)
            .chain(nodes.filter(|it| filter.may_hold(it.header.kind, process.to_timeline(it.header.time))))
    }

    fn count(&self, filter: &ProcessFilter, entry: &ChunkEntry) -> Counts {
        let (kind, mut counts) = (entry.header.kind, Counts::default());
        entry.copies.iter().for_each(|&copy| self.timeline.verify(copy));
        let Some(chunk) = self.timeline.decoded(entry) else {
            if DecodedChunk::row_bytes(kind).is_none() {
                self.timeline.verify(entry.address);
                *counts.of_kind(kind) = entry.header.rows.into();
            }
            return counts;
        };
        counts.untimed = self.for_each_selected_row(filter, entry, &chunk, true, |row, time, launch| {
            match row {
                Row::Range(range) if range.style == RangeStyle::Mark => counts.marks += 1,
                _ => *counts.of_kind(kind) += 1,
            }
            counts.open += u64::from(row.is_open());
            counts.unlinked += u64::from(launch.is_none() && row.queue().is_some());
            counts.skewed += u64::from(launch.is_some_and(|launch| time.start < launch));
        });
        counts
    }

    /// Calls `each` for every selected row of a chunk, with its time and, if `wants_launches`, the start of its launch.
    /// Returns how many rows were left out only because they have no time.
    pub(crate) fn for_each_selected_row(
        &self,
        filter: &ProcessFilter,
        entry: &ChunkEntry,
        chunk: &DecodedChunk,
        wants_launches: bool,
        mut each: impl FnMut(Row, Interval, Option<i64>),
    ) -> u64 {
        let process = self.process(filter);
        let links = is_gpu_work(entry.header.kind) && (wants_launches || !filter.launch_windows.is_empty());
        let (mut work, mut untimed) = (Vec::new(), 0);
        for (row_index, row) in chunk.rows().enumerate() {
            let time = process.to_timeline(row.time());
            if !filter.holds(chunk, row, time) {
                untimed +=
                    u64::from(!time.is_timed() && filter.is_all_time() && filter.shows_category(chunk.category(row)));
            } else if let Some(id) = row.correlation().filter(|_| links) {
                work.push((WorkQuery { id, start: row.time().start }, row_index));
            } else if !links || filter.holds_work(chunk.category(row), time, None) {
                each(row, time, None);
            }
        }
        let linker = Linker { timeline: self.timeline, process, near: entry.header.time.start };
        for (&(_, row_index), launch) in work.iter().zip(linker.find_launches(work.iter().map(|&(work, _)| work))) {
            let row = chunk.row(row_index);
            let time = process.to_timeline(row.time());
            let launch = launch.map(|call| process.to_timeline(call.time).start);
            if filter.holds_work(chunk.category(row), time, launch) {
                each(row, time, launch);
            }
        }
        untimed
    }
}
