//! Matches the replays in a torch.profiler trace with the calls that captured them, which may be in another file.
//!
//! Nothing there names a graph. So a replay belongs to the capture that launched the same things. ROCm's calls name their
//! kernels. With CUDA's, only the order of kernels, copies and memsets can be compared.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuflow_format::{Call, Correlation, Event, Interval, Kind};
use cuflow_meaning::serving::{Batch, captured_tokens};
use cuflow_meaning::{CallKind, Name};

use super::scopes::{Moment, Scopes};
use crate::chunks::decoded::{holds_annotations, is_gpu_work};
use crate::{DecodedChunk, Process, Row, Timeline};

/// The work of any further replays has no capture.
const MAX_REPLAYED: usize = 1 << 22;
const MAX_CAPTURES: usize = 1 << 13;
/// The most different replays that are compared with the captures.
const MAX_COMPARED: usize = 1 << 10;
/// Where kernels are named, this share of a graph may be missing from its replay, or be extra.
const TOLERANCE: f64 = 0.02;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Launched {
    /// With its short name, if that is known.
    Kernel(Option<Arc<str>>),
    Copy,
    Memset,
}

pub(super) struct Capture {
    calls: Vec<(Launched, Moment)>,
    /// What a server says that it captured the graph for.
    tokens: Option<u64>,
    /// Of the operators, shapes and modules of its calls. Captures that agree in it need not be told apart.
    meaning: u64,
}

/// By the number of each piece of replayed work.
#[derive(Default)]
pub(super) struct Index(foldhash::HashMap<u64, Moment>);

/// Visits each row of these kinds with its number.
fn each_row(
    timeline: &Timeline,
    process: &Process,
    is_wanted: fn(Kind) -> bool,
    mut visit: impl FnMut(&DecodedChunk, Row, u64),
) {
    for entry in process.chunks_of(is_wanted) {
        if let Some(chunk) = timeline.decoded(entry) {
            chunk.rows().zip(entry.first_row..).for_each(|(row, number)| visit(&chunk, row, number));
        }
    }
}

/// The ranges that `tokens` finds a count in, in order.
fn counted_ranges(
    timeline: &Timeline,
    process: &Process,
    tokens: impl Fn(&str) -> Option<u64>,
) -> Vec<(Interval, u64)> {
    let mut ranges = Vec::new();
    each_row(timeline, process, holds_annotations, |chunk, row, _| {
        ranges.extend(chunk.annotation(row).and_then(|name| tokens(chunk.text(name))).map(|count| (row.time(), count)));
    });
    ranges.sort_unstable_by_key(|(time, _)| time.start);
    ranges
}

fn count_at(ranges: &[(Interval, u64)], time: i64) -> Option<u64> {
    ranges[..ranges.partition_point(|it| it.0.start <= time)].last().filter(|it| time <= it.0.end).map(|it| it.1)
}

fn captures(timeline: &Timeline, index: usize) -> Vec<Capture> {
    let (process, mut calls, mut names) = (&timeline.processes[index], Vec::new(), foldhash::HashMap::default());
    if !process.calls_any(CallKind::BeginCapture) {
        return Vec::new();
    }
    each_row(
        timeline,
        process,
        |kind| kind == Call::KIND,
        |chunk, row, _| {
            let Row::Call(call) = row else { return };
            let kind = CallKind::of(process.raw_symbol(call.name));
            let short = |raw: &str| names.entry(raw.to_owned()).or_insert_with(|| Name::new(raw).short).clone();
            let launched = match kind {
                CallKind::KernelLaunch => Some(Launched::Kernel(chunk.text_arg(row, "kernel").map(short))),
                CallKind::Memset => Some(Launched::Memset),
                _ if kind.is_copy() => Some(Launched::Copy),
                CallKind::BeginCapture | CallKind::EndCapture => None,
                _ => return,
            };
            calls.push((call.time, call.thread, call.correlation, kind, launched));
        },
    );
    calls.sort_by_key(|call| call.0.start);
    // Another thread may go on launching during a capture.
    let mut ran = foldhash::HashSet::<Correlation>::default();
    each_row(timeline, process, is_gpu_work, |_, row, _| ran.extend(row.correlation()));
    let sizes = counted_ranges(timeline, process, captured_tokens);
    let (mut all, mut open, mut reached) = (Vec::new(), None, (0, i64::MIN));
    for (time, thread, correlation, kind, launched) in calls {
        // A runtime's call may hold the driver's.
        let is_outermost = reached.0 != thread || reached.1 <= time.start;
        reached = if is_outermost { (thread, time.end) } else { reached };
        match (kind, launched, &mut open) {
            _ if !is_outermost || all.len() == MAX_CAPTURES => {}
            (CallKind::BeginCapture, ..) => open = Some(Vec::new()),
            (CallKind::EndCapture, ..) => all.extend(open.take().filter(|calls| !calls.is_empty())),
            (_, Some(launched), Some(calls)) if correlation.is_none_or(|id| !ran.contains(&id)) => {
                calls.push((launched, Moment { process: index, time: time.start, thread }));
            }
            _ => {}
        }
    }
    let capture = |calls: Vec<(Launched, Moment)>| Capture {
        tokens: count_at(&sizes, calls[0].1.time),
        meaning: meaning_of(timeline, &calls),
        calls,
    };
    all.into_iter().map(capture).collect()
}

fn meaning_of(timeline: &Timeline, calls: &[(Launched, Moment)]) -> u64 {
    use std::hash::BuildHasher;
    let mut scopes = Scopes::default();
    let found = scopes.at(timeline, calls.iter().map(|call| call.1).enumerate());
    let described = found.into_iter().map(|(position, id)| {
        let operator = scopes.outwards(Some(id)).find_map(|scope| scope.operator());
        (position, operator.map(|it| (it.name, it.shapes)), &scopes[id].path)
    });
    foldhash::quality::FixedState::default().hash_one(Vec::from_iter(described))
}

impl Capture {
    /// For each piece of a replay, the call that it comes from.
    fn fit(&self, replay: &[Launched], is_in_order: bool) -> Option<Vec<Option<Moment>>> {
        let spare = (self.calls.len() as f64 * TOLERANCE) as usize;
        if self.calls.len().abs_diff(replay.len()) > spare {
            return None;
        } else if self.calls.iter().any(|call| call.0 == Launched::Kernel(None)) {
            let kinds = self.calls.iter().map(|call| &call.0).map(std::mem::discriminant);
            let fits = is_in_order && kinds.eq(replay.iter().map(std::mem::discriminant));
            return fits.then(|| self.calls.iter().map(|call| Some(call.1)).collect());
        }
        // The nth kernel of a name comes from the nth launch of that name, if there are as many of each.
        let mut by_name = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        self.calls.iter().for_each(|(launched, moment)| by_name.entry(launched).or_default().0.push(*moment));
        replay.iter().enumerate().for_each(|(at, launched)| by_name.entry(launched).or_default().1.push(at));
        let (mut moments, mut odd) = (vec![None; replay.len()], 0);
        for (name, (calls, positions)) in by_name {
            // ROCm replays copies and memsets as kernels of its own.
            let is_named = matches!(name, Launched::Kernel(Some(name)) if !name.starts_with("__amd_rocclr"));
            odd += if is_named { calls.len().abs_diff(positions.len()) } else { 0 };
            if calls.len() == positions.len() {
                positions.into_iter().zip(calls).for_each(|(at, moment)| moments[at] = Some(moment));
            }
        }
        (odd <= spare).then_some(moments)
    }
}

/// None if captures that mean different things fit equally well.
fn best_fit(
    captures: &[&Capture],
    replay: &[Launched],
    is_in_order: bool,
    tokens: Option<u64>,
) -> Option<Vec<Option<Moment>>> {
    let mut fits = Vec::from_iter(captures.iter().filter_map(|it| Some((it, it.fit(replay, is_in_order)?))));
    // A server pads a batch to the next size that it has captured.
    if let Some(tokens) = tokens.filter(|_| fits.iter().all(|(capture, _)| capture.tokens.is_some())) {
        let size = fits.iter().filter_map(|(capture, _)| capture.tokens).filter(|&size| size >= tokens).min();
        fits.retain(|(capture, _)| capture.tokens == size);
    }
    let (first, moments) = fits.pop()?;
    fits.iter().all(|(other, _)| other.meaning == first.meaning).then_some(moments)
}

impl Index {
    pub fn new(timeline: &Timeline, process: &Process) -> Self {
        if !process.is_imported() || !process.graph_nodes.is_empty() || !process.calls_any(CallKind::GraphLaunch) {
            return Self::default();
        }
        let is_same =
            |other: &Process| (other.pid, other.rank, &other.host) == (process.pid, process.rank, &process.host);
        let same = timeline.processes.iter().enumerate().filter(|(_, other)| is_same(other));
        let captures =
            Vec::from_iter(same.flat_map(|(at, it)| it.provenance.captures.get_or_init(|| captures(timeline, at))));
        if captures.is_empty() {
            return Self::default();
        }
        let mut replays = BTreeMap::new();
        each_row(
            timeline,
            process,
            |kind| kind == Call::KIND,
            |_, row, _| {
                if let Row::Call(call) = row
                    && CallKind::of(process.raw_symbol(call.name)) == CallKind::GraphLaunch
                {
                    replays.extend(call.correlation.map(|id| (id, (call.time.start, Vec::new()))));
                }
            },
        );
        let mut room = MAX_REPLAYED;
        each_row(timeline, process, is_gpu_work, |_, row, number| {
            let launched = match row {
                Row::Kernel(kernel) => Launched::Kernel(Some(process.symbol(kernel.name).short.clone())),
                Row::Memcpy(_) => Launched::Copy,
                _ => Launched::Memset,
            };
            if let Some((_, work)) = row.correlation().filter(|_| room > 0).and_then(|id| replays.get_mut(&id)) {
                room -= 1;
                work.push((row.node(), row.time().start, row.queue().map(|queue| queue.stream), number, launched));
            }
        });
        let batches = counted_ranges(timeline, process, |name| Batch::of_range(name)?.tokens);
        let (mut index, mut known) = (Self::default(), BTreeMap::new());
        for (start, mut work) in replays.into_values() {
            // Nodes are numbered as they are captured.
            work.sort_unstable();
            let is_in_order = work.iter().all(|it| it.0.is_some() || it.2 == work[0].2);
            let key = (Vec::from_iter(work.iter().map(|it| it.4.clone())), is_in_order, count_at(&batches, start));
            if known.len() < MAX_COMPARED || known.contains_key(&key) {
                let moments = known.entry(key).or_insert_with_key(|key| best_fit(&captures, &key.0, key.1, key.2));
                index.0.extend(
                    work.iter().zip(moments.iter().flatten()).filter_map(|(it, moment)| Some((it.3, (*moment)?))),
                );
            }
        }
        index
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn capture_of(&self, work: u64) -> Option<Moment> {
        self.0.get(&work).copied()
    }
}
