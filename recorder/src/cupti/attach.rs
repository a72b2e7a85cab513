//! Finds a CUPTI that works and switches it on, or says in one message why not.

use std::path::Path;
use std::sync::atomic::Ordering::Release;

use cuflow_format::NoteKind;

use super::abi::*;
use super::library::{CUDA_12_0, Cupti, Handle, checked, release_of};
use super::switch::Link;
use super::{Gpu, callbacks, find, loaded, memory, rivals, roles};
use crate::session::{Session, lock};
use crate::settings::{self, Capture, Flush, Graphs, Settings};
use crate::{gate, process};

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
                let gpu = session
                    .gpu
                    .get_or_init(|| Gpu::new(cupti, version, (major, minor), subscriber, session.pool_bytes));
                switch_on(gpu, session)
                    .inspect_err(|_| _ = gpu.step_aside())
                    .map_err(|cause| format!("{}: {cause}", path.display()))?;
                note_versions(gpu, session);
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

const SETTING_KINDS: [u32; 2] = [ACTIVITY_KIND_DEVICE, ACTIVITY_KIND_CONTEXT];
const NODE_CALLBACKS: [u32; 2] = [CBID_RESOURCE_GRAPHNODE_CREATED, CBID_RESOURCE_GRAPHNODE_CLONED];

const WORK_KINDS: [u32; 6] = [
    ACTIVITY_KIND_OVERHEAD,
    ACTIVITY_KIND_CONCURRENT_KERNEL,
    ACTIVITY_KIND_MEMCPY,
    ACTIVITY_KIND_MEMCPY2,
    ACTIVITY_KIND_MEMSET,
    ACTIVITY_KIND_GRAPH_TRACE,
];

pub fn is_wanted(kind: u32, settings: &Settings) -> bool {
    match kind {
        // Each flush would make a record, and so leave a buffer with CUPTI.
        ACTIVITY_KIND_OVERHEAD => settings.flush == Flush::Periodic,
        ACTIVITY_KIND_GRAPH_TRACE => settings.graphs == Graphs::Whole,
        _ => true,
    }
}

fn work_kinds(settings: &Settings) -> impl Iterator<Item = u32> {
    WORK_KINDS.into_iter().filter(|&kind| is_wanted(kind, settings))
}

/// All that we may have switched on.
pub fn activity_kinds() -> impl Iterator<Item = u32> {
    SETTING_KINDS.into_iter().chain(WORK_KINDS).chain(memory::KINDS)
}

fn switch_on(gpu: &Gpu, session: &Session) -> Result<(), String> {
    let (cupti, settings) = (&gpu.cupti, &session.settings);
    roles::learn(cupti, settings);
    register(gpu)?;
    // SAFETY: plain values, and the subscription is live.
    unsafe {
        SETTING_KINDS.into_iter().try_for_each(|kind| checked!(cupti.enable(kind)))?;
        roles::enable(cupti, gpu.subscriber(), roles::TRIGGERS, settings.calls)?;
    }
    memory::switch_on(gpu, session)?;
    if settings.capture == Some(Capture::Profiler) && settings.graphs == Graphs::Nodes && !gate::is_open() {
        lock(&gpu.state).link = Link::Dormant;
    } else {
        record_work(gpu, settings)?;
    }
    gpu.begin_watching();
    rivals::watch(cupti);
    Ok(())
}

/// After `cuptiFinalize`, while the program runs.
pub fn again(gpu: &Gpu, session: &Session) -> Result<(), String> {
    let (cupti, mut subscriber) = (&gpu.cupti, std::ptr::null_mut());
    // SAFETY: `subscriber` is valid to write, and the callback's library is never unloaded.
    unsafe { checked!(cupti.subscribe(&mut subscriber, callbacks::called, std::ptr::null_mut()))? };
    gpu.subscriber.store(subscriber, Release);
    register(gpu)?;
    // SAFETY: a plain value. It lists the contexts that were made meanwhile.
    unsafe { checked!(cupti.enable_and_dump(ACTIVITY_KIND_CONTEXT))? };
    record_work(gpu, &session.settings)?;
    // SAFETY: the count is valid to write. CUPTI 13 drops a record of its own as it comes back, while we are still off.
    unsafe { (cupti.take_dropped)(std::ptr::null_mut(), 0, &mut 0) };
    note_versions(gpu, session);
    Ok(())
}

fn note_versions(gpu: &Gpu, session: &Session) {
    let (release, (major, minor)) = (release_of(gpu.version), gpu.driver);
    session.note(NoteKind::Attached, 1, &format!("CUPTI {release}, on a driver for CUDA {major}.{minor}"));
}

fn register(gpu: &Gpu) -> Result<(), String> {
    let cupti = &gpu.cupti;
    gpu.promise_zeroed_buffers(true)?;
    // SAFETY: the callbacks' library is never unloaded, and the subscription is live.
    unsafe {
        // Before any kind is on, and only once: CUPTI's own clock is the wall clock, which can step.
        checked!(cupti.register_clock(callbacks::timestamp))?;
        checked!(cupti.set_thread_id_type(ACTIVITY_THREAD_ID_TYPE_SYSTEM))?;
        checked!(cupti.register_buffers(callbacks::buffer_requested, callbacks::buffer_completed))?;
        (cupti.enable_callback)(1, gpu.subscriber(), CB_DOMAIN_STATE, CBID_STATE_FATAL_ERROR);
    }
    Ok(())
}

/// Calls come first, so that no work is reported whose launch we did not hear of.
pub fn record_work(gpu: &Gpu, settings: &Settings) -> Result<(), String> {
    let cupti = &gpu.cupti;
    // SAFETY: plain values, and the subscription is live.
    unsafe {
        roles::enable(cupti, gpu.subscriber(), roles::RECORDED | roles::LAUNCHES_GRAPH, settings.calls)?;
        for id in NODE_CALLBACKS.into_iter().filter(|_| settings.graphs == Graphs::Nodes) {
            (cupti.enable_callback)(1, gpu.subscriber(), CB_DOMAIN_RESOURCE, id);
        }
        work_kinds(settings).try_for_each(|kind| checked!(cupti.enable(kind)))
    }
}

/// No other thread may be in a CUDA call.
pub fn stop_recording_work(gpu: &Gpu, settings: &Settings) {
    // SAFETY: plain values, and the subscription is live.
    unsafe {
        work_kinds(settings).for_each(|kind| _ = (gpu.cupti.disable)(kind));
        roles::disable_all_but_triggers(&gpu.cupti, gpu.subscriber());
    }
}
