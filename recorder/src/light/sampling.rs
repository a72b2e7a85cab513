//! Which operations are timed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32};
use std::sync::{Arc, Mutex};

use cuflow_format::{Interval, Memory};

use super::copies::Transfer;
use super::driver::KernelFacts;
use super::family::Family;
use super::functions::Shape;
use super::pairs::{Manner, Measured};
use super::times::{Estimate, Times};
use crate::os::isolation::lock;

/// What a pair of events costs the program, in nanoseconds.
const PAIR_COST: i64 = 8_000;
/// An operation is timed in proportion to its length, so that the pairs cost at most this share of it.
const BUDGET_ONE_IN: i64 = 200;
const EARNED_IN: i64 = PAIR_COST * BUDGET_ONE_IN;
/// A pair with padding may cost as much as this many without.
const PADDED_COST: i64 = 3;
/// No stream goes longer with no mark of how far it has got: a timed operation, or a wait for it.
pub const MOST_UNTIMED: u32 = 383;
/// A new shape is timed this often at once, from a budget of its own, which can be saved up to this many pairs.
const FIRST_TURNS: u32 = 3;
const SAVED_PAIRS: i64 = 4096;
/// Its first times are seldom typical. So more turns follow at random, each this many times less likely than the last.
const RARER_BY: i64 = 4;
/// Among threads that launch at once, a pair can hold all of them up for 150 us. After one that took this long, those that
/// can wait do so for as long as keeps within the budget.
const SLOW_PAIR: i64 = 50_000;
const LONGEST_REST: i64 = 50_000_000;
/// A copy of so much takes about 40 us: over a bus, and within a GPU.
const LARGE_COPY_BYTES: u64 = 1 << 20;
const LARGE_WITHIN_GPU: u64 = 64 << 20;
/// Such copies are timed from a budget of their own, but always if they are this many times as large.
const ALWAYS_TIMED_TIMES: u64 = 16;

/// Until the driver refuses.
pub static CAN_PAD: AtomicBool = AtomicBool::new(true);

pub struct Kind {
    /// Its mean time over its cost, or more if it is always timed. For the program's threads, which take no lock for it.
    weight: AtomicI64,
    turns: AtomicU32,
    /// The budget has once had no first turn for it.
    pub was_passed_over: AtomicBool,
    /// It is long, or its stream was far behind at its latest pair.
    skips_padding: AtomicBool,
    /// A graph's id.
    pub number: u32,
    family: Option<Arc<Family>>,
    pub shape: Shape,
    times: Mutex<Times>,
}

impl Kind {
    pub fn new(shape: Shape, number: u32, family: Option<Arc<Family>>) -> Self {
        let skips_padding = family.as_ref().is_some_and(|family| family.skips_padding.load(Relaxed)).into();
        let (turns, was_passed_over, weight, times) = Default::default();
        let kind = Self { shape, number, family, turns, was_passed_over, skips_padding, weight, times };
        kind.weigh();
        kind
    }

    pub fn weight(&self) -> i64 {
        self.weight.load(Relaxed)
    }

    /// Its weight for a turn from [`Turns`].
    pub fn turn_weight(&self) -> i64 {
        EARNED_IN / RARER_BY.saturating_pow((self.turns.load(Relaxed) + 1).saturating_sub(FIRST_TURNS))
    }

    fn weigh(&self) {
        let weight = if self.is_always_timed() { EARNED_IN } else { self.estimate().duration / self.cost() };
        self.weight.store(weight, Relaxed);
    }

    /// What is usually timed would be held up too often.
    pub fn needs_padding(&self) -> bool {
        CAN_PAD.load(Relaxed)
            && !self.skips_padding.load(Relaxed)
            && self.shape.manner() == Manner::Queues
            && !self.is_usually_timed()
    }

    /// Of timing it, in plain pairs.
    fn cost(&self) -> i64 {
        if self.needs_padding() { PADDED_COST } else { 1 }
    }

    pub fn add_pair(&self, measured: Measured) {
        let mut times = lock(&self.times);
        times.add(measured, self.facts().map_or(0, |facts| facts.parameter_bytes));
        let skips_padding = measured.was_far_behind || !times.may_be_short();
        drop(times);
        self.skips_padding.store(skips_padding, Relaxed);
        if let Some(family) = &self.family {
            family.add(&self.shape, measured.time.duration());
            family.skips_padding.store(skips_padding, Relaxed);
        }
        self.weigh();
    }

    pub fn estimate(&self) -> Estimate {
        let [duration, longest] = self.family.as_deref().unwrap_or(&Family::default()).guess(&self.shape);
        lock(&self.times).estimate(duration, longest)
    }

    pub fn facts(&self) -> Option<&KernelFacts> {
        self.family.as_ref()?.facts.get()
    }

    /// Call after each launch that was chosen, as a function's are until its facts are known.
    pub fn learn_facts(&self, ask: impl FnOnce() -> KernelFacts) {
        let is_due = matches!(self.shape, Shape::Kernel { .. }) && self.weight() == EARNED_IN;
        let Some(family) = self.family.as_ref().filter(|_| is_due) else { return };
        family.facts.get_or_init(ask);
        self.weigh();
    }

    pub fn may_go_untimed(&self) -> bool {
        !self.is_usually_timed() && self.turns.load(Relaxed) >= FIRST_TURNS
    }

    pub fn awaits_first_turns(&self) -> bool {
        self.turns.load(Relaxed) < FIRST_TURNS && !self.is_usually_timed()
    }

    fn is_usually_timed(&self) -> bool {
        self.is_always_timed() || self.times_large() > 0
    }

    /// How many large copies it comes to.
    fn times_large(&self) -> u64 {
        match self.shape {
            Shape::Copy(Transfer { from: Memory::Device, to: Memory::Device, gpus: None, bytes, .. }) => {
                bytes / LARGE_WITHIN_GPU
            }
            Shape::Copy(transfer) => transfer.bytes / LARGE_COPY_BYTES,
            _ => 0,
        }
    }

    fn is_always_timed(&self) -> bool {
        match self.shape {
            Shape::Graph(_) => true,
            // One that holds its thread varies with the host, and is long beside its pair.
            Shape::Copy(Transfer { runs_in_call: true, .. }) => self.times_large() > 0,
            Shape::Copy(_) => self.times_large() >= ALWAYS_TIMED_TIMES,
            Shape::Kernel { .. } => self.facts().is_none_or(|facts| facts.communicates),
            Shape::Memset(_) => false,
        }
    }
}

/// Until when to rest after a pair, during which other threads launched.
pub fn rest_after(pair: Interval) -> Option<i64> {
    (pair.duration() >= SLOW_PAIR).then(|| pair.end + LONGEST_REST.min(pair.duration() * BUDGET_ONE_IN))
}

#[derive(Clone, Copy)]
pub struct Random(u32);

impl Random {
    pub const fn new(seed: u32) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9))
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.0 = self.0.wrapping_mul(0x915f_77f5).wrapping_add(1);
    }

    #[inline(always)]
    pub fn chooses(self, weight: i64) -> bool {
        (i64::from(self.0) * EARNED_IN) >> 32 < weight
    }
}

/// The budgets for the first turns of new kinds and for large copies, on all streams.
#[derive(Default)]
pub struct Turns {
    /// As of the collector's last round.
    now: AtomicI64,
    /// Each has been used up to this time.
    spent_until: AtomicI64,
    spent_on_copies: AtomicI64,
}

impl Turns {
    pub fn earn_until(&self, now: i64) {
        self.now.store(now, Relaxed);
    }

    pub fn take(&self, kind: &Kind, random: Random) -> bool {
        let kept_for_new_kinds = if kind.may_go_untimed() { SAVED_PAIRS / 2 * EARNED_IN } else { 0 };
        let spend = |spent_until: i64| {
            let now = self.now.load(Relaxed);
            let after = spent_until.max(now - SAVED_PAIRS * EARNED_IN) + EARNED_IN * kind.cost();
            (spent_until + kept_for_new_kinds <= now).then_some(after)
        };
        if kind.times_large() > 0 {
            return self.spent_on_copies.fetch_update(Relaxed, Relaxed, spend).is_ok();
        }
        let has_turn =
            random.chooses(kind.turn_weight()) && self.spent_until.fetch_update(Relaxed, Relaxed, spend).is_ok();
        has_turn.then(|| kind.turns.fetch_add(1, Relaxed));
        has_turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    fn pair(duration: i64, was_far_behind: bool) -> Measured {
        Measured { time: Interval::new(0, duration), is_exact: true, was_far_behind, ..Measured::default() }
    }

    #[test]
    fn a_new_shape_is_not_padded_where_its_function_finds_the_gpu_busy() {
        let family = Arc::new(Family::default());
        family.facts.get_or_init(KernelFacts::default);
        let shape = |x| Shape::Kernel { function: 64, grid: [x, 1, 1], block: [1; 3], shared_bytes: 0 };
        for was_far_behind in [true, false] {
            Kind::new(shape(1), 0, Some(family.clone())).add_pair(pair(2_000, was_far_behind));
            assert_eq!(Kind::new(shape(2), 0, Some(family.clone())).needs_padding(), !was_far_behind);
        }
    }

    #[test]
    fn longer_operations_are_timed_more_often() {
        let timed = |duration| {
            let (kind, mut random) = (Kind::new(Shape::Memset(1), 0, None), Random::new(1));
            kind.add_pair(pair(duration, true));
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

    /// At which of its launches a new kind gets a turn.
    fn turns_of_new_kind(turns: &Turns, seed: u32) -> Vec<i32> {
        let (kind, mut random) = (Kind::new(Shape::Memset(1), 0, None), Random::new(seed));
        let is_timed = |_: &i32| {
            random.advance();
            turns.take(&kind, random)
        };
        (0..4096).filter(is_timed).collect()
    }

    #[test]
    fn a_kind_gets_its_first_turns_at_once_and_then_ever_fewer() {
        let turns = Turns { now: (10 * SECOND).into(), ..Turns::default() };
        for timed in (0..20).map(|seed| turns_of_new_kind(&turns, seed)) {
            assert!(timed.starts_with(&[0, 1, 2]) && (7..=11).contains(&timed.len()), "{timed:?}");
        }
    }

    #[test]
    fn later_turns_leave_half_of_the_budget_to_new_kinds() {
        let turns = Turns { now: (SAVED_PAIRS / 2 * EARNED_IN).into(), ..Turns::default() };
        assert_eq!(turns_of_new_kind(&turns, 1), [0, 1, 2]);
    }

    #[test]
    fn a_flood_of_large_copies_stays_within_a_budget_of_its_own() {
        let turns = Turns { now: (10 * SECOND).into(), ..Turns::default() };
        let (direction, from, to) = (cuflow_format::Direction::HostToDevice, Memory::Pinned, Memory::Device);
        let transfer = |bytes| Transfer { direction, from, to, bytes, gpus: None, runs_in_call: false };
        let [large, huge] = [2 << 20, 16 << 20].map(|bytes| Kind::new(Shape::Copy(transfer(bytes)), 0, None));
        let timed = (0..10_000).filter(|_| turns.take(&large, Random::new(1))).count() as i64;
        assert_eq!((timed - 1, large.weight() < EARNED_IN / 10, huge.weight()), (SAVED_PAIRS, true, EARNED_IN));
        assert!(turns_of_new_kind(&turns, 1).starts_with(&[0, 1, 2]));
        let blocking = Transfer { runs_in_call: true, ..transfer(1 << 20) };
        assert_eq!(Kind::new(Shape::Copy(blocking), 0, None).weight(), EARNED_IN);
    }

    #[test]
    fn shapes_that_never_repeat_stay_within_the_budget() {
        let turns = Turns::default();
        let is_timed = |&at: &i64| {
            turns.earn_until(10 * SECOND + 10_000 * at);
            turns.take(&Kind::new(Shape::Memset(1), 0, None), Random::new(1))
        };
        let pairs = SAVED_PAIRS + SECOND / BUDGET_ONE_IN / PAIR_COST;
        assert_eq!((0..100_000).filter(is_timed).count(), (pairs as usize).div_ceil(PADDED_COST as usize));
    }
}
