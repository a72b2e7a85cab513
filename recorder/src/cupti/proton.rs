//! Triton's profiler, Proton, loads a CUPTI of its own as it starts. The driver refuses a second copy
//! even after the first has detached, and Proton then throws. So its look-ups are sent to our copy,
//! where [`super::rivals`] hands over. Python's look-ups tell when Proton is loaded.

use std::ffi::{c_char, c_void};
use std::path::Path;

use super::abi::bytes_of;
use super::callbacks::attached;
use super::loaded::{is_named, redirect_imports};

pub fn watch() {
    let is_python = std::env::current_exe().is_ok_and(|program| is_named(&program, "python"));
    let is_chosen = |library: &Path| {
        is_named(library, "libproton") || is_named(library, "libpython") || is_python && library.as_os_str().is_empty()
    };
    redirect_imports(is_chosen, &[(libc::dlsym as *const () as usize, overheard_dlsym as *const () as usize)]);
}

/// Returns the library in which to look the name up.
extern "C" fn overhear(library: usize, name: *const c_char) -> usize {
    // SAFETY: it is the name that the caller passed to `dlsym`.
    let name = unsafe { bytes_of(name) };
    if name == b"PyInit_libproton" {
        crate::unnoticed(watch);
    }
    attached().filter(|_| name.starts_with(b"cupti")).map_or(library, |(_, gpu)| gpu.cupti.handle)
}

/// `dlsym` depends on who calls it, so this jumps there and leaves the caller's return address in place.
// SAFETY: the name is saved around the call, and that one push aligns the stack for it.
#[unsafe(naked)]
unsafe extern "C" fn overheard_dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "endbr64",
        "push rsi",
        "call {overhear}",
        "pop rsi",
        "mov rdi, rax",
        "jmp qword ptr [rip + {dlsym}@GOTPCREL]",
        overhear = sym overhear,
        dlsym = sym libc::dlsym,
    )
}
