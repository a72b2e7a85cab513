//! GPU time by class of module: torch.profiler's, those of `--pytorch`, or XLA's scopes.

use std::cmp::Reverse;

use cuflow_analysis::Facts;
use cuflow_analysis::modules::Modules;

use crate::words::{share, time};
use crate::{Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "modules",
    about: "GPU time by class of module, over all its instances",
    preview: 6,
    needs: |pass| pass.need::<Modules>(),
    table,
};

fn table(facts: &Facts) -> Table {
    let Modules { classes, totals, gpu, outside, left_out, .. } = facts.get();
    let mut rows = Vec::from_iter(totals.iter().map(|(&class, totals)| (classes.text(class), totals)));
    rows.sort_unstable_by_key(|&(class, it)| {
        (Reverse(it.gpu.saturating_add(it.backward_gpu)), Reverse(it.calls), class)
    });
    let (of_all, has_backward) = (|time: i64| time as f64 / *gpu as f64, rows.iter().any(|it| it.1.backward_gpu > 0));
    Table::of(&rows)
        .column("class", "class", Unit::Name, |(class, _)| *class)
        .column("count", "calls", Unit::Count, |(_, it)| Some(it.calls).filter(|&calls| calls > 0))
        .column("gpu_ns", "GPU", Unit::Time, |(_, it)| it.gpu)
        .column("self_gpu_ns", "self GPU", Unit::Time, |(_, it)| it.own_gpu)
        .column("backward_gpu_ns", if has_backward { "backward" } else { "" }, Unit::Time, |(_, it)| it.backward_gpu)
        .column("share", "of GPU time", Unit::Share, |(_, it)| of_all(it.gpu.saturating_add(it.backward_gpu)))
        .notes(
            (*outside > 0 && !rows.is_empty())
                .then(|| format!("{} of GPU time is in no module.", share(of_all(*outside)))),
        )
        .notes(
            (*left_out > 0 && !rows.is_empty())
                .then(|| format!("Left out: {} of GPU work in set-up, warm-up and compilation.", time(*left_out))),
        )
        .bars(&["gpu_ns", "backward_gpu_ns"])
        .only_with_rows()
        .if_empty("The trace has no modules. Record with --pytorch, or profile with with_stack=True.")
}
