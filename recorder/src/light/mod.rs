//! `--light`: GPU work without CUPTI. `cli/light/preload.c` calls this around each function of the driver.
//!
//! A few operations get a pair of events. A thread of ours reads those, and estimates the rest.

mod call;
mod collector;
mod copies;
mod driver;
mod events;
mod functions;
mod kinds;
mod launches;
mod placement;
mod sampling;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use cuflow_format::{Interval, NoteKind};
use foldhash::HashSet;

use self::call::Call;
use self::collector::{Collector, Round};
use self::driver::{Driver, Find};
use self::events::Events;
use self::functions::{Arguments, Function};
use self::launches::{Shards, StreamKey};
use crate::cupti::Worker;
use crate::os::clock;
use crate::os::isolation::{catch_panic, lock, preserving_errno};
use crate::session::{Session, process};

/// How long anyone waits for the collector, which may be stuck in the driver behind a kernel that never ends.
const TIMEOUT: Duration = Duration::from_millis(500);
/// How long an exit waits for work in flight.
const LAST_WAIT: Duration = Duration::from_millis(25);

/// Above all of CUPTI's.
const FIRST_CORRELATION: u64 = 1 << 40;

static FIND: OnceLock<Find> = OnceLock::new();

/// It has its cache lines to itself, since every thread writes it.
#[repr(align(128))]
struct Alone<T>(T);

pub struct Light {
    driver: Driver,
    launches: Shards,
    events: Mutex<Events>,
    /// The streams on which a capture began.
    captures: Mutex<HashSet<StreamKey>>,
    has_captures: AtomicBool,
    /// The streams whose numbers CUPTI has been told in this window of detail.
    told_streams: Mutex<HashSet<StreamKey>>,
    /// How many items the collector holds.
    held: AtomicUsize,
    /// Held while a stream of the program's is queried. Locked before `launches`.
    stream_queries: Mutex<()>,
    collector: Mutex<Collector>,
    worker: Worker,
    last_correlation: Alone<AtomicU64>,
    /// See [`sampling::rest_after`].
    rests_until: AtomicI64,
    detail_start: AtomicI64,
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
        let driver = unsafe { Driver::new(*FIND.get()?) };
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
                captures: Mutex::default(),
                has_captures: false.into(),
                told_streams: Mutex::default(),
                held: 0.into(),
                stream_queries: Mutex::default(),
                collector: Collector::new().into(),
                worker: Worker::default(),
                last_correlation: Alone(FIRST_CORRELATION.into()),
                rests_until: 0.into(),
                detail_start: 0.into(),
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

    /// Notes each window of detail, at its end.
    pub fn detail_changes(&self, session: &Session, begins: bool) {
        let now = clock::now();
        let window = Interval::new(self.detail_start.swap(now, Relaxed), now);
        if !begins {
            lock(&self.told_streams).clear();
            session.packer().events.note(NoteKind::Detail, window, 1, "CUPTI timed all GPU work");
        }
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

    /// The driver is not called after this.
    pub fn close(&'static self, session: &'static Session) {
        if self.is_closed.swap(true, Relaxed) {
            return;
        }
        let deadline = Instant::now() + LAST_WAIT;
        while self.run(session, Round::Eager).is_some_and(|left| left > 0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        if self.run(session, Round::Last).is_none() {
            session.note(
                NoteKind::Incomplete,
                0,
                "the driver did not answer at the exit, so the last GPU work is missing",
            );
        }
        self.shut_down();
    }

    pub fn shut_down(&self) {
        self.is_closed.store(true, Relaxed);
        self.worker.shut_down();
    }

    fn run(&'static self, session: &'static Session, round: Round) -> Option<usize> {
        self.worker.run(TIMEOUT, move || lock(&self.collector).collect(self, session, round))
    }
}

/// Call as CUDA starts. It does not, if the driver has been armed for core dumps.
pub fn check_preload(session: &Session) {
    // SAFETY: the name is a C string.
    if unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"cuflow_light_preload".as_ptr()) }.is_null() {
        session.warn_incomplete(
            "--light records no CUDA call or GPU work of this process, since something has overwritten LD_PRELOAD. Have it add to that \
             variable instead",
        );
    }
}

type Scratch = MaybeUninit<Option<Call>>;
const _: () = assert!(size_of::<Scratch>() <= 24 * 8, "SCRATCH_WORDS there");

struct Described {
    function: Function,
    begin: fn(&Function, &Arguments, &mut Scratch),
}

/// `struct recorder` there.
#[repr(C)]
struct Recorder {
    describe: unsafe extern "C" fn(*const c_char, c_int, *mut c_void, Find) -> Option<&'static Described>,
    begin: extern "C" fn(&Described, &Arguments, &mut Scratch),
    end: unsafe extern "C" fn(&mut Scratch, result: c_int),
}

#[unsafe(no_mangle)]
extern "C" fn cuflow_light_recorder() -> &'static Recorder {
    &Recorder { describe, begin, end }
}

unsafe extern "C" fn describe(
    name: *const c_char,
    is_per_thread: c_int,
    real: *mut c_void,
    find: Find,
) -> Option<&'static Described> {
    preserving_errno(|| {
        process::set_up();
        FIND.get_or_init(|| find);
        // SAFETY: the names are C strings, and `find` is the preloaded library's.
        let (name, is_named) =
            unsafe { (CStr::from_ptr(name).to_str().ok()?, |name: &CStr| find(name.as_ptr()) == real) };
        let function = Function::named(name, is_per_thread != 0, is_named)?;
        let begin = match Function::COMMON.iter().position(|common| *common == function) {
            Some(0) => begin_call::<0>,
            Some(1) => begin_call::<1>,
            _ => begin_call::<{ usize::MAX }>,
        };
        Some(&*Box::leak(Box::new(Described { function, begin })))
    })
}

extern "C" fn begin(Described { function, begin }: &Described, arguments: &Arguments, scratch: &mut Scratch) {
    begin(function, arguments, scratch);
}

fn begin_call<const KNOWN: usize>(function: &Function, arguments: &Arguments, scratch: &mut Scratch) {
    let scratch = scratch.write(None);
    catch_panic(
        #[inline(always)]
        || {
            let session = process::start()?;
            let light =
                session.light.get().map_or_else(|| preserving_errno(|| Light::start(session)), Option::as_ref)?;
            *scratch = Some(Call::begin::<KNOWN>(light, session, function, arguments));
            Some(())
        },
    );
}

/// # Safety
/// `scratch` must have been through `begin`, and is used up.
unsafe extern "C" fn end(scratch: &mut Scratch, result: c_int) {
    // SAFETY: the caller's promise.
    let call = unsafe { scratch.assume_init_read() };
    catch_panic(|| call.map(|call| call.end(result)));
}
