//! The kinds of operation that may pass untimed, in a hash table that is read with no lock and never loses an entry.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use foldhash::quality::FixedState;

use super::copies::Transfer;
use super::functions::Shape;
use super::kinds::History;
use super::sampling::Kind;
use crate::os::pages::prefetch_for_read;
use crate::os::seldom;

pub const INDEX_BITS: u32 = 11;
const MAX_KINDS: usize = 1 << INDEX_BITS;
/// A search ends at an empty bucket, so many must be left.
const BUCKETS: usize = 2 * MAX_KINDS;
const WEIGHT_MASK: u64 = (1 << 21) - 1;

#[repr(C)]
pub struct Table {
    /// In the order in which they came, which is much as the program launches them. So they take few cache lines.
    entries: [Entry; MAX_KINDS],
    /// An entry's index plus one, or zero.
    buckets: [AtomicU16; BUCKETS],
    kinds: [OnceLock<Arc<Kind>>; MAX_KINDS],
    length: AtomicUsize,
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
        let mut hasher = FixedState::default().build_hasher();
        history.into_iter().for_each(|code| hasher.write_usize(code));
        match *shape {
            // Word by word, since a derived hash would loop over bytes.
            Shape::Kernel { function, grid, block, shared_bytes } => {
                hasher.write_usize(function);
                grid.into_iter().for_each(|size| hasher.write_u32(size));
                block.into_iter().for_each(|size| hasher.write_u32(size));
                hasher.write_u32(shared_bytes);
            }
            Shape::Copy(Transfer { direction, from, to, bytes, runs_in_call }) => {
                hasher.write_u64(bytes);
                [direction as u8, from as u8, to as u8, runs_in_call.into()]
                    .into_iter()
                    .for_each(|it| hasher.write_u8(it));
            }
            _ => shape.hash(&mut hasher),
        }
        Self(hasher.finish() | 1 << 63)
    }
}

impl Table {
    /// Straight on the heap, since the program's stack may be small.
    pub fn new() -> Arc<Self> {
        let mut table = Arc::<Self>::new_zeroed();
        let start = Arc::get_mut(&mut table).expect("it is new").as_mut_ptr();
        // SAFETY: zeros are valid for the atomics, and each of the kinds is written.
        unsafe {
            (0..MAX_KINDS).for_each(|index| (&raw mut (*start).kinds[index]).write(OnceLock::new()));
            table.assume_init()
        }
    }

    #[inline(always)]
    fn entry(&self, index: usize) -> &Entry {
        &self.entries[index % MAX_KINDS]
    }

    #[inline(always)]
    fn look_at(&self, index: usize, Key(key): Key) -> Option<(usize, i64)> {
        let entry = self.entry(index).weighted_key.load(Relaxed);
        (entry ^ key <= WEIGHT_MASK).then_some((index, (entry & WEIGHT_MASK) as i64))
    }

    /// The kind's index and weight. It is most likely the one that followed `previous` last time.
    #[inline(always)]
    pub fn find_after(&self, previous: usize, key: Key) -> Option<(usize, i64)> {
        self.look_at(self.entry(previous).next.load(Relaxed), key).or_else(|| seldom(|| self.find(key).ok()))
    }

    /// The kind's index and weight, or else the bucket in which it belongs.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Result<(usize, i64), usize> {
        let mut bucket = key.0 as usize % BUCKETS;
        while let Some(index) = self.buckets[bucket].load(Relaxed).checked_sub(1) {
            match self.look_at(index.into(), key) {
                Some(found) => return Ok(found),
                None => bucket = (bucket + 1) % BUCKETS,
            }
        }
        Err(bucket)
    }

    /// Fetches the entry that is likely to be looked for after `found`, since it has left the caches since its last use.
    #[inline(always)]
    pub fn expect_next(&self, previous: usize, found: usize) {
        if self.entry(previous).next.load(Relaxed) != found {
            self.entry(previous).next.store(found, Relaxed);
        }
        prefetch_for_read(std::ptr::from_ref(self.entry(self.entry(found).next.load(Relaxed))).cast());
    }

    pub fn is_full(&self) -> bool {
        self.length.load(Relaxed) == MAX_KINDS
    }

    /// Under its shard's lock, and only while it has room.
    pub fn insert(&self, key: Key, kind: &Arc<Kind>) {
        let Err(bucket) = self.find(key) else { return };
        let index = self.length.fetch_add(1, Relaxed);
        self.kinds[index].get_or_init(|| kind.clone());
        self.entries[index].weighted_key.store(with_weight(key.0, kind), Relaxed);
        self.buckets[bucket].store(index as u16 + 1, Relaxed);
    }

    pub fn kind(&self, index: usize) -> &Arc<Kind> {
        self.kinds[index].wait()
    }

    /// Follows the kinds' latest times.
    pub fn update_weights(&self) {
        for (index, entry) in self.entries.iter().map(|it| &it.weighted_key).enumerate() {
            let old = entry.load(Relaxed);
            if old != 0 && old != with_weight(old, self.kind(index)) {
                entry.store(with_weight(old, self.kind(index)), Relaxed);
            }
        }
    }
}

fn with_weight(entry: u64, kind: &Kind) -> u64 {
    entry & !WEIGHT_MASK | (kind.weight().max(kind.turn_weight()) as u64).min(WEIGHT_MASK)
}

#[cfg(test)]
mod tests {
    use cuflow_format::Interval;

    use super::super::pairs::Measured;
    use super::*;

    #[test]
    fn a_full_table_gives_each_kernel_its_own_kind_and_latest_weight() {
        const LONG: i64 = 2_000_000;
        let shape = |x| Shape::Kernel { function: 64, grid: [x, 1, 1], block: [1; 3], shared_bytes: 0 };
        let (table, key) = (Table::new(), |x| Key::of(&shape(x), [0; 2]));
        for x in 0..MAX_KINDS as u32 {
            let kind = Arc::new(Kind::new(shape(x), 0, None));
            assert!(!table.is_full());
            (0..2).for_each(|_| table.insert(key(x), &kind));
            let time = Interval::new(0, LONG + i64::from(x));
            kind.add_pair(Measured { time, was_far_behind: true, ..Measured::default() });
        }
        assert!(table.is_full());
        table.update_weights();
        for x in 0..MAX_KINDS as u32 {
            // Every other one is not the one that is expected.
            table.expect_next(0, x as usize & !1);
            let (index, weight) = table.find_after(0, key(x)).unwrap();
            assert!(table.kind(index).shape == shape(x) && weight == LONG + i64::from(x));
            assert!(table.find_after(0, Key::of(&shape(x), [0, 64])).is_none());
        }
    }
}
