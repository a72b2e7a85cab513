//! Who holds memory, and whose pages the driver moved.
//!
//! An allocation can outlive any window, so a process's are all read once, into a [`Ledger`]. A slab then looks up
//! those that were live at its own events, and no answer depends on the selection.

mod bookkeeper;
mod ledger;
mod origins;
mod pages;
mod paging;

use std::sync::OnceLock;

use cuflow_format::{Caller, CodeLocation, Event, Kind, Module};

pub use self::ledger::{Block, Ledger, Origin, Stock};
pub use self::pages::{PAGE_BYTES, Share};
pub use self::paging::{Paged, Running};
use crate::catalog::Entry;
use crate::code::Code;
use crate::ids::Overlaps;
use crate::{Process, Timeline};

/// What one process says of its memory beside its events, and what lookups have learnt.
#[derive(Default)]
pub(crate) struct Indexes {
    /// Those of the kinds that [`Indexes::holds`].
    pub chunks: Vec<Entry>,
    pub code: OnceLock<Code>,
    ledger: OnceLock<Ledger>,
    /// The process's chunks of kernels and whole graphs, by time.
    kernels: OnceLock<Overlaps<i64>>,
}

impl Indexes {
    pub fn holds(kind: Kind) -> bool {
        matches!(kind, Caller::KIND | Module::KIND | CodeLocation::KIND)
    }
}

impl Timeline {
    /// Made when first asked for.
    pub fn ledger<'t>(&'t self, process: &'t Process) -> &'t Ledger {
        process.memory.ledger.get_or_init(|| bookkeeper::read(self, process))
    }
}
