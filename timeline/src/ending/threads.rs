//! The calls and ranges that a process's threads were in.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_format::{Call, Event, Interval, Kind, Range, RangeStyle, Subject};

use super::{EndReader, OpenSpan, SECOND, ThreadState};
use crate::{Author, Collective, DecodedChunk, Row};

/// Closing a recording takes up to this long. A call or range that was cut off earlier ended because its thread did.
const CLOSING: i64 = SECOND / 4;

impl EndReader<'_> {
    /// What `describe` makes of each row of these kinds that is open when the trace ends.
    pub(super) fn open_at_end<T>(&self, kinds: &[Kind], describe: impl Fn(&DecodedChunk, Row) -> Option<T>) -> Vec<T> {
        let from = self.now.saturating_sub(CLOSING).max(self.last_pause().map_or(i64::MIN, |at| at.saturating_add(1)));
        let chunks = self.process.chunks_of(|kind| kinds.contains(&kind)).filter(|it| it.header.time.end >= from);
        let mut open = Vec::new();
        for chunk in self.decode_all(chunks) {
            open.extend(
                chunk
                    .rows()
                    .filter(|row| row.is_open() && row.time().end >= from)
                    .filter_map(|row| describe(&chunk, row)),
            );
        }
        open
    }

    /// Threads that are in a call come first.
    pub(super) fn threads(&self) -> Vec<ThreadState> {
        let mut open = self.open_at_end(&[Call::KIND, Range::KIND], |chunk, row| match row {
            Row::Call(call) => {
                Some((call.time.start, call.thread, true, self.process.symbol(call.name).short.to_string()))
            }
            Row::Range(range) if is_nvtx(range) => {
                Some((range.time.start, range.thread, false, chunk.text(range.name).into()))
            }
            _ => None,
        });
        open.sort_by_key(|&(start, ..)| start);
        open.dedup();

        let mut threads = BTreeMap::new();
        let new = |id| ThreadState {
            id,
            name: self.process.label(Subject::Thread, id, None).map(String::from),
            ..ThreadState::default()
        };
        for (start, id, is_call, name) in open {
            let thread = threads.entry(id).or_insert_with(|| new(id));
            let open = OpenSpan { name, waited_ns: self.since(start) };
            if is_call { _ = thread.call.get_or_insert(open) } else { thread.ranges.push(open) }
        }
        for (id, last) in self.last_stacks() {
            // Libraries keep threads that always wait.
            let is_users = last.lines.iter().any(|line| line.author >= Author::Unknown);
            if is_users || last.of_worker || id == self.process.pid || threads.contains_key(&id) {
                let thread = threads.entry(id).or_insert_with(|| new(id));
                (thread.stack, thread.is_worker) = (last.lines, last.of_worker);
            }
        }
        let mut threads: Vec<_> = threads.into_values().collect();
        threads.sort_by_key(|thread| thread.call.is_none());
        threads
    }

    /// The ranges around a call on its thread, outermost first, and the collective that the innermost NCCL range names.
    pub(super) fn ranges_around(&self, call: &Call) -> (Vec<String>, Option<Collective>) {
        let holds = |time: Interval| time.overlaps(call.time) && time.cover(call.time) == time;
        let chunks = self.process.chunks_of(|kind| kind == Range::KIND).filter(|it| holds(it.header.time));
        let mut around = Vec::new();
        for chunk in self.decode_all(chunks) {
            around.extend(chunk.rows().filter_map(|row| match row {
                Row::Range(range) if is_nvtx(range) && range.thread == call.thread && holds(range.time) => {
                    Some((range.time, chunk.text(range.name).to_owned(), Collective::of(&chunk, row)))
                }
                _ => None,
            }));
        }
        around.sort_by_key(|(time, ..)| (time.start, Reverse(time.end)));
        around.dedup_by(|a, b| (a.0.start, &a.1) == (b.0.start, &b.1));
        let collective = around.iter_mut().rev().find_map(|(.., collective)| collective.take());
        (around.into_iter().map(|(_, name, _)| name).collect(), collective)
    }
}

fn is_nvtx(range: &Range) -> bool {
    matches!(range.style, RangeStyle::Nested | RangeStyle::Free)
}
