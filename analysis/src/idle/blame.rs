//! Attributes each moment of idle time to at most one cause that the user could fix.
//!
//! A thread that blocks while the GPU is busy wastes nothing at that time. But without the blocking call, the thread
//! would have been that far ahead of the GPU. So the idle time that follows is attributed to the call, up to the call's
//! own length. The rest of a short gap counts as launch-bound, and the rest of a long gap as a host stall.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuflow_format::Interval;
use cuflow_timeline::{DenseMap, Launch};

use super::runs::Run;
use super::stalls::Stalls;
use super::waits::{HoldUp, PendingWaits, Wait};
use super::{Activity, Cause};
use crate::gpus::GpuId;
use crate::operations::HostCopy;
use crate::steady::{Cursor, SteadyState};
use crate::strings::StringId;
use crate::waste::{Occurrence, Waste};

/// About as many launches as CUDA queues, so no thread gets further ahead.
pub(crate) const QUEUE_LENGTH: u64 = 1024;
/// A thread that takes longer than this to launch again is doing something else.
pub const STALL: i64 = 1_000_000;
/// A run of gaps is launch-bound if it has at least `RUN_GAPS` gaps, no more than `RUN_BREAK` apart, and the GPU is
/// idle for at least one part in `RUN_IDLE_ONE_IN` of it.
const RUN_GAPS: u64 = 16;
const RUN_BREAK: i64 = 2 * STALL;
const RUN_IDLE_ONE_IN: i64 = 5;
/// A GPU gets its share of launches if it has one for this many of any other's.
const FED_ONE_IN: u64 = 4;
/// One queued kernel follows another within a few microseconds.
const LONG_QUEUED: i64 = 50_000;
/// A limit on memory, for a trace with endless phases.
const MAX_SITES: usize = 2000;

/// A kind of waste. A finding can list the lines of code that caused each kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WasteKind {
    Wait(Activity),
    /// The stalls that follow such a wait.
    StallAfterWait(Activity),
    Stall(StallKey),
    LaunchBound,
    Pageable,
    Allocation,
}

/// What one idle gap is attributed to.
pub struct GapBlame {
    pub wait_share: Option<WaitShare>,
    pub is_stall: bool,
    pub is_warm_up: bool,
    /// For each kind of waste, how much of the gap the code that ran in it wasted that way.
    pub wastes: [Option<(WasteKind, i64)>; 4],
}

/// Idle time attributed to a blocking call.
#[derive(Clone, Copy)]
pub struct WaitShare {
    pub wait: Wait,
    /// The idle time before the call returned, and after it returned.
    pub within: i64,
    pub after: i64,
    /// No earlier gap was charged to the wait.
    pub is_first: bool,
}

/// The gap before an operation. Its breakdown is empty if the GPU was busy.
pub struct Gap<'a> {
    pub time: Interval,
    pub breakdown: &'a [(Activity, i64)],
    /// What the operation adds to its GPU's busy time.
    pub busy_after: i64,
    /// The operation is a pageable copy.
    pub is_pageable: bool,
    /// Of the operation.
    pub host_copy: Option<HostCopy>,
    /// It ends with an upload of more than a few numbers.
    pub is_before_data: bool,
    /// Samples or frames say what code the host ran.
    pub has_code: bool,
}

/// A phase, and whether the stalls are in the steady state. Those between two loops are no part of a habit of steps.
pub type StallKey = (Option<StringId>, bool);

/// The waits of one call in one phase.
#[derive(Default)]
pub struct Syncs {
    pub waste: Waste,
    /// Each may be a case of waste on several GPUs.
    pub calls: u64,
    /// How many cases waited for a copy to the host, and how many for one to the GPU.
    pub for_downloads: u64,
    pub for_uploads: u64,
}

#[derive(Default)]
pub struct Blame {
    pub(super) judged: Arc<[SteadyState]>,
    /// By the call that waits.
    pub syncs: BTreeMap<Activity, Syncs>,
    pub pageable: Waste,
    /// After warm-up, and only on GPUs that go on allocating to the end.
    pub allocation: Waste,
    /// Its count is the number of runs of gaps.
    pub launch_bound: Waste,
    pub launch_bound_gaps: u64,
    pub launch_bound_length: i64,
    /// By phase, after warm-up.
    pub stalls: BTreeMap<StallKey, Stalls>,
    /// Stalls that are in no finding: those of warm-up, and the odd one later.
    pub rare_stalls: Waste,
    /// Long waits of work that had been launched already.
    pub queued: Waste,
    /// Gaps in which the profiler held up the host.
    pub profiler: Waste,
    /// The latest end of a warm-up that had stalls.
    pub warm_from: Option<i64>,
    /// The remaining fields are for the current process.
    pub(super) waits: PendingWaits,
    steady: Interval,
    repeated: foldhash::HashSet<(GpuId, Activity)>,
    gpus: DenseMap<GpuId, Gpu>,
}

#[derive(Default)]
struct Gpu {
    operations: u64,
    blamed: Option<BlamedWait>,
    gap_run: GapRun,
    steady: Cursor,
    /// In each third of the time after warm-up.
    allocation: [Waste; 3],
    stalls: BTreeMap<StallKey, Stalls>,
    follows_pageable: bool,
}

/// The blocking call that a GPU's next idle time is attributed to.
struct BlamedWait {
    hold_up: HoldUp,
    /// How much more idle time can be attributed to it. `expiry` is the number of the last operation for which that
    /// holds.
    left: i64,
    expiry: u64,
    charged: i64,
    /// The end of the last gap that it was charged for.
    until: i64,
}

/// Gaps that are close together, and the time in them for which the host was late with a launch.
#[derive(Clone, Copy, Default)]
pub(super) struct GapRun {
    time: Interval,
    gaps: u64,
    idle: i64,
    steady_idle: i64,
}

impl GapRun {
    #[inline(always)]
    pub fn of(time: Interval, late: i64, is_steady: impl FnOnce(Interval) -> bool) -> Self {
        Self {
            time,
            gaps: (late > 0).into(),
            idle: late,
            steady_idle: if late > 0 && is_steady(time) { late } else { 0 },
        }
    }

    /// False if they are too far apart.
    #[inline(always)]
    pub fn join(&mut self, later: Self) -> bool {
        match (self.gaps, later.gaps) {
            (_, 0) => {}
            (0, _) => *self = later,
            _ if later.time.start - self.time.end > RUN_BREAK => return false,
            _ => {
                (self.time.end, self.gaps) = (later.time.end, self.gaps + later.gaps);
                (self.idle, self.steady_idle) = (self.idle + later.idle, self.steady_idle + later.steady_idle);
            }
        }
        true
    }
}

/// How late the host was in a gap, if [`Blame::add_work`] would make no more of it than that.
#[inline(always)]
pub(super) fn late_only(breakdown: &[(Activity, i64)]) -> Option<i64> {
    let late = breakdown.iter().try_fold(0, |late, &(activity, length)| match activity.cause() {
        Cause::Host | Cause::Launch | Cause::Copy | Cause::OtherCall => Some(late + length),
        Cause::Queued => (length < LONG_QUEUED).then_some(late),
        Cause::Sync | Cause::Allocation | Cause::Unknown | Cause::Profiler => None,
    });
    late.filter(|&late| late <= STALL)
}

/// How much of a gap a thread spent on a run of launches, with the code between them. That feeds another GPU, and is no
/// stall.
fn time_launching(breakdown: &[(Activity, i64)]) -> i64 {
    let parts = breakdown.split_inclusive(|(activity, _)| activity.cause() == Cause::Launch).filter_map(late_only);
    if parts.clone().count() as u64 >= RUN_GAPS { parts.sum() } else { 0 }
}

/// Which third of `steady` the middle of `time` lies in. None if it lies in warm-up.
fn third_of(steady: Interval, time: Interval) -> Option<usize> {
    let elapsed = Some(time.start.midpoint(time.end) - steady.start).filter(|&elapsed| elapsed >= 0)?;
    Some((elapsed / (steady.duration() / 3).max(1)).min(2) as usize)
}

impl Blame {
    /// `steady` is the process's time after warm-up.
    pub(super) fn begin_process(&mut self, steady: Interval) {
        self.steady = steady;
    }

    /// Attributes the gap before one operation. None if there is neither a line of code nor a blocking call to
    /// attribute it to.
    #[inline(always)]
    pub(super) fn add_work(&mut self, id: GpuId, launch: Option<Launch>, gap: &Gap) -> Option<GapBlame> {
        let hold_up = self.waits.take(id, launch, gap);
        let index = self.gpus.index_of_repeated(id, Gpu::default);
        let gpu = &mut self.gpus[index];
        gpu.operations += 1;
        let is_pageable = std::mem::replace(&mut gpu.follows_pageable, gap.is_pageable) || gap.is_pageable;

        let is_stale = gpu.blamed.as_ref().is_some_and(|blamed| blamed.expiry < gpu.operations)
            || gap.breakdown.first().is_some_and(|(activity, _)| activity.cause() == Cause::Unknown);
        // A real wait ends any lead that the thread might have had. An allocation need not, nor a wait for another GPU.
        let replaces = |&HoldUp { wait, busy, is_shared, .. }: &HoldUp| {
            wait.activity.cause() != Cause::Allocation && !is_shared
                || gpu.blamed.as_ref().is_none_or(|blamed| blamed.left < busy)
        };
        let new = hold_up.filter(replaces).map(|hold_up| BlamedWait {
            hold_up,
            left: hold_up.busy,
            expiry: gpu.operations + QUEUE_LENGTH,
            charged: 0,
            until: hold_up.wait.time.end,
        });
        if is_stale || new.is_some() {
            // Only a wait that has been seen before is in a loop.
            let mut is_repeat = |wait: Wait| {
                let is_new = self.repeated.len() < MAX_SITES && self.repeated.insert((id, wait.activity));
                wait.is_pageable || !is_new
            };
            let is_seen = gap.breakdown.first().is_none_or(|(activity, _)| activity.cause() != Cause::Unknown);
            let old =
                std::mem::replace(&mut gpu.blamed, new.filter(|blamed| is_seen && is_repeat(blamed.hold_up.wait)));
            old.into_iter().for_each(|blamed| self.finish_wait(id, blamed));
        }
        if let Some(&(activity, length @ LONG_QUEUED..)) = gap.breakdown.last()
            && activity.cause() == Cause::Queued
        {
            self.queued.add(length, Occurrence::new(id, gap.time, &self.judged));
        }
        let is_caused_by_host = gap.breakdown.iter().any(|(activity, _)| activity.cause() < Cause::Queued);
        if is_caused_by_host { self.charge(id, index, gap, is_pageable) } else { None }
    }

    /// The same as [`Blame::add_work`] for each of its operations. False if a wait may be to blame, and nothing was done.
    pub(super) fn add_run(&mut self, id: GpuId, run: &Run) -> bool {
        let index = self.gpus.index_of_repeated(id, Gpu::default);
        let gpu = &mut self.gpus[index];
        let has_lead = gpu.blamed.as_ref().is_some_and(|blamed| blamed.left > 0 && run.late.gaps > 0);
        if has_lead || gpu.follows_pageable || !self.waits.skip(id, run) {
            return false;
        }
        gpu.operations += run.operations.len() as u64;
        let stale = gpu.blamed.take_if(|blamed| blamed.expiry < gpu.operations);
        stale.into_iter().for_each(|blamed| self.finish_wait(id, blamed));
        self.add_late(id, index, run.late);
        true
    }

    #[inline(always)]
    fn add_late(&mut self, id: GpuId, index: usize, late: GapRun) {
        if !self.gpus[index].gap_run.join(late) {
            let ended = std::mem::replace(&mut self.gpus[index].gap_run, late);
            self.end_gap_run(id, ended);
        }
    }

    #[inline(always)]
    fn charge(&mut self, id: GpuId, index: usize, gap: &Gap, is_pageable: bool) -> Option<GapBlame> {
        let has_other_gpus = self.gpus.entries().len() > 1;
        let gpu = &mut self.gpus[index];
        let charged_before = gpu.blamed.as_ref().map_or(0, |blamed| blamed.charged);
        let is_steady = self.judged.get(id.process.0).is_some_and(|it| it.holds_next(gap.time, &mut gpu.steady));
        let at = Occurrence { gpu: id, time: gap.time, is_steady };
        let (mut allocating, mut copying, mut late, mut longest) = (0, 0, 0, (0, None, None));
        for &(activity, length) in gap.breakdown {
            match (activity.cause(), &mut gpu.blamed) {
                (Cause::Queued | Cause::Unknown, _) => {}
                (Cause::Profiler, _) => self.profiler.add(length, at),
                (Cause::Allocation, _) => allocating += length,
                (Cause::Copy, _) if is_pageable => copying += length,
                (Cause::Sync, Some(blamed))
                    if blamed.hold_up.starves && blamed.hold_up.wait.activity.cause() != Cause::Allocation =>
                {
                    (blamed.charged, blamed.until) = (blamed.charged + length, gap.time.end);
                }
                (Cause::Sync, _) => {}
                _ => {
                    (late, longest) = (
                        late + length,
                        if length >= longest.0 { (length, activity.phase(), activity.name()) } else { longest },
                    )
                }
            }
        }
        let is_warm_up = gap.time.start.midpoint(gap.time.end) < self.steady.start;
        if allocating > 0
            && let Some(third) = third_of(self.steady, gap.time)
        {
            gpu.allocation[third].add(allocating, at);
        }
        if copying > 0 {
            self.pageable.add(copying, at);
        }
        let launching = if has_other_gpus && late > STALL { time_launching(gap.breakdown) } else { 0 };
        let (is_stall, mut after_wait) = (late - launching > STALL, 0);
        if let Some(blamed) = gpu.blamed.as_mut().filter(|blamed| blamed.left > 0) {
            after_wait = late.min(blamed.left);
            (blamed.left, blamed.charged, blamed.until) =
                (blamed.left - after_wait, blamed.charged + after_wait, gap.time.end);
            late -= after_wait;
        }
        let wait_share = gpu.blamed.as_ref().filter(|blamed| blamed.charged > charged_before).map(|blamed| {
            let within = blamed.charged - charged_before - after_wait;
            WaitShare { wait: blamed.hold_up.wait, within, after: after_wait, is_first: charged_before == 0 }
        });
        let mut kind = WasteKind::LaunchBound;
        let run = GapRun::of(gap.time, if is_stall { launching.min(late) } else { late }, |_| is_steady);
        if late > run.idle {
            late -= run.idle;
            let phase = longest
                .1
                .filter(|&phase| gpu.stalls.len() < MAX_SITES || gpu.stalls.contains_key(&(Some(phase), true)));
            kind = WasteKind::Stall((phase, is_steady));
            if is_warm_up {
                self.rare_stalls.add(late, at);
                self.warm_from = self.warm_from.max(Some(self.steady.start.max(gap.time.end)));
            } else {
                gpu.stalls.entry((phase, is_steady)).or_default().add(
                    late,
                    at,
                    (longest.0, longest.2),
                    gap.is_before_data,
                );
            }
        }
        self.add_late(id, index, run);
        if wait_share.is_none() && !gap.has_code {
            return None;
        }
        let behind = wait_share
            .filter(|_| is_stall)
            .map(|wait_share| (WasteKind::StallAfterWait(wait_share.wait.activity), after_wait));
        let wastes = [
            Some((kind, late)),
            Some((WasteKind::Allocation, allocating)),
            Some((WasteKind::Pageable, copying)),
            behind,
        ];
        Some(GapBlame {
            wait_share,
            is_stall,
            is_warm_up,
            wastes: wastes.map(|kind| kind.filter(|&(_, time)| time > 0)),
        })
    }

    fn finish_wait(&mut self, gpu: GpuId, BlamedWait { hold_up, charged, until, .. }: BlamedWait) {
        let HoldUp { wait, copy, is_shared, .. } = hold_up;
        let waste = match wait.activity.cause() {
            _ if charged == 0 => return,
            _ if wait.is_pageable => &mut self.pageable,
            Cause::Allocation => match third_of(self.steady, wait.time) {
                Some(third) => &mut self.gpus.entry(gpu, Gpu::default).allocation[third],
                None => return,
            },
            _ if self.syncs.len() >= MAX_SITES && !self.syncs.contains_key(&wait.activity) => return,
            _ => {
                let syncs = self.syncs.entry(wait.activity).or_default();
                syncs.calls += u64::from(!is_shared);
                syncs.for_downloads += u64::from(copy == Some(HostCopy::Download));
                syncs.for_uploads += u64::from(copy == Some(HostCopy::Upload));
                &mut syncs.waste
            }
        };
        waste.add(charged, Occurrence::new(gpu, Interval::new(wait.time.start, until), &self.judged));
    }

    fn end_gap_run(&mut self, gpu: GpuId, GapRun { time, gaps, idle, steady_idle }: GapRun) {
        // Long gaps are for want of launches only if the host spreads those over its GPUs.
        let is_fed = || {
            let operations = self.gpus.entries().iter().map(|(_, it)| it.operations);
            let own = self.gpus.find(gpu).map_or(0, |index| self.gpus[index].operations);
            idle / gaps as i64 <= STALL || Some(own * FED_ONE_IN) >= operations.max()
        };
        if gaps >= RUN_GAPS && idle >= time.duration() / RUN_IDLE_ONE_IN && is_fed() {
            // A run can reach from warm-up far into the steady state.
            let at = Occurrence { gpu, time, is_steady: steady_idle > 0 };
            let (steady_time, steady_most) = (steady_idle, steady_idle);
            self.launch_bound.merge(Waste {
                time: idle,
                count: 1,
                most: idle,
                worst: at,
                steady_time,
                steady_most,
                steady_worst: at,
            });
            self.launch_bound_gaps += gaps;
            self.launch_bound_length = self.launch_bound_length.saturating_add(time.duration());
        }
    }

    pub(super) fn end_process(&mut self) {
        for index in 0..self.gpus.entries().len() {
            let id = self.gpus.entries()[index].0;
            self.gpus[index].blamed.take().into_iter().for_each(|blamed| self.finish_wait(id, blamed));
            self.end_gap_run(id, self.gpus[index].gap_run);
        }
        for (_, gpu) in std::mem::take(&mut self.gpus).into_entries() {
            if gpu.allocation.iter().all(|third| third.count > 0) {
                self.allocation.merge(gpu.allocation.into_iter().sum());
            }
            for (key, mut stalls) in gpu.stalls {
                self.rare_stalls.merge(stalls.take_rare());
                if stalls.all().count > 0 {
                    self.stalls.entry(key).or_default().merge(&stalls);
                }
            }
        }
        self.waits = PendingWaits::default();
        self.repeated.clear();
    }
}
