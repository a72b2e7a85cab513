//! Has the driver write a GPU core dump of a process that hangs, which ends the process.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use cuflow_job::folder::{ControlCommand, DumpRequest, Dumps};
use cuflow_meaning::words;

use crate::os::clock;
use crate::session::{Session, host_name};

/// Work that has waited for less is not taken to hang, even if a dump is asked for.
const SHORTEST_HANG: i64 = 200_000_000;

pub struct Dumper {
    /// Of the last order that was seen.
    serial: u64,
    has_tried: bool,
}

/// The driver's pipe.
pub struct Trigger(File);

impl Dumper {
    pub fn new(session: &Session, recording: &Path) -> Self {
        let dumps = Dumps::of(&session.settings.folder);
        if session.settings.is_light && dumps.exists() {
            // A driver that is armed also dumps at a fault, unasked.
            _ = dumps.announce(&request(session, recording, false));
        }
        Self { serial: ControlCommand::read(&session.settings.folder).dump_serial, has_tried: false }
    }

    /// If a dump is due, this says so and stops calling the driver. Write the recording, and then pull the trigger.
    pub fn prepare(&mut self, session: &Session, command: ControlCommand, recording: &Path) -> Option<Trigger> {
        let is_ordered = command.dump_serial > self.serial;
        self.serial = self.serial.max(command.dump_serial);
        let light = session.light()?;
        let limit = session.settings.end_hang.map(|time| time.nanoseconds);
        let limit = if is_ordered { SHORTEST_HANG } else { limit.filter(|_| !self.has_tried)? };
        let waited = light.stalled_for().filter(|&waited| waited >= limit)?;
        self.has_tried = true;
        match open_pipe(session, recording) {
            Ok(pipe) => {
                let waited = words::time(waited);
                session.warn(&format!("GPU work has been stuck for {waited}, so a GPU core dump ends this process"));
                light.shut_down();
                Some(Trigger(pipe))
            }
            Err(error) => {
                session.warn(&format!("the driver takes no order for a GPU core dump, as after CUPTI's use: {error}"));
                None
            }
        }
    }
}

fn request(session: &Session, recording: &Path, is_ordered: bool) -> DumpRequest {
    let [_, dump] = Dumps::of(&session.settings.folder).paths(&host_name(), &std::process::id().to_string());
    let source = session.packer().events.source();
    DumpRequest { recording: recording.into(), source, time: clock::now(), is_ordered, dump }
}

fn open_pipe(session: &Session, recording: &Path) -> io::Result<File> {
    let request = request(session, recording, true);
    let pipe = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(request.pipe())?;
    Dumps::of(&session.settings.folder).announce(&request)?;
    Ok(pipe)
}

impl Trigger {
    pub fn pull(mut self) {
        _ = self.0.write_all(b"\n");
    }
}
