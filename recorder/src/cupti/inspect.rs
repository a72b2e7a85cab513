//! Loads the library that looks inside kernels, when that is asked for, and tells it what the program does.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use cuflow_format::Chunk;
use cuflow_job::settings::{self, inspector_beside};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use super::abi::*;
use super::calls::roles;
use super::switch::Attachment;
use super::{Gpu, attached};
use crate::control::{self, gate};
use crate::inspect_abi::{Bytes, Call, ENTRY_POINT, InspectorApi, Open, RecorderApi};
use crate::os::clock;
use crate::os::ffi::{library_at, loader_error};
use crate::os::isolation::{catch_panic, lock, preserving_errno, say};
use crate::session::{Session, process};

const RESOURCES: [u32; 3] =
    [CBID_RESOURCE_CONTEXT_CREATED, CBID_RESOURCE_CONTEXT_DESTROY_STARTING, CBID_RESOURCE_MODULE_LOADED];

static INSPECTOR: OnceLock<&'static InspectorApi> = OnceLock::new();

thread_local! {
    /// Set while this thread is in the inspector, whose CUDA calls must not be recorded as the program's.
    static IS_IN_INSPECTOR: Cell<bool> = const { Cell::new(false) };
    static FAILURE: ManuallyDrop<RefCell<Option<CString>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

#[inline(always)]
pub fn is_loaded() -> bool {
    INSPECTOR.get().is_some()
}

/// Call as CUDA starts, with the control lock held.
pub fn load_if_asked(session: &Session) {
    if let Some(gpu) = session.gpu.get().filter(|_| settings::variable(settings::KERNEL).is_some())
        && let Err(cause) = load(session, gpu)
    {
        session.warn_incomplete(&format!("no kernel will be inspected: {cause}"));
    }
}

fn load(session: &Session, gpu: &Gpu) -> Result<(), String> {
    if is_loaded() {
        return Ok(());
    }
    let path = inspector_beside(&library_at(load as *const c_void).unwrap_or_default());
    let source = session.packer().events.source().0;
    let (cupti, cupti_version) = (gpu.cupti.handle, gpu.version);
    let host =
        RecorderApi { cupti, cupti_version, source, now, symbol, correlation, append, trace_kernels, say: say_line };
    // SAFETY: the library was built with this one, and is never unloaded.
    let inspector = unsafe {
        let library = Library::open(Some(&path), RTLD_LAZY | RTLD_LOCAL).map_err(|error| loader_error(&error))?;
        ManuallyDrop::new(library).get::<Open>(ENTRY_POINT).map_err(|error| loader_error(&error))?(host)
    };
    INSPECTOR.get_or_init(|| inspector);
    gpu.with_state(|state| {
        if state.attachment != Attachment::Detached {
            enable_callbacks(gpu, session);
        }
    });
    Ok(())
}

/// Enables the callbacks that the inspector needs, even while recording is off. CUPTI must be attached.
pub fn enable_callbacks(gpu: &Gpu, session: &Session) {
    if !is_loaded() {
        return;
    }
    // SAFETY: plain values, and the subscription is live while CUPTI is attached.
    unsafe {
        let _ = roles::enable(&gpu.cupti, gpu.subscriber(), roles::HOOKED, session.settings.calls);
        RESOURCES
            .into_iter()
            .for_each(|id| _ = (gpu.cupti.enable_callback)(1, gpu.subscriber(), CB_DOMAIN_RESOURCE, id));
    }
}

/// Calls the inspector, unless this thread is already in it.
fn notify(message: impl FnOnce(&InspectorApi)) {
    if let Some(inspector) = INSPECTOR.get().filter(|_| !IS_IN_INSPECTOR.replace(true)) {
        preserving_errno(|| message(inspector));
        IS_IN_INSPECTOR.set(false);
    }
}

/// Replaces the usual callback once the inspector is loaded. `record` is that usual callback.
///
/// # Safety
/// The arguments must be those of the callback.
#[cold]
pub unsafe fn called(domain: u32, id: u32, data: *const c_void, record: impl FnOnce()) {
    match domain {
        CB_DOMAIN_DRIVER_API | CB_DOMAIN_RUNTIME_API if IS_IN_INSPECTOR.get() => {}
        // The runtime does all of its work through the driver.
        CB_DOMAIN_DRIVER_API if roles::of(domain, id) & roles::HOOKED != 0 && attached().is_some() => {
            // SAFETY: in this domain CUPTI passes a `CUpti_CallbackData`.
            let call = unsafe { call_of(&*data.cast()) };
            // SAFETY: the call is CUPTI's, and is still under way.
            let pass_on = || notify(|inspector| unsafe { (inspector.called)(&call) });
            if call.is_exit {
                pass_on();
                record();
            } else {
                record();
                pass_on();
            }
        }
        // SAFETY: in this domain CUPTI passes a `CUpti_ResourceData`.
        CB_DOMAIN_RESOURCE if RESOURCES.contains(&id) => unsafe {
            resource_changed(id, &*data.cast());
            record();
        },
        _ => record(),
    }
}

unsafe fn call_of(data: &CallbackData) -> Call {
    let is_exit = data.callbackSite != API_ENTER;
    Call {
        is_exit,
        is_recording: gate::is_open(),
        correlation: data.correlationId,
        // SAFETY: on exit it is null or points at the result.
        result: if is_exit { unsafe { data.functionReturnValue.as_ref() }.copied().unwrap_or(0) } else { 0 },
        function: data.functionName,
        parameters: data.functionParams,
        kernel: data.symbolName,
        context: data.context,
    }
}

unsafe fn resource_changed(id: u32, data: &ResourceData) {
    match id {
        CBID_RESOURCE_CONTEXT_CREATED => notify(|inspector| (inspector.context_created)(data.context)),
        CBID_RESOURCE_CONTEXT_DESTROY_STARTING => notify(|inspector| (inspector.context_ending)(data.context)),
        _ => {
            // SAFETY: the resource of this callback is a `CUpti_ModuleResourceData`.
            let module = unsafe { data.resourceDescriptor.cast::<ModuleData>().as_ref() };
            let Some(module) = module.filter(|module| !module.pCubin.is_null()) else { return };
            // SAFETY: CUPTI lends this many bytes for the length of the callback.
            let cubin = Bytes::of(unsafe { std::slice::from_raw_parts(module.pCubin, module.cubinSize) });
            // The inspector's own calls load the program's modules too.
            let was_inside = IS_IN_INSPECTOR.replace(false);
            notify(|inspector| (inspector.module_loaded)(data.context, module.moduleId, cubin));
            IS_IN_INSPECTOR.set(was_inside);
        }
    }
}

pub fn exit() {
    attached().inspect(|_| notify(|inspector| (inspector.exit)()));
}

/// For `struct cuflow_table`. Returns null, or an error message that is valid until this thread's next call.
pub extern "C" fn checkpoint(action: u32, id: &mut u64) -> *const c_char {
    extern "C" fn fail(cause: Bytes) {
        FAILURE.with(|failure| failure.replace(Some(CString::new(cause.get()).unwrap_or_default())));
    }
    FAILURE.with(|failure| failure.take());
    match preserving_errno(|| Some(load_for_checkpoints())).unwrap_or(Err("a bug in cuflow".into())) {
        Ok(()) => notify(|inspector| (inspector.checkpoint)(action, id, fail)),
        Err(cause) => fail(Bytes::of(cause.as_bytes())),
    }
    FAILURE.with(|failure| failure.borrow().as_ref().map_or(std::ptr::null(), |cause| cause.as_ptr()))
}

fn load_for_checkpoints() -> Result<(), String> {
    let Some((session, gpu)) = attached().filter(|(_, gpu)| gpu.with_state(|_| true)) else {
        let warning = process::current().and_then(|session| session.warnings().pop());
        return Err(warning.unwrap_or("this process has not used CUDA yet, or is no longer being recorded".into()));
    };
    let _control = lock(&session.control);
    load(session, gpu)?;
    if gpu.with_state(|state| state.attachment == Attachment::Detached) {
        control::attach_in_gap(session, gpu, control::AT_ONCE);
    }
    Ok(())
}

extern "C" fn now() -> i64 {
    clock::now()
}

extern "C" fn symbol(name: Bytes) -> u32 {
    catch_panic(|| attached().map_or(0, |(session, _)| session.packer().events.symbol(name.get()).0))
}

extern "C" fn correlation(id: u32) -> u64 {
    catch_panic(|| attached().map_or(0, |(session, gpu)| session.packer().widen(gpu.ids.unique(id)).0))
}

extern "C" fn append(chunk: Bytes) {
    catch_panic(|| {
        let (session, _) = attached()?;
        session.packer().events.push_chunk(Chunk::parse(chunk.get().into()).ok()?);
        Some(())
    });
}

extern "C" fn trace_kernels(is_on: bool) -> u32 {
    let Some((_, Gpu { cupti, .. })) = attached() else { return SUCCESS };
    // SAFETY: a plain value. CUPTI stays attached while the inspector is in a call.
    unsafe { (if is_on { cupti.enable } else { cupti.disable })(ACTIVITY_KIND_CONCURRENT_KERNEL) }
}

extern "C" fn say_line(line: Bytes) {
    say(&String::from_utf8_lossy(line.get()));
}
