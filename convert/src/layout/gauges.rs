//! Counter tracks: each GPU's queue depth and copy bandwidth, and the counters that a trace came with.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use cuflow_format::{Counter, Direction, Number};
use cuflow_timeline::{DenseMap, Event, Row};

use super::input::{has_waited, queues_joined};
use super::{Canvas, Payload, Series, TrackId, TrackKey};
use crate::fields;

/// A sample for each change would double what a viewer must hold. So in a process with more events than this, up to
/// [`THINNED_CHANGES`] changes within [`THINNED_TIME`] are drawn as their peak and their last value.
const EXACT_EVENTS: usize = 100_000;
const THINNED_CHANGES: u32 = 64;
const THINNED_TIME: i64 = 1_000_000;

pub struct Gauges {
    derives: bool,
    /// Otherwise what is launched would seem never to start.
    has_all_work: bool,
    changes_per_sample: u32,
    queues: DenseMap<u32, Gauge>,
    copies: BTreeMap<(u32, Direction), Copies>,
    imported: foldhash::HashMap<TrackKey, CounterTrack>,
}

/// A counter's track.
struct CounterTrack {
    track_id: TrackId,
    series: Arc<Series>,
}

/// A sum that goes up and down. It is kept in whole steps, so that it returns to exactly zero.
pub struct Gauge {
    track: CounterTrack,
    /// None for a count.
    steps_per_unit: Option<f64>,
    changes_per_sample: u32,
    value: i128,
    drawn: Option<i128>,
    /// The changes that are not drawn yet.
    changes: u32,
    first_change: i64,
    last_change: i64,
    peak: i128,
}

struct Copies {
    gauge: Gauge,
    /// The end and rate of each copy in flight.
    running: BinaryHeap<Reverse<(i64, i64)>>,
}

/// Bandwidth is summed in bytes a second.
const BYTES_PER_GB: f64 = 1e9;

impl Gauges {
    pub fn new(derives: bool, has_all_work: bool, events: usize) -> Self {
        let (queues, copies, imported) = Default::default();
        let changes_per_sample = if events > EXACT_EVENTS { THINNED_CHANGES } else { 1 };
        Self { derives, has_all_work, changes_per_sample, queues, copies, imported }
    }

    #[inline]
    pub(super) fn slice(&mut self, event: &Event, canvas: &mut Canvas) {
        if !self.derives || canvas.tracks.process.is_inspected(event.row) {
            return;
        }
        let time = event.time();
        queues_joined(time, event.launched()).for_each(|device| self.enqueue(device, time.start, 1, canvas));
        let Some(queue) = event.row.queue() else { return };
        if has_waited(time, event.launch()) {
            self.enqueue(queue.device, time.start, -1, canvas);
        }
        if let Row::Memcpy(copy) = event.row
            && let Some(rate) = fields::bandwidth(copy.bytes, time.duration())
        {
            let copies = self.copies.entry((queue.device, copy.direction)).or_insert_with(|| {
                let name = format!("{} bandwidth", copy.direction.name());
                let track = CounterTrack::new(Some(queue.device), &name, "GB/s", canvas);
                Copies { gauge: Gauge::new(track, Some(BYTES_PER_GB), self.changes_per_sample), running: [].into() }
            });
            let rate = (rate * BYTES_PER_GB).round() as i64;
            copies.end_until(time.start, canvas);
            copies.gauge.add(time.start, rate, canvas);
            copies.running.push(Reverse((time.end, rate)));
        }
    }

    pub(super) fn imported(&mut self, event: &Event, counter: &Counter, canvas: &mut Canvas) {
        let is_number = |value: &Number| !matches!(value, Number::Float(float) if !float.is_finite());
        let Some(value) = counter.value.filter(is_number) else { return canvas.undrawn += 1 };
        let (name, unit) = (event.chunk.text(counter.name), event.chunk.text(counter.unit));
        let track = (self.imported.entry(CounterTrack::key(counter.device, name, unit, canvas)))
            .or_insert_with(|| CounterTrack::new(counter.device, name, unit, canvas));
        track.draw(event.time().start, value, canvas);
    }

    pub(super) fn finish(&mut self, canvas: &mut Canvas) {
        let mut queues = std::mem::take(&mut self.queues).into_entries();
        queues.sort_by_key(|&(device, _)| device);
        queues.iter_mut().for_each(|(_, gauge)| gauge.flush(canvas));
        for copies in self.copies.values_mut() {
            copies.end_until(i64::MAX, canvas);
            copies.gauge.flush(canvas);
        }
    }

    /// A new gauge of bytes, thinned like the others.
    pub(super) fn bytes(&self, device: Option<u32>, name: &str, canvas: &mut Canvas) -> Gauge {
        Gauge::new(CounterTrack::new(device, name, "bytes", canvas), None, self.changes_per_sample)
    }

    #[inline]
    pub(super) fn enqueue(&mut self, device: u32, time: i64, change: i64, canvas: &mut Canvas) {
        if self.derives && self.has_all_work {
            let new = || {
                Gauge::new(CounterTrack::new(Some(device), "queue depth", "ops", canvas), None, self.changes_per_sample)
            };
            self.queues.entry_of_repeated(device, new).add(time, change, canvas);
        }
    }
}

impl Copies {
    fn end_until(&mut self, now: i64, canvas: &mut Canvas) {
        while let Some(&Reverse((end, rate))) = self.running.peek().filter(|first| first.0.0 <= now) {
            self.running.pop();
            self.gauge.add(end, -rate, canvas);
        }
    }
}

impl CounterTrack {
    fn key(device: Option<u32>, name: &str, unit: &str, canvas: &mut Canvas) -> TrackKey {
        TrackKey::Counter { device, name: canvas.tracks.intern(name), unit: canvas.tracks.intern(unit) }
    }

    fn new(device: Option<u32>, name: &str, unit: &str, canvas: &mut Canvas) -> Self {
        let key = Self::key(device, name, unit, canvas);
        let name = device.map_or_else(|| name.into(), |device| format!("GPU {device} {name}"));
        Self { track_id: canvas.tracks.choose_lane(key, |_| 0), series: Arc::new(Series { name, unit: unit.into() }) }
    }

    fn draw(&self, time: i64, value: Number, canvas: &mut Canvas) {
        canvas.draw(self.track_id, time, Payload::Sample { series: self.series.clone(), value });
    }
}

impl Gauge {
    fn new(track: CounterTrack, steps_per_unit: Option<f64>, changes_per_sample: u32) -> Self {
        let (value, drawn, changes, first_change, last_change, peak) = Default::default();
        Self { track, steps_per_unit, changes_per_sample, value, drawn, changes, first_change, last_change, peak }
    }

    /// Changes come in time order. Those at one time count as one.
    #[inline]
    pub(super) fn add(&mut self, time: i64, change: i64, canvas: &mut Canvas) {
        if self.changes == 0 || time > self.last_change {
            if self.changes >= self.changes_per_sample || time - self.first_change > THINNED_TIME {
                self.flush(canvas);
            }
            match self.changes {
                0 => (self.first_change, self.peak) = (time, 0),
                _ => self.peak = self.peak.max(self.value),
            }
            self.changes += 1;
            self.last_change = time;
        }
        self.value += i128::from(change);
    }

    pub(super) fn flush(&mut self, canvas: &mut Canvas) {
        let samples = [(self.first_change, self.peak, 2), (self.last_change, self.value, 1)];
        for (time, value, changes_needed) in samples {
            if self.changes >= changes_needed && self.drawn.replace(value) != Some(value) {
                let number =
                    self.steps_per_unit.map_or(Number::Int(value as i64), |steps| Number::Float(value as f64 / steps));
                self.track.draw(time, number, canvas);
            }
        }
        self.changes = 0;
    }
}
