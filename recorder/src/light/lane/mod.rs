//! One stream's operations, each of which is written once it is known to have ended.

mod estimates;
mod stalls;

use std::collections::VecDeque;
use std::sync::Arc;

use cuflow_format::{Interval, Queue};

use super::Light;
use super::collector::Gpu;
use super::driver::Driver;
use super::functions::Shape;
use super::items::{Item, Operation, Timing, Waiting};
use super::launches::Stream;
use super::pairs::{Ahead, ENGINE_SWITCH, LATENCY, Measured, Pair, between_events};
use super::placement::{HAND_OVER, Hold, Limit};
use super::waits::{PointId, Record};
use crate::session::Session;

/// A wait that took this long ended with the work that it waited for, and this much after it.
const REAL_WAIT: i64 = 20_000;
const WAKE_UP: i64 = 2_000;
/// That is, unless it is below this part of the time by which it would make the work late.
const REAL_WAIT_ONE_IN: i64 = 16;
/// A stream may record several events in a row, of which any may be waited for.
const KEPT_RECORDS: usize = 4;
/// Estimates that miss a mark by this much have missed something, and not only another process's turn on the GPU.
const LONG_MISS: i64 = 10_000_000;
/// A thread that is held up in a call can put the clocks out by about this.
const MOST_MOVED: i64 = 25_000;

pub struct Lane {
    pub stream: Stream,
    items: VecDeque<Item>,
    /// How many of them are from earlier rounds.
    old: usize,
    /// How many of them [`Self::advance`] has passed, and when the stream most likely got that far.
    passed: usize,
    likely: i64,
    /// An empty list, for the program's threads to fill next.
    pub spare: Vec<Waiting>,
    /// When the last operation that has been written ended.
    free: i64,
    /// Whether it used a copy engine.
    is_copying: bool,
    last_start: LastStart,
    /// It stopped at a mark that the GPU has yet to pass, or at a wait for a stream that did.
    is_held_up: bool,
    has_news: bool,
    /// Some were written in this round, or a wait was passed for the first time.
    has_moved: bool,
    /// The end of the call of the latest wait that has been passed.
    last_wait: i64,
    /// For how many rounds the oldest item has been known to be unfinished.
    stalled_rounds: u32,
    /// The first of those, or when the untimed work that nothing shows the progress of should end.
    stalled_since: i64,
    /// For a per-thread stream, the call that its thread was last found in.
    owners_call: Option<u64>,
    /// Nothing but its own operations can have held it up since the last round.
    is_alone: bool,
    /// When the GPU last showed that it had not finished.
    seen_busy: i64,
}

/// Readers know a stream's order only from its starts, so those must rise where estimates are squeezed or the clocks are
/// corrected.
struct LastStart(i64);

impl LastStart {
    /// Moves `time` after the last start, unless that takes more than `most`.
    fn follow(&mut self, time: Interval, most: i64) -> Interval {
        let delay = Some(self.0 + 1 - time.start).filter(|delay| (0..=most).contains(delay)).unwrap_or(0);
        self.0 = self.0.max(time.start + delay);
        Interval::new(time.start + delay, time.end + delay)
    }
}

impl Lane {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            items: VecDeque::new(),
            old: 0,
            passed: 0,
            likely: 0,
            spare: Vec::new(),
            free: 0,
            is_copying: false,
            last_start: LastStart(0),
            is_held_up: false,
            has_news: false,
            has_moved: false,
            last_wait: 0,
            stalled_rounds: 0,
            stalled_since: 0,
            owners_call: None,
            is_alone: false,
            seen_busy: 0,
        }
    }

    pub fn add(&mut self, mut items: Vec<Waiting>, time_of_ticks: impl Fn(i64) -> i64) {
        let mut add = |mut item: Item| {
            if let Item::Operation(Operation { call, .. })
            | Item::Finished(call)
            | Item::EventFinished { call, .. }
            | Item::Waits(_, call) = &mut item
            {
                *call = Interval::new(time_of_ticks(call.start), time_of_ticks(call.end));
            }
            self.has_news |= !item.only_orders();
            let Item::EventFinished { call, recorded } = item else { return self.items.push_back(item) };
            // The stream may still be in a wait that came after the event.
            let is_before = |it: &Item| match it {
                Item::Waits(_, call) => call.start < time_of_ticks(recorded),
                _ => !it.only_orders(),
            };
            self.items.insert(self.items.iter().rposition(is_before).map_or(0, |last| last + 1), Item::Finished(call));
            (self.passed, self.likely) = (0, self.free);
        };
        for waiting in items.drain(..) {
            match waiting {
                Waiting::One(item) => add(item),
                Waiting::Many(part) => part.operations().map(Item::Operation).for_each(&mut add),
            }
        }
        self.spare = items;
    }

    /// By the correlation ids of calls that failed.
    pub fn take_back(&mut self, failed: &foldhash::HashSet<u64>) {
        self.items.retain(|item| !matches!(item, Item::Operation(it) if failed.contains(&it.correlation)));
        (self.passed, self.likely) = (0, self.free);
    }

    /// Each goes before the item that is now at its position. A record goes before a wait.
    pub fn insert(&mut self, mut added: Vec<(usize, Item)>) {
        added.sort_by_key(|(at, item)| (*at, matches!(item, Item::Waits(..))));
        let mut added = added.into_iter().peekable();
        for (at, item) in std::mem::take(&mut self.items).into_iter().enumerate() {
            self.items.extend(std::iter::from_fn(|| added.next_if(|it| it.0 == at)).map(|it| it.1));
            self.items.push_back(item);
        }
        self.items.extend(added.map(|it| it.1));
        (self.passed, self.likely) = (0, self.free);
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.iter()
    }

    pub fn is_new(&self, item: usize) -> bool {
        item >= self.old
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    fn has_work(&self) -> bool {
        self.operations(self.items.len()).next().is_some()
    }

    pub fn busy_until(&self) -> i64 {
        if self.has_work() { i64::MAX } else { self.free }
    }

    /// The point of another stream that it has stopped for.
    pub fn awaited(&self) -> Option<PointId> {
        let Item::Waits(point, _) = self.items.get(self.passed)? else { return None };
        point.likely.get().is_none().then_some(Arc::as_ptr(point))
    }

    fn is_waiting(&self) -> bool {
        self.awaited().is_some()
    }

    pub fn begin_round(&mut self, others_until: i64) {
        (self.is_alone, self.has_moved) = (others_until <= self.free, false);
    }

    /// Writes all that lies before the last mark that the GPU has passed, and says when it reached the program's events,
    /// which it adds to `reached`.
    pub fn advance(&mut self, light: &Light, gpu: &mut Gpu, session: &Session, reached: &mut Vec<PointId>) {
        let queue = Queue { stream: self.stream.id, ..gpu.queue };
        self.is_held_up = true;
        let is_stop = |item: &Item| !matches!(item, Item::Operation(Operation { timing: None, .. }));
        while let Some(untimed) = self.items.range(self.passed..).position(is_stop) {
            light.note_progress();
            let at = self.passed + untimed;
            (self.passed, self.likely) = (at, self.likely_at(at));
            match &self.items[at] {
                _ if self.is_waiting() => return,
                Item::Recorded(Record(point)) => {
                    _ = point.likely.set(Hold { until: self.likely, is_measured: at == 0 });
                    reached.push(Arc::as_ptr(point));
                    // Once its point has been seen, it is a mark for the work just before it.
                    let follows_work =
                        self.items.range(at.saturating_sub(KEPT_RECORDS)..at).any(|it| !it.only_orders());
                    self.pass(follows_work);
                }
                // Whether it holds the stream up depends on when the work before it really ended.
                Item::Waits(..) if self.items.range(..at).any(|item| item.seen().is_some()) => {
                    self.write_seen(at, Limit::NONE, session, queue);
                }
                wait @ Item::Waits(_, call) => self.pass_wait(wait.hold().map_or(0, |hold| hold.until), *call),
                Item::Gap => self.pass(true),
                &(Item::Finished(wait) | Item::EventFinished { call: wait, .. }) => {
                    self.estimate(at + 1, self.limit_of(wait), session, queue)
                }
                Item::Operation(_) => {
                    if !self.pass_pair(&light.driver, gpu, session, queue) {
                        return;
                    }
                }
            }
        }
        self.is_held_up = false;
    }

    /// Moves past the next item, or drops it.
    fn pass(&mut self, is_kept: bool) {
        if is_kept {
            self.passed += 1;
        } else {
            self.items.remove(self.passed);
        }
    }

    /// For the stream's wait that comes next. It is kept only if it holds the stream up, and then replaces one just before it.
    fn pass_wait(&mut self, until: i64, call: Interval) {
        let holds = until > self.likely.max(call.end);
        if holds && self.passed > 0 && matches!(self.items[self.passed - 1], Item::Waits(..)) {
            self.passed -= 1;
            self.pass(false);
        }
        // A stream that is busy with one wait after another may have long finished its own work.
        self.has_moved |= call.end > self.last_wait;
        (self.likely, self.last_wait) = (self.likely.max(until), self.last_wait.max(call.end));
        self.pass(holds);
    }

    /// What a thread's wait shows of the work before it.
    fn limit_of(&self, wait: Interval) -> Limit {
        let late = wait.end - self.likely.max(self.seen_busy);
        let is_real = wait.duration() >= REAL_WAIT.max(late / REAL_WAIT_ONE_IN);
        if !is_real && self.seen_busy - self.likely >= LONG_MISS {
            return Limit { time: self.seen_busy.min(wait.end), is_tight: true };
        }
        Limit { time: wait.end - WAKE_UP, is_tight: is_real }
    }

    /// For the timed operation that comes next. False if it has not ended.
    fn pass_pair(&mut self, driver: &Driver, gpu: &mut Gpu, session: &Session, queue: Queue) -> bool {
        let at = self.passed;
        let Item::Operation(operation @ Operation { timing: Some(timing), .. }) = &self.items[at] else {
            unreachable!("it is timed")
        };
        let mut timing = **timing;
        if timing.ahead == Ahead::Unknown && self.likely < timing.opening.end + LATENCY {
            timing.ahead = Ahead::LikelyNothing;
        }
        let Some(events) = driver.is_done(timing.events[1]).then(|| gpu.take_events(driver, &timing)).flatten() else {
            if let Some((_, time)) =
                (at > 0 && driver.is_done(timing.events[0])).then(|| gpu.start(driver, &timing)).flatten()
            {
                self.estimate(at, Limit { time, is_tight: false }, session, queue);
            }
            return false;
        };
        let (Timing { opening, closed, ahead, .. }, shape) = (timing, &operation.kind.shape);
        let pair = Pair {
            opening,
            returned: operation.call.end,
            closed,
            manner: shape.manner(),
            excess: shape.excess(),
            switches_engine: shape.uses_copy_engine() != self.is_copying_after(at),
            is_padded: ahead == Ahead::Padding,
            is_copy: matches!(shape, Shape::Copy(_)),
        };
        let Some(measured @ Measured { time, was_queued, .. }) = between_events(events, pair) else {
            self.estimate(at + 1, Limit { time: events.end, is_tight: false }, session, queue);
            return true;
        };
        operation.kind.add_pair(measured);
        if let Item::Waits(point, _) = &self.items[0]
            && at == 1
            && was_queued
            && events.start > self.free + REAL_WAIT
        {
            _ = point.seen.set(events.start - if shape.uses_copy_engine() { HAND_OVER + ENGINE_SWITCH } else { 0 });
        }
        self.seen_busy = if was_queued { events.start } else { self.seen_busy };
        self.estimate(at, Limit { time: events.start.min(time.start), is_tight: was_queued }, session, queue);
        // It joined the lane when its call returned, so another thread's later operation may be ahead of it.
        let time = self.last_start.follow(time, MOST_MOVED);
        self.operations(1).for_each(|it| it.write(time, None, queue, &mut session.packer().events));
        self.remove(1, events.end);
        true
    }

    fn operations(&self, items: usize) -> impl DoubleEndedIterator<Item = &Operation> {
        self.items.range(..items).filter_map(|item| if let Item::Operation(it) = item { Some(it) } else { None })
    }

    fn is_copying_after(&self, items: usize) -> bool {
        self.operations(items).next_back().map_or(self.is_copying, |last| last.kind.shape.uses_copy_engine())
    }

    /// For items that have been written, and had ended by `free`.
    fn remove(&mut self, items: usize, free: i64) {
        (self.free, self.is_copying) = (free, self.is_copying_after(items));
        (self.passed, self.likely, self.has_moved) = (0, free, true);
        self.items.drain(..items);
    }
}

impl Item {
    /// Whether it shows how far its stream has got.
    fn is_mark(&self) -> bool {
        matches!(self, Self::Operation(Operation { timing: Some(_), .. }) | Self::Finished(_))
    }

    fn hold(&self) -> Option<Hold> {
        match self {
            Self::Waits(point, _) => Some(point.likely.get().copied().unwrap_or(Hold::UNKNOWN)),
            Self::Gap => Some(Hold::UNKNOWN),
            _ => None,
        }
    }

    /// When another stream showed that this one had got here.
    fn seen(&self) -> Option<i64> {
        let Self::Recorded(Record(point)) = self else { return None };
        point.seen.get().copied()
    }
}
