//! A chunk, decoded.

use crate::codec::{ColumnReader, Field};
use crate::{Arg, Args, Chunk, Event, Fault, Interval, Kernel, Symbol, Text};

/// The rows of one chunk, in the order they were written, with the strings and arguments they point to.
#[derive(Clone, Debug)]
pub struct Batch<E> {
    pub rows: Vec<E>,
    strings: String,
    /// String `n` lies between bounds `n` and `n + 1`.
    bounds: Vec<u32>,
    args: Vec<Arg>,
}

/// The rows of one chunk, field by field. A loop over them touches only the fields that it uses.
pub struct Columns<E: Event> {
    fields: E::Columns,
    pub rows: usize,
}

impl<E: Event> Columns<E> {
    #[inline(always)]
    pub fn row(&self, index: usize) -> E {
        E::at(&self.fields, index)
    }

    pub fn to_rows(&self) -> Vec<E> {
        /// So many stay in the processor's first cache while each field is filled in.
        const AT_ONCE: usize = 128;
        let mut rows = Vec::with_capacity(self.rows);
        for first in (0..self.rows).step_by(AT_ONCE) {
            rows.resize(self.rows.min(first + AT_ONCE), E::default());
            E::fill(&self.fields, first, &mut rows[first..]);
        }
        rows
    }
}

impl<E: Event> Batch<E> {
    pub(crate) fn decode(chunk: &Chunk) -> Result<Self, Fault> {
        Self::decode_columns(chunk).map(|(batch, columns)| Self { rows: columns.to_rows(), ..batch })
    }

    /// The batch has only the strings and arguments.
    pub(crate) fn decode_columns(chunk: &Chunk) -> Result<(Self, Columns<E>), Fault> {
        if chunk.header().kind != E::KIND {
            return Err(Fault::Malformed("a chunk is not of the expected kind"));
        }
        let mut columns = ColumnReader::new(chunk.payload())?;
        let (mut strings, mut bounds) = (String::new(), vec![0, 0]);
        columns.strings(|bytes| {
            strings.push_str(&String::from_utf8_lossy(bytes));
            bounds.push(strings.len() as u32);
        })?;
        let rows = chunk.header().rows as usize;
        let fields = E::read(rows, &mut columns)?;
        Ok((Self { rows: Vec::new(), strings, bounds, args: columns.args }, Columns { fields, rows }))
    }
}

/// Single fields, for a reader that does not need whole rows.
impl Chunk {
    /// Of a chunk of events.
    pub fn times(&self) -> Result<Vec<Interval>, Fault> {
        self.field(1)
    }

    /// Empty unless this is a chunk of kernels.
    pub fn kernel_names(&self) -> Result<Vec<Symbol>, Fault> {
        if self.header().kind == Kernel::KIND { self.field(6) } else { Ok(Vec::new()) }
    }

    fn field<F: Field>(&self, number: u8) -> Result<Vec<F>, Fault> {
        let rows = self.header().rows as usize;
        let columns = F::read(number, rows, &mut ColumnReader::new(self.payload())?)?;
        Ok((0..rows).map(|row| F::at(&columns, row)).collect())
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

    /// Keeps the strings and arguments.
    pub fn map<T>(self, convert: impl FnMut(E) -> T) -> Batch<T> {
        let Self { rows, strings, bounds, args } = self;
        Batch { rows: rows.into_iter().map(convert).collect(), strings, bounds, args }
    }

    pub fn add_text(&mut self, text: &str) -> Text {
        if text.is_empty() {
            return Text::default();
        }
        self.strings += text;
        self.bounds.push(self.strings.len() as u32);
        Text(self.bounds.len() as u32 - 2)
    }

    /// Gives some strings new contents, wherever they are used.
    pub fn replace_texts(&mut self, new: impl IntoIterator<Item = (Text, String)>) {
        let new: foldhash::HashMap<_, _> = new.into_iter().map(|(text, string)| (text.index(), string)).collect();
        let (mut strings, mut bounds) = (String::new(), vec![0, 0]);
        for (index, old) in self.bounds.windows(2).enumerate().skip(1) {
            strings += new.get(&index).map_or(&self.strings[old[0] as usize..old[1] as usize], String::as_str);
            bounds.push(strings.len() as u32);
        }
        (self.strings, self.bounds) = (strings, bounds);
    }

    pub fn args(&self, args: Args) -> &[Arg] {
        args.of(&self.args)
    }
}
