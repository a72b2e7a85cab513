//! Which threads launch kernels on which streams. That tells which thread another may be working for.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use cuflow_format::{Event, Interval, Kernel};

use crate::catalog::ChunkEntry;
use crate::links::{FoundCall, Linker, WorkQuery};
use crate::util::interval_tree::IntervalTree;
use crate::{Process, Timeline};

/// A device and a stream of it.
pub(super) type Stream = (u32, u32);

/// A thread counts as a user of a stream in the period of its kernel and in those on either side. So a window of a
/// long trace reads little beyond itself.
const PERIOD: i64 = 10_000_000_000;

pub(super) struct Index {
    chunks: IntervalTree<i64>,
    /// For each of the process's chunks that has been read.
    uses: Vec<OnceLock<Box<[Use]>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Use {
    period: i64,
    thread: i64,
    stream: Stream,
}

/// The threads and their streams around one time.
#[derive(Default)]
pub(super) struct StreamUsers {
    period: Option<i64>,
    pairs: BTreeSet<(i64, Stream)>,
    by_stream: BTreeSet<(Stream, i64)>,
}

/// What [`StreamUsers`] says for `time` stays true until the returned time.
pub(super) fn end_of_period(time: i64) -> i64 {
    (time.div_euclid(PERIOD) + 1).saturating_mul(PERIOD)
}

impl StreamUsers {
    /// `time` is on the process's own clock.
    pub fn move_to(&mut self, timeline: &Timeline, process: &Process, time: i64) {
        let period = time.div_euclid(PERIOD);
        if self.period.replace(period) == Some(period) {
            return;
        }
        let index = process.phases.streams.get_or_init(|| Index::new(process));
        let periods = period - 1..=period + 1;
        let mut chunk_indexes = index.chunks.overlapping(&periods);
        // Nearest first, so that time slices that load side by side begin with different chunks.
        chunk_indexes.sort_unstable_by_key(|&chunk_index| process.chunks[chunk_index].header.time.start.abs_diff(time));
        let uses = |chunk_index: usize| {
            index.uses[chunk_index].get_or_init(|| uses_in(timeline, process, &process.chunks[chunk_index]))
        };
        let near = chunk_indexes.into_iter().flat_map(uses).filter(|found| periods.contains(&found.period));
        self.pairs = near.map(|found| (found.thread, found.stream)).collect();
        self.by_stream = self.pairs.iter().map(|&(thread, stream)| (stream, thread)).collect();
    }

    pub fn threads_on(&self, stream: Stream) -> impl Iterator<Item = i64> {
        self.by_stream.range((stream, i64::MIN)..=(stream, i64::MAX)).map(|&(_, thread)| thread)
    }

    pub fn uses(&self, thread: i64, stream: Stream) -> bool {
        self.pairs.contains(&(thread, stream))
    }

    pub fn share_a_stream(&self, one: i64, other: i64) -> bool {
        let mut streams = self.pairs.range((one, (0, 0))..=(one, (u32::MAX, u32::MAX)));
        streams.any(|&(_, stream)| self.uses(other, stream))
    }
}

impl Index {
    fn new(process: &Process) -> Self {
        let periods = |(chunk_index, ChunkEntry { header, .. }): (usize, &ChunkEntry)| {
            let periods = header.time.start.div_euclid(PERIOD)..=header.time.end.div_euclid(PERIOD);
            (header.kind == Kernel::KIND).then_some((chunk_index, periods))
        };
        let chunks = IntervalTree::new(process.chunks.iter().enumerate().filter_map(periods));
        Self { chunks, uses: vec![OnceLock::new(); process.chunks.len()] }
    }
}

fn uses_in(timeline: &Timeline, process: &Process, entry: &ChunkEntry) -> Box<[Use]> {
    let Some(chunk) = timeline.decoded(entry) else { return Box::default() };
    let work = chunk.keys().map(|(id, time, _)| WorkQuery { id, start: time.start });
    let launches = Linker { timeline, process, near: entry.header.time.start }.find_launches(work);
    let describe = |((_, time, row), launch): ((_, Interval, u16), Option<FoundCall>)| {
        let (queue, thread) = (chunk.with_kernel(row, |kernel| kernel.queue)?, launch?.thread);
        Some(Use { period: time.start.div_euclid(PERIOD), thread, stream: (queue.device, queue.stream) })
    };
    let mut uses = Vec::from_iter(chunk.keys().zip(launches).filter_map(describe));
    uses.dedup();
    BTreeSet::from_iter(uses).into_iter().collect()
}
