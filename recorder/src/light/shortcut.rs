//! The launch of a kernel that has been seen before, and is not timed. Nearly all calls are of this kind.
//!
//! The program's own code runs between two launches, so each finds the caches and the branch predictor cold. So this is
//! one straight run of code with no lock. For anything unusual it falls back on [`super::call`], having changed nothing.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::Light;
use super::call::{enter, exit, period_of_call};
use super::driver::{LEGACY_STREAM, PER_THREAD_STREAM};
use super::functions::{Arguments, Function};
use super::launches::StreamKey;
use crate::control::gate;
use crate::os::{clock, seldom};
use crate::session::process;
use crate::thread::ThreadState;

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
            let call = |function: &AtomicPtr<c_void>| unsafe {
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

/// A launch that has been recorded, and not yet made.
struct Begun {
    state: &'static ThreadState,
    correlation: u64,
    is_inside: *mut c_int,
}

#[inline(always)]
fn around(
    function: &Function,
    arguments: &Arguments,
    target: &Target,
    call: impl Fn(&AtomicPtr<c_void>) -> c_int,
) -> c_int {
    let Some(light) = process::current().and_then(|session| session.light()) else {
        return seldom(|| call(&target.fallback));
    };
    if !gate::is_open() {
        return seldom(|| call(&target.real));
    }
    let Some(Begun { state, correlation, is_inside }) = begin(light, function, arguments) else {
        return seldom(|| call(&target.fallback));
    };
    // SAFETY: it is this thread's own variable.
    let set_inside = |value| unsafe { is_inside.write(value) };
    set_inside(1);
    let (result, ticks) = (call(&target.real), clock::ticks());
    state.try_with(
        #[inline(always)]
        |thread| {
            thread.calls.end_driver_call();
            exit(thread, result, ticks);
            thread.launcher.end_in_run(light, correlation, result);
            Some(())
        },
    );
    set_inside(0);
    result
}

#[inline(always)]
fn begin(light: &'static Light, function: &Function, arguments: &Arguments) -> Option<Begun> {
    let (state, shape, stream) = (ThreadState::existing()?, function.kernel(arguments)?, function.stream(arguments));
    let is_default = matches!(stream, LEGACY_STREAM | PER_THREAD_STREAM);
    let current = if is_default { light.driver.current_context() } else { 0 };
    let stream = StreamKey::new(stream, current);
    state.try_with(
        #[inline(always)]
        |thread| {
            // SAFETY: it is this thread's own variable.
            let Some(is_inside) = thread.launcher.inside_flag(light).filter(|it| unsafe { it.read() } == 0) else {
                return seldom(|| None);
            };
            let kind = period_of_call(thread).and_then(|period| thread.launcher.untimed_kind(stream, period, &shape));
            let Some(kind) = kind else {
                thread.calls.end_driver_call();
                return seldom(|| None);
            };
            let (correlation, ticks) = enter(thread, light, function);
            thread.launcher.add_to_run(kind, &shape, correlation, ticks);
            Some(Begun { state, correlation, is_inside })
        },
    )
}
