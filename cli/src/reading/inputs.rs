//! From paths to a timeline. Content decides what a file is.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use cuflow_archive::Archive;
use cuflow_convert::JSON_SIGNATURE;
use cuflow_format::{Store, TraceFile};
use cuflow_timeline::{Input, Timeline};
use flate2::read::GzDecoder;
use indicatif::ProgressBar;
use rayon::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::terminal;

pub struct Opened {
    pub timeline: Timeline,
    /// Files in a folder that look like traces and gave nothing, each as its name and the cause.
    pub unreadable: Vec<String>,
    /// Of every input, readable or not.
    pub paths: Vec<PathBuf>,
}

struct Candidate {
    path: PathBuf,
    bytes: u64,
    /// The argument that it was found under, unless it was named itself.
    folder: Option<usize>,
}

/// Why a file gives no events.
struct Refusal {
    error: anyhow::Error,
    /// It is something else, rather than a bad trace.
    is_other: bool,
}

/// A file that is named must be a trace. A folder must hold one, and may hold anything else.
pub fn open(paths: &[PathBuf]) -> Result<Opened> {
    let candidates = find(paths)?;
    // Every input stays open. If the limit cannot be raised, the file that exceeds it is reported.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let progress = terminal::progress("Reading", candidates.iter().map(|file| file.bytes).sum());
    let outcomes: Vec<_> = candidates.par_iter().with_max_len(1).map(|file| read(file, &progress)).collect();
    drop(progress);

    let (mut inputs, mut unreadable, mut has_exports) = (Vec::new(), Vec::new(), false);
    let mut missed = Vec::new();
    for (Candidate { path, folder, .. }, outcome) in candidates.into_iter().zip(outcomes) {
        match outcome {
            Ok(None) => has_exports = true,
            Ok(Some(store)) => inputs.push(Input { path, store }),
            Err(refusal) if folder.is_none() => return Err(refusal.error),
            Err(refusal) if is_missed(&path, &refusal) => {
                unreadable.push(format!("{:#}", refusal.error));
                missed.push(path);
            }
            Err(_) => {}
        }
    }
    let is_barren = |folder: &&PathBuf| folder.is_dir() && !inputs.iter().any(|input| input.path.starts_with(folder));
    if let Some(folder) = paths.iter().find(is_barren) {
        let causes: String = unreadable.iter().map(|cause| format!("\n{cause}")).collect();
        let hint = if has_exports { "; cuflow's own exports are read only if you name them" } else { "" };
        bail!("{}: no trace in this folder{hint}{causes}", folder.display());
    }
    let paths = inputs.iter().map(|input| input.path.clone()).chain(missed).collect();
    Ok(Opened { timeline: Timeline::new(inputs), unreadable, paths })
}

/// Whether the user would expect a file in a folder to be read. Only here does a name count.
fn is_missed(path: &Path, refusal: &Refusal) -> bool {
    let is_named = |ending: &str| path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes());
    let is_unexported = is_named(".nsys-rep") && !path.with_extension("sqlite").exists();
    let is_foreign = [".json", ".json.gz", ".sqlite"].into_iter().any(is_named);
    is_named(".cuflow") || is_named(".cuflow.zst") || is_unexported || (is_foreign && !refusal.is_other)
}

fn find(paths: &[PathBuf]) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for (place, path) in paths.iter().enumerate() {
        let metadata = fs::metadata(path).with_context(|| path.display().to_string())?;
        if metadata.is_dir() {
            search(path, place, &mut found)?;
        } else if metadata.is_file() {
            found.push(Candidate { path: path.clone(), bytes: metadata.len(), folder: None });
        } else {
            bail!("{}: not a file or a folder; save it to a file first", path.display());
        }
    }
    Ok(found)
}

/// Follows links to files, but not to folders, which may lead in a circle.
fn search(folder: &Path, place: usize, found: &mut Vec<Candidate>) -> Result<()> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.with_context(|| folder.display().to_string())?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            search(&path, place, found)?;
        } else if fs::metadata(&path).ok().is_none_or(|metadata| metadata.is_file()) {
            let bytes = fs::metadata(&path).map_or(0, |metadata| metadata.size());
            found.push(Candidate { path, bytes, folder: Some(place) });
        }
    }
    Ok(())
}

/// None for an earlier export in a folder, which would double every event.
fn read(candidate: &Candidate, progress: &ProgressBar) -> Result<Option<Box<dyn Store>>, Refusal> {
    let path = &candidate.path;
    let bad = |error| Refusal { error, is_other: false };
    let unreadable = |error: io::Error| bad(anyhow!("{}: {error}", path.display()));
    let file = File::open(path).map_err(unreadable)?;
    if candidate.folder.is_some() && is_our_export(path).map_err(unreadable)? {
        return Ok(None);
    }
    if cuflow_format::is_trace(&file).map_err(unreadable)? {
        progress.inc(candidate.bytes);
        return TraceFile::from_file(file, path).map(boxed).map_err(|error| bad(error.into()));
    }
    if cuflow_archive::is_archive(&file).map_err(unreadable)? {
        progress.inc(candidate.bytes);
        return Archive::from_file(file, path).map(boxed).map_err(|error| bad(error.into()));
    }
    let mut reported = 0;
    let report = |done: u64, _| progress.inc(done.saturating_sub(std::mem::replace(&mut reported, done)));
    let imported = cuflow_import::import(path, report);
    imported.map(boxed).map_err(|error| Refusal { is_other: error.is_not_a_trace(), error: error.into() })
}

fn boxed(store: impl Store + 'static) -> Option<Box<dyn Store>> {
    Some(Box::new(store))
}

fn is_our_export(path: &Path) -> io::Result<bool> {
    fn is_signed(mut content: impl Read) -> bool {
        let mut start = [0; JSON_SIGNATURE.len()];
        content.read_exact(&mut start).is_ok() && start == JSON_SIGNATURE.as_bytes()
    }
    Ok(is_signed(File::open(path)?) || is_signed(GzDecoder::new(File::open(path)?)))
}
