//! GPU work that CUPTI leaves out. It would read as idle time, so the recording says when there may be some.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use cuflow_format::NoteKind;

use crate::cupti::abi::ModuleData;
use crate::os::isolation::preserving_errno;
use crate::session::Session;

/// What a module imports in order to launch kernels, under the first and the second dynamic parallelism.
const KERNEL_LAUNCHES: [&[u8]; 2] = [b"cudaLaunchDevice", b"__cudaCDP2LaunchDevice"];
const GRAPH_LAUNCH: &[u8] = b"cudaGraphLaunch";
const SHT_STRTAB: usize = 3;
const MODULES: usize = 1 << 13;

/// The ids of modules that have been read, plus one. Each takes the place of any that is a multiple of [`MODULES`] away.
static READ: [AtomicU32; MODULES] = [const { AtomicU32::new(0) }; MODULES];

#[derive(Default)]
pub struct Untraced {
    /// CUPTI times the graphs that the GPU launches, which it does only for whole graphs.
    pub has_device_graph_records: AtomicBool,
    pub has_conditional_nodes: AtomicBool,
    /// If so, graphs may have been built while CUPTI was not tracing.
    pub has_been_detached: AtomicBool,
    pub has_been_switched_off: AtomicBool,
    has_noted_kernels: AtomicBool,
    has_noted_graphs: AtomicBool,
    has_noted_loops: AtomicBool,
}

impl Untraced {
    /// A module has been loaded, or one of its kernels is being launched.
    ///
    /// # Safety
    /// `module` must be what CUPTI passed to a callback that is under way.
    #[inline(always)]
    pub unsafe fn on_module(&self, session: &Session, module: &ModuleData) {
        let (read, mark) = (&READ[module.moduleId as usize % MODULES], module.moduleId.wrapping_add(1));
        if read.load(Relaxed) != mark && !module.pCubin.is_null() {
            read.store(mark, Relaxed);
            // SAFETY: CUPTI lends this many bytes for the length of the callback.
            self.read_imports(session, unsafe { std::slice::from_raw_parts(module.pCubin, module.cubinSize) });
        }
    }

    #[cold]
    fn read_imports(&self, session: &Session, cubin: &[u8]) {
        for name in string_tables(cubin).flat_map(|table| table.split(|&byte| byte == 0)) {
            if KERNEL_LAUNCHES.iter().any(|launch| name.starts_with(launch)) {
                let text = "the program has kernels that launch other kernels (dynamic parallelism). CUPTI does not \
                    report those that the GPU launches, so their time reads as idle";
                note_once(session, &self.has_noted_kernels, NoteKind::Incomplete, text);
            } else if name == GRAPH_LAUNCH && !self.has_device_graph_records.load(Relaxed) {
                let text = "the program has kernels that launch graphs. CUPTI reports those graphs only with \
                    --graphs whole, from CUPTI 13 on, so their time reads as idle";
                note_once(session, &self.has_noted_graphs, NoteKind::Incomplete, text);
            }
        }
    }

    /// CUPTI follows every turn of a while node only if it was tracing kernels when the graph was instantiated.
    #[inline]
    pub fn on_recorded_graph_launch(&self, session: &Session) {
        if self.has_been_detached.load(Relaxed)
            || self.has_been_switched_off.load(Relaxed) && self.has_conditional_nodes.load(Relaxed)
        {
            let text = "if a graph that was built while recording was off has a while node, only the last turn of \
                each replay is recorded, and the others read as idle; --graphs whole times all of them";
            note_once(session, &self.has_noted_loops, NoteKind::Remark, text);
        }
    }

    /// CUPTI numbers modules anew each time that it is attached.
    pub fn forget_modules(&self) {
        READ.iter().for_each(|read| read.store(0, Relaxed));
    }
}

fn note_once(session: &Session, has_noted: &AtomicBool, kind: NoteKind, text: &str) {
    if !has_noted.swap(true, Relaxed) {
        preserving_errno(|| session.note(kind, 0, text));
    }
}

/// The string tables of a 64-bit ELF file. Only these are searched, since a library's code can take many megabytes.
fn string_tables(elf: &[u8]) -> impl Iterator<Item = &[u8]> {
    let number = |at: usize, bytes: usize| {
        Some(elf.get(at..)?.get(..bytes)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    let table = move |section: usize| {
        let header = number(0x28, 8)?.checked_add(section * number(0x3A, 2)?).filter(|&at| at < elf.len())?;
        let (kind, start, length) = (number(header + 4, 4)?, number(header + 0x18, 8)?, number(header + 0x20, 8)?);
        elf.get(start..)?.get(..length).filter(|_| kind == SHT_STRTAB)
    };
    let sections = number(0x3C, 2).filter(|_| elf.starts_with(b"\x7fELF\x02"));
    (0..sections.unwrap_or(0)).filter_map(table)
}
