//! One call of the driver, on the program's thread. Nothing here waits for the GPU.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use cuflow_format::Interval;

use super::Light;
use super::driver::Handle;
use super::functions::{Arguments, Function, Role, Shape};
use super::items::{Item, Timing};
use super::launches::{Begun, Chosen, Launch, Launches, Period, Stream, StreamKey, period};
use super::numbering::Told;
use super::pairs::Ahead;
use super::sampling::{CAN_PAD, rest_after};
use super::waits::RecordedEvent;
use crate::control::gate;
use crate::os::clock;
use crate::os::isolation::{lock, preserving_errno};
use crate::session::{Session, process};
use crate::thread::{self, Thread};

/// `cuStreamEndCapture` fails with these and leaves the capture open.
const STILL_CAPTURING: [c_int; 2] = [903, 908];
/// Recording has been on from the start, with no detail.
const FIRST_PERIOD: Period = 1;

pub struct Call {
    light: &'static Light,
    /// Zero while recording is off, or left to CUPTI.
    correlation: u64,
    start_ticks: u64,
    after: After,
}

/// What is left to do once the driver has answered.
enum After {
    Nothing,
    TakeBackOnFailure(&'static Mutex<Launches>),
    EndInRun,
    Add(Box<Chosen>),
    /// With no stream, all of the context.
    Finish(Option<StreamKey>, Handle),
    FinishUpTo(RecordedEvent),
    RememberEvent(Handle, StreamKey),
    WaitForEvent(Handle, StreamKey),
    CountReference(c_int),
    UndoCaptureOnFailure(StreamKey),
    EndCapture(StreamKey),
}

/// Decides whether the thread's call is recorded here. It is not while recording is off, or left to CUPTI.
fn period_of_call(thread: &mut Thread) -> Option<Period> {
    let (recording, detail) = (gate::generation(), thread.calls.begin_driver_call());
    (!recording.is_gap() && detail.is_gap()).then(|| period(recording, detail))
}

impl Call {
    pub fn begin(light: &'static Light, session: &'static Session, function: &Function, arguments: &Arguments) -> Self {
        let launch = thread::with(|thread| {
            let period = period_of_call(thread)?;
            thread.launcher.join(&mut thread.owner, session, light);
            let (correlation, start_ticks) =
                (thread.launcher.next_correlation(&light.last_correlation.0), clock::ticks());
            thread.launcher.call.enter(&mut thread.slots, function.name, correlation, start_ticks);
            thread.owner.iter().for_each(|owner| owner.set_call(correlation));
            Some(Launch { correlation, start_ticks, period, current: 0 })
        });
        let is_closed = light.is_closed.load(Relaxed);
        let after = (!is_closed).then(|| After::of(light, session, function, arguments, launch));
        let (correlation, start_ticks) = launch.map_or((0, 0), |launch| (launch.correlation, launch.start_ticks));
        Self { light, correlation, start_ticks, after: after.flatten().unwrap_or(After::Nothing) }
    }

    pub fn end(self, result: c_int) {
        let (Self { light, correlation, start_ticks, after }, ticks) = (self, clock::ticks());
        after.end(light, result, Interval::new(start_ticks as i64, ticks as i64), correlation);
        thread::with(|thread| {
            thread.calls.end_driver_call();
            if correlation != 0 {
                thread.launcher.call.exit(&mut thread.slots, result, ticks);
                thread.owner.iter().for_each(|owner| owner.set_call(0));
            }
        });
    }
}

impl After {
    /// None for work that goes into a capture.
    fn queue(light: &'static Light, stream: Handle, shape: Shape, launch: Launch) -> Option<Self> {
        let launch = Launch { current: light.driver.current_context(), ..launch };
        let key = StreamKey::new(stream, launch.current);
        let shard = light.launches.shard(key);
        let add_to_run = |Thread { launcher, .. }: &mut Thread| {
            let kind = launcher.untimed_kind(stream, key.context(), launch.period, &shape)?;
            launcher.add_to_run(kind, &shape, launch.correlation, launch.start_ticks);
            Some(Self::EndInRun)
        };
        if let added @ Some(_) = thread::with(add_to_run) {
            return added;
        }
        let mut launches = lock(shard);
        let is_usual = !light.has_captures.load(Relaxed) && light.has_room(&launches);
        let begun = is_usual.then(|| light.begin_operation(&mut launches, key, shape, launch)).flatten();
        drop(launches);
        Some(match begun.or_else(|| light.begin_slowly(key, shape, launch))? {
            Begun::Added => Self::TakeBackOnFailure(shard),
            Begun::Chosen(chosen) => Self::Add(light.begin_timing(chosen)),
        })
    }

    /// With no `launch`, the call is not recorded here.
    fn of(
        light: &'static Light,
        session: &'static Session,
        function: &Function,
        arguments: &Arguments,
        launch: Option<Launch>,
    ) -> Option<Self> {
        let stream = function.stream(arguments);
        if let Some(launch) = launch.filter(|_| function.role.queues_work()) {
            return Self::queue(light, stream, function.shape(arguments, &light.driver)?, launch);
        } else if function.role.queues_work() {
            let graph = (function.role == Role::Graph).then_some(arguments[0]);
            gate::DETAIL.is_open().then(|| light.tell_cupti_the_numbers(session, stream, graph));
            return None;
        }
        let current = (function.role != Role::Other).then(|| light.driver.current_context())?;
        let key = StreamKey::new(stream, current);
        match function.role {
            Role::BeginCapture => {
                let _no_query = lock(&light.stream_queries);
                return light.set_capturing(key, true).then_some(Self::UndoCaptureOnFailure(key));
            }
            Role::EndCapture => return Some(Self::EndCapture(key)),
            Role::StreamSync => return Some(Self::Finish(Some(key), current)),
            Role::NamedContextSync if arguments[0] != 0 => return Some(Self::Finish(None, arguments[0])),
            Role::ContextSync | Role::NamedContextSync => return Some(Self::Finish(None, current)),
            Role::RecordEvent => return Some(Self::RememberEvent(arguments[0], key)),
            Role::StreamWait => return launch.map(|_| Self::WaitForEvent(arguments[1], key)),
            Role::EventSync => return light.recorded_event(arguments[0]).map(Self::FinishUpTo),
            Role::UnknownWork => light.has_unknown_work.store(true, Relaxed),
            Role::DestroyStream => {
                let _no_query = lock(&light.stream_queries);
                light.launches.of(key).remove_streams(|it| it == key);
                lock(&light.told).remove(&Told::Stream(key));
            }
            Role::RetainContext => return Some(Self::CountReference(arguments[1] as c_int)),
            Role::ReleaseContext if light.outlives_release(arguments[0] as c_int) => {}
            Role::ReleaseContext | Role::DestroyContext => {
                lock(&light.references).clear();
                preserving_errno(|| light.forget_contexts(session));
            }
            Role::UnloadCode => light.launches.each().for_each(|mut launches| launches.forget_code()),
            Role::DestroyGraph => light.launches.forget_graph(arguments[0]),
            _ => {}
        }
        None
    }

    fn end(self, light: &Light, result: c_int, call: Interval, correlation: u64) {
        match self {
            Self::TakeBackOnFailure(shard) if result != 0 => lock(shard).failed.push(correlation),
            Self::EndInRun => thread::with(|thread| thread.launcher.end_in_run(light, result)),
            Self::Add(mut chosen) => {
                chosen.timing = chosen.timing.and_then(|timing| light.end_timing(chosen.stream, timing, result));
                let is_alone = thread::with(|thread| thread.launcher.is_alone(&light.last_correlation.0));
                let is_crowded = !is_alone && chosen.kind.may_go_untimed();
                let pair = chosen.timing.filter(|_| is_crowded).map(|it| Interval::new(it.opening.start, it.closed));
                if let Some(until) = pair.and_then(rest_after) {
                    light.rests_until.store(until, Relaxed);
                }
                if result == 0 {
                    chosen.kind.learn_facts(|| light.driver.kernel(chosen.kind.shape.code()));
                    if !light.launches.of(chosen.stream.key).add(*chosen, correlation, call) {
                        process::count_dropped();
                    }
                }
            }
            Self::CountReference(device) if result == 0 => *lock(&light.references).entry(device).or_default() += 1,
            Self::RememberEvent(event, stream) if result == 0 => {
                light.remember_event(event, stream, correlation, call.start)
            }
            Self::WaitForEvent(event, stream) if result == 0 => light.add_stream_wait(stream, event, call),
            Self::Finish(..) | Self::FinishUpTo(_) if result != 0 || correlation == 0 => {}
            Self::FinishUpTo(event) => light.finish_up_to(event, call),
            Self::Finish(Some(key), context) => {
                light.launches.of(key).finish(Some(key), context, correlation, || Item::Finished(call))
            }
            Self::Finish(None, context) => {
                light.launches.each().for_each(|mut it| it.finish(None, context, correlation, || Item::Finished(call)))
            }
            Self::UndoCaptureOnFailure(stream) if result != 0 => _ = light.set_capturing(stream, false),
            Self::EndCapture(stream) if !STILL_CAPTURING.contains(&result) => _ = light.set_capturing(stream, false),
            _ => {}
        }
    }
}

impl Light {
    /// Counts the release of a reference to a device's primary context. False if that may be the last.
    fn outlives_release(&self, device: c_int) -> bool {
        let mut references = lock(&self.references);
        let left = references.entry(device).or_default();
        *left = left.saturating_sub(1);
        *left > 0
    }

    /// Returns whether that is a change.
    fn set_capturing(&self, key: StreamKey, is_capturing: bool) -> bool {
        let mut captures = lock(&self.captures);
        let has_changed = if is_capturing { captures.insert(key) } else { captures.remove(&key) };
        self.has_captures.store(!captures.is_empty(), SeqCst);
        self.launches.each().for_each(|mut launches| launches.close_runs());
        has_changed
    }

    /// For a stream that is new, or while any is being captured.
    #[cold]
    fn begin_slowly(&self, key: StreamKey, shape: Shape, launch: Launch) -> Option<Begun> {
        let (driver, known) = (&self.driver, self.launches.of(key).stream(key));
        (!driver.is_capturing(key.0)).then_some(())?;
        if let Some(id) = key.thread() {
            thread::with(|thread| _ = thread.owner.get_or_insert_with(|| self.owners.add(id)));
        }
        let new = || {
            let (id, context) = (driver.stream_id(key.0)?, driver.context_of(key.0)?);
            Some(Stream { key, id, context, is_blocking: driver.is_blocking(key.0) })
        };
        let (stream, mut launches) = (known.or_else(new)?, self.launches.begin_using(key));
        if !self.has_room(&launches) {
            process::count_dropped();
            return None;
        }
        launches.add_stream(stream, launch.period, launch.period == FIRST_PERIOD);
        self.begin_operation(&mut launches, key, shape, launch)
    }

    fn begin_operation(&self, launches: &mut Launches, key: StreamKey, shape: Shape, launch: Launch) -> Option<Begun> {
        let begun = thread::with(|thread| launches.begin(key, shape, launch, &self.launches, &mut thread.launcher));
        // Any stream may join a capture, by waiting for an event.
        self.has_captures.load(SeqCst).then(|| launches.close_runs());
        begun
    }

    /// None while it is captured, when the driver may not be asked.
    pub fn stream_id(&self, stream: Handle) -> Option<u32> {
        (!self.driver.is_capturing(stream)).then(|| self.driver.stream_id(stream))?
    }

    #[inline(never)]
    fn begin_timing(&self, mut chosen: Box<Chosen>) -> Box<Chosen> {
        let (driver, stream) = (&self.driver, chosen.stream);
        let rests = chosen.kind.may_go_untimed() && clock::now() < self.rests_until.load(Relaxed);
        chosen.timing = chosen.timing.filter(|_| !rests).and_then(|timing| {
            let events = lock(&self.events).take_pair(stream.context)?;
            let events = events.map(|event| if event == 0 { driver.create_event().unwrap_or(0) } else { event });
            let can_record = !events.contains(&0) && !driver.is_capturing(stream.key.0);
            let (start, mut ahead) = (clock::now(), timing.ahead);
            if can_record && ahead == Ahead::Padding && !driver.pad(stream.key.0) {
                CAN_PAD.store(false, Relaxed);
                ahead = Ahead::Unknown;
            }
            if can_record && driver.record(events[0], stream.key.0) {
                return Some(Timing { events, opening: Interval::new(start, clock::now()), ahead, ..timing });
            }
            lock(&self.events).give_back(stream.context, events);
            None
        });
        chosen
    }

    fn end_timing(&self, stream: Stream, mut timing: Timing, result: c_int) -> Option<Timing> {
        if result == 0 && self.driver.record(timing.events[1], stream.key.0) {
            timing.closed = clock::now();
            return Some(timing);
        }
        lock(&self.events).give_back(stream.context, timing.events);
        None
    }
}
