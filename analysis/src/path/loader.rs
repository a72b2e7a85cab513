//! A data loader's workers in the graph. Those that are waited for never rest, so they set a pace of their own from one
//! such batch to the next.

use std::collections::BTreeMap;

use super::Model;
use super::events::{Call, Events};
use super::gpu::median;
use super::graph::NodeId;
use super::label::{DelayKind, LabelId, What};
use crate::idle::stalls::REPEATS;

/// A longer wait for a batch, beyond the shortest, means that it was not ready.
const BATCH_WAIT: i64 = 200_000;
/// It must also be this part of the time between batches, since taking a large one over can last a millisecond.
const BATCH_WAIT_PART: i64 = 32;
/// Workers that were last waited for longer ago, in batches, have had time to stock up.
const BATCHES_AHEAD: usize = 32;

pub fn add(Model { graph, labels, .. }: &mut Model, events: &Events) {
    let batches = Vec::from_iter(events.calls.iter().filter(|call| call.is_batch()));
    let own = batches.iter().map(|call| call.time.duration()).min().unwrap_or(0).min(BATCH_WAIT);
    let period = median(batches.windows(2).map(|pair| pair[1].time.end - pair[0].time.end).collect());
    let is_late = |call: &Call| call.time.duration() > own + BATCH_WAIT.max(period.unwrap_or(0) / BATCH_WAIT_PART);
    let in_a_row = batches.windows(2).filter(|pair| is_late(pair[0]) && is_late(pair[1]));
    let pace = median(in_a_row.map(|pair| pair[1].time.end - pair[0].time.end).collect()).unwrap_or(i64::MAX);
    let (stock, later_pace) = stock(events, &batches, is_late).unwrap_or_default();
    let (mut last_late, mut last) = (BTreeMap::new(), BTreeMap::new());
    for (number, call) in batches.into_iter().enumerate() {
        let Some((start, what)) = call.node.zip(call.label) else { continue };
        let (is_late, possible) = (is_late(call), labels.id(What::Delay(DelayKind::PossibleLoader), call.place));
        let ready = if is_late { graph.node(call.time.end, events.lane(None)) } else { start + 1 };
        if let Some(earlier) = last.insert(call.thread, start + 1) {
            graph.edge(earlier, start + 1, possible, graph.between(earlier, start + 1).min(period.unwrap_or(0)));
            if number <= stock {
                graph.edge(earlier, ready, labels.id(What::Delay(DelayKind::NoStock), call.place), later_pace);
            }
        }
        if number == 1 && stock > 0 {
            // With a full stock they rest until a batch is taken.
            last_late.insert(call.thread, (number, ready));
        }
        if is_late {
            let never_rested = |&(earlier, node): &(usize, NodeId)| match number - earlier {
                1 => true,
                batches => batches <= BATCHES_AHEAD && graph.between(node, ready) / batches as i64 / 2 <= pace,
            };
            let earlier = last_late.insert(call.thread, (number, ready));
            let from = earlier.filter(never_rested).map_or(start, |(_, ready)| ready);
            graph.link(from, ready, labels.id(What::Loader, call.place));
            earlier.into_iter().for_each(|(_, earlier)| _ = graph.link(earlier, ready, possible));
            graph.link(ready, start + 1, LabelId::NOTHING);
        }
        graph.edge(start, start + 1, labels.id(what, call.place), if is_late { own } else { call.time.duration() });
    }
}

/// How many batches come before the workers are waited for, if far more than ever after, and their pace from then on.
fn stock(events: &Events, batches: &[&Call], is_late: impl Fn(&Call) -> bool) -> Option<(usize, i64)> {
    // The very first may be waited for while the workers start.
    let late = Vec::from_iter((1..batches.len()).filter(|&at| is_late(batches[at])));
    let (&first, &last) = late.first().zip(late.last()).filter(|_| late.len() as u64 >= REPEATS)?;
    let longest = late.windows(2).map(|pair| pair[1] - pair[0]).chain([batches.len() - last]).max()?;
    let pace = (batches[last].time.end - batches[first].time.end) / (last - first) as i64;
    // Otherwise the workers have slowed down.
    let had_time = (batches[first].time.end - events.calls[0].time.start) / first as i64 >= pace / 4 * 3;
    (first > 2 * longest && had_time).then_some((first, pace))
}
