//! What each step launched, and which steps stand out.

mod contrast;
pub mod slowest;

use std::sync::{Arc, OnceLock};

use cuflow_format::Interval;
use cuflow_timeline::{DenseMap, Process, ProcessIndex, SelectedSteps, Step, Steps, View};

use self::slowest::SlowStep;
use crate::distribution::Distribution;
use crate::gpus::{GpuId, Pauses};
use crate::operations::{Operation, OperationKind, by_gpu};
use crate::step_bounds::StepBounds;
use crate::{Accumulator, Context, Mapper, SliceFacts};

/// An outlier takes over `OUTLIER_RATIO` times the median, and is over `OUTLIER_DEVIATIONS` median deviations above it.
const OUTLIER_RATIO: f64 = 1.25;
const OUTLIER_DEVIATIONS: i64 = 7;

#[derive(Default)]
pub struct StepWork {
    /// For each process of the view.
    pub loops: Vec<MainLoop>,
    current: ProcessIndex,
    pauses: Arc<[Pauses]>,
    step_bounds: Arc<StepBounds>,
    /// By device.
    busy_until: foldhash::HashMap<u32, i64>,
    slow_step: OnceLock<Option<SlowStep>>,
}

pub struct MainLoop {
    pub selected: SelectedSteps,
    /// The spread of the durations of the steps after warm-up.
    pub spread: Spread,
    /// For each step that is whole in the view.
    work: Vec<Work>,
    pub has_work: bool,
    gpus: i64,
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub operations: u64,
    pub kernels: u64,
    pub busy: i64,
    /// The part of that which communication kernels added.
    pub communication: i64,
    /// The idle time within the step's time, whichever step's work ended the gap.
    pub idle: i64,
}

#[derive(Clone, Copy, Default)]
pub struct Spread {
    pub median: i64,
    pub p10: i64,
    pub p90: i64,
    /// A step that takes longer is an outlier.
    pub limit: i64,
}

impl Spread {
    pub fn of(durations: impl Iterator<Item = i64> + Clone) -> Self {
        let all = Distribution::of(durations.clone());
        let [median, p10, p90] = [all.median(), all.percentile(10), all.percentile(90)].map(Option::unwrap_or_default);
        let deviation = Distribution::of(durations.map(|time| (time - median).abs())).median().unwrap_or(0);
        let beyond_noise = median.saturating_add(deviation.saturating_mul(OUTLIER_DEVIATIONS));
        Self { median, p10, p90, limit: beyond_noise.max((median as f64 * OUTLIER_RATIO) as i64) }
    }
}

impl MainLoop {
    /// All outliers in the window, whether or not they are selected.
    pub fn outliers(&self) -> impl Iterator<Item = &Step> {
        let Steps { all, warm_up, .. } = &*self.selected.steps;
        let later = all[..self.selected.in_window.end].iter().skip(self.selected.in_window.start.max(*warm_up));
        later.filter(|step| !step.is_distorted && step.time.duration() > self.spread.limit)
    }
}

/// A step that is whole in the view.
#[derive(Clone, Copy)]
pub struct MeasuredStep<'a> {
    pub process: ProcessIndex,
    /// Its index among the steps of its process.
    pub index: usize,
    pub main_loop: &'a MainLoop,
}

impl<'a> MeasuredStep<'a> {
    pub fn step(self) -> &'a Step {
        &self.main_loop.selected.steps.all[self.index]
    }

    pub fn wall(self) -> i64 {
        self.step().time.duration()
    }

    pub fn work(self) -> Work {
        let work = self.main_loop.work[self.index - self.main_loop.selected.whole.start];
        // Some of its work may run after it has ended, in the time of the next step.
        Work { busy: work.busy.min(self.wall().saturating_mul(self.main_loop.gpus)), ..work }
    }

    pub fn is_warm_up(self) -> bool {
        self.index < self.main_loop.selected.steps.warm_up
    }

    pub fn is_steady(self) -> bool {
        !self.is_warm_up() && !self.step().is_distorted
    }

    pub fn is_outlier(self) -> bool {
        self.is_steady() && self.wall() > self.main_loop.spread.limit
    }

    /// The time between the end of the previous step and the start of this one.
    pub fn gap(self) -> Option<Interval> {
        let before = self.main_loop.selected.steps.all.get(self.index.checked_sub(1)?)?;
        Some(Interval::new(before.time.end, self.step().time.start))
    }
}

impl StepWork {
    pub fn measured(&self) -> impl Iterator<Item = MeasuredStep<'_>> + Clone {
        (0..self.loops.len()).map(ProcessIndex).flat_map(|process| self.measured_in(process))
    }

    pub fn measured_in(&self, process: ProcessIndex) -> impl Iterator<Item = MeasuredStep<'_>> + Clone {
        let main_loop = &self.loops[process.0];
        main_loop.selected.whole.clone().map(move |index| MeasuredStep { process, index, main_loop })
    }

    /// The slowest step after warm-up, and why it was slow.
    pub fn slow_step(&self, view: &View) -> Option<&SlowStep> {
        if self.slow_step.get().is_none() {
            _ = self.slow_step.set(SlowStep::of_slowest(self, view));
        }
        self.slow_step.get()?.as_ref()
    }
}

impl Accumulator for StepWork {
    type Partial = Partial;

    fn new(Context { view, step_bounds, pauses, .. }: &Context) -> Self {
        let begin = |selected: SelectedSteps| MainLoop {
            spread: Spread::of(selected.steady().map(|step| step.time.duration())),
            work: vec![Work::default(); selected.whole.len()],
            has_work: false,
            gpus: 1,
            selected,
        };
        let loops = view.steps().into_iter().map(begin).collect();
        Self { loops, step_bounds: step_bounds.clone(), pauses: pauses.clone(), ..Self::default() }
    }

    fn mapper(&self) -> Mapper<Partial> {
        let (selected, pauses) = (Vec::from_iter(self.loops.iter().map(|it| it.selected.clone())), self.pauses.clone());
        Box::new(move |facts| Partial::of(facts, &selected[facts.process.0], &pauses[facts.process.0]))
    }

    fn begin(&mut self, index: ProcessIndex, _: &Process) {
        self.current = index;
        self.busy_until.clear();
    }

    fn merge(&mut self, partial: Partial, operations: &[Operation], _: &Process) {
        let MainLoop { selected, work, has_work, .. } = &mut self.loops[self.current.0];
        let steps = &selected.steps.all[selected.whole.clone()];
        *has_work |= !operations.is_empty();
        partial.steps.entries().iter().for_each(|&(index, more)| work[index].add(more));
        for &(id, Interval { start, end }) in partial.gpus.entries() {
            let is_first = self.busy_until.insert(id.device, end).is_none();
            // A GPU's time begins with its first operation, but that operation's step may begin earlier.
            if let Some(step) = time_around(steps, start).filter(|_| is_first && self.step_bounds.of_gpu(id).is_none())
            {
                let shares = shares(Interval::new(step.start, start), steps, &self.pauses[self.current.0]);
                shares.for_each(|(index, idle)| work[index].add(idle));
            }
        }
    }

    fn end(&mut self, _: &Process) {
        self.loops[self.current.0].gpus = self.busy_until.len().max(1) as i64;
        let MainLoop { selected, work, .. } = &mut self.loops[self.current.0];
        let steps = &selected.steps.all[selected.whole.clone()];
        for (&device, &busy_until) in &self.busy_until {
            let step_bounds =
                self.step_bounds.of_gpu(GpuId { process: self.current, device }).or(time_around(steps, busy_until));
            if let Some(step_bounds) = step_bounds.filter(|step_bounds| step_bounds.end > busy_until) {
                let shares = shares(Interval::new(busy_until, step_bounds.end), steps, &self.pauses[self.current.0]);
                shares.for_each(|(index, idle)| work[index].add(idle));
            }
        }
    }
}

#[derive(Default)]
pub struct Partial {
    /// By index among the whole steps.
    steps: DenseMap<usize, Work>,
    /// From the first start of each one's work to its last end.
    gpus: DenseMap<GpuId, Interval>,
}

impl Partial {
    fn of(facts: &SliceFacts, selected: &SelectedSteps, pauses: &Pauses) -> Self {
        let (mut partial, steps) = (Self::default(), &selected.steps.all[selected.whole.clone()]);
        let Some(mut step) = steps.first() else { return partial };
        // What the latest launch's step has gained, since most operations and gaps fall in that one.
        let (mut index, mut work) = (0, Work::default());
        let mut add = |index, more| partial.steps.entry(index, Work::default).add(more);
        for (id, run) in by_gpu(facts.process, facts.operations) {
            partial.gpus.entry(id, || run[0].time).end = run[run.len() - 1].added_busy_time().end;
            for operation in run {
                let gap = operation.gap();
                if gap.duration() > 0
                    && (step.time.start..step.time.end).contains(&gap.start)
                    && gap.end <= step.time.end
                {
                    work.idle = work.idle.saturating_add(gap.duration() - pauses.hidden_from_steps(gap));
                } else if gap.duration() > 0 {
                    shares(gap, steps, pauses).for_each(|(index, idle)| add(index, idle));
                }
                let launch = operation.launch.map(|launch| launch.start);
                let Some(launch) = launch.or(selected.steps.lacks_calls.then_some(operation.time.start)) else {
                    continue;
                };
                let holds = |step: &Step| (step.launches.start..step.launches.end).contains(&launch);
                if !holds(step) {
                    add(index, std::mem::take(&mut work));
                    index = steps.partition_point(|step| step.launches.end <= launch).min(steps.len() - 1);
                    step = &steps[index];
                }
                if holds(step) {
                    let is_kernel = matches!(operation.kind, OperationKind::Compute | OperationKind::Communication);
                    let busy = operation.added_busy_time().duration();
                    let communication = if operation.kind == OperationKind::Communication { busy } else { 0 };
                    work.add(Work { operations: 1, kernels: is_kernel.into(), busy, communication, idle: 0 });
                }
            }
        }
        add(index, work);
        partial
    }
}

impl Work {
    #[inline]
    fn add(&mut self, more: Self) {
        (self.operations, self.kernels) = (self.operations + more.operations, self.kernels + more.kernels);
        (self.busy, self.idle) = (self.busy.saturating_add(more.busy), self.idle.saturating_add(more.idle));
        self.communication = self.communication.saturating_add(more.communication);
    }
}

/// The time of the step that holds `moment`.
fn time_around(steps: &[Step], moment: i64) -> Option<Interval> {
    let next = steps.get(steps.partition_point(|step| step.time.end < moment))?;
    (next.time.start < moment).then_some(next.time)
}

/// Splits a gap among the steps that it overlaps, each with its index.
fn shares(gap: Interval, steps: &[Step], pauses: &Pauses) -> impl Iterator<Item = (usize, Work)> {
    let idle_until = move |moment: i64| {
        let part = Interval::new(gap.start, moment.min(gap.end));
        if moment > gap.start { part.duration() - pauses.hidden_from_steps(part) } else { 0 }
    };
    let first = steps.partition_point(|step| step.time.end <= gap.start);
    let overlapped = steps[first..].iter().take_while(move |step| step.time.start < gap.end);
    let idle =
        move |step: &Step| Work { idle: idle_until(step.time.end) - idle_until(step.time.start), ..Work::default() };
    (first..).zip(overlapped.map(idle))
}
