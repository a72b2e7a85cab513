//! The names of recordings and their closed segments, and dropping the oldest.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::live::{is_live, salvage, slots_path};
use crate::{Event, Segment, SourceId, Store, TraceFile};

/// A file of the folder that is named as a recording or its archive.
#[derive(Clone, Debug)]
pub struct Recording {
    pub path: PathBuf,
    pub bytes: u64,
    pub modified: SystemTime,
    /// Its process has moved on from it.
    pub is_segment: bool,
    pub is_archive: bool,
}

/// `NAME.cuflow` becomes `NAME.9f3a1c2e-000007.cuflow`. The source tells apart two runs with one host and pid.
pub fn segment_path(recording: &Path, source: SourceId, number: u64) -> PathBuf {
    recording.with_extension(format!("{:08x}-{number:06}.cuflow", source.0 as u32))
}

fn is_segment(stem: &str) -> bool {
    let mark = stem.rsplit_once('.').and_then(|(_, mark)| mark.split_once('-'));
    let is_made_of = |text: &str, radix| text.chars().all(|digit| digit.is_digit(radix));
    mark.is_some_and(|(run, number)| {
        run.len() == 8 && is_made_of(run, 16) && number.len() >= 6 && is_made_of(number, 10)
    })
}

/// Oldest first.
pub fn recordings(folder: &Path) -> io::Result<Vec<Recording>> {
    let describe = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok().filter(|name| !name.starts_with('.'))?;
        let stem = name.strip_suffix(".zst").unwrap_or(&name).strip_suffix(".cuflow")?;
        // It may have been compressed or dropped since it was listed.
        let file = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        let (is_segment, is_archive) = (is_segment(stem), name.ends_with(".zst"));
        Some(Recording {
            path: entry.path(),
            bytes: file.len(),
            modified: file.modified().ok()?,
            is_segment,
            is_archive,
        })
    };
    let mut all: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(describe).collect();
    all.sort_by(|a, b| (a.modified, &a.path).cmp(&(b.modified, &b.path)));
    Ok(all)
}

/// Salvages the recordings of processes that died while rotating, and numbers them like their other segments.
pub fn close_dead(folder: &Path) -> io::Result<()> {
    let is_left_open = |file: &Recording| !file.is_segment && slots_path(&file.path).exists() && !is_live(&file.path);
    for Recording { path, modified, .. } in recordings(folder)?.into_iter().filter(is_left_open) {
        let Ok(trace) = TraceFile::open(&path) else { continue };
        let Some(place) = trace.headers().iter().position(|header| header.kind == Segment::KIND) else { continue };
        let Some(number) = trace.decode::<Segment>(place).ok().and_then(|it| Some(it.rows.first()?.number)) else {
            continue;
        };
        // It may be another user's, or another rank may be doing the same.
        if salvage(&path).is_ok() && !slots_path(&path).exists() {
            _ = fs::File::open(&path).and_then(|file| file.set_modified(modified));
            fs::rename(&path, segment_path(&path, trace.headers()[place].source, number)).or_else(unless_gone)?;
        }
    }
    Ok(())
}

/// Deletes the oldest segments, of any process, until they fit in `keep` bytes beside the recordings that are still
/// open, each grown to `segment_bytes`. The newest segment stays, so this is false if they do not fit.
/// Nothing else is deleted, but automatic snapshots beyond half of `keep`.
pub fn prune(folder: &Path, keep: u64, segment_bytes: u64) -> io::Result<bool> {
    let (segments, others): (Vec<_>, Vec<_>) = recordings(folder)?.into_iter().partition(|file| file.is_segment);
    let room = |file: &Recording| match fs::metadata(slots_path(&file.path)) {
        Ok(_) if is_live(&file.path) => file.bytes.max(segment_bytes),
        Ok(_) => file.bytes,
        Err(_) => 0,
    };
    let mut total = segments.iter().map(|file| file.bytes).chain(others.iter().map(room)).sum::<u64>();
    total += super::Snapshots::of(folder).prune(keep / 2)?;
    for file in &segments[..segments.len().saturating_sub(1)] {
        if total <= keep {
            break;
        }
        // Other ranks are doing the same.
        fs::remove_file(&file.path).or_else(unless_gone)?;
        total -= file.bytes;
    }
    Ok(total <= keep)
}

pub(super) fn unless_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_oldest_segments_are_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let names = [
            "ended.cuflow",
            "job.2026-12.cuflow.zst",
            "notes.txt",
            "a-7.0000002a-000001.cuflow.zst",
            "b-8.0000002b-000001.cuflow",
            "a-7.0000002a-000002.cuflow",
            "a-7.cuflow",
            ".a-7.cuflow.slots",
        ];
        for (age, name) in (0..).zip(names) {
            let file = fs::File::create(folder.path().join(name)).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age)).unwrap();
        }
        assert_eq!(segment_path(Path::new("a-7.cuflow"), SourceId(42), 2), Path::new(names[5]));
        let gone = || names.into_iter().filter(|name| !folder.path().join(name).exists()).collect::<Vec<_>>();

        let running = fs::File::open(folder.path().join(names[7])).unwrap();
        assert!(prune(folder.path(), 400, 250).unwrap());
        assert!(gone().is_empty());
        running.lock().unwrap();
        assert!(prune(folder.path(), 450, 250).unwrap());
        assert_eq!(gone(), names[3..4]);
        assert!(!prune(folder.path(), 0, 0).unwrap());
        assert_eq!(gone(), names[3..5]);
    }
}
