//! Blocks of slots, handed to threads without a lock.
//!
//! ```text
//! the hidden file:  header | checkpoint 0 | checkpoint 1 | blocks
//! a block:          words used, their checksum, and the top bit once it is let go | ticket | thread id | slots
//! ```
//!
//! When the file's blocks run out, threads get blocks of ordinary memory, which a crash does lose.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::slot::{MAX_TEXT, Slot, Tag, Word};
use crate::SourceId;
use crate::file::mapped::{anonymous_words, reserve_and_map, shared_words};

const SIGNATURE: u64 = u64::from_le_bytes(*b"CFSLOTS1");
pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;

/// Words of the header.
#[derive(Clone, Copy)]
pub(super) enum Header {
    Signature,
    Source,
    Clock,
    Pid,
    /// How many checkpoints have been written. Its lowest bit says which is current.
    Generation,
    /// Events that found no room.
    Dropped,
    /// Buffers handed out that a crash would lose: spare blocks, and CUPTI's.
    Unsafe,
    /// The length of this file, in words.
    Words,
    /// Nonzero while the recording may reach past the checkpoint.
    Writing,
    /// The serial of the latest order that the process has carried out.
    Obeyed,
    /// Nonzero while recording is switched off.
    Paused,
    /// Blocks of the file that have a ticket, so that one that was wiped is missed.
    Held,
    /// How many blocks, at the end of this file, are the sampler's.
    SamplerBlocks,
    /// For the sampler: counts the starts and stops, and is odd while recording is on.
    Switches,
}

const HEADER_WORDS: usize = 512;
const CHECKPOINT_WORDS: usize = 32_768;
const FIRST_BLOCK: usize = HEADER_WORDS + 2 * CHECKPOINT_WORDS;
const FILE_BLOCKS: usize = 384;
const SAMPLER_BLOCKS: usize = 64;
/// The sampler counts its tickets from here.
const SAMPLER_TICKETS: u64 = 1 << 62;

const BLOCK_WORDS: usize = 2048;
const USED: usize = 0;
const TICKET: usize = 1;
const THREAD: usize = 2;
const FIRST_SLOT: usize = 3;
const LET_GO: u64 = 1 << 63;
const COUNT_BITS: u32 = 12;
const PIECE_BYTES: usize = 4096;

/// Two instructions a word. It covers a block's ticket, thread and slots.
#[inline(always)]
fn mix(sum: u64, word: u64) -> u64 {
    sum.rotate_left(7).wrapping_add(word)
}

/// The first word of a block.
#[inline(always)]
fn seal(count: usize, sum: u64) -> u64 {
    (sum ^ sum >> 32) << COUNT_BITS & !LET_GO | count as u64
}

/// The process that fills a pool.
#[derive(Clone, Copy)]
pub struct Owner {
    pub source: SourceId,
    pub clock: u64,
    pub pid: u32,
}

/// What a process says to `cuflow ctl`.
#[derive(Clone, Copy)]
pub struct Answer {
    pub serial: u64,
    pub is_paused: bool,
}

pub struct Pool<'a> {
    file: &'a [AtomicU64],
    spare: &'a [AtomicU64],
    /// A bit for each block.
    taken: Vec<AtomicU64>,
    /// Orders the blocks of a thread.
    last_ticket: AtomicU64,
}

/// A block that a thread has, or has let go.
pub(super) struct Taken<'a> {
    pub index: usize,
    pub ticket: u64,
    words: &'a [AtomicU64],
}

impl Pool<'static> {
    /// Creates the hidden file, which stays mapped and locked until the process ends.
    pub fn create(path: &Path, owner: Owner, total_bytes: usize) -> io::Result<Self> {
        let blocks = (total_bytes / 8 / BLOCK_WORDS).max(1);
        let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
        // The lock tells readers that the process lives. The mapping holds it once the file is closed.
        // Where there are no locks, readers are told so too, and leave the recording alone.
        let _ = file.lock();
        let file_words = FIRST_BLOCK + blocks.min(FILE_BLOCKS) * BLOCK_WORDS;
        let words = shared_words(reserve_and_map(&file, 0, file_words as u64 * 8)?);
        let pool = Self::new(words, anonymous_words(blocks.saturating_sub(FILE_BLOCKS) * BLOCK_WORDS)?);
        pool.header(Header::Signature).store(SIGNATURE, Relaxed);
        pool.header(Header::Source).store(owner.source.0, Relaxed);
        pool.header(Header::Clock).store(owner.clock, Relaxed);
        pool.header(Header::Pid).store(owner.pid.into(), Relaxed);
        pool.header(Header::Words).store(file_words as u64, Relaxed);
        Ok(pool)
    }
}

impl<'a> Pool<'a> {
    fn new(file: &'a [AtomicU64], spare: &'a [AtomicU64]) -> Self {
        let mut pool = Self { file, spare, taken: Vec::new(), last_ticket: AtomicU64::new(0) };
        pool.taken.resize_with(pool.block_count().div_ceil(64), AtomicU64::default);
        pool
    }

    /// Over a copy of a hidden file, if that is what `file` is.
    pub(super) fn from_copy(file: &'a [AtomicU64]) -> Option<Self> {
        let header = |word: Header| file[word as usize].load(Relaxed);
        if file.len() < FIRST_BLOCK
            || header(Header::Signature) != SIGNATURE
            || header(Header::Words) != file.len() as u64
        {
            return None;
        }
        let pool = Self::new(file, &[]);
        pool.taken.iter().for_each(|bits| bits.store(u64::MAX, Relaxed));
        pool.last_ticket.store(u64::MAX, Relaxed);
        Some(pool)
    }

    /// Over the hidden file of another process. Only the blocks that were left for the sampler are ever free in it.
    pub(super) fn for_sampler(file: &'a [AtomicU64]) -> Option<Self> {
        let pool = Self::from_copy(file).filter(|pool| !pool.sampler_blocks().is_empty())?;
        pool.last_ticket.store(SAMPLER_TICKETS, Relaxed);
        Some(pool)
    }

    /// Call before any block is taken.
    pub fn reserve_for_sampler(&self) {
        self.header(Header::SamplerBlocks).store(SAMPLER_BLOCKS.min(self.file_blocks() / 2) as u64, Release);
        self.sampler_blocks().for_each(|index| _ = self.taken[index / 64].fetch_or(1 << (index % 64), Release));
    }

    pub fn tell_sampler(&self, is_on: bool) {
        let switches = self.header(Header::Switches);
        switches.fetch_add((switches.load(Relaxed) % 2) ^ u64::from(is_on), Release);
    }

    fn sampler_blocks(&self) -> std::ops::Range<usize> {
        self.file_blocks().saturating_sub(self.header(Header::SamplerBlocks).load(Acquire) as usize)..self.file_blocks()
    }

    /// For the sampler, which learns only from its ticket that a block has been freed.
    pub(super) fn reclaim_sampler_blocks(&self) {
        for index in self.sampler_blocks().filter(|&index| self.block(index)[TICKET].load(Acquire) == 0) {
            self.taken[index / 64].fetch_and(!(1 << (index % 64)), Release);
        }
    }

    pub(super) fn header(&self, word: Header) -> &AtomicU64 {
        &self.file[word as usize]
    }

    pub(super) fn checkpoint_words(&self, generation: u64) -> &[AtomicU64] {
        &self.file[HEADER_WORDS + generation as usize % 2 * CHECKPOINT_WORDS..][..CHECKPOINT_WORDS]
    }

    /// Call before appending to the recording. [`super::Packer::commit`] ends it.
    pub fn begin_writing(&self) {
        self.header(Header::Writing).store(1, Release);
    }

    /// Makes readers pass over the hidden file, which may be left in a folder where nothing can be removed.
    pub fn retire(&self) {
        self.header(Header::Signature).store(0, Release);
    }

    /// Read by [`super::answer`].
    pub fn answer(&self, Answer { serial, is_paused }: Answer) {
        self.header(Header::Paused).store(is_paused.into(), Relaxed);
        self.header(Header::Obeyed).store(serial, Release);
    }

    pub fn count_dropped(&self, events: u64) {
        self.header(Header::Dropped).fetch_add(events, Relaxed);
    }

    /// Says that events are about to go where a crash would lose them, until [`super::Packer::count_packed_buffer`].
    pub fn count_unsafe_buffer(&self) {
        self.header(Header::Unsafe).fetch_add(1, Release);
    }

    /// How many of [`super::Packer::pass`] it takes to empty a full pool.
    pub fn passes_to_empty(&self) -> usize {
        self.block_count().div_ceil(super::packer::BLOCKS_PER_PASS)
    }

    pub(super) fn file_blocks(&self) -> usize {
        (self.file.len() - FIRST_BLOCK) / BLOCK_WORDS
    }

    pub(super) fn block_count(&self) -> usize {
        self.file_blocks() + self.spare.len() / BLOCK_WORDS
    }

    fn block(&self, index: usize) -> &'a [AtomicU64] {
        match index.checked_sub(self.file_blocks()) {
            None => &self.file[FIRST_BLOCK + index * BLOCK_WORDS..][..BLOCK_WORDS],
            Some(index) => &self.spare[index * BLOCK_WORDS..][..BLOCK_WORDS],
        }
    }

    /// The lowest free block, which is the likeliest to be in the file and in the cache.
    fn take(&self, thread: i64) -> Option<Taken<'a>> {
        let index = self.taken.iter().enumerate().find_map(|(word, bits)| {
            let lowest_free = |bits: u64| word * 64 + bits.trailing_ones() as usize;
            let take =
                |bits: u64| (bits != u64::MAX && lowest_free(bits) < self.block_count()).then(|| bits | (bits + 1));
            bits.fetch_update(Acquire, Relaxed, take).ok().map(lowest_free)
        })?;
        if index >= self.file_blocks() {
            self.count_unsafe_buffer();
        }
        let (words, ticket) = (self.block(index), self.last_ticket.fetch_add(1, AcqRel) + 1);
        words[THREAD].store(thread as u64, Relaxed);
        words[USED].store(seal(0, mix(ticket, thread as u64)), Relaxed);
        words[TICKET].store(ticket, Release);
        self.header(Header::Held).fetch_add((index < self.file_blocks()).into(), Relaxed);
        Some(Taken { index, ticket, words })
    }

    /// Oldest first. If a thread's block is among them, so are all its earlier ones.
    pub(super) fn taken(&self) -> Vec<Taken<'a>> {
        let last_ticket = self.last_ticket.load(Acquire);
        let mut blocks: Vec<_> = (0..self.block_count())
            .filter(|index| self.taken[index / 64].load(Acquire) >> (index % 64) & 1 != 0)
            .map(|index| Taken { index, ticket: self.block(index)[TICKET].load(Acquire), words: self.block(index) })
            .filter(|block| (1..=last_ticket).contains(&block.ticket) || block.ticket > SAMPLER_TICKETS)
            .collect();
        blocks.sort_by_key(|block| block.ticket);
        blocks
    }

    /// Of a copy whose process is dead. Frees the blocks that are damaged, and is true if none was, or is missing.
    pub(super) fn drop_damaged(&self) -> bool {
        let blocks = self.taken();
        let is_all_there = blocks.len() as u64 == self.header(Header::Held).load(Relaxed);
        let damaged = blocks.iter().filter(|block| !block.is_whole()).map(|block| self.free(block.index)).count();
        is_all_there && damaged == 0
    }

    pub(super) fn free(&self, index: usize) {
        self.block(index)[TICKET].store(0, Release);
        self.header(Header::Held).fetch_sub((index < self.file_blocks()).into(), Relaxed);
        if !self.sampler_blocks().contains(&index) {
            self.taken[index / 64].fetch_and(!(1 << (index % 64)), Release);
        }
    }
}

impl Taken<'_> {
    pub fn thread(&self) -> i64 {
        self.words[THREAD].load(Relaxed) as i64
    }

    fn is_whole(&self) -> bool {
        let used = self.words[USED].load(Relaxed) & !LET_GO;
        let count = (used % (1 << COUNT_BITS)) as usize;
        let words = self.words[TICKET..].iter().take(FIRST_SLOT - TICKET + count);
        used == seal(count, words.map(|word| word.load(Relaxed)).fold(0, mix))
    }

    /// Copies the slots that follow the first `skip` words. True if no more will come; none if it is damaged.
    pub fn copy(&self, skip: usize, into: &mut Vec<Word>) -> Option<bool> {
        into.clear();
        let used = self.words[USED].load(Acquire);
        let fresh = self.words[FIRST_SLOT..].get(skip..(used % (1 << COUNT_BITS)) as usize)?;
        into.extend(fresh.iter().map(|word| word.load(Relaxed).to_le_bytes()));
        Some(used & LET_GO != 0)
    }
}

/// A thread's place in its block.
pub struct Cursor<'a> {
    block: &'a [AtomicU64],
    /// Past the end while there is no block.
    next: usize,
    sum: u64,
}

impl<'a> Cursor<'a> {
    pub const NONE: Self = Self { block: &[], next: FIRST_SLOT, sum: 0 };

    /// The common case: a bounds check and a copy. False if the slot does not fit.
    #[inline(always)]
    pub fn try_write(&mut self, slot: &Slot) -> bool {
        let end = self.next + slot.word_count();
        let Some(room) = self.block.get(self.next..end) else { return false };
        let (mut room, mut sum) = (room.iter(), self.sum);
        slot.encode(|word| {
            sum = mix(sum, word);
            room.next().into_iter().for_each(|place| place.store(word, Relaxed));
        });
        (self.next, self.sum) = (end, sum);
        self.block[USED].store(seal(end - FIRST_SLOT, sum), Release);
        true
    }

    /// Where the next slot goes, if it fits.
    #[inline(always)]
    pub fn place(&self) -> *const u8 {
        self.block.as_ptr().wrapping_add(self.next).cast()
    }

    /// Takes blocks as needed, and calls `took` with the ticket of each. False if the pool is empty.
    pub fn write(&mut self, slot: &Slot, pool: &Pool<'a>, thread: i64, took: impl Fn(u64)) -> bool {
        let mut write = |slot: &Slot| {
            self.try_write(slot) || {
                self.let_go();
                pool.take(thread).is_some_and(|block| {
                    (self.block, self.sum) = (block.words, mix(block.ticket, thread as u64));
                    took(block.ticket);
                    self.try_write(slot)
                })
            }
        };
        let mut pieces = slot.text.chunks(PIECE_BYTES);
        let text = pieces.next_back().unwrap_or_default();
        let continued = pieces.len() > 0;
        slot.text.len() <= MAX_TEXT
            && (0..).zip(pieces).all(|(depth, text)| write(&Slot { depth, text, ..Slot::new(Tag::Piece, slot.ticks) }))
            && write(&Slot { text, continued, ..*slot })
    }

    pub fn let_go(&mut self) {
        if let Some(used) = self.block.get(USED) {
            used.fetch_or(LET_GO, Release);
        }
        *self = Self::NONE;
    }
}
