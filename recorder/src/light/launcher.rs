//! What one thread remembers from one launch to the next.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Light;
use super::functions::Shape;
use super::kinds::History;
use super::launches::{Period, StreamKey};
use super::preload::PRELOAD;
use super::run::Run;
use super::sampling::Random;
use super::table::Key;
use crate::os::ffi::thread_id;
use crate::os::isolation::preserving_errno;
use crate::os::seldom;

/// A thread reserves twice as many correlation ids each time, up to this, while no other takes any.
const MAX_RESERVED: u64 = 256;
/// A thread begins a run once it has taken the lock for one stream this many times in a row.
const STREAK: u32 = 4;

#[repr(C)]
pub struct Launcher {
    /// What all this belongs to. In a forked child that is at first the parent's.
    light: *const Light,
    /// The preloaded library's variable of that name.
    is_inside: *mut c_int,
    pub run: Option<Arc<Run>>,
    pub history: History,
    /// It decides whether the next operation is timed, with or without the lock.
    pub random: Random,
    /// The index of the kind that it last added to a run.
    last_kind: usize,
    last_id: u64,
    /// The last correlation id that it has reserved.
    reserved: u64,
    at_once: u64,
    /// A stream's id, and how many operations in a row took the lock for it.
    streak: (u32, u32),
}

impl Launcher {
    pub const NONE: Self = Self {
        light: std::ptr::null(),
        is_inside: std::ptr::null_mut(),
        run: None,
        history: [0; 2],
        random: Random::new(0),
        last_kind: 0,
        last_id: 0,
        reserved: 0,
        at_once: 1,
        streak: (0, 0),
    };

    pub fn join(&mut self, light: &Light) {
        if self.light != light {
            let (is_inside, random) = ((PRELOAD.wait().is_inside)(), Random::new(thread_id()));
            *self = Self { light, is_inside, random, ..Self::NONE };
        }
    }

    /// None until it has joined `light`.
    #[inline(always)]
    pub fn inside_flag(&self, light: &Light) -> Option<*mut c_int> {
        (self.light == light).then_some(self.is_inside)
    }

    /// Whether no other thread has made a call since its own latest began.
    #[inline(always)]
    pub fn is_alone(&self, last_reserved: &AtomicU64) -> bool {
        last_reserved.load(Relaxed) == self.reserved
    }

    /// Ids rise with time over all threads, so those that it has reserved are given up once another thread takes one.
    #[inline(always)]
    pub fn next_correlation(&mut self, last_reserved: &AtomicU64) -> u64 {
        let is_alone = self.is_alone(last_reserved);
        if !is_alone || self.last_id == self.reserved {
            self.at_once = seldom(|| if is_alone { MAX_RESERVED.min(2 * self.at_once) } else { 1 });
            self.last_id = last_reserved.fetch_add(self.at_once, Relaxed);
            self.reserved = self.last_id + self.at_once;
        }
        self.last_id += 1;
        self.last_id
    }

    /// The index of the operation's kind, if its run may take it.
    #[inline(always)]
    pub fn untimed_kind(&self, stream: StreamKey, period: Period, shape: &Shape) -> Option<usize> {
        let run = self.run.as_ref().filter(|run| run.stream.key == stream && run.period == period && run.is_open())?;
        let (index, weight) = run.table.find(Key::of(shape, self.history)).ok()?;
        (!self.random.chooses(weight)).then_some(index)
    }

    #[inline(always)]
    pub fn add_to_run(&mut self, kind: usize, shape: &Shape, correlation: u64, ticks: u64) {
        if let Some(run) = &self.run {
            run.add(kind, correlation, ticks);
            run.table.expect_next(std::mem::replace(&mut self.last_kind, kind), kind);
        }
        self.streak.1 = 0;
        self.move_on(shape);
    }

    /// Call once the driver has answered a launch that was added to the run.
    #[inline(always)]
    pub fn end_in_run(&self, light: &Light, correlation: u64, result: c_int) {
        if let Some(run) = self.run.as_ref().filter(|run| result != 0 || run.is_closed()) {
            end_with_lock(light, run, (result != 0).then_some(correlation));
        }
    }

    #[inline(always)]
    pub fn move_on(&mut self, shape: &Shape) {
        self.history = [self.history[1], shape.code()];
        self.random.advance();
    }

    /// Counts an operation that took the lock. Returns whether a run on its stream would pay.
    pub fn extend_streak(&mut self, stream: u32) -> bool {
        self.streak = (stream, if self.streak.0 == stream { STREAK.min(self.streak.1 + 1) } else { 1 });
        self.streak.1 == STREAK
    }
}

/// Another thread may have closed the run just before the launch was added. It must be in its stream's order before
/// the program goes on.
#[cold]
#[inline(never)]
fn end_with_lock(light: &Light, run: &Arc<Run>, failed: Option<u64>) {
    preserving_errno(|| {
        let mut launches = light.launches.of(run.stream.key);
        launches.take_from(run);
        launches.failed.extend(failed);
    });
}
