//! Whether the process is recording just now. Only [`crate::control`] opens and shuts the gates.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

static RECORDING: Gate = Gate(AtomicU32::new(0));
/// Open while calls and GPU work come from CUPTI: with `--light` only in a window of detail, and otherwise while recording.
pub static DETAIL: Gate = Gate(AtomicU32::new(0));

pub struct Gate(AtomicU32);

/// The number of a period between two switches. Recording is off in the odd ones.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Generation(pub u32);

impl Generation {
    #[inline(always)]
    pub fn is_gap(self) -> bool {
        self.0 % 2 == 1
    }
}

impl Gate {
    #[inline(always)]
    pub fn generation(&self) -> Generation {
        Generation(self.0.load(Acquire))
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        !self.generation().is_gap()
    }

    pub fn set(&self, open: bool) {
        self.0.fetch_add((open != self.is_open()).into(), Release);
    }
}

#[inline(always)]
pub fn generation() -> Generation {
    RECORDING.generation()
}

#[inline(always)]
pub fn is_open() -> bool {
    RECORDING.is_open()
}

pub fn set(open: bool) {
    RECORDING.set(open);
}
