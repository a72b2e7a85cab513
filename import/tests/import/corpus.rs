//! Real traces against figures computed from the raw files.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::PathBuf;

use cuflow_format::*;
use serde_json::{Value, json};

use crate::support::{each, rows};

#[test]
fn every_real_trace_has_its_expected_figures() {
    let Some(corpus) = std::env::var_os("CUFLOW_CORPUS").map(PathBuf::from) else {
        // Written directly, because the harness hides what a passing test prints.
        let skipped = "skipped: set CUFLOW_CORPUS to a folder of real traces with an expected.json";
        return writeln!(std::io::stderr(), "{skipped}").unwrap();
    };
    let expected: BTreeMap<String, Value> =
        serde_json::from_slice(&std::fs::read(corpus.join("expected.json")).unwrap()).unwrap();
    assert!(!expected.is_empty());
    for (name, mut expected) in expected {
        let trace = cuflow_import::import(&corpus.join(&name), |_, _| {}).unwrap();
        let mut found = figures(&trace);
        for figures in [&mut found, &mut expected] {
            figures["gpus"].as_array_mut().unwrap().sort_by_key(Value::to_string);
        }
        assert_eq!(found, expected, "{name}");
        assert!(rows::<Note>(&trace).iter().all(|note| note.kind != NoteKind::Incomplete), "{name}");
        assert!(!rows::<Anchor>(&trace).is_empty(), "{name}");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Compute,
    Communication,
    Memory,
}

fn figures(trace: &TraceFile) -> Value {
    let (mut collectives, mut calls) = (HashSet::new(), HashSet::new());
    each::<Call>(trace, |source, _, call| _ = calls.insert((source, call.correlation)));
    each::<SymbolName>(trace, |source, batch, row| {
        collectives.extend(batch.text(row.name).starts_with("nccl").then_some((source, row.symbol)));
    });
    let (mut gpus, mut unlinked) = (BTreeMap::<_, Vec<_>>::new(), 0);
    let mut add = |source, queue: Queue, correlation, time, work| {
        unlinked += u64::from(!calls.contains(&(source, correlation)));
        gpus.entry((source, queue.device)).or_default().push((time, work));
    };
    each::<Kernel>(trace, |source, _, row| {
        let work = if collectives.contains(&(source, row.name)) { Work::Communication } else { Work::Compute };
        add(source, row.queue, row.correlation, row.time, work);
    });
    each::<Memcpy>(trace, |source, _, row| add(source, row.queue, row.correlation, row.time, Work::Memory));
    each::<Memset>(trace, |source, _, row| add(source, row.queue, row.correlation, row.time, Work::Memory));
    let kernels = rows::<Kernel>(trace);
    json!({
        "kernels": kernels.len(),
        "copies": rows::<Memcpy>(trace).len(),
        "memsets": rows::<Memset>(trace).len(),
        "unlinked": unlinked,
        "kernel_ns": kernels.iter().map(|kernel| kernel.time.duration()).sum::<i64>(),
        "gpus": gpus.into_values().map(gpu_figures).collect::<Vec<_>>(),
    })
}

fn gpu_figures(mut work: Vec<(Interval, Work)>) -> Value {
    work.sort_by_key(|(time, _)| time.start);
    let union = |kinds: &[Work]| {
        let (mut total, mut reached) = (0, i64::MIN);
        for (time, _) in work.iter().filter(|(_, kind)| kinds.contains(kind)) {
            total += (time.end - time.start.max(reached)).max(0);
            reached = reached.max(time.end);
        }
        total
    };
    let span = work.iter().fold(Interval::EMPTY, |span, (time, _)| span.cover(*time)).duration();
    let (compute, comm) = (union(&[Work::Compute]), union(&[Work::Communication]));
    json!({
        "span_ns": span,
        "idle_ns": span - union(&[Work::Compute, Work::Communication, Work::Memory]),
        "compute_ns": compute,
        "comm_ns": comm,
        "overlap_ns": compute + comm - union(&[Work::Compute, Work::Communication]),
    })
}
