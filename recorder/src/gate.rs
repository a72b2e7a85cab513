//! Whether the process is recording just now. Only [`crate::control`] opens and shuts the gate.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

static STRETCH: AtomicU32 = AtomicU32::new(0);

/// A time between two switches. They are numbered, and recording is off in the odd ones.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Stretch(pub u32);

impl Stretch {
    #[inline(always)]
    pub fn is_gap(self) -> bool {
        self.0 % 2 == 1
    }
}

#[inline(always)]
pub fn stretch() -> Stretch {
    Stretch(STRETCH.load(Acquire))
}

#[inline(always)]
pub fn is_open() -> bool {
    !stretch().is_gap()
}

pub fn set(open: bool) {
    STRETCH.fetch_add((open != is_open()).into(), Release);
}
