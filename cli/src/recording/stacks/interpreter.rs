//! The stacks of one Python interpreter, under the system's thread ids.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use py_spy::config::LockingStrategy;
use py_spy::{Config, Frame, PythonSpy, StackTrace};

/// A stack that changes while it is read may lead nowhere, or stop short.
const READ_ATTEMPTS: usize = 3;
/// The C library keeps a thread's id within this many bytes of where its `pthread_t` points.
const THREAD_BYTES: usize = 1024;

pub struct Interpreter {
    spy: PythonSpy,
    pid: u32,
    memory: File,
    /// The offset of the thread's id within those bytes.
    id_offset: Option<u64>,
    /// The outermost function and file of each stack, as last read.
    roots: HashSet<(String, String)>,
}

pub struct Stack {
    pub thread: i64,
    /// From the innermost out, and never empty.
    pub inner_first: Vec<Frame>,
}

impl Interpreter {
    pub fn attach(pid: u32) -> Result<Self> {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            full_filenames: true,
            collect_thread_names: false,
            ..Config::default()
        };
        let spy = PythonSpy::new(pid as py_spy::Pid, &config)?;
        Ok(Self { spy, pid, memory: File::open(format!("/proc/{pid}/mem"))?, id_offset: None, roots: HashSet::new() })
    }

    /// The stacks of the threads that run Python code. `pid` is the attached process or a fork of it, which has the
    /// same addresses.
    pub fn stacks(&mut self, pid: u32) -> Option<Vec<Stack>> {
        self.spy.process.pid = pid as py_spy::Pid;
        let mut read = || catch_unwind(AssertUnwindSafe(|| self.spy.get_stack_traces())).ok()?.ok();
        let is_own = pid == self.pid;
        let roots = |traces: &[StackTrace]| -> HashSet<_> {
            traces
                .iter()
                .filter_map(|trace| trace.frames.last())
                .map(|it| (it.name.clone(), it.filename.clone()))
                .collect()
        };
        let mut traces = None;
        // A stack with a new outermost frame has most likely been cut short, so it is read again.
        for attempt in (0..READ_ATTEMPTS).filter_map(|_| read()) {
            if roots(traces.insert(attempt)).is_subset(&self.roots) || !is_own {
                break;
            }
        }
        let traces = traces?;
        if is_own {
            self.roots = roots(&traces);
        }
        if is_own && self.id_offset.is_none() {
            self.id_offset = traces.iter().filter_map(|trace| self.offset_of_pid(trace)).min();
        }
        let stack = |trace: StackTrace| {
            let thread = if is_own { self.system_id(&trace)? } else { pid.into() };
            Some(Stack { thread, inner_first: trace.frames })
        };
        Some(traces.into_iter().filter(|trace| !trace.frames.is_empty()).filter_map(stack).collect())
    }

    pub fn descendants(&mut self) -> impl Iterator<Item = u32> {
        self.spy.process.pid = self.pid as py_spy::Pid;
        self.spy.process.child_processes().into_iter().flatten().map(|(pid, _)| pid as u32)
    }

    /// Python knows the id only from 3.11, and at first kept the parent's after a fork.
    fn system_id(&self, trace: &StackTrace) -> Option<i64> {
        let Some(offset) = self.id_offset else { return trace.os_thread_id.map(|id| id as i64) };
        let mut id = [0; 4];
        self.memory.read_exact_at(&mut id, trace.thread_id.checked_add(offset)?).ok()?;
        Some(u32::from_ne_bytes(id).into())
    }

    /// The main thread's id is the pid, which shows where ids are kept.
    fn offset_of_pid(&self, trace: &StackTrace) -> Option<u64> {
        let mut bytes = [0; THREAD_BYTES];
        self.memory.read_at(&mut bytes, trace.thread_id).ok()?;
        offset_of_id(&bytes, self.pid)
    }
}

/// An id starts where a pointer could. Elsewhere it may be the upper half of an address, which all threads share.
fn offset_of_id(thread: &[u8], id: u32) -> Option<u64> {
    let word = size_of::<usize>();
    thread.chunks(word).position(|bytes| bytes.starts_with(&id.to_ne_bytes())).map(|at| (at * word) as u64)
}

#[test]
fn half_of_an_address_is_no_thread_id() {
    let thread = [0x7efc_1234_5740_u64, 0, 0x7efc].map(u64::to_le_bytes);
    assert_eq!(offset_of_id(thread.as_flattened(), 0x7efc), Some(16));
}
