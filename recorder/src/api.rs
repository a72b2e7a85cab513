//! What a program can ask of the recorder, through `include/cuflow.h` or the Python package.

use std::ffi::c_int;

use crate::nvtx::{self, Ascii};
use crate::{control, process, unnoticed};

/// `struct cuflow_table`. Programs hold copies of this layout, so only ever add to its end.
#[repr(C)]
struct Table {
    size: usize,
    phase_begin: extern "C" fn(name: Ascii) -> c_int,
    phase_end: extern "C" fn() -> c_int,
    start: extern "C" fn(),
    stop: extern "C" fn(),
}

static TABLE: Table =
    Table { size: size_of::<Table>(), phase_begin: nvtx::push::<Ascii>, phase_end: nvtx::pop, start, stop };

extern "C" fn start() {
    control::request(true);
}

extern "C" fn stop() {
    control::request(false);
}

/// A process gets no file until it records something.
#[unsafe(no_mangle)]
extern "C" fn cuflow_get_table() -> &'static Table {
    unnoticed(process::set_up);
    &TABLE
}
