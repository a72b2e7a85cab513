//! Idle time, summed by what the host was doing.

use std::cmp::Reverse;

use cuflow_analysis::Facts;
use cuflow_analysis::idle::{Activity, Cause, Idle};
use cuflow_analysis::strings::StringTable;

use super::gpu::{NO_WORK, cause_name};
use crate::{Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "idle",
    about: "what the host was doing while a GPU was idle",
    preview: 5,
    needs: |pass| pass.need::<Idle>(),
    table,
};

fn table(facts: &Facts) -> Table {
    let (Idle { activities, gpus, .. }, strings) = (facts.get(), facts.strings());
    let mut rows: Vec<_> = activities.iter().filter(|(_, time)| **time > 0).map(|(&it, &time)| (it, time)).collect();
    rows.sort_unstable_by_key(|&(activity, time)| (Reverse(time), activity));
    let total: f64 = rows.iter().map(|&(_, time)| time as f64).sum();
    Table::of(&rows)
        .column("", "doing", Unit::Name, |&(activity, _)| describe(activity, strings))
        .column("idle_ns", "idle", Unit::Time, |&(_, time)| time)
        .column("share", "share", Unit::Share, |&(_, time)| time as f64 / total)
        .column("cause", "cause", Unit::Text, |(activity, _)| cause_name(activity.cause()))
        .column("phase", "", Unit::Text, |(activity, _)| activity.phase().map(|id| strings.text(id)))
        .column("activity", "", Unit::Text, |(activity, _)| activity.name().map(|id| strings.text(id)))
        .bars(&["idle_ns"])
        .if_empty(if gpus.is_empty() { NO_WORK } else { "No GPU was idle between operations." })
}

/// Such as `cudaMalloc in "forward"`.
pub(super) fn describe(activity: Activity, strings: &StringTable) -> String {
    let (cause, phase, name) = (activity.cause(), activity.phase(), activity.name());
    let what = match (name, cause) {
        (Some(name), _) => strings.text(name),
        (_, Cause::Host) => "host code",
        (_, Cause::Queued) => "(the next operation was already queued)",
        (_, Cause::Unknown) => "(not recorded)",
        _ => "a CUDA call",
    };
    phase.map_or_else(|| what.into(), |phase| format!("{what} in \"{}\"", strings.text(phase)))
}
