//! A column of integers as byte planes: every value's lowest byte, then every value's next, and so on.
//!
//! It is larger than varints, but bytes that are alike lie together, so it compresses better.

use super::varint::{self, unzigzag, zigzag};
use crate::Fault;

pub const OFFSETS: u8 = 4;
pub const DIFFERENCES: u8 = 5;

/// Appends `values` in one of the two encodings, and overwrites them.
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
    let join = match bytes.len() / count {
        1 => join_narrow::<1>,
        2 => join_narrow::<2>,
        3 => join_narrow::<3>,
        4 => join_narrow::<4>,
        _ => join_wide,
    };
    values.clear();
    values.reserve(count);
    join(encoding, bytes, count, base, values);
    Ok(())
}

/// Most columns. Blocks of 32-bit values fit the vector instructions that every processor has.
fn join_narrow<const PLANES: usize>(encoding: u8, bytes: &[u8], count: usize, mut base: u64, values: &mut Vec<u64>) {
    const BLOCK: usize = 512;
    let mut block = [0u32; BLOCK];
    for first in (0..count).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(count - first)];
        let planes: [&[u8]; PLANES] = std::array::from_fn(|plane| &bytes[plane * count + first..][..block.len()]);
        for (index, bits) in block.iter_mut().enumerate() {
            *bits = (0..PLANES).fold(0, |bits, plane| bits | u32::from(planes[plane][index]) << (8 * plane));
        }
        if encoding == OFFSETS {
            values.extend(block.iter().map(|&bits| base.wrapping_add(bits.into())));
        } else {
            block.iter_mut().for_each(|bits| *bits = *bits >> 1 ^ (*bits & 1).wrapping_neg());
            values.extend(block.iter().map(move |&step| {
                base = base.wrapping_add_signed((step as i32).into());
                base
            }));
            base = values[values.len() - 1];
        }
    }
}

fn join_wide(encoding: u8, bytes: &[u8], count: usize, mut base: u64, values: &mut Vec<u64>) {
    join_narrow::<4>(OFFSETS, bytes, count, 0, values);
    for (plane, bytes) in bytes.chunks(count).enumerate().skip(4) {
        values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value |= u64::from(byte) << (8 * plane));
    }
    for value in values {
        *value = base.wrapping_add(if encoding == OFFSETS { *value } else { unzigzag(*value) });
        base = if encoding == OFFSETS { base } else { *value };
    }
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
    fn every_width_round_trips_over_several_blocks() {
        for bits in 1..=64 {
            let values = Vec::from_iter((0..1100u64).map(|it| it.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - bits)));
            for encoding in [OFFSETS, DIFFERENCES] {
                round_trip(encoding, &values);
            }
        }
    }

    #[test]
    fn a_count_that_the_bytes_do_not_back_is_refused() {
        for (bytes, count) in [(&[0][..], 1), (&[0, 1, 2, 3], 2), (&[0; 10], 1), (&[0], 0)] {
            assert!(decode(OFFSETS, bytes, count, &mut Vec::new()).is_err());
        }
    }
}
