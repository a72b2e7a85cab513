//! A process's launches in the order that they were made, each reduced to a token for what it launched.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, Hash};

use cuflow_format::{Call, Direction, Event, Interval};
use cuflow_meaning::{CallKind, KernelClass};

use super::{StepSearch, in_batches};
use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;
use crate::links::Linker;
use crate::util::sort::sort_nearly_sorted;
use crate::{DenseMap, Row};

/// Work comes in the order that it ran. This many launches may wait for earlier ones whose work ran later.
const MOST_WAITING: usize = 1 << 19;

/// So many stay in the processor's cache.
const LINKED_AT_ONCE: usize = 4096;

pub(super) type Token = u64;

/// A launch and its work, in timeline time. The replay of a graph is one launch.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Launch {
    pub start: i64,
    pub end: i64,
    /// When both the call and its work had ended.
    pub done: i64,
    pub thread: i64,
    pub token: Token,
    pub kind: LaunchKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LaunchKind {
    /// A copy or memset.
    OnDevice,
    Download,
    Upload,
    #[default]
    Kernel,
}

fn token(of: impl Hash) -> Token {
    foldhash::quality::FixedState::default().hash_one(of)
}

/// `chunks` hold GPU work. It stops once `each` returns false.
pub(super) fn for_each(search: &StepSearch, chunks: &[&ChunkEntry], each: impl FnMut(Launch) -> bool + Send) {
    let mut merge = Merge { runs: Vec::new(), next: BinaryHeap::new(), waiting: 0, last: None, each, goes_on: true };
    in_batches(
        chunks,
        |entry| vec![launches_in(search, entry)],
        |runs| {
            let Some(earliest) = runs.iter().filter_map(|run| Some(run.first()?.start)).min() else { return true };
            runs.into_iter().for_each(|run| merge.add(run));
            merge.emit_before(earliest)
        },
    );
    merge.emit_before(i64::MAX);
    if let Some(last) = merge.last.filter(|_| merge.goes_on) {
        (merge.each)(last);
    }
}

/// Merges the sorted launches of many chunks. It is serial, so it copies none of them.
struct Merge<F> {
    /// What is left of each chunk's launches.
    runs: Vec<std::vec::IntoIter<Launch>>,
    /// The next call of each run that has one, with the run's index.
    next: BinaryHeap<Reverse<((i64, i64), usize)>>,
    waiting: usize,
    /// The latest launch, held back because more work of the same call may follow.
    last: Option<Launch>,
    each: F,
    goes_on: bool,
}

impl<F: FnMut(Launch) -> bool> Merge<F> {
    fn add(&mut self, run: Vec<Launch>) {
        self.waiting += run.len();
        self.next.extend(run.first().map(|first| Reverse((first.call(), self.runs.len()))));
        self.runs.push(run.into_iter());
    }

    /// Emits the launches that start before `moment`. Returns whether the receiver wants more.
    fn emit_before(&mut self, moment: i64) -> bool {
        let is_due = |start: i64, waiting: usize| start < moment || waiting > MOST_WAITING;
        while let Some(&Reverse((_, index))) = self.next.peek().filter(|next| is_due(next.0.0.0, self.waiting)) {
            self.next.pop();
            let (mut run, limit) = (std::mem::take(&mut self.runs[index]), self.next.peek().map(|next| next.0.0));
            while let Some(&launch) = run.as_slice().first() {
                if limit.is_some_and(|limit| limit < launch.call()) || !is_due(launch.start, self.waiting) {
                    self.next.push(Reverse((launch.call(), index)));
                    self.runs[index] = run;
                    break;
                }
                run.next();
                self.emit(launch);
            }
        }
        self.goes_on
    }

    #[inline(always)]
    fn emit(&mut self, launch: Launch) {
        self.waiting -= 1;
        match &mut self.last {
            // This launch is dropped, because later ones have already been emitted.
            Some(last) if launch.start < last.start => {}
            Some(last) if last.call() == launch.call() => last.join(&launch),
            last => self.goes_on = last.replace(launch).is_none_or(|last| self.goes_on && (self.each)(last)),
        }
    }
}

/// Whether a call that waits for the GPU begins in this stretch.
pub(super) fn waits_in(search: &StepSearch, time: Interval) -> bool {
    has_call(search, Interval::new(time.start, time.end.saturating_add(1)), CallKind::is_sync)
}

/// Whether any GPU work was launched in this stretch. With no calls recorded, whether any started in it.
pub(super) fn any_in(search: &StepSearch, time: Interval) -> bool {
    let launches = |kind: CallKind| {
        kind.is_copy() || matches!(kind, CallKind::KernelLaunch | CallKind::GraphLaunch | CallKind::Memset)
    };
    let mut has_work = false;
    search.rows_starting_in(is_gpu_work, time, |_, _| has_work = true);
    if search.lacks_calls {
        has_work
    } else {
        has_call(search, time, launches) || has_work && has_call(search, time, |it| !it.is_sync())
    }
}

fn has_call(search: &StepSearch, time: Interval, is_wanted: impl Fn(CallKind) -> bool) -> bool {
    let (mut kinds, mut is_found) = (DenseMap::default(), false);
    search.rows_starting_in(
        |kind| kind == Call::KIND,
        time,
        |_, row| {
            if let Row::Call(call) = row {
                is_found |= *kinds.entry(call.name, || is_wanted(CallKind::of(&search.process.symbol(call.name).full)));
            }
        },
    );
    is_found
}

impl Launch {
    /// Identifies the launching call.
    fn call(&self) -> (i64, i64) {
        (self.start, self.thread)
    }

    /// Adds more work of the same call. The token is a sum, since the nodes of a graph may run in any order.
    fn join(&mut self, other: &Self) {
        self.token = self.token.wrapping_add(other.token);
        (self.done, self.kind) = (self.done.max(other.done), self.kind.max(other.kind));
    }
}

/// The launches of one chunk's work, in order of their calls.
pub(super) fn launches_in(search: &StepSearch, entry: &ChunkEntry) -> Vec<Launch> {
    let (StepSearch { timeline, process, .. }, mut by_symbol) = (search, DenseMap::default());
    let Some(chunk) = timeline.decoded(entry) else { return Vec::new() };
    let mut describe = |row: Row, call, thread| {
        let (token, kind) = match row {
            Row::Kernel(kernel) => {
                let of_name = || {
                    let name = process.symbol(kernel.name);
                    let is_product =
                        matches!(KernelClass::of(name), KernelClass::MatrixProduct | KernelClass::Convolution);
                    token((search.tells_products_apart || !is_product).then_some(&name.full))
                };
                (*by_symbol.entry(kernel.name, of_name), LaunchKind::Kernel)
            }
            Row::GraphRun(run) => (token(("graph", run.queue.graph)), LaunchKind::Kernel),
            Row::Memcpy(copy) if copy.direction == Direction::HostToDevice => (token("upload"), LaunchKind::Upload),
            Row::Memcpy(copy) if copy.direction == Direction::DeviceToHost => (token("download"), LaunchKind::Download),
            Row::Memcpy(_) => (token("copy"), LaunchKind::OnDevice),
            _ => (token("memset"), LaunchKind::OnDevice),
        };
        let (call, done) = (process.to_timeline(call), process.to_timeline(row.time()).end);
        let launch = Launch { start: call.start, end: call.end, done: done.max(call.end), thread, token, kind };
        call.overlaps(search.window).then_some(launch)
    };
    let mut launches = Vec::with_capacity(chunk.len());
    if search.lacks_calls {
        launches.extend(chunk.rows().filter_map(|row| describe(row, row.time(), 0)));
    } else {
        let linker = Linker { timeline, process, near: entry.header.time.start };
        for keys in chunk.keys().chunks(LINKED_AT_ONCE) {
            for (key, call) in keys.iter().zip(linker.find_launches_of(keys)) {
                launches.extend(call.and_then(|call| describe(chunk.row(key.row as usize), call.time, call.thread)));
            }
        }
    }
    sort_nearly_sorted(&mut launches, Launch::call);
    launches.dedup_by(|next, first| (next.call() == first.call()).then(|| first.join(next)).is_some());
    launches
}
