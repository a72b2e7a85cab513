//! Collectives in the graph. The ranks of one leave it together, once the last has arrived and the data has moved.

use std::collections::BTreeMap;

use cuflow_meaning::is_send_or_receive;
use cuflow_timeline::ProcessIndex;

use super::events::{Events, Work};
use super::graph::{Graph, NodeId};
use super::label::{DelayKind, LabelId, Labels, What};
use super::steps::{StepNodes, is_within};
use super::{Model, mpi};
use crate::collectives::{Collective, Identity};
use crate::gpus::GpuId;
use crate::stragglers::for_each_group;

/// One GPU's kernel of a collective.
pub struct Member {
    gpu: GpuId,
    collective: Collective,
    start: NodeId,
    label: LabelId,
    /// A stage of a pipeline waits for another's data, however well that keeps up. So it has no straggler.
    is_hand_over: bool,
}

impl Member {
    pub fn new(events: &Events, work: &Work, label: LabelId, labels: &mut Labels) -> Self {
        let (kind, details) = work.collective.as_deref().map_or((0, None), |(kind, details)| (*kind, details.as_ref()));
        let identity = details.map(|details| Identity::new(details, &mut labels.strings));
        let collective = Collective { kind, name: labels.strings.intern(""), identity, time: work.time, exposed: 0 };
        // NCCL makes an all-to-all of sends and receives.
        let is_hand_over = matches!(work.what, What::Kernel(at) if is_send_or_receive(&labels.kernels[at as usize].0))
            && !details.is_some_and(|it| it.operation.to_ascii_lowercase().starts_with("all"));
        let gpu = GpuId { process: events.index, device: work.device };
        Self { gpu, collective, start: work.node, label, is_hand_over }
    }
}

/// The process that the others waited for most.
#[derive(Clone, Copy)]
pub struct Straggler {
    pub process: ProcessIndex,
    /// The end of their last wait for it.
    pub last_wait: NodeId,
}

/// How long each process kept the others waiting, in the measured steps.
pub struct Delays<'a> {
    steps: &'a [StepNodes],
    sums: BTreeMap<ProcessIndex, (i64, NodeId)>,
}

impl Delays<'_> {
    /// `end` is that of the wait for `process`.
    pub fn add(&mut self, graph: &Graph, process: ProcessIndex, wait: i64, end: NodeId) {
        if is_within(self.steps, graph, end) {
            let (sum, last) = self.sums.entry(process).or_insert((0, end));
            (*sum, *last) = (sum.saturating_add(wait), std::cmp::max_by_key(*last, end, |&it| graph.time(it)));
        }
    }
}

pub fn join(Model { graph, labels, steps, collectives, mpi_calls, straggler, .. }: &mut Model, lacks_ranks: bool) {
    // For all that the trace shows, a collective waits for the ranks that are not there.
    let for_absent = labels.plain(What::Delay(DelayKind::Possible));
    let (mut all, mut delays) = (Vec::from_iter(collectives.iter()), Delays { steps, sums: BTreeMap::new() });
    mpi::join(mpi_calls, graph, labels, &mut delays);
    for_each_group(
        &mut all,
        |member| (member.gpu, &member.collective),
        |group| {
            let Some(last) = group.iter().min_by_key(|member| member.collective.time.duration()) else { return };
            if group.len() == 1 {
                graph.link(last.start, last.start + 1, last.label);
                graph.link(last.start, last.start + 1, for_absent);
                return;
            }
            let (time, lane) = (last.collective.time, graph.lanes[last.start as usize]);
            let [met, done] = [time.start, time.end].map(|time| graph.node(time, lane));
            graph.link(met, done, last.label);
            let ranks = last.collective.identity.and_then(|it| it.ranks).filter(|_| !last.is_hand_over);
            if ranks.map_or(lacks_ranks, |ranks| group.len() < ranks as usize) {
                graph.link(met, done, for_absent);
            }
            for Member { gpu, collective, start, .. } in group {
                // Their ends are one moment, whatever their clocks say.
                let ahead = collective.time.end - time.end;
                let arrived = graph.node(collective.time.start - ahead, lane);
                graph.link(*start, arrived, LabelId::OTHER_CLOCK);
                let arrival = if last.is_hand_over { What::Nothing } else { What::Arrival(gpu.process) };
                graph.edge(arrived, met, labels.plain(arrival), 0);
                graph.link(done, start + 1, LabelId::OTHER_CLOCK);
                if gpu.process != last.gpu.process && !last.is_hand_over {
                    delays.add(graph, last.gpu.process, collective.time.duration() - time.duration(), start + 1);
                }
            }
        },
    );
    let longest = delays.sums.into_iter().filter(|(_, (time, _))| *time > 0).max_by_key(|(_, (time, _))| *time);
    *straggler = longest.map(|(process, (_, last_wait))| Straggler { process, last_wait });
}
