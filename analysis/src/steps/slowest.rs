//! Says why the slowest step was slow, as in
//! `Step 44 took 69.2 ms instead of 28.9 ms; the GPU waited 38.1 ms on loader.py:88`.

use std::cmp::Reverse;

use cuflow_format::Interval;
use cuflow_timeline::{ProcessIndex, Step, View};

use super::contrast::{StepContents, the_gpus};
use super::{MeasuredStep, Spread, StepWork, Work};
use crate::distribution::Distribution;
use crate::gpus::{Pauses, Processes, overlap};
use crate::idle::{BlamedSite, Waits, blamed_sites_within};
use crate::waste::Occurrence;
use crate::words::time;

/// A site is named as the cause if it has this share of the GPU's extra idle time.
const MAIN_CAUSE: f64 = 0.4;
/// A step that is slower by less than this share is not reported.
const NOTABLE: f64 = 0.05;

pub struct SlowStep {
    pub process: ProcessIndex,
    pub time: Interval,
    pub is_outlier: bool,
    /// Its own, and then those of the other ranks that were slow at the time, in order of process.
    pub losses: Vec<Loss>,
    pub headline: String,
    /// How it differs from the median step.
    pub contrast: String,
    /// The host code that the GPU waited on, if that is mainly one site and has a name.
    pub culprit: Option<BlamedSite>,
    /// Whether the time went on the GPU's own work.
    pub is_on_gpu: bool,
    /// The GPU waited on the host, and stacks would have said on which line.
    pub wants_stacks: bool,
}

/// What a step took beyond the median.
#[derive(Clone, Copy)]
pub struct Loss {
    pub process: ProcessIndex,
    pub step: Interval,
    pub excess: i64,
    /// These are sums over its GPUs.
    pub idle: i64,
    pub communication: i64,
}

impl Loss {
    /// The one of [`SlowStep::losses`] whose step overlaps it.
    pub fn holding(losses: &[Self], at: Occurrence) -> Option<&Self> {
        let (own, others) = losses.split_first()?;
        let others = &others[others.partition_point(|it| it.process < at.gpu.process)..];
        let of_process = others.iter().take_while(|it| it.process == at.gpu.process);
        [own].into_iter().chain(of_process).find(|it| it.process == at.gpu.process && it.step.overlaps(at.time))
    }

    fn of(step: MeasuredStep, work: &StepWork) -> Self {
        let excess = step.wall() - step.main_loop.spread.median;
        // With only slow steps selected there are none, and all counts as growth.
        let usual = work.measured_in(step.process).filter(|it| it.is_steady() && !it.is_outlier());
        let growth = |part: fn(Work) -> i64| {
            let median = Distribution::of(usual.clone().map(|it| part(it.work()))).median().unwrap_or(0);
            (part(step.work()) - median).min(excess.saturating_mul(step.main_loop.gpus)).max(0)
        };
        let (idle, communication) = (growth(|it| it.idle), growth(|it| it.communication));
        Self { process: step.process, step: step.step().time, excess, idle, communication }
    }
}

impl SlowStep {
    /// None unless some step is notably slower than the median.
    pub(super) fn of_slowest(work: &StepWork, view: &View) -> Option<Self> {
        let steady = work
            .measured()
            .filter(|it| it.is_steady() && it.wall() as f64 > it.main_loop.spread.median as f64 * (1.0 + NOTABLE));
        let slowest = steady.clone().min_by_key(|it| Reverse(it.wall()))?;
        // Ranks that wait for a late rank are just as slow, but their GPUs are busy in a collective. The late rank's
        // GPU is idle.
        let processes = Processes::of(view);
        let is_peer = |it: &MeasuredStep| {
            // The clocks of different hosts need not agree.
            let is_afar = processes.get(it.process).host != processes.get(slowest.process).host;
            overlap(it.step().time, slowest.step().time) > (slowest.wall() - slowest.main_loop.spread.median) / 2
                || (is_afar && it.step().number == slowest.step().number)
        };
        let peers = steady.filter(|it| slowest.is_outlier() && it.is_outlier() && is_peer(it));
        let slowest = peers.clone().max_by_key(|it| it.work().idle).unwrap_or(slowest);
        let is_rank = |it: &MeasuredStep| processes.get(it.process).rank.is_some();
        let ranks = peers.filter(|it| it.process != slowest.process && is_rank(it) && is_rank(&slowest));
        let losses = Vec::from_iter([slowest].into_iter().chain(ranks).map(|it| Loss::of(it, work)));
        let MeasuredStep { process, main_loop, .. } = slowest;
        let (step, median) = (slowest.step(), main_loop.spread.median);
        let others = main_loop.selected.steady().filter(|other| *other != step);
        let usual = others.min_by_key(|other| other.time.duration().abs_diff(median))?;

        let excess = losses[0].excess;
        let [now, before] = [step, usual].map(|step| {
            let mut contents = StepContents::of(view, process, step);
            let in_table = work.measured_in(process).find(|it| it.step() == step);
            contents.busy = in_table.map_or(contents.busy, |it| it.work().busy);
            contents
        });
        let sites = |step: &Step, contents: &StepContents| {
            blamed_sites_within(view, process, Interval::new(step.time.start, step.time.end.max(contents.any_busy.end)))
        };
        // A little more work on many GPUs at once adds up, but does not make a step much longer.
        let longer = (now.busy - before.busy).min(now.any_busy.total - before.any_busy.total);
        let (is_on_gpu, gpus) = (longer >= excess / 2, now.subject());
        let (cause, culprit) = match now.grown_work(&before, excess) {
            Some(work) if is_on_gpu => (Some(format!("{gpus} spent longer on {work}")), None),
            None if is_on_gpu => (Some(format!("{gpus} worked for {} longer", time(longer))), None),
            _ => waiting(sites(step, &now), &sites(usual, &before).of_one_gpu(), excess),
        };
        let owner = if work.loops.iter().filter(|it| !it.selected.whole.is_empty()).count() > 1 {
            format!(" of {}", processes.label(process))
        } else {
            String::new()
        };
        let has_line = culprit.as_ref().is_some_and(|site| site.file.is_some());
        let wants_stacks = cause.is_some() && !is_on_gpu && !has_line && !processes.get(process).has_stacks();
        let cause = cause.map(|cause| format!("; {cause}")).unwrap_or_default();
        Some(Self {
            process,
            time: step.time,
            is_outlier: slowest.is_outlier(),
            losses,
            headline: format!(
                "Step {}{owner} took {} instead of {}{cause}",
                step.number,
                time(slowest.wall()),
                time(median)
            ),
            contrast: format!("Compared with step {}, a median one, {}", usual.number, now.against(&before, excess)),
            culprit: culprit.filter(|site| !site.is_nameless()),
            wants_stacks,
            is_on_gpu,
        })
    }
}

/// Describes what a GPU waited for longer than usual. Also returns the site, if mainly one is to blame.
fn waiting(now: Waits, usual: &[BlamedSite], excess: i64) -> (Option<String>, Option<BlamedSite>) {
    let total = |sites: &[BlamedSite]| sites.iter().map(|site| site.idle).fold(0, i64::saturating_add);
    let (subject, now) = (the_gpus(now.gpus.round() as usize), now.of_one_gpu());
    let longer = total(&now) - total(usual);
    let usually = |site: &BlamedSite| {
        let is_same = |it: &&BlamedSite| (&it.function, &it.file, it.line) == (&site.function, &site.file, site.line);
        usual.iter().find(is_same).map_or(0, |it| it.idle)
    };
    let most = now.into_iter().map(|site| (site.idle - usually(&site), site)).max_by_key(|(more, _)| *more);
    match most.filter(|_| longer > 0 && longer >= excess / 4) {
        None => (None, None),
        Some((more, site)) if more as f64 >= longer as f64 * MAIN_CAUSE => {
            let on = site.brief();
            let on = on.strip_prefix('(').and_then(|on| on.strip_suffix(')')).unwrap_or(&on);
            (Some(format!("{subject} waited {} on {on}", time(more))), Some(site))
        }
        Some(_) => (Some(format!("{subject} waited {} longer, all over the host's code", time(longer))), None),
    }
}

/// A range that marks a step may leave out the loading of its data. This describes the worst such stall.
pub fn stall_between_steps(work: &StepWork, view: &View) -> Option<String> {
    let stall_of =
        |(process, owner)| {
            let pauses = Pauses::of(owner);
            let gaps = work.measured_in(process).filter(|it| !it.is_warm_up()).filter_map(|it| Some((it, it.gap()?)));
            let gaps = gaps.filter(|(_, gap)| !pauses.overlaps(*gap));
            let usual = Spread::of(gaps.clone().map(|(_, gap)| gap.duration()));
            let (after, gap) = gaps.max_by_key(|(_, gap)| gap.duration())?;
            (gap.duration() > usual.limit && gap.duration() - usual.median > after.main_loop.spread.median / 2)
                .then_some((after, gap, usual.median))
        };
    let (after, gap, usual) =
        view.process_indexes().zip(view.processes()).filter_map(stall_of).max_by_key(|it| it.1.duration())?;
    let (cause, _) = waiting(blamed_sites_within(view, after.process, gap), &[], gap.duration() - usual);
    let cause = cause.map(|cause| format!("; {cause}")).unwrap_or_default();
    let (number, length) = (after.step().number, time(gap.duration()));
    Some(format!("Before step {number}, {length} passed outside any step instead of {}{cause}.", time(usual)))
}
