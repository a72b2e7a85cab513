//! Opens a recording together with its hidden file.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cuflow_format::{OpenError, Store, TraceFile};

use crate::live::{is_live, read_tail};

const ROTATION_RETRIES: usize = 200;
const ROTATION_PAUSE: std::time::Duration = std::time::Duration::from_millis(5);

/// Opens a recording. If its process is running or was killed, this also reads the events still in the hidden file.
pub fn open_recording(path: &Path) -> Result<TraceFile, OpenError> {
    let failed = |cause| OpenError::Io { path: path.into(), cause };
    let attempt = || {
        let file = File::open(path).map_err(failed)?;
        let inode = file.metadata().map_err(failed)?.ino();
        let tail = read_tail(path);
        // If the recording has been rotated meanwhile, the hidden file now belongs to the next segment.
        let is_current = path.metadata().is_ok_and(|now| now.ino() == inode);
        TraceFile::with_tail(file, path, tail.filter(|_| is_current))
    };
    let is_settled = |opened: &Result<TraceFile, _>| opened.as_ref().is_ok_and(|trace| trace.health().live);
    during_rotation(path, attempt, is_settled)
}

/// Calls `access`, such as `File::open`, on a path that may be a recording. One that is being rotated has no name for a
/// moment, so this waits for that to end.
pub fn across_rotation<'a, T>(path: &'a Path, access: impl Fn(&'a Path) -> io::Result<T>) -> io::Result<T> {
    let is_found = |outcome: &io::Result<T>| !outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
    during_rotation(path, || access(path), is_found)
}

/// Repeats `attempt` until its result `is_settled`, while the process runs. A rotation can be slow on a busy machine.
fn during_rotation<T>(recording: &Path, attempt: impl Fn() -> T, is_settled: impl Fn(&T) -> bool) -> T {
    let mut outcome = attempt();
    for _ in 0..ROTATION_RETRIES {
        if is_settled(&outcome) || !is_live(recording) {
            break;
        }
        std::thread::sleep(ROTATION_PAUSE);
        outcome = attempt();
    }
    outcome
}

/// The same for a file that is open already.
pub fn read_recording(file: File, path: &Path) -> Result<TraceFile, OpenError> {
    TraceFile::with_tail(file, path, read_tail(path))
}
