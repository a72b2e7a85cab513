//! The recorder's side of `cli/light/preload.c`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use super::Light;
use super::call::Call;
use super::driver::Find;
use super::functions::{Arguments, Function};
use super::local::Local;
use super::shortcut::shortcut;
use crate::os::isolation::{catch_panic, preserving_errno};
use crate::session::{Session, process};

pub static PRELOAD: OnceLock<&Preload> = OnceLock::new();

type Scratch = MaybeUninit<Option<Call>>;
const _: () = assert!(size_of::<Scratch>() <= 24 * 8, "SCRATCH_WORDS there");

/// `struct preload` there.
#[repr(C)]
pub struct Preload {
    pub find_in_driver: Find,
    this_thread: extern "C" fn() -> *const Local,
}

/// `struct recorder` there.
#[repr(C)]
struct Recorder {
    describe: unsafe extern "C" fn(*const c_char, c_int, *mut c_void, &'static Preload) -> Option<&'static Function>,
    shortcut: extern "C" fn(&Function, *mut c_void, *mut c_void) -> *mut c_void,
    begin: extern "C" fn(&Function, &Arguments, &mut Scratch),
    end: unsafe extern "C" fn(&mut Scratch, result: c_int),
}

#[unsafe(no_mangle)]
extern "C" fn cuflow_light_recorder() -> &'static Recorder {
    &Recorder { describe, shortcut, begin, end }
}

/// Call as CUDA starts. It does not, if the driver has been armed for core dumps.
pub fn check_preload(session: &Session) {
    // SAFETY: the name is a C string.
    if unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"cuflow_light_preload".as_ptr()) }.is_null() {
        session.warn_incomplete(
            "--light records no CUDA call or GPU work of this process, since something has overwritten LD_PRELOAD. Have it add to that \
             variable instead",
        );
    }
}

unsafe extern "C" fn describe(
    name: *const c_char,
    is_per_thread: c_int,
    real: *mut c_void,
    preload: &'static Preload,
) -> Option<&'static Function> {
    preserving_errno(|| {
        process::set_up();
        PRELOAD.get_or_init(|| {
            Local::locate((preload.this_thread)());
            preload
        });
        // SAFETY: the names are C strings, and the function is the preloaded library's.
        let (name, is_named) = unsafe {
            (CStr::from_ptr(name).to_str().ok()?, |name: &CStr| (preload.find_in_driver)(name.as_ptr()) == real)
        };
        Some(&*Box::leak(Box::new(Function::named(name, is_per_thread != 0, is_named)?)))
    })
}

extern "C" fn begin(function: &Function, arguments: &Arguments, scratch: &mut Scratch) {
    scratch.write(catch_panic(|| {
        let session = process::start()?;
        let light = session.light.get().map_or_else(|| preserving_errno(|| Light::start(session)), Option::as_ref)?;
        Some(Call::begin(light, session, function, arguments))
    }));
}

/// # Safety
/// `scratch` must have been through `begin`, and is used up.
unsafe extern "C" fn end(scratch: &mut Scratch, result: c_int) {
    // SAFETY: the caller's promise.
    let call = unsafe { scratch.assume_init_read() };
    catch_panic(|| call.map(|call| call.end(result)));
}
