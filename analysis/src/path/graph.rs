//! Moments, and what took time between them.

use cuflow_timeline::ProcessIndex;

use super::cold_caches::Saving;
use super::label::LabelId;

pub type NodeId = u32;

/// Where a moment lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lane {
    pub process: ProcessIndex,
    /// Its device and stream. None on the host.
    pub stream: Option<(u32, u32)>,
}

/// `to` comes no sooner than `time` after `from`. That may be negative, where events overlap.
#[derive(Clone, Copy)]
pub struct Edge {
    pub from: NodeId,
    pub to: NodeId,
    pub label: LabelId,
    /// The part of `time` that is there only because the program was traced.
    pub tracer: i32,
    /// Of the rest, on the host, the part that is there only because a copy emptied the caches.
    pub cold: Saving<i32>,
    pub time: i64,
    /// For a delay, or a call that may have waited for unseen work, that of its kind in this stretch. Otherwise `time`.
    pub usual: i64,
}

#[derive(Default)]
pub struct Graph {
    /// As measured.
    pub times: Vec<i64>,
    pub lanes: Vec<Lane>,
    /// Once sorted, a node's edges lie together in the order that they were added, after those of the nodes that it follows.
    pub edges: Vec<Edge>,
    /// They follow nothing, and so keep their measured times.
    roots: Vec<NodeId>,
}

pub struct Replay {
    pub times: Vec<i64>,
    /// The edge that held each node back. Of equal ones, it is the first.
    binding: Vec<u32>,
}

const NONE: u32 = u32::MAX;

impl Graph {
    pub fn node(&mut self, time: i64, lane: Lane) -> NodeId {
        self.times.push(time);
        self.lanes.push(lane);
        self.times.len() as NodeId - 1
    }

    pub fn time(&self, node: NodeId) -> i64 {
        self.times[node as usize]
    }

    pub fn between(&self, from: NodeId, to: NodeId) -> i64 {
        self.time(to).saturating_sub(self.time(from))
    }

    pub fn edge(&mut self, from: NodeId, to: NodeId, label: LabelId, time: i64) -> &mut Edge {
        self.edges.push(Edge { from, to, label, tracer: 0, cold: Saving::default(), time, usual: time });
        self.edges.last_mut().expect("it was just pushed")
    }

    /// An edge that takes all of the time between its nodes.
    pub fn link(&mut self, from: NodeId, to: NodeId, label: LabelId) -> &mut Edge {
        self.edge(from, to, label, self.between(from, to))
    }

    /// Returns how many edges were dropped because they close a cycle.
    pub fn sort(&mut self) -> u64 {
        #[derive(Clone, Copy, PartialEq)]
        enum State {
            New,
            Open,
            Done,
        }
        let mut edges = std::mem::take(&mut self.edges);
        edges.sort_by_key(|edge| edge.to);
        let mut first = vec![0u32; self.times.len() + 1];
        edges.iter().for_each(|edge| first[edge.to as usize + 1] += 1);
        (1..first.len()).for_each(|node| first[node] += first[node - 1]);
        let (mut states, mut stack) = (vec![State::New; self.times.len()], Vec::new());
        self.edges.reserve_exact(edges.len());
        for start in 0..self.times.len() {
            stack.extend((states[start] == State::New).then_some((start, first[start])));
            while let Some((node, next)) = stack.last_mut() {
                let node = *node;
                states[node] = State::Open;
                if *next < first[node + 1] {
                    let from = edges[*next as usize].from as usize;
                    *next += 1;
                    stack.extend((states[from] == State::New).then_some((from, first[from])));
                    continue;
                }
                let (own, before) = (&edges[first[node] as usize..first[node + 1] as usize], self.edges.len());
                self.edges.extend(own.iter().filter(|edge| states[edge.from as usize] == State::Done));
                self.roots.extend((self.edges.len() == before).then_some(node as NodeId));
                states[node] = State::Done;
                stack.pop();
            }
        }
        (edges.len() - self.edges.len()) as u64
    }

    /// `time_of` gives an edge's time, or None to leave it out. A node that loses all its edges keeps its first.
    pub fn replay(&self, time_of: impl Fn(&Edge) -> Option<i64>) -> Replay {
        let mut replay = Replay { times: vec![0; self.times.len()], binding: vec![NONE; self.times.len()] };
        self.roots.iter().for_each(|&root| replay.times[root as usize] = self.time(root));
        let mut index = 0;
        for own in self.edges.chunk_by(|a, b| a.to == b.to) {
            let mut latest = None;
            for (edge, index) in own.iter().zip(index..) {
                let time = time_of(edge).map(|time| replay.times[edge.from as usize].saturating_add(time));
                if time > latest.map(|(time, _)| time) {
                    latest = time.zip(Some(index));
                }
            }
            let node = own[0].to as usize;
            (replay.times[node], replay.binding[node]) = latest.unwrap_or((replay.times[own[0].from as usize], index));
            index += own.len() as u32;
        }
        replay
    }

    /// Walks back from `end` along the edges that held each node back, up to a root. `each` gets every edge with its time,
    /// and returns whether to go on.
    pub fn walk_back(&self, replay: &Replay, end: NodeId, mut each: impl FnMut(&Edge, i64) -> bool) {
        let (mut node, mut overlap) = (end, 0i64);
        while let Some(edge) = self.edges.get(replay.binding[node as usize] as usize) {
            node = edge.from;
            if edge.label == LabelId::OTHER_CLOCK {
                continue;
            }
            let time =
                replay.times[edge.to as usize].saturating_sub(replay.times[node as usize]).saturating_sub(overlap);
            overlap = time.saturating_neg().max(0);
            if time > 0 && !each(edge, time) {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph(times: &[i64], links: &[(NodeId, NodeId)]) -> Graph {
        let mut graph = Graph::default();
        times.iter().for_each(|&time| _ = graph.node(time, Lane { process: ProcessIndex(0), stream: None }));
        links.iter().for_each(|&(from, to)| _ = graph.link(from, to, LabelId::NOTHING));
        graph
    }

    #[test]
    fn a_cycle_loses_one_edge() {
        let mut graph = graph(&[0, 10, 20, 30], &[(0, 1), (1, 2), (2, 3), (3, 1)]);
        assert_eq!(graph.sort(), 1);
        assert_eq!(graph.replay(|edge| Some(edge.time)).times, [0, 10, 20, 30]);
    }

    #[test]
    fn time_in_which_two_edges_overlap_counts_once() {
        let (mut graph, mut shares) = (graph(&[0, 10, 8, 20], &[(0, 1), (1, 2), (2, 3)]), Vec::new());
        graph.sort();
        graph.walk_back(&graph.replay(|edge| Some(edge.time)), 3, |_, time| (shares.push(time), true).1);
        assert_eq!(shares, [12, 8]);
    }
}
