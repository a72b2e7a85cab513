//! Follows a graph's node back to the moment that it was captured.

use cuflow_format::GraphNode;

use crate::catalog::ChunkEntry;
use crate::util::interval_tree::IntervalTree;
use crate::{Process, Timeline};

/// Each instantiation, clone and nesting of a graph copies its nodes. A longer chain is a loop in a bad file.
const MAX_COPIES: usize = 32;

/// The process's chunks of nodes, by the nodes in them.
pub(super) struct Index(IntervalTree<u64>);

/// Each node with the time and thread of its capture, if that was recorded.
pub(crate) fn moments(timeline: &Timeline, process: &Process, wanted: foldhash::HashSet<u64>) -> Vec<(u64, i64, i64)> {
    let mut moments = Vec::new();
    // The earliest ancestor found so far, and the node that was asked about.
    let mut nodes = Vec::from_iter(wanted.into_iter().map(|node| (node, node)));
    nodes.sort_unstable();
    for _ in 0..MAX_COPIES {
        if nodes.is_empty() || process.graph_nodes.is_empty() {
            break;
        }
        let (origins, mut unpacked) = (origins(timeline, process, &nodes), foldhash::HashMap::default());
        nodes.retain_mut(|(node, asked)| {
            let Some(&Some(GraphNode { time, thread, original, .. })) = origins.get(node) else {
                let graph = *node >> 32;
                let (first, children) = unpacked.entry(graph).or_insert_with(|| children(timeline, process, graph));
                let child = node.checked_sub(*first).and_then(|at| children.get(at as usize));
                return child.map(|child| *node = *child).is_some();
            };
            if original == 0 && time.is_timed() {
                moments.push((*asked, time.start, thread));
            }
            *node = original;
            original != 0
        });
    }
    moments
}

/// Instantiating a graph unpacks its child graphs, unreported, into nodes that are numbered after its own. Returns the first such
/// number, and the nodes of the children, which were copied meanwhile.
fn children(timeline: &Timeline, process: &Process, graph: u64) -> (u64, Vec<u64>) {
    let rows = |last: u64| {
        let chunks =
            index(timeline, process).overlapping(&(graph << 32..=last.saturating_mul(1 << 32) | u64::from(u32::MAX)));
        Vec::from_iter(chunks.into_iter().flat_map(|chunk| read(timeline, &process.graph_nodes[chunk])))
    };
    let own = rows(graph).into_iter().filter(|row| row.node >> 32 == graph && row.original != 0);
    let Some(last) = own.max_by_key(|row| (row.node, row.time.start)) else { return (0, Vec::new()) };
    let is_child = |row: &GraphNode| {
        row.node >> 32 > graph && row.original != 0 && row.thread == last.thread && row.time.start <= last.time.start
    };
    let mut children =
        Vec::from_iter(rows(graph + u64::from(last.node as u32) + 1).into_iter().filter(is_child).map(|it| it.node));
    children.sort_unstable();
    (last.node.saturating_add(1), children)
}

fn index<'p>(timeline: &Timeline, process: &'p Process) -> &'p IntervalTree<u64> {
    let Index(index) = process.phases.nodes.get_or_init(|| {
        let ids = |(chunk_index, entry)| {
            let rows = read(timeline, entry);
            Some((chunk_index, rows.iter().map(|row| row.node).min()?..=rows.iter().map(|row| row.node).max()?))
        };
        Index(IntervalTree::new(process.graph_nodes.iter().enumerate().filter_map(ids)))
    });
    index
}

fn origins(timeline: &Timeline, process: &Process, nodes: &[(u64, u64)]) -> foldhash::HashMap<u64, Option<GraphNode>> {
    let index = index(timeline, process);
    let mut origins = foldhash::HashMap::from_iter(nodes.iter().map(|&(node, _)| (node, None::<GraphNode>)));
    let mut chunk_indexes = Vec::from_iter(origins.keys().flat_map(|&node| index.overlapping(&(node..=node))));
    chunk_indexes.sort_unstable();
    chunk_indexes.dedup();
    for row in chunk_indexes.into_iter().flat_map(|chunk_index| read(timeline, &process.graph_nodes[chunk_index])) {
        // A copy is reported twice: as a new node, and as a copy.
        if let Some(origin) = origins.get_mut(&row.node).filter(|known| known.is_none_or(|it| it.original == 0)) {
            *origin = Some(row);
        }
    }
    origins
}

fn read(timeline: &Timeline, entry: &ChunkEntry) -> Vec<GraphNode> {
    let read = |at: crate::catalog::ChunkAddress| {
        timeline.read_state.ok_or_record(at, timeline.input(at.input).store.batch(at.chunk_index))
    };
    entry.addresses().find_map(read).map(|batch| batch.rows).unwrap_or_default()
}
