//! GPU work: the buffers that CUPTI fills with activity records, and the events made from them.

pub mod buffers;
pub mod collector;
pub mod destination;
pub mod flush;
mod flush_launch;
pub mod kinds;
mod pending;
mod records;
pub mod untraced;

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use cuflow_format::{Encoder, Interval, NoteKind};

use self::buffers::BUFFER_BYTES;
use self::collector::Collector;
use self::destination::Destination;
use super::Gpu;
use super::library::CUDA_12_9;
use crate::os::clock;
use crate::os::isolation::lock;
use crate::session::Session;

/// How far ahead of our clock CUPTI may place the end of finished work.
const CLOCK_SLACK: i64 = 100_000_000;

impl Gpu {
    pub fn with_collector<T>(&self, session: &Session, body: impl FnOnce(&mut Collector, &mut Destination) -> T) -> T {
        let (mut packer, mut collector, gaps) = (session.packer(), lock(&self.collector), self.ids.gaps());
        let (version, flusher_thread, ids) = (self.version, self.flusher_thread.load(Relaxed), &self.ids);
        let (packer, gaps, settings) = (&mut *packer, &*gaps, &session.settings);
        let light_numbers = &*lock(&self.light_numbers);
        body(&mut collector, &mut Destination { packer, version, flusher_thread, ids, gaps, light_numbers, settings })
    }

    /// Packs rows that come from neither a slot nor a buffer. They count towards the backlog, which bounds them on a
    /// slow disk.
    pub fn pack_rows(&self, session: &Session, count: usize, pack: impl FnOnce(&mut Encoder)) {
        self.with_collector(session, |collector, to| {
            collector.admit(count as u64).then(|| pack(&mut to.packer.events))
        });
    }

    pub fn devices_in_use(&self) -> std::collections::BTreeMap<u32, String> {
        lock(&self.collector).decoder.devices_in_use()
    }

    pub fn lend_buffer(&self, session: &Session) -> Option<*mut u8> {
        // A newer CUPTI counts the records that it drops when it is refused a buffer. An older one can crash.
        self.buffers.lend(self.version < CUDA_12_9).inspect(|_| session.pool.count_volatile_buffer())
    }

    /// Packing here, rather than on the writer thread, frees the buffer at once however slow the disk is.
    ///
    /// # Safety
    /// `buffer` must hold `valid_bytes` of CUPTI's records.
    pub unsafe fn pack_buffer(&self, session: &Session, buffer: *mut u8, valid_bytes: usize) {
        let is_complete = self.with_collector(session, |collector, to| {
            // SAFETY: the caller's promise.
            let is_complete = unsafe { collector.take_returned(&self.cupti, buffer, valid_bytes, to) };
            to.packer.count_packed_buffer();
            self.buffers.take_back(buffer, valid_bytes);
            if collector.is_worth_writing() {
                session.wake_writer();
            }
            is_complete
        });
        if !is_complete {
            session.note(NoteKind::Incomplete, 0, "CUPTI handed over a buffer whose last records were not complete");
        }
    }

    /// Call with the packer held, on taking its chunks.
    pub fn reset_backlog(&self) {
        lock(&self.collector).backlog = 0;
    }

    /// Call once CUPTI has been detached. CUPTI never returns a buffer that a launch took during the detachment.
    pub fn abandon_buffers(&self, session: &Session) {
        self.with_collector(session, |collector, to| {
            for buffer in self.buffers.lent() {
                to.packer.count_packed_buffer();
                self.buffers.take_back(buffer, BUFFER_BYTES);
            }
            (collector.pending, collector.are_buffers_invalid) = (Default::default(), !self.owns_cupti.load(Acquire));
        });
    }

    /// Takes finished work from the buffers that CUPTI holds, and notes work that is stuck. Call once a round. It
    /// asks nothing of CUPTI that can wait.
    pub fn read_held_buffers(&self, session: &Session) {
        self.with_collector(session, |collector, to| {
            if collector.are_buffers_invalid {
                return;
            }
            let (plausible, held) = (Interval::new(self.attached_at, clock::now() + CLOCK_SLACK), self.buffers.lent());
            // SAFETY: a buffer comes back only under the lock that we hold.
            unsafe {
                held.iter().for_each(|&buffer| collector.take_finished(&self.cupti, buffer, plausible, to));
                collector.pending.check(&self.cupti, &held, to, &collector.decoder);
            }
        });
    }

    pub fn repeat_pending(&self) {
        lock(&self.collector).pending.repeat();
    }

    /// As of the last [`Gpu::read_held_buffers`], no work is running or waiting.
    pub fn has_reported_all(&self) -> bool {
        self.owns_cupti.load(Acquire) && !lock(&self.collector).pending.has_unfinished()
    }
}
