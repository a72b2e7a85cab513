//! A chunk's payload: each encoding beside its decoder.

mod columns;
mod fields;
mod integers;
mod planes;
mod shuffle;
mod varint;

pub use columns::{ColumnReader, ColumnWriter, Integers};
pub use fields::{Field, Integer};
pub use shuffle::{is_same_content, plane_ends, shuffle};
