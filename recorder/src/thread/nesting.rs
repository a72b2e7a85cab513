//! How deep a thread is in its ranges and calls, so that an end is written only if its beginning was.

use cuflow_job::live::{MAX_DEPTH, Slot};

use super::slot_writer::SlotWriter;
use crate::control::gate::{self, Generation};
use crate::os::pages::Pages;
use crate::os::{seldom, signals};
use crate::session::process::count_dropped;

/// Domains beyond this many are kept in pages that are mapped on demand.
const FIRST_DOMAINS: usize = 32;

/// How deep a thread is in the ranges of one domain, or in calls.
#[derive(Clone, Copy)]
pub struct Nesting {
    depth: u32,
    /// From this depth on, beginnings were dropped. Their ends must not close anything else.
    dropped_from: u32,
}

impl Nesting {
    pub const OUTSIDE: Self = Self { depth: 0, dropped_from: u32::MAX };

    /// Returns the depth of the new level.
    #[inline(always)]
    pub fn begin(&mut self, slots: &mut SlotWriter, slot: Slot) -> u32 {
        let depth = self.depth;
        self.depth = depth.saturating_add(1);
        if depth >= self.dropped_from || depth >= MAX_DEPTH {
            count_dropped();
        } else if slots.write(Slot { depth, ..slot }) {
            return depth;
        }
        self.dropped_from = self.dropped_from.min(depth);
        depth
    }

    /// Returns the depth of the level that ended, if there was one.
    #[inline(always)]
    pub fn end(&mut self, slots: &mut SlotWriter, slot: Slot) -> Option<u32> {
        self.depth = self.depth.checked_sub(1)?;
        if self.depth < self.dropped_from {
            slots.write(Slot { depth: self.depth, ..slot });
        } else if seldom(|| self.depth == self.dropped_from) {
            self.dropped_from = u32::MAX;
        }
        Some(self.depth)
    }
}

/// A thread's ranges in one domain. They are written even in a gap, since they may last until recording starts.
#[derive(Clone, Copy)]
pub struct Ranges {
    nesting: Nesting,
    /// The latest gap in which a range began, and the depth from which all open ranges began in that gap.
    gap: (Generation, u32),
    /// The depth of the outermost open range that `--capture` names.
    pub captured_depth: Option<u32>,
}

impl Ranges {
    pub const NONE: Self = Self { nesting: Nesting::OUTSIDE, gap: (Generation(0), 0), captured_depth: None };

    /// As [`Nesting::begin`].
    #[inline(always)]
    pub fn push(&mut self, slots: &mut SlotWriter, slot: Slot) -> u32 {
        let (depth, generation) = (self.nesting.begin(slots, slot), gate::generation());
        if generation.is_gap() {
            self.gap = (generation, if self.gap.0 == generation { self.gap.1.min(depth) } else { depth });
        }
        depth
    }

    /// As [`Nesting::end`].
    #[inline(always)]
    pub fn pop(&mut self, slots: &mut SlotWriter, slot: Slot) -> Option<u32> {
        let generation = gate::generation();
        if generation.is_gap() && self.gap.0 == generation && self.nesting.depth > self.gap.1 {
            return self.nesting.end(slots, Slot { extras: &[1u64.to_le_bytes()], ..slot });
        }
        self.nesting.end(slots, slot)
    }
}

pub struct RangesByDomain {
    first: [Ranges; FIRST_DOMAINS],
    later: Pages<Ranges>,
}

impl RangesByDomain {
    pub const NONE: Self = Self { first: [Ranges::NONE; FIRST_DOMAINS], later: Pages::EMPTY };

    /// Moves every domain one level deeper, so that no later range takes the depth of one that is open.
    pub fn skip_one_depth(&mut self) {
        for Ranges { nesting, .. } in self.first.iter_mut().chain(&mut *self.later) {
            nesting.depth = nesting.depth.saturating_add(1);
        }
    }

    /// How many domains have an open range that `--capture` names.
    pub fn open_captures(&self) -> usize {
        self.first.iter().chain(&*self.later).filter_map(|ranges| ranges.captured_depth).count()
    }

    /// None if there is no memory for them.
    #[inline(always)]
    pub fn of(&mut self, domain: u32) -> Option<&mut Ranges> {
        match (domain as usize).checked_sub(FIRST_DOMAINS) {
            None => Some(&mut self.first[domain as usize]),
            Some(index) => self.of_later(index),
        }
    }

    #[inline(never)]
    fn of_later(&mut self, index: usize) -> Option<&mut Ranges> {
        if index >= self.later.len() {
            let kept = |index| self.later.get(index).copied().unwrap_or(Ranges::NONE);
            let more = Pages::new((index + 128).next_power_of_two(), kept);
            // A handler that never returns must not leave this half done.
            signals::deferring(|| more.map_or_else(count_dropped, |more| self.later = more));
        }
        self.later.get_mut(index)
    }
}
