//! One stream's operations, each of which is written once it is known to have ended.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::{Correlation, Encoder, Interval, Pending, Queue, Work};

use super::Light;
use super::collector::{Gpu, Round};
use super::driver::Driver;
use super::functions::Shape;
use super::items::{Item, Operation, Timing, Waiting};
use super::launches::Stream;
use super::pairs::{Ahead, ENGINE_SWITCH, LATENCY, Measured, Pair, between_events};
use super::placement::{HAND_OVER, Hold, Limit, Untimed, lay_out};
use super::times::Estimate;
use super::waits::{PointId, Record};
use crate::control::gate;
use crate::os::clock;
use crate::os::isolation::lock;
use crate::session::Session;

/// After this many rounds, the oldest unfinished work has been waiting for at least half a second.
const ROUNDS_OF_STALL: u32 = 3;
const MAX_REPORTED: usize = 4096;
/// A wait that took this long ended with the work that it waited for, and this much after it.
const REAL_WAIT: i64 = 20_000;
const WAKE_UP: i64 = 2_000;
/// That is, unless it is below this part of the time by which it would make the work late.
const REAL_WAIT_ONE_IN: i64 = 16;
/// A stream may record several events in a row, of which any may be waited for.
const KEPT_RECORDS: usize = 4;
/// Estimates that miss a mark by this much have missed something, and not only another process's turn on the GPU.
const LONG_MISS: i64 = 10_000_000;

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

    /// One that waits for another is stalled only if that is.
    pub fn stalled_since(&self) -> Option<i64> {
        (self.stalled_rounds > 1 && !self.is_waiting()).then_some(self.stalled_since)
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

    pub fn end_round(&mut self, light: &Light, gpu: &mut Gpu, session: &Session, round: Round) {
        let queue = Queue { stream: self.stream.id, ..gpu.queue };
        let is_quiet = !std::mem::take(&mut self.has_news) || round == Round::Eager;
        let is_final = matches!(round, Round::Forget | Round::Last);
        let is_running = match () {
            () if round == Round::Forget => Some(false),
            // A wait that is not over holds up the work that comes next.
            () if !self.has_work() => (is_final || !self.is_waiting() && self.likely <= clock::now()).then_some(false),
            () if self.is_held_up => Some(true),
            () if is_final => Some(self.stalled_rounds > 0),
            () => is_quiet.then(|| self.is_running(light)),
        };
        self.stalled_rounds = match is_running {
            Some(true) if !self.has_moved => self.stalled_rounds + 1,
            Some(true) => 1,
            _ => 0,
        };
        if self.stalled_rounds == 1 {
            let unmarked = if self.is_held_up { self.passed } else { self.items.len() };
            self.stalled_since = clock::now().max(self.likely_at(unmarked));
        }
        if is_final {
            let timings = self.operations(self.items.len()).filter_map(|operation| operation.timing.as_ref());
            gpu.used_events.extend(timings.flat_map(|timing| timing.events));
        }
        if is_running == Some(false) {
            self.estimate(self.items.len(), Limit { time: clock::now(), is_tight: false }, session, queue);
        } else if is_final {
            let events = &mut session.packer().events;
            self.operations(self.items.len()).for_each(|it| it.write(Interval::measured(0, 0), None, queue, events));
        } else if self.stalled_rounds == ROUNDS_OF_STALL
            || self.stalled_rounds > ROUNDS_OF_STALL && round == Round::Repeat
        {
            let suspects = self.suspects(&light.driver);
            self.report_stall(suspects, &mut session.packer().events, queue);
        }
        self.old = self.items.len();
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

    /// When the stream most likely gets to an item that has not been passed.
    fn likely_at(&self, item: usize) -> i64 {
        self.lay_out(self.passed..item, self.likely, Limit::NONE, 0).0.last().map_or(self.likely, |last| last.end)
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
        // Work that is squeezed to nothing must still start first, to keep its place in the order.
        self.estimate(at, Limit { time: events.start.min(time.start - 1), is_tight: was_queued }, session, queue);
        self.operations(1).for_each(|it| it.write(time, None, queue, &mut session.packer().events));
        self.remove(1, events.end);
        true
    }

    /// A stream that cannot be asked is taken to have finished, unless it is a thread's own and that stays in one call.
    fn is_running(&mut self, light: &Light) -> bool {
        let _no_capture_or_destruction = lock(&light.stream_queries);
        let mut launches = light.launches.of(self.stream.key);
        let is_live = launches.stream(self.stream.key).is_some_and(|stream| stream.id == self.stream.id);
        // What has been launched since would pass for this.
        let has_more = is_live && launches.has_news(self.stream.key);
        drop(launches);
        // While recording is off or left to CUPTI, the stream may be busy with work that is not known here.
        let is_known = is_live && gate::is_open() && !gate::DETAIL.is_open();
        match self.stream.key.thread() {
            _ if has_more || !is_known => has_more,
            Some(thread) => {
                let earlier = std::mem::replace(&mut self.owners_call, light.owners.call_of(thread));
                self.owners_call.is_some() && (self.stalled_rounds == 0 || self.owners_call == earlier)
            }
            None => {
                let is_busy = !light.has_captures.load(Relaxed) && !light.driver.is_stream_done(self.stream.key.0);
                self.seen_busy = if is_busy { clock::now() } else { self.seen_busy };
                is_busy
            }
        }
    }

    fn operations(&self, items: usize) -> impl DoubleEndedIterator<Item = &Operation> {
        self.items.range(..items).filter_map(|item| if let Item::Operation(it) = item { Some(it) } else { None })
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

    fn estimate(&mut self, items: usize, limit: Limit, session: &Session, queue: Queue) {
        let left = self.write_seen(items, limit, session, queue);
        self.write_estimates(left, limit, session, queue);
    }

    /// Writes those of the first `items` that another stream has shown to have ended. Returns how many of them are left.
    fn write_seen(&mut self, mut items: usize, limit: Limit, session: &Session, queue: Queue) -> usize {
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
        let events = &mut session.packer().events;
        for ((operation, &time), error) in self.operations(items).zip(&times).zip(errors) {
            operation.write(time, Some(error), queue, events);
        }
        self.remove(items, times.last().map_or(self.free, |last| last.end));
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

    /// How many operations may or may not be the one that runs. It is none if an event shows that the first has begun.
    fn suspects(&self, driver: &Driver) -> usize {
        match self.operations(self.items.len()).next().and_then(|first| first.timing.as_ref()) {
            Some(timing) => usize::from(!driver.is_done(timing.events[0])),
            None => self.operations(self.items.iter().take_while(|item| !item.is_mark()).count()).count(),
        }
    }

    fn report_stall(&self, suspects: usize, events: &mut Encoder, queue: Queue) {
        let time = Interval::at(clock::now());
        for (index, operation) in self.operations(self.items.len()).take(MAX_REPORTED).enumerate() {
            let (work, graph) = match operation.kind.shape {
                Shape::Kernel { .. } => (Work::Kernel, 0),
                Shape::Graph(_) => (Work::GraphRun, operation.kind.number),
                Shape::Copy(..) => (Work::Memcpy, 0),
                Shape::Memset(_) => (Work::Memset, 0),
            };
            let name = operation.name().map(|name| events.symbol(name)).unwrap_or_default();
            let (correlation, queue) = (Some(Correlation(operation.correlation)), Queue { graph, ..queue });
            events.push(Pending { time, correlation, queue, node: 0, name, work, may_be_first: index < suspects });
        }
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
