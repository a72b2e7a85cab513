//! Packets that share a clock and interned strings, and nothing with any other sequence.

use std::ops::Range;

use prost::Message;

use crate::event::{close_message, number_len, open_message, put_first, put_length, put_number, put_track_and_type};
use crate::schema::clock_snapshot::Clock;
use crate::schema::trace_attributes::Attribute;
use crate::schema::{
    Callstack, ClockSnapshot, Frame, InternedData, InternedString, Mapping, ServiceEvent, TraceAttributes, TracePacket,
    TracePacketDefaults, TrackDescriptor,
};
use crate::{EventBytes, EventType};

const WALL_CLOCK: u32 = 1;
const TRACE_CLOCK: u32 = 6;
const SEQUENCE_CLOCK: u32 = 64;
const STATE_CLEARED: u32 = 1;
const NEEDS_STATE: u32 = 2;

/// Perfetto wants compressed packets under 512 KB.
const MAX_COMPRESSED_BYTES: usize = 500_000;
const BLOCK_BYTES: usize = 480_000;
const CACHED_BYTES: usize = 1 << 18;

/// A list of interned strings.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    Category,
    Name,
    ArgName,
    ArgValue,
    /// Each has a frame with the same id.
    Function,
}

/// All that events refer to comes before the first of them, so that each can be written in place.
pub struct Sequence {
    pub head: Head,
    now: u64,
    /// What an event's packet begins with, if it is on the sequence's clock and if it is not.
    packet_starts: [([u8; 16], usize); 2],
    events: EventBytes,
    blocks: Blocks,
}

/// The tracks and interned strings of a [`Sequence`].
pub struct Head {
    id: u32,
    bytes: Vec<u8>,
    blocks: Blocks,
    tables: [foldhash::HashMap<Box<str>, u64>; 5],
    stacks: foldhash::HashMap<Vec<u64>, u64>,
}

/// Where to cut some packets, so that each block is small enough for [`put_compressed`] unless one packet is huge.
#[derive(Default)]
struct Blocks {
    ends: Vec<usize>,
    last_start: usize,
}

impl Blocks {
    #[inline]
    fn add(&mut self, packet: Range<usize>) {
        if packet.end > self.last_start + BLOCK_BYTES {
            self.ends.push(packet.start);
            self.last_start = packet.start;
        }
    }

    fn of<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let (starts, ends) = ([0].into_iter().chain(self.ends.clone()), self.ends.iter().copied().chain([bytes.len()]));
        starts.zip(ends).map(|(start, end)| &bytes[start..end]).filter(|block| !block.is_empty())
    }
}

impl Sequence {
    /// `id` is at least 2, and used by no other sequence of the file. Events are smallest in time order from `start`.
    pub fn new(id: u32, start: u64) -> Self {
        let mut head = Head {
            id,
            bytes: Vec::new(),
            blocks: Blocks::default(),
            tables: Default::default(),
            stacks: Default::default(),
        };
        let relative = Clock { is_incremental: Some(true), ..clock(SEQUENCE_CLOCK, start) };
        head.packet(TracePacket {
            sequence_flags: Some(STATE_CLEARED),
            trace_packet_defaults: Some(TracePacketDefaults { timestamp_clock_id: Some(SEQUENCE_CLOCK) }),
            clock_snapshot: Some(ClockSnapshot { clocks: vec![clock(TRACE_CLOCK, start), relative] }),
            ..TracePacket::default()
        });
        let packet_starts = [None, Some(TRACE_CLOCK)].map(|clock| packet_start(id, clock));
        Self { head, now: start, packet_starts, events: EventBytes::default(), blocks: Blocks::default() }
    }

    /// Moves the sequence's clock to `time`, unless that is in its past.
    #[inline(always)]
    pub fn event(&mut self, time: u64, kind: EventType, track: u64, fields: impl FnOnce(&mut EventBytes, &mut Head)) {
        let (timestamp, clock) = time.checked_sub(self.now).map_or((time, Some(TRACE_CLOCK)), |step| (step, None));
        self.now = self.now.max(time);
        self.put_event(timestamp, clock, kind, track, fields);
    }

    /// For an event out of time order: it leaves the sequence's clock alone.
    pub fn event_out_of_order(
        &mut self,
        time: u64,
        kind: EventType,
        track: u64,
        fields: impl FnOnce(&mut EventBytes, &mut Head),
    ) {
        self.put_event(time, Some(TRACE_CLOCK), kind, track, fields);
    }

    /// Runs of whole packets, but for those that a [`Compressor`] has taken.
    pub fn blocks(&self) -> impl Iterator<Item = &[u8]> {
        self.head.blocks.of(&self.head.bytes).chain(self.blocks.of(&self.events.0))
    }

    #[inline(always)]
    fn put_event(
        &mut self,
        timestamp: u64,
        clock: Option<u32>,
        kind: EventType,
        track: u64,
        fields: impl FnOnce(&mut EventBytes, &mut Head),
    ) {
        let out = &mut self.events.0;
        let (start, packet) = (out.len(), out.len() + 2);
        let (bytes, len) = &self.packet_starts[usize::from(clock.is_some())];
        put_first(out, bytes, *len);
        let event = out.len();
        put_track_and_type(out, track, kind as u8);
        fields(&mut self.events, &mut self.head);
        let out = &mut self.events.0;
        close_message(out, event);
        // Last, so that all before it repeats an earlier packet and deflates as one match.
        put_number(out, 8, timestamp);
        close_message(out, packet);
        self.blocks.add(start..out.len());
    }
}

impl Head {
    pub fn track(&mut self, descriptor: TrackDescriptor) {
        self.packet(TracePacket { track_descriptor: Some(descriptor), ..TracePacket::default() });
    }

    #[inline]
    pub fn intern(&mut self, table: Table, text: &str) -> u64 {
        self.tables[table as usize].get(text).copied().unwrap_or_else(|| self.add(table, text))
    }

    /// `frames` are ids of [`Table::Function`], the outermost first.
    pub fn intern_stack(&mut self, frames: Vec<u64>) -> u64 {
        self.stacks.get(&frames).copied().unwrap_or_else(|| {
            let iid = self.stacks.len() as u64 + 1;
            let callstacks = vec![Callstack { iid: Some(iid), frame_ids: frames.clone() }];
            let interned_data = Some(InternedData { callstacks, ..InternedData::default() });
            self.packet(TracePacket { interned_data, ..TracePacket::default() });
            *self.stacks.entry(frames).or_insert(iid)
        })
    }

    fn add(&mut self, table: Table, text: &str) -> u64 {
        let known = &mut self.tables[table as usize];
        let iid = known.len() as u64 + 1;
        known.insert(text.into(), iid);
        let mut data = InternedData::default();
        let list = match table {
            Table::Category => &mut data.event_categories,
            Table::Name => &mut data.event_names,
            Table::ArgName => &mut data.debug_annotation_names,
            Table::ArgValue => &mut data.debug_annotation_string_values,
            Table::Function => {
                // Perfetto drops a frame that is in no mapping.
                data.mappings.extend((iid == 1).then_some(Mapping { iid: Some(1) }));
                data.frames.push(Frame { iid: Some(iid), function_name_id: Some(iid), mapping_id: Some(1) });
                &mut data.function_names
            }
        };
        list.push(InternedString { iid: Some(iid), text: Some(text.into()) });
        self.packet(TracePacket { interned_data: Some(data), ..TracePacket::default() });
        iid
    }

    fn packet(&mut self, mut packet: TracePacket) {
        packet.sequence_flags.get_or_insert(NEEDS_STATE);
        let (packet, start) = (TracePacket { trusted_packet_sequence_id: Some(self.id), ..packet }, self.bytes.len());
        put_length(&mut self.bytes, 1, packet.encoded_len());
        packet.encode_raw(&mut self.bytes);
        self.blocks.add(start..self.bytes.len());
    }
}

/// Up to the fields of the event. Its own length and its packet's take one byte each until they are closed.
fn packet_start(sequence: u32, clock: Option<u32>) -> ([u8; 16], usize) {
    let (mut out, mut bytes) = (Vec::new(), [0; 16]);
    open_message(&mut out, 1);
    put_number(&mut out, 10, sequence.into());
    put_number(&mut out, 13, NEEDS_STATE.into());
    clock.into_iter().for_each(|clock| put_number(&mut out, 58, clock.into()));
    open_message(&mut out, 11);
    bytes[..out.len()].copy_from_slice(&out);
    (bytes, out.len())
}

fn clock(id: u32, timestamp: u64) -> Clock {
    Clock { clock_id: Some(id), timestamp: Some(timestamp), is_incremental: None }
}

/// The start of a file. Time zero is `wall_start` nanoseconds after 1970, and the UI first shows `focus`.
pub fn opening(wall_start: u64, focus: Option<[u64; 2]>) -> Vec<u8> {
    let blank = TracePacket { trusted_packet_sequence_id: Some(1), ..TracePacket::default() };
    let clocks = vec![clock(TRACE_CLOCK, 0), clock(WALL_CLOCK, wall_start)];
    let mut packet = vec![TracePacket { clock_snapshot: Some(ClockSnapshot { clocks }), ..blank.clone() }];
    let edges = [
        ServiceEvent { all_data_sources_started: Some(true), tracing_disabled: None },
        ServiceEvent { all_data_sources_started: None, tracing_disabled: Some(true) },
    ];
    for (time, edge) in focus.into_iter().flatten().zip(edges) {
        packet.push(TracePacket { timestamp: Some(time), service_event: Some(edge), ..blank.clone() });
    }
    crate::schema::Trace { packet }.encode_to_vec()
}

/// Whether a file starts with an [`opening`], or with an [`attribute`] of cuflow's.
pub fn is_ours(head: &[u8]) -> bool {
    let packet = head.get(1..).and_then(|rest| TracePacket::decode_length_delimited(rest).ok()).unwrap_or_default();
    let wall_start = packet.clock_snapshot.and_then(|snapshot| snapshot.clocks.get(1)?.timestamp);
    let mut keys = packet.trace_attributes.into_iter().flat_map(|all| all.attribute).filter_map(|it| it.key);
    wall_start.is_some_and(|start| head.starts_with(&opening(start, None)))
        || keys.any(|key| key.starts_with("cuflow."))
}

/// A fact about the whole trace.
pub fn attribute(key: &str, value: String) -> Vec<u8> {
    let attribute = vec![Attribute { key: Some(key.into()), string_value: Some(value) }];
    let trace_attributes = Some(TraceAttributes { attribute });
    let packet = TracePacket { trusted_packet_sequence_id: Some(1), trace_attributes, ..TracePacket::default() };
    crate::schema::Trace { packet: vec![packet] }.encode_to_vec()
}

/// Compresses a sequence as it is written, while its bytes are in the processor's cache.
pub struct Compressor {
    out: Vec<u8>,
    scratch: Vec<u8>,
}

impl Compressor {
    /// `out` is empty.
    pub fn new(out: Vec<u8>) -> Self {
        Self { out, scratch: Vec::new() }
    }

    #[inline(always)]
    pub fn keep_up_with(&mut self, sequence: &mut Sequence) {
        if sequence.events.0.len() >= CACHED_BYTES {
            self.take_events(sequence);
        }
    }

    fn take_events(&mut self, Sequence { events, blocks, .. }: &mut Sequence) {
        std::mem::take(blocks).of(&events.0).for_each(|block| put_compressed(&mut self.out, block, &mut self.scratch));
        events.0.clear();
    }

    pub fn finish(mut self, mut sequence: Sequence) -> Vec<u8> {
        self.take_events(&mut sequence);
        let mut head = Vec::new();
        sequence.blocks().for_each(|block| put_compressed(&mut head, block, &mut self.scratch));
        self.out.splice(..0, head);
        self.out
    }
}

/// Appends a block as its zlib stream, or as it is if that stream is too long.
fn put_compressed(out: &mut Vec<u8>, block: &[u8], scratch: &mut Vec<u8>) {
    let zlib = crate::deflate::compress(block, scratch);
    if zlib.len() > MAX_COMPRESSED_BYTES {
        return out.extend_from_slice(block);
    }
    put_length(out, 1, number_len(50, zlib.len() as u64) + zlib.len());
    put_length(out, 50, zlib.len());
    out.extend_from_slice(zlib);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ArgValue;
    use crate::schema::debug_annotation::Value;
    use crate::schema::{DebugAnnotation, Trace, TrackEvent};

    fn packets(sequence: &Sequence) -> Vec<TracePacket> {
        sequence.blocks().flat_map(|block| Trace::decode(block).unwrap().packet).collect()
    }

    #[test]
    fn events_decode_with_the_schema() {
        let mut event = EventBytes::default();
        event.name(2).category(3).flow(5, false).flow(6, true);
        event.int_sample(-4).float_sample(0.5);
        for value in [ArgValue::Bool(true), ArgValue::Int(i64::MIN), ArgValue::Float(1.5), ArgValue::Text(7)] {
            event.arg(u64::MAX, value);
        }
        let values =
            [Value::BoolValue(true), Value::IntValue(i64::MIN), Value::DoubleValue(1.5), Value::StringValueIid(7)];
        let expected = TrackEvent {
            r#type: Some(EventType::SliceBegin.into()),
            track_uuid: Some(300),
            name_iid: Some(2),
            category_iids: vec![3],
            flow_ids: vec![5 << 56],
            terminating_flow_ids: vec![6 << 56],
            counter_value: Some(-4),
            double_counter_value: Some(0.5),
            debug_annotations: values.map(|it| DebugAnnotation { name_iid: Some(u64::MAX), value: Some(it) }).into(),
        };
        let mut sequence = Sequence::new(200, 1000);
        for time in [1500, 1200, 1600] {
            sequence.event(time, EventType::SliceBegin, 300, |bytes, _| _ = bytes.append(&event));
        }
        let packets = &packets(&sequence)[1..];
        assert!(packets.iter().all(|packet| packet.track_event.as_ref() == Some(&expected)));
        let times: Vec<_> = packets.iter().map(|packet| (packet.timestamp(), packet.timestamp_clock_id)).collect();
        assert_eq!(times, [(500, None), (1200, Some(TRACE_CLOCK)), (100, None)]);
    }

    #[test]
    fn every_packet_after_the_defaults_says_that_it_needs_them() {
        let mut sequence = Sequence::new(2, 0);
        sequence.head.track(TrackDescriptor::default());
        sequence.event(1, EventType::Instant, 1, |event, head| _ = event.name(head.intern(Table::Name, "a")));
        sequence.event_out_of_order(0, EventType::Counter, 1, |_, _| {});
        assert_eq!(Vec::from_iter(packets(&sequence).iter().map(TracePacket::sequence_flags)), [1, 2, 2, 2, 2]);
    }

    #[test]
    fn blocks_hold_whole_packets_and_stay_small() {
        let mut sequence = Sequence::new(2, 0);
        for number in 0..2000 {
            assert_eq!(sequence.head.intern(Table::Name, &format!("{number:1000}")), number + 1);
        }
        // Through each length at which a packet's or an event's own length takes another byte.
        for flows in 0..1700 {
            sequence
                .event(flows, EventType::Instant, 1, |event, _| (0..flows).for_each(|id| _ = event.flow(id, false)));
        }
        let flows = |packet: &TracePacket| packet.track_event.as_ref().map_or(0, |event| event.flow_ids.len());
        assert!(packets(&sequence)[2001..].iter().map(flows).eq(0..1700));
        assert!(sequence.blocks().all(|block| block.len() < MAX_COMPRESSED_BYTES));
    }
}
