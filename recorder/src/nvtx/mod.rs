//! Our own NVTX back end. It is faster than CUPTI's, sees ranges before CUDA starts, and needs no GPU.

mod abi;
mod events;
mod names;
mod nccl;
pub mod payloads;
mod schemas;
mod strings;
mod table;

use std::ffi::{c_int, c_uint, c_void};

#[cfg(test)]
pub use abi::LAYOUTS;
pub use abi::{Ascii, Message, Text, Wide};
pub use events::{pop, pop_as, pop_in, push, push_in, push_mpi, range_since, record_deferred};
pub use names::{Domain, Names, create_domain};
pub use nccl::Group as NcclGroup;
pub use strings::ResidentStrings;

pub type Extension = abi::ModuleInfo;
pub type GetExportTable = unsafe extern "C" fn(table: u32) -> *const Callbacks;

/// `NvtxExportTableCallbacks`.
#[repr(C)]
pub struct Callbacks {
    size: usize,
    /// Gives, for each function of a module, the place where the client keeps its pointer.
    get_module_table: unsafe extern "C" fn(module: c_int, table: *mut *const *mut Function, size: *mut c_uint) -> c_int,
}

type Function = *const c_void;

const CALLBACKS_TABLE: u32 = 1;
const CORE: c_int = 1;
const CUDA: c_int = 2;
const CUDART: c_int = 4;
const CORE2: c_int = 5;

/// Points a client's NVTX functions at ours. NVTX turns the others into no-ops.
///
/// # Safety
/// `export_table` must be NVTX's.
pub unsafe fn install(export_table: GetExportTable) {
    macro_rules! functions {
        ($($id:literal => $function:expr),* $(,)?) => { &[$(($id, $function as Function)),*] };
    }
    use events::*;
    use names::*;
    use payloads::*;
    // NVTX would fill these in itself, but a signal handler that calls one before that waits for ever.
    extern "C" fn nothing(_: *const c_void) {}
    let modules: [(c_int, &[(c_uint, Function)]); 4] = [
        (
            CORE,
            functions![
                1 => mark_attributed, 2 => mark::<Ascii>, 3 => mark::<Wide>,
                4 => start_attributed, 5 => start::<Ascii>, 6 => start::<Wide>, 7 => end,
                8 => push_attributed, 9 => push::<Ascii>, 10 => push::<Wide>, 11 => pop,
                12 => name_category::<Ascii>, 13 => name_category::<Wide>,
                14 => name_thread::<Ascii>, 15 => name_thread::<Wide>,
            ],
        ),
        (
            CORE2,
            functions![
                1 => mark_attributed_in, 2 => start_attributed_in, 3 => end_in,
                4 => push_attributed_in, 5 => pop_in, 6 => name_resource, 7 => nothing,
                8 => name_category_in::<Ascii>, 9 => name_category_in::<Wide>,
                10 => register::<Ascii>, 11 => register::<Wide>,
                12 => create_domain::<Ascii>, 13 => create_domain::<Wide>, 14 => nothing, 15 => nothing,
            ],
        ),
        (
            CUDA,
            functions![
                1 => name_device::<Ascii>, 2 => name_device::<Wide>,
                3 => name_context::<Ascii>, 4 => name_context::<Wide>,
                5 => name_stream::<Ascii>, 6 => name_stream::<Wide>,
            ],
        ),
        (
            CUDART,
            functions![
                1 => name_device::<Ascii>, 2 => name_device::<Wide>,
                3 => name_stream::<Ascii>, 4 => name_stream::<Wide>,
            ],
        ),
    ];

    // SAFETY: NVTX returns null or a table that starts with its size.
    let Some(callbacks) = (unsafe { export_table(CALLBACKS_TABLE).as_ref() }) else { return };
    if callbacks.size < size_of::<Callbacks>() {
        return;
    }
    for (module, functions) in modules {
        let (mut table, mut size) = (std::ptr::null(), 0);
        // SAFETY: both out-parameters are valid to write.
        if unsafe { (callbacks.get_module_table)(module, &mut table, &mut size) } == 0 || table.is_null() {
            continue;
        }
        for &(id, function) in functions.iter().filter(|(id, _)| *id < size) {
            // SAFETY: the table has `size` entries, each null or the place of the function with that id.
            if let Some(entry) = unsafe { (*table.add(id as usize)).as_mut() } {
                *entry = function;
            }
        }
    }
}
