//! Why each GPU was idle.
//!
//! A gap between operations ends because some thread launched the next one. So the gap is charged, moment by moment,
//! to what that thread was doing until then.

mod activity;
pub mod blame;
mod blamed_sites;
mod code;
mod lines;
mod map;
mod runs;
mod sites;
pub mod stalls;
mod waits;

use cuflow_format::Interval;
use cuflow_timeline::{Launch, Process, ProcessIndex};

use self::activity::{IdleGap, TimedActivity};
use self::blame::{Blame, Gap};
pub use self::blamed_sites::{BlamedSite, Waits, blamed_sites, blamed_sites_within};
use self::code::Launcher;
use self::lines::LineBlame;
use self::map::{HostEvent, LastLaunch, Partial, Settings};
use self::sites::LineId;
use self::waits::Wait;
use crate::gpus::{ByGpu, GpuId};
use crate::host::History;
pub use crate::host::{Activity, Cause};
use crate::operations::{HostCopy, Operation, OperationKind, by_gpu};
use crate::waste::Occurrence;
use crate::{Accumulator, Context, Mapper};

/// Past this many pairs of phase and activity, new ones are summed by cause alone.
const MAX_ACTIVITIES: usize = 100_000;

#[derive(Default)]
pub struct Idle {
    pub gpus: ByGpu<Gpu>,
    /// Over all GPUs. Their names are in [`crate::Facts::strings`].
    pub activities: foldhash::HashMap<Activity, i64>,
    pub blame: Blame,
    pub by_line: LineBlame,
    settings: Settings,
    /// For each process, its time after warm-up. Empty if that does not matter.
    steady_times: Vec<Interval>,
    process: ProcessIndex,
    /// The history of each thread of the current process, back to the start of the oldest gap that is still open.
    threads: foldhash::HashMap<i64, History<Activity>>,
}

#[derive(Default)]
pub struct Gpu {
    /// In the order of [`Cause::ALL`].
    pub by_cause: [i64; Cause::ALL.len()],
    busy_until: i64,
    last_launch: Option<LastLaunch>,
}

impl Accumulator for Idle {
    type Partial = Partial;

    const READS_HOST: bool = true;

    fn new(context: &Context) -> Self {
        let mut idle = Self { steady_times: context.view.steady_times(), ..Self::within(context, None) };
        (idle.blame.judged, idle.settings.judged) = (context.steady(), context.steady());
        idle
    }

    fn mapper(&self) -> Mapper<Partial> {
        let settings = self.settings.clone();
        Box::new(move |facts| settings.map(facts))
    }

    fn begin(&mut self, index: ProcessIndex, _: &Process) {
        self.process = index;
        self.threads.clear();
        self.blame.begin_process(self.steady_times.get(index.0).copied().unwrap_or_default());
    }

    fn merge(&mut self, mut partial: Partial, operations: &[Operation], process: &Process) {
        self.add_sums(&mut partial, operations);
        for (thread, history) in std::mem::take(&mut partial.histories) {
            self.threads.entry(thread).or_default().append(history);
        }
        let frames = Vec::from_iter(partial.frames.iter().map(|frame| self.by_line.sites.id(frame)));
        let mut host_events = partial.host_events.iter().peekable();
        let (mut runs, mut inherited_gaps) = (partial.runs.iter().peekable(), partial.inherited_gaps.iter().peekable());
        let (mut next, mut gaps_end) = (0, 0);
        while let Some((index, operation)) = Some(next).zip(operations.get(next)) {
            next += 1;
            while let Some((_, event)) = host_events.next_if(|(before, _)| *before <= index) {
                self.add_host_event(process, event, &frames);
            }
            let id = GpuId { process: self.process, device: operation.device };
            if let Some((_, idle_gap, caller)) = inherited_gaps.next_if(|(at, ..)| *at == index) {
                self.add_unexplained(id, idle_gap, *caller, Some(operation));
            } else if let Some(run) = runs.next_if(|run| run.operations.start == index)
                && self.by_line.code.is_empty()
                && self.blame.add_run(id, run)
            {
                (next, gaps_end) = (run.operations.end, run.gaps_end);
            } else {
                let gaps_before = gaps_end;
                let breakdown = partial.next_breakdown(&mut gaps_end, index);
                let caller = partial.gaps[gaps_before..gaps_end].first().and_then(|gap| gap.caller);
                self.charge(
                    id,
                    operation.gap(),
                    operation.launch,
                    caller,
                    Some(operation),
                    &mut partial.breakdown[breakdown],
                );
            }
        }
        host_events.for_each(|(_, event)| self.add_host_event(process, event, &frames));
        partial.last_start.into_iter().for_each(|now| self.forget(now));
    }

    /// No selected launch ends the last gap of a step. It goes to the thread that launched last.
    fn end(&mut self, _: &Process) {
        let own = self.gpus.range(GpuId::all_of(self.process));
        let tails = own
            .filter_map(|(&id, gpu)| Some((id, self.settings.step_bounds.tail(id, gpu.busy_until)?, gpu.last_launch)));
        for (id, gap, last) in Vec::from_iter(tails) {
            let launch = last.map(|last| Launch { start: gap.end, end: gap.end, ..last.launch });
            let phase_thread = last.and_then(|last| last.phase_thread);
            let idle_gap = IdleGap { gap, part: self.settings.part_of(gap), launch, phase_thread };
            self.add_unexplained(id, &idle_gap, last.and_then(|last| last.caller), None);
        }
        self.blame.end_process();
        self.by_line.end_process();
    }
}

impl Idle {
    /// Counts only the idle time within `focus`, and calls none of it warm-up.
    fn within(context: &Context, focus: Option<Interval>) -> Self {
        let settings = Settings {
            focus,
            step_bounds: context.step_bounds.clone(),
            pauses: context.pauses.clone(),
            judged: Default::default(),
        };
        Self { settings, ..Self::default() }
    }

    fn add_sums(&mut self, partial: &mut Partial, operations: &[Operation]) {
        for (id, run) in by_gpu(self.process, operations) {
            self.gpus.entry(id).or_default().busy_until = run[run.len() - 1].added_busy_time().end;
        }
        for (&id, gpu) in self.gpus.range_mut(GpuId::all_of(self.process)) {
            let more = partial.by_cause.get(&id.device).into_iter().flatten();
            gpu.by_cause.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
            gpu.last_launch = partial.last_launches.get(&id.device).copied().unwrap_or(gpu.last_launch);
        }
        self.add_activities(&mut partial.activities);
        if self.activities.len() >= MAX_ACTIVITIES {
            let unknown = partial.breakdown.iter_mut().filter(|(activity, _)| !self.activities.contains_key(activity));
            unknown.for_each(|(activity, _)| *activity = Activity::bare(activity.cause()));
        }
    }

    fn add_activities(&mut self, breakdown: &mut [TimedActivity]) {
        for (activity, length) in breakdown {
            if self.activities.len() >= MAX_ACTIVITIES && !self.activities.contains_key(activity) {
                *activity = Activity::bare(activity.cause());
            }
            let sum = self.activities.entry(*activity).or_default();
            *sum = sum.saturating_add(*length);
        }
    }

    fn add_host_event(&mut self, process: &Process, event: &HostEvent, frames: &[Option<LineId>]) {
        let LineBlame { code, sites, .. } = &mut self.by_line;
        match *event {
            HostEvent::Wait { thread, moment, wait } => {
                self.blame.waits.add(thread, Wait { site: code.frame_at(thread, moment), ..wait });
            }
            HostEvent::Sample(time, sample) => code.add_sample(sites, process, time, &sample),
            HostEvent::Frame { thread, time, frame } => {
                frames[frame].into_iter().for_each(|line| code.add_frame(sites, thread, time, line));
            }
        }
    }

    /// Explains and charges a gap that reaches beyond one time slice.
    fn add_unexplained(&mut self, id: GpuId, idle_gap: &IdleGap, caller: Option<i64>, next: Option<&Operation>) {
        let mut breakdown = Vec::new();
        if idle_gap.part.duration() > 0 {
            idle_gap.explain(&mut self.threads, &self.settings.pauses[id.process.0], &mut breakdown);
        }
        let by_cause = &mut self.gpus.entry(id).or_default().by_cause;
        breakdown.iter().for_each(|(activity, length)| by_cause[activity.cause() as usize] += length);
        self.add_activities(&mut breakdown);
        self.charge(id, idle_gap.gap, idle_gap.launch, caller, next, &mut breakdown);
    }

    /// Call it for every operation, even one with no gap.
    #[inline(always)]
    fn charge(
        &mut self,
        id: GpuId,
        gap: Interval,
        launch: Option<Launch>,
        caller: Option<i64>,
        next: Option<&Operation>,
        breakdown: &mut [TimedActivity],
    ) {
        let has_code = !self.by_line.code.is_empty();
        let is_pageable = next.is_some_and(|next| next.kind == OperationKind::PageableCopy);
        if has_code {
            self.by_line.charge_copies(gap.end);
            if let Some(launch) = launch.filter(|_| is_pageable) {
                let time = Interval::new(launch.start, launch.end);
                let is_steady = Occurrence::new(id, time, &self.blame.judged).is_steady;
                self.by_line.add_copy(time, Launcher { thread: launch.thread, caller }, is_steady);
            }
        }
        let busy_after = next.map_or(0, |next| next.added_busy_time().duration());
        let host_copy = next.and_then(|next| next.host_copy);
        let is_before_data = next.is_some_and(|next| next.host_copy == Some(HostCopy::Upload) && !next.is_scalar);
        let blame = self.blame.add_work(
            id,
            launch,
            &Gap { time: gap, breakdown, busy_after, is_pageable, host_copy, is_before_data, has_code },
        );
        if let Some((blame, launch)) = blame.zip(launch) {
            let launcher = Launcher { thread: launch.thread, caller };
            self.by_line.charge(self.settings.part_of(gap).start, breakdown, launcher, &blame);
        }
    }

    fn forget(&mut self, now: i64) {
        let mut idle_since =
            Vec::from_iter(self.gpus.range(GpuId::all_of(self.process)).map(|(_, gpu)| gpu.busy_until));
        idle_since.extend(self.settings.step_bounds.of_process(self.process).map(|step_bounds| step_bounds.start));
        idle_since.sort_unstable();
        self.threads.retain(|_, thread| thread.forget(now, &idle_since));
        self.by_line.code.forget(now, &idle_since);
    }
}
