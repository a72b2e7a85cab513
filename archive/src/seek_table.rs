//! The last frame, which lists the others. It is that of zstd's seekable format, so other tools can use it too.
//!
//! ```text
//! skippable magic | length of the rest | (length, content length)... | count | descriptor | seekable magic
//! ```

use std::fs::File;
use std::io;

use crate::frames::{Frame, MAX_CONTENT_BYTES, read_bytes};

pub const SKIPPABLE_MAGIC: [u8; 4] = 0x184D_2A5Eu32.to_le_bytes();
/// The descriptor, whose flags we leave clear since each frame has its own checksum, and the seekable magic.
const ENDING: [u8; 5] = [0, 0xB1, 0xEA, 0x92, 0x8F];
const FOOTER_BYTES: u64 = 9;
const HEADER_BYTES: u64 = 8;
const ENTRY_BYTES: u64 = 8;

/// Each frame is its length and its content's.
pub fn encode(frames: &[[u32; 2]]) -> io::Result<Vec<u8>> {
    let length = u32::try_from(frames.len() as u64 * ENTRY_BYTES + FOOTER_BYTES)
        .map_err(|_| io::Error::other("too many frames for one archive"))?;
    let words = [length].into_iter().chain(frames.as_flattened().iter().copied()).chain([frames.len() as u32]);
    Ok(SKIPPABLE_MAGIC.into_iter().chain(words.flat_map(u32::to_le_bytes)).chain(ENDING).collect())
}

/// None unless the table accounts for every byte of the file.
pub fn read(file: &File, length: u64) -> Option<Vec<Frame>> {
    let footer = read_bytes(file, length.checked_sub(FOOTER_BYTES)?, FOOTER_BYTES).ok()?;
    let count = u64::from(u32::from_le_bytes(footer.strip_suffix(&ENDING)?.try_into().ok()?));
    let rest = count * ENTRY_BYTES + FOOTER_BYTES;
    let start = length.checked_sub(HEADER_BYTES + rest)?;
    if read_bytes(file, start, HEADER_BYTES).ok()?
        != [SKIPPABLE_MAGIC, u32::try_from(rest).ok()?.to_le_bytes()].concat()
    {
        return None;
    }
    let entries = read_bytes(file, start + HEADER_BYTES, count * ENTRY_BYTES).ok()?;
    let (mut frames, mut offset, mut content_offset) = (Vec::new(), 0, 0);
    for entry in entries.as_chunks::<4>().0.as_chunks::<2>().0 {
        let [length, content_length] = entry.map(|word| u64::from(u32::from_le_bytes(word)));
        if length == 0 || !(1..=MAX_CONTENT_BYTES).contains(&content_length) {
            return None;
        }
        frames.push(Frame { offset, length, content_offset, content_length });
        offset += length;
        content_offset += content_length;
    }
    (offset == start).then_some(frames)
}
