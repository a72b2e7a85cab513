//! What an operation that was not timed is taken to last, from the pairs of events around its like.

use std::collections::VecDeque;
use std::ops::Range;

use cuflow_format::Interval;

use super::pairs::Measured;

/// Work that is shorter goes by its exact pairs alone.
const SHORT: i64 = 40_000;
const KEPT_EXACT: usize = 16;
/// A new exact pair leaves this many, however old, to be compared with.
const FEWEST_KEPT: usize = 3;
/// Some pairs are delayed, by up to this and as much again for each KiB of parameters. More are on a slow host.
const DELAYED_BY: Range<i64> = 500..1_200;
const MOST_PARAMETER_BYTES: usize = 4096;
/// Over all pairs, delays come to at most this share of the longest. Beyond that, the work itself varies.
const MEAN_DELAY: f64 = 0.25;
/// Longer work is more likely to vary by that much itself.
const BRIEF: i64 = 12_000;
/// By how much the excess of an exact pair differs between kernels, and what any other pair leaves in doubt.
const EXACT_ERROR: i64 = 150;
const ROUGH_ERROR: i64 = 700;
const SWITCH_ERROR: i64 = 2_000;
/// A mean follows about this many of the latest times, and of those the older fade within about this long.
const WINDOW: f64 = 64.0;
const FADE: f64 = 20e9;
const FORGOTTEN: i64 = 3 * FADE as i64;
/// Work has changed, as with a new batch size, if two times in a row are alike and far from the mean: by this many standard
/// deviations, by one part in this many of it, and by more than a pair is ever delayed.
const FAR_DEVIATIONS: f64 = 4.0;
const FAR_ONE_IN: f64 = 16.0;
const FAR_BY: f64 = 6_000.0;

pub struct Estimate {
    pub duration: i64,
    pub longest: i64,
    /// The standard error of `duration`, with that of the pairs' correction, which no number of samples lessens.
    pub error: i64,
}

/// The exact pairs are also kept apart, since on a shared GPU any other may hold another process's turn.
#[derive(Default)]
pub struct Times {
    all: Mean,
    exact: Mean,
    latest_exact: VecDeque<Interval>,
    /// What the pairs that seem delayed would add to `exact`. The work may really vary so.
    taken_off: f64,
    latest: Measured,
    /// What `all` was before that.
    earlier: Mean,
}

#[derive(Clone, Copy, Default)]
struct Mean {
    count: f64,
    mean: f64,
    variance: f64,
    longest: i64,
    last_added: i64,
}

impl Times {
    pub fn add(&mut self, measured: Measured, parameter_bytes: usize) {
        if self.earlier.has_changed_to([self.latest.time, measured.time]) {
            self.all = Mean { longest: self.all.longest, ..Mean::of([self.latest.time].into_iter()) };
            self.latest_exact.retain(|time| *time == self.latest.time);
        }
        self.keep_if_exact(measured);
        (self.latest, self.earlier) = (measured, self.all);
        self.all.add(measured.time);
        self.average_exact(parameter_bytes);
    }

    /// Also forgets those that are out of date.
    fn keep_if_exact(&mut self, Measured { time, is_exact, .. }: Measured) {
        let has_grown = self.exact.is_short() && time.duration().min(self.latest.time.duration()) >= SHORT;
        let kept = &mut self.latest_exact;
        kept.extend(is_exact.then_some(time));
        let recent = kept.iter().filter(|it| time.start - it.start <= FORGOTTEN).count();
        let count = match is_exact {
            true => recent.clamp(FEWEST_KEPT, KEPT_EXACT),
            false if has_grown => 0,
            false => recent,
        };
        kept.drain(..kept.len().saturating_sub(count));
    }

    /// A pair that seems delayed counts as a usual one. To leave it out would give more weight to any that is longer still.
    fn average_exact(&mut self, parameter_bytes: usize) {
        let kept = &self.latest_exact;
        let mut durations = Vec::from_iter(kept.iter().map(|time| time.duration()));
        durations.sort_unstable();
        let quartile = durations.get(durations.len() / 4).copied().unwrap_or(0);
        let longest_delay = DELAYED_BY.end * (1024 + parameter_bytes.min(MOST_PARAMETER_BYTES) as i64) / 1024;
        let delayed = quartile + DELAYED_BY.start..if quartile < BRIEF { quartile + longest_delay } else { 0 };
        let usual = Mean::of(kept.iter().copied().filter(|time| time.duration() < delayed.start)).mean as i64;
        let corrected = |&time: &Interval| match delayed.contains(&time.duration()) {
            true => Interval::new(time.start, time.start + usual),
            false => time,
        };
        let (as_read, exact) = (Mean::of(kept.iter().copied()).mean, Mean::of(kept.iter().map(corrected)));
        self.taken_off = (as_read - exact.mean).min(longest_delay as f64 * MEAN_DELAY);
        self.exact = Mean { mean: as_read - self.taken_off, ..exact };
    }

    pub fn may_be_short(&self) -> bool {
        self.exact.is_short() || self.latest.time.duration() < SHORT
    }

    /// The guesses are for no times. With fewer than two, it may be off by as much as itself.
    pub fn estimate(&self, guess: i64, longest_guess: i64) -> Estimate {
        let (&Mean { count, mean, variance, longest, .. }, of_pairs) = if self.exact.is_short() {
            (&self.exact, EXACT_ERROR + self.taken_off.abs() as i64)
        } else {
            (&self.all, ROUGH_ERROR)
        };
        let of_pairs = if self.latest.switches_engine { SWITCH_ERROR } else { of_pairs };
        let (duration, longest) = if count > 0.0 { (mean as i64, longest) } else { (guess, longest_guess) };
        let error = if count > 1.0 { (variance / (count - 1.0)).sqrt() } else { duration as f64 };
        Estimate { duration, longest, error: error.hypot(of_pairs as f64) as i64 }
    }
}

impl Mean {
    fn of(times: impl Iterator<Item = Interval>) -> Self {
        let mut mean = Self::default();
        times.for_each(|time| mean.add(time));
        mean
    }

    fn add(&mut self, time: Interval) {
        let (age, duration) = (time.start - std::mem::replace(&mut self.last_added, time.start), time.duration());
        self.count = (self.count / (1.0 + age.max(0) as f64 / FADE).powi(2) + 1.0).min(WINDOW);
        let (weight, change) = (1.0 / self.count, duration as f64 - self.mean);
        self.mean += weight * change;
        self.longest = self.longest.max(duration);
        self.variance = (1.0 - weight) * (self.variance + weight * change * change);
    }

    fn has_changed_to(&self, times: [Interval; 2]) -> bool {
        let far = (FAR_DEVIATIONS * self.variance.sqrt()).max(self.mean / FAR_ONE_IN).max(FAR_BY);
        let [first, second] = times.map(|time| time.duration() as f64 - self.mean);
        self.count >= 2.0 && first.abs().min(second.abs()) > far.max(2.0 * (first - second).abs())
    }

    fn is_short(&self) -> bool {
        self.count > 0.0 && self.mean < SHORT as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(pairs: &[(i64, bool)]) -> Times {
        let mut times = Times::default();
        for &(duration, is_exact) in pairs {
            times.add(Measured { time: Interval::new(0, duration), is_exact, ..Measured::default() }, 0);
        }
        times
    }

    #[test]
    fn a_short_kind_goes_by_its_exact_pairs_and_a_long_one_by_all() {
        let pairs = [(1_000, false), (2_000, true), (2_000, false), (2_200, true)];
        assert_eq!(times(&pairs).estimate(0, 0).duration, 2_100);
        assert_eq!(times(&pairs.map(|(time, is_exact)| (time + 100_000, is_exact))).estimate(0, 0).duration, 101_800);
    }

    fn of_exact(durations: &[i64], parameter_bytes: usize) -> Estimate {
        let mut times = Times::default();
        for time in durations.iter().map(|&duration| Interval::new(0, duration)) {
            times.add(Measured { time, is_exact: true, ..Measured::default() }, parameter_bytes);
        }
        times.estimate(0, 0)
    }

    #[test]
    fn delayed_pairs_count_as_usual_ones_but_other_differences_count() {
        let estimate = |durations: &[i64]| of_exact(durations, 0);
        assert_eq!(estimate(&[2_700, 2_000, 2_100, 2_200]).duration, 2_100);
        assert_eq!(estimate(&[2_800, 2_000, 2_000]).duration, 2_000);
        assert_eq!(estimate(&[2_000, 3_000, 2_000, 2_000]).error, EXACT_ERROR + 250);
        assert_eq!(estimate(&[2_000, 2_200, 2_900, 2_100, 9_600]).duration, 3_600);
        assert_eq!(estimate(&[500, 1_300, 1_300, 1_300]).duration, 1_100);
        assert_eq!(estimate(&[20_000, 20_800]).duration, 20_400);
    }

    #[test]
    fn the_delay_goes_with_the_size_of_the_parameters() {
        let estimate = |bytes| of_exact(&[2_000, 2_000, 4_000, 7_000, 9_000], bytes).duration;
        assert_eq!([16, 1_024, 4_000, 32_000].map(estimate), [4_800, 4_400, 3_400, 3_400]);
    }

    #[test]
    fn work_that_is_often_longer_loses_no_more_than_delays_come_to() {
        assert_eq!(of_exact(&[2_000, 3_000, 2_000, 3_000], 0).duration, 2_200);
        assert_eq!(of_exact(&[2_000, 7_000, 2_000, 7_000], 4_096).duration, 3_000);
    }

    #[test]
    fn a_kind_that_was_long_on_a_shared_gpu_is_soon_short_again() {
        let pairs = [[(2_400_000, true); 64].as_slice(), &[(14_000, true); KEPT_EXACT]].concat();
        assert_eq!(times(&pairs).estimate(0, 0).duration, 14_000);
    }

    #[test]
    fn another_processs_turn_does_not_make_a_short_kind_long() {
        let pairs = [(857_000, false), (2_700, false), (1_700, true), (1_400_000, false), (1_700, true)];
        assert_eq!([1, 2, 3, 4].map(|count| times(&pairs[..count]).may_be_short()), [false, true, true, true]);
        let Estimate { duration, longest, error } = times(&pairs).estimate(0, 0);
        assert_eq!((duration, longest, error), (1_700, 1_700, EXACT_ERROR));
    }

    #[test]
    fn times_of_minutes_ago_give_way_to_one_new_one() {
        let (mut times, start) = (times(&[(4_000, true); 3]), 300_000_000_000);
        times.add(Measured { time: Interval::new(start, start + 2_000), is_exact: true, ..Measured::default() }, 0);
        assert!((2_000..2_040).contains(&times.estimate(0, 0).duration));
    }

    #[test]
    fn a_kind_that_is_timed_once_in_minutes_keeps_its_small_error() {
        let mut times = Times::default();
        for start in (0..9).map(|turn| turn * 2 * FORGOTTEN) {
            times.add(Measured { time: Interval::new(start, start + 2_000), is_exact: true, ..Measured::default() }, 0);
        }
        assert_eq!(times.estimate(0, 0).error, EXACT_ERROR);
    }

    #[test]
    fn exact_times_are_given_up_once_a_kind_has_grown_or_they_are_old() {
        assert_eq!(times(&[(5_000, true), (500_000, false), (500_000, false)]).estimate(0, 0).duration, 335_000);
        let (mut times, start) = (times(&[(5_000, true)]), 300_000_000_000);
        times.add(Measured { time: Interval::new(start, start + 9_000), ..Measured::default() }, 0);
        assert!(times.estimate(0, 0).duration > 8_900);
    }

    #[test]
    fn two_like_times_far_from_the_mean_replace_it() {
        let after = |old: i64, new: &[i64]| {
            let all = [[old - 500, old + 500].repeat(10).as_slice(), new].concat();
            let mut times = Times::default();
            for (start, duration) in (0..).zip(all) {
                let time = Interval::new(start, start + duration);
                times.add(Measured { time, is_exact: true, ..Measured::default() }, 0);
            }
            (times.estimate(0, 0).duration + 500) / 1000
        };
        assert_eq!([after(94_000, &[124_000, 126_000]), after(30_000, &[15_000; 2])], [125, 15]);
        assert_eq!([after(94_000, &[125_000]), after(94_000, &[125_000, 63_000])], [95, 94]);
        assert_eq!([after(94_000, &[105_000, 303_000]), after(94_000, &[98_000; 2])], [104, 94]);
    }

    #[test]
    fn pairs_that_are_not_exact_or_hold_a_switch_leave_more_doubt() {
        let mut times = times(&[(1_700, false); 9]);
        assert_eq!(times.estimate(0, 0).error, ROUGH_ERROR);
        times.add(Measured { switches_engine: true, ..times.latest }, 0);
        assert_eq!(times.estimate(0, 0).error, SWITCH_ERROR);
    }
}
