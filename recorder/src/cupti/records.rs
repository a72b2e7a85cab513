//! CUPTI's activity records, as events.

use std::mem::offset_of;

use cuflow_format::live::Packer;
use cuflow_format::{
    Context, Device, Direction, GraphRun, Interval, Kernel, Launch, Memcpy, Memory, Memset, Queue, Span,
};

use super::abi::*;

/// The fields that all GPU work has, under the same names in each record.
macro_rules! work {
    ($event:ident { $($field:ident: $value:expr),* $(,)? }, $record:ident, $packer:ident) => {
        $event {
            time: Interval::measured($record.start as i64, $record.end as i64),
            correlation: Some($packer.widen($record.correlationId)),
            queue: Queue { device: $record.deviceId, context: $record.contextId, stream: $record.streamId, graph: $record.graphId },
            args: Default::default(),
            $($field: $value,)*
        }
    };
}

macro_rules! memcpy {
    ($record:ident, $packer:ident, $source_device:expr, $destination_device:expr) => {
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
            $packer
        )
    };
}

/// Packs one record. False if it is of a kind that someone else in the process asked for.
///
/// # Safety
/// `record` must be a whole record from CUPTI, whose strings are still alive.
pub unsafe fn pack(record: *const u8, packer: &mut Packer, writer_thread: u32) -> bool {
    // SAFETY: every record starts with its kind, which says what struct it is; each of ours is a prefix of that.
    unsafe {
        match record.cast::<u32>().read_unaligned() {
            ACTIVITY_KIND_CONCURRENT_KERNEL => {
                let kernel: KernelRecord = record.cast::<KernelRecord>().read_unaligned();
                pack_kernel(&kernel, bytes_of(kernel.name), packer);
            }
            ACTIVITY_KIND_MEMCPY => {
                let copy = record.cast::<MemcpyRecord>().read_unaligned();
                let event = memcpy!(copy, packer, None, None);
                packer.events.push(event);
            }
            ACTIVITY_KIND_MEMCPY2 => {
                let copy = record.cast::<PeerMemcpyRecord>().read_unaligned();
                let event = memcpy!(copy, packer, Some(copy.srcDeviceId), Some(copy.dstDeviceId));
                packer.events.push(event);
            }
            ACTIVITY_KIND_MEMSET => pack_memset(&record.cast::<MemsetRecord>().read_unaligned(), packer),
            ACTIVITY_KIND_GRAPH_TRACE => {
                let graph = record.cast::<GraphRecord>().read_unaligned();
                let event = work!(GraphRun {}, graph, packer);
                packer.events.push(event);
            }
            ACTIVITY_KIND_OVERHEAD => {
                pack_overhead(&record.cast::<OverheadRecord>().read_unaligned(), packer, writer_thread)
            }
            ACTIVITY_KIND_CONTEXT => {
                let context = record.cast::<ContextRecord>().read_unaligned();
                let default_stream = Some(context.nullStreamId.into());
                packer.events.push(Context { id: context.contextId, device: context.deviceId, default_stream });
            }
            ACTIVITY_KIND_DEVICE => {
                let device = record.cast::<DeviceRecord>().read_unaligned();
                pack_device(&device, bytes_of(device.name), packer);
            }
            _ => return false,
        }
    }
    true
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
            ACTIVITY_KIND_OVERHEAD => offset_of!(OverheadRecord, start),
            ACTIVITY_KIND_DEVICE | ACTIVITY_KIND_CONTEXT => return None,
            _ => return Some(Interval::EMPTY),
        };
        let [start, end] = record.add(offset).cast::<[i64; 2]>().read_volatile();
        Some(Interval::measured(start, end))
    }
}

fn pack_kernel(kernel: &KernelRecord, name: &[u8], packer: &mut Packer) {
    let launch = Launch {
        grid: [kernel.gridX, kernel.gridY, kernel.gridZ],
        block: [kernel.blockX, kernel.blockY, kernel.blockZ],
        registers: kernel.registersPerThread.into(),
        static_shared_bytes: kernel.staticSharedMemory,
        dynamic_shared_bytes: kernel.dynamicSharedMemory,
        local_bytes: kernel.localMemoryPerThread,
        cluster: [kernel.clusterX, kernel.clusterY, kernel.clusterZ],
    };
    let event =
        work!(Kernel { node: kernel.graphNodeId, name: packer.events.symbol(name), launch: launch }, kernel, packer);
    packer.events.push(event);
}

fn pack_memset(set: &MemsetRecord, packer: &mut Packer) {
    let memory = Memory::from_number(set.memoryKind.into());
    let event =
        work!(Memset { node: set.graphNodeId, bytes: set.bytes, memory: memory, value: Some(set.value) }, set, packer);
    packer.events.push(event);
}

fn pack_overhead(overhead: &OverheadRecord, packer: &mut Packer, writer_thread: u32) {
    let [process, thread, _] = overhead.objectId;
    let thread = if overhead.objectKind == ACTIVITY_OBJECT_THREAD { thread } else { process };
    if thread == writer_thread {
        // Our own periodic flush, which holds up no thread of the program.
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
        packer.name_unseen_thread(track, "CUPTI's worker");
    }
    let time = Interval::measured(overhead.start as i64, overhead.end as i64);
    packer.events.push_with(|spans| Span {
        time,
        track,
        name: spans.text(name),
        category: spans.text("overhead"),
        ..Span::default()
    });
}

fn pack_device(device: &DeviceRecord, name: &[u8], packer: &mut Packer) {
    if device.isCudaVisible == 0 {
        return;
    }
    let hex = format!("{:032x}", u128::from_be_bytes(device.uuid));
    let uuid = format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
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
