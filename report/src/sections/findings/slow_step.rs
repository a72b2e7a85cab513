//! The slowest step, if it is an outlier and the trace says why.

use cuflow_analysis::Facts;
use cuflow_analysis::gpus::{GpuId, overlap};
use cuflow_analysis::idle::stalls::REPEATS;
use cuflow_analysis::steps::StepWork;
use cuflow_analysis::steps::slowest::Loss;
use cuflow_analysis::usage::Usage;
use cuflow_analysis::waste::{Occurrence, Waste};
use cuflow_meaning::HostWork;
use cuflow_timeline::StackFrame;

use super::{Evidence, Finding};

pub const RULE: &str = "slow_step";

/// Less is the scheduler's noise.
const LEAST_EXCESS: i64 = 1_000_000;
/// Steps that lose this share of what the slowest does are as slow. Several such are a habit, for the other rules.
const AS_SLOW: f64 = 0.8;

pub fn find(Evidence { steps, view, usage, threshold, .. }: &Evidence) -> Option<Finding> {
    let slow_step = steps
        .slow_step(view)
        .filter(|slow_step| slow_step.is_outlier && (slow_step.is_on_gpu || slow_step.culprit.is_some()))?;
    let median = steps.loops[slow_step.process.0].spread.median;
    let gpu = *usage.gpus.range(GpuId::all_of(slow_step.process)).next()?.0;
    // Other outliers may have other causes.
    let (mut waste, own_excess) = (Waste::default(), slow_step.losses[0].excess);
    let (lost, recorded) = gpu_time(&slow_step.losses, usage);
    waste.add(lost, Occurrence { gpu, time: slow_step.time, is_steady: true });
    waste.time = recorded;
    // One step of twice the time is news, however long the run.
    if own_excess < LEAST_EXCESS || own_excess < median && lost < *threshold {
        return None;
    }
    let excesses = steps.measured_in(slow_step.process).filter(|it| it.is_outlier()).map(|it| it.wall() - median);
    if excesses.filter(|&excess| excess as f64 >= own_excess as f64 * AS_SLOW).count() as u64 >= REPEATS {
        return None;
    }
    let site = slow_step.culprit.as_ref();
    Some(Finding {
        rule: RULE,
        title: slow_step.headline.clone(),
        waste,
        evidence: slow_step.contrast.clone(),
        cure: if slow_step.is_on_gpu {
            "Look at it with --step slowest: a larger batch or shape, a late rank, or a throttled GPU."
        } else if slow_step.wants_stacks {
            "Record with --host-stacks for the line."
        } else {
            site.and_then(|site| HostWork::of(&site.function)).map_or("", super::host::cure_for)
        },
        line: site.and_then(|it| Some(StackFrame::python(&it.function, it.file.as_ref()?, it.line.unwrap_or(0)))),
        change: None,
        gain: None,
    })
}

/// Empty unless it is among `findings`.
pub fn losses<'f>(findings: &[Finding], facts: &'f Facts) -> &'f [Loss] {
    let is_listed = findings.iter().any(|finding| finding.rule == RULE);
    is_listed.then(|| facts.get::<StepWork>().slow_step(facts.view())).flatten().map_or(&[], |step| &step.losses)
}

/// What the GPUs that were in use lost, and how much of that lies within their spans.
fn gpu_time(losses: &[Loss], usage: &Usage) -> (i64, i64) {
    let (mut lost, mut recorded) = (0i64, 0i64);
    for (at, loss) in losses.iter().enumerate() {
        let own = usage.gpus.range(GpuId::all_of(loss.process));
        let parts = own.map(|(_, gpu)| overlap(gpu.time(), loss.step)).filter(|&it| it > 0);
        let within = parts.clone().map(|part| (loss.excess - (loss.step.duration() - part)).max(0));
        // The other ranks' waits in collectives are for other rules.
        let less_waits = |time: i64| (time - if at > 0 { loss.communication } else { 0 }).max(0);
        lost = lost.saturating_add(less_waits(loss.excess.saturating_mul(parts.count() as i64)));
        recorded = recorded.saturating_add(less_waits(within.fold(0, i64::saturating_add)));
    }
    (lost, recorded)
}
