//! How a thread fills blocks, and what it gives up first when the writer falls behind.
//!
//! A thread's blocks start small and double, so it holds about as much as it has recorded. Once the backlog is at its
//! limit, each new event is charged to a reserve, in which each depth of ranges has its own account. The depth that
//! floods soon uses up its share, while the few ranges around it are still recorded. Ends are never refused by the
//! reserve.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::block::{Block, FIRST_SLOT, STATUS, mix, status_word};
use super::geometry::{ACCOUNTS, AtomicU64, UNIT_WORDS, UNITS_PER_PAGE};
use super::pool::{Pool, Priority, SearchHint};
use super::slot::{MAX_TEXT, Slot, Tag};

const PIECE_BYTES: usize = 4096;

const FIRST_START_ACCOUNT: usize = 3;
const FIRST_PUSH_ACCOUNT: usize = 16;

/// A thread's write position in its block.
#[repr(C)]
pub struct Cursor<'a> {
    /// The block's words, or none while each slot must ask for room.
    open: &'a [AtomicU64],
    next: u32,
    sum: u64,
    block: Option<Block<'a>>,
    hint: SearchHint,
    /// Words that this thread has drawn on the reserve, since the pool last had room.
    accounts: Option<[u32; ACCOUNTS]>,
}

impl<'a> Cursor<'a> {
    pub const NONE: Self =
        Self { open: &[], next: FIRST_SLOT as u32, sum: 0, block: None, hint: SearchHint::NONE, accounts: None };

    /// The common case: a bounds check and a copy. False if the slot does not fit.
    #[inline(always)]
    pub fn try_write(&mut self, slot: &Slot) -> bool {
        let (open, end) = (self.open, self.next as usize + slot.word_count());
        let Some(room) = open.get(self.next as usize..end) else { return false };
        // Cut to a length that the compiler can follow, so that no word needs a check of its own.
        let (room, mut sum, mut at) = (&room[..slot.word_count()], self.sum, 0);
        slot.encode(
            #[inline(always)]
            |word| {
                room[at].store(word, Relaxed);
                (sum, at) = (mix(sum, word), at + 1);
            },
        );
        (self.next, self.sum) = (end as u32, sum);
        open[STATUS].store(status_word(end - FIRST_SLOT, sum), Release);
        true
    }

    /// Where the next slot goes, if it fits.
    #[inline(always)]
    pub fn next_address(&self) -> *const u8 {
        self.open.as_ptr().wrapping_add(self.next as usize).cast()
    }

    /// Takes blocks as needed, and calls `wake_writer` now and then. False if there is no room. Allocates no memory.
    pub fn write(&mut self, slot: &Slot, pool: &Pool<'a>, thread: i64, wake_writer: impl Fn()) -> bool {
        if slot.text.len() > MAX_TEXT {
            return false;
        }
        let (account, words) = (account_of(slot), slot.word_count());
        if pool.has_room(words) {
            self.accounts = None;
        } else if let Some(account) = account {
            let used = &mut self.accounts.get_or_insert([0; ACCOUNTS])[account];
            if !pool.draw_on_reserve(account, *used as usize, words) {
                self.open = &[];
                return false;
            }
            *used += words as u32;
        } else {
            self.accounts.get_or_insert([0; ACCOUNTS]);
        }

        self.open = self.block.map_or(&[], |block| block.words);
        let priority = if account.is_some() { Priority::Slot } else { Priority::End };
        let mut write = |slot: &Slot| {
            self.try_write(slot) || self.take_block(slot, priority, pool, thread, &wake_writer) && self.try_write(slot)
        };
        let mut pieces = slot.text.chunks(PIECE_BYTES);
        let text = pieces.next_back().unwrap_or_default();
        let continued = pieces.len() > 0;
        let is_written =
            (0..).zip(pieces).all(|(depth, text)| write(&Slot { depth, text, ..Slot::new(Tag::Piece, slot.ticks) }))
                && write(&Slot { text, continued, ..*slot });
        if self.accounts.is_some() {
            self.open = &[];
        }
        is_written
    }

    fn take_block(
        &mut self,
        slot: &Slot,
        priority: Priority,
        pool: &Pool<'a>,
        thread: i64,
        wake_writer: impl Fn(),
    ) -> bool {
        let least = (FIRST_SLOT + slot.word_count()).div_ceil(UNIT_WORDS).next_power_of_two();
        let doubled = self.block.map_or(0, |block| (2 * block.units()).min(UNITS_PER_PAGE));
        self.submit(pool);
        let roomy = (doubled > least).then(|| pool.take(thread, doubled, Priority::Preallocation, &mut self.hint));
        let Some((block, should_wake)) = roomy.flatten().or_else(|| pool.take(thread, least, priority, &mut self.hint))
        else {
            return false;
        };
        *self = Self {
            open: block.words,
            next: FIRST_SLOT as u32,
            sum: block.initial_checksum(),
            block: Some(block),
            ..*self
        };
        if should_wake {
            wake_writer();
        }
        true
    }

    pub fn submit(&mut self, pool: &Pool<'a>) {
        self.open = &[];
        self.block.take().inspect(|block| pool.submit(block));
    }
}

/// The account of the reserve that a slot is charged to. None for an end, which is not charged.
fn account_of(slot: &Slot) -> Option<usize> {
    Some(match slot.tag {
        Tag::Pop | Tag::End | Tag::Exit | Tag::ThreadEnds => return None,
        Tag::Label | Tag::ThreadBegins | Tag::Piece | Tag::GraphNode | Tag::Name | Tag::Row => 0,
        Tag::Enter => 1,
        Tag::Mark => 2,
        // These have no depth, so they are told apart by how their names begin.
        Tag::Start => {
            let prefix = slot.text.iter().take(4).take_while(|byte| !byte.is_ascii_digit());
            let hash = prefix.fold(slot.domain as usize, |hash, &byte| hash * 31 + usize::from(byte));
            FIRST_START_ACCOUNT + hash % (FIRST_PUSH_ACCOUNT - FIRST_START_ACCOUNT)
        }
        Tag::Push => FIRST_PUSH_ACCOUNT + (slot.depth + 16 * slot.domain) as usize % (ACCOUNTS - FIRST_PUSH_ACCOUNT),
    })
}
