//! How one step differs from another. Each is read again by itself, so no pass keeps details of every step.

use std::collections::BTreeMap;

use cuflow_format::Interval;
use cuflow_meaning::numbers::masked;
use cuflow_timeline::{Process, ProcessIndex, Row, Step, View};

use crate::gpus::{IntervalUnion, overlap};
use crate::kernels::KernelKey;
use crate::operations::Operation;
use crate::strings::StringTable;
use crate::words::{counted, cut, time};
use crate::{Accumulator, Context, Mapper, Pass, SliceFacts, host};

/// A cause is named if it has this share of the difference.
const NOTABLE: f64 = 0.2;
/// Ranges nest, so several grow together. The one named is the innermost that grew by at least this share of the
/// largest growth.
const EXPLAINS: f64 = 0.7;
const NAME_WIDTH: usize = 60;
/// A step may give each range a name of its own.
const MAX_NAMES: usize = 20_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Work,
    Call,
    Range,
}

type Times = BTreeMap<(Kind, String), i64>;

#[derive(Default)]
struct Tally {
    host: Interval,
    times: Times,
    operations: u64,
    /// By device.
    busy: BTreeMap<u32, IntervalUnion>,
    any_busy: IntervalUnion,
}

impl Accumulator for Tally {
    type Partial = Times;

    fn new(_: &Context) -> Self {
        Self::default()
    }

    fn mapper(&self) -> Mapper<Times> {
        let host = self.host;
        Box::new(move |facts| times_by_name(facts, host))
    }

    fn merge(&mut self, times: Times, operations: &[Operation], _: &Process) {
        for (key, time) in times {
            if self.times.len() < MAX_NAMES || self.times.contains_key(&key) {
                let sum = self.times.entry(key).or_default();
                *sum = sum.saturating_add(time);
            }
        }
        self.operations += operations.len() as u64;
        operations.iter().for_each(|operation| _ = self.busy.entry(operation.device).or_default().add(operation.time));
        let mut times = Vec::from_iter(operations.iter().map(|operation| operation.time));
        times.sort_by_key(|time| time.start);
        times.into_iter().for_each(|time| _ = self.any_busy.add(time));
    }
}

/// Calls and ranges count only within `step`.
fn times_by_name(facts: &SliceFacts, step: Interval) -> Times {
    let (process, mut strings, mut times) = (facts.time_slice.process(), StringTable::local(), BTreeMap::new());
    for event in facts.time_slice.events() {
        let key = match (event.row, KernelKey::of(event.row)) {
            (_, Some(kernel)) => (Kind::Work, strings.intern(&kernel.name(process).short)),
            (Row::Memcpy(copy), _) => (Kind::Work, strings.intern(&format!("Memcpy {}", copy.direction.name()))),
            (Row::Memset(_), _) => (Kind::Work, strings.intern("Memset")),
            (Row::Call(call), _) => (Kind::Call, strings.intern(&process.symbol(call.name).full)),
            // A range around the whole step says nothing of it.
            _ if event.time().cover(step) == event.time() => continue,
            _ => match host::describe(process, &event) {
                Some((_, name)) => (Kind::Range, strings.intern(&name)),
                None => continue,
            },
        };
        let sum: &mut i64 = times.entry(key).or_default();
        *sum =
            sum.saturating_add(if key.0 == Kind::Work { event.time().duration() } else { overlap(event.time(), step) });
    }
    times.into_iter().map(|((kind, name), time)| ((kind, strings.text(name).into()), time)).collect()
}

pub fn the_gpus(count: usize) -> &'static str {
    if count > 1 { "the GPUs" } else { "the GPU" }
}

/// What one step launched, and where its time went.
pub struct StepContents {
    times: Times,
    operations: u64,
    gpus: usize,
    /// Summed over them.
    pub busy: i64,
    pub any_busy: IntervalUnion,
}

impl StepContents {
    pub fn of(view: &View, process: ProcessIndex, step: &Step) -> Self {
        let view = view.of_step(process, step);
        let mut pass = Pass::new(&view);
        pass.need_with(|_| Tally { host: step.launches, ..Tally::default() });
        let facts = pass.run(&view.plan(&|_| {}), &|_| {});
        let Tally { times, operations, busy, any_busy, .. } = facts.get();
        let (gpus, busy) = (busy.len(), busy.values().map(|it| it.total).fold(0, i64::saturating_add));
        Self { times: times.clone(), operations: *operations, gpus, busy, any_busy: *any_busy }
    }

    pub fn subject(&self) -> &'static str {
        the_gpus(self.gpus)
    }

    /// A sum over several GPUs may be longer than the step.
    fn gpu_time(&self, sum: i64) -> String {
        time(sum) + if self.gpus > 1 { " in all" } else { "" }
    }

    /// Such as `gemm (4.00 ms instead of 1.00 ms)`, for what grew most, if that is notable beside `excess`.
    fn grown(&self, usual: &Self, kind: Kind, excess: i64) -> Option<String> {
        let own = self.times.iter().filter(|(key, _)| key.0 == kind);
        // A range that is numbered anew in each step has not grown from nothing.
        let gone = usual.times.iter().filter(|(key, _)| key.0 == Kind::Range && !self.times.contains_key(key));
        let gone = BTreeMap::from_iter(gone.map(|(key, time)| ((key.0, masked(&key.1)), time)));
        let before = |key| usual.times.get(key).or_else(|| gone.get(&(kind, masked(&key.1))).copied());
        let changes = own.map(|(key, &now)| (&key.1, now, before(key).copied().unwrap_or(0)));
        let most = changes.clone().map(|(_, now, before)| now - before).max()? as f64;
        let least = (excess as f64 * NOTABLE).max(most * if kind == Kind::Range { EXPLAINS } else { 1.0 });
        let (name, now, before) =
            changes.filter(|(_, now, before)| (now - before) as f64 >= least).min_by_key(|it| it.1)?;
        let before = if before == 0 { "none".into() } else { time(before) };
        let now = if kind == Kind::Work { self.gpu_time(now) } else { time(now) };
        Some(format!("{} ({now} instead of {before})", cut(name, NAME_WIDTH)))
    }

    pub fn grown_work(&self, usual: &Self, excess: i64) -> Option<String> {
        self.grown(usual, Kind::Work, excess)
    }

    /// Describes in sentences how this step differs from `usual`. `excess` is how much longer it took.
    pub fn against(&self, usual: &Self, excess: i64) -> String {
        let launched = match self.operations.abs_diff(usual.operations) {
            0 => format!("as many operations ({})", crate::words::count(self.operations)),
            more if self.operations > usual.operations => counted(more, "more operation", "more operations"),
            fewer => counted(fewer, "operation fewer", "operations fewer"),
        };
        let (gpus, now) = (self.subject(), self.gpu_time(self.busy));
        let busy = match time(usual.busy) {
            before if before == time(self.busy) => format!("kept {gpus} busy for as long ({now})"),
            before => format!("kept {gpus} busy for {now} instead of {before}"),
        };
        let grown = Vec::from_iter([Kind::Work, Kind::Range, Kind::Call].map(|kind| self.grown(usual, kind, excess)));
        let grown = Vec::from_iter(grown.into_iter().flatten()).join(", ");
        let grown = if grown.is_empty() { grown } else { format!(" What grew most: {grown}.") };
        match self.operations + usual.operations {
            0 => format!("it launched no GPU work either.{grown}"),
            _ => format!("it launched {launched} and {busy}.{grown}"),
        }
    }
}
