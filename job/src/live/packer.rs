//! Turns slots into events: pairs each beginning with its end, and brings ticks onto the clock.

use std::collections::BTreeMap;

use super::Attributes;
use super::captured::CapturedRanges;
use super::checkpoint::{Checkpoint, MAX_OPEN_WORDS};
use super::correlation::CorrelationUnwrapper;
use super::geometry::MAX_FILE_PAGES;
use super::open::{Ending, Stack, emit};
use super::pool::{Header, PAGE_WORDS, Pool};
use super::samples::{self, SAMPLER};
use super::slot::{Slot, Tag, Word};
use super::ticks::TickRate;
use cuflow_format::{Allocation, Change, Correlation, Encoder, Event, GraphNode, Interval, Label, NoteKind, Subject};

/// Blocks are freed only once their events are written, so a backlog is worked off in parts.
const PAGES_PER_PASS: usize = 64;
/// A thread that records no slot never says that it has ended, so a set of such threads is emptied at this size.
const MAX_NAMED_THREADS: usize = 1 << 16;
/// Beyond this many start/end ranges at once, the oldest is written as never closed.
const MAX_FREE_RANGES: usize = 1 << 16;

#[derive(Default)]
struct Thread {
    latest: i64,
    calls: Stack,
    /// Where an external id ends, since its pop is seen only at the next call.
    last_call_end: Option<i64>,
    /// By domain.
    ranges: BTreeMap<u32, Stack>,
    pieces: Vec<u8>,
}

impl Thread {
    /// Times always go forward, though the line that converts them is redrawn. Were two the same, a range could have
    /// no length and seem to lie inside the next.
    #[inline(always)]
    fn advance_to(&mut self, time: i64) {
        self.latest = time.max(self.latest.saturating_add(1));
    }

    /// For an external id that is popped now, or never is.
    fn external_ending(&self) -> Ending {
        Ending { time: self.last_call_end.unwrap_or(self.latest), ..Ending::default() }
    }
}

/// Blocks whose events have been packed, to be freed by [`Packer::commit`].
#[must_use]
pub struct Pass {
    spent: Vec<(usize, usize, usize)>,
    checkpoint: Checkpoint,
    /// More slots were waiting.
    pub is_behind: bool,
}

pub struct Packer {
    pub events: Encoder,
    correlation: CorrelationUnwrapper,
    threads: BTreeMap<i64, Thread>,
    /// Start and End slots that wait for each other, by id, each with its thread.
    unpaired: BTreeMap<u64, (i64, Vec<Word>)>,
    /// Those that the program has named.
    labelled_threads: foldhash::HashSet<i64>,
    /// Those that [`Packer::name_unseen_thread`] has named.
    unseen_threads: foldhash::HashSet<i64>,
    /// As in a [`Checkpoint`].
    progress: BTreeMap<u64, (usize, usize)>,
    noted_drops: u64,
    packed_buffers: u64,
    last_pass_time: i64,
    last_sample_time: i64,
    pub(super) met_garbage: bool,
}

impl Pool<'_> {
    /// How many of [`Packer::pass`] it takes to empty the pool, when it is as full as it has ever been.
    pub fn passes_to_empty(&self) -> usize {
        self.pages().count() / PAGES_PER_PASS + 1
    }
}

/// True if it is new.
fn remember(threads: &mut foldhash::HashSet<i64>, id: i64) -> bool {
    if threads.len() >= MAX_NAMED_THREADS {
        threads.clear();
    }
    threads.insert(id)
}

impl Packer {
    pub fn new(events: Encoder, time: i64) -> Self {
        Self {
            events,
            correlation: CorrelationUnwrapper::default(),
            threads: BTreeMap::new(),
            unpaired: BTreeMap::new(),
            labelled_threads: Default::default(),
            unseen_threads: Default::default(),
            progress: BTreeMap::new(),
            noted_drops: 0,
            packed_buffers: 0,
            last_pass_time: time,
            last_sample_time: time,
            met_garbage: false,
        }
    }

    /// Takes over where the writer of `checkpoint` stopped.
    pub(super) fn resume(events: Encoder, checkpoint: &Checkpoint) -> Self {
        let mut packer = Self::new(events, checkpoint.rate.time);
        packer.progress.clone_from(&checkpoint.progress);
        packer.noted_drops = checkpoint.noted_drops;
        for (thread, words) in &checkpoint.open {
            // Each run is in order, but a thread's runs are not.
            packer.threads.entry(*thread).or_default().latest = 0;
            packer.correlation = checkpoint.correlation;
            packer.pack(*thread, words, TickRate::NANOSECONDS);
        }
        packer.correlation = checkpoint.correlation;
        packer
    }

    #[inline]
    pub fn widen(&mut self, id: u32) -> Correlation {
        self.correlation.widen(id)
    }

    /// Names a thread that has recorded no slot, and so has not named itself.
    pub fn name_unseen_thread(&mut self, id: i64, name: &str) {
        if !self.threads.contains_key(&id) && remember(&mut self.unseen_threads, id) {
            self.events.push_with(|labels| Label {
                subject: Subject::Thread,
                id,
                parent: None,
                name: labels.text(name),
                time: 0,
            });
        }
    }

    /// Says that a buffer counted by [`Pool::count_volatile_buffer`] is now in [`Packer::events`].
    pub fn count_packed_buffer(&mut self) {
        self.packed_buffers += 1;
    }

    /// Packs the oldest waiting slots. `rate` should have been measured just now.
    pub fn pass(&mut self, pool: &Pool, rate: TickRate) -> Pass {
        let (mut words, mut spent, mut spent_words) = (Vec::new(), Vec::new(), 0);
        let blocks = pool.taken();
        self.progress.retain(|ticket, _| blocks.binary_search_by_key(ticket, |block| block.0).is_ok());
        let mut blocks = blocks.into_iter();
        for (ticket, block) in blocks.by_ref() {
            let packed = self.progress.get(&ticket).map_or(0, |seen| seen.1);
            let is_spent = block.copy(packed, &mut words).unwrap_or_else(|| {
                self.met_garbage = true;
                true
            });
            self.progress.insert(ticket, (block.page, packed + words.len()));
            self.pack(block.thread(), &words, rate);
            if is_spent {
                self.packed_buffers += u64::from(!block.is_in_file());
                spent.push(block.position());
                spent_words += block.words.len();
                if spent_words >= PAGES_PER_PASS * PAGE_WORDS {
                    break;
                }
            }
        }
        self.note_drops(pool, rate.time);
        Pass { spent, checkpoint: self.checkpoint(rate), is_behind: blocks.len() > 0 }
    }

    /// Call once all events up to `pass` are in the recording, which is then `length` bytes long.
    pub fn commit(pass: Pass, pool: &Pool, length: u64) {
        Checkpoint { length, ..pass.checkpoint }.store(pool);
        pool.header(Header::Writing).store(0, std::sync::atomic::Ordering::Release);
        pool.free(&pass.spent);
    }

    /// Call once the recording has been closed as a segment, and the next holds `length` bytes.
    pub fn carry_over(pool: &Pool, length: u64) {
        if let Some(checkpoint) = Checkpoint::load(pool) {
            Checkpoint { length, ..checkpoint }.store(pool);
        }
    }

    /// The name and start of each NVTX range that has not ended.
    pub fn open_ranges(&self) -> impl Iterator<Item = (&[u8], i64)> {
        let pushes = self.threads.values().flat_map(|thread| thread.ranges.values()).flat_map(Stack::slots);
        let starts = self.unpaired.values().filter_map(|(_, words)| Slot::take(&mut &words[..]));
        let is_range = |slot: &Slot| slot.tag != Tag::End && !slot.is_external();
        pushes.chain(starts).filter(is_range).map(|slot| (slot.text, slot.ticks as i64))
    }

    /// The last moment that any slot or pass has told of.
    pub(super) fn latest(&self) -> i64 {
        self.threads.values().map(|thread| thread.latest).fold(self.last_pass_time.max(self.last_sample_time), i64::max)
    }

    /// Makes events of the ranges and calls that are still open.
    pub fn close(&mut self, time: i64) {
        let time = time.max(self.latest());
        for (id, mut thread) in std::mem::take(&mut self.threads) {
            self.close_thread(id, &mut thread, time);
        }
        while !self.unpaired.is_empty() {
            self.close_oldest_unpaired(time);
        }
    }

    fn note_drops(&mut self, pool: &Pool, now: i64) {
        let dropped = pool.header(Header::Dropped).load(std::sync::atomic::Ordering::Relaxed);
        let count = dropped.saturating_sub(std::mem::replace(&mut self.noted_drops, dropped));
        let time = Interval::new(std::mem::replace(&mut self.last_pass_time, now), now);
        if count > 0 {
            let text = "events came faster than they could be written, and the recorder's memory was full";
            self.events.note(NoteKind::Dropped, time, count, text);
        }
    }

    fn checkpoint(&self, rate: TickRate) -> Checkpoint {
        let stacks = self.threads.iter().flat_map(|(&id, thread)| {
            [&thread.calls].into_iter().chain(thread.ranges.values()).map(move |stack| (id, &stack.words))
        });
        let open = stacks.chain(self.unpaired.values().map(|(thread, words)| (*thread, words)));
        let (open, is_all_open) = Checkpoint::fit(open, MAX_OPEN_WORDS);
        let in_file = self.progress.iter().filter(|(_, (page, _))| *page < MAX_FILE_PAGES);
        Checkpoint {
            length: 0,
            rate,
            correlation: self.correlation,
            noted_drops: self.noted_drops,
            packed_buffers: self.packed_buffers,
            progress: in_file.map(|(&ticket, &seen)| (ticket, seen)).collect(),
            open,
            is_all_open,
        }
    }

    fn pack(&mut self, id: i64, mut words: &[Word], rate: TickRate) {
        if id == SAMPLER {
            self.last_sample_time = self.last_sample_time.max(samples::pack(&mut self.events, &mut words));
        }
        if words.is_empty() {
            return;
        }
        let mut thread = self.threads.remove(&id).unwrap_or_default();
        let (mut has_ended, mut captured) = (false, CapturedRanges::default());
        while let Some(mut slot) = Slot::take(&mut words) {
            thread.advance_to(rate.time_of(slot.ticks));
            slot.ticks = thread.latest as u64;
            // An external id begins at the very moment that its first call does.
            thread.latest -= i64::from(slot.is_external());
            has_ended = slot.tag == Tag::ThreadEnds;
            if slot.continued {
                let text = [&std::mem::take(&mut thread.pieces), slot.text].concat();
                self.pack_slot(id, &mut thread, &Slot { text: &text, continued: false, ..slot });
            } else if let Some(end) = slot.take_end(&mut words) {
                // Most ranges and calls hold nothing, and so need not wait on a stack.
                thread.advance_to(rate.time_of(end.ticks));
                let ending = Ending { time: thread.latest, result: end.extra(0) as u32, ..Ending::default() };
                self.with_wide_id(&slot, |events, begun| emit(events, id, begun, ending));
                if end.tag == Tag::Exit {
                    thread.last_call_end = Some(ending.time);
                }
            } else {
                self.pack_slot(id, &mut thread, &slot);
                if slot.tag == Tag::Row && slot.domain == GraphNode::KIND.0 {
                    captured.add_node(
                        &mut self.events,
                        id,
                        thread.latest,
                        thread.ranges.values().flat_map(Stack::slots),
                    );
                }
            }
        }
        captured.finish(&mut self.events, id);
        self.met_garbage |= !words.is_empty();
        if !has_ended {
            // A program may make a domain for each request.
            thread.ranges.retain(|_, stack| !stack.words.is_empty());
            self.threads.insert(id, thread);
        }
    }

    #[inline(always)]
    fn pack_slot(&mut self, id: i64, thread: &mut Thread, slot: &Slot) {
        let ending = Ending { time: thread.latest, ..Ending::default() };
        match slot.tag {
            Tag::Push => thread.ranges.entry(slot.domain).or_default().begin(slot),
            Tag::Pop => {
                let ending = if slot.is_external() { thread.external_ending() } else { ending };
                if let Some(stack) = thread.ranges.get_mut(&slot.domain) {
                    stack.end(slot.depth, |begun| {
                        if slot.extra(0) == 0 {
                            emit(&mut self.events, id, &begun.renamed_by(slot), ending);
                        }
                    });
                }
            }
            Tag::Enter => self.with_wide_id(slot, |_, begun| thread.calls.begin(begun)),
            Tag::Exit => {
                let ending = Ending { result: slot.extra(0) as u32, ..ending };
                thread.last_call_end = Some(ending.time);
                thread.calls.end(slot.depth, |begun| emit(&mut self.events, id, begun, ending));
            }
            Tag::Mark => emit(&mut self.events, id, slot, ending),
            Tag::Start => self.pack_unpaired(slot.extra(Attributes::WORDS), id, slot),
            Tag::End => self.pack_unpaired(slot.extra(0), id, slot),
            Tag::Label => {
                let (subject, id) = (Subject::from_number(slot.extra(0)), slot.extra(1) as i64);
                if subject == Subject::Thread {
                    remember(&mut self.labelled_threads, id);
                }
                let parent = slot.extra(2).checked_sub(1).map(|parent| parent as u32);
                self.events.push_with(|labels| Label {
                    subject,
                    id,
                    parent,
                    name: labels.text(slot.text),
                    time: ending.time,
                });
            }
            Tag::ThreadBegins if self.labelled_threads.contains(&id) => {}
            Tag::ThreadBegins => {
                let subject = Subject::Thread;
                self.events.push_with(|labels| Label {
                    subject,
                    id,
                    parent: None,
                    name: labels.text(slot.text),
                    time: ending.time,
                });
            }
            Tag::Row => self.met_garbage |= !super::row::pack(&mut self.events, &mut self.correlation, id, slot),
            Tag::GraphNode => {
                let (node, original) = (slot.extra(0), slot.extra(1));
                self.events.push(GraphNode { time: Interval::at(ending.time), thread: id, node, original });
            }
            Tag::Name => self.events.push_with(|rows| Allocation {
                time: Interval::at(ending.time),
                change: Change::Named,
                address: slot.extra(0),
                bytes: slot.extra(1),
                name: rows.text(slot.text),
                ..Allocation::default()
            }),
            Tag::ThreadEnds => {
                self.labelled_threads.remove(&id);
                self.close_thread(id, thread, ending.time);
            }
            Tag::Piece if slot.depth == 0 => thread.pieces = slot.text.into(),
            Tag::Piece => thread.pieces.extend(slot.text),
        }
    }

    /// A call's id is widened as it begins, since by its end it may be far from the latest.
    #[inline(always)]
    fn with_wide_id(&mut self, slot: &Slot, body: impl FnOnce(&mut Encoder, &Slot)) {
        if slot.tag != Tag::Enter {
            return body(&mut self.events, slot);
        }
        let id = u32::try_from(slot.extra(0)).map_or(slot.extra(0), |id| self.widen(id).0);
        let extras = [id, slot.extra(1)].map(u64::to_le_bytes);
        body(&mut self.events, &Slot { extras: &extras, ..*slot });
    }

    /// Threads are packed one after another, so an end may come before its start.
    fn pack_unpaired(&mut self, range: u64, thread: i64, slot: &Slot) {
        let waiting = self.unpaired.remove(&range);
        let other = waiting.as_ref().and_then(|(thread, words)| Some((*thread, Slot::take(&mut &words[..])?)));
        let ((start_thread, start), (end_thread, end)) = match other {
            Some(other) if other.1.tag == Tag::Start && slot.tag == Tag::End => (other, (thread, *slot)),
            Some(other) if other.1.tag == Tag::End && slot.tag == Tag::Start => ((thread, *slot), other),
            _ => {
                let mut words = Vec::with_capacity(slot.word_count());
                slot.append_to(&mut words);
                self.unpaired.insert(range, (thread, words));
                if self.unpaired.len() > MAX_FREE_RANGES {
                    self.close_oldest_unpaired(slot.ticks as i64);
                }
                return;
            }
        };
        let ending = Ending { time: end.ticks as i64, thread: Some(end_thread), ..Ending::default() };
        if end.extra(1) == 0 {
            emit(&mut self.events, start_thread, &start.renamed_by(&end), ending);
        }
    }

    fn close_oldest_unpaired(&mut self, time: i64) {
        let Some((_, (thread, words))) = self.unpaired.pop_first() else { return };
        if let Some(start) = Slot::take(&mut &words[..]).filter(|slot| slot.tag == Tag::Start) {
            emit(&mut self.events, thread, &start, Ending { time, open: true, ..Ending::default() });
        }
    }

    fn close_thread(&mut self, id: i64, thread: &mut Thread, time: i64) {
        let (open, external) = (Ending { time, open: true, ..Ending::default() }, thread.external_ending());
        let Thread { calls, ranges, .. } = std::mem::take(thread);
        let is_in_call = calls.slots().next().is_some();
        for begun in ranges.values().chain([&calls]).flat_map(Stack::slots) {
            emit(&mut self.events, id, &begun, if begun.is_external() && !is_in_call { external } else { open });
        }
    }
}
