//! Copies and collectives that run with no computing beside them.

use cuflow_analysis::idle::blame::WasteKind;
use cuflow_analysis::idle::stalls::REPEATS;
use cuflow_analysis::path::{Change, Target};
use cuflow_analysis::stragglers::Waits;
use cuflow_analysis::usage::Gpu;
use cuflow_analysis::waste::Waste;
use cuflow_meaning::KernelClass;
use cuflow_timeline::ProcessIndex;

use super::{Evidence, Finding};
use crate::words::{self, count, counted, share, time};

/// Of the steady state. Nearly every program copies a little, and hiding that gains little.
const PINNED_SHARE: f64 = 0.1;

pub fn pageable_copies(Evidence { usage, idle, budget, .. }: &Evidence) -> Vec<Finding> {
    let copies = Waste { steady_time: budget.exposed_pageable, ..usage.gpus.values().map(Gpu::exposed_pageable).sum() };
    let bytes = usage.gpus.values().map(|gpu| gpu.pageable_bytes).fold(0, u64::saturating_add);
    let copying: f64 = usage.gpus.values().map(|gpu| gpu.pageable_time as f64).sum();
    let finding = Finding {
        rule: "pageable_copies",
        title: "Copies to or from pageable memory".into(),
        waste: Waste { count: copies.count, ..[copies, idle.blame.pageable].into_iter().sum() },
        evidence: format!(
            "{} moved {} at {} GB/s: {} with no kernel running, and {} idle while the host was held up.",
            counted(copies.count, "copy", "copies"),
            words::bytes(bytes),
            words::number(bytes as f64 / copying.max(1.0)),
            time(copies.time),
            time(idle.blame.pageable.time)
        ),
        cure: "Pin the memory (pin_memory=True, cudaMallocHost) and copy on another stream (non_blocking=True).",
        line: None,
        change: Some(Change::OverlapCopies),
        gain: None,
    };
    vec![finding.with_top_lines(idle, WasteKind::Pageable)]
}

pub fn pinned_copies(Evidence { usage, budget, .. }: &Evidence) -> Vec<Finding> {
    let waste = Waste { steady_time: budget.exposed_pinned, ..usage.gpus.values().map(Gpu::exposed_pinned).sum() };
    let copies = counted(waste.count, "copy", "copies");
    let finding = Finding {
        rule: "exposed_copies",
        title: "Exposed copies: data moves to or from the host with no kernel beside it".into(),
        waste,
        evidence: format!("{copies} that pinning would not help ran for {} with no kernel running.", time(waste.time)),
        cure: "Copy on another stream while the GPU computes, copy less, or keep the data on the GPU.",
        line: None,
        change: Some(Change::OverlapCopies),
        gain: None,
    };
    Vec::from_iter((waste.steady_time as f64 >= budget.judged() as f64 * PINNED_SHARE).then_some(finding))
}

/// Stragglers, and the exposed communication that they do not explain.
pub fn communication(Evidence { usage, view, processes, threshold, budget, .. }: &Evidence) -> Vec<Finding> {
    let mut exposed = Waste { steady_time: budget.exposed_comm, ..usage.gpus.values().map(Gpu::exposed_comm).sum() };
    let (all_exposed, waits, mut findings) = (exposed.time, Waits::of(usage), Vec::new());
    exposed.time -= waits.excused.min(exposed.time);
    let ranks = waits.parts.iter().filter(|part| part.matched > 0).count() as f64;
    let delayed: f64 = waits.parts.iter().map(|part| part.steady_delayed as f64).sum();
    let when =
        if waits.parts.iter().all(|part| part.steady_delayed == part.delayed) { "" } else { " during steady steps" };
    let absent = view.absent_ranks();
    for (index, part) in waits.parts.iter().enumerate() {
        let (own, wasted) = (part.steady_delayed as f64 / delayed, part.wasted);
        let waste = Waste {
            time: wasted.time.min(exposed.time),
            steady_time: wasted.steady_time.min(exposed.steady_time),
            ..wasted
        };
        // Someone must come last. A straggler is waited for at least twice as much as the mean of the others.
        if part.last >= REPEATS && own >= 2.0 * (1.0 - own) / (ranks - 1.0) && waste.time >= *threshold {
            (exposed.time, exposed.steady_time) = (exposed.time - waste.time, exposed.steady_time - waste.steady_time);
            let (name, came_last) = (
                processes.label(ProcessIndex(index)),
                format!("It came last to {} of its {} collectives", count(part.last), count(part.matched)),
            );
            let (title, evidence) = match absent {
                None => (
                    format!("A straggler: the others wait for {name}"),
                    format!("{came_last}, and {} of all waiting in them{when} is for it.", share(own)),
                ),
                Some((here, all)) => (
                    format!("A straggler among the {here} of {all} ranks that are here: {name}"),
                    format!(
                        "{came_last} among those. The other {} ranks are not in the trace, and may be later still.",
                        all - here
                    ),
                ),
            };
            let cure = "Compare it with another rank: uneven batches, slow data loading, a throttled GPU or busy CPU.";
            findings.push(Finding::new("straggler", title, waste, evidence, cure).cured_by(Change::RemoveStraggler));
        }
    }
    let comm: f64 = usage.gpus.values().map(|gpu| gpu.comm.total as f64).sum();
    let rest = match () {
        () if absent.is_some() || ranks == 0.0 => " That includes waiting for other ranks.",
        () if !findings.is_empty() => " Waits for a straggler are counted apart.",
        () => "",
    };
    findings.push(Finding {
        rule: "exposed_communication",
        title: "Exposed communication: collectives run with no computing beside them".into(),
        waste: exposed,
        evidence: format!(
            "{} took {}, and {} of that overlapped no other kernel.{rest}",
            counted(exposed.count, "communication kernel", "communication kernels"),
            time(comm as i64),
            share(all_exposed as f64 / comm)
        ),
        cure: "Overlap them with computing, or send less, or less often. --section collectives shows which they are.",
        line: None,
        change: Some(Change::Scale(Target::Class(KernelClass::Communication), 0.0)),
        gain: None,
    });
    findings
}
