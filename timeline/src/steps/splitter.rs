//! Cuts all of a process's launches into steps, holding only about one step of them.

use std::cmp::Reverse;

use cuflow_format::Interval;

use super::cycle::{Cycle, FEWEST_REPEATS};
use super::launches::{self, Launch};
use super::layers::{self, Layers};
use super::similarity::matching;
use super::{Step, StepOrigin, StepSearch, Steps, chunks_holding, rows_in};
use crate::catalog::ChunkEntry;
use crate::chunks::decoded::is_gpu_work;

/// The cycle is learnt from about this many operations. A step must have at most a third as many launches.
const SAMPLE_ROWS: u64 = 1 << 17;
/// A step may have this many times the usual launches, and this many more. Beyond that they are other work, such as
/// validation, between two loops.
const LONGEST_RATIO: usize = 4;
const LONGEST_EXTRA: usize = 256;
/// When a step differs from the usual one, this many launches are compared at each candidate for its start or end.
const COMPARED: usize = 64;
const FIRST_COMPARED: usize = 1024;

pub(super) fn infer(search: &mut StepSearch) -> Option<Steps> {
    let mut found = infer_once(search);
    if found.is_none() && search.takes_graphs_whole {
        // A program that makes new graphs in each step repeats only their nodes.
        search.takes_graphs_whole = false;
        found = infer_once(search);
    }
    let found = found?;
    if found.origin != StepOrigin::Inferred(1) {
        return Some(found);
    }
    // A loop of nothing but matrix products looks like one launch that repeats.
    search.tells_products_apart = true;
    let is_longer = |steps: &Steps| matches!(steps.origin, StepOrigin::Inferred(2..));
    infer_once(search).filter(is_longer).or(Some(found))
}

fn infer_once(search: &StepSearch) -> Option<Steps> {
    let chunks = search.chunks(is_gpu_work);
    let is_whole = rows_in(chunks.iter().copied()) <= 2 * SAMPLE_ROWS;
    let (sample, ending) =
        if is_whole { (collect(search, &chunks, i64::MIN), Vec::new()) } else { samples(search, &chunks) };
    let learn = |thread: Option<i64>| {
        let (ending, waits_in) = (if is_whole { &sample } else { &ending }, &|time| launches::waits_in(search, time));
        let Some(thread) = thread else { return Cycle::learn(&sample, ending, waits_in) };
        let own = |all: &[Launch]| Vec::from_iter(all.iter().copied().filter(|launch| launch.thread == thread));
        Cycle::learn(&own(&sample), &own(ending), waits_in)
    };
    // Threads that take turns, as for forward and backward, form one sequence. Threads that launch at the same time
    // would scramble it.
    let mut threads = Vec::from_iter([None].into_iter().chain(busiest_of_several(&sample).map(Some)));
    if run_at_once(&sample) {
        threads.reverse();
    }
    let (cycle, thread) = threads.into_iter().find_map(|thread| Some((learn(thread)?, thread)))?;

    let mut splitter =
        Splitter { cycle: &cycle, thread, held: Vec::new(), anchor: None, before: None, steps: Vec::new() };
    if is_whole {
        sample.into_iter().all(|launch| splitter.take(search, launch));
    } else {
        drop((sample, ending));
        launches::for_each(
            search,
            &chunks,
            #[inline(always)]
            |launch| splitter.take(search, launch),
        );
    }
    splitter.end_loop(None);
    let origin = StepOrigin::Inferred(cycle.tokens.len());
    let all = Some(splitter.steps).filter(|steps| steps.len() >= FEWEST_REPEATS)?;
    Some(match layers::judge(search, &cycle, &all) {
        Layers::Yes => Steps { layers: Some(all.len()), ..Steps::default() },
        layers => Steps { may_be_layers: layers == Layers::Maybe, all, origin, ..Steps::default() },
    })
}

/// Launches from the middle, which is past warm-up, and from the end.
fn samples(search: &StepSearch, chunks: &[&ChunkEntry]) -> (Vec<Launch>, Vec<Launch>) {
    let total = rows_in(chunks.iter().copied());
    let start_of = |rows| chunks[chunks_holding(chunks.iter().copied(), rows).saturating_sub(1)].header.time.start;
    let within = |first: i64, last: i64| {
        // A chunk of a rare kind, such as copies, may have begun long before.
        let is_within = |entry: &&ChunkEntry| entry.header.time.overlaps(Interval::new(first, last));
        let own = Vec::from_iter(chunks.iter().copied().filter(is_within));
        collect(search, &own, search.process.to_timeline(Interval::at(first)).start)
    };
    let middle = total / 2 - SAMPLE_ROWS;
    // With no end, several times as much would be read ahead. Only graphs, with many rows to a launch, need more.
    let sample = Some(within(start_of(middle), start_of(middle + SAMPLE_ROWS + SAMPLE_ROWS / 8)))
        .filter(|launches| launches.len() as u64 >= SAMPLE_ROWS)
        .unwrap_or_else(|| within(start_of(middle), i64::MAX));
    (sample, within(start_of(total - SAMPLE_ROWS / 4), i64::MAX))
}

fn collect(search: &StepSearch, chunks: &[&ChunkEntry], done_from: i64) -> Vec<Launch> {
    let mut all = Vec::new();
    launches::for_each(search, chunks, |launch| {
        all.extend((launch.done >= done_from).then_some(launch));
        (all.len() as u64) < if done_from == i64::MIN { 2 * SAMPLE_ROWS } else { SAMPLE_ROWS }
    });
    all
}

/// Whether launches often begin while another thread is in one.
fn run_at_once(launches: &[Launch]) -> bool {
    let overlaps = launches.windows(2).filter(|pair| pair[1].start < pair[0].end && pair[1].thread != pair[0].thread);
    overlaps.count() * 20 > launches.len()
}

fn busiest_of_several(launches: &[Launch]) -> Option<i64> {
    let mut counts = foldhash::HashMap::<i64, usize>::default();
    launches.iter().for_each(|launch| *counts.entry(launch.thread).or_default() += 1);
    counts.iter().max_by_key(|&(thread, count)| (count, Reverse(thread))).filter(|_| counts.len() > 1).map(|it| *it.0)
}

struct Splitter<'a> {
    cycle: &'a Cycle,
    /// If set, the launches of other threads are passed over.
    thread: Option<i64>,
    /// The launches since the start of the current step or, outside a step, the latest launches.
    held: Vec<Launch>,
    /// The index in `held` of the current step's anchor. None outside a step.
    anchor: Option<usize>,
    /// The step before the current one, unless the loop broke off.
    before: Option<Step>,
    steps: Vec<Step>,
}

impl Splitter<'_> {
    /// False once there are too many steps. It is serial, and sees every launch.
    #[inline(always)]
    fn take(&mut self, search: &StepSearch, launch: Launch) -> bool {
        if self.thread.is_none_or(|thread| thread == launch.thread) {
            if self.held.last().is_some_and(|last| search.is_paused_in(Interval::new(last.start, launch.start))) {
                self.end_loop(Some(launch));
            }
            self.add(launch);
        }
        self.steps.len() <= search.limit
    }

    #[inline(always)]
    fn add(&mut self, launch: Launch) {
        self.held.push(launch);
        let anchor = &self.cycle.tokens[self.cycle.anchor.clone()];
        if anchor.last() == Some(&launch.token) && self.matching_before(self.held.len(), anchor) == anchor.len() {
            self.at_anchor(self.held.len() - anchor.len());
        } else if self.held.len() > self.cycle.tokens.len() * (LONGEST_RATIO + 1) + LONGEST_EXTRA {
            let latest = self.held.split_off(self.held.len() / 2);
            self.end_loop(latest.first().copied());
            self.held = latest;
        }
    }

    fn matching_before(&self, position: usize, tokens: &[u64]) -> usize {
        matching(self.held[..position].iter().rev().map(|launch| &launch.token), tokens.iter().rev())
    }

    fn matching_from(&self, position: usize, tokens: &[u64]) -> usize {
        matching(self.held[position..].iter().map(|launch| &launch.token), tokens.iter())
    }

    /// The last launches of the usual step.
    fn tail(&self) -> &[u64] {
        &self.cycle.tokens[self.cycle.tokens.len().saturating_sub(COMPARED)..]
    }

    fn at_anchor(&mut self, anchor: usize) {
        let (tokens, lead) = (&self.cycle.tokens, self.cycle.anchor.start);
        let earliest = self.anchor.map_or(0, |before| before + 1);
        let start = if anchor >= earliest + lead && self.matching_before(anchor, &tokens[..lead]) == lead {
            anchor - lead
        } else {
            let head = &tokens[..lead.min(if self.anchor.is_some() { COMPARED } else { FIRST_COMPARED })];
            let fit = |&position: &usize| {
                let tail = self.anchor.map_or(0, |_| self.matching_before(position, self.tail()));
                // Extra launches between two steps go with the earlier.
                (2 * self.matching_from(position, head) + tail, Reverse((anchor - position).abs_diff(lead)))
            };
            (earliest..=anchor).max_by_key(fit).unwrap_or(anchor)
        };
        if self.anchor.is_some() {
            self.keep(start, self.held.get(start).copied());
        } else if (anchor - start) * 10 < lead * 9 {
            // The recording began in the middle of this step.
            return self.held.clear();
        }
        self.held.drain(..start);
        self.anchor = Some(anchor - start);
    }

    /// Keeps the current step if it got as far as the usual one does.
    fn end_loop(&mut self, next: Option<Launch>) {
        if let Some(anchor) = self.anchor.take() {
            let rest = self.cycle.tokens.len() - self.cycle.anchor.start;
            let fit = |&end: &usize| (self.matching_before(end, self.tail()), Reverse((end - anchor).abs_diff(rest)));
            let is_usual = self.matching_from(anchor, &self.cycle.tokens[self.cycle.anchor.start..]) == rest;
            let end = if is_usual { Some(anchor + rest) } else { (anchor + 1..=self.held.len()).max_by_key(fit) };
            if let Some(end) = end.filter(|&end| (end - anchor) * 10 >= rest * 9 && fit(&end).0 > 0) {
                self.keep(end, self.held.get(end).copied().or(next));
            }
        }
        self.held.clear();
        self.before = None;
    }

    /// Makes a step of the first `count` launches.
    ///
    /// A step lasts until its last work is done, and the next begins then. So a wait for data counts for the step that
    /// needed it, and a host that runs ahead of the GPU does not make steps look short.
    fn keep(&mut self, count: usize, next: Option<Launch>) {
        // The anchor may also occur in setting up.
        if self.steps.is_empty() && count * 2 < self.cycle.tokens.len() {
            return;
        }
        let (first, last, earlier) = (self.held[0], self.held[count - 1], self.steps.last());
        let (start, launches_start) = match self.before {
            Some(before) => (before.time.end, before.launches.end),
            None => earlier.map_or((first.start, first.start), |it| {
                (first.start.max(it.time.end), first.start.max(it.launches.end))
            }),
        };
        let end = last.done.max(start + 1);
        let launches_end = end.max(last.start + 1).min(next.map_or(i64::MAX, |next| next.start)).max(launches_start);
        let (time, launches) = (Interval::new(start, end), Interval::new(launches_start, launches_end));
        self.before = Some(Step::new(self.steps.len() as u64, time, launches));
        self.steps.extend(self.before);
    }
}
