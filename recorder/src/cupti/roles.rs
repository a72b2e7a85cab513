//! What each CUDA function is to us, by parts of its name, so that those of a newer CUDA are chosen too.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API, bytes_of};
use super::library::{Cupti, Handle, checked};
use super::memory;
use crate::settings::{Calls, Capture, Settings};

pub const RECORDED: u8 = 1;
/// CUPTI itself acts on it, so no thread may be in it while CUPTI is taken away.
pub const HOOKED: u8 = 2;
pub const LAUNCHES_GRAPH: u8 = 4;
pub const STARTS_CAPTURE: u8 = 8;
pub const STOPS_CAPTURE: u8 = 16;
/// See [`memory::is_watched`].
pub const CHANGES_MEMORY: u8 = 128;
/// We hear of these in a gap too. CUPTI 13 goes on reporting a graph's kernels once they are switched off, and without
/// a callback it gives them the id of the thread's last call, which may have been recorded.
pub const TRIGGERS: u8 = STARTS_CAPTURE | STOPS_CAPTURE | CHANGES_MEMORY | LAUNCHES_GRAPH;

/// Well above the ids in use. They have gaps, so the end cannot be found by asking.
const CALLBACK_IDS: usize = 2048;
const DOMAINS: [u32; 2] = [CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API];

static ROLES: [[AtomicU8; CALLBACK_IDS]; 2] = [const { [const { AtomicU8::new(0) }; CALLBACK_IDS] }; 2];

fn has_any(function: &str, parts: &str) -> bool {
    parts.split(' ').any(|part| function.contains(part))
}

fn does_work_or_waits(function: &str) -> bool {
    const WORK: &str = "Launch Memcpy Memset Prefetch Decompress WriteValue BatchMemOp Synchronize Wait \
        Alloc Malloc Free MemCreate MemRelease MemMap MemUnmap HostRegister HostUnregister ArrayCreate ArrayDestroy \
        Load GraphInstantiate GraphUpload GraphExecUpdate BeginCapture EndCapture CtxCreate CtxDestroy DeviceReset";
    const BOOKKEEPING: &str = "Get Node IsLoaded SetAllocator AllocationHandle";
    has_any(function, WORK) && !has_any(function, BOOKKEEPING)
}

fn role_of(function: &str, settings: &Settings) -> u8 {
    let (is_work, has_triggers) = (does_work_or_waits(function), settings.capture == Some(Capture::Profiler));
    let roles = [
        (RECORDED, settings.calls == Calls::All || settings.calls == Calls::Work && is_work),
        (HOOKED, is_work || has_any(function, "Create Destroy Unload Graph CtxRetain CtxRelease CtxReset IpcOpenMem")),
        (LAUNCHES_GRAPH, function.contains("GraphLaunch")),
        // The runtime's functions call these.
        (STARTS_CAPTURE, has_triggers && function == "cuProfilerStart"),
        (STOPS_CAPTURE, has_triggers && function == "cuProfilerStop"),
        (CHANGES_MEMORY, memory::is_watched(function, settings.memory)),
    ];
    roles.into_iter().filter(|role| role.1).map(|role| role.0).sum()
}

/// Call once, before any callback is enabled.
pub fn learn(cupti: &Cupti, settings: &Settings) {
    for (domain, roles) in DOMAINS.into_iter().zip(&ROLES) {
        for (id, role) in (0..).zip(roles).skip(1) {
            let mut name = std::ptr::null();
            // SAFETY: an unknown id leaves `name` null, and a known one makes it a static string.
            let name = unsafe {
                (cupti.get_callback_name)(domain, id, &mut name);
                bytes_of(name)
            };
            role.store(role_of(&String::from_utf8_lossy(name), settings), Relaxed);
        }
    }
}

#[inline(always)]
pub fn of(domain: u32, id: u32) -> u8 {
    ROLES[usize::from(domain == CB_DOMAIN_RUNTIME_API)].get(id as usize).map_or(0, |role| role.load(Relaxed))
}

/// Asks for the callbacks of the functions that have any of these roles.
///
/// # Safety
/// `subscriber` must be a live subscription of `cupti`.
pub unsafe fn enable(cupti: &Cupti, subscriber: Handle, wanted: u8, calls: Calls) -> Result<(), String> {
    for domain in DOMAINS {
        if calls == Calls::All && wanted & RECORDED != 0 {
            // SAFETY: the caller's promise.
            unsafe { checked!(cupti.enable_domain(1, subscriber, domain))? };
            continue;
        }
        // SAFETY: the caller's promise.
        let enable = |id| unsafe { checked!(cupti.enable_callback(1, subscriber, domain, id)) };
        // A CUPTI newer than the driver lists functions that the driver lacks, and refuses those.
        (0..CALLBACK_IDS as u32)
            .filter(|&id| of(domain, id) & wanted != 0)
            .map(enable)
            .reduce(Result::or)
            .transpose()?;
    }
    Ok(())
}

/// # Safety
/// `subscriber` must be a live subscription of `cupti`.
pub unsafe fn disable_all_but_triggers(cupti: &Cupti, subscriber: Handle) {
    for domain in DOMAINS {
        for id in (1..CALLBACK_IDS as u32).filter(|&id| of(domain, id) != 0 && of(domain, id) & TRIGGERS == 0) {
            // SAFETY: the caller's promise.
            unsafe { (cupti.enable_callback)(0, subscriber, domain, id) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_and_waits_are_chosen_and_trivial_calls_are_not() {
        let chosen = "cudaLaunchKernelExC_ptsz_v11060 cuLaunchCooperativeKernel cuGraphLaunch cudaMemcpyBatchAsync \
            cuMemsetD32Async cudaMallocAsync cuMemFree_v2 cudaStreamWaitEvent cuCtxSynchronize cuLibraryLoadData \
            cuGraphInstantiateWithParams cudaLaunchSomethingNew";
        let passed_over = "cudaGetDevice cuDevicePrimaryCtxGetState cudaStreamIsCapturing cudaEventQuery \
            cuGraphAddMemcpyNode cuMemGetAllocationGranularity cuModuleGetLoadingMode cuFuncIsLoaded";
        chosen.split(' ').for_each(|name| assert!(does_work_or_waits(name), "{name}"));
        passed_over.split(' ').for_each(|name| assert!(!does_work_or_waits(name), "{name}"));
    }
}
