//! Each process's steps, GPU time, and part in collectives.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_timeline::{Process, Slab, View};

use crate::collectives::{Part, Waits};
use crate::distribution::{Distribution, Distributions};
use crate::gpus::{GpuId, Owners, Pauses};
use crate::usage::{Gpu, Usage};
use crate::vocabulary::{Meaning, Vocabulary, Word};
use crate::{Facts, Gatherer, Section, Table, Unit, words};

pub const SECTION: Section = Section {
    name: "ranks",
    about: "each process's steps and GPU time, and who waits for whom",
    preview: 8,
    needs: |pass| {
        pass.need::<Usage>();
        pass.need::<Steps>();
    },
    table,
};

/// Past this many names that could be steps, a process's new ones are not.
const MAX_STEP_NAMES: usize = 64;

#[derive(Default)]
struct Steps {
    vocabulary: Vocabulary,
    durations: Distributions,
    /// For each phase of the current process, its series if it could be the step.
    phases: foldhash::HashMap<Word, Option<Series>>,
    candidates: Vec<(Word, Series)>,
    process: usize,
    pauses: Pauses,
    chosen: BTreeMap<usize, (Word, usize)>,
    /// Some process has no step but those that cross a pause.
    is_disturbed: bool,
}

/// A step that crosses a pause holds the stall of attaching or detaching CUPTI, so it is kept apart.
#[derive(Clone, Copy)]
struct Series {
    whole: usize,
    disturbed: usize,
}

impl Gatherer for Steps {
    fn new(_: &View) -> Self {
        Self::default()
    }

    fn begin(&mut self, place: usize, process: &Process) {
        (self.process, self.pauses) = (place, Pauses::of(process));
        self.phases.clear();
    }

    fn add(&mut self, slab: &Slab) {
        self.vocabulary.forget_pages();
        for event in slab.events() {
            let Some(Meaning::Phase(phase)) = self.vocabulary.meaning(slab.process(), &event) else { continue };
            let series = *self.phases.entry(phase).or_insert_with(|| {
                let is_step = self.candidates.len() < MAX_STEP_NAMES && is_step(self.vocabulary.text(phase));
                let new = || Series { whole: self.durations.push(), disturbed: self.durations.push() };
                is_step.then(new).inspect(|&series| self.candidates.push((phase, series)))
            });
            if let Some(series) = series.filter(|_| !event.row.is_open()) {
                let series = if self.pauses.disturb(event.time()) { series.disturbed } else { series.whole };
                self.durations.add(series, event.time().duration());
            }
        }
    }

    fn end(&mut self, _: &Process) {
        let both = |series: Series| [series.whole, series.disturbed].map(|series| &self.durations[series]);
        let ended = self.candidates.drain(..).filter(|&(_, series)| both(series).iter().any(|times| times.count > 0));
        let longest = ended.max_by_key(|&(_, series)| both(series).iter().map(|it| i128::from(it.total)).sum::<i128>());
        let Some((name, Series { whole, disturbed })) = longest else { return };
        let has_whole = self.durations[whole].count > 0;
        self.is_disturbed |= !has_whole;
        self.chosen.insert(self.process, (name, if has_whole { whole } else { disturbed }));
    }
}

/// Such as `ProfilerStep`, `train_step` or `iteration`, but not `Optimizer.step` or `load_batch`.
fn is_step(phase: &str) -> bool {
    let phase = phase.to_lowercase();
    let phase = phase.trim_matches(|character: char| !character.is_alphabetic());
    let is_part = ["optim", "schedul", "scaler", "adam", "sgd", "data"].iter().any(|part| phase.contains(part));
    let last_word = phase.rsplit(|character: char| !character.is_alphabetic()).next();
    !is_part
        && (phase == "batch" || phase.ends_with("step") || phase.ends_with("iteration") || last_word == Some("iter"))
}

struct Rank<'a> {
    place: usize,
    gpus: Vec<&'a Gpu>,
    step: Option<(&'a str, &'a Distribution)>,
    part: Option<&'a Part>,
}

impl Rank<'_> {
    fn sum(&self, time: fn(&Gpu) -> i64) -> i64 {
        self.gpus.iter().map(|gpu| time(gpu)).fold(0, i64::saturating_add)
    }
}

fn table(facts: &Facts) -> Table {
    let (usage, steps, owners) = (facts.get::<Usage>(), facts.get::<Steps>(), Owners::of(facts.view()));
    let waits = Waits::of(usage);
    let rank = |(place, part): (usize, _)| {
        let own = usage.gpus.range(GpuId { process: place, device: 0 }..=GpuId { process: place, device: u32::MAX });
        let step = steps.chosen.get(&place);
        Rank {
            place,
            gpus: own.map(|(_, gpu)| gpu).collect(),
            step: step.map(|&(name, series)| (steps.vocabulary.text(name), &steps.durations[series])),
            part: Some(part).filter(|part: &&Part| part.matched > 0),
        }
    };
    let mut rows: Vec<_> = waits.parts.iter().enumerate().map(rank).collect();
    // A job's data loaders and launchers would push its ranks off the screen.
    rows.sort_by_key(|rank| rank.gpus.is_empty());

    let delayed: f64 = waits.parts.iter().map(|part| part.delayed as f64).sum();
    let slowest = waits.parts.iter().enumerate().max_by_key(|(_, part)| part.delayed).filter(|_| delayed > 0.0);
    let verdict = slowest.map(|(place, part)| {
        let share = words::share(part.delayed as f64 / delayed);
        let worst = part.worst.1.map(|worst| {
            format!(" The most at once, {}, was in {}.", words::time(part.worst.0), worst.describe(&usage.vocabulary))
        });
        format!("Of the waiting in collectives, {share} is for {}.{}", owners.process(place), worst.unwrap_or_default())
    });
    let traffic = |rank: &Rank| usage.traffic.get(&rank.place);
    let is_ahead = |rank: &Rank| {
        let typical = rank.step.and_then(|(_, times)| Some(times.median()?.saturating_mul(times.count as i64)));
        typical.is_some_and(|typical| rank.gpus.iter().any(|gpu| typical < gpu.busy.total / 2))
    };
    let ahead = "Step times are the host's, and the GPU was busy for longer: see --section phases.";
    let disturbed = "No step fits in a recorded window, so step times may include starting or stopping the recording.";
    let mut table = Table::of(&rows)
        .column("", "process", Unit::Name, |rank| owners.process(rank.place))
        .process(|rank| owners.get(rank.place))
        .column("name", "", Unit::Text, |rank| &*owners.get(rank.place).name)
        .column("gpus", "", Unit::Count, |rank| rank.gpus.len())
        .column("gpu_ns", "GPU busy", Unit::Time, |rank| rank.sum(|gpu| gpu.busy.total))
        .column("gpu_seconds", "", Unit::Number, |rank| rank.sum(|gpu| gpu.busy.total) as f64 / 1e9)
        .column("compute_ns", "compute", Unit::Time, |rank| rank.sum(|gpu| gpu.compute.total))
        .column("idle_ns", "idle", Unit::Time, |rank| rank.sum(Gpu::idle))
        .column("step_name", "", Unit::Text, |rank| rank.step.map(|(name, _)| name))
        .column("steps", "steps", Unit::Count, |rank| rank.step.map(|(_, times)| times.count))
        .column("mean_step_ns", "", Unit::Time, |rank| rank.step.and_then(|(_, times)| times.mean()))
        .column("median_step_ns", "median step", Unit::Time, |rank| rank.step.and_then(|(_, times)| times.median()))
        .column("max_step_ns", "slowest", Unit::Time, |rank| rank.step.map(|(_, times)| times.max))
        .column("collectives", "collectives", Unit::Count, |rank| rank.part.map(|part| part.matched))
        .column("came_last", "came last", Unit::Count, |rank| rank.part.map(|part| part.last))
        .column("waited_ns", "waited", Unit::Time, |rank| rank.part.map(|part| part.waited))
        .column("waited_for_ns", "others waited", Unit::Time, |rank| rank.part.map(|part| part.delayed))
        .column("worst_collective", "", Unit::Text, |rank| Some(rank.part?.worst.1?.describe(&usage.vocabulary)))
        .column("communicators", "", Unit::Count, |rank| traffic(rank).map(|traffic| traffic.communicators.len()))
        .column("collective_bytes", "messages", Unit::Bytes, |rank| traffic(rank)?.bytes)
        .column("last_collective", "", Unit::Text, |rank| Some(traffic(rank)?.last?.describe(&usage.vocabulary)))
        .notes(verdict.into_iter().chain(waits.notes.iter().cloned()).chain(steps.durations.note()))
        .notes(rows.iter().any(is_ahead).then(|| ahead.into()))
        .notes(steps.is_disturbed.then(|| disturbed.into()))
        .preview_by(|rank| Reverse(rank.part.map(|part| part.delayed)))
        .bars(&["gpu_ns", "idle_ns"]);
    if rows.len() > 1 {
        table = table.bars(&["median_step_ns"]).bars(&["waited_for_ns"]);
    }
    table.or_say("The trace has no process.")
}
