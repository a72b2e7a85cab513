//! Where each thread of a process was in the program: its phases, operator and stack.

use std::sync::Arc;

use cuflow_format::{Interval, Role, Sample, Text};
use cuflow_meaning::torch::waits_for_workers;
use cuflow_meaning::waits_for_a_thread;
use cuflow_timeline::{Author, Event, Process, Row, StackFrame};

use super::events::STALL;
use super::label::{Labels, Place, ScopeId};
use crate::host::{History, SpanKind, describe};
use crate::strings::StringId;

/// A sample stands for short gaps up to this far from it.
const SAMPLE_REACH: i64 = 100_000_000;

#[derive(Clone, Copy)]
enum Kind {
    Span(SpanKind),
    Frame(Author),
    /// A call that waits for another thread, as Nsight Systems records them.
    Block,
}

#[derive(Default)]
struct Thread {
    history: History<Place>,
    /// Each with the moment that it was read, in order.
    samples: Vec<(i64, ScopeId)>,
    /// Those that fell in no long call and no stall.
    busy_samples: Vec<(i64, ScopeId)>,
    blocks: Vec<Interval>,
}

#[derive(Default)]
pub struct Places {
    threads: foldhash::HashMap<i64, Thread>,
    pub has_profiler_spans: bool,
    /// By the address of a chunk, so it is valid for one time slice.
    described: foldhash::HashMap<(usize, Text, Role), Option<(Kind, StringId)>>,
    /// By a sample's frame: its stack, and whether that waits for a DataLoader's workers.
    stacks: foldhash::HashMap<u64, (Option<ScopeId>, bool)>,
    /// By moment, the stack of one worker.
    workers: foldhash::HashMap<i64, ScopeId>,
    /// The thread and position of each sample that waits for them.
    waiting: Vec<(i64, usize)>,
}

impl Places {
    pub fn begin_time_slice(&mut self) {
        self.described.clear();
    }

    /// Takes events in order. Returns whether this one is a phase, an operator or a frame.
    pub fn add(&mut self, process: &Process, event: &Event, labels: &mut Labels) -> bool {
        let (name, role) = match event.row {
            Row::Sample(sample) => {
                self.add_sample(process, sample, sample.moment(event.time()), labels);
                return false;
            }
            Row::Range(range) if event.time().duration() > 0 => (range.name, Role::Unstated),
            Row::Span(span) if span.device.is_none() => (span.name, span.role),
            _ => return false,
        };
        let found = *self.described.entry((Arc::as_ptr(event.chunk).addr(), name, role)).or_insert_with(|| {
            let frame = if let Row::Span(span) = event.row { event.chunk.frame(span) } else { None };
            match frame {
                Some(frame) => Some((Kind::Frame(frame.author), labels.strings.intern(&frame.title()))),
                None if matches!(event.row, Row::Span(_)) && waits_for_a_thread(event.chunk.text(name)) => {
                    Some((Kind::Block, labels.strings.intern("")))
                }
                None => describe(process, event).map(|(kind, name)| (Kind::Span(kind), labels.strings.intern(&name))),
            }
        });
        let Some(((kind, name), thread)) = found.zip(event.row.thread()) else { return false };
        let Thread { history, blocks, .. } = self.threads.entry(thread).or_default();
        let around = history.at(event.time().start);
        let inside = match kind {
            Kind::Frame(author) => Place { code: Some(labels.enter(around.code, name, Some(author))), ..around },
            Kind::Span(SpanKind::Phase) => Place { phase: Some(labels.enter(around.phase, name, None)), ..around },
            Kind::Span(SpanKind::Operator) if around.operator.is_none() => Place { operator: Some(name), ..around },
            Kind::Span(SpanKind::Profiler) => Place { is_in_profiler: true, ..around },
            Kind::Span(_) => return true,
            Kind::Block => {
                blocks.push(event.time());
                return false;
            }
        };
        self.has_profiler_spans |= inside.is_in_profiler;
        history.enter(event.time(), inside);
        !inside.is_in_profiler
    }

    fn add_sample(&mut self, process: &Process, sample: &Sample, moment: i64, labels: &mut Labels) {
        let (stack, waits) = *self.stacks.entry(sample.frame).or_insert_with(|| {
            let frames =
                Vec::from_iter(process.stack(sample.frame).map(|(_, frame)| frame).filter(|it| !it.is_blocked()));
            let enter = |outer, frame: &&StackFrame| {
                let name = labels.strings.intern(&frame.title());
                Some(labels.enter(outer, name, Some(frame.author)))
            };
            (frames.iter().rfold(None, enter), frames.iter().any(|frame| waits_for_workers(&frame.function)))
        });
        let Some(stack) = stack else { return };
        if sample.of_worker {
            self.workers.entry(moment).or_insert(stack);
        } else {
            let samples = &mut self.threads.entry(sample.thread).or_default().samples;
            self.waiting.extend(waits.then_some((sample.thread, samples.len())));
            samples.push((moment, stack));
        }
    }

    /// A thread that waits for workers is taken to be where they are.
    pub fn finish(&mut self) {
        for (thread, position) in std::mem::take(&mut self.waiting) {
            let (moment, stack) = &mut self.threads.entry(thread).or_default().samples[position];
            *stack = self.workers.get(moment).copied().unwrap_or(*stack);
        }
        self.threads.values_mut().for_each(|thread| _ = thread.history.at(i64::MAX));
    }

    /// A sample that was read in a wait or a stall says nothing of the short gaps near it. `calls` are those of the
    /// threads that take turns with this one, in order.
    pub fn sort_samples(&mut self, thread: i64, calls: &[Interval]) {
        let Some(thread) = self.threads.get_mut(&thread) else { return };
        let is_busy = |&(moment, _): &(i64, ScopeId)| {
            let next = calls.partition_point(|call| call.start <= moment);
            let Some(before) = next.checked_sub(1).map(|at| calls[at]) else { return false };
            let length = if moment < before.end {
                Some(before.duration())
            } else {
                calls.get(next).map(|it| it.start - before.end)
            };
            length.is_some_and(|length| length < STALL)
        };
        thread.samples.sort_unstable();
        thread.busy_samples = thread.samples.iter().copied().filter(is_busy).collect();
    }

    /// The longest part of `time` for which a thread is known to have waited for another.
    pub fn longest_block(&self, thread: i64, time: Interval) -> Option<Interval> {
        let blocks = &self.threads.get(&thread)?.blocks;
        let later = blocks[blocks.partition_point(|block| block.start < time.start)..].iter();
        later.take_while(|block| block.end <= time.end).copied().max_by_key(|block| block.duration())
    }

    /// What `thread` does not say is taken from `main`, the thread that it works for.
    pub fn at(&self, thread: i64, main: i64, time: Interval) -> Place {
        let mut own = Place::default();
        if let Some(thread) = self.threads.get(&thread) {
            thread.history.during(Interval::new(time.start, time.start + 1), |_, place| own = place);
        }
        self.completed(own, thread, main, time)
    }

    /// Cuts `time` into the intervals in which a thread was at one place.
    pub fn during(&self, thread: i64, main: i64, time: Interval, mut each: impl FnMut(Interval, Place)) {
        let mut with_samples = |time: Interval, place: Place| {
            let samples = self.samples_within(main, time);
            let place = self.completed(place, thread, main, time);
            let edge =
                |at: usize| time.start + (i128::from(time.duration()) * at as i128 / samples.len() as i128) as i64;
            for (at, &(_, code)) in samples.iter().enumerate() {
                each(Interval::new(edge(at), edge(at + 1)), Place { code: Some(code), ..place });
            }
            if samples.is_empty() {
                each(time, place);
            }
        };
        match self.threads.get(&thread) {
            Some(own) => own.history.during(time, with_samples),
            None => with_samples(time, Place::default()),
        }
    }

    fn completed(&self, mut own: Place, thread: i64, main: i64, time: Interval) -> Place {
        if thread != main && (own.phase.is_none() || own.code.is_none()) {
            let outer = self.at(main, main, time);
            own.is_phase_borrowed = own.phase.is_none() && outer.phase.is_some();
            (own.phase, own.code) = (own.phase.or(outer.phase), own.code.or(outer.code));
        }
        Place { code: own.code.or_else(|| self.sampled(thread, time)), ..own }
    }

    fn samples_within(&self, thread: i64, time: Interval) -> &[(i64, ScopeId)] {
        let all = self.threads.get(&thread).map_or(&[][..], |thread| &thread.samples);
        let first = all.partition_point(|sample| sample.0 < time.start);
        &all[first..all.partition_point(|sample| sample.0 < time.end).max(first)]
    }

    fn sampled(&self, thread: i64, time: Interval) -> Option<ScopeId> {
        let near = || {
            let all = &self.threads.get(&thread).filter(|_| time.duration() < STALL)?.busy_samples;
            let next = all.partition_point(|sample| sample.0 < time.start);
            let around = all[next.saturating_sub(1)..].iter().take(2);
            around.min_by_key(|it| it.0.abs_diff(time.start)).filter(|it| (it.0 - time.start).abs() < SAMPLE_REACH)
        };
        self.samples_within(thread, time).first().or_else(near).map(|sample| sample.1)
    }
}
