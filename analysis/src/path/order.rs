//! What waits for what: from the trace's own records where it has them, and otherwise from the times.

use std::collections::VecDeque;

use cuflow_format::{Dependency, DependencyKind, GraphEdge, GraphNode};
use cuflow_meaning::CallKind;
use cuflow_timeline::{Process, View};

use super::Evidence;
use super::events::{Call, Events};
use super::gpu::LONGEST_USUAL;
use super::label::WaitKind;
use crate::idle::blame::QUEUE_LENGTH;

/// Times of the GPU and of the host may disagree by this much.
pub const CLOCK_ERROR: i64 = 5_000;
/// Limits on the work for each call, in a trace with very many streams or waits.
const MAX_STREAMS: usize = 64;
const MAX_PENDING: usize = 16;
/// Each instantiation and clone of a graph copies its nodes. Empty and host nodes lie between the kernels.
const MAX_HOPS: usize = 32;

/// What a process set up once, at any time.
#[derive(Default)]
pub struct Layout {
    blocking_streams: foldhash::HashSet<u32>,
    originals: foldhash::HashMap<u64, u64>,
    /// By original nodes.
    follows: foldhash::HashMap<u64, Vec<u64>>,
}

impl Layout {
    pub fn of(view: &View, process: &Process) -> Self {
        let mut layout = Self::default();
        view.rows(process, None, |_, row: &Dependency, _| {
            layout.blocking_streams.extend(row.stream.filter(|_| row.kind == DependencyKind::BlockingStream));
        });
        view.rows(process, None, |_, row: &GraphNode, _| {
            layout.originals.extend((row.original != 0).then_some((row.node, row.original)))
        });
        view.rows(process, None, |_, row: &GraphEdge, _| {
            let [node, after] = [row.node, row.after].map(|node| layout.original(node));
            layout.follows.entry(node).or_default().push(after);
        });
        layout
    }

    fn original(&self, node: u64) -> u64 {
        std::iter::successors(Some(node), |node| self.originals.get(node).copied())
            .take(MAX_HOPS)
            .last()
            .unwrap_or(node)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// The work before it on its stream, or in its graph.
    Next,
    Recorded,
    Inferred,
    HostFunction,
    Possible,
}

/// Work is known by its position in [`Events::work`], and a call by its own in [`Events::calls`].
#[derive(Default)]
pub struct Order {
    /// The work that waits, how, and the work that it waits for.
    pub of_work: Vec<(usize, Link, usize)>,
    pub of_calls: Vec<(usize, WaitKind, usize)>,
}

struct Finder<'a> {
    events: &'a Events<'a>,
    evidence: &'a mut Evidence,
    order: Order,
    /// Positions in [`Events::streams`], by the stream's id.
    streams: foldhash::HashMap<u32, usize>,
    /// For each stream, what its next work must wait for, and how much work it had been given by then.
    pending: foldhash::HashMap<u32, (usize, Vec<usize>)>,
    recorded: foldhash::HashMap<u64, Vec<usize>>,
    /// By thread: its last launch, and when it last had a stream wait for an event that the trace does not name.
    threads: foldhash::HashMap<i64, (Option<usize>, Option<i64>)>,
    /// Launched work that had not ended, in order of launch.
    queue: VecDeque<usize>,
    has_unnamed_waits: bool,
}

impl Order {
    pub fn of<'l>(events: &Events, layout: &dyn Fn() -> &'l Layout, evidence: &mut Evidence) -> Self {
        let streams =
            events.streams.iter().enumerate().rev().map(|(at, all)| (events.work[all[0]].stream, at)).collect();
        let (order, pending, recorded, threads, queue, has_unnamed_waits) = Default::default();
        let mut finder =
            Finder { events, evidence, order, streams, pending, recorded, threads, queue, has_unnamed_waits };
        let mut has_edges = vec![false; events.calls.len()];
        for (index, call) in events.calls.iter().enumerate() {
            if call.kind == CallKind::GraphLaunch && call.work.len() > 1 {
                has_edges[index] = finder.add_graph(call, layout());
            }
            finder.add_call(index, call);
        }
        finder.add_streams(&has_edges);
        if events.streams.len() > 1 {
            finder.add_default_stream(layout);
            if finder.has_unnamed_waits || finder.evidence.recorded == 0 {
                finder.add_possible();
            }
        }
        finder.order
    }
}

impl Finder<'_> {
    fn last_of(&self, stream: &[usize], time: i64) -> Option<usize> {
        self.events.last_of(stream, |work| work.issued < time)
    }

    fn stream(&self, id: u32) -> &[usize] {
        self.streams.get(&id).map_or(&[], |&at| &self.events.streams[at])
    }

    /// The last work of each stream at `time`.
    fn tails(&self, time: i64) -> impl Iterator<Item = usize> {
        self.events.streams.iter().take(MAX_STREAMS).filter_map(move |stream| self.last_of(stream, time))
    }

    /// What must end before a stream reaches the point at which it stands at `time`.
    fn frontier(&self, id: u32, time: i64) -> Vec<usize> {
        let stream = self.stream(id);
        let pending = self.pending.get(&id).filter(|(given, _)| *given == self.events.given(stream, time));
        pending.into_iter().flat_map(|(_, all)| all.iter().copied()).chain(self.last_of(stream, time)).collect()
    }

    fn ends_by(&self, work: usize, time: i64) -> bool {
        self.events.work[work].time.end <= time.saturating_add(CLOCK_ERROR)
    }

    /// The next work of a stream waits for `others`.
    fn hold_stream(&mut self, id: u32, time: i64, link: Link, mut others: Vec<usize>) {
        let given = self.events.given(self.stream(id), time);
        if let Some(&next) = self.stream(id).get(given) {
            let (count, start) = (others.len(), self.events.work[next].time.start);
            others.retain(|&other| self.ends_by(other, start));
            self.evidence.dropped += (count - others.len()) as u64;
            self.order.of_work.extend(others.iter().map(|&other| (next, link, other)));
        }
        let pending = self.pending.entry(id).or_default();
        if pending.0 != given {
            *pending = (given, Vec::new());
        }
        pending.1.extend(others);
        pending.1.drain(..pending.1.len().saturating_sub(MAX_PENDING));
    }

    /// The work that an event stands for. None if the trace does not say.
    fn event(&self, row: &Dependency) -> Option<Vec<usize>> {
        let by_call = row.recorded_on.zip(row.recorded_by).map(|(stream, record)| {
            Vec::from_iter(self.events.last_of(self.stream(stream), |work| work.id < Some(record)))
        });
        by_call.or_else(|| self.recorded.get(&row.event).cloned())
    }

    fn add_call(&mut self, index: usize, call: &Call) {
        let (events, now, row) = (self.events, call.time.start, call.order.as_deref().copied().unwrap_or_default());
        match (row.kind, row.stream) {
            (DependencyKind::Record, Some(stream)) => _ = self.recorded.insert(row.event, self.frontier(stream, now)),
            (DependencyKind::StreamWait, stream) => match stream.zip(self.event(&row)) {
                Some((stream, others)) => {
                    self.evidence.recorded += 1;
                    self.hold_stream(stream, now, Link::Recorded, others);
                }
                None => (self.threads.entry(call.thread).or_default().1, self.has_unnamed_waits) = (Some(now), true),
            },
            (DependencyKind::HostFunction, Some(stream)) => {
                self.hold_stream(stream, now, Link::HostFunction, self.frontier(stream, now));
            }
            _ if call.kind.is_sync() || call.is_free => self.add_sync(index, call, &row),
            _ => {}
        }
        let own = &events.launched[call.work.clone()];
        let Some((&first, &last)) = own.first().zip(own.last()) else { return };
        let thread = self.threads.entry(call.thread).or_default();
        if let (_, Some(waited)) = std::mem::replace(thread, (Some(last), None)) {
            self.infer_stream_wait(first, waited);
        }
        if let Some((work, copy)) = events.blocking_copy(call) {
            self.order.of_calls.push((index, if copy.is_large() { WaitKind::LargeCopy } else { WaitKind::Sync }, work));
        }
        self.add_to_queue(index, call, own);
    }

    fn add_sync(&mut self, index: usize, call: &Call, row: &Dependency) {
        let (events, now) = (self.events, call.time.start);
        let last_launch = self.threads.get(&call.thread).and_then(|thread| thread.0);
        let ended = |work: &usize| self.ends_by(*work, call.time.end);
        let said = match (row.kind, row.stream) {
            (DependencyKind::StreamSync, Some(stream)) => Some(self.frontier(stream, now)),
            (DependencyKind::EventSync, _) => self.event(row).map(|all| all.into_iter().filter(ended).collect()),
            // A process with several GPUs waits for one of them.
            _ if call.kind == CallKind::DeviceSync || call.is_free => {
                let is_one_gpu = || {
                    events.streams.iter().take(MAX_STREAMS).all(|it| events.work[it[0]].device == events.work[0].device)
                };
                Some(self.tails(now).filter(|work| ended(work) || !call.is_free && is_one_gpu()).collect())
            }
            _ => None,
        };
        let is_said = said.is_some() && !call.is_guessed;
        let others = said.unwrap_or_else(|| self.infer_sync(call, row.kind, last_launch));
        let is_large_copy = |work: usize| events.work[work].copy.is_some_and(|copy| copy.is_large());
        let kind = match last_launch {
            _ if call.is_free => WaitKind::Free,
            Some(work) if is_large_copy(work) && others.contains(&work) => WaitKind::SyncAfterCopy,
            _ => WaitKind::Sync,
        };
        *(if is_said { &mut self.evidence.recorded } else { &mut self.evidence.inferred }) +=
            u64::from(!others.is_empty());
        self.order.of_calls.extend(others.into_iter().map(|work| (index, kind, work)));
    }

    /// It waited for whatever ended last during it, and for its thread's last launch if that had ended.
    fn infer_sync(&self, call: &Call, kind: DependencyKind, last_launch: Option<usize>) -> Vec<usize> {
        let (work, now) = (&self.events.work, call.time.start);
        let last_ended = |stream: &Vec<usize>| {
            let given = &stream[..self.events.given(stream, now)];
            let ended = given.partition_point(|&it| self.ends_by(it, call.time.end));
            // Only an event can stand in the middle of a stream.
            given[..ended].last().copied().filter(|_| ended == given.len() || kind != DependencyKind::StreamSync)
        };
        let ended = self.events.streams.iter().take(MAX_STREAMS).filter_map(last_ended);
        let latest = ended.max_by_key(|&it| work[it].time.end).filter(|&it| work[it].time.end > now);
        latest
            .into_iter()
            .chain(last_launch.filter(|&it| Some(it) != latest && self.ends_by(it, call.time.end)))
            .collect()
    }

    /// The first launch after such a wait is taken to be what waits, for the latest launch on another stream that allows it.
    fn infer_stream_wait(&mut self, waiter: usize, time: i64) {
        let work = &self.events.work;
        let fits = |&other: &usize| {
            work[other].stream != work[waiter].stream && work[other].time.end <= work[waiter].time.start
        };
        if let Some(other) = self.tails(time).filter(fits).max_by_key(|&other| work[other].issued) {
            self.evidence.inferred += 1;
            self.order.of_work.push((waiter, Link::Inferred, other));
        }
    }

    /// With many operations queued, a launch waits for room.
    fn add_to_queue(&mut self, index: usize, call: &Call, own: &[usize]) {
        let end_of = |work: &mut usize| self.events.work[*work].time.end;
        while self.queue.pop_front_if(|work| end_of(work) <= call.time.start).is_some() {}
        // A blocking copy outlasts the queue for a reason of its own.
        let is_full = self.queue.len() as u64 >= QUEUE_LENGTH / 2 && self.events.blocking_copy(call).is_none();
        let room = std::iter::from_fn(|| self.queue.pop_front_if(|work| end_of(work) <= call.time.end)).last();
        self.order.of_calls.extend(room.filter(|_| is_full).map(|work| (index, WaitKind::FullQueue, work)));
        self.queue.extend(own);
    }

    /// Orders the nodes of one replay. Returns whether the graph's edges are known.
    fn add_graph(&mut self, call: &Call, layout: &Layout) -> bool {
        let (work, own) = (&self.events.work, &self.events.launched[call.work.clone()]);
        let (first, launch_stream) = (self.order.of_work.len(), work[own[0]].stream);
        if !layout.follows.is_empty() {
            let original = |position: usize| Some((layout.original(work[position].graph_node?), position));
            let positions = foldhash::HashMap::from_iter(own.iter().filter_map(|&position| original(position)));
            for (node, position) in own.iter().filter_map(|&position| original(position)) {
                let (mut unseen, mut hops) = (vec![node], 0..MAX_HOPS);
                while let Some(node) = unseen.pop().filter(|_| hops.next().is_some()) {
                    for after in layout.follows.get(&node).into_iter().flatten() {
                        match positions.get(after) {
                            Some(&other) if other < position => self.order.of_work.push((position, Link::Next, other)),
                            Some(_) => self.evidence.dropped += 1,
                            None => unseen.push(*after),
                        }
                    }
                }
            }
        }
        let has_edges = self.order.of_work.len() > first;
        self.evidence.recorded += u64::from(has_edges);
        // The replay ends when all of its branches have.
        let mut leaves = Vec::<usize>::new();
        for &position in own {
            let is_before = |leaf: &mut usize| {
                work[*leaf].stream == work[position].stream && work[*leaf].time.end <= work[position].time.end
            };
            leaves.retain_mut(|leaf| !is_before(leaf));
            leaves.drain(..leaves.len().saturating_sub(MAX_PENDING));
            leaves.push(position);
        }
        for &leaf in leaves.iter().filter(|_| !has_edges) {
            let later = &own[own.partition_point(|&it| work[it].time.start < work[leaf].time.end)..];
            if let Some(&join) = later.iter().find(|&&it| it > leaf) {
                self.evidence.inferred += 1;
                self.order.of_work.push((join, Link::Inferred, leaf));
            }
        }
        self.hold_stream(launch_stream, call.time.start + 1, Link::Next, leaves);
        has_edges
    }

    fn add_streams(&mut self, has_edges: &[bool]) {
        let work = &self.events.work;
        for stream in &self.events.streams {
            for (at, &position) in stream.iter().enumerate() {
                let own = &work[position];
                let is_sibling = |other: usize| own.call.is_some() && work[other].call == own.call;
                // The branches of a graph may be shown on one stream.
                let is_beside = |other: usize| {
                    is_sibling(other) && work[other].time.end - own.time.start > work[other].time.duration() / 2
                };
                let before = stream[..at].iter().rev().take(MAX_PENDING).find(|&&other| !is_beside(other));
                let before =
                    before.filter(|&&other| !is_sibling(other) || own.call.is_none_or(|call| !has_edges[call]));
                self.order.of_work.extend(before.map(|&other| (position, Link::Next, other)));
            }
        }
    }

    /// The legacy default stream and the blocking streams take turns.
    fn add_default_stream<'l>(&mut self, layout: &dyn Fn() -> &'l Layout) {
        let (events, work) = (self.events, &self.events.work);
        let all = || events.streams.iter().take(MAX_STREAMS).map(|stream| (stream, &work[stream[0]]));
        let across = self.order.of_work.iter().filter(|wait| work[wait.0].stream != work[wait.2].stream);
        let explained = foldhash::HashSet::from_iter(across.map(|wait| wait.0));
        for (default, first) in all().filter(|(_, it)| events.process.is_default_stream(it.device, it.stream)) {
            for (stream, own) in all().filter(|(_, it)| it.device == first.device && it.stream != first.stream) {
                let turns = || self.turns(default, stream).chain(self.turns(stream, default));
                let fits = |&(waiter, before): &(usize, usize)| self.ends_by(before, work[waiter].time.start);
                let was_held = |(waiter, before): (usize, usize)| {
                    let (end, waiter, is_explained) =
                        (work[before].time.end, &work[waiter], explained.contains(&waiter));
                    end - waiter.issued > LONGEST_USUAL && waiter.graph_node.is_none() && !is_explained
                };
                // A stream that was made before the recording began shows what it is only by its times.
                let link = if layout().blocking_streams.contains(&own.stream) {
                    Link::Recorded
                } else if !self.has_unnamed_waits && turns().all(|it| fits(&it)) && turns().any(was_held) {
                    Link::Inferred
                } else {
                    continue;
                };
                let waits = Vec::from_iter(turns().filter(fits).map(|(waiter, before)| (waiter, link, before)));
                let Evidence { recorded, inferred, .. } = self.evidence;
                *(if link == Link::Recorded { recorded } else { inferred }) += waits.len() as u64;
                self.order.of_work.extend(waits);
            }
        }
    }

    /// The work of `waiting` that is the first to be launched after some of `other`, with the last of that.
    fn turns(&self, waiting: &[usize], other: &[usize]) -> impl Iterator<Item = (usize, usize)> {
        let mut last = None;
        waiting.iter().filter_map(move |&position| {
            let before = self.last_of(other, self.events.work[position].issued)?;
            (last.replace(before) != Some(before)).then_some((position, before))
        })
    }

    /// Work may have waited for any that was launched before it and had ended by its start.
    fn add_possible(&mut self) {
        const BUSIEST: usize = 8;
        let (work, mut streams) = (&self.events.work, Vec::from_iter(&self.events.streams));
        streams.sort_by_key(|stream| std::cmp::Reverse(stream.len()));
        streams.truncate(BUSIEST);
        for (waiting, other) in
            streams.iter().flat_map(|a| streams.iter().map(move |b| (a, b))).filter(|(a, b)| a[0] != b[0])
        {
            let mut ended = 0;
            for &position in *waiting {
                let is_before = |&&it: &&usize| {
                    work[it].time.end <= work[position].time.start && work[it].issued <= work[position].issued
                };
                let more = other[ended..].iter().take_while(is_before).count();
                ended += more;
                self.order.of_work.extend((more > 0).then(|| (position, Link::Possible, other[ended - 1])));
            }
        }
    }
}
