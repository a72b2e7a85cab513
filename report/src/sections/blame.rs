//! Idle time, summed by the host code that it is charged to.

use std::cmp::Reverse;

use cuflow_analysis::Facts;
use cuflow_analysis::idle::{BlamedSite, Cause, Idle, blamed_sites};

use super::gpu::NO_WORK;
use crate::{Section, Table, Unit, words};

pub const SECTION: Section = Section {
    name: "blame",
    about: "the host code that a GPU waited for",
    preview: 5,
    needs: |pass| pass.need::<Idle>(),
    table,
};

const INSIDES_KEPT: usize = 5;

fn table(facts: &Facts) -> Table {
    let idle = facts.get::<Idle>();
    let (mut rows, activities) = (blamed_sites(facts), &idle.activities);
    // Importing and compiling would otherwise head the list of any short run.
    rows.sort_by_key(|site| Reverse(site.idle - site.warm_up));
    let total: f64 = activities.values().map(|&time| time as f64).sum();
    let blameless = activities.iter().filter(|(activity, _)| activity.cause() >= Cause::Queued);
    let blameless = blameless.map(|(_, &time)| time).fold(0, i64::saturating_add);
    let (has_lines, has_samples) = (rows.iter().any(|it| it.file.is_some()), rows.iter().any(|it| it.samples > 0));
    let has_warm_up = rows.iter().any(|site| site.warm_up > 0);
    let has_stacks = facts.view().processes().any(|process| process.has_stacks());
    let notes = [
        (blameless as f64 > total / 100.0)
            .then(|| format!("Another {} is no host code's: see --section idle.", words::time(blameless))),
        (!has_lines && !has_stacks && !rows.is_empty())
            .then(|| "For files and lines, record with --host-stacks.".into()),
    ];
    let inside = |site: &BlamedSite| {
        let share = |idle: i64| words::share(idle as f64 / site.idle as f64);
        Vec::from_iter(site.inside.iter().take(INSIDES_KEPT).map(|(name, idle)| format!("{} {name}", share(*idle))))
    };
    Table::of(&rows)
        .column("", "where", Unit::Name, describe)
        .column("function", "", Unit::Text, |site| &*site.function)
        .column("file", "", Unit::Text, |site| site.file.as_deref())
        .column("line", "", Unit::Id, |site| site.line)
        .column("idle_ns", "idle", Unit::Time, |site| site.idle)
        .column("share", "share", Unit::Share, |site| site.idle as f64 / total)
        .column("warm_up_ns", "", Unit::Time, |site| site.warm_up)
        .column("steady_ns", if has_warm_up { "after warm-up" } else { "" }, Unit::Time, |it| it.idle - it.warm_up)
        .column("blocked_ns", "", Unit::Time, |site| site.blocked)
        .column("wait_cost_ns", "", Unit::Time, |site| site.wait_cost)
        .column("", "its waits cost", Unit::Time, |site| Some(site.wait_cost).filter(|&cost| cost > 0))
        .column("samples", if has_samples { "samples" } else { "" }, Unit::Count, |site| site.samples)
        .column("inside", "", Unit::Text, inside)
        .notes(notes.into_iter().flatten())
        .preview_by(|site| Reverse((site.idle - site.warm_up).max(site.wait_cost)))
        .hide_from_overview_if(!has_lines)
        .bars(if has_warm_up { &["steady_ns"] } else { &["idle_ns"] })
        .if_empty(if idle.gpus.is_empty() { NO_WORK } else { "No GPU waited for the host." })
}

/// Such as `train.py:40 main, mostly in Adam.step (adam.py:247)`.
fn describe(site: &BlamedSite) -> String {
    let location_and_function = site.file.as_ref().map(|_| format!("{} {}", site.brief(), site.function));
    let mostly = site.inside.first().filter(|(_, idle)| *idle > site.idle / 2);
    location_and_function.unwrap_or_else(|| site.brief())
        + &mostly.map(|(name, _)| format!(", mostly in {name}")).unwrap_or_default()
}
