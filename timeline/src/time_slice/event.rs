//! One event of a time slice, with its row and all that can be looked up about it.

use std::sync::Arc;

use cuflow_format::{Interval, Number};

use super::{CompactEvent, GpuWork, HostCall, Launch, Launched, RowAddress, TimeSlice, WorkKind};
use crate::process::counters::Metrics;
use crate::{AllocationTable, Collective, DecodedChunk, EventIndex, NameIndex, PagingDetails, Row};

#[derive(Clone, Copy)]
pub struct Event<'s> {
    pub row: Row<'s>,
    pub chunk: &'s Arc<DecodedChunk>,
    pub index: EventIndex,
    time: Interval,
    address: RowAddress,
    time_slice: &'s TimeSlice<'s>,
}

impl<'s> Event<'s> {
    #[inline(always)]
    pub(super) fn new(time_slice: &'s TimeSlice<'s>, index: EventIndex, time: Interval, address: RowAddress) -> Self {
        let chunk = &time_slice.chunks[address.chunk as usize].1;
        Self { row: chunk.row(address.row.into()), chunk, index, time, address, time_slice }
    }

    pub(crate) fn time_slice(&self) -> &'s TimeSlice<'s> {
        self.time_slice
    }

    /// In timeline time.
    #[inline]
    pub fn time(&self) -> Interval {
        self.time
    }

    /// Unique in the timeline, and the same for any selection.
    #[inline]
    pub fn number(&self) -> u64 {
        self.time_slice.number(self.address)
    }

    #[inline]
    pub fn launch(&self) -> Option<Launch> {
        *self.time_slice.launches.get(self.index.index())?
    }

    /// None unless the event is a kernel or a call.
    #[inline(always)]
    pub fn name_index(&self) -> Option<NameIndex> {
        match self.time_slice.compact_event(self.index) {
            CompactEvent::Call(_, &HostCall { name, .. })
            | CompactEvent::Work(_, &GpuWork { kind: WorkKind::Kernel(name), .. }) => Some(name),
            _ => None,
        }
    }

    /// For a call, the work that it launched, in order of start.
    #[inline]
    pub fn launched(&self) -> &'s [Launched] {
        match self.time_slice.compact_event(self.index) {
            CompactEvent::Call(position, _) => self.time_slice.launched_by(position),
            _ => &[],
        }
    }

    /// For work replayed from a graph, the path of the phase in which it was captured.
    #[inline]
    pub fn captured_in(&self) -> Option<&'s str> {
        self.row.node().and_then(|_| self.time_slice.phases_of_work().capture_path(self.row))
    }

    /// For a Paging row, its allocations, kernel and host code.
    pub fn paging_details(&self) -> Option<&'s PagingDetails> {
        let paging = self.time_slice.paging();
        paging.get(paging.binary_search_by_key(&self.index, |details| details.event).ok()?)
    }

    /// The allocations of the event's process.
    pub fn allocations(&self) -> &'s AllocationTable {
        self.time_slice.timeline.allocations(self.time_slice.process)
    }

    /// For GPU work, the collective that it carries out, if the trace says.
    pub fn collective(&self) -> Option<Collective> {
        Collective::of(self.chunk, self.row).or_else(|| self.launched_for().cloned())
    }

    /// For a collective's kernel, a name that is the same on all of its ranks: their list, or their communicator.
    pub fn collective_group(&self) -> Option<&'s str> {
        crate::collective::member_ranks(self.chunk, self.row).or_else(|| self.launched_for()?.communicator.as_deref())
    }

    /// Its collective, if that is known from NCCL's range around its launch.
    #[inline]
    pub fn launched_for(&self) -> Option<&'s Collective> {
        self.row.queue().and_then(|_| self.time_slice.phases_of_work().collective(self.index))
    }

    /// For a kernel, the hardware counters of its launch.
    #[inline]
    pub fn metrics(&self) -> Option<Vec<(&'s str, Number)>> {
        let Row::Kernel(kernel) = self.row else { return None };
        let all = self.time_slice.metrics();
        kernel.correlation.filter(|_| !all.is_empty()).map(|id| all.of((id, kernel.name)))
    }
}

impl<'v> TimeSlice<'v> {
    fn metrics(&self) -> &'v Metrics {
        self.process.metrics.get_or_init(|| Metrics::read(self.timeline, self.process))
    }

    /// Whether an [`Event`] may know more of a kernel than its row and its launch say, if it is no node of a graph.
    pub fn has_kernel_details(&self) -> bool {
        self.has_provenance() || !self.metrics().is_empty() || self.phases_of_work().has_collectives()
    }

    /// The [`Event::number`] of some of its work.
    #[inline]
    pub fn work_number(&self, work: &GpuWork) -> u64 {
        self.number(work.address)
    }
}
