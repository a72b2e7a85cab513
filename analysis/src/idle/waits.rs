//! The blocking calls of one process that no GPU, or only some, have been charged for yet.

use std::collections::VecDeque;

use cuflow_format::Interval;
use cuflow_timeline::{DenseMap, Launch};

use super::blame::{Gap, WasteKind};
use super::runs::Run;
use super::sites::Site;
use super::{Activity, Cause};
use crate::gpus::GpuId;
use crate::operations::HostCopy;

/// A limit on memory, for a trace with endless waits or threads.
const MAX_WAITS: usize = 4096;

/// A call that blocked its thread.
#[derive(Clone, Copy)]
pub struct Wait {
    pub time: Interval,
    pub activity: Activity,
    pub is_pageable: bool,
    /// Where the call was made, if the trace has imported frames.
    pub site: Option<Site>,
}

impl Wait {
    pub fn waste_kind(&self) -> WasteKind {
        match self.activity.cause() {
            _ if self.is_pageable => WasteKind::Pageable,
            Cause::Allocation => WasteKind::Allocation,
            _ => WasteKind::Wait(self.activity),
        }
    }
}

/// The wait that held up a GPU's next operation.
#[derive(Clone, Copy)]
pub(super) struct HoldUp {
    pub wait: Wait,
    /// The last operation before it returned.
    pub copy: Option<HostCopy>,
    /// How long the GPU was busy during it.
    pub busy: i64,
    /// The thread's next launch was for another GPU, which counts the wait too.
    pub is_shared: bool,
    /// Idle time before the wait ended is its fault. Otherwise this GPU only has less work than another.
    pub starves: bool,
}

/// A wait that a launch has followed. `copy` is as in [`HoldUp`].
#[derive(Clone, Copy)]
struct Ended {
    wait: Wait,
    thread: i64,
    copy: Option<HostCopy>,
}

#[derive(Default)]
pub(super) struct PendingWaits {
    /// Each thread's are kept until work that was launched after them runs.
    by_thread: DenseMap<i64, VecDeque<Wait>>,
    count: usize,
    gpus: DenseMap<GpuId, Gpu>,
}

#[derive(Default)]
struct Gpu {
    /// So far.
    busy: i64,
    /// The thread that launched the last operation.
    launcher: Option<i64>,
    /// If the last operation was one: that copy and its start.
    last_copy: Option<(HostCopy, i64)>,
    /// The longest wait since then that was followed by work on another GPU. Those of `launcher` come first.
    missed: Option<Ended>,
}

impl PendingWaits {
    #[inline]
    pub fn add(&mut self, thread: i64, wait: Wait) {
        if self.by_thread.entries().len() >= MAX_WAITS && self.by_thread.find(thread).is_none() {
            (self.by_thread, self.count) = Default::default();
        }
        let waits = self.by_thread.entry(thread, VecDeque::new);
        if waits.len() < MAX_WAITS {
            waits.push_back(wait);
            self.count += 1;
        }
    }

    /// Takes the waits before an operation's launch, and gives the one that blocked longest while its GPU was busy.
    #[inline(always)]
    pub fn take(&mut self, id: GpuId, launch: Option<Launch>, gap: &Gap) -> Option<HoldUp> {
        let index = self.gpus.index_of_repeated(id, Gpu::default);
        let may_be_held_up = self.count > 0 || self.gpus[index].missed.is_some();
        let hold_up = launch.filter(|_| may_be_held_up).and_then(|launch| self.take_before(index, launch, gap.time));
        let gpu = &mut self.gpus[index];
        gpu.busy += gap.busy_after;
        (gpu.launcher, gpu.last_copy) =
            (launch.map(|launch| launch.thread), gap.host_copy.map(|copy| (copy, gap.time.end)));
        hold_up
    }

    /// The same for each of its operations. False if a wait may have held them up, and nothing was done.
    pub fn skip(&mut self, id: GpuId, &Run { launcher, busy, .. }: &Run) -> bool {
        let gpu = self.gpus.entry_of_repeated(id, Gpu::default);
        let is_due = |(thread, start)| {
            let own = self.by_thread.find(thread).and_then(|it| self.by_thread[it].front());
            own.into_iter().chain(gpu.missed.as_ref().map(|it| &it.wait)).any(|it| it.time.end <= start)
        };
        if (self.count > 0 || gpu.missed.is_some()) && launcher.is_some_and(is_due) {
            return false;
        }
        (gpu.launcher, gpu.last_copy) = (launcher.map(|(thread, _)| thread), None);
        gpu.busy += busy;
        true
    }

    #[inline(always)]
    fn take_before(&mut self, index: usize, launch: Launch, gap: Interval) -> Option<HoldUp> {
        let busy_in = |it: &Ended| gap.start.clamp(it.wait.time.start, it.wait.time.end) - it.wait.time.start;
        let is_before = |wait: &Wait| wait.time.end <= launch.start;
        let (thread, gpu) = (launch.thread, &mut self.gpus[index]);
        let copy = gpu.last_copy.map(|(copy, _)| copy);
        let missed = gpu.missed.take_if(|it| is_before(&it.wait)).filter(|it| it.thread == thread);
        // A GPU that was idle all through a wait for another one lost nothing to it.
        let missed = missed.filter(|it| busy_in(it) > 0);
        let waits = self.by_thread.index_of_repeated(thread, VecDeque::new);
        let others = (0..self.gpus.entries().len()).filter(|&other| other != index);
        let mut own = None;
        while let Some(wait) = self.by_thread[waits].pop_front_if(|it| is_before(it)) {
            self.count -= 1;
            let ended = Ended { wait, thread, copy: copy.or_else(|| self.copy_during(wait, thread)) };
            own = own.into_iter().chain([ended]).max_by_key(busy_in);
            // While this GPU stays busy, the others would gain nothing from getting ahead of it.
            others.clone().filter(|_| gap.duration() > 0).for_each(|other| self.gpus[other].miss(ended));
        }
        let longest = missed.into_iter().chain(own).max_by_key(busy_in)?;
        let is_busier = |other: &Gpu| other.launcher == Some(thread) && other.busy > self.gpus[index].busy;
        let starves =
            own.is_some_and(|it| busy_in(&it) == 0) || !self.gpus.entries().iter().any(|(_, it)| is_busier(it));
        Some(HoldUp {
            wait: longest.wait,
            copy: longest.copy,
            busy: busy_in(&longest),
            is_shared: own.is_none(),
            starves,
        })
    }

    /// On any GPU.
    fn copy_during(&self, wait: Wait, thread: i64) -> Option<HostCopy> {
        let fed = self.gpus.entries().iter().filter(|(_, gpu)| gpu.launcher == Some(thread));
        let mut copies = fed.filter_map(|(_, gpu)| gpu.last_copy);
        copies.find(|(_, start)| (wait.time.start..=wait.time.end).contains(start)).map(|(copy, _)| copy)
    }
}

impl Gpu {
    fn miss(&mut self, ended: Ended) {
        let rank = |it: &Ended| (Some(it.thread) == self.launcher, it.wait.time.duration());
        self.missed = self.missed.into_iter().chain([ended]).max_by_key(rank);
    }
}
