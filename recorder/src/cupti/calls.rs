//! CUDA calls, through callbacks on only those that matter.
//!
//! CUPTI's RUNTIME and DRIVER activity kinds would be simpler, but once on they slow every trivial
//! call, of which PyTorch makes about 20 for each kernel.

use cuflow_format::Api;
use cuflow_format::live::{Slot, Tag};

use super::abi::{API_ENTER, CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API, CallbackData, bytes_of};
use super::library::{Cupti, Handle, checked};
use crate::clock::ticks;
use crate::settings::Calls;
use crate::thread::{self, Nesting};

/// Well above the ids in use. They have gaps, so the end cannot be found by asking.
const CALLBACK_IDS: u32 = 2048;
const MAX_NESTED_CALLS: usize = 8;

/// By parts of names, so that the functions of a newer CUDA are chosen too.
fn does_work_or_waits(function: &str) -> bool {
    const WORK: &str = "Launch Memcpy Memset Prefetch Decompress WriteValue BatchMemOp Synchronize Wait \
        Alloc Malloc Free MemCreate MemRelease MemMap MemUnmap HostRegister HostUnregister ArrayCreate ArrayDestroy \
        Load GraphInstantiate GraphUpload GraphExecUpdate BeginCapture EndCapture CtxCreate CtxDestroy DeviceReset";
    const BOOKKEEPING: &str = "Get Node IsLoaded SetAllocator AllocationHandle";
    let has_any = |parts: &str| parts.split(' ').any(|part| function.contains(part));
    has_any(WORK) && !has_any(BOOKKEEPING)
}

/// # Safety
/// `subscriber` must be a live subscription of `cupti`.
pub unsafe fn enable(cupti: &Cupti, subscriber: Handle, calls: Calls) -> Result<(), String> {
    for domain in [CB_DOMAIN_RUNTIME_API, CB_DOMAIN_DRIVER_API] {
        match calls {
            Calls::None => {}
            // SAFETY: the caller's promise.
            Calls::All => unsafe { checked!(cupti.enable_domain(1, subscriber, domain))? },
            Calls::Work => {
                let is_wanted = |&id: &u32| {
                    let mut name = std::ptr::null();
                    // SAFETY: an unknown id leaves `name` null, and a known one makes it a static string.
                    let name = unsafe {
                        (cupti.get_callback_name)(domain, id, &mut name);
                        bytes_of(name)
                    };
                    does_work_or_waits(&String::from_utf8_lossy(name))
                };
                // SAFETY: the caller's promise.
                let enable = |id| unsafe { checked!(cupti.enable_callback(1, subscriber, domain, id)) };
                // A CUPTI newer than the driver lists functions that the driver lacks, and refuses those.
                (1..CALLBACK_IDS).filter(is_wanted).map(enable).reduce(Result::or).transpose()?;
            }
        }
    }
    Ok(())
}

/// The recorded calls that a thread is in.
pub struct OpenCalls {
    nesting: Nesting,
    count: usize,
    /// Callback domain, callback id and correlation id.
    calls: [[u32; 3]; MAX_NESTED_CALLS],
}

impl OpenCalls {
    pub const NONE: Self = Self { nesting: Nesting::OUTSIDE, count: 0, calls: [[0; 3]; MAX_NESTED_CALLS] };
}

/// # Safety
/// `data` must be what CUPTI passed for this callback.
#[inline(always)]
pub unsafe fn record(domain: u32, id: u32, data: &CallbackData, calls: Calls) {
    thread::with(|thread| {
        let (open, call) = (&mut thread.calls, [domain, id, data.correlationId]);
        let innermost = open.calls[..open.count].last().copied();
        if data.callbackSite != API_ENTER {
            // The call that was running when we attached has an exit and no entry.
            if innermost == Some(call) {
                // SAFETY: on exit it is null or points at the result, and nearly all functions return an int.
                let result = unsafe { data.functionReturnValue.as_ref() }.copied().unwrap_or(0);
                let extras = &[u64::from(result).to_le_bytes()];
                open.count -= 1;
                open.nesting.end(&mut thread.slots, Slot { extras, ..Slot::new(Tag::Exit, ticks()) });
            }
            return;
        }
        // The driver call inside a runtime call shares its id, and would say the same thing twice.
        let is_repeat = calls == Calls::Work && innermost.is_some_and(|outer| outer[2] == call[2]);
        if !is_repeat && let Some(place) = open.calls.get_mut(open.count) {
            *place = call;
            open.count += 1;
            let api = if domain == CB_DOMAIN_RUNTIME_API { Api::Runtime } else { Api::Driver };
            let extras = &[data.correlationId.into(), api as u64].map(u64::to_le_bytes);
            // SAFETY: the name is a static string of CUPTI's.
            let text = unsafe { bytes_of(data.functionName) };
            open.nesting.begin(&mut thread.slots, Slot { extras, text, ..Slot::new(Tag::Enter, ticks()) });
        }
    });
}

/// # Safety
/// `data` must be what CUPTI passed for this callback.
pub unsafe fn has_launched_work(data: &CallbackData) -> bool {
    // SAFETY: the name is a static string, and on exit the result is null or valid.
    unsafe {
        let function = String::from_utf8_lossy(bytes_of(data.functionName));
        let is_launch = ["Launch", "Memcpy", "Memset"].iter().any(|part| function.contains(part));
        is_launch && data.callbackSite != API_ENTER && data.functionReturnValue.as_ref() == Some(&0)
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
