//! Takes CUPTI out of a running program for a gap, and puts it back.
//!
//! Switching its kinds off leaves most of its cost. Only `cuptiFinalize` ends that, and it frees what other threads'
//! calls and the GPU's work in flight may be using. So the first thread to leave a call waits until the GPU has
//! drained and every other thread is out of CUDA, holding each at the exit of its call. That is the one place where a
//! thread can return into a CUPTI that has gone.
//!
//! A thread that wakes meanwhile cannot be held, and can crash: often if it launches a graph, rarely otherwise. So we
//! must hold every thread that has launched a graph and, unless they only ever take turns as PyTorch's do, every
//! thread that has made a call lately. If one wakes all the same, this process is not detached again.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, fence};
use std::time::{Duration, Instant};

use cuflow_format::NoteKind;

use super::presence::{Place, Survey, survey};
use super::{Gpu, abi, attach, external, inspect, roles};
use crate::gate::Stretch;
use crate::session::{Session, lock};
use crate::settings::{Capture, Graphs, Time};
use crate::{clock, guard, thread, unnoticed};

/// How long threads are held for the GPU to drain. It is busy meanwhile, so this costs a job little.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
/// How long they are held for another thread.
const THREAD_PATIENCE: Duration = Duration::from_millis(50);
/// For calls that were under way as CUPTI attached, so that their work is not recorded without them.
const SETTLING: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_micros(100);
/// After this many, we settle for switching the kinds off.
const ATTEMPTS_TO_DETACH: u32 = 4;
/// And this long after the last, we make one more.
const FRESH_START: i64 = 600_000_000_000;
/// It doubles with each attempt.
const FIRST_RETRY: i64 = 250_000_000;
const NEVER: i64 = i64::MAX;

const NO_MEETING: u8 = 0;
const HOLDING_EXITS: u8 = 1;
/// In CUDA 12, switching kernels off while another thread launches one can deadlock the program.
const HOLDING_ENTRIES_TOO: u8 = 2;
const DETACHING: u8 = 3;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Recording,
    /// Subscribed, with GPU work and calls switched off.
    Dormant,
    Detached,
}

/// Changed under one lock, which is also held while CUPTI is called.
#[derive(Default)]
pub struct State {
    pub link: Link,
    /// `--flush kernel` has given up waiting for work that is still running.
    pub is_flush_overdue: bool,
    /// We hear of every call that CUPTI acts on.
    hears_hooked_calls: bool,
    /// In a row, over any number of gaps.
    failed_attempts: u32,
    last_failure: i64,
    retry_at: i64,
    /// In CUDA 13, a graph launched while kernels were off faults once CUPTI has been detached and attached.
    has_been_dormant: bool,
    has_remarked: bool,
}

impl State {
    fn remark_once(&mut self, session: &Session, cause: &str) {
        if !std::mem::replace(&mut self.has_remarked, true) {
            let text = format!("CUPTI stayed attached while recording was off, which slows launches: {cause}");
            session.note(NoteKind::Remark, 0, &text);
        }
    }
}

pub struct Departure {
    due: AtomicI64,
    meeting: AtomicU8,
    /// In this epoch, two threads have been in CUDA at once.
    is_concurrent: AtomicBool,
    has_been_disturbed: AtomicBool,
}

impl Departure {
    pub fn new() -> Self {
        Self {
            due: NEVER.into(),
            meeting: NO_MEETING.into(),
            is_concurrent: false.into(),
            has_been_disturbed: false.into(),
        }
    }

    #[inline]
    pub fn look_for_company(&self, has_company: impl FnOnce() -> bool) {
        if !self.is_concurrent.load(Relaxed) && has_company() {
            self.is_concurrent.store(true, Relaxed);
        }
    }

    fn is_anyone_missing(&self, survey: &Survey) -> bool {
        survey.is_graph_thread_away || survey.is_caller_away && self.is_concurrent.load(Relaxed)
    }

    fn is_due(&self) -> bool {
        clock::now() >= self.due.load(Acquire)
    }

    fn wait_while(&self, is_held: impl Fn(u8) -> bool) {
        while is_held(self.meeting.load(Acquire)) {
            std::thread::sleep(POLL);
        }
    }
}

impl Gpu {
    /// Call before shutting the gate. CUPTI goes at the exit of a call, `linger` from now or later.
    pub fn pause(&self, session: &Session, linger: Time) {
        self.ids.gaps().begin();
        self.with_state(|state| {
            if session.settings.graphs == Graphs::Whole {
                return state.remark_once(session, "it can crash if it starts to time whole graphs that already exist");
            }
            if state.link == Link::Recording && !std::mem::replace(&mut state.hears_hooked_calls, true) {
                // SAFETY: the subscription is live while the link is.
                let _ = unsafe { roles::enable(&self.cupti, self.subscriber(), roles::HOOKED, session.settings.calls) };
            }
            if clock::now() - state.last_failure > FRESH_START {
                state.failed_attempts = state.failed_attempts.min(ATTEMPTS_TO_DETACH - 1);
            }
            self.departure.due.store(state.retry_at.max(clock::now() + linger.nanoseconds), Release);
        });
    }

    /// Call before opening the gate.
    pub fn resume(&self, session: &Session) {
        // Before the lock too, which ends a meeting that is under way.
        self.departure.due.store(NEVER, Release);
        self.with_state(|state| {
            self.departure.due.store(NEVER, Release);
            let outcome = match std::mem::replace(&mut state.link, Link::Recording) {
                Link::Recording => return,
                Link::Dormant => attach::record_work(self, &session.settings),
                Link::Detached => attach::again(self, session).inspect(|()| inspect::listen(self, session)),
            };
            if let Err(cause) = outcome {
                self.lose(session, &format!("CUPTI could not be attached again: {cause}"));
                self.step_aside();
            }
            std::thread::sleep(SETTLING);
        });
        self.ids.gaps().end();
    }

    /// Call at the entry of a thread's outermost call, if that is in a gap or its first since one.
    #[cold]
    pub(super) fn enter_near_gap(&self, correlation: u32, stretch: Stretch, is_first: bool) {
        if self.departure.meeting.load(Acquire) == DETACHING {
            // The sooner we are out of CUPTI's frames, the better.
            return self.departure.has_been_disturbed.store(true, Relaxed);
        }
        unnoticed(|| {
            match is_first {
                true => self.ids.gaps().add_edge(correlation, stretch.is_gap()),
                false => self.ids.gaps().add(correlation),
            }
            // Either we see the meeting, or it sees that we are in a call.
            fence(SeqCst);
            self.departure.wait_while(|meeting| meeting == HOLDING_ENTRIES_TOO);
        });
    }

    /// Call at the exit of a thread's outermost call.
    #[cold]
    pub(super) fn exit_in_gap(&self, session: &Session) {
        let departure = &self.departure;
        if !departure.is_due() {
            return;
        }
        unnoticed(|| {
            let epoch = self.epoch();
            let move_to = |place| thread::with(|thread| thread.calls.presence.move_to(place, epoch));
            move_to(Place::Waiting);
            if departure.meeting.compare_exchange(NO_MEETING, HOLDING_EXITS, SeqCst, Acquire).is_ok() {
                guard(|| self.with_state(|state| self.meet(session, state)));
                departure.meeting.store(NO_MEETING, Release);
            }
            departure.wait_while(|meeting| meeting != NO_MEETING);
            move_to(Place::Away);
        });
    }

    fn survey(&self) -> Survey {
        survey(self.epoch())
    }

    fn meet(&self, session: &Session, state: &mut State) {
        if state.link != Link::Recording || !self.departure.is_due() {
            return;
        }
        let obstacle = self.obstacle_to_detaching(session, state);
        // SAFETY: a plain value. Otherwise each flush makes a record, which takes another buffer.
        unsafe { (self.cupti.disable)(abi::ACTIVITY_KIND_OVERHEAD) };
        let has_left = match obstacle {
            None if lock(&self.harvest).stall.is_stalled() => false,
            None => self.detach_once_drained(session),
            Some(_) => self.switch_off_once_alone(session),
        };
        if !has_left {
            if attach::is_wanted(abi::ACTIVITY_KIND_OVERHEAD, &session.settings) {
                // SAFETY: a plain value.
                unsafe { (self.cupti.enable)(abi::ACTIVITY_KIND_OVERHEAD) };
            }
            state.last_failure = clock::now();
            state.retry_at = state.last_failure + (FIRST_RETRY << state.failed_attempts.min(8));
            self.departure.due.store(state.retry_at, Release);
            state.failed_attempts += 1;
            return;
        }
        self.departure.due.store(NEVER, Release);
        self.epoch.fetch_add(1, Release);
        self.departure.is_concurrent.store(false, Relaxed);
        state.hears_hooked_calls = false;
        state.failed_attempts = if obstacle.is_some() { state.failed_attempts.min(ATTEMPTS_TO_DETACH) } else { 0 };
        state.link = if obstacle.is_some() { Link::Dormant } else { Link::Detached };
        state.has_been_dormant |= obstacle.is_some();
        obstacle.inspect(|cause| state.remark_once(session, cause));
    }

    fn obstacle_to_detaching(&self, session: &Session, state: &State) -> Option<&'static str> {
        if session.settings.capture == Some(Capture::Profiler) {
            Some("it must watch for cudaProfilerStart")
        } else if session.settings.memory.is_any_tracked() {
            Some("it must follow allocations")
        } else if inspect::is_loaded() {
            Some("kernels are being inspected, or the program has saved a checkpoint")
        } else if session.settings.has_external_ids || external::are_in_use(&self.cupti) {
            Some("detaching would lose the program's external ids")
        } else if self.departure.has_been_disturbed.load(Relaxed) {
            Some("a thread once called CUDA while it was being detached")
        } else if state.failed_attempts >= ATTEMPTS_TO_DETACH || state.has_been_dormant && self.survey().has_graphs {
            Some("the GPU did not drain, or the threads that call CUDA could not all be held at once")
        } else {
            None
        }
    }

    fn detach_once_drained(&self, session: &Session) -> bool {
        let start = Instant::now();
        let mut all_seen = start;
        while start.elapsed() < DRAIN_PATIENCE && all_seen.elapsed() < THREAD_PATIENCE && self.departure.is_due() {
            if !self.survey().is_any_in_cuda {
                self.flush(session, 0);
            }
            // A call takes its buffer before it ends, so the threads are surveyed on both sides of the buffers.
            let (before, is_drained, after) = (self.survey(), self.buffers.lent().is_empty(), self.survey());
            let is_anyone_missing = self.departure.is_anyone_missing(&after);
            if !is_anyone_missing {
                all_seen = Instant::now();
            }
            if is_drained && !before.is_any_in_cuda && !after.is_any_in_cuda && !is_anyone_missing {
                self.departure.meeting.store(DETACHING, Release);
                // SAFETY: this is the exit of a call, as CUPTI asks, and see above for the rest.
                unsafe { (self.cupti.finalize)() };
                self.subscriber.store(std::ptr::null_mut(), Release);
                self.abandon_buffers(session);
                self.ids.restart(after.last_id);
                return true;
            }
            std::thread::sleep(POLL);
        }
        false
    }

    fn switch_off_once_alone(&self, session: &Session) -> bool {
        let start = Instant::now();
        while start.elapsed() < THREAD_PATIENCE && self.departure.is_due() {
            self.departure.meeting.store(HOLDING_ENTRIES_TOO, Relaxed);
            fence(SeqCst);
            if !self.survey().is_any_in_cuda {
                attach::stop_recording_work(self, &session.settings);
                inspect::listen(self, session);
                return true;
            }
            self.departure.meeting.store(HOLDING_EXITS, Release);
            std::thread::sleep(POLL);
        }
        false
    }
}
