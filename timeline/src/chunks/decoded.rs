//! A decoded chunk of events, of whichever kind.

use std::sync::OnceLock;

use cuflow_format::{
    Allocation, Api, Arg, Args, Call, CapturedRange, Correlation, Counter, Damage, Event, Flow, GraphRun, Interval,
    Kernel, Kind, Memcpy, Memset, Paging, Queue, Range, RangeStyle, Role, Sample, Span, Store, Text, Value,
};
use cuflow_meaning::torch::OperatorRange;

use crate::StackFrame;
use crate::chunks::prefetch::prefetch_after;
use crate::chunks::table::Table;
use crate::open::cycles::Renumbering;
use crate::open::host_graphs::FallbackGpu;

pub const SAMPLE_CATEGORY: &str = "python_sample";

macro_rules! kinds {
    ($($kind:ident),*) => {
        /// One event. Its times are on its process's own clock, and its strings are in its [`DecodedChunk`].
        #[derive(Clone, Copy, Debug)]
        pub enum Row<'a> {
            $($kind(&'a $kind),)*
        }

        enum Rows {
            $($kind(Table<$kind>),)*
        }

        impl Row<'_> {
            #[inline]
            pub(crate) fn time(self) -> Interval {
                match self { $(Self::$kind(row) => row.time(),)* }
            }

            #[inline]
            pub fn correlation(self) -> Option<Correlation> {
                match self { $(Self::$kind(row) => row.correlation(),)* }
            }
        }

        impl DecodedChunk {
            /// The size of a decoded row. None for a kind that is not a known event of the timeline.
            pub(crate) fn row_bytes(kind: Kind) -> Option<usize> {
                match kind {
                    $($kind::KIND => Some(size_of::<$kind>()),)*
                    _ => None,
                }
            }

            /// [`DecodedChunk::row_bytes`] must know the chunk's kind, unless it holds captured ranges.
            pub(crate) fn read(store: &dyn Store, chunk_index: usize) -> Result<Self, Damage> {
                let kind = store.headers()[chunk_index].kind;
                let rows = match kind {
                    Call::KIND => Rows::Call(Table::of_columns(store.columns(chunk_index)?)),
                    Kernel::KIND => Rows::Kernel(Table::of_columns(store.columns(chunk_index)?)),
                    CapturedRange::KIND => Rows::Range(Table::of_rows(store.batch(chunk_index)?.map(as_range))),
                    Span::KIND => {
                        let mut spans = store.batch(chunk_index)?;
                        crate::chunks::migrate::state_roles(&mut spans);
                        Rows::Span(Table::of_rows(spans))
                    }
                    $(_ if kind == $kind::KIND => Rows::$kind(Table::of_rows(store.batch(chunk_index)?)),)*
                    _ => unreachable!("{kind:?} is not in the catalog"),
                };
                Ok(Self { rows, by_id: OnceLock::new() })
            }

            pub(crate) fn kind(&self) -> Kind {
                match &self.rows { $(Rows::$kind(_) => $kind::KIND,)* }
            }

            #[inline]
            pub(crate) fn time(&self, row: u16) -> Interval {
                match &self.rows { $(Rows::$kind(table) => table.with(row, Event::time),)* }
            }

            pub(crate) fn len(&self) -> usize {
                match &self.rows { $(Rows::$kind(table) => table.len(),)* }
            }

            #[inline(always)]
            pub(crate) fn row(&self, row: usize) -> Row<'_> {
                match &self.rows { $(Rows::$kind(table) => Row::$kind(prefetch_after(&table.rows()[row])),)* }
            }

            /// Quicker than [`DecodedChunk::rows`], since `each` is compiled for each kind.
            #[inline(always)]
            pub(crate) fn for_each(&self, mut each: impl FnMut(u16, Row)) {
                match &self.rows {
                    $(Rows::$kind(table) => table.for_each(#[inline(always)] |index, row| each(index, Row::$kind(row))),)*
                }
            }

            pub fn text(&self, text: Text) -> &str {
                match &self.rows { $(Rows::$kind(table) => table.texts.text(text),)* }
            }

            pub fn args(&self, args: Args) -> &[Arg] {
                match &self.rows { $(Rows::$kind(table) => table.texts.args(args),)* }
            }
        }
    };
}

kinds!(Kernel, Memcpy, Memset, GraphRun, Call, Range, Span, Counter, Flow, Paging, Allocation, Sample);

fn as_range(CapturedRange { time, thread, name, domain }: CapturedRange) -> Range {
    Range { time, thread, name, domain, style: RangeStyle::Nested, ..Range::default() }
}

/// Whether events of this kind run on a GPU because a call launched them.
pub(crate) fn is_gpu_work(kind: Kind) -> bool {
    matches!(kind, Kernel::KIND | Memcpy::KIND | Memset::KIND | GraphRun::KIND)
}

/// Samples and gauges come from a program that hangs too.
pub(crate) fn shows_progress(kind: Kind) -> bool {
    is_gpu_work(kind) || holds_annotations(kind) || kind == Call::KIND
}

pub(crate) fn holds_annotations(kind: Kind) -> bool {
    matches!(kind, Range::KIND | Span::KIND)
}

pub(crate) fn work_category(kind: Kind) -> &'static str {
    match kind {
        Kernel::KIND => "kernel",
        Memcpy::KIND => "gpu_memcpy",
        Memset::KIND => "gpu_memset",
        _ => "gpu_graph",
    }
}

pub(crate) fn call_category(api: Api) -> &'static str {
    match api {
        Api::Runtime => "cuda_runtime",
        Api::Driver => "cuda_driver",
    }
}

/// The rows of one chunk, with the strings and arguments that they point to.
pub struct DecodedChunk {
    rows: Rows,
    by_id: OnceLock<ById>,
}

/// The timed rows that have a correlation id, in order of id and then of start.
pub(crate) struct ById {
    pub ids: Vec<Correlation>,
    pub rows: Vec<u16>,
}

impl DecodedChunk {
    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.len()).map(|row| self.row(row))
    }

    /// Costs less than [`DecodedChunk::row`], if only some fields are read.
    #[inline(always)]
    pub(crate) fn with_call<T>(&self, row: u16, read: impl Fn(&Call) -> T) -> Option<T> {
        if let Rows::Call(table) = &self.rows { Some(table.with(row, read)) } else { None }
    }

    /// Likewise.
    #[inline(always)]
    pub(crate) fn with_kernel<T>(&self, row: u16, read: impl Fn(&Kernel) -> T) -> Option<T> {
        if let Rows::Kernel(table) = &self.rows { Some(table.with(row, read)) } else { None }
    }

    /// Changes only the kinds of row that a torch.profiler trace can hold.
    pub(crate) fn renumber(&mut self, to: &Renumbering) {
        match &mut self.rows {
            Rows::Kernel(table) => table.rows_mut().iter_mut().for_each(|row| {
                (row.name, row.correlation) = (to.symbol(row.name), to.correlation(row.correlation));
            }),
            Rows::Memcpy(table) => {
                table.rows_mut().iter_mut().for_each(|row| row.correlation = to.correlation(row.correlation))
            }
            Rows::Memset(table) => {
                table.rows_mut().iter_mut().for_each(|row| row.correlation = to.correlation(row.correlation))
            }
            Rows::GraphRun(table) => {
                table.rows_mut().iter_mut().for_each(|row| row.correlation = to.correlation(row.correlation))
            }
            Rows::Call(table) => table.rows_mut().iter_mut().for_each(|row| {
                (row.name, row.correlation) = (to.symbol(row.name), to.correlation(row.correlation));
                row.thread = to.thread(row.thread);
            }),
            Rows::Range(table) => table.rows_mut().iter_mut().for_each(|row| row.thread = to.thread(row.thread)),
            Rows::Span(table) => table.rows_mut().iter_mut().for_each(|row| {
                (row.track, row.correlation) = (to.track(row.track, row.device), to.correlation(row.correlation));
            }),
            Rows::Flow(table) => {
                table.rows_mut().iter_mut().for_each(|row| row.track = to.track(row.track, row.device))
            }
            Rows::Counter(_) | Rows::Paging(_) | Rows::Allocation(_) | Rows::Sample(_) => {}
        }
    }

    pub(crate) fn assign_gpu(&mut self, gpu: FallbackGpu) {
        if let Rows::GraphRun(table) = &mut self.rows {
            gpu.assign(table.rows_mut(), |row| &mut row.queue);
        }
    }

    pub(crate) fn by_id(&self) -> &ById {
        self.by_id.get_or_init(|| {
            let (mut ids, mut rows) = (Vec::with_capacity(self.len()), Vec::with_capacity(self.len()));
            self.for_each(
                #[inline(always)]
                |row, event| {
                    if let Some(id) = event.correlation().filter(|_| event.time().is_timed()) {
                        ids.push(id);
                        rows.push(row);
                    }
                },
            );
            if !ids.is_sorted_by(|a, b| a < b) {
                let mut keys = Vec::from_iter(ids.into_iter().zip(rows));
                crate::util::sort::sort_nearly_sorted(&mut keys, |&(id, _)| id);
                for same_id in keys.chunk_by_mut(|a, b| a.0 == b.0).filter(|same_id| same_id.len() > 1) {
                    same_id.sort_by_key(|&(_, row)| self.time(row).start);
                }
                (ids, rows) = (keys.iter().map(|key| key.0).collect(), keys.iter().map(|key| key.1).collect());
            }
            ById { ids, rows }
        })
    }

    /// The id, time and index of each row of [`DecodedChunk::by_id`].
    pub(crate) fn keys(&self) -> impl ExactSizeIterator<Item = (Correlation, Interval, u16)> {
        let ById { ids, rows } = self.by_id();
        ids.iter().zip(rows).map(|(&id, &row)| (id, self.time(row), row))
    }

    /// The category that the exports show and that a selection can leave out.
    #[inline]
    pub fn category(&self, row: Row) -> &str {
        match row {
            Row::Kernel(_) => work_category(Kernel::KIND),
            Row::Memcpy(_) => work_category(Memcpy::KIND),
            Row::Memset(_) => work_category(Memset::KIND),
            Row::GraphRun(_) => work_category(GraphRun::KIND),
            Row::Call(call) => call_category(call.api),
            Row::Range(range) if range.style == RangeStyle::External => "external_id",
            Row::Range(_) => "nvtx",
            Row::Span(span) => self.text(span.category),
            Row::Flow(flow) => self.text(flow.category),
            Row::Counter(_) => "counter",
            Row::Paging(_) => "unified_memory",
            Row::Allocation(_) => "cuda_memory",
            Row::Sample(_) => SAMPLE_CATEGORY,
        }
    }

    /// The name of a range that the program marked: an NVTX range, a torch.profiler annotation or an external id.
    /// [`crate::Process::annotation`] gives the name to show.
    pub fn annotation(&self, row: Row) -> Option<Text> {
        match row {
            Row::Range(range) if range.domain != 0 && OperatorRange::is_compiled(self.text(range.name)) => None,
            Row::Range(range) if range.style != RangeStyle::Mark => Some(range.name),
            Row::Span(span) if span.device.is_none() && span.role == Role::Annotation => Some(span.name),
            _ => None,
        }
    }

    /// The framework's operator that a span or a range stands for.
    pub fn operator(&self, row: Row) -> Option<Operator<'_>> {
        match row {
            Row::Span(span) if span.device.is_none() && span.role.is_operator() => Some(Operator {
                name: self.text(span.name),
                subject: self.text(if span.subject.is_empty() { span.name } else { span.subject }),
                shapes: (!span.detail.is_empty()).then(|| self.text(span.detail)),
                is_annotation: false,
            }),
            Row::Range(range) if matches!(range.style, RangeStyle::Nested | RangeStyle::Free) => {
                let text = self.text(range.name);
                let Some(found) = OperatorRange::parse(text) else {
                    let name = cuflow_meaning::xla::thunk_operator(text)?;
                    return Some(Operator { name, subject: name, shapes: None, is_annotation: false });
                };
                let OperatorRange { name, shapes, is_annotation, .. } = found;
                Some(Operator { name, subject: found.subject(), shapes, is_annotation })
            }
            _ => None,
        }
    }

    /// The argument of a row that has this key.
    pub(crate) fn arg(&self, row: Row, key: &str) -> Option<Value> {
        self.args(row.args()).iter().find(|arg| self.text(arg.key) == key).map(|arg| arg.value)
    }

    pub(crate) fn text_arg(&self, row: Row, key: &str) -> Option<&str> {
        if let Value::Text(text) | Value::Json(text) = self.arg(row, key)? { Some(self.text(text)) } else { None }
    }

    /// The function call that an imported span stands for.
    pub fn frame(&self, span: &Span) -> Option<StackFrame> {
        (span.role == Role::Frame)
            .then(|| StackFrame::python(self.text(span.subject), self.text(span.detail), span.line))
    }
}

pub struct Operator<'a> {
    /// The name as its producer wrote it, without ids or shapes.
    pub name: &'a str,
    /// The name without any prefix that its producer added.
    pub subject: &'a str,
    pub shapes: Option<&'a str>,
    /// The program named it, so it is a phase too.
    pub is_annotation: bool,
}

impl Row<'_> {
    /// Where it ran, if it is GPU work.
    #[inline]
    pub fn queue(self) -> Option<Queue> {
        match self {
            Self::Kernel(Kernel { queue, .. })
            | Self::Memcpy(Memcpy { queue, .. })
            | Self::Memset(Memset { queue, .. })
            | Self::GraphRun(GraphRun { queue, .. }) => Some(*queue),
            _ => None,
        }
    }

    /// The node of a graph that it was replayed from.
    #[inline]
    pub fn node(self) -> Option<u64> {
        match self {
            Self::Kernel(Kernel { node, .. })
            | Self::Memcpy(Memcpy { node, .. })
            | Self::Memset(Memset { node, .. }) => Some(*node).filter(|&node| node != 0),
            _ => None,
        }
    }

    pub fn args(self) -> Args {
        match self {
            Self::Kernel(Kernel { args, .. })
            | Self::Memcpy(Memcpy { args, .. })
            | Self::Memset(Memset { args, .. })
            | Self::GraphRun(GraphRun { args, .. })
            | Self::Call(Call { args, .. })
            | Self::Range(Range { args, .. })
            | Self::Paging(Paging { args, .. })
            | Self::Allocation(Allocation { args, .. })
            | Self::Span(Span { args, .. }) => *args,
            Self::Counter(_) | Self::Flow(_) | Self::Sample(_) => Args::default(),
        }
    }

    /// The host thread that it ran on.
    #[inline]
    pub fn thread(self) -> Option<i64> {
        match self {
            Self::Call(Call { thread, .. }) | Self::Range(Range { thread, .. }) => Some(*thread),
            Self::Span(Span { track, device: None, .. }) => Some(*track),
            _ => None,
        }
    }

    /// Whether the event was still going on when the trace ended.
    pub fn is_open(self) -> bool {
        match self {
            Self::Call(Call { open, .. }) | Self::Range(Range { open, .. }) | Self::Span(Span { open, .. }) => *open,
            _ => false,
        }
    }
}
