//! One process's recording, from its first event to its exit. A forked child starts its own.

use std::cell::RefCell;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::Duration;

use cuflow_format::live::{Packer, Pool, slots_path};
use cuflow_format::{Encoder, Interval, Note, NoteKind};

use crate::clock::{self, Calibration};
use crate::cupti::Gpu;
use crate::identity::Identity;
use crate::message::{say, with_signals_blocked};
use crate::nvtx::Names;
use crate::settings::{self, Settings};
use crate::writer::Recording;
use crate::{guard, thread};

/// How long an exit waits for a stuck disk or driver. After that the file stays unfinished.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Running,
    /// CUPTI has been drained, and must not be called again: the driver is shutting down.
    GpuClosed,
    Closed,
}

pub struct Session {
    pub settings: Settings,
    /// For each of the two pools: slots, and CUPTI's buffers.
    pub pool_bytes: usize,
    pub pool: Pool<'static>,
    pub gpu: OnceLock<Gpu>,
    pid: u32,
    packer: Mutex<Packer>,
    writer: OnceLock<std::thread::Thread>,
    writer_id: AtomicU32,
    wanted: Mutex<Stage>,
    reached: (Mutex<Stage>, Condvar),
}

/// What outlives a fork. Its lock is held across the fork, so the child finds it whole.
#[derive(Default)]
pub struct Inherited {
    pub names: Names,
}

static INHERITED: Mutex<Option<Inherited>> = Mutex::new(None);
static CURRENT: AtomicPtr<Session> = AtomicPtr::new(std::ptr::null_mut());
/// Set when a recording could not start or has closed.
static IS_OVER: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD_FOR_FORK: RefCell<std::mem::ManuallyDrop<Option<MutexGuard<'static, Option<Inherited>>>>> =
        const { RefCell::new(std::mem::ManuallyDrop::new(None)) };
}

/// A panic under a lock has been reported, and is no reason for another.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn with_inherited<T>(body: impl FnOnce(&mut Inherited) -> T) -> T {
    body(lock(&INHERITED).get_or_insert_default())
}

/// Prepares the library, without yet making a file.
pub fn set_up() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // The library has its own copy of std, so this leaves the hook of a Rust program alone.
        std::panic::set_hook(Box::new(|panic| {
            static SAID: AtomicBool = AtomicBool::new(false);
            if !SAID.swap(true, Relaxed) {
                say(&format!("the recording may be incomplete, through a fault in cuflow: {panic}"));
            }
            if let Some(session) = current() {
                session.pool.count_dropped(1);
            }
        }));
        clock::choose_ticks();
        thread::set_up();
        // SAFETY: the handlers are ours, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child)) };
    });
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.with_borrow_mut(|held| **held = Some(lock(&INHERITED)));
}

extern "C" fn after_fork() {
    HELD_FOR_FORK.with_borrow_mut(|held| **held = None);
}

/// The parent's mappings and writer thread are not here, so its session is forgotten untouched.
extern "C" fn after_fork_in_child() {
    CURRENT.store(std::ptr::null_mut(), Release);
    thread::forget_parent();
    after_fork();
}

#[inline]
pub fn current() -> Option<&'static Session> {
    // SAFETY: the pointer is null or a session that was leaked.
    unsafe { CURRENT.load(Acquire).as_ref() }
}

/// This process's session, begun if need be. None if it is not recording.
pub fn start() -> Option<&'static Session> {
    if IS_OVER.load(Relaxed) {
        return None;
    }
    current().or_else(|| {
        with_inherited(|inherited| {
            if current().is_none() && !IS_OVER.load(Relaxed) {
                match Session::begin(&inherited.names) {
                    Ok(session) => CURRENT.store(std::ptr::from_ref(session).cast_mut(), Release),
                    Err(cause) => {
                        IS_OVER.store(true, Relaxed);
                        say(&format!("not recording: {cause}"));
                    }
                }
            }
            current()
        })
    })
}

pub extern "C" fn close_gpu_at_exit() {
    guard(|| current().inspect(|session| session.advance_to(Stage::GpuClosed)));
}

pub extern "C" fn close_at_exit() {
    guard(|| current().inspect(|session| session.advance_to(Stage::Closed)));
}

impl Session {
    fn begin(names: &Names) -> Result<&'static Self, String> {
        let calibration = Calibration::begin();
        let (settings, pool_bytes) = (Settings::from_environment()?, settings::memory_bytes()? / 2);
        let identity = Identity::of_this_process();
        let folder = settings.folder.clone();
        let failed = |error: io::Error| format!("cannot write in {}: {error}", folder.display());
        let (path, file) = identity.create_file(&folder).map_err(failed)?;

        let begun = Pool::create(&slots_path(&path), identity.owner, pool_bytes).and_then(|pool| {
            let mut events = Encoder::new(identity.owner.source);
            identity.describe(&mut events);
            names.describe(&mut events);
            let session: &Self = Box::leak(Box::new(Self {
                settings,
                pool_bytes,
                pool,
                gpu: OnceLock::new(),
                pid: identity.owner.pid,
                packer: Mutex::new(Packer::new(events, clock::now())),
                writer: OnceLock::new(),
                writer_id: AtomicU32::new(0),
                wanted: Mutex::new(Stage::Running),
                reached: (Mutex::new(Stage::Running), Condvar::new()),
            }));
            let recording = Recording::begin(session, path.clone(), file, calibration)?;
            let writer = std::thread::Builder::new().name("cuflow".into());
            let run = move || {
                session.writer_id.store(thread::system_id(), Relaxed);
                recording.run();
            };
            let writer = with_signals_blocked(|| writer.spawn(run))?;
            session.writer.get_or_init(|| writer.thread().clone());
            Ok(session)
        });
        begun.map_err(failed).inspect_err(|_| drop([slots_path(&path), path].map(std::fs::remove_file)))
    }

    /// Held only while packing, never while writing.
    pub fn packer(&self) -> MutexGuard<'_, Packer> {
        lock(&self.packer)
    }

    pub fn note(&self, kind: NoteKind, count: u64, text: &str) {
        let time = Interval::at(clock::now());
        self.packer().events.push_with(|notes| Note { kind, time, count, text: notes.text(text) });
    }

    /// Tells the user, now and in the file, that events will be missing.
    pub fn complain(&self, text: &str) {
        say(text);
        self.note(NoteKind::Incomplete, 0, text);
    }

    pub fn writer_id(&self) -> u32 {
        self.writer_id.load(Relaxed)
    }

    pub fn wake_writer(&self) {
        self.writer.get().inspect(|writer| writer.unpark());
    }

    pub fn wanted(&self) -> Stage {
        *lock(&self.wanted)
    }

    pub fn reach(&self, stage: Stage) {
        IS_OVER.fetch_or(stage == Stage::Closed, Relaxed);
        *lock(&self.reached.0) = stage;
        self.reached.1.notify_all();
    }

    fn advance_to(&self, stage: Stage) {
        // A child made by a bare clone runs no fork handler.
        if self.pid != std::process::id() {
            return;
        }
        let before = std::mem::replace(&mut *lock(&self.wanted), stage);
        self.wake_writer();
        let (reached, changed) = &self.reached;
        let reached = lock(reached);
        let has_timed_out_before = *reached < before;
        if !has_timed_out_before {
            drop(changed.wait_timeout_while(reached, EXIT_PATIENCE, |reached| *reached < stage));
        }
    }
}
