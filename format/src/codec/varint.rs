//! LEB128 and zigzag.

use crate::Fault;

#[inline]
pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn take(input: &mut &[u8]) -> Result<u64, Fault> {
    let mut value = 0;
    for (at, &byte) in input.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7F) << (7 * at);
        if byte < 0x80 {
            *input = &input[at + 1..];
            return Ok(value);
        }
    }
    Err(Fault::Malformed("unterminated integer"))
}

/// Takes a length and then that many bytes.
pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Fault> {
    let length = take(input)? as usize;
    input.split_off(..length).ok_or(Fault::Malformed("a length reaches past its chunk"))
}

pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

#[inline]
pub fn size(value: u64) -> usize {
    ((value | 1).ilog2() as usize * 9 + 73) / 64
}

#[inline]
pub fn zigzag(value: u64) -> u64 {
    (value << 1) ^ ((value as i64 >> 63) as u64)
}

#[inline]
pub fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_width_round_trips_at_its_stated_size() {
        for value in (0..64).flat_map(|bit| [(1u64 << bit) - 1, 1 << bit, u64::MAX >> bit]) {
            let mut bytes = Vec::new();
            put(&mut bytes, value);
            assert_eq!(bytes.len(), size(value));
            assert_eq!(take(&mut &bytes[..]), Ok(value));
            assert_eq!(unzigzag(zigzag(value)), value);
        }
    }
}
