//! Who holds memory, and whose pages the driver moved.
//!
//! An allocation can outlive any window, so all of a process's allocations are read once, into an [`AllocationTable`].
//! A time slice then looks up those that were live at its own events, so no result depends on the selection.

mod builder;
mod origins;
mod pages;
mod paging;
mod table;

use std::sync::OnceLock;

use cuflow_format::{Allocation, Caller, CodeLocation, Event, Interval, Kind, Module, Paging};

pub use self::pages::{AllocationShare, PageSharing};
pub use self::paging::{PagingDetails, RunningKernel};
pub use self::table::{AllocationTable, Block, MemoryClass, Origin};
use crate::catalog::ChunkEntry;
use crate::code::Symbolizer;
use crate::util::interval_tree::IntervalTree;
use crate::{Process, Timeline};

/// A process's chunks of call stacks and modules, and the lookup tables that are built on demand for its memory.
#[derive(Default)]
pub(crate) struct Indexes {
    /// The chunks of the kinds that [`Indexes::holds`] accepts.
    pub chunks: Vec<ChunkEntry>,
    pub code: OnceLock<Symbolizer>,
    allocations: OnceLock<AllocationTable>,
    /// The process's chunks of kernels and whole graphs, by time.
    kernels: OnceLock<IntervalTree<i64>>,
}

impl Indexes {
    pub fn holds(kind: Kind) -> bool {
        matches!(kind, Caller::KIND | Module::KIND | CodeLocation::KIND)
    }
}

impl Timeline {
    /// Built on first use.
    pub fn allocations<'t>(&'t self, process: &'t Process) -> &'t AllocationTable {
        process.memory.allocations.get_or_init(|| builder::read(self, process))
    }

    /// Whether the beginning of its recording, with any allocations in it, was dropped or left out of a snapshot.
    pub fn lacks_beginning_of(&self, process: &Process) -> bool {
        // A snapshot keeps all tables, and the recorder describes a module with the first stack or fault that is in it.
        let has_older_module = || {
            let callers = process.memory.chunks.iter().filter(|entry| entry.header.kind == Caller::KIND);
            let others = process.totals(|kind| matches!(kind, Allocation::KIND | Paging::KIND)).time;
            let uses = callers.map(|entry| entry.header.time).fold(others, Interval::cover);
            let first_use = if uses.is_timed() { uses.start } else { i64::MAX };
            self.batches::<Module>(&process.memory.chunks).any(|it| it.rows.iter().any(|row| row.time < first_use))
        };
        process.first_segment > Some(1) || process.producer.starts_with("cuflow") && has_older_module()
    }
}
