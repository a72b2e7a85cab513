//! Writes a stream's untimed operations, fitted to what is known of it.

use std::ops::Range;

use cuflow_format::{Interval, Queue};

use super::{LONG_MISS, Lane};
use crate::light::items::{Item, Operation};
use crate::light::placement::{Limit, Untimed, lay_out};
use crate::light::times::Estimate;
use crate::session::Session;

impl Lane {
    /// When the stream most likely gets to an item that has not been passed.
    pub(super) fn likely_at(&self, item: usize) -> i64 {
        self.lay_out(self.passed..item, self.likely, Limit::NONE, 0).0.last().map_or(self.likely, |last| last.end)
    }

    /// The estimated time of each operation, and its error. Each may be `slack` longer than its like has ever been.
    fn lay_out(&self, items: Range<usize>, free: i64, limit: Limit, slack: i64) -> (Vec<Interval>, Vec<i64>) {
        let (mut wanted, mut errors, mut hold) = (Vec::new(), Vec::new(), None);
        let mut is_copying = self.is_copying_after(items.start);
        for item in self.items.range(items) {
            hold = hold.max(item.hold());
            if let Item::Operation(Operation { kind, call, .. }) = item {
                let Estimate { duration, longest, error } = kind.estimate();
                let (hold, longest) = (hold.take(), longest + slack);
                let switches_engine = std::mem::replace(&mut is_copying, kind.shape.uses_copy_engine()) != is_copying;
                wanted.push(Untimed { launched: call.start, hold, duration, longest, switches_engine });
                errors.push(error);
            }
        }
        (lay_out(&wanted, free, Limit { is_tight: limit.is_tight && hold.is_none(), ..limit }), errors)
    }

    pub(super) fn estimate(&mut self, items: usize, limit: Limit, session: &Session, queue: Queue) {
        let left = self.write_seen(items, limit, session, queue);
        self.write_estimates(left, limit, session, queue);
    }

    /// Writes those of the first `items` that another stream has shown to have ended. Returns how many of them are left.
    pub(super) fn write_seen(&mut self, mut items: usize, limit: Limit, session: &Session, queue: Queue) -> usize {
        let seen = |(at, item): (usize, &Item)| Some((at + 1, item.seen()?.min(limit.time)));
        while let Some((part, time)) = self.items.range(..items).enumerate().find_map(seen) {
            self.write_estimates(part, Limit { time, is_tight: true }, session, queue);
            items -= part;
        }
        items
    }

    fn write_estimates(&mut self, items: usize, limit: Limit, session: &Session, queue: Queue) {
        let (mut times, mut errors) = self.lay_out(0..items, self.free, limit, 0);
        let end = times.last().map_or(limit.time, |last| last.end);
        let is_alone = || self.is_alone && self.items.range(..items).all(|item| item.hold().is_none());
        if limit.is_tight && limit.time - end >= LONG_MISS && is_alone() {
            // Any one of them may have taken that long. Unless the GPU showed it, so may the thread have to wake up.
            let (missed, mut seen) = (limit.time - end, foldhash::HashSet::default());
            let firsts = self.operations(items).zip(&mut errors).filter(|(it, _)| seen.insert(it.kind.shape.code()));
            firsts.for_each(|(_, error)| *error += missed);
            if self.seen_busy.min(limit.time) - end >= LONG_MISS {
                (times, _) = self.lay_out(0..items, self.free, limit, missed);
            }
        }
        times.iter_mut().for_each(|time| *time = self.last_start.follow(*time, i64::MAX));
        let events = &mut session.packer().events;
        for ((operation, &time), error) in self.operations(items).zip(&times).zip(errors) {
            operation.write(time, Some(error), queue, events);
        }
        self.remove(items, times.last().map_or(self.free, |last| last.end));
    }
}
