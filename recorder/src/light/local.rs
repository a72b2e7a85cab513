//! Each thread's variables in the preloaded library. Unlike a library's that was loaded late, they take no call to reach.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Light;
use crate::session::Session;
use crate::thread::ThreadState;

/// From [`thread_address`], the same for all threads.
static OFFSET: AtomicUsize = AtomicUsize::new(0);

/// `struct thread` in `preload.c`. It starts as zeros.
#[repr(C)]
pub struct Local {
    pub is_inside: Cell<c_int>,
    /// Set by the thread's first recorded call, and cleared before its state is freed.
    pub state: Cell<Option<&'static ThreadState>>,
    /// In a forked child these are at first the parent's.
    pub session: Cell<*const Session>,
    pub light: Cell<Option<&'static Light>>,
}

const _: () = assert!(size_of::<Local>() == 4 * 8, "`struct thread` there");

impl Local {
    /// Call with this thread's own, before any call is recorded.
    pub fn locate(own: *const Self) {
        OFFSET.store(own.expose_provenance().wrapping_sub(thread_address()), Relaxed);
    }

    /// # Safety
    /// [`Self::locate`] must have been called.
    #[inline(always)]
    pub unsafe fn own() -> &'static Self {
        // SAFETY: the C library lays out a preloaded library's variables alike in all threads. A `Cell` stays on its thread.
        unsafe { &*std::ptr::with_exposed_provenance(thread_address().wrapping_add(OFFSET.load(Relaxed))) }
    }
}

#[inline(always)]
fn thread_address() -> usize {
    let address;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ABI, that word is the thread pointer itself.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) address, options(nostack, pure, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it has no arguments, and cannot fail.
    unsafe {
        address = libc::pthread_self() as usize;
    }
    address
}
