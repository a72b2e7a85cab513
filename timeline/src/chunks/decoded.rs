//! A decoded chunk of events, of whichever kind.

use std::sync::OnceLock;

use cuflow_format::{
    Allocation, Api, Arg, Args, Batch, Call, CapturedRange, Correlation, Counter, Damage, Event, Flow, GraphRun,
    Interval, Kernel, Kind, Memcpy, Memset, Paging, Queue, Range, RangeStyle, Role, Sample, Span, Store, Text, Value,
};
use cuflow_meaning::torch::OperatorRange;

use crate::StackFrame;
use crate::chunks::prefetch::prefetch_after;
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
            $($kind(Batch<$kind>),)*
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
                let mut rows = match store.headers()[chunk_index].kind {
                    $($kind::KIND => Rows::$kind(store.batch(chunk_index)?),)*
                    CapturedRange::KIND => Rows::Range(store.batch(chunk_index)?.map(as_range)),
                    kind => unreachable!("{kind:?} is not in the catalog"),
                };
                if let Rows::Span(spans) = &mut rows {
                    crate::chunks::migrate::state_roles(spans);
                }
                Ok(Self { rows, keys: OnceLock::new() })
            }

            pub(crate) fn len(&self) -> usize {
                match &self.rows { $(Rows::$kind(batch) => batch.rows.len(),)* }
            }

            #[inline(always)]
            pub(crate) fn row(&self, row: usize) -> Row<'_> {
                match &self.rows { $(Rows::$kind(batch) => Row::$kind(prefetch_after(&batch.rows[row])),)* }
            }

            /// Quicker than [`DecodedChunk::rows`], since `each` is compiled for each kind.
            #[inline(always)]
            pub(crate) fn for_each(&self, mut each: impl FnMut(u16, Row)) {
                match &self.rows {
                    $(Rows::$kind(batch) => {
                        for (row_index, row) in batch.rows.iter().enumerate() {
                            each(row_index as u16, Row::$kind(prefetch_after(row)));
                        }
                    })*
                }
            }

            pub fn text(&self, text: Text) -> &str {
                match &self.rows { $(Rows::$kind(batch) => batch.text(text),)* }
            }

            pub fn args(&self, args: Args) -> &[Arg] {
                match &self.rows { $(Rows::$kind(batch) => batch.args(args),)* }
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
    keys: OnceLock<Vec<CorrelationKey>>,
}

/// A timed row that has a correlation id.
#[derive(Clone, Copy)]
pub(crate) struct CorrelationKey {
    pub id: Correlation,
    pub time: Interval,
    pub row: u32,
}

impl DecodedChunk {
    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.len()).map(|row| self.row(row))
    }

    /// Empty unless this is a chunk of calls.
    #[inline]
    pub(crate) fn calls(&self) -> &[Call] {
        if let Rows::Call(batch) = &self.rows { &batch.rows } else { &[] }
    }

    /// Changes only the kinds of row that a torch.profiler trace can hold.
    pub(crate) fn renumber(&mut self, to: &Renumbering) {
        match &mut self.rows {
            Rows::Kernel(batch) => batch.rows.iter_mut().for_each(|row| {
                (row.name, row.correlation) = (to.symbol(row.name), to.correlation(row.correlation));
            }),
            Rows::Memcpy(batch) => {
                batch.rows.iter_mut().for_each(|row| row.correlation = to.correlation(row.correlation))
            }
            Rows::Memset(batch) => {
                batch.rows.iter_mut().for_each(|row| row.correlation = to.correlation(row.correlation))
            }
            Rows::GraphRun(batch) => {
                batch.rows.iter_mut().for_each(|row| row.correlation = to.correlation(row.correlation))
            }
            Rows::Call(batch) => batch.rows.iter_mut().for_each(|row| {
                (row.name, row.correlation) = (to.symbol(row.name), to.correlation(row.correlation));
                row.thread = to.thread(row.thread);
            }),
            Rows::Range(batch) => batch.rows.iter_mut().for_each(|row| row.thread = to.thread(row.thread)),
            Rows::Span(batch) => batch.rows.iter_mut().for_each(|row| {
                (row.track, row.correlation) = (to.track(row.track, row.device), to.correlation(row.correlation));
            }),
            Rows::Flow(batch) => batch.rows.iter_mut().for_each(|row| row.track = to.track(row.track, row.device)),
            Rows::Counter(_) | Rows::Paging(_) | Rows::Allocation(_) | Rows::Sample(_) => {}
        }
    }

    pub(crate) fn assign_gpu(&mut self, gpu: FallbackGpu) {
        if let Rows::GraphRun(batch) = &mut self.rows {
            gpu.assign(&mut batch.rows, |row| &mut row.queue);
        }
    }

    /// In order of id, then of start.
    pub(crate) fn keys(&self) -> &[CorrelationKey] {
        self.keys.get_or_init(|| {
            let mut keys = Vec::with_capacity(self.len());
            self.for_each(
                #[inline(always)]
                |row, event| {
                    if let Some(id) = event.correlation().filter(|_| event.time().is_timed()) {
                        keys.push(CorrelationKey { id, time: event.time(), row: row.into() });
                    }
                },
            );
            crate::util::sort::sort_nearly_sorted(&mut keys, |key| (key.id, key.time.start));
            keys
        })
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
