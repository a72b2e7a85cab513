//! The part of a run that a verdict is about: its steps after warm-up, or all of it if it has no steps.

use cuflow_format::Interval;
use cuflow_timeline::{SelectedSteps, Step, View};

use crate::distribution::Distribution;
use crate::gpus::Pauses;

/// A longer gap than this many median steps is a break in the loop, as for validation.
const BREAK_IN_STEPS: i64 = 5;

/// Of one process.
#[derive(Default)]
pub struct SteadyState {
    /// In order. Empty if the process has no whole step in the view.
    pub steps: Vec<SteadyStep>,
    /// The breaks between them, in which recording was on.
    pub breaks: Vec<Interval>,
    /// In order: the steps, joined with the gaps between them that are no breaks.
    runs: Vec<Interval>,
}

#[derive(Clone, Copy)]
pub struct SteadyStep {
    /// Among all steps of its process.
    pub index: usize,
    pub time: Interval,
    /// The time since the step before. None for the first, and after a break.
    pub gap: Option<i64>,
    /// A steady step comes before it, selected or not, with no break between them.
    pub follows: bool,
}

/// The latest answer of one [`SteadyState`], and the times for which it holds.
#[derive(Default)]
pub struct Cursor {
    times: std::ops::Range<i64>,
    is_steady: bool,
}

impl SteadyState {
    /// For each process. If some have steps and GPU work, nothing of the others is steady.
    pub(crate) fn of(view: &View, pauses: &[Pauses]) -> Vec<Self> {
        let mut all = Vec::from_iter(view.steps().iter().zip(pauses).map(|(steps, pauses)| Self::new(steps, pauses)));
        if !all.iter().zip(view.quick_counts()).any(|(state, counts)| state.has_steps() && counts.gpu_work() > 0) {
            all.fill_with(|| Self { runs: vec![Interval::new(i64::MIN, i64::MAX)], ..Self::default() });
        }
        all
    }

    fn new(selected: &SelectedSteps, pauses: &Pauses) -> Self {
        let all = &selected.steps.all;
        let is_steady = |&index: &usize| index >= selected.steps.warm_up && !all[index].is_distorted;
        // Someone who selects only warm-up wants it judged.
        let has_steady = selected.whole.clone().any(|index| is_steady(&index));
        let indexes = selected.whole.clone().filter(|index| !has_steady || is_steady(index));
        let median = Distribution::of(indexes.clone().map(|index| all[index].time.duration())).median().unwrap_or(0);
        let gaps = indexes.clone().skip(1).map(|index| all[index].time.start - all[index - 1].time.end);
        let usual_gap = Distribution::of(gaps.map(|gap| gap.max(0))).median().unwrap_or(0);
        let mut state = Self::default();
        for (index, &Step { time, .. }) in indexes.map(|index| (index, &all[index])) {
            let is_next = state.steps.last().is_some_and(|last| last.index + 1 == index);
            let before = index.checked_sub(1).filter(|before| is_next || is_steady(before));
            let gap = before.map(|it| Interval::new(all[it].time.end, time.start)).filter(|&gap| !pauses.overlaps(gap));
            let is_break = |gap: &Interval| gap.duration() > (median + usual_gap).saturating_mul(BREAK_IN_STEPS);
            state.breaks.extend(gap.filter(|gap| is_next && is_break(gap)));
            let follows = gap.is_some_and(|gap| !is_break(&gap));
            // The time before a selection is no part of it.
            let gap = gap.filter(|_| follows && is_next);
            match state.runs.last_mut().filter(|_| gap.is_some()) {
                Some(run) => run.end = time.end,
                None => state.runs.push(time),
            }
            state.steps.push(SteadyStep { index, time, gap: gap.map(|gap| gap.duration()), follows });
        }
        state
    }

    /// For each step, the time since the one before. Where that is not known, it is the median of the others,
    /// so that a stall counts once.
    pub fn gaps(&self) -> impl Iterator<Item = i64> {
        let usual = Distribution::of(self.steps.iter().filter_map(|step| step.gap)).median().unwrap_or(0);
        self.steps.iter().map(move |step| step.gap.unwrap_or(usual))
    }

    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Whether anything of the process is judged.
    pub fn is_judged(&self) -> bool {
        !self.runs.is_empty()
    }

    /// Whether the middle of `time` is steady.
    #[inline]
    pub fn holds(&self, time: Interval) -> bool {
        self.holds_next(time, &mut Cursor::default())
    }

    /// The same, for times that come nearly in order.
    #[inline]
    pub fn holds_next(&self, time: Interval, cursor: &mut Cursor) -> bool {
        let middle = time.start.midpoint(time.end);
        if !cursor.times.contains(&middle) {
            *cursor = self.cursor_at(middle);
        }
        cursor.is_steady
    }

    fn cursor_at(&self, moment: i64) -> Cursor {
        let (before, rest) = self.runs.split_at(self.runs.partition_point(|run| run.end <= moment));
        match rest.first() {
            Some(run) if run.start <= moment => Cursor { times: run.start..run.end, is_steady: true },
            next => {
                let times = before.last().map_or(i64::MIN, |run| run.end)..next.map_or(i64::MAX, |run| run.start);
                Cursor { times, is_steady: false }
            }
        }
    }
}
