//! Changes to a program, as new times for the edges of its graph.

use cuflow_meaning::{CallKind, HostWork, KernelClass};
use regex::Regex;

use super::graph::{Edge, Replay};
use super::label::{DelayKind, Label, Labels, Pace, Place, WaitKind, What};
use super::{Model, Outcome};
use crate::idle::stalls::Size;

/// What an asynchronous copy takes to launch, and to start.
const COPY_LAUNCH: i64 = 5_000;

/// What can be made faster or slower.
#[derive(Clone, Debug)]
pub enum Target {
    /// By its readable or mangled name.
    Kernel(Regex),
    Class(KernelClass),
    /// The host's time in a phase, and the GPU work launched in it.
    Phase(Regex),
    /// The host's time in a phase, an operator or a line of code.
    Host(Regex),
    /// A data loader's workers.
    Loader,
}

#[derive(Clone, Debug)]
pub enum Change {
    Scale(Target, f64),
    /// All of them, or those whose call, phase, operator or line matches.
    RemoveSyncs(Option<Regex>),
    CaptureGraph,
    OverlapCopies,
    RemoveStraggler,
    /// The cures of findings. Their phase is the innermost, and their size that of their worst case. What dwarfs that,
    /// as start-up may, is no part of them.
    RemoveSyncsIn(Option<String>),
    RemoveStallsIn(Option<String>, Size),
    RemoveAllocations(Size),
}

/// What a trace cannot settle.
#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    /// Host code gains nothing from the loss of the copies before it.
    ColdCaches,
    /// With no copies, all of it stays in the caches.
    WarmCaches,
    /// A graph leaves the code before its launches, and the long stretches between them.
    OwnCode,
    /// It replaces more of the code before them.
    FrameworkCode,
    /// A loader's workers only just keep up.
    LoaderPace,
    /// The loop goes on for so long that the batches which they had ready at its start do not count.
    LoaderStock,
    /// Every wait between streams that the trace does not rule out is there, and each guessed wait is host code.
    HiddenWaits,
    /// Each pause that may be a wait for another thread is all waiting.
    Sleeps,
}

#[derive(Clone, Default)]
pub struct Scenario {
    pub changes: Vec<Change>,
    /// Without the tracer's own cost.
    pub is_untraced: bool,
    /// Each delay is the usual one of its kind, and unexplained ones are left out.
    pub has_usual_delays: bool,
    /// It is taken to be so.
    pub doubt: Option<Doubt>,
    /// The path and the overlap are wanted.
    pub has_details: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Times(f64),
    AtMost(i64),
    Remove,
    /// For an edge that is normally left out.
    Include,
}

/// All effects on the edges of one label.
#[derive(Clone, Copy, PartialEq)]
struct Effects {
    factor: f64,
    most: i64,
    is_left_out: bool,
}

/// Which scopes, with those around them, match a pattern.
struct Matches<'a> {
    labels: &'a Labels,
    pattern: Option<&'a Regex>,
    scopes: Vec<bool>,
}

impl<'a> Matches<'a> {
    fn new(labels: &'a Labels, pattern: Option<&'a Regex>) -> Self {
        let mut scopes = Vec::new();
        for (scope, pattern) in labels.scopes().iter().filter_map(|scope| Some((scope, pattern?))) {
            let is_inside = scope.parent.is_some_and(|parent| scopes[parent.index()]);
            scopes.push(is_inside || pattern.is_match(labels.strings.text(scope.name)));
        }
        Self { labels, pattern, scopes }
    }

    fn text(&self, text: &str) -> bool {
        self.pattern.is_none_or(|pattern| pattern.is_match(text))
    }

    fn phase(&self, place: Place) -> bool {
        place.phase.is_some_and(|phase| self.scopes.get(phase.index()) == Some(&true))
    }

    fn place(&self, place: Place) -> bool {
        self.phase(place)
            || place.code.is_some_and(|code| self.scopes.get(code.index()) == Some(&true))
            || place.operator.is_some_and(|operator| self.text(self.labels.strings.text(operator)))
    }
}

impl Change {
    fn pattern(&self) -> Option<&Regex> {
        match self {
            Self::Scale(Target::Kernel(it) | Target::Phase(it) | Target::Host(it), _) => Some(it),
            Self::RemoveSyncs(pattern) => pattern.as_ref(),
            _ => None,
        }
    }

    /// Also returns whether this is the thing that the change is about, and not a side effect.
    fn effect(
        &self,
        Label { what, place }: Label,
        model: &Model,
        matches: &Matches,
        doubt: Option<Doubt>,
    ) -> Option<(Effect, bool)> {
        use {Effect::*, What::*};
        let what = match what {
            Delay(DelayKind::PossibleLoader | DelayKind::NoStock) => Loader,
            Delay(DelayKind::PossibleCode) => Host(Pace::Plain),
            _ => what,
        };
        // A free does its own work once it has waited.
        let is_host = matches!(what, Host(_) | Call { .. } | Wait { kind: WaitKind::Free, .. } | Loader);
        let labels = &model.labels;
        let is_in = |phase: &Option<String>| labels.phase_name(place) == phase.as_deref();
        let loads_or_saves = || {
            matches!(labels.phase_name(place).and_then(HostWork::of), Some(HostWork::LoadingData | HostWork::Saving))
        };
        let main = |effect| Some((effect, true));
        match (self, what) {
            (Self::Scale(target, factor), _) => {
                let is_target = match (target, what) {
                    (Target::Kernel(_), Kernel(index)) => {
                        let (name, raw) = &labels.kernels[index as usize];
                        [&name.short, &name.full, raw].into_iter().any(|name| matches.text(name))
                    }
                    (Target::Class(class), Kernel(index)) => {
                        KernelClass::of(&labels.kernels[index as usize].0) == *class
                    }
                    (Target::Class(class), Copy { .. } | OverlappedCopy(_)) => *class == KernelClass::Copy,
                    (Target::Phase(_), _) => {
                        (is_host || matches!(what, Kernel(_) | Copy { .. })) && matches.phase(place)
                    }
                    (Target::Host(_), _) => is_host && matches.place(place),
                    (Target::Loader, _) => what == Loader,
                    _ => false,
                };
                is_target.then_some((Times(*factor), true))
            }
            (Self::RemoveSyncs(_) | Self::RemoveSyncsIn(_), Wait { name, .. } | Call { name, .. }) => {
                let name = labels.strings.text(name);
                let effect = match what {
                    Wait { kind: WaitKind::Sync | WaitKind::SyncAfterCopy, .. } => (Remove, true),
                    Call { pace: Pace::Plain, .. } if CallKind::of(name).is_sync() => (Times(0.0), false),
                    _ => return None,
                };
                Some(effect).filter(|_| match self {
                    // Findings know a wait by its own thread's phase.
                    Self::RemoveSyncsIn(phase) if place.is_phase_borrowed => phase.is_none(),
                    Self::RemoveSyncsIn(phase) => is_in(phase),
                    _ => matches.text(name) || matches.place(place),
                })
            }
            (
                Self::RemoveStallsIn(phase, worst),
                Host(Pace::Stall(size) | Pace::DispatchStall(size))
                | Call { pace: Pace::Stall(size) | Pace::DispatchStall(size), .. },
            ) => main(Times(0.0)).filter(|_| is_in(phase) && !size.dwarfs(*worst)),
            (Self::RemoveStallsIn(phase, _), Loader) => main(Times(0.0)).filter(|_| is_in(phase)),
            (Self::RemoveAllocations(_), Wait { kind: WaitKind::Free, .. }) => main(Remove),
            (Self::RemoveAllocations(worst), Call { pace: Pace::SlowAllocation(size), .. }) if size.dwarfs(*worst) => {
                None
            }
            (Self::RemoveAllocations(_), Call { name, .. }) => {
                main(Times(0.0)).filter(|_| CallKind::of(labels.strings.text(name)) == CallKind::Allocation)
            }
            (Self::CaptureGraph, Host(pace) | Call { pace, .. }) => match pace {
                Pace::DoubtfulDispatch | Pace::DispatchStall(_)
                    if doubt == Some(Doubt::OwnCode) || loads_or_saves() =>
                {
                    None
                }
                Pace::Dispatch | Pace::DoubtfulDispatch | Pace::DispatchStall(_) => main(Times(0.0)),
                _ if place.may_be_dispatch && doubt == Some(Doubt::FrameworkCode) && !loads_or_saves() => {
                    Some((Times(0.0), false))
                }
                _ => None,
            },
            (Self::CaptureGraph, Delay(DelayKind::Gap(Some(captured)))) => Some((AtMost(captured.into()), false)),
            (Self::CaptureGraph, Wait { kind: WaitKind::FullQueue, .. }) => Some((Remove, false)),
            (Self::OverlapCopies, Copy { is_large: true, .. }) => main(Times(0.0)),
            (Self::OverlapCopies, OverlappedCopy(_)) => Some((Include, false)),
            (Self::OverlapCopies, Wait { kind: WaitKind::LargeCopy | WaitKind::SyncAfterCopy, .. }) => {
                Some((Remove, false))
            }
            (Self::OverlapCopies, Call { pace: Pace::Copying, .. } | Delay(DelayKind::CopyLaunch)) => {
                Some((AtMost(COPY_LAUNCH), false))
            }
            (Self::RemoveStraggler, Arrival(process)) => {
                main(Remove).filter(|_| model.straggler.is_some_and(|it| it.process == process))
            }
            (Self::RemoveStraggler, Delay(DelayKind::StragglersRest)) => Some((Include, false)),
            _ => None,
        }
    }
}

/// All that a replay depends on. Scenarios often come to the same.
#[derive(PartialEq)]
struct Timing {
    by_label: Vec<Effects>,
    has_usual_delays: bool,
    is_untraced: bool,
    caches: Caches,
}

/// How warm host code finds them.
#[derive(PartialEq)]
enum Caches {
    AsRecorded,
    Likely,
    Warmest,
}

impl Timing {
    fn removes_waits(&self, labels: &Labels) -> bool {
        let mut all = labels.all().iter().zip(&self.by_label);
        all.any(|(label, effects)| effects.is_left_out && matches!(label.what, What::Wait { .. }))
    }

    #[inline]
    fn of_edge(&self, edge: &Edge) -> Option<i64> {
        let Effects { factor, most, is_left_out } = self.by_label[edge.label.index()];
        let time = if self.has_usual_delays { edge.usual } else { edge.time };
        let time = time.saturating_sub(if self.is_untraced { edge.tracer.into() } else { 0 });
        let time = time.saturating_sub(match self.caches {
            Caches::AsRecorded => 0,
            Caches::Likely => edge.cold.likely.into(),
            Caches::Warmest => edge.cold.most.into(),
        });
        (!is_left_out).then(|| if factor == 1.0 { time } else { (time as f64 * factor).round() as i64 }.min(most))
    }
}

impl Model {
    pub(super) fn replay_unchanged(&self) -> Replay {
        let timing = self.timing(&Scenario::default()).0;
        self.graph.replay(|edge| timing.of_edge(edge))
    }

    fn replay_as_a_loop(&self, timing: &Timing) -> Replay {
        let mut replay = self.graph.replay(|edge| timing.of_edge(edge));
        if timing.removes_waits(&self.labels) {
            self.start_with_a_queue(&mut replay.times);
        }
        let at_rest = |edge: &Edge| match self.labels.all()[edge.label.index()].what {
            What::Delay(DelayKind::NoHeadStart) => Some(0),
            What::Call { .. } => timing.of_edge(&Edge { time: edge.usual, ..*edge }),
            _ => timing.of_edge(edge),
        };
        let from_rest = || self.graph.replay(at_rest);
        let mut replay = self.keep_to_the_host(replay, from_rest);
        self.keep_to_the_gpu(&mut replay.times);
        replay
    }

    /// Each is summed over its steps. Neighbours that come to the same share a replay.
    pub(super) fn outcomes(&self, scenarios: &[Scenario]) -> Vec<Outcome> {
        let mut latest = self.timing(&Scenario::default()).0;
        let mut replay = self.graph.replay(|edge| latest.of_edge(edge));
        let measured_path = self.path_by_label(&replay, &self.steps);
        let outcome = |scenario| {
            let (timing, matched, is_changed) = self.timing(scenario);
            if timing != latest {
                (replay, latest) = (self.replay_as_a_loop(&timing), timing);
            }
            let changed = measured_path.iter().zip(is_changed).filter(|it| it.1).map(|it| *it.0);
            Outcome { changed_path: changed.fold(0, i64::saturating_add), matched, ..self.outcome(scenario, &replay) }
        };
        scenarios.iter().map(outcome).collect()
    }

    /// Also returns whether each change found anything to change, and whether each label was changed.
    fn timing(&self, scenario: &Scenario) -> (Timing, Vec<bool>, Vec<bool>) {
        let unchanged = |label: &Label| {
            let is_left_out = match label.what {
                What::OverlappedCopy(_) | What::Delay(DelayKind::NoHeadStart | DelayKind::StragglersRest) => true,
                What::Delay(DelayKind::PossibleSleep) => scenario.doubt != Some(Doubt::Sleeps),
                What::Delay(DelayKind::Possible | DelayKind::PossibleCode) => {
                    scenario.doubt != Some(Doubt::HiddenWaits)
                }
                What::Delay(DelayKind::PossibleLoader) => scenario.doubt != Some(Doubt::LoaderPace),
                What::Delay(DelayKind::NoStock) => scenario.doubt != Some(Doubt::LoaderStock),
                _ => false,
            };
            let takes_no_time = label.what == What::Inspection && scenario.is_untraced
                || label.place.may_sleep && scenario.doubt == Some(Doubt::Sleeps);
            let factor = if takes_no_time { 0.0 } else { 1.0 };
            Effects { factor, most: i64::MAX, is_left_out }
        };
        let mut all = Vec::from_iter(self.labels.all().iter().map(unchanged));
        let apply = |change: &Change| {
            let (matches, mut is_matched) = (Matches::new(&self.labels, change.pattern()), false);
            for (at, (&label, effects)) in self.labels.all().iter().zip(&mut all).enumerate() {
                let Some((effect, is_main)) = change.effect(label, self, &matches, scenario.doubt) else { continue };
                is_matched |= is_main && self.is_measured(at);
                match effect {
                    Effect::Times(factor) => effects.factor *= factor,
                    Effect::AtMost(most) => effects.most = effects.most.min(most),
                    Effect::Remove | Effect::Include => effects.is_left_out = effect == Effect::Remove,
                }
            }
            is_matched
        };
        let matched = scenario.changes.iter().map(apply).collect();
        let caches = match scenario.doubt {
            _ if !scenario.changes.iter().any(|it| matches!(it, Change::OverlapCopies)) => Caches::AsRecorded,
            Some(Doubt::ColdCaches) => Caches::AsRecorded,
            Some(Doubt::WarmCaches) => Caches::Warmest,
            _ => Caches::Likely,
        };
        let is_changed = |(label, effects): (_, &Effects)| *effects != unchanged(label);
        let is_changed = self.labels.all().iter().zip(&all).map(is_changed).collect();
        let Scenario { has_usual_delays, is_untraced, .. } = *scenario;
        (Timing { by_label: all, has_usual_delays, is_untraced, caches }, matched, is_changed)
    }

    fn outcome(&self, scenario: &Scenario, replay: &Replay) -> Outcome {
        // The straggler is taken to keep up with the others, so their steps stand for its own.
        let removes_straggler = scenario.changes.iter().any(|change| matches!(change, Change::RemoveStraggler));
        let straggler = self
            .straggler
            .map(|it| it.process)
            .filter(|&it| removes_straggler && self.steps.iter().any(|step| step.process != it));
        let steps = self.steps.iter().filter(|step| Some(step.process) != straggler).cycle().take(self.steps.len());
        let sum = |times: &mut dyn Iterator<Item = i64>| times.fold(0, i64::saturating_add);
        let mut outcome = Outcome {
            step: sum(&mut steps.clone().map(|step| step.duration(&replay.times))),
            between_steps: sum(&mut steps.clone().map(|step| step.gap(&replay.times))),
            gaps: steps.clone().filter(|step| step.before.is_some()).count() as f64,
            ..Outcome::default()
        };
        if scenario.has_details {
            let path = self.path_by_label(replay, &Vec::from_iter(steps.copied()));
            for (label, time) in path.into_iter().enumerate().filter(|it| it.1 > 0) {
                let sum = outcome.path.entry(self.labels.part(label)).or_default();
                *sum = sum.saturating_add(time);
            }
            outcome.overlap = self.overlap(replay);
        }
        outcome
    }

    /// Of the measured steps' kernels, with each other and with those of the step before.
    fn overlap(&self, Replay { times, .. }: &Replay) -> i64 {
        let of_gpu = |(&(process, _), kernels): (&(_, u32), &Vec<u32>)| {
            let own = self.steps.iter().find(|step| step.process == process).or(self.steps.first());
            let since = own.map_or(i64::MAX, |step| self.graph.time(step.start));
            let kernel =
                |it: usize| (times[it], times[it + 1], self.graph.lanes[it].stream, self.graph.times[it] >= since);
            let mut all = Vec::from_iter(kernels.iter().map(|&it| kernel(it as usize)));
            all.sort_unstable();
            let (mut busy, mut overlap) = ((i64::MIN, None, false), 0i64);
            for (start, end, stream, is_measured) in all {
                let (busy_until, busy_stream, busy_is_measured) = busy;
                if stream != busy_stream && (is_measured || busy_is_measured) {
                    overlap = overlap.saturating_add(end.min(busy_until).saturating_sub(start).max(0));
                }
                busy = busy.max((end, stream, is_measured));
            }
            overlap
        };
        self.kernels.iter().map(of_gpu).fold(0, i64::saturating_add)
    }
}
