//! The libraries that this process has loaded.

use std::ffi::{OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::abi::bytes_of;

const DT_NULL: usize = 0;
const DT_PLTRELSZ: usize = 2;
const DT_JMPREL: usize = 23;

/// No library can be unloaded while `visit` runs.
fn for_each_library(mut visit: impl FnMut(&libc::dl_phdr_info)) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info);
    unsafe extern "C" fn step(library: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the closure below.
        crate::guard(|| unsafe { (*visit.cast::<Visit>())(&*library) });
        0
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `step` gets the closure that it expects, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

pub fn paths() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    // SAFETY: the loader's name for a library is null or a C string.
    for_each_library(|library| paths.push(OsStr::from_bytes(unsafe { bytes_of(library.dlpi_name) }).into()));
    paths
}

/// Shows `visit` each place in which a library keeps the address of a function that it calls, and that address.
pub fn for_each_import(mut visit: impl FnMut(usize, usize)) {
    for_each_library(|library| {
        let base = library.dlpi_addr as usize;
        // SAFETY: the loader gives this many program headers.
        let segments = unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let range_of = |segment: &libc::Elf64_Phdr| {
            let start = base.wrapping_add(segment.p_vaddr as usize);
            start..start + segment.p_memsz as usize
        };
        let read = |address: usize| {
            let mut readable =
                segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_R != 0);
            let is_mapped = readable.any(|segment| range_of(segment).contains(&address));
            // SAFETY: it is an aligned word of a readable segment. It is volatile since lazy binding may write it.
            (is_mapped && address.is_multiple_of(8)).then(|| unsafe { (address as *const usize).read_volatile() })
        };
        let Some(dynamic) = segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC) else { return };
        let entry = |wanted| {
            let entries = range_of(dynamic)
                .step_by(16)
                .map_while(|at| Some((read(at).filter(|&tag| tag != DT_NULL)?, read(at + 8)?)));
            entries.filter(|entry| entry.0 == wanted).map(|entry| entry.1).next()
        };
        let (Some(table), Some(bytes)) = (entry(DT_JMPREL), entry(DT_PLTRELSZ)) else { return };
        for relocation in (table..table + bytes).step_by(size_of::<libc::Elf64_Rela>()) {
            let Some(place) = read(relocation).map(|offset| base.wrapping_add(offset)) else { return };
            read(place).inspect(|&target| visit(place, target));
        }
    });
}
