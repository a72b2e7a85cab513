//! How far a process had got on each of its communicators.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_format::{Event, Range};

use super::EndReader;
use crate::Collective;

/// The last half million ranges or so.
const CHUNKS_READ: usize = 64;

impl EndReader<'_> {
    /// The last collective that the process called on each communicator.
    pub(super) fn last_collectives(&self) -> Vec<Collective> {
        let mut chunks = Vec::from_iter(self.process.chunks_of(|kind| kind == Range::KIND));
        chunks.sort_by_key(|entry| Reverse(entry.header.time.end));
        let mut last = BTreeMap::<String, Collective>::new();
        for chunk in self.decode_all(chunks.into_iter().take(CHUNKS_READ)) {
            for collective in chunk.rows().filter_map(|row| Collective::of(&chunk, row)) {
                let Some((communicator, sequence)) = collective.identity() else { continue };
                if last.get(communicator).is_none_or(|known| known.sequence < Some(sequence)) {
                    last.insert(communicator.into(), collective);
                }
            }
        }
        last.into_values().collect()
    }
}
