//! Who waits for whom in collectives.
//!
//! The ranks of a collective leave it together. So the one whose kernel is shortest came last, and each of the
//! others waited for as long as its own is longer. That needs clocks only good enough to tell which kernels match,
//! and none at all where the trace numbers them.

use std::collections::BTreeMap;

use cuflow_format::Interval;
use cuflow_meaning::words;

use crate::collectives::{Collective, CollectiveKey, CollectiveTotals, Identity};
use crate::gpus::GpuId;
use crate::usage::Usage;
use crate::waste::{Occurrence, Waste};

/// One process's part in the collectives that it shares with another.
#[derive(Clone, Default)]
pub struct Part {
    pub matched: u64,
    /// How often it came last.
    pub last: u64,
    pub waited: i64,
    /// How long the other processes waited for it, summed over them.
    pub delayed: i64,
    /// The part of `delayed` in the steady state.
    pub steady_delayed: i64,
    /// The part of `delayed` that they did not spend computing.
    pub wasted: Waste,
    /// The longest that they waited for it in one collective, and which that was.
    pub worst: (i64, Option<Identity>),
}

pub struct Waits {
    /// For each process.
    pub parts: Vec<Part>,
    /// Time spent waiting, with no computing, for a process whose recording was being switched on or off. It is not
    /// counted in `parts`.
    pub excused: i64,
    pub totals: BTreeMap<CollectiveKey, CollectiveTotals>,
    /// What the figures leave out.
    pub notes: Vec<String>,
}

/// Calls `each` with the kernels of every collective. `part` gives an item's GPU and kernel.
pub(crate) fn for_each_group<'c, T>(
    all: &mut [T],
    part: impl Fn(&T) -> (GpuId, &'c Collective),
    mut each: impl FnMut(&[T]),
) {
    let gpus = foldhash::HashSet::from_iter(all.iter().map(|item| part(item).0).map(|id| (id.process, id.device)));
    // A process that is several ranks counts each collective once for each.
    let has_numbers = foldhash::HashSet::from_iter(gpus.iter().map(|gpu| gpu.0)).len() == gpus.len();
    let number = |collective: &Collective| collective.identity.filter(|_| has_numbers)?.number();
    let kind = |collective: &Collective| number(collective).ok_or(collective.kind);
    all.sort_unstable_by_key(|item| {
        let (id, collective) = part(item);
        (kind(collective), collective.time.end, id, collective.time.start)
    });
    let (mut rest, mut members) = (&all[..], foldhash::HashSet::default());
    while let Some((_, first)) = rest.first().map(&part) {
        members.clear();
        let is_member = |(id, other): &(GpuId, &Collective)| {
            kind(other) == kind(first)
                && (number(first).is_some() || other.time.start <= first.time.end)
                && members.insert((id.process, id.device))
        };
        let (group, later) = rest.split_at(rest.iter().map(&part).take_while(is_member).count().max(1));
        each(group);
        rest = later;
    }
}

impl Waits {
    pub fn of(usage: &Usage) -> Self {
        let processes = usage.pauses.len();
        let (mut all, mut counts) = (Vec::new(), vec![0; processes]);
        for (id, gpu) in &usage.gpus {
            all.extend(gpu.collectives.iter().map(|collective| (id, collective)));
            counts[id.process.0] += gpu.collectives.len();
        }
        let mut waits =
            Self { parts: vec![Part::default(); processes], excused: 0, totals: BTreeMap::new(), notes: Vec::new() };
        for_each_group(
            &mut all,
            |&(id, collective)| (*id, collective),
            |group| {
                waits.add_totals(group);
                waits.add(group, usage);
            },
        );

        if counts.iter().filter(|&&count| count > 0).count() > 1 {
            let matched: u64 = waits.parts.iter().map(|part| part.matched).sum();
            if 2 * matched < all.len() as u64 {
                waits.notes.push(format!(
                    "Only {} of {} collective kernels overlap another process's. If the hosts' clocks differ, add \
                     --align collectives.",
                    words::count(matched),
                    words::count(all.len() as u64)
                ));
            }
            if counts.contains(&usage.max_collectives) {
                let kept = words::count(usage.max_collectives as u64);
                waits.notes.push(format!("Waits are from each process's first {kept} collectives; --from shows more."));
            }
        }
        waits
    }

    fn add_totals(&mut self, group: &[(&GpuId, &Collective)]) {
        let shortest = group.iter().map(|(_, collective)| collective.time.duration()).min().unwrap_or(0);
        for (_, collective) in group {
            let (totals, time) = (self.totals.entry(collective.key()).or_default(), collective.time.duration());
            totals.count += 1;
            totals.time = totals.time.saturating_add(time);
            totals.exposed = totals.exposed.saturating_add(collective.exposed);
            totals.most_gpus = totals.most_gpus.max(group.len() as u32);
            if group.len() > 1 {
                totals.wait = Some(totals.wait.unwrap_or(0).saturating_add(time - shortest));
            }
        }
    }

    fn add(&mut self, group: &[(&GpuId, &Collective)], Usage { pauses, steady, .. }: &Usage) {
        let Some(&(&gpu, last)) = group.iter().min_by_key(|(_, collective)| collective.time.duration()) else { return };
        if group.iter().all(|(id, _)| id.process == gpu.process) {
            return;
        }
        let Some(&(&waiter, first)) = group.iter().max_by_key(|(_, collective)| collective.time.duration()) else {
            return;
        };
        // `time` is on the clock of the rank that came last.
        let on_one_clock = group.iter().all(|(_, collective)| collective.time.overlaps(last.time));
        let time = match on_one_clock {
            true => group.iter().fold(last.time, |time, (_, collective)| time.cover(collective.time)),
            false => Interval::new((last.time.end - first.time.duration()).max(0), last.time.end),
        };
        let is_excused = pauses[gpu.process.0].overlaps(Interval::new(time.start, last.time.start));
        let (mut delayed, mut wasted) = (0i64, 0i64);
        for (id, collective) in group {
            let part = &mut self.parts[id.process.0];
            part.matched += 1;
            if id.process != gpu.process {
                let wait = collective.time.duration() - last.time.duration();
                part.waited = part.waited.saturating_add(if is_excused { 0 } else { wait });
                delayed = delayed.saturating_add(wait);
                wasted = wasted.saturating_add(wait.min(collective.exposed));
            }
        }
        if is_excused {
            self.excused = self.excused.saturating_add(wasted);
        } else if delayed > 0 {
            let part = &mut self.parts[gpu.process.0];
            part.last += 1;
            part.worst = if delayed > part.worst.0 { (delayed, last.identity) } else { part.worst };
            part.delayed = part.delayed.saturating_add(delayed);
            // The time is lost in the steps of those who wait, though the last may not have begun its own.
            let occurrence = Occurrence { gpu, time, ..Occurrence::new(waiter, first.time, steady) };
            if occurrence.is_steady {
                part.steady_delayed = part.steady_delayed.saturating_add(delayed);
            }
            part.wasted.add(wasted, occurrence);
        }
    }
}
