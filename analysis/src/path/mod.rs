//! What each step waited for, and what it would take after a change. docs/whatif.md gives the rules.
//!
//! A stretch of steps becomes a graph, in which a node is a moment and an edge is something that took time. Replaying it
//! gives each node the latest time that its edges allow. Stretches are independent, so memory does not grow with the trace.

mod change;
mod cold_caches;
mod events;
mod gpu;
mod graph;
mod head_start;
mod hidden_waits;
mod host;
mod label;
mod loader;
mod mpi;
mod order;
mod overlapped_copies;
mod paces;
mod places;
mod ranks;
mod run_starts;
mod sample;
mod sleeps;
mod steps;
mod stretches;
mod walk;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};

use cuflow_format::Interval;
use cuflow_timeline::{ProcessIndex, View, map_in_order};
use rayon::prelude::*;

pub use self::change::{Change, Doubt, Scenario, Target};
use self::events::{Events, Opened};
use self::graph::Graph;
use self::label::Labels;
pub use self::label::{Part, PartKind};
use self::order::Layout;
use self::steps::StepNodes;
pub use self::stretches::Effort;
use self::stretches::{Stretch, StretchPart, Stretches};
use crate::gpus::Pauses;

/// The result of one scenario. Times are those of the mean step, or with no steps of the whole trace.
#[derive(Clone, Default)]
pub struct Outcome {
    pub step: i64,
    /// From the end of a step to the start of the next.
    pub between_steps: i64,
    /// How many steps have such a time before them. The first has none, nor one after a break.
    gaps: f64,
    /// Kernel time that runs beside other kernels.
    pub overlap: i64,
    /// It adds up to `step`. Empty unless the scenario wants details.
    pub path: BTreeMap<Part, i64>,
    /// How much of the unchanged path the changes act on.
    pub changed_path: i64,
    /// For each change, whether anything was there to change.
    pub matched: Vec<bool>,
}

/// How many waits between streams, or of the host for the GPU, are known in each way.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    pub recorded: u64,
    pub inferred: u64,
    /// They contradict the times, or close a cycle.
    pub dropped: u64,
}

pub struct Study {
    pub has_steps: bool,
    /// Steady steps, summed over processes.
    pub steps: usize,
    /// The share of their time that was modelled. The results are scaled up from it.
    pub share_modelled: f64,
    pub measured: i64,
    pub evidence: Evidence,
    /// For each scenario.
    pub outcomes: Vec<Outcome>,
}

/// What an export draws for one process, in order of time.
#[derive(Default)]
pub struct Overlay {
    /// Where the critical path runs.
    pub path: Vec<(Interval, String)>,
    pub waits: Vec<StreamWait>,
}

/// An operation that waited for one on another stream. Each is known by its device, stream and start.
#[derive(Clone, Copy)]
pub struct StreamWait {
    pub from: (u32, u32, i64),
    pub to: (u32, u32, i64),
}

/// A view, ready to be modelled.
pub struct Modeller<'v> {
    view: &'v View<'v>,
    stretches: Stretches,
    /// Both are for each process.
    pauses: Vec<Pauses>,
    layouts: Vec<OnceLock<Layout>>,
}

/// One stretch as a graph.
#[derive(Default)]
struct Model {
    graph: Graph,
    labels: Labels,
    /// In order of process and time.
    steps: Vec<StepNodes>,
    has_steps: bool,
    /// The first node of each operation that they launched on their process's busiest stream.
    main_work: Vec<graph::NodeId>,
    measured_labels: OnceLock<Vec<bool>>,
    evidence: Evidence,
    collectives: Vec<ranks::Member>,
    mpi_calls: Vec<mpi::Member>,
    straggler: Option<ranks::Straggler>,
    /// Each compute kernel's first node, by GPU.
    kernels: BTreeMap<(ProcessIndex, u32), Vec<graph::NodeId>>,
    waits: Vec<(ProcessIndex, StreamWait)>,
}

impl<'v> Modeller<'v> {
    /// None if there is no GPU work, if some is only estimated, or if a single step takes more than `effort` allows.
    pub fn new(view: &'v View<'v>, effort: Effort) -> Option<Self> {
        (!view.has_estimates()).then_some(())?;
        let layouts = view.processes().map(|_| OnceLock::new()).collect();
        let pauses = Vec::from_iter(view.processes().map(Pauses::of));
        Some(Self { view, stretches: Stretches::of(view, &pauses, effort)?, pauses, layouts })
    }

    /// `progress` is told of events as they are read.
    pub fn study(&self, scenarios: &[Scenario], progress: &(dyn Fn(u64) + Sync)) -> Study {
        let blank =
            |scenario: &Scenario| Outcome { matched: vec![false; scenario.changes.len()], ..Outcome::default() };
        let (mut sums, mut evidence) = (Vec::from_iter(scenarios.iter().map(blank)), Evidence::default());
        let (mut measured, mut weighted) = (0i64, 0.0);
        let replay = |stretch: &Stretch| {
            let model = self.model(stretch, progress);
            let time = model.steps.iter().map(|step| step.duration(&model.graph.times)).fold(0, i64::saturating_add);
            let outcomes = model.outcomes(scenarios).into_iter().map(|outcome| outcome.over(1.0 / stretch.weight));
            (time, stretch.weight, model.evidence, Vec::from_iter(outcomes))
        };
        let Ok(()) = map_in_order(&self.stretches.all, replay, |(time, weight, more, outcomes)| {
            (measured, weighted) = (measured.saturating_add(time), weighted + time as f64 * weight);
            evidence.recorded += more.recorded;
            evidence.inferred += more.inferred;
            evidence.dropped += more.dropped;
            sums.iter_mut().zip(outcomes).for_each(|(sum, outcome)| sum.add(outcome));
            Ok::<_, Infallible>(())
        });
        let Stretches { has_steps, steps, time, is_sample, .. } = self.stretches;
        let whole = if is_sample { time } else { measured };
        let share = |part: f64| if is_sample { part.max(1.0) / time.max(1) as f64 } else { 1.0 };
        let share_modelled = share(measured as f64);
        let mean = |sum: Outcome| {
            let mean = sum.over(share(weighted) * steps.max(1) as f64);
            // With no gaps that is NaN, which becomes zero.
            Outcome { between_steps: (mean.between_steps as f64 / mean.gaps) as i64, ..mean }
        };
        let outcomes = sums.into_iter().map(mean).collect();
        Study { has_steps, steps, share_modelled, measured: whole / steps.max(1) as i64, evidence, outcomes }
    }

    /// For each process. Empty for a sample or a trace with no calls, whose path would mislead.
    pub fn overlays(&self) -> Vec<Overlay> {
        if self.stretches.is_sample || self.view.quick_counts().into_iter().all(|counts| counts.api_calls == 0) {
            return Vec::new();
        }
        let mut all = Vec::from_iter(self.view.processes().map(|_| Overlay::default()));
        let draw = |stretch: &Stretch| {
            let model = self.model(stretch, &|_| {});
            (model.path_slices(self.view), model.waits)
        };
        let Ok(()) = map_in_order(&self.stretches.all, draw, |(path, waits): (Vec<_>, Vec<_>)| {
            path.into_iter().for_each(|(ProcessIndex(at), time, name)| all[at].path.push((time, name)));
            waits.into_iter().for_each(|(ProcessIndex(at), wait)| all[at].waits.push(wait));
            Ok::<_, Infallible>(())
        });
        all
    }

    fn model<'s>(&self, stretch: &'s Stretch, progress: &(dyn Fn(u64) + Sync)) -> Model {
        let mut model = Model { has_steps: self.stretches.has_steps, ..Model::default() };
        let narrow = |part: &'s StretchPart| match self.stretches.has_steps {
            // A step's launches, and its lead-in, may lie before the selection.
            true => (part, self.view.ever_launched_in(part.process, part.host)),
            false => (part, self.view.launched_in(part.process, part.host)),
        };
        let parts: Vec<_> = stretch.parts.par_iter().map(narrow).collect();
        let Ok(()) = map_in_order(&parts, Opened::new, |opened| {
            let part = opened.part;
            let mut events = Events::read(self.view, opened, &self.pauses[part.process.0], &mut model.labels, progress);
            let layout = || self.layouts[part.process.0].get_or_init(|| Layout::of(self.view, events.process));
            let order = order::Order::of(&events, &layout, &mut model.evidence);
            let paces = paces::Paces::new(&events, &model.labels, part.steady);
            let marks = host::add(&mut model, &mut events, part, &paces);
            gpu::add(&mut model, &mut events, order);
            loader::add(&mut model, &events);
            let engines = overlapped_copies::add(&mut model, &events, paces.dispatch);
            steps::add(&mut model, &events, part, &marks, &engines);
            model.mpi_calls.extend(mpi::members(&mut events, &mut model.labels));
            Ok::<_, Infallible>(())
        });
        ranks::join(&mut model, self.view.absent_ranks().is_some());
        if !self.stretches.has_steps {
            steps::join_processes(&mut model);
        }
        model.evidence.dropped += model.graph.sort();
        model
    }
}

impl Outcome {
    /// From the start of a step to that of the next.
    pub fn period(&self) -> i64 {
        self.step.saturating_add(self.between_steps)
    }

    /// The part of the path that nothing in the trace explains.
    pub fn unexplained(&self) -> i64 {
        self.path.iter().filter(|(part, _)| part.kind == PartKind::Unexplained).map(|it| it.1).sum()
    }

    /// Whether the trace explains enough of the path to tell what a change would do.
    pub fn is_explained(&self) -> bool {
        self.unexplained() <= self.step / 2
    }

    fn add(&mut self, more: Self) {
        self.step = self.step.saturating_add(more.step);
        self.between_steps = self.between_steps.saturating_add(more.between_steps);
        self.gaps += more.gaps;
        self.overlap = self.overlap.saturating_add(more.overlap);
        self.changed_path = self.changed_path.saturating_add(more.changed_path);
        for (part, time) in more.path {
            let sum = self.path.entry(part).or_default();
            *sum = sum.saturating_add(time);
        }
        self.matched.iter_mut().zip(more.matched).for_each(|(own, more)| *own |= more);
    }

    /// Divides every time, so that the path still adds up.
    fn over(mut self, steps: f64) -> Self {
        let (mean, mut sum) = (|time: i64| (time as f64 / steps) as i64, 0i64);
        for time in self.path.values_mut() {
            let before = sum;
            sum = sum.saturating_add(*time);
            *time = mean(sum) - mean(before);
        }
        self.path.retain(|_, time| *time > 0);
        Self {
            step: mean(self.step),
            between_steps: mean(self.between_steps),
            gaps: self.gaps / steps,
            overlap: mean(self.overlap),
            changed_path: mean(self.changed_path),
            ..self
        }
    }

    /// By kind and readable name, the longest first.
    pub fn parts(&self) -> Vec<(PartKind, Arc<str>, i64)> {
        let mut sums = BTreeMap::<_, i64>::new();
        self.path.iter().for_each(|(part, time)| *sums.entry((part.kind, part.name.clone())).or_default() += time);
        let mut parts = Vec::from_iter(sums.into_iter().map(|((kind, name), time)| (kind, name, time)));
        parts.sort_by_key(|part| std::cmp::Reverse(part.2));
        parts
    }
}
