//! Sums up runs of operations whose gaps are nothing but launches coming late, so that the serial merge can take each
//! run at once.

use std::ops::Range;

use cuflow_format::Interval;

use super::blame::{GapRun, late_only};
use super::map::Partial;
use crate::operations::{Operation, OperationKind};
use crate::steady::{Cursor, SteadyState};

/// A run that follows a wait is taken operation by operation after all, so it should be short.
const MAX_OPERATIONS: usize = 64;

/// Operations of one GPU, with no host event between them.
pub(super) struct Run {
    pub operations: Range<usize>,
    /// How many of [`Partial::gaps`] are its own, or earlier.
    pub gaps_end: usize,
    /// The thread that launched them, and the start of its latest launch.
    pub launcher: Option<(i64, i64)>,
    pub late: GapRun,
    /// What they add to its busy time.
    pub busy: i64,
}

impl Partial {
    #[inline(never)]
    pub(super) fn find_runs(&self, operations: &[Operation], steady: Option<&SteadyState>) -> Vec<Run> {
        let (mut runs, mut cursor) = (Vec::new(), Cursor::default());
        let mut is_steady = |gap: Interval| steady.is_some_and(|steady| steady.holds_next(gap, &mut cursor));
        let mut host_events = self.host_events.iter().map(|event| event.0).peekable();
        let mut inherited = self.inherited_gaps.iter().map(|gap| gap.0).peekable();
        let (mut first, mut gaps_end) = (0, 0);
        while first < operations.len() {
            while host_events.next_if(|&before| before <= first).is_some() {}
            while inherited.next_if(|&index| index < first).is_some() {}
            let limits = host_events.peek().into_iter().chain(inherited.peek()).copied();
            let end = limits.fold(operations.len().min(first + MAX_OPERATIONS), usize::min);
            let run = self.longest_run(&operations[..end], first, gaps_end, &mut is_steady);
            if run.operations.is_empty() {
                self.next_breakdown(&mut gaps_end, first);
                first += 1;
            } else {
                (first, gaps_end) = (run.operations.end, run.gaps_end);
                runs.push(run);
            }
        }
        runs
    }

    /// It is empty if the operation at `first` must be taken by itself.
    #[inline(always)]
    fn longest_run(
        &self,
        operations: &[Operation],
        first: usize,
        mut gaps_end: usize,
        mut is_steady: impl FnMut(Interval) -> bool,
    ) -> Run {
        let (mut end, mut launcher, mut late) = (first, None::<(i64, i64)>, GapRun::default());
        for operation in &operations[first..] {
            let mut later_gaps_end = gaps_end;
            let Some(own) = late_only(&self.breakdown[self.next_breakdown(&mut later_gaps_end, end)]) else { break };
            let fits = operation.host_copy.is_none()
                && operation.kind != OperationKind::PageableCopy
                && operation.device == operations[first].device
                && launcher.zip(operation.launch).is_none_or(|((thread, _), launch)| thread == launch.thread)
                && late.join(GapRun::of(operation.gap(), own, &mut is_steady));
            if !fits {
                break;
            }
            if let Some(launch) = operation.launch {
                launcher = Some((launch.thread, launcher.map_or(launch.start, |(_, start)| start.max(launch.start))));
            }
            (end, gaps_end) = (end + 1, later_gaps_end);
        }
        let busy = operations[first..end].iter().map(|it| it.added_busy_time().duration()).sum();
        Run { operations: first..end, gaps_end, launcher, late, busy }
    }

    /// The part of [`Partial::breakdown`] of an operation. `gaps_end` counts the gaps before it, and then its own too.
    #[inline(always)]
    pub(super) fn next_breakdown(&self, gaps_end: &mut usize, operation: usize) -> Range<usize> {
        let start = gaps_end.checked_sub(1).map_or(0, |last| self.gaps[last].breakdown_end as usize);
        let gap = self.gaps.get(*gaps_end).filter(|gap| gap.operation as usize == operation);
        *gaps_end += usize::from(gap.is_some());
        start..gap.map_or(start, |gap| gap.breakdown_end as usize)
    }
}
