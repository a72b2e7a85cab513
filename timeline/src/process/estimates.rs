//! The GPU work that `--light` did not time.

use cuflow_format::{ESTIMATE_ERROR, Interval, NoteKind, Number, Value};

use crate::{DecodedChunk, Process, Row, View};

impl Process {
    /// Whether some of its GPU work may have an [`DecodedChunk::estimate_error`].
    pub fn is_light(&self) -> bool {
        self.description.as_ref().is_some_and(|batch| batch.rows[0].is_light)
    }

    /// When `--light` left all GPU work to CUPTI.
    pub(crate) fn details(&self) -> impl Iterator<Item = Interval> {
        self.notes.iter().filter(|note| note.kind == NoteKind::Detail).filter_map(|note| self.time_of(note))
    }
}

impl DecodedChunk {
    /// The standard error of a duration that was estimated, and not measured.
    pub fn estimate_error(&self, row: Row) -> Option<i64> {
        let Value::Number(Number::Uint(error)) = self.arg(row, ESTIMATE_ERROR)? else { return None };
        error.try_into().ok()
    }
}

impl View<'_> {
    pub fn has_estimates(&self) -> bool {
        self.processes().zip(self.process_indexes()).any(|(process, index)| {
            let span = self.span_of(index);
            process.is_light() && !process.details().any(|detail| detail.start <= span.start && span.end <= detail.end)
        })
    }

    /// The latest time in which no process's GPU work was estimated.
    pub fn latest_detail(&self) -> Option<Interval> {
        let latest =
            self.processes().filter(|it| it.is_light()).map(|process| process.details().max_by_key(|it| it.end));
        latest.collect::<Option<Vec<_>>>()?.into_iter().reduce(Interval::clip).filter(|time| time.duration() > 0)
    }

    /// For a timeline, on which an estimate would pass for a measurement.
    pub fn without_estimates(mut self) -> Self {
        for filter in &mut self.filters {
            filter.hides_estimates = self.timeline.processes[filter.process].is_light();
        }
        self
    }
}
