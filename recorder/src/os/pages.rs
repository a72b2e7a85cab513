//! Memory straight from the kernel, for code that may run in a signal handler and so must not call `malloc`.

use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, null_mut};

use super::isolation::preserving_errno;

/// Zeros, which take no memory until they are written.
pub fn map(bytes: usize) -> Option<NonNull<u8>> {
    let (access, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping at an address that the kernel chooses touches no memory in use.
    let start = preserving_errno(|| Some(unsafe { libc::mmap(null_mut(), bytes, access, private, -1, 0) }))?;
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

/// Like a `Box<[T]>`.
pub struct Pages<T>(NonNull<[T]>);

impl<T> Pages<T> {
    pub const EMPTY: Self = Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));

    pub fn new(count: usize, mut make: impl FnMut(usize) -> T) -> Option<Self> {
        let start = map(count.checked_mul(size_of::<T>())?)?.cast::<T>();
        // SAFETY: the mapping is aligned to a page, and has room for `count` of them.
        (0..count).for_each(|index| unsafe { start.add(index).write(make(index)) });
        Some(Self(NonNull::slice_from_raw_parts(start, count)))
    }

    pub fn into_raw(self) -> NonNull<T> {
        std::mem::ManuallyDrop::new(self).0.cast()
    }

    /// # Safety
    /// `start` must come from [`Pages::into_raw`] of this many, and not be used again.
    pub unsafe fn from_raw(start: NonNull<T>, count: usize) -> Self {
        Self(NonNull::slice_from_raw_parts(start, count))
    }
}

impl<T> Deref for Pages<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: all were written by `new`, and they are ours.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Pages<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: all were written by `new`, and they are ours.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Pages<T> {
    fn drop(&mut self) {
        let bytes = size_of_val::<[T]>(self);
        if bytes > 0 {
            // SAFETY: the values and their mapping are ours, and are not used again.
            unsafe {
                self.0.drop_in_place();
                libc::munmap(self.0.as_ptr().cast(), bytes);
            }
        }
    }
}

/// Bytes that are put together on the stack, unless there are many.
pub struct Buffer {
    inline: [u8; 512],
    mapped: Pages<u8>,
    length: usize,
}

impl Buffer {
    pub const EMPTY: Self = Self { inline: [0; 512], mapped: Pages::EMPTY, length: 0 };

    /// None if there is no memory for them.
    pub fn push(&mut self, bytes: &[u8]) -> Option<()> {
        let (start, end) = (self.length, self.length + bytes.len());
        if end > self.inline.len().max(self.mapped.len()) {
            self.mapped = Pages::new((2 * end).max(4096), |index| self.get(index).copied().unwrap_or(0))?;
        }
        self.length = end;
        self[start..].copy_from_slice(bytes);
        Some(())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(if self.mapped.is_empty() { &self.inline[..] } else { &self.mapped[..] })[..self.length]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut (if self.mapped.is_empty() { &mut self.inline[..] } else { &mut self.mapped[..] })[..self.length]
    }
}

/// Memory that the writer has handed back is in another core's cache, so it is fetched ahead of the writes.
#[inline(always)]
pub fn prefetch_for_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which never faults, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a hint, which never faults, whatever the address.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch_for_read(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which never faults, whatever the address.
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a hint, which never faults, whatever the address.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
