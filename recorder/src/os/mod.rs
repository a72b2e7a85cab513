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
    std::hint::cold_path();
    body()
}
