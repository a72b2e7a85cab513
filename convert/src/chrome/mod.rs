//! Encodes a time slice as Chrome trace events, one a line.

mod header;

use std::ops::Range;

use cuflow_format::{Number, Queue, Span};
use cuflow_meaning::RangeName;
use cuflow_timeline::{Event, Process, Row, SAMPLE_CATEGORY, TimeSlice};

pub use self::header::opening;
use crate::fields::{self, Common, Field};
use crate::json::Json;
use crate::layout::{
    DerivedEvent, DrawItem, PHASE_CATEGORY, Payload, SliceLayout, Track, TrackId, TrackRole, is_instant,
};

pub const CLOSING: &str = "\n]}\n";

pub fn encode(time_slice: &TimeSlice, slice_layout: &SliceLayout, buffer: Vec<u8>) -> Vec<u8> {
    let mut encoder = Encoder {
        process: time_slice.process(),
        pid: slice_layout.pid,
        json: Json(buffer),
        common: Default::default(),
        owner: Default::default(),
    };
    slice_layout.tracks.iter().for_each(|track| encoder.track(track));
    slice_layout.for_each(time_slice, |item| match item {
        DrawItem::Slice(_, index, track_id) => encoder.slice(&time_slice.event(index), track_id),
        DrawItem::Derived(derived_event) => encoder.derived_event(derived_event),
    });
    encoder.json.0
}

struct Encoder<'s> {
    process: &'s Process,
    pid: u32,
    json: Json,
    /// The cached text from the category to the last common argument.
    common: Common<Json>,
    /// For each tid, the text from the pid to the key of the time.
    owner: foldhash::HashMap<u32, Json>,
}

impl Encoder<'_> {
    fn track(&mut self, track: &Track) {
        let number = |number: i64| Field::Number(Number::Int(number));
        let tid = track.track_id.tid;
        match track.role {
            TrackRole::Process => {
                self.metadata(0, "process_name", "name", Field::Text(&track.flat_name));
                self.metadata(0, "process_sort_index", "sort_index", number(track.order.into()));
            }
            TrackRole::Thread { .. }
            | TrackRole::BesideThread { .. }
            | TrackRole::Slices
            | TrackRole::Stream
            | TrackRole::Steps => {
                self.metadata(tid, "thread_name", "name", Field::Text(&track.flat_name));
                self.metadata(tid, "thread_sort_index", "sort_index", number(tid.min(i32::MAX as u32).into()));
            }
            TrackRole::Group | TrackRole::Counter { .. } => {}
        }
    }

    fn metadata(&mut self, tid: u32, name: &str, key: &str, value: Field) {
        self.json.raw(",\n{\"ph\":\"M\",\"pid\":").int(self.pid).raw(",\"tid\":").int(tid);
        self.json.raw(",\"name\":").string(name).raw(",\"args\":{").field(key, value).raw("}}");
    }

    /// Writes the pid, tid and time. Returns their range in the output, because an event's arrows repeat them.
    #[inline(always)]
    fn position(&mut self, track_id: TrackId, time: i64) -> Range<usize> {
        let owner = (self.owner.entry(track_id.tid))
            .or_insert_with(|| Json(format!(",\"pid\":{},\"tid\":{},\"ts\":", self.pid, track_id.tid).into()));
        let start = self.json.0.len();
        start..self.json.raw(&owner.0).time(time).0.len()
    }

    fn slice(&mut self, event: &Event, track_id: TrackId) {
        let (time, is_instant) = (event.time(), is_instant(event.row));
        if is_instant {
            self.json.raw(",\n{\"ph\":\"i\",\"s\":\"t\"");
        } else {
            self.json.raw(",\n{\"ph\":\"X\"");
        }
        let position = self.position(track_id, time.start);
        let Self { process, json, common, .. } = self;
        if !is_instant {
            json.raw(",\"dur\":").time(time.duration());
        }
        match common.of(event, |common| describe(common, process, event)) {
            Some(common) => _ = json.raw(&common.0),
            None => describe(json, process, event),
        }
        if let Some(id) = event.row.correlation() {
            json.comma().raw("\"correlation\":").value(Field::count(id.0));
        }
        fields::own_fields(process, event, |key, value| _ = json.field(key, value));
        json.raw("}}");
        fields::arrow_ends(event, |end| {
            json.raw(if end.is_head { ",\n{\"ph\":\"f\",\"bp\":\"e\"" } else { ",\n{\"ph\":\"s\"" });
            json.0.extend_from_within(position.clone());
            json.raw(",\"id\":").int(end.id).raw(",\"cat\":\"ac2g\",\"name\":\"ac2g\"}");
        });
    }

    fn derived_event(&mut self, DerivedEvent { track_id, time, payload }: &DerivedEvent) {
        let phase = match payload {
            Payload::Begin { .. } | Payload::Phase(_) | Payload::Frame(_) => b'B',
            Payload::End => b'E',
            Payload::Sample { .. } => b'C',
            Payload::Arrow { phase, .. } => *phase,
        };
        self.json.raw(",\n{\"ph\":\"").raw([phase, b'"']);
        self.position(*track_id, *time);
        let json = &mut self.json;
        match payload {
            Payload::Begin { name, category } => {
                json.raw(",\"cat\":").string(category).raw(",\"name\":").string(name.as_str())
            }
            Payload::Phase(instance) => {
                let RangeName { name, counters } = instance.name(self.process);
                json.raw(",\"cat\":").string(PHASE_CATEGORY).raw(",\"name\":").string(&name).raw(",\"args\":{");
                counters.into_iter().for_each(|(key, value)| _ = json.field(key, Field::counter(value)));
                json.raw("}")
            }
            Payload::Frame(id) => {
                let (name, fields) = fields::frame(self.process, *id);
                json.raw(",\"cat\":").string(SAMPLE_CATEGORY).raw(",\"name\":").string(&name).raw(",\"args\":{");
                fields.into_iter().for_each(|(key, value)| _ = json.field(key, value));
                json.raw("}")
            }
            Payload::End => json,
            Payload::Sample { series, value } => {
                let key = if series.unit.is_empty() { "value" } else { &series.unit };
                let value = if let Number::Uint(uint) = *value { Number::Float(uint as f64) } else { *value };
                json.raw(",\"name\":").string(&series.name).raw(",\"args\":{").field(key, Field::Number(value)).raw("}")
            }
            Payload::Arrow { id, name, .. } => {
                json.raw(",\"bp\":\"e\",\"id\":").int(*id);
                json.raw(",\"cat\":").string(name.as_str()).raw(",\"name\":").string(name.as_str())
            }
        };
        self.json.raw("}");
    }
}

/// Writes the category, the name and the common arguments. It leaves the `args` object open.
fn describe(json: &mut Json, process: &Process, event: &Event) {
    json.raw(",\"cat\":").string(event.chunk.category(event.row));
    json.raw(",\"name\":").string(&fields::caption(process, event)).raw(",\"args\":{");
    if let Some(Queue { device, context, stream, .. }) = event.row.queue() {
        json.raw("\"device\":").int(device).raw(",\"context\":").int(context).raw(",\"stream\":").int(stream);
    } else if let Row::Span(Span { device: Some(device), track, role: cuflow_format::Role::Wait, .. }) = event.row {
        // HolisticTraceAnalysis takes whatever has a stream for GPU work, as torch.profiler means it to here.
        json.raw("\"device\":").int(*device).raw(",\"stream\":").int(*track);
    }
    fields::common_fields(process, event.row, |key, value| _ = json.field(key, value));
}
