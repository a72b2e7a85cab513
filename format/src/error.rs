//! What can be wrong with a file, in words a user can act on.

use std::io;
use std::path::PathBuf;

/// Why a file gives no events at all.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{path}: the file is empty")]
    Empty { path: PathBuf },
    #[error("{path}: cut short: it ends after {length} bytes, inside its header")]
    CutInHeader { path: PathBuf, length: u64 },
    #[error("{path}: not a trace: expected the cuflow signature, found \"{}\"", found.escape_ascii())]
    NotATrace { path: PathBuf, found: Vec<u8> },
    #[error(
        "{path}: format version {found} is newer than this cuflow, which reads version {}; upgrade cuflow",
        crate::VERSION
    )]
    Newer { path: PathBuf, found: u32 },
}

/// Why some bytes of a file give no events.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("cut short")]
    CutShort,
    #[error("damaged (checksum mismatch)")]
    Checksum,
    #[error("damaged (not a chunk)")]
    NotAChunk,
    #[error("damaged ({0})")]
    Malformed(&'static str),
    #[error("a column has encoding {0}, which is newer than this cuflow")]
    UnknownEncoding(u8),
    #[error("unreadable ({0})")]
    Io(String),
    /// What was said of a file when it was archived.
    #[error("{0}")]
    Inherited(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutShort,
            _ => Self::Io(error.to_string()),
        }
    }
}

/// A stretch of a file that was skipped. One of no length is the whole file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{fault}{}", if *.length == 0 { String::new() } else { format!(": {} bytes at offset {}", .length, .offset) })]
pub struct Damage {
    pub offset: u64,
    pub length: u64,
    pub fault: Fault,
}
