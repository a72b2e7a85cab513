//! Adjusts marked steps when the GPU lags. Marks are timed on the host, so they say nothing of a step's length if the
//! host runs ahead.

use cuflow_format::Interval;
use rayon::prelude::*;

use super::launches::{self, Launch, LaunchKind};
use super::{Step, StepSearch, rows_in};
use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;

/// A few chunks tell whether the GPU lags, so that the others are read only if it does.
const CHUNKS_PROBED: usize = 8;
/// Above `MANY_OPERATIONS`, at most one chunk in `SPARSE_STRIDE` is probed. The stride is a prime, because kinds of
/// chunk alternate.
const MANY_OPERATIONS: u64 = 1 << 17;
const SPARSE_STRIDE: usize = 11;
/// The GPU lags if more than one launch in `LATE_ONE_IN` finishes late. Late means after its step's mark ends, by more
/// than the mark's length divided by `LATE_BY_ONE_IN`. It also lags if a kernel is late in most steps, since warm-up may
/// hold nearly all launches.
const LATE_ONE_IN: usize = 20;
const LATE_BY_ONE_IN: i64 = 10;

/// If the GPU lags, ends each step with its work and begins the next no sooner. Returns whether it did.
pub(super) fn end_with_work(search: &StepSearch, steps: &mut [Step]) -> bool {
    let Some((first, last)) = steps.first().zip(steps.last()) else { return false };
    let (mut chunks, since) = (search.chunks(is_gpu_work), first.launches.start);
    let until = last.launches.end;
    chunks.retain(|entry| search.process.to_timeline(entry.header.time).end >= since);
    if search.lacks_calls || !lags(search, &chunks, steps) {
        return false;
    }
    let mut ends = vec![(i64::MIN, Interval::at(i64::MIN)); steps.len()];
    launches::for_each(search, &chunks, |launch| {
        if let Some((done, last_begun)) = index_of(&launch, steps).map(|index| &mut ends[index]) {
            // A step ends with its last kernel or the work after it. An earlier copy may be a prefetch, on a stream
            // that does not lag.
            let is_kernel = launch.kind == LaunchKind::Kernel;
            *done = if is_kernel { launch.done } else { launch.done.max(*done) };
            let start = launch.done.saturating_sub(1000 * i64::from(launch.work_microseconds));
            if is_kernel && start > last_begun.start {
                *last_begun = Interval::new(start, launch.done);
            }
        }
        launch.start < until
    });
    // The last launch may be on an idle stream beside the main queue. A queue that ends later only now and then is a
    // job that runs beside the steps.
    let queue_ends_later = 2 * ends.iter().filter(|(done, last_begun)| last_begun.end > *done).count() > ends.len();
    let done =
        ends.into_iter().map(|(done, last_begun)| if queue_ends_later { done.max(last_begun.end) } else { done });
    let mut earliest = i64::MIN;
    for (step, done) in steps.iter_mut().zip(done) {
        let start = step.time.start.max(earliest);
        step.time = Interval::new(start, step.time.end.max(done).max(start.saturating_add(1)));
        earliest = step.time.end;
    }
    true
}

fn lags(search: &StepSearch, chunks: &[&ChunkEntry], steps: &[Step]) -> bool {
    let lateness = |launch: Launch| {
        let index = index_of(&launch, steps)?;
        let mark = steps[index].time;
        Some((index, launch.kind, launch.done.saturating_sub(mark.end) > mark.duration() / LATE_BY_ONE_IN))
    };
    let stride = if rows_in(chunks.iter().copied()) > MANY_OPERATIONS { SPARSE_STRIDE } else { 1 };
    let probed = chunks.par_iter().step_by(chunks.len().div_ceil(CHUNKS_PROBED).max(stride));
    let all: Vec<_> = probed.flat_map_iter(|entry| launches::in_chunk(search, entry)).filter_map(lateness).collect();
    let mut by_step = foldhash::HashMap::<usize, bool>::default();
    for &(index, kind, is_late) in &all {
        *by_step.entry(index).or_default() |= is_late && kind == LaunchKind::Kernel;
    }
    all.iter().filter(|&&(.., is_late)| is_late).count() * LATE_ONE_IN > all.len()
        || by_step.values().filter(|&&is_late| is_late).count() * 2 > by_step.len()
}

fn index_of(launch: &Launch, steps: &[Step]) -> Option<usize> {
    let index = steps.partition_point(|step| step.launches.end <= launch.start);
    (steps.get(index)?.launches.start <= launch.start).then_some(index)
}
