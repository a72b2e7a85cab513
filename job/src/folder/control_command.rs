//! The files through which `cuflow ctl` controls a job. They are replaced by rename, so the folder's permissions guard
//! them.
//!
//! Each holds a serial number and a word. There is one for each kind, so that no command can undo a stop.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

const SWITCH: &str = ".cuflow-switch";
const FLUSH: &str = ".cuflow-flush";
const DETAIL: &str = ".cuflow-detail";
const DUMP: &str = ".cuflow-dump";
const MAX_BYTES: u64 = 256;

#[derive(Clone, Copy)]
pub enum Order {
    Start,
    Stop,
    Flush,
    /// For so many nanoseconds.
    Detail(i64),
    Dump,
}

/// The latest commands in a folder. A serial of zero means that there has been none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ControlCommand {
    /// The serial of the latest command. On seeing a new one, a process flushes its events and then replies with it.
    pub serial: u64,
    /// The serial of the latest start or stop.
    pub switch_serial: u64,
    pub is_start: bool,
    pub detail_serial: u64,
    pub detail_nanoseconds: i64,
    pub dump_serial: u64,
}

impl ControlCommand {
    pub fn read(folder: &Path) -> Self {
        // Opening the folder makes NFS ask the server, rather than trust what it has cached of the names in it.
        let _folder = fs::read_dir(folder);
        let read = |name| {
            let path = Some(folder.join(name)).filter(|path| path.is_file())?;
            let line = io::read_to_string(File::open(path).ok()?.take(MAX_BYTES)).ok()?;
            let mut words = line.split_whitespace();
            Some((words.next()?.parse::<u64>().ok()?, words.next()?.to_owned()))
        };
        let (switch_serial, word) =
            read(SWITCH).filter(|(_, word)| word == "start" || word == "stop").unwrap_or_default();
        let (detail_serial, detail_nanoseconds) =
            read(DETAIL).and_then(|(serial, word)| Some((serial, word.parse().ok()?))).unwrap_or_default();
        let [flush_serial, dump_serial] = [FLUSH, DUMP].map(|name| read(name).unwrap_or_default().0);
        let serial = switch_serial.max(detail_serial).max(flush_serial).max(dump_serial);
        Self { serial, switch_serial, is_start: word == "start", detail_serial, detail_nanoseconds, dump_serial }
    }

    /// The serials of the commands that need CUPTI.
    pub fn switches(&self) -> [u64; 2] {
        [self.switch_serial, self.detail_serial]
    }

    /// Returns the command's serial.
    pub fn send(folder: &Path, order: Order) -> io::Result<u64> {
        // The serial comes from the clock, so that none is repeated after the folder has been emptied.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64);
        let serial = now.max(Self::read(folder).serial.saturating_add(1));
        let (name, word) = match order {
            Order::Start => (SWITCH, "start".into()),
            Order::Stop => (SWITCH, "stop".into()),
            Order::Flush => (FLUSH, "flush".into()),
            Order::Dump => (DUMP, "dump".into()),
            Order::Detail(nanoseconds) => (DETAIL, nanoseconds.to_string()),
        };
        let draft = folder.join(format!("{name}-{serial}-{}", std::process::id()));
        // Every process of the job must be able to read it, whatever the umask of the sender.
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        let written =
            fs::write(&draft, format!("{serial} {word}\n")).and_then(|()| fs::set_permissions(&draft, readable));
        written.and_then(|()| fs::rename(&draft, folder.join(name))).inspect_err(|_| _ = fs::remove_file(&draft))?;
        Ok(serial)
    }
}
