//! The code that a process's threads were last seen in.

use std::collections::BTreeMap;

use cuflow_format::{Event, Sample};

use super::{EndReader, SECOND};
use crate::{Row, StackFrame};

/// A process that has no sample this near to its end was not being sampled.
const RECENT: i64 = SECOND;
/// The samples of a thread that waits for a core are written only once it has run again.
const LATE: i64 = SECOND / 10;

pub(super) struct LastStack {
    pub of_worker: bool,
    /// Outermost first.
    pub lines: Vec<StackFrame>,
}

impl EndReader<'_> {
    /// Each thread's stack, from the last time that the process was sampled.
    pub(super) fn last_stacks(&self) -> BTreeMap<i64, LastStack> {
        let from = self.now.saturating_sub(RECENT).max(self.last_pause().unwrap_or(i64::MIN));
        let chunks = self.process.chunks_of(|kind| kind == Sample::KIND).filter(|it| it.header.time.end > from);
        let mut samples = Vec::new();
        for chunk in self.decode_all(chunks) {
            samples.extend(chunk.rows().filter_map(|row| if let Row::Sample(it) = row { Some(*it) } else { None }));
        }
        // A live process may be caught between two threads of one round, so the round before counts too.
        let last_round = samples.iter().map(|sample| sample.time.start).max().unwrap_or(0);
        samples.retain(|sample| sample.time.end >= last_round.saturating_sub(if sample.of_worker { 0 } else { LATE }));
        samples.sort_by_key(|sample| sample.time.end);
        let stack = |sample: Sample| {
            let mut lines = Vec::from_iter(self.process.stack(sample.frame).map(|(_, line)| line.clone()));
            lines.reverse();
            (sample.thread, LastStack { of_worker: sample.of_worker, lines })
        };
        samples.into_iter().map(stack).collect()
    }
}
