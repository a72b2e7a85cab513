//! Chunks to and from `.cuflow.zst`: a `.cuflow` file in zstd frames that can be read one by one.
//!
//! `docs/format.md` gives the layout.
//!
//! ```
//! use cuflow_archive::{Archive, Source};
//! use cuflow_format::{Encoder, Interval, Kernel, SourceId, Store, TraceFile, Writer};
//!
//! let folder = tempfile::tempdir()?;
//! let (plain, packed) = (folder.path().join("example.cuflow"), folder.path().join("example.cuflow.zst"));
//! let mut writer = Writer::new(std::fs::File::create(&plain)?)?;
//! let mut process = Encoder::new(SourceId(1));
//! process.push(Kernel { time: Interval::new(100, 250), ..Kernel::default() });
//! process.write_all(&mut writer)?;
//! writer.finish()?;
//!
//! let recording = TraceFile::open(&plain)?;
//! let sources = [Source { name: "example.cuflow".into(), store: &recording }];
//! cuflow_archive::write(&sources, &[], &mut std::fs::File::create(&packed)?, &|_| {})?;
//!
//! let archive = Archive::open(&packed)?;
//! assert_eq!(archive.read_all::<Kernel>()?[0].rows[0].time.duration(), 150);
//! assert_eq!(archive.holds(&sources, &|_| {}), Ok(()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod content;
mod frames;
mod plan;
mod reader;
mod scan;
mod seek_table;
mod verify;
mod writer;

pub use plan::Source;
pub use reader::{Archive, is_archive};
pub use writer::{Written, write};
