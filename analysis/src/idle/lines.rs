//! Charges idle time to lines of host code.
//!
//! A long gap is shared among the samples inside it. A short one seldom holds a sample, so short gaps are summed, and
//! the sum is shared among the samples that fell in any of them. Idle time that no sample or frame covers stays
//! attributed to its range.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::hash::Hash;

use cuflow_format::Interval;
use cuflow_timeline::StackFrame;

use super::blame::{GapBlame, WaitShare, WasteKind};
use super::code::{CodeHistory, Launcher, SiteTime};
use super::sites::{LineId, Site, Sites};
use super::{Activity, Cause};

/// Longer than the time between two samples.
const LONG_GAP: i64 = 15_000_000;
/// From the summed gaps, a sample is charged at most this many times the time that it stands for.
const MOST_PER_SAMPLE: i64 = 3;
/// Limits on memory.
const MAX_CHARGES: usize = 200_000;
const MAX_WASTE_LINES: usize = 4096;

#[derive(Clone, Copy, Default)]
pub struct Charge {
    pub idle: i64,
    /// The idle time that its blocking calls caused, by keeping the host from running ahead of the GPU.
    pub wait_cost: i64,
    pub samples: u64,
}

impl Charge {
    pub fn add(&mut self, other: Self) {
        self.idle = self.idle.saturating_add(other.idle);
        self.wait_cost = self.wait_cost.saturating_add(other.wait_cost);
        self.samples += other.samples;
    }
}

#[derive(Default)]
pub struct LineBlame {
    pub sites: Sites,
    pub by_site: foldhash::HashMap<Site, Charge>,
    /// Adding these to the idle time of each activity leaves the time that is charged to no line.
    pub corrections: foldhash::HashMap<Activity, Charge>,
    /// What each line wasted during set-up and warm-up.
    pub warm_up: foldhash::HashMap<LineId, i64>,
    by_waste: foldhash::HashMap<(WasteKind, LineId), i64>,
    /// The remaining fields are for the current process.
    pub(super) code: CodeHistory,
    /// Stalls have a pool of their own, which keeps the many tiny gaps from blurring them.
    pools: [Pool; 2],
    waits: foldhash::HashMap<Activity, Waits>,
    site_times: Vec<SiteTime>,
    /// Calls that make pageable copies, whose samples may be still to come. Each with whether it is steady.
    copies: VecDeque<(Interval, Launcher, bool)>,
}

#[derive(Default)]
struct Pool {
    time: foldhash::HashMap<Activity, i64>,
    weights: foldhash::HashMap<Site, i64>,
}

/// The waits of one call in one phase. Waits that were too short to hold a sample are assumed to be at the same sites
/// as the others.
#[derive(Default)]
struct Waits {
    unseen: Charge,
    samples: foldhash::HashMap<Site, i64>,
}

impl LineBlame {
    /// The lines that caused a kind of waste, each with its share, the largest first.
    pub fn top_lines(&self, kind: WasteKind) -> Vec<(&StackFrame, f64)> {
        let mut lines = Vec::from_iter(self.by_waste.iter().filter(|(key, time)| key.0 == kind && **time > 0));
        lines.sort_by_key(|&(key, time)| (Reverse(*time), key));
        let total: f64 = lines.iter().map(|(_, time)| **time as f64).sum();
        lines.into_iter().map(|(key, &time)| (self.sites.line(key.1), time as f64 / total)).collect()
    }

    /// The activities in `breakdown` follow each other from `start`. Time that is charged to a wait is subtracted from
    /// them.
    #[inline]
    pub(super) fn charge(
        &mut self,
        start: i64,
        breakdown: &mut [(Activity, i64)],
        launcher: Launcher,
        blame: &GapBlame,
    ) {
        let before_queueing = breakdown.iter().filter(|(activity, _)| activity.cause() != Cause::Queued);
        let time = Interval::new(start, start + before_queueing.map(|(_, length)| length).sum::<i64>());
        if let Some(wait_share) = blame.wait_share {
            self.charge_wait(wait_share, blame, breakdown, launcher);
        }
        if !self.code.is_empty() && time.duration() > 0 {
            self.charge_code(time, breakdown, launcher, blame);
        }
    }

    /// The time to refill the queue moves to the line of the wait. A stall after the wait stays with the code that
    /// stalled.
    fn charge_wait(
        &mut self,
        wait_share: WaitShare,
        blame: &GapBlame,
        breakdown: &mut [(Activity, i64)],
        launcher: Launcher,
    ) {
        let (mut charge, mut refill) = (Charge::default(), if blame.is_stall { 0 } else { wait_share.after });
        for (activity, length) in breakdown.iter_mut().filter(|(activity, _)| activity.cause() < Cause::Queued) {
            let is_within = activity.cause() == Cause::Sync;
            let moved = (*length).min(if is_within { wait_share.within } else { refill });
            if moved > 0 {
                refill -= if is_within { 0 } else { moved };
                (*length, charge.idle) = (*length - moved, charge.idle + moved);
                self.correct(*activity, Charge { idle: -moved, ..Charge::default() });
            }
        }
        charge.wait_cost = wait_share.within + wait_share.after;

        self.site_times.clear();
        self.code.sampled(wait_share.wait.time, launcher, &mut self.site_times);
        let site =
            self.site_times.get(self.site_times.len() / 2).map(|site_time| site_time.site).or(wait_share.wait.site);
        let waits = self.waits.entry(wait_share.wait.activity).or_default();
        let Some(site) = site else { return waits.unseen.add(charge) };
        if wait_share.is_first {
            charge.samples = self.site_times.len() as u64;
            *waits.samples.entry(site).or_default() += charge.samples as i64;
        }
        self.charge_site(site, charge);
        self.add_waste(wait_share.wait.waste_kind(), site.line, charge.wait_cost, blame);
    }

    fn charge_code(&mut self, time: Interval, breakdown: &[(Activity, i64)], launcher: Launcher, blame: &GapBlame) {
        let mut site_times = std::mem::take(&mut self.site_times);
        site_times.clear();
        let watched = self.code.during(time, launcher, &mut site_times);
        let is_pooled = self.code.is_sampled() && (time.duration() < LONG_GAP || site_times.is_empty());
        let (pool, mut amount) = (usize::from(blame.is_stall), 0);
        for &(activity, length) in breakdown.iter().filter(|(activity, _)| activity.cause() < Cause::Queued) {
            let length = part(length, watched, time.duration());
            amount += length;
            if is_pooled {
                add(&mut self.pools[pool].time, activity, length);
            } else {
                self.correct(activity, Charge { idle: -length, ..Charge::default() });
            }
        }
        let amounts = apportion(amount, site_times.iter().map(|site_time| site_time.weight));
        for (site_time, exact) in site_times.iter().zip(amounts).filter(|_| amount > 0) {
            let estimate = if is_pooled { part(site_time.weight, amount, watched) } else { exact };
            if is_pooled {
                add(&mut self.pools[pool].weights, site_time.site, estimate);
            }
            self.charge_site(
                site_time.site,
                Charge { idle: if is_pooled { 0 } else { exact }, wait_cost: 0, samples: site_time.samples },
            );
            for (kind, wasted) in blame.wastes.into_iter().flatten() {
                self.add_waste(kind, site_time.site.line, part(estimate, wasted.min(amount), amount), blame);
            }
        }
        self.site_times = site_times;
    }

    pub(super) fn add_copy(&mut self, call: Interval, launcher: Launcher, is_steady: bool) {
        self.copies.extend((self.copies.len() < MAX_WASTE_LINES).then_some((call, launcher, is_steady)));
    }

    /// A pageable copy is the doing of the line that makes it, and not of the code that ran in the gap before it.
    #[inline]
    pub(super) fn charge_copies(&mut self, now: i64) {
        while let Some((call, launcher, is_steady)) = self.copies.pop_front_if(|(call, ..)| call.end <= now) {
            self.site_times.clear();
            self.code.during(call, launcher, &mut self.site_times);
            for SiteTime { site, weight, .. } in &self.site_times {
                // A copy during set-up counts only if there is no other.
                add(&mut self.by_waste, (WasteKind::Pageable, site.line), if is_steady { *weight } else { 1 });
            }
        }
    }

    fn charge_site(&mut self, site: Site, charge: Charge) {
        let site = if self.by_site.len() < MAX_CHARGES { site } else { Site { inside: None, ..site } };
        self.by_site.entry(site).or_default().add(charge);
    }

    fn correct(&mut self, activity: Activity, charge: Charge) {
        self.corrections.entry(activity).or_default().add(charge);
    }

    fn add_waste(&mut self, kind: WasteKind, line: LineId, time: i64, blame: &GapBlame) {
        // The cost of a wait is idle time in other lines.
        if blame.is_warm_up && !matches!(kind, WasteKind::Wait(_)) {
            add(&mut self.warm_up, line, time);
        }
        // Stalls and allocation are findings only after warm-up, and copies have a rule of their own.
        let is_left_out = kind == WasteKind::Pageable
            || blame.is_warm_up
                && matches!(kind, WasteKind::Stall(_) | WasteKind::StallAfterWait(_) | WasteKind::Allocation);
        if !is_left_out && (self.by_waste.len() < MAX_WASTE_LINES || self.by_waste.contains_key(&(kind, line))) {
            add(&mut self.by_waste, (kind, line), time);
        }
    }

    pub(super) fn end_process(&mut self) {
        self.charge_copies(i64::MAX);
        for Pool { time, weights } in std::mem::take(&mut self.pools) {
            let (time, weights) = (in_order(time), in_order(weights));
            let amount = sum(&time).min(sum(&weights).saturating_mul(MOST_PER_SAMPLE));
            for (activity, idle) in share_out(amount, &time) {
                self.correct(activity, Charge { idle: -idle, ..Charge::default() });
            }
            share_out(amount, &weights)
                .for_each(|(site, idle)| self.charge_site(site, Charge { idle, ..Charge::default() }));
        }
        for (activity, Waits { unseen, samples }) in in_order(std::mem::take(&mut self.waits)) {
            let samples = in_order(samples);
            if sum(&samples) == 0 {
                self.correct(activity, unseen);
            }
            for ((site, idle), (_, wait_cost)) in
                share_out(unseen.idle, &samples).zip(share_out(unseen.wait_cost, &samples))
            {
                self.charge_site(site, Charge { idle, wait_cost, samples: 0 });
            }
        }
        self.code = CodeHistory::default();
    }
}

fn add<K: Eq + Hash>(sums: &mut foldhash::HashMap<K, i64>, key: K, time: i64) {
    let sum = sums.entry(key).or_default();
    *sum = sum.saturating_add(time);
}

/// Sorts by key, so that rounding does not depend on the order of a hash table.
fn in_order<K: Ord + Copy, V>(map: foldhash::HashMap<K, V>) -> Vec<(K, V)> {
    let mut all = Vec::from_iter(map);
    all.sort_unstable_by_key(|(key, _)| *key);
    all
}

fn sum<K>(weights: &[(K, i64)]) -> i64 {
    weights.iter().map(|(_, weight)| *weight).fold(0, i64::saturating_add)
}

fn share_out<K: Copy>(amount: i64, weights: &[(K, i64)]) -> impl Iterator<Item = (K, i64)> {
    weights.iter().map(|(key, _)| *key).zip(apportion(amount, weights.iter().map(|(_, weight)| *weight)))
}

/// `whole` times `some` over `all`, without overflow, and never more than `whole`.
fn part(whole: i64, some: i64, all: i64) -> i64 {
    (i128::from(whole) * i128::from(some.min(all)) / i128::from(all.max(1))) as i64
}

/// Divides `amount` in proportion to `weights`. The parts add up to `amount` exactly, unless all weights are zero.
fn apportion(amount: i64, weights: impl Iterator<Item = i64> + Clone) -> impl Iterator<Item = i64> {
    let all = weights.clone().fold(0, i64::saturating_add);
    weights.scan((0i64, 0), move |(weighed, given), weight| {
        *weighed = weighed.saturating_add(weight);
        let due = part(amount, *weighed, all);
        Some(due - std::mem::replace(given, due))
    })
}
