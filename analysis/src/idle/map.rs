//! The parallel half of [`super::Idle`]: it explains each gap that lies within one time slice.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuflow_format::{Direction, Interval, Memcpy, Memory, Role, Sample};
use cuflow_meaning::CallKind;
use cuflow_timeline::{CallerThreads, DenseMap, EventIndex, Launch, Row, StackFrame, WorkKind};

use super::activity::{IdleGap, TimedActivity};
use super::runs::Run;
use super::waits::Wait;
use crate::SliceFacts;
use crate::gpus::Pauses;
use crate::host::{Activity, Cause, Histories, History, Threads};
use crate::operations::{Operation, OperationKind};
use crate::steady::SteadyState;
use crate::step_bounds::StepBounds;

#[derive(Clone, Default)]
pub(super) struct Settings {
    /// Gaps are clipped to this interval.
    pub focus: Option<Interval>,
    pub step_bounds: Arc<StepBounds>,
    pub pauses: Arc<[Pauses]>,
    pub judged: Arc<[SteadyState]>,
}

#[derive(Default)]
pub struct Partial {
    pub(super) gaps: Vec<ExplainedGap>,
    pub(super) breakdown: Vec<TimedActivity>,
    /// The sum of `breakdown` for each GPU and activity, in the order that the activities were first met.
    pub(super) activities: Vec<TimedActivity>,
    pub(super) by_cause: BTreeMap<u32, [i64; Cause::ALL.len()]>,
    /// Gaps that began in an earlier time slice, by the index of their operation.
    pub(super) inherited_gaps: Vec<(usize, IdleGap, Option<i64>)>,
    /// In order of time, each with the number of operations that come before it.
    pub(super) host_events: Vec<(usize, HostEvent)>,
    pub(super) frames: Vec<StackFrame>,
    /// The part of each thread's history that inherited gaps, and gaps in later time slices, can need.
    pub(super) histories: Vec<(i64, History<Activity>)>,
    /// By device. They are kept only if a step is chosen.
    pub(super) last_launches: BTreeMap<u32, Option<LastLaunch>>,
    /// In order. There are none where there is code to name.
    pub(super) runs: Vec<Run>,
    pub(super) last_start: Option<i64>,
}

pub(super) struct ExplainedGap {
    pub operation: u32,
    /// Its part of [`Partial::breakdown`] runs from the end of the previous gap's part to this index.
    pub breakdown_end: u32,
    /// The thread that its launcher works for, where there is code to name.
    pub caller: Option<i64>,
}

#[derive(Clone, Copy)]
pub(super) struct LastLaunch {
    pub launch: Launch,
    pub phase_thread: Option<i64>,
    pub caller: Option<i64>,
}

pub(super) enum HostEvent {
    /// `moment` is when to ask for the thread's frame.
    Wait {
        thread: i64,
        moment: i64,
        wait: Wait,
    },
    Sample(Interval, Sample),
    /// `frame` is an index into [`Partial::frames`].
    Frame {
        thread: i64,
        time: Interval,
        frame: usize,
    },
}

impl HostEvent {
    fn moment(&self) -> i64 {
        match self {
            Self::Wait { moment, .. } => *moment,
            Self::Sample(time, _) | Self::Frame { time, .. } => time.start,
        }
    }
}

impl Settings {
    pub fn part_of(&self, gap: Interval) -> Interval {
        self.focus.map_or(gap, |focus| gap.clip(focus))
    }

    pub fn map(&self, facts: &SliceFacts) -> Partial {
        let SliceFacts { time_slice, operations, host, .. } = *facts;
        let (pauses, step) = (&self.pauses[facts.process.0], self.step_bounds.of_process(facts.process));
        let has_code = host.has_frames || time_slice.process().has_stacks();
        let (mut partial, starts, phases) = (Partial::default(), time_slice.starts(), time_slice.phases_of_work());
        if has_code {
            partial.add_code(facts);
        }
        let mut callers = CallerThreads::new(time_slice);
        let mut threads = Histories::of(host, time_slice, |thread, time, activity| {
            partial.add_wait(operations, thread, Wait { time, activity, is_pageable: false, site: None });
        });
        partial.gaps.reserve(operations.len());
        partial.breakdown.reserve(operations.len() + 2 * time_slice.calls().len());
        let mut inherited_until = i64::MIN;
        for (index, operation) in operations.iter().enumerate() {
            let (gap, launch) = (operation.gap(), operation.launch);
            let mut caller = || has_code.then(|| callers.of(index)).flatten();
            let phase_thread = || phases.phase_thread(EventIndex::of_work(index), launch?.thread);
            if step.is_some() {
                let last = launch.map(|launch| LastLaunch { launch, phase_thread: phase_thread(), caller: caller() });
                partial.last_launches.insert(operation.device, last);
            }
            let part = self.part_of(gap);
            if part.start < part.end {
                let idle_gap = IdleGap { gap, part, launch, phase_thread: phase_thread() };
                if gap.start < starts.start {
                    partial.inherited_gaps.push((index, idle_gap, caller()));
                    inherited_until = gap.end;
                } else {
                    idle_gap.explain(&mut threads, pauses, &mut partial.breakdown);
                    let breakdown_end = partial.breakdown.len() as u32;
                    partial.gaps.push(ExplainedGap { operation: index as u32, breakdown_end, caller: caller() });
                }
            }
            if time_slice.work()[index].kind == WorkKind::Copy
                && let Row::Memcpy(copy) = time_slice.work_event(index).row
            {
                let wait = wait_for_copy(facts, &mut threads, operation, copy);
                partial.host_events.extend(wait.map(|wait| (index + 1, wait)));
            }
        }
        // Stable, so that a frame stays before a call that starts with it.
        partial.host_events.sort_by_key(|(operations_before, event)| (*operations_before, event.moment()));
        if !has_code {
            partial.runs = partial.find_runs(operations, self.judged.get(facts.process.0));
        }

        let unasked = Interval::new(inherited_until, step.map_or(host.idle_since, |it| it.start.min(host.idle_since)));
        partial.histories = threads.into_all();
        partial.histories.iter_mut().for_each(|(_, history)| history.cut_out(unasked));
        partial.last_start = starts.is_timed().then_some(starts.end);
        partial.sum_breakdown(operations);
        partial
    }
}

impl Partial {
    fn add_wait(&mut self, operations: &[Operation], thread: i64, wait: Wait) {
        let moment = wait.time.start;
        let operations_before = operations.partition_point(|operation| operation.time.start < moment);
        self.host_events.push((operations_before, HostEvent::Wait { thread, moment, wait }));
    }

    fn add_code(&mut self, facts: &SliceFacts) {
        let (mut operations_before, mut known) = (0, foldhash::HashMap::default());
        for event in facts.time_slice.other_events() {
            let time = event.time();
            let later = facts.operations[operations_before..].iter();
            operations_before += later.take_while(|operation| operation.time.start < time.start).count();
            let found = match event.row {
                Row::Sample(sample) => HostEvent::Sample(time, *sample),
                Row::Span(span) if span.role == Role::Frame => {
                    let frame = *known.entry((Arc::as_ptr(event.chunk), span.name)).or_insert_with(|| {
                        self.frames.extend(event.chunk.frame(span));
                        self.frames.len() - 1
                    });
                    HostEvent::Frame { thread: span.track, time, frame }
                }
                _ => continue,
            };
            self.host_events.push((operations_before, found));
        }
    }

    #[inline(never)]
    fn sum_breakdown(&mut self, operations: &[Operation]) {
        let (mut by_device, mut first) = (DenseMap::<u32, DenseMap<Activity, i64>>::default(), 0);
        let device = |gap: &ExplainedGap| operations[gap.operation as usize].device;
        for gaps in self.gaps.chunk_by(|a, b| device(a) == device(b)) {
            let (sums, end) =
                (by_device.entry(device(&gaps[0]), DenseMap::default), gaps[gaps.len() - 1].breakdown_end);
            for &(activity, length) in &self.breakdown[std::mem::replace(&mut first, end as usize)..end as usize] {
                *sums.entry(activity, || 0) += length;
            }
        }
        for (device, sums) in by_device.into_entries() {
            let by_cause = self.by_cause.entry(device).or_default();
            sums.entries().iter().for_each(|(activity, length)| by_cause[activity.cause() as usize] += length);
            self.activities.extend(sums.into_entries());
        }
    }
}

/// A blocking copy waits for the work before it. The copy's own time is not a wait.
fn wait_for_copy(
    facts: &SliceFacts,
    threads: &mut impl Threads,
    operation: &Operation,
    copy: &Memcpy,
) -> Option<HostEvent> {
    let (launch, time, is_pageable) =
        (operation.launch?, operation.time, operation.kind == OperationKind::PageableCopy);
    let (name, _) = facts.host.copy_call(launch.name).filter(|&(_, cause)| cause == Cause::Copy)?;
    let call = &facts.time_slice.process().symbol(launch.name).full;
    (is_pageable || launch.end >= time.end && may_block(copy, call)).then(|| {
        let thread = threads.advance(launch.thread, time.start);
        let activity = Activity::new(Cause::Copy, threads.get(thread).back_at(time.start).phase(), Some(name));
        let waited = Interval::new(launch.start, operation.busy_until.min(time.start).clamp(launch.start, launch.end));
        let wait = Wait { time: waited, activity, is_pageable, site: None };
        HostEvent::Wait { thread: launch.thread, moment: time.start, wait }
    })
}

/// Whether the call blocks until its copy is done. Any other call that outlasts its copy was merely slow to return.
fn may_block(copy: &Memcpy, call: &str) -> bool {
    copy.destination == Memory::Pageable
        || (copy.direction != Direction::DeviceToDevice && CallKind::of(call) == CallKind::BlockingCopy)
}
