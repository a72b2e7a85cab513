//! Chooses which steps of a long trace stand for all of them.
//!
//! A few slow steps, as for a checkpoint, can hold much of the time, and an even spread would miss them or give them far
//! too much weight. So they are sampled apart from the ordinary ones, by their share of the time.

use std::ops::Range;

use crate::steps::Spread;

const MOST_SLOW_STEPS: usize = 16;
/// Slow steps get no sample of their own if they add less than one part in this many to the time.
const NEGLIGIBLE: i128 = 100;

/// Neighbouring steps.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub indexes: Range<usize>,
    /// How many times its own time it stands for.
    pub weight: f64,
    pub is_slow: bool,
}

/// About `budget` ordinary steps in groups of `length`, and some slow ones. A step with no time is never chosen.
pub fn choose(times: &[i64], length: usize, budget: usize) -> Vec<Run> {
    let all = (0..times.len()).filter(|&index| times[index] > 0);
    let Spread { median, limit, .. } = Spread::of(all.clone().map(|index| times[index]));
    let (mut slow, ordinary): (Vec<_>, Vec<_>) = all.partition(|&index| times[index] > limit);
    let mut runs = spread_evenly(times, &ordinary, length, budget);
    let excess = total(times, &slow) - i128::from(median) * slow.len() as i128;
    if excess * NEGLIGIBLE > total(times, &ordinary) {
        slow.sort_by_key(|&index| times[index]);
        runs.extend(spread_by_time(times, &slow, budget.clamp(2, MOST_SLOW_STEPS)));
    }
    runs
}

fn total(times: &[i64], indexes: &[usize]) -> i128 {
    indexes.iter().map(|&index| i128::from(times[index])).sum()
}

fn spread_evenly(times: &[i64], indexes: &[usize], length: usize, budget: usize) -> Vec<Run> {
    // By time, so that a part of the run that differs is met wherever it lies.
    let mut groups = Vec::from_iter(indexes.chunks(length));
    groups.sort_by_cached_key(|group| total(times, group) / group.len() as i128);
    let wanted = (budget / length).max(1).min(groups.len());
    let chosen = (0..wanted).map(|at| groups[(2 * at + 1) * groups.len() / (2 * wanted)]);
    let weight = total(times, indexes) as f64 / chosen.clone().map(|group| total(times, group)).sum::<i128>() as f64;
    let runs = chosen.flat_map(|group| group.chunk_by(|a, b| a + 1 == *b));
    runs.map(|run| Run { indexes: run[0]..run[0] + run.len(), weight, is_slow: false }).collect()
}

/// Cuts `sorted` into groups of about equal time, and takes the middle step of each. Steps of like length are likely
/// to have one cause.
fn spread_by_time(times: &[i64], sorted: &[usize], wanted: usize) -> Vec<Run> {
    // How many of the longest it takes to hold one part in `parts` of the time.
    let longest = |indexes: &[usize], parts: usize| {
        let (share, mut sum) = (total(times, indexes) / parts as i128, 0);
        indexes.iter().rev().take_while(|&&index| (sum < share, sum += i128::from(times[index])).0).count().max(1)
    };
    let (mut runs, mut rest) = (Vec::new(), sorted);
    while !rest.is_empty() {
        let group;
        (rest, group) = rest.split_at(rest.len() - longest(rest, wanted - runs.len()));
        let middle = group[group.len() - longest(group, 2)];
        let weight = total(times, group) as f64 / times[middle] as f64;
        runs.push(Run { indexes: middle..middle + 1, weight, is_slow: true });
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time that the sample gives to the steps whose own is `time`.
    fn time_given(times: &[i64], runs: &[Run], time: i64) -> f64 {
        let of_run = |run: &Run| run.indexes.clone().filter(|&index| times[index] == time).count() as f64 * run.weight;
        runs.iter().map(of_run).sum::<f64>() * time as f64
    }

    #[test]
    fn each_kind_of_step_keeps_its_share_wherever_it_lies() {
        for place in [0, 13, 2500, 4999] {
            let time = |index: usize| match index {
                _ if index == place => 20_000,
                _ if index % 500 == 7 => 900,
                _ if index % 10 == 1 => 25,
                _ if index % 1000 == 2 => 0,
                _ => 10,
            };
            let times = Vec::from_iter((0..5000).map(time));
            let (runs, whole) = (choose(&times, 50, 100), times.iter().sum::<i64>() as f64);
            assert!(runs.iter().map(|run| run.indexes.len()).sum::<usize>() <= 100 + MOST_SLOW_STEPS);
            assert!(runs.iter().all(|run| !times[run.indexes.clone()].contains(&0)));
            for time in [10, 25, 900, 20_000] {
                let own = times.iter().filter(|&&it| it == time).sum::<i64>() as f64;
                assert!((time_given(&times, &runs, time) - own).abs() < 0.01 * whole, "{time} with one at {place}");
            }
        }
    }

    #[test]
    fn a_slow_step_that_adds_next_to_nothing_is_not_read() {
        let times = Vec::from_iter((0..1000).map(|index| if index == 5 { 30 } else { 10 }));
        assert_eq!(choose(&times, 10, 10), [Run { indexes: 501..511, weight: 99.9, is_slow: false }]);
    }
}
