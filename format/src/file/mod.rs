//! A file is a header, chunks, and if it was closed an index and a trailer.

mod amend;
pub(crate) mod frame;
pub(crate) mod index;
mod origins;
mod provisional;
mod reader;
mod scan;
mod writer;

use crate::{Batch, Chunk, ChunkHeader, Damage, Event};
pub use frame::VERSION;
pub use provisional::{Provisional, superseded};
pub use reader::{Tail, TraceFile, is_continued_by, is_trace, tables_without_a_copy};
pub use writer::{Sink, Writer};

/// What is known of a file before its chunks are read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Its writer closed it, and it has not been cut since.
    pub finished: bool,
    /// Its process is still running.
    pub live: bool,
    /// It is unfinished, and events may be missing from its end.
    pub tail_missing: bool,
    /// Stretches that hold no chunk. Damage inside a chunk shows when the chunk is read.
    pub damage: Vec<Damage>,
    /// The files that it was made from and that were not whole, by name.
    pub inherited: Vec<(String, Health)>,
    pub provisional: Vec<Provisional>,
}

/// Chunks that can be listed cheaply and read in any order, from many threads.
pub trait Store: Send + Sync {
    /// In the order they were written. Those of equal [`ChunkHeader::identity`] are copies of one chunk.
    fn headers(&self) -> &[ChunkHeader];

    /// Reads and checks the chunk at this index in [`Store::headers`].
    fn read(&self, index: usize) -> Result<Chunk, Damage>;

    fn health(&self) -> &Health;

    /// Where in the file the chunk at this index lies, for messages.
    fn offset(&self, index: usize) -> u64;

    fn decode<E: Event>(&self, index: usize) -> Result<Batch<E>, Damage>
    where
        Self: Sized,
    {
        (self as &dyn Store).batch(index)
    }

    /// Every chunk of one kind, copies left out. For tables and small files.
    fn read_all<E: Event>(&self) -> Result<Vec<Batch<E>>, Damage>
    where
        Self: Sized,
    {
        let mut seen = foldhash::HashSet::default();
        let wanted = self
            .headers()
            .iter()
            .enumerate()
            .filter(|(_, header)| header.kind == E::KIND && seen.insert(header.identity()));
        wanted.map(|(index, _)| self.decode(index)).collect()
    }
}

impl dyn Store + '_ {
    /// [`Store::decode`], for a store of unknown type.
    pub fn batch<E: Event>(&self, index: usize) -> Result<Batch<E>, Damage> {
        self.decode_with(index, Chunk::decode)
    }

    /// The same, for a reader that may need no whole row. The batch has only the strings and arguments.
    pub fn columns<E: Event>(&self, index: usize) -> Result<(Batch<E>, crate::Columns<E>), Damage> {
        self.decode_with(index, Batch::decode_columns)
    }

    fn decode_with<T>(&self, index: usize, decode: fn(&Chunk) -> Result<T, crate::Fault>) -> Result<T, Damage> {
        let chunk = self.read(index)?;
        decode(&chunk).map_err(|fault| Damage {
            offset: self.offset(index),
            length: chunk.header().total_bytes(),
            fault,
        })
    }
}
