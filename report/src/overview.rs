//! The first screen: what ran, how long a steady step takes, where that goes, and what to do about it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cuflow_analysis::budget::Budget;
use cuflow_analysis::efficiency::Efficiency;
use cuflow_analysis::estimates::Estimates;
use cuflow_analysis::gpus::Processes;
use cuflow_analysis::kernels::Kernels;
use cuflow_analysis::serving::Serving;
use cuflow_analysis::steady::SteadyState;
use cuflow_analysis::steps::slowest::stall_between_steps;
use cuflow_analysis::steps::{Spread, StepWork};
use cuflow_analysis::usage::Usage;
use cuflow_analysis::{Facts, Pass};
use cuflow_timeline::{Plan, Process, ProcessIndex, View};

use crate::sections::findings::{self, Finding, Findings};
use crate::sections::{budget, skipped, steps};
use crate::words::{self, count, counted, share, time};
use crate::{Report, Section, Table, Unit};

/// These have rows only if the recording asked for them, so whoever did is told where they are. The first
/// `INSPECTIONS` are the point of such a recording, and one of them takes the place of the kernels.
const REQUESTED: [&str; 7] = ["warps", "replay", "roofline", "stalls", "metrics", "unified", "memory"];
const INSPECTIONS: usize = 5;
const KERNELS_SHOWN: usize = 6;
const BAR_WIDTH: f64 = 20.0;
/// A smaller share of the steps' time, or of the GPU's work, is not mentioned.
const NOTABLE: f64 = 0.05;

impl Report {
    /// None if no GPU work is selected. `progress` is told of events as they are read.
    pub fn first_screen(view: &View, plan: &Plan, progress: &(dyn Fn(u64) + Sync)) -> Option<Self> {
        let mut pass = Pass::new(view);
        let requested = || REQUESTED.into_iter().filter_map(Section::named);
        findings::needs(&mut pass);
        pass.need::<Kernels>();
        pass.need::<Estimates>();
        // Servers mark their passes only for torch.profiler, and looking costs a long recording time.
        let is_imported = view.processes().any(Process::is_imported);
        if is_imported {
            pass.need::<Serving>();
        }
        requested().for_each(|section| (section.needs)(&mut pass));
        let facts = pass.run(plan, progress);

        let usage = Some(facts.get::<Usage>())
            .filter(|usage| usage.gpus.keys().any(|id| usage.steady[id.process.0].is_judged()))?;
        let (budget, has_steps) = (Budget::of_all(usage), usage.steady.iter().any(SteadyState::has_steps));
        let mut tables = [budget_table, findings_table, kernels_table].map(|table| table(&facts, &budget, has_steps));
        let communicates = usage.gpus.values().any(|gpu| gpu.comm.total > 0);
        let has_stacks = view.processes().any(Process::has_stacks);
        let special = Vec::from_iter(requested().map(|section| section.make(&facts)).filter(|table| table.rows > 0));
        let usual = [
            (!view.has_estimates(), "path"),
            (has_steps, "steps"),
            (has_stacks, "blame"),
            (communicates, "collectives"),
            (view.processes().any(|process| process.has_domain(cuflow_meaning::mpi::DOMAIN)), "mpi"),
            (is_imported && !facts.get::<Serving>().totals.is_empty(), "serving"),
            (facts.get::<Efficiency>().rows.values().any(|row| row.flops.is_some()), "efficiency"),
            (true, "idle"),
            (true, "phases"),
        ];
        let usual = usual.into_iter().filter(|it| it.0).map(|it| it.1);
        let sections = Vec::from_iter(special.iter().map(|table| table.name).chain(usual));
        if let Some(inspection) = special.into_iter().find(|table| REQUESTED[..INSPECTIONS].contains(&table.name)) {
            tables[2] = inspection;
        }
        let mut left_out = skipped::notes(view, |_| true);
        left_out.retain(|note| !tables[2].notes.contains(note));
        left_out.extend(crate::distortion(view));
        Some(Self {
            headline: headline(&facts),
            tables: tables.into(),
            left_out,
            footer: Some(format!("More: --all, -o report.html, or --section {}.", sections.join(", "))),
            ..Self::default()
        })
    }
}

/// Such as `8 x H200`.
pub(crate) fn gpus(facts: &Facts) -> String {
    let (processes, mut models) = (Processes::of(facts.view()), BTreeMap::<_, BTreeSet<_>>::new());
    for id in facts.get::<Usage>().gpus.keys() {
        let process = processes.get(id.process);
        let model = process.device_name(id.device).unwrap_or_default().trim_start_matches("NVIDIA ");
        // Each process may call a GPU of its own device 0.
        let uuid = process.devices.get(&id.device).map(|it| it.text(it.rows[0].uuid)).filter(|uuid| !uuid.is_empty());
        models.entry(model).or_default().insert(uuid.ok_or(*id));
    }
    let describe = |(model, gpus): (&str, BTreeSet<_>)| match model {
        "" => counted(gpus.len() as u64, "GPU", "GPUs"),
        _ => format!("{} x {}", gpus.len(), words::cut(model, 40)),
    };
    Vec::from_iter(models.into_iter().map(describe)).join(" and ")
}

/// It needs the accumulators of the findings.
pub(crate) fn headline(facts: &Facts) -> Vec<String> {
    let (view, usage, work) = (facts.view(), facts.get::<Usage>(), facts.get::<StepWork>());
    let (processes, budget) = (Processes::of(view), Budget::of_all(usage));
    let judged = Vec::from_iter(usage.gpus.keys().map(|id| id.process).filter(|it| usage.steady[it.0].is_judged()));
    let Some(&first) = judged.first() else { return Vec::new() };
    let name = Some(processes.get(first).name.as_str()).filter(|name| !name.is_empty()).unwrap_or("A program");
    let ranks = match (view.absent_ranks(), BTreeSet::from_iter(usage.gpus.keys().map(|id| id.process)).len()) {
        (Some((here, all)), _) => format!(", {here} of its {all} ranks"),
        (_, 1) => String::new(),
        (_, several) => format!(", {} processes", count(several as u64)),
    };
    let runs = match BTreeSet::from_iter(judged.iter().filter_map(|&it| processes.get(it).run)).len() {
        0 | 1 => String::new(),
        several => format!(" These are {several} runs, pooled; --run takes one."),
    };
    let mut lines = vec![format!("{} on {}{ranks}.{runs}", words::cut(name, 60), gpus(facts))];
    let (computes, length) =
        (share(budget.compute as f64 / budget.total().max(1) as f64), time(budget.per_step(budget.total())));
    if usage.steady[first.0].has_steps() {
        lines.push(format!("A step takes {length}, and the GPU computes for {computes} of it."));
        lines.push(step_details(facts, first));
        lines.extend(outside_steps(facts, first, &budget));
        lines.extend(work.slow_step(view).filter(|step| step.is_outlier).map(|step| format!("{}.", step.headline)));
    } else {
        let has_any = work.loops.iter().any(|main_loop| !main_loop.selected.steps.all.is_empty());
        lines.push(format!(
            "From its first operation to its last is {length}, and the GPU computes for {computes} of that."
        ));
        lines.push(if has_any { "No whole step is selected.".into() } else { steps::why_none(work) });
    }
    lines.extend(budget::covering_kernel(usage));
    lines
}

fn step_details(facts: &Facts, process: ProcessIndex) -> String {
    let (usage, selected) = (facts.get::<Usage>(), &facts.get::<StepWork>().loops[process.0].selected);
    let steady = &usage.steady[process.0].steps;
    let Spread { p10, p90, .. } = Spread::of(steady.iter().map(|step| step.time.duration()));
    let origin = steps::origin(&selected.steps.origin);
    let mut line = match steady.len() {
        1 => format!("That is a single step, {origin}."),
        many => format!(
            "That is the mean of {} steps, {origin}; 80% take {} to {}.",
            count(many as u64),
            time(p10),
            time(p90)
        ),
    };
    let first_work = usage.gpus.iter().filter(|(id, _)| id.process == process).map(|(_, gpu)| gpu.start).min();
    let set_up = first_work.map_or(0, |start| steady[0].time.start - start);
    let warm_up = selected.steps.warm_up.min(steady[0].index).saturating_sub(selected.whole.start);
    if warm_up > 0 {
        line += &format!(
            " Left out: set-up and {} of warm-up, {} in all.",
            counted(warm_up as u64, "step", "steps"),
            time(set_up.max(0))
        );
    } else if set_up > steady[0].time.duration() {
        line += &format!(" Left out: {} of set-up.", time(set_up));
    }
    if selected.steps.may_be_layers {
        line += " If this is a single pass of a model, these are its layers.";
    }
    line
}

/// What the budget does not show.
fn outside_steps(facts: &Facts, process: ProcessIndex, budget: &Budget) -> Option<String> {
    let usage = facts.get::<Usage>();
    let (breaks, is_notable) =
        (&usage.steady[process.0].breaks, |part: i64, all: i64| part as f64 > all as f64 * NOTABLE);
    let in_breaks: i64 = breaks.iter().map(|gap| gap.duration()).sum();
    let busy = usage.gpus.values().map(|gpu| gpu.busy.total).fold(0, i64::saturating_add);
    let pauses = counted(breaks.len() as u64, "break", "breaks");
    let sentences = [
        is_notable(budget.between_steps, budget.total())
            .then(|| format!("Another {} passes between one step and the next.", time(budget.mean_gap()))),
        (!breaks.is_empty()).then(|| {
            match stall_between_steps(facts.get(), facts.view()).filter(|_| breaks.len() == 1) {
                Some(sentence) => sentence,
                None => format!("Also left out: {pauses} in the loop, {} in all.", time(in_breaks)),
            }
        }),
        (budget.busy() < busy / 2)
            .then(|| format!("These steps hold only {} of the GPUs' work.", share(budget.busy() as f64 / busy as f64))),
    ];
    Some(Vec::from_iter(sentences.into_iter().flatten()).join(" ")).filter(|line| !line.is_empty())
}

fn budget_table(facts: &Facts, budget: &Budget, has_steps: bool) -> Table {
    let (usage, processes) = (facts.get::<Usage>(), Processes::of(facts.view()));
    let (rows, step) = (budget::PARTS.into_iter().zip(budget.parts()), budget.per_step(budget.total()) as f64);
    let rows = Vec::from_iter(rows.filter(|&(_, time)| time > 0));
    let computing = Budget::of_each(usage).map(|(id, it)| (it.compute as f64 / it.total().max(1) as f64, id));
    let [least, most] =
        [computing.clone().min_by(|a, b| a.0.total_cmp(&b.0)), computing.max_by(|a, b| a.0.total_cmp(&b.0))];
    let uneven = least.zip(most).filter(|(least, most)| most.0 - least.0 > NOTABLE).map(|(least, most)| {
        let [low, high] = [least, most].map(|(part, id)| format!("{} on {}", share(part), processes.gpu_label(id)));
        format!("That is the mean of the GPUs. Compute is from {low} to {high}.")
    });
    let [each, of] = titles(has_steps);
    let table = Table::of(&rows)
        .column("", each, Unit::Time, |row| row.1)
        .column("", of, Unit::Share, |row| row.1 as f64 / step)
        .column("", " ", Unit::Spark, |row| "█".repeat((row.1 as f64 / step * BAR_WIDTH).round() as usize))
        .column("", " ", Unit::Name, |row| row.0)
        .notes(uneven)
        .if_empty("The GPU's work took no time.");
    Table { name: "budget", about: "where a GPU's time goes", preview: rows.len().max(1), ..table }
}

fn titles(has_steps: bool) -> [&'static str; 2] {
    if has_steps { ["a step", "of step"] } else { ["in all", "of span"] }
}

fn findings_table(facts: &Facts, budget: &Budget, has_steps: bool) -> Table {
    let (mut findings, step, [each, of]) = (Findings::of(facts), budget.judged() as f64, titles(has_steps));
    let other_idle = findings.other_idle.take().map(|Finding { waste, evidence, .. }| {
        let each = if has_steps { " a step" } else { "" };
        format!("Another {}{each} of idle time is in no finding. {evidence}", time(budget.per_step(waste.steady_time)))
    });
    let rows = findings.into_steady(facts, budget);
    let table = Table::of(&rows)
        .column("", "to gain", Unit::Time, |finding| finding.gain.map(|gain| gain.time))
        .column("", each, Unit::Time, |finding| budget.per_step(finding.waste.steady_time))
        .column("", of, Unit::Share, |finding| finding.waste.steady_time as f64 / step);
    let table =
        findings::sentences(table, facts, |waste| if waste.steady_most > 0 { waste.steady_worst } else { waste.worst })
            .notes(other_idle)
            .always_shown()
            .if_empty(findings::NONE);
    Table { name: "findings", about: findings::SECTION.about, preview: findings::SECTION.preview, ..table }
}

fn kernels_table(facts: &Facts, budget: &Budget, has_steps: bool) -> Table {
    let mut rows = Vec::from_iter(facts.get::<Kernels>().iter().filter(|(kernel, _)| kernel.steady.count > 0));
    let all: f64 = rows.iter().map(|(kernel, _)| kernel.steady.time as f64).sum();
    rows.sort_unstable_by_key(|(kernel, _)| (Reverse(kernel.steady.time), &kernel.name.full));
    let (mut numbering, left_out) = (words::Numbering::default(), rows.len().saturating_sub(KERNELS_SHOWN));
    let rows = Vec::from_iter(rows.iter().take(KERNELS_SHOWN).map(|(kernel, times)| {
        let error = facts.get::<Estimates>().of(kernel).map(|it| it.error as f64 / times.total as f64);
        (kernel.steady, error, numbering.label(&kernel.name.short))
    }));
    let table = Table::of(&rows)
        .column("", titles(has_steps)[0], Unit::Time, |(tally, ..)| budget.per_step(tally.time))
        .column("", "error", Unit::Share, |&(_, error, _)| error)
        .column("", "of kernel time", Unit::Share, |(tally, ..)| tally.time as f64 / all)
        .column("", "calls", Unit::Count, |(tally, ..)| tally.count as f64 / budget.steps as f64)
        .column("", "each", Unit::Time, |(tally, ..)| tally.time / tally.count as i64)
        .column("", "kernel", Unit::Name, |(.., name)| name.as_str())
        .if_empty("No kernel ran.");
    Table {
        name: "kernels",
        about: "the most GPU time first",
        preview: KERNELS_SHOWN,
        rows_left_out: left_out,
        ..table
    }
}
