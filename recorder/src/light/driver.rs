//! The driver's functions that `--light` calls for itself.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cuflow_format::{Device, Encoder, Memory};
use cuflow_meaning::{Name, is_communication};

use crate::os::ffi::bytes_of;

/// Of a context, a stream, an event, a function or a graph.
pub type Handle = usize;
pub type Find = unsafe extern "C" fn(*const c_char) -> *mut c_void;

pub const LEGACY_STREAM: Handle = 1;
pub const PER_THREAD_STREAM: Handle = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
const RELAXED_CAPTURE: c_int = 2;

/// A `CUstreamBatchMemOpParams`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct MemoryOperation([c_uint; 12]);

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)* [$($newer:ident($($newer_parameter:ty),*);)*]) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
            $($newer: Option<unsafe extern "C" fn($($newer_parameter),*) -> c_int>,)*
        }

        impl Driver {
            /// An error names the function that is missing.
            ///
            /// # Safety
            /// `find` must give the driver's functions by name.
            pub unsafe fn new(find: Find) -> Result<Self, &'static str> {
                Ok(Self {
                    $($name: functions!(find, $name, $($parameter),*).ok_or(stringify!($name))?,)*
                    $($newer: functions!(find, $newer, $($newer_parameter),*),)*
                })
            }
        }
    };
    ($find:ident, $name:ident, $($parameter:ty),*) => {
        // SAFETY: the promise of the caller of `new`, and the types are those of cuda.h.
        unsafe {
            let found = $find(concat!(stringify!($name), "\0").as_ptr().cast());
            std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($parameter),*) -> c_int>>(found)
        }
    };
}

functions! {
    cuCtxGetCurrent(&mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxGetId(Handle, &mut u64);
    cuPointerGetAttributes(c_uint, &[c_int; 2], &[*mut c_uint; 2], usize);
    cuDeviceGetCount(&mut c_int);
    cuStreamGetId(Handle, &mut u64);
    cuCtxGetDevice(&mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(&mut c_int, c_int, c_int);
    cuStreamGetCtx(Handle, &mut Handle);
    cuStreamGetFlags(Handle, &mut c_uint);
    cuStreamIsCapturing(Handle, &mut c_int);
    cuStreamQuery(Handle);
    cuStreamBatchMemOp_v2(Handle, c_uint, *mut MemoryOperation, c_uint);
    cuThreadExchangeStreamCaptureMode(&mut c_int);
    cuEventCreate(&mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventElapsedTime(&mut f32, Handle, Handle);
    cuFuncGetName(&mut *const c_char, Handle);
    cuKernelGetName(&mut *const c_char, Handle);
    // From CUDA 12.4.
    [
        cuFuncGetParamInfo(Handle, usize, &mut usize, &mut usize);
        cuKernelGetParamInfo(Handle, usize, &mut usize, &mut usize);
    ]
}

pub type GetAttributes = unsafe extern "C" fn(c_uint, &[c_int; 2], &[*mut c_uint; 2], usize) -> c_int;

/// None for the host's memory.
///
/// # Safety
/// The function must be `cuPointerGetAttributes`.
pub unsafe fn gpu_at(get_attributes: GetAttributes, address: usize) -> Option<u32> {
    const TYPE_AND_DEVICE: [c_int; 2] = [2, 9];
    const DEVICE_MEMORY: c_uint = 2;
    let (mut kind, mut device) = (0, 0);
    // SAFETY: it only writes its outputs, and gives no type for an address that it does not know.
    unsafe { get_attributes(2, &TYPE_AND_DEVICE, &[&raw mut kind, &raw mut device], address) };
    (kind == DEVICE_MEMORY).then_some(device)
}

fn output<T: Default>(call: impl FnOnce(&mut T) -> c_int) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == 0).then_some(value)
}

/// Each handle is one that the program is passing to the driver, or one of a context that it has not begun to destroy.
impl Driver {
    /// Null if there is none.
    #[inline(always)]
    pub fn current_context(&self) -> Handle {
        let mut context = 0;
        // SAFETY: it only writes its output.
        unsafe { (self.cuCtxGetCurrent)(&mut context) };
        context
    }

    /// For a thread of ours. Its queries would otherwise invalidate a capture on any other thread.
    pub fn enter(&self, context: Handle) {
        // SAFETY: the context is live, or null.
        unsafe {
            (self.cuThreadExchangeStreamCaptureMode)(&mut { RELAXED_CAPTURE });
            (self.cuCtxSetCurrent)(context);
        }
    }

    /// Of the current context.
    pub fn device(&self) -> DeviceFacts {
        const MULTIPROCESSORS: c_int = 16;
        const COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];
        let mut name = [0; 256];
        // SAFETY: they only write their outputs, and the name stays terminated.
        unsafe {
            let id = output(|id| (self.cuCtxGetDevice)(id)).unwrap_or(0);
            let attribute = |which| output(|value| (self.cuDeviceGetAttribute)(value, which, id)).unwrap_or(0) as u32;
            (self.cuDeviceGetName)(name.as_mut_ptr(), name.len() as c_int - 1, id);
            let (multiprocessors, compute) = (attribute(MULTIPROCESSORS), COMPUTE_CAPABILITY.map(attribute));
            DeviceFacts { id: id as u32, name: bytes_of(name.as_ptr()).into(), multiprocessors, compute }
        }
    }

    pub fn context_of(&self, stream: Handle) -> Option<Handle> {
        // SAFETY: the stream is live.
        output(|context| unsafe { (self.cuStreamGetCtx)(stream, context) })
    }

    /// This and the next are the numbers that CUPTI gives too.
    pub fn context_id(&self, context: Handle) -> Option<u32> {
        // SAFETY: the context is live.
        output(|id| unsafe { (self.cuCtxGetId)(context, id) }).map(|id| id as u32)
    }

    pub fn stream_id(&self, stream: Handle) -> Option<u32> {
        // SAFETY: the stream is live.
        output(|id| unsafe { (self.cuStreamGetId)(stream, id) }).map(|id| id as u32)
    }

    pub fn is_blocking(&self, stream: Handle) -> bool {
        // SAFETY: the stream is live.
        let flags = || output(|flags| unsafe { (self.cuStreamGetFlags)(stream, flags) });
        stream <= PER_THREAD_STREAM || flags().is_some_and(|flags| flags & STREAM_NON_BLOCKING == 0)
    }

    pub fn memory_at(&self, address: usize) -> Memory {
        const TYPE_AND_IS_MANAGED: [c_int; 2] = [2, 8];
        let (mut kind, mut is_managed) = (0, 0);
        let outputs = [&raw mut kind, &raw mut is_managed];
        // SAFETY: it only writes its outputs, and gives zeros for an address that it does not know.
        match (unsafe { (self.cuPointerGetAttributes)(2, &TYPE_AND_IS_MANAGED, &outputs, address) }, kind) {
            (0, _) if is_managed != 0 => Memory::Managed,
            (0, 0) => Memory::Pageable,
            (0, 1) => Memory::Pinned,
            (0, 2) => Memory::Device,
            _ => Memory::Unknown,
        }
    }

    /// None if one GPU holds both.
    pub fn two_gpus_at(&self, [from, to]: [Option<usize>; 2]) -> Option<[u8; 2]> {
        static COUNT: OnceLock<Option<c_int>> = OnceLock::new();
        // SAFETY: it only writes its output.
        COUNT.get_or_init(|| output(|count| unsafe { (self.cuDeviceGetCount)(count) })).filter(|&count| count > 1)?;
        // SAFETY: it is that function.
        let gpu = |address| u8::try_from(unsafe { gpu_at(self.cuPointerGetAttributes, address) }?).ok();
        Some([gpu(from?)?, gpu(to?)?]).filter(|[from, to]| from != to)
    }

    /// The legacy stream answers with an error while a stream that it takes turns with is captured.
    pub fn is_capturing(&self, stream: Handle) -> bool {
        // SAFETY: the stream is live.
        output(|status| unsafe { (self.cuStreamIsCapturing)(stream, status) }) != Some(0)
    }

    pub fn is_stream_done(&self, stream: Handle) -> bool {
        // SAFETY: the stream is live.
        unsafe { (self.cuStreamQuery)(stream) == 0 }
    }

    pub fn create_event(&self) -> Option<Handle> {
        // SAFETY: it only writes its output.
        output(|event| unsafe { (self.cuEventCreate)(event, 0) })
    }

    pub fn destroy_event(&self, event: Handle) {
        // SAFETY: the event is ours, and is not used again.
        unsafe { (self.cuEventDestroy_v2)(event) };
    }

    pub fn record(&self, event: Handle, stream: Handle) -> bool {
        // SAFETY: both are live.
        unsafe { (self.cuEventRecord)(event, stream) == 0 }
    }

    /// Keeps the stream busy for about 20 us with memory barriers, which need no kernel or memory, and wait for nothing.
    pub fn pad(&self, stream: Handle) -> bool {
        const BARRIER_WITHIN_GPU: MemoryOperation = MemoryOperation([6, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        let mut barriers = [BARRIER_WITHIN_GPU; 40];
        // SAFETY: the stream is live, and the count is the array's.
        unsafe { (self.cuStreamBatchMemOp_v2)(stream, barriers.len() as c_uint, barriers.as_mut_ptr(), 0) == 0 }
    }

    pub fn is_done(&self, event: Handle) -> bool {
        // SAFETY: the event is live.
        unsafe { (self.cuEventQuery)(event) == 0 }
    }

    /// In nanoseconds.
    pub fn elapsed(&self, from: Handle, to: Handle) -> Option<i64> {
        // SAFETY: the events are live.
        let milliseconds = output(|time| unsafe { (self.cuEventElapsedTime)(time, from, to) })?;
        Some((f64::from(milliseconds) * 1e6).round() as i64)
    }

    /// A launch takes either kind of handle.
    pub fn kernel(&self, function: Handle) -> KernelFacts {
        let mut name = std::ptr::null();
        // SAFETY: the driver has just launched it, and leaves `name` null or a C string.
        let (name, parameter) = unsafe {
            let is_function = (self.cuFuncGetName)(&mut name, function) == 0;
            _ = is_function || (self.cuKernelGetName)(&mut name, function) == 0;
            (bytes_of(name), if is_function { self.cuFuncGetParamInfo } else { self.cuKernelGetParamInfo })
        };
        let end_of_parameter = |index| {
            let (parameter, mut size) = (parameter?, 0);
            // SAFETY: as above, and it only writes its outputs.
            Some(output(|offset| unsafe { parameter(function, index, offset, &mut size) })? + size)
        };
        KernelFacts {
            name: name.into(),
            communicates: is_communication(&Name::new(&String::from_utf8_lossy(name))),
            parameter_bytes: (0..).map_while(end_of_parameter).last().unwrap_or(0),
        }
    }
}

#[derive(Default)]
pub struct KernelFacts {
    pub name: Vec<u8>,
    pub communicates: bool,
    /// Zero if the driver does not tell.
    pub parameter_bytes: usize,
}

pub struct DeviceFacts {
    pub id: u32,
    name: Vec<u8>,
    multiprocessors: u32,
    compute: [u32; 2],
}

impl DeviceFacts {
    pub fn write(&self, events: &mut Encoder) {
        let Self { id, ref name, multiprocessors, compute: [compute_major, compute_minor] } = *self;
        events.push_with(|rows| Device {
            id,
            name: rows.text(name),
            multiprocessors,
            compute_major,
            compute_minor,
            ..Device::default()
        });
    }
}
