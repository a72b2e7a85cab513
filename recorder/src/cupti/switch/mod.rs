//! Detaches CUPTI from a running program while recording is off, and attaches it again.
//!
//! Switching its activity kinds off leaves most of its cost. Only `cuptiFinalize` ends that, but it frees memory that
//! other threads' calls and the GPU's work in flight may be using. So one thread, at the exit of a call, waits until
//! the GPU has drained, while every other thread is held at the exit of its own call. That is the only point at which a
//! thread can safely return into a detached CUPTI. A thread that began to launch work meanwhile could crash, so CUPTI
//! stays attached unless no thread can.

pub mod barrier;
pub mod ids;
mod python;
mod quiescence;
pub mod threads;

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32};
use std::time::{Duration, Instant};

use cuflow_format::NoteKind;
use cuflow_job::settings::{Calls, Capture, Time};

use self::barrier::Change;
use self::python::Python;
use self::threads::{ThreadSnapshot, Threads};
use super::activity::flush::FlushPermit;
use super::activity::kinds;
use super::calls::{external, roles};
use super::library::{CUDA_12_6, CUDA_13_0_UPDATE_1};
use super::{Gpu, abi, attach, attached, inspect, thread_names};
use crate::control::gate::Generation;
use crate::os::ffi::thread_id;
use crate::os::isolation::{catch_panic, lock, preserving_errno};
use crate::os::{clock, libraries};
use crate::session::Session;
use crate::thread;

/// How long threads are held for the GPU to drain. It is busy meanwhile, so this costs a job little.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long threads are held while we wait for another thread to stop.
const THREAD_TIMEOUT: Duration = Duration::from_millis(50);
/// A pause after attaching, for calls that were under way, so that their work is not recorded without them.
pub const SETTLE_TIME: Duration = Duration::from_millis(10);
/// With `--api none`, calls are observed for this long before detaching, to learn which threads launch work.
const OBSERVATION_TIME: i64 = 1_000_000_000;
/// How long Python's main thread has to reach its next bytecode.
const PYTHON_TIMEOUT: i64 = 1_000_000_000;
/// Time for a thread that began an operator just before Python stopped to reach its CUDA call.
const PYTHON_SETTLE_TIME: Duration = Duration::from_millis(2);
/// After this many failed attempts, we only switch the activity kinds off.
const ATTEMPTS_TO_DETACH: u32 = 4;
/// This long after the last failure, one more attempt is allowed.
const RETRY_AFTER_GIVING_UP: i64 = 600_000_000_000;
/// The delay before the first retry. It doubles with each attempt.
const FIRST_RETRY: i64 = 250_000_000;
const NEVER: i64 = i64::MAX;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Attachment {
    #[default]
    Recording,
    /// Subscribed, with GPU work and calls switched off.
    Dormant,
    Detached,
}

/// Changed under one lock, which is also held while CUPTI is changed.
#[derive(Default)]
pub struct State {
    pub attachment: Attachment,
    /// `--flush kernel` has given up waiting for work that is still running.
    pub is_flush_overdue: bool,
    /// Callbacks are enabled for every function that CUPTI hooks.
    has_hooked_callbacks: bool,
    /// Consecutive failures to detach, counted across gaps.
    failed_attempts: u32,
    last_failure: i64,
    retry_at: i64,
    has_asked_python: bool,
    has_been_interrupted: bool,
    has_remarked: bool,
}

impl State {
    fn remark_once(&mut self, session: &Session, cause: &str) {
        if !std::mem::replace(&mut self.has_remarked, true) {
            let text = match session.settings.is_light {
                true => {
                    format!("CUPTI stayed attached after the detail, which slows launches by about a tenth: {cause}")
                }
                false => format!("CUPTI stayed attached while recording was off, which slows launches: {cause}"),
            };
            session.note(NoteKind::Remark, 0, &text);
        }
    }
}

/// The state of switching that the program's threads share.
pub struct Switch {
    pub threads: Threads,
    /// When to next try detaching CUPTI, or switching it off.
    due: AtomicI64,
    /// A thread has begun to use the GPU since the latest attempt to detach was announced.
    is_interrupted: AtomicBool,
    python: Option<Python>,
    /// The time that `due` was postponed to, so that Python can call us first.
    due_after_python: AtomicI64,
    /// How many graphs PyTorch is capturing. CUPTI stays for them, to report their nodes.
    pub open_captures: AtomicU32,
    pub traces_in_hardware: AtomicBool,
    pub has_graphs: AtomicBool,
    pub has_host_functions: AtomicBool,
}

impl Switch {
    pub fn new() -> Self {
        Self {
            threads: Threads::new(),
            due: NEVER.into(),
            is_interrupted: false.into(),
            python: Python::find(),
            due_after_python: 0.into(),
            open_captures: 0.into(),
            traces_in_hardware: false.into(),
            has_graphs: false.into(),
            has_host_functions: false.into(),
        }
    }

    fn is_due(&self) -> bool {
        clock::now() >= self.due.load(Acquire) && self.open_captures.load(Acquire) == 0
    }
}

/// What became of one try at detaching.
enum DetachOutcome {
    Detached,
    GpuIsBusy,
    ThreadIsRunning,
}

/// Python calls this with its lock held.
extern "C" fn python_has_stopped(_: *mut c_void) -> c_int {
    if let Some((session, gpu)) = attached() {
        let Switch { due, due_after_python, .. } = &gpu.switch;
        // This fails if recording has started meanwhile.
        if due.compare_exchange(due_after_python.load(Relaxed), clock::now(), Release, Relaxed).is_ok() {
            gpu.pass_exit(session, true);
        }
    }
    0
}

impl Gpu {
    /// Call before shutting the gate. CUPTI is detached at the exit of a call, `linger` from now or later.
    pub fn pause(&self, session: &Session, linger: Time) {
        self.ids.gaps().begin();
        self.with_state(|state| {
            let settings = &session.settings;
            if self.has_whole_graphs(settings) {
                return state.remark_once(session, "it can crash if it starts to time whole graphs that already exist");
            }
            if self.switch.traces_in_hardware.load(Relaxed) {
                return state.remark_once(session, "hardware tracing cannot be switched off");
            }
            if state.attachment == Attachment::Recording && !std::mem::replace(&mut state.has_hooked_callbacks, true) {
                // SAFETY: the subscription is live while CUPTI is attached.
                let _ = unsafe { roles::enable(&self.cupti, self.subscriber(), roles::HOOKED, settings.calls) };
            }
            if clock::now() - state.last_failure > RETRY_AFTER_GIVING_UP {
                state.failed_attempts = state.failed_attempts.min(ATTEMPTS_TO_DETACH - 1);
            }
            let linger = linger.nanoseconds.max(if settings.calls == Calls::None { OBSERVATION_TIME } else { 0 });
            self.switch.due.store(state.retry_at.max(clock::now() + linger), Release);
        });
    }

    pub fn count_capture(&self, begins: bool) {
        let count = |open: u32| if begins { open.checked_add(1) } else { open.checked_sub(1) };
        _ = self.switch.open_captures.fetch_update(Release, Relaxed, count);
    }

    /// Call before opening the gate.
    pub fn resume(&self, session: &Session) {
        // Also stored before the lock is taken, to end an attempt that is under way.
        self.switch.due.store(NEVER, Release);
        self.with_state(|state| {
            self.switch.due.store(NEVER, Release);
            state.has_asked_python = false;
            let outcome = match std::mem::replace(&mut state.attachment, Attachment::Recording) {
                Attachment::Recording => return,
                Attachment::Dormant => attach::record_work(self, &session.settings),
                Attachment::Detached => thread_names::naming_new_threads(|| attach::reattach(self, session))
                    .inspect(|()| inspect::enable_callbacks(self, session)),
            };
            if let Err(cause) = outcome {
                self.mark_lost(session, &format!("CUPTI could not be attached again: {cause}"));
                self.disable_tracing();
            }
            std::thread::sleep(SETTLE_TIME);
        });
        self.ids.gaps().end();
    }

    /// Call at the entry of a thread's outermost call, if that is in a gap or its first since one.
    #[cold]
    pub(super) fn enter_near_gap(&self, correlation: u32, generation: Generation, is_first: bool, uses_gpu: bool) {
        preserving_errno(|| {
            match is_first {
                true => self.ids.gaps().add_edge(correlation, generation.is_gap()),
                false => self.ids.gaps().add(correlation),
            }
            if !self.switch.threads.pass_entry() && uses_gpu {
                self.switch.is_interrupted.store(true, Relaxed);
            }
        });
    }

    /// Call at the exit of a thread's outermost call.
    #[cold]
    pub(super) fn exit_in_gap(&'static self, session: &'static Session) {
        if self.switch.is_due() {
            self.pass_exit(session, false);
        }
    }

    fn pass_exit(&'static self, session: &'static Session, is_python_stopped: bool) {
        preserving_errno(|| {
            let threads = &self.switch.threads;
            let (member, can_lead) = thread::with(|thread| {
                let registration = &mut thread.calls.registration;
                Some((registration.member(threads), registration.can_lead()))
            })?;
            let lead =
                || catch_panic(|| self.with_state(|state| self.try_to_switch_off(session, state, is_python_stopped)));
            threads.pass_exit(member, can_lead.then_some(lead));
            Some(())
        });
    }

    fn thread_snapshot(&self) -> ThreadSnapshot {
        ThreadSnapshot::of(&self.switch.threads, self.epoch())
    }

    fn try_to_switch_off(&'static self, session: &'static Session, state: &mut State, is_python_stopped: bool) {
        if state.attachment != Attachment::Recording || !self.switch.is_due() {
            return;
        }
        let reason_to_stay = self.reason_to_stay(session, state);
        if let Some(cause) = reason_to_stay
            && (!self.can_switch_kernels_off() || self.untraced.has_conditional_nodes.load(Relaxed))
        {
            self.switch.due.store(NEVER, Release);
            return state.remark_once(session, cause);
        }
        let is_pytorch = self.version >= CUDA_13_0_UPDATE_1
            && libraries::paths().iter().any(|library| libraries::is_named(library, "libtorch_cuda"));
        let has_asked_python = std::mem::take(&mut state.has_asked_python);
        if is_pytorch && reason_to_stay.is_none() && !is_python_stopped && !has_asked_python && self.ask_python() {
            state.has_asked_python = true;
            return;
        }
        // SAFETY: a plain value. Otherwise each flush makes a record, which takes another buffer.
        unsafe { (self.cupti.disable)(abi::ACTIVITY_KIND_OVERHEAD) };
        let has_succeeded = match reason_to_stay {
            None if lock(&self.collector).pending.is_stalled() => false,
            None => self.detach_once_drained(session, is_pytorch && is_python_stopped),
            Some(_) => self.switch_off_once_alone(session),
        };
        if !has_succeeded {
            if kinds::is_wanted(abi::ACTIVITY_KIND_OVERHEAD, &session.settings) {
                // SAFETY: a plain value.
                unsafe { (self.cupti.enable)(abi::ACTIVITY_KIND_OVERHEAD) };
            }
            state.last_failure = clock::now();
            state.retry_at = state.last_failure + (FIRST_RETRY << state.failed_attempts.min(8));
            if is_pytorch {
                state.retry_at = state.retry_at.max(self.thread_snapshot().unsettled_until);
            }
            self.switch.due.store(state.retry_at, Release);
            state.failed_attempts += 1;
            return;
        }
        self.switch.due.store(NEVER, Release);
        self.epoch.fetch_add(1, Release);
        state.has_hooked_callbacks = false;
        if let Some(cause) = reason_to_stay {
            state.attachment = Attachment::Dormant;
            state.failed_attempts = state.failed_attempts.min(ATTEMPTS_TO_DETACH);
            state.remark_once(session, cause);
            self.untraced.has_been_switched_off.store(true, Relaxed);
        } else {
            (state.attachment, state.failed_attempts) = (Attachment::Detached, 0);
            state.has_been_interrupted = self.switch.is_interrupted.load(Relaxed);
            self.untraced.has_been_detached.store(true, Relaxed);
        }
    }

    /// Puts the attempt off until Python has stopped its other threads for us. False if it cannot be asked.
    fn ask_python(&self) -> bool {
        let python = self.switch.python.as_ref().filter(|_| thread_id() == std::process::id());
        let is_asked = python.is_some_and(|python| python.call_soon(python_has_stopped));
        if is_asked {
            let due = clock::now() + PYTHON_TIMEOUT;
            self.switch.due_after_python.store(due, Relaxed);
            self.switch.due.store(due, Release);
        }
        is_asked
    }

    fn reason_to_stay(&self, session: &Session, state: &State) -> Option<&'static str> {
        // In CUDA 13, a graph launched while kernels were off faults once CUPTI has been detached and attached.
        let has_unsafe_graphs =
            self.untraced.has_been_switched_off.load(Relaxed) && self.switch.has_graphs.load(Relaxed);
        if session.settings.capture == Some(Capture::Profiler) {
            Some("it must watch for cudaProfilerStart")
        } else if session.settings.memory.is_any_tracked() {
            Some("it must follow allocations")
        } else if inspect::is_loaded() {
            Some("kernels are being inspected, or the program has saved a checkpoint")
        } else if session.settings.has_external_ids || external::are_in_use(&self.cupti) {
            Some("detaching would lose the program's external ids")
        } else if self.version < CUDA_12_6 {
            // Graphs that are built in a gap cannot be seen, so it is no use to look for them.
            Some("before CUDA 12.6, detaching crashes a program that has graphs")
        } else if self.untraced.has_conditional_nodes.load(Relaxed) {
            Some("it would lose track of the loops in the program's graphs")
        } else if state.has_been_interrupted {
            Some("a new thread once began to use the GPU while it was being detached")
        } else if state.failed_attempts >= ATTEMPTS_TO_DETACH || has_unsafe_graphs {
            Some("the GPU did not drain, or another thread could have called CUDA while it was being detached")
        } else {
            None
        }
    }

    fn detach_once_drained(&'static self, session: &'static Session, is_python_stopped: bool) -> bool {
        if is_python_stopped {
            std::thread::sleep(PYTHON_SETTLE_TIME);
        }
        let start = Instant::now();
        let mut last_busy = start;
        while start.elapsed() < DRAIN_TIMEOUT && last_busy.elapsed() < THREAD_TIMEOUT && self.switch.is_due() {
            if !self.thread_snapshot().is_any_in_call && !self.is_flushing() {
                let flush = FlushPermit::of(self);
                self.flusher.run(THREAD_TIMEOUT, move || flush.run(session));
            }
            self.switch.is_interrupted.store(false, Relaxed);
            match self.switch.threads.announce(Change::Detach, || self.detach_if_safe(session, is_python_stopped)) {
                DetachOutcome::Detached => return true,
                DetachOutcome::GpuIsBusy => last_busy = Instant::now(),
                DetachOutcome::ThreadIsRunning => {}
            }
            barrier::pause();
        }
        false
    }

    fn detach_if_safe(&self, session: &Session, is_python_stopped: bool) -> DetachOutcome {
        let snapshot = self.thread_snapshot();
        // A call takes its buffer before it ends, so the buffers are counted after the threads.
        let is_busy = || !self.buffers.lent().is_empty() || self.is_flushing();
        if snapshot.is_any_in_call || is_busy() {
            return DetachOutcome::GpuIsBusy;
        }
        let is_stopped = is_python_stopped && snapshot.is_pytorch_stopped()
            || snapshot.is_program_stopped(self.switch.has_host_functions.load(Relaxed));
        // A thread that now sleeps may have made a call since the first snapshot.
        let snapshot = self.thread_snapshot();
        if !is_stopped || snapshot.is_any_in_call || is_busy() {
            return DetachOutcome::ThreadIsRunning;
        }
        lock(&self.collector).are_buffers_invalid = true;
        // SAFETY: all work has ended and been flushed, and no thread can launch more, as CUPTI asks.
        unsafe { (self.cupti.finalize)() };
        self.subscriber.store(std::ptr::null_mut(), Release);
        self.abandon_buffers(session);
        self.ids.restart(snapshot.last_id);
        self.untraced.forget_modules();
        DetachOutcome::Detached
    }

    fn switch_off_once_alone(&self, session: &Session) -> bool {
        let start = Instant::now();
        let attempt = || {
            let is_alone = !self.thread_snapshot().is_any_in_call && !self.is_flushing();
            if is_alone {
                attach::stop_recording_work(self, &session.settings);
                inspect::enable_callbacks(self, session);
            }
            is_alone
        };
        while start.elapsed() < THREAD_TIMEOUT && self.switch.is_due() {
            if self.switch.threads.announce(Change::SwitchOff, attempt) {
                return true;
            }
            barrier::pause();
        }
        false
    }
}
