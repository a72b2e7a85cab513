//! A table for each kind of event. docs/fleet.md describes the columns.

use std::cell::OnceCell;

use cuflow_format::{
    Allocation, Call, Change, Counter, Flow, FlowStep, GraphRun, Kernel, Memcpy, Memset, Number, Paging, Range,
    RangeStyle, Sample, Span, SpanStyle, Subject,
};
use cuflow_timeline::{Attribution, Event, PhaseId, Row, StackFrame, TimeSlice};
use parquet::errors::Result;

use super::columns::{Columns, RowGroup, known};
use super::context::{ProcessContext, arguments};
use super::keys::Keys;
use crate::fields;
use crate::memory::{AllocationDetails, bytes_by_allocation};

/// An event, with its row as the type that its table holds.
struct Typed<'s, T> {
    row: &'s T,
    event: Event<'s>,
    phases: &'s Phases<'s>,
    /// The row's `event_key`.
    key: i64,
}

/// The phases of one time slice's GPU work.
struct Phases<'s> {
    found: &'s Attribution,
    paths: Vec<OnceCell<String>>,
}

impl<'s> Phases<'s> {
    fn of(time_slice: &'s TimeSlice) -> Self {
        let found = time_slice.phases_of_work();
        Self { paths: vec![OnceCell::new(); found.tree().len()], found }
    }

    fn at_launch(&self, event: &Event) -> Option<PhaseId> {
        self.found.innermost(self.found.instances(event.index))
    }

    fn path(&self, phase: PhaseId) -> &str {
        self.paths[phase.index()].get_or_init(|| self.found.tree().path(phase))
    }
}

type Table<'t, 's, T> = &'t mut Columns<'s, Typed<'s, T>>;

/// A row group for each table, in the same order whatever the time slices hold.
pub fn encode(context: &ProcessContext, time_slices: &[TimeSlice]) -> Result<Vec<RowGroup>> {
    let phases = Vec::from_iter(time_slices.iter().map(Phases::of));
    macro_rules! tables {
        ($($kind:ident => $table:ident),*) => {{
            $(let mut $table = Vec::new();)*
            for (time_slice, phases) in time_slices.iter().zip(&phases) {
                for event in time_slice.events() {
                    match event.row {
                        $(Row::$kind(row) => $table.push(Typed { row, event, phases, key: 0 }),)*
                    }
                }
            }
            $(let mut keys = Keys::new(context.process);
            $table.iter_mut().for_each(|it| it.key = keys.next(&it.event));)*
            Ok(vec![$(RowGroup::encode(stringify!($table), &$table, |out| self::$table(context, out))?),*])
        }};
    }
    tables!(
        Kernel => kernels, Memcpy => copies, Memset => memsets, GraphRun => graph_runs, Call => calls,
        Range => ranges, Span => spans, Counter => counters, Flow => flows, Paging => paging, Allocation => allocations,
        Sample => stacks
    )
}

fn kernels<'s>(context: &'s ProcessContext, out: Table<'_, 's, Kernel>) {
    named_moment(context, out);
    out.text("full_name", |it| Some(&*context.process.symbol(it.row.name).full));
    work(context, out);
    graph_node(out);
    for (axis, name) in ["x", "y", "z"].into_iter().enumerate() {
        out.int(&format!("grid_{name}"), |it| known(it.row.launch.grid[axis]));
    }
    for (axis, name) in ["x", "y", "z"].into_iter().enumerate() {
        out.int(&format!("block_{name}"), |it| known(it.row.launch.block[axis]));
    }
    for (axis, name) in ["x", "y", "z"].into_iter().enumerate() {
        out.int(&format!("cluster_{name}"), |it| known(it.row.launch.cluster[axis]));
    }
    out.int("registers", |it| Some(known(it.row.launch)?.registers));
    out.int("static_shared_bytes", |it| Some(known(it.row.launch)?.static_shared_bytes));
    out.int("dynamic_shared_bytes", |it| Some(known(it.row.launch)?.dynamic_shared_bytes));
    out.int("local_bytes", |it| Some(known(it.row.launch)?.local_bytes));
    free_arguments(out);
    out.text("operator", |it| Some(it.event.provenance()?.operator()?.name));
    out.text("shapes", |it| it.event.provenance()?.operator()?.shapes());
    out.text("module", |it| it.event.provenance()?.module_path());
    out.text("class", |it| Some(context.process.kernel_class(it.row.name).name()));
    out.text("source", |it| it.event.provenance()?.source());
}

fn copies<'s>(context: &'s ProcessContext, out: Table<'_, 's, Memcpy>) {
    named_moment(context, out);
    work(context, out);
    graph_node(out);
    out.int("bytes", |it| Some(it.row.bytes.cast_signed()));
    out.text("direction", |it| known(it.row.direction).map(cuflow_format::Direction::name));
    out.text("source_memory", |it| fields::memory(it.row.source));
    out.text("destination_memory", |it| fields::memory(it.row.destination));
    out.int("source_device", |it| it.row.source_device);
    out.int("destination_device", |it| it.row.destination_device);
    free_arguments(out);
}

fn memsets<'s>(context: &'s ProcessContext, out: Table<'_, 's, Memset>) {
    named_moment(context, out);
    work(context, out);
    graph_node(out);
    out.int("bytes", |it| Some(it.row.bytes.cast_signed()));
    out.text("memory", |it| fields::memory(it.row.memory));
    out.int("value", |it| it.row.value);
    free_arguments(out);
}

fn graph_runs<'s>(context: &'s ProcessContext, out: Table<'_, 's, GraphRun>) {
    named_moment(context, out);
    work(context, out);
    free_arguments(out);
}

fn calls<'s>(context: &'s ProcessContext, out: Table<'_, 's, Call>) {
    named_moment(context, out);
    host_slice(out);
    thread(context, out, |call| Some(call.thread));
    category(out);
    correlation("correlation", out);
    out.int("result", |it| Some(it.row.result));
    out.text("distorted_by", |it| context.process.distortion(it.event.row));
    free_arguments(out);
}

fn ranges<'s>(context: &'s ProcessContext, out: Table<'_, 's, Range>) {
    named_moment(context, out);
    host_slice(out);
    thread(context, out, |range| Some(range.thread));
    out.int("end_thread", |it| known(it.row.end_thread));
    out.text("style", |it| {
        Some(match it.row.style {
            RangeStyle::Nested => "push_pop",
            RangeStyle::Free => "start_end",
            RangeStyle::Mark => "mark",
            RangeStyle::External => "external_id",
        })
    });
    let label = |subject, id: u32, parent| context.process.label(subject, id.into(), parent);
    out.int("domain_id", |it| Some(it.row.domain));
    out.text("domain", |it| label(Subject::Domain, it.row.domain, None));
    out.int("category_id", |it| Some(it.row.category));
    out.text("category", |it| label(Subject::Category, it.row.category, Some(it.row.domain)));
    number("payload", out, |range| range.payload);
    out.int("color", |it| it.row.color);
    out.int("live_ns", |_| context.live_until);
    free_arguments(out);
}

fn spans<'s>(context: &'s ProcessContext, out: Table<'_, 's, Span>) {
    named_moment(context, out);
    host_slice(out);
    track(context, out, |span| (span.track, span.device));
    category(out);
    out.text("style", |it| {
        Some(match it.row.style {
            SpanStyle::Complete => "complete",
            SpanStyle::Async => "async",
            SpanStyle::Instant => "instant",
        })
    });
    correlation("correlation", out);
    free_arguments(out);
}

fn counters<'s>(context: &'s ProcessContext, out: Table<'_, 's, Counter>) {
    named_moment(context, out);
    out.int("device", |it| it.row.device);
    number("value", out, |counter| counter.value);
    out.text("unit", |it| known(it.event.chunk.text(it.row.unit)));
}

fn flows<'s>(context: &'s ProcessContext, out: Table<'_, 's, Flow>) {
    named_moment(context, out);
    track(context, out, |flow| (flow.track, flow.device));
    category(out);
    correlation("id", out);
    out.text("step", |it| {
        Some(match it.row.step {
            FlowStep::Start => "start",
            FlowStep::Through => "through",
            FlowStep::End => "end",
            FlowStep::EndAtNext => "end_at_next",
        })
    });
}

fn paging<'s>(context: &'s ProcessContext, out: Table<'_, 's, Paging>) {
    named_moment(context, out);
    out.delta_int("duration_ns", |it| Some(it.event.time().duration()));
    out.text("kind", |it| known(it.row.kind).map(|kind| kind.name().replace(' ', "_")));
    out.text("allocation", |it| Some(&*it.event.paging_details()?.shares[0].title));
    out.text("bytes_by_allocation", |it| bytes_by_allocation(it.event.paging_details()?, usize::MAX));
    out.flag("ambiguous", |it| {
        it.event.paging_details().is_some_and(|details| details.shares.iter().any(|it| it.sharing.is_ambiguous()))
    });
    out.int("address", |it| Some(it.row.address.cast_signed()));
    out.int("bytes", |it| known(it.row.bytes.cast_signed()));
    out.text("direction", |it| known(it.row.direction).map(cuflow_format::Direction::name));
    out.text("cause", |it| known(it.row.cause).map(cuflow_format::MigrationCause::name));
    out.int("source_device", |it| it.row.source_device);
    out.int("destination_device", |it| it.row.destination_device);
    out.int("faults", |it| known(it.row.faults.cast_signed()));
    out.text("access", |it| known(it.row.access).map(cuflow_format::Access::name));
    out.text("kernel", |it| Some(&*it.event.paging_details()?.kernel.as_ref()?.name));
    out.delta_int("kernel_correlation", |it| {
        Some(it.event.paging_details()?.kernel.as_ref()?.correlation?.0.cast_signed())
    });
    out.text("host_code", |it| it.event.paging_details()?.code.as_deref());
    free_arguments(out);
}

fn allocations<'s>(context: &'s ProcessContext, out: Table<'_, 's, Allocation>) {
    let described = |it: &Typed<'s, Allocation>| AllocationDetails::new(&it.event, it.row);
    named_moment(context, out);
    out.text("allocation", |it| described(it).title);
    out.text("memory", |it| Some(described(it).class?.name()));
    out.int("device", |it| described(it).class?.device());
    out.int("address", |it| known(it.row.address.cast_signed()));
    out.int("bytes", |it| Some(described(it).bytes?.cast_signed()));
    out.int("pool", |it| known(it.row.pool.cast_signed()));
    correlation("correlation", out);
    out.text("phase_path", |it| described(it).phase);
    out.text("site", |it| described(it).site);
    out.text("stack", |it| known(described(it).stack.join(";")).filter(|_| it.row.change == Change::Allocated));
    out.int("live_ns", |_| context.live_until);
    free_arguments(out);
}

fn stacks<'s>(context: &'s ProcessContext, out: Table<'_, 's, Sample>) {
    named_moment(context, out);
    out.delta_int("duration_ns", |it| Some(it.event.time().duration()));
    thread(context, out, |sample| Some(sample.thread));
    out.flag("of_worker", |it| it.row.of_worker);
    let lines = |sample: &Sample| context.process.stack(sample.frame).map(|(_, line)| line);
    out.text("function", |it| Some(&*StackFrame::representative(lines(it.row))?.function));
    out.text("file", |it| Some(&*StackFrame::representative(lines(it.row))?.file));
    out.int("line", |it| known(StackFrame::representative(lines(it.row))?.line));
    out.text("blocked", |it| Some(&*lines(it.row).next().filter(|frame| frame.is_blocked())?.function));
    out.text("stack", |it| {
        let mut titles = Vec::from_iter(lines(it.row).map(StackFrame::title));
        titles.reverse();
        Some(titles.join(";"))
    });
}

fn named_moment<'s, T>(context: &'s ProcessContext, out: Table<'_, 's, T>) {
    out.text("process", |_| Some(&context.key));
    out.day("day", |it| context.wall_time(it.event.time().start));
    out.delta_int("start_ns", |it| Some(context.time(it.event.time().start)));
    out.text("name", |it| Some(fields::name(context.process, it.event.chunk, it.event.row)));
    out.delta_int("event_key", |it| Some(it.key));
}

fn work<'s, T>(context: &'s ProcessContext, out: Table<'_, 's, T>) {
    out.delta_int("duration_ns", |it| Some(it.event.time().duration()));
    out.int("device", |it| Some(it.event.row.queue()?.device));
    out.int("context", |it| Some(it.event.row.queue()?.context));
    out.int("stream", |it| Some(it.event.row.queue()?.stream));
    out.text("stream_name", |it| {
        let queue = it.event.row.queue()?;
        context.process.label(Subject::Stream, queue.stream.into(), Some(queue.device))
    });
    correlation("correlation", out);
    out.int("launch_thread", |it| Some(it.event.launch()?.thread));
    out.text("launch_call", |it| Some(&*context.process.symbol(it.event.launch()?.name).full));
    out.delta_int("launch_delay_ns", |it| Some(it.event.time().start - it.event.launch()?.start));
    out.text("phase", |it| Some(&*it.phases.found.tree()[it.phases.at_launch(&it.event)?].name));
    out.text("phase_path", |it| Some(it.phases.path(it.phases.at_launch(&it.event)?)));
    out.int("graph", |it| known(it.event.row.queue()?.graph));
    out.text("distorted_by", |it| context.process.distortion(it.event.row));
}

fn graph_node<T>(out: Table<'_, '_, T>) {
    out.int("graph_node", |it| Some(it.event.row.node()?.cast_signed()));
    out.text("captured_in", |it| it.event.captured_in());
}

fn host_slice<T>(out: Table<'_, '_, T>) {
    out.delta_int("duration_ns", |it| Some(it.event.time().duration()));
    out.flag("unfinished", |it| it.event.row.is_open());
}

fn thread<'s, T>(context: &'s ProcessContext, out: Table<'_, 's, T>, id: impl Fn(&T) -> Option<i64>) {
    out.int("thread", |it| id(it.row));
    out.text("thread_name", |it| context.process.label(Subject::Thread, id(it.row)?, None));
}

/// A track is a thread, or a stream if there is a device.
fn track<'s, T>(context: &'s ProcessContext, out: Table<'_, 's, T>, track_of: fn(&T) -> (i64, Option<u32>)) {
    thread(context, out, |row| track_of(row).1.is_none().then_some(track_of(row).0));
    out.int("device", |it| track_of(it.row).1);
    out.int("stream", |it| track_of(it.row).1.and(Some(track_of(it.row).0)));
}

fn category<T>(out: Table<'_, '_, T>) {
    out.text("category", |it| known(it.event.chunk.category(it.event.row)));
}

fn correlation<T>(name: &str, out: Table<'_, '_, T>) {
    out.delta_int(name, |it| Some(it.event.row.correlation()?.0.cast_signed()));
}

/// A double cannot hold every integer, so those get a column of their own as well.
fn number<T>(name: &str, out: Table<'_, '_, T>, value: fn(&T) -> Option<Number>) {
    out.float(name, |it| {
        Some(match value(it.row)? {
            Number::Int(int) => int as f64,
            Number::Uint(uint) => uint as f64,
            Number::Float(float) => float,
        })
    });
    out.int(&format!("{name}_int"), |it| match value(it.row)? {
        Number::Int(int) => Some(int),
        Number::Uint(uint) => Some(uint.cast_signed()),
        Number::Float(_) => None,
    });
}

fn free_arguments<T>(out: Table<'_, '_, T>) {
    out.text("args", |Typed { event, .. }| {
        arguments(event.chunk.args(event.row.args()), |text| event.chunk.text(text))
    });
}
