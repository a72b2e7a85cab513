//! Attributes GPU work to the phases that were open where it was launched.
//!
//! Nothing is carried from time slice to time slice. Each looks up the ranges around its own launches, wherever those
//! are stored and whether or not they are selected, so the answers are the same for any time slice bounds, thread count
//! or window.

mod callers;
pub(crate) mod capture;
mod external;
mod moments;
mod open;
pub(crate) mod ranges;
mod streams;
mod sweep;
mod tree;

use std::sync::{Arc, OnceLock};

use cuflow_format::{Interval, RangeStyle};
use cuflow_meaning::RangeName;
use cuflow_meaning::serving::Batch;

pub use self::callers::CallerThreads;
use self::streams::Stream;
use self::sweep::Sweep;
pub use self::tree::{Phase, PhaseId, PhaseTree};
use crate::util::sort::sort_nearly_sorted;
use crate::{Collective, DecodedChunk, EventIndex, Process, Row, TimeSlice};

/// Lookup tables for one process, which are built on demand and take a few words for each chunk.
#[derive(Default)]
pub(crate) struct Indexes {
    ranges: OnceLock<ranges::Index>,
    streams: OnceLock<streams::Index>,
    nodes: OnceLock<capture::Index>,
}

/// One occurrence of a phase: a single range.
#[derive(Clone)]
pub struct PhaseInstance {
    /// In [`Attribution::tree`].
    pub phase: PhaseId,
    /// In timeline time.
    pub time: Interval,
    /// The [`crate::Event::number`] of its range.
    pub number: u64,
    pub(crate) thread: i64,
    chunk: Arc<DecodedChunk>,
    row: u16,
    /// The instance around it.
    parent: Option<u32>,
}

impl Process {
    /// None unless the row is a phase.
    pub fn phase_name<'a>(&'a self, chunk: &'a DecodedChunk, row: Row) -> Option<RangeName<'a>> {
        let name = self.annotation(chunk, row)?;
        // An external id is an identity, whatever its name.
        let is_external = matches!(row, Row::Range(range) if range.style == RangeStyle::External);
        Some(if is_external { RangeName { name: name.into(), counters: Vec::new() } } else { RangeName::new(name) })
    }
}

impl PhaseInstance {
    /// If it is an inference server's pass over some requests.
    pub fn batch(&self, process: &Process) -> Option<Batch> {
        Batch::of_range(process.annotation(&self.chunk, self.chunk.row(self.row.into()))?)
    }

    /// Its name, and the counters that the program put in it this time.
    pub fn name<'a>(&'a self, process: &'a Process) -> RangeName<'a> {
        process.phase_name(&self.chunk, self.chunk.row(self.row.into())).unwrap_or_default()
    }
}

/// The phases of one time slice's events.
#[derive(Default)]
pub struct Attribution {
    tree: PhaseTree,
    instances: Vec<PhaseInstance>,
    /// The contents of every [`Stack`], as indexes into `instances`.
    stacked: Vec<u32>,
    /// By [`EventIndex`], for all but the calls. Empty if no phase is near.
    stacks: Vec<Stack>,
    /// By node, each with the path of its innermost phase.
    captures: foldhash::HashMap<u64, (Stack, Arc<str>)>,
    /// By the [`crate::Event::number`] of an NCCL range.
    collectives: foldhash::HashMap<u64, Collective>,
}

/// A range of [`Attribution::stacked`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Stack {
    first: u32,
    count: u32,
}

/// Asks which phases were open at a time, on the process's own clock.
#[derive(Clone, Copy)]
struct Query {
    time: i64,
    thread: i64,
    target: Target,
}

#[derive(Clone, Copy)]
enum Target {
    Launch {
        work: EventIndex,
        stream: Stream,
    },
    Capture {
        node: u64,
    },
    /// The start of a range, whose own instance is wanted.
    RangeStart {
        range: EventIndex,
        number: u64,
    },
}

impl Attribution {
    /// The phases met in this time slice alone. [`PhaseTree::adopt`] joins those of many.
    pub fn tree(&self) -> &PhaseTree {
        &self.tree
    }

    pub fn all_instances(&self) -> &[PhaseInstance] {
        &self.instances
    }

    /// Tells whether a compiler launched some GPU work, as it does to tune a kernel.
    pub fn compilation(&self) -> impl Fn(EventIndex) -> bool {
        let compiles = Vec::from_iter(self.tree.ids().map(|id| cuflow_meaning::names_compilation(&self.tree[id].name)));
        let has_any = compiles.contains(&true);
        move |work| has_any && self.instances(work).any(|instance| compiles[instance.phase.index()])
    }

    /// For GPU work, the phases open at its launch: each once, and after its parent. For a range, its own instance.
    ///
    /// There are several innermost ones where ranges cross, or where both ranges and external ids are open.
    #[inline]
    pub fn instances(
        &self,
        event: EventIndex,
    ) -> impl ExactSizeIterator<Item = &PhaseInstance> + DoubleEndedIterator + Clone {
        self.of(self.stacks.get(event.index()))
    }

    /// A quick test that two events are in the same instances. It can return false even though they are.
    #[inline]
    pub fn have_same_instances(&self, one: EventIndex, other: EventIndex) -> bool {
        let [one, other] = [one, other].map(|event| self.stacks.get(event.index()).filter(|stack| stack.count > 0));
        one == other
    }

    /// For work replayed from a graph, the phases open when its node was captured.
    #[inline]
    pub fn captured_in(
        &self,
        work: Row,
    ) -> impl ExactSizeIterator<Item = &PhaseInstance> + DoubleEndedIterator + Clone {
        self.of(work.node().and_then(|node| self.captures.get(&node)).map(|(stack, _)| stack))
    }

    /// The [`PhaseTree::path`] of the innermost phase in which the work's node was captured.
    #[inline]
    pub fn capture_path(&self, work: Row) -> Option<&str> {
        Some(&self.captures.get(&work.node()?)?.1)
    }

    pub(crate) fn has_collectives(&self) -> bool {
        !self.collectives.is_empty()
    }

    #[inline]
    pub(crate) fn collective(&self, work: EventIndex) -> Option<&Collective> {
        if !self.has_collectives() {
            return None;
        }
        self.instances(work).rev().find_map(|instance| self.collectives.get(&instance.number))
    }

    /// The thread whose phases some GPU work is in, if that is not `launcher`. PyTorch's backward thread launches work
    /// in another thread's phases.
    #[inline]
    pub fn phase_thread(&self, work: EventIndex, launcher: i64) -> Option<i64> {
        self.instances(work).next().map(|outermost| outermost.thread).filter(|&thread| thread != launcher)
    }

    /// The phase of the last of `instances`, which is an innermost one. A range is preferred to an external id.
    pub fn innermost<'a>(&self, instances: impl Iterator<Item = &'a PhaseInstance>) -> Option<PhaseId> {
        instances.map(|instance| instance.phase).max_by_key(|&phase| !self.tree[phase].is_external)
    }

    #[inline]
    fn of(&self, stack: Option<&Stack>) -> impl ExactSizeIterator<Item = &PhaseInstance> + DoubleEndedIterator + Clone {
        let Stack { first, count } = stack.copied().unwrap_or_default();
        self.stacked[first as usize..][..count as usize].iter().map(|&instance| &self.instances[instance as usize])
    }
}

impl TimeSlice<'_> {
    /// The phases of its GPU work and of its ranges. They are found when first asked for.
    pub fn phases(&self) -> &Attribution {
        self.attribution.get_or_init(|| self.attribute(true))
    }

    /// The phases of its GPU work alone, which costs less.
    pub fn phases_of_work(&self) -> &Attribution {
        self.attribution.get().unwrap_or_else(|| self.work_attribution.get_or_init(|| self.attribute(false)))
    }

    /// `queries` are in time order.
    fn ranges_around(&self, queries: &[Query]) -> ranges::FoundRanges {
        let (process, times) = (self.process(), Vec::from_iter(queries.iter().map(|query| query.time)));
        let index = process.phases.ranges.get_or_init(|| ranges::Index::new(process));
        index.around((self.timeline, process), &times, ranges::describe, |it| self.filter.shows_category(it))
    }

    fn attribute(&self, with_ranges: bool) -> Attribution {
        let process = self.process();
        if process.phases.ranges.get_or_init(|| ranges::Index::new(process)).is_empty() {
            return Attribution::default();
        }
        let (mut queries, mut nodes) = (Vec::with_capacity(self.work().len()), foldhash::HashSet::default());
        for (position, (work, launch)) in self.work().iter().zip(self.launches()).enumerate() {
            if let Some(launch) = launch {
                let target = Target::Launch { work: EventIndex::of_work(position), stream: (work.device, work.stream) };
                queries.push(Query { time: process.own_time(launch.start), thread: launch.thread, target });
            }
            if work.is_node {
                nodes.extend(self.work_event(position).row.node());
            }
        }
        let others = with_ranges.then(|| self.other_events()).into_iter().flatten();
        for event in others.filter(|event| event.chunk.annotation(event.row).is_some()) {
            let target = Target::RangeStart { range: event.index, number: event.number() };
            queries.push(Query { time: event.row.time().start, thread: 0, target });
        }
        let captures = capture::moments(self.timeline, process, nodes).into_iter();
        queries.extend(captures.map(|(node, time, thread)| Query { time, thread, target: Target::Capture { node } }));
        sort_nearly_sorted(&mut queries, |query| query.time);
        let found = self.ranges_around(&queries);
        if found.ranges.is_empty() { Attribution::default() } else { Sweep::new(self, &found).run(&queries) }
    }
}
