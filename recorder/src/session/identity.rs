//! Who this process is, and the name of its file. Traces get shared, so little of the environment is read.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use cuflow_format::{Encoder, Placement, Process, SourceId, Value};
use cuflow_job::MappedFile;
use cuflow_job::live::{Owner, boot_clock, slots_path};
use cuflow_job::settings::{
    FULL_COMMAND, HOST, LIGHT, MARKS_LOST, PYTORCH, PYTORCH_PID, RUN, WHY_MARKS_ARE_LOST, variable,
};
use cuflow_meaning::command_line::{self, CommandLine};

use crate::os::clock;
use crate::os::isolation::say;

const JOB: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID"];

pub struct Identity {
    pub owner: Owner,
    host: String,
    placement: Placement,
    pub world_size: Option<u32>,
}

impl Identity {
    pub fn of_this_process() -> Self {
        let pid = std::process::id();
        // A forked child inherits the hasher's keys, so they alone are not enough.
        let source = SourceId(RandomState::new().hash_one((pid, clock::now())));
        let placement = Placement::from_variables(&|name| text(name)?.parse().ok());
        Self {
            owner: Owner { source, clock: boot_clock(), pid },
            host: text(HOST).unwrap_or_else(host_name),
            placement,
            world_size: placement.world_size,
        }
    }

    /// Never takes the name of another file: containers repeat pids, and `exec` keeps one.
    pub fn create_file(&self, folder: &Path) -> io::Result<(PathBuf, MappedFile)> {
        std::fs::create_dir_all(folder)?;
        let short_host = self.host.split('.').next().unwrap_or_default();
        let host: String =
            short_host.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(64).collect();
        let rank = self.placement.rank.map(|rank| format!("-rank{rank}")).unwrap_or_default();
        let mut suffix = String::new();
        for attempt in 2.. {
            let path = std::path::absolute(folder.join(format!("{host}{rank}-{}{suffix}.cuflow", self.owner.pid)))?;
            // A process that is rotating has no recording for a moment, but keeps its hidden file.
            let is_taken = slots_path(&path).exists() || path.with_added_extension("zst").exists();
            match if is_taken { Err(io::ErrorKind::AlreadyExists.into()) } else { MappedFile::create(&path) } {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => suffix = format!("-{attempt}"),
                created => return Ok((path, created?)),
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }

    pub fn describe(&self, events: &mut Encoder) {
        let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
        let line = String::from_utf8_lossy(&line);
        let words: Vec<_> = line.trim_end_matches('\0').split('\0').collect();
        let (kept, full_command) = (CommandLine::from_words(&words), text(FULL_COMMAND).is_some_and(|it| it == "1"));
        let command = if full_command { command_line::quote(&words) } else { kept.line() };
        let lacks_marks = warn_if_not_hooked();
        let job = JOB.into_iter().filter_map(text).find(|job| job != "none");
        let pod = text("POD_NAME").or_else(|| text("KUBERNETES_SERVICE_HOST").map(|_| host_name()));
        events.push_with(|row| {
            let marks = lacks_marks.then_some((MARKS_LOST, Value::Bool(true)));
            self.placement.args().chain(marks).for_each(|(key, value)| row.arg(key, value));
            Process {
                host: row.text(&self.host),
                pid: self.owner.pid.into(),
                rank: self.placement.rank,
                world_size: self.world_size,
                name: row.text(kept.name()),
                command: row.text(command),
                job: row.text(job.unwrap_or_default()),
                pod: row.text(pod.unwrap_or_default()),
                clock: self.owner.clock,
                producer: row.text(concat!("cuflow ", env!("CARGO_PKG_VERSION"))),
                args: row.take_args(),
                run: text(RUN).and_then(|run| run.parse().ok()).unwrap_or(0),
                full_command,
                // SAFETY: the call takes a plain value.
                page_bytes: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u32,
                is_light: variable(LIGHT).is_some(),
            }
        });
    }
}

fn text(name: &str) -> Option<String> {
    Some(variable(name)?.to_string_lossy().into_owned())
}

pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is writable for the given length, and its last byte stays zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned()
}

/// Whether this is a Python that `--pytorch` did not reach. If so, it tells the user.
fn warn_if_not_hooked() -> bool {
    let is_hooked = || variable(PYTORCH_PID).is_some_and(|pid| pid == *std::process::id().to_string());
    let is_lost = variable(PYTORCH).is_some() && !is_hooked() && runs_python();
    if is_lost {
        say(&format!("--pytorch marks nothing in this process: {WHY_MARKS_ARE_LOST}"));
    }
    is_lost
}

/// Checks the mapped files, because `dlsym` would take the loader's lock, whose holder may be waiting for us.
fn runs_python() -> bool {
    let is_python = |path: &[u8]| {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        ["python", "libpython", "libtorch_python"].iter().any(|start| name.starts_with(start.as_bytes()))
    };
    std::fs::read("/proc/self/maps").is_ok_and(|maps| maps.split(|&byte| byte == b'\n').any(is_python))
}
