//! Reads a folder while its processes rotate their recordings.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::segments::first_segment;
use crate::live::{is_live, recording_name};
use crate::recording::across_rotation;
use cuflow_format::Store;

/// The recording that a hidden file belongs to, if its process is running. A listing during rotation misses it.
pub fn live_recording(hidden: &Path) -> Option<PathBuf> {
    let path = hidden.with_file_name(recording_name(hidden.file_name()?.to_str()?)?);
    (is_live(&path) && across_rotation(&path, Path::metadata).is_ok()).then_some(path)
}

/// Which segment each running process was writing when it was read.
///
/// Segments that a process has closed since then must be left out. They would replace what was read from its hidden
/// file, but lack the ranges that are still open.
#[derive(Default)]
pub struct LiveSegments(HashMap<PathBuf, u64>);

impl LiveSegments {
    pub fn add(&mut self, path: &Path, store: &dyn Store) {
        let segment = store.health().live.then(|| first_segment(path, store)).flatten();
        self.0.extend(segment.as_deref().and_then(split_number));
    }

    pub fn was_closed_since(&self, segment: &Path) -> bool {
        split_number(segment).is_some_and(|(series, number)| self.0.get(&series).is_some_and(|&live| number >= live))
    }
}

fn split_number(segment: &Path) -> Option<(PathBuf, u64)> {
    let name = segment.file_name().and_then(OsStr::to_str)?;
    let (series, number) = name.trim_end_matches(".zst").strip_suffix(".cuflow")?.rsplit_once('-')?;
    Some((segment.with_file_name(series), number.parse().ok()?))
}
