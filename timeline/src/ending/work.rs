//! GPU work that CUPTI had not finished with: `Pending` rows, and the untimed rows of a process that exited.

use std::collections::{BTreeMap, BTreeSet};

use cuflow_format::{Call, Correlation, Event, Note, NoteKind, Pending, Queue, Work};

use super::{EndReader, SECOND, StreamState, Unfinished, tally};
use crate::Row;
use crate::chunks::decoded::{ById, is_gpu_work};

/// Several times what the recorder writes of one stall.
const PENDING_ROWS: u32 = 1 << 14;
/// An exit writes the work in flight last.
const LAST_CHUNKS: usize = 32;
/// Finished work is recorded within this time.
const STALL_TIMEOUT: i64 = SECOND;

/// A correlation id and a graph node.
type Identity = (Correlation, u64);

struct Operation<'t> {
    identity: Identity,
    queue: Queue,
    name: &'t str,
    /// When it was first seen pending.
    seen: Option<i64>,
    /// When it was last seen pending. Each segment and snapshot lists it again.
    last_seen: Option<i64>,
    is_untimed: bool,
    may_be_first: bool,
}

/// What the last chunks of GPU work hold.
#[derive(Default)]
struct Latest<'t> {
    untimed: Vec<Operation<'t>>,
    /// For each device and stream, the highest id and the latest end of its finished work.
    finished: BTreeMap<(u32, u32), (Correlation, i64)>,
}

impl Operation<'_> {
    fn stream(&self) -> (u32, u32) {
        (self.queue.device, self.queue.stream)
    }
}

impl<'t> EndReader<'t> {
    pub(super) fn unfinished_work(&self) -> Option<Unfinished> {
        let pending = self.pending();
        if pending.is_empty() && !self.is_our_recording() {
            return None;
        }
        let Latest { untimed, finished } = self.latest_work();
        let mut operations = merged(pending.into_iter().chain(untimed));
        // A stream runs in order, so later work shows that this ended, even if its own row was lost.
        operations.retain(|it| {
            !finished.get(&it.stream()).is_some_and(|&(id, end)| id > it.identity.0 && Some(end) > it.seen)
        });
        let progress = self.remove_finished(&mut operations);
        self.remove_unwatched(&mut operations);

        let mut by_stream = BTreeMap::<_, Vec<_>>::new();
        operations.iter().enumerate().for_each(|(index, it)| by_stream.entry(it.stream()).or_default().push(index));
        let mut by_stream: Vec<_> = by_stream.into_values().collect();
        let is_running = |it: &Operation| self.process.is_light() && it.seen.is_some() && !it.may_be_first;
        by_stream.sort_unstable_by_key(|indexes| (!is_running(&operations[indexes[0]]), indexes[0]));
        let describe = |indexes: &Vec<usize>| {
            let (first, launch) = (&operations[indexes[0]], self.launch(operations[indexes[0]].identity.0));
            let began = launch.map(|call| call.time.start).or(first.seen);
            let began = began.max(finished.get(&first.stream()).map(|&(_, end)| end).filter(|_| began.is_some()));
            let around = launch.filter(|_| indexes[0] == by_stream[0][0]).map(|call| self.ranges_around(&call));
            let (launched_in, collective) = around.unwrap_or_default();
            let suspects = indexes.iter().map(|&index| &operations[index]).filter(|it| it.may_be_first);
            let alternatives = BTreeSet::from_iter(suspects.map(|it| it.name).filter(|&name| name != first.name));
            StreamState {
                device: Some(first.queue.device),
                stream: Some(first.queue.stream),
                name: first.name.into(),
                alternatives: alternatives.into_iter().map(String::from).collect(),
                is_running: is_running(first),
                in_graph: first.identity.1 != 0,
                waited_ns: began.map(|began| self.since(began)),
                launched_by: launch.map(|call| self.process.symbol(call.name).short.to_string()),
                launched_in,
                collective,
                queued: tally(indexes[1..].iter().map(|&index| operations[index].name)),
            }
        };
        let (oldest, streams) = (operations.first()?, Vec::from_iter(by_stream.iter().map(describe)));
        let stalled = match (oldest.seen, progress) {
            // Earlier work has finished since this was seen pending, so the queue may simply be draining.
            (Some(seen), Some(end)) if end > seen => self.since(end) >= STALL_TIMEOUT,
            (Some(_), _) => true,
            (None, _) => streams[0].waited_ns >= Some(STALL_TIMEOUT),
        };
        (stalled || operations.iter().any(|it| it.is_untimed)).then_some(Unfinished { stalled, streams })
    }

    /// The latest `Pending` rows, in the order they were written.
    fn pending(&self) -> Vec<Operation<'t>> {
        let mut chunks: Vec<_> =
            self.process.other_chunks.iter().filter(|it| it.header.kind == Pending::KIND).collect();
        chunks.sort_by_key(|entry| entry.header.time.start);
        let mut rows = 0;
        let older = chunks.iter().rposition(|entry| {
            rows += entry.header.rows.max(1);
            rows >= PENDING_ROWS
        });
        let batches = chunks[older.unwrap_or(0)..].iter().filter_map(|entry| self.timeline.batch::<Pending>(entry));
        let operation = |row: Pending| {
            let name = match row.work {
                Work::Kernel => &self.process.symbol(row.name).short,
                other => name_of(other),
            };
            let (identity, seen) = ((row.correlation?, row.node), Some(row.time.start));
            Some(Operation {
                identity,
                queue: row.queue,
                name,
                seen,
                last_seen: seen,
                is_untimed: false,
                may_be_first: row.may_be_first,
            })
        };
        batches.flat_map(|batch| batch.rows).filter_map(operation).collect()
    }

    fn latest_work(&self) -> Latest<'t> {
        let (chunks, mut latest) = (self.chunks(is_gpu_work), Latest::default());
        for chunk in self.decode_all(chunks[chunks.len().saturating_sub(LAST_CHUNKS)..].iter().copied()) {
            for row in chunk.rows() {
                let Some((identity, queue)) = identity_of(row).zip(row.queue()) else { continue };
                if row.time().is_timed() {
                    let (id, end) = (identity.0, row.time().end);
                    let last = latest.finished.entry((queue.device, queue.stream)).or_insert((id, end));
                    *last = (last.0.max(id), last.1.max(end));
                    continue;
                }
                let name = match row {
                    Row::Kernel(kernel) => &self.process.symbol(kernel.name).short,
                    Row::Memcpy(_) => name_of(Work::Memcpy),
                    Row::Memset(_) => name_of(Work::Memset),
                    _ => name_of(Work::GraphRun),
                };
                latest.untimed.push(Operation {
                    identity,
                    queue,
                    name,
                    seen: None,
                    last_seen: None,
                    is_untimed: true,
                    may_be_first: false,
                });
            }
        }
        latest
    }

    /// Removes the operations that did finish. Returns the latest end among those that were launched no later than the
    /// oldest remaining operation.
    fn remove_finished(&self, operations: &mut Vec<Operation>) -> Option<i64> {
        let mut ends: BTreeMap<Identity, Option<i64>> = operations.iter().map(|it| (it.identity, None)).collect();
        let indexes: BTreeSet<_> =
            ends.keys().flat_map(|&(id, _)| self.process.ids().overlapping(&(id..=id))).collect();
        for entry in indexes.into_iter().map(|index| &self.process.chunks[index]) {
            if !is_gpu_work(entry.header.kind) {
                continue;
            }
            let Some(chunk) = self.timeline.decoded(entry) else {
                // Damage is no evidence of a hang.
                let (first, last) = entry.header.correlations().into_inner();
                ends.range_mut((first, 0)..=(last, u64::MAX)).for_each(|(_, end)| *end = Some(entry.header.time.end));
                continue;
            };
            for row in chunk.rows().filter(|row| row.time().is_timed()) {
                if let Some(end) = identity_of(row).and_then(|identity| ends.get_mut(&identity)) {
                    *end = Some(row.time().end);
                }
            }
        }
        operations.retain(|it| ends[&it.identity].is_none());
        ends.range(..=(operations.first()?.identity.0, u64::MAX)).filter_map(|(_, &end)| end).max()
    }

    /// Removes work whose end may have gone unrecorded. A pause does not lose work that was seen pending, because CUPTI
    /// stays attached until that work ends.
    fn remove_unwatched(&self, operations: &mut Vec<Operation>) {
        let losses =
            self.notes(NoteKind::Incomplete).map(|time| time.start).filter(|&at| self.since(at) > STALL_TIMEOUT);
        let holes =
            self.process.notes.iter().filter(|note| note.text == Note::MISSING_SEGMENT).map(|note| note.time.start);
        let blind = losses.chain(holes).max();
        let blind_or_paused = blind.max(self.last_pause());
        operations.retain(|it| match it.last_seen {
            Some(_) => it.last_seen > blind,
            None => blind_or_paused.is_none() || self.launch(it.identity.0).map(|it| it.time.start) > blind_or_paused,
        });
    }

    /// The outermost call with this id.
    fn launch(&self, id: Correlation) -> Option<Call> {
        let chunks = self.process.ids().overlapping(&(id..=id)).into_iter().map(|index| &self.process.chunks[index]);
        let calls = self.decode_all(chunks.filter(|entry| entry.header.kind == Call::KIND)).filter_map(|chunk| {
            let ById { ids, rows } = chunk.by_id();
            let first = ids.partition_point(|&other| other < id);
            chunk.with_call(*rows.get(first).filter(|_| ids[first] == id)?, Call::clone)
        });
        calls.min_by_key(|call| call.time.start)
    }
}

/// Merges repeated operations, and sorts them by launch. The nodes of a graph share an id, and keep the order that they
/// came in.
fn merged<'t>(all: impl Iterator<Item = Operation<'t>>) -> Vec<Operation<'t>> {
    let (mut distinct, mut indexes) = (Vec::<Operation>::new(), foldhash::HashMap::default());
    for operation in all {
        let index = *indexes.entry(operation.identity).or_insert(distinct.len());
        match distinct.get_mut(index) {
            Some(first) => {
                first.is_untimed |= operation.is_untimed;
                first.last_seen = first.last_seen.max(operation.last_seen);
            }
            None => distinct.push(operation),
        }
    }
    distinct.sort_by_key(|operation| operation.identity.0);
    distinct
}

fn identity_of(row: Row) -> Option<Identity> {
    let node = match row {
        Row::Kernel(kernel) => kernel.node,
        Row::Memcpy(copy) => copy.node,
        Row::Memset(set) => set.node,
        _ => 0,
    };
    Some((row.correlation()?, node))
}

fn name_of(work: Work) -> &'static str {
    match work {
        Work::Memcpy => "copy",
        Work::Memset => "memset",
        Work::GraphRun => "graph replay",
        Work::Kernel | Work::Unknown => "GPU work",
    }
}
