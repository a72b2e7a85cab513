//! `cuflow archive`.

use std::collections::HashSet;
use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use cuflow_archive::{Archive, Source};
use cuflow_format::{ChunkHeader, Damage, Fault, Store};
use cuflow_timeline::Process;
use indicatif::HumanBytes;
use rustix::fs::{Advice, fadvise};

use super::output::Destination;
use super::removal::Candidate;
use super::summary::Summary;
use super::symbols::MissingSymbols;
use super::{inputs, output};
use crate::terminal::{self, counted};

/// Pack traces into one small file that every command reads
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cuflow archive run -o run.cuflow.zst
  cuflow archive run -o run.cuflow.zst --remove
  cuflow archive report.sqlite rank-*.json.gz -o job.cuflow.zst
  cuflow archive --watch run")]
pub struct Args {
    /// Recordings, archives, other profilers' traces, folders, zips or tars of them, or - for standard input
    #[arg(value_name = "INPUT", required_unless_present = "watch")]
    inputs: Vec<PathBuf>,

    /// The file to write
    #[arg(short, long, value_name = "OUT.cuflow.zst", required_unless_present = "watch")]
    output: Option<PathBuf>,

    /// Instead, stay beside a running job, and replace each file that it closes with an archive
    #[arg(long, value_name = "DIR", conflicts_with_all = ["inputs", "output"])]
    watch: Option<PathBuf>,

    /// Delete the inputs that the archive holds in full, once it is on disk and has been read back
    #[arg(long)]
    remove: bool,

    /// Replace the output even if it holds events that the inputs lack
    #[arg(long, conflicts_with = "watch")]
    force: bool,

    /// How many threads to work with [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

/// `watch` carries out `--watch`.
pub fn run(args: &Args, watch: fn(&Path) -> Result<ExitCode>) -> Result<ExitCode> {
    super::threads::start(args.threads)?;
    let Some(path) = &args.output else { return watch(args.watch.as_deref().context("name an output")?) };
    check_name(path)?;
    let opened = inputs::open(&args.inputs)?;
    let inputs = opened.timeline.inputs();
    let candidates: Vec<_> =
        inputs.iter().zip(&opened.found_as).map(|(input, file)| Candidate::new(input, file.as_ref())).collect();
    let sources: Vec<_> =
        inputs.iter().map(|input| Source { name: input.path.display().to_string(), store: &*input.store }).collect();
    let events: HashSet<_> = sources.iter().flat_map(|source| events_of(source.store)).collect();
    let destination = Destination::beside(path, &opened.paths, args.force)?;
    destination.check(path)?;
    if !args.force {
        // The old file is checked again when it is replaced. Checking now fails before the long wait.
        output::ensure_no_loss(path, &Vec::from_iter(sources.iter().map(|source| source.store)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let rows = events.into_iter().map(|header| u64::from(header.rows)).sum();

    let unreadable = unreadable(&opened);
    let written = destination.write(path, |file| {
        let progress = terminal::progress("Archiving", rows);
        let names = MissingSymbols::from(&sources);
        let written = cuflow_archive::write(&names.after(&sources), &unreadable, file, &|rows| progress.inc(rows))?;
        file.sync_all().map(|()| written)
    })?;
    let distinct = written.events.saturating_sub(opened.timeline.repeated_events());
    let (events, size) = (counted(distinct, "event", "events"), HumanBytes(written.bytes));
    let each = match distinct {
        0 => String::new(),
        events => format!(", {:.1} bytes an event", written.bytes as f64 / events as f64),
    };
    terminal::say(format_args!("Wrote {}: {events}, {size}{each}", path.display()));

    warn_of_command_lines(path, opened.timeline.processes());

    let summary = Summary::quick(&opened, &opened.timeline.everything());
    let is_lost = |line: &&String| line.contains(": skipped ");
    // The other omissions only limit what can be shown. The archive keeps those events.
    summary.findings.iter().chain(summary.omissions.iter().filter(is_lost)).for_each(terminal::warn);
    for (index, (source, damage)) in opened.timeline.input_indexes().zip(sources.iter().zip(&written.damage)) {
        if damage.len() > opened.timeline.damage(index).len() {
            let places = counted(damage.len() as u64, "place", "places");
            terminal::warn(format_args!("{}: damaged in {places}; `cuflow check` lists them", source.name));
        }
    }
    if args.remove {
        let progress = terminal::progress("Reading back", rows);
        let checked = sync_folders(path).and_then(|()| read_back(path, &sources, &|rows| progress.inc(rows)));
        drop(progress);
        checked.with_context(|| format!("{}: nothing was removed", path.display()))?;
        super::removal::remove(&candidates, &written.damage)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// An archive keeps its sources exactly, and no output of cuflow's shows that a token is in it.
pub fn warn_of_command_lines<'a>(archive: &Path, processes: impl IntoIterator<Item = &'a Process>) {
    let count = processes.into_iter().filter(|process| process.has_command_values).count() as u64;
    if count > 0 {
        terminal::warn(format_args!(
            "{} holds the whole command line of {}, with any secret in it; take care whom you give it to",
            archive.display(),
            counted(count, "process", "processes")
        ));
    }
}

fn events_of(store: &dyn Store) -> impl Iterator<Item = ChunkHeader> {
    store.headers().iter().filter(|header| header.kind.is_event()).map(ChunkHeader::identity)
}

pub fn check_name(path: &Path) -> Result<()> {
    let is_named_well = path.extension().is_some_and(|extension| extension == "zst");
    ensure!(is_named_well, "{}: the output's name must end in .cuflow.zst", path.display());
    Ok(())
}

/// The unreadable inputs, in the form that an archive records them.
pub fn unreadable(opened: &inputs::Opened) -> Vec<(String, Damage)> {
    let as_damage = |line: &String| {
        let (name, cause) = line.split_once(": ").unwrap_or((line, "unreadable"));
        (name.into(), Damage { offset: 0, length: 0, fault: Fault::Inherited(cause.into()) })
    };
    opened.unreadable.iter().map(as_damage).collect()
}

/// The name must outlive a crash too, as must any folder that was made for it.
fn sync_folders(path: &Path) -> Result<()> {
    for folder in path.canonicalize()?.ancestors().skip(1).take(path.components().count()) {
        File::open(folder).and_then(|folder| folder.sync_all()).with_context(|| folder.display().to_string())?;
    }
    Ok(())
}

pub fn read_back(path: &Path, sources: &[Source], progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
    let file = File::open(path)?;
    // So that it is read from the disk rather than from memory.
    fadvise(&file, 0, None, Advice::DontNeed)?;
    let outcome = Archive::from_file(file, path)?.holds(sources, progress);
    outcome.map_err(|why| anyhow!("the archive did not read back equal: {why}"))
}
