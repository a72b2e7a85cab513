//! The one rule for warm-up: it is the first periods of a run that are slower than the usual one.
//!
//! The periods are steps. A process with no main loop is cut into equal shares of its GPU operations.

use cuflow_format::Interval;
use rayon::prelude::*;

use super::{median, rows_in};
use crate::View;
use crate::chunks::decoded::is_gpu_work;
use crate::select::filter::ProcessFilter;

/// A period is slow if it takes this many times the median.
const SLOW_RATIO: f64 = 1.25;
/// Warm-up is at most one period in this many.
const AT_MOST_ONE_IN: usize = 4;
const SHARES: u64 = 16;
/// With more operations than this, chunk headers say closely enough when they ran.
const MAX_OPERATIONS_READ: u64 = 1 << 18;
/// The lower limit that applies to a process with steps, where the shares matter less.
const FEW_OPERATIONS: u64 = 1 << 16;

/// How many of the first periods are warm-up, given the duration of each.
pub(super) fn length(periods: &[i64]) -> usize {
    let limit = median(periods.iter().copied()).unwrap_or(0) as f64 * SLOW_RATIO;
    let mut early = periods.iter().take(periods.len().div_ceil(AT_MOST_ONE_IN)).map(|&period| period as f64 > limit);
    // The very first period may be quick: it can begin at its first launch, or come before the program is compiled.
    match (early.next(), early.take_while(|&is_slow| is_slow).count()) {
        (Some(false) | None, 0) => 0,
        (_, later) => 1 + later,
    }
}

impl View<'_> {
    /// For each process, the time from the end of its set-up and warm-up to its last selected GPU operation.
    pub fn steady_times(&self) -> Vec<Interval> {
        self.filters.par_iter().map(|filter| self.steady_time(filter).unwrap_or_default()).collect()
    }

    fn steady_time(&self, filter: &ProcessFilter) -> Option<Interval> {
        let steps = self.steps_of(filter).steps;
        let first_steady = steps.all.get(steps.warm_up).map(|step| step.time.start);
        let bounds =
            self.equal_shares(filter, if first_steady.is_some() { FEW_OPERATIONS } else { MAX_OPERATIONS_READ });
        let (&first, &middle, &last) = (bounds.first()?, bounds.get(bounds.len() / 2)?, bounds.last()?);
        // A loop that begins after most of the work is not what the program is about.
        let start = first_steady.filter(|&start| start <= middle).unwrap_or_else(|| {
            let slow = length(&Vec::from_iter(bounds.windows(2).map(|pair| pair[1] - pair[0])));
            bounds[slow]
        });
        Some(Interval::new(start.max(first), last))
    }

    /// The moments that cut a process's selected operations into equal shares, from the first start to the last.
    fn equal_shares(&self, filter: &ProcessFilter, max_read: u64) -> Vec<i64> {
        let process = self.process(filter);
        let selected =
            filter.launch_windows.iter().map(|launch_window| launch_window.gpu).fold(filter.window, Interval::clip);
        let chunks = Vec::from_iter(self.chunks_of(filter, is_gpu_work));
        let mut starts = Vec::new();
        if rows_in(chunks.iter().copied()) <= max_read {
            for chunk in chunks.iter().filter_map(|entry| self.timeline.decoded(entry)) {
                starts.extend(chunk.rows().map(|row| (process.to_timeline(row.time()), 1)));
            }
        } else {
            starts
                .extend(chunks.iter().map(|entry| (process.to_timeline(entry.header.time), entry.header.rows.into())));
        }
        starts.retain(|(time, _)| time.overlaps(selected));
        starts.sort_by_key(|(time, _)| time.start);
        let total: u64 = starts.iter().map(|(_, operations)| operations).sum();
        let (mut bounds, mut before) = (Vec::new(), 0);
        for (time, operations) in &starts {
            bounds.extend((before * SHARES >= bounds.len() as u64 * total).then_some(time.start));
            before += operations;
        }
        bounds.extend(starts.last().map(|&(time, operations)| if operations > 1 { time.end } else { time.start }));
        bounds
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_the_slow_periods_at_the_start_and_at_most_a_quarter() {
        let cases: [&[i64]; 5] = [
            &[],
            &[9, 90, 9, 9, 9],
            &[12, 10, 10, 10],
            &[90, 13, 10, 90, 10, 10, 10, 10, 10],
            &[90, 90, 90, 9, 9, 9, 9, 9],
        ];
        assert_eq!(cases.map(super::length), [0, 2, 0, 2, 2]);
    }
}
