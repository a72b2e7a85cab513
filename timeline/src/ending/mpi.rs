//! A process that has long been in a call of MPI.

use std::cmp::Reverse;

use cuflow_format::{Event, Range};
use serde::Serialize;

use super::{EndReader, SECOND};
use crate::MpiCall;

/// Ranks wait for each other all the time. It is a hang once none has done anything for this long.
const QUIET: i64 = 5 * SECOND;
const CHUNKS_READ: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct MpiWait {
    #[serde(flatten)]
    pub call: MpiCall<String>,
    pub waited_ns: i64,
}

impl EndReader<'_> {
    /// The oldest call that it is still in.
    pub(super) fn mpi_wait(&self) -> Option<MpiWait> {
        let waits = self.open_at_end(&[Range::KIND], |chunk, row| {
            Some((row.time().start, MpiCall::of(chunk, row)?.map(String::from)))
        });
        let (start, call) = waits.into_iter().min_by_key(|(start, _)| *start)?;
        Some(MpiWait { call, waited_ns: self.since(start) })
    }

    pub(super) fn has_long_waited_in_mpi(&self) -> bool {
        self.is_our_recording() && self.mpi_wait().is_some_and(|wait| wait.waited_ns >= QUIET)
    }

    /// Whether it began or finished anything shortly before `end`, which is in timeline time.
    pub(super) fn is_busy_at(&self, end: i64) -> bool {
        let mut chunks = Vec::from_iter(self.process.chunks_of(crate::chunks::decoded::shows_progress));
        chunks.sort_by_key(|entry| Reverse(entry.header.time.end));
        self.decode_all(chunks.into_iter().take(CHUNKS_READ)).any(|chunk| {
            let times = chunk.rows().map(|row| (row.is_open(), self.process.to_timeline(row.time())));
            times.map(|(is_open, time)| if is_open { time.start } else { time.end }).any(|time| end - time < QUIET)
        })
    }
}
