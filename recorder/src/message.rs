//! Speaks on the program's stderr, and keeps our threads and writes clear of its signals.

use std::mem::MaybeUninit;
use std::{io, ptr};

/// One line, in one write, so that ranks do not interleave.
pub fn say(text: &str) {
    let line = format!("cuflow: [{}] {text}\n", std::process::id());
    with_signals_blocked(|| {
        // SAFETY: the bytes are readable for their length.
        let written = unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        match io::Error::last_os_error().raw_os_error() {
            Some(libc::EPIPE) if written < 0 => discard(libc::SIGPIPE),
            Some(libc::EFBIG) if written < 0 => discard(libc::SIGXFSZ),
            _ => {}
        }
    });
}

/// A thread started in `body` keeps them blocked, so the program's signals never go to it.
pub fn with_signals_blocked<T>(body: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `all`, and the second fills `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = body();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

/// Takes back a blocked signal that our own write raised, and that would end the program.
fn discard(signal: libc::c_int) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the set is initialised before use, and with a zero timeout the wait returns at once.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::sigtimedwait(set.as_ptr(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
    }
}
