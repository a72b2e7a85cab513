//! Lists the kinds of events that are not on the timeline, field by field.

use std::any::Any;
use std::collections::BTreeMap;

use cuflow_format::{
    Args, Batch, Caller, ChunkHeader, Correlation, Event, GraphNode, Inspect, Interval, Kind, Number, Pending, Queue,
    Symbol, Text,
};
use cuflow_timeline::{Aside, Process, View};

use super::record::Record;
use crate::fields::Field;

type Sink<'a> = &'a mut dyn FnMut(Record);

/// Each kind with its category and its name. To list another, add a line. Until then it is counted.
static KINDS: &[Known] = &[
    Known::new::<Pending>("gpu_pending", "Unfinished GPU work"),
    Known::new::<GraphNode>("gpu_graph_node", "Graph node"),
    Known::new::<cuflow_format::Replay>("inspection", "Replay"),
    Known::new::<cuflow_format::Skipped>("inspection", "Skipped launch"),
    Known::new::<cuflow_format::Metric>("inspection", "Metric"),
    Known::new::<cuflow_format::Instruction>("inspection", "Instruction"),
];

struct Known {
    kind: Kind,
    category: &'static str,
    name: &'static str,
    each: fn(&Other, bool, Sink),
}

impl Known {
    const fn new<E: Event>(category: &'static str, name: &'static str) -> Self {
        Self { kind: E::KIND, category, name, each: each::<E> }
    }
}

/// A chunk of one of [`KINDS`].
pub struct Other<'v> {
    pub process: &'v Process,
    view: &'v View<'v>,
    chunk: Aside<'v>,
    known: &'static Known,
}

/// Each view is of one process.
pub fn find<'v>(
    views: &'v [View<'v>],
    wants: &dyn Fn(&ChunkHeader) -> bool,
    unlisted: &mut BTreeMap<Kind, u64>,
) -> Vec<Other<'v>> {
    let mut found = Vec::new();
    for (view, process) in views.iter().filter_map(|view| Some((view, view.processes().next()?))) {
        // Callers are shown with their allocations.
        for chunk in view.asides().into_iter().filter(|it| wants(it.header) && it.header.kind != Caller::KIND) {
            match KINDS.iter().find(|known| known.kind == chunk.header.kind && chunk.time.is_timed()) {
                Some(known) if view.shows_category(known.category) => found.push(Other { process, view, chunk, known }),
                Some(_) => {}
                None => *unlisted.entry(chunk.header.kind).or_default() += u64::from(chunk.header.rows),
            }
        }
    }
    found
}

impl Other<'_> {
    pub fn start(&self) -> i64 {
        self.chunk.time.start
    }

    pub fn each(&self, is_json: bool, visit: &mut dyn FnMut(Record)) {
        (self.known.each)(self, is_json, visit);
    }
}

fn each<E: Event>(other: &Other, is_json: bool, visit: &mut dyn FnMut(Record)) {
    let Some(batch) = other.chunk.read::<E>() else { return };
    for row in &batch.rows {
        let Some(time) = other.view.selected_time(row.time()) else { continue };
        let mut record = Record::new(other.process, time, other.known.category, other.known.name.into(), is_json);
        row.inspect(&mut |key, value| add_field(&mut record, &batch, key, value));
        visit(record);
    }
}

fn add_field<E>(record: &mut Record, batch: &Batch<E>, key: &str, value: &dyn Inspect) {
    fn get<T: Copy + 'static>(value: &dyn Any) -> Option<T> {
        value.downcast_ref().copied().or_else(|| *value.downcast_ref::<Option<T>>()?)
    }
    let (process, any) = (record.process, value as &dyn Any);
    let number = (get(any).map(Number::Uint))
        .or(get::<u32>(any).map(|number| Number::Uint(number.into())))
        .or(get::<Correlation>(any).map(|id| Number::Uint(id.0)))
        .or(get(any).map(Number::Int))
        .or(get(any));
    let text =
        get::<Text>(any).map(|text| batch.text(text)).or(get::<Symbol>(any).map(|it| &*process.symbol(it).short));
    if let Some(queue) = get::<Queue>(any) {
        (record.whereabouts.device, record.whereabouts.stream) = (Some(queue.device), Some(queue.stream.into()));
    } else if let Some(args) = get::<Args>(any) {
        batch
            .args(args)
            .iter()
            .for_each(|arg| record.arg(batch.text(arg.key), Field::of(arg.value, |it| batch.text(it))));
    } else if key == "thread" {
        record.whereabouts.thread = get(any);
    } else if key == "device" {
        record.whereabouts.device = get(any);
    } else if let Some(field) = number.map(Field::Number).or(text.map(Field::Text)).or(get(any).map(Field::Bool)) {
        record.arg(key, field);
    } else if let Some(words) = Some(format!("{value:?}")).filter(|words| words != "None" && !any.is::<Interval>()) {
        record.arg(key, Field::Text(&words));
    }
}
