//! The `cuflow` command.

mod completions;
mod control;
mod presence;
mod reading;
mod recording;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::control::{ctl, suspend};
use crate::reading::{archive, check, convert, diff, dump, open, report, whatif};
use crate::recording::{Internal, doctor, env, record};

/// Traces CUDA programs cheaply, and shows the result in Perfetto.
#[derive(Parser)]
#[command(
    name = "cuflow",
    version,
    after_help = "Examples:
  cuflow record -o run -- python train.py
  cuflow report run
  cuflow open run"
)]
enum Command {
    Record(record::Args),
    Env(env::Args),
    Ctl(ctl::Args),
    Convert(convert::Args),
    Open(open::Args),
    Archive(archive::Args),
    Check(check::Args),
    Dump(dump::Args),
    Report(report::Args),
    Diff(diff::Args),
    Whatif(whatif::Args),
    Suspend(suspend::Suspend),
    Resume(suspend::Resume),
    Doctor(doctor::Args),
    Completions(completions::Args),
    #[command(name = "__internal", hide = true, subcommand)]
    Internal(Internal),
}

/// The exit status when the job could not be done. Findings are 1.
const FAILED: u8 = 2;

fn main() -> ExitCode {
    // Once it has freed so large a block, glibc keeps twice as much for later, and time slices reuse their pages.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(16 << 20)));
    let command = Command::parse();
    // It ends as its program does, whatever becomes of its summary.
    let is_record = matches!(command, Command::Record(_));
    let outcome = match command {
        Command::Record(args) => record::run(&args),
        Command::Env(args) => env::run(&args),
        Command::Ctl(args) => ctl::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::Open(args) => open::run(&args),
        Command::Archive(args) => archive::run(&args, control::watch::run),
        Command::Check(args) => check::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Diff(args) => diff::run(&args),
        Command::Whatif(args) => whatif::run(&args),
        Command::Suspend(args) => suspend::suspend(&args),
        Command::Resume(args) => suspend::resume(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions(args) => completions::run(&args, &Command::command()),
        Command::Internal(internal) => internal.run(),
    };
    let is_complete = || if is_record { Ok(()) } else { reading::inputs::ensure_nothing_was_missed() };
    outcome.and_then(|status| is_complete().map(|()| status)).unwrap_or_else(|error| {
        terminal::say(format_args!("cuflow: {error:#}"));
        ExitCode::from(FAILED)
    })
}
