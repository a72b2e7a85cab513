//! `--light`: GPU work without CUPTI. `cli/light/preload.c` calls this around each function of the driver.
//!
//! A few operations get a pair of events. A thread of ours reads those, and estimates the rest. Most launches are of
//! kernels that have been seen before, and take a shortcut with no lock.

mod call;
mod call_slots;
mod collector;
mod copies;
mod default_order;
mod driver;
mod events;
mod family;
mod functions;
mod items;
mod kinds;
mod lane;
mod launcher;
mod launches;
mod local;
mod numbering;
mod own_streams;
mod pairs;
mod placement;
mod preload;
mod rows;
mod run;
mod sampling;
mod shortcut;
mod table;
mod times;
mod waits;

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use cuflow_format::{Correlation, NoteKind};
use foldhash::{HashMap, HashSet};

use self::collector::{Collector, Round};
pub use self::copies::Form;
use self::driver::Driver;
pub use self::driver::{GetAttributes, LEGACY_STREAM, PER_THREAD_STREAM, STREAM_NON_BLOCKING, gpu_at};
use self::events::Events;
pub use self::launcher::Launcher;
use self::launches::{Launches, Shards, StreamKey};
use self::numbering::Told;
pub use self::own_streams::Owner;
use self::own_streams::Owners;
pub use self::preload::check_preload;
use self::waits::RecordedEvents;
use crate::cupti::Worker;
use crate::os::clock;
use crate::os::isolation::{catch_panic, lock};
use crate::session::{Session, process};

/// How long anyone waits for one round of the collector. It may be stuck in the driver behind a kernel that never ends.
const TIMEOUT: Duration = Duration::from_millis(500);
/// How long an exit waits for work in flight.
const LAST_WAIT: Duration = Duration::from_millis(25);

/// With more operations waiting, new ones are counted as dropped.
const MAX_WAITING: usize = 1 << 19;

/// It has its cache lines to itself, since every thread writes it.
#[repr(align(128))]
struct Alone<T>(T);

pub struct Light {
    driver: Driver,
    launches: Shards,
    events: Mutex<Events>,
    recorded_events: Mutex<RecordedEvents>,
    /// The streams on which a capture began.
    captures: Mutex<HashSet<StreamKey>>,
    has_captures: AtomicBool,
    owners: Owners,
    /// The program has given a stream something that takes time and is no operation here, such as a host function.
    has_unknown_work: AtomicBool,
    /// By device, the references to its primary context that have been seen taken and not released. There may be more.
    references: Mutex<HashMap<c_int, u32>>,
    /// In this window of detail.
    told: Mutex<HashSet<Told>>,
    /// How many items the collector holds.
    held: AtomicUsize,
    /// Held while a stream of the program's is queried. Locked before `launches`.
    stream_queries: Mutex<()>,
    collector: Mutex<Collector>,
    worker: Worker,
    /// It changes as long as the collector gets on.
    progress: Alone<AtomicU64>,
    last_correlation: Alone<AtomicU64>,
    /// See [`sampling::rest_after`].
    rests_until: AtomicI64,
    /// Since when a stream has finished nothing of its work, or else zero.
    stalled_since: AtomicI64,
    should_repeat: AtomicBool,
    is_closed: AtomicBool,
}

impl Light {
    /// None if the driver is too old.
    #[cold]
    fn start(session: &'static Session) -> Option<&'static Self> {
        // It takes the loader's lock, whose holder may be waiting below.
        // SAFETY: it is the preloaded library's.
        let driver = unsafe { Driver::new(preload::PRELOAD.get()?.find_in_driver) };
        let start = || {
            let too_old = |function: &str| {
                format!("--light records no GPU work, since the driver has no {function}. It needs one for CUDA 12.3")
            };
            let driver = driver.inspect_err(|function| session.warn_incomplete(&too_old(function))).ok()?;
            session.note(NoteKind::Attached, 1, "--light, with no CUPTI");
            // SAFETY: the handler's library is never unloaded. It runs before those that the driver has registered.
            unsafe { libc::atexit(process::close_gpu_at_exit) };
            Some(Self {
                driver,
                launches: Shards::new(clock::now()),
                events: Mutex::default(),
                recorded_events: Mutex::default(),
                captures: Mutex::default(),
                has_captures: false.into(),
                owners: Owners::default(),
                has_unknown_work: false.into(),
                references: Mutex::default(),
                told: Mutex::default(),
                held: 0.into(),
                stream_queries: Mutex::default(),
                collector: Collector::new().into(),
                worker: Worker::default(),
                progress: Alone(0.into()),
                last_correlation: Alone(Correlation::FIRST_OF_LIGHT.0.into()),
                rests_until: 0.into(),
                stalled_since: 0.into(),
                should_repeat: false.into(),
                is_closed: false.into(),
            })
        };
        session.light.get_or_init(start).as_ref()
    }

    pub fn collect(&'static self, session: &'static Session) {
        self.run(session, if self.should_repeat.swap(false, Relaxed) { Round::Repeat } else { Round::Usual });
    }

    fn has_room(&self, launches: &Launches) -> bool {
        launches.waiting() + self.held.load(Relaxed) < MAX_WAITING
    }

    pub fn forget_what_cupti_was_told(&self) {
        lock(&self.told).clear();
    }

    /// It waits for as long as the driver holds the collector up, as the program's own call would.
    fn forget_contexts(&'static self, session: &'static Session) {
        while self.run(session, Round::Forget).is_none() && !self.is_closed.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// As of the last round, no work is running or waiting.
    pub fn has_reported_all(&self) -> bool {
        self.held.load(Relaxed) == 0 && self.worker.busy_for() < TIMEOUT
    }

    pub fn stalled_for(&self) -> Option<i64> {
        Some(self.stalled_since.load(Relaxed)).filter(|&since| since != 0).map(|since| clock::now() - since)
    }

    pub fn repeat_pending(&self) {
        self.should_repeat.store(true, Relaxed);
    }

    /// No thread of ours calls the driver after this.
    pub fn close(&'static self, session: &'static Session, timeout: Duration) {
        if self.is_closed.swap(true, Relaxed) {
            return;
        }
        let deadline = Instant::now() + LAST_WAIT;
        while self.run(session, Round::Eager).is_some_and(|left| left > 0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        if !self.run_last_round(session, timeout) {
            session.note(
                NoteKind::Incomplete,
                0,
                "the driver did not answer at the exit, so the last GPU work is missing",
            );
        }
        self.shut_down();
    }

    /// It gives up after `timeout` with no progress. A backlog on a busy host may take longer in all.
    fn run_last_round(&'static self, session: &'static Session, timeout: Duration) -> bool {
        let mut seen = (self.progress.0.load(Relaxed), Instant::now());
        loop {
            // One that panics is not tried again.
            let job = move || catch_panic(|| Some(lock(&self.collector).collect(self, session, Round::Last)));
            if let Some(left) = self.worker.run(TIMEOUT, job) {
                return left.is_some();
            }
            match self.progress.0.load(Relaxed) {
                progress if progress != seen.0 => seen = (progress, Instant::now()),
                _ if seen.1.elapsed() >= timeout => return false,
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// Only for the collector.
    fn note_progress(&self) {
        self.progress.0.store(self.progress.0.load(Relaxed) + 1, Relaxed);
    }

    pub fn shut_down(&self) {
        self.is_closed.store(true, Relaxed);
        self.worker.shut_down();
    }

    fn run(&'static self, session: &'static Session, round: Round) -> Option<usize> {
        self.worker.run(TIMEOUT, move || lock(&self.collector).collect(self, session, round))
    }
}
