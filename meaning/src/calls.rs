//! What a CUDA or HIP call does, by parts of its name, so that those of a newer version are known too.

use cuflow_format::DependencyKind;

/// CUDA stages a copy of up to this size in the command queue, so pinning its memory gains nothing.
pub const SMALL_COPY_BYTES: u64 = 64 << 10;

const LAUNCH: [&str; 5] = ["Launch", "ModuleLaunch", "ExtLaunch", "ExtModuleLaunch", "HccModuleLaunch"];
const ALLOCATION: &str =
    "Alloc Malloc Free HostRegister HostUnregister MemCreate MemRelease MemMap MemUnmap MemSetAccess";
/// A name with one of these only describes the work that the rest of it speaks of.
const BOOKKEEPING: &str = "Get Node IsLoaded SetAllocator AllocationHandle MapFlags EndpointQuery";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    KernelLaunch,
    GraphLaunch,
    /// Queues code that runs on the host.
    HostFunction,
    /// This and the next two may rightly run nothing: no bytes, or from host to host.
    Memset,
    AsyncCopy,
    /// A copy that also waits for the work before it on its stream.
    BlockingCopy,
    /// Waits for all work of a device.
    DeviceSync,
    /// Waits for one stream or event.
    StreamSync,
    /// Takes, maps or gives back memory.
    Allocation,
    DeviceReset,
    BeginCapture,
    EndCapture,
    Instantiate,
    Other,
}

/// Whether a trace of this producer may lack the calls in which the host waits for the GPU.
pub fn omits_waits(producer: &str) -> bool {
    ["XLA", "torch_npu", "ONNX Runtime"].iter().any(|name| producer.starts_with(name))
}

/// Whether a function of the C library waits for another thread.
pub fn waits_for_a_thread(function: &str) -> bool {
    let is_of_threads = ["pthread_", "sem_", "futex"].iter().any(|prefix| function.starts_with(prefix));
    is_of_threads && has_any(function, "wait _lock rdlock wrlock join futex")
}

impl CallKind {
    pub fn of(function: &str) -> Self {
        let Some(name) = without_library(function) else { return Self::Other };
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        if launches_kernel(function) {
            Self::KernelLaunch
        } else if starts(&LAUNCH) || starts(&["StreamAddCallback"]) {
            Self::HostFunction
        } else if starts(&["GraphLaunch"]) {
            Self::GraphLaunch
        } else if starts(&["Memcpy"]) && !name.contains("Async") {
            Self::BlockingCopy
        } else if starts(&["Memcpy", "MemBatchDecompress"]) {
            Self::AsyncCopy
        } else if starts(&["Memset"]) {
            Self::Memset
        } else if starts(&["DeviceSynchronize", "CtxSynchronize", "ThreadSynchronize"]) {
            Self::DeviceSync
        } else if name.contains("Synchronize") {
            Self::StreamSync
        } else if starts(&["DeviceReset"]) {
            Self::DeviceReset
        } else if starts(&["StreamBeginCapture", "StreamBeginRecapture"]) {
            Self::BeginCapture
        } else if starts(&["StreamEndCapture"]) {
            Self::EndCapture
        } else if starts(&["GraphInstantiate"]) {
            Self::Instantiate
        } else if has_any(name, ALLOCATION) && !has_any(name, BOOKKEEPING) {
            Self::Allocation
        } else {
            Self::Other
        }
    }

    pub fn is_launch(self) -> bool {
        matches!(self, Self::KernelLaunch | Self::GraphLaunch)
    }

    pub fn queues_work(self) -> bool {
        self.is_launch() || matches!(self, Self::Memset) || self.is_copy()
    }

    pub fn is_copy(self) -> bool {
        matches!(self, Self::AsyncCopy | Self::BlockingCopy)
    }

    pub fn is_sync(self) -> bool {
        matches!(self, Self::DeviceSync | Self::StreamSync)
    }
}

fn without_library(function: &str) -> Option<&str> {
    ["cuda", "cu", "hip"].iter().find_map(|prefix| function.trim_start_matches('_').strip_prefix(prefix))
}

/// Quick enough to ask of every call, unlike [`CallKind::of`].
pub fn launches_kernel(function: &str) -> bool {
    let is_launch = |name: &str| LAUNCH.iter().any(|prefix| name.starts_with(prefix));
    without_library(function).is_some_and(|name| is_launch(name) && !name.contains("HostFunc"))
}

/// How a function orders work, if it is one that takes a stream or an event for that.
pub fn dependency_kind(function: &str) -> Option<DependencyKind> {
    Some(match without_library(function)?.split('_').next()? {
        "EventRecord" | "EventRecordWithFlags" => DependencyKind::Record,
        "StreamWaitEvent" => DependencyKind::StreamWait,
        "StreamSynchronize" => DependencyKind::StreamSync,
        "EventSynchronize" => DependencyKind::EventSync,
        "LaunchHostFunc" | "StreamAddCallback" => DependencyKind::HostFunction,
        "StreamCreate" | "StreamCreateWithFlags" | "StreamCreateWithPriority" => DependencyKind::BlockingStream,
        _ => return None,
    })
}

/// Whether it gives back memory, and first waits for all work on the GPU.
pub fn frees_and_waits(function: &str) -> bool {
    CallKind::of(function) == CallKind::Allocation && function.contains("Free") && !function.contains("Async")
}

/// Whether it asks if work has ended, without waiting for it.
pub fn polls(function: &str) -> bool {
    without_library(function).is_some_and(|name| name.starts_with("EventQuery") || name.starts_with("StreamQuery"))
}

/// Whether a name holds any of some parts, which are separated by spaces.
pub fn has_any(function: &str, parts: &str) -> bool {
    parts.split_whitespace().any(|part| function.contains(part))
}

/// Whether it gives the GPU work or orders it, or can keep its thread waiting for the GPU, the system or the compiler.
pub fn does_work_or_waits(function: &str) -> bool {
    const WORK: &str = "Launch Memcpy Memset Prefetch Decompress WriteValue BatchMemOp Discard AddCallback AttachMem";
    const ORDERS: &str = "EventRecord RecordEvent";
    const WAITS: &str = "Synchronize Wait ExternalSemaphore FlushGPUDirect ResetPersisting Checkpoint";
    const MEMORY: &str =
        "AddressReserve SetAccess Advise Trim ArrayCreate Array3DCreate ArrayDestroy MemPoolCreate MemPoolDestroy";
    const SHARING: &str = "IpcOpen IpcClose ShareableHandle ImportPointer ExternalMemory Multicast LogicalEndpoint \
        PeerAccess Graphics BufferObject EGLStream";
    const CODE: &str = "Load Unload LinkAdd LinkComplete";
    const GRAPHS: &str = "GraphInstantiate GraphUpload GraphExecUpdate GraphExecDestroy BeginCapture BeginRecapture \
        EndCapture";
    const SET_UP: &str = "CtxCreate CtxDestroy CtxDetach CtxRetain CtxRelease CtxReset InitDevice DeviceReset \
        ThreadExit SetLimit StreamCreate StreamDestroy";
    // In spite of their names, these map memory or load code.
    const SLOW_LOOK_UPS: &str = "ExternalMemoryGetMapped LibraryGetModule";
    let is_slow = [WORK, ORDERS, WAITS, ALLOCATION, MEMORY, SHARING, CODE, GRAPHS, SET_UP]
        .iter()
        .any(|parts| has_any(function, parts));
    is_slow && !has_any(function, BOOKKEEPING) || has_any(function, SLOW_LOOK_UPS) || function == "cuModuleGetFunction"
}

/// The role of one of CUPTI's or Nsight Systems' overhead records. Some are the program's own costs, such as loading a
/// module.
pub fn overhead_role(name: &str) -> cuflow_format::Role {
    let is_profilers = name.starts_with("CUPTI") || name.contains(" profiling ");
    if is_profilers { cuflow_format::Role::Profiler } else { cuflow_format::Role::Other }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_and_waits_are_chosen_and_trivial_calls_are_not() {
        let chosen = "cudaLaunchKernelExC_ptsz_v11060 cuLaunchCooperativeKernel cuGraphLaunch cudaMemcpyBatchAsync \
            cuMemsetD32Async cudaMallocAsync cuMemFree_v2 cudaStreamWaitEvent cuCtxSynchronize cuLibraryLoadData \
            cuGraphInstantiateWithParams cudaLaunchSomethingNew cudaEventRecord cuMemSetAccess cuDevicePrimaryCtxRetain \
            cudaIpcOpenMemHandle_v4010 cuMulticastBindMem cuLinkComplete cuMemPoolTrimTo cudaMemAdvise_v8000 \
            cuStreamAddCallback cuSignalExternalSemaphoresAsync cuModuleUnload cuStreamBeginRecaptureToGraph";
        let passed_over = "cudaGetDevice cuDevicePrimaryCtxGetState cudaStreamIsCapturing cudaEventQuery \
            cuGraphAddMemcpyNode cuMemGetAllocationGranularity cuModuleGetLoadingMode cuFuncIsLoaded cuKernelGetFunction";
        chosen.split(' ').for_each(|name| assert!(does_work_or_waits(name), "{name}"));
        passed_over.split(' ').for_each(|name| assert!(!does_work_or_waits(name), "{name}"));
    }

    #[test]
    fn only_calls_that_run_kernels_are_launches() {
        let launches = "cudaLaunch cudaLaunchKernelExC __cudaLaunchKernel cuLaunchCooperativeKernel cuLaunchGridAsync \
            cuGraphLaunch_ptsz hipLaunchKernel hipExtModuleLaunchKernel hipGraphLaunch";
        let others = "cudaLaunchHostFunc cuLaunchHostFunc_v2 cuGraphAddKernelNode cudaGraphAddMemcpyNode \
            cublasLaunch urEnqueueKernelLaunch";
        launches.split(' ').for_each(|name| assert!(CallKind::of(name).is_launch(), "{name}"));
        others.split(' ').for_each(|name| assert!(!CallKind::of(name).queues_work(), "{name}"));
    }
}
