//! The `.cuflow` file: typed events, packed into checksummed column chunks.
//!
//! `docs/format.md` is the specification.
//!
//! ```
//! use cuflow_format::{Encoder, Interval, Kernel, SourceId, Store, TraceFile, Writer};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("example.cuflow");
//!
//! let mut writer = Writer::new(std::fs::File::create(&path)?)?;
//! let mut process = Encoder::new(SourceId(1));
//! let name = process.symbol(b"saxpy");
//! process.push(Kernel { time: Interval::new(100, 250), name, ..Kernel::default() });
//! process.write_all(&mut writer)?;
//! writer.finish()?;
//!
//! let file = TraceFile::open(&path)?;
//! let kernels = file.read_all::<Kernel>()?;
//! assert_eq!(kernels[0].rows[0].time.duration(), 150);
//! assert!(file.health().finished);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod builder;
mod chunk;
mod codec;
mod encoder;
mod error;
mod events;
mod file;
mod values;

pub use batch::{Batch, Columns};
pub use builder::{Builder, MAX_TEXT_BYTES};
pub use chunk::{Chunk, ChunkHeader, Kind, SourceId};
pub use encoder::Encoder;
pub use error::{Damage, Fault, OpenError};
pub use events::*;
pub use file::{Health, Provisional, Sink, Store, Tail, TraceFile, VERSION, Writer, is_trace, superseded};
pub use values::{Arg, Args, Correlation, Interval, Number, Symbol, Text, Value};

/// The parts of a file around its chunks, for a [`Store`] that keeps the same bytes in another way.
pub mod layout {
    pub use crate::chunk::MARK;
    pub use crate::codec::plane_ends;
    pub use crate::file::frame::{HEADER_BYTES, SIGNATURE, TRAILER_BYTES, parse_trailer};
    pub use crate::file::index::read as read_index;
    pub use crate::file::{is_continued_by, tables_without_a_copy};

    pub const MAX_CHUNK_BYTES: usize = crate::ChunkHeader::SIZE + crate::chunk::MAX_PAYLOAD_BYTES as usize;
}
