//! From paths to a timeline. Content decides what a file is.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use cuflow_archive::Archive;
use cuflow_convert::JSON_SIGNATURE;
use cuflow_format::folder::is_snapshot_folder;
use cuflow_format::{Store, TraceFile};
use cuflow_timeline::{Input, Timeline};
use flate2::read::GzDecoder;
use indicatif::ProgressBar;
use rayon::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::terminal;

const LOOKS: usize = 4;

pub struct Opened {
    pub timeline: Timeline,
    /// Files in a folder that look like traces and gave nothing, each as its name and the cause.
    pub unreadable: Vec<String>,
    /// Of every input, readable or not.
    pub paths: Vec<PathBuf>,
    /// Of each of the timeline's inputs, from before it was read.
    pub found_as: Vec<Option<fs::Metadata>>,
}

struct Candidate {
    path: PathBuf,
    metadata: Option<fs::Metadata>,
    /// The place of the argument that it is, or was found under.
    argument: usize,
    is_in_folder: bool,
}

impl Candidate {
    fn bytes(&self) -> u64 {
        self.metadata.as_ref().map_or(0, fs::Metadata::len)
    }

    fn key(&self) -> (usize, PathBuf) {
        (self.argument, self.path.clone())
    }
}

/// Why a file gives no events.
struct Refusal {
    error: anyhow::Error,
    /// It is something else, rather than a bad trace.
    is_other: bool,
}

/// A file that is named must be a trace. A folder must hold one, and may hold anything else.
pub fn open(paths: &[PathBuf]) -> Result<Opened> {
    // Every input stays open. If the limit cannot be raised, the file that exceeds it is reported.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let mut outcomes = BTreeMap::new();
    // A running job closes, compresses and drops files meanwhile. Each look finds what the one before missed.
    for look in 0..LOOKS {
        let mut candidates = find(paths)?;
        candidates.retain(|file| !outcomes.contains_key(&file.key()) && (look == 0 || is_named_as_ours(&file.path)));
        if candidates.is_empty() {
            break;
        }
        let progress = terminal::progress("Reading", candidates.iter().map(Candidate::bytes).sum());
        let read: Vec<_> = candidates.par_iter().with_max_len(1).map(|file| read(file, &progress)).collect();
        for (file, outcome) in candidates.into_iter().zip(read) {
            let has_gone = outcome.is_err() && file.is_in_folder && file.path.symlink_metadata().is_err();
            outcomes.extend((!has_gone).then(|| (file.key(), (file, outcome))));
        }
    }

    let (mut inputs, mut unreadable, mut has_exports) = (Vec::new(), Vec::new(), false);
    let (mut missed, mut found_as) = (Vec::new(), Vec::new());
    for (Candidate { path, is_in_folder, metadata, .. }, outcome) in outcomes.into_values() {
        match outcome {
            Ok(None) => has_exports = true,
            Ok(Some(store)) => {
                inputs.push(Input { path, store });
                found_as.push(metadata);
            }
            Err(refusal) if !is_in_folder => return Err(refusal.error),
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
    Ok(Opened { timeline: Timeline::new(inputs), unreadable, paths, found_as })
}

/// Whether the user would expect a file in a folder to be read.
fn is_missed(path: &Path, refusal: &Refusal) -> bool {
    let is_unexported = ends_with(path, ".nsys-rep") && !path.with_extension("sqlite").exists();
    let is_foreign = [".json", ".json.gz", ".sqlite"].into_iter().any(|ending| ends_with(path, ending));
    is_named_as_ours(path) || is_unexported || (is_foreign && !refusal.is_other)
}

fn is_named_as_ours(path: &Path) -> bool {
    ends_with(path, ".cuflow") || ends_with(path, ".cuflow.zst")
}

fn ends_with(path: &Path, ending: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes())
}

fn find(paths: &[PathBuf]) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for (place, path) in paths.iter().enumerate() {
        let metadata = fs::metadata(path).with_context(|| path.display().to_string())?;
        if metadata.is_dir() {
            search(path, place, &mut found)?;
        } else if metadata.is_file() {
            found.push(Candidate {
                path: path.clone(),
                metadata: Some(metadata),
                argument: place,
                is_in_folder: false,
            });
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
            if !is_snapshot_folder(&path) {
                search(&path, place, found)?;
            }
        } else if fs::metadata(&path).ok().is_none_or(|metadata| metadata.is_file()) {
            let metadata = fs::metadata(&path).ok();
            found.push(Candidate { path, metadata, argument: place, is_in_folder: true });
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
    if candidate.is_in_folder && is_our_export(path).map_err(unreadable)? {
        return Ok(None);
    }
    if cuflow_format::is_trace(&file).map_err(unreadable)? {
        progress.inc(candidate.bytes());
        return TraceFile::open(path).map(boxed).map_err(|error| bad(error.into()));
    }
    if cuflow_archive::is_archive(&file).map_err(unreadable)? {
        progress.inc(candidate.bytes());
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
