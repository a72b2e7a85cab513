//! Where a report keeps each column of an export. All of it was found by comparing reports with their exports.

use super::columns::{Column, any, first, needed, ordinal, string, time};
use crate::wire::{self, Field, Malformed};

/// What an event is. The numbers are those of its fields, and the classes those of `ENUM_NSYS_EVENT_CLASS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// By the field that holds its details.
    OnGpu(u32),
    /// By its class.
    OnThread(u64),
    /// By the field that holds it.
    Other(u32),
}
use Class::{OnGpu, OnThread, Other};

pub const JIT: Class = OnThread(102);
const MEMORY_MAP: Class = Other(109);
/// These only say that the tracing of something began or ended.
#[rustfmt::skip]
const MARKERS: [u64; 29] = [
    6, 7, 8, 9, 10, 11, 12, 39, 40, 43, 44, 45, 46, 47, 55, 56, 68, 69, 72, 73, 79, 80, 84, 85,
    87, 88, 90, 91, 99,
];

/// The field that holds an event's columns, with its number.
#[inline(always)]
pub fn body(mut event: &[u8]) -> Result<(u32, &[u8]), Malformed> {
    match (wire::next(&mut event)?, wire::next(&mut event)?) {
        ((1, Field::Varint(_)), (number, Field::Bytes(body))) => Ok((number, body)),
        _ => Err(Malformed),
    }
}

impl Class {
    #[inline]
    pub fn of(event: &[u8]) -> Result<Self, Malformed> {
        let (number, body) = body(event)?;
        Ok(match number {
            107 => OnGpu(wire::fields(body).map(|field| field.0).find(|&number| number > 100).ok_or(Malformed)?),
            108 => OnThread(wire::integer(body, 6).ok_or(Malformed)?),
            _ => Other(number),
        })
    }

    /// Whether an event that is in no table is no loss.
    pub fn is_bookkeeping(self) -> bool {
        self == MEMORY_MAP || matches!(self, OnThread(class) if MARKERS.contains(&class))
    }
}

pub enum Rows {
    Events(&'static [Class]),
    /// The repeated field of this number in each such event. Columns `id` and `stackDepth` come first.
    Frames(&'static [Class], u32),
    /// The messages at this path among the threads' names.
    Threads(&'static [u32]),
    /// The messages at this path in the description of the GPUs.
    Target(&'static [u32]),
}
use Rows::{Events, Frames, Target, Threads};

pub type Columns = &'static [Column];

const CALLS: &[Class] = &[OnThread(0), OnThread(1), OnThread(13), OnThread(67)];

pub static TABLES: [(&str, Rows, &[Columns]); 32] = [
    ("CUPTI_ACTIVITY_KIND_KERNEL", Events(&[OnGpu(101)]), &[WORK, KERNEL]),
    ("CUPTI_ACTIVITY_KIND_MEMCPY", Events(&[OnGpu(102)]), &[WORK, MEMCPY]),
    ("CUPTI_ACTIVITY_KIND_MEMSET", Events(&[OnGpu(103)]), &[WORK, MEMSET]),
    ("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", Events(&[OnGpu(105)]), &[WORK, SYNC]),
    ("CUPTI_ACTIVITY_KIND_CUDA_EVENT", Events(&[OnGpu(106)]), &[EVENT_RECORD]),
    ("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", Events(&[OnGpu(107)]), &[WORK, GRAPH_RUN]),
    ("CUPTI_ACTIVITY_KIND_RUNTIME", Events(CALLS), &[ON_THREAD, CALL]),
    ("CUDA_CALLCHAINS", Frames(&[OnThread(67)], 15), &[STACK_FRAME]),
    ("OSRT_API", Events(&[OnThread(27), OnThread(31), OnThread(32)]), &[ON_THREAD, SYSTEM_CALL]),
    ("OSRT_CALLCHAINS", Frames(&[OnThread(27)], 15), &[STACK_FRAME]),
    ("PROFILER_OVERHEAD", Events(&[OnThread(3)]), &[ON_THREAD, OVERHEAD]),
    ("CUPTI_ACTIVITY_KIND_OVERHEAD", Events(&[OnThread(103)]), &[ON_THREAD, CORRELATION, OVERHEAD]),
    ("CUDNN_EVENTS", Events(&[OnThread(28), OnThread(33), OnThread(34)]), &[ON_THREAD]),
    ("CUBLAS_EVENTS", Events(&[OnThread(29), OnThread(35), OnThread(36)]), &[ON_THREAD]),
    ("CUDA_GRAPH_NODE_EVENTS", Events(&[OnThread(77)]), &[ON_THREAD, GRAPH_NODE]),
    ("CUDA_GRAPH_EVENTS", Events(&[OnThread(94), OnThread(95), OnThread(96)]), &[ON_THREAD, GRAPH]),
    ("CUPTI_ACTIVITY_KIND_OPENACC", Events(&[OnThread(48)]), &[ON_THREAD, OPENACC]),
    ("NVTX_EVENTS", Events(&[Other(102)]), &[NVTX]),
    ("CUDA_GPU_MEMORY_USAGE_EVENTS", Events(&[Other(123)]), &[ALLOCATION]),
    ("CUDA_UM_CPU_PAGE_FAULT_EVENTS", Events(&[Other(124)]), &[CPU_FAULT]),
    ("CUDA_UM_GPU_PAGE_FAULT_EVENTS", Events(&[Other(125)]), &[GPU_FAULT]),
    ("COMPOSITE_EVENTS", Events(&[Other(104)]), &[SAMPLE]),
    ("SAMPLING_CALLCHAINS", Frames(&[Other(104)], 4), &[STACK_FRAME]),
    ("SCHED_EVENTS", Events(&[Other(106)]), &[SWITCH]),
    ("DIAGNOSTIC_EVENT", Events(&[Other(110)]), &[DIAGNOSTIC]),
    ("PROCESSES", Events(&[Other(113)]), &[PROCESS]),
    ("ThreadNames", Threads(&[1]), &[THREAD]),
    ("TARGET_INFO_GPU", Target(&[1, 2, 7]), &[GPU]),
    ("TARGET_INFO_CUDA_GPU", Target(&[1, 2, 1]), &[OLD_GPU]),
    ("TARGET_INFO_CUDA_DEVICE", Target(&[1, 2, 9]), &[CUDA_DEVICE]),
    ("TARGET_INFO_CUDA_CONTEXT_INFO", Target(&[14]), &[CONTEXT]),
    ("TARGET_INFO_NVTX_CUDA_STREAM", Target(&[13]), &[STREAM_NAME]),
];

#[rustfmt::skip]
const WORK: Columns = &[
    time("start", &[1]), time("end", &[2]), any("correlationId", &[3]), needed("deviceId", &[4]),
    any("contextId", &[5]), needed("streamId", &[6]), needed("globalPid", &[8]),
];
#[rustfmt::skip]
const KERNEL: Columns = &[
    string("demangledName", &[101, 1]), needed("gridX", &[101, 10]), needed("gridY", &[101, 11]),
    needed("gridZ", &[101, 12]), needed("blockX", &[101, 13]), needed("blockY", &[101, 14]),
    needed("blockZ", &[101, 15]), any("staticSharedMemory", &[101, 16]), any("dynamicSharedMemory", &[101, 17]),
    any("localMemoryPerThread", &[101, 18]), any("registersPerThread", &[101, 21]), any("launchType", &[101, 24]),
    any("graphNodeId", &[101, 27]), any("graphId", &[101, 29]), any("clusterX", &[101, 31]),
    any("clusterY", &[101, 32]), any("clusterZ", &[101, 33]), any("greenContextId", &[9]),
];
#[rustfmt::skip]
const MEMCPY: Columns = &[
    needed("bytes", &[102, 1]), needed("copyKind", &[102, 2]), any("srcKind", &[102, 4]), any("dstKind", &[102, 5]),
    any("srcDeviceId", &[102, 6]), any("dstDeviceId", &[102, 8]), any("migrationCause", &[102, 10]),
    any("graphNodeId", &[102, 11]), any("virtualAddress", &[102, 12]), any("copyCount", &[102, 16]),
];
#[rustfmt::skip]
const MEMSET: Columns = &[
    needed("bytes", &[103, 1]), any("value", &[103, 2]), any("graphNodeId", &[103, 3]), any("memKind", &[103, 4]),
];
const SYNC: Columns = &[any("eventId", &[105, 1]), any("syncType", &[105, 4])];
#[rustfmt::skip]
const EVENT_RECORD: Columns = &[
    any("timestamp", &[1]), any("correlationId", &[3]), any("deviceId", &[4]), needed("streamId", &[6]),
    needed("globalPid", &[8]), any("eventId", &[106, 1]),
];
const GRAPH_RUN: Columns = &[needed("graphId", &[107, 1]), any("graphExecId", &[107, 2])];
#[rustfmt::skip]
const ON_THREAD: Columns = &[
    time("start", &[1]), time("end", &[2]), needed("globalTid", &[13]), string("nameId", &[7]),
];
#[rustfmt::skip]
const CALL: Columns = &[
    any("correlationId", &[3]), any("eventClass", &[6]), any("returnValue", &[8]), ordinal("callchainId", &[15]),
];
#[rustfmt::skip]
const SYSTEM_CALL: Columns = &[
    any("returnValue", &[8]), any("nestingLevel", &[20]), ordinal("callchainId", &[15]), first("firstArgument", &[32]),
    any("result", &[42]), first("firstString", &[43]),
];
const CORRELATION: Columns = &[any("correlationId", &[3])];
const OVERHEAD: Columns = &[any("overheadType", &[8])];
const GRAPH_NODE: Columns = &[needed("graphNodeId", &[33, 1]), any("originalGraphNodeId", &[33, 2])];
#[rustfmt::skip]
const GRAPH: Columns = &[
    any("graphId", &[37, 1]), any("graphId", &[38, 1]), any("graphId", &[39, 1]), any("originalGraphId", &[39, 2]),
    any("graphExecId", &[37, 2]),
];
#[rustfmt::skip]
const OPENACC: Columns = &[
    any("DeviceType", &[25, 5]), any("lineNo", &[25, 11]), any("cuDeviceId", &[25, 15]), any("cuContextId", &[25, 16]),
    any("cuStreamId", &[25, 17]), any("srcFile", &[25, 20]), any("funcName", &[25, 21]), any("correlationId", &[3]),
    any("bytes", &[25, 102, 1]), any("varName", &[25, 102, 4]), any("numGangs", &[25, 101, 1]),
    any("numWorkers", &[25, 101, 2]), any("vectorLength", &[25, 101, 3]), any("kernelName", &[25, 101, 4]),
    any("eventKind", &[25, 1]),
];
#[rustfmt::skip]
const NVTX: Columns = &[
    needed("eventType", &[1]), time("start", &[2]), any("category", &[5]), any("color", &[6]), any("text", &[7]),
    needed("globalTid", &[9]), any("end", &[10]), any("endGlobalTid", &[11]), any("textId", &[12]),
    any("domainId", &[13]), any("uint64Value", &[8, 1]), any("int64Value", &[8, 2]), any("doubleValue", &[8, 3]),
    any("uint32Value", &[8, 4]), any("int32Value", &[8, 5]), any("floatValue", &[8, 6]), any("jsonTextId", &[8, 7]),
    any("binaryData", &[8, 9]),
];
#[rustfmt::skip]
const ALLOCATION: Columns = &[
    time("start", &[1]), any("deviceId", &[3]), needed("globalPid", &[5]), any("address", &[6]), needed("bytes", &[8]),
    any("memKind", &[9]), any("memoryOperationType", &[10]), any("name", &[11]), any("correlationId", &[12]),
    any("localMemoryPoolAddress", &[13, 1]), any("localMemoryPoolSize", &[13, 3]),
];
#[rustfmt::skip]
const CPU_FAULT: Columns = &[
    time("start", &[1]), needed("globalPid", &[2]), needed("address", &[3]), any("CpuInstruction", &[4, 1]),
    any("module", &[4, 2]),
];
#[rustfmt::skip]
const GPU_FAULT: Columns = &[
    time("start", &[1]), time("end", &[2]), any("deviceId", &[3]), needed("globalPid", &[4]), needed("address", &[5]),
    any("numberOfPageFaults", &[6]), any("faultAccessType", &[7]),
];
#[rustfmt::skip]
const SAMPLE: Columns = &[
    time("start", &[1]), ordinal("id", &[4]), any("cpuCycles", &[5, 2]), needed("globalTid", &[11]),
];
const SWITCH: Columns = &[any("start", &[1])];
const DIAGNOSTIC: Columns = &[any("severity", &[3]), any("text", &[4])];
const PROCESS: Columns = &[any("globalPid", &[2]), any("name", &[5]), any("name", &[6])];
const STACK_FRAME: Columns = &[string("symbol", &[1]), any("module", &[2])];
const THREAD: Columns = &[string("nameId", &[2]), any("globalTid", &[4])];
#[rustfmt::skip]
const GPU: Columns = &[
    any("id", &[1]), any("name", &[2]), any("busLocation", &[3]), any("uuid", &[5]), any("chipName", &[7]),
    any("l2CacheSize", &[10]), any("totalMemory", &[11]), any("memoryBandwidth", &[12]), any("clockRate", &[13]),
    any("smCount", &[14]), any("cuDevice", &[9]), any("maxShmemPerSm", &[28]), any("maxRegistersPerSm", &[29]),
    any("threadsPerWarp", &[30]), any("maxWarpsPerSm", &[32]), any("maxBlocksPerSm", &[33]), any("computeMajor", &[41]),
    any("computeMinor", &[42]),
];
#[rustfmt::skip]
const OLD_GPU: Columns = &[
    any("name", &[1]), any("numThreadsPerWarp", &[6]), any("numMultiprocessors", &[9]),
    any("maxWarpsPerMultiprocessor", &[11]), any("maxBlocksPerMultiprocessor", &[12]),
    any("computeCapabilityMajor", &[22]), any("computeCapabilityMinor", &[23]), any("deviceId", &[24]),
    any("pid", &[25]), any("maxSharedMemoryPerMultiprocessor", &[27]), any("maxRegistersPerMultiprocessor", &[28]),
];
const CUDA_DEVICE: Columns = &[any("gpuId", &[1]), any("cudaId", &[2]), any("pid", &[3])];
#[rustfmt::skip]
const CONTEXT: Columns = &[
    any("nullStreamId", &[1]), any("hwId", &[2]), any("vmId", &[3]), any("processId", &[4]), any("deviceId", &[5]),
    any("contextId", &[6]),
];
#[rustfmt::skip]
const STREAM_NAME: Columns = &[
    any("name", &[1]), any("hwId", &[2]), any("vmId", &[3]), any("processId", &[4]), any("deviceId", &[5]),
    any("streamId", &[7]),
];
