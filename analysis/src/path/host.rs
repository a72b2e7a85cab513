//! The host's side of the graph: each thread's calls in order, the code between them, and hand-offs between threads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cuflow_format::Interval;
use cuflow_meaning::names_a_step;

use super::Model;
use super::cold_caches::{ColdCaches, Saving};
use super::events::{Call, Events, STALL};
use super::graph::NodeId;
use super::label::{DelayKind, LabelId, Labels, Pace, Place, What};
use super::paces::{Code, Paces};
use super::run_starts::Replaced;
use super::sleeps::{self, Signal, Sleep};
use super::stretches::StretchPart;

/// Threads take turns if at most one call in this many overlaps one of the other's.
const OVERLAPS_ONE_IN: usize = 50;
/// CUPTI slows the code between launches by this share, and by at most this much for each. docs/whatif.md has the source.
const TRACER_SHARE: f64 = 0.08;
const MAX_TRACER_COST: f64 = 3_500.0;
/// Frameworks seldom take longer from one launch to the next.
const LONG_DISPATCH: i64 = 100_000;

/// Threads that take turns, as the main one does with that of a backward pass.
struct Team {
    /// It called first.
    main: i64,
    threads: Vec<i64>,
    launching_threads: usize,
    /// Positions in [`Events::calls`].
    calls: Vec<usize>,
    streams: BTreeSet<(u32, u32)>,
    /// Each node of a graph counts.
    launches: usize,
}

/// The moments of a team, in order.
#[derive(Default)]
pub struct Marks {
    nodes: Vec<(i64, NodeId)>,
    /// Those that it sleeps through or is woken at, in order. They follow what wakes it, so no other thread may follow them.
    asleep: Vec<NodeId>,
}

impl Marks {
    /// The first node at or after `time`.
    pub fn at(&self, time: i64) -> Option<NodeId> {
        self.nodes.get(self.nodes.partition_point(|node| node.0 < time)).map(|node| node.1)
    }

    pub fn last(&self) -> Option<NodeId> {
        self.nodes.last().map(|node| node.1)
    }

    fn last_within(&self, time: Interval) -> Option<NodeId> {
        let before = self.nodes[..self.nodes.partition_point(|node| node.0 <= time.end)].iter().rev();
        before
            .take_while(|node| node.0 > time.start)
            .map(|node| node.1)
            .find(|it| self.asleep.binary_search(it).is_err())
    }
}

/// Gives calls their nodes. The edge from a call's start to its end depends on the GPU, and is added with that.
/// Returns the moments of the team that launches most.
pub fn add(model: &mut Model, events: &mut Events, part: &StretchPart, paces: &Paces) -> Marks {
    let teams = teams(events);
    let signals = sleeps::signals(events, &model.labels, teams.iter().map(|team| &team.calls[..]));
    let (mut marks, mut wake_ups) = (Vec::<Marks>::new(), Vec::new());
    for (index, team) in teams.iter().enumerate() {
        let times = Vec::from_iter(team.calls.iter().map(|&call| events.calls[call].time));
        team.threads.iter().for_each(|&thread| events.places.sort_samples(thread, &times));
        let leader = &teams[0];
        let shares_a_gpu = team.streams.iter().any(|own| leader.streams.iter().any(|other| own.0 == other.0));
        // Such as a thread that prefetches. It is taken to be idle until the leader gives it something to do.
        let follows = index > 0 && shares_a_gpu && team.launches * 2 < leader.launches;
        let mut cuts = if index == 0 { part.cuts() } else { Vec::new() };
        if part.is_last_tile {
            cuts.extend(team.threads.iter().filter_map(|it| events.thread_ends.get(it)).max().filter(|_| index == 0));
            cuts.sort_unstable();
        }
        let sleeps =
            if follows { Vec::new() } else { sleeps::find(events, &model.labels, index, &team.calls, &signals) };
        model.evidence.inferred += sleeps.iter().filter(|sleep| sleep.likely_from.is_some()).count() as u64;
        // PyTorch has a thread for the backward pass.
        let trains = index == 0 && model.has_steps && team.launching_threads > 1;
        let is_between_steps = |time| index == 0 && part.is_between_steps(time);
        let code = paces.of_code(events, &model.labels, &team.calls, &cuts, trains, is_between_steps);
        let (sleeps, replaced, wake_ups) = (&sleeps[..], &code.replaced[..], &mut wake_ups);
        let mut chain = Chain { model, team, paces, last: None, marks: Marks::default(), sleeps, replaced, wake_ups };
        chain.add_calls(events, &code, &cuts, marks.first().filter(|_| follows));
        marks.push(chain.marks);
        if index > 0 && !marks_steps(events, &model.labels, team) {
            team.calls.iter().for_each(|&call| events.calls[call].is_aside = true);
        }
    }
    for (Signal { time, team }, node, label) in wake_ups {
        let signal = marks[team].last_within(Interval::new(i64::MIN, time));
        signal.into_iter().for_each(|signal| _ = model.graph.link(signal, node, label));
    }
    marks.into_iter().next().unwrap_or_default()
}

fn marks_steps(events: &Events, labels: &Labels, team: &Team) -> bool {
    let place = events.calls[team.calls[team.calls.len() / 2]].place;
    labels.phases_around(place).any(|phase| names_a_step(labels.strings.text(labels.scope(phase).name)))
}

/// The one that launches most comes first. Threads that neither launch nor wait are in none.
fn teams(events: &Events) -> Vec<Team> {
    let mut threads = BTreeMap::new();
    for (index, call) in events.calls.iter().enumerate() {
        let (main, streams) = (call.thread, BTreeSet::new());
        let own = threads.entry(main).or_insert_with(|| Team {
            main,
            threads: vec![main],
            launching_threads: 1,
            calls: Vec::new(),
            streams,
            launches: 0,
        });
        own.calls.push(index);
        own.launches += call.work.len();
        own.streams.extend(events.work_of(call).take(1).map(|work| (work.device, work.stream)));
    }
    let mut threads = Vec::from_iter(threads.into_values());
    threads.sort_by_key(|thread| Reverse(thread.launches));
    // Each team, with the calls of the threads that have joined it.
    let (mut teams, mut by_stream) = (Vec::<(Team, Vec<usize>)>::new(), BTreeMap::new());
    for thread in threads {
        let syncs = thread.calls.iter().any(|&call| events.calls[call].kind.is_sync());
        let sharing = thread.streams.iter().find_map(|stream| by_stream.get(stream).copied());
        let candidate = sharing.or((thread.launches == 0 && syncs && !teams.is_empty()).then_some(0));
        match candidate.filter(|&at| take_turns(&events.calls, &teams[at].0.calls, &thread.calls)) {
            Some(at) => {
                teams[at].1.extend(thread.calls);
                teams[at].0.threads.push(thread.main);
                teams[at].0.launching_threads += usize::from(thread.launches > 0);
                teams[at].0.launches += thread.launches;
            }
            None if thread.launches > 0 => {
                thread.streams.iter().for_each(|&stream| _ = by_stream.entry(stream).or_insert(teams.len()));
                teams.push((thread, Vec::new()));
            }
            None => {}
        }
    }
    let join = |(mut team, more): (Team, Vec<usize>)| {
        team.calls.extend(more);
        team.calls.sort();
        Team { main: events.calls[team.calls[0]].thread, ..team }
    };
    teams.into_iter().map(join).collect()
}

fn take_turns(calls: &[Call], many: &[usize], few: &[usize]) -> bool {
    let overlaps = |&&own: &&usize| {
        let next = many.get(many.partition_point(|&other| calls[other].time.end <= calls[own].time.start));
        next.is_some_and(|&other| calls[other].time.start < calls[own].time.end)
    };
    few.iter().filter(overlaps).count() * OVERLAPS_ONE_IN <= few.len()
}

/// Of some host code, for its [`super::graph::Edge`] and its label.
#[derive(Clone, Copy, Default)]
struct Shares {
    tracer: f64,
    cold: Saving<f32>,
    may_sleep: bool,
    may_be_dispatch: bool,
}

struct Chain<'a> {
    model: &'a mut Model,
    team: &'a Team,
    paces: &'a Paces,
    last: Option<NodeId>,
    marks: Marks,
    /// Those still to come.
    sleeps: &'a [Sleep],
    replaced: &'a [Replaced],
    /// The nodes that follow signals. They are linked once every team has its own.
    wake_ups: &'a mut Vec<(Signal, NodeId, LabelId)>,
}

impl Chain<'_> {
    /// `cuts` are moments that need a node, in order.
    fn add_calls(&mut self, events: &mut Events, code: &Code, cuts: &[i64], leader: Option<&Marks>) {
        let team = self.team;
        let (mut cuts, mut idle_since) = (cuts.iter().copied().peekable(), None);
        let mut caches = ColdCaches::new(&team.calls);
        for (at, (&index, &pace)) in team.calls.iter().zip(&code.paces).enumerate() {
            let Call { time, thread, name, .. } = events.calls[index];
            let gap = Interval::new(idle_since.or(cuts.peek().copied()).unwrap_or(time.start), time.start);
            let call_pace = self.paces.of_call(events, &events.calls[index], pace);
            leader.inspect(|leader| self.follow(events, leader, at, pace));
            while let Some(cut) = cuts.next_if(|&cut| cut < time.start) {
                self.advance(events, team.main, cut, pace, Shares::default());
            }
            let has_cost = pace == Pace::Dispatch && events.has_known_cost;
            let tracer = if has_cost { TRACER_SHARE.min(MAX_TRACER_COST / gap.duration().max(1) as f64) } else { 0.0 };
            let in_step = self.last.map_or(0, |it| time.start - self.model.graph.time(it));
            let [cold, cold_call] = caches.shares(events, at, in_step);
            self.advance(events, thread, time.start, pace, Shares { tracer, cold, ..Shares::default() });
            let start = self.start_at(events, time.start);
            self.push(events, time.end);
            idle_since = Some(time.end);

            let (places, call) = (&events.places, &mut events.calls[index]);
            (call.node, call.label) = (Some(start), Some(What::Call { name, pace: call_pace }));
            (call.place, call.cold) = (places.at(thread, team.main, time), cold_call);
            if places.has_profiler_spans {
                places.during(thread, thread, time, |part, at| {
                    call.in_profiler += part.duration() * i64::from(at.is_in_profiler)
                });
            }
        }
        cuts.for_each(|cut| self.advance(events, team.main, cut, code.last_pace, Shares::default()));
    }

    /// The code before one of its calls begins at the leader's last moment in its idle time, if there is one.
    fn follow(&mut self, events: &Events, leader: &Marks, at: usize, pace: Pace) {
        let call = |at: usize| &events.calls[self.team.calls[at]];
        let (next, last) = (call(at), at.checked_sub(1).map(call));
        let gap = Interval::new(last.map_or(i64::MIN, |last| last.time.end), next.time.start);
        let Some(latest) = leader.last_within(gap) else { return };
        let Some(last) = last else {
            self.last = Some(latest);
            return;
        };
        let idle = sleeps::idle_part(events, &self.model.labels, [last, next]);
        let Some(hand_off) = leader.last_within(idle) else { return };
        self.add_time(events, next.thread, idle.start, pace, Shares::default());
        let (own, node) = (self.last, self.push(events, self.model.graph.time(hand_off)));
        for from in [hand_off].into_iter().chain(own) {
            self.model.graph.edge(from, node, LabelId::NOTHING, 0);
        }
        // Long code after the hand-off may have begun before it.
        if let Some(own) = own.filter(|_| idle.end - self.model.graph.time(node) >= STALL) {
            let place = events.places.at(next.thread, self.team.main, idle);
            self.model.graph.link(own, node, self.model.labels.id(What::Delay(DelayKind::PossibleCode), place));
        }
    }

    fn push(&mut self, events: &Events, time: i64) -> NodeId {
        let node = self.model.graph.node(time, events.lane(None));
        self.marks.nodes.push((time, node));
        *self.last.insert(node)
    }

    /// A node for the start of a call, which must be the newest in the graph.
    fn start_at(&mut self, events: &Events, time: i64) -> NodeId {
        let graph = &self.model.graph;
        match self.last {
            Some(last) if last as usize + 1 == graph.times.len() && graph.time(last) == time => last,
            last => {
                let node = self.push(events, time);
                last.into_iter().for_each(|last| _ = self.model.graph.link(last, node, LabelId::NOTHING));
                node
            }
        }
    }

    /// Adds the code that `thread` ran up to `time`.
    fn advance(&mut self, events: &Events, thread: i64, time: i64, pace: Pace, shares: Shares) {
        if let Some(sleep) = self.sleeps.first().filter(|sleep| sleep.time.start <= time) {
            self.last.is_some().then(|| self.add_time(events, thread, sleep.time.start, pace, shares));
            self.add_sleep(events, thread, sleep, time.min(sleep.time.end), pace, shares);
            self.sleeps = &self.sleeps[usize::from(sleep.time.end <= time)..];
        }
        self.add_time(events, thread, time, pace, shares);
    }

    /// It stops short of the signal only for a cut, which keeps its distance from the nearer end.
    fn add_sleep(&mut self, events: &Events, thread: i64, sleep: &Sleep, until: i64, pace: Pace, shares: Shares) {
        let signal = Signal { time: sleep.time.end, team: sleep.waker };
        let Some(from) = sleep.likely_from.filter(|_| sleep.time.start.midpoint(signal.time) <= until) else {
            self.add_time(events, thread, until, pace, Shares { may_sleep: true, ..shares });
            let label = self.model.labels.plain(What::Delay(DelayKind::PossibleSleep));
            let end = self.last.filter(|_| until == signal.time);
            self.marks.asleep.extend(end);
            return self.wake_ups.extend(end.map(|end| (signal, end, label)));
        };
        let (start, end) = (self.last, self.push(events, until));
        self.wake_ups.push((signal, end, LabelId::NOTHING));
        self.marks.asleep.push(end);
        if let Some(start) = start {
            let (place, Model { graph, labels, .. }) =
                (events.places.at(thread, self.team.main, sleep.time), &mut *self.model);
            let own = labels.id(What::Host(pace), Place { may_sleep: true, ..place });
            graph.edge(start, end, own, (from - graph.time(start)).max(0));
            graph.link(start, end, labels.id(What::Delay(DelayKind::PossibleCode), place));
        }
    }

    /// As [`Self::advance`], for a time with no sleep in it.
    fn add_time(&mut self, events: &Events, thread: i64, time: i64, pace: Pace, shares: Shares) {
        let Some(last) = self.last else {
            // Only a node with no edges keeps its own time, and the first may get some.
            let (root, first) = (self.model.graph.node(time, events.lane(None)), self.push(events, time));
            self.model.graph.link(root, first, LabelId::NOTHING);
            return;
        };
        let gap = Interval::new(self.model.graph.time(last), time);
        let pace = if pace == Pace::Dispatch && gap.duration() > LONG_DISPATCH { Pace::DoubtfulDispatch } else { pace };
        for pause in events.pauses.overlapping(gap).filter(|_| gap.duration() > 0) {
            self.add_code(events, thread, pause.start, pace, shares);
            let what = if events.pauses.is_inspection(pause) { What::Inspection } else { What::Pause };
            let (start, end) = (self.last.unwrap_or(last), self.push(events, pause.end.min(time)));
            self.model.graph.link(start, end, self.model.labels.plain(what));
        }
        self.add_code(events, thread, time, pace, shares);
    }

    /// The same, for a time with no pause in it either.
    fn add_code(&mut self, events: &Events, thread: i64, time: i64, pace: Pace, shares: Shares) {
        while let Some(&Replaced { time: part, is_likely }) = self.replaced.first().filter(|it| it.time.start < time) {
            self.add_edges(events, thread, part.start, pace, shares);
            let pace = match pace {
                Pace::Plain if is_likely => Pace::DoubtfulDispatch,
                Pace::Stall(size) if is_likely => Pace::DispatchStall(size),
                _ => pace,
            };
            self.add_edges(events, thread, part.end.min(time), pace, Shares { may_be_dispatch: !is_likely, ..shares });
            if part.end > time {
                return;
            }
            self.replaced = &self.replaced[1..];
        }
        self.add_edges(events, thread, time, pace, shares);
    }

    /// The same, for code of one pace.
    fn add_edges(&mut self, events: &Events, thread: i64, time: i64, pace: Pace, shares: Shares) {
        let Some(mut last) = self.last.filter(|&last| self.model.graph.time(last) < time) else { return };
        let gap = Interval::new(self.model.graph.time(last), time);
        events.places.during(thread, self.team.main, gap, |part, place| {
            let place = Place { may_sleep: shares.may_sleep, may_be_dispatch: shares.may_be_dispatch, ..place };
            let (node, label) = (self.push(events, part.end), self.model.labels.id(What::Host(pace), place));
            let edge = self.model.graph.link(std::mem::replace(&mut last, node), node, label);
            edge.tracer = (edge.time as f64 * if place.is_in_profiler { 1.0 } else { shares.tracer }) as i32;
            edge.cold = shares.cold.of(edge.time - i64::from(edge.tracer));
        });
    }
}
