//! Every kind of row. Kind and field numbers are in released files: add new ones, never reuse one.

use std::fmt::Debug;

use crate::codec::{ColumnReader, ColumnWriter};
use crate::{Args, Correlation, Fault, Interval, Kind, Number, Symbol, Text};

/// A row of a chunk. All rows default to zeros, which cost nothing to store.
pub trait Event: Copy + Default + Debug + Send + Sync + 'static {
    const KIND: Kind;
    /// Each field's number and name.
    const FIELDS: &[(u8, &str)];

    /// Untimed for a row that has no time.
    fn time(&self) -> Interval {
        Interval::EMPTY
    }

    fn correlation(&self) -> Option<Correlation> {
        None
    }

    /// Calls `visit` with each field's name and value.
    fn for_each_field(&self, visit: &mut dyn FnMut(&'static str, FieldValue));

    /// Calls `visit` with the number and value of each field that fits in a word. A traced thread sends a row this way.
    fn to_words(&self, visit: impl FnMut(u8, u64));

    /// Makes a row from each field's word, given its number, and from what a thread need not send.
    fn from_words(word: impl FnMut(u8) -> u64, context: RowContext) -> Self;

    #[doc(hidden)]
    fn write(rows: &[Self], out: &mut ColumnWriter);

    #[doc(hidden)]
    type Columns: Send + Sync;

    #[doc(hidden)]
    fn read(rows: usize, input: &mut ColumnReader) -> Result<Self::Columns, Fault>;

    #[doc(hidden)]
    fn at(columns: &Self::Columns, row: usize) -> Self;

    #[doc(hidden)]
    fn fill(columns: &Self::Columns, first: usize, rows: &mut [Self]);
}

/// The value of a field, for code that handles every kind of event alike.
#[derive(Clone, Copy, Debug)]
pub enum FieldValue {
    Time(Interval),
    Signed(i64),
    Unsigned(Option<u64>),
    Number(Option<Number>),
    Bool(bool),
    /// The name of an enum's variant.
    Choice(&'static str),
    Text(Text),
    Symbol(Symbol),
    Queue(Queue),
    Launch(Launch),
    Args(Args),
}

/// When and on which thread a row was sent as words, and the one string that came with it.
#[derive(Clone, Copy)]
pub struct RowContext {
    pub time: i64,
    pub thread: i64,
    /// It goes into each text field that held [`Text::SENT`].
    pub text: Text,
}

/// Defines a row type. `indexed by` names the fields whose range goes into the chunk's header.
macro_rules! event {
    (
        $(#[$doc:meta])*
        $name:ident = $kind:literal $(, indexed by $time:ident $(and $correlation:ident)?)? {
            $($(#[$field_doc:meta])* $number:literal => $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $crate::Event for $name {
            const KIND: $crate::Kind = $crate::Kind($kind);
            const FIELDS: &[(u8, &str)] = &[$(($number, stringify!($field))),*];

            $(
                #[inline]
                fn time(&self) -> $crate::Interval {
                    self.$time
                }
                $(
                    #[inline]
                    fn correlation(&self) -> Option<$crate::Correlation> {
                        self.$correlation
                    }
                )?
            )?

            fn for_each_field(&self, visit: &mut dyn FnMut(&'static str, $crate::FieldValue)) {
                $(visit(stringify!($field), $crate::codec::Field::value(self.$field));)*
            }

            #[inline(always)]
            fn to_words(&self, mut visit: impl FnMut(u8, u64)) {
                $(if let Some(word) = $crate::codec::Field::to_word(self.$field) {
                    visit($number, word);
                })*
            }

            fn from_words(mut word: impl FnMut(u8) -> u64, context: $crate::RowContext) -> Self {
                let mut word = |number, name| if name == "thread" { context.thread as u64 } else { word(number) };
                Self { $($field: $crate::codec::Field::from_word(word($number, stringify!($field)), context),)* }
            }

            fn write(rows: &[Self], out: &mut $crate::codec::ColumnWriter) {
                $($crate::codec::Field::write($number, rows.iter().map(|row| row.$field), out);)*
            }

            type Columns = ($(<$type as $crate::codec::Field>::Columns,)*);

            fn read(rows: usize, input: &mut $crate::codec::ColumnReader) -> Result<Self::Columns, $crate::Fault> {
                Ok(($(<$type as $crate::codec::Field>::read($number, rows, input)?,)*))
            }

            #[inline(always)]
            fn at(($($field,)*): &Self::Columns, row: usize) -> Self {
                Self { $($field: $crate::codec::Field::at($field, row),)* }
            }

            fn fill(($($field,)*): &Self::Columns, first: usize, rows: &mut [Self]) {
                $($crate::codec::Field::fill($field, first, rows.iter_mut().map(|row| &mut row.$field));)*
            }
        }
    };
}

/// Defines a stored enum. A number from a newer writer reads as the variant after `else`, or as the first.
macro_rules! choice {
    (
        $(#[$doc:meta])*
        $name:ident $(else $unknown:ident)? {
            $(#[$first_doc:meta])* $first:ident = 0,
            $($(#[$variant_doc:meta])* $variant:ident = $number:literal,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $(#[$first_doc])*
            #[default]
            $first = 0,
            $($(#[$variant_doc])* $variant = $number,)*
        }

        impl $name {
            #[inline]
            pub const fn from_number(number: u64) -> Self {
                match number {
                    $($number => Self::$variant,)*
                    0 => Self::$first,
                    _ => [$(Self::$unknown,)? Self::$first][0],
                }
            }
        }

        impl $crate::codec::Integer for $name {
            fn to_bits(self) -> u64 {
                self as u64
            }

            #[inline]
            fn from_bits(bits: u64) -> Self {
                Self::from_number(bits)
            }

            fn value(self) -> $crate::FieldValue {
                $crate::FieldValue::Choice(match self {
                    Self::$first => stringify!($first),
                    $(Self::$variant => stringify!($variant),)*
                })
            }
        }
    };
}

pub(crate) use {choice, event};

mod counters;
mod generic;
mod gpu;
mod host;
mod inspection;
mod kinds;
mod memory;
mod order;
mod ranks;
mod stacks;
mod tables;

pub use counters::*;
pub use generic::*;
pub use gpu::*;
pub use host::*;
pub use inspection::*;
pub use kinds::*;
pub use memory::*;
pub use order::*;
pub use ranks::*;
pub use stacks::*;
pub use tables::*;

impl Note {
    /// How the text begins of a note that an export has brought along from its source.
    pub const INHERITED: &str = "its source: ";
    /// An export draws notes as slices of this category, named by their text.
    pub const CATEGORY: &str = "recording";
    /// The texts of gaps.
    pub const SWITCHED_OFF: &str = "recording was switched off";
    pub const MISSING_SEGMENT: &str = "a segment is missing";
    pub const BETWEEN_CYCLES: &str = "the profiler was off between its cycles";
    pub const GAPS: [&str; 3] = [Self::SWITCHED_OFF, Self::MISSING_SEGMENT, Self::BETWEEN_CYCLES];
    /// An inspection is drawn as a note too, with its cause after this.
    pub const DISTORTED_BY: &str = "times are distorted by ";
}
