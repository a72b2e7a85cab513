//! The launch of a kernel that has been seen before, and is not timed. Nearly all calls are of this kind.
//!
//! The program's own code runs between two launches, so each finds the caches and the branch predictor cold. So this is
//! one straight run of code with no lock. For anything unusual it falls back on [`super::call`], having changed nothing.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::Light;
use super::functions::{Arguments, Function};
use super::launches::{StreamKey, period};
use super::local::Local;
use crate::control::gate;
use crate::os::{clock, cold_path, seldom};
use crate::session::process;
use crate::thread::{Thread, ThreadState};

/// The driver exports one address for a function, and gives another to a look-up.
const ADDRESSES: usize = 2;

static TARGETS: [[Target; ADDRESSES]; Function::COMMON.len()] = [const { [const { Target::none() }; _] }; _];

/// What a shortcut stands in for.
struct Target {
    real: AtomicPtr<c_void>,
    /// The preloaded library's entry point for it.
    fallback: AtomicPtr<c_void>,
}

impl Target {
    const fn none() -> Self {
        Self { real: AtomicPtr::new(std::ptr::null_mut()), fallback: AtomicPtr::new(std::ptr::null_mut()) }
    }
}

/// Gives `fallback` for a function that has no shortcut.
pub extern "C" fn shortcut(function: &Function, real: *mut c_void, fallback: *mut c_void) -> *mut c_void {
    let shortcuts: [[*mut c_void; ADDRESSES]; _] =
        [[launch::<0> as _, launch::<1> as _], [launch_with_config::<0> as _, launch_with_config::<1> as _]];
    let find = || {
        let common = Function::COMMON.iter().position(|common| common == function)?;
        let take = |it: &Target| it.real.compare_exchange(std::ptr::null_mut(), real, Relaxed, Relaxed).is_ok();
        let address = TARGETS[common].iter().position(take)?;
        TARGETS[common][address].fallback.store(fallback, Relaxed);
        Some(shortcuts[common][address])
    };
    find().unwrap_or(fallback)
}

macro_rules! shortcut {
    ($name:ident, $common:literal, $($argument:ident: $word:ty),*) => {
        /// It lets the thread be cancelled inside the driver.
        unsafe extern "C-unwind" fn $name<const ADDRESS: usize>($($argument: $word),*) -> c_int {
            // SAFETY: a target's functions take these arguments, and are stored before its shortcut is given out.
            let call = move |function: &AtomicPtr<c_void>| unsafe {
                transmute::<*mut c_void, unsafe extern "C-unwind" fn($($word),*) -> c_int>(function.load(Relaxed))($($argument),*)
            };
            let given = [$($argument),*];
            let arguments = std::array::from_fn(|at| given.get(at).copied().unwrap_or(0));
            around(const { &Function::COMMON[$common] }, &arguments, &TARGETS[$common][ADDRESS], call)
        }
    };
}

type W = usize;
shortcut!(launch, 0, a: W, b: W, c: W, d: W, e: W, f: W, g: W, h: W, i: W, j: W, k: W);
shortcut!(launch_with_config, 1, a: W, b: W, c: W, d: W);

#[inline(always)]
fn around(
    function: &Function,
    arguments: &Arguments,
    target: &Target,
    call: impl Fn(&AtomicPtr<c_void>) -> c_int,
) -> c_int {
    if !gate::is_open() {
        cold_path();
        // The fallback sets all up, so that the process can be told to start.
        let is_set_up = process::current().is_some_and(|session| session.light().is_some());
        return call(if is_set_up { &target.real } else { &target.fallback });
    }
    // SAFETY: a shortcut is given out only for a function that the preloaded library has asked about.
    let local = unsafe { Local::own() };
    let Some((state, light)) = begin(local, function, arguments) else {
        cold_path();
        return call(&target.fallback);
    };
    local.is_inside.set(1);
    let (result, ticks) = (call(&target.real), clock::ticks());
    state.try_with(
        #[inline(always)]
        |thread| {
            thread.calls.end_driver_call();
            thread.launcher.call.exit(&mut thread.slots, result, ticks);
            thread.launcher.end_in_run(light, result);
            Some(())
        },
    );
    local.is_inside.set(0);
    result
}

/// Records a launch that has yet to be made.
#[inline(always)]
fn begin(local: &Local, function: &Function, arguments: &Arguments) -> Option<(&'static ThreadState, &'static Light)> {
    let (Some(state), Some(light), 0) = (local.state.get(), local.light.get(), local.is_inside.get()) else {
        return seldom(|| None);
    };
    if !process::is_current(local.session.get()) {
        return seldom(|| None);
    }
    let (shape, stream) = (function.kernel(arguments)?, function.stream(arguments));
    let context = StreamKey::context_for(stream, || light.driver.current_context());
    state.try_with(
        #[inline(always)]
        |Thread { launcher, slots, calls, .. }| {
            // A run belongs to a period in which calls are recorded here, and no other has its number.
            let detail = gate::DETAIL.generation();
            let Some(kind) = launcher.untimed_kind(stream, context, period(gate::generation(), detail), &shape) else {
                return seldom(|| None);
            };
            calls.repeat_driver_call(detail);
            let (correlation, ticks) = (launcher.next_correlation(&light.last_correlation.0), clock::ticks());
            launcher.add_to_run(kind, &shape, correlation, ticks);
            launcher.call.enter(slots, function.name, correlation, ticks);
            Some((state, light))
        },
    )
}
