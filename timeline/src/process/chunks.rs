//! Finds a process's chunks by kind and by time, and sums them up. A long recording has a million, and many readers ask.

use std::sync::OnceLock;

use cuflow_format::{Correlation, Interval, Kind};

use crate::catalog::ChunkEntry;
use crate::util::interval_tree::IntervalTree;
use crate::{DenseMap, Process};

/// Each is built when first asked for, so none may be while the timeline is being opened.
#[derive(Default)]
pub(super) struct Indexes {
    kinds: OnceLock<Vec<(Kind, Totals)>>,
    /// Of [`Process::chunks`], and of [`Process::other_chunks`].
    times: [OnceLock<IntervalTree<i64>>; 2],
}

/// Of some chunks of events. Times are on the process's own clock.
#[derive(Clone, Copy)]
pub(crate) struct Totals {
    pub rows: u64,
    pub time: Interval,
    /// The earliest end of a timed chunk.
    pub first_end: i64,
    pub lowest_id: Correlation,
    /// None if there is no chunk.
    pub highest_id: Option<Correlation>,
    /// In some chunk, no row has an id.
    pub lacks_ids: bool,
}

impl Totals {
    const NONE: Self = Self {
        rows: 0,
        time: Interval::EMPTY,
        first_end: i64::MAX,
        lowest_id: Correlation(u64::MAX),
        highest_id: None,
        lacks_ids: false,
    };

    fn of(ChunkEntry { header, .. }: &ChunkEntry) -> Self {
        let ids = header.correlations();
        Self {
            rows: header.rows.into(),
            time: header.time,
            first_end: if header.time.is_timed() { header.time.end } else { i64::MAX },
            lowest_id: *ids.start(),
            highest_id: Some(*ids.end()),
            lacks_ids: ids.is_empty(),
        }
    }

    fn join(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            time: self.time.cover(other.time),
            first_end: self.first_end.min(other.first_end),
            lowest_id: self.lowest_id.min(other.lowest_id),
            highest_id: self.highest_id.max(other.highest_id),
            lacks_ids: self.lacks_ids || other.lacks_ids,
        }
    }
}

impl Process {
    /// For each kind in [`Process::chunks`].
    pub(crate) fn kinds(&self) -> &[(Kind, Totals)] {
        self.indexes.kinds.get_or_init(|| {
            let mut kinds = DenseMap::default();
            for entry in &self.chunks {
                let totals = kinds.entry(entry.header.kind, || Totals::NONE);
                *totals = totals.join(Totals::of(entry));
            }
            kinds.into_entries()
        })
    }

    pub(crate) fn totals(&self, is_wanted: impl Fn(Kind) -> bool) -> Totals {
        self.kinds().iter().filter(|(kind, _)| is_wanted(*kind)).map(|it| it.1).fold(Totals::NONE, Totals::join)
    }

    /// Some kinds of [`Process::chunks`]. It takes no time if there are none.
    pub(crate) fn chunks_of(&self, is_wanted: impl Fn(Kind) -> bool) -> impl Iterator<Item = &ChunkEntry> {
        let chunks = if self.kinds().iter().any(|(kind, _)| is_wanted(*kind)) { &self.chunks[..] } else { &[] };
        chunks.iter().filter(move |entry| is_wanted(entry.header.kind))
    }

    /// Moves it on the timeline.
    pub(crate) fn shift_by(&mut self, offset: i64) {
        self.shift += i128::from(offset);
        self.indexes.times = Default::default();
    }

    /// Those of [`Process::chunks`] that overlap a stretch of timeline time, in their order.
    pub(crate) fn chunks_during(&self, time: Interval) -> Vec<&ChunkEntry> {
        self.overlapping(&self.chunks, &self.indexes.times[0], time)
    }

    /// The same for [`Process::other_chunks`].
    pub(crate) fn other_chunks_during(&self, time: Interval) -> Vec<&ChunkEntry> {
        self.overlapping(&self.other_chunks, &self.indexes.times[1], time)
    }

    fn overlapping<'c>(
        &self,
        chunks: &'c [ChunkEntry],
        tree: &OnceLock<IntervalTree<i64>>,
        time: Interval,
    ) -> Vec<&'c ChunkEntry> {
        let times = chunks.iter().map(|entry| self.to_timeline(entry.header.time));
        let tree = tree.get_or_init(|| IntervalTree::new(times.map(|time| time.start..=time.end).enumerate()));
        let mut found = tree.overlapping(&(time.start..=time.end));
        found.sort_unstable();
        found.into_iter().map(|index| &chunks[index]).collect()
    }
}
