//! Writes the two slots of a call. These calls never nest, and all but the usual way is kept out of line.

use std::ffi::c_int;

use cuflow_format::Api;
use cuflow_job::live::{Slot, Tag, Word};

use crate::thread::slot_writer::SlotWriter;

pub struct CallSlots {
    /// If so, its exit must not close anything else.
    has_dropped_enter: bool,
}

impl CallSlots {
    pub const NONE: Self = Self { has_dropped_enter: false };

    #[inline(always)]
    pub fn enter(&mut self, slots: &mut SlotWriter, name: &str, correlation: u64, ticks: u64) {
        // A launch's two slots fill one cache line.
        slots.prefetch();
        if !slots.try_write(&enter_slot(name, &enter_extras(correlation), ticks)) {
            self.enter_slowly(slots, name, correlation, ticks);
        }
    }

    #[inline(always)]
    pub fn exit(&mut self, slots: &mut SlotWriter, result: c_int, ticks: u64) {
        if result != 0 || self.has_dropped_enter || !slots.try_write(&Slot::new(Tag::Exit, ticks)) {
            self.exit_slowly(slots, result, ticks);
        }
    }

    #[cold]
    #[inline(never)]
    fn enter_slowly(&mut self, slots: &mut SlotWriter, name: &str, correlation: u64, ticks: u64) {
        self.has_dropped_enter = !slots.write(enter_slot(name, &enter_extras(correlation), ticks));
    }

    #[cold]
    #[inline(never)]
    fn exit_slowly(&mut self, slots: &mut SlotWriter, result: c_int, ticks: u64) {
        if !std::mem::take(&mut self.has_dropped_enter) {
            slots.write(Slot { extras: &[u64::from(result as u32).to_le_bytes()], ..Slot::new(Tag::Exit, ticks) });
        }
    }
}

#[inline(always)]
fn enter_extras(correlation: u64) -> [Word; 2] {
    [correlation.to_le_bytes(), (Api::Driver as u64).to_le_bytes()]
}

#[inline(always)]
fn enter_slot<'a>(name: &'a str, extras: &'a [Word], ticks: u64) -> Slot<'a> {
    Slot { extras, text: name.as_bytes(), ..Slot::new(Tag::Enter, ticks) }
}
