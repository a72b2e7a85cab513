//! How much of the code before a run of launches is the framework's, which a graph replaces, and not the program's own.
//!
//! No call tells them apart, so it goes by the code between the launches. docs/performance.md has the measurements.

use cuflow_format::Interval;

/// Frameworks seldom take longer from one launch to the next.
pub const LONG_DISPATCH: i64 = 100_000;
/// Entering a model takes as long as the code between this many launches.
const ENTRY_LAUNCHES: i64 = 6;
/// A short run is no model. It gets the code of its first launch, and of one more for this many.
const ENTRY_ONE_IN: i64 = 8;
/// To clear gradients, and free what a backward pass used, takes one part in this many of a step's code between launches.
const CLEAN_UP_ONE_IN: i64 = 25;
/// The framework's part may be this many times the likely one.
const MOST_TIMES: i64 = 3;

/// Code that a graph replaces, or only may.
#[derive(Clone, Copy)]
pub struct Replaced {
    pub time: Interval,
    pub is_likely: bool,
}

struct RunStart {
    /// Since the last launch or wait.
    time: Interval,
    /// That, without what is known to be the program's own.
    code: Vec<Interval>,
    launches: i64,
    begins_a_step: bool,
}

#[derive(Default)]
pub struct RunStarts {
    all: Vec<RunStart>,
    /// The code between the launches of all runs, and how many times there was some.
    dispatch: i64,
    gaps: i64,
}

impl RunStarts {
    pub fn add(&mut self, time: Interval, code: Vec<Interval>, begins_a_step: bool) {
        self.all.push(RunStart { time, code, launches: 1, begins_a_step });
    }

    /// The last run goes on, after this much `code`.
    pub fn add_launch(&mut self, code: i64) {
        self.all.last_mut().into_iter().for_each(|run| run.launches += 1);
        (self.dispatch, self.gaps) = (self.dispatch.saturating_add(code.max(0)), self.gaps + 1);
    }

    /// In order. `rest` is the code after the last launch or wait, and `cuts` are where steps begin or end.
    /// With no backward pass, there are no `training_steps`.
    pub fn replaced(&self, rest: &[Interval], cuts: &[i64], training_steps: usize, is_compiled: bool) -> Vec<Replaced> {
        let clean_up = if training_steps > 0 { self.dispatch / training_steps as i64 / CLEAN_UP_ONE_IN } else { 0 };
        let (mut all, mut left_for_an_end) = (Vec::new(), [0; 2]);
        for RunStart { time, code, launches, begins_a_step } in &self.all {
            // A step of one launch has no code to go by.
            let each = self.dispatch.checked_div(self.gaps).unwrap_or(if *begins_a_step { LONG_DISPATCH } else { 0 });
            let entry = each.saturating_mul((1 + launches / ENTRY_ONE_IN).min(ENTRY_LAUNCHES));
            let usual = entry.saturating_add(if *begins_a_step { clean_up } else { 0 });
            // torch.compile's own graphs, which its users will ask for, leave its guards and all that is around them.
            let likely = if is_compiled { 0 } else { usual };
            let mut left = [likely, usual.saturating_mul(MOST_TIMES) - likely];
            let within = &cuts[cuts.partition_point(|&cut| cut < time.start)..];
            let within = &within[..within.partition_point(|&cut| cut <= time.end)];
            take(code, Interval::new(*within.last().unwrap_or(&time.start), time.end), &mut left, &mut all);
            // What lies between one step's end and the next one's start belongs to neither.
            if let Some(&end) = within.first() {
                left_for_an_end = left;
                take(code, Interval::new(time.start, end), &mut left, &mut all);
            }
        }
        // The last step ends as the one before it did.
        take(rest, Interval::new(i64::MIN, i64::MAX), &mut left_for_an_end, &mut all);
        all.sort_by_key(|it| it.time.start);
        all
    }
}

/// From the end of the `code` that lies `within`: first what is `left` of the likely time, and then of the possible.
fn take(code: &[Interval], within: Interval, left: &mut [i64; 2], all: &mut Vec<Replaced>) {
    for mut part in code.iter().rev().map(|part| part.clip(within)) {
        for (left, is_likely) in left.iter_mut().zip([true, false]) {
            let length = part.duration().clamp(0, *left);
            let time = Interval::new(part.end - length, part.end);
            all.extend((length > 0).then_some(Replaced { time, is_likely }));
            (*left, part.end) = (*left - length, time.start);
        }
    }
}
