//! The session's life cycle: it starts with the process's first event, is not inherited by a fork, and closes at the
//! exit.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU32, AtomicU64};

use super::{Session, Stage};
use crate::control::requests::Requests;
use crate::nvtx::Names;
use crate::os::isolation::{catch_panic, preserving_errno, say};
use crate::os::signals::{self, Caller, OwnedLock};
use crate::os::{clock, pages};
use crate::thread;
use crate::writer::maintenance;

/// How long other threads wait for the one that starts the session. After that their events are counted as dropped.
const START_TIMEOUT_NANOSECONDS: i64 = 5_000_000_000;

/// State that a forked child must not inherit. The child has neither its parent's mappings nor its writer, and may
/// record before our fork handler runs, or without one. So this is kept in a page that the kernel zeroes in a child.
#[repr(C)]
pub struct State {
    session: AtomicPtr<Session>,
    /// Held while the session starts, and across a fork, so that no child gets a session that is half made.
    lock: OwnedLock,
    /// Counts forks made by a signal handler that interrupted the lock's holder.
    nested_forks: AtomicU32,
    /// When the session began to start, or zero.
    begun_at: AtomicI64,
    /// Events for which there was no session yet.
    early_drops: AtomicU64,
    pub requests: Requests,
}

static STATE: AtomicPtr<State> = AtomicPtr::new((&raw const IN_ORDINARY_MEMORY).cast_mut());
// SAFETY: it consists of atomics, for which zeros are valid.
static IN_ORDINARY_MEMORY: State = unsafe { std::mem::zeroed() };

/// Set when a recording could not start or has closed.
static IS_OVER: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
}

/// Prepares the library, without yet making a file.
pub fn set_up() {
    const DONE: u32 = u32::MAX;
    /// The pid of the process that is setting up. Unlike with a `Once`, a child that is forked meanwhile can take over.
    static SETTING_UP: AtomicU32 = AtomicU32::new(0);
    if SETTING_UP.load(Acquire) == DONE {
        return;
    }
    signals::deferring(|| {
        let pid = std::process::id();
        if SETTING_UP.fetch_update(Acquire, Acquire, |who| (who != pid && who != DONE).then_some(pid)).is_ok() {
            catch_panic(set_up_once);
            SETTING_UP.store(DONE, Release);
        }
        signals::wait_until(clock::now() + START_TIMEOUT_NANOSECONDS, || SETTING_UP.load(Acquire) == DONE);
    });
}

fn set_up_once() {
    // The library has its own copy of std, so this leaves the hook of a Rust program alone.
    std::panic::set_hook(Box::new(|panic| {
        static SAID: AtomicBool = AtomicBool::new(false);
        if !SAID.swap(true, Relaxed) {
            say(&format!("the recording may be incomplete, because of a bug in cuflow: {panic}"));
        }
        current().inspect(|session| session.pool.count_dropped(1));
    }));
    clock::choose_ticks();
    thread::set_up();
    // SAFETY: the page is new, zeroed and never unmapped. The handlers' library is never unloaded.
    unsafe {
        if let Some(page) = pages::map(size_of::<State>())
            && libc::madvise(page.as_ptr().cast(), size_of::<State>(), libc::MADV_WIPEONFORK) == 0
        {
            STATE.store(page.as_ptr().cast(), Release);
        }
        libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child));
    }
}

extern "C" fn before_fork() {
    let state = state();
    if state.lock.is_mine() {
        state.nested_forks.fetch_add(1, Relaxed);
    } else {
        preserving_errno(|| signals::wait_until(clock::now() + START_TIMEOUT_NANOSECONDS, || state.lock.try_lock()));
    }
}

extern "C" fn after_fork() {
    let state = state();
    if state.lock.is_mine() && state.nested_forks.fetch_update(Relaxed, Relaxed, |forks| forks.checked_sub(1)).is_err()
    {
        state.lock.unlock();
    }
}

/// For kernels before 4.14, which zero no page.
extern "C" fn after_fork_in_child() {
    // SAFETY: it consists of atomics, for which zeros are valid, and a child has only this thread.
    unsafe { (&raw const IN_ORDINARY_MEMORY).cast_mut().write_bytes(0, 1) };
}

#[inline(always)]
pub fn state() -> &'static State {
    // SAFETY: it points at a static, or at a page that is never unmapped.
    unsafe { &*STATE.load(Acquire) }
}

#[inline(always)]
pub fn current() -> Option<&'static Session> {
    // SAFETY: the pointer is null or a session that was leaked.
    unsafe { state().session.load(Acquire).as_ref() }
}

#[inline(always)]
pub fn is_current(session: *const Session) -> bool {
    state().session.load(Acquire).cast_const() == session
}

/// True from before the session reads [`Names`]. So a new name is either read then, or its thread sees this and records
/// it.
pub fn has_begun() -> bool {
    state().begun_at.load(SeqCst) != 0
}

/// This process's session, begun if need be. None if it is not recording, or cannot begin to just now.
#[inline]
pub fn start() -> Option<&'static Session> {
    if IS_OVER.load(Relaxed) { None } else { current().or_else(begin) }
}

#[cold]
fn begin() -> Option<&'static Session> {
    preserving_errno(|| {
        // Starting a thread allocates.
        if signals::caller() == Caller::HandlerInAllocator {
            return None;
        }
        let state = state();
        // If this thread holds the lock, we are in one of the program's own fork handlers, or in a signal handler.
        let was_mine = state.lock.is_mine();
        let since = Some(state.begun_at.load(SeqCst)).filter(|&time| time != 0).unwrap_or_else(clock::now);
        let may_go_on = || was_mine || current().is_some() || state.lock.try_lock();
        signals::wait_until(since + START_TIMEOUT_NANOSECONDS, may_go_on);
        let begun = signals::deferring(|| {
            let is_first = state.lock.is_mine() && !has_begun() && !is_over();
            let begun = is_first.then(|| catch_panic(begin_session)).flatten();
            if is_first && begun.is_none() {
                stop();
            }
            if !was_mine {
                state.lock.unlock();
            }
            begun
        });
        begun.into_iter().for_each(maintenance::close_dead_recordings);
        current()
    })
}

fn begin_session() -> Option<&'static Session> {
    state().begun_at.store(clock::now().max(1), SeqCst);
    let session = Session::begin(&Names).inspect_err(|cause| say(&format!("not recording: {cause}"))).ok()?;
    state().session.store(std::ptr::from_ref(session).cast_mut(), Release);
    report_early_drops(session);
    Some(session)
}

#[cold]
pub fn count_dropped() {
    match current() {
        _ if is_over() => {}
        Some(session) => session.pool.count_dropped(1),
        None => _ = state().early_drops.fetch_add(1, Relaxed),
    }
}

pub fn report_early_drops(session: &Session) {
    session.pool.count_dropped(state().early_drops.swap(0, Relaxed));
}

pub fn is_over() -> bool {
    IS_OVER.load(Relaxed)
}

pub fn stop() {
    IS_OVER.store(true, Relaxed);
}

pub extern "C" fn close_gpu_at_exit() {
    crate::cupti::inspect::exit();
    catch_panic(|| current().inspect(|session| session.advance_to(Stage::GpuClosed)));
}

/// Runs among the libraries' destructors, after the program's exit handlers. It registers one more handler, tied to no
/// library, which runs after all destructors. So their events are still written.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn close(_: *mut c_void) {
        thread::at_exit();
        if let Some(session) = current() {
            session.pool.drop_deferred();
            catch_panic(|| session.advance_to(Stage::Closed));
        }
    }
    extern "C" fn close_last() {
        // SAFETY: the handler's library is never unloaded.
        if !IS_OVER.load(Relaxed) && unsafe { __cxa_atexit(close, null_mut(), null_mut()) } != 0 {
            close(null_mut());
        }
    }
    close_last
};
