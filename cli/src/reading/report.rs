//! `cuflow report`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use cuflow_format::{Event, Warps};
use cuflow_meaning::peaks::Peaks;
use cuflow_report::{Detail, PHASES_WITH_IDS, Report, SECTIONS, Section};
use cuflow_timeline::{Counts, Plan, View};

use super::inputs::Opened;
use super::options::Reading;
use super::output;
use super::summary::Summary;
use crate::terminal::{self, counted};

/// Say where the time went, and what wastes the GPU
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cuflow report run
  cuflow report run --all
  cuflow report run --section kernels --format csv
  cuflow report run --from 30s -o report.html")]
pub struct Args {
    /// Show the first rows of every main section, over the whole selection [default: one screen on the steady state]
    #[arg(long, conflicts_with = "section")]
    all: bool,

    /// Show all of one section
    #[arg(long, value_name = "NAME", value_parser = section_parser())]
    section: Option<&'static Section>,

    /// For people or for programs [default: table]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// List the correlation ids of each phase's GPU work, in JSON or CSV
    #[arg(long)]
    correlation_ids: bool,

    /// The GPU's peaks for `efficiency`, in TFLOP/s and for memory in GB/s, such as bf16=800,memory=3000 [default: its
    /// data sheet's]
    #[arg(long, value_name = "NAME=NUMBER,...")]
    peak: Option<Peaks>,

    /// Write one page with plots and sortable tables, which needs no network
    #[arg(short, long, value_name = "OUT.html")]
    output: Option<PathBuf>,

    /// Replace the output even if it is a recording, an archive or another profiler's trace
    #[arg(long, requires = "output")]
    force: bool,

    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

fn section_parser() -> impl TypedValueParser<Value = &'static Section> {
    PossibleValuesParser::new(SECTIONS.iter().map(|section| PossibleValue::new(section.name).help(section.about)))
        .try_map(|name| Section::named(&name).ok_or("no such section"))
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let format = args.format.or(args.output.is_none().then_some(Format::Table));
    ensure!(format != Some(Format::Csv) || args.section.is_some(), "CSV holds one table; choose it with --section");
    args.output.as_deref().map(ensure_is_page).transpose()?;
    let is_brief = format == Some(Format::Table) && args.output.is_none();
    let mut sections: Vec<_> = match args.section {
        Some(section) => vec![section],
        None => SECTIONS.iter().filter(|section| !is_brief || section.preview > 0).collect(),
    };
    if args.correlation_ids {
        let is_data = matches!(format, Some(Format::Json | Format::Csv));
        let phases = sections.iter_mut().find(|section| is_data && section.name == PHASES_WITH_IDS.name);
        *phases.context("--correlation-ids goes with --section phases --format json")? = &PHASES_WITH_IDS;
    }

    let mut opened = args.reading.open_latest()?;
    opened.timeline.state_peaks(args.peak.unwrap_or_default());
    let view = opened.timeline.select(&args.reading.selection())?.undistorted();
    let counts = view.quick_counts().into_iter().sum::<Counts>();
    let has_work = counts.gpu_work() > 0;
    let is_for_people = matches!(format, None | Some(Format::Table));
    if is_for_people && args.section.is_none() && counts.events() == 0 && counts.rows.of(Warps::KIND) > 0 {
        sections.retain(|section| section.name == "warps");
    }
    let mut detail = match args.section {
        Some(_) => Detail::Everything,
        None if is_brief && has_work && !args.all => Detail::FirstScreen,
        None => Detail::Overview,
    };
    let (mut report, caveats) = read(&opened, &view, |plan, progress| {
        let first = (detail == Detail::FirstScreen).then(|| Report::first_screen(&view, plan, progress)).flatten();
        first.unwrap_or_else(|| {
            detail = detail.max(Detail::Overview);
            Report::new(&view, plan, &sections, progress)
        })
    });
    let names = args.reading.inputs.iter().map(|path| path.file_name().unwrap_or(path.as_os_str()).to_string_lossy());
    (report.title, report.caveats) = (names.collect::<Vec<_>>().join(", "), caveats);

    if let Some(path) = &args.output {
        write_page(&report, path, &opened.paths, args.force)?;
    }
    print(&report, format, detail)?;
    Ok(ExitCode::SUCCESS)
}

/// Plans a view and has `measure` read it, showing progress. Also returns why the figures may be wrong.
pub fn read<T>(
    opened: &Opened,
    view: &View,
    measure: impl FnOnce(&Plan, &(dyn Fn(u64) + Sync)) -> T,
) -> (T, Vec<String>) {
    let progress = terminal::progress("Measuring", 2 * view.quick_counts().into_iter().sum::<Counts>().events());
    let plan = view.quick_plan(&|rows| progress.inc(rows));
    let measured = measure(&plan, &|events| progress.inc(events));
    drop(progress);
    // Only now has damage inside chunks been found.
    let Summary { mut findings, omissions, .. } = Summary::with_hang(opened, view);
    omissions.iter().for_each(terminal::warn);
    if plan.untimed() > 0 {
        let events = counted(plan.untimed(), "event", "events");
        findings.push(format!("untimed: left out {events} with no measured start or end"));
    }
    (measured, findings)
}

/// Where stdout holds only rows, what people would read beside them goes to stderr.
pub fn print(report: &Report, format: Option<Format>, detail: Detail) -> Result<()> {
    if format == Some(Format::Table) {
        return Ok(terminal::stream(|out| write!(out, "{}", report.to_terminal(width(), detail)))?);
    }
    for caveat in &report.caveats {
        terminal::warn(format_args!("the trace is not whole, so figures may be wrong: {caveat}"));
    }
    let Some(format) = format else { return Ok(()) };
    let notes = report.tables.iter().flat_map(|table| table.notes().iter().map(|note| (table.name, note)));
    notes.for_each(|(name, note)| terminal::say(format_args!("{name}: {}", terminal::plain(note))));
    report.left_out.iter().for_each(|line| terminal::say(format_args!("note: {}", terminal::plain(line))));
    Ok(terminal::stream(|out| {
        match format {
            Format::Csv => return report.tables[0].write_csv(out),
            _ if detail != Detail::Everything => serde_json::to_writer_pretty(&mut *out, report)?,
            _ => serde_json::to_writer_pretty(&mut *out, &report.tables[0])?,
        }
        writeln!(out)
    })?)
}

pub fn ensure_is_page(path: &Path) -> Result<()> {
    let is_page = path.extension().is_some_and(|extension| extension == "html");
    ensure!(is_page, "{}: the page's name must end in .html; other formats go to stdout", path.display());
    Ok(())
}

pub fn write_page(report: &Report, path: &Path, inputs: &[PathBuf], force: bool) -> Result<()> {
    output::Destination::beside(path, inputs, force)?
        .write(path, |file| file.write_all(report.to_html().as_bytes()))?;
    terminal::say(format_args!("Wrote {}", path.display()));
    Ok(())
}

fn width() -> usize {
    console::Term::stdout().size_checked().map_or(120, |(_, columns)| columns.into())
}
