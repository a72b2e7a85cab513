//! The folder of snapshots inside a job's folder, and the ones that the job's processes take by themselves.
//!
//! A traced process compresses nothing, so its snapshot is a folder: links to the segments that are closed, and the
//! recent chunks of the other recordings. Whoever compresses segments then packs it into one archive.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::segments::{Recording, ignore_not_found, recordings, unclosed};
use super::{LiveSegments, RecentChunks};
use crate::live::is_live;

const FOLDER: &str = "snapshots";
/// Marks the folder as ours. Its modification time is that of the latest automatic snapshot.
const MARKER: &str = ".cuflow-snapshots";
/// Where a snapshot is put together. Making it also keeps other ranks, which saw the same stall, from taking one.
const DRAFT: &str = ".draft";
const AUTOMATIC: &str = "auto-";
/// A draft this old was left by a process that died.
const ABANDONED_AGE: Duration = Duration::from_secs(300);
/// A file's time may be stamped by another host's clock.
const FILE_TIME_SLACK: Duration = Duration::from_secs(1);

/// Readers skip such a folder unless it is named, since its events are copies of the job's, or were dropped from it.
pub fn is_snapshot_folder(folder: &Path) -> bool {
    folder.join(MARKER).exists()
}

pub struct Snapshots {
    job: PathBuf,
    folder: PathBuf,
}

impl Snapshots {
    pub fn of(job: &Path) -> Self {
        Self { job: job.into(), folder: job.join(FOLDER) }
    }

    /// Makes the folder if need be.
    pub fn prepare(&self) -> io::Result<&Path> {
        if !is_snapshot_folder(&self.folder) {
            fs::create_dir(&self.folder).or_else(|error| if self.folder.is_dir() { Ok(()) } else { Err(error) })?;
            File::options().append(true).create(true).open(self.folder.join(MARKER))?;
        }
        Ok(&self.folder)
    }

    /// Removes the draft of a process that died while it took a snapshot. Returns the folder, if there is one.
    pub fn remove_abandoned(&self) -> Option<&Path> {
        let folder = Some(&*self.folder).filter(|folder| is_snapshot_folder(folder))?;
        if age(&folder.join(DRAFT)).is_some_and(|age| age > ABANDONED_AGE) {
            _ = fs::remove_dir_all(folder.join(DRAFT));
        }
        Some(folder)
    }

    /// Folders and archives, oldest first.
    pub fn automatic(&self) -> Vec<PathBuf> {
        let entries = is_snapshot_folder(&self.folder).then(|| fs::read_dir(&self.folder).ok()).flatten();
        let is_automatic = |entry: &fs::DirEntry| {
            // Only the exact pattern counts, so that a user's file that is named after a snapshot is never deleted.
            let name = entry.file_name().to_string_lossy().replace(|letter: char| letter.is_ascii_digit(), "0");
            name.strip_suffix(".cuflow.zst").unwrap_or(&name).strip_prefix(AUTOMATIC) == Some("00000000T000000.000Z")
        };
        let mut all: Vec<_> =
            entries.into_iter().flatten().flatten().filter(is_automatic).map(|it| it.path()).collect();
        all.sort();
        all
    }

    /// Saves what every process has recorded since a time on the wall clock, under a name that ends in `stamp`.
    /// None if a process of the job has taken one within `cooldown`, or is taking one.
    pub fn take(&self, stamp: &str, since: i64, cooldown: Duration) -> io::Result<Option<PathBuf>> {
        let (draft, marker) = (self.prepare()?.join(DRAFT), self.folder.join(MARKER));
        self.remove_abandoned();
        match fs::create_dir(&draft) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            made => made?,
        }
        let fill = || {
            if fs::metadata(&marker)?.len() > 0 && age(&marker).is_some_and(|age| age < cooldown) {
                return Ok(None);
            }
            fs::write(&marker, stamp)?;
            self.copy_recent(&draft, since)?;
            let path = self.folder.join(format!("{AUTOMATIC}{stamp}"));
            fs::rename(&draft, &path).map(|()| Some(path))
        };
        let taken = fill();
        if !matches!(taken, Ok(Some(_))) {
            _ = fs::remove_dir_all(&draft);
        }
        taken
    }

    fn copy_recent(&self, draft: &Path, since: i64) -> io::Result<()> {
        let inside = |path: &Path| draft.join(path.file_name().unwrap_or_default());
        // Open recordings come first, so that a segment that is closed meanwhile is in the later listing.
        let listed = recordings(&self.job)?.into_iter().filter(|file| !file.is_segment && !file.is_archive);
        let running = unclosed(&self.job, "")?.into_iter().filter(|path| is_live(path));
        let mut live = LiveSegments::default();
        for path in BTreeSet::from_iter(listed.map(|file| file.path).chain(running)) {
            let Ok(trace) = crate::open_recording(&path) else { continue };
            live.add(&path, &trace);
            if let Some(recent) = RecentChunks::new(&trace, since) {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                recent.write(&name, BufWriter::new(create_like(&path, &inside(&path))?))?;
            }
        }
        let oldest: SystemTime = UNIX_EPOCH + Duration::from_nanos(since.max(0) as u64).saturating_sub(FILE_TIME_SLACK);
        let is_recent =
            |file: &&Recording| file.is_segment && file.modified >= oldest && !live.was_closed_since(&file.path);
        let copy = |path: &Path| io::copy(&mut File::open(path)?, &mut create_like(path, &inside(path))?).map(drop);
        let keep = |path: &Path| fs::hard_link(path, inside(path)).or_else(|_| copy(path));
        for file in recordings(&self.job)?.iter().filter(is_recent) {
            keep(&file.path).or_else(ignore_not_found)?;
            if !inside(&file.path).exists() {
                keep(&file.path.with_added_extension("zst")).or_else(ignore_not_found)?;
            }
        }
        Ok(())
    }

    /// Deletes the oldest automatic ones beyond `keep` bytes, but never the latest. Returns the bytes that stay.
    pub(super) fn prune(&self, keep: u64) -> io::Result<u64> {
        self.remove_abandoned();
        let bytes_of = |path: &Path| match recordings(path) {
            Ok(files) => files.iter().map(|file| file.bytes).sum(),
            Err(_) => fs::metadata(path).map_or(0, |file| file.len()),
        };
        let (mut seen, mut kept) = (0, 0);
        for (index, path) in self.automatic().iter().rev().enumerate() {
            seen += bytes_of(path);
            match (seen <= keep || index == 0, path.is_dir()) {
                (true, _) => kept = seen,
                (false, true) => fs::remove_dir_all(path).or_else(ignore_not_found)?,
                (false, false) => fs::remove_file(path).or_else(ignore_not_found)?,
            }
        }
        Ok(kept)
    }
}

fn age(path: &Path) -> Option<Duration> {
    Some(fs::metadata(path).ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

/// A new file with the group and permissions of `original`, which may be another user's. Failing that, a private one.
fn create_like(original: &Path, path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    if let Ok(original) = crate::across_rotation(original, fs::metadata)
        && (original.mode() & 0o044 == 0o044 || fchown(&file, None, Some(original.gid())).is_ok())
    {
        _ = file.set_permissions(original.permissions());
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use cuflow_format::{Anchor, Encoder, SourceId, Writer};

    #[test]
    fn a_snapshots_files_are_as_private_as_the_recordings() {
        let job = tempfile::tempdir().unwrap();
        let modes = [0o600, 0o640, 0o644];
        for mode in modes {
            let file = File::create(job.path().join(format!("{mode}.cuflow"))).unwrap();
            file.set_permissions(fs::Permissions::from_mode(mode)).unwrap();
            let (mut writer, mut process) = (Writer::new(file).unwrap(), Encoder::new(SourceId(mode.into())));
            process.push(Anchor { time: 1, wall: 1 });
            process.write_all(&mut writer).unwrap();
            writer.finish().unwrap();
        }
        let taken = Snapshots::of(job.path()).take("now", 0, Duration::ZERO).unwrap().unwrap();
        assert_eq!(modes.map(|mode| taken.join(format!("{mode}.cuflow")).metadata().unwrap().mode() & 0o777), modes);
    }
}
