//! The path from an application thread to a chunk, and the same path walked again after a crash.
//!
//! Threads append [`Slot`]s to blocks of their own, in a [`Pool`] that is mapped from a hidden file
//! beside the recording. A [`Packer`] turns slots into events. Each time those are written, a
//! checkpoint in the hidden file says how far it got, so a reader can take over from there.

mod attributes;
mod block;
mod captured;
mod checkpoint;
mod collective;
mod correlation;
mod cursor;
mod geometry;
mod hidden;
mod liveness;
mod mpi;
mod open;
mod packer;
mod pool;
mod recover;
mod row;
mod samples;
mod slot;
mod ticks;

pub use attributes::Attributes;
pub use collective::NcclCall;
pub use cursor::Cursor;
pub(crate) use hidden::recording_name;
pub use hidden::{ControlReply, Owner, boot_clock, slots_path};
pub use liveness::{is_live, read_reply};
pub use mpi::{MpiCall, Partners};
pub use packer::{Packer, Pass};
pub use pool::Pool;
pub use recover::salvage;
pub(crate) use recover::{read_tail, remove_orphan, salvage_and};
pub use row::RowWords;
pub use samples::{LIVE_FRAME_BYTES, SampleWriter, SampledFile, SampledFrame};
pub use slot::{EXTERNAL_KINDS, MAX_DEPTH, MAX_DOMAIN, Slot, Tag, Word};
pub use ticks::TickRate;

pub use crate::mapped::reserve_and_map;
