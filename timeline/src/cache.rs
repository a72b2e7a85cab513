//! Keeps recently decoded chunks, because neighbouring slabs and link lookups want the same ones.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::Page;

const BYTES_PER_THREAD: usize = 24 << 20;

/// Holds none for a chunk that is damaged.
type Slot = Arc<OnceLock<Option<Arc<Page>>>>;

#[derive(Default)]
pub(crate) struct Cache(Mutex<State>);

#[derive(Default)]
struct State {
    entries: foldhash::HashMap<u64, Entry>,
    bytes: usize,
    uses: u64,
}

struct Entry {
    slot: Slot,
    bytes: usize,
    last_use: u64,
}

impl Cache {
    /// `read` runs outside the lock, and once however many threads ask at the same time.
    pub fn get(&self, key: u64, bytes: usize, read: impl FnOnce() -> Option<Page>) -> Option<Arc<Page>> {
        let slot = self.0.lock().unwrap_or_else(PoisonError::into_inner).slot(key, bytes);
        slot.get_or_init(|| read().map(Arc::new)).clone()
    }
}

impl State {
    fn slot(&mut self, key: u64, bytes: usize) -> Slot {
        self.uses += 1;
        let entry = self.entries.entry(key).or_insert_with(|| {
            self.bytes += bytes;
            Entry { slot: Slot::default(), bytes, last_use: 0 }
        });
        entry.last_use = self.uses;
        let slot = entry.slot.clone();
        let budget = BYTES_PER_THREAD * (rayon::current_num_threads() + 2);
        if self.bytes > budget {
            // An eighth at a time, so that the sort is rare even when chunks are tiny.
            self.shrink_to(budget - budget / 8);
        }
        slot
    }

    fn shrink_to(&mut self, bytes: usize) {
        let mut by_age: Vec<_> = self.entries.iter().map(|(&key, entry)| (entry.last_use, key)).collect();
        by_age.sort_unstable();
        for (_, key) in by_age {
            if self.bytes <= bytes {
                break;
            }
            self.bytes -= self.entries.remove(&key).map_or(0, |entry| entry.bytes);
        }
    }
}
