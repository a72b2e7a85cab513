//! `cuflow convert`.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cuflow_convert::{Conversion, Format, Losses, Written};
use cuflow_meaning::parse_duration;
use cuflow_timeline::{Counts, Process, View};
use indicatif::HumanBytes;

use super::inputs::Opened;
use super::options::Reading;
use super::output::Destination;
use super::summary::Summary;
use super::warnings::{warn_of_loss, warn_of_untimed};
use super::{output, size, tables};
use crate::terminal::{self, counted};

/// Convert traces for Perfetto, to Chrome JSON, or to Parquet tables
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cuflow convert run -o run.pftrace
  cuflow convert run -o step.pftrace --step 40
  cuflow convert rank-*.json.gz -o hta/job.json --split rank
  cuflow convert run -o fleet/run.parquet")]
pub struct Args {
    /// The file to write. Its name chooses the format: .pftrace, .json, .json.gz, or .parquet for a folder of tables
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,

    /// Write several files: one for each `rank`, `process`, or stretch of a length such as 10s
    #[arg(long, value_name = "BY", value_parser = parse_split)]
    split: Option<Split>,

    /// Replace the output even if it is a recording, an archive or another profiler's trace
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone, Copy)]
enum Split {
    Rank,
    Process,
    Every(i64),
}

/// More parts than this suggest a mistake in the unit of time.
const MAX_PARTS: i64 = 10_000;

fn parse_split(text: &str) -> Result<Split, String> {
    match parse_duration(text) {
        _ if text == "rank" => Ok(Split::Rank),
        _ if text == "process" => Ok(Split::Process),
        Ok(length @ 1..) => Ok(Split::Every(length)),
        _ => Err("expected `rank`, `process`, or a length of time such as 10s".into()),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.output.extension().is_some_and(|ending| ending == "parquet") {
        ensure!(args.split.is_none(), "--split is not for Parquet, whose tables are already split by host and rank");
        return tables::convert(&args.reading, &args.output).map(|()| ExitCode::SUCCESS);
    }
    let (stem, format) = stem_and_format(&args.output)?;
    let opened = args.reading.open()?;
    let view = select_for_timeline(&opened, &args.reading)?;
    let destination = Destination::beside(&args.output, &opened.paths, args.force)?;
    let mut target = Target { stem, format, opened: &opened, destination, labels: HashSet::new() };
    let events = match args.split {
        None => target.write(&view, None)?,
        Some(Split::Rank) => target.write_each(&view.split_by_rank(), |_| "unranked".into())?,
        Some(Split::Process) => target.write_each(&view.split_by_process(), |process| format!("pid{}", process.pid))?,
        Some(Split::Every(length)) => {
            let last = view.span().duration().max(0) / length;
            ensure!(last < MAX_PARTS, "--split would write up to {} files; give a longer time", last + 1);
            let digits = last.to_string().len().max(3);
            let write = |part| target.write(&view.nth_part(length, part), Some(format!("{part:0digits$}")));
            (0..=last).map(write).sum::<Result<u64>>()?
        }
    };
    if args.split.is_some() {
        target.remove_earlier_parts()?;
    }
    warn_of_loss(Summary::with_hang(&opened, &view), events);
    Ok(ExitCode::SUCCESS)
}

const ONLY_TIMED: &str =
    "only the GPU work that --light timed is drawn, so a GPU was busier than it looks. --detail times all of it";

pub fn select_for_timeline<'t>(opened: &'t Opened, reading: &Reading) -> Result<View<'t>> {
    let view = opened.timeline.select(&reading.selection())?;
    if view.has_estimates() {
        terminal::say(format_args!("note: {ONLY_TIMED}"));
    }
    Ok(view.without_estimates())
}

/// Plans the conversion, which reads the view once, and tells it what the inputs lack.
pub fn plan_conversion<'v>(opened: &Opened, view: &'v View<'v>) -> Conversion<'v> {
    let progress = terminal::progress("Surveying", view.quick_counts().into_iter().sum::<Counts>().events());
    let conversion = Conversion::new(view, &|rows| progress.inc(rows));
    let mut losses = losses(Summary::with_hang(opened, view), conversion.untimed());
    // A report on the export would take the missing work for idle time.
    losses.findings.extend(view.has_estimates().then(|| ONLY_TIMED.into()));
    conversion.with_losses(losses)
}

/// A summary that was made from chunk headers does not know of untimed events.
fn losses(Summary { mut findings, omissions, counts, .. }: Summary, untimed: u64) -> Losses {
    if counts.untimed == 0 && untimed > 0 {
        findings.push(format!("untimed: {} with no measured start or end", counted(untimed, "event", "events")));
    }
    Losses { findings, omissions }
}

/// Shows progress, and says what could not be drawn.
pub fn export(conversion: &Conversion, format: Format, out: &mut (dyn Write + Send)) -> io::Result<Written> {
    let progress = terminal::progress("Converting", conversion.events());
    let written = conversion.write(format, out, &|events| progress.inc(events))?;
    drop(progress);
    warn_of_untimed(conversion.untimed());
    if written.undrawn > 0 {
        let count = indicatif::HumanCount(written.undrawn);
        terminal::warn(format_args!("imported arrow ends or counter samples with nothing to draw: {count}"));
    }
    Ok(written)
}

/// The file or files to write. `stem` is the output's name without its extension.
struct Target<'a> {
    stem: &'a OsStr,
    format: Format,
    opened: &'a Opened,
    destination: Destination,
    /// The labels of the parts that have been written.
    labels: HashSet<String>,
}

fn stem_and_format(path: &Path) -> Result<(&OsStr, Format)> {
    let with_format = |format: Format| {
        let stem = path.as_os_str().as_bytes().strip_suffix(format.extension().as_bytes())?;
        Some((OsStr::from_bytes(stem), format))
    };
    let known = Format::ALL.into_iter().find_map(with_format);
    let endings = ".pftrace, .json, .json.gz or .parquet";
    known.with_context(|| format!("{}: the output's name must end in {endings}", path.display()))
}

impl Target<'_> {
    fn path(&self, label: Option<&str>) -> PathBuf {
        let mut name = self.stem.to_owned();
        name.extend(label.iter().flat_map(|label| ["-", label]).chain([self.format.extension()]).map(OsStr::new));
        name.into()
    }

    /// What a part calls itself, such as `rank3 of job.json`.
    fn part_name(&self, label: &str) -> String {
        format!("{label} of {}", self.path(None).file_name().unwrap_or_default().display())
    }

    /// Removes the files that say they are parts of this output, but are of an earlier split.
    fn remove_earlier_parts(&self) -> Result<()> {
        let unlabelled = self.path(Some(""));
        let name = unlabelled.file_name().unwrap_or_default().as_bytes();
        let (before, after) = name.split_at(name.len() - self.format.extension().len());
        let label_of = |entry: fs::DirEntry| {
            let label =
                String::from_utf8(entry.file_name().as_bytes().strip_prefix(before)?.strip_suffix(after)?.into());
            label.ok().filter(|label| !self.labels.contains(label) && entry.file_type().is_ok_and(|it| it.is_file()))
        };
        let mut removed = 0;
        for label in fs::read_dir(output::folder_of(&unlabelled)).into_iter().flatten().flatten().filter_map(label_of) {
            let path = self.path(Some(&label));
            if !File::open(&path).is_ok_and(|file| self.format.is_part(file, &self.part_name(&label))) {
                continue;
            } else if self.destination.is_input(&path) {
                terminal::warn(format_args!("kept {}, a part of an earlier split: it is an input", path.display()));
            } else {
                fs::remove_file(&path).with_context(|| format!("cannot remove the earlier part {}", path.display()))?;
                removed += 1;
            }
        }
        if removed > 0 {
            terminal::say(format_args!("Removed {} of an earlier split", counted(removed, "part", "parts")));
        }
        Ok(())
    }

    /// Returns how many events it wrote. A labelled part with none is not written.
    fn write(&mut self, view: &View, label: Option<String>) -> Result<u64> {
        let conversion =
            plan_conversion(self.opened, view).with_part(label.as_deref().map(|label| self.part_name(label)));
        if label.is_some() && conversion.events() == 0 {
            return Ok(0);
        }
        let path = &self.path(label.as_deref());
        self.labels.extend(label);
        if let Some(size::TooBig { complaint, window, length }) = size::too_big(view, &conversion, self.format) {
            let by_process = if view.processes().len() > 1 { " or --split process" } else { "" };
            terminal::warn(format_args!(
                "{complaint}.\nTo view them, add --split {length}{by_process}, or choose a window such as {window}."
            ));
        }
        let written = self.destination.write(path, |file| export(&conversion, self.format, file))?;
        let events = counted(written.events, "event", "events");
        terminal::say(format_args!("Wrote {}: {events}, {}", path.display(), HumanBytes(written.bytes)));
        Ok(written.events)
    }

    /// Labels each part by its rank, if it has one, and numbers the labels that repeat.
    fn write_each(&mut self, parts: &[View], unranked: impl Fn(&Process) -> String) -> Result<u64> {
        let mut uses = HashMap::new();
        let write = |(part, first): (&View, &Process)| {
            let label = first.rank.map_or_else(|| unranked(first), |rank| format!("rank{rank}"));
            let count = uses.entry(label.clone()).or_insert(0);
            let events = self.write(part, Some(if *count == 0 { label } else { format!("{label}-{}", *count + 1) }))?;
            *count += u32::from(events > 0);
            Ok(events)
        };
        parts.iter().filter_map(|part| Some((part, part.processes().next()?))).map(write).sum()
    }
}
