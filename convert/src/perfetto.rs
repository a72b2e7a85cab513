//! Encodes a time slice as one sequence of Perfetto packets.

use cuflow_format::Number;
use cuflow_meaning::RangeName;
use cuflow_proto::schema::track_descriptor::ChildOrdering;
use cuflow_proto::schema::{CounterDescriptor, ProcessDescriptor, ThreadDescriptor, TrackDescriptor};
use cuflow_proto::{ArgValue, Compressor, EventBytes, EventType, Head, Sequence, Table};
use cuflow_timeline::{CompactEvent, Event, HostCall, Launched, Process, SAMPLE_CATEGORY, TimeSlice, View};

use crate::Losses;
use crate::buffers::BufferPool;
use crate::fields::{self, ArrowEnd, Common, Field};
use crate::layout::{
    DerivedEvent, DrawItem, PHASE_CATEGORY, Payload, SliceLayout, Track, TrackId, TrackRole, has_many_ranks, is_instant,
};
use crate::slice_ends::SliceEnds;

/// The layout numbers its tracks from 2.
const RANKS_UUID: u64 = 1;
/// The group of steps is used only where there is no group of ranks.
const STEPS_UUID: u64 = RANKS_UUID;
/// Beyond the layout's numbers, which have 32 bits.
const LOSSES_UUID: u64 = 1 << 32;
/// Limited, because each finding takes a track.
const FINDINGS_DRAWN: usize = 32;

pub fn opening(view: &View, losses: &Losses) -> Vec<u8> {
    let wall_start = view.timeline().wall_start().and_then(|start| start.try_into().ok()).unwrap_or(0);
    let mut bytes = cuflow_proto::opening(wall_start, view.focus().map(|time| [time.start as u64, time.end as u64]));
    let losses = without_paths(losses, view);
    for (key, lines) in [("cuflow.findings", &losses.findings), ("cuflow.omissions", &losses.omissions)] {
        if !lines.is_empty() {
            bytes.extend(cuflow_proto::attribute(key, lines.join("\n")));
        }
    }
    if !has_many_ranks(view) && losses.findings.is_empty() {
        return bytes;
    }
    let mut sequence = Sequence::new(2, 0);
    draw_findings(&mut sequence, view, &losses.findings);
    if has_many_ranks(view) {
        sequence.head.track(TrackDescriptor {
            uuid: Some(RANKS_UUID),
            name: Some("Ranks".into()),
            child_ordering: Some(ChildOrdering::Explicit.into()),
            ..TrackDescriptor::default()
        });
    }
    bytes.extend(sequence.blocks().flatten());
    bytes
}

/// A trace and its archive give the same export, wherever they lie. So a finding keeps only its file's base name, and
/// only if that tells it from other files.
fn without_paths(losses: &Losses, view: &View) -> Losses {
    let inputs = view.timeline().inputs();
    let paths: foldhash::HashSet<_> = inputs.iter().map(|input| input.path.to_string_lossy()).collect();
    let shorten =
        |line: &String, keeps_name: bool| match line.match_indices(": ").find(|(at, _)| paths.contains(&line[..*at])) {
            Some((at, _)) if keeps_name => line[line[..at].rfind('/').map_or(0, |slash| slash + 1)..].to_owned(),
            Some((at, _)) => line[at + 2..].to_owned(),
            None => line.clone(),
        };
    let mut said = foldhash::HashSet::default();
    let omissions = losses.omissions.iter().map(|line| shorten(line, false)).filter(|line| said.insert(line.clone()));
    Losses {
        findings: losses.findings.iter().map(|line| shorten(line, inputs.len() > 1)).collect(),
        omissions: omissions.collect(),
    }
}

/// Draws a group with a track named after each finding. The tracks are counters, so that the slices stay exactly those
/// of the trace.
fn draw_findings(sequence: &mut Sequence, view: &View, findings: &[String]) {
    if findings.is_empty() {
        return;
    }
    sequence.head.track(TrackDescriptor {
        uuid: Some(LOSSES_UUID),
        name: Some("(!) Trace is not whole".into()),
        child_ordering: Some(ChildOrdering::Explicit.into()),
        ..TrackDescriptor::default()
    });
    let start = Some(view.span()).filter(|span| span.is_timed()).map_or(0, |span| span.start);
    let (first, rest) = findings.split_at(findings.len().min(FINDINGS_DRAWN));
    let more = (!rest.is_empty()).then(|| format!("and {} more, which `cuflow check` lists", rest.len()));
    for (name, order) in first.iter().cloned().chain(more).zip(1..) {
        let uuid = LOSSES_UUID + order as u64;
        sequence.head.track(TrackDescriptor {
            uuid: Some(uuid),
            parent_uuid: Some(LOSSES_UUID),
            name: Some(name),
            sibling_order_rank: Some(order),
            counter: Some(CounterDescriptor::default()),
            ..TrackDescriptor::default()
        });
        // The UI leaves out a track with nothing on it.
        sequence.event(start as u64, EventType::Counter, uuid, |event, _| _ = event.int_sample(1));
    }
}

/// `slice_index` is the time slice's index in the whole output.
pub fn encode(
    slice_index: usize,
    time_slice: &TimeSlice,
    slice_layout: &SliceLayout,
    many_ranks: bool,
    buffers: &BufferPool,
) -> Vec<u8> {
    let start = Some(time_slice.starts()).filter(|starts| starts.is_timed()).map_or(0, |starts| starts.start);
    let mut encoder = Encoder {
        process: time_slice.process(),
        sequence: Sequence::new(slice_index as u32 + 3, start as u64),
        common: Default::default(),
        ends: SliceEnds::default(),
        imported: imported_arrows(slice_layout),
    };
    // The UI puts a process's own tracks after its threads, whatever their rank. So steps go above the processes.
    if !many_ranks && slice_layout.tracks.iter().any(|track| matches!(track.role, TrackRole::Steps)) {
        let name = Some("Steps".into());
        encoder.sequence.head.track(TrackDescriptor { uuid: Some(STEPS_UUID), name, ..TrackDescriptor::default() });
    }
    slice_layout.tracks.iter().for_each(|track| {
        encoder.sequence.head.track(descriptor(track, time_slice.process(), slice_layout.pid, many_ranks))
    });
    let mut compressor = Compressor::new(buffers.take());
    let has_simple_calls = encoder.imported.is_empty() && time_slice.process().inspections().next().is_none();
    let has_simple_kernels = has_simple_calls && !time_slice.has_kernel_details();
    slice_layout.for_each(
        time_slice,
        #[inline(always)]
        |item| {
            match item {
                DrawItem::Slice(event_position, index, track_id) => match time_slice.compact_event(index) {
                    CompactEvent::Call(position, call)
                        if has_simple_calls && call.is_plain && encoder.common.of_call(call).is_some() =>
                    {
                        encoder.simple_call(call, time_slice.launched_by(position), track_id);
                    }
                    CompactEvent::Work(position, _)
                        if has_simple_kernels && encoder.simple_kernel(time_slice, position, track_id) => {}
                    _ => encoder.slice(event_position, &time_slice.event(index), track_id),
                },
                DrawItem::Derived(derived_event) => encoder.derived_event(derived_event),
            }
            compressor.keep_up_with(&mut encoder.sequence);
        },
    );
    encoder.end_until(i64::MAX);
    compressor.finish(encoder.sequence)
}

/// The ends of imported arrows, by the position of their slice in the time slice.
fn imported_arrows(slice_layout: &SliceLayout) -> foldhash::HashMap<usize, Vec<ArrowEnd>> {
    let mut ends = foldhash::HashMap::<_, Vec<_>>::default();
    for payload in slice_layout.payloads() {
        if let Payload::Arrow { phase, id, slice: Some(slice), .. } = *payload {
            ends.entry(slice).or_default().push(ArrowEnd { id, is_head: phase == b'f' });
        }
    }
    ends
}

fn descriptor(track: &Track, process: &Process, pid: u32, many_ranks: bool) -> TrackDescriptor {
    let (pid, name) = (Some(pid as i32), Some(track.name.clone()));
    let mut descriptor = TrackDescriptor {
        uuid: Some(track.track_id.uuid.into()),
        parent_uuid: (track.parent != 0).then_some(track.parent.into()),
        sibling_order_rank: Some(track.order),
        ..TrackDescriptor::default()
    };
    match &track.role {
        TrackRole::Process if many_ranks => {
            descriptor.name = Some(format!("{} {}", track.name, process.pid));
            descriptor.parent_uuid = Some(RANKS_UUID);
            descriptor.child_ordering = Some(ChildOrdering::Explicit.into());
        }
        TrackRole::Thread { id } if many_ranks => descriptor.name = Some(format!("{} {id}", track.name)),
        TrackRole::Process => {
            let cmdline = Vec::from_iter(Some(process.command.clone()).filter(|command| !command.is_empty()));
            descriptor.process = Some(ProcessDescriptor { pid, cmdline, process_name: name });
        }
        TrackRole::BesideThread { id, .. } if many_ranks => descriptor.name = Some(format!("{} ({id})", track.name)),
        TrackRole::Thread { .. } => {
            let thread_name = Some(track.flat_name.clone());
            descriptor.thread = Some(ThreadDescriptor { pid, tid: Some(track.track_id.tid.into()), thread_name });
            // This makes the UI show the thread's flame chart under the thread.
            descriptor.disallow_merging_with_system_tracks = process.has_stacks().then_some(true);
        }
        // A second descriptor of the thread would share its first one's stack of slices.
        TrackRole::BesideThread { thread, .. } => {
            (descriptor.name, descriptor.parent_uuid) = (name, Some((*thread).into()))
        }
        TrackRole::Group => (descriptor.name, descriptor.child_ordering) = (name, Some(ChildOrdering::Explicit.into())),
        TrackRole::Steps if !many_ranks => {
            descriptor.name = Some(format!("{} of {} {}", track.name, process.title(), process.pid));
            descriptor.parent_uuid = Some(STEPS_UUID);
        }
        // A pinned track is shown without its groups.
        TrackRole::Stream if many_ranks => {
            descriptor.name = process.rank.map(|rank| format!("{} of rank {rank}", track.name)).or(name)
        }
        TrackRole::Slices | TrackRole::Stream | TrackRole::Steps => descriptor.name = name,
        TrackRole::Counter { unit } => {
            let unit_name = Some(unit.to_string()).filter(|unit| !unit.is_empty());
            (descriptor.name, descriptor.counter) = (name, Some(CounterDescriptor { unit_name }));
        }
    }
    descriptor
}

struct Encoder<'s> {
    process: &'s Process,
    sequence: Sequence,
    common: Common<EventBytes>,
    ends: SliceEnds,
    imported: foldhash::HashMap<usize, Vec<ArrowEnd>>,
}

impl Encoder<'_> {
    fn slice(&mut self, position: usize, event: &Event, track_id: TrackId) {
        let time = event.time();
        // Perfetto keeps the file's order among equal times, so an end goes before the next begin.
        self.end_until(time.start);
        let kind = if is_instant(event.row) { EventType::Instant } else { EventType::SliceBegin };
        if kind == EventType::SliceBegin {
            self.ends.push((time.end, track_id.uuid));
        }
        let Self { process, sequence, common, imported, .. } = self;
        let describe = |bytes: &mut EventBytes, head: &mut Head| {
            bytes.name(head.intern(Table::Name, &fields::caption(process, event)));
            bytes.category(head.intern(Table::Category, event.chunk.category(event.row)));
            fields::common_fields(process, event.row, |key, value| put_arg(head, bytes, key, value));
        };
        sequence.event(time.start as u64, kind, track_id.uuid.into(), |bytes, head| {
            match common.of(event, |common| describe(common, head)) {
                Some(common) => _ = bytes.append(common),
                None => describe(bytes, head),
            }
            fields::own_fields(process, event, |key, value| put_arg(head, bytes, key, value));
            if let Some(provenance) = event.provenance() {
                let modules = provenance.module_path().into_iter().flat_map(|path| path.rsplit('/'));
                let name = fields::caption(process, event);
                let frames = [&*name].into_iter().chain(provenance.operators().map(|it| it.name)).chain(modules);
                let mut frames = Vec::from_iter(frames.map(|frame| head.intern(Table::Function, frame)));
                frames.dedup();
                frames.reverse();
                bytes.call_stack(head.intern_stack(frames));
            }
            fields::arrow_ends(event, |end| _ = bytes.flow(end.id, end.is_head));
            if !imported.is_empty()
                && let Some(ends) = imported.get(&position)
            {
                ends.iter().for_each(|end| _ = bytes.flow(end.id, end.is_head));
            }
        });
    }

    /// The fast path of [`Self::slice`], which reads no row.
    #[inline(always)]
    fn simple_call(&mut self, call: &HostCall, launched: &[Launched], track_id: TrackId) {
        self.end_until(call.time.start);
        self.ends.push((call.time.end, track_id.uuid));
        self.sequence.event(call.time.start as u64, EventType::SliceBegin, track_id.uuid.into(), |bytes, _| {
            self.common.of_call(call).into_iter().for_each(|common| _ = bytes.append(common));
            fields::arrows_from(call.time.start, launched).for_each(|end| _ = bytes.flow(end.id, end.is_head));
        });
    }

    /// The same for a kernel. False if it needs the slow path after all.
    #[inline(always)]
    fn simple_kernel(&mut self, time_slice: &TimeSlice, position: usize, track_id: TrackId) -> bool {
        let (work, launch) = (&time_slice.work()[position], time_slice.launches()[position]);
        self.end_until(work.time.start);
        let Some(Some(common)) = time_slice.with_kernel(work, |kernel| self.common.of_kernel(kernel)) else {
            return false;
        };
        self.ends.push((work.time.end, track_id.uuid));
        let arrow = fields::arrow_to(time_slice.work_number(work), work.time.start, launch);
        self.sequence.event(work.time.start as u64, EventType::SliceBegin, track_id.uuid.into(), |bytes, _| {
            bytes.append(common);
            arrow.into_iter().for_each(|end| _ = bytes.flow(end.id, end.is_head));
        });
        true
    }

    #[inline(always)]
    fn end_until(&mut self, now: i64) {
        while let Some((end, track)) = self.ends.pop_until(now) {
            self.sequence.event(end as u64, EventType::SliceEnd, track.into(), |_, _| {});
        }
    }

    fn derived_event(&mut self, DerivedEvent { track_id, time, payload }: &DerivedEvent) {
        let kind = match payload {
            Payload::Begin { .. } | Payload::Phase(_) | Payload::Frame(_) => EventType::SliceBegin,
            Payload::End => EventType::SliceEnd,
            Payload::Arrow { slice: Some(_), .. } => return,
            // No slice can carry this point, so it gets a moment of its own.
            Payload::Arrow { slice: None, .. } => EventType::Instant,
            Payload::Sample { .. } => EventType::Counter,
        };
        self.sequence.event_out_of_order(*time as u64, kind, track_id.uuid.into(), |event, head| {
            let mut named = |name: &str, category| {
                event.name(head.intern(Table::Name, name)).category(head.intern(Table::Category, category));
            };
            match payload {
                Payload::Begin { name, category } => named(name.as_str(), category),
                Payload::Phase(instance) => {
                    let RangeName { name, counters } = instance.name(self.process);
                    named(&name, PHASE_CATEGORY);
                    counters.into_iter().for_each(|(key, value)| put_arg(head, event, key, Field::counter(value)));
                }
                Payload::Frame(id) => {
                    let (name, fields) = fields::frame(self.process, *id);
                    named(&name, SAMPLE_CATEGORY);
                    fields.into_iter().for_each(|(key, value)| put_arg(head, event, key, value));
                }
                Payload::End => {}
                Payload::Arrow { phase, id, name, .. } => {
                    named(name.as_str(), "arrow");
                    event.flow(*id, *phase == b'f');
                }
                Payload::Sample { value: Number::Int(int), .. } => _ = event.int_sample(*int),
                Payload::Sample { value: Number::Uint(uint), .. } => _ = event.float_sample(*uint as f64),
                Payload::Sample { value: Number::Float(float), .. } => _ = event.float_sample(*float),
            }
        });
    }
}

fn put_arg(head: &mut Head, event: &mut EventBytes, key: &str, field: Field) {
    let mut text = |text: &str| ArgValue::Text(head.intern(Table::ArgValue, text));
    let value = match field {
        Field::Null => text("null"),
        Field::Bool(flag) => ArgValue::Bool(flag),
        Field::Number(Number::Int(int)) => ArgValue::Int(int),
        // Perfetto would show these as negative.
        Field::Number(Number::Uint(uint)) => uint.try_into().map_or_else(|_| text(&uint.to_string()), ArgValue::Int),
        Field::Number(Number::Float(float)) if float.is_finite() => ArgValue::Float(float),
        Field::Number(Number::Float(float)) => text(&float.to_string()),
        // One line, such as [[64, 128], []], reads better than a row for each element.
        Field::Text(string) | Field::Json(string) => text(string),
        Field::Shape(shape) => text(&format!("{shape:?}")),
    };
    event.arg(head.intern(Table::ArgName, key), value);
}
