//! A chunk, decoded.

use crate::codec::ColumnReader;
use crate::{Arg, Args, Chunk, Event, Fault, Text};

/// The rows of one chunk, in the order they were written, with the strings and arguments they point to.
#[derive(Clone, Debug)]
pub struct Batch<E> {
    pub rows: Vec<E>,
    strings: String,
    /// String `n` lies between bounds `n` and `n + 1`.
    bounds: Vec<u32>,
    args: Vec<Arg>,
}

impl<E: Event> Batch<E> {
    pub(crate) fn decode(chunk: &Chunk) -> Result<Self, Fault> {
        if chunk.header().kind != E::KIND {
            return Err(Fault::Malformed("a chunk is not of the expected kind"));
        }
        let mut columns = ColumnReader::new(chunk.payload())?;
        let (mut strings, mut bounds) = (String::new(), vec![0, 0]);
        columns.strings(|bytes| {
            strings.push_str(&String::from_utf8_lossy(bytes));
            bounds.push(strings.len() as u32);
        })?;
        let mut rows = vec![E::default(); chunk.header().rows as usize];
        E::read(&mut rows, &mut columns)?;
        Ok(Self { rows, strings, bounds, args: columns.args })
    }
}

impl<E> Batch<E> {
    /// Bytes that are not UTF-8 read as U+FFFD.
    pub fn text(&self, text: Text) -> &str {
        match self.bounds.get(text.index()..text.index() + 2) {
            Some(&[start, end]) => &self.strings[start as usize..end as usize],
            _ => "",
        }
    }

    pub fn args(&self, args: Args) -> &[Arg] {
        args.of(&self.args)
    }
}
