//! The index: a copy of every chunk's header, in chunks of its own.
//!
//! Each index chunk lists the chunks from the previous index chunk, inclusive, up to itself. So the
//! writer forgets what it has indexed, and closing takes the same time at any size.

use std::os::unix::fs::FileExt;

use super::frame::{HEADER_BYTES, TRAILER_BYTES, parse_trailer};
use super::scan::{Located, read_bytes, read_chunk};
use crate::events::event;
use crate::{Builder, Chunk, ChunkHeader, Interval, Kind, SourceId};

pub const ENTRIES_PER_CHUNK: usize = 1024;

event! {
    Entry = 1 {
        1 => offset: u64,
        2 => kind: Kind,
        3 => length: u32,
        4 => rows: u32,
        5 => source: SourceId,
        6 => time: Interval,
        7 => first_id: u64,
        8 => last_id: u64,
        9 => checksum: u32,
    }
}

/// At most [`ENTRIES_PER_CHUNK`] entries, and at least one.
pub fn encode(entries: &[Located]) -> Chunk {
    let mut builder = Builder::default();
    for &(offset, ChunkHeader { kind, length, rows, source, time, first_id, last_id, checksum }) in entries {
        builder.push(Entry { offset, kind, length, rows, source, time, first_id, last_id, checksum });
    }
    builder.take_chunks(SourceId(0), true).pop().expect("an index has an entry")
}

/// Every chunk of a closed file, or none unless the index accounts for each byte of it.
pub fn read(file: &impl FileExt, length: u64) -> Option<Vec<Located>> {
    let mut end = length.checked_sub(TRAILER_BYTES)?;
    let mut index_offset = parse_trailer(&read_bytes(file, end, TRAILER_BYTES).ok()?)?;
    let mut found = Vec::new();
    while end > HEADER_BYTES {
        let header = ChunkHeader::parse(&read_bytes(file, index_offset, ChunkHeader::SIZE as u64).ok()?).ok()?;
        if found.is_empty() {
            found.push((index_offset, header));
            end = end.checked_sub(header.total_bytes()).filter(|&start| start == index_offset)?;
        } else if found.last() != Some(&(index_offset, header)) {
            return None;
        }
        let entries = read_chunk(file, index_offset, &header).ok()?.decode::<Entry>().ok()?.rows;
        index_offset = entries.first()?.offset;
        for Entry { offset, kind, length, rows, source, time, first_id, last_id, checksum } in entries.into_iter().rev()
        {
            let header = ChunkHeader { kind, length, rows, source, time, first_id, last_id, checksum };
            end =
                end.checked_sub(header.total_bytes()).filter(|&start| start == offset && header.is_within_limits())?;
            found.push((offset, header));
        }
    }
    found.reverse();
    (end == HEADER_BYTES).then_some(found)
}
