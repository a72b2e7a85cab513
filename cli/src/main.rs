//! The `cuflow` command.

mod reading;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use crate::reading::{check, convert, open};

/// Traces CUDA programs cheaply, and shows the result in Perfetto.
#[derive(Parser)]
#[command(name = "cuflow", version)]
enum Command {
    Convert(convert::Args),
    Open(open::Args),
    Check(check::Args),
}

/// The exit status when the job could not be done. Findings are 1.
const FAILED: u8 = 2;

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Convert(args) => convert::run(&args),
        Command::Open(args) => open::run(&args),
        Command::Check(args) => check::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        terminal::say(format_args!("cuflow: {error:#}"));
        ExitCode::from(FAILED)
    })
}
