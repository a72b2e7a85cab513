//! Finds the call that launched GPU work, and the work that a call launched.
//!
//! Work can start long after its launch, or have none, so nothing is held while waiting for its other half. Each side
//! looks the other up in the chunks whose range of ids fits. Both sides use one rule, [`FoundCall::fit`], so they
//! agree.

use std::cell::Cell;
use std::cmp::Reverse;

use cuflow_format::{Api, Call, Correlation, Event, Interval, Kind, Queue, Symbol};

use crate::catalog::ChunkEntry;
use crate::chunks::decoded::{ById, is_gpu_work};
use crate::util::sort::sort_nearly_sorted;
use crate::{DecodedChunk, Process, Timeline};

/// A call that begins after its work is a clock error, so it counts as this many times further away.
const SKEW_WEIGHT: i64 = 16;
/// A call that begins this much later than some work is another use of the id.
const MAX_SKEW: i64 = 60_000_000_000;

/// When a chunk uses one id many times, only this many uses on each side of the wanted time are looked at.
const NEIGHBOURS: usize = 32;

#[inline]
fn distance(call: Interval, work_start: i64) -> Option<i64> {
    match call.start.saturating_sub(work_start) {
        ..=0 => Some(work_start.saturating_sub(call.end).max(0)),
        skew @ ..=MAX_SKEW => Some(skew * SKEW_WEIGHT),
        _ => None,
    }
}

/// GPU work whose launch is to be found. Times here are on the process's own clock.
#[derive(Clone, Copy)]
pub(crate) struct WorkQuery {
    pub id: Correlation,
    pub start: i64,
}

/// The call that launched some [`WorkQuery`].
#[derive(Clone, Copy)]
pub(crate) struct FoundCall {
    pub time: Interval,
    pub number: u64,
    pub api: Api,
    pub thread: i64,
    pub name: Symbol,
}

impl FoundCall {
    /// How well this call fits as the launch of work that has its id. The smallest value fits best.
    ///
    /// A call is never further from a moment than a call inside it, and it wins the tie, so the outermost is chosen.
    fn fit(&self, work: &WorkQuery) -> impl Ord + use<> {
        (distance(self.time, work.start), self.time.start, Reverse(self.time.end), self.api, self.number)
    }
}

/// A call whose GPU work is to be found.
#[derive(Clone, Copy)]
pub(crate) struct CallQuery {
    id: Correlation,
    time: Interval,
    number: u64,
    tag: usize,
    /// Work that starts outside this is nearer to another use of the id.
    reach: Interval,
    has_rival: bool,
}

impl CallQuery {
    pub fn new(id: Correlation, time: Interval, number: u64, tag: usize) -> Self {
        let reach = Interval::new(time.start.saturating_sub(MAX_SKEW), i64::MAX);
        Self { id, time, number, tag, reach, has_rival: false }
    }
}

/// Work that a [`CallQuery`] launched.
#[derive(Clone, Copy)]
pub(crate) struct FoundWork {
    /// The tag of the [`CallQuery`].
    pub tag: usize,
    pub number: u64,
    pub time: Interval,
    pub queue: Queue,
    pub kind: Kind,
}

trait Query {
    fn id(&self) -> Correlation;
}

/// A query, with its index in the order given.
impl Query for (WorkQuery, usize) {
    fn id(&self) -> Correlation {
        self.0.id
    }
}

impl Query for CallQuery {
    fn id(&self) -> Correlation {
        self.id
    }
}

/// Links calls and work in one process, for events around one time.
pub(crate) struct Linker<'a> {
    pub timeline: &'a Timeline,
    pub process: &'a Process,
    /// On the process's own clock. It only orders the search.
    pub near: i64,
}

impl Linker<'_> {
    /// The launch of each piece of work, in the order given.
    pub fn find_launches(&self, work: impl IntoIterator<Item = WorkQuery>) -> Vec<Option<FoundCall>> {
        let queries = Vec::from_iter(work.into_iter().zip(0..));
        self.find_some_launches(queries.len(), queries)
    }

    /// The same, for `count` pieces of which only those with an id are given, each with its index.
    pub fn find_some_launches(&self, count: usize, mut queries: Vec<(WorkQuery, usize)>) -> Vec<Option<FoundCall>> {
        sort_nearly_sorted(&mut queries, Query::id);
        let mut found = vec![None::<FoundCall>; count];
        let best = Cell::from_mut(&mut found[..]).as_slice_of_cells();
        let may_improve = |&(work, index): &(WorkQuery, usize), chunk_time| {
            let is_no_nearer = |least, best: FoundCall| Some(least) <= distance(best.time, work.start);
            distance(chunk_time, work.start)
                .is_some_and(|it| best[index].get().is_none_or(|best| is_no_nearer(it, best)))
        };
        self.search(
            is_call,
            &mut queries,
            may_improve,
            |(work, _)| Interval::at(work.start),
            #[inline(always)]
            |&mut (work, index), row, entry, chunk| {
                let number = entry.first_row + u64::from(row);
                let read = |&Call { time, api, thread, name, .. }: &Call| FoundCall { time, number, api, thread, name };
                let Some(call) = chunk.with_call(row, read) else { return };
                if distance(call.time, work.start).is_some()
                    && best[index].get().is_none_or(|best| call.fit(&work) < best.fit(&work))
                {
                    best[index].set(Some(call));
                }
            },
        );
        found
    }

    /// The work that each call launched, in order of tag and then of start.
    pub fn find_work(&self, mut queries: Vec<CallQuery>) -> Vec<FoundWork> {
        sort_nearly_sorted(&mut queries, CallQuery::id);
        let in_reach = |query: &CallQuery, chunk_time| query.reach.overlaps(chunk_time);
        self.search(
            is_call,
            &mut queries,
            in_reach,
            |query| Interval::at(query.time.start),
            |query, row, entry, chunk| {
                let rival = chunk.time(row);
                query.has_rival |= entry.first_row + u64::from(row) != query.number;
                if rival.start > query.time.end {
                    query.reach.end = query.reach.end.min(rival.start);
                } else if rival.end < query.time.start {
                    query.reach.start = query.reach.start.max(rival.end);
                }
            },
        );

        let mut found = Vec::with_capacity(queries.len());
        let (mut claims, mut disputed) = (Vec::new(), Vec::new());
        self.search(
            is_gpu_work,
            &mut queries,
            in_reach,
            |query| query.reach,
            |query, row, entry, chunk| {
                let Some(queue) = chunk.row(row.into()).queue() else { return };
                let (number, time) = (entry.first_row + u64::from(row), chunk.time(row));
                let work = FoundWork { tag: query.tag, number, time, queue, kind: entry.header.kind };
                match (query.reach.overlaps(Interval::at(time.start)), query.has_rival) {
                    (false, _) => {}
                    (true, false) => found.push(work),
                    (true, true) => {
                        disputed.push(WorkQuery { id: query.id, start: time.start });
                        claims.push((query.number, work));
                    }
                }
            },
        );
        for ((claimant, work), launch) in claims.into_iter().zip(self.find_launches(disputed)) {
            found.extend(launch.filter(|launch| launch.number == claimant).map(|_| work));
        }
        found.sort_by_key(|work| (work.tag, work.time.start, work.number));
        found
    }

    /// Calls `visit` for each query with the rows that have its id and begin in or near its `starts`. `queries` must be
    /// sorted by id.
    ///
    /// Nearer chunks come first, and one whose time no query `wants` is not read. So a trace that uses its ids many
    /// times over costs little more than one that does not.
    fn search<S: Query>(
        &self,
        is_wanted_kind: fn(Kind) -> bool,
        queries: &mut [S],
        wants: impl Fn(&S, Interval) -> bool,
        starts: impl Fn(&S) -> Interval,
        mut visit: impl FnMut(&mut S, u16, &ChunkEntry, &DecodedChunk),
    ) {
        let Some((first, last)) = queries.first().map(S::id).zip(queries.last().map(S::id)) else { return };
        let all = &self.process.chunks;
        let mut chunk_indexes = self.process.ids().overlapping(&(first..=last));
        chunk_indexes.retain(|&index| is_wanted_kind(all[index].header.kind) && all[index].header.time.is_timed());
        chunk_indexes.sort_unstable_by_key(|&index| (all[index].header.time.start.abs_diff(self.near), index));
        for entry in chunk_indexes.into_iter().map(|index| &all[index]) {
            let ids = entry.header.correlations();
            let from = queries.partition_point(|query| query.id() < *ids.start());
            let count = queries[from..].partition_point(|query| query.id() <= *ids.end());
            let queries = &mut queries[from..][..count];
            let is_wanted = queries.iter().any(|query| wants(query, entry.header.time));
            let Some(chunk) = is_wanted.then(|| self.timeline.decoded(entry)).flatten() else { continue };
            let ById { ids, rows } = chunk.by_id();
            let (ids, rows, mut first) = (&ids[..], &rows[..ids.len()], 0);
            for query in queries {
                let id = query.id();
                first += count_before(&ids[first..], id);
                let candidates = match ids[first..] {
                    // The usual case, in which asking `wants` would cost as much as the visit.
                    [own, next, ..] if own == id && next != id => &rows[first..=first],
                    [own, ..] if own == id && wants(query, entry.header.time) => {
                        let count = count_before(&ids[first..], Correlation(id.0.saturating_add(1)));
                        near(&chunk, &rows[first..][..count], starts(query))
                    }
                    _ => continue,
                };
                for &row in candidates {
                    visit(query, row, entry, &chunk);
                }
            }
        }
    }
}

/// There are one or two before a kernel's id, and many before a rare kind's.
#[inline(always)]
fn count_before(ids: &[Correlation], id: Correlation) -> usize {
    let near = ids.iter().take(NEIGHBOURS).position(|&other| other >= id);
    near.unwrap_or_else(|| ids.partition_point(|&other| other < id))
}

/// A trace may give all its events one id, so many rows are narrowed down by time.
#[inline(always)]
fn near<'c>(chunk: &DecodedChunk, rows: &'c [u16], starts: Interval) -> &'c [u16] {
    if rows.len() <= 2 * NEIGHBOURS {
        return rows;
    }
    let first = rows.partition_point(|&row| chunk.time(row).start < starts.start);
    let end = rows.partition_point(|&row| chunk.time(row).start <= starts.end).max(first);
    &rows[first.saturating_sub(NEIGHBOURS)..rows.len().min(end + NEIGHBOURS)]
}

fn is_call(kind: Kind) -> bool {
    kind == Call::KIND
}
