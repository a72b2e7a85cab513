//! Opens one file as whatever its content says that it is.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::anyhow;
use cuflow_archive::Archive;
use cuflow_format::{OpenError, Store, TraceFile};
use cuflow_import::ImportError;
use indicatif::ProgressBar;

use super::descriptors::{OpenPermit, Reopened, SharedSpool, is_lack_of_resources};
use super::moved::Movable;
use super::search::Candidate;

pub enum OpenedFile {
    Trace(Box<dyn Store>),
    /// An earlier export in a folder, which would double every event.
    Export,
}

/// Why a file gives no events.
pub struct Refusal {
    pub error: anyhow::Error,
    pub kind: RefusalKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RefusalKind {
    /// It is something else, rather than a bad trace.
    NotATrace,
    /// It is malformed or huge, so the parser gave up before it could tell.
    BadJson,
    /// Nothing is known to be wrong with it.
    Resources,
    Unreadable,
}

impl From<OpenError> for Refusal {
    fn from(error: OpenError) -> Self {
        let is_shortage = matches!(&error, OpenError::Io { cause, .. } if is_lack_of_resources(cause));
        Self { kind: if is_shortage { RefusalKind::Resources } else { RefusalKind::Unreadable }, error: error.into() }
    }
}

impl From<ImportError> for Refusal {
    fn from(error: ImportError) -> Self {
        let kind = match () {
            () if error.is_lack_of_room() || error.read_error().is_some_and(is_lack_of_resources) => {
                RefusalKind::Resources
            }
            () if error.is_not_a_trace() => RefusalKind::NotATrace,
            () if error.is_bad_json() => RefusalKind::BadJson,
            () => RefusalKind::Unreadable,
        };
        Self { kind, error: error.into() }
    }
}

#[derive(Default)]
pub struct Opener {
    spool: SharedSpool,
    held: Mutex<Vec<OpenPermit>>,
}

impl Opener {
    pub fn open(&self, candidate: &Candidate, progress: &ProgressBar) -> Result<OpenedFile, Refusal> {
        let path = &candidate.path;
        let failed = |cause| OpenError::Io { path: path.clone(), cause };
        let file = cuflow_job::across_rotation(candidate.file(), File::open).map_err(failed)?;
        if cuflow_format::is_trace(&file).map_err(failed)? {
            progress.inc(candidate.bytes());
            drop(file);
            let trace = cuflow_job::open_recording(candidate.file())?;
            return match candidate.copy {
                Some(_) => self.keep_temporary(trace, path),
                None => self.keep(trace, |trace| Ok(Movable::new(trace, path, candidate.metadata.as_ref()))),
            };
        }
        if cuflow_archive::is_archive(&file).map_err(failed)? {
            progress.inc(candidate.bytes());
            let archive = Archive::from_file(file, path)?;
            return match &candidate.copy {
                Some(copy) => self.keep(archive, |archive| {
                    let spooled = File::open(copy).and_then(|file| self.spool.append(&file));
                    Ok(archive.read_through(spooled.map_err(|error| no_room(path, &error))?))
                }),
                None => self.keep(archive, |archive| Ok(archive.read_through(Reopened(path.clone())))),
            };
        }
        if candidate.is_in_folder && is_our_export(&file) {
            return Ok(OpenedFile::Export);
        }
        drop(file);
        let mut reported = 0;
        let report = |done: u64, _| progress.inc(done.saturating_sub(std::mem::replace(&mut reported, done)));
        self.keep_temporary(cuflow_import::import_as(path, candidate.file(), report)?, path)
    }

    /// [`Self::keep`], for a file that cannot be opened again.
    fn keep_temporary(&self, trace: TraceFile, path: &Path) -> Result<OpenedFile, Refusal> {
        self.keep(trace, |trace| {
            let spooled = trace.sole_file().ok_or(io::ErrorKind::NotFound.into()).and_then(|it| self.spool.append(it));
            spooled.map(|spooled| trace.read_through(spooled)).map_err(|error| no_room(path, &error))
        })
    }

    /// Keeps the store open if there is a descriptor to spare. Otherwise `close` gives it another way to be read.
    fn keep<S: Store + 'static, C: Store + 'static>(
        &self,
        store: S,
        close: impl FnOnce(S) -> Result<C, Refusal>,
    ) -> Result<OpenedFile, Refusal> {
        let Some(held) = OpenPermit::acquire() else { return Ok(OpenedFile::Trace(Box::new(close(store)?))) };
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push(held);
        Ok(OpenedFile::Trace(Box::new(store)))
    }

    pub fn into_held(self) -> Vec<OpenPermit> {
        self.held.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

fn no_room(path: &Path, error: &io::Error) -> Refusal {
    let error =
        anyhow!("{}: cannot write a temporary file in {}: {error}", path.display(), std::env::temp_dir().display());
    Refusal { error, kind: RefusalKind::Resources }
}

fn is_our_export(file: &File) -> bool {
    let mut head = Vec::new();
    cuflow_import::packing::content(file).and_then(|(content, _)| content.take(64 << 10).read_to_end(&mut head)).ok();
    cuflow_convert::is_export(&head)
}
