//! The few Perfetto messages that cuflow writes.
//!
//! Rare packets are built from the [`schema`]'s types. Events are written field by field, through [`EventBytes`].
//!
//! ```
//! use cuflow_proto::{EventType, Sequence, Table};
//!
//! let mut sequence = Sequence::new(2, 1000);
//! sequence.event(1500, EventType::Instant, 1, |event, head| {
//!     event.name(head.intern(Table::Name, "checkpoint"));
//! });
//! assert_eq!(sequence.blocks().count(), 2);
//! ```

mod deflate;
mod event;
mod sequence;

/// Generated from `perfetto.proto`.
pub mod schema {
    include!(concat!(env!("OUT_DIR"), "/perfetto.rs"));
}

pub use event::{ArgValue, EventBytes};
pub use schema::track_event::Type as EventType;
pub use sequence::{Compressor, Head, Sequence, Table, attribute, is_ours, opening};
