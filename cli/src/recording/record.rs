//! `cuflow record`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::SystemTime;

use anyhow::{Context, Result};
use cuflow_job::settings::{self, Time};
use cuflow_timeline::BinaryCheck;

use super::bounds::checked;
use super::options::Recording;
use super::stacks::{Sampler, Stacks};
use super::{child, empty_run, outcome};
use crate::control::dumps;
use crate::control::watch::Background;
use crate::presence;
use crate::reading::{open, symbols};
use crate::terminal;

/// Run a program and record its CUDA work and NVTX ranges
#[derive(clap::Args)]
#[command(after_help = "It ends as the program ends. Each process that uses CUDA or NVTX writes one file.

Examples:
  cuflow record -o run -- python train.py
  cuflow record -o run --pytorch -- torchrun --nproc-per-node 8 train.py
  mpirun -n 8 cuflow record -o run --graphs whole -- ./solver
  cuflow record -o run --keep 2GiB --snapshot-when gap=1s -- python serve.py
  cuflow record -o run --capture range:step --delay 2m -- python train.py")]
pub struct Args {
    /// Show the recording in Perfetto afterwards
    #[arg(long)]
    open: bool,

    /// Sample stacks 100 times a second, so that the report can name the lines that keep the GPU waiting
    #[arg(long, value_enum, value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "auto")]
    host_stacks: Option<Stacks>,

    /// With --gpu-dumps, take a dump once GPU work has been stuck for this long, which ends the process
    #[arg(long, value_name = "TIME", value_parser = checked::<Time>, requires = "gpu_dumps")]
    end_hang: Option<String>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,

    #[command(flatten)]
    recording: Recording,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // Positive as a signed number too, and never 0, which means no run.
    let run = (getrandom::u64().context("cannot get a random number for this run")? >> 1).max(1);
    let set_up = args.recording.set_up(Some(run))?;
    let folder = &set_up.folder;
    let presence = presence::announce(folder);
    let before = recordings_in(folder);
    // Other ranks of the same job may have got there first.
    let earlier: Vec<_> = before.iter().filter(|path| !cuflow_job::live::is_live(path)).collect();
    let start = SystemTime::now();
    let write_marker = || {
        // No marker is written beside a live recording, since it would be read as part of that run.
        if !earlier.is_empty() && earlier.len() == before.len() {
            empty_run::write_marker(folder, run, start, &args.program);
        }
    };

    let compression = args.recording.bounds.needs_compression().then(|| Background::start(folder)).transpose()?;
    let sampler = args.host_stacks.map(Sampler::start).transpose()?;
    let mut command = Command::new(&args.program[0]);
    command.envs(sampler.iter().flat_map(Sampler::variables));
    command.envs(args.end_hang.iter().map(|time| (settings::END_HANG, time)));
    let ended = child::run(command.args(&args.program[1..]).envs(set_up.variables.iter().cloned()));
    child::restore_default_signals();
    let status = ended.with_context(|| format!("cannot run {}", args.program[0].display())).inspect_err(|_| {
        write_marker();
        if set_up.is_new_folder {
            _ = std::fs::remove_dir(folder);
        }
    })?;

    sampler.into_iter().for_each(Sampler::finish);
    dumps::store_finished(folder);
    compression.into_iter().for_each(Background::finish);
    let is_new = |path: &PathBuf| !before.contains(path) && !before.contains(&path.with_extension(""));
    let files: Vec<_> =
        recordings_in(folder).into_iter().filter(|path| is_new(path) && !empty_run::is_marker(path)).collect();
    if files.is_empty() {
        write_marker();
    }
    for file in &files {
        if let Err(error) = cuflow_job::live::salvage(file) {
            terminal::warn(format_args!(
                "{}: its last events stay in the hidden file beside it: {error}",
                file.display()
            ));
        }
        symbols::store(file, BinaryCheck::JustRan);
    }
    drop(presence);
    let earlier_count =
        earlier.iter().filter(|path| path.exists() || path.with_added_extension("zst").exists()).count();
    // Nothing that goes wrong from here on may change how the program is seen to end.
    let shown = outcome::print_summary(folder, &files, earlier_count, &args.recording).and_then(|()| {
        if args.open && !files.is_empty() {
            open::run(&open::Args::of(&files))?;
        }
        Ok(())
    });
    shown.unwrap_or_else(|error| terminal::say(format_args!("cuflow: {error:#}")));
    Ok(child::exit_like(status))
}

pub fn recordings_in(folder: &Path) -> BTreeSet<PathBuf> {
    cuflow_job::folder::recordings(folder).into_iter().flatten().map(|file| file.path).collect()
}
