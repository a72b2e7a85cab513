//! The first and last bytes of a file.

/// It changes only if an older reader would misread a file. New kinds and columns leave it alone.
pub const VERSION: u32 = 1;

/// The high first byte and the line feed expose a transfer in text mode.
pub const SIGNATURE: [u8; 8] = *b"\x89CUFLOW\n";
pub const HEADER_BYTES: u64 = 12;

const END_MARK: [u8; 4] = *b"\xCFend";
pub const TRAILER_BYTES: u64 = 16;

pub fn header() -> Vec<u8> {
    [&SIGNATURE[..], &VERSION.to_le_bytes()].concat()
}

pub fn trailer(last_index_offset: u64) -> Vec<u8> {
    let offset = last_index_offset.to_le_bytes();
    [&END_MARK[..], &offset, &crc32fast::hash(&offset).to_le_bytes()].concat()
}

/// The offset of the last index chunk, if `bytes` are a trailer.
pub fn parse_trailer(bytes: &[u8]) -> Option<u64> {
    let offset = u64::from_le_bytes(*bytes.get(END_MARK.len()..)?.first_chunk()?);
    (bytes == trailer(offset)).then_some(offset)
}
