//! What the GPU has not finished, read from the buffers that CUPTI is holding back. That is what explains a hang.
//!
//! CUPTI sets the top bit of such a record's kind. That is not documented, so a record that looks any other way ends
//! the walk. Nothing is forced out of CUPTI, which would cost a kernel that is merely long its times.

use cuflow_format::{Interval, Pending};

use super::buffers::BUFFER_BYTES;
use super::destination::Destination;
use super::records::{self, DecoderState, UnfinishedWork};
use crate::cupti::abi::SUCCESS;
use crate::cupti::library::Cupti;
use crate::os::clock;
use crate::os::ffi::bytes_of;

const UNFINISHED: u32 = 1 << 31;
/// After this many rounds, the oldest unfinished work has been waiting for at least half a second.
const ROUNDS_OF_STALL: u32 = 2;
const MAX_REPORTED: usize = 4096;
/// Far more than any record that we ask for.
const MAX_RECORD_WORDS: usize = 128;

#[derive(Default)]
pub struct PendingTracker {
    /// The address and id of the oldest unfinished record.
    oldest: Option<(usize, u32)>,
    rounds: u32,
    /// By address: the records that were there last round, and so are no longer being filled in, and whether each
    /// has been reported.
    known: std::collections::BTreeMap<usize, bool>,
    reported: usize,
}

impl PendingTracker {
    pub fn has_unfinished(&self) -> bool {
        self.oldest.is_some()
    }

    pub fn is_stalled(&self) -> bool {
        self.has_unfinished() && self.rounds >= ROUNDS_OF_STALL
    }

    /// Has all unfinished work reported again, for a new segment or a snapshot.
    pub fn repeat(&mut self) {
        self.known.values_mut().for_each(|is_reported| *is_reported = false);
        self.reported = 0;
    }

    /// Call once a round.
    ///
    /// # Safety
    /// `buffers` must be those of ours that CUPTI holds, and must not be reused meanwhile.
    pub unsafe fn check(&mut self, cupti: &Cupti, buffers: &[*mut u8], to: &mut Destination, decoder: &DecoderState) {
        let mut sizes = RecordSizes { cupti, known: Vec::new() };
        // SAFETY: the caller's promise.
        let firsts = buffers.iter().flat_map(|&buffer| unsafe { unfinished(buffer, &mut sizes, 1) });
        let oldest = firsts.map(|(record, work)| (record.addr(), work.id)).min_by_key(|&(at, id)| (id, at));
        if oldest != self.oldest {
            *self = Self { oldest, ..Self::default() };
            return;
        }
        self.rounds = self.rounds.saturating_add(1);
        if self.reported >= MAX_REPORTED {
            return;
        }
        // SAFETY: the caller's promise.
        let mut all: Vec<_> =
            buffers.iter().flat_map(|&it| unsafe { unfinished(it, &mut sizes, usize::MAX) }).collect();
        all.sort_by_key(|(_, work)| work.id);
        let time = Interval::at(clock::now());
        for (record, UnfinishedWork { id, queue, node, name, work }) in all.into_iter().take(MAX_REPORTED) {
            let Some(is_reported) = self.known.get_mut(&record.addr()) else {
                self.known.insert(record.addr(), false);
                continue;
            };
            if self.rounds >= ROUNDS_OF_STALL && !std::mem::replace(is_reported, true) {
                self.reported += 1;
                let Some(correlation) = to.correlation(id) else { continue };
                // SAFETY: it is null or a string that lives until CUPTI detaches, which waits for our caller.
                let name = unsafe { bytes_of(name) };
                let name = if name.is_empty() { Default::default() } else { to.packer.events.symbol(name) };
                let queue = to.renamed(decoder.place_on_gpu(queue, None));
                to.packer.events.push(Pending {
                    time,
                    correlation: Some(correlation),
                    queue,
                    node,
                    name,
                    work,
                    may_be_first: false,
                });
            }
        }
    }
}

/// The first `limit` unfinished records of a buffer.
unsafe fn unfinished(buffer: *mut u8, sizes: &mut RecordSizes, limit: usize) -> Vec<(*const u8, UnfinishedWork)> {
    let (mut found, mut offset) = (Vec::new(), 0);
    while offset + size_of::<u32>() <= BUFFER_BYTES && found.len() < limit {
        // SAFETY: the kind lies in the buffer, and is aligned since sizes are multiples of 8.
        let (record, kind) =
            unsafe { (buffer.add(offset).cast_const(), buffer.add(offset).cast::<u32>().read_volatile()) };
        let Some(size) = sizes.of(kind & !UNFINISHED).filter(|size| offset + size <= BUFFER_BYTES) else { break };
        if kind & UNFINISHED != 0 {
            // SAFETY: a whole record of that kind lies there.
            found.extend(unsafe { records::unfinished_work(record, kind & !UNFINISHED) }.map(|work| (record, work)));
        }
        offset += size;
    }
    found
}

/// The size of each kind of record, which differs between versions. CUPTI will not step over an unfinished record, so
/// it is asked to step over a made-up one.
struct RecordSizes<'a> {
    cupti: &'a Cupti,
    known: Vec<(u32, Option<usize>)>,
}

impl RecordSizes<'_> {
    fn of(&mut self, kind: u32) -> Option<usize> {
        if let Some(known) = self.known.iter().find(|known| known.0 == kind) {
            return known.1;
        }
        // Wherever the next record starts, it has this kind too.
        let mut words = [u64::from(kind); 2 * MAX_RECORD_WORDS];
        let (bytes, start) = (size_of_val(&words), words.as_mut_ptr().cast::<u8>());
        let mut next = start;
        // SAFETY: the buffer is readable for its length, and the kind is one of ours, whose size is fixed.
        let is_found =
            records::is_ours(kind) && unsafe { (self.cupti.next_record)(start, bytes, &mut next) } == SUCCESS;
        let size = Some(next.addr().wrapping_sub(start.addr()));
        let size = size.filter(|size| is_found && size % 8 == 0 && (8..=8 * MAX_RECORD_WORDS).contains(size));
        self.known.push((kind, size));
        size
    }
}
