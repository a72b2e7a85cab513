//! What the critical path of a step is made of.

use cuflow_analysis::Facts;
use cuflow_analysis::path::{Effort, Evidence, Modeller, Scenario, Study};

use super::gpu::NO_WORK;
use crate::words::{count, counted, share};
use crate::{Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "path",
    about: "what the mean step after warm-up waited for, or with no steps the whole trace",
    preview: 6,
    needs: |pass| pass.need::<cuflow_analysis::usage::Usage>(),
    table,
};

/// With more names of kernels, the path of all events would double the memory that a report takes.
pub(super) const MANY_NAMES: usize = 100_000;

/// The path as it was measured. None if there is no GPU work, or a step is too large.
pub(crate) fn measured<'f>(facts: &'f Facts) -> Option<&'f Study> {
    facts
        .path
        .get_or_init(|| {
            let scenario = Scenario { has_details: true, ..Scenario::default() };
            let has_many_names = facts.view().processes().any(|process| process.symbol_count() > MANY_NAMES);
            Some(
                Modeller::new(facts.view(), if has_many_names { Effort::GLANCE } else { Effort::TABLE })?
                    .study(&[scenario], &|_| {}),
            )
        })
        .as_ref()
}

fn table(facts: &Facts) -> Table {
    let study = measured(facts);
    let (rows, step) = study.map(|it| (it.outcomes[0].parts(), it.outcomes[0].step)).unwrap_or_default();
    let has_work = !facts.get::<cuflow_analysis::usage::Usage>().gpus.is_empty();
    Table::of(&rows)
        .column("name", "what", Unit::Name, |(_, name, _)| name)
        .column("kind", "kind", Unit::Text, |(kind, ..)| kind.name())
        .column("path_ns", "on the path", Unit::Time, |row| row.2)
        .column("share", "of all", Unit::Share, |row| row.2 as f64 / step as f64)
        .notes(study.into_iter().flat_map(notes))
        .bars(&["path_ns"])
        .if_empty(match has_work {
            false => NO_WORK.into(),
            true if facts.view().has_estimates() => {
                format!("The path needs the time of every kernel. {}.", crate::how_to_time_all(facts.view()))
            }
            true => "A step has too many events to model here. cuflow whatif takes it.".into(),
        })
}

/// What the model rests on, where that is less than the trace's own records.
pub(crate) fn notes(study: &Study) -> impl Iterator<Item = String> {
    let Evidence { recorded, inferred, dropped } = study.evidence;
    let notes = [
        (inferred > 0).then(|| {
            let all = counted(recorded + inferred, "wait", "waits");
            let (are, them) = if inferred == 1 { ("is", "it") } else { ("are", "them") };
            format!(
                "{} of {all} for GPU work {are} inferred from timing, since the trace does not record {them}.",
                count(inferred)
            )
        }),
        (dropped > 0).then(|| {
            format!(
                "Left out: {} that the times contradict, or that would close a cycle.",
                counted(dropped, "dependency", "dependencies")
            )
        }),
        (study.share_modelled < 1.0)
            .then(|| format!("This is from a sample: {} of the time.", share(study.share_modelled))),
    ];
    notes.into_iter().flatten()
}
