//! Rows about inspected launches. They are not slices, so they are read apart from the time slices.

use cuflow_format::{Batch, Correlation, Event, Metric, Number, Symbol};

use crate::{Process, Timeline, View};

/// More than any GPU offers, so that a bad file cannot give each of many slices a huge list.
const MAX_METRICS: usize = 4096;

impl<'t> View<'t> {
    /// Visits rows about the selected launches, such as [`Metric`]s, a chunk at a time.
    pub fn counters<E: Event>(&self, mut visit: impl FnMut(&'t Process, &Batch<E>)) {
        for filter in &self.filters {
            let process = self.process(filter);
            let entries = self.chunks_of(filter, |kind| kind == E::KIND);
            for mut batch in entries.filter_map(|entry| self.timeline.batch::<E>(entry)) {
                batch.rows.retain(|row| {
                    let time = process.to_timeline(row.time());
                    filter.holds_work("kernel", time, Some(time.start))
                });
                visit(process, &batch);
            }
        }
    }
}

/// Identifies a launch. The name is needed because cuflow's own kernels run under the same correlation id.
type Launch = (Correlation, Symbol);

/// A process's metrics, by launch.
#[derive(Default)]
pub(crate) struct Metrics {
    batches: Vec<Batch<Metric>>,
    /// Each metric's launch, batch index and row index, sorted.
    by_launch: Vec<(Launch, u32, u32)>,
}

impl Metrics {
    pub fn read(timeline: &Timeline, process: &Process) -> Self {
        let mut all = Self::default();
        let entries = process.other_chunks.iter().filter(|entry| entry.header.kind == Metric::KIND);
        for (batch, number) in entries.filter_map(|entry| timeline.batch::<Metric>(entry)).zip(0..) {
            let by_launch =
                batch.rows.iter().zip(0..).filter_map(|(row, at)| Some(((row.correlation?, row.kernel), number, at)));
            all.by_launch.extend(by_launch);
            all.batches.push(batch);
        }
        all.by_launch.sort_unstable();
        all
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_launch.is_empty()
    }

    pub fn of(&self, launch: Launch) -> Vec<(&str, Number)> {
        let by_launch = &self.by_launch[self.by_launch.partition_point(|entry| entry.0 < launch)..];
        let named = |&(_, batch, row): &(_, u32, u32)| {
            let batch = &self.batches[batch as usize];
            let row = &batch.rows[row as usize];
            Some((batch.text(row.name), row.value?))
        };
        by_launch.iter().take_while(|entry| entry.0 == launch).take(MAX_METRICS).filter_map(named).collect()
    }
}
