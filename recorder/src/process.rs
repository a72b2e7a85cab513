//! Which session this process has, through its first event, its forks and its exit.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard, Once};

use crate::guest::{guard, say, unnoticed};
use crate::nvtx::Names;
use crate::session::{Session, Stage, lock};
use crate::{clock, thread};

/// They outlive a fork. The lock is held across it, so that the child finds them whole.
static NAMES: Mutex<Names> = Mutex::new(Names::NONE);

/// The session's address is kept in a page that the kernel zeroes in a child. A child has neither its
/// parent's mappings nor its writer, and may record before our fork handler runs, or without one.
static CURRENT: AtomicPtr<AtomicPtr<Session>> = AtomicPtr::new((&raw const IN_ORDINARY_MEMORY).cast_mut());
static IN_ORDINARY_MEMORY: AtomicPtr<Session> = AtomicPtr::new(null_mut());

/// Set when a recording could not start or has closed.
static IS_OVER: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD_FOR_FORK: ManuallyDrop<RefCell<Option<MutexGuard<'static, Names>>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

unsafe extern "C" {
    fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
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
            current().inspect(|session| session.pool.count_dropped(1));
        }));
        clock::choose_ticks();
        thread::set_up();
        // SAFETY: the page is new, zeroed and never unmapped. The handlers' library is never unloaded.
        unsafe {
            let (access, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let page = libc::mmap(null_mut(), size_of::<usize>(), access, private, -1, 0);
            if page != libc::MAP_FAILED && libc::madvise(page, size_of::<usize>(), libc::MADV_WIPEONFORK) == 0 {
                CURRENT.store(page.cast(), Release);
            }
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child));
        }
    });
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.with(|held| held.replace(Some(lock(&NAMES))));
}

extern "C" fn after_fork() {
    HELD_FOR_FORK.with(|held| held.take());
}

extern "C" fn after_fork_in_child() {
    // For kernels before 4.14, which zero no page.
    IN_ORDINARY_MEMORY.store(null_mut(), Release);
    after_fork();
}

/// Works inside the program's own fork handlers too, where this thread already holds the lock.
pub fn with_names<T>(body: impl FnOnce(&mut Names) -> T) -> T {
    HELD_FOR_FORK.with(|held| match held.borrow_mut().as_mut() {
        Some(names) => body(names),
        None => body(&mut lock(&NAMES)),
    })
}

#[inline(always)]
fn place_of_current() -> &'static AtomicPtr<Session> {
    // SAFETY: it points at a static, or at a page that is never unmapped.
    unsafe { &*CURRENT.load(Acquire) }
}

#[inline(always)]
pub fn current() -> Option<&'static Session> {
    // SAFETY: the pointer is null or a session that was leaked.
    unsafe { place_of_current().load(Acquire).as_ref() }
}

/// This process's session, begun if need be. None if it is not recording.
pub fn start() -> Option<&'static Session> {
    if IS_OVER.load(Relaxed) {
        return None;
    }
    current().or_else(|| {
        unnoticed(|| {
            with_names(|names| {
                if current().is_none() && !IS_OVER.load(Relaxed) {
                    match Session::begin(names) {
                        Ok(session) => place_of_current().store(std::ptr::from_ref(session).cast_mut(), Release),
                        Err(cause) => {
                            stop();
                            say(&format!("not recording: {cause}"));
                        }
                    }
                }
                current()
            })
        })
    })
}

pub fn is_over() -> bool {
    IS_OVER.load(Relaxed)
}

pub fn stop() {
    IS_OVER.store(true, Relaxed);
}

pub extern "C" fn close_gpu_at_exit() {
    crate::cupti::inspect::exit();
    guard(|| current().inspect(|session| session.advance_to(Stage::GpuClosed)));
}

/// Runs among the libraries' destructors, after the program's exit handlers. A handler that it registers
/// for no library runs after all of them, so the events of every destructor are still written.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn close(_: *mut c_void) {
        guard(|| current().inspect(|session| session.advance_to(Stage::Closed)));
    }
    extern "C" fn close_last() {
        // SAFETY: the handler's library is never unloaded.
        if !IS_OVER.load(Relaxed) && unsafe { __cxa_atexit(close, null_mut(), null_mut()) } != 0 {
            close(null_mut());
        }
    }
    close_last
};
