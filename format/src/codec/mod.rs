//! A chunk's payload: each encoding beside its decoder.

mod columns;
mod fields;
mod integers;
mod varint;

pub use columns::{ColumnReader, ColumnWriter};
pub use fields::{Field, Integer};
