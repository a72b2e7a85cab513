//! A payload is a list of columns, each of which says what it is and how long.

use super::{integers, varint};
use crate::{Arg, ChunkHeader, Fault};

/// A field of an event, and which of that field's columns this is.
pub type ColumnId = (u8, u8);

const STRINGS_COLUMN: ColumnId = (0, 0);
/// Runs let a few bytes stand for many values, so the chunk's length cannot bound a count.
pub const MAX_VALUES: usize = 1 << 21;

#[derive(Clone, Copy)]
pub(super) enum ColumnType {
    Integers = 0,
    Strings = 1,
    Filler = 2,
}

pub struct ColumnWriter<'a> {
    /// What the rows' [`crate::Args`] point into.
    pub(super) args: &'a [Arg],
    chunk: Vec<u8>,
    values: Vec<u64>,
    data: Vec<u8>,
}

impl<'a> ColumnWriter<'a> {
    pub(crate) fn new(args: &'a [Arg]) -> Self {
        Self { args, chunk: vec![0; ChunkHeader::SIZE], values: Vec::new(), data: Vec::new() }
    }

    /// A column of zeros is left out: that is what an absent column reads as.
    pub(crate) fn integers(&mut self, id: ColumnId, values: impl Iterator<Item = u64>) {
        self.values.clear();
        self.values.extend(values);
        if self.values.iter().fold(0, |any, value| any | value) != 0 {
            let encoding = integers::encode(&mut self.values, &mut self.data);
            self.column(id, ColumnType::Integers, encoding, self.values.len());
        }
    }

    pub(crate) fn strings<'s>(&mut self, strings: impl ExactSizeIterator<Item = &'s [u8]>) {
        let count = strings.len();
        if count > 0 {
            strings.for_each(|string| varint::put_bytes(&mut self.data, string));
            self.column(STRINGS_COLUMN, ColumnType::Strings, 0, count);
        }
    }

    fn column(&mut self, id: ColumnId, holds: ColumnType, encoding: u8, count: usize) {
        Column { id, holds: holds as u8, encoding, count, data: &self.data }.put(&mut self.chunk);
        self.data.clear();
    }

    /// Room for the header, then the payload.
    pub(crate) fn finish(self) -> Vec<u8> {
        self.chunk
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Column<'a> {
    pub id: ColumnId,
    pub holds: u8,
    pub encoding: u8,
    pub count: usize,
    pub data: &'a [u8],
}

impl Column<'_> {
    pub fn put(&self, chunk: &mut Vec<u8>) {
        chunk.extend([self.id.0, self.id.1, self.holds, self.encoding]);
        varint::put(chunk, self.count as u64);
        varint::put_bytes(chunk, self.data);
    }
}

pub struct ColumnReader<'a> {
    /// Filled by the field that holds the rows' [`crate::Args`].
    pub(crate) args: Vec<Arg>,
    pub(super) columns: Vec<Column<'a>>,
}

/// A decoded column. Many hold one value throughout, and take no memory.
#[derive(Default)]
pub struct Integers {
    pub(super) values: Vec<u64>,
    pub(super) otherwise: u64,
}

impl Integers {
    #[inline(always)]
    pub fn at(&self, index: usize) -> u64 {
        self.values.get(index).copied().unwrap_or(self.otherwise)
    }

    pub fn is_absent(&self) -> bool {
        self.values.is_empty() && self.otherwise == 0
    }
}

impl<'a> ColumnReader<'a> {
    pub(crate) fn new(mut payload: &'a [u8]) -> Result<Self, Fault> {
        let mut columns: Vec<Column> = Vec::new();
        while let Some((&[field, part, holds, encoding], rest)) = payload.split_first_chunk() {
            payload = rest;
            let count = varint::take(&mut payload)? as usize;
            let data = varint::take_bytes(&mut payload)?;
            if count > MAX_VALUES || columns.len() > usize::from(u16::MAX) {
                return Err(Fault::Malformed("too many values or columns"));
            }
            columns.push(Column { id: (field, part), holds, encoding, count, data });
        }
        if !payload.is_empty() {
            return Err(Fault::Malformed("bytes after the last column"));
        }
        Ok(Self { args: Vec::new(), columns })
    }

    fn find(&self, id: ColumnId, holds: ColumnType) -> Result<Option<Column<'a>>, Fault> {
        match self.columns.iter().find(|column| column.id == id) {
            Some(column) if column.holds != holds as u8 => Err(Fault::Malformed("a column has the wrong type")),
            column => Ok(column.copied()),
        }
    }

    pub(crate) fn integers(&self, id: ColumnId, count: usize) -> Result<Integers, Fault> {
        let mut read = Integers::default();
        match self.find(id, ColumnType::Integers)? {
            _ if count > MAX_VALUES => return Err(Fault::Malformed("too many values or columns")),
            Some(column) if column.count != count => return Err(Fault::Malformed("a column has the wrong count")),
            Some(Column { encoding, data, .. }) => match integers::only_value(encoding, data, count) {
                Some(value) => read.otherwise = value,
                None => integers::decode(encoding, data, count, &mut read.values)?,
            },
            None => {}
        }
        Ok(read)
    }

    /// Several columns of one field, from its column `first`.
    pub(crate) fn parts<const N: usize>(&self, field: u8, first: u8, count: usize) -> Result<[Integers; N], Fault> {
        let mut parts = std::array::from_fn(|_| Integers::default());
        for (integers, part) in parts.iter_mut().zip(first..) {
            *integers = self.integers((field, part), count)?;
        }
        Ok(parts)
    }

    pub(crate) fn strings(&self, mut each: impl FnMut(&[u8])) -> Result<(), Fault> {
        let Some(mut column) = self.find(STRINGS_COLUMN, ColumnType::Strings)? else { return Ok(()) };
        if column.encoding != 0 {
            return Err(Fault::UnknownEncoding(column.encoding));
        }
        (0..column.count).try_for_each(|_| varint::take_bytes(&mut column.data).map(&mut each))
    }
}
