//! The CUDA driver's functions that this library calls.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libloading::os::unix::Library;

use crate::Result;
use crate::library::{self, functions, text_of};

pub type Handle = *mut c_void;

/// How long to wait for the program's threads or GPU work. They may in turn be waiting for the thread that we run on.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_micros(50);
const ERROR_NOT_READY: u32 = 600;
const EVENT_DISABLE_TIMING: u32 = 2;

functions! {
    pub struct Driver {
        error_name = "cuGetErrorName": fn(u32, *mut *const c_char);
        current_context = "cuCtxGetCurrent": fn(*mut Handle);
        current_device = "cuCtxGetDevice": fn(*mut u32);
        device_attribute = "cuDeviceGetAttribute": fn(*mut i32, u32, u32);
        device_uuid = "cuDeviceGetUuid_v2": fn(*mut [u8; 16], u32);
        synchronize = "cuCtxSynchronize": fn();
        function_of_kernel = "cuKernelGetFunction": fn(*mut Handle, Handle);
        function_attribute = "cuFuncGetAttribute": fn(*mut i32, u32, Handle);
        module_of_function = "cuFuncGetModule": fn(*mut Handle, Handle);
        load_module = "cuModuleLoadData": fn(*mut Handle, *const c_char);
        unload_module = "cuModuleUnload": fn(Handle);
        module_function = "cuModuleGetFunction": fn(*mut Handle, Handle, *const c_char);
        module_variable = "cuModuleGetGlobal_v2": fn(*mut u64, *mut u64, Handle, *const c_char);
        launch = "cuLaunchKernel": fn(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut Handle, *mut Handle);
        allocate = "cuMemAlloc_v2": fn(*mut u64, usize);
        memory_info = "cuMemGetInfo_v2": fn(*mut usize, *mut usize);
        free = "cuMemFree_v2": fn(u64);
        copy_to_device = "cuMemcpyHtoD_v2": fn(u64, *const c_void, usize);
        copy_to_host = "cuMemcpyDtoH_v2": fn(*mut c_void, u64, usize);
        pointer_attribute = "cuPointerGetAttribute": fn(*mut u32, u32, u64);
    }
}

functions! {
    /// Drivers have these from CUDA 12.5 on.
    pub(crate) struct NewerDriver {
        parameter = "cuFuncGetParamInfo": fn(Handle, usize, *mut usize, *mut usize);
        create_event = "cuEventCreate": fn(*mut Handle, u32);
        record_context = "cuCtxRecordEvent": fn(Handle, Handle);
        query_event = "cuEventQuery": fn(Handle);
        destroy_event = "cuEventDestroy_v2": fn(Handle);
    }
}

pub fn library() -> Result<&'static Library> {
    static LIBRARY: LazyLock<Result<&Library>> = LazyLock::new(|| library::open("libcuda.so.1".as_ref()));
    LIBRARY.clone()
}

pub fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(|| Driver::resolve(library()?));
    DRIVER.as_ref().map_err(|cause| format!("the driver is too old: {cause}"))
}

pub(crate) fn newer_driver() -> Option<&'static NewerDriver> {
    static NEWER_DRIVER: LazyLock<Option<NewerDriver>> = LazyLock::new(|| NewerDriver::resolve(library().ok()?).ok());
    NEWER_DRIVER.as_ref()
}

/// Calls a function of [`Driver`], and names it if it fails.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::driver().and_then(|driver| {
            let outcome = $crate::driver::check((driver.$function)($($argument),*));
            outcome.map_err(|cause| format!("{cause} from {}", stringify!($function)))
        })
    };
}

pub(crate) use cu;

/// Names a `CUresult` that is a failure.
pub fn check(result: u32) -> Result {
    if result == 0 {
        return Ok(());
    }
    let mut name = std::ptr::null();
    // SAFETY: the function leaves `name` null or a static string.
    let name = unsafe {
        (driver()?.error_name)(result, &mut name);
        text_of(name)
    };
    Err(if name.is_empty() { format!("CUDA error {result}") } else { name.into() })
}

/// False if the current context's work did not end within [`TIMEOUT`]. An old driver waits for ever.
pub(crate) fn drain(context: Handle) -> Result<bool> {
    let (mut event, start) = (null_mut(), Instant::now());
    // SAFETY: `event` is valid to write, and is used only once it has been made.
    unsafe {
        if let Some(newer_driver) =
            newer_driver().filter(|newer_driver| (newer_driver.create_event)(&mut event, EVENT_DISABLE_TIMING) == 0)
        {
            let mut is_busy = (newer_driver.record_context)(context, event) == 0;
            while is_busy && start.elapsed() < TIMEOUT {
                std::thread::sleep(POLL);
                is_busy = (newer_driver.query_event)(event) == ERROR_NOT_READY;
            }
            (newer_driver.destroy_event)(event);
            if is_busy {
                return Ok(false);
            }
        }
        cu!(synchronize()).map(|()| true)
    }
}

/// A `CUpointer_attribute` of 32 bits. None if the address means nothing to CUDA.
pub(crate) fn pointer_attribute(attribute: u32, address: u64) -> Option<u32> {
    let mut value = 0;
    // SAFETY: `value` is valid to write, and the address is only looked up.
    unsafe { cu!(pointer_attribute(&mut value, attribute, address)) }.ok().map(|()| value)
}

pub(crate) const POINTER_MEMORY_TYPE: u32 = 2;
pub(crate) const POINTER_DEVICE_ORDINAL: u32 = 9;
pub(crate) const POINTER_ACCESS_FLAGS: u32 = 16;
pub(crate) const MEMORY_TYPE_DEVICE: u32 = 2;
