//! The unit of writing, checking and loss: a header and the columns of one kind of event.

use std::ops::RangeInclusive;

use crate::{Batch, Correlation, Event, Fault, Interval, codec};

pub const MARK: [u8; 4] = *b"\xCFchk";
/// Lengths and counts above these are damage, whatever their checksum says.
pub(crate) const MAX_PAYLOAD_BYTES: u32 = 1 << 27;
pub(crate) const MAX_ROWS: u32 = 1 << 16;

/// What a chunk's rows are. Readers skip kinds that they do not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind(pub u32);

impl Kind {
    /// Tables describe a process or name things for its events. They are written twice.
    pub const fn is_table(self) -> bool {
        matches!(self.0, 2..64)
    }

    /// A kind that is neither an event nor a table describes the file itself.
    pub const fn is_event(self) -> bool {
        self.0 >= 64
    }
}

/// One run of one process. It is random, so files can be merged without renumbering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceId(pub u64);

/// An equal [`ChunkHeader::identity`] means the same chunk: the second copy of a table, or a file and its archive.
///
/// ```text
/// 0     4     8       12    16      24     32   40        48       56        60       64
/// mark  kind  length  rows  source  start  end  first id  last id  checksum  its own checksum
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ChunkHeader {
    pub kind: Kind,
    /// Of the payload, in bytes.
    pub length: u32,
    pub rows: u32,
    pub source: SourceId,
    /// Covers every timed row; untimed if there is none.
    pub time: Interval,
    pub(crate) first_id: u64,
    pub(crate) last_id: u64,
    pub checksum: u32,
}

impl ChunkHeader {
    pub const SIZE: usize = 64;

    /// Covers the correlation ids of the rows; empty if none has one.
    #[inline]
    pub fn correlations(&self) -> RangeInclusive<Correlation> {
        Correlation(self.first_id)..=Correlation(self.last_id)
    }

    /// For a reader that adds `offset` to the correlation id of each row.
    pub fn shift_correlations(&mut self, offset: u64) {
        if self.first_id <= self.last_id {
            (self.first_id, self.last_id) = (self.first_id.saturating_add(offset), self.last_id.saturating_add(offset));
        }
    }

    /// Of the header and the payload.
    pub fn total_bytes(&self) -> u64 {
        Self::SIZE as u64 + u64::from(self.length)
    }

    /// The header without its length if it is a chunk of events, because [`Chunk::shuffled`] changes that length and
    /// nothing else.
    #[inline]
    pub fn identity(&self) -> Self {
        Self { length: if self.kind.is_event() { 0 } else { self.length }, ..*self }
    }

    /// The identity in brief: its two checksums.
    pub fn fingerprint(&self) -> u64 {
        u64::from_le_bytes(self.identity().to_bytes().as_chunks().0[7])
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        self.length <= MAX_PAYLOAD_BYTES && self.rows <= MAX_ROWS
    }

    fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..4].copy_from_slice(&MARK);
        for (at, word) in [(4, self.kind.0), (8, self.length), (12, self.rows), (56, self.checksum)] {
            bytes[at..at + 4].copy_from_slice(&word.to_le_bytes());
        }
        let wide = [self.source.0, self.time.start as u64, self.time.end as u64, self.first_id, self.last_id];
        bytes[16..56].copy_from_slice(wide.map(u64::to_le_bytes).as_flattened());
        let checksum = crc32fast::hash(&bytes[..60]);
        bytes[60..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// Reads the header at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        if !MARK.starts_with(&bytes[..bytes.len().min(MARK.len())]) {
            return Err(Fault::NotAChunk);
        }
        let bytes: &[u8; Self::SIZE] = bytes.first_chunk().ok_or(Fault::CutShort)?;
        let word = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at / 4]);
        let wide = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at / 8]);
        if crc32fast::hash(&bytes[..60]) != word(60) {
            return Err(Fault::Checksum);
        }
        let header = Self {
            kind: Kind(word(4)),
            length: word(8),
            rows: word(12),
            source: SourceId(wide(16)),
            time: Interval::new(wide(24) as i64, wide(32) as i64),
            first_id: wide(40),
            last_id: wide(48),
            checksum: word(56),
        };
        if header.is_within_limits() { Ok(header) } else { Err(Fault::Malformed("chunk too large")) }
    }
}

/// A whole chunk whose checksums are right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    header: ChunkHeader,
    bytes: Vec<u8>,
}

impl Chunk {
    /// Completes `bytes`, which holds room for a header and then the payload.
    pub(crate) fn seal(mut header: ChunkHeader, mut bytes: Vec<u8>) -> Self {
        let (room, payload) = bytes.split_at_mut(ChunkHeader::SIZE);
        header.length = payload.len() as u32;
        header.checksum = crc32fast::hash(payload);
        room.copy_from_slice(&header.to_bytes());
        Self { header, bytes }
    }

    /// Checks bytes that should be exactly one chunk.
    pub fn parse(bytes: Vec<u8>) -> Result<Self, Fault> {
        let header = ChunkHeader::parse(&bytes)?;
        if bytes.len() as u64 != header.total_bytes() {
            return Err(Fault::CutShort);
        }
        if crc32fast::hash(&bytes[ChunkHeader::SIZE..]) != header.checksum {
            return Err(Fault::Checksum);
        }
        Ok(Self { header, bytes })
    }

    pub fn header(&self) -> &ChunkHeader {
        &self.header
    }

    /// As it lies in a file, header included.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn payload(&self) -> &[u8] {
        &self.bytes[ChunkHeader::SIZE..]
    }

    /// The same chunk, encoded to be compressed. Whatever this version cannot read stays as it is.
    pub fn shuffled(self) -> Self {
        let bytes = self.header.kind.is_event().then(|| codec::shuffle(self.payload(), self.header.checksum));
        bytes.flatten().map(|bytes| Self::seal(self.header, bytes)).unwrap_or(self)
    }

    /// Compares every value of every column, known or not.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.header.identity() == other.header.identity() && codec::is_same_content(self.payload(), other.payload())
    }

    pub fn decode<E: Event>(&self) -> Result<Batch<E>, Fault> {
        Batch::decode(self)
    }
}
