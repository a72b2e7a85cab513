//! The allocator's unused memory.

#![allow(unsafe_code)]

/// Gives back to the system what has been freed. glibc keeps each thread's for that thread, and a long table cannot use it.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
