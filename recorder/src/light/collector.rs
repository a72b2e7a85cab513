//! Takes the program's operations in rounds, and reads the events of those that were timed.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::{Context, Interval, Queue};

use super::driver::{Driver, Handle, LEGACY_STREAM};
use super::items::Timing;
use super::lane::Lane;
use super::pairs::ClockOffset;
use super::{Light, default_order};
use crate::os::clock::{self, Calibration};
use crate::os::isolation::lock;
use crate::session::Session;

/// The driver gives the time between events as an `f32`, so a context's are measured from one that is at most this old.
const REFERENCE_LIFE: i64 = 100_000_000;

pub struct Collector {
    calibration: Calibration,
    contexts: BTreeMap<Handle, Gpu>,
    streams: BTreeMap<u32, Lane>,
}

pub struct Gpu {
    /// Its device and context.
    pub queue: Queue,
    /// An event, and its time on the GPU's clock.
    reference: Option<(Handle, i64)>,
    offset: ClockOffset,
    pub used_events: Vec<Handle>,
}

/// How far a round goes with work that is not known to have ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    Usual,
    /// Unfinished work is reported again, for a new segment or a snapshot.
    Repeat,
    /// A stream is asked even if it has just been given work.
    Eager,
    /// All is written as an estimate, and every context forgotten.
    Forget,
    /// Likewise, but what is still running has no time.
    Last,
}

impl Collector {
    pub fn new() -> Self {
        Self { calibration: Calibration::begin(), contexts: BTreeMap::new(), streams: BTreeMap::new() }
    }

    /// Returns how many items are left.
    pub fn collect(&mut self, light: &Light, session: &Session, round: Round) -> usize {
        let is_final = matches!(round, Round::Forget | Round::Last);
        let (mut taken, mut failed) = (Vec::new(), foldhash::HashSet::default());
        for mut launches in light.launches.each() {
            is_final.then(|| launches.close_runs());
            let mut spare = |id| self.streams.get_mut(&id).map(|lane| std::mem::take(&mut lane.spare));
            taken.extend(launches.take_items(|stream| spare(stream.id).unwrap_or_default()));
            failed.extend(launches.failed.drain(..));
            is_final.then(|| launches.forget_contexts());
        }
        is_final.then(|| light.launches.forget_graphs());
        let spare = is_final.then(|| lock(&light.events).forget_contexts());
        let rate = self.calibration.rate();
        for (stream, items) in taken {
            let lane = self.streams.entry(stream.id).or_insert_with(|| Lane::new(stream));
            lane.add(items, |ticks| rate.time_of(ticks as u64));
            light.note_progress();
        }
        self.streams.values_mut().filter(|_| !failed.is_empty()).for_each(|lane| lane.take_back(&failed));
        default_order::add_waits(self.streams.values_mut());
        self.write_lanes(light, session, round);
        let tables = Vec::from_iter(light.launches.each().filter_map(|launches| launches.table()));
        // Together, or shapes that are in no table would spend the budget before those that were passed over could.
        light.launches.turns.earn_until(clock::now());
        tables.iter().for_each(|table| table.update_weights());
        for (&context, gpu) in &mut self.contexts {
            if is_final {
                gpu.used_events.extend(gpu.reference.map(|(event, _)| event));
                gpu.used_events.drain(..).for_each(|event| light.driver.destroy_event(event));
            }
            lock(&light.events).give_back(context, gpu.used_events.drain(..));
        }
        if let Some(spare) = spare {
            spare.into_iter().for_each(|event| light.driver.destroy_event(event));
            light.driver.enter(0);
            (self.contexts, self.streams) = Default::default();
        }
        self.streams.retain(|&id, lane| {
            lane.len() > 0 || light.launches.of(lane.stream.key).stream(lane.stream.key).is_some_and(|it| it.id == id)
        });
        light.stalled_since.store(self.streams.values().filter_map(Lane::stalled_since).min().unwrap_or(0), Relaxed);
        let held = self.streams.values().map(|lane| lane.len()).sum();
        light.held.store(held, Relaxed);
        held
    }

    fn write_lanes(&mut self, light: &Light, session: &Session, round: Round) {
        let mut ends = Vec::from_iter(self.streams.values().map(Lane::busy_until));
        ends.sort_unstable();
        let has_unknown_work = light.has_unknown_work.load(Relaxed);
        let others_until = if has_unknown_work { i64::MAX } else { ends.iter().nth_back(1).copied().unwrap_or(0) };
        let mut lanes = Vec::from_iter(self.streams.values_mut().filter(|lane| lane.len() > 0));
        lanes.iter_mut().for_each(|lane| lane.begin_round(others_until));
        // A lane stops where it waits for another, and goes on once that has got there.
        let (mut ready, mut reached) = (Vec::from_iter((0..lanes.len()).rev()), Vec::new());
        let mut waiting = foldhash::HashMap::<_, Vec<usize>>::default();
        while let Some(at) = ready.pop() {
            let gpu = Gpu::enter(&mut self.contexts, lanes[at], light, session);
            lanes[at].advance(light, gpu, session, &mut reached);
            ready.extend(reached.drain(..).filter_map(|point| waiting.remove(&point)).flatten());
            lanes[at].awaited().into_iter().for_each(|point| waiting.entry(point).or_default().push(at));
        }
        for lane in lanes {
            let gpu = Gpu::enter(&mut self.contexts, lane, light, session);
            lane.end_round(light, gpu, session, round);
            light.note_progress();
        }
    }
}

impl Gpu {
    fn enter<'a>(all: &'a mut BTreeMap<Handle, Self>, lane: &Lane, light: &Light, session: &Session) -> &'a mut Self {
        light.driver.enter(lane.stream.context);
        all.entry(lane.stream.context).or_insert_with_key(|&context| Self::new(light, context, session))
    }

    fn new(light: &Light, context: Handle, session: &Session) -> Self {
        let driver = &light.driver;
        let (device, context) = (driver.device(), driver.context_id(context).unwrap_or(0));
        let no_capture = lock(&light.stream_queries);
        let default_stream = (!light.has_captures.load(Relaxed)).then(|| driver.stream_id(LEGACY_STREAM)).flatten();
        drop(no_capture);
        let events = &mut session.packer().events;
        device.write(events);
        events.push(Context { id: context, device: device.id, default_stream });
        let queue = Queue { device: device.id, context, ..Queue::default() };
        Self { queue, reference: None, offset: ClockOffset::default(), used_events: Vec::new() }
    }

    /// When the first event happened, on the host's clock.
    pub fn start(&mut self, driver: &Driver, timing: &Timing) -> Option<(i64, i64)> {
        let on_gpu =
            self.reference.map_or(Some(0), |(event, time)| Some(time + driver.elapsed(event, timing.events[0])?))?;
        Some((on_gpu, self.offset.host_time(on_gpu, timing.opening, clock::now(), timing.ahead)))
    }

    /// From the first event to the second, on the host's clock. The events are then free for others.
    pub fn take_events(&mut self, driver: &Driver, timing: &Timing) -> Option<Interval> {
        let ([first, second], (on_gpu, start)) = (timing.events, self.start(driver, timing)?);
        let duration = driver.elapsed(first, second)?;
        let is_old = self.reference.is_none_or(|(_, time)| on_gpu - time > REFERENCE_LIFE);
        let unused = if is_old { self.reference.replace((first, on_gpu)).map(|(event, _)| event) } else { Some(first) };
        self.used_events.extend(unused.into_iter().chain([second]));
        Some(Interval::new(start, start + duration))
    }
}
