//! A `TrackEvent`, encoded as it is built.

use prost::encoding::{WireType, encoded_len_varint};

use crate::EventType;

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
    /// Forgets the event before.
    #[inline]
    pub fn start(&mut self, kind: EventType, track: u64) -> &mut Self {
        self.0.clear();
        put_number(&mut self.0, 11, track);
        put_number(&mut self.0, 9, kind as u64);
        self
    }

    #[inline]
    pub fn append(&mut self, fields: &Self) -> &mut Self {
        self.0.extend_from_slice(&fields.0);
        self
    }

    pub fn name(&mut self, iid: u64) -> &mut Self {
        put_number(&mut self.0, 10, iid);
        self
    }

    pub fn category(&mut self, iid: u64) -> &mut Self {
        put_number(&mut self.0, 3, iid);
        self
    }

    pub fn arg(&mut self, name_iid: u64, value: ArgValue) -> &mut Self {
        self.short_message(4, |out| {
            put_number(out, 1, name_iid);
            match value {
                ArgValue::Bool(flag) => put_number(out, 2, flag.into()),
                ArgValue::Int(int) => put_number(out, 4, int as u64),
                ArgValue::Float(float) => put_fixed(out, 5, float.to_bits()),
                ArgValue::Text(iid) => put_number(out, 17, iid),
            }
        })
    }

    #[inline]
    pub fn flow(&mut self, id: u64, is_last: bool) -> &mut Self {
        put_fixed(&mut self.0, if is_last { 48 } else { 47 }, id);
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

    /// `body` writes under 128 bytes, so its length takes one.
    fn short_message(&mut self, field: u32, body: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        put_length(&mut self.0, field, 0);
        let start = self.0.len();
        body(&mut self.0);
        self.0[start - 1] = (self.0.len() - start) as u8;
        self
    }
}

#[inline]
fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
fn put_key(out: &mut Vec<u8>, field: u32, wire: WireType) {
    put_varint(out, u64::from(field << 3 | wire as u32));
}

#[inline]
pub(crate) fn put_number(out: &mut Vec<u8>, field: u32, value: u64) {
    put_key(out, field, WireType::Varint);
    put_varint(out, value);
}

#[inline]
fn put_fixed(out: &mut Vec<u8>, field: u32, value: u64) {
    put_key(out, field, WireType::SixtyFourBit);
    out.extend_from_slice(&value.to_le_bytes());
}

#[inline]
pub(crate) fn put_length(out: &mut Vec<u8>, field: u32, length: usize) {
    put_key(out, field, WireType::LengthDelimited);
    put_varint(out, length as u64);
}

/// The bytes that [`put_number`] and [`put_length`] write.
#[inline]
pub(crate) fn number_len(field: u32, value: u64) -> usize {
    prost::encoding::key_len(field) + encoded_len_varint(value)
}
