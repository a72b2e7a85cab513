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

#[inline(always)]
pub fn take(input: &mut &[u8]) -> Result<u64, Fault> {
    if let &[byte @ ..0x80, ref rest @ ..] = *input {
        *input = rest;
        return Ok(byte.into());
    }
    take_of_any_length(input)
}

/// Where lengths vary, a branch for each byte would be mispredicted. So up to four are read as one word.
#[inline(always)]
pub fn take_of_any_length(input: &mut &[u8]) -> Result<u64, Fault> {
    let word = input.first_chunk().map_or(u32::MAX, |bytes| u32::from_le_bytes(*bytes));
    let last_bytes = !word & 0x8080_8080;
    if last_bytes == 0 {
        let (value, length) = take_bytewise(input)?;
        *input = &input[length..];
        return Ok(value);
    }
    *input = &input[last_bytes.trailing_zeros() as usize / 8 + 1..];
    let word = word & (last_bytes ^ (last_bytes - 1));
    let halves = word & 0x007F_007F | word >> 1 & 0x3F80_3F80;
    Ok((halves & 0x3FFF | halves >> 2 & 0x0FFF_C000).into())
}

/// With its length.
#[inline]
fn take_bytewise(input: &[u8]) -> Result<(u64, usize), Fault> {
    let mut value = 0;
    for (at, &byte) in input.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7F) << (7 * at);
        if byte < 0x80 {
            return Ok((value, at + 1));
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
            for after in [&[][..], &[0xFF; 3], &[1; 9]] {
                for take in [take, take_of_any_length] {
                    let mut input = &[&bytes, after].concat()[..];
                    assert_eq!((take(&mut input), input), (Ok(value), after));
                }
            }
            assert_eq!(unzigzag(zigzag(value)), value);
        }
    }
}
