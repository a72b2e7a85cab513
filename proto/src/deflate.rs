//! Compresses whole packets into a zlib stream (RFC 1950 and 1951), with deflate's fixed codes.
//!
//! A general compressor looks for a match at every byte, which took a third of a conversion. A packet nearly always
//! repeats an earlier one up to its time, so this looks once for each packet, and searches only where that fails.

use prost::encoding::decode_varint;

const WINDOW: usize = 1 << 15;
const SHORTEST_MATCH: usize = 4;
const LONGEST_MATCH: usize = 258;
const TABLE_BITS: u32 = 12;
/// A packet ends with this many bytes at most of ids and times, which repeat nothing.
const UNIQUE_TAIL: usize = 6;
/// These first bytes of a packet give its length, track and type, and the next few its name.
const KIND_BYTES: usize = 12;
const NAME_BYTES: usize = 16;
/// Up to here, a kernel's packet has its grid and block, which tell apart the launches of one name.
const SHAPE_BYTES: usize = 48;
const END_OF_BLOCK: usize = 256;

/// For each hash, where it was last seen.
struct Table([u32; 1 << TABLE_BITS]);

impl Table {
    /// Notes `position`, and returns how far back the same hash was, if that is in the window.
    #[inline(always)]
    fn swap(&mut self, key: u64, position: usize) -> Option<usize> {
        let slot = &mut self.0[(key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - TABLE_BITS)) as usize];
        let distance = position - std::mem::replace(slot, position as u32) as usize;
        (1..=WINDOW).contains(&distance).then_some(distance)
    }
}

/// `packets` are a `Trace`'s fields. Any other bytes come out right too, only larger.
pub(crate) fn compress<'s>(packets: &[u8], scratch: &'s mut Vec<u8>) -> &'s [u8] {
    // No byte takes more than nine bits.
    scratch.resize(scratch.len().max(packets.len() + packets.len() / 8 + 32), 0);
    let mut out = Bits { bytes: scratch, len: 0, pending: 0, count: 0 };
    // The zlib header, and that of a final block with fixed codes.
    out.put((0x0178 | 0b011 << 16, 19));
    let [mut by_name, mut by_bytes] = [(); 2].map(|()| Table([0; _]));
    let mut at = 0;
    while at < packets.len() {
        let end = packet_end(packets, at);
        let second = word(packets, at + 8) << if end - at > NAME_BYTES + 2 { 0 } else { 8 * (16 - KIND_BYTES) };
        let name = word(packets, at) ^ second.rotate_left(29);
        let mut distance = by_name.swap(name, at);
        if end - at > SHAPE_BYTES + 8 {
            let words = packets[at + NAME_BYTES..at + SHAPE_BYTES].as_chunks().0.iter();
            let shape = words.fold(name, |key, word| key.rotate_left(13) ^ u64::from_le_bytes(*word));
            distance = by_name.swap(shape, at).or(distance);
        }
        while end - at > UNIQUE_TAIL {
            let mut length = distance.map_or(0, |distance| match_length(packets, at, distance, end));
            if length < SHORTEST_MATCH {
                let other = by_bytes.swap(word(packets, at) << 32, at);
                let found = other.map_or(0, |other| match_length(packets, at, other, end));
                if found >= SHORTEST_MATCH {
                    (length, distance) = (found, other);
                }
            }
            if let Some(distance) = distance.filter(|_| length >= SHORTEST_MATCH) {
                out.put(match_code(length, distance));
                at += length;
            }
            // What ends a match is most often one value, after which the match goes on.
            if end - at > UNIQUE_TAIL {
                out.put(SYMBOLS[usize::from(packets[at])]);
                at += 1;
            }
        }
        let join = |(code, bits): Code, (more, more_bits): Code| (code | more << bits, bits + more_bits);
        out.put(packets[at..end].iter().map(|&byte| SYMBOLS[usize::from(byte)]).fold((0, 0), join));
        at = end;
    }
    out.put(SYMBOLS[END_OF_BLOCK]);
    let end = out.len + usize::from(out.count > 0);
    scratch[end..end + 4].copy_from_slice(&simd_adler32::adler32(&packets).to_be_bytes());
    &scratch[..end + 4]
}

#[inline(always)]
fn packet_end(packets: &[u8], start: usize) -> usize {
    let mut rest = &packets[start + 1..];
    if let Some(&length @ ..0x80) = rest.first() {
        return packets.len().min(start + 2 + usize::from(length));
    }
    let length = decode_varint(&mut rest).unwrap_or(0) as usize;
    packets.len() - rest.len().saturating_sub(length)
}

/// Zero near the end of the bytes.
#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u64 {
    bytes.get(at..at + 8).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

#[inline(always)]
fn match_length(bytes: &[u8], at: usize, distance: usize, end: usize) -> usize {
    let (mut length, limit) = (0, (end - at).min(LONGEST_MATCH));
    let wide = |at: usize| bytes.get(at..at + 16).and_then(<[u8]>::first_chunk).map(|it| u128::from_le_bytes(*it));
    while let (Some(own), Some(earlier)) = (wide(at + length), wide(at + length - distance)) {
        if own != earlier {
            length += (own ^ earlier).trailing_zeros() as usize / 8;
            break;
        }
        length += 16;
        if length >= limit {
            break;
        }
    }
    length.min(limit)
}

/// Some bits, the first in the lowest place, and their number.
type Code = (u64, u32);

/// The fixed codes of literals, the end of a block, and lengths (RFC 1951, 3.2.6).
static SYMBOLS: [Code; 286] = {
    let (mut codes, mut symbol) = ([(0, 0); 286], 0);
    while symbol < 286 {
        let (code, bits) = match symbol {
            ..144 => (0x30 + symbol, 8),
            144..256 => (0x190 + symbol - 144, 9),
            256..280 => (symbol - 256, 7),
            _ => (0xC0 + symbol - 280, 8),
        };
        codes[symbol as usize] = (u64::reverse_bits(code) >> (64 - bits), bits);
        symbol += 1;
    }
    codes
};

/// Each doubling of a length has four symbols, and of a distance two. Extra bits say the rest (RFC 1951, 3.2.5).
/// Returns the symbol, and how many extra bits follow it.
const fn split(value: usize, kept: u32) -> (usize, u32) {
    let extra = (value | 1 << kept).ilog2() - kept;
    ((extra << kept) as usize + (value >> extra), extra)
}

/// By length, with the extra bits.
static LENGTHS: [Code; LONGEST_MATCH + 1] = {
    let (mut codes, mut length) = ([SYMBOLS[285]; _], 3);
    while length < LONGEST_MATCH {
        let (symbol, extra) = split(length - 3, 2);
        let (code, bits) = SYMBOLS[END_OF_BLOCK + 1 + symbol];
        codes[length] = (code | ((length as u64 - 3) & ((1 << extra) - 1)) << bits, bits + extra);
        length += 1;
    }
    codes
};

/// A symbol in five bits, the highest first, and its number of extra bits. They are for the first 256 distances, and then for every 128th.
static DISTANCES: [(u8, u8); 512] = {
    let (mut codes, mut index) = ([(0, 0); _], 0);
    while index < 512 {
        let (symbol, extra) = split(if index < 256 { index } else { (index - 256) << 7 }, 1);
        codes[index] = ((symbol as u8).reverse_bits() >> 3, extra as u8);
        index += 1;
    }
    codes
};

struct Bits<'a> {
    bytes: &'a mut [u8],
    /// Whole bytes so far. `count` more bits are `pending`.
    len: usize,
    pending: u64,
    count: u32,
}

impl Bits<'_> {
    #[inline(always)]
    fn put(&mut self, (code, bits): Code) {
        (self.pending, self.count) = (self.pending | code << self.count, self.count + bits);
        self.bytes[self.len..self.len + 8].copy_from_slice(&self.pending.to_le_bytes());
        let whole = self.count / 8;
        (self.len, self.pending, self.count) = (self.len + whole as usize, self.pending >> (8 * whole), self.count % 8);
    }
}

#[inline(always)]
fn match_code(length: usize, distance: usize) -> Code {
    let ((code, bits), back) = (LENGTHS[length], distance - 1);
    let (symbol, extra) = DISTANCES[std::hint::select_unpredictable(back < 256, back, 256 + (back >> 7)) % 512];
    let rest = back as u64 & ((1 << extra) - 1);
    (code | (u64::from(symbol) | rest << 5) << bits, bits + 5 + u32::from(extra))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use crate::{EventType, Sequence};

    /// The compressed size, once zlib itself has read it back.
    fn round_trip(bytes: &[u8]) -> usize {
        let (compressed, mut back) = (super::compress(bytes, &mut vec![7; 99]).to_vec(), Vec::new());
        flate2::read::ZlibDecoder::new(&compressed[..]).read_to_end(&mut back).unwrap();
        assert!(back == bytes);
        compressed.len()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_bytes_come_back(bytes in prop::collection::vec(prop_oneof![0..3u8, 0..3u8, any::<u8>()], 0..2000)) {
            round_trip(&bytes);
        }
    }

    #[test]
    fn every_length_and_the_edges_of_the_window_come_back() {
        let noise = |length: usize| (0..length as u64).map(|at| ((at * (at + 77) * 2_654_435_761) >> 13) as u8);
        for (length, gap) in (0..300).map(|length| (length, length * 100)).chain((32_755..32_770).map(|gap| (9, gap))) {
            let mut packet = Vec::new();
            crate::event::put_length(&mut packet, 1, 1 << 20);
            packet.extend(noise(length).chain(vec![0; gap]).chain(noise(length)).chain([255; 20]));
            round_trip(&packet);
        }
    }

    #[test]
    fn a_packet_that_repeats_takes_little_more_than_its_time() {
        let mut sequence = Sequence::new(2, 0);
        for turn in 0..1000 {
            sequence.event(turn * turn * 7, EventType::SliceBegin, 5, |event, _| _ = event.name(turn % 9).category(1));
        }
        assert!(round_trip(sequence.blocks().last().unwrap()) < 6 * 1000);
    }
}
