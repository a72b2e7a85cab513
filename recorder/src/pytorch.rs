//! What the hooks of `record --pytorch` call. They come with this library, so none of it is a public interface.
//!
//! Their ranges have a domain of their own, so a push or pop of the program's can never pair with one.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::{Dependency, DependencyKind};
use cuflow_job::live::RowWords;
use cuflow_meaning::torch::OperatorRange;

use crate::control::{self, gate};
use crate::nvtx::{self, Ascii, Domain, Message, Text, Wide};
use crate::os::clock;
use crate::os::isolation::{catch_panic, preserving_errno};
use crate::session::process;
use crate::thread;

/// Python collects its youngest objects all the time, in a few microseconds.
const NOTABLE_COLLECTION_NANOSECONDS: i64 = 200_000;
const MAX_LINE_BYTES: usize = 120;

static HAS_LINES: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The line of source that is running, such as `model.py:88`, and its length.
    static LINE: Cell<([u8; MAX_LINE_BYTES], usize)> = const { Cell::new(([0; MAX_LINE_BYTES], 0)) };
    /// In ticks and in nanoseconds.
    static COLLECTION_START: Cell<Option<(u64, i64)>> = const { Cell::new(None) };
}

#[inline(always)]
fn domain() -> Domain {
    static DOMAIN: OnceLock<Domain> = OnceLock::new();
    *DOMAIN.get_or_init(|| {
        preserving_errno(process::set_up);
        nvtx::create_domain(Ascii::from(c"PyTorch"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuflow_pytorch_begin(name: Ascii) {
    nvtx::push_in(domain(), name);
}

#[unsafe(no_mangle)]
extern "C" fn cuflow_pytorch_end() {
    nvtx::pop_in(domain());
}

/// Empty for none.
#[unsafe(no_mangle)]
extern "C" fn cuflow_pytorch_line(line: Ascii) {
    line.read(|line, _| {
        let (line, mut bytes) = (&line[line.len().saturating_sub(MAX_LINE_BYTES)..], [0; MAX_LINE_BYTES]);
        bytes[..line.len()].copy_from_slice(line);
        LINE.set((bytes, line.len()));
        HAS_LINES.fetch_or(!line.is_empty(), Relaxed);
    });
}

/// Begins PyTorch's own range for an operator with the running line in its name. None for any other range.
#[inline(always)]
pub fn push_with_line(message: impl Message) -> Option<c_int> {
    #[inline(never)]
    fn push(message: impl Message) -> Option<c_int> {
        let name = message.read(|name, _| {
            OperatorRange::parse(std::str::from_utf8(name).ok()?)?;
            let (bytes, length) = Some(LINE.get()).filter(|&(_, length)| length > 0)?;
            Some([name, OperatorRange::SOURCE.as_bytes(), &bytes[..length]].concat())
        })?;
        Some(nvtx::push_in(Domain::DEFAULT, Text::of(&name)))
    }
    HAS_LINES.load(Relaxed).then(|| preserving_errno(|| push(message)))?
}

#[unsafe(no_mangle)]
extern "C" fn cuflow_pytorch_capture(begins: c_int) {
    control::graph_capture(begins != 0);
}

/// A data loader's workers have handed over a batch.
#[unsafe(no_mangle)]
extern "C" fn cuflow_pytorch_batch(waited_ns: u64) {
    if process::current().is_some() && gate::is_open() {
        let row = RowWords::of(&Dependency { kind: DependencyKind::Batch, waited_ns, ..Dependency::default() });
        thread::write(row.slot(clock::ticks(), &[]));
    }
}

/// Called through Python's `gc.callbacks`. It never starts a session, so a launcher that records nothing else gets no
/// file.
#[unsafe(no_mangle)]
extern "C" fn cuflow_pytorch_collection(phase: Wide, _details: *const c_void) {
    if process::current().is_none() {
        return;
    }
    let is_start = catch_panic(|| phase.read(|phase, _| phase == b"start"));
    if let Some((ticks, start)) = COLLECTION_START.replace(is_start.then(|| (clock::ticks(), clock::now())))
        && !is_start
        && clock::now() - start >= NOTABLE_COLLECTION_NANOSECONDS
    {
        nvtx::range_since(ticks, domain(), b"garbage collection");
    }
}
