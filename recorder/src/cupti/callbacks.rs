//! The functions that CUPTI calls. In a forked child they find no session with a GPU, and do nothing.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::NoteKind;

use super::abi::{CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API, CB_DOMAIN_STATE, CallbackData, StateData, bytes_of};
use super::buffers::BUFFER_BYTES;
use super::library::Handle;
use super::{Gpu, calls};
use crate::session::Session;
use crate::{clock, guard, process};

#[inline(always)]
pub fn attached() -> Option<(&'static Session, &'static Gpu)> {
    let session = process::current()?;
    Some((session, session.gpu.get()?))
}

pub extern "C" fn timestamp() -> u64 {
    // CUPTI cannot be told to forget us, and a tool that we hand over to expects the wall clock.
    let is_handed_over = attached().is_some_and(|(_, gpu)| gpu.is_handed_over.load(Relaxed));
    (if is_handed_over { clock::wall() } else { clock::now() }) as u64
}

pub unsafe extern "C" fn called(_: Handle, domain: u32, id: u32, data: *const c_void) {
    let Some((session, gpu)) = attached() else { return };
    match domain {
        // SAFETY: in these domains CUPTI passes a `CUpti_CallbackData`.
        CB_DOMAIN_RUNTIME_API | CB_DOMAIN_DRIVER_API => unsafe {
            let data = &*data.cast::<CallbackData>();
            calls::record(domain, id, data, session.settings.calls);
            if gpu.is_closed.load(Relaxed) && calls::has_launched_work(data) && gpu.is_closed.swap(false, Relaxed) {
                let text = "the program launched GPU work during its exit, after CUPTI had been drained";
                guard(|| session.note(NoteKind::Incomplete, 0, text));
            }
        },
        CB_DOMAIN_STATE => guard(|| {
            // SAFETY: in this domain CUPTI passes a `CUpti_StateData`, whose message is null or a C string.
            let (result, message) =
                unsafe { ((*data.cast::<StateData>()).result, bytes_of((*data.cast::<StateData>()).message)) };
            gpu.lose(
                session,
                &format!("CUPTI failed and detached itself (error {result}: {})", String::from_utf8_lossy(message)),
            );
        }),
        _ => {}
    }
}

pub unsafe extern "C" fn buffer_requested(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let lent = guard(|| attached().and_then(|(session, gpu)| gpu.lend_buffer(session)));
    // SAFETY: CUPTI passes three places to write.
    unsafe {
        *buffer = lent.unwrap_or(std::ptr::null_mut());
        *size = if lent.is_some() { BUFFER_BYTES } else { 0 };
        *max_records = 0;
    }
}

pub unsafe extern "C" fn buffer_completed(_: Handle, _: u32, buffer: *mut u8, _: usize, valid_bytes: usize) {
    guard(|| {
        if let Some((session, gpu)) = attached() {
            // SAFETY: CUPTI has filled this many bytes, and is done with the buffer.
            unsafe { gpu.pack_buffer(session, buffer, valid_bytes) };
        }
    });
}
