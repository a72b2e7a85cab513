//! The tables of a dump, as `cudacoredump.h` describes them. No section of memory or registers is read.

use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache, elf};

use crate::Cause;

const DAMAGED: Cause = Cause::Damaged("a GPU core dump");
/// A GPU that is full of threads has about a million.
const MAX_SECTIONS: usize = 1 << 24;
const MAX_SECTION_BYTES: u64 = 1 << 30;

/// A section's type, above `SHT_LOUSER`.
#[derive(Clone, Copy)]
pub enum Table {
    Cubin = 7,
    Backtrace = 8,
    Devices = 9,
    Contexts = 10,
    Multiprocessors = 11,
    Grids = 12,
    Blocks = 13,
    Warps = 14,
    Lanes = 15,
    Modules = 16,
    Metadata = 22,
}

pub struct Dump<'a> {
    file: &'a File,
    /// By type, the parent's section, and the position of the parent's entry there.
    sections: HashMap<(u32, u32, u32), Section>,
}

#[derive(Clone, Copy)]
struct Section {
    index: u32,
    offset: u64,
    bytes: u64,
    entry_bytes: u64,
}

/// One row of a table. Newer drivers add fields at its end.
#[derive(Default)]
pub struct Entry {
    section: u32,
    position: u32,
    bytes: Vec<u8>,
}

impl Entry {
    /// None if this driver has no such field.
    pub fn optional_u32(&self, offset: usize) -> Option<u32> {
        self.bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
    }

    pub fn u32(&self, offset: usize) -> u32 {
        self.optional_u32(offset).unwrap_or(0)
    }

    pub fn u64(&self, offset: usize) -> u64 {
        u64::from(self.u32(offset + 4)) << 32 | u64::from(self.u32(offset))
    }
}

impl<'a> Dump<'a> {
    pub fn open(file: &'a File) -> Result<Self, Cause> {
        let (data, length) = (&ReadCache::new(file), file.metadata().map_err(Cause::Read)?.len());
        let header = elf::FileHeader64::<LE>::parse(data).map_err(|_| DAMAGED)?;
        if header.shnum(LE, data).map_err(|_| DAMAGED)? as usize > MAX_SECTIONS {
            return Err(Cause::TooMuch("more than 16 million sections"));
        }
        let (mut sections, mut total) = (HashMap::default(), 0u64);
        for (section, index) in header.section_headers(LE, data).map_err(|_| DAMAGED)?.iter().zip(0..) {
            let Some(kind) = section.sh_type(LE).0.checked_sub(1 << 31) else { continue };
            let (offset, bytes, entry_bytes) = (section.sh_offset(LE), section.sh_size(LE), section.sh_entsize(LE));
            // Sections that shared their bytes would make a small file slow to read.
            total = total.saturating_add(bytes);
            if total.max(offset.saturating_add(bytes)) > length {
                return Err(DAMAGED);
            }
            sections.insert(
                (kind, section.sh_link(LE), section.sh_info(LE)),
                Section { index, offset, bytes, entry_bytes },
            );
        }
        Ok(Self { file, sections })
    }

    /// The section that belongs to `parent`, or to the default entry for the whole dump. Empty if there is none.
    pub fn bytes(&self, table: Table, parent: &Entry) -> Result<Vec<u8>, Cause> {
        let Some(section) = self.section(table, parent) else { return Ok(Vec::new()) };
        if section.bytes > MAX_SECTION_BYTES {
            return Err(Cause::TooMuch("a table or a module is larger than 1 GiB"));
        }
        let mut bytes = vec![0; section.bytes as usize];
        self.file.read_exact_at(&mut bytes, section.offset).map(|()| bytes).map_err(Cause::Read)
    }

    /// It is one entry, whose size the section does not give.
    pub fn metadata(&self) -> Result<Entry, Cause> {
        Ok(Entry { bytes: self.bytes(Table::Metadata, &Entry::default())?, ..Entry::default() })
    }

    pub fn entries(&self, table: Table, parent: &Entry) -> Result<Vec<Entry>, Cause> {
        let Some(section) = self.section(table, parent).filter(|it| it.bytes > 0) else { return Ok(Vec::new()) };
        if section.entry_bytes < 8 {
            return Err(DAMAGED);
        }
        let entry = |(bytes, position): (&[u8], u32)| Entry { section: section.index, position, bytes: bytes.into() };
        Ok(self.bytes(table, parent)?.chunks_exact(section.entry_bytes as usize).zip(0..).map(entry).collect())
    }

    fn section(&self, table: Table, parent: &Entry) -> Option<Section> {
        self.sections.get(&(table as u32, parent.section, parent.position)).copied()
    }
}
