//! The GPU's side of the graph: work, the delays before it, and the calls that wait for it.

use cuflow_meaning::CallKind;

use super::events::{Call, Events, STALL, Work};
use super::graph::NodeId;
use super::label::{DelayKind, LabelId, Pace, Place, WaitKind, What};
use super::order::{Link, Order};
use super::{Model, StreamWait, ranks};
use crate::idle::blame::QUEUE_LENGTH;
use crate::operations::OperationKind;

/// A longer delay has some cause beyond the GPU's and the driver's own pace.
pub const LONGEST_USUAL: i64 = 50_000;
/// Work that starts this much later than usual may have waited for another stream.
const NOTABLY_LATE: i64 = 3_000;
/// What a launch takes if the trace does not show it, as for a graph without CUPTI.
pub const PLAIN_CALL: i64 = 5_000;
/// Likewise from one operation to the next, if the GPU never had two in a row.
const PLAIN_GAP: i64 = 1_000;
/// CUPTI takes three eighths of a launch, up to this.
const MAX_TRACER_LAUNCH: i64 = 8_000;
/// It adds this to each node of a graph, and up to the next on either side of a small memset.
const TRACER_NODE: i64 = 200;
const MAX_TRACER_MEMSET: i64 = 5_000;
/// What is left between two kernels in a graph, beyond their traced times. In a recording those read that much longer.
const GRAPH_GAP: u16 = 200;
/// The same on either side of a small memset, in any trace.
const MEMSET_GAP: u16 = 600;

/// The usual delays of one process.
struct Usual {
    /// From the end of a launch to the start of its work. It holds any skew between the clocks.
    launch: i64,
    gap: i64,
    /// From the end of work to the return of the call that waits for it.
    wake: i64,
    /// By name, for calls that found room in the queue.
    calls: foldhash::HashMap<crate::strings::StringId, i64>,
}

pub fn quartile(mut values: Vec<i64>, which: usize) -> Option<i64> {
    let rank = values.len().checked_sub(1)? * which / 4;
    Some(*values.select_nth_unstable(rank).1)
}

pub fn median(values: Vec<i64>) -> Option<i64> {
    quartile(values, 2)
}

/// The mean of those that are not unusually long, since sums matter.
fn mean_delay(values: Vec<i64>) -> i64 {
    let middle = median(values.clone()).unwrap_or(0).min(LONGEST_USUAL);
    let usual = Vec::from_iter(values.into_iter().filter(|value| value.abs_diff(middle) <= 2 * NOTABLY_LATE as u64));
    (usual.iter().map(|&value| i128::from(value)).sum::<i128>() / usual.len().max(1) as i128) as i64
}

impl Usual {
    fn of(events: &Events, order: &Order) -> Self {
        let (mut launches, mut gaps) = (Vec::new(), Vec::new());
        for stream in &events.streams {
            let mut busy_until = i64::MIN;
            for work in stream.iter().map(|&position| &events.work[position]) {
                match work.call.map(|call| &events.calls[call]) {
                    Some(call) if busy_until < call.time.start && work.copy.is_none() => {
                        launches.push(work.time.start - call.time.end)
                    }
                    Some(call) if busy_until < call.time.end => {}
                    _ => gaps
                        .extend(work.time.start.checked_sub(busy_until).filter(|gap| (0..LONGEST_USUAL).contains(gap))),
                }
                busy_until = work.time.end;
            }
        }
        let wake = |waits: &[(usize, WaitKind, usize)]| {
            let (call, end) = (&events.calls[waits[0].0], waits.iter().map(|wait| events.work[wait.2].time.end).max()?);
            (call.kind.is_sync() && end > call.time.start).then(|| call.time.end - end)
        };
        let mut calls = foldhash::HashMap::<_, Vec<_>>::default();
        for (index, call) in events.calls.iter().enumerate().filter(|(_, call)| !call.work.is_empty()) {
            // Work that was launched before the stretch may fill the queue unseen.
            let is_prompt = events.work_of(call).take(1).all(|work| work.time.start - call.time.end < STALL);
            if is_prompt && order.of_calls.binary_search_by_key(&index, |wait| wait.0).is_err() {
                calls.entry(call.name).or_default().push(call.time.duration());
            }
        }
        Self {
            launch: mean_delay(launches),
            gap: if gaps.is_empty() { PLAIN_GAP } else { mean_delay(gaps) },
            wake: mean_delay(order.of_calls.chunk_by(|a, b| a.0 == b.0).filter_map(wake).collect()),
            calls: calls.into_iter().filter_map(|(name, times)| Some((name, median(times)?))).collect(),
        }
    }
}

/// Something that a node had to wait for.
#[derive(Clone, Copy)]
struct Cause {
    from: NodeId,
    usual: i64,
    label: LabelId,
    tracer: i64,
}

struct Builder<'a> {
    model: &'a mut Model,
    events: &'a Events<'a>,
    usual: Usual,
    /// Positions in [`Events::work`], in order of end.
    by_end: Vec<usize>,
    causes: Vec<Cause>,
}

pub fn add(model: &mut Model, events: &mut Events, mut order: Order) {
    for position in 0..events.work.len() {
        let (lane, time) = (events.lane(Some(&events.work[position])), events.work[position].time);
        events.work[position].node = model.graph.node(time.start, lane);
        model.graph.node(time.end, lane);
    }
    order.of_work.sort_unstable();
    let mut by_end = Vec::from_iter(0..events.work.len());
    by_end.sort_by_key(|&position| events.work[position].time.end);
    let mut builder = Builder { usual: Usual::of(events, &order), model, events, by_end, causes: Vec::new() };
    let (mut of_work, mut of_calls) = (&order.of_work[..], &order.of_calls[..]);
    for position in 0..events.work.len() {
        builder.add_work(position, take_for(&mut of_work, position));
    }
    for (index, call) in events.calls.iter().enumerate() {
        builder.add_call(call, take_for(&mut of_calls, index));
    }
    builder.add_queue_limits();
}

fn take_for<'a, T>(rest: &mut &'a [(usize, T, usize)], own: usize) -> &'a [(usize, T, usize)] {
    let count = rest.iter().take_while(|wait| wait.0 == own).count();
    rest.split_off(..count).unwrap_or_default()
}

impl Builder<'_> {
    fn delay(&mut self, from: NodeId, usual: i64, kind: DelayKind) -> Cause {
        Cause { from, usual, label: self.model.labels.plain(What::Delay(kind)), tracer: 0 }
    }

    fn gap(&mut self, before: &Work, work: &Work) -> Cause {
        let Events { has_known_cost, ref calls, .. } = *self.events;
        let is_in_graph =
            work.graph_node.is_some() || work.call.is_some_and(|call| calls[call].kind == CallKind::GraphLaunch);
        let (captured, tracer) = if before.is_small_memset || work.is_small_memset {
            (MEMSET_GAP, (work.time.start - before.time.end - i64::from(MEMSET_GAP)).min(MAX_TRACER_MEMSET))
        } else {
            (if has_known_cost { 0 } else { GRAPH_GAP }, TRACER_NODE)
        };
        let kind = DelayKind::Gap((!is_in_graph).then_some(captured));
        let cause = self.delay(before.node + 1, self.usual.gap.max(captured.into()), kind);
        Cause { tracer: if is_in_graph && has_known_cost { tracer } else { 0 }, ..cause }
    }

    /// How much later than its causes allow a node came.
    fn lateness(&self, node: NodeId) -> Option<(i64, usize)> {
        let late =
            |(at, cause): (usize, &Cause)| (self.model.graph.between(cause.from, node).saturating_sub(cause.usual), at);
        self.causes.iter().enumerate().map(late).min()
    }

    /// The last cause takes all of its time. The others would have taken their usual time, or less if that does not fit.
    fn settle(&mut self, node: NodeId) {
        let Some((_, last)) = self.lateness(node) else { return };
        self.causes.swap(0, last);
        for (at, Cause { from, usual, label, tracer }) in self.causes.drain(..).enumerate() {
            let whole = self.model.graph.between(from, node);
            let edge = self.model.graph.edge(from, node, label, if at == 0 { whole } else { whole.min(usual) });
            (edge.usual, edge.tracer) =
                (if whole < 0 { whole } else { usual }, tracer.clamp(0, edge.time.clamp(0, i32::MAX.into())) as i32);
        }
    }

    fn add_work(&mut self, position: usize, waits: &[(usize, Link, usize)]) {
        let (all, events) = (&self.events.work, self.events);
        let (work, call) = (&all[position], all[position].call.map(|call| &events.calls[call]));
        for &(_, link, other) in waits.iter().filter(|wait| wait.1 != Link::Possible) {
            let cause = match link {
                Link::HostFunction => {
                    self.delay(all[other].node + 1, work.time.start - all[other].time.end, DelayKind::HostFunction)
                }
                _ => self.gap(&all[other], work),
            };
            self.causes.push(cause);
            if matches!(link, Link::Recorded | Link::Inferred) {
                self.note_wait(&all[other], work);
            }
        }
        let follows_sibling = waits.iter().any(|wait| wait.1 != Link::Possible && all[wait.2].call == work.call);
        if let Some((call, start)) = call.filter(|_| !follows_sibling).and_then(|call| Some((call, call.node?))) {
            self.add_launch(work, call, start);
        }
        self.explain_lateness(position, call.filter(|_| follows_sibling).and_then(|call| call.node));
        self.settle(work.node);

        let place = call.map_or(Place::default(), |call| Place { phase: call.place.phase, ..Place::default() });
        let label = self.model.labels.id(work.what, place);
        match &work.collective {
            Some(_) => self.model.collectives.push(ranks::Member::new(events, work, label, &mut self.model.labels)),
            None => _ = self.model.graph.link(work.node, work.node + 1, label),
        }
        if work.kind == OperationKind::Compute {
            self.model.kernels.entry((events.index, work.device)).or_default().push(work.node);
        }
        for &(_, link, other) in waits {
            let (graph, other) = (&mut self.model.graph, &all[other]);
            if link == Link::Possible {
                let label = self.model.labels.plain(What::Delay(DelayKind::Possible));
                graph.edge(other.node + 1, work.node, label, self.usual.gap.min(work.time.start - other.time.end));
            } else if other.time.end > work.time.start && other.time.start <= work.time.start {
                // However short either becomes, they keep their order.
                graph.edge(other.node, work.node, LabelId::NOTHING, 0);
                graph.edge(other.node + 1, work.node + 1, LabelId::NOTHING, (work.time.end - other.time.end).min(0));
            }
        }
    }

    fn add_launch(&mut self, work: &Work, call: &Call, start: NodeId) {
        let cause = match self.events.blocking_copy(call) {
            Some((_, copy)) => {
                let kind = if copy.is_large() { DelayKind::CopyLaunch } else { DelayKind::Launch };
                self.delay(start, self.usual.launch.saturating_add(self.usual_call(call)), kind)
            }
            None => {
                if work.time.start < call.time.end {
                    let cause = self.delay(start, 0, DelayKind::Launch);
                    self.causes.push(Cause { usual: (work.time.start - call.time.start - 1).min(0), ..cause });
                }
                self.delay(start + 1, self.usual.launch, DelayKind::Launch)
            }
        };
        self.causes.push(cause);
    }

    fn usual_call(&self, call: &Call) -> i64 {
        let usual = self.usual.calls.get(&call.name).copied().unwrap_or(PLAIN_CALL);
        usual.min(call.time.duration())
    }

    /// Work that starts late, just as some on another stream ends, has waited for that. Or else for the rest of its
    /// `launch`, since a graph can be handed over in parts.
    fn explain_lateness(&mut self, position: usize, launch: Option<NodeId>) {
        let (all, work) = (&self.events.work, &self.events.work[position]);
        let Some((late, last)) = self.lateness(work.node).filter(|(late, _)| *late > NOTABLY_LATE) else { return };
        let ended = &self.by_end[..self.by_end.partition_point(|&other| all[other].time.end <= work.time.start)];
        let recent = ended.iter().rev().take(8).map(|&other| &all[other]);
        let mut recent = recent.take_while(|other| work.time.start - other.time.end < late.min(LONGEST_USUAL));
        let is_known = |other: &Work| self.causes.iter().any(|cause| cause.from == other.node + 1);
        if let Some(other) =
            recent.find(|other| other.node < work.node && other.issued <= work.issued && !is_known(other))
        {
            self.model.evidence.inferred += 1;
            self.note_wait(other, work);
            let cause = self.gap(other, work);
            self.causes.push(cause);
        } else if late > LONGEST_USUAL && !work.copy.is_some_and(|copy| copy.is_pageable) {
            match launch.map(|start| (start + 1, self.model.graph.between(start + 1, work.node))) {
                Some((end, since @ ..LONGEST_USUAL)) => {
                    let cause = self.delay(end, since, DelayKind::Launch);
                    self.causes.push(cause);
                }
                _ => self.causes[last].label = self.model.labels.plain(What::Delay(DelayKind::Unexplained)),
            }
        }
    }

    fn note_wait(&mut self, from: &Work, to: &Work) {
        if from.stream != to.stream && from.call != to.call {
            let [from, to] = [from, to].map(|work| (work.device, work.stream, work.time.start));
            self.model.waits.push((self.events.index, StreamWait { from, to }));
        }
    }

    fn add_call(&mut self, call: &Call, waits: &[(usize, WaitKind, usize)]) {
        let Some((start, what)) = call.node.zip(call.label).filter(|_| !call.is_batch() && call.mpi.is_none()) else {
            return;
        };
        let (events, length) = (self.events, call.time.duration());
        let ready = waits.iter().map(|wait| events.work[wait.2].time.end).max().unwrap_or(i64::MIN);
        let own = match waits.first().map(|wait| wait.1) {
            _ if ready <= call.time.start => length,
            Some(WaitKind::Free) => call.time.end - ready,
            _ if call.work.is_empty() => self.usual.wake,
            _ => self.usual_call(call),
        };
        let own = own.clamp(0, length);
        let tracer = |own: i64| {
            let of_cupti = match call.kind {
                _ if !events.has_known_cost || call.work.is_empty() => 0,
                CallKind::GraphLaunch => own - PLAIN_CALL,
                _ => MAX_TRACER_LAUNCH.min(own / 8 * 3),
            };
            of_cupti.max(call.in_profiler).clamp(0, own)
        };
        let is_held = call.kind.is_sync() && own > LONGEST_USUAL;
        let what = if is_held { What::Call { name: call.name, pace: Pace::UnseenWait } } else { what };
        let label = self.model.labels.id(what, call.place);
        self.causes.push(Cause { from: start, usual: own, label, tracer: tracer(own) });
        for &(_, kind, work) in waits {
            let end = &events.work[work];
            let usual = match kind {
                WaitKind::FullQueue => 0,
                WaitKind::Free | WaitKind::LargeCopy => {
                    (call.time.end - ready).min(own.max(call.time.end - ready.max(call.time.start)))
                }
                _ => self.usual.wake,
            };
            let label = self.model.labels.id(What::Wait { name: call.name, kind }, call.place);
            self.causes.push(Cause { from: end.node + 1, usual, label, tracer: 0 });
        }
        let first = self.model.graph.edges.len();
        self.settle(start + 1);
        if ready <= call.time.start {
            let (usual, edge) = (self.without_unseen_wait(call), &mut self.model.graph.edges[first]);
            match usual {
                Some(usual) => {
                    (edge.usual, edge.tracer) = (usual, edge.tracer.min(tracer(usual).try_into().unwrap_or(0)))
                }
                None => edge.cold = call.cold.of(own - i64::from(edge.tracer)),
            }
        }
        if call.is_guessed {
            let label = self.model.labels.id(What::Delay(DelayKind::PossibleCode), call.place);
            self.model.graph.edge(start, start + 1, label, length);
        }
    }

    /// The usual time of a call that may have waited for work from before the stretch: a long synchronise, or a slow launch
    /// behind a long queue.
    fn without_unseen_wait(&self, call: &Call) -> Option<i64> {
        let length = call.time.duration();
        if call.kind.is_sync() {
            return (length > LONGEST_USUAL).then_some(self.usual.wake.clamp(0, length));
        }
        let is_queued = self.events.work_of(call).next()?.time.start - call.time.end >= STALL;
        Some(self.usual_call(call)).filter(|usual| is_queued && length > 2 * usual)
    }

    /// A change may let the host run further ahead than it did, but not further than a stream's queue holds.
    fn add_queue_limits(&mut self) {
        /// A limit on each launch would add many edges, and little precision.
        const ONE_LAUNCH_IN: usize = 16;
        let Events { streams, work, calls, .. } = self.events;
        for stream in streams.iter().filter(|stream| stream.len() as u64 > QUEUE_LENGTH) {
            let launches = stream.chunk_by(|&a, &b| work[a].call == work[b].call).map(|own| &work[own[0]]);
            let pairs = launches.clone().zip(launches.skip(QUEUE_LENGTH as usize)).step_by(ONE_LAUNCH_IN);
            for (oldest, call) in pairs.filter_map(|(oldest, newest)| Some((oldest, &calls[newest.call?]))) {
                if let Some(start) = call.node.filter(|_| oldest.time.end <= call.time.end) {
                    let wait = What::Wait { name: call.name, kind: WaitKind::FullQueue };
                    self.model.graph.edge(oldest.node + 1, start + 1, self.model.labels.id(wait, call.place), 0);
                }
            }
        }
    }
}
