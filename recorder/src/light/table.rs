//! The kinds of operation that may pass untimed, in a hash table that is read with no lock and never loses an entry.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use foldhash::quality::FixedState;

use super::functions::Shape;
use super::kinds::History;
use super::sampling::Kind;
use crate::os::cold_path;
use crate::os::pages::prefetch_for_read;

pub const INDEX_BITS: u32 = 12;
const LENGTH: usize = 1 << INDEX_BITS;
/// A search ends at an empty entry, so many must be left.
pub const MAX_KINDS: usize = LENGTH / 2;
const WEIGHT_MASK: u64 = (1 << 21) - 1;

#[repr(C)]
pub struct Table {
    entries: [Entry; LENGTH],
    kinds: [OnceLock<Arc<Kind>>; LENGTH],
}

#[repr(align(16))]
struct Entry {
    /// The upper bits of a kind's [`Key`], and its weight. Zero while empty.
    weighted_key: AtomicU64,
    /// The index of the kind that came after it last time.
    next: AtomicUsize,
}

/// A hash that stands for a kind. A new kind is taken for another less than once in 10^12 times.
#[derive(Clone, Copy)]
pub struct Key(u64);

impl Key {
    #[inline(always)]
    pub fn of(shape: &Shape, history: History) -> Self {
        let (state, join) = (FixedState::default(), |low: u32, high: u32| u64::from(low) | u64::from(high) << 32);
        let hash = match *shape {
            // As words, since a derived hash would loop over bytes.
            Shape::Kernel { function, grid: [x, y, z], block: [width, height, depth], shared_bytes } => {
                state.hash_one((history, function, join(x, y), join(z, width), join(height, depth), shared_bytes))
            }
            _ => state.hash_one((history, shape)),
        };
        Self(hash | (WEIGHT_MASK + 1))
    }
}

impl Table {
    /// Straight on the heap, since the program's stack may be small.
    pub fn new() -> Arc<Self> {
        let mut table = Arc::<Self>::new_zeroed();
        let start = Arc::get_mut(&mut table).expect("it is new").as_mut_ptr();
        // SAFETY: zeros are valid entries, and each of the kinds is written.
        unsafe {
            (0..LENGTH).for_each(|index| (&raw mut (*start).kinds[index]).write(OnceLock::new()));
            table.assume_init()
        }
    }

    /// The kind's index and weight, or else the index at which it belongs.
    #[inline(always)]
    pub fn find(&self, Key(key): Key) -> Result<(usize, i64), usize> {
        let mut index = key as usize % LENGTH;
        loop {
            let entry = self.entries[index].weighted_key.load(Relaxed);
            if entry ^ key <= WEIGHT_MASK {
                return Ok((index, (entry & WEIGHT_MASK) as i64));
            }
            cold_path();
            if entry == 0 {
                return Err(index);
            }
            index = (index + 1) % LENGTH;
        }
    }

    /// Fetches the entry that is likely to be looked for after `found`, since it has left the caches since its last use.
    #[inline(always)]
    pub fn expect_next(&self, previous: usize, found: usize) {
        let entry = |index: usize| &self.entries[index % LENGTH];
        if entry(previous).next.load(Relaxed) != found {
            cold_path();
            entry(previous).next.store(found, Relaxed);
        }
        prefetch_for_read(std::ptr::from_ref(entry(entry(found).next.load(Relaxed))).cast());
    }

    /// Under its shard's lock, and at most [`MAX_KINDS`] times. Returns whether it is new.
    pub fn insert(&self, key: Key, kind: &Arc<Kind>) -> bool {
        let Err(index) = self.find(key) else { return false };
        self.kinds[index].get_or_init(|| kind.clone());
        self.entries[index].weighted_key.store(with_turns(key.0, kind), Relaxed);
        true
    }

    /// Until [`Self::update_weights`].
    pub fn put_off_turns(&self, key: Key, kind: &Kind) {
        let Ok((index, _)) = self.find(key) else { return };
        self.entries[index].weighted_key.store(with_weight(key.0, kind.weight()), Relaxed);
    }

    pub fn kind(&self, index: usize) -> &Arc<Kind> {
        self.kinds[index].wait()
    }

    /// Follows the kinds' latest times.
    pub fn update_weights(&self) {
        for (index, entry) in self.entries.iter().map(|it| &it.weighted_key).enumerate() {
            let old = entry.load(Relaxed);
            if old != 0 && old != with_turns(old, self.kind(index)) {
                entry.store(with_turns(old, self.kind(index)), Relaxed);
            }
        }
    }
}

fn with_weight(entry: u64, weight: i64) -> u64 {
    entry & !WEIGHT_MASK | (weight as u64).min(WEIGHT_MASK)
}

fn with_turns(entry: u64, kind: &Kind) -> u64 {
    with_weight(entry, kind.weight().max(kind.turn_weight()))
}

#[cfg(test)]
mod tests {
    use cuflow_format::Interval;

    use super::super::pairs::Measured;
    use super::*;

    #[test]
    fn like_kernels_get_keys_that_differ_and_spread() {
        let key = |bits: u32| {
            let [function, before, x, y, z, width, height, depth, shared] =
                std::array::from_fn(|at| bits >> (2 * at) & 3);
            let (grid, block) = ([1 + x, 1 + (y << 16), 1 + z], [32 << width, 1 + height, 1 + depth]);
            let function = 0x5600_0000_0000 + 0x400 * function as usize;
            let shape = Shape::Kernel { function, grid, block, shared_bytes: 1024 * shared };
            Key::of(&shape, History(u64::from(0x400 * (before & 1)) << 32 | u64::from(0x200 * (before & 2)))).0
        };
        let (keys, mut at_index) = (Vec::from_iter((0..1 << 18).map(key)), vec![0; LENGTH]);
        assert_eq!(foldhash::HashSet::from_iter(keys.iter().map(|key| key & !WEIGHT_MASK)).len(), keys.len());
        keys.iter().for_each(|&key| at_index[key as usize % LENGTH] += 1);
        assert!(at_index.iter().all(|count| (24..=104).contains(count)));
    }

    #[test]
    fn a_full_table_gives_each_kernel_its_own_kind_and_latest_weight() {
        const LONG: i64 = 2_000_000;
        let shape = |x| Shape::Kernel { function: 64, grid: [x, 1, 1], block: [1; 3], shared_bytes: 0 };
        let (table, key) = (Table::new(), |x| Key::of(&shape(x), History::NONE));
        for x in 0..MAX_KINDS as u32 {
            let kind = Arc::new(Kind::new(shape(x), 0, Some(Arc::default())));
            kind.learn_facts(Default::default);
            assert!(table.insert(key(x), &kind) && !table.insert(key(x), &kind));
            let time = Interval::new(0, LONG + i64::from(x));
            kind.add_pair(Measured { time, was_far_behind: true, ..Measured::default() });
        }
        table.update_weights();
        for x in 0..MAX_KINDS as u32 {
            let (index, weight) = table.find(key(x)).unwrap();
            assert!(table.kind(index).shape == shape(x) && weight == LONG + i64::from(x));
            assert!(table.find(Key::of(&shape(x), History(64))).is_err());
        }
    }
}
