//! How each type of field lies in columns. A field's default is all zeros.

use super::{ColumnReader, ColumnWriter};
use crate::{
    Arg, Args, Correlation, Fault, FieldValue, Interval, Kind, Launch, Number, RowContext, SourceId, Symbol, Text,
    Value,
};

pub trait Field: Copy + Default {
    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter);

    /// `slots` hold defaults.
    fn read<'a>(
        field: u8,
        slots: impl ExactSizeIterator<Item = &'a mut Self>,
        input: &mut ColumnReader,
    ) -> Result<(), Fault>
    where
        Self: 'a;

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
pub trait Integer: Copy + Default {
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

    fn read<'a>(
        field: u8,
        slots: impl ExactSizeIterator<Item = &'a mut T>,
        input: &mut ColumnReader,
    ) -> Result<(), Fault>
    where
        T: 'a,
    {
        for (&bits, slot) in input.integers((field, 0), slots.len())?.iter().zip(slots) {
            *slot = T::from_bits(bits);
        }
        Ok(())
    }
}

impl Field for Interval {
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

    fn read<'a>(
        field: u8,
        slots: impl ExactSizeIterator<Item = &'a mut Self>,
        input: &mut ColumnReader,
    ) -> Result<(), Fault> {
        let starts = input.all_integers((field, 0), slots.len())?;
        let durations = input.all_integers((field, 1), slots.len())?;
        for (slot, (start, duration)) in slots.zip(starts.into_iter().zip(durations)) {
            *slot = Interval::new(start as i64, start.wrapping_add(duration) as i64);
        }
        Ok(())
    }
}

/// Few shapes serve many launches, so rows point into a dictionary.
impl Field for Launch {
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

    fn read<'a>(
        field: u8,
        slots: impl ExactSizeIterator<Item = &'a mut Self>,
        input: &mut ColumnReader,
    ) -> Result<(), Fault> {
        let shape_indexes = input.all_integers((field, 0), slots.len())?;
        let Some(&last) = shape_indexes.iter().max() else { return Ok(()) };
        if last >= shape_indexes.len() as u64 {
            return Err(Fault::Malformed("more launch shapes than kernels"));
        }
        let mut shapes = vec![[0; Launch::WORDS]; last as usize + 1];
        for word in 0..Launch::WORDS {
            for (&bits, shape) in input.integers((field, 1 + word as u8), shapes.len())?.iter().zip(&mut shapes) {
                shape[word] = bits as u32;
            }
        }
        for (slot, shape_index) in slots.zip(shape_indexes) {
            *slot = Launch::from_words(shapes[shape_index as usize]);
        }
        Ok(())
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
    fn value(self) -> FieldValue {
        FieldValue::Number(self)
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut ColumnWriter) {
        let parts = values.map(|number| number.map_or(Value::Null, Value::Number).to_parts());
        out.integers((field, 0), parts.clone().map(|(tag, _)| tag));
        out.integers((field, 1), parts.map(|(_, bits)| bits));
    }

    fn read<'a>(
        field: u8,
        slots: impl ExactSizeIterator<Item = &'a mut Self>,
        input: &mut ColumnReader,
    ) -> Result<(), Fault> {
        let bits = input.all_integers((field, 1), slots.len())?;
        for ((&tag, bits), slot) in input.integers((field, 0), slots.len())?.iter().zip(bits).zip(slots) {
            if let Value::Number(number) = Value::from_parts(tag, bits) {
                *slot = Some(number);
            }
        }
        Ok(())
    }
}

/// An event has at most one field of this type.
impl Field for Args {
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

    fn read<'a>(
        field: u8,
        slots: impl ExactSizeIterator<Item = &'a mut Self>,
        input: &mut ColumnReader,
    ) -> Result<(), Fault> {
        let mut total = 0u32;
        for (&count, slot) in input.integers((field, 0), slots.len())?.iter().zip(slots) {
            *slot = Args { first: total, count: count as u32 };
            total = total.saturating_add(slot.count);
        }
        let keys = input.all_integers((field, 1), total as usize)?;
        let tags = input.all_integers((field, 2), total as usize)?;
        let bits = input.all_integers((field, 3), total as usize)?;
        let arg = |((key, tag), bits)| Arg { key: Text::from_bits(key), value: Value::from_parts(tag, bits) };
        input.args = keys.into_iter().zip(tags).zip(bits).map(arg).collect();
        Ok(())
    }
}
