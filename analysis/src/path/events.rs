//! The calls and GPU work of one process in one stretch.

use std::ops::Range;

use cuflow_format::{Correlation, Dependency, DependencyKind, Direction, Interval, Memory, NoteKind, Symbol};
use cuflow_meaning::{CallKind, Name, SMALL_COPY_BYTES, dependency_kind, frees_and_waits, polls};
use cuflow_timeline::{Collective, Event, Plan, Process, ProcessIndex, Row, SlicePlan, TimeSlice, View};

use super::cold_caches::Saving;
use super::graph::{Lane, NodeId};
use super::label::{Labels, Place, What};
use super::places::Places;
use super::stretches::StretchPart;
use super::{hidden_waits, mpi};
use crate::gpus::Pauses;
pub use crate::idle::blame::STALL;
use crate::operations::{HostCopy, Operation, OperationKind, Operations};
use crate::strings::StringId;
use crate::usage::collective_kind;

const SMALL_MEMSET_BYTES: u64 = 4096;

/// A call of CUDA that is inside no other, one of MPI, or a wait for a data loader's workers.
pub struct Call {
    pub time: Interval,
    pub thread: i64,
    pub name: StringId,
    pub kind: CallKind,
    pub id: Option<Correlation>,
    /// How it orders work. Only `kind` is set if the trace does not say what the call named.
    pub order: Option<Box<Dependency>>,
    pub mpi: Option<Box<mpi::Ties>>,
    /// It gives memory back, which waits for the whole GPU.
    pub is_free: bool,
    pub is_poll: bool,
    /// It stands for a pause that looks like a wait, and may have been host code.
    pub is_guessed: bool,
    /// In [`Events::launched`].
    pub work: Range<usize>,
    /// This and the rest are set as it is added to the graph. Its end is the node after its start.
    pub node: Option<NodeId>,
    pub place: Place,
    pub label: Option<What>,
    /// Its thread marks no steps, and runs beside the one that launches most.
    pub is_aside: bool,
    /// How long the profiler held it up.
    pub in_profiler: i64,
    pub cold: Saving<f32>,
}

pub struct Work {
    pub time: Interval,
    pub device: u32,
    pub stream: u32,
    pub what: What,
    pub kind: OperationKind,
    pub call: Option<usize>,
    pub id: Option<Correlation>,
    /// When it was launched, or else the latest that this can have been.
    pub issued: i64,
    /// Of a graph.
    pub graph_node: Option<u64>,
    pub copy: Option<Copy>,
    /// A graph runs it apart from its kernels. It turns larger memsets, and copies within the GPU, into kernels.
    pub is_small_memset: bool,
    /// With a hash that is equal for kernels that may be parts of one collective.
    pub collective: Option<Box<(u64, Option<Collective>)>>,
    /// Its end is the node after it.
    pub node: NodeId,
}

impl Work {
    pub fn is_upload(&self) -> bool {
        self.copy.is_some_and(|copy| copy.direction == HostCopy::Upload)
    }
}

#[derive(Clone, Copy)]
pub struct Copy {
    pub direction: HostCopy,
    pub bytes: u64,
    pub is_pageable: bool,
}

impl Copy {
    pub fn is_large(self) -> bool {
        self.bytes > SMALL_COPY_BYTES
    }
}

pub struct Events<'t> {
    pub process: &'t Process,
    pub index: ProcessIndex,
    /// Both are in order of start.
    pub calls: Vec<Call>,
    pub work: Vec<Work>,
    /// Positions in `work`, call by call.
    pub launched: Vec<usize>,
    /// Positions in `work`, for each device and stream.
    pub streams: Vec<Vec<usize>>,
    pub places: Places,
    pub pauses: &'t Pauses,
    /// When each thread's last phase, operator or frame ended, or else the selection did.
    pub thread_ends: foldhash::HashMap<i64, i64>,
    /// cuflow recorded it through CUPTI, whose cost is known.
    pub has_known_cost: bool,
}

/// A process's part of a stretch, as far as it can be read beside the others.
pub struct Opened<'t, 'v> {
    pub part: &'v StretchPart,
    narrow: &'v View<'t>,
    plan: Plan<'v>,
    first: Option<TimeSlice<'v>>,
}

impl<'t, 'v> Opened<'t, 'v> {
    /// `narrow` holds what the part launched.
    pub fn new((part, narrow): &'v (&StretchPart, View<'t>)) -> Self {
        let plan = narrow.plan(&|_| {});
        Self { part, narrow, first: plan.time_slices.first().map(SlicePlan::load), plan }
    }
}

/// What a call's name says of it.
#[derive(Clone, Copy)]
struct Function {
    name: StringId,
    kind: CallKind,
    order: Option<DependencyKind>,
    is_free: bool,
    is_poll: bool,
}

/// What is needed only while reading.
#[derive(Default)]
struct Reader {
    kernels: foldhash::HashMap<(Option<Symbol>, u32), u32>,
    functions: foldhash::HashMap<Symbol, Function>,
    /// For each of the work, its launch's thread and start.
    launches: Vec<Option<(i64, i64)>>,
    mpi: mpi::Reader,
}

impl<'t> Events<'t> {
    pub fn read(
        view: &View<'t>,
        opened: Opened<'t, '_>,
        pauses: &'t Pauses,
        labels: &mut Labels,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Self {
        let Opened { part, narrow, plan, first } = opened;
        let process = narrow.processes().next().expect("it is a view of one process");
        let mut events = Self {
            process,
            index: part.process,
            calls: Vec::new(),
            work: Vec::new(),
            launched: Vec::new(),
            streams: Vec::new(),
            places: Places::default(),
            pauses,
            thread_ends: Default::default(),
            has_known_cost: process.is_recorded() && process.notes.iter().any(|note| note.kind == NoteKind::Attached),
        };
        let (mut reader, selected_end) = (Reader::default(), view.span_of(part.process).end);
        let mut add = |time_slice: TimeSlice| {
            let operations = Operations::of(&time_slice).with_gaps(&Default::default());
            events.places.begin_time_slice();
            for event in time_slice.events() {
                if let Some(operation) = operations.get(event.index.index()) {
                    events.add_work(&event, operation, &mut reader, labels);
                } else if let Row::Call(call) = event.row {
                    events.add_call(event.time(), call, &mut reader, labels);
                } else {
                    reader.mpi.add(&event, labels);
                    if events.places.add(process, &event, labels) {
                        let end = events.thread_ends.entry(event.row.thread().unwrap_or_default()).or_insert(i64::MIN);
                        *end = event.time().end.min(selected_end).max(*end);
                    }
                }
            }
            progress(time_slice.event_count() as u64);
        };
        // A short trace is one stretch, which leaves the other threads nothing else to do.
        let (mut loaded, mut later) = (first, plan.time_slices.iter().skip(1));
        while let Some(time_slice) = loaded {
            loaded = rayon::join(|| add(time_slice), || later.next().map(SlicePlan::load)).1;
        }
        events.places.finish();
        events.add_dependencies(narrow, part.host, labels);
        reader.mpi.finish(&mut events.calls, part.host);
        events.date_earlier_work(&reader.launches);
        hidden_waits::add(&mut events, labels);
        events.link(&reader.launches);
        events
    }

    pub fn lane(&self, work: Option<&Work>) -> Lane {
        Lane { process: self.index, stream: work.map(|work| (work.device, work.stream)) }
    }

    pub fn work_of(&self, call: &Call) -> impl Iterator<Item = &Work> {
        self.launched[call.work.clone()].iter().map(|&position| &self.work[position])
    }

    /// How much of a stream's work was launched before `time`.
    pub fn given(&self, stream: &[usize], time: i64) -> usize {
        stream.partition_point(|&work| self.work[work].issued < time)
    }

    /// The last of a stream's work that `is_earlier` holds for.
    pub fn last_of(&self, stream: &[usize], is_earlier: impl Fn(&Work) -> bool) -> Option<usize> {
        stream[..stream.partition_point(|&at| is_earlier(&self.work[at]))].last().copied()
    }

    /// The copy that a call does not return without.
    pub fn blocking_copy(&self, call: &Call) -> Option<(usize, Copy)> {
        let &position = self.launched[call.work.clone()].last().filter(|_| call.kind.is_copy())?;
        let work = &self.work[position];
        let copy = work.copy.filter(|_| work.time.start <= call.time.end)?;
        // A small upload from pageable memory goes into the command queue, and the call returns.
        let is_queued = copy.is_pageable && copy.direction == HostCopy::Upload && !copy.is_large();
        let is_blocking = call.kind == CallKind::BlockingCopy;
        (if is_queued { is_blocking && work.time.end <= call.time.end } else { is_blocking || copy.is_pageable })
            .then_some((position, copy))
    }

    fn add_call(&mut self, time: Interval, row: &cuflow_format::Call, reader: &mut Reader, labels: &mut Labels) {
        let Function { name, kind, order, is_free, is_poll } = *reader.functions.entry(row.name).or_insert_with(|| {
            let name = &self.process.symbol(row.name).full;
            Function {
                name: labels.strings.intern(name),
                kind: CallKind::of(name),
                order: dependency_kind(name),
                is_free: frees_and_waits(name),
                is_poll: polls(name),
            }
        });
        let order = order.map(|kind| Box::new(Dependency { kind, ..Dependency::default() }));
        let id = row.correlation;
        self.calls.push(Call { kind, id, order, is_free, is_poll, ..Call::new(time, row.thread, name) });
    }

    fn add_work(&mut self, event: &Event, operation: &Operation, reader: &mut Reader, labels: &mut Labels) {
        let (queue, process) = (event.row.queue().unwrap_or_default(), self.process);
        let mut kernel = |symbol: Option<Symbol>, graph| {
            What::Kernel(*reader.kernels.entry((symbol, graph)).or_insert_with(|| {
                let name = symbol.map_or_else(|| Name::of_graph(graph), |symbol| process.symbol(symbol).clone());
                labels.kernels.push((name, symbol.map_or("", |symbol| process.raw_symbol(symbol)).into()));
                labels.kernels.len() as u32 - 1
            }))
        };
        let (mut copy, mut collective) = (None, None);
        let what = match event.row {
            Row::Kernel(row) => {
                if operation.kind == OperationKind::Communication {
                    collective = Some((collective_kind(process.symbol(row.name), event), event.collective()).into());
                }
                kernel(Some(row.name), 0)
            }
            Row::Memcpy(row) => {
                let is_pageable = [row.source, row.destination].contains(&Memory::Pageable);
                copy = operation.host_copy.map(|direction| Copy { direction, bytes: row.bytes, is_pageable });
                let name = match (row.direction, is_pageable) {
                    (Direction::Unknown, _) => "Memcpy".into(),
                    (direction, false) => format!("Memcpy {}", direction.name()),
                    (direction, true) => format!("Memcpy {} (pageable)", direction.name()),
                };
                What::Copy { name: labels.strings.intern(&name), is_large: copy.is_some_and(Copy::is_large) }
            }
            Row::Memset(_) => What::Copy { name: labels.strings.intern("Memset"), is_large: false },
            _ => kernel(None, queue.graph),
        };
        reader.launches.push(operation.launch.map(|launch| (launch.thread, launch.start)));
        self.work.push(Work {
            time: operation.time,
            device: queue.device,
            stream: queue.stream,
            what,
            kind: operation.kind,
            call: None,
            id: event.row.correlation(),
            issued: operation.launch.map_or(operation.time.start, |launch| launch.start),
            graph_node: event.row.node(),
            copy,
            is_small_memset: matches!(event.row, Row::Memset(row) if row.bytes <= SMALL_MEMSET_BYTES),
            collective,
            node: 0,
        });
    }

    fn add_dependencies(&mut self, view: &View, host: Interval, labels: &mut Labels) {
        let mut rows = Vec::new();
        view.rows_near(self.process, host, |row: &Dependency, time| rows.push(Dependency { time, ..*row }));
        rows.sort_by_key(|row| row.time.start);
        // Ids are not compared alone, since those of a profiler's later cycles have been renumbered.
        for call in &mut self.calls {
            let Some(order) = &mut call.order else { continue };
            let near = rows[rows.partition_point(|row| row.time.start < call.time.start - 1000)..].iter();
            let near = near.take_while(|row| row.time.start <= call.time.end + 1000).take(64);
            let fits = near.filter(|row| row.kind == order.kind && [0, call.thread].contains(&row.thread));
            let by_id = fits.clone().find(|row| row.correlation == call.id);
            if let Some(row) = by_id.or_else(|| fits.clone().find(|row| row.time.overlaps(call.time))) {
                let calls_ago = row.correlation.zip(row.recorded_by).map(|(own, record)| own.0.wrapping_sub(record.0));
                let recorded_by = call.id.zip(calls_ago).map(|(id, ago)| Correlation(id.0.wrapping_sub(ago)));
                **order = Dependency { recorded_by, ..*row };
            }
        }
        let name = labels.strings.intern("getting a batch");
        for row in rows.iter().filter(|row| row.kind == DependencyKind::Batch) {
            let time = Interval::new(row.time.end.saturating_sub_unsigned(row.waited_ns).max(0), row.time.end);
            if (host.start..host.end).contains(&time.start) {
                self.calls.push(Call { order: Some(Box::new(*row)), ..Call::new(time, row.thread, name) });
            }
        }
    }

    /// A profiler that starts late has the work that was queued, but not its launches. That work runs with no break.
    fn date_earlier_work(&mut self, launches: &[Option<(i64, i64)>]) {
        let Some((start, first)) = self.calls.iter().find_map(|call| Some((call.time.start, call.id?))) else { return };
        let (all, mut busy_until) = (self.work.iter_mut().zip(launches), start);
        for (work, _) in all.filter(|(work, launch)| launch.is_none() && work.id.is_some_and(|id| id < first)) {
            if work.time.start.saturating_sub(busy_until) > STALL {
                break;
            }
            (work.issued, busy_until) = (work.issued.min(start.saturating_sub(1)), busy_until.max(work.time.end));
        }
    }

    /// Drops the calls that are inside others, and ties work to calls and to streams.
    fn link(&mut self, launches: &[Option<(i64, i64)>]) {
        self.calls.sort_by_key(|call| (call.time.start, std::cmp::Reverse(call.time.end)));
        let (mut last, mut outermost, mut kept) = (foldhash::HashMap::default(), foldhash::HashMap::default(), 0);
        outermost.reserve(self.calls.len());
        self.calls.retain(|call| {
            let (end, index) = last.entry(call.thread).or_insert((i64::MIN, 0));
            let is_outermost = call.time.start >= *end || call.time.end > *end;
            if is_outermost {
                (*end, *index) = (call.time.end, kept);
                kept += 1;
            }
            outermost.insert((call.thread, call.time.start), *index);
            is_outermost
        });
        let mut streams = cuflow_timeline::DenseMap::default();
        for (position, (work, launch)) in self.work.iter_mut().zip(launches).enumerate() {
            work.call = launch.and_then(|launch| outermost.get(&launch).copied());
            streams.entry((work.device, work.stream), Vec::new).push(position);
        }
        self.streams = streams.into_entries().into_iter().map(|(_, work)| work).collect();
        for stream in &self.streams {
            stream.iter().rfold(i64::MAX, |later, &position| {
                self.work[position].issued = self.work[position].issued.min(later);
                self.work[position].issued
            });
        }
        self.launched = (0..self.work.len()).filter(|&position| self.work[position].call.is_some()).collect();
        self.launched.sort_by_key(|&position| self.work[position].call);
        for (at, call) in self.launched.iter().enumerate().filter_map(|(at, &it)| Some((at, self.work[it].call?))) {
            let own = &mut self.calls[call].work;
            *own = if own.start == own.end { at..at + 1 } else { own.start..at + 1 };
        }
    }
}

impl Call {
    pub fn new(time: Interval, thread: i64, name: StringId) -> Self {
        let (id, order, mpi, is_free, is_poll, work, node, place, label, in_profiler, cold) = Default::default();
        Self {
            time,
            thread,
            name,
            kind: CallKind::Other,
            id,
            order,
            mpi,
            is_free,
            is_poll,
            is_guessed: false,
            is_aside: false,
            work,
            node,
            place,
            label,
            in_profiler,
            cold,
        }
    }

    pub fn is_batch(&self) -> bool {
        self.order.as_ref().is_some_and(|order| order.kind == DependencyKind::Batch)
    }
}
