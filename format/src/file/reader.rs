//! Opens a `.cuflow` file, whole or not.
//!
//! It reads rather than maps: a file trimmed by its writer meanwhile is then an error, not SIGBUS.

use std::fs::File;
use std::io;
use std::path::Path;

use super::frame::{HEADER_BYTES, SIGNATURE, TRAILER_BYTES, VERSION, parse_trailer};
use super::scan::{Scan, read_bytes, read_chunk, scan};
use super::{Health, Store, index};
use crate::{Chunk, ChunkHeader, Damage, Fault, OpenError};

pub struct TraceFile {
    file: File,
    offsets: Vec<u64>,
    headers: Vec<ChunkHeader>,
    health: Health,
}

/// Whether this is a `.cuflow` file, even one whose first bytes are damaged or all that is left.
pub fn is_trace(file: &File) -> io::Result<bool> {
    let length = file.metadata()?.len();
    let start = read_bytes(file, 0, length.min(HEADER_BYTES + ChunkHeader::SIZE as u64))?;
    let end = read_bytes(file, length.saturating_sub(TRAILER_BYTES), length.min(TRAILER_BYTES))?;
    let has_signature = length > 0 && start.iter().zip(SIGNATURE).all(|(&found, expected)| found == expected);
    let has_first_chunk = start.get(HEADER_BYTES as usize..).is_some_and(|bytes| ChunkHeader::parse(bytes).is_ok());
    Ok(has_signature || has_first_chunk || parse_trailer(&end).is_some())
}

impl TraceFile {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let file = File::open(path).map_err(|cause| OpenError::Io { path: path.into(), cause })?;
        Self::from_file(file, path)
    }

    /// `path` names the file in messages.
    pub fn from_file(file: File, path: &Path) -> Result<Self, OpenError> {
        let failed = |cause| OpenError::Io { path: path.into(), cause };
        let length = file.metadata().map_err(failed)?.len();
        let mut damage = Vec::from_iter(check_header(&file, length, path)?);
        let found = match index::read(&file, length) {
            Some(chunks) => Scan { chunks, damage: Vec::new(), has_trailer: true },
            None => scan(&file, length).map_err(failed)?,
        };
        damage.extend(found.damage);
        let health = Health { finished: found.has_trailer, live: false, tail_missing: !found.has_trailer, damage };
        let (offsets, headers) = found.chunks.into_iter().unzip();
        Ok(Self { file, offsets, headers, health })
    }
}

/// Refuses a file that is not ours to read, and reports a header that is merely damaged.
fn check_header(file: &File, length: u64, path: &Path) -> Result<Option<Damage>, OpenError> {
    let failed = |cause| OpenError::Io { path: path.into(), cause };
    if length == 0 {
        return Err(OpenError::Empty { path: path.into() });
    }
    let bytes = read_bytes(file, 0, length.min(HEADER_BYTES)).map_err(failed)?;
    if !is_trace(file).map_err(failed)? {
        return Err(OpenError::NotATrace { path: path.into(), found: bytes });
    }
    if length < HEADER_BYTES {
        return Err(OpenError::CutInHeader { path: path.into(), length });
    }
    match bytes.strip_prefix(&SIGNATURE).and_then(<[u8]>::first_chunk).copied().map(u32::from_le_bytes) {
        Some(VERSION) => Ok(None),
        Some(found) if found > VERSION => Err(OpenError::Newer { path: path.into(), found }),
        _ => Ok(Some(Damage { offset: 0, length: HEADER_BYTES, fault: Fault::Malformed("the file's header") })),
    }
}

impl Store for TraceFile {
    fn headers(&self) -> &[ChunkHeader] {
        &self.headers
    }

    fn read(&self, place: usize) -> Result<Chunk, Damage> {
        let (offset, header) = (self.offsets[place], &self.headers[place]);
        read_chunk(&self.file, offset, header).map_err(|fault| Damage { offset, length: header.total_bytes(), fault })
    }

    fn health(&self) -> &Health {
        &self.health
    }

    fn offset(&self, place: usize) -> u64 {
        self.offsets[place]
    }
}
