//! Steps that the program marked: by ranges named like a step, or by its optimiser.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use cuflow_format::{Interval, RangeStyle, Subject};
use cuflow_meaning::torch::{PROFILER_STEP, names_an_optimizer_step};
use cuflow_meaning::{RangeName, names_a_step};

use super::{Step, StepOrigin, StepSearch, Steps, in_batches, lag, launches, optimizers, rows_in};
use crate::catalog::ChunkEntry;
use crate::chunks::decoded::{holds_annotations, is_gpu_work};
use crate::{DecodedChunk, Row};

/// Reading stops at this many marks for each step that can be kept.
const MARKS_PER_STEP: usize = 8;
/// This many marks of each of this many names are searched for launches.
const MARKS_PROBED: usize = 8;
/// Small chunks share a frame of an archive, for which threads would otherwise wait.
const ROWS_AT_ONCE: u32 = 1 << 14;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Holds the range's name without its counter.
    Step(Arc<str>),
    Optimizer(Arc<str>),
    /// This and the following roles come from the ranges of `--pytorch`.
    Epoch,
    Batch,
    Forward,
    Backward,
}

pub(super) struct Mark {
    pub role: Role,
    pub time: Interval,
    pub thread: i64,
    number: Option<u64>,
}

pub(super) fn find(search: &StepSearch) -> Option<Steps> {
    let (mut marks, mut is_cut_short) = (Vec::new(), false);
    let (chunks, mut rows) = (search.chunks(holds_annotations), 0);
    let parts = Vec::from_iter(chunks.split_inclusive(|entry| {
        rows = if rows >= ROWS_AT_ONCE { 0 } else { rows } + entry.header.rows;
        rows >= ROWS_AT_ONCE
    }));
    in_batches(
        &parts,
        |part| (rows_in(part.iter().copied()), part.iter().flat_map(|entry| marks_in(search, entry)).collect()),
        |more| {
            is_cut_short = marks.len() > search.limit * MARKS_PER_STEP;
            marks.extend(more.into_iter().filter(|_| !is_cut_short));
            !is_cut_short
        },
    );
    marks.sort_by_key(|mark| (mark.time.start, Reverse(mark.time.end)));
    let (mut all, origin) = by_name(search, &marks).or_else(|| optimizers::find(&marks))?;
    let cross_pauses = all.iter().all(|step| search.is_paused_in(step.launches));
    all.retain(|step| cross_pauses || !search.is_paused_in(step.launches));
    let outlast_marks = lag::end_with_work(search, &mut all);
    Some(Steps { all, origin, is_cut_short, cross_pauses, outlast_marks, ..Steps::default() })
}

fn marks_in(search: &StepSearch, entry: &ChunkEntry) -> Vec<Mark> {
    let Some(chunk) = search.timeline.decoded(entry) else { return Vec::new() };
    let mut roles = foldhash::HashMap::default();
    let mark = |row: Row| {
        let (thread, domain) = match row {
            Row::Range(range) if matches!(range.style, RangeStyle::Nested | RangeStyle::Free) => {
                (range.thread, range.domain)
            }
            Row::Span(span) => (span.track, 0),
            _ => return None,
        };
        let known = roles.entry((chunk.annotation(row)?, domain)).or_insert_with(|| role(search, &chunk, row, domain));
        let ((role, number), time) = (known.clone()?, search.process.to_timeline(row.time()));
        let is_wanted = time.duration() > 0 && time.overlaps(search.window) && !row.is_open();
        (is_wanted && search.filter.shows_category(chunk.category(row))).then_some(Mark { role, time, thread, number })
    };
    chunk.rows().filter_map(mark).collect()
}

fn role(search: &StepSearch, chunk: &DecodedChunk, row: Row, domain: u32) -> Option<(Role, Option<u64>)> {
    let text = search.process.annotation(chunk, row)?;
    // Most names are operators, each with an id of its own.
    if text.starts_with("aten::") {
        return None;
    }
    if search.process.label(Subject::Domain, domain.into(), None) == Some("PyTorch") {
        let role = match text {
            "DataLoader start" => Role::Epoch,
            "DataLoader wait" => Role::Batch,
            "backward" => Role::Backward,
            _ if text.starts_with("forward (") => Role::Forward,
            _ if text.starts_with("optimizer (") => Role::Optimizer(text.into()),
            _ => return None,
        };
        return Some((role, None));
    }
    let RangeName { name, counters } = search.process.phase_name(chunk, row)?;
    if names_an_optimizer_step(&name) {
        return Some((Role::Optimizer(name.into()), None));
    }
    let own = counters.iter().rev().find(|(key, _)| !matches!(*key, "op_id" | "seq" | "input_op_ids"));
    let number = own.and_then(|(_, value)| value.split('/').next()?.parse().ok());
    names_a_step(&name).then(|| (Role::Step(name.into()), number))
}

/// torch.profiler's steps, or else the name and thread that cover the most time.
fn by_name(search: &StepSearch, marks: &[Mark]) -> Option<(Vec<Step>, StepOrigin)> {
    let mut series = BTreeMap::<_, Vec<&Mark>>::new();
    for mark in marks {
        if let Role::Step(name) = &mark.role {
            let outermost = series.entry((name, mark.thread)).or_default();
            outermost.extend(outermost.last().is_none_or(|last| last.time.end <= mark.time.start).then_some(mark));
        }
    }
    // A single range with no counter may well hold the whole loop, so it is not taken for a step.
    series.retain(|_, marks| marks.len() > 1 || marks[0].number.is_some());
    // A profiler that is stopped leaves a last step with nothing in it. Ranges that never launch anything are no steps.
    if !search.chunks(is_gpu_work).is_empty() {
        let is_empty = |mark: &Mark| !launches::any_in(search, mark.time);
        let is_working =
            |marks: &[&Mark]| !marks.iter().step_by(marks.len().div_ceil(MARKS_PROBED)).all(|it| is_empty(it));
        let mut longest_first = Vec::from_iter(series.iter().map(|(&key, marks)| (Reverse(marks.len()), key)));
        longest_first.sort_unstable();
        for (_, key) in longest_first.into_iter().take(MARKS_PROBED) {
            let Some(mut marks) = series.remove(&key).filter(|marks| is_working(marks)) else { continue };
            marks.pop_if(|last| is_empty(last));
            series.extend((!marks.is_empty()).then_some((key, marks)));
        }
    }
    let covered = |marks: &[&Mark]| marks.iter().map(|mark| mark.time.duration()).sum::<i64>();
    let ((name, _), marks) = series
        .into_iter()
        .max_by_key(|((name, _), marks)| (name.starts_with(PROFILER_STEP), marks.len() > 1, covered(marks)))?;
    let counts_up = marks[0].number.is_some() && marks.is_sorted_by(|a, b| a.number < b.number);
    let step = |(mark, index): (&Mark, u64)| {
        Step::new(mark.number.filter(|_| counts_up).unwrap_or(index), mark.time, mark.time)
    };
    Some((marks.into_iter().zip(0..).map(step).collect(), StepOrigin::Marked(name.to_string())))
}
