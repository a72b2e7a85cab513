//! A copy of pageable memory goes through the processor's caches, so the code after it has to be fetched again.
//!
//! That takes five times as long on some hosts as on others, by whether the shared cache keeps the code. A launch is the
//! same code in every program, so the first after the copy shows which it is. No trace shows how much of the code would
//! stay in the caches with no copy. bench/whatif/cold_caches.py measures the delay.

use super::events::{Call, Events, STALL, Work};
use super::gpu::quartile;
use super::label::What;
use crate::operations::OperationKind;

/// The least delay that is predicted after a copy of a millisecond. It grows with the square root of the copy's time.
const LEAST_DELAY: f64 = 300_000.0;
/// The greatest, as a share of the copy's time.
const MOST_DELAY: f64 = 0.5;
/// The delay of a framework's code, for each nanosecond by which the first launch is slower than a warm one.
const DELAY_BY_LAUNCH: f64 = 25.0;
/// The next work is looked for in this many calls.
const LOOK_AHEAD: usize = 8;

/// What the host would save with no copy before it, as a time or a share of one.
#[derive(Clone, Copy, Default)]
pub struct Saving<T> {
    pub likely: T,
    /// If all of the code stayed in the caches.
    pub most: T,
}

impl Saving<f32> {
    pub fn of(self, time: i64) -> Saving<i32> {
        let part = |share| (time as f32 * share) as i32;
        Saving { likely: part(self.likely), most: part(self.most) }
    }
}

/// Shares out the delay that follows the latest copies of some threads that take turns.
pub struct ColdCaches<'a> {
    /// Positions in [`Events::calls`].
    calls: &'a [usize],
    warm_launch: Option<f64>,
    /// The time of the copies since the last launch.
    copied: i64,
    left: Saving<f64>,
    /// The share of cold code's time that goes into fetching it.
    fetching: f64,
    /// What has been launched since. Code that runs again is warm.
    launched: foldhash::HashSet<What>,
}

impl<'a> ColdCaches<'a> {
    pub fn new(calls: &'a [usize]) -> Self {
        Self {
            calls,
            warm_launch: None,
            copied: 0,
            left: Saving::default(),
            fetching: 0.0,
            launched: Default::default(),
        }
    }

    /// The shares of the `code` before one of its calls, and of that call. Call it for each in turn.
    pub fn shares(&mut self, events: &Events, at: usize, code: i64) -> [Saving<f32>; 2] {
        let call = &events.calls[self.calls[at]];
        if code >= STALL {
            // Other code has had the caches since.
            (self.copied, self.left) = Default::default();
        }
        let is_cold = self.copied > 0 || self.left.most > 0.0;
        let shares = is_cold.then(|| self.shares_if_first(events, at, code)).flatten().unwrap_or_default();
        if let Some((position, _)) = events.blocking_copy(call).filter(|(_, copy)| copy.is_pageable && copy.is_large())
        {
            self.copied = self.copied.saturating_add(events.work[position].time.duration());
        }
        shares
    }

    /// Code goes by the next work that it leads up to, whatever calls lie between.
    fn shares_if_first(&mut self, events: &Events, at: usize, code: i64) -> Option<[Saving<f32>; 2]> {
        let (call, mut ahead) = (&events.calls[self.calls[at]], self.calls_from(events, at).take(LOOK_AHEAD));
        let &Work { what, copy, .. } = ahead.find_map(|it| events.work_of(it).next())?;
        if self.copied > 0 && copy.is_none() {
            self.judge_copies(events, at);
        }
        let is_first = if call.work.is_empty() { !self.launched.contains(&what) } else { self.launched.insert(what) };
        let launch = if launches(events, call) { call.time.duration() as f64 } else { 0.0 };
        let of_launch = self.fetching.min(1.0 - self.warm_launch? / launch).max(0.0);
        is_first.then(|| [self.take(code as f64, self.fetching), self.take(launch, of_launch)])
    }

    fn calls_from<'e>(&self, events: &'e Events, first: usize) -> impl Iterator<Item = &'e Call> + use<'a, 'e> {
        self.calls[first..].iter().map(|&call| &events.calls[call])
    }

    /// At most that share of a time, from what is left.
    fn take(&mut self, time: f64, most_share: f64) -> Saving<f32> {
        let take = |left: &mut f64| {
            let share = if time > 0.0 { most_share.min(*left / time) } else { 0.0 };
            *left -= share * time;
            share as f32
        };
        Saving { likely: take(&mut self.left.likely), most: take(&mut self.left.most) }
    }

    /// The first launch after the copies is at or soon after `first`. A memset there warms part of the way for the first kernel.
    fn judge_copies(&mut self, events: &Events, first: usize) {
        let (all, ahead) = (self.calls_from(events, 0), self.calls_from(events, first).take(LOOK_AHEAD));
        let warm = *self.warm_launch.get_or_insert_with(|| {
            let all = all.filter(|it| launches(events, it)).map(|it| it.time.duration());
            quartile(all.collect(), 1).unwrap_or(0) as f64
        });
        let mut excess = 0.0;
        for call in ahead.filter(|it| launches(events, it)) {
            excess += (call.time.duration() as f64 - warm).max(0.0);
            if events.work_of(call).any(|work| work.kind == OperationKind::Compute) {
                break;
            }
        }
        let copied = std::mem::take(&mut self.copied) as f64;
        let likely = (DELAY_BY_LAUNCH * excess).min(MOST_DELAY * copied).max(LEAST_DELAY * (copied / 1e6).sqrt());
        (self.left, self.fetching) = (Saving { likely, most: likely.max(copied) }, excess / (warm + excess).max(1.0));
        self.launched.clear();
    }
}

fn launches(events: &Events, call: &Call) -> bool {
    events.work_of(call).next().is_some_and(|work| work.copy.is_none())
}
