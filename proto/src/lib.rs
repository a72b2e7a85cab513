//! The few Perfetto messages that cuflow writes.
//!
//! Rare packets are built from the [`schema`]'s types. Events are written field by field, through [`EventBytes`].
//!
//! ```
//! use cuflow_proto::{EventBytes, EventType, Sequence, Table};
//!
//! let mut sequence = Sequence::new(2, 1000, Vec::new());
//! let mut event = EventBytes::default();
//! event.start(EventType::Instant, 1).name(sequence.intern(Table::Name, "checkpoint"));
//! sequence.event(1500, &event);
//! assert_eq!(sequence.blocks().count(), 1);
//! ```

mod event;
mod sequence;

/// Generated from `perfetto.proto`.
pub mod schema {
    include!(concat!(env!("OUT_DIR"), "/perfetto.rs"));
}

pub use event::{ArgValue, EventBytes};
pub use schema::track_event::Type as EventType;
pub use sequence::{Sequence, Table, opening, put_compressed};
