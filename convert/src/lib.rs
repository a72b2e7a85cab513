//! Writes a timeline as a Perfetto or Chrome trace, or as Parquet tables.
//!
//! Slabs are loaded in parallel, laid out on tracks one after another, encoded in parallel and written in order.
//! The four steps overlap, memory does not grow with the trace, and the bytes do not depend on the thread count.
//!
//! ```
//! use cuflow_convert::{Conversion, Format};
//! use cuflow_timeline::Timeline;
//!
//! let timeline = Timeline::new(Vec::new());
//! let view = timeline.everything();
//! let mut json = Vec::new();
//! Conversion::new(&view, &|_| {}).write(Format::Json, &mut json, &|_| {})?;
//! assert!(String::from_utf8(json)?.contains("traceEvents"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod chrome;
mod fields;
mod layout;
mod listing;
mod memory;
mod parquet;
mod perfetto;
mod pipeline;
mod spare;

pub use listing::{Listed, Listing};
pub use parquet::{Tables, TablesWritten};
pub use pipeline::{Conversion, Written};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Perfetto's protobuf, compressed.
    Perfetto,
    /// Chrome's trace event format.
    Json,
    GzippedJson,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Perfetto, Self::Json, Self::GzippedJson];

    /// With its dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Perfetto => ".pftrace",
            Self::Json => ".json",
            Self::GzippedJson => ".json.gz",
        }
    }
}

/// How every JSON export begins, which tells it from other tools' traces.
pub const JSON_SIGNATURE: &str = "{\"exporter\": \"cuflow\"";
