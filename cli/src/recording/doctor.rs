//! `cuflow doctor`. It records a real kernel, in another process, rather than guess from versions.

use std::path::Path;
use std::process::{ExitCode, Stdio};

use super::options::essential_variables;
use anyhow::{Context, Result, bail, ensure};
use cuflow_format::{Note, NoteKind, Store, TraceFile};
use cuflow_recorder::settings;

use super::library::Location;
use super::{Internal, options, record};
use crate::reading::summary::Summary;
use crate::terminal;

/// Say whether this machine can record, and if not, why
#[derive(clap::Args)]
#[command(after_help = "It runs one empty kernel on the first GPU. The exit status is 1 if that cannot be recorded.")]
pub struct Args {
    #[command(flatten)]
    library: Location,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut lines = Vec::new();
    let outcome = examine(args, &mut |subject, fact| lines.push(format!("ok       {subject:9} {fact}")));
    if let Some((name, library)) = options::other_tool() {
        lines.push(format!("warning  {name} names another tool, {}; cuflow takes its place", library.display()));
    }
    match &outcome {
        Ok(()) => lines.push("This machine can record.".into()),
        Err(error) => lines.extend([format!("problem  {error:#}"), "This machine cannot record GPU work.".into()]),
    }
    let lines: Vec<_> = lines.iter().map(|line| terminal::plain(line)).collect();
    terminal::print(lines.join("\n"))?;
    Ok(ExitCode::from(u8::from(outcome.is_err())))
}

fn examine(args: &Args, fine: &mut dyn FnMut(&str, &str)) -> Result<()> {
    let library = args.library.unpack()?;
    fine("recorder", &library.to_string_lossy());
    fine("NVTX", "needs no GPU");

    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let mut probe = Internal::command("probe")?;
    // A shell that has run `cuflow env` may say to record nothing.
    settings::OPTIONS.iter().for_each(|name| _ = probe.env_remove(name));
    let probe = probe.envs(essential_variables(&library, folder.path())).stdin(Stdio::null()).output()?;
    let stderr = String::from_utf8_lossy(&probe.stderr);
    let last_words = stderr.lines().last().unwrap_or_default().trim_start_matches("cuflow: ");
    if probe.status.code().is_none() {
        bail!("CUDA or CUPTI crashed ({}); the CUPTI found may not suit the driver", probe.status);
    }
    let files = Vec::from_iter(record::recordings_in(folder.path()));
    ensure!(probe.status.success() && (last_words.is_empty() || !files.is_empty()), "{last_words}");
    let file = files.first().context("the driver ran the kernel without loading the recorder")?;

    for (kind, text) in notes(file)? {
        ensure!(kind != NoteKind::Incomplete, "{text}");
        if kind == NoteKind::Attached {
            fine("CUDA", &text);
        }
    }
    let summary = Summary::of_paths(&files)?;
    summary.processes.iter().flat_map(|process| &process.gpus).for_each(|gpu| fine("GPU", gpu));
    let counts = summary.counts;
    ensure!(counts.kernels == 1, "CUPTI attached, but reported {} kernels for 1 launched", counts.kernels);
    ensure!(counts.untimed + counts.unlinked == 0, "CUPTI reported the kernel without its times or its launch");
    fine("kernel", "recorded with its times and its launch");
    Ok(())
}

fn notes(file: &Path) -> Result<Vec<(NoteKind, String)>> {
    let batches = TraceFile::open(file)?.read_all::<Note>()?;
    Ok(batches
        .iter()
        .flat_map(|notes| notes.rows.iter().map(|note| (note.kind, notes.text(note.text).into())))
        .collect())
}
