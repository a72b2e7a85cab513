//! Habits of the host that leave the GPU idle.

use cuflow_analysis::idle::Idle;
use cuflow_analysis::idle::blame::{StallKey, Syncs, WasteKind};
use cuflow_analysis::idle::stalls::{REPEATS, Size, Stalls};
use cuflow_analysis::path::Change;
use cuflow_analysis::steps::slowest::Loss;
use cuflow_analysis::waste::{Occurrence, Waste};
use cuflow_meaning::HostWork;

use super::{Evidence, Finding, mean, sentence};
use crate::sections::idle::describe;
use crate::words::{count, counted, cut, time};

/// It leaves room in a title for the line of code.
const PHASE_WIDTH: usize = 48;

pub fn launch_bound(Evidence { idle: idle @ Idle { blame, .. }, .. }: &Evidence) -> Vec<Finding> {
    let (waste, gaps) = (blame.launch_bound, blame.launch_bound_gaps);
    let finding = Finding {
        rule: "launch_bound",
        title: "Launch-bound: the GPU finishes work faster than the host issues it".into(),
        waste,
        evidence: format!(
            "In {} lasting {}, the GPU waited for {} operations, {} for each.",
            counted(waste.count, "stretch", "stretches"),
            time(blame.launch_bound_length),
            count(gaps),
            mean(Waste { count: gaps, ..waste })
        ),
        cure: "Launch fewer, larger kernels: CUDA graphs, torch.compile, fused operators or a bigger batch.",
        line: None,
        change: Some(Change::CaptureGraph),
        gain: None,
    };
    vec![finding.with_top_lines(idle, WasteKind::LaunchBound)]
}

pub fn sync_in_loop(Evidence { idle, strings, .. }: &Evidence) -> Vec<Finding> {
    let finding = |(&activity, &Syncs { waste, calls, for_downloads, for_uploads }): (_, &Syncs)| {
        let (what, cure) = match [for_downloads, for_uploads].map(|copies| 2 * copies > waste.count) {
            _ if 4 * for_downloads.min(for_uploads) > waste.count => (
                " for a copy to or from the GPU",
                "Keep results on the GPU (no .item() or .cpu() each step), and copy to it from pinned memory without waiting.",
            ),
            [true, _] => (
                " for a copy to the host",
                "Keep results on the GPU (no .item(), .cpu() or print each step), or read them a step later.",
            ),
            [_, true] => (
                " for a copy to the GPU",
                "Copy from pinned memory without waiting (non_blocking=True), or make the tensor on the GPU.",
            ),
            _ => {
                ("", "Remove the synchronisation, unless it is there to time the step. A stream can wait for an event.")
            }
        };
        let title = format!("Synchronisation in a loop: {}", describe(activity, strings));
        let evidence = format!(
            "After its first wait{what}, it emptied the GPU's queue {} more times, and refilling that took {} each time.",
            count(calls),
            mean(waste)
        );
        let finding = Finding::new("sync_in_loop", title, waste, evidence, cure)
            .cured_by(Change::RemoveSyncsIn(activity.phase().map(|phase| strings.text(phase).into())));
        let mut finding = finding.with_top_lines(idle, WasteKind::Wait(activity));
        let after = idle.by_line.top_lines(WasteKind::StallAfterWait(activity));
        finding.evidence += &sentence("The empty GPU then waited for", &after);
        finding
    };
    // The first of each was not charged.
    idle.blame.syncs.iter().filter(|(_, syncs)| syncs.calls + 1 >= REPEATS).map(finding).collect()
}

pub fn stalls(evidence: &Evidence) -> Vec<Finding> {
    evidence.idle.blame.stalls.iter().map(|(&key, stalls)| stalls_in(key, stalls, evidence)).collect()
}

fn stalls_in(
    (phase, is_steady): StallKey,
    stalls: &Stalls,
    Evidence { idle, strings, slow_step, .. }: &Evidence,
) -> Finding {
    let mut waste = stalls.all();
    let counted_by_slow_step = |&(stall, at): &(i64, Occurrence)| {
        Some(Loss::holding(slow_step, at)?.excess.min(stall)).filter(|&time| 2 * time > stall)
    };
    let in_slow_step = Vec::from_iter(stalls.worst_of_each.iter().filter_map(counted_by_slow_step));
    let rest = match (in_slow_step.len() as u64, stalls.dominant()) {
        (count @ 1.., _) => {
            let counted = in_slow_step.iter().sum::<i64>();
            (waste.time, waste.steady_time, waste.count) =
                (waste.time - counted, (waste.steady_time - counted).max(0), waste.count - count);
            format!("{} each on average. That leaves out the slowest step", mean(waste))
        }
        (_, Some(few)) => {
            format!("{} in all. The {} longest took {} of that", time(waste.time), count(few.count), time(few.time))
        }
        _ => format!("{} each on average and {} at most", mean(waste), time(waste.most)),
    };
    let phase_name = phase.map(|phase| strings.text(phase));
    let lines = idle.by_line.top_lines(WasteKind::Stall((phase, is_steady)));
    let line =
        lines.first().filter(|(_, share)| *share > 0.5).map(|(line, _)| [&*line.function, &line.location()].join(" "));
    let names = [line.as_deref(), phase_name, stalls.longest.1.map(|name| strings.text(name))];
    let cure = match names.into_iter().flatten().find_map(HostWork::of) {
        Some(work) => cure_for(work),
        None if 2 * stalls.before_uploads > waste.count => {
            "Most end with a copy to the GPU. Prepare that data ahead, in another thread or process."
        }
        None if lines.is_empty() => "Record with --host-stacks to see which code it is.",
        None => "",
    };
    let title = format!(
        "The host keeps the GPU waiting{}{}",
        if is_steady { "" } else { " outside the steps" },
        phase_name.map(|name| format!(" in \"{}\"", cut(name, PHASE_WIDTH))).unwrap_or_default()
    );
    let evidence = format!("{} host stalls left the GPU idle, {rest}.", count(waste.count));
    // Of the whole gap, since a wait before it may have been given most of that.
    let size = Size::of(waste.worst.time.duration());
    let change = is_steady.then(|| Change::RemoveStallsIn(phase_name.map(Into::into), size));
    Finding { change, ..Finding::new("host_stall", title, waste, evidence, cure) }
        .with_top_lines(idle, WasteKind::Stall((phase, is_steady)))
}

pub fn cure_for(work: HostWork) -> &'static str {
    match work {
        HostWork::LoadingData => "Load data ahead: prefetch it, add loader workers, or make each batch cheaper.",
        HostWork::Optimizing => "Give the optimiser less to do on the host: use its fused or foreach form.",
        HostWork::Compiling => {
            "Compile and load kernels before the loop, and keep shapes fixed so that it happens once."
        }
        HostWork::Saving => "Save and log less often, or in the background.",
        HostWork::CollectingGarbage => "Collect garbage less often, or freeze long-lived objects with gc.freeze().",
    }
}

pub fn steady_allocation(Evidence { idle, .. }: &Evidence) -> Vec<Finding> {
    let waste = idle.blame.allocation;
    let finding = Finding {
        rule: "steady_allocation",
        title: "Allocation in steady state".into(),
        waste,
        evidence: format!(
            "Allocating and freeing went on to the end, and after warm-up left the GPU idle {} times, {} each.",
            count(waste.count),
            mean(waste)
        ),
        cure: "Reuse buffers or use a pool (cudaMallocAsync). In PyTorch, drop empty_cache() and keep shapes fixed.",
        line: None,
        change: Some(Change::RemoveAllocations(Size::of(waste.most))),
        gain: None,
    };
    vec![finding.with_top_lines(idle, WasteKind::Allocation)]
}
