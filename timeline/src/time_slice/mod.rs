//! A stretch of one process, with its launches linked.
//!
//! Nearly all events are GPU work or calls. Each of those has a compact list of its own, so most readers touch no row.

mod event;
mod linking;
mod load;
pub(crate) mod plan;

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};

use cuflow_format::{Api, Correlation, Interval, Kernel, Kind, Symbol};

pub use self::event::Event;
pub use self::linking::{Launch, Launched};
use self::linking::{LaunchedByCalls, OutsideIds};
use crate::select::filter::ProcessFilter;
use crate::{Attribution, DecodedChunk, EventIndex, NameIndex, PagingDetails, Process, Timeline};

/// Each list is in order of start, and a longer event comes before one that starts with it.
pub struct TimeSlice<'v> {
    pub(crate) timeline: &'v Timeline,
    pub(crate) filter: &'v ProcessFilter,
    pub(crate) attribution: OnceLock<Attribution>,
    pub(crate) work_attribution: OnceLock<Attribution>,
    pub(crate) places: OnceLock<crate::provenance::Places>,
    pub(crate) paging: OnceLock<Vec<PagingDetails>>,
    process: &'v Process,
    /// Each with the number of its first row.
    chunks: Vec<(u64, Arc<DecodedChunk>)>,
    work: Vec<GpuWork>,
    /// For each of `work`: its launch, and that call's [`Event::number`].
    launches: Vec<Option<Launch>>,
    launch_numbers: Vec<u64>,
    calls: Vec<HostCall>,
    others: Vec<OtherEvent>,
    kernel_names: Vec<Symbol>,
    call_names: Vec<(Symbol, Api)>,
    outside_ids: OutsideIds,
    order: OnceLock<Vec<EventIndex>>,
    launched: OnceLock<LaunchedByCalls>,
}

/// A kernel, copy, memset or whole graph.
#[derive(Clone, Copy)]
pub struct GpuWork {
    pub time: Interval,
    pub device: u32,
    pub stream: u32,
    pub kind: WorkKind,
    /// It was replayed from a node of a graph.
    pub is_node: bool,
    has_id: bool,
    id: Correlation,
    address: RowAddress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorkKind {
    Kernel(NameIndex),
    Copy,
    Memset,
    GraphRun,
}

/// A call into CUDA.
#[derive(Clone, Copy)]
pub struct HostCall {
    pub time: Interval,
    pub thread: i64,
    pub name: NameIndex,
    /// It never returned.
    pub is_open: bool,
    /// It succeeded, and its row has no arguments.
    pub is_plain: bool,
    api: Api,
    address: RowAddress,
}

#[derive(Clone, Copy)]
struct OtherEvent {
    time: Interval,
    address: RowAddress,
    group: Group,
    /// Decides between equal intervals: the lower encloses the higher.
    depth: u8,
}

/// Six bytes, which keeps the lists small.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(2))]
struct RowAddress {
    /// In [`TimeSlice::chunks`].
    chunk: u32,
    row: u16,
}

/// The order of events that start together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Host,
    Gpu,
    Instant,
}

type SortKey = (i64, Group, Reverse<i64>, u8, RowAddress);

impl GpuWork {
    #[inline(always)]
    fn sort_key(&self) -> SortKey {
        (self.time.start, Group::Gpu, Reverse(self.time.end), 0, self.address)
    }
}

impl HostCall {
    #[inline(always)]
    fn sort_key(&self) -> SortKey {
        (self.time.start, Group::Host, Reverse(self.time.end), 3 + self.api as u8, self.address)
    }
}

impl OtherEvent {
    #[inline(always)]
    fn sort_key(&self) -> SortKey {
        (self.time.start, self.group, Reverse(self.time.end), self.depth, self.address)
    }
}

/// An event's entry in the compact lists, with its position in that list.
pub enum CompactEvent<'s> {
    Work(usize, &'s GpuWork),
    Call(usize, &'s HostCall),
    Other,
}

impl<'v> TimeSlice<'v> {
    pub fn process(&self) -> &'v Process {
        self.process
    }

    #[inline]
    pub fn work(&self) -> &[GpuWork] {
        &self.work
    }

    /// For each of [`TimeSlice::work`], the call that launched it.
    #[inline]
    pub fn launches(&self) -> &[Option<Launch>] {
        &self.launches
    }

    /// The [`Event::number`] of the call that launched the work at this position.
    pub(crate) fn launch_number(&self, position: usize) -> u64 {
        self.launch_numbers[position]
    }

    #[inline]
    pub fn calls(&self) -> &[HostCall] {
        &self.calls
    }

    /// May include names that no selected kernel has.
    pub fn kernel_names(&self) -> &[Symbol] {
        &self.kernel_names
    }

    pub fn call_names(&self) -> &[(Symbol, Api)] {
        &self.call_names
    }

    /// From its first event's start to its last one's. Untimed if it has none.
    pub fn starts(&self) -> Interval {
        fn of<T>(list: &[T], start: impl Fn(&T) -> i64) -> Interval {
            list.first().zip(list.last()).map_or(Interval::EMPTY, |(a, b)| Interval::new(start(a), start(b)))
        }
        (of(&self.work, |work| work.time.start))
            .cover(of(&self.calls, |call| call.time.start))
            .cover(of(&self.others, |other| other.time.start))
    }

    pub fn event_count(&self) -> usize {
        self.work.len() + self.others.len() + self.calls.len()
    }

    #[inline(always)]
    pub fn compact_event(&self, index: EventIndex) -> CompactEvent<'_> {
        match (self.work.get(index.index()), index.index().checked_sub(self.work.len() + self.others.len())) {
            (Some(work), _) => CompactEvent::Work(index.index(), work),
            (_, Some(call)) => CompactEvent::Call(call, &self.calls[call]),
            _ => CompactEvent::Other,
        }
    }

    #[inline(always)]
    pub fn event(&self, index: EventIndex) -> Event<'_> {
        let (time, address) = match self.compact_event(index) {
            CompactEvent::Work(_, work) => (work.time, work.address),
            CompactEvent::Call(_, call) => (call.time, call.address),
            CompactEvent::Other => {
                let other = &self.others[index.index() - self.work.len()];
                (other.time, other.address)
            }
        };
        Event::new(self, index, time, address)
    }

    /// The event at a position in [`TimeSlice::work`].
    #[inline(always)]
    pub fn work_event(&self, position: usize) -> Event<'_> {
        let work = &self.work[position];
        Event::new(self, EventIndex::of_work(position), work.time, work.address)
    }

    /// Costs less than [`TimeSlice::work_event`], if only some fields are read.
    #[inline(always)]
    pub fn with_kernel<T>(&self, work: &GpuWork, read: impl Fn(&Kernel) -> T) -> Option<T> {
        self.chunks[work.address.chunk as usize].1.with_kernel(work.address.row, read)
    }

    pub fn work_events(&self) -> impl ExactSizeIterator<Item = Event<'_>> {
        (0..self.work.len()).map(|position| self.work_event(position))
    }

    /// The events that are neither GPU work nor calls.
    pub fn other_events(&self) -> impl ExactSizeIterator<Item = Event<'_>> {
        let indexes = (self.work.len() as u32..(self.work.len() + self.others.len()) as u32).map(EventIndex);
        self.others.iter().zip(indexes).map(|(other, index)| Event::new(self, index, other.time, other.address))
    }

    /// In [`TimeSlice::order`].
    #[inline]
    pub fn events(&self) -> impl ExactSizeIterator<Item = Event<'_>> {
        self.order().iter().map(
            #[inline(always)]
            |&index| self.event(index),
        )
    }

    /// All events by start. Of those that start together, the host's come before the GPU's, an event comes before
    /// those inside it, and instants come last.
    pub fn order(&self) -> &[EventIndex] {
        self.order.get_or_init(|| {
            let (first_other, first_call) = (self.work.len(), self.work.len() + self.others.len());
            let (mut order, mut work, mut call) = (Vec::with_capacity(self.event_count()), 0, 0);
            for other in 0..=self.others.len() {
                let limit = self.others.get(other).map(OtherEvent::sort_key);
                let work_end = work + count_before(&self.work[work..], limit, GpuWork::sort_key);
                let call_end = call + count_before(&self.calls[call..], limit, HostCall::sort_key);
                order.extend((0..work_end - work + call_end - call).map(|_| {
                    let is_call = call < call_end
                        && (work == work_end || self.calls[call].time.start <= self.work[work].time.start);
                    let index = if is_call { first_call + call } else { work };
                    (call, work) = (call + usize::from(is_call), work + usize::from(!is_call));
                    EventIndex(index as u32)
                }));
                order.extend(limit.map(|_| EventIndex((first_other + other) as u32)));
            }
            order
        })
    }

    pub(crate) fn has_kind(&self, kind: Kind) -> bool {
        self.chunks.iter().any(|(_, chunk)| chunk.kind() == kind)
    }

    #[inline]
    fn number(&self, address: RowAddress) -> u64 {
        self.chunks[address.chunk as usize].0 + u64::from(address.row)
    }
}

#[inline]
fn count_before<T>(list: &[T], limit: Option<SortKey>, key: impl Fn(&T) -> SortKey) -> usize {
    limit.map_or(list.len(), |limit| list.iter().take_while(|item| key(item) < limit).count())
}
