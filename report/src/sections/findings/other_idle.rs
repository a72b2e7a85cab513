//! Idle time that no habit explains. A GPU that is mostly idle is a finding, whatever the reason.

use cuflow_analysis::budget::Budget;
use cuflow_analysis::gpus::GpuId;
use cuflow_analysis::idle::blamed_sites_within;
use cuflow_analysis::waste::{Occurrence, Waste};
use cuflow_format::Interval;

use super::{Evidence, Finding};
use crate::words::{share, time};

/// Of the steady state.
const LEAST_SHARE: f64 = 0.4;
const MENTIONED_SHARE: f64 = 0.05;
/// A gap with this share of the time is named.
const NOTABLE: f64 = 0.1;
/// A GPU is little used if another of its process computes for this many times as long.
const LITTLE_USED_BY: i64 = 4;

/// The idle time of the steady state that is in none of `findings`, nor in those about copies or the slowest step.
pub fn time_left_by(findings: &[Finding], Evidence { budget, idle, slow_step, .. }: &Evidence) -> i64 {
    let habits = findings.iter().filter(|finding| finding.is_habit_of_host()).map(|finding| finding.waste.steady_time);
    let explained = habits.chain(slow_step.iter().map(|loss| loss.idle)).chain([idle.blame.pageable.steady_time]);
    explained.fold(budget.idle + budget.idle_between_steps, |left, time| (left - time).max(0))
}

/// It explains `left`, which is what [`time_left_by`] gave. None if that is too little to mention.
pub fn find(left: i64, evidence @ Evidence { budget, usage, idle, .. }: &Evidence) -> Option<Finding> {
    let (&gpu, own) = usage.gpus.iter().next().filter(|_| left as f64 > budget.judged() as f64 * MENTIONED_SHARE)?;
    let (mut longest, queued) = (idle.blame.rare_stalls, idle.blame.queued);
    let mut outside_span = 0;
    for at in usage.gpus.keys().flat_map(|&id| edges(id, evidence)) {
        longest.add(at.time.duration(), at);
        outside_span += at.time.duration();
    }
    let (why, cure, worst) = if is_mostly_profiler(left, evidence) {
        ("Most of it is the profiler's own work on the host.".into(), "", idle.blame.profiler.steady_worst)
    } else if queued.steady_time >= left / 2 {
        let why = "Most of it has no cause on the host: the work was already queued. The GPU waited for another stream \
                   or GPU, or ran work that is not in the trace.";
        (why.into(), "", queued.steady_worst)
    } else if longest.steady_most as f64 >= left as f64 / usage.gpus.len() as f64 * NOTABLE {
        let (why, cure) = describe(longest.steady_worst, evidence);
        (why, cure, longest.steady_worst)
    } else if let Some((why, worst)) = little_used(left, evidence) {
        (why, "Spread the work evenly over the GPUs, or use fewer.", worst)
    } else {
        let whole = Occurrence { gpu, time: own.time(), is_steady: true };
        ("It is in many short gaps; --section idle says what the host did in them.".into(), "", whole)
    };
    let mut waste = Waste::default();
    waste.add(left, worst);
    // The time of every finding lies within the GPU's span.
    (waste.time, waste.steady_time) = ((left - outside_span).max(0), left);
    let title = "The GPU is idle, and no recurring habit explains it".into();
    Some(Finding::new("other_idle", title, waste, why, cure))
}

/// Otherwise it is only mentioned under the findings.
pub fn is_a_finding(finding: &Finding, evidence: &Evidence) -> bool {
    let left = finding.waste.steady_time;
    left as f64 >= evidence.budget.judged() as f64 * LEAST_SHARE && !is_mostly_profiler(left, evidence)
}

fn is_mostly_profiler(left: i64, evidence: &Evidence) -> bool {
    evidence.idle.blame.profiler.steady_time > left / 2
}

/// None unless such GPUs have most of the idle time that is `left`.
fn little_used(left: i64, Evidence { usage, processes, .. }: &Evidence) -> Option<(String, Occurrence)> {
    let all = Vec::from_iter(Budget::of_each(usage).map(|(id, it)| (it.compute, id, it.idle)));
    let (mut found, mut idle) = (None, 0);
    for own in all.chunk_by(|a, b| a.1.process == b.1.process) {
        let busiest = own.iter().max()?;
        for gpu in own.iter().filter(|gpu| gpu.0 < busiest.0 / LITTLE_USED_BY) {
            (found, idle) = (found.or(Some((gpu, busiest))), idle + gpu.2);
        }
    }
    let (&(little, gpu, _), &(most, busiest, _)) = found.filter(|_| idle >= left / 2)?;
    let [name, other] = [gpu, busiest].map(|id| processes.gpu_label(id));
    let part = share(little as f64 / most as f64);
    let why = format!("Most of it is on GPUs that get little work: {name} computes for {part} as long as {other}.");
    Some((why, Occurrence { gpu, time: usage.gpus[&busiest].time(), is_steady: true }))
}

fn describe(
    Occurrence { gpu, time: gap, .. }: Occurrence,
    Evidence { view, usage, processes, .. }: &Evidence,
) -> (String, &'static str) {
    let site = blamed_sites_within(view, gpu.process, gap).sites.into_iter().max_by_key(|site| site.idle);
    let site = site.filter(|site| 2 * site.idle > gap.duration() && !site.is_nameless());
    let place = site.as_ref().map(|site| format!(", mostly in {}", site.brief())).unwrap_or_default();
    let when = match &usage.gpus[&gpu] {
        own if gap.end <= own.start => " before its first operation",
        own if gap.start >= own.busy.end => " after its last operation",
        _ => "",
    };
    let is_known = site.is_some() || processes.get(gpu.process).has_stacks();
    let cure = if is_known { "" } else { "Record with --host-stacks to see what the host does then." };
    (format!("The GPU's longest wait is {}{when}{place}.", time(gap.duration())), cure)
}

/// The parts of its steps that lie before a GPU's first operation and after its last. They are no gaps.
fn edges(gpu: GpuId, Evidence { usage, .. }: &Evidence) -> impl Iterator<Item = Occurrence> {
    let (steps, own) = (&usage.steady[gpu.process.0].steps, &usage.gpus[&gpu]);
    let before = steps.first().map(|first| Interval::new(first.time.start, own.start));
    let after = steps.last().map(|last| Interval::new(own.busy.end, last.time.end));
    before.into_iter().chain(after).filter(|time| time.duration() > 0).map(move |time| Occurrence {
        gpu,
        time,
        is_steady: true,
    })
}
