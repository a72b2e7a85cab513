//! Edges that count only under `--fix copies`: each large copy, pinned and on a stream of its own.

use std::collections::{BTreeMap, BTreeSet};

use cuflow_meaning::peaks::pinned_copy_rate;

use super::Model;
use super::events::{Events, Work};
use super::gpu::PLAIN_CALL;
use super::graph::NodeId;
use super::label::What;
use crate::operations::{HostCopy, OperationKind};

/// The two streams wait for each other, and each wait needs an event to be recorded.
const ORDERING_CALLS: i64 = 4;
const ORDERING_CALL: i64 = 2_000;

/// Returns when each was launched, and the node at which it would end.
///
/// A GPU has one engine for each direction. A pageable copy would run at the best rate of any pinned one, or else at the usual.
pub fn add(model: &mut Model, events: &Events, dispatch: i64) -> Vec<(i64, NodeId)> {
    let large = || events.work.iter().filter_map(|work| Some((work, work.copy.filter(|copy| copy.is_large())?)));
    let pinned = large().filter(|(_, copy)| !copy.is_pageable);
    let best_pace = pinned.map(|(work, copy)| work.time.duration() as f64 / copy.bytes as f64).reduce(f64::min);
    let usual_pace = |device| pinned_copy_rate(events.process.device_name(device).unwrap_or("")).recip();
    let (mut engines, mut ends) = (BTreeMap::new(), Vec::new());
    for (work, copy) in large() {
        let (What::Copy { name, .. }, Some(launch)) = (work.what, launch_of(events, work)) else { continue };
        let (graph, label) = (&mut model.graph, model.labels.plain(What::OverlappedCopy(name)));
        let time = work.time.duration().min(if copy.is_pageable {
            (best_pace.unwrap_or_else(|| usual_pace(work.device)) * copy.bytes as f64) as i64
        } else {
            i64::MAX
        });
        let end = graph.node(work.time.end, events.lane(Some(work)));
        let before = engines.insert((work.device, copy.direction == HostCopy::Upload), end);
        [launch].into_iter().chain(before).for_each(|from| _ = graph.edge(from, end, label, time));
        ends.push((work.issued, end));
    }
    if !ends.is_empty() {
        add_ordering(model, events, dispatch);
    }
    ends
}

fn launch_of(events: &Events, work: &Work) -> Option<NodeId> {
    events.calls[work.call?].node
}

/// Copies that leave a stream of kernels must be ordered with them. Each such call comes with as much code as a launch.
fn add_ordering(model: &mut Model, events: &Events, dispatch: i64) {
    let time = PLAIN_CALL + ORDERING_CALLS * (ORDERING_CALL + dispatch);
    let name = model.labels.strings.intern("the waits for the copies' stream");
    let (label, mut after_kernels) = (model.labels.plain(What::OverlappedCopy(name)), BTreeSet::new());
    for work in &events.work {
        let stream = (work.device, work.stream);
        if work.kind == OperationKind::Compute {
            after_kernels.insert(stream);
        } else if work.copy.is_some_and(|copy| copy.is_large()) && after_kernels.remove(&stream) {
            launch_of(events, work).into_iter().for_each(|call| _ = model.graph.edge(call, call + 1, label, time));
        }
    }
}
