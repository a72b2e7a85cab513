//! A step before and after a change, and what limits it then.

use std::collections::BTreeMap;

use cuflow_analysis::path::{Change, Doubt, Outcome, Scenario, Study};

use crate::sections::path;
use crate::words::{number, share, time};
use crate::{Report, Table, Unit};

const PARTS_SHOWN: usize = 8;
/// A smaller share of the step is not mentioned.
const NOTABLE: f64 = 0.01;

const CACHES: &str = "host code is taken to run faster once no copy empties its caches";
const CODE: &str = "a graph leaves the program's own code, which looks like the framework's";
const WAITS: &str = "the trace does not show all that streams, threads and ranks wait for";
const DOUBTS: [(Doubt, &str); 8] = [
    (Doubt::ColdCaches, CACHES),
    (Doubt::WarmCaches, CACHES),
    (Doubt::OwnCode, CODE),
    (Doubt::FrameworkCode, CODE),
    (Doubt::LoaderPace, "the trace does not show how much faster the loader's workers could go"),
    (Doubt::LoaderStock, "the first steps use up batches that the loader had in stock"),
    (Doubt::HiddenWaits, WAITS),
    (Doubt::Sleeps, WAITS),
];

/// What [`report`] needs a study of. Those that are likely to come to the same are neighbours.
pub fn scenarios(changes: Vec<Change>) -> Vec<Scenario> {
    let untraced = Scenario { is_untraced: true, has_details: true, ..Scenario::default() };
    let changed = Scenario { changes, ..untraced.clone() };
    let doubts = DOUBTS.map(|(doubt, _)| Scenario { doubt: Some(doubt), has_details: false, ..changed.clone() });
    let usual = Scenario { has_usual_delays: true, ..Scenario::default() };
    // With no synchronise, the host may wait in a large copy instead.
    let mut with_copies = Scenario { has_details: false, ..changed.clone() };
    if changed.changes.iter().any(|change| matches!(change, Change::RemoveSyncs(None))) {
        with_copies.changes.push(Change::OverlapCopies);
    }
    [Scenario::default(), usual, untraced, with_copies, changed].into_iter().chain(doubts).collect()
}

/// Of a study of [`scenarios`].
pub fn before_and_after(study: &Study) -> [&Outcome; 2] {
    let [_, _, before, _, after, ..] = outcomes(study);
    [before, after]
}

fn outcomes(study: &Study) -> &[Outcome; 5 + DOUBTS.len()] {
    study.outcomes.as_array().expect("there is one for each scenario")
}

/// What a changed step may take, alone or with the time before it.
struct Range {
    least: i64,
    most: i64,
    /// Each with the time that is in doubt.
    doubts: Vec<(i64, &'static str)>,
}

impl Range {
    fn of(
        changes: &[Change],
        [before, after]: [&Outcome; 2],
        doubted: &[Outcome; DOUBTS.len()],
        time: fn(&Outcome) -> i64,
    ) -> Self {
        // Kernels that overlap share the GPU. More overlap may cost as much as it saves, and less may speed up the rest.
        let more_overlap = after.overlap - before.overlap;
        // Scaling some of a step gains no more than scaling all of it.
        let factor = |change: &Change| if let Change::Scale(_, factor) = change { factor.min(1.0) } else { 0.0 };
        let all_scaled = (before.step as f64 * changes.iter().map(factor).product::<f64>()) as i64;
        let overlap_gain = (-more_overlap).min(after.step / 2).min(after.step - all_scaled).max(0);
        let (gain, after) = (time(before) - time(after), time(after));
        let losses = doubted.each_ref().map(|it| time(it) - after);
        let least = (after - overlap_gain).saturating_add(losses.into_iter().fold(0, i64::min)).max(0);
        let most = after.saturating_add(losses.into_iter().fold(0, i64::max)).saturating_add(more_overlap.max(0));
        // Steps that wait for a loader, or stall, can lose what those before them gain. The loop as a whole cannot.
        let is_contrary = |change: &Change| match change {
            Change::Scale(_, factor) => (*factor > 1.0) == (gain > 0),
            // Their own calls can make them a true loss.
            Change::OverlapCopies => false,
            _ => gain < 0,
        };
        let moved = if !changes.is_empty() && changes.iter().all(is_contrary) { gain } else { 0 };
        let mut doubts = vec![
            (more_overlap.max(overlap_gain), "kernels that overlap compete for the GPU"),
            (moved, "the change moves time between these steps and those before them"),
        ];
        doubts.extend(losses.into_iter().zip(DOUBTS.map(|(_, reason)| reason)));
        Self { least: least.min(after + moved), most: most.max(after + moved), doubts }
    }

    /// None if no doubt is notable.
    fn sentence(&self, subject: &str, is_notable: impl Fn(i64) -> bool) -> Option<String> {
        let mut doubts = Vec::from_iter(self.doubts.iter().filter(|it| is_notable(it.0)).map(|it| it.1));
        doubts.dedup();
        let ([least, most], doubts) = ([self.least, self.most].map(time), doubts.join(", and "));
        (!doubts.is_empty()).then(|| format!("{subject} may be from {least} to {most}, since {doubts}."))
    }
}

/// With every part of the path, or with the longest.
pub fn report(study: &Study, changes: &[Change], is_brief: bool) -> Report {
    let [replayed, usual, before, with_copies, after, doubted @ ..] = outcomes(study);
    let (measured, has_changes) = (study.measured, !changes.is_empty());
    let is_notable = |part: i64| part.abs() as f64 > measured as f64 * NOTABLE;
    let [of_step, of_period] =
        [|it: &Outcome| it.step, Outcome::period].map(|time| Range::of(changes, [before, after], doubted, time));
    let subject =
        if study.has_steps { "A step takes" } else { "From its first call to its last event, the trace takes" };
    let untraced = if is_notable(replayed.step - before.step) || has_changes && time(replayed.step) != time(before.step)
    {
        format!(", and about {} without the tracer", time(before.step))
    } else {
        String::new()
    };
    let mut headline = vec![format!("{subject} {}{untraced}.", time(measured))];
    if has_changes {
        let has_gaps = [before, after].into_iter().chain(doubted).any(|it| is_notable(it.between_steps));
        let gain = if has_gaps { String::new() } else { format!(": {}", difference(before.step, after.step)) };
        headline.push(format!("After the change it would take {}{gain}.", time(after.step)));
        headline.extend(of_step.sentence("It", is_notable));
        if has_gaps {
            let ([from, to], gain) =
                ([before, after].map(|it| time(it.period())), difference(before.period(), after.period()));
            headline.push(format!("With the time between steps, {from} would become {to}: {gain}."));
            headline.extend(of_period.sentence("That", is_notable));
        }
        if is_notable((after.step - with_copies.step).max(0)) {
            headline.push(format!("With --fix copies too, it would take {}.", time(with_copies.step)));
        }
    }
    let error =
        |it: &Outcome| format!("{} ({:+.1}%)", time(it.step), (it.step as f64 / measured.max(1) as f64 - 1.0) * 100.0);
    if !has_changes || is_notable(replayed.step - measured) {
        headline.push(format!(
            "Unchanged, the model gives {}. With only the usual delay before each operation, it gives {}.",
            error(replayed),
            error(usual)
        ));
    }
    let unexplained = before.unexplained();
    headline.extend(is_notable(unexplained).then(|| {
        format!(
            "Nothing in the trace explains {} of the path, which is taken to stay as it is.",
            share(unexplained as f64 / before.step as f64)
        )
    }));
    let figures = [
        ("steps", study.steps as i64),
        ("measured_ns", measured),
        ("replayed_ns", replayed.step),
        ("usual_delays_ns", usual.step),
        ("untraced_ns", before.step),
        ("predicted_ns", after.step),
        ("gain_ns", before.period() - after.period()),
        ("least_ns", of_step.least),
        ("most_ns", of_step.most),
        ("least_gain_ns", before.period() - of_period.most),
        ("most_gain_ns", before.period() - of_period.least),
        ("inferred_waits", study.evidence.inferred as i64),
        ("dropped_waits", study.evidence.dropped as i64),
    ];
    let tables = vec![limits(study, [before, after], has_changes, is_brief)];
    Report {
        headline,
        has_summary: true,
        figures: figures.map(|(key, value)| (key, value.into())).into(),
        tables,
        ..Report::default()
    }
}

fn difference(before: i64, after: i64) -> String {
    let ratio = before.max(after) as f64 / before.min(after).max(1) as f64;
    match before - after {
        _ if ratio < 1.001 => "no change".into(),
        gain @ 1.. => format!("{} less, or {} times as fast", time(gain), number(ratio)),
        loss => format!("{} more, or {} times as long", time(-loss), number(ratio)),
    }
}

fn limits(study: &Study, outcomes: [&Outcome; 2], has_changes: bool, is_brief: bool) -> Table {
    let mut parts = BTreeMap::<_, [i64; 2]>::new();
    for (at, outcome) in outcomes.into_iter().enumerate() {
        outcome.parts().into_iter().for_each(|(kind, name, time)| parts.entry((kind, name)).or_default()[at] = time);
    }
    let mut rows = Vec::from_iter(parts);
    rows.sort_by_key(|(_, [before, after])| std::cmp::Reverse((*after, *before)));
    let (count, step) = (rows.len(), outcomes[1].step as f64);
    rows.truncate(if is_brief { PARTS_SHOWN } else { count });
    let [before, after] = if has_changes { ["before", "after"] } else { ["", "on the path"] };
    let table = Table::of(&rows)
        .column("name", "what", Unit::Name, |((_, name), _)| name)
        .column("kind", "kind", Unit::Text, |((kind, _), _)| kind.name())
        .column("before_ns", before, Unit::Time, |row| row.1[0])
        .column("path_ns", after, Unit::Time, |row| row.1[1])
        .column("share", "of all", Unit::Share, |row| row.1[1] as f64 / step)
        .notes((count > rows.len()).then(|| format!("and {} more: --format json", count - rows.len())))
        .notes(path::notes(study))
        .if_empty("Nothing takes any time.");
    Table { name: "path", about: if has_changes { "what limits it then" } else { "what limits it" }, ..table }
}
