//! How much of the code before a run of launches is the framework's, which a graph replaces, and not the program's own.
//!
//! No call tells them apart, so it goes by the code between the launches. docs/performance.md has the measurements.

use cuflow_format::Interval;

/// A step's main run is its first with one in this many of its launches.
const MAIN_ONE_IN: i64 = 5;
/// Entering its model takes as long as the code between two launches, for each so many of them, and at most this often.
const ENTRY_ONE_IN: i64 = 8;
const MOST_ENTRY: i64 = 6;
/// To clear gradients, and free what a backward pass used, takes one part in this many of a step's code between launches.
const CLEAN_UP_ONE_IN: i64 = 20;
/// The framework's part may be this many times the usual one.
const MOST_TIMES: i64 = 3;

/// Code that a graph replaces, or only may.
#[derive(Clone, Copy)]
pub struct Replaced {
    pub time: Interval,
    pub is_likely: bool,
}

pub struct RunStart {
    /// Since the last launch or wait.
    pub time: Interval,
    /// That, without what is known to be the program's own.
    pub code: Vec<Interval>,
    /// All of it most likely stays.
    pub stays: bool,
    /// Any number that differs between steps.
    pub step: usize,
    pub launches: i64,
    /// The code between those.
    pub dispatch: i64,
}

/// In order. `rest` is the code after the last launch or wait, and `cuts` are where steps begin or end. `each` is the usual
/// code between two launches.
pub fn replaced(
    runs: &[RunStart],
    rest: &[Interval],
    cuts: &[i64],
    each: i64,
    trains: bool,
    is_between_steps: impl Fn(i64) -> bool,
) -> Vec<Replaced> {
    let (mut all, mut left_for_an_end) = (Vec::new(), [0; 2]);
    for step in runs.chunk_by(|a, b| a.step == b.step) {
        let sum = |part: fn(&RunStart) -> i64| step.iter().map(part).fold(0, i64::saturating_add);
        let (launches, dispatch) = (sum(|run| run.launches), sum(|run| run.dispatch));
        let main = step.iter().position(|run| run.launches * MAIN_ONE_IN >= launches);
        for (at, RunStart { time, code, stays, launches, .. }) in step.iter().enumerate() {
            if is_between_steps(time.end) {
                continue;
            }
            let entry = each * (1 + launches / ENTRY_ONE_IN).min(MOST_ENTRY);
            let clean_up = if trains { dispatch / CLEAN_UP_ONE_IN } else { 0 };
            let usual = if main == Some(at) { entry + clean_up } else { each };
            let likely = if *stays { 0 } else { usual };
            let mut left = [likely, usual * MOST_TIMES - likely];
            let within = &cuts[cuts.partition_point(|&cut| cut < time.start)..];
            let within = &within[..within.partition_point(|&cut| cut <= time.end)];
            take(code, Interval::new(*within.last().unwrap_or(&time.start), time.end), &mut left, &mut all);
            // What lies between one step's end and the next one's start belongs to neither.
            if let Some(&end) = within.first().filter(|_| !is_between_steps(time.start)) {
                left_for_an_end = left;
                take(code, Interval::new(time.start, end), &mut left, &mut all);
            }
        }
    }
    // The last step ends as the one before it did.
    take(rest, Interval::new(i64::MIN, i64::MAX), &mut left_for_an_end, &mut all);
    all.sort_by_key(|it| it.time.start);
    all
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
