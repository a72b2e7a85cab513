//! What wastes the most GPU time, and the cure if the trace shows one. No moment of a GPU is in two habits.

mod gains;
mod host;
mod kernels;
mod other_idle;
mod ping_pong;
mod slow_step;
mod transfers;

use std::cmp::Reverse;

use cuflow_analysis::budget::Budget;
use cuflow_analysis::efficiency::Efficiency;
use cuflow_analysis::gpus::Processes;
use cuflow_analysis::idle::Idle;
use cuflow_analysis::idle::blame::WasteKind;
use cuflow_analysis::paging::UnifiedMemory;
use cuflow_analysis::path::Change;
use cuflow_analysis::steps::StepWork;
use cuflow_analysis::steps::slowest::Loss;
use cuflow_analysis::strings::StringTable;
use cuflow_analysis::usage::Usage;
use cuflow_analysis::waste::{Occurrence, Waste};
use cuflow_analysis::{Facts, Pass};
use cuflow_format::Interval;
use cuflow_timeline::{StackFrame, View};

use crate::table::Builder;
use crate::words::{share, time};
use crate::{Section, Table, Unit};

pub const SECTION: Section =
    Section { name: "findings", about: "what wastes the most GPU time", preview: 3, needs, table };

pub(crate) fn needs(pass: &mut Pass) {
    pass.need::<Usage>();
    pass.need::<Idle>();
    pass.need::<UnifiedMemory>();
    pass.need::<StepWork>();
    pass.need::<Efficiency>();
}

const RULES: [fn(&Evidence) -> Vec<Finding>; 9] = [
    host::launch_bound,
    host::sync_in_loop,
    host::stalls,
    transfers::pageable_copies,
    transfers::pinned_copies,
    host::steady_allocation,
    ping_pong::find,
    transfers::communication,
    kernels::find,
];

/// A finding wastes at least this share of the GPUs' recorded time less rare stalls, or this share of their busy
/// time. So a long start-up does not hide what follows it.
const OF_RECORDED: f64 = 0.01;
const OF_BUSY: f64 = 0.1;
const MAX_FINDINGS: usize = 10;
const LINES_QUOTED: usize = 3;
/// The least share of a finding's waste that a quoted line has.
const QUOTED_SHARE: f64 = 0.05;

struct Evidence<'a> {
    usage: &'a Usage,
    idle: &'a Idle,
    arrays: &'a UnifiedMemory,
    steps: &'a StepWork,
    efficiency: &'a Efficiency,
    view: &'a View<'a>,
    strings: &'a StringTable,
    processes: Processes<'a>,
    budget: Budget,
    /// What the finding about the slowest step counts, which stalls and other idle time leave out.
    slow_step: &'a [Loss],
    /// The least waste that is a finding.
    threshold: i64,
}

pub(crate) struct Finding {
    pub rule: &'static str,
    pub title: String,
    pub waste: Waste,
    pub evidence: String,
    /// Empty if the trace does not show one.
    cure: &'static str,
    /// The code that most of it is at.
    line: Option<StackFrame>,
    /// Its cure, for the model.
    change: Option<Change>,
    pub gain: Option<gains::Gain>,
}

impl Finding {
    fn new(rule: &'static str, title: String, waste: Waste, evidence: String, cure: &'static str) -> Self {
        Self { rule, title, waste, evidence, cure, line: None, change: None, gain: None }
    }

    fn cured_by(self, change: Change) -> Self {
        Self { change: Some(change), ..self }
    }

    /// Names the lines that the waste is at, if the trace has any.
    fn with_top_lines(mut self, idle: &Idle, kind: WasteKind) -> Self {
        let lines = idle.by_line.top_lines(kind);
        if let Some((line, _)) = lines.first().filter(|(_, share)| *share > 0.5) {
            self.title += &format!(", at {}", if line.line > 0 { line.location() } else { line.title() });
        }
        self.line = lines.first().map(|&(line, _)| line.clone());
        self.evidence += &sentence("It is at", &lines);
        self
    }

    /// These are news however little they waste.
    fn needs_no_share(&self) -> bool {
        [ping_pong::RULE, slow_step::RULE].contains(&self.rule)
    }

    pub fn is_habit_of_host(&self) -> bool {
        ["launch_bound", "sync_in_loop", "host_stall", "steady_allocation"].contains(&self.rule)
    }

    fn matters_in(&self, budget: &Budget) -> bool {
        self.needs_no_share() || self.waste.steady_time as f64 >= (budget.judged() as f64 * OF_RECORDED).max(1.0)
    }
}

/// Such as ` It is at load (loader.py:88), 90.0%; main (train.py:12), 10.0%.`
fn sentence(lead: &str, lines: &[(&StackFrame, f64)]) -> String {
    let worst = lines.iter().take(LINES_QUOTED).filter(|(_, part)| *part >= QUOTED_SHARE);
    let parts = Vec::from_iter(worst.map(|(line, part)| format!("{}, {}", line.title(), share(*part))));
    if parts.is_empty() { String::new() } else { format!(" {lead} {}.", parts.join("; ")) }
}

pub(crate) struct Findings {
    /// The most waste first.
    pub all: Vec<Finding>,
    /// Idle time of the steady state that is in none of them, and is too little to be one.
    pub other_idle: Option<Finding>,
}

impl Findings {
    pub fn of(facts: &Facts) -> Self {
        let (usage, idle) = (facts.get::<Usage>(), facts.get::<Idle>());
        let busy: f64 = usage.gpus.values().map(|gpu| gpu.busy.total as f64).sum();
        let settled = (usage.recorded() - idle.blame.rare_stalls.time) as f64;
        let mut evidence = Evidence {
            usage,
            idle,
            arrays: facts.get(),
            steps: facts.get(),
            efficiency: facts.get(),
            view: facts.view(),
            strings: facts.strings(),
            processes: Processes::of(facts.view()),
            budget: Budget::of_all(usage),
            slow_step: &[],
            threshold: ((settled * OF_RECORDED).min(busy * OF_BUSY) as i64).max(1),
        };
        let slow_step = slow_step::find(&evidence);
        evidence.slow_step = slow_step::losses(slow_step.as_slice(), facts);
        let mut all = Vec::from_iter(RULES.iter().flat_map(|rule| rule(&evidence)));
        all.retain(|finding| finding.waste.time >= evidence.threshold || finding.matters_in(&evidence.budget));
        let mut other_idle = other_idle::find(other_idle::time_left_by(&all, &evidence), &evidence);
        all.extend(slow_step.into_iter().chain(other_idle.take_if(|it| other_idle::is_a_finding(it, &evidence))));
        all.sort_by_key(|finding| Reverse(finding.waste.time));
        Self { all, other_idle }
    }

    /// The greatest gain first. One that cannot be predicted goes by its waste in the steady state.
    fn ranked(mut self, facts: &Facts, budget: &Budget) -> Vec<Finding> {
        self.all.truncate(MAX_FINDINGS);
        gains::predict(&mut self.all, facts.view());
        self.all.sort_by_key(|it| Reverse(it.gain.map_or(budget.per_step(it.waste.steady_time), |gain| gain.time)));
        self.all
    }

    /// Those that matter in the steady state, ranked.
    pub fn into_steady(mut self, facts: &Facts, budget: &Budget) -> Vec<Finding> {
        self.all.retain(|finding| finding.matters_in(budget));
        self.ranked(facts, budget)
    }
}

fn table(facts: &Facts) -> Table {
    let (usage, processes) = (facts.get::<Usage>(), Processes::of(facts.view()));
    let (recorded, budget) = (usage.recorded() as f64, Budget::of_all(usage));
    let has_steps = usage.steady.iter().any(|state| state.has_steps());
    let rows = Findings::of(facts).ranked(facts, &budget);
    let table = Table::of(&rows)
        .column("rule", "", Unit::Text, |finding| finding.rule)
        .column("wasted_ns", "wasted", Unit::Time, |finding| finding.waste.time)
        .column("share", "of recorded", Unit::Share, |finding| finding.waste.time as f64 / recorded)
        .column("per_step_ns", "a step", Unit::Time, |it| has_steps.then(|| budget.per_step(it.waste.steady_time)))
        .column("path_ns", "", Unit::Time, |finding| finding.gain.map(|gain| gain.on_path))
        .column("gain_ns", "to gain", Unit::Time, |finding| finding.gain.map(|gain| gain.time))
        .column("count", "", Unit::Count, |finding| finding.waste.count);
    sentences(table, facts, |waste| waste.worst)
        .column("cure", "", Unit::Prose, |finding| finding.cure)
        .column("function", "", Unit::Text, |finding| finding.line.as_ref().map(|line| &*line.function))
        .column("file", "", Unit::Text, |finding| finding.line.as_ref().map(|line| &*line.file))
        .column("line", "", Unit::Id, |finding| finding.line.as_ref().map(|line| line.line).filter(|&line| line > 0))
        .column("start_ns", "", Unit::Time, |finding| finding.waste.worst.time.start)
        .column("end_ns", "", Unit::Time, |finding| finding.waste.worst.time.end)
        .column("window", "", Unit::Text, |finding| window(finding.waste.worst.time))
        .process(|finding| processes.get(finding.waste.worst.gpu.process))
        .column("device", "", Unit::Id, |finding| finding.waste.worst.gpu.device)
        .notes(rare_stalls(facts, &rows))
        .always_shown()
        .if_empty(if usage.gpus.is_empty() { "There is no GPU work to judge." } else { NONE })
}

pub(crate) const NONE: &str = "None: no known habit wastes 1% of the GPU's time.";

/// Adds the columns that say what each finding is, why, what cures it and where to look.
pub(crate) fn sentences<'r>(
    table: Builder<'r, Finding>,
    facts: &Facts,
    worst: fn(&Waste) -> Occurrence,
) -> Builder<'r, Finding> {
    let (processes, is_one_gpu) = (Processes::of(facts.view()), facts.get::<Usage>().gpus.len() == 1);
    let place = |at: Occurrence| {
        window(at.time) + &if is_one_gpu { String::new() } else { format!(" ({})", processes.gpu_label(at.gpu)) }
    };
    table
        .column("title", "finding", Unit::Name, |finding| &*finding.title)
        .column("evidence", "Why", Unit::Prose, |finding| &*finding.evidence)
        .column("", "Cure", Unit::Prose, |finding| Some(finding.cure).filter(|cure| !cure.is_empty()))
        .column("", "Worst", Unit::Prose, |finding| place(worst(&finding.waste)))
}

fn rare_stalls(facts: &Facts, findings: &[Finding]) -> Option<String> {
    let (blame, usage) = (&facts.get::<Idle>().blame, facts.get::<Usage>());
    let (rare, losses) = (blame.rare_stalls, slow_step::losses(findings, facts));
    let listed = losses.iter().map(|loss| loss.idle).fold(0, i64::saturating_add).min(rare.steady_time);
    let lost = rare.time - if Loss::holding(losses, rare.steady_worst).is_some() { listed } else { 0 };
    let hint = blame.warm_from.map(|end| format!(" Add --from {} to skip the warm-up.", seconds(end / 1000 + 1)));
    let note = format!("Host stalls that did not recur left another {} idle.{}", time(lost), hint.unwrap_or_default());
    // Nothing can recur in one step.
    let is_of_step = usage.gpus.keys().any(|gpu| facts.view().chosen_step(gpu.process).is_some());
    (lost > usage.recorded() / 10 && !is_of_step).then_some(note)
}

/// Options for any command that reads traces, rounded outwards to microseconds.
pub fn window(time: Interval) -> String {
    format!("--from {} --to {}", seconds(time.start / 1000), seconds(time.end / 1000 + 1))
}

fn seconds(microseconds: i64) -> String {
    format!("{}.{:06}s", microseconds / 1_000_000, microseconds % 1_000_000)
}

fn mean(waste: Waste) -> String {
    time(waste.time / waste.count.max(1) as i64)
}
