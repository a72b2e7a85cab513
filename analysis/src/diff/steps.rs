//! How much longer a step takes in one run than in another. docs/diff.md gives the reasons.

use super::change::{self, Change, mean, sorted};
use crate::Facts;
use crate::budget::Budget;
use crate::steps::StepWork;
use crate::usage::Usage;

/// The steps of a run are cut into this many stretches, whose means show its noise.
const STRETCHES: usize = 10;
/// From these many steps, the slowest one, and the slowest two, are left out. Fewer than three are no pattern.
const FORGIVEN_FROM: [usize; 2] = [8, 200];
/// The pace of a host differs from run to run by up to this many times what it does from step to step, and by at most
/// this share of the GPU's idle time.
const HOST_NOISE_IN_DEVIATIONS: f64 = 6.0;
const HOST_NOISE_OF_IDLE: f64 = 0.35;

/// The steady steps of a run's slowest process.
pub struct StepTimes {
    /// Each with the gap before it.
    pub periods: Vec<f64>,
    /// How long the work of each kept the GPU busy.
    pub busy: Vec<f64>,
    /// Of all its GPUs.
    pub budget: Budget,
}

impl StepTimes {
    pub(super) fn of(facts: &Facts) -> Self {
        let (usage, work) = (facts.get::<Usage>(), facts.get::<StepWork>());
        let periods = |process: usize| {
            let steady = &usage.steady[process];
            Vec::from_iter(
                steady.steps.iter().zip(steady.gaps()).map(|(step, gap)| (step.time.duration() + gap) as f64),
            )
        };
        let with_steps = usage.gpus.keys().map(|id| id.process).filter(|it| usage.steady[it.0].has_steps());
        let slowest = with_steps.max_by_key(|process| mean(&periods(process.0)) as i64);
        let busy = slowest.into_iter().flat_map(|process| {
            let is_steady =
                move |index| usage.steady[process.0].steps.binary_search_by_key(&index, |it| it.index).is_ok();
            work.measured_in(process).filter(move |step| is_steady(step.index)).map(|step| step.work().busy as f64)
        });
        let periods = slowest.map(|process| periods(process.0)).unwrap_or_default();
        Self { periods, busy: busy.collect(), budget: Budget::of_all(usage) }
    }

    pub fn percentile(&self, percent: usize) -> Option<i64> {
        sorted(&self.periods).get((self.periods.len() * percent).div_ceil(100).checked_sub(1)?).map(|&it| it as i64)
    }
}

/// Compares means, so that a slow tail or a periodic stall counts. `idle` is each run's mean idle time in a step.
pub(super) fn change(runs: [&[f64]; 2], idle: [f64; 2]) -> Option<Change> {
    let runs = runs.map(without_slowest);
    let means =
        [runs[0].first(), runs[1].first()].iter().all(Option::is_some).then(|| runs.each_ref().map(|it| mean(it)))?;
    let means = means.map(|mean| mean.max(1.0));
    // The slower run's spread may be the very slowdown, so the noise is the faster one's.
    let faster = usize::from(means[1] < means[0]);
    let (own, other) = (&runs[faster], &runs[1 - faster]);
    let count = own.len().min(STRETCHES);
    let stretches =
        Vec::from_iter((0..count).map(|at| mean(&own[own.len() * at / count..own.len() * (at + 1) / count])));
    let [likely, sure] = if count < 3 {
        [means[faster] * change::LONE_CALL_NOISE / count.pow(2) as f64; 2]
    } else {
        let variance = stretches.iter().map(|it| (it - means[faster]).powi(2)).sum::<f64>() / (count - 1) as f64;
        let error = (variance / count as f64 * (1.0 + own.len() as f64 / other.len() as f64)).sqrt();
        <[f64; 2]>::from(change::T[count - 3]).map(|t| t * error)
    };
    let jitter = runs.iter().map(|run| median_deviation(run)).fold(0.0, f64::max);
    let host_noise = (jitter * HOST_NOISE_IN_DEVIATIONS).min(idle[faster] * HOST_NOISE_OF_IDLE);
    let difference = means[1] - means[0];
    let beyond_noise = if difference.abs() > sure { (difference.abs() - likely - host_noise).max(0.0) } else { 0.0 };
    let at_least = if beyond_noise > 0.0 { beyond_noise.copysign(difference) / means[0] } else { 0.0 };
    Some(Change { estimate: difference / means[0], at_least, is_reshaped: false })
}

fn without_slowest(run: &[f64]) -> Vec<f64> {
    let mut run = run.to_vec();
    for _ in 0..FORGIVEN_FROM.iter().filter(|&&steps| run.len() >= steps).count() {
        let slowest = (0..run.len()).max_by(|&a, &b| run[a].total_cmp(&run[b]));
        slowest.into_iter().for_each(|index| _ = run.remove(index));
    }
    run
}

fn median_deviation(values: &[f64]) -> f64 {
    let median = |values: &[f64]| sorted(values)[values.len() / 2];
    let middle = median(values);
    median(&Vec::from_iter(values.iter().map(|value| (value - middle).abs())))
}
