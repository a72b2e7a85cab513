//! Links a time slice's work to its launches, and on request its calls to their work.
//!
//! Most work runs in the time slice of its launch, where one lookup gives both directions. Only the other calls look
//! for their work themselves.

use std::ops::{Range, RangeInclusive};

use cuflow_format::{Call, Correlation, Event, Interval, Symbol};

use super::TimeSlice;
use crate::chunks::decoded::{ById, call_category, is_gpu_work, work_category};
use crate::links::{CallQuery, FoundCall, Linker, WorkQuery};

/// The call that launched some GPU work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub start: i64,
    pub end: i64,
    pub thread: i64,
    pub name: Symbol,
    pub is_selected: bool,
}

/// GPU work that a call launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launched {
    /// Its [`super::Event::number`].
    pub number: u64,
    pub time: Interval,
    pub device: u32,
    pub is_selected: bool,
}

pub(super) struct LaunchedByCalls {
    all: Vec<Launched>,
    /// For each call, its range within `all`.
    of_call: Vec<Range<u32>>,
}

/// Bounds on the correlation ids of the work outside a time slice. No such work has an id between `highest_before` and
/// `lowest_after`.
#[derive(Clone, Copy)]
pub(super) struct OutsideIds {
    /// The start of the time slice, in timeline time.
    start: i64,
    highest_before: Option<Correlation>,
    lowest_after: Correlation,
}

impl OutsideIds {
    pub fn new(start: i64) -> Self {
        Self { start, highest_before: None, lowest_after: Correlation(u64::MAX) }
    }

    #[inline]
    pub fn add(&mut self, start: i64, ids: RangeInclusive<Correlation>) {
        if start < self.start {
            self.highest_before = self.highest_before.max(Some(*ids.end()));
        } else {
            self.lowest_after = self.lowest_after.min(*ids.start());
        }
    }
}

/// Finds a call's position in [`TimeSlice::calls`] from its number.
struct CallPositions {
    /// For each chunk, the number of its first row. If it holds calls, also each row's position.
    chunks: Vec<(u64, Vec<u32>)>,
    last_chunk: usize,
}

impl CallPositions {
    const NONE: u32 = u32::MAX;

    fn of(time_slice: &TimeSlice) -> Self {
        let mut chunks = Vec::from_iter(time_slice.chunks.iter().map(|(first, chunk)| {
            (*first, vec![Self::NONE; if chunk.kind() == Call::KIND { chunk.len() } else { 0 }])
        }));
        for (call, position) in time_slice.calls.iter().zip(0..) {
            chunks[call.address.chunk as usize].1[usize::from(call.address.row)] = position;
        }
        Self { chunks, last_chunk: 0 }
    }

    #[inline]
    fn get(&mut self, number: u64) -> Option<usize> {
        let within =
            |(first, positions): &(u64, Vec<u32>)| positions.get(number.wrapping_sub(*first) as usize).copied();
        let position = within(self.chunks.get(self.last_chunk)?).or_else(|| {
            self.last_chunk = self.chunks.partition_point(|(first, _)| *first <= number).checked_sub(1)?;
            within(&self.chunks[self.last_chunk])
        });
        position.filter(|&position| position != Self::NONE).map(|position| position as usize)
    }
}

impl TimeSlice<'_> {
    fn linker(&self) -> Linker<'_> {
        let near = Some(self.starts()).filter(|starts| starts.is_timed()).map_or(0, |starts| starts.start);
        Linker { timeline: self.timeline, process: self.process, near: self.process.own_time(near) }
    }

    pub(super) fn find_launches(&mut self) {
        let (process, filter, to_timeline) = (self.process, self.filter, self.process.to_timeline_in_loop());
        let mut queries = Vec::with_capacity(self.work.len());
        for (index, work) in self.work.iter().enumerate().filter(|(_, work)| work.has_id) {
            queries.push((WorkQuery { id: work.id, start: process.own_time(work.time.start) }, index));
        }
        let (found, holds_all) =
            (self.linker().find_some_launches(self.work.len(), queries), filter.holds_everything());
        let describe = |FoundCall { time, api, thread, name, .. }| {
            let time = to_timeline(time);
            let is_selected = holds_all || filter.holds_call(call_category(api), time);
            Launch { start: time.start, end: time.end, thread, name, is_selected }
        };
        self.launch_numbers = found.iter().map(|call| call.map_or(0, |call| call.number)).collect();
        self.launches = found.iter().map(|call| call.map(describe)).collect();
    }

    /// A range or step holds the work that was launched in it, which is known only now.
    pub(super) fn drop_work_launched_elsewhere(&mut self) {
        let is_kept = Vec::from_iter(self.work_events().map(|event| {
            let launch_start = event.launch().map(|launch| launch.start);
            self.filter.holds_work(event.chunk.category(event.row), event.time(), launch_start)
        }));
        for (work, _) in self.work.iter().zip(&is_kept).filter(|(work, is_kept)| work.has_id && !**is_kept) {
            self.outside_ids.add(work.time.start, work.id..=work.id);
        }
        fn keep<T>(list: &mut Vec<T>, is_kept: &[bool]) {
            let mut is_kept = is_kept.iter();
            list.retain(|_| is_kept.next() == Some(&true));
        }
        keep(&mut self.work, &is_kept);
        keep(&mut self.launches, &is_kept);
        keep(&mut self.launch_numbers, &is_kept);
    }

    /// The work of the call at a position in [`TimeSlice::calls`], in order of start. It may lie in any time slice.
    #[inline]
    pub fn launched_by(&self, position: usize) -> &[Launched] {
        let LaunchedByCalls { all, of_call } = self.launched.get_or_init(|| self.find_launched());
        &all[of_call[position].start as usize..of_call[position].end as usize]
    }

    #[cold]
    fn find_launched(&self) -> LaunchedByCalls {
        let describe = |work: &super::GpuWork| Launched {
            number: self.number(work.address),
            time: work.time,
            device: work.device,
            is_selected: true,
        };
        let mut found =
            LaunchedByCalls { all: self.work.iter().map(describe).collect(), of_call: vec![0..0; self.calls.len()] };
        let mut positions = CallPositions::of(self);
        let mut searchers = self.calls_with_work_outside(&mut positions);
        for (&number, work) in self.launch_numbers.iter().zip(0..).filter(|(number, _)| **number != 0) {
            let Some(call) = positions.get(number) else { continue };
            match &mut found.of_call[call] {
                own if own.start == own.end => *own = work..work + 1,
                own if own.end == work => own.end += 1,
                // Other work ran in between.
                _ => searchers.push(call),
            }
        }
        searchers.sort_unstable();
        searchers.dedup();
        self.search_for_work(&searchers, &mut found);
        found
    }

    /// The positions of the calls that may have work outside the time slice.
    fn calls_with_work_outside(&self, positions: &mut CallPositions) -> Vec<usize> {
        let (mut calls, mut outside) = (Vec::new(), self.outside_ids);
        let chunks = self.chunks.iter().filter(|(_, chunk)| chunk.kind() == Call::KIND);
        let ends = chunks
            .clone()
            .flat_map(|(_, chunk)| chunk.by_id().ids.first().into_iter().chain(chunk.by_id().ids.last()).copied());
        let Some((lowest, highest)) = ends.clone().min().zip(ends.max()) else { return calls };
        for index in self.process.ids().overlapping(&(lowest..=highest)) {
            let entry = &self.process.chunks[index];
            let is_own = self.chunks.binary_search_by_key(&entry.first_row, |(first, _)| *first).is_ok();
            if is_gpu_work(entry.header.kind) && entry.header.time.is_timed() && !is_own {
                outside.add(self.process.to_timeline(entry.header.time).start, entry.header.correlations());
            }
        }
        for (first, chunk) in chunks {
            let ById { ids, rows } = chunk.by_id();
            let before = &rows[..ids.partition_point(|&id| Some(id) <= outside.highest_before)];
            let after = &rows[ids.partition_point(|&id| id < outside.lowest_after).max(before.len())..];
            calls.extend(before.iter().chain(after).filter_map(|&row| positions.get(first + u64::from(row))));
        }
        calls
    }

    fn search_for_work(&self, positions: &[usize], found: &mut LaunchedByCalls) {
        let caller = |&position: &usize| {
            let address = self.calls[position].address;
            let (id, time) =
                self.chunks[address.chunk as usize].1.with_call(address.row, |it| (it.correlation, it.time))?;
            Some(CallQuery::new(id?, time, self.number(address), position))
        };
        let work = self.linker().find_work(positions.iter().filter_map(caller).collect());
        for of_one_call in work.chunk_by(|a, b| a.tag == b.tag) {
            let (position, first) = (of_one_call[0].tag, found.all.len() as u32);
            found.of_call[position] = first..first + of_one_call.len() as u32;
            found.all.extend(of_one_call.iter().map(|work| {
                let (time, launch_start) = (self.process.to_timeline(work.time), self.calls[position].time.start);
                let is_selected = self.filter.holds_work(work_category(work.kind), time, Some(launch_start));
                Launched { number: work.number, time, device: work.queue.device, is_selected }
            }));
        }
    }
}
