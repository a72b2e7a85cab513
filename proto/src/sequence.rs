//! Packets that share a clock and interned strings, and nothing with any other sequence.

use prost::Message;

use crate::EventBytes;
use crate::event::{number_len, put_length, put_number};
use crate::schema::clock_snapshot::Clock;
use crate::schema::{
    ClockSnapshot, InternedData, InternedString, ServiceEvent, TracePacket, TracePacketDefaults, TrackDescriptor,
};

const WALL_CLOCK: u32 = 1;
const TRACE_CLOCK: u32 = 6;
const SEQUENCE_CLOCK: u32 = 64;
const STATE_CLEARED: u32 = 1;

/// Perfetto wants compressed packets under 512 KB.
const MAX_COMPRESSED_BYTES: usize = 500_000;
const BLOCK_BYTES: usize = 480_000;

/// A list of interned strings.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    Category,
    Name,
    ArgName,
    ArgValue,
}

pub struct Sequence {
    id: u32,
    now: u64,
    bytes: Vec<u8>,
    block_starts: Vec<usize>,
    next_block: usize,
    tables: [foldhash::HashMap<Box<str>, u64>; 4],
}

impl Sequence {
    /// `id` is at least 2, and used by no other sequence of the file. Events are smallest in time order from `start`.
    /// `bytes` is emptied and reused.
    pub fn new(id: u32, start: u64, mut bytes: Vec<u8>) -> Self {
        bytes.clear();
        let tables = Default::default();
        let mut sequence = Self { id, now: start, bytes, block_starts: vec![0], next_block: BLOCK_BYTES, tables };
        let relative = Clock { is_incremental: Some(true), ..clock(SEQUENCE_CLOCK, start) };
        sequence.packet(TracePacket {
            sequence_flags: Some(STATE_CLEARED),
            trace_packet_defaults: Some(TracePacketDefaults { timestamp_clock_id: Some(SEQUENCE_CLOCK) }),
            clock_snapshot: Some(ClockSnapshot { clocks: vec![clock(TRACE_CLOCK, start), relative] }),
            ..TracePacket::default()
        });
        sequence
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    pub fn track(&mut self, descriptor: TrackDescriptor) {
        self.packet(TracePacket { track_descriptor: Some(descriptor), ..TracePacket::default() });
    }

    pub fn intern(&mut self, table: Table, text: &str) -> u64 {
        let known = &mut self.tables[table as usize];
        if let Some(&iid) = known.get(text) {
            return iid;
        }
        let iid = known.len() as u64 + 1;
        known.insert(text.into(), iid);
        let mut data = InternedData::default();
        let list = match table {
            Table::Category => &mut data.event_categories,
            Table::Name => &mut data.event_names,
            Table::ArgName => &mut data.debug_annotation_names,
            Table::ArgValue => &mut data.debug_annotation_string_values,
        };
        list.push(InternedString { iid: Some(iid), text: Some(text.into()) });
        self.packet(TracePacket { interned_data: Some(data), ..TracePacket::default() });
        iid
    }

    /// Moves the sequence's clock to `time`, unless that is in its past.
    #[inline]
    pub fn event(&mut self, time: u64, event: &EventBytes) {
        match time.checked_sub(self.now) {
            Some(step) => {
                self.now = time;
                self.put_event(step, None, event);
            }
            None => self.event_aside(time, event),
        }
    }

    /// For an event out of time order: it leaves the sequence's clock alone.
    pub fn event_aside(&mut self, time: u64, event: &EventBytes) {
        self.put_event(time, Some(TRACE_CLOCK), event);
    }

    /// Runs of whole packets, each small enough for [`put_compressed`] unless one packet is huge.
    pub fn blocks(&self) -> impl Iterator<Item = &[u8]> {
        let ends = self.block_starts[1..].iter().copied().chain([self.bytes.len()]);
        self.block_starts.iter().zip(ends).map(|(&start, end)| &self.bytes[start..end])
    }

    #[inline(always)]
    fn put_event(&mut self, timestamp: u64, clock: Option<u32>, EventBytes(event): &EventBytes) {
        let clock_len = clock.map_or(0, |clock| number_len(58, clock.into()));
        let event_len = number_len(11, event.len() as u64) + event.len();
        self.open_packet(number_len(8, timestamp) + clock_len + number_len(10, self.id.into()) + event_len);
        put_length(&mut self.bytes, 11, event.len());
        self.bytes.extend_from_slice(event);
        put_number(&mut self.bytes, 10, self.id.into());
        if let Some(clock) = clock {
            put_number(&mut self.bytes, 58, clock.into());
        }
        // Last, so that all before it repeats an earlier packet and deflates as one match.
        put_number(&mut self.bytes, 8, timestamp);
    }

    fn packet(&mut self, packet: TracePacket) {
        let packet = TracePacket { trusted_packet_sequence_id: Some(self.id), ..packet };
        self.open_packet(packet.encoded_len());
        packet.encode_raw(&mut self.bytes);
    }

    #[inline]
    fn open_packet(&mut self, length: usize) {
        if self.bytes.len() + length > self.next_block {
            self.block_starts.push(self.bytes.len());
            self.next_block = self.bytes.len() + BLOCK_BYTES;
        }
        put_length(&mut self.bytes, 1, length);
    }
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

/// Appends a block as its zlib stream, or as it is if that stream is too long.
pub fn put_compressed(out: &mut Vec<u8>, block: &[u8], zlib: &[u8]) {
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
    use crate::schema::debug_annotation::Value;
    use crate::schema::{DebugAnnotation, Trace, TrackEvent};
    use crate::{ArgValue, EventType};

    fn packets(sequence: &Sequence) -> Vec<TracePacket> {
        sequence.blocks().flat_map(|block| Trace::decode(block).unwrap().packet).collect()
    }

    #[test]
    fn events_decode_with_the_schema() {
        let mut event = EventBytes::default();
        event.start(EventType::SliceBegin, 300).name(2).category(3).flow(5, false).flow(6, true);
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
            flow_ids: vec![5],
            terminating_flow_ids: vec![6],
            counter_value: Some(-4),
            double_counter_value: Some(0.5),
            debug_annotations: values.map(|it| DebugAnnotation { name_iid: Some(u64::MAX), value: Some(it) }).into(),
        };
        let mut sequence = Sequence::new(200, 1000, Vec::new());
        [1500, 1200, 1600].into_iter().for_each(|time| sequence.event(time, &event));
        let packets = &packets(&sequence)[1..];
        assert!(packets.iter().all(|packet| packet.track_event.as_ref() == Some(&expected)));
        let times: Vec<_> = packets.iter().map(|packet| (packet.timestamp(), packet.timestamp_clock_id)).collect();
        assert_eq!(times, [(500, None), (1200, Some(TRACE_CLOCK)), (100, None)]);
    }

    #[test]
    fn blocks_hold_whole_packets_and_stay_small() {
        let mut sequence = Sequence::new(2, 0, Vec::new());
        for number in 0..2000 {
            assert_eq!(sequence.intern(Table::Name, &format!("{number:1000}")), number + 1);
        }
        assert_eq!(packets(&sequence).len(), 2001);
        assert!(sequence.blocks().all(|block| block.len() < MAX_COMPRESSED_BYTES));
    }
}
