//! Finds the ranges that are open at some moments.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};

use cuflow_format::{Interval, RangeStyle, Role, SpanStyle};

use crate::chunks::decoded::holds_annotations;
use crate::util::interval_tree::IntervalTree;
use crate::{DecodedChunk, Process, Row, Timeline};

pub(crate) struct Index {
    /// The process's captured ranges are numbered after its events.
    chunks: IntervalTree<i64>,
    /// For each of the process's chunks that has been read, the time that its ranges cover. Most imported chunks
    /// hold only operators and frames, and are never read twice.
    covers: Vec<OnceLock<Interval>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Nested,
    /// It may overlap others of its name.
    Free,
    External,
    /// Not a phase, but a sign that its thread runs a backward pass for another. Before PyTorch 2, that thread has no
    /// name to recognise it by.
    AutogradStep,
}

#[derive(Clone, Copy)]
pub(crate) struct Range {
    /// On the process's own clock, and half open.
    pub time: Interval,
    pub thread: i64,
    /// `depth` and `number` order ranges with equal times: the lower encloses the higher.
    depth: u32,
    pub number: u64,
    pub style: Style,
    /// In [`FoundRanges::chunks`].
    pub chunk: u32,
    pub row: u16,
}

#[derive(Default)]
pub(crate) struct FoundRanges {
    pub chunks: Vec<Arc<DecodedChunk>>,
    /// In order of start, each before those inside it.
    pub ranges: Vec<Range>,
}

impl Index {
    pub fn new(process: &Process) -> Self {
        let chunks = process.chunks.iter().enumerate().filter(|(_, entry)| holds_annotations(entry.header.kind));
        let chunks = chunks.chain((process.chunks.len()..).zip(&process.captured_ranges));
        Self {
            chunks: IntervalTree::new(
                chunks.map(|(chunk_index, entry)| (chunk_index, entry.header.time.start..=entry.header.time.end)),
            ),
            covers: vec![OnceLock::new(); process.chunks.len() + process.captured_ranges.len()],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The ranges that are open at any of the `times`, which must be in order. The result thus includes the parents of
    /// each range. `describe` says which rows are ranges, and must be the same in each call.
    pub fn around(
        &self,
        (timeline, process): (&Timeline, &Process),
        times: &[i64],
        describe: impl Fn(&DecodedChunk, Row) -> Option<(i64, Style)>,
        is_shown: impl Fn(&str) -> bool,
    ) -> FoundRanges {
        let mut found = FoundRanges::default();
        let Some((&first, &last)) = times.first().zip(times.last()) else { return found };
        let is_asked = |time: Interval| {
            time.overlaps(Interval::new(first, last)) && times[times.partition_point(|&at| at < time.start)] <= time.end
        };
        for chunk_index in self.chunks.overlapping(&(first..=last)) {
            let entry = process.chunks.get(chunk_index);
            let entry = entry.unwrap_or_else(|| &process.captured_ranges[chunk_index - process.chunks.len()]);
            let is_wanted = is_asked(*self.covers[chunk_index].get().unwrap_or(&entry.header.time));
            let Some(chunk) = is_wanted.then(|| timeline.decoded(entry)).flatten() else { continue };
            self.covers[chunk_index].get_or_init(|| {
                let ranges = chunk.rows().filter(|&row| describe(&chunk, row).is_some());
                ranges.map(Row::time).fold(Interval::EMPTY, Interval::cover)
            });
            let before = found.ranges.len();
            for (row, at) in chunk.rows().zip(0..=u16::MAX).filter(|(row, _)| is_asked(row.time())) {
                let Some((thread, style)) = describe(&chunk, row) else { continue };
                if style == Style::AutogradStep || is_shown(chunk.category(row)) {
                    // A range that never ended also holds a launch at the very end of the recording.
                    let time = Interval { end: row.time().end.saturating_add(row.is_open().into()), ..row.time() };
                    let (number, chunk) = (entry.first_row + u64::from(at), found.chunks.len() as u32);
                    let depth = if let Row::Range(range) = row { range.depth } else { 0 };
                    found.ranges.push(Range { time, thread, depth, number, style, chunk, row: at });
                }
            }
            found.chunks.extend((found.ranges.len() > before).then_some(chunk));
        }
        found
            .ranges
            .sort_unstable_by_key(|range| (range.time.start, Reverse(range.time.end), range.depth, range.number));
        if let Some(first) = process.captured_ranges.first() {
            // A copy is never longer than its range, so it gives way to that.
            let mut seen = foldhash::HashSet::default();
            found
                .ranges
                .retain(|range| seen.insert((range.thread, range.time.start)) || range.number < first.first_row);
        }
        found
    }
}

/// The thread and style of a row, if phases depend on it.
pub(super) fn describe(chunk: &DecodedChunk, row: Row) -> Option<(i64, Style)> {
    match (row, chunk.annotation(row)) {
        (Row::Range(range), Some(_)) => match range.style {
            RangeStyle::External => Some((range.thread, Style::External)),
            RangeStyle::Free => Some((range.thread, Style::Free)),
            _ => Some((range.thread, Style::Nested)),
        },
        (Row::Span(span), Some(_)) if span.style == SpanStyle::Async => Some((span.track, Style::Free)),
        (Row::Span(span), Some(_)) => Some((span.track, Style::Nested)),
        (Row::Span(span), None) if span.device.is_none() && span.role == Role::BackwardOperator => {
            Some((span.track, Style::AutogradStep))
        }
        _ => None,
    }
}
