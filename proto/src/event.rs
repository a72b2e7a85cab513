//! A `TrackEvent`, encoded as it is built.

use prost::encoding::{WireType, encode_varint, encoded_len_varint};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArgValue {
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Interned in [`crate::Table::ArgValue`].
    Text(u64),
}

/// Fields may come in any order, so those that many events share can be encoded once and appended.
#[derive(Clone, Debug, Default)]
pub struct EventBytes(pub(crate) Vec<u8>);

impl EventBytes {
    #[inline]
    pub fn append(&mut self, fields: &Self) -> &mut Self {
        self.0.extend_from_slice(&fields.0);
        self
    }

    #[inline]
    pub fn name(&mut self, iid: u64) -> &mut Self {
        put_number(&mut self.0, 10, iid);
        self
    }

    #[inline]
    pub fn category(&mut self, iid: u64) -> &mut Self {
        put_number(&mut self.0, 3, iid);
        self
    }

    pub fn arg(&mut self, name_iid: u64, value: ArgValue) -> &mut Self {
        put_message(&mut self.0, 4, |out| {
            put_number(out, 1, name_iid);
            match value {
                ArgValue::Bool(flag) => put_number(out, 2, flag.into()),
                ArgValue::Int(int) => put_number(out, 4, int as u64),
                ArgValue::Float(float) => put_fixed(out, 5, float.to_bits()),
                ArgValue::Text(iid) => put_number(out, 17, iid),
            }
        });
        self
    }

    /// The id is stored with its bytes reversed. Those that change then come last, beside the time, and deflate better.
    #[inline]
    pub fn flow(&mut self, id: u64, is_last: bool) -> &mut Self {
        put_fixed(&mut self.0, if is_last { 48 } else { 47 }, id.swap_bytes());
        self
    }

    pub fn call_stack(&mut self, iid: u64) -> &mut Self {
        put_number(&mut self.0, 56, iid);
        self
    }

    pub fn int_sample(&mut self, value: i64) -> &mut Self {
        put_number(&mut self.0, 30, value as u64);
        self
    }

    pub fn float_sample(&mut self, value: f64) -> &mut Self {
        put_fixed(&mut self.0, 44, value.to_bits());
        self
    }
}

/// Appends the first `len` of some bytes. Writing them all is one instruction.
#[inline(always)]
pub(crate) fn put_first<const N: usize>(out: &mut Vec<u8>, bytes: &[u8; N], len: usize) {
    let end = out.len() + len;
    out.extend_from_slice(bytes);
    out.truncate(end);
}

/// The varint of a value below 2^35, and its length. It has no branch, since a time's length cannot be foreseen.
#[inline(always)]
fn short_varint(value: u64) -> (u64, usize) {
    let len = encoded_len_varint(value);
    let spread = (0..5).fold(0, |bytes, group| bytes | (value & 0x7F << (7 * group)) << group);
    (spread | 0x80_8080_8080 >> (8 * (6 - len)), len)
}

#[inline(always)]
fn put_field(out: &mut Vec<u8>, field: u32, wire: WireType, value: u64) {
    let (key, key_len) = short_varint((field << 3 | wire as u32).into());
    if value < 1 << 35 {
        let (bytes, len) = short_varint(value);
        put_first(out, &(key | bytes << (8 * key_len)).to_le_bytes(), key_len + len);
    } else {
        put_first(out, &key.to_le_bytes(), key_len);
        encode_varint(value, out);
    }
}

#[inline(always)]
pub(crate) fn put_number(out: &mut Vec<u8>, field: u32, value: u64) {
    put_field(out, field, WireType::Varint, value);
}

/// The first fields of every event. Most traces have few tracks.
#[inline(always)]
pub(crate) fn put_track_and_type(out: &mut Vec<u8>, track: u64, kind: u8) {
    const TRACK: u8 = 11;
    const TYPE: u8 = 9;
    if track < 0x80 {
        out.extend_from_slice(&[TRACK << 3, track as u8, TYPE << 3, kind]);
    } else {
        put_number(out, TRACK.into(), track);
        put_number(out, TYPE.into(), kind.into());
    }
}

#[inline(always)]
fn put_fixed(out: &mut Vec<u8>, field: u32, value: u64) {
    let (key, key_len) = short_varint((field << 3 | WireType::SixtyFourBit as u32).into());
    put_first(out, &(u128::from(key) | u128::from(value) << (8 * key_len)).to_le_bytes(), key_len + 8);
}

#[inline(always)]
pub(crate) fn put_length(out: &mut Vec<u8>, field: u32, length: usize) {
    put_field(out, field, WireType::LengthDelimited, length as u64);
}

#[inline(always)]
fn put_message(out: &mut Vec<u8>, field: u32, body: impl FnOnce(&mut Vec<u8>)) {
    let start = open_message(out, field);
    body(out);
    close_message(out, start);
}

/// Leaves a byte for the length, which is nearly always enough. Returns where the body starts.
#[inline(always)]
pub(crate) fn open_message(out: &mut Vec<u8>, field: u32) -> usize {
    put_length(out, field, 0);
    out.len()
}

#[inline(always)]
pub(crate) fn close_message(out: &mut Vec<u8>, start: usize) {
    match out.len() - start {
        short @ ..0x80 => out[start - 1] = short as u8,
        long => widen_length(out, start, long),
    }
}

#[cold]
fn widen_length(out: &mut Vec<u8>, start: usize, length: usize) {
    let mut bytes = Vec::new();
    encode_varint(length as u64, &mut bytes);
    out.splice(start - 1..start, bytes);
}

/// The bytes that [`put_number`] and [`put_length`] write.
#[inline]
pub(crate) fn number_len(field: u32, value: u64) -> usize {
    prost::encoding::key_len(field) + encoded_len_varint(value)
}
