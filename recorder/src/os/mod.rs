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

/// Runs `body`, and has the compiler lay the way here aside. A branch that is never taken costs nothing when cold.
#[inline(always)]
pub fn seldom<T>(body: impl FnOnce() -> T) -> T {
    #[cold]
    #[inline(never)]
    fn mark() {
        std::hint::black_box(());
    }
    mark();
    body()
}
