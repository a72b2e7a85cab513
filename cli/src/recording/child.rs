//! Runs the user's program so that signals and the exit status behave as they would without `record`.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getpgid, getpgrp, getrlimit, kill_process, setrlimit};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::Internal;

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// How long a signal to the whole job may take to reach the witness after it has reached us.
const WITNESS_TIMEOUT: Duration = Duration::from_millis(100);

/// The witness does not share our name, or `pkill cuflow` would look like a signal to the whole job.
const WITNESS_NAME: &str = "signal-witness";

/// An idle process in our process group. If a signal kills it, that signal has reached the program too. This is needed
/// because the program must get each signal once: a terminal, `timeout` and Slurm signal the whole job, while `kill`
/// and Kubernetes signal only us, and the signal itself does not say which happened.
struct Witness(Child);

impl Witness {
    fn start() -> Option<Self> {
        let mut command = Internal::command("witness").ok()?;
        command.arg0(WITNESS_NAME);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok().map(Self)
    }

    fn dies(mut self) -> bool {
        let deadline = Instant::now() + WITNESS_TIMEOUT;
        while Instant::now() < deadline {
            if self.0.try_wait().is_ok_and(|status| status.is_some()) {
                return true;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let mut witness = Witness::start();
    cuflow_recorder::inherit_sigpipe(command);
    // On a busy machine the program can be running, and be signalled, before `spawn` returns. A signal that is ignored,
    // as under `nohup`, is caught only after that, so that the program inherits it as ignored.
    let ignored = ignored_signals().unwrap_or(u64::MAX);
    let is_ignored = |signal: &c_int| ignored >> (signal - 1) & 1 == 1;
    let (late, early): (Vec<_>, Vec<_>) = FORWARDED.into_iter().chain([SIGCHLD]).partition(is_ignored);
    let signals = Signals::new(early);
    let mut child = command.spawn()?;
    let add_late = |signals: Signals| late.iter().try_for_each(|&it| signals.add_signal(it)).map(|()| signals);
    let Ok(mut signals) = signals.and_then(add_late) else { return child.wait() };
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for number in signals.wait().filter(|number| FORWARDED.contains(number)) {
            // A program that has left our process group, as `timeout` does, is not reached through it.
            let is_in_our_group = getpgid(Some(Pid::from_child(&child))) == Ok(getpgrp());
            let was_delivered = witness.take().is_some_and(Witness::dies) && is_in_our_group;
            if let Some(signal) = Signal::from_named_raw(number).filter(|_| !was_delivered) {
                _ = kill_process(Pid::from_child(&child), signal);
            }
            witness = Witness::start();
        }
    }
}

/// A bit for each, from signal 1.
fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
}

/// Gives the signals that [`run`] caught their usual effect back, for work that follows the program.
pub fn restore_default_signals() {
    for signal in [SIGHUP, SIGINT, SIGTERM, SIGQUIT] {
        _ = signal_hook::flag::register_conditional_default(signal, std::sync::Arc::new(true.into()));
    }
}

/// Ends as the program did, by the same signal if need be.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(0) as u8) };
    // Our core dump would overwrite the program's.
    _ = setrlimit(Resource::Core, Rlimit { current: Some(0), ..getrlimit(Resource::Core) });
    _ = signal_hook::low_level::emulate_default_handler(signal);
    ExitCode::from(128 + signal as u8)
}

/// The witness's `main`. It ends on a signal, or when `record` exits and so closes its input.
pub fn run_witness() {
    _ = std::fs::write("/proc/self/comm", WITNESS_NAME);
    for signal in FORWARDED {
        // Even a signal that was inherited as ignored, since the program may have a handler for it.
        _ = signal_hook::flag::register_conditional_shutdown(signal, 0, std::sync::Arc::new(true.into()));
    }
    _ = io::copy(&mut io::stdin(), &mut io::sink());
}
