//! MPI in the graph. A call that waited for another rank ends as long after that rank arrives as it did in the trace.

use std::collections::BTreeMap;

use cuflow_format::{Flow, FlowStep, Interval};
use cuflow_meaning::mpi::{MESSAGE, waits_for_all};
use cuflow_timeline::{Event, MpiCall, ProcessIndex, Row};

use super::events::{Call, Events};
use super::graph::{Graph, NodeId};
use super::label::{LabelId, Labels, What};
use super::ranks::Delays;
use crate::strings::StringId;

/// A send or a rooted collective need not wait. It is taken to have, if its partner arrived this far into it.
const SHORTEST_WAIT: i64 = 20_000;

/// What ties one call to those of other ranks.
#[derive(Clone, Default)]
pub struct Ties {
    /// The whole call. In the graph it ends at the first CUDA call that MPI makes within it.
    time: Interval,
    /// A communicator, and the collective's number on it.
    collective: Option<(StringId, u64)>,
    waits_for_all: bool,
    /// The ids of messages.
    sent: Vec<u64>,
    received: Vec<u64>,
}

/// The MPI calls of one process, as they are read.
#[derive(Default)]
pub struct Reader {
    calls: Vec<(i64, StringId, Ties)>,
    flows: Vec<(i64, Flow)>,
}

impl Reader {
    pub fn add(&mut self, event: &Event, labels: &mut Labels) {
        if let Row::Flow(flow) = event.row {
            self.flows.extend((event.chunk.text(flow.category) == MESSAGE).then_some((event.time().start, *flow)));
        } else if let Some((call, thread)) = MpiCall::of(event.chunk, event.row).zip(event.row.thread()) {
            let collective = call.communicator.map(|name| labels.strings.intern(name)).zip(call.sequence);
            let ties =
                Ties { time: event.time(), collective, waits_for_all: waits_for_all(call.name), ..Ties::default() };
            self.calls.extend((!event.row.is_open()).then(|| (thread, labels.strings.intern(call.name), ties)));
        }
    }

    /// Adds those that begin in `host` and have ties to the CUDA calls.
    pub fn finish(mut self, cuda: &mut Vec<Call>, host: Interval) {
        if self.calls.is_empty() {
            return;
        }
        self.calls.sort_by_key(|(thread, _, ties)| (*thread, ties.time.start));
        for (time, flow) in self.flows {
            let begun =
                self.calls.partition_point(|(thread, _, ties)| (*thread, ties.time.start) <= (flow.track, time));
            if let Some((thread, _, ties)) = self.calls[..begun].last_mut()
                && *thread == flow.track
                && time <= ties.time.end
            {
                let ids = if flow.step == FlowStep::Start { &mut ties.sent } else { &mut ties.received };
                ids.extend(flow.id.map(|id| id.0));
            }
        }
        let mut starts = Vec::from_iter(cuda.iter().map(|call| (call.thread, call.time.start)));
        starts.sort_unstable();
        for (thread, name, ties) in self.calls {
            let next = starts.get(starts.partition_point(|&start| start < (thread, ties.time.start)));
            let end = next.filter(|next| next.0 == thread).map_or(ties.time.end, |next| next.1.min(ties.time.end));
            let is_tied = ties.collective.is_some() || !ties.sent.is_empty() || !ties.received.is_empty();
            if is_tied && end > ties.time.start && (host.start..host.end).contains(&ties.time.start) {
                let call = Call::new(Interval::new(ties.time.start, end), thread, name);
                cuda.push(Call { mpi: Some(Box::new(ties)), ..call });
            }
        }
    }
}

/// A call in the graph. Its end is the node after its start.
pub struct Member {
    process: ProcessIndex,
    start: NodeId,
    label: LabelId,
    ties: Ties,
}

pub fn members<'a>(events: &'a mut Events, labels: &'a mut Labels) -> impl Iterator<Item = Member> {
    let process = events.index;
    events.calls.iter_mut().filter_map(move |call| {
        let (start, label) = (call.node?, labels.id(call.label?, call.place));
        Some(Member { process, start, label, ties: *call.mpi.take()? })
    })
}

/// A moment that a call cannot end before: its node, and its time on the clock of that call.
type Awaited = (NodeId, i64);

pub fn join(members: &[Member], graph: &mut Graph, labels: &mut Labels, delays: &mut Delays) {
    let mut awaited = vec![Vec::<Awaited>::new(); members.len()];
    let arrival = |other: usize| (members[other].start, members[other].ties.time.start);
    let came_during = |own: usize, other: usize| {
        let time = members[own].ties.time;
        (time.start.saturating_add(SHORTEST_WAIT)..time.end).contains(&arrival(other).1)
    };
    let (mut senders, mut collectives) = (foldhash::HashMap::default(), BTreeMap::<_, Vec<_>>::new());
    for (index, Member { ties, .. }) in members.iter().enumerate() {
        senders.extend(ties.sent.iter().map(|&id| (id, index)));
        ties.collective.into_iter().for_each(|key| collectives.entry(key).or_default().push(index));
    }
    for (receiver, member) in members.iter().enumerate() {
        for &sender in member.ties.received.iter().filter_map(|id| senders.get(id)).filter(|&&it| it != receiver) {
            awaited[receiver].push(arrival(sender));
            awaited[sender].extend(came_during(sender, receiver).then(|| arrival(receiver)));
        }
    }
    for mut group in collectives.into_values().filter(|group| group.len() > 1) {
        if members[group[0]].ties.waits_for_all {
            meet(&group, members, graph, labels, delays).for_each(|(index, met)| awaited[index].push(met));
            continue;
        }
        group.sort_by_key(|&index| arrival(index).1);
        for &own in &group {
            let before_end = &group[..group.partition_point(|&other| arrival(other).1 < members[own].ties.time.end)];
            awaited[own].extend(before_end.last().filter(|&&last| came_during(own, last)).map(|&last| arrival(last)));
        }
    }
    for (&Member { start, label, .. }, awaited) in members.iter().zip(awaited) {
        let (end, lane) = (graph.time(start + 1), graph.lanes[start as usize]);
        let own = end - awaited.iter().map(|&(_, time)| time).fold(graph.time(start), i64::max).min(end);
        graph.edge(start, start + 1, label, own);
        for (node, time) in awaited {
            let ready = graph.node(time.min(end), lane);
            graph.link(node, ready, LabelId::OTHER_CLOCK);
            graph.edge(ready, start + 1, label, own);
        }
    }
}

/// All leave together, so the one that came last stayed shortest, whatever their clocks say.
fn meet<'a>(
    group: &'a [usize],
    members: &'a [Member],
    graph: &mut Graph,
    labels: &mut Labels,
    delays: &mut Delays,
) -> impl Iterator<Item = (usize, Awaited)> + use<'a> {
    let all = group.iter().map(|&index| &members[index]);
    let last = all.clone().min_by_key(|member| member.ties.time.duration()).expect("a group has members");
    let (time, lane) = (last.ties.time, graph.lanes[last.start as usize]);
    let met = graph.node(time.start, lane);
    for Member { process, start, ties, .. } in all {
        let wait = ties.time.duration() - time.duration();
        let arrived = graph.node(time.start.saturating_sub(wait), lane);
        graph.link(*start, arrived, LabelId::OTHER_CLOCK);
        graph.edge(arrived, met, labels.plain(What::Arrival(*process)), 0);
        delays.add(graph, last.process, wait, start + 1);
    }
    group.iter().map(move |&index| (index, (met, members[index].ties.time.end - time.duration())))
}
