//! Protobuf's fields one by one, for messages that have no schema here or are too large to hold.

use std::io::{self, BufRead, Read};

use prost::encoding::decode_varint;

/// The bytes are not a message.
#[derive(Debug)]
pub struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field<'a> {
    Varint(u64),
    Fixed64(u64),
    Fixed32(u32),
    Bytes(&'a [u8]),
}

/// Moves past a varint.
#[inline(always)]
pub fn varint(bytes: &mut &[u8]) -> Result<u64, Malformed> {
    // prost's call costs more than these do.
    let (value, rest) = match **bytes {
        [low @ ..0x80, ref rest @ ..] => (low.into(), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7F) | u64::from(high) << 7, rest),
        _ => match bytes.first_chunk().map(|&word| u64::from_le_bytes(word)).and_then(within_word) {
            Some((value, length)) => (value, &bytes[length..]),
            None => {
                let mut rest = *bytes;
                (decode_varint(&mut rest).map_err(|_| Malformed)?, rest)
            }
        },
    };
    *bytes = rest;
    Ok(value)
}

/// The value and length of a varint of up to 8 bytes.
#[inline(always)]
fn within_word(word: u64) -> Option<(u64, usize)> {
    let ends = std::num::NonZero::new(!word & 0x8080_8080_8080_8080)?;
    let bytes = word & (ends.get() ^ (ends.get() - 1));
    let pairs = bytes & 0x007F_007F_007F_007F | (bytes & 0x7F00_7F00_7F00_7F00) >> 1;
    let halves = pairs & 0x0000_3FFF_0000_3FFF | (pairs & 0x3FFF_0000_3FFF_0000) >> 2;
    Some((halves & 0x0FFF_FFFF | halves >> 32 << 28, ends.trailing_zeros() as usize / 8 + 1))
}

/// Moves past a length and the bytes that it counts.
#[inline(always)]
pub fn delimited<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = varint(bytes)?.try_into().map_err(|_| Malformed)?;
    bytes.split_off(..length).ok_or(Malformed)
}

/// Moves past the next field, and returns it with its number.
#[inline(always)]
pub fn next<'a>(bytes: &mut &'a [u8]) -> Result<(u32, Field<'a>), Malformed> {
    fn fixed<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
        bytes.split_off(..N).and_then(|bytes| bytes.try_into().ok()).ok_or(Malformed)
    }
    let key = u32::try_from(varint(bytes)?).ok().filter(|&key| key >> 3 != 0).ok_or(Malformed)?;
    let field = match key & 7 {
        0 => Field::Varint(varint(bytes)?),
        2 => Field::Bytes(delimited(bytes)?),
        1 => Field::Fixed64(u64::from_le_bytes(fixed(bytes)?)),
        5 => Field::Fixed32(u32::from_le_bytes(fixed(bytes)?)),
        _ => return Err(Malformed),
    };
    Ok((key >> 3, field))
}

/// The fields of a message, up to the first that is malformed.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = (u32, Field<'_>)> {
    std::iter::from_fn(
        #[inline(always)]
        move || next(&mut message).ok(),
    )
}

/// The strings or messages with this field number.
pub fn parts(mut message: &[u8], number: u32) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            match next(&mut message).ok()? {
                (found, Field::Bytes(bytes)) if found == number => return Some(bytes),
                _ => {}
            }
        }
    })
}

/// The first of the [`parts`], or nothing.
pub fn part(message: &[u8], number: u32) -> &[u8] {
    parts(message, number).next().unwrap_or_default()
}

#[inline]
pub fn integer(mut message: &[u8], number: u32) -> Option<u64> {
    loop {
        match next(&mut message).ok()? {
            (found, Field::Varint(value)) if found == number => return Some(value),
            _ => {}
        }
    }
}

/// The fields of a message that is read as it goes.
pub struct Stream<R>(pub R);

/// How a field of a [`Stream`] begins.
pub enum Head {
    Number(u64),
    /// This many bytes follow.
    Bytes(u64),
}

impl<R: BufRead> Stream<R> {
    /// None at the end. A malformed field is `InvalidData`.
    pub fn next(&mut self) -> io::Result<Option<(u64, Head)>> {
        if self.0.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        match key & 7 {
            0 => Ok(Some((key >> 3, Head::Number(self.varint()?)))),
            2 => Ok(Some((key >> 3, Head::Bytes(self.varint()?)))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn varint(&mut self) -> io::Result<u64> {
        let (mut bytes, mut length) = ([0x80; 10], 0);
        while length == 0 || length < bytes.len() && bytes[length - 1] >= 0x80 {
            self.0.read_exact(&mut bytes[length..=length])?;
            length += 1;
        }
        varint(&mut &bytes[..length]).map_err(|_| io::ErrorKind::InvalidData.into())
    }

    /// Replaces `bytes`. It takes no more memory than the input really has.
    pub fn read(&mut self, length: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        bytes.clear();
        let read = self.0.by_ref().take(length).read_to_end(bytes)?;
        if read as u64 == length { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn varints_of_every_length_read_as_they_were_written() {
        for value in (0..64).flat_map(|shift| [1u64 << shift, u64::MAX >> shift, 0x9E37_79B9_7F4A_7C15 >> shift]) {
            for after in [&[][..], &[0xFF; 9], &[0; 9]] {
                let mut bytes = Vec::new();
                prost::encoding::encode_varint(value, &mut bytes);
                bytes.extend(after);
                let mut rest = &bytes[..];
                assert_eq!((super::varint(&mut rest).ok(), rest), (Some(value), after));
            }
        }
    }
}
