//! Threads that wait for each other, as for a lock, a queue or a barrier. No call of CUDA shows it, but one goes on just
//! after another has finished something.

use cuflow_format::Interval;

use super::events::{Call, Events, STALL, Work};
use super::hidden_waits::{SHORTEST, is_a_habit, phases_in, start_of_last_phase};
use super::label::Labels;

/// A thread that has been woken makes its next call within this part of its pause.
const WAKE_UP_PART: i64 = 12;
/// Or within this part, if the other is always at work, and so cannot be the one that waits. Its code may be slow or cold.
const LATE_WAKE_UP_PART: i64 = 4;
/// Where signals are many, one comes just before any moment. The chance of that must be under one in this many.
const CHANCE_ONE_IN: i64 = 4;

/// A team has finished a long call, a long phase or a burst of calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signal {
    pub time: i64,
    pub team: usize,
}

#[derive(Default)]
pub struct Signals {
    /// These two are in order.
    finished: Vec<Signal>,
    /// A team goes on after a long pause, which began at the given time. Its own code may have held the others up.
    resumed: Vec<(Signal, i64)>,
    /// For each team, whether named work leaves it no time to wait, for a thread or for the GPU.
    is_always_at_work: Vec<bool>,
}

impl Signals {
    /// The last of another team, after `since`, whose whole pause lies in this one.
    fn last_resumed(&self, team: usize, since: i64, pause: Interval) -> Option<&Signal> {
        let earlier = &self.resumed[..self.resumed.partition_point(|it| it.0.time < pause.end)];
        let mut recent = earlier.iter().rev().take_while(|it| it.0.time > since);
        recent.find(|(signal, start)| signal.team != team && *start > pause.start).map(|it| &it.0)
    }
}

/// A part of a pause that may be a wait for a signal.
pub struct Sleep {
    /// It ends with the signal.
    pub time: Interval,
    /// The team that gives it.
    pub waker: usize,
    /// If it is likely, up to when the thread is taken to run code of its own.
    pub likely_from: Option<i64>,
}

/// Each of a team's calls, with the next and the time between them.
fn pauses<'e>(events: &'e Events, calls: &'e [usize]) -> impl Iterator<Item = (&'e Call, &'e Call, Interval)> {
    let pairs = calls.array_windows().map(|pair| pair.map(|call| &events.calls[call]));
    pairs.map(|[last, next]| (last, next, Interval::new(last.time.end, next.time.start)))
}

/// Each team is known by its calls.
pub fn signals<'e>(events: &'e Events, labels: &Labels, teams: impl ExactSizeIterator<Item = &'e [usize]>) -> Signals {
    let (mut all, has_others) = (Signals::default(), teams.len() > 1);
    for (team, calls) in teams.enumerate().filter(|_| has_others) {
        let mut add = |time| all.finished.push(Signal { time, team });
        let (mut at_work, mut whole) = (0i64, 0i64);
        for (last, next, pause) in pauses(events, calls) {
            whole = whole.saturating_add(pause.end.saturating_sub(last.time.start));
            (last.time.duration().max(pause.duration()) >= SHORTEST).then(|| add(pause.start));
            if pause.duration() >= SHORTEST {
                let phases = phases_in(events, next.thread, pause);
                phases.iter().filter(|it| it.duration() >= SHORTEST && it.end < pause.end).for_each(|it| add(it.end));
                all.resumed.push((Signal { time: pause.end, team }, pause.start));
                let named = phases.iter().filter(|part| is_at_work(events, labels, [last, next], part.start));
                at_work = named.map(|part| part.duration()).fold(at_work, i64::saturating_add);
            }
        }
        calls.last().into_iter().for_each(|&last| add(events.calls[last].time.end));
        all.is_always_at_work.push(at_work > whole - whole / WAKE_UP_PART);
    }
    all.finished.sort_unstable();
    all.resumed.sort_unstable();
    all
}

/// Some of `signals`, after the start of `time` and before its end.
fn within(signals: &[Signal], time: Interval) -> &[Signal] {
    let later = &signals[signals.partition_point(|it| it.time <= time.start)..];
    &later[..later.partition_point(|it| it.time < time.end)]
}

/// Whether a thread is in a phase that holds neither of two calls. Such a phase names work of its own.
pub fn is_at_work(events: &Events, labels: &Labels, [last, next]: [&Call; 2], time: i64) -> bool {
    let place = |time: i64| events.places.at(next.thread, next.thread, Interval::at(time));
    let mut around = [last, next].into_iter().flat_map(|call| labels.phases_around(place(call.time.start)));
    place(time).phase.is_some_and(|own| around.all(|it| it != own))
}

/// The longest part of the pause between two calls in which the thread does no work that has a name.
pub fn idle_part(events: &Events, labels: &Labels, [last, next]: [&Call; 2]) -> Interval {
    let mut parts = phases_in(events, next.thread, Interval::new(last.time.end, next.time.start));
    parts.retain(|part| !is_at_work(events, labels, [last, next], part.start));
    parts.dedup_by(|next, part| (part.end == next.start).then(|| part.end = next.end).is_some());
    parts.into_iter().max_by_key(|part| part.duration()).unwrap_or(Interval::at(last.time.end))
}

/// For one team, in order. A sleep is likely if the thread blocked until just after the signal, or if the pauses between
/// two such calls have a habit of showing either.
pub fn find(events: &Events, labels: &Labels, team: usize, calls: &[usize], all_signals: &Signals) -> Vec<Sleep> {
    let signals = &all_signals.finished[..];
    let last_signal = |time: Interval| within(signals, time).iter().rfind(|it| it.team != team);
    let (mut found, mut sites) = (Vec::new(), foldhash::HashMap::<_, (u64, u64)>::default());
    for (last, next, pause) in pauses(events, calls).filter(|it| it.2.duration() >= SHORTEST && !signals.is_empty()) {
        let is_at_end = |time: i64| pause.end - time <= (pause.duration() / WAKE_UP_PART).min(STALL);
        let is_the_wait =
            |it: &Interval| it.duration() > pause.duration() / 2 || it.duration() >= SHORTEST && is_at_end(it.end);
        let blocked = events.places.longest_block(next.thread, pause).filter(is_the_wait);
        let site = (last.name, next.name, pause.duration() >= STALL);
        let (fits, all) = sites.entry(site).or_default();
        *all += 1;
        let since = blocked.map_or(pause.start.midpoint(pause.end), |it| it.start);
        let finished = last_signal(Interval::new(since, pause.end));
        let resumed = || all_signals.last_resumed(team, since, pause);
        let fitting = |signal: &&Signal| is_at_end(signal.time);
        let Some(signal) = finished.filter(fitting).or_else(|| resumed().filter(fitting)).or(finished) else {
            continue;
        };
        let delay = blocked.unwrap_or(pause).end - signal.time;
        if delay.saturating_mul(within(signals, pause).len() as i64 - 1) > pause.duration() / CHANCE_ONE_IN {
            continue;
        }
        let phase = || start_of_last_phase(events, next.thread, Interval::new(pause.start, signal.time));
        let time = Interval::new(blocked.map_or_else(phase, |it| it.start), signal.time);
        // A thread that goes on to upload has prepared that data. Where nothing shows for how long, a half is the least wrong.
        let is_shown = blocked.is_some() || time.start - pause.start >= SHORTEST;
        let uploads = events.work_of(next).any(Work::is_upload);
        let from = if uploads && !is_shown { time.start.midpoint(time.end) } else { time.start };

        let is_soon = is_at_end(signal.time)
            || all_signals.is_always_at_work[signal.team]
                && pause.end - signal.time <= pause.duration() / LATE_WAKE_UP_PART;
        let seems_to_wait = || is_soon && !is_at_work(events, labels, [last, next], signal.time - 1);
        let likely_from = (blocked.is_some() || seems_to_wait()).then_some(from);
        *fits += u64::from(likely_from.is_some());
        let is_sure = is_at_end(signal.time) && blocked.is_some();
        found.push((site, is_sure, Sleep { time, waker: signal.team, likely_from }));
    }
    sites.retain(|_, &mut (fits, all)| is_a_habit(fits, all));
    for (site, is_sure, sleep) in &mut found {
        sleep.likely_from.take_if(|_| !*is_sure && !sites.contains_key(site));
    }
    // The pause before its first call is not seen, and is taken to be like the later ones.
    let first = &events.calls[calls[0]];
    let first = last_signal(Interval::new(first.time.start - STALL, first.time.start))
        .filter(|_| found.iter().any(|((_, next, _), _, sleep)| *next == first.name && sleep.likely_from.is_some()))
        .map(|it| Sleep { time: Interval::at(it.time), waker: it.team, likely_from: Some(it.time) });
    first.into_iter().chain(found.into_iter().map(|(.., sleep)| sleep)).collect()
}
