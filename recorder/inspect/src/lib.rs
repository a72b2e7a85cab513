//! Looks inside chosen kernels. The recorder loads this library only when that is asked for.
//!
//! An [`instrument::Instrument`] says what to measure. [`inspection`] runs the kernel for each in turn, from a
//! checkpoint, so that the program goes on as if it had run once. The command links this crate too, for [`settings`].

#![allow(unsafe_code)]

#[path = "../../src/inspect_abi.rs"]
#[allow(dead_code, reason = "the recorder uses the rest")]
mod abi;
mod allocations;
mod by_hand;
mod calls;
mod checkpoint;
mod choice;
pub mod counters;
pub mod driver;
mod fingerprint;
mod hazards;
pub mod host;
mod inspection;
pub mod instrument;
pub mod launch;
mod library;
mod replay;
pub mod settings;
mod turnstile;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use abi::{Bytes, Call, Host, Inspector};
use driver::Handle;
use instrument::Module;

/// # Safety
/// `host` must be the recorder's.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuflow_inspect_open(host: Host) -> &'static Inspector {
    static INSPECTOR: Inspector =
        Inspector { called, context_created, context_ending, module_loaded, checkpoint, exit };
    host::begin(host);
    // The library has its own copy of std, so this leaves every other hook alone.
    std::panic::set_hook(Box::new(|panic| {
        host::say(&format!("inspecting failed, through a fault in cuflow: {panic}"))
    }));
    guard(|| {
        if let Err(cause) = choice::begin().and_then(|()| instrument::begin()) {
            host::warn(&format!("no kernel will be inspected: {cause}"));
        }
    });
    &INSPECTOR
}

/// Keeps a fault of ours from unwinding into the program.
fn guard<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).ok()
}

/// A panic under a lock has been reported, and is no reason for another.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn called(call: &Call) {
    // SAFETY: the recorder passes a call that is under way.
    guard(|| unsafe { calls::see(call) });
}

extern "C" fn context_created(context: Handle) {
    guard(|| instrument::tell_each(|instrument| instrument.context_created(context)));
}

extern "C" fn context_ending(context: Handle) {
    guard(|| {
        instrument::tell_each(|instrument| {
            instrument.context_ending(context);
            Ok(())
        });
        by_hand::context_ending(context);
        allocations::context_ending(context);
        fingerprint::context_ending(context);
    });
}

extern "C" fn module_loaded(context: Handle, id: u32, cubin: Bytes) {
    guard(|| instrument::module_loaded(&Module { context, id, cubin: cubin.get() }));
}

extern "C" fn checkpoint(action: u32, id: &mut u64, fail: extern "C" fn(Bytes)) {
    if let Err(cause) = guard(|| by_hand::act(action, id)).unwrap_or(Err("a fault in cuflow".into())) {
        fail(Bytes::of(cause.as_bytes()));
    }
}

extern "C" fn exit() {
    guard(|| {
        instrument::exit();
        choice::exit();
    });
}
