//! Lays chunks into a file, with their index and the second copies of tables.

use std::io::{self, Write};

use super::scan::Located;
use super::{frame, index};
use crate::Chunk;

/// A table's second copy waits for this many bytes, so that one bad disk block cannot take both.
const COPY_DISTANCE: u64 = 64 << 10;

/// Where a [`Writer`]'s bytes go: any [`Write`], or a [`super::MappedFile`].
pub trait Sink {
    /// Appends a header, chunk or trailer.
    fn put(&mut self, bytes: &[u8]) -> io::Result<()>;

    fn close(&mut self) -> io::Result<()>;
}

impl<W: Write> Sink for W {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)
    }

    fn close(&mut self) -> io::Result<()> {
        self.flush()
    }
}

/// Dropping it without [`Writer::finish`] leaves an unfinished file.
pub struct Writer<S> {
    sink: S,
    length: u64,
    unindexed: Vec<Located>,
    /// Each with the length that the file must reach before it is written.
    copies: std::collections::VecDeque<(u64, Chunk)>,
}

impl<S: Sink> Writer<S> {
    pub fn new(mut sink: S) -> io::Result<Self> {
        sink.put(&frame::header())?;
        Ok(Self { sink, length: frame::HEADER_BYTES, unindexed: Vec::new(), copies: Default::default() })
    }

    /// The bytes written so far.
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.put(chunk)?;
        if chunk.header().kind.is_table() {
            self.copies.push_back((self.length + COPY_DISTANCE, chunk.clone()));
        }
        self.put_copies(self.length)
    }

    /// For a caller that places the second copies of tables itself.
    pub fn append_once(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.put(chunk)
    }

    pub fn sink(&mut self) -> &mut S {
        &mut self.sink
    }

    /// Writes the index and the trailer.
    pub fn finish(mut self) -> io::Result<S> {
        self.put_copies(u64::MAX)?;
        let index_offset = self.length;
        if !self.unindexed.is_empty() {
            self.put_index()?;
        }
        self.sink.put(&frame::trailer(index_offset))?;
        self.sink.close()?;
        Ok(self.sink)
    }

    fn put_copies(&mut self, due: u64) -> io::Result<()> {
        while let Some((_, copy)) = self.copies.pop_front_if(|(length, _)| *length <= due) {
            self.put(&copy)?;
        }
        Ok(())
    }

    fn put(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.unindexed.len() == index::ENTRIES_PER_CHUNK {
            self.put_index()?;
        }
        self.sink.put(chunk.bytes())?;
        self.unindexed.push((self.length, *chunk.header()));
        self.length += chunk.header().total_bytes();
        Ok(())
    }

    fn put_index(&mut self) -> io::Result<()> {
        let chunk = index::encode(&self.unindexed);
        self.unindexed.clear();
        self.put(&chunk)
    }
}
