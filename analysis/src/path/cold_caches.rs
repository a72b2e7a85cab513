//! A copy of pageable memory goes through the processor's caches, so the code after it has to be fetched again.
//!
//! That takes ten times as long on some hosts as on others, by whether the shared cache keeps the code. A launch is the
//! same code in every program, so the first after the copy shows which it is. bench/whatif/cold_caches.py measures the delay.

use super::events::{Call, Events, STALL};
use super::label::What;
use crate::operations::OperationKind;

/// The least delay after a copy of a millisecond. It grows with the square root of the copy's time.
const LEAST_DELAY: f64 = 300_000.0;
/// The most, as a share of the copy's time.
const MOST_DELAY: f64 = 0.4;
/// The delay of a framework's code, for each nanosecond by which the first launch is slower than a warm one.
const DELAY_BY_LAUNCH: f64 = 25.0;
/// The first kernel is looked for in this many calls.
const LOOK_AHEAD: usize = 8;
/// The most of any code's time that is put down to it.
const MAX_SHARE: f64 = 0.8;

/// Shares out the delay that follows the latest copies of some threads that take turns.
pub struct ColdCaches<'a> {
    /// Positions in [`Events::calls`].
    calls: &'a [usize],
    warm_launch: Option<i64>,
    /// The time of the copies since the last launch.
    copied: i64,
    left: f64,
    /// What has been launched since. Code that runs again is warm.
    launched: foldhash::HashSet<What>,
}

impl<'a> ColdCaches<'a> {
    pub fn new(calls: &'a [usize]) -> Self {
        Self { calls, warm_launch: None, copied: 0, left: 0.0, launched: Default::default() }
    }

    /// The share of the `time` before one of its calls that copies caused. Call it for each in turn.
    pub fn share_before(&mut self, events: &Events, at: usize, time: i64) -> f64 {
        let call = &events.calls[self.calls[at]];
        if time >= STALL {
            // Other code has had the caches since.
            (self.copied, self.left) = (0, 0.0);
        }
        if self.copied > 0 && launches(events, call) {
            (self.left, self.copied) = (self.delay(events, at), 0);
            self.launched.clear();
        }
        let is_first = self.left > 0.0 && events.work_of(call).next().is_some_and(|it| self.launched.insert(it.what));
        let share = if is_first && time > 0 { MAX_SHARE.min(self.left / time as f64) } else { 0.0 };
        self.left -= share * time as f64;
        if let Some((position, _)) = events.blocking_copy(call).filter(|(_, copy)| copy.is_pageable && copy.is_large())
        {
            self.copied = self.copied.saturating_add(events.work[position].time.duration());
        }
        share
    }

    /// `first` is the first launch after the copies. A memset there warms part of the way for the first kernel.
    fn delay(&mut self, events: &Events, first: usize) -> f64 {
        let from = |first: usize| self.calls[first..].iter().map(|&call| &events.calls[call]);
        let warm = *self.warm_launch.get_or_insert_with(|| {
            let mut all = Vec::from_iter(from(0).filter(|it| launches(events, it)).map(|it| it.time.duration()));
            let quartile = all.len() / 4;
            *all.select_nth_unstable(quartile).1
        }) as f64;
        let mut excess = 0.0;
        for call in from(first).take(LOOK_AHEAD).filter(|it| launches(events, it)) {
            excess += call.time.duration() as f64 - warm;
            if events.work_of(call).any(|work| work.kind == OperationKind::Compute) {
                break;
            }
        }
        let copied = self.copied as f64;
        (DELAY_BY_LAUNCH * excess).min(MOST_DELAY * copied).max(LEAST_DELAY * (copied / 1e6).sqrt())
    }
}

fn launches(events: &Events, call: &Call) -> bool {
    events.work_of(call).next().is_some_and(|work| work.copy.is_none())
}
