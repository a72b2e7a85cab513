//! What each host thread was doing, back to when a GPU that is still idle fell idle.

use std::cell::Cell;
use std::cmp::Reverse;
use std::hash::Hash;

use cuflow_format::Interval;

/// A longer history is summed up: see [`History::compact`].
const MAX_HISTORY: usize = 1 << 15;
const MAX_SUMS: usize = 1 << 10;
/// Ranges that overlap without nesting can pile up. Those that have ended are cleared out at this depth.
const MAX_DEPTH: usize = 256;
const NEARBY: usize = 16;

#[derive(Default)]
pub struct History<T> {
    /// The end of each open span and the state inside it, outermost first.
    open: Vec<(i64, T)>,
    /// Each state, with the time that it began. It lasts until the next one.
    changes: Vec<(i64, T)>,
    /// The change that was last asked about. The next question is most often about one just after it.
    last_asked: Cell<usize>,
}

impl<T: Copy + Default + Ord + Hash> History<T> {
    /// Goes on from the spans that were open at the end of an earlier history.
    pub fn resume(open: &[(i64, T)]) -> Self {
        let mut history = Self { open: open.into(), ..Self::default() };
        history.note(i64::MIN, history.innermost());
        history
    }

    /// Each span that has not been closed, with its end.
    pub fn open(&self) -> &[(i64, T)] {
        &self.open
    }

    /// Makes room for this many more spans.
    pub fn reserve(&mut self, spans: usize) {
        self.changes.reserve(2 * spans);
    }

    /// Drops the changes within a stretch of time that will not be asked about.
    pub fn cut_out(&mut self, time: Interval) {
        let after = |moment: i64| self.changes.partition_point(|(start, _)| *start <= moment);
        let (first, end) = (after(time.start), after(time.end).saturating_sub(1));
        self.changes.drain(first..end.max(first));
        self.changes.shrink_to_fit();
    }

    /// `later` was made by [`History::resume`] from this one's open spans.
    pub fn append(&mut self, later: Self) {
        self.changes.extend_from_slice(&later.changes[usize::from(!self.changes.is_empty())..]);
        self.open = later.open;
    }

    /// The thread's state at `now`, which must not decrease from call to call.
    #[inline(always)]
    pub fn at(&mut self, now: i64) -> T {
        while let Some((end, _)) = self.open.pop_if(|(end, _)| *end <= now) {
            self.note(end, self.innermost());
        }
        self.innermost()
    }

    #[inline(always)]
    pub fn enter(&mut self, time: Interval, state: T) {
        if self.open.len() >= MAX_DEPTH {
            self.open.retain(|(end, _)| *end > time.start);
            self.open.truncate(MAX_DEPTH - 1);
        }
        self.open.push((time.end, state));
        self.note(time.start, state);
    }

    /// When a span may begin, and by when it must end, for [`History::pass_through`].
    #[inline]
    pub fn room(&self) -> std::ops::Range<i64> {
        let start = self.changes.last().map_or(i64::MIN, |(start, _)| start.saturating_add(1));
        start..self.open.last().map_or(i64::MAX, |(end, _)| *end)
    }

    /// A quick way to enter and leave spans that have a length, lie apart and in order, and have none inside them.
    #[inline]
    pub fn pass_through(&mut self, spans: impl Iterator<Item = (Interval, T)>) {
        let around = self.innermost();
        self.changes.extend(spans.flat_map(|(time, state)| [(time.start, state), (time.end, around)]));
    }

    #[inline]
    fn innermost(&self) -> T {
        self.open.last().map_or_else(T::default, |(_, state)| *state)
    }

    #[inline(always)]
    fn note(&mut self, time: i64, state: T) {
        match self.changes.last_mut() {
            Some((start, last)) if *start >= time => *last = state,
            _ => self.changes.push((time, state)),
        }
    }

    /// Cuts `time` into the intervals in which the thread did one thing. Call [`History::at`] with the end of `time`
    /// first.
    #[inline(always)]
    pub fn during(&self, time: Interval, mut each: impl FnMut(Interval, T)) {
        let mut next = self.changes_until(time.start);
        let (mut start, mut state) = (time.start, self.state_before(next));
        while let Some(&(change, to)) = self.changes.get(next).filter(|(change, _)| *change < time.end) {
            each(Interval::new(start, change), state);
            (start, state, next) = (change, to, next + 1);
        }
        self.last_asked.set(next.saturating_sub(1));
        if start < time.end {
            each(Interval::new(start, time.end), state);
        }
    }

    /// The state at a moment that [`History::at`] has reached.
    pub fn back_at(&self, moment: i64) -> T {
        self.state_before(self.changes_until(moment))
    }

    #[inline(always)]
    fn state_before(&self, change: usize) -> T {
        self.changes.get(change.wrapping_sub(1)).map_or_else(T::default, |(_, state)| *state)
    }

    /// How many changes come no later than `moment`.
    #[inline(always)]
    fn changes_until(&self, moment: i64) -> usize {
        let (has_come, first) = (|(start, _): &(i64, T)| *start <= moment, self.last_asked.get());
        let near = self.changes.get(first..).unwrap_or_default().iter().take(NEARBY).position(|it| !has_come(it));
        near.filter(|&count| count > 0).map_or_else(|| self.changes.partition_point(has_come), |count| first + count)
    }

    /// Drops the history that no later gap can need. `idle_since` holds, in order, the start of each gap that may still
    /// be explained. Returns whether any history is left.
    pub fn forget(&mut self, now: i64, idle_since: &[i64]) -> bool {
        self.at(now);
        let horizon = idle_since.first().map_or(now, |&first| first.min(now));
        self.changes.drain(..self.changes.partition_point(|(start, _)| *start <= horizon).saturating_sub(1));
        if self.changes.len() > MAX_HISTORY {
            self.compact(idle_since);
        }
        self.changes.len() > 1 || !self.open.is_empty()
    }

    /// Merges the intervals that have the same state, in all but the newest history. That keeps their sums and loses
    /// their order.
    fn compact(&mut self, cuts: &[i64]) {
        let recent = self.changes.len() - MAX_HISTORY / 4;
        let (first, last) = (self.changes[0].0, self.changes[recent].0);
        let inside = cuts.iter().copied().filter(|cut| (first + 1..last).contains(cut));
        let bounds: Vec<_> = [first].into_iter().chain(inside).chain([last]).collect();
        let mut summed = Vec::new();
        for pair in bounds.windows(2) {
            let mut sums = foldhash::HashMap::<T, i64>::default();
            self.during(Interval::new(pair[0], pair[1]), |time, state| {
                *sums.entry(state).or_default() += time.duration()
            });
            let mut sums = Vec::from_iter(sums);
            sums.sort_unstable_by_key(|&(state, length)| (Reverse(length), state));
            let mut start = pair[0];
            for (state, length) in sums.into_iter().take(MAX_SUMS) {
                summed.push((start, state));
                start += length;
            }
            summed.extend((start < pair[1]).then_some((start, T::default())));
        }
        self.changes.splice(..recent, summed);
    }
}
