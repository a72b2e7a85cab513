//! A copy of pageable memory goes through the processor's caches, so the code after it has to be fetched again.
//! bench/whatif/cold_caches.py measures that.

use super::events::{Call, Events, STALL};
use super::label::What;

/// The delay after a copy of a millisecond. It grows with the square root of the copy's time.
const DELAY: f64 = 150_000.0;
/// The most of any code's time that is put down to it.
const MAX_SHARE: f64 = 0.6;

/// Shares out the delay that follows one thread's latest copy.
#[derive(Default)]
pub struct ColdCaches {
    left: f64,
    /// What it has launched since. Code that runs again is warm.
    launched: foldhash::HashSet<What>,
}

impl ColdCaches {
    /// The share of the `time` before a call that the copy caused. Call it for each in turn.
    pub fn share_before(&mut self, events: &Events, call: &Call, time: i64) -> f64 {
        if time >= STALL {
            // Other code has had the caches since.
            self.left = 0.0;
        }
        let is_first = self.left > 0.0 && events.work_of(call).next().is_some_and(|it| self.launched.insert(it.what));
        let share = if is_first && time > 0 { MAX_SHARE.min(self.left / time as f64) } else { 0.0 };
        self.left -= share * time as f64;
        if let Some((position, _)) = events.blocking_copy(call).filter(|(_, copy)| copy.is_pageable && copy.is_large())
        {
            self.left = DELAY * (events.work[position].time.duration() as f64 / 1e6).sqrt();
            self.launched.clear();
        }
        share
    }
}
