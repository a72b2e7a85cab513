//! The file through which `cuflow ctl` steers a job. It is replaced by rename, so the folder's permissions guard it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

const NAME: &str = ".cuflow-orders";
const MAX_BYTES: u64 = 256;

/// One line: `serial`, `switched`, and `start` or `stop`. A later version may add words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    /// Of the latest order. On seeing a new one, a process writes out what it has and then answers with it.
    pub serial: u64,
    /// The serial of the latest order to start or stop.
    pub switched: u64,
    pub is_start: bool,
}

impl Orders {
    /// None if there are none yet.
    pub fn read(folder: &Path) -> Option<Self> {
        // Opening the folder makes NFS ask the server, rather than trust what it has cached of the names in it.
        let _folder = fs::read_dir(folder).ok()?;
        let path = Some(folder.join(NAME)).filter(|path| path.is_file())?;
        let line = io::read_to_string(File::open(path).ok()?.take(MAX_BYTES)).ok()?;
        let mut words = line.split_whitespace();
        let (serial, switched) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Self { serial, switched, is_start: words.next()? == "start" })
    }

    /// Orders a start or a stop, or with `None` only the writing out.
    pub fn give(folder: &Path, start: Option<bool>) -> io::Result<Self> {
        let before = Self::read(folder).unwrap_or_default();
        // From the clock, so that a folder that was emptied does not repeat one.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64);
        let serial = now.max(before.serial.saturating_add(1));
        let orders = start.map_or(Self { serial, ..before }, |is_start| Self { serial, switched: serial, is_start });
        let draft = folder.join(format!("{NAME}-{serial}"));
        let line = format!("{serial} {} {}\n", orders.switched, if orders.is_start { "start" } else { "stop" });
        // Every process of the job must be able to read it, whatever the umask of whoever gives it.
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        let written = fs::write(&draft, line).and_then(|()| fs::set_permissions(&draft, readable));
        written.and_then(|()| fs::rename(&draft, folder.join(NAME))).inspect_err(|_| _ = fs::remove_file(&draft))?;
        Ok(orders)
    }
}
