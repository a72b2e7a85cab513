//! The slowest step, if it is an outlier and the trace says why.

use cuflow_analysis::idle::stalls::REPEATS;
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
    let gpu = *usage.gpus.keys().find(|gpu| gpu.process == slow_step.process)?;
    // Other outliers may have other causes.
    let (mut waste, own_excess) = (Waste::default(), slow_step.time.duration() - median);
    waste.add(slow_step.loss.time, Occurrence { gpu, time: slow_step.time, is_steady: true });
    // One step of twice the time is news, however long the run.
    if own_excess < LEAST_EXCESS || own_excess < median && waste.time < *threshold {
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
