//! What an event is called and which arguments it shows, in either format.

use std::borrow::Cow;

use cuflow_format::{Direction, Kernel, Launch, Memory, Number, Queue, RangeStyle, Subject, Symbol, Value};
use cuflow_timeline::{
    Collective, DecodedChunk, DenseMap, Event, HostCall, Launched, NameIndex, Process, Provenance, Row, StackFrame,
};

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Null,
    Bool(bool),
    Number(Number),
    Text(&'a str),
    /// From a trace, so it may not be valid.
    Json(&'a str),
    Shape([u32; 3]),
}

impl<'a> Field<'a> {
    pub fn of(value: Value, text: impl FnOnce(cuflow_format::Text) -> &'a str) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Number(number) => Self::Number(number),
            Value::Text(string) => Self::Text(text(string)),
            Value::Json(json) => Self::Json(text(json)),
        }
    }

    /// The value of a counter that was taken out of a name.
    pub fn counter(value: &'a str) -> Self {
        value.parse().map_or(Self::Text(value), |number| Self::Number(Number::Int(number)))
    }

    pub fn count(count: impl Into<u64>) -> Self {
        Self::Number(Number::Uint(count.into()))
    }
}

/// What is encoded once for the events of one time slice that have the same name, category, queue and
/// [`common_fields`].
#[derive(Default)]
pub struct Common<T> {
    all: Vec<T>,
    /// This and the following fields hold indexes into `all`.
    kernels: foldhash::HashMap<(Symbol, Launch, Queue), usize>,
    copies: DenseMap<(Direction, Memory, Memory, Queue), usize>,
    memsets: DenseMap<(Memory, Queue), usize>,
    calls: Vec<Option<usize>>,
}

impl<T: Default> Common<T> {
    /// None until [`Common::of`] has met a call of its name.
    #[inline(always)]
    pub fn of_call(&self, call: &HostCall) -> Option<&T> {
        self.all.get((*self.calls.get(call.name.index())?)?)
    }

    /// Likewise, and None too for a kernel whose row has more to say.
    #[inline(always)]
    pub fn of_kernel(&self, kernel: &Kernel) -> Option<&T> {
        let is_plain = kernel.node == 0 && kernel.args.is_empty();
        Some(&self.all[*self.kernels.get(&(kernel.name, kernel.launch, kernel.queue)).filter(|_| is_plain)?])
    }

    /// None for a kind of event that is described each time. All events must be of one time slice.
    #[inline(always)]
    pub fn of(&mut self, event: &Event, describe: impl FnOnce(&mut T)) -> Option<&T> {
        let new = || {
            let mut common = T::default();
            describe(&mut common);
            self.all.push(common);
            self.all.len() - 1
        };
        let index = match (event.row, event.name_index()) {
            (Row::Call(_), Some(name)) => *by_name(&mut self.calls, name).get_or_insert_with(new),
            (Row::Kernel(it), _) => *self.kernels.entry((it.name, it.launch, it.queue)).or_insert_with(new),
            (Row::Memcpy(it), _) => *self.copies.entry((it.direction, it.source, it.destination, it.queue), new),
            (Row::Memset(it), _) => *self.memsets.entry((it.memory, it.queue), new),
            _ => return None,
        };
        Some(&self.all[index])
    }
}

#[inline(always)]
fn by_name<T>(list: &mut Vec<Option<T>>, name: NameIndex) -> &mut Option<T> {
    if list.len() <= name.index() {
        list.resize_with(name.index() + 1, || None);
    }
    &mut list[name.index()]
}

pub fn name<'a>(process: &'a Process, chunk: &'a DecodedChunk, row: Row) -> Cow<'a, str> {
    match row {
        Row::Kernel(kernel) => process.symbol(kernel.name).short[..].into(),
        Row::Call(call) => process.symbol(call.name).full[..].into(),
        Row::Memcpy(copy) => match (memory(copy.source), memory(copy.destination)) {
            (None, None) => ["Memcpy ", copy.direction.name()].concat().into(),
            (from, to) => {
                let (from, to) = (from.unwrap_or("Unknown"), to.unwrap_or("Unknown"));
                ["Memcpy ", copy.direction.name(), " (", from, " -> ", to, ")"].concat().into()
            }
        },
        Row::Memset(set) => memory(set.memory).map_or("Memset".into(), |kind| ["Memset (", kind, ")"].concat().into()),
        Row::GraphRun(run) => format!("Graph {}", run.queue.graph).into(),
        Row::Range(range) => process.annotation(chunk, row).unwrap_or(chunk.text(range.name)).into(),
        Row::Span(span) => chunk.text(span.name).into(),
        Row::Counter(counter) => chunk.text(counter.name).into(),
        Row::Flow(flow) => chunk.text(flow.name).into(),
        Row::Paging(paging) => crate::memory::paging_name(paging),
        Row::Allocation(allocation) => crate::memory::allocation_name(allocation).into(),
        Row::Sample(sample) => process.frame(sample.frame).map(StackFrame::title).unwrap_or_default().into(),
    }
}

/// The [`name`] to show on a slice. Viewers colour by name, so the name of a migration or fault includes its
/// allocation.
#[inline]
pub fn caption<'a>(process: &'a Process, event: &Event<'a>) -> Cow<'a, str> {
    let name = name(process, event.chunk, event.row);
    match matches!(event.row, Row::Paging(_))
        .then(|| event.paging_details())
        .flatten()
        .map(|details| &details.shares[0])
    {
        Some(share) if share.block.is_some() => format!("{name} ({})", share.title).into(),
        _ => name,
    }
}

/// The keys are torch.profiler's where it has one, so that tools written for it carry on working.
pub fn common_fields(process: &Process, row: Row, mut field: impl FnMut(&str, Field)) {
    if let Row::Kernel(kernel) = row {
        let (name, launch) = (process.symbol(kernel.name), kernel.launch);
        if name.full != name.short {
            field("full name", Field::Text(&name.full));
        }
        field("class", Field::Text(process.kernel_class(kernel.name).name()));
        for (key, shape) in [("grid", launch.grid), ("block", launch.block), ("cluster", launch.cluster)] {
            if shape != [0; 3] {
                field(key, Field::Shape(shape));
            }
        }
        if launch != Launch::default() {
            let shared = u64::from(launch.static_shared_bytes) + u64::from(launch.dynamic_shared_bytes);
            field("registers per thread", Field::count(launch.registers));
            field("shared memory", Field::count(shared));
        }
        let rare = [("dynamic shared memory", launch.dynamic_shared_bytes), ("local memory", launch.local_bytes)];
        rare.into_iter().filter(|&(_, bytes)| bytes != 0).for_each(|(key, bytes)| field(key, Field::count(bytes)));
    }
    if let Some(queue) = row.queue().filter(|queue| queue.graph != 0) {
        field("graph id", Field::count(queue.graph));
    }
}

#[inline]
pub fn own_fields(process: &Process, event: &Event, mut field: impl FnMut(&str, Field)) {
    let (node, bytes) = match event.row {
        Row::Kernel(kernel) => (kernel.node, None),
        Row::Memcpy(copy) => (copy.node, Some(copy.bytes)),
        Row::Memset(set) => (set.node, Some(set.bytes)),
        _ => (0, None),
    };
    if node != 0 {
        field("graph node id", Field::count(node));
    }
    if let Some(bytes) = bytes {
        field("bytes", Field::count(bytes));
        if let Some(rate) = bandwidth(bytes, event.time().duration()) {
            field("memory bandwidth (GB/s)", Field::Number(Number::Float(rate)));
        }
    }
    let mut optional = |key, value: Option<u32>| value.map(|value| field(key, Field::count(value)));
    match event.row {
        Row::Memcpy(copy) => {
            optional("source device", copy.source_device);
            optional("destination device", copy.destination_device);
        }
        Row::Memset(set) => _ = optional("value", set.value),
        Row::Call(call) if call.result != 0 => field("result", Field::count(call.result)),
        Row::Range(range) if range.style == RangeStyle::External => {
            field("kind", Field::count(range.category));
            range.payload.into_iter().for_each(|id| field("id", Field::Number(id)));
        }
        Row::Range(range) => range_fields(process, range, &mut field),
        Row::Paging(paging) => crate::memory::paging_fields(event, paging, &mut field),
        Row::Allocation(allocation) => crate::memory::allocation_fields(event, allocation, &mut field),
        _ => {}
    }
    if let Some(path) = event.captured_in() {
        field("captured in", Field::Text(path));
    }
    if let Some(provenance) = event.provenance() {
        provenance_fields(event, provenance, &mut field);
    }
    if let Some(cause) = process.distortion(event.row) {
        field("distorted by", Field::Text(cause));
    }
    if let Some(collective) = event.launched_for() {
        collective_fields(collective, &mut field);
    }
    if let Some(metrics) = event.metrics() {
        metric_fields(&metrics, &mut field);
    }
    if event.row.is_open() {
        field("unfinished", Field::Bool(true));
    }
    for arg in event.chunk.args(event.row.args()) {
        field(event.chunk.text(arg.key), Field::of(arg.value, |text| event.chunk.text(text)));
    }
}

fn provenance_fields(event: &Event, provenance: Provenance, field: &mut impl FnMut(&str, Field)) {
    let operator = provenance.operator();
    let fields = [
        ("operator", operator.map(|it| Field::Text(it.name))),
        ("shapes", operator.and_then(|it| it.shapes()).map(Field::Json)),
        ("module", provenance.module_path().map(Field::Text)),
        ("source", provenance.source().map(Field::Text)),
    ];
    // An export that is read back has them already.
    let is_new = |key: &str| event.chunk.args(event.row.args()).iter().all(|arg| event.chunk.text(arg.key) != key);
    for (key, value) in fields {
        value.filter(|_| is_new(key)).into_iter().for_each(|value| field(key, value));
    }
}

/// Uses the same keys as NCCL's range.
fn collective_fields(collective: &Collective, field: &mut impl FnMut(&str, Field)) {
    field("collective", Field::Text(&collective.operation));
    collective.communicator.iter().for_each(|communicator| field("communicator", Field::Text(communicator)));
    collective.sequence.into_iter().for_each(|sequence| field("sequence", Field::count(sequence)));
    collective.bytes.into_iter().for_each(|bytes| field("message bytes", Field::count(bytes)));
}

/// The name and arguments of a slice of a flame chart.
pub fn frame(process: &Process, id: u64) -> (String, Vec<(&'static str, Field<'_>)>) {
    let Some(line) = process.frame(id) else { return Default::default() };
    (line.title(), vec![("file", Field::Text(&line.file)), ("line", Field::count(line.line))])
}

#[cold]
fn metric_fields(metrics: &[(&str, Number)], field: &mut impl FnMut(&str, Field)) {
    let value_of = |wanted: &str| metrics.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.to_f64());
    if let Some(bound) = cuflow_meaning::metrics::bound(value_of) {
        field("bound", Field::Text(bound));
    }
    metrics.iter().for_each(|&(name, value)| field(name, Field::Number(value)));
}

fn range_fields(process: &Process, range: &cuflow_format::Range, field: &mut impl FnMut(&str, Field)) {
    let labelled =
        |subject, id: u32, parent| process.label(subject, id.into(), parent).map_or(Field::count(id), Field::Text);
    if range.domain != 0 {
        field("domain", labelled(Subject::Domain, range.domain, None));
    }
    if range.category != 0 {
        field("category", labelled(Subject::Category, range.category, Some(range.domain)));
    }
    if let Some(payload) = range.payload {
        field("payload", Field::Number(payload));
    }
    if let Some(color) = range.color {
        field("color", Field::Text(&format!("#{:06x}", color & 0xFF_FFFF)));
    }
    if range.end_thread != 0 {
        field("ended on thread", Field::Number(Number::Int(range.end_thread)));
    }
}

/// In GB/s, which is bytes a nanosecond.
pub fn bandwidth(bytes: u64, nanoseconds: i64) -> Option<f64> {
    (nanoseconds > 0).then(|| bytes as f64 / nanoseconds as f64)
}

pub fn memory(memory: Memory) -> Option<&'static str> {
    (memory != Memory::Unknown).then(|| memory.name())
}

/// One end of an arrow between a call and its work.
pub struct ArrowEnd {
    pub id: u64,
    /// Viewers draw arrows forward in time, so work that seems to start before its launch has its arrow reversed.
    pub is_head: bool,
}

/// The arrow ends at a call that starts at `start`.
#[inline(always)]
pub fn arrows_from(start: i64, launched: &[Launched]) -> impl Iterator<Item = ArrowEnd> {
    let selected = launched.iter().filter(|work| work.is_selected);
    selected.map(move |work| ArrowEnd { id: work.number, is_head: work.time.start < start })
}

#[inline(always)]
pub fn arrow_ends(event: &Event, mut each: impl FnMut(ArrowEnd)) {
    let start = event.time().start;
    arrows_from(start, event.launched()).for_each(&mut each);
    arrow_to(event.number(), start, event.launch()).into_iter().for_each(each);
}

/// The arrow end at the work that has this number, and starts at `start`.
#[inline(always)]
pub fn arrow_to(id: u64, start: i64, launch: Option<cuflow_timeline::Launch>) -> Option<ArrowEnd> {
    launch.filter(|launch| launch.is_selected).map(|launch| ArrowEnd { id, is_head: launch.start <= start })
}
