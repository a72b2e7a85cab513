//! CUPTI's activity records, as events.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_char;
use std::mem::offset_of;

use cuflow_format::{
    Context, Device, Direction, GraphRun, Interval, Kernel, Launch, Memcpy, Memory, Memset, Number, Queue, Span, Value,
    Work,
};
use cuflow_job::live::Packer;

use super::destination::Destination;
use super::kinds;
use crate::cupti::abi::*;
use crate::cupti::library::CUDA_12_4;
use crate::cupti::memory::{self, MemoryTracker};
use crate::os::ffi::bytes_of;

const REMEMBERED_GRAPHS: usize = 256;

/// What earlier records said that later ones depend on.
#[derive(Default)]
pub struct DecoderState {
    /// The device of each context.
    contexts: BTreeMap<u32, u32>,
    /// The UUID of each device.
    devices: BTreeMap<u32, String>,
    /// Where the latest whole graphs ran. A graph that one of them launches is drawn on the same stream.
    graphs: VecDeque<Queue>,
    pub memory: MemoryTracker,
}

impl DecoderState {
    /// The ids and UUIDs of the devices that have had a context.
    pub fn devices_in_use(&self) -> BTreeMap<u32, String> {
        self.contexts.values().filter_map(|&id| Some((id, self.devices.get(&id)?.clone()))).collect()
    }

    /// Chooses a GPU for a graph whose first node runs on the host: that of its last node, or else the best guess.
    pub fn place_on_gpu(&self, queue: Queue, end: Option<(u32, u32)>) -> Queue {
        if queue.device != ON_HOST {
            return queue;
        }
        let same_stream = self.graphs.iter().rfind(|other| other.stream == queue.stream);
        let (device, context) = (end.filter(|&(device, _)| device != ON_HOST))
            .or(same_stream.map(|other| (other.device, other.context)))
            .or(self.contexts.last_key_value().map(|(&context, &device)| (device, context)))
            .unwrap_or_default();
        Queue { device, context, ..queue }
    }

    fn remember_graph(&mut self, queue: Queue) {
        if self.graphs.len() == REMEMBERED_GRAPHS {
            self.graphs.pop_front();
        }
        self.graphs.push_back(queue);
    }
}

macro_rules! queue {
    ($record:ident) => {
        Queue { device: $record.deviceId, context: $record.contextId, stream: $record.streamId, graph: $record.graphId }
    };
}

/// Packs GPU work. The fields that all of it has are under the same names in each record.
macro_rules! work {
    ($event:ident { $($field:ident: $value:expr),* $(,)? }, $record:ident, $to:ident) => {
        let (time, queue) = (Interval::measured($record.start as i64, $record.end as i64), $to.renamed(queue!($record)));
        if let Some(correlation) = $to.launch_of($record.correlationId, queue, time) {
            let event = $event {
                time,
                correlation,
                queue,
                args: Default::default(),
                $($field: $value,)*
            };
            $to.packer.events.push(event);
        }
    };
}

macro_rules! memcpy {
    ($record:ident, $to:ident, $source_device:expr, $destination_device:expr) => {
        work!(
            Memcpy {
                node: $record.graphNodeId,
                bytes: $record.bytes,
                direction: Direction::from_number($record.copyKind.into()),
                source: Memory::from_number($record.srcKind.into()),
                destination: Memory::from_number($record.dstKind.into()),
                source_device: $source_device,
                destination_device: $destination_device,
            },
            $record,
            $to
        )
    };
}

pub fn is_ours(kind: u32) -> bool {
    kinds::all().any(|ours| ours == kind)
}

/// Packs one record. False if it is of a kind that someone else in the process asked for.
///
/// # Safety
/// `record` must be a whole record from CUPTI, whose strings are still alive.
pub unsafe fn pack(record: *const u8, to: &mut Destination, decoder: &mut DecoderState) -> bool {
    // SAFETY: every record starts with its kind, which says what struct it is; each of ours is a prefix of that.
    unsafe {
        match record.cast::<u32>().read_unaligned() {
            ACTIVITY_KIND_CONCURRENT_KERNEL => {
                let kernel: KernelRecord = record.cast::<KernelRecord>().read_unaligned();
                pack_kernel(&kernel, bytes_of(kernel.name), to);
            }
            ACTIVITY_KIND_MEMCPY => {
                let copy = record.cast::<MemcpyRecord>().read_unaligned();
                memcpy!(copy, to, None, None);
            }
            ACTIVITY_KIND_MEMCPY2 => {
                let copy = record.cast::<PeerMemcpyRecord>().read_unaligned();
                memcpy!(copy, to, Some(copy.srcDeviceId), Some(copy.dstDeviceId));
            }
            ACTIVITY_KIND_MEMSET => pack_memset(&record.cast::<MemsetRecord>().read_unaligned(), to),
            ACTIVITY_KIND_GRAPH_TRACE => {
                let end = (to.version >= CUDA_12_4).then(|| record.cast::<GraphEndRecord>().read_unaligned());
                pack_graph(record.cast::<GraphRecord>().read_unaligned(), end, to, decoder);
            }
            ACTIVITY_KIND_DEVICE_GRAPH_TRACE => {
                pack_device_graph(&record.cast::<DeviceGraphRecord>().read_unaligned(), to, decoder);
            }
            ACTIVITY_KIND_MEM_DECOMPRESS => pack_decompression(&record.cast::<DecompressRecord>().read_unaligned(), to),
            ACTIVITY_KIND_OVERHEAD => pack_overhead(&record.cast::<OverheadRecord>().read_unaligned(), to),
            ACTIVITY_KIND_CONTEXT => {
                let context = record.cast::<ContextRecord>().read_unaligned();
                let default_stream = Some(context.nullStreamId.into());
                // CUPTI lists them all again each time that it is attached.
                if decoder.contexts.insert(context.contextId, context.deviceId).is_none() {
                    to.packer.events.push(Context { id: context.contextId, device: context.deviceId, default_stream });
                }
            }
            ACTIVITY_KIND_DEVICE => {
                let device = record.cast::<DeviceRecord>().read_unaligned();
                pack_device(&device, bytes_of(device.name), to.packer, decoder);
            }
            kind if memory::KINDS.contains(&kind) => memory::pack(record, kind, to, &mut decoder.memory),
            _ => return false,
        }
    }
    true
}

/// Frees what CUPTI has allocated for a record and left to us.
///
/// # Safety
/// `record` must be a whole record from CUPTI of that `version`, which nothing reads afterwards.
pub unsafe fn free_data(record: *const u8, version: u32) {
    // SAFETY: from that version on an overhead record has this pointer, which is null or from `malloc`.
    unsafe {
        if version >= CUDA_12_4 && record.cast::<u32>().read_unaligned() == ACTIVITY_KIND_OVERHEAD {
            libc::free(record.cast::<OverheadDataRecord>().read_unaligned().overheadData);
        }
    }
}

/// What a record says of work that has no times yet.
pub struct UnfinishedWork {
    pub id: u32,
    pub queue: Queue,
    pub node: u64,
    /// Null unless it is a kernel.
    pub name: *const c_char,
    pub work: Work,
}

/// None unless it is GPU work.
///
/// # Safety
/// `record` must point at a record of this kind in one of CUPTI's buffers. CUPTI may be writing it.
pub unsafe fn unfinished_work(record: *const u8, kind: u32) -> Option<UnfinishedWork> {
    macro_rules! read {
        ($type:ty as $it:ident, $work:ident, $node:expr, $name:expr) => {{
            // SAFETY: records are aligned, and any bits are valid for these fields.
            let $it = unsafe { record.cast::<$type>().read_volatile() };
            UnfinishedWork { id: $it.correlationId, queue: queue!($it), node: $node, name: $name, work: Work::$work }
        }};
    }
    let none = std::ptr::null();
    Some(match kind {
        ACTIVITY_KIND_CONCURRENT_KERNEL => read!(KernelRecord as it, Kernel, it.graphNodeId, it.name),
        ACTIVITY_KIND_MEMCPY => read!(MemcpyRecord as it, Memcpy, it.graphNodeId, none),
        ACTIVITY_KIND_MEMCPY2 => read!(PeerMemcpyRecord as it, Memcpy, it.graphNodeId, none),
        ACTIVITY_KIND_MEMSET => read!(MemsetRecord as it, Memset, it.graphNodeId, none),
        ACTIVITY_KIND_GRAPH_TRACE => read!(GraphRecord as it, GraphRun, 0, none),
        _ => return None,
    })
}

/// None for a record that has no times. One of a kind that we do not know is untimed.
///
/// # Safety
/// `record` must point at a record in one of CUPTI's buffers. CUPTI may be writing it.
pub unsafe fn time_of(record: *const u8) -> Option<Interval> {
    // SAFETY: records are aligned, and these kinds have their start and end next to each other.
    unsafe {
        let offset = match record.cast::<u32>().read_volatile() {
            ACTIVITY_KIND_CONCURRENT_KERNEL => offset_of!(KernelRecord, start),
            ACTIVITY_KIND_MEMCPY => offset_of!(MemcpyRecord, start),
            ACTIVITY_KIND_MEMCPY2 => offset_of!(PeerMemcpyRecord, start),
            ACTIVITY_KIND_MEMSET => offset_of!(MemsetRecord, start),
            ACTIVITY_KIND_GRAPH_TRACE => offset_of!(GraphRecord, start),
            ACTIVITY_KIND_DEVICE_GRAPH_TRACE => offset_of!(DeviceGraphRecord, start),
            ACTIVITY_KIND_MEM_DECOMPRESS => offset_of!(DecompressRecord, start),
            ACTIVITY_KIND_OVERHEAD => offset_of!(OverheadRecord, start),
            ACTIVITY_KIND_DEVICE | ACTIVITY_KIND_CONTEXT => return None,
            kind if memory::KINDS.contains(&kind) => return Some(memory::time_of(record, kind)),
            _ => return Some(Interval::EMPTY),
        };
        let [start, end] = record.add(offset).cast::<[i64; 2]>().read_volatile();
        Some(Interval::measured(start, end))
    }
}

fn pack_kernel(kernel: &KernelRecord, name: &[u8], to: &mut Destination) {
    let launch = Launch {
        grid: [kernel.gridX, kernel.gridY, kernel.gridZ],
        block: [kernel.blockX, kernel.blockY, kernel.blockZ],
        registers: kernel.registersPerThread.into(),
        static_shared_bytes: kernel.staticSharedMemory,
        dynamic_shared_bytes: kernel.dynamicSharedMemory,
        local_bytes: kernel.localMemoryPerThread,
        cluster: [kernel.clusterX, kernel.clusterY, kernel.clusterZ],
    };
    work!(Kernel { node: kernel.graphNodeId, name: to.packer.events.symbol(name), launch: launch }, kernel, to);
}

fn pack_memset(set: &MemsetRecord, to: &mut Destination) {
    let memory = Memory::from_number(set.memoryKind.into());
    work!(Memset { node: set.graphNodeId, bytes: set.bytes, memory: memory, value: Some(set.value) }, set, to);
}

fn pack_graph(mut graph: GraphRecord, end: Option<GraphEndRecord>, to: &mut Destination, decoder: &mut DecoderState) {
    let placed = decoder.place_on_gpu(queue!(graph), end.map(|end| (end.endDeviceId, end.endContextId)));
    (graph.deviceId, graph.contextId) = (placed.device, placed.context);
    decoder.remember_graph(placed);
    work!(GraphRun {}, graph, to);
}

/// A graph that the GPU launched has no call, and no stream but its launcher's.
fn pack_device_graph(graph: &DeviceGraphRecord, to: &mut Destination, decoder: &mut DecoderState) {
    let launcher = decoder.graphs.iter().rfind(|other| other.graph == graph.launcherGraphId).or(decoder.graphs.back());
    let stream = launcher.map_or(0, |launcher| launcher.stream);
    let queue = Queue { device: graph.deviceId, context: graph.contextId, stream, graph: graph.graphId };
    decoder.remember_graph(queue);
    let time = Interval::measured(graph.start as i64, graph.end as i64);
    if !to.gaps.holds_time(time.start) {
        to.packer.events.push(GraphRun { time, queue, ..GraphRun::default() });
    }
}

/// The copy engine decompresses, so this is recorded as a copy of the compressed bytes.
fn pack_decompression(batch: &DecompressRecord, to: &mut Destination) {
    let Some(correlation) = to.correlation(batch.correlationId) else { return };
    to.packer.events.push_with(|copies| {
        copies.arg("decompressed blocks", Value::Number(Number::Uint(batch.numberOfOperations.into())));
        Memcpy {
            time: Interval::measured(batch.start as i64, batch.end as i64),
            correlation: Some(correlation),
            queue: Queue { device: batch.deviceId, context: batch.contextId, stream: batch.streamId, graph: 0 },
            args: copies.take_args(),
            bytes: batch.sourceBytes,
            direction: Direction::DeviceToDevice,
            ..Memcpy::default()
        }
    });
}

fn pack_overhead(overhead: &OverheadRecord, to: &mut Destination) {
    let [process, thread, _] = overhead.objectId;
    let thread = if overhead.objectKind == ACTIVITY_OBJECT_THREAD { thread } else { process };
    // Our own periodic flush holds up no thread of the program.
    if thread == to.flusher_thread || to.gaps.holds_time(overhead.start as i64) {
        return;
    }
    let name = match overhead.overheadKind {
        1 => "Driver compiles",
        ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH => "CUPTI flushes buffers",
        0x2_0000 => "CUPTI instruments",
        0x3_0000 => "CUPTI sets up resources",
        0x4_0000 => "Runtime loads modules",
        0x5_0000 => "Lazy function loading",
        0x6_0000 => "Command buffer full",
        0x7_0000 => "CUPTI requests a buffer",
        0x8_0000 => "CUPTI sets up unified memory",
        _ => "CUPTI overhead",
    };
    let track = thread.into();
    if overhead.overheadKind == ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH && thread != process {
        to.packer.name_unseen_thread(track, "CUPTI's worker");
    }
    let time = Interval::measured(overhead.start as i64, overhead.end as i64);
    to.packer.events.push_with(|spans| Span {
        time,
        track,
        name: spans.text(name),
        category: spans.text("overhead"),
        role: cuflow_meaning::overhead_role(name),
        ..Span::default()
    });
}

fn pack_device(device: &DeviceRecord, name: &[u8], packer: &mut Packer, decoder: &mut DecoderState) {
    if device.isCudaVisible == 0 {
        return;
    }
    let hex = format!("{:032x}", u128::from_be_bytes(device.uuid));
    let uuid = format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
    decoder.devices.insert(device.id, uuid.clone());
    packer.events.push_with(|devices| Device {
        id: device.id,
        name: devices.text(name),
        uuid: devices.text(uuid),
        memory_bytes: device.globalMemorySize,
        compute_major: device.computeCapabilityMajor,
        compute_minor: device.computeCapabilityMinor,
        multiprocessors: device.numMultiprocessors,
        warp_size: device.numThreadsPerWarp,
        warps_per_multiprocessor: device.maxWarpsPerMultiprocessor,
        blocks_per_multiprocessor: device.maxBlocksPerMultiprocessor,
        registers_per_multiprocessor: device.maxRegistersPerMultiprocessor,
        shared_bytes_per_multiprocessor: device.maxSharedMemoryPerMultiprocessor,
        ..Device::default()
    });
}
