//! When each GPU was busy, and with what.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use cuflow_format::Interval;
use cuflow_timeline::{DenseMap, Event, Name, NameIndex, Process, ProcessIndex, Row, TimeSlice, WorkKind};
use foldhash::fast::FixedState;

use crate::budget::StepTotals;
use crate::collectives::{Collective, Identity, Traffic};
use crate::gpus::{ByGpu, GpuId, IntervalUnion, Pauses};
use crate::operations::{Operation, OperationKind, by_gpu};
use crate::steady::SteadyState;
use crate::step_bounds::StepBounds;
use crate::strings::StringTable;
use crate::waste::{Occurrence, Waste};
use crate::{Accumulator, Context, Mapper, SliceFacts};

/// The time of the view's GPU work is cut into this many bins, for plots.
pub const BINS: usize = 240;
/// The most collectives that are kept. The processes share this limit equally.
const MAX_COLLECTIVES: usize = 1 << 21;
/// No GPU runs this many kernels at once. A trace that says so must not take quadratic time.
const MAX_RUNNING: usize = 256;

pub struct Usage {
    pub gpus: ByGpu<Gpu>,
    pub bins: Bins,
    /// Only this many of each process's first collectives are kept.
    pub max_collectives: usize,
    /// For each process.
    pub pauses: Arc<[Pauses]>,
    /// For each process.
    pub steady: Arc<[SteadyState]>,
    /// The longest kernel that seems to run on after later ones of its stream have ended.
    pub covering_kernel: Option<CoveringKernel>,
    pub traffic: BTreeMap<ProcessIndex, Traffic>,
    /// Holds the names in each [`Identity`].
    pub strings: StringTable,
    step_bounds: Arc<StepBounds>,
    process: ProcessIndex,
    collectives: usize,
}

/// What the operations of a time slice do not say themselves. Each list is in their order.
#[derive(Default)]
pub struct Partial {
    /// Each collective comes with a hash, which is equal for kernels that may be parts of one collective.
    collectives: Vec<(u64, Arc<str>, Option<cuflow_timeline::Collective>)>,
    pageable_bytes: Vec<u64>,
    covering_kernel: Option<CoveringKernel>,
}

/// A stream runs its kernels in order, so this one's time is probably wrong.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CoveringKernel {
    pub duration: i64,
    pub start: i64,
    pub name: Arc<str>,
}

#[derive(Clone, Copy)]
pub struct Bins {
    pub start: i64,
    pub length: i64,
}

#[derive(Default)]
pub struct Gpu {
    pub start: i64,
    pub operations: u64,
    pub busy: IntervalUnion,
    pub compute: IntervalUnion,
    pub comm: IntervalUnion,
    pub kernels: IntervalUnion,
    kernels_and_pageable: IntervalUnion,
    kernels_and_host_copies: IntervalUnion,
    pub(crate) step_totals: StepTotals,
    /// The next start of a bin, or edge of a step.
    next_snapshot: i64,
    /// Time between operations that a pause in recording hides.
    pub paused: i64,
    /// At the start of each bin so far, how long it had computed, run any kernel, and been busy.
    totals_at_bins: Vec<[i64; 3]>,
    /// The start of the first bin that is not in `totals_at_bins` yet.
    next_bin: i64,
    pub collectives: Vec<Collective>,
    /// Collectives that may still be running. Each comes with its index in `collectives`, if it is kept, and the GPU's
    /// compute time before it.
    running: Vec<(Interval, Option<usize>, i64)>,
    /// Summed over single collectives, and over single copies. Those can overlap each other, so these totals are too
    /// high.
    exposed: Waste,
    pageable: Waste,
    pinned: Waste,
    pub pageable_bytes: u64,
    pub pageable_time: i64,
}

impl Accumulator for Usage {
    type Partial = Partial;

    fn new(context @ Context { view, step_bounds, pauses, .. }: &Context) -> Self {
        let steps = view.process_indexes().filter_map(|process| step_bounds.of_process(process));
        let span =
            Some(steps.fold(view.gpu_span(), Interval::cover)).filter(|span| span.is_timed()).unwrap_or_default();
        Self {
            gpus: ByGpu::new(),
            bins: Bins { start: span.start, length: span.duration() / BINS as i64 + 1 },
            max_collectives: MAX_COLLECTIVES / view.processes().len().max(1),
            pauses: pauses.clone(),
            steady: context.steady(),
            covering_kernel: None,
            step_bounds: step_bounds.clone(),
            process: ProcessIndex::default(),
            collectives: 0,
            traffic: BTreeMap::new(),
            strings: StringTable::default(),
        }
    }

    fn mapper(&self) -> Mapper<Partial> {
        Box::new(Partial::of)
    }

    fn begin(&mut self, index: ProcessIndex, _: &Process) {
        (self.process, self.collectives) = (index, 0);
    }

    fn merge(&mut self, partial: Partial, operations: &[Operation], _: &Process) {
        let (mut collectives, mut pageable_bytes) =
            (partial.collectives.into_iter(), partial.pageable_bytes.into_iter());
        let (pauses, steady, bins) = (&self.pauses[self.process.0], &self.steady[..], self.bins);
        self.covering_kernel = self.covering_kernel.take().max(partial.covering_kernel);
        for (id, run) in by_gpu(self.process, operations) {
            let gpu = self.gpus.entry(id).or_insert_with(|| Gpu::new(run[0].busy_until, bins));
            for operation in run {
                if operation.time.start >= gpu.next_snapshot {
                    gpu.take_snapshots(operation.time.start, bins, &steady[id.process.0]);
                }
                gpu.add(operation, pauses);
                match operation.kind {
                    OperationKind::Transfer if operation.host_copy.is_some() => {
                        gpu.kernels_and_host_copies.add(operation.time);
                        gpu.pinned.add(operation.time.duration(), Occurrence::new(id, operation.time, steady));
                    }
                    OperationKind::Transfer => {}
                    OperationKind::PageableCopy => {
                        gpu.add_pageable(id, operation, pageable_bytes.next().unwrap_or(0), steady)
                    }
                    OperationKind::Compute | OperationKind::GraphRun => {
                        gpu.add_kernel(id, operation.time, steady);
                        gpu.compute.add(operation.time);
                    }
                    OperationKind::Communication => {
                        let (kind, name, details) = collectives.next().unwrap_or_default();
                        let identity = details.map(|details| Identity::new(&details, &mut self.strings));
                        identity.into_iter().for_each(|it| self.traffic.entry(id.process).or_default().add(it));
                        self.collectives += 1;
                        gpu.add_kernel(id, operation.time, steady);
                        let collective = Collective {
                            kind,
                            name: self.strings.intern(&name),
                            identity,
                            time: operation.time,
                            exposed: 0,
                        };
                        gpu.add_collective(collective, self.collectives <= self.max_collectives);
                    }
                }
            }
        }
    }

    fn end(&mut self, _: &Process) {
        for (&id, gpu) in self.gpus.range_mut(GpuId::all_of(self.process)) {
            gpu.end_collectives(id, i64::MAX, &self.steady);
            gpu.take_snapshots(i64::MAX, self.bins, &self.steady[id.process.0]);
            if let Some(tail) = self.step_bounds.tail(id, gpu.busy.end) {
                gpu.paused += self.pauses[id.process.0].hidden(tail);
                gpu.busy.end = tail.end;
            }
        }
    }
}

impl Partial {
    fn of(facts: &SliceFacts) -> Self {
        let (mut partial, process) = (Self::default(), facts.time_slice.process());
        for (index, operation) in facts.operations.iter().enumerate() {
            if matches!(operation.kind, OperationKind::Communication | OperationKind::PageableCopy) {
                let event = facts.time_slice.work_event(index);
                match event.row {
                    Row::Memcpy(copy) => partial.pageable_bytes.push(copy.bytes),
                    Row::Kernel(kernel) => {
                        let name = process.symbol(kernel.name);
                        partial.collectives.push((
                            collective_kind(name, &event),
                            name.short.clone(),
                            event.collective(),
                        ));
                    }
                    _ => {}
                }
            }
        }
        partial.covering_kernel = covering_kernel(facts.time_slice);
        partial
    }
}

/// Equal for kernels that may be parts of one collective.
pub(crate) fn collective_kind(name: &Name, event: &Event) -> u64 {
    FixedState::default().hash_one((&name.short, event.collective_group()))
}

fn covering_kernel(time_slice: &TimeSlice) -> Option<CoveringKernel> {
    /// Kernels may overlap a little on purpose, and clocks are not exact.
    const MARGIN: i64 = 1_000_000;
    let (mut latest, mut found) = (DenseMap::default(), None);
    // The branches of a graph run side by side, whatever stream they are shown on.
    for work in time_slice.work().iter().filter(|work| !work.is_node) {
        let WorkKind::Kernel(name) = work.kind else { continue };
        let (time, earlier) = latest.entry_of_repeated((work.device, work.stream), || (work.time, name));
        if work.time.end > time.end {
            (*time, *earlier) = (work.time, name);
        } else if work.time.end + MARGIN < time.end {
            found = found.max(Some((time.duration(), time.start, *earlier)));
        }
    }
    let name = |name: NameIndex| time_slice.process().symbol(time_slice.kernel_names()[name.index()]).short.clone();
    found.map(|(duration, start, index)| CoveringKernel { duration, start, name: name(index) })
}

impl Usage {
    /// The recorded time of all GPUs together.
    pub fn recorded(&self) -> i64 {
        self.gpus.values().map(Gpu::recorded).fold(0, i64::saturating_add)
    }
}

impl Bins {
    pub fn time(self, bin: usize) -> Interval {
        let start = self.start + bin as i64 * self.length;
        Interval::new(start, start + self.length)
    }
}

impl Gpu {
    fn new(start: i64, bins: Bins) -> Self {
        Self { start, busy: IntervalUnion { total: 0, end: start }, next_bin: bins.start, ..Self::default() }
    }

    /// Call it before adding an operation that starts `now`.
    #[cold]
    fn take_snapshots(&mut self, now: i64, bins: Bins, steady: &SteadyState) {
        while self.next_bin <= now && self.totals_at_bins.len() <= BINS {
            self.totals_at_bins.push([self.compute, self.kernels, self.busy].map(|union| union.before(self.next_bin)));
            self.next_bin = if self.totals_at_bins.len() > BINS { i64::MAX } else { self.next_bin + bins.length };
        }
        let unions = self.unions();
        self.next_snapshot = self.step_totals.pass_edges(now, steady, unions).min(self.next_bin);
    }

    /// In the order of [`crate::budget::Levels`].
    pub(crate) fn unions(&self) -> [IntervalUnion; 5] {
        [self.compute, self.kernels, self.kernels_and_pageable, self.kernels_and_host_copies, self.busy]
    }

    /// For each bin, the time in which it computed, ran any kernel, and was busy.
    pub fn levels(&self) -> [Vec<i64>; 3] {
        [0, 1, 2].map(|level| self.totals_at_bins.windows(2).map(|pair| pair[1][level] - pair[0][level]).collect())
    }

    #[inline]
    fn add(&mut self, operation: &Operation, pauses: &Pauses) {
        if operation.busy_until < operation.time.start {
            self.paused += pauses.hidden(operation.gap());
        }
        let added = operation.added_busy_time();
        (self.operations, self.busy) =
            (self.operations + 1, IntervalUnion { total: self.busy.total + added.duration(), end: added.end });
    }

    #[inline]
    fn add_kernel(&mut self, id: GpuId, time: Interval, steady: &[SteadyState]) {
        if !self.running.is_empty() {
            self.end_collectives(id, time.start, steady);
        }
        self.kernels_and_pageable.add(time);
        self.kernels_and_host_copies.add(time);
        self.kernels.add(time);
    }

    fn add_collective(&mut self, collective: Collective, is_kept: bool) {
        let time = collective.time;
        self.comm.add(time);
        if self.running.len() < MAX_RUNNING {
            self.running.push((time, is_kept.then_some(self.collectives.len()), self.compute.before(time.start)));
        }
        self.collectives.extend(is_kept.then_some(collective));
    }

    fn add_pageable(
        &mut self,
        id: GpuId,
        &Operation { time, launch, .. }: &Operation,
        bytes: u64,
        steady: &[SteadyState],
    ) {
        self.kernels_and_pageable.add(time);
        self.kernels_and_host_copies.add(time);
        self.pageable_bytes = self.pageable_bytes.saturating_add(bytes);
        self.pageable_time = self.pageable_time.saturating_add(time.duration());
        let start = launch.map_or(time.start, |launch| launch.start.min(time.start));
        self.pageable.add(time.duration(), Occurrence::new(id, Interval::new(start, time.end), steady));
    }

    /// Call it before adding a kernel that starts `now`.
    #[inline]
    fn end_collectives(&mut self, gpu: GpuId, now: i64, steady: &[SteadyState]) {
        for (time, index, before) in self.running.extract_if(.., |(time, ..)| time.end <= now) {
            let exposed = time.duration() - (self.compute.before(time.end) - before);
            self.exposed.add(exposed, Occurrence::new(gpu, time, steady));
            index.into_iter().for_each(|index| self.collectives[index].exposed = exposed);
        }
    }

    pub fn time(&self) -> Interval {
        Interval::new(self.start, self.busy.end)
    }

    pub fn span(&self) -> i64 {
        self.busy.end - self.start
    }

    pub fn recorded(&self) -> i64 {
        self.span() - self.paused
    }

    pub fn idle(&self) -> i64 {
        self.recorded() - self.busy.total
    }

    /// How long the GPU computed and communicated at once.
    pub fn overlap(&self) -> i64 {
        self.compute.total - (self.kernels.total - self.comm.total)
    }

    /// How long the GPU communicated without computing.
    pub fn exposed_comm(&self) -> Waste {
        Waste { time: self.kernels.total - self.compute.total, ..self.exposed }
    }

    /// How long the GPU ran a pageable copy and no kernel.
    pub fn exposed_pageable(&self) -> Waste {
        Waste { time: self.kernels_and_pageable.total - self.kernels.total, ..self.pageable }
    }

    /// When it made another copy to or from the host, and ran neither a kernel nor a pageable copy.
    pub fn exposed_pinned(&self) -> Waste {
        Waste { time: self.kernels_and_host_copies.total - self.kernels_and_pageable.total, ..self.pinned }
    }
}
