//! The sites in the host's code that idle time is attributed to, ready to show.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cuflow_format::Interval;
use cuflow_meaning::names_a_step;
use cuflow_timeline::{ProcessIndex, StackFrame, StepOrigin, View};

use super::lines::Charge;
use super::{Cause, Idle};
use crate::step_bounds::StepBounds;
use crate::strings::StringId;
use crate::{Facts, Pass};

/// The work that bounds an interval's gaps is looked for at least this far before and after the interval.
const MARGIN: i64 = 100_000_000;
const HOST_CODE: &str = "(host code)";

pub struct BlamedSite {
    /// A function, or else a range, operator or call.
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub idle: i64,
    /// The part of `idle` that fell in set-up and warm-up.
    pub warm_up: i64,
    /// The part of `idle` in which the thread was not running, by native stacks.
    pub blocked: i64,
    /// See [`Charge::wait_cost`].
    pub wait_cost: i64,
    pub samples: u64,
    /// The library code, operators or calls that it was in, with their idle time, most first.
    pub inside: Vec<(String, i64)>,
    brief: String,
}

impl BlamedSite {
    /// Such as `loader.py:88`, or a range's name.
    pub fn brief(&self) -> String {
        self.brief.clone()
    }

    /// Whether the trace says no more than that the host was busy.
    pub fn is_nameless(&self) -> bool {
        self.function == HOST_CODE
    }
}

/// What a process's GPUs waited for in some time.
pub struct Waits {
    /// Their times are sums over the GPUs.
    pub sites: Vec<BlamedSite>,
    /// How many GPUs that comes to, by the one that waited longest.
    pub gpus: f64,
}

impl Waits {
    /// The sites, with their idle times scaled to the GPU that waited longest.
    pub fn of_one_gpu(mut self) -> Vec<BlamedSite> {
        self.sites.iter_mut().for_each(|site| site.idle = (site.idle as f64 / self.gpus) as i64);
        self.sites
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Owner<'a> {
    Code(&'a StackFrame),
    Name(&'a str),
}

/// The phases that mark steps. All of a step is in one, so its name says nothing.
fn step_marks(facts: &Facts) -> BTreeSet<StringId> {
    let mut marks = BTreeSet::from_iter(facts.get::<Idle>().activities.keys().filter_map(|activity| activity.phase()));
    marks.retain(|&phase| names_a_step(facts.strings().text(phase)));
    let found = if marks.is_empty() { Vec::new() } else { facts.view().steps() };
    marks.retain(|&phase| {
        let origin = StepOrigin::Marked(facts.strings().text(phase).into());
        found.iter().any(|found| found.steps.origin == origin)
    });
    marks
}

/// Most idle first. The pass must have needed [`Idle`].
pub fn blamed_sites(facts: &Facts) -> Vec<BlamedSite> {
    let idle = facts.get::<Idle>();
    let (by_line, text) = (&idle.by_line, |id| facts.strings().text(id));
    let mut owners = BTreeMap::<Owner, (Charge, BTreeMap<String, i64>)>::new();
    let mut add = |owner, inside: Option<String>, charge: Charge| {
        let (total, insides) = owners.entry(owner).or_default();
        total.add(charge);
        if let Some(inside) = inside.filter(|_| charge.idle > 0) {
            let idle = insides.entry(inside).or_default();
            *idle = idle.saturating_add(charge.idle);
        }
    };
    let mut blocked = BTreeMap::<&StackFrame, i64>::new();
    for (site, &charge) in &by_line.by_site {
        let title = |id| by_line.sites.line(id).title();
        let inside = site.inside.into_iter().chain(site.blocked).map(title).reduce(|code, cause| code + ", " + &cause);
        let blocked = blocked.entry(by_line.sites.line(site.line)).or_default();
        *blocked = blocked.saturating_add(site.blocked.map_or(0, |_| charge.idle));
        add(Owner::Code(by_line.sites.line(site.line)), inside, charge);
    }
    let mut unnamed = by_line.corrections.clone();
    for (&activity, &idle) in idle.activities.iter().filter(|(activity, _)| activity.cause() < Cause::Queued) {
        unnamed.entry(activity).or_default().add(Charge { idle, ..Charge::default() });
    }
    let step_marks = step_marks(facts);
    for (activity, charge) in unnamed {
        let (cause, phase, name) = (activity.cause(), activity.phase(), activity.name());
        let phase = phase.filter(|phase| !step_marks.contains(phase));
        let unknown = if cause == Cause::Host { HOST_CODE } else { "(a CUDA call)" };
        add(Owner::Name(phase.or(name).map_or(unknown, text)), phase.and(name).map(|name| text(name).into()), charge);
    }

    let warm_ups = BTreeMap::from_iter(by_line.warm_up.iter().map(|(&id, &time)| (by_line.sites.line(id), time)));
    let to_site = |(owner, (Charge { idle, wait_cost, samples }, inside)): (Owner, (Charge, BTreeMap<_, i64>))| {
        let mut inside = Vec::from_iter(inside);
        inside.sort_by_key(|(_, idle)| Reverse(*idle));
        let warm_up = if let Owner::Code(line) = owner { warm_ups.get(line).map_or(0, |&it| it.min(idle)) } else { 0 };
        let blocked = if let Owner::Code(line) = owner { blocked[line] } else { 0 };
        let (function, file, line, brief) = match owner {
            Owner::Code(it) => (&*it.function, Some(it.file.to_string()), Some(it.line), it.location()),
            Owner::Name(name) => (name, None, None, name.into()),
        };
        let line = line.filter(|&line| line > 0);
        BlamedSite { function: function.into(), file, line, idle, warm_up, blocked, wait_cost, samples, inside, brief }
    };
    let mut all = Vec::from_iter(owners.into_iter().map(to_site).filter(|it| it.idle > 0 || it.wait_cost > 0));
    all.sort_by_key(|site| Reverse(site.idle));
    all
}

/// [`blamed_sites`], for only the idle time within `time`.
pub fn blamed_sites_within(view: &View, process: ProcessIndex, time: Interval) -> Waits {
    let margin = time.duration().max(MARGIN);
    let view = view.around(process, Interval::new(time.start.saturating_sub(margin), time.end.saturating_add(margin)));
    let mut pass = Pass::with_step_bounds(&view, StepBounds::at(time));
    pass.need_with(|context| Idle::within(context, Some(time)));
    let facts = pass.run(&view.plan(&|_| {}), &|_| {});
    let each = facts.get::<Idle>().gpus.values().map(|gpu| gpu.by_cause[..Cause::Queued as usize].iter().sum::<i64>());
    let (all, most) = each.fold((0.0, 1.0), |(all, most), time| (all + time as f64, f64::max(most, time as f64)));
    Waits { sites: blamed_sites(&facts), gpus: f64::max(all / most, 1.0) }
}
