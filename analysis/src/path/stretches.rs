//! Cuts a view into runs of steps that are modelled one at a time, and chooses among them if there are too many.

use std::collections::BTreeSet;
use std::ops::Range;

use cuflow_format::Interval;
use cuflow_timeline::{ProcessIndex, SelectedSteps, Step, StepOrigin, Steps, View};

use super::sample::{self, Run};
use crate::distribution::Distribution;
use crate::gpus::Pauses;
use crate::idle::blame::QUEUE_LENGTH;
use crate::idle::stalls::REPEATS;
use crate::steady::SteadyState;

/// A stretch holds about this many events, or else one step.
const STRETCH_EVENTS: u64 = 100_000;
/// Each process's part is read from whole chunks, so a smaller one would decode them many times over.
const PART_EVENTS: u64 = 6_000;
/// A trace of up to this many is one stretch.
const SHORT_TRACE: u64 = 400_000;

/// In a sample, a step that is this many times the median leads in to no other, since it may be huge.
const OUTLIER: i64 = 20;
/// This many events lead in to a slow step of a sample, since a host that gets a queue ahead can hide its stall.
const LONG_LEAD_IN: u64 = 4 * QUEUE_LENGTH;

/// How many events may be modelled. Of a larger trace, a sample is.
#[derive(Clone, Copy)]
pub struct Effort {
    pub whole: u64,
    pub sample: u64,
    /// No step may have more.
    pub step: u64,
    /// This many steps before a selection lead in to it. One matters after a change, and with more a wait shows by recurring.
    pub looks_back: usize,
}

impl Effort {
    pub const ALL: Self = Self { whole: u64::MAX, sample: u64::MAX, step: 1 << 28, looks_back: REPEATS as usize };
    /// For a table of the path.
    pub const TABLE: Self = Self { whole: 2_000_000, sample: 1_000_000, step: 4_000_000, looks_back: 0 };
    /// For what comes with every report and export.
    pub const GLANCE: Self = Self { whole: SHORT_TRACE, sample: 50_000, step: 500_000, looks_back: 1 };
}

#[derive(Clone, Copy)]
pub enum StepKind {
    Step(Interval),
    /// A part of a trace that has no steps. It ends with its work.
    Tile,
}

#[derive(Clone, Copy)]
pub struct PlannedStep {
    pub kind: StepKind,
    /// Half open.
    pub launches: Interval,
    /// When the host began and ended it, where that is known.
    pub marks: [Option<i64>; 2],
    pub is_inferred: bool,
    /// Otherwise it only leads in to those that are.
    pub is_measured: bool,
    /// It is measured, and neither warm-up nor a break comes just before it.
    pub follows: bool,
}

/// One process's share of a stretch.
pub struct StretchPart {
    pub process: ProcessIndex,
    /// Half open. The calls in it are modelled, with their work.
    pub host: Interval,
    pub steps: Vec<PlannedStep>,
    pub is_last_tile: bool,
    /// With no steps, the time from the end of warm-up to the last operation. Findings leave out the rest.
    pub steady: Option<Interval>,
}

impl StretchPart {
    /// The moments on the host at which steps begin or end, in order.
    pub fn cuts(&self) -> Vec<i64> {
        let mut cuts = Vec::from_iter(self.steps.iter().flat_map(|step| step.marks).flatten());
        cuts.sort_unstable();
        cuts.dedup();
        cuts
    }

    /// Whether the host is between the end of one marked step and the start of the next.
    pub fn is_between_steps(&self, time: i64) -> bool {
        let next = self.steps.partition_point(|step| step.launches.start <= time);
        let (Some(last), Some(next)) = (self.steps[..next].last(), self.steps.get(next)) else { return false };
        !last.is_inferred && last.marks[1].zip(next.marks[0]).is_some_and(|(end, start)| (end..start).contains(&time))
    }
}

pub struct Stretch {
    pub parts: Vec<StretchPart>,
    /// How many times its own time it stands for.
    pub weight: f64,
}

pub struct Stretches {
    pub all: Vec<Stretch>,
    pub has_steps: bool,
    /// The steady steps of all processes, and their summed time. With none, the time is the trace's.
    pub steps: usize,
    pub time: i64,
    pub is_sample: bool,
}

/// How much of a view may be modelled at once, and in all.
struct Budget {
    effort: Effort,
    /// Of the view.
    events: u64,
    /// The events of a stretch. A short trace has no limit.
    size: u64,
}

impl Budget {
    fn new(effort: Effort, events: u64, processes: usize) -> Self {
        let size = match events {
            ..=SHORT_TRACE => u64::MAX,
            _ if events > effort.whole => STRETCH_EVENTS.min(effort.sample / 4),
            _ => (PART_EVENTS * processes as u64).clamp(STRETCH_EVENTS, SHORT_TRACE),
        };
        Self { effort, events, size }
    }

    /// Runs of `length` steps or tiles, each of which has `each` events, and whether they are only a sample.
    fn choose(&self, times: &[i64], length: usize, each: u64) -> (Vec<Run>, bool) {
        let affordable = (self.effort.sample / each) as usize;
        if self.events > self.effort.whole && times.len() > affordable.max(length) {
            return (sample::choose(times, length, affordable), true);
        }
        let run = |start| Run { indexes: start..start + length, weight: 1.0, is_slow: false };
        ((0..times.len()).step_by(length).map(run).collect(), false)
    }
}

impl Stretches {
    pub fn of(view: &View, pauses: &[Pauses], effort: Effort) -> Option<Self> {
        let counts = Vec::from_iter(view.quick_counts());
        let working = Vec::from_iter(view.process_indexes().filter(|process| counts[process.0].gpu_work() > 0));
        let events = Some(working.iter().map(|process| counts[process.0].events()).sum()).filter(|&all| all > 0)?;
        let (budget, steady) = (Budget::new(effort, events, working.len()), SteadyState::of(view, pauses));
        match Vec::from_iter(working.iter().copied().filter(|process| steady[process.0].has_steps())) {
            stepping if stepping.is_empty() => Some(Self::of_tiles(view, &working, &budget)),
            stepping => Self::of_steps(view, &stepping, &steady, &budget),
        }
    }

    fn of_tiles(view: &View, working: &[ProcessIndex], budget: &Budget) -> Self {
        let (edges, span, after_warm_up) = (tile_edges(view, budget.size), view.span(), view.steady_times());
        let times = Vec::from_iter(edges.windows(2).map(|it| Interval::new(it[0], it[1]).clip(span).duration()));
        let (runs, is_sample) = budget.choose(&times, 1, budget.size);
        let stretch = |Run { indexes, weight, .. }| {
            let part = |&process: &ProcessIndex| tile(process, &edges, indexes.start, after_warm_up[process.0]);
            Stretch { parts: working.iter().map(part).collect(), weight }
        };
        Self {
            all: runs.into_iter().map(stretch).collect(),
            has_steps: false,
            steps: 0,
            time: span.duration(),
            is_sample,
        }
    }

    /// None if a step has too many events.
    fn of_steps(view: &View, stepping: &[ProcessIndex], steady: &[SteadyState], budget: &Budget) -> Option<Self> {
        let &Budget { effort, events, size } = budget;
        let steps = || stepping.iter().flat_map(|process| &steady[process.0].steps);
        let time = steps().map(|step| step.time.duration()).fold(0, i64::saturating_add);
        let selected = view.steps();
        let first = steps().map(|step| step.index).min()?;
        let mut periods = vec![0i64; steps().map(|step| step.index).max()? + 1 - first];
        for step in steps() {
            let period = &mut periods[step.index - first];
            *period = period.saturating_add(step.time.duration()).saturating_add(step.gap.unwrap_or(0));
        }
        let each_step = Some(events / periods.len() as u64).filter(|&each| each <= effort.step)?.max(1);
        let length = (size / each_step).clamp(1, periods.len() as u64) as usize;
        let (runs, is_sample) = budget.choose(&periods, length, each_step);
        let is_short = size == u64::MAX;
        // A break, as for validation, may hold any number of events, so no stretch of a long trace spans one.
        let after_breaks = BTreeSet::from_iter(stepping.iter().filter(|_| !is_short).flat_map(|process| {
            let all = &selected[process.0].steps.all;
            steady[process.0].breaks.iter().map(|gap| all.partition_point(|step| step.time.start < gap.end))
        }));
        let median = Distribution::of(periods.iter().copied()).median().unwrap_or(0);
        let leads_in = |&index: &usize| {
            let is_outlier = index.checked_sub(first).is_some_and(|at| periods[at] / OUTLIER > median);
            !(after_breaks.contains(&(index + 1)) || is_sample && is_outlier || index + 1 < first)
        };
        let stretch = |indexes: Range<usize>, weight, is_slow| {
            let most = if is_slow { LONG_LEAD_IN.div_ceil(each_step) as usize } else { 1 };
            let lead_in = (0..indexes.start).rev().take(most).take_while(leads_in).last().unwrap_or(indexes.start);
            let part = |&process: &ProcessIndex| {
                let selected = &selected[process.0];
                // In a short trace, all that is selected leads in.
                let lead_in = earliest_step(selected, effort).max(if is_short { 0 } else { lead_in });
                let mut part = part_of_steps(process, &selected.steps, &steady[process.0], lead_in, indexes.clone())?;
                if is_short {
                    part.host.start = part.host.start.min(view.span_of(process).start);
                }
                Some(part)
            };
            Stretch { parts: stepping.iter().filter_map(part).collect(), weight }
        };
        let stretches = |Run { indexes, weight, is_slow }| {
            let (mut start, end) = (first + indexes.start, first + indexes.end);
            let ends = after_breaks.range(start + 1..end).copied().chain([end]);
            ends.map(move |end| stretch(std::mem::replace(&mut start, end)..end, weight, is_slow))
        };
        // A slow step may hold a new set-up. There is room for it and its lead-in.
        let is_affordable = |stretch: &Stretch| {
            let events = stretch.parts.iter().map(|part| view.fewest_events_during(part.process, part.host));
            !is_sample || events.sum::<u64>() <= effort.step.saturating_mul(3)
        };
        let all = runs.into_iter().flat_map(stretches).filter(is_affordable).collect();
        Some(Self { all, has_steps: true, steps: steps().count(), time, is_sample })
    }
}

/// The first that is selected, or an earlier one unless what lies between them may be huge.
fn earliest_step(SelectedSteps { steps, whole, .. }: &SelectedSteps, effort: Effort) -> usize {
    let is_near = |&before: &usize| {
        let since = |own: &Step| own.launches.start.saturating_sub(steps.all[before].launches.start);
        steps.all.get(whole.start).is_some_and(|own| since(own) / OUTLIER <= own.time.duration())
    };
    (whole.start.saturating_sub(effort.looks_back)..whole.start).find(is_near).unwrap_or(whole.start)
}

/// The steps from `lead_in` on come first, so that the host is as far ahead as it was.
fn part_of_steps(
    process: ProcessIndex,
    steps: &Steps,
    steady: &SteadyState,
    lead_in: usize,
    indexes: Range<usize>,
) -> Option<StretchPart> {
    let position = |index| steady.steps.partition_point(|step| step.index < index);
    let measured = &steady.steps[position(indexes.start)..position(indexes.end)];
    let last = measured.last()?.index;
    let is_inferred = matches!(steps.origin, StepOrigin::Inferred(_));
    let plan = |index: usize| {
        let step = steps.all[index];
        let steady = measured.binary_search_by_key(&index, |step| step.index).ok().map(|at| measured[at]);
        let marks = match () {
            () if is_inferred => [
                Some(if index == lead_in { step.launches.start.min(step.time.start) } else { step.launches.start }),
                None,
            ],
            () if steps.outlast_marks => [step.launches.start, step.launches.end.min(step.time.end)].map(Some),
            () => [step.time.start, step.time.end].map(Some),
        };
        PlannedStep {
            kind: StepKind::Step(step.time),
            launches: step.launches,
            marks,
            is_inferred,
            is_measured: steady.is_some(),
            follows: steady.is_some_and(|it| it.follows),
        }
    };
    let steps = Vec::from_iter((lead_in..=last).map(plan));
    let (start, end) = (steps.first()?, steps.last()?);
    let start = start.launches.start.min(start.marks[0].unwrap_or(i64::MAX));
    let host = Interval::new(start, end.launches.end.max(end.marks[1].unwrap_or(i64::MIN)));
    Some(StretchPart { process, host, steps, is_last_tile: false, steady: None })
}

/// From the beginning of time to its end, with about `size` events between one and the next.
fn tile_edges(view: &View, size: u64) -> Vec<i64> {
    let (mut edges, mut events) = (vec![i64::MIN], 0);
    if size < u64::MAX {
        let mut slices =
            Vec::from_iter(view.quick_plan(&|_| {}).time_slices.iter().map(|it| (it.start(), it.events() as u64)));
        slices.sort_unstable();
        for (start, more) in slices {
            if events >= size && edges.last() != Some(&start) {
                edges.push(start);
                events = 0;
            }
            events += more;
        }
    }
    edges.push(i64::MAX);
    edges
}

/// The tile before leads in.
fn tile(process: ProcessIndex, edges: &[i64], at: usize, steady: Interval) -> StretchPart {
    let plan = |index: usize| PlannedStep {
        kind: StepKind::Tile,
        launches: Interval::new(edges[index], edges[index + 1]),
        marks: [None, Some(edges[index + 1]).filter(|&end| end < i64::MAX)],
        is_inferred: false,
        is_measured: index == at,
        follows: true,
    };
    let first = at.saturating_sub(1);
    let (host, is_last_tile) = (Interval::new(edges[first], edges[at + 1]), at + 2 == edges.len());
    StretchPart { process, host, steps: (first..=at).map(plan).collect(), is_last_tile, steady: Some(steady) }
}
