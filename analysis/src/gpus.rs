//! What the accumulators share about a GPU: its identity, its busy time, and the pauses in its recording.

use std::collections::BTreeMap;

use cuflow_format::{Interval, NoteKind};
use cuflow_timeline::{Process, ProcessIndex, View};

/// A device, as one process sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuId {
    pub process: ProcessIndex,
    pub device: u32,
}

impl GpuId {
    pub fn all_of(process: ProcessIndex) -> std::ops::RangeInclusive<Self> {
        Self { process, device: 0 }..=Self { process, device: u32::MAX }
    }
}

pub type ByGpu<T> = BTreeMap<GpuId, T>;

/// The processes of a view, with their labels for tables.
pub struct Processes<'v> {
    processes: Vec<&'v Process>,
    /// How many processes each rank of each run has.
    per_rank: foldhash::HashMap<(Option<u32>, Option<usize>), usize>,
    has_several_hosts: bool,
}

impl<'v> Processes<'v> {
    pub fn of(view: &View<'v>) -> Self {
        let (processes, mut per_rank) = (Vec::from_iter(view.processes()), foldhash::HashMap::default());
        processes.iter().for_each(|process| *per_rank.entry((process.rank, process.run)).or_default() += 1);
        let has_several_hosts = processes.windows(2).any(|pair| pair[0].host != pair[1].host);
        Self { processes, per_rank, has_several_hosts }
    }

    pub fn get(&self, index: ProcessIndex) -> &'v Process {
        self.processes[index.0]
    }

    /// Such as `rank 3` or `pid 4037 on node7`.
    pub fn label(&self, index: ProcessIndex) -> String {
        let process = self.get(index);
        let has_twin = || self.per_rank[&(process.rank, process.run)] > 1;
        let is_afar = !process.host.is_empty() && self.has_several_hosts;
        let host = if is_afar { format!(" on {}", process.host) } else { String::new() };
        let host = process.run_suffix() + &host;
        match process.rank {
            Some(rank) if has_twin() => format!("rank {rank}, pid {}{host}", process.pid),
            Some(rank) => format!("rank {rank}{host}"),
            None => format!("pid {}{host}", process.pid),
        }
    }

    /// The label of a process. None if the view has only one, which then needs no label.
    pub fn label_if_several(&self, index: ProcessIndex) -> Option<String> {
        (self.processes.len() > 1).then(|| self.label(index))
    }

    /// Such as `GPU 0`, or `rank 3, GPU 0` if there are several processes.
    pub fn gpu_label(&self, GpuId { process, device }: GpuId) -> String {
        if self.processes.len() > 1 {
            format!("{}, GPU {device}", self.label(process))
        } else {
            format!("GPU {device}")
        }
    }
}

/// The union of intervals that come in order of start.
#[derive(Clone, Copy, Default)]
pub struct IntervalUnion {
    pub total: i64,
    /// The latest end.
    pub end: i64,
}

impl IntervalUnion {
    /// Returns the part that is new, which may have no length.
    #[inline]
    pub fn add(&mut self, time: Interval) -> Interval {
        let new = Interval::new(time.start.max(self.end), time.end.max(self.end));
        (self.total, self.end) = (self.total + new.duration(), new.end);
        new
    }

    /// How much of the union lies before `moment`. No interval may start later than `moment`.
    pub fn before(&self, moment: i64) -> i64 {
        (self.total - (self.end - moment).max(0)).max(0)
    }
}

/// The stretches in which a process was not recorded on purpose, or was being inspected: in order, and without
/// overlaps.
#[derive(Default)]
pub struct Pauses {
    times: Vec<Interval>,
    /// Both are in order.
    inspection_starts: Vec<i64>,
    cycle_ends: Vec<i64>,
}

impl Pauses {
    pub fn of(process: &Process) -> Self {
        let gaps = process.notes.iter().filter(|note| note.kind == NoteKind::Gap);
        let mut times: Vec<_> = gaps.filter_map(|note| process.time_of(note)).collect();
        times.extend(process.inspections().map(|(time, _)| time));
        times.sort_unstable_by_key(|time| time.start);
        let mut union = IntervalUnion::default();
        let times = times.into_iter().map(|time| union.add(time)).filter(|new| new.duration() > 0).collect();
        let mut inspection_starts = Vec::from_iter(process.inspections().map(|(time, _)| time.start));
        inspection_starts.sort_unstable();
        Self { times, inspection_starts, cycle_ends: process.cycle_ends().collect() }
    }

    pub fn is_inspection(&self, pause: Interval) -> bool {
        self.inspection_starts.binary_search(&pause.start).is_ok()
    }

    /// How much of `time` the pauses cover.
    #[inline]
    pub fn within(&self, time: Interval) -> i64 {
        self.overlapping(time).map(|pause| overlap(pause, time)).sum()
    }

    /// How much of a gap between operations is not known to be idle. Work that was launched in a pause is unseen and
    /// can run long after it, so a pause lasts until the next operation. A profiler's cycle counts from its first
    /// operation to its last, as it does when read alone.
    #[inline(always)]
    pub fn hidden(&self, gap: Interval) -> i64 {
        if self.times.is_empty() && self.cycle_ends.is_empty() { 0 } else { self.search_hidden(gap) }
    }

    fn search_hidden(&self, gap: Interval) -> i64 {
        if self.ends_a_cycle(gap) {
            return gap.duration();
        }
        self.overlapping(gap).last().map_or(0, |last| self.within(gap) + (gap.end - last.end).max(0))
    }

    /// Like [`Pauses::hidden`], but the time between profiler cycles is hidden only where it is a pause, because a step
    /// counts from its own start to its own end.
    #[inline]
    pub fn hidden_from_steps(&self, gap: Interval) -> i64 {
        if !self.cycle_ends.is_empty() && self.ends_a_cycle(gap) { self.within(gap) } else { self.hidden(gap) }
    }

    #[inline]
    fn ends_a_cycle(&self, gap: Interval) -> bool {
        self.cycle_ends.get(self.cycle_ends.partition_point(|&end| end < gap.start)).is_some_and(|&end| end < gap.end)
    }

    /// Whether `time` may hold a stall in which CUPTI was attached or detached.
    #[inline]
    pub fn overlaps(&self, time: Interval) -> bool {
        self.overlapping(time).next().is_some()
    }

    #[inline]
    pub fn overlapping(&self, time: Interval) -> impl Iterator<Item = Interval> {
        let later = &self.times[self.times.partition_point(|pause| pause.end <= time.start)..];
        later.iter().copied().take_while(move |pause| pause.start < time.end)
    }
}

/// How long two intervals overlap.
#[inline]
pub fn overlap(a: Interval, b: Interval) -> i64 {
    a.clip(b).duration().max(0)
}
