//! A map for loops over events, where a few keys come again and again.

use std::hash::{Hash, Hasher};
use std::ops::{Index, IndexMut};

const RECENT_BITS: u32 = 8;

/// Numbers its keys from zero, in the order that they are first met.
#[derive(Clone)]
pub struct DenseMap<K, V = ()> {
    entries: Vec<(K, V)>,
    indexes: foldhash::HashMap<K, u32>,
    /// A cache in front of `indexes`: for each value of a cheap hash, the index of the last key that had it.
    recent: Box<[u32; 1 << RECENT_BITS]>,
    last: usize,
}

impl<K, V> Default for DenseMap<K, V> {
    fn default() -> Self {
        Self { entries: Vec::new(), indexes: Default::default(), recent: Box::new([0; _]), last: 0 }
    }
}

/// A collision costs only a lookup in the real table.
struct CheapHasher(u64);

impl Hasher for CheapHasher {
    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0 >> (u64::BITS - RECENT_BITS)
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        for part in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..part.len()].copy_from_slice(part);
            self.0 = (self.0 ^ u64::from_le_bytes(word)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        }
    }
}

impl<K: Copy + Eq + Hash, V> DenseMap<K, V> {
    /// `new` makes the value if the key is new.
    #[inline(always)]
    pub fn index_of(&mut self, key: K, new: impl FnOnce() -> V) -> usize {
        let mut hasher = CheapHasher(0);
        key.hash(&mut hasher);
        let slot = hasher.finish() as usize;
        let index = self.recent[slot] as usize;
        if self.entries.get(index).is_some_and(|(known, _)| *known == key) {
            index
        } else {
            self.look_up(key, slot, new)
        }
    }

    /// The same, for a key that is most often the last one again, as a thread or a GPU is.
    #[inline(always)]
    pub fn index_of_repeated(&mut self, key: K, new: impl FnOnce() -> V) -> usize {
        if self.entries.get(self.last).is_none_or(|(known, _)| *known != key) {
            self.last = self.index_of(key, new);
        }
        self.last
    }

    #[inline(always)]
    pub fn entry(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V {
        let index = self.index_of(key, new);
        &mut self.entries[index].1
    }

    #[inline(always)]
    pub fn entry_of_repeated(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V {
        let index = self.index_of_repeated(key, new);
        &mut self.entries[index].1
    }

    #[inline(always)]
    pub fn find(&self, key: K) -> Option<usize> {
        self.indexes.get(&key).map(|&index| index as usize)
    }

    #[cold]
    fn look_up(&mut self, key: K, slot: usize, new: impl FnOnce() -> V) -> usize {
        self.recent[slot] = *self.indexes.entry(key).or_insert_with(|| {
            self.entries.push((key, new()));
            self.entries.len() as u32 - 1
        });
        self.recent[slot] as usize
    }

    pub fn entries(&self) -> &[(K, V)] {
        &self.entries
    }

    pub fn into_entries(self) -> Vec<(K, V)> {
        self.entries
    }
}

impl<K, V> Index<usize> for DenseMap<K, V> {
    type Output = V;

    #[inline]
    fn index(&self, index: usize) -> &V {
        &self.entries[index].1
    }
}

impl<K, V> IndexMut<usize> for DenseMap<K, V> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut V {
        &mut self.entries[index].1
    }
}
