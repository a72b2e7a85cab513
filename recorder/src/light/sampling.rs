//! Which operations are timed, and what the others are taken to last.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use cuflow_format::Interval;
use cuflow_meaning::{Name, is_communication};

use super::functions::Shape;
use super::pairs::PAIR_ERROR;
use crate::os::isolation::lock;

/// What a pair of events costs the program, in nanoseconds.
const PAIR_COST: i64 = 8_000;
/// An operation is timed in proportion to its length, so that the pairs cost at most this share of it.
const BUDGET_ONE_IN: i64 = 200;
const EARNED_IN: i64 = PAIR_COST * BUDGET_ONE_IN;
/// No stream goes longer with no mark of how far it has got: a timed operation, or a wait for it.
pub const MOST_UNTIMED: u32 = 383;
/// A new shape is timed this often at once, from a budget of its own, which can be saved up to this many pairs.
const FIRST_TURNS: u32 = 3;
const SAVED_PAIRS: i64 = 4096;
/// Among threads that launch at once, a pair can hold all of them up for 150 us. After one that took this long, those that
/// can wait do so for as long as keeps within the budget.
const SLOW_PAIR: i64 = 50_000;
const LONGEST_REST: i64 = 50_000_000;
const LARGE_COPY_BYTES: u64 = 1 << 20;
/// A mean follows about this many of the latest times.
const WINDOW: f64 = 64.0;
/// For an operation of which nothing is known.
const GUESS: i64 = 2_000;

/// A kernel's function.
#[derive(Default)]
pub struct Code {
    /// With whether it communicates. Set once it has been launched.
    pub name: OnceLock<(Vec<u8>, bool)>,
    /// Its latest time, at any shape.
    latest: AtomicI64,
}

pub struct Kind {
    /// Its mean time, or more if it is always timed. For the program's threads, which take no lock for it.
    weight: AtomicI64,
    turns: AtomicU32,
    /// A graph's id.
    pub number: u32,
    pub code: Option<Arc<Code>>,
    pub shape: Shape,
    times: Mutex<Times>,
}

#[derive(Default)]
struct Times {
    count: f64,
    mean: f64,
    variance: f64,
    longest: i64,
}

pub struct Estimate {
    pub duration: i64,
    pub longest: i64,
    /// The standard error of `duration`, with that of the pairs' correction, which no number of samples lessens.
    pub error: i64,
}

impl Kind {
    pub fn new(shape: Shape, number: u32, code: Option<Arc<Code>>) -> Self {
        let kind = Self { shape, number, code, turns: 0.into(), weight: 0.into(), times: Mutex::default() };
        kind.weigh(GUESS);
        kind
    }

    pub fn weight(&self) -> i64 {
        self.weight.load(Relaxed)
    }

    fn weigh(&self, mean: i64) {
        self.weight.store(if self.is_always_timed() { EARNED_IN } else { mean }, Relaxed);
    }

    pub fn add_time(&self, duration: i64) {
        let mut times = lock(&self.times);
        times.count = (times.count + 1.0).min(WINDOW);
        let (weight, change) = (1.0 / times.count, duration as f64 - times.mean);
        times.mean += weight * change;
        times.longest = times.longest.max(duration);
        times.variance = (1.0 - weight) * (times.variance + weight * change * change);
        self.weigh(times.mean as i64);
        self.code.iter().for_each(|code| code.latest.store(duration, Relaxed));
    }

    /// With fewer than two times, it may be off by as much as itself.
    pub fn estimate(&self) -> Estimate {
        let Times { count, mean, variance, longest } = *lock(&self.times);
        let like = self.code.as_ref().map(|code| code.latest.load(Relaxed)).filter(|&latest| latest > 0);
        let duration = if count > 0.0 { mean as i64 } else { like.unwrap_or(GUESS) };
        let error = if count > 1.0 { (variance / (count - 1.0)).sqrt() } else { duration as f64 };
        Estimate { duration, longest, error: error.hypot(PAIR_ERROR as f64) as i64 }
    }

    /// Call after each launch that was chosen, as a function's are until its name is known.
    pub fn learn_name(&self, name_of: impl FnOnce() -> Vec<u8>) {
        let Some(code) = self.code.as_ref().filter(|_| self.weight() == EARNED_IN) else { return };
        code.name.get_or_init(|| {
            let name = name_of();
            let communicates = is_communication(&Name::new(&String::from_utf8_lossy(&name)));
            (name, communicates)
        });
        self.weigh(self.estimate().duration);
    }

    pub fn may_go_untimed(&self) -> bool {
        !self.is_always_timed() && self.turns.load(Relaxed) >= FIRST_TURNS
    }

    fn is_always_timed(&self) -> bool {
        match self.shape {
            Shape::Graph(_) => true,
            Shape::Copy(transfer) => transfer.bytes >= LARGE_COPY_BYTES,
            _ => self.code.as_ref().is_some_and(|code| code.name.get().is_none_or(|&(_, communicates)| communicates)),
        }
    }
}

/// Until when to rest after a pair, during which other threads launched.
pub fn rest_after(pair: Interval) -> Option<i64> {
    (pair.duration() >= SLOW_PAIR).then(|| pair.end + LONGEST_REST.min(pair.duration() * BUDGET_ONE_IN))
}

#[derive(Clone, Copy)]
pub struct Random(u64);

impl Random {
    pub const fn new(seed: u32) -> Self {
        Self((seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    }

    #[inline(always)]
    pub fn chooses(self, weight: i64) -> bool {
        ((self.0 >> 32) as i64 * EARNED_IN) >> 32 < weight
    }
}

/// The budget for the first turns of new kinds.
#[derive(Default)]
pub struct FirstTurns {
    /// As of the collector's last round.
    pub now: i64,
    /// It has been used up to this time.
    spent_until: i64,
}

impl FirstTurns {
    pub fn take(&mut self, kind: &Kind) -> bool {
        let has_turn = kind.turns.load(Relaxed) < FIRST_TURNS && self.spent_until <= self.now;
        if has_turn {
            kind.turns.fetch_add(1, Relaxed);
            self.spent_until = self.spent_until.max(self.now - SAVED_PAIRS * EARNED_IN) + EARNED_IN;
        }
        has_turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    #[test]
    fn longer_operations_are_timed_more_often() {
        let timed = |duration| {
            let (kind, mut random) = (Kind::new(Shape::Memset(1), 0, None), Random::new(1));
            kind.add_time(duration);
            let is_timed = |_: &i32| {
                random.advance();
                random.chooses(kind.weight())
            };
            (0..100_000).filter(is_timed).count()
        };
        assert!((90..160).contains(&timed(2_000)));
        assert!((4_700..5_300).contains(&timed(80_000)));
        assert_eq!(timed(1_600_000), 100_000);
    }

    #[test]
    fn shapes_that_never_repeat_stay_within_the_budget() {
        let mut turns = FirstTurns::default();
        let is_timed = |&at: &i64| {
            turns.now = 10 * SECOND + 10_000 * at;
            turns.take(&Kind::new(Shape::Memset(1), 0, None))
        };
        assert_eq!((0..100_000).filter(is_timed).count() as i64, SAVED_PAIRS + SECOND / BUDGET_ONE_IN / PAIR_COST);
    }
}
