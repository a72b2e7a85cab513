//! What explains a change in the step, in time a step: the budget, classes of kernel, kernels and host habits.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_analysis::budget::Budget;
use cuflow_analysis::diff::{Diff, Run};
use cuflow_analysis::kernels::{Kernels, Tally};
use cuflow_meaning::KernelClass;

use crate::sections::budget::PARTS;
use crate::sections::findings::Findings;
use crate::table::{Builder, StepPlot, StepPoint};
use crate::words::time;
use crate::{Table, Unit};

/// People are shown this many changes, of at least this share of the step.
const CHANGES_SHOWN: usize = 10;
const LEAST_SHARE: f64 = 0.005;
/// A count that differs by less is the same.
const LEAST_COUNT_CHANGE: f64 = 0.05;

/// One thing in both runs.
struct Row {
    name: String,
    kind: &'static str,
    /// In a step, before and after.
    times: [i64; 2],
    counts: Option<[f64; 2]>,
}

impl Row {
    fn change(&self) -> i64 {
        self.times[1].saturating_sub(self.times[0])
    }

    fn how(&self) -> &'static str {
        match (self.times, self.counts) {
            ([0, _], _) => "appeared",
            ([_, 0], _) => "vanished",
            (_, Some([before, after])) if after > before * (1.0 + LEAST_COUNT_CHANGE) => "more calls",
            (_, Some([before, after])) if before > after * (1.0 + LEAST_COUNT_CHANGE) => "fewer calls",
            _ if self.change() > 0 => "longer",
            _ => "shorter",
        }
    }
}

/// The budget, the classes and the changes. They have no rows if only one run has steps.
pub fn tables(diff: &Diff, runs: &[Run; 2], is_brief: bool) -> Vec<Table> {
    let budgets = diff.steps.each_ref().map(|run| run.budget);
    let [has_steps, other_has] = diff.steps.each_ref().map(|run| !run.periods.is_empty());
    let kept = |rows: Vec<Row>| if has_steps == other_has { rows } else { Vec::new() };
    let (parts, classes) = (kept(parts(&budgets, has_steps)), kept(classes(runs, &budgets)));
    let mut changes = kept(kernels(runs, &budgets).into_iter().chain(habits(runs, &budgets)).collect());
    changes.retain(|row| row.change() != 0);
    changes.sort_by_key(|row| Reverse(row.change().abs()));
    if is_brief {
        let least = budgets.iter().map(|it| it.per_step(it.judged())).max().unwrap_or(0) as f64 * LEAST_SHARE;
        changes.retain(|row| row.change().abs() as f64 >= least);
        changes.truncate(CHANGES_SHOWN);
    }
    let series = ["before", "after"].into_iter().zip(&diff.steps).map(|(label, run)| {
        let point = |(&time, number): (&f64, u64)| StepPoint { number, time: time as i64, is_steady: true };
        (label.into(), run.periods.iter().zip(0..).map(point).collect())
    });
    let budget = columns(&parts, "part").step_plot(StepPlot(series.collect())).if_empty("");
    let changes = columns(&changes, "what").column("kind", "kind", Unit::Text, |row| row.kind).column(
        "how",
        "how",
        Unit::Text,
        Row::how,
    );
    let about = |of_step, of_run| if has_steps { of_step } else { of_run };
    let mut tables = vec![
        Table { name: "budget", about: about("where a GPU's mean step goes", "where a GPU's span goes"), ..budget },
        Table {
            name: "classes",
            about: about("GPU time in a step, by class", "GPU time by class"),
            ..columns(&classes, "class").if_empty("")
        },
        Table {
            name: "changes",
            about: about("what changed most, in time a step", "what changed most"),
            ..changes.if_empty("")
        },
    ];
    tables.retain(|table| !is_brief || table.rows > 0);
    tables
}

fn columns<'r>(rows: &'r [Row], title: &'static str) -> Builder<'r, Row> {
    let signed = |change: i64| format!("{}{}", if change > 0 { "+" } else { "" }, time(change));
    Table::of(rows)
        .column("name", title, Unit::Name, |row| row.name.as_str())
        .column("before_ns", "before", Unit::Time, |row| row.times[0])
        .column("after_ns", "after", Unit::Time, |row| row.times[1])
        .column("change_ns", "", Unit::Time, Row::change)
        .column("", "change", Unit::Number, |row| signed(row.change()))
        .column("before_count", "calls", Unit::Count, |row| row.counts.map(|counts| counts[0]))
        .column("after_count", "after", Unit::Count, |row| row.counts.map(|counts| counts[1]))
}

fn parts(budgets: &[Budget; 2], has_steps: bool) -> Vec<Row> {
    let row = |name: &str, time: &dyn Fn(&Budget) -> i64| Row {
        name: name.into(),
        kind: "",
        times: budgets.each_ref().map(time),
        counts: None,
    };
    let mut rows = vec![row(if has_steps { "step" } else { "span" }, &|it| it.per_step(it.total()) + it.mean_gap())];
    rows.extend(PARTS.into_iter().enumerate().map(|(part, name)| row(name, &|it| it.parts()[part])));
    rows.push(row("between steps", &Budget::mean_gap));
    rows.retain(|row| row.times != [0; 2]);
    rows
}

/// Sums each run's tallies by name.
fn tallied<'a, I: Iterator<Item = (&'a str, Tally)>>(
    kind: &'static str,
    runs: [I; 2],
    budgets: &[Budget; 2],
) -> Vec<Row> {
    let mut all = BTreeMap::<_, [Tally; 2]>::new();
    for (run, tallies) in runs.into_iter().enumerate() {
        tallies
            .filter(|(_, tally)| tally.count > 0)
            .for_each(|(name, tally)| all.entry(name).or_default()[run].add(tally));
    }
    let row = |(name, tallies): (&str, [Tally; 2])| Row {
        name: name.into(),
        kind,
        times: [0, 1].map(|run| budgets[run].per_step(tallies[run].time)),
        counts: Some([0, 1].map(|run| tallies[run].count as f64 / budgets[run].steps.max(1) as f64)),
    };
    all.into_iter().map(row).collect()
}

fn classes(runs: &[Run; 2], budgets: &[Budget; 2]) -> Vec<Row> {
    let tallies = runs.each_ref().map(|run| {
        let kernels = run.0.get::<Kernels>();
        let by_class = kernels.iter().map(|(kernel, _)| (KernelClass::of(&kernel.name).name(), kernel.steady));
        by_class.chain([(KernelClass::Copy.name(), kernels.steady_copies)])
    });
    let mut rows = tallied("", tallies, budgets);
    rows.sort_by_key(|row| Reverse((row.change().abs(), row.times[0])));
    rows
}

/// By short name, which is the same in any tool.
fn kernels(runs: &[Run; 2], budgets: &[Budget; 2]) -> Vec<Row> {
    let tallies = runs.each_ref().map(|run| {
        let kernels = run.0.get::<Kernels>();
        let by_name = kernels.iter().map(|(kernel, _)| (&*kernel.name.short, kernel.steady));
        by_name.chain([("(copies and memsets)", kernels.steady_copies)])
    });
    tallied("GPU", tallies, budgets)
}

/// The findings whose waste is idle time. That of the others is in the kernels and copies already.
fn habits(runs: &[Run; 2], budgets: &[Budget; 2]) -> Vec<Row> {
    let mut all = BTreeMap::<String, [i64; 2]>::new();
    for (index, run) in runs.iter().enumerate() {
        let (findings, mut add) = (Findings::of(&run.0), |name: &str, time| {
            all.entry(name.into()).or_default()[index] += budgets[index].per_step(time);
        });
        for finding in findings.all.iter().filter(|finding| finding.is_habit_of_host()) {
            // A line's number may move with any edit.
            add(finding.title.split(", at ").next().unwrap_or_default(), finding.waste.steady_time);
        }
        let in_habits =
            findings.all.iter().filter(|it| it.is_habit_of_host()).map(|it| it.waste.steady_time).sum::<i64>();
        add("(other idle time)", (budgets[index].idle + budgets[index].idle_between_steps - in_habits).max(0));
    }
    all.into_iter().map(|(name, times)| Row { name, kind: "idle", times, counts: None }).collect()
}
