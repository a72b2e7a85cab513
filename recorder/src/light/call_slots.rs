//! Writes the two slots of a call.

use std::ffi::c_int;

use cuflow_format::Api;
use cuflow_job::live::{Slot, Tag};

use crate::os::seldom;
use crate::thread::nesting::Nesting;
use crate::thread::slot_writer::SlotWriter;

pub struct CallSlots(Nesting);

impl CallSlots {
    pub const NONE: Self = Self(Nesting::OUTSIDE);

    #[inline(always)]
    pub fn enter(&mut self, slots: &mut SlotWriter, name: &str, correlation: u64, ticks: u64) {
        let extras = &[correlation.to_le_bytes(), (Api::Driver as u64).to_le_bytes()];
        self.0.begin(slots, Slot { extras, text: name.as_bytes(), ..Slot::new(Tag::Enter, ticks) });
    }

    /// Success is left unsaid, so that a launch's two slots fill one cache line.
    #[inline(always)]
    pub fn exit(&mut self, slots: &mut SlotWriter, result: c_int, ticks: u64) {
        let slot = Slot::new(Tag::Exit, ticks);
        match result {
            0 => self.0.end(slots, slot),
            _ => seldom(|| self.0.end(slots, Slot { extras: &[u64::from(result as u32).to_le_bytes()], ..slot })),
        };
    }
}
