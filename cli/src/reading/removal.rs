//! Which inputs `archive --remove` may delete. In doubt, a file stays.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use cuflow_format::{Batch, ChunkHeader, Damage, Event, Note, NoteKind, Process, Store};
use cuflow_job::live::{is_live, salvage, slots_path};
use cuflow_timeline::Input;
use indicatif::HumanBytes;

use super::output::HiddenFolder;
use crate::terminal::{self, counted};

const CHANGED: &str = "it changed while it was being archived";

/// An input, and how its file was before it was archived.
pub struct Candidate<'a> {
    input: &'a Input,
    stamp: Option<Stamp>,
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    bytes: u64,
    modified: (i64, i64),
}

impl Stamp {
    fn of(file: &fs::Metadata) -> Self {
        Self { inode: file.ino(), bytes: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

/// Call it once the archive has been read back. `damage` is what archiving found in each.
pub fn remove(candidates: &[Candidate], damage: &[Vec<Damage>]) -> Result<()> {
    let (mut removed, mut bytes, mut failed) = (0, 0, 0);
    for (candidate, damage) in candidates.iter().zip(damage) {
        let path = &candidate.input.path;
        match candidate.remove(damage) {
            Ok(None) => (removed, bytes) = (removed + 1, bytes + candidate.stamp.map_or(0, |stamp| stamp.bytes)),
            Ok(Some(reason)) => terminal::warn(format_args!("kept {}: {reason}", path.display())),
            // It was named twice.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                terminal::warn(format_args!("cannot remove {}: {error}", path.display()));
                failed += 1;
            }
        }
    }
    terminal::say(format_args!("Removed {}, {}", counted(removed, "file", "files"), HumanBytes(bytes)));
    ensure!(failed == 0, "the archive is whole, but {} could not be removed", counted(failed, "input", "inputs"));
    Ok(())
}

impl<'a> Candidate<'a> {
    pub fn new(input: &'a Input, found_as: Option<&fs::Metadata>) -> Self {
        Self { input, stamp: found_as.map(Stamp::of) }
    }

    /// Removes the file, or returns the reason why it stays.
    fn remove(&self, damage: &[Damage]) -> io::Result<Option<&'static str>> {
        let (path, store) = (&self.input.path, &*self.input.store);
        if self.stamp.is_none() && !path.exists() {
            return Ok(Some("it is not a file of its own"));
        }
        let (file, hidden) = (cuflow_job::across_rotation(path, File::open)?, slots_path(path));
        let is_foreign = !cuflow_format::is_trace(&file)? && !cuflow_archive::is_archive(&file)?;
        let reason = if store.health().live || is_live(path) {
            Some("its process is still running")
        } else if !self.is_unchanged() {
            Some(CHANGED)
        } else if !damage.is_empty() {
            Some("it is damaged, so it may hold more than could be read")
        } else if is_foreign && is_imported_in_part(store) {
            Some("it holds more than cuflow imports")
        } else if is_foreign && ["-journal", "-wal"].iter().any(|ending| has_companion(path, ending)) {
            Some("it has a journal beside it, so it may still be open for writing")
        } else if !store.health().finished && !has_ended(path, store)? {
            Some("it is unfinished, and cuflow cannot tell from here that nothing is still writing it")
        } else {
            None
        };
        if reason.is_some() {
            return Ok(reason);
        }
        if !self.remove_unless_replaced()? {
            return Ok(Some(CHANGED));
        }
        if hidden.try_exists()? {
            fs::remove_file(hidden)?;
        }
        Ok(None)
    }

    fn is_unchanged(&self) -> bool {
        self.stamp.is_some() && self.stamp == fs::metadata(&self.input.path).ok().as_ref().map(Stamp::of)
    }

    /// An archive may be another command's output, which is replaced only under its lock.
    fn remove_unless_replaced(&self) -> io::Result<bool> {
        let path = &self.input.path;
        if path.extension().is_none_or(|ending| ending != "zst") {
            return fs::remove_file(path).map(|()| true);
        }
        let hidden = HiddenFolder::beside(path)?;
        let token = hidden.path().join("token");
        File::create_new(&token)?;
        hidden
            .with_lock(&token, |_| if self.is_unchanged() { fs::remove_file(path).map(|()| true) } else { Ok(false) })?
    }
}

/// Whether the process of an unfinished recording is known to be dead, having left no more than `store`.
fn has_ended(path: &Path, store: &dyn Store) -> io::Result<bool> {
    let hidden = slots_path(path);
    if !hidden.try_exists()? {
        return Ok(!store.health().tail_missing);
    }
    // A free lock proves nothing across hosts. This takes the hidden file away only if the death is certain.
    salvage(path)?;
    Ok(!hidden.try_exists()? && cuflow_job::open_recording(path).is_ok_and(|saved| contents(&saved) == contents(store)))
}

fn contents(store: &dyn Store) -> HashSet<&ChunkHeader> {
    store.headers().iter().collect()
}

fn is_imported_in_part(store: &dyn Store) -> bool {
    let has_more = |batch: Batch<Process>| {
        batch.rows.iter().any(|row| cuflow_import::has_more_than_events(batch.text(row.producer)))
    };
    let mut processes = store.headers().iter().enumerate().filter(|(_, header)| header.kind == Process::KIND);
    if processes.any(|(index, _)| store.batch(index).is_ok_and(has_more)) {
        return true;
    }
    let is_loss = |note: &Note| matches!(note.kind, NoteKind::Skipped | NoteKind::Incomplete);
    let mut notes = store.headers().iter().enumerate().filter(|(_, header)| header.kind == Note::KIND);
    notes.any(|(index, _)| store.batch::<Note>(index).ok().is_none_or(|batch| batch.rows.iter().any(is_loss)))
}

fn has_companion(path: &Path, ending: &str) -> bool {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    Path::new(&name).exists()
}
