//! What differs between the settings of two runs, and so may explain a change that the program did not make.

use std::collections::BTreeSet;

use cuflow_analysis::diff::Run;
use cuflow_analysis::usage::Usage;
use cuflow_format::{NoteKind, Number, Value};
use cuflow_timeline::Process;

use crate::overview::gpus;
use crate::words::cut;

pub fn differences(runs: &[Run; 2]) -> Vec<String> {
    let ranks = |Run(facts): &Run| {
        let here = BTreeSet::from_iter(facts.get::<Usage>().gpus.keys().map(|id| id.process)).len();
        facts.view().absent_ranks().map_or(here.to_string(), |(here, all)| format!("{here} of {all}"))
    };
    let [old, new] = runs.each_ref().map(|Run(facts)| BTreeSet::from_iter(facts.view().processes().flat_map(versions)));
    let only_in =
        |own: &BTreeSet<String>, other| match Vec::from_iter(own.difference(other).take(6).map(|it| cut(it, 60))) {
            none if none.is_empty() => "not stated".into(),
            some => some.join(", "),
        };
    let pairs = [
        ("GPUs", runs.each_ref().map(|run| gpus(&run.0))),
        ("ranks", runs.each_ref().map(ranks)),
        ("versions", [only_in(&old, &new), only_in(&new, &old)]),
    ];
    let differing =
        pairs.into_iter().filter(|(_, [before, after])| before != after && !before.is_empty() && !after.is_empty());
    differing.map(|(what, [before, after])| format!("The {what} differ: {before} before, and {after} after.")).collect()
}

/// Of the profiler, and of whatever libraries it names.
fn versions(process: &Process) -> Vec<String> {
    let attached = process.notes.iter().filter(|note| note.kind == NoteKind::Attached).map(|note| note.text.clone());
    let stated = process.description.iter().flat_map(|batch| {
        batch.args(batch.rows[0].args).iter().filter_map(|arg| {
            let key = Some(batch.text(arg.key)).filter(|key| key.to_ascii_lowercase().ends_with("_version"))?;
            match arg.value {
                Value::Number(Number::Int(number)) => Some(format!("{key} {number}")),
                Value::Number(Number::Uint(number)) => Some(format!("{key} {number}")),
                value => Some(format!("{key} {}", batch.text(value.text()?))),
            }
        })
    });
    attached.chain(stated).chain([process.producer.clone()]).filter(|it| !it.is_empty()).collect()
}
