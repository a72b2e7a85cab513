//! Decides which track and lane each event lies on, and derives what is drawn beside the events.
//!
//! This is the one step that carries state from time slice to time slice, so it does as little as it can.

mod arrows;
mod flames;
mod gauges;
mod gpu_phases;
mod input;
mod lanes;
mod memory;
mod path;
mod steps;
mod tracks;

use std::sync::Arc;

use cuflow_analysis::path::{Effort, Modeller, Overlay};
use cuflow_format::{Interval, Note, NoteKind, Number, PagingKind, RangeStyle, SpanStyle};
use cuflow_timeline::{
    Attribution, Event, EventIndex, PhaseInstance, Process, Row, SelectedSteps, SlicePlan, TimeSlice, View,
};

use self::arrows::Arrows;
use self::flames::Flames;
use self::gauges::Gauges;
pub use self::gpu_phases::CATEGORY as PHASE_CATEGORY;
use self::gpu_phases::GpuPhases;
pub use self::input::LayoutInput;
use self::input::SimpleEvent;
use self::lanes::OpenSlice;
use self::memory::ByteCounters;
pub use self::tracks::{Track, TrackId, TrackRole};
use self::tracks::{TrackIndex, TrackKey, Tracks};
use crate::Format;

/// The layout of one time slice.
#[derive(Default)]
pub struct SliceLayout {
    /// Its process's pid in the output.
    pub pid: u32,
    pub tracks: Vec<Track>,
    /// The track of each event. None for samples and points of arrows, which become derived events instead.
    track_ids: Vec<Option<TrackId>>,
    /// Each with the number of events that are written before it.
    derived_events: Vec<(usize, DerivedEvent)>,
}

pub enum DrawItem<'a> {
    /// With its position in [`TimeSlice::order`].
    Slice(usize, EventIndex, TrackId),
    Derived(&'a DerivedEvent),
}

impl SliceLayout {
    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        self.derived_events.iter().map(|(_, derived_event)| &derived_event.payload)
    }

    /// Calls `draw` for every slice and derived event, in the order that they must be written.
    #[inline(always)]
    pub fn for_each<'a>(&'a self, time_slice: &'a TimeSlice, mut draw: impl FnMut(DrawItem<'a>)) {
        let mut derived_events = self.derived_events.iter().peekable();
        for (position, (&index, track_id)) in time_slice.order().iter().zip(&self.track_ids).enumerate() {
            while let Some((_, derived_event)) = derived_events.next_if(|(before, _)| *before == position) {
                draw(DrawItem::Derived(derived_event));
            }
            if let Some(track_id) = track_id {
                draw(DrawItem::Slice(position, index, *track_id));
            }
        }
        derived_events.for_each(|(_, derived_event)| draw(DrawItem::Derived(derived_event)));
    }
}

pub struct DerivedEvent {
    pub track_id: TrackId,
    pub time: i64,
    pub payload: Payload,
}

pub enum Payload {
    /// A derived slice, whose end is not known yet. It lasts at least a nanosecond.
    Begin {
        name: String,
        category: &'static str,
    },
    /// Begins a phase that is drawn over its GPU work.
    Phase(PhaseInstance),
    /// Begins a sampled frame.
    Frame(u64),
    End,
    Sample {
        series: Arc<Series>,
        value: Number,
    },
    /// A point of an imported arrow. `phase` is `s`, `t` or `f`, as in Chrome's format.
    ///
    /// Perfetto's format joins slices in the order that they begin. `slice` is the event of this time slice that is
    /// around the point, if there is one and that order is the arrow's.
    Arrow {
        phase: u8,
        id: u64,
        name: String,
        slice: Option<usize>,
    },
}

/// What JSON repeats in each sample of a counter.
pub struct Series {
    pub name: String,
    pub unit: String,
}

/// What the parts of the layout draw on.
struct Canvas<'v> {
    tracks: Tracks<'v>,
    slice_layout: SliceLayout,
    /// How many events of the process are in earlier time slices.
    earlier_events: usize,
    undrawn: u64,
}

impl Canvas<'_> {
    /// The position of the next event among all events of the process.
    fn ordinal(&self) -> usize {
        self.earlier_events + self.slice_layout.track_ids.len()
    }

    fn draw(&mut self, track_id: TrackId, time: i64, payload: Payload) {
        self.slice_layout
            .derived_events
            .push((self.slice_layout.track_ids.len(), DerivedEvent { track_id, time, payload }));
    }
}

pub struct Layout<'v> {
    view: &'v View<'v>,
    format: Format,
    pids: Vec<u32>,
    /// The view's span, cached because finding it takes a pass over the processes.
    span: Interval,
    /// The steps of each process. Empty if steps are not drawn.
    steps: Vec<Option<SelectedSteps>>,
    /// For each process. Empty if the view is too large to model.
    overlays: Vec<Overlay>,
    /// In JSON, an end whose start is not selected would be an error.
    draws_crossing_arrows: bool,
    current: Option<ProcessLayout<'v>>,
    next_uuid: u32,
    undrawn: u64,
}

struct ProcessLayout<'v> {
    canvas: Canvas<'v>,
    gpu_phases: Option<GpuPhases>,
    gauges: Gauges,
    bytes: Option<ByteCounters<'v>>,
    arrows: Arrows,
    flames: Flames,
    /// In JSON an arrow binds to the innermost slice at its time, so a launch must be the innermost slice at its start.
    seals_launches: bool,
}

impl<'v> Layout<'v> {
    pub fn new(view: &'v View<'v>, format: Format) -> Self {
        let steps = if view.shows_category(steps::CATEGORY) { view.steps_if_cheap() } else { Vec::new() };
        let is_wanted = [path::CATEGORY, arrows::STREAM_WAIT].into_iter().any(|it| view.shows_category(it));
        let is_small =
            || view.quick_counts().into_iter().map(|counts| counts.events()).sum::<u64>() <= Effort::GLANCE.whole;
        let is_cheap = || is_small() && view.steps_if_cheap().iter().all(Option::is_some);
        let modeller = (is_wanted && is_cheap()).then(|| Modeller::new(view, Effort::GLANCE)).flatten();
        Self {
            overlays: modeller.map(|modeller| modeller.overlays()).unwrap_or_default(),
            view,
            span: view.span(),
            draws_crossing_arrows: format == Format::Perfetto
                || view.processes().len() == view.timeline().processes().len()
                    && view.span() == view.timeline().everything().span(),
            format,
            steps,
            pids: distinct_pids(view),
            current: None,
            next_uuid: 2,
            undrawn: 0,
        }
    }

    /// Lays out the time slice of `plans[at]`. Call it for each of `plans` in turn.
    pub fn lay_out(
        &mut self,
        plans: &[SlicePlan<'v>],
        at: usize,
        time_slice: &TimeSlice,
        input: &LayoutInput,
    ) -> SliceLayout {
        let process = plans[at].process_index();
        let is_sibling = |plan: &&SlicePlan| plan.process_index() == process;
        let mut layout = self.current.take().unwrap_or_else(|| {
            self.begin(&plans[at], plans[at..].iter().take_while(is_sibling).map(SlicePlan::events).sum())
        });
        layout.canvas.slice_layout.track_ids.reserve_exact(time_slice.event_count());
        let phases = time_slice.phases_of_work();
        let mut tracks = vec![None; input.keys.entries().len()];
        for (&index, simple) in time_slice.order().iter().zip(&input.events) {
            match simple {
                Some(simple) => {
                    let key = input.keys.entries()[simple.key_index as usize].0;
                    let track = tracks[simple.key_index as usize].get_or_insert_with(|| layout.canvas.tracks.find(key));
                    layout.add_simple(simple, key, *track);
                }
                None => layout.add(&time_slice.event(index), phases),
            }
        }
        let is_last = plans.get(at + 1).filter(is_sibling).is_none();
        if is_last {
            layout.finish();
        }
        layout.canvas.earlier_events = layout.canvas.ordinal();
        let tracks = std::mem::take(&mut layout.canvas.tracks.undeclared);
        let slice_layout =
            SliceLayout { pid: self.pids[process.0], tracks, ..std::mem::take(&mut layout.canvas.slice_layout) };
        self.undrawn += std::mem::take(&mut layout.canvas.undrawn);
        self.next_uuid = layout.canvas.tracks.next_uuid;
        self.current = (!is_last).then_some(layout);
        slice_layout
    }

    pub fn undrawn(&self) -> u64 {
        self.undrawn
    }

    fn begin(&mut self, plan: &SlicePlan<'v>, events: usize) -> ProcessLayout<'v> {
        let process = plan.process();
        let tracks = Tracks::new(process, plan.process_index().0, self.next_uuid);
        let mut canvas = Canvas { tracks, slice_layout: SliceLayout::default(), earlier_events: 0, undrawn: 0 };
        if self.view.shows_category(Note::CATEGORY) {
            draw_notes(process, self.span, &mut canvas);
        }
        if let Some(Some(found)) = self.steps.get(plan.process_index().0) {
            steps::draw(found, &mut canvas);
        }
        let overlay = self.overlays.get_mut(plan.process_index().0).map(std::mem::take).unwrap_or_default();
        if self.view.shows_category(path::CATEGORY) {
            path::draw(overlay.path, &mut canvas);
        }
        let waits = if self.view.shows_category(arrows::STREAM_WAIT) { overlay.waits } else { Vec::new() };
        let has_gpu_phases = self.view.shows_category(gpu_phases::CATEGORY);
        ProcessLayout {
            canvas,
            gpu_phases: has_gpu_phases.then(GpuPhases::default),
            gauges: Gauges::new(self.view.shows_category("counter"), !process.is_light(), events),
            bytes: self.view.shows_category("counter").then(|| {
                let window = self.view.span_of(plan.process_index());
                ByteCounters::new(Box::new(self.view.timeline().allocations(process).changes(window)))
            }),
            arrows: Arrows::new(plan.process_index().0, waits, self.draws_crossing_arrows),
            flames: Flames::default(),
            seals_launches: self.format != Format::Perfetto,
        }
    }
}

impl ProcessLayout<'_> {
    /// The fast path of [`Self::add`], which reads no row.
    #[inline]
    fn add_simple(&mut self, simple: &SimpleEvent, key: TrackKey, track: TrackIndex) {
        let (canvas, time) = (&mut self.canvas, simple.time);
        let slice =
            OpenSlice { time, ordinal: canvas.ordinal(), is_sealed: self.seals_launches && simple.launches_work };
        let track_id = canvas.tracks.choose_lane_at(track, key, |lanes| lanes.assign(slice));
        canvas.slice_layout.track_ids.push(Some(track_id));
        self.arrows.slice(key, track_id, slice, canvas);
        if simple.queued != 0 {
            self.gauges.enqueue(simple.device, time.start, simple.queued.into(), canvas);
        }
        if let (Some(gpu_phases), TrackKey::Stream { device, stream }, true) =
            (&mut self.gpu_phases, key, simple.extends_phases)
        {
            gpu_phases.extend(device, stream, time.end);
        }
    }

    fn add(&mut self, event: &Event, phases: &Attribution) {
        let (canvas, time) = (&mut self.canvas, event.time());
        let key = match event.row {
            Row::Call(call) => TrackKey::Thread(call.thread),
            Row::Range(range) if range.style == RangeStyle::Free => TrackKey::FreeRanges(range.thread),
            Row::Range(range) if range.style == RangeStyle::External => TrackKey::ExternalIds(range.thread),
            Row::Range(range) => TrackKey::Thread(range.thread),
            Row::Span(span) => {
                let mut category = || {
                    canvas.tracks.intern(match (span.role, span.device) {
                        (cuflow_format::Role::Annotation, Some(_)) => "annotations",
                        (cuflow_format::Role::Wait, Some(_)) => "syncs",
                        _ => event.chunk.text(span.category),
                    })
                };
                match span.device {
                    Some(device) => TrackKey::DeviceSpans { device, stream: span.track, category: category() },
                    None if span.style == SpanStyle::Async => TrackKey::Async { category: category() },
                    None => TrackKey::Thread(span.track),
                }
            }
            Row::Counter(counter) => {
                canvas.slice_layout.track_ids.push(None);
                return self.gauges.imported(event, counter, canvas);
            }
            Row::Flow(flow) => {
                self.arrows.point(event, flow, canvas);
                return canvas.slice_layout.track_ids.push(None);
            }
            Row::Paging(row) => {
                if let Some(bytes) = self.bytes.as_mut().filter(|_| row.kind == PagingKind::Migration) {
                    bytes.migrate(time.start, row, &self.gauges, canvas);
                }
                memory::paging_track(row, canvas)
            }
            Row::Allocation(row) => {
                self.bytes.iter_mut().for_each(|bytes| bytes.hold_until(time.start, &self.gauges, canvas));
                memory::allocation_track(event, row, canvas)
            }
            Row::Sample(sample) => {
                self.flames.sample(canvas.tracks.process, time, sample, canvas);
                return canvas.slice_layout.track_ids.push(None);
            }
            work => {
                let queue = work.queue().unwrap_or_default();
                TrackKey::Stream { device: queue.device, stream: queue.stream }
            }
        };
        if is_instant(event.row) {
            let track_id = canvas.tracks.choose_lane(key, |_| 0);
            return canvas.slice_layout.track_ids.push(Some(track_id));
        }

        let is_sealed = self.seals_launches && !event.launched().is_empty();
        let slice = OpenSlice { time, ordinal: canvas.ordinal(), is_sealed };
        let track_id = canvas.tracks.choose_lane(key, |lanes| lanes.assign(slice));
        canvas.slice_layout.track_ids.push(Some(track_id));
        self.arrows.slice(key, track_id, slice, canvas);
        self.gauges.slice(event, canvas);
        if let Some(gpu_phases) = &mut self.gpu_phases {
            gpu_phases.slice(event, phases, canvas);
        }
    }

    fn finish(&mut self) {
        self.gauges.finish(&mut self.canvas);
        self.bytes.iter_mut().for_each(|bytes| bytes.finish(&self.gauges, &mut self.canvas));
        self.arrows.finish(&mut self.canvas);
        self.flames.finish(&mut self.canvas);
        self.gpu_phases.iter_mut().for_each(|gpu_phases| gpu_phases.finish(&mut self.canvas));
    }
}

#[inline]
pub fn is_instant(row: Row) -> bool {
    match row {
        Row::Range(range) => range.style == RangeStyle::Mark,
        Row::Span(span) => span.style == SpanStyle::Instant,
        Row::Paging(row) => row.kind != PagingKind::Migration && row.time.duration() == 0,
        Row::Allocation(_) => true,
        _ => false,
    }
}

/// Shows where events are missing or distorted, so that an empty stretch is not taken for an idle one.
fn draw_notes(process: &Process, span: Interval, canvas: &mut Canvas) {
    let missing = (process.notes.iter()).filter(|note| {
        matches!(note.kind, NoteKind::Gap | NoteKind::Dropped | NoteKind::Incomplete | NoteKind::Detail)
    });
    let mut notes: Vec<_> = missing.filter_map(|note| Some((process.time_of(note)?, note.text.clone()))).collect();
    notes.extend(process.inspections().map(|(time, cause)| (time, format!("{}{cause}", Note::DISTORTED_BY))));
    notes.sort_by_key(|(time, _)| time.start);
    for (time, text) in notes.into_iter().filter(|(time, _)| time.overlaps(span)) {
        let start = time.start.max(span.start);
        let time = Interval::new(start, time.end.min(span.end).max(start + 1));
        let track_id = canvas.tracks.choose_lane(TrackKey::Recording, |lanes| lanes.assign(OpenSlice::unsealed(time)));
        canvas.draw(track_id, time.start, Payload::Begin { name: text, category: Note::CATEGORY });
        canvas.draw(track_id, time.end, Payload::End);
    }
}

/// Each process keeps its pid if a viewer can hold it and no earlier process has it.
fn distinct_pids(view: &View) -> Vec<u32> {
    // Above any pid that Linux gives.
    const FIRST_SPARE: u32 = 10_000_000;
    let mut used = foldhash::HashSet::default();
    let choose = |(process, position): (&Process, u32)| {
        let own = u32::try_from(process.pid).ok().filter(|&pid| (1..FIRST_SPARE).contains(&pid) && used.insert(pid));
        own.unwrap_or(FIRST_SPARE + position)
    };
    view.processes().zip(0..).map(choose).collect()
}

/// The UI lists processes by how many slices they have. So ranks are drawn as plain groups, which it keeps in order.
pub fn has_many_ranks(view: &View) -> bool {
    let mut ranks = view.processes().filter_map(|process| process.rank);
    ranks.next().is_some_and(|first| ranks.any(|rank| rank != first))
}
