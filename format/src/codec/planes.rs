//! A column of integers as byte planes: every value's lowest byte, then every value's next, and so on.
//!
//! It is larger than varints, but bytes that are alike lie together, so it compresses better.

use super::integers;
use super::varint::{self, zigzag};
use crate::Fault;

pub const OFFSETS: u8 = 4;
pub const DIFFERENCES: u8 = 5;

/// Appends `values` in one of the two encodings, and spoils them.
pub fn encode(encoding: u8, values: &mut [u64], out: &mut Vec<u8>) {
    let base = if encoding == DIFFERENCES { values.first() } else { values.iter().min() };
    let mut base = base.copied().unwrap_or(0);
    varint::put(out, base);
    for value in values.iter_mut() {
        if encoding == DIFFERENCES {
            (*value, base) = (zigzag(value.wrapping_sub(base)), *value);
        } else {
            *value -= base;
        }
    }
    let bits = values.iter().fold(1, |any, value| any | value).ilog2() + 1;
    for plane in 0..bits.div_ceil(8) {
        out.extend(values.iter().map(|value| (value >> (8 * plane)) as u8));
    }
}

/// Replaces `values` with the `count` integers in `bytes`.
pub fn decode(encoding: u8, mut bytes: &[u8], count: usize, values: &mut Vec<u64>) -> Result<(), Fault> {
    let base = varint::take(&mut bytes)?;
    if count == 0 || !bytes.len().is_multiple_of(count) || !(1..=8).contains(&(bytes.len() / count)) {
        return Err(Fault::Malformed("a column is not whole byte planes"));
    }
    values.clear();
    values.extend(bytes[..count].iter().map(|&byte| u64::from(byte)));
    for (plane, bytes) in bytes.chunks(count).enumerate().skip(1) {
        values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value |= u64::from(byte) << (8 * plane));
    }
    if encoding == DIFFERENCES {
        integers::add_up(base, values);
    } else if base != 0 {
        values.iter_mut().for_each(|value| *value = value.wrapping_add(base));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(encoding: u8, values: &[u64]) -> Vec<u8> {
        let (mut bytes, mut back) = (Vec::new(), Vec::new());
        encode(encoding, &mut values.to_vec(), &mut bytes);
        decode(encoding, &bytes, values.len(), &mut back).unwrap();
        assert_eq!(back, values);
        bytes
    }

    #[test]
    fn planes_follow_the_base_and_are_as_few_as_fit() {
        assert_eq!(round_trip(OFFSETS, &[7, 5, 0x0106]), [5, 2, 0, 1, 0, 0, 1]);
        assert_eq!(round_trip(DIFFERENCES, &[100, 101, 99]), [100, 0, 2, 3]);
        for encoding in [OFFSETS, DIFFERENCES] {
            assert_eq!(round_trip(encoding, &[0, u64::MAX, 1 << 63, 1]).len(), 1 + 4 * 8);
        }
    }

    #[test]
    fn a_count_that_the_bytes_do_not_back_is_refused() {
        for (bytes, count) in [(&[0][..], 1), (&[0, 1, 2, 3], 2), (&[0; 10], 1), (&[0], 0)] {
            assert!(decode(OFFSETS, bytes, count, &mut Vec::new()).is_err());
        }
    }
}
