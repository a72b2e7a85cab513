//! How each type of field lies in columns. A field's default is all zeros.

use super::{ColumnReader, ColumnWriter, Integers};
use crate::{
    Arg, Args, Correlation, Fault, FieldValue, Interval, Kind, Launch, Number, RowContext, SourceId, Symbol, Text,
    Value,
};

pub trait Field: Copy + Default + 'static {
    /// Its values in one chunk, decoded.
    type Columns: Send + Sync;

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter);

    fn read(field: u8, rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault>;

    fn at(columns: &Self::Columns, row: usize) -> Self;

    /// `slots` are those of the rows from `first`, and hold defaults.
    #[inline(always)]
    fn fill<'a>(columns: &Self::Columns, first: usize, slots: impl Iterator<Item = &'a mut Self>) {
        slots.zip(first..).for_each(|(slot, row)| *slot = Self::at(columns, row));
    }

    fn value(self) -> FieldValue;

    /// For a field that fits in one word. See [`crate::Event::to_words`].
    #[inline(always)]
    fn to_word(self) -> Option<u64> {
        None
    }

    fn from_word(_word: u64, _occasion: RowContext) -> Self {
        Self::default()
    }
}

/// A field that takes one column.
pub trait Integer: Copy + Default + 'static {
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
    fn value(self) -> FieldValue;
}

macro_rules! integers {
    ($($type:ty: |$value:ident| $to:expr, |$bits:ident| $from:expr, $typed:expr;)*) => {$(
        impl Integer for $type {
            #[inline]
            fn to_bits(self) -> u64 {
                let $value = self;
                $to
            }

            #[inline]
            fn from_bits($bits: u64) -> Self {
                $from
            }

            fn value(self) -> FieldValue {
                let $value = self;
                $typed
            }
        }
    )*};
}

integers! {
    u64: |value| value, |bits| bits, FieldValue::Unsigned(Some(value));
    i64: |value| value as u64, |bits| bits as i64, FieldValue::Signed(value);
    u32: |value| value.into(), |bits| bits as u32, FieldValue::Unsigned(Some(value.into()));
    bool: |value| value.into(), |bits| bits != 0, FieldValue::Bool(value);
    Text: |value| value.0.into(), |bits| Text(bits as u32), FieldValue::Text(value);
    Symbol: |value| value.0.into(), |bits| Symbol(bits as u32), FieldValue::Symbol(value);
    Kind: |value| value.0.into(), |bits| Kind(bits as u32), FieldValue::Unsigned(Some(value.0.into()));
    SourceId: |value| value.0, |bits| SourceId(bits), FieldValue::Unsigned(Some(value.0));
    Option<u32>: |value| value.map_or(0, |some| u64::from(some) + 1),
        |bits| bits.checked_sub(1).map(|some| some as u32), FieldValue::Unsigned(value.map(u64::from));
    Option<Correlation>: |value| value.map_or(0, |id| id.0.wrapping_add(1)),
        |bits| bits.checked_sub(1).map(Correlation), FieldValue::Unsigned(value.map(|id| id.0));
}

impl<T: Integer> Field for T {
    type Columns = Integers;

    fn value(self) -> FieldValue {
        Integer::value(self)
    }

    #[inline(always)]
    fn to_word(self) -> Option<u64> {
        Some(self.to_bits())
    }

    fn from_word(word: u64, context: RowContext) -> Self {
        let is_text = matches!(Integer::value(T::default()), FieldValue::Text(_));
        T::from_bits(if is_text && word != 0 { context.text.to_bits() } else { word })
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter) {
        out.integers((field, 0), values.map(T::to_bits));
    }

    fn read(field: u8, rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault> {
        input.integers((field, 0), rows)
    }

    #[inline(always)]
    fn at(column: &Self::Columns, row: usize) -> Self {
        T::from_bits(column.at(row))
    }

    #[inline(always)]
    fn fill<'a>(column: &Integers, first: usize, slots: impl Iterator<Item = &'a mut T>) {
        match column.values.get(first..).filter(|values| !values.is_empty()) {
            Some(values) => slots.zip(values).for_each(|(slot, &bits)| *slot = T::from_bits(bits)),
            None if column.otherwise != 0 => slots.for_each(|slot| *slot = T::from_bits(column.otherwise)),
            None => {}
        }
    }
}

impl Field for Interval {
    type Columns = [Integers; 2];

    fn value(self) -> FieldValue {
        FieldValue::Time(self)
    }

    fn from_word(_: u64, context: RowContext) -> Self {
        Self::at(context.time)
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter) {
        out.integers((field, 0), values.clone().map(|time| time.start as u64));
        out.integers((field, 1), values.map(|time| time.end.wrapping_sub(time.start) as u64));
    }

    fn read(field: u8, rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault> {
        input.parts(field, 0, rows)
    }

    #[inline(always)]
    fn at([starts, durations]: &Self::Columns, row: usize) -> Self {
        Self::new(starts.at(row) as i64, starts.at(row).wrapping_add(durations.at(row)) as i64)
    }
}

/// Few shapes serve many launches, so rows point into a dictionary.
impl Field for Launch {
    type Columns = (Integers, Vec<Self>);

    fn value(self) -> FieldValue {
        FieldValue::Launch(self)
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter) {
        let mut shape_indexes = foldhash::HashMap::default();
        let mut shapes = Vec::new();
        let mut index_of = |launch: Launch| {
            *shape_indexes.entry(launch).or_insert_with(|| {
                shapes.push(launch.to_words());
                shapes.len() as u64 - 1
            })
        };
        out.integers((field, 0), values.map(&mut index_of));
        for word in 0..Launch::WORDS {
            out.integers((field, 1 + word as u8), shapes.iter().map(|shape| shape[word].into()));
        }
    }

    fn read(field: u8, rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault> {
        let shape_indexes = input.integers((field, 0), rows)?;
        let last = (0..rows).map(|row| shape_indexes.at(row)).max();
        if last >= Some(rows as u64) {
            return Err(Fault::Malformed("more launch shapes than kernels"));
        }
        let mut shapes = vec![[0; Launch::WORDS]; last.map_or(0, |last| last as usize + 1)];
        for word in 0..Launch::WORDS {
            let column = input.integers((field, 1 + word as u8), shapes.len())?;
            shapes.iter_mut().enumerate().for_each(|(index, shape)| shape[word] = column.at(index) as u32);
        }
        Ok((shape_indexes, shapes.into_iter().map(Launch::from_words).collect()))
    }

    #[inline(always)]
    fn at((shape_indexes, shapes): &Self::Columns, row: usize) -> Self {
        static UNKNOWN: Launch = Launch::from_words([0; _]);
        *shapes.get(shape_indexes.at(row) as usize).unwrap_or(&UNKNOWN)
    }
}

impl Value {
    #[inline]
    pub fn to_parts(self) -> (u64, u64) {
        match self {
            Self::Null => (0, 0),
            Self::Number(Number::Int(int)) => (1, super::varint::zigzag(int as u64)),
            Self::Number(Number::Uint(uint)) => (2, uint),
            Self::Number(Number::Float(float)) => (3, float.to_bits()),
            Self::Bool(flag) => (4, flag.into()),
            Self::Text(text) => (5, text.to_bits()),
            Self::Json(text) => (6, text.to_bits()),
        }
    }

    pub fn from_parts(tag: u64, bits: u64) -> Self {
        match tag {
            1 => Self::Number(Number::Int(super::varint::unzigzag(bits) as i64)),
            2 => Self::Number(Number::Uint(bits)),
            3 => Self::Number(Number::Float(f64::from_bits(bits))),
            4 => Self::Bool(bits != 0),
            5 => Self::Text(Text::from_bits(bits)),
            6 => Self::Json(Text::from_bits(bits)),
            _ => Self::Null,
        }
    }
}

impl Field for Option<Number> {
    type Columns = [Integers; 2];

    fn value(self) -> FieldValue {
        FieldValue::Number(self)
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter) {
        let parts = values.map(|number| number.map_or(Value::Null, Value::Number).to_parts());
        out.integers((field, 0), parts.clone().map(|(tag, _)| tag));
        out.integers((field, 1), parts.map(|(_, bits)| bits));
    }

    fn read(field: u8, rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault> {
        input.parts(field, 0, rows)
    }

    #[inline(always)]
    fn at([tags, bits]: &Self::Columns, row: usize) -> Self {
        if let Value::Number(number) = Value::from_parts(tags.at(row), bits.at(row)) { Some(number) } else { None }
    }
}

/// An event has at most one field of this type.
impl Field for Args {
    type Columns = Vec<Self>;

    fn value(self) -> FieldValue {
        FieldValue::Args(self)
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter) {
        let all = out.args;
        if all.is_empty() {
            return;
        }
        out.integers((field, 0), values.clone().map(|args| args.count.into()));
        let args = values.flat_map(|args| args.of(all));
        out.integers((field, 1), args.clone().map(|arg| arg.key.to_bits()));
        out.integers((field, 2), args.clone().map(|arg| arg.value.to_parts().0));
        out.integers((field, 3), args.map(|arg| arg.value.to_parts().1));
    }

    fn read(field: u8, rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault> {
        let (counts, mut total) = (input.integers((field, 0), rows)?, 0u32);
        let of_row = |row| {
            let args = Args { first: total, count: counts.at(row) as u32 };
            total = total.saturating_add(args.count);
            args
        };
        let all = Vec::from_iter((0..if counts.is_absent() { 0 } else { rows }).map(of_row));
        let [keys, tags, bits] = input.parts(field, 1, total as usize)?;
        let arg = |at| Arg { key: Text::from_bits(keys.at(at)), value: Value::from_parts(tags.at(at), bits.at(at)) };
        input.args = (0..total as usize).map(arg).collect();
        Ok(all)
    }

    #[inline(always)]
    fn at(all: &Self::Columns, row: usize) -> Self {
        all.get(row).copied().unwrap_or_default()
    }
}
