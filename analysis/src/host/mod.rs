//! What each host thread was doing at any moment: in which phase, operator and CUDA call.

mod activity;
mod history;
mod replay;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::Arc;

use cuflow_format::{Api, Interval, RangeStyle, Role, Symbol};
use cuflow_timeline::{DenseMap, Event, HostCall, Process, Row, TimeSlice, WorkKind};

pub use self::activity::{Activity, Cause};
pub use self::history::History;
pub use self::replay::{Histories, Threads};
use crate::strings::{StringId, StringTable};

#[derive(Clone, Copy)]
pub enum SpanKind {
    Phase,
    Operator,
    Call(Cause),
    Profiler,
}

/// The kind and name of a range or an imported span. A phase's name has no counters.
pub fn describe<'a>(process: &'a Process, event: &Event<'a>) -> Option<(SpanKind, Cow<'a, str>)> {
    let (chunk, row) = (&**event.chunk, event.row);
    if let Some(operator) = chunk.operator(row).filter(|operator| !operator.is_annotation) {
        return Some((SpanKind::Operator, operator.subject.into()));
    }
    match (process.phase_name(chunk, row), row) {
        (Some(phase), _) => Some((SpanKind::Phase, phase.name)),
        (_, Row::Span(span)) if span.role == Role::Profiler && span.device.is_none() => {
            Some((SpanKind::Profiler, chunk.text(span.name).into()))
        }
        _ => None,
    }
}

/// A call, phase or operator. Its name is in its time slice's own table.
#[derive(Clone, Copy)]
struct Span {
    time: Interval,
    thread: i64,
    name: StringId,
    kind: SpanKind,
}

impl Span {
    /// Returns what the thread does in it, unless it lies inside a call or operator that counts instead.
    #[inline(always)]
    fn enter(&self, history: &mut History<Activity>, ids: &[StringId]) -> Option<Activity> {
        let (around, name) = (history.at(self.time.start), Some(ids[self.name.index()]));
        let cause = match self.kind {
            SpanKind::Phase => None,
            SpanKind::Operator if around.name().is_none() => Some(Cause::Host),
            SpanKind::Call(cause) if around.cause() == Cause::Host => Some(cause),
            SpanKind::Profiler => Some(Cause::Profiler),
            SpanKind::Operator | SpanKind::Call(_) => return None,
        };
        let inside = cause.map_or(around.in_phase(name), |cause| Activity::new(cause, around.phase(), name));
        history.enter(self.time, inside);
        Some(inside)
    }

    #[inline]
    fn sort_key(time: Interval) -> impl Ord {
        (time.start, Reverse(time.end))
    }
}

/// The spans of one time slice, before what earlier slices left open is known.
#[derive(Default)]
pub(crate) struct HostSpans {
    strings: StringTable,
    /// Every span that is not a call.
    spans: Vec<Span>,
    /// By thread, the spans and calls that later time slices may inherit.
    unclosed: DenseMap<i64, Vec<Span>>,
    /// The name and cause for each of [`TimeSlice::call_names`], followed by those for the calls that launched this
    /// time slice's copies.
    calls: DenseMap<(Symbol, Option<Api>), (StringId, Cause)>,
    starts: Interval,
    has_frames: bool,
    has_operators: bool,
}

impl HostSpans {
    pub fn of(time_slice: &TimeSlice) -> Self {
        let process = time_slice.process();
        let mut all = Self { strings: StringTable::local(), starts: time_slice.starts(), ..Self::default() };
        all.add_spans(time_slice);
        // The call that waits for a copy may lie in an earlier time slice.
        let work = time_slice.work().iter().zip(time_slice.launches());
        let copiers =
            work.filter(|(work, _)| work.kind == WorkKind::Copy).filter_map(|(_, it)| Some(((*it)?.name, None)));
        for key in time_slice.call_names().iter().map(|&(symbol, api)| (symbol, Some(api))).chain(copiers) {
            all.calls.entry(key, || {
                let name = &process.symbol(key.0).full;
                (all.strings.intern(name), Cause::of_call(name))
            });
        }
        for call in time_slice.calls().iter().filter(|call| call.time.end > all.starts.end) {
            let span = all.span_of(call);
            let unclosed = all.unclosed.entry(call.thread, Vec::new);
            unclosed.insert(unclosed.partition_point(|it| Span::sort_key(it.time) <= Span::sort_key(call.time)), span);
        }
        all
    }

    fn add_spans(&mut self, time_slice: &TimeSlice) {
        let mut described = foldhash::HashMap::default();
        for event in time_slice.other_events() {
            let mut read = || {
                self.has_operators |= event.chunk.operator(event.row).is_some();
                describe(time_slice.process(), &event).map(|(kind, name)| (kind, self.strings.intern(&name)))
            };
            let chunk = Arc::as_ptr(event.chunk);
            let found = match event.row {
                Row::Range(range) if range.style == RangeStyle::Mark => None,
                // Its name comes from its id.
                Row::Range(range) if range.style == RangeStyle::External => read(),
                Row::Range(range) => *described.entry((chunk, range.name, Role::Unstated)).or_insert_with(read),
                Row::Span(span) if span.role == Role::Frame => {
                    self.has_frames = true;
                    None
                }
                Row::Span(span) if span.device.is_none() => {
                    *described.entry((chunk, span.name, span.role)).or_insert_with(read)
                }
                _ => None,
            };
            let Some(((kind, name), thread)) = found.zip(event.row.thread()) else { continue };
            let (span, unclosed) =
                (Span { time: event.time(), thread, name, kind }, self.unclosed.entry(thread, Vec::new));
            while unclosed.pop_if(|last| last.time.end <= span.time.start).is_some() {}
            unclosed.push(span);
            self.spans.push(span);
        }
    }

    #[inline(always)]
    fn span_of(&self, call: &HostCall) -> Span {
        let (name, cause) = self.calls[call.name.index()];
        Span { time: call.time, thread: call.thread, name, kind: SpanKind::Call(cause) }
    }
}

/// By thread: each open span's end, and the thread's state inside it.
type OpenByThread = foldhash::HashMap<i64, Arc<[(i64, Activity)]>>;

/// What one time slice hands to the next.
#[derive(Default)]
pub(crate) struct HostCarry {
    pub strings: StringTable,
    open: OpenByThread,
    has_frames: bool,
    has_operators: bool,
}

impl HostCarry {
    pub fn begin_process(&mut self) {
        (self.open, self.has_frames, self.has_operators) = Default::default();
    }

    /// Replays only the spans that are still open at the end of the time slice.
    pub fn carry(&mut self, spans: HostSpans, idle_since: Option<i64>) -> Host {
        let (ids, inherited, now) = (self.strings.adopt(&spans.strings), self.open.clone(), spans.starts.end);
        for (thread, unclosed) in spans.unclosed.entries() {
            let mut history = History::resume(inherited.get(thread).map_or(&[], |open| open));
            unclosed.iter().for_each(|span| _ = span.enter(&mut history, &ids));
            history.at(now);
            self.open.insert(*thread, history.open().into());
        }
        self.open.retain(|_, open| open.iter().any(|&(end, _)| end > now));
        self.has_frames |= spans.has_frames;
        self.has_operators |= spans.has_operators;
        let Self { has_frames, has_operators, .. } = *self;
        Host { has_frames, has_operators, idle_since: idle_since.unwrap_or(now).min(now), spans, ids, inherited }
    }
}

/// The host's side of one time slice.
pub struct Host {
    spans: HostSpans,
    /// For each of the time slice's own strings, its id in the pass's table.
    ids: Vec<StringId>,
    inherited: OpenByThread,
    /// This time slice or an earlier one of its process has imported frames.
    pub has_frames: bool,
    /// This time slice or an earlier one of its process has a framework's operators.
    pub has_operators: bool,
    /// No gap that ends in a later time slice begins before this.
    pub idle_since: i64,
}

impl Host {
    /// A thread's history at the start of the time slice.
    fn resume(&self, thread: i64) -> History<Activity> {
        History::resume(self.inherited.get(&thread).map_or(&[], |open| open))
    }

    /// The name and cause of a call that launched a copy in this time slice.
    pub fn copy_call(&self, symbol: Symbol) -> Option<(StringId, Cause)> {
        let (name, cause) = self.spans.calls[self.spans.calls.find((symbol, None))?];
        Some((self.ids[name.index()], cause))
    }
}
