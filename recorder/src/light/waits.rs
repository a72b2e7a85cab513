//! The program's own events, by which a stream or a thread waits for a stream.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use cuflow_format::Interval;
use foldhash::HashMap;

use super::Light;
use super::driver::Handle;
use super::items::Item;
use super::launches::StreamKey;
use super::placement::Hold;
use crate::os::clock;
use crate::os::isolation::lock;

/// Their destruction is not seen, so all are forgotten once there are this many.
const MAX_EVENTS: usize = 1 << 14;

/// When a stream got to an event.
#[derive(Default)]
pub struct Point {
    /// By that stream's own work. It is zero if that is not known.
    pub likely: OnceLock<Hold>,
    /// By the start of a timed operation that waited for nothing else.
    pub seen: OnceLock<i64>,
}

/// Its address, which stays its own while a stream waits for it.
pub type PointId = *const Point;

/// An event's place in its stream. Others wait for its point, so that is set even if it is dropped.
pub struct Record(pub Arc<Point>);

impl Drop for Record {
    fn drop(&mut self) {
        _ = self.0.likely.set(Hold::UNKNOWN);
    }
}

/// The latest record of each.
#[derive(Default)]
pub struct RecordedEvents(HashMap<Handle, RecordedEvent>);

#[derive(Clone)]
pub struct RecordedEvent {
    stream: StreamKey,
    /// Of the call that recorded it.
    correlation: u64,
    ticks: i64,
    point: Arc<Point>,
}

impl Light {
    /// A `correlation` of zero is that of a call that is not recorded here.
    pub fn remember_event(&self, event: Handle, stream: StreamKey, correlation: u64, ticks: i64) {
        let point = Arc::<Point>::default();
        let is_followed = correlation != 0 && self.add_to_stream(stream, Item::Recorded(Record(point.clone())));
        let RecordedEvents(events) = &mut *lock(&self.recorded_events);
        (events.len() >= MAX_EVENTS).then(|| events.clear());
        match is_followed {
            true => events.insert(event, RecordedEvent { stream, correlation, ticks, point }),
            false => events.remove(&event),
        };
    }

    pub fn recorded_event(&self, event: Handle) -> Option<RecordedEvent> {
        lock(&self.recorded_events).0.get(&event).cloned()
    }

    pub fn add_stream_wait(&self, stream: StreamKey, event: Handle, call: Interval) {
        if let Some(RecordedEvent { point, .. }) = self.recorded_event(event) {
            // So that it ends after all the work that it waits for was launched, even if another thread has just recorded it.
            self.add_to_stream(stream, Item::Waits(point, Interval::new(call.start, clock::ticks() as i64)));
        }
    }

    /// A `call` has waited for it.
    pub fn finish_up_to(&self, RecordedEvent { stream, correlation, ticks, .. }: RecordedEvent, call: Interval) {
        self.launches.of(stream).finish(Some(stream), 0, correlation, || Item::EventFinished { call, recorded: ticks });
    }

    /// Any stream may be part of a capture, in which nothing waits.
    fn add_to_stream(&self, stream: StreamKey, item: Item) -> bool {
        let mut launches = self.launches.of(stream);
        !self.has_captures.load(Relaxed) && self.has_room(&launches) && launches.add_item(stream, item)
    }
}
