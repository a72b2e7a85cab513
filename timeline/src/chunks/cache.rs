//! Keeps recently decoded chunks, because neighbouring time slices and link lookups want the same ones.
//!
//! The cache starts small, so that a new chunk reuses memory that is still in the processor's cache. It grows when a
//! chunk is needed again soon after it was evicted, and shrinks slowly while none is.

use std::collections::VecDeque;
use std::collections::hash_map::Entry::Occupied;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::DecodedChunk;

const MOST_BYTES_PER_THREAD: usize = 24 << 20;
/// Enough for a chunk of kernels and the calls that launched them.
const LEAST_BYTES_PER_THREAD: usize = 1 << 20;
/// The budget gives back a byte for each this many that are evicted, so about one chunk in this many is decoded twice.
const SHRINKS_ONE_IN: usize = 32;
/// In one request, since other threads wait meanwhile.
const MOST_SPARED: usize = 8;

/// Holds None if the chunk is damaged.
type Slot = Arc<OnceLock<Option<Arc<DecodedChunk>>>>;

#[derive(Default)]
pub(crate) struct Cache(Mutex<State>);

#[derive(Default)]
struct State {
    entries: foldhash::HashMap<u64, Entry>,
    bytes: usize,
    /// Their keys, in the order that they are considered for eviction.
    queue: VecDeque<u64>,
    /// The decoded size of all selected chunks, if that is known.
    needed: Option<usize>,
    holds_all: bool,
    /// The bytes by which the budget has grown.
    extra: usize,
    /// Recently evicted chunks, each with the value that `dropped_bytes` had when it was evicted.
    dropped: foldhash::HashMap<u64, usize>,
    dropped_bytes: usize,
}

struct Entry {
    slot: Slot,
    bytes: usize,
    /// It has been asked for since it was decoded, or last spared.
    is_used: bool,
}

impl Cache {
    /// Limits the cache to about `bytes` from now on. Otherwise a search of the whole trace, such as the one for steps,
    /// would fill it with chunks that a narrow selection never reads again.
    pub fn expect(&self, bytes: usize) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).needed = Some(bytes);
    }

    /// Makes room for good for all of a trace whose chunks take `bytes`, if that is little. Returns whether it is.
    pub fn hold_all(&self, bytes: usize) -> bool {
        let is_little = bytes <= MOST_BYTES_PER_THREAD;
        self.0.lock().unwrap_or_else(PoisonError::into_inner).holds_all = is_little;
        is_little
    }

    /// `read` runs outside the lock, and once however many threads ask at the same time.
    pub fn get(
        &self,
        key: u64,
        bytes: usize,
        read: impl FnOnce() -> Option<DecodedChunk>,
    ) -> Option<Arc<DecodedChunk>> {
        let (slot, evicted) = self.0.lock().unwrap_or_else(PoisonError::into_inner).slot(key, bytes);
        // Outside the lock, and before the new chunk needs their memory.
        drop(evicted);
        slot.get_or_init(|| read().map(Arc::new)).clone()
    }
}

impl State {
    fn slot(&mut self, key: u64, bytes: usize) -> (Slot, Vec<Entry>) {
        let [least, most] =
            [LEAST_BYTES_PER_THREAD, MOST_BYTES_PER_THREAD].map(|bytes| bytes * (rayon::current_num_threads() + 2));
        let entry = self.entries.entry(key).or_insert_with(|| {
            self.bytes += bytes;
            if self.dropped.remove(&key).is_some_and(|then| self.dropped_bytes - then < most) {
                self.extra += bytes;
            }
            self.queue.push_back(key);
            Entry { slot: Slot::default(), bytes, is_used: false }
        });
        entry.is_used = entry.slot.get().is_some();
        let slot = entry.slot.clone();
        let budget = (2 * least + self.extra).min(self.needed.unwrap_or(most).saturating_add(least)).min(most);
        let evicted = self.shrink_towards(if self.holds_all { usize::MAX } else { budget });
        if self.dropped.len() == self.dropped.capacity() && !evicted.is_empty() {
            self.dropped.retain(|_, then| self.dropped_bytes - *then < most);
            self.dropped.reserve(self.dropped.len());
        }
        (slot, evicted)
    }

    /// The oldest go first, but for those that were asked for again. Those in use stay too: evicting one would free
    /// nothing, and the next reader would have to decode it again.
    fn shrink_towards(&mut self, bytes: usize) -> Vec<Entry> {
        let is_idle =
            |slot: &Slot| slot.get().is_some_and(|chunk| chunk.iter().all(|chunk| Arc::strong_count(chunk) == 1));
        let (mut evicted, mut spared) = (Vec::new(), 0);
        while let Some(key) = self.queue.pop_front_if(|_| self.bytes > bytes && spared < MOST_SPARED) {
            let Occupied(mut entry) = self.entries.entry(key) else { continue };
            if std::mem::take(&mut entry.get_mut().is_used) || !is_idle(&entry.get().slot) {
                self.queue.push_back(key);
                spared += 1;
                continue;
            }
            let freed = entry.get().bytes;
            evicted.push(entry.remove());
            (self.bytes, self.dropped_bytes) = (self.bytes - freed, self.dropped_bytes + freed);
            self.dropped.insert(key, self.dropped_bytes);
            self.extra = self.extra.saturating_sub(freed / SHRINKS_ONE_IN);
        }
        evicted
    }
}
