//! `cuflow ctl`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cuflow_job::folder::{ControlCommand, Dumps, Order, recordings};
use cuflow_job::live::{ControlReply, read_reply};
use cuflow_job::settings::{AFTER_DETAIL, Time};

use crate::terminal::{self, counted};

/// A process checks for commands four times a second.
const TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
const MISSING_SHOWN: usize = 4;

/// Control the processes that record into a folder
#[derive(clap::Args)]
#[command(after_help = "It returns once every running process has answered. The exit status is 1 if one did not.

Examples:
  cuflow record -o run --paused -- python serve.py      # and later, in another terminal:
  cuflow ctl run start; sleep 5; cuflow ctl run stop
  cuflow ctl run snapshot --last 10s -o slow.cuflow.zst")]
pub struct Args {
    /// The folder that was given to `record` or `env`
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start recording, also in processes that have yet to start
    Start,
    /// Stop recording, and detach CUPTI
    Stop,
    /// Have a job that records with --light attach CUPTI for a while, to time every kernel exactly
    Detail {
        /// For how long
        #[arg(value_name = "TIME", default_value = "1s")]
        time: Time,
    },
    /// End each process whose GPU work is stuck, and save where its warps stand. It needs --gpu-dumps
    Dump,
    /// Save the recent past of every process as one archive, and print its path
    Snapshot {
        /// How far back to go from the latest event
        #[arg(long, value_name = "TIME", default_value = "10s")]
        last: Time,

        /// The file to write [default: named by the time, in DIR/snapshots]
        #[arg(short, long, value_name = "OUT.cuflow.zst")]
        output: Option<PathBuf>,

        /// Replace the output even if it holds events that this snapshot lacks
        #[arg(long, requires = "output")]
        force: bool,
    },
}

pub fn run(Args { folder, action }: &Args) -> Result<ExitCode> {
    ensure!(folder.is_dir(), "{}: no such folder; name the one that the job records into", folder.display());
    let replies = match action {
        Action::Start | Action::Stop => {
            let is_start = matches!(action, Action::Start);
            let replies = send_and_wait(folder, if is_start { Order::Start } else { Order::Stop })?;
            terminal::say(replies.describe(is_start));
            replies
        }
        Action::Detail { time } => {
            let replies = send_and_wait(folder, Order::Detail(time.nanoseconds))?;
            let is_heard = replies.recording > 0 || !replies.missing.is_empty();
            ensure!(is_heard, "{}: no process is recording there just now", folder.display());
            terminal::say(format_args!("Asked {} for detail", counted(replies.recording, "process", "processes")));
            terminal::warn(AFTER_DETAIL);
            replies
        }
        Action::Dump => {
            ensure!(Dumps::of(folder).exists(), "{}: the job was not started with --gpu-dumps", folder.display());
            let replies = send_and_wait(folder, Order::Dump)?;
            let dumped = Dumps::of(folder).requests().into_iter().filter(super::dumps::has_dump);
            let (count, name) = (dumped.count() as u64, folder.display());
            super::dumps::store_all(folder)?;
            ensure!(count > 0, "{name}: no process has GPU work that is stuck and can be dumped, so none was ended");
            let processes = counted(count, "process", "processes");
            terminal::say(format_args!("A dump has ended {processes}; next: cuflow check {name}"));
            replies
        }
        Action::Snapshot { last, output, force } => {
            // Whoever may only read the folder still gets what the processes have written by themselves.
            let replies = send_and_wait(folder, Order::Flush).unwrap_or_default();
            terminal::print(super::snapshot::take(folder, *last, output.as_deref(), *force)?.display())?;
            replies
        }
    };
    for path in replies.missing.iter().take(MISSING_SHOWN) {
        terminal::warn(format_args!(
            "{}: its process has not answered; it may be stopped, or its disk stuck",
            path.display()
        ));
    }
    if replies.missing.len() > MISSING_SHOWN {
        terminal::warn(format_args!("{} processes in all have not answered", replies.missing.len()));
    }
    Ok(ExitCode::from(u8::from(!replies.missing.is_empty())))
}

#[derive(Default)]
struct Replies {
    recording: u64,
    paused: u64,
    missing: Vec<PathBuf>,
}

impl Replies {
    fn describe(&self, is_start: bool) -> String {
        let processes = |count| counted(count, "process", "processes");
        match (is_start, self.recording, self.paused) {
            (_, 0, 0) if self.missing.is_empty() => {
                "No process is recording here yet. A job that `record` or `env` has already set up will follow this command".into()
            }
            (true, recording, 0) => format!("Recording in {}", processes(recording)),
            (true, recording, paused) => {
                format!(
                    "Recording in {}; {paused} more will record when --capture or --sample allows",
                    processes(recording)
                )
            }
            (false, _, paused) => format!("Stopped recording in {}", processes(paused)),
        }
    }
}

/// Sends a command, and waits until every running process has replied or the time is up.
fn send_and_wait(folder: &Path, order: Order) -> Result<Replies> {
    let sent = ControlCommand::send(folder, order).with_context(|| format!("cannot write in {}", folder.display()))?;
    let files = recordings(folder).with_context(|| folder.display().to_string())?;
    let missing = files.into_iter().filter(|file| !file.is_segment && !file.is_archive).map(|file| file.path).collect();
    let (mut replies, start) = (Replies { missing, ..Replies::default() }, Instant::now());
    loop {
        replies.missing.retain(|path| match read_reply(path) {
            Some(ControlReply { serial, .. }) if serial < sent => true,
            reply => {
                reply.inspect(|it| *(if it.is_paused { &mut replies.paused } else { &mut replies.recording }) += 1);
                false
            }
        });
        if replies.missing.is_empty() || start.elapsed() > TIMEOUT {
            return Ok(replies);
        }
        std::thread::sleep(POLL);
    }
}
