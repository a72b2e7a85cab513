//! The hidden folder in which the driver leaves GPU core dumps, until the command has taken what it keeps of them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use cuflow_format::SourceId;

const REQUEST: &str = "request";

pub struct Dumps(PathBuf);

/// The driver of a process may write a dump.
pub struct DumpRequest {
    pub recording: PathBuf,
    pub source: SourceId,
    pub time: i64,
    /// Otherwise it does so only at a fault.
    pub is_ordered: bool,
    pub dump: PathBuf,
}

impl DumpRequest {
    pub fn pipe(&self) -> PathBuf {
        self.dump.with_extension("pipe")
    }
}

impl Dumps {
    pub fn of(folder: &Path) -> Self {
        Self(folder.join(".cuflow-dumps"))
    }

    /// A dump holds registers, so only its owner may read it.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    pub fn exists(&self) -> bool {
        self.0.is_dir()
    }

    /// The driver's pipe and file. It puts the host for `%h`, and the pid for `%p`.
    pub fn paths(&self, host: &str, pid: &str) -> [PathBuf; 2] {
        ["pipe", "nvcudmp"].map(|kind| self.0.join(format!("{host}.{pid}.{kind}")))
    }

    fn request_path(&self, recording: &Path) -> PathBuf {
        self.0.join(recording.file_name().unwrap_or_default()).with_added_extension(REQUEST)
    }

    pub fn announce(&self, DumpRequest { recording, source, time, is_ordered, dump }: &DumpRequest) -> io::Result<()> {
        let name = dump.file_name().unwrap_or_default().display();
        fs::write(self.request_path(recording), format!("{} {time} {is_ordered} {name}\n", source.0))
    }

    pub fn requests(&self) -> Vec<DumpRequest> {
        let read = |entry: fs::DirEntry| {
            let path = Some(entry.path()).filter(|path| path.extension().is_some_and(|it| it == REQUEST))?;
            let line = fs::read_to_string(&path).ok()?;
            let [source, time, is_ordered, name] =
                Vec::from_iter(line.strip_suffix('\n')?.splitn(4, ' ')).try_into().ok()?;
            Some(DumpRequest {
                recording: self.0.with_file_name(path.file_stem()?),
                source: SourceId(source.parse().ok()?),
                time: time.parse().ok()?,
                is_ordered: is_ordered.parse().ok()?,
                dump: self.0.join(Path::new(name).file_name()?),
            })
        };
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(read).collect()
    }

    pub fn remove(&self, request: &DumpRequest) {
        for path in [request.dump.clone(), request.pipe(), self.request_path(&request.recording)] {
            _ = fs::remove_file(path);
        }
    }
}
