//! Finds a CUPTI that works and switches it on, or says in one message why not.

use std::path::Path;

use cuflow_format::NoteKind;

use super::abi::*;
use super::library::{CUDA_12_0, Cupti, Handle, checked, release_of};
use super::{Gpu, callbacks, calls, find, loaded, rivals};
use crate::process;
use crate::session::Session;
use crate::settings::{self, Graphs};

enum Refusal {
    Unusable(String),
    Taken,
}

pub fn attach(session: &'static Session) {
    if session.gpu.get().is_none()
        && let Err(cause) = try_attach(session)
    {
        session.complain(&format!("GPU work is not being recorded: {cause}"));
    }
}

fn try_attach(session: &'static Session) -> Result<(), String> {
    let loaded = loaded::paths();
    if let Some(rival) = find::rival(&loaded) {
        return Err(format!("{rival} is loaded, and only one tool can hold CUPTI. Run one at a time"));
    }
    let driver = find::driver_version().ok_or("the CUDA driver does not tell its version")?;
    let (major, minor) = (driver / 1000, driver % 1000 / 10);
    let mut tried = Vec::new();
    for path in find::candidates(&loaded, major) {
        match subscribe(&path) {
            Ok((cupti, version, subscriber)) => {
                let gpu = session.gpu.get_or_init(|| Gpu::new(cupti, version, subscriber, session.pool_bytes));
                switch_on(gpu, session)
                    .inspect_err(|_| _ = gpu.step_aside())
                    .map_err(|cause| format!("{}: {cause}", path.display()))?;
                let versions = format!("CUPTI {}, on a driver for CUDA {major}.{minor}", release_of(version));
                session.note(NoteKind::Attached, 0, &versions);
                // SAFETY: the handler's library is never unloaded. Being later than the driver's own, it runs before them.
                unsafe { libc::atexit(process::close_gpu_at_exit) };
                return Ok(());
            }
            Err(Refusal::Taken) => {
                return Err("another tool, such as Nsight, cuda-gdb or the program's own profiler, holds CUPTI. Run one at a time".into());
            }
            Err(Refusal::Unusable(cause)) => tried.push(format!("{} ({cause})", path.display())),
        }
    }
    let package = match major {
        ..12 => return Err(format!("the driver is for CUDA {major}.{minor}, and cuflow needs 12 or later")),
        12 => format!("nvidia-cuda-cupti-cu12==12.{minor}.*"),
        _ => format!("nvidia-cuda-cupti=={major}.{minor}.*"),
    };
    Err(format!(
        "no CUPTI works with this driver, which is for CUDA {major}.{minor}. Tried {}. \
         Run `pip install '{package}'` or install that CUDA toolkit, or set {} to the path of its libcupti",
        tried.join(", "),
        settings::CUPTI,
    ))
}

/// Subscribing is how a tool claims CUPTI, and the first call that finds out whether it suits the driver.
fn subscribe(path: &Path) -> Result<(Cupti, u32, Handle), Refusal> {
    let unusable =
        |cause: String| Refusal::Unusable(if cause.contains("No such file") { "not found".into() } else { cause });
    let cupti = Cupti::open(path).map_err(unusable)?;
    let version = cupti.version().map_err(|cause| Refusal::Unusable(format!("{cause}; too new for the driver?")))?;
    if version < CUDA_12_0 {
        return Err(unusable("older than CUDA 12".into()));
    }
    let mut subscriber = std::ptr::null_mut();
    // SAFETY: `subscriber` is valid to write, and the callback's library is never unloaded.
    match unsafe { (cupti.subscribe)(&mut subscriber, callbacks::called, std::ptr::null_mut()) } {
        ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED => Err(Refusal::Taken),
        result => match cupti.check(result) {
            Ok(()) => Ok((cupti, version, subscriber)),
            Err(cause) => Err(unusable(format!("CUPTI {}: {cause}", release_of(version)))),
        },
    }
}

pub fn activity_kinds(graphs: Graphs) -> impl Iterator<Item = u32> {
    let work = [ACTIVITY_KIND_CONCURRENT_KERNEL, ACTIVITY_KIND_MEMCPY, ACTIVITY_KIND_MEMCPY2, ACTIVITY_KIND_MEMSET];
    let setting = [ACTIVITY_KIND_DEVICE, ACTIVITY_KIND_CONTEXT, ACTIVITY_KIND_OVERHEAD];
    setting.into_iter().chain(work).chain((graphs == Graphs::Whole).then_some(ACTIVITY_KIND_GRAPH_TRACE))
}

fn switch_on(gpu: &Gpu, session: &Session) -> Result<(), String> {
    let cupti = &gpu.cupti;
    gpu.promise_zeroed_buffers(true)?;
    // SAFETY: the callbacks' library is never unloaded, and the subscription is live.
    unsafe {
        // Before any kind is on, and only once: CUPTI's own clock is the wall clock, which can step.
        checked!(cupti.register_clock(callbacks::timestamp))?;
        checked!(cupti.set_thread_id_type(ACTIVITY_THREAD_ID_TYPE_SYSTEM))?;
        checked!(cupti.register_buffers(callbacks::buffer_requested, callbacks::buffer_completed))?;
        activity_kinds(session.settings.graphs).try_for_each(|kind| checked!(cupti.enable(kind)))?;
        (cupti.enable_callback)(1, gpu.subscriber(), CB_DOMAIN_STATE, CBID_STATE_FATAL_ERROR);
        calls::enable(cupti, gpu.subscriber(), session.settings.calls)?;
    }
    gpu.begin_watching();
    rivals::watch(cupti);
    Ok(())
}
