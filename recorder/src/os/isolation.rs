//! Keeps the recorder's panics, messages and threads from affecting the traced program.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use super::signals::blocking_all_but;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// Keeps a panic from unwinding into the program. Any code that C calls and that may panic must run inside this.
#[inline(always)]
pub fn catch_panic<T: Default>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_default()
}

/// [`catch_panic`] for work that makes system calls. It restores `errno`, and turns thread cancellation off meanwhile.
pub fn preserving_errno<T: Default>(body: impl FnOnce() -> T) -> T {
    let mut cancellation = 0;
    // SAFETY: both variables are this thread's own.
    let errno = unsafe {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancellation);
        *libc::__errno_location()
    };
    let result = catch_panic(body);
    // SAFETY: as above.
    unsafe {
        *libc::__errno_location() = errno;
        pthread_setcancelstate(cancellation, &mut cancellation);
    }
    result
}

/// Starts a thread that takes none of the program's signals. The first word of its name must be `cuflow`.
///
/// std's threads take the loader's lock, which a library's constructor may hold while it waits for us.
pub fn spawn(name: &CStr, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    type Body = Box<dyn FnOnce() + Send>;
    extern "C" fn run(body: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box below, given to this thread alone.
        catch_panic(unsafe { Box::from_raw(body.cast::<Body>()) });
        ptr::null_mut()
    }
    let body: *mut Body = Box::into_raw(Box::new(Box::new(body)));
    let mut thread = 0;
    // SAFETY: `run` gets the box that it expects, and the thread is named and detached only if it was made.
    unsafe {
        match blocking_all_but(&[], || libc::pthread_create(&mut thread, ptr::null(), run, body.cast())) {
            0 => libc::pthread_setname_np(thread, name.as_ptr()),
            code => return Err(io::Error::from_raw_os_error(code)),
        };
        libc::pthread_detach(thread);
    }
    Ok(())
}

/// Prints one line on stderr, in one write so that ranks do not interleave.
pub fn say(text: &str) {
    let line = format!("cuflow: [{}] {text}\n", std::process::id());
    let write = || {
        // SAFETY: the bytes are readable for their length.
        let written = unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        match io::Error::last_os_error().raw_os_error() {
            Some(libc::EPIPE) if written < 0 => discard(libc::SIGPIPE),
            Some(libc::EFBIG) if written < 0 => discard(libc::SIGXFSZ),
            _ => {}
        }
    };
    preserving_errno(|| blocking_all_but(&[], write));
}

/// Consumes a blocked signal that our own write raised, and that would otherwise end the program.
fn discard(signal: libc::c_int) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the set is initialised before use, and with a zero timeout the wait returns at once.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::sigtimedwait(set.as_ptr(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
    }
}

/// Ignores poisoning: the panic has already been reported, and is no reason for another.
#[inline(always)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
