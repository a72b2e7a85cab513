//! The parts of CUPTI's interface that we use. Records only grow at their end, so one prefix serves 12 and 13.

use std::ffi::{c_char, c_void};

/// `if newer` marks one that the oldest headers lack.
macro_rules! constants {
    ($($name:ident = $value:literal $(if $newer:ident)?,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u32, bool)] =
            &[$((stringify!($name), $name, !stringify!($($newer)?).is_empty())),*];
    };
}

constants! {
    SUCCESS = 0,
    ERROR_MAX_LIMIT_REACHED = 12,
    ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED = 39,
    ERROR_UNKNOWN = 999,
    ACTIVITY_KIND_MEMCPY = 1,
    ACTIVITY_KIND_MEMSET = 2,
    ACTIVITY_KIND_DEVICE = 8,
    ACTIVITY_KIND_CONTEXT = 9,
    ACTIVITY_KIND_CONCURRENT_KERNEL = 10,
    ACTIVITY_KIND_OVERHEAD = 17,
    ACTIVITY_KIND_MEMCPY2 = 22,
    ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER = 25,
    ACTIVITY_KIND_MEMORY2 = 49,
    ACTIVITY_KIND_MEMORY_POOL = 50,
    ACTIVITY_KIND_GRAPH_TRACE = 51,
    ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER = 5,
    ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED = 8,
    ACTIVITY_FLAG_FLUSH_FORCED = 1,
    ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH = 0x1_0000,
    ACTIVITY_OBJECT_THREAD = 2,
    ACTIVITY_THREAD_ID_TYPE_DEFAULT = 0,
    ACTIVITY_THREAD_ID_TYPE_SYSTEM = 1,
    ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION = 1,
    ACTIVITY_MEMORY_POOL_TYPE_LOCAL = 1,
    ACTIVITY_MEMORY_POOL_OPERATION_TYPE_DESTROYED = 2,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_SCOPE_PROCESS_ALL_DEVICES = 2,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD = 1,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH = 2,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_CPU_PAGE_FAULT_COUNT = 3,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_GPU_PAGE_FAULT = 4,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_THRASHING = 5,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_THROTTLING = 6,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_REMOTE_MAP = 7,
    ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOD = 8,
    CB_DOMAIN_DRIVER_API = 1,
    CB_DOMAIN_RUNTIME_API = 2,
    CB_DOMAIN_RESOURCE = 3,
    CBID_RESOURCE_CONTEXT_CREATED = 1,
    CBID_RESOURCE_CONTEXT_DESTROY_STARTING = 2,
    CBID_RESOURCE_CU_INIT_FINISHED = 5,
    CBID_RESOURCE_MODULE_LOADED = 6,
    CBID_RESOURCE_MODULE_PROFILED = 8,
    CBID_RESOURCE_GRAPHNODE_CREATED = 13,
    CBID_RESOURCE_GRAPHNODE_DEPENDENCY_CREATED = 15,
    CBID_RESOURCE_GRAPHNODE_CLONED = 20,
    API_ENTER = 0,
    ACTIVITY_KIND_DEVICE_GRAPH_TRACE = 53 if newer,
    ACTIVITY_KIND_MEM_DECOMPRESS = 54 if newer,
    ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER = 9 if newer,
    CB_DOMAIN_STATE = 6 if newer,
    CBID_STATE_FATAL_ERROR = 1 if newer,
}

/// The device and context of a whole graph whose first node runs on the host.
pub const ON_HOST: u32 = i32::MAX as u32;

crate::os::layout::c_structs! {
    KernelRecord = "CUpti_ActivityKernel" from 9 {
        kind: u32,
        _cache: u16,
        registersPerThread: u16,
        _partitioning: [u32; 2],
        start: u64,
        end: u64,
        _completed: u64,
        deviceId: u32,
        contextId: u32,
        streamId: u32,
        gridX: u32,
        gridY: u32,
        gridZ: u32,
        blockX: u32,
        blockY: u32,
        blockZ: u32,
        staticSharedMemory: u32,
        dynamicSharedMemory: u32,
        localMemoryPerThread: u32,
        _localMemoryTotal: u32,
        correlationId: u32,
        _gridId: i64,
        name: *const c_char,
        _launch: [u64; 4],
        graphNodeId: u64,
        _sharedLimit: u32,
        graphId: u32,
        _channel: [u64; 2],
        clusterX: u32,
        clusterY: u32,
        clusterZ: u32,
    }
    MemcpyRecord = "CUpti_ActivityMemcpy" from 5 {
        kind: u32,
        copyKind: u8,
        srcKind: u8,
        dstKind: u8,
        bytes: u64,
        start: u64,
        end: u64,
        deviceId: u32,
        contextId: u32,
        streamId: u32,
        correlationId: u32,
        _reserved: [u64; 2],
        graphNodeId: u64,
        graphId: u32,
    }
    PeerMemcpyRecord = "CUpti_ActivityMemcpyPtoP" from 4 {
        kind: u32,
        copyKind: u8,
        srcKind: u8,
        dstKind: u8,
        bytes: u64,
        start: u64,
        end: u64,
        deviceId: u32,
        contextId: u32,
        streamId: u32,
        srcDeviceId: u32,
        _srcContextId: u32,
        dstDeviceId: u32,
        _dstContextId: u32,
        correlationId: u32,
        _reserved: u64,
        graphNodeId: u64,
        graphId: u32,
    }
    MemsetRecord = "CUpti_ActivityMemset" from 4 {
        kind: u32,
        value: u32,
        bytes: u64,
        start: u64,
        end: u64,
        deviceId: u32,
        contextId: u32,
        streamId: u32,
        correlationId: u32,
        _flags: u16,
        memoryKind: u16,
        _reserved: u64,
        graphNodeId: u64,
        graphId: u32,
    }
    GraphRecord = "CUpti_ActivityGraphTrace" {
        kind: u32,
        correlationId: u32,
        start: u64,
        end: u64,
        deviceId: u32,
        graphId: u32,
        contextId: u32,
        streamId: u32,
    }
    GraphEndRecord = "CUpti_ActivityGraphTrace" from 2 if newer {
        _start: [u64; 6],
        endDeviceId: u32,
        endContextId: u32,
    }
    DeviceGraphRecord = "CUpti_ActivityDeviceGraphTrace" if newer {
        kind: u32,
        deviceId: u32,
        start: u64,
        end: u64,
        graphId: u32,
        launcherGraphId: u32,
        _mode: u32,
        contextId: u32,
    }
    DecompressRecord = "CUpti_ActivityMemDecompress" if newer {
        kind: u32,
        deviceId: u32,
        contextId: u32,
        streamId: u32,
        _channel: [u32; 2],
        correlationId: u32,
        numberOfOperations: u32,
        sourceBytes: u64,
        _reserved: u64,
        start: u64,
        end: u64,
    }
    OverheadDataRecord = "CUpti_ActivityOverhead" from 3 if newer {
        _start: [u64; 6],
        overheadData: *mut c_void,
    }
    OverheadRecord = "CUpti_ActivityOverhead" {
        kind: u32,
        overheadKind: u32,
        objectKind: u32,
        objectId: [u32; 3],
        start: u64,
        end: u64,
    }
    ContextRecord = "CUpti_ActivityContext" {
        kind: u32,
        contextId: u32,
        deviceId: u32,
        _api: u16,
        nullStreamId: u16,
    }
    DeviceRecord = "CUpti_ActivityDevice" from 4 {
        kind: u32,
        _bandwidth: u64,
        globalMemorySize: u64,
        _caches: [u32; 2],
        numThreadsPerWarp: u32,
        _engines: [u32; 2],
        numMultiprocessors: u32,
        _maxIPC: u32,
        maxWarpsPerMultiprocessor: u32,
        maxBlocksPerMultiprocessor: u32,
        maxSharedMemoryPerMultiprocessor: u32,
        maxRegistersPerMultiprocessor: u32,
        _limits: [u32; 9],
        computeCapabilityMajor: u32,
        computeCapabilityMinor: u32,
        id: u32,
        _ecc: u32,
        uuid: [u8; 16],
        name: *const c_char,
        isCudaVisible: u8,
    }
    CallbackData = "CUpti_CallbackData" {
        callbackSite: u32,
        functionName: *const c_char,
        functionParams: *const c_void,
        functionReturnValue: *const u32,
        symbolName: *const c_char,
        context: *mut c_void,
        _ids: [u64; 2],
        correlationId: u32,
    }
    ResourceData = "CUpti_ResourceData" {
        context: *mut c_void,
        _stream: u64,
        resourceDescriptor: *const c_void,
    }
    ModuleData = "CUpti_ModuleResourceData" {
        moduleId: u32,
        cubinSize: usize,
        pCubin: *const u8,
    }
    GraphData = "CUpti_GraphData" {
        _graphs: [u64; 2],
        node: *mut c_void,
        originalNode: *mut c_void,
        _type: u64,
        dependency: *mut c_void,
    }
}

/// `CUpti_StateData`.
#[repr(C)]
pub struct StateData {
    pub result: u32,
    pub message: *const c_char,
}
