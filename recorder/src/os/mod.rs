//! Wrappers for the system and the C library. They know nothing of the recording.

pub mod clock;
pub mod ffi;
pub mod isolation;
pub mod layout;
pub mod libraries;
pub mod pages;
pub mod signals;
pub mod stack_timer;
pub mod thread_name;
pub mod unwind;

/// Marks a branch as unlikely, so that the usual way is one straight run of code.
#[inline(always)]
pub fn seldom<T>(body: impl FnOnce() -> T) -> T {
    cold_path();
    body()
}

#[rustversion::since(1.95)]
#[clippy::msrv = "1.95"]
#[inline(always)]
pub fn cold_path() {
    std::hint::cold_path();
}

/// It does the same less well, since the call stays.
#[rustversion::before(1.95)]
#[cold]
#[inline(never)]
pub fn cold_path() {
    std::hint::black_box(());
}
