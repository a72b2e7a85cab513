//! Where the time of each GPU's mean step goes.

use cuflow_analysis::Facts;
use cuflow_analysis::budget::Budget;
use cuflow_analysis::gpus::Processes;
use cuflow_analysis::usage::Usage;

use super::gpu::{NO_WORK, identify};
use crate::words::time;
use crate::{Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "budget",
    about: "where each GPU's mean step after warm-up goes, or with no steps its whole span",
    preview: 8,
    needs: |pass| pass.need::<Usage>(),
    table,
};

/// In the order of [`Budget::parts`].
pub(crate) const PARTS: [&str; 4] = ["compute", "exposed communication", "exposed copies", "idle"];
const KEYS: [&str; 4] = ["compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns"];

fn table(facts: &Facts) -> Table {
    let (usage, processes) = (facts.get::<Usage>(), Processes::of(facts.view()));
    let rows = Vec::from_iter(usage.gpus.keys().map(|&id| (id, Budget::of(usage, id))));
    let has_gaps = rows.iter().any(|(_, budget)| budget.between_steps > 0);
    let mut table = identify(Table::of(&rows), &processes)
        .column("steps", "steps", Unit::Count, |(id, _)| usage.steady[id.process.0].steps.len())
        .column("step_ns", "step", Unit::Time, |(_, budget)| budget.per_step(budget.total()));
    for (part, (key, title)) in KEYS.into_iter().zip(PARTS).enumerate() {
        table = table.column(key, title, Unit::Time, |(_, budget)| budget.parts()[part]);
    }
    let title = if has_gaps { "between steps" } else { "" };
    table
        .column("between_steps_ns", title, Unit::Time, |(_, budget)| budget.mean_gap())
        .notes(covering_kernel(usage))
        .bars(&KEYS)
        .if_empty(NO_WORK)
}

pub(crate) fn covering_kernel(usage: &Usage) -> Option<String> {
    let kernel = usage.covering_kernel.as_ref()?;
    let (name, length, start) = (crate::words::cut(&kernel.name, 40), time(kernel.duration), time(kernel.start));
    Some(format!(
        "The kernel {name} at {start} covers later ones of its stream for {length}. Its time is probably wrong, and so is the busy time."
    ))
}
