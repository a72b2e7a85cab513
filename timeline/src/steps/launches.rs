//! A process's launches in the order that they were made, each reduced to a token for what it launched.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, Hash};

use cuflow_format::{Call, Direction, Event, Interval};
use cuflow_meaning::{CallKind, KernelClass};

use super::{StepSearch, in_batches};
use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;
use crate::util::sort::sort_nearly_sorted;
use crate::{DenseMap, Row, SlicePlan, WorkKind};

/// Work comes in the order that it ran. This many launches may wait for earlier ones whose work ran later.
const MOST_WAITING: usize = 1 << 19;

pub(super) type Token = u64;

/// A launch and its work, in timeline time. The replay of a graph is one launch.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Launch {
    pub start: i64,
    pub end: i64,
    /// When both the call and its work had ended.
    pub done: i64,
    /// Of the work that ended last.
    pub work_microseconds: u32,
    pub thread: i64,
    pub token: Token,
    pub kind: LaunchKind,
    /// Its token is that of a whole graph, whichever nodes it has.
    pub is_whole_graph: bool,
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
        &search.whole.plan_chunks(chunks),
        |plan| (plan.events() as u64, vec![launches_in(search, plan)]),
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

/// Merges the sorted launches of many time slices. It is serial, so it copies none of them.
struct Merge<F> {
    /// What is left of each time slice's launches.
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
            let left = run.as_slice();
            let due = left.partition_point(|it| it.start < moment).max(self.waiting.saturating_sub(MOST_WAITING));
            let count = due.min(left.partition_point(|it| limit.is_none_or(|limit| it.call() <= limit)));
            self.emit(&left[..count]);
            if let Some(next) = left.get(count) {
                self.next.push(Reverse((next.call(), index)));
                run.nth(count - 1);
                self.runs[index] = run;
            }
        }
        self.goes_on
    }

    fn emit(&mut self, mut launches: &[Launch]) {
        self.waiting -= launches.len();
        while let Some((first, last)) = launches.first().zip(self.last.as_mut()) {
            if first.call() == last.call() {
                last.join(first);
            } else if first.start >= last.start {
                break;
            }
            // One that starts earlier is dropped, because later ones have already been emitted.
            launches = &launches[1..];
        }
        if let Some((&last, rest)) = launches.split_last() {
            let before = self.last.replace(last);
            self.goes_on = self.goes_on && before.is_none_or(&mut self.each) && rest.iter().all(|&it| (self.each)(it));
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
        self.token = self.token.wrapping_add(if self.is_whole_graph { 0 } else { other.token });
        (self.done, self.work_microseconds) =
            (self.done, self.work_microseconds).max((other.done, other.work_microseconds));
        self.kind = self.kind.max(other.kind);
    }
}

/// The launches of one chunk's work, in no order.
pub(super) fn in_chunk(search: &StepSearch, entry: &ChunkEntry) -> Vec<Launch> {
    search.whole.plan_chunks(&[entry]).iter().flat_map(|plan| launches_in(search, plan)).collect()
}

/// The launches of a time slice's work, in order of their calls.
fn launches_in(search: &StepSearch, plan: &SlicePlan) -> Vec<Launch> {
    let (process, time_slice) = (search.process, plan.load());
    let of_name = |&name| {
        let is_product = matches!(process.kernel_class(name), KernelClass::MatrixProduct | KernelClass::Convolution);
        token((search.tells_products_apart || !is_product).then_some(&process.symbol(name).full))
    };
    let (kernels, memset) = (Vec::from_iter(time_slice.kernel_names().iter().map(of_name)), token("memset"));
    let of_graph = |graph: u32| (token(("graph", graph)), LaunchKind::Kernel);
    let graph_of = |position| time_slice.work_event(position).row.queue().map_or(0, |queue| queue.graph);
    let of_row = |row| match row {
        Row::GraphRun(run) => of_graph(run.queue.graph),
        Row::Memcpy(copy) if copy.direction == Direction::HostToDevice => (token("upload"), LaunchKind::Upload),
        Row::Memcpy(copy) if copy.direction == Direction::DeviceToHost => (token("download"), LaunchKind::Download),
        _ => (token("copy"), LaunchKind::OnDevice),
    };
    let mut launches = Vec::with_capacity(time_slice.work().len());
    for (position, (work, launch)) in time_slice.work().iter().zip(time_slice.launches()).enumerate() {
        let (call, thread) = match launch {
            Some(launch) => (Interval::new(launch.start, launch.end), launch.thread),
            None if search.lacks_calls => (work.time, 0),
            None => continue,
        };
        let graph = if search.takes_graphs_whole { graph_of(position) } else { 0 };
        let is_whole_graph = graph != 0;
        let (token, kind) = match work.kind {
            _ if is_whole_graph => of_graph(graph),
            WorkKind::Kernel(name) => (kernels[name.index()], LaunchKind::Kernel),
            WorkKind::Memset => (memset, LaunchKind::OnDevice),
            WorkKind::Copy | WorkKind::GraphRun => of_row(time_slice.work_event(position).row),
        };
        if call.overlaps(search.window) {
            let (Interval { start, end }, done) = (call, work.time.end.max(call.end));
            let work_microseconds = (work.time.duration() / 1000).try_into().unwrap_or(u32::MAX);
            launches.push(Launch { start, end, done, work_microseconds, thread, token, kind, is_whole_graph });
        }
    }
    sort_nearly_sorted(&mut launches, Launch::call);
    launches.dedup_by(|next, first| (next.call() == first.call()).then(|| first.join(next)).is_some());
    launches
}
