//! The arguments that every reading command takes.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Result, bail, ensure};
use cuflow_job::settings::PhaseNames;
use cuflow_meaning::parse_duration;
use cuflow_timeline::{Alignment, ClockOffset, RangeChoice, Selection, StepChoice, TimeBound};

use super::categories;
use super::inputs::{self, Opened};
use super::runs::{self, ByDefault, RunChoice};
use crate::terminal;

#[derive(clap::Args, Default)]
pub struct Reading {
    /// Recordings, archives, other profilers' traces, folders, zips or tars of them, or - for standard input
    #[arg(value_name = "INPUT", required = true)]
    pub inputs: Vec<PathBuf>,

    /// How many threads to work with [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// Correct each host's clock, so that matching collectives end together [default: times stay as recorded]
    #[arg(long, value_enum, value_name = "BY")]
    align: Option<Align>,

    /// Name CUPTI's external ids, such as 0=setup,1=compute [default: the names they were recorded with]
    #[arg(long, value_name = "ID=NAME,...")]
    phase_names: Vec<PhaseNames>,

    /// Only this run: its number, latest, previous or all [default: a folder's latest for report, diff and open; else
    /// all]
    #[arg(long, value_name = "RUN", value_delimiter = ',', value_parser = runs::parse, help_heading = "Selection")]
    run: Vec<RunChoice>,

    /// Start here: a time since the trace began (2.5s, 1m30s) or on the wall clock (2026-03-01T12:00:05Z)
    #[arg(long, value_name = "TIME", value_parser = parse_time_bound, help_heading = "Selection")]
    from: Option<TimeBound>,

    /// End here. Slices that cross either edge stay whole
    #[arg(long, value_name = "TIME", value_parser = parse_time_bound, help_heading = "Selection")]
    to: Option<TimeBound>,

    /// Only the Nth NVTX range or profiler step of this name, from 1, with the GPU work that it launched
    #[arg(long, value_name = "NAME[:N]", help_heading = "Selection")]
    range: Option<String>,

    /// Only this step, marked or inferred, as `report --section steps` numbers them; or the slowest after warm-up
    #[arg(long, value_name = "N|slowest", value_parser = parse_step, help_heading = "Selection")]
    step: Option<StepChoice>,

    /// Only these ranks, such as 0,4-7
    #[arg(long, value_name = "RANKS", value_delimiter = ',', value_parser = parse_ranks, help_heading = "Selection")]
    rank: Vec<RangeInclusive<u32>>,

    /// Leave out these categories, such as python_function,cuda_driver
    #[arg(long, value_name = "CATEGORIES", value_delimiter = ',', help_heading = "Selection")]
    exclude: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Align {
    Collectives,
}

impl Reading {
    /// Reads all of `inputs`, with no selection.
    pub fn of(inputs: &[PathBuf]) -> Self {
        Self { inputs: inputs.to_vec(), ..Self::default() }
    }

    /// All runs, unless `--run` chooses one.
    pub fn open(&self) -> Result<Opened> {
        self.open_one(ByDefault::All)
    }

    /// Of a folder only its latest run, unless `--run` chooses otherwise.
    pub fn open_latest(&self) -> Result<Opened> {
        self.open_one(ByDefault::LatestOfAFolder)
    }

    fn open_one(&self, default: ByDefault) -> Result<Opened> {
        ensure!(self.run.len() < 2, "--run takes one run here; only diff takes two");
        self.start_threads()?;
        self.open_run(&self.inputs, self.run.first().copied(), default)
    }

    /// The two sides of a comparison, each with its path: two inputs, or two runs of one.
    pub fn open_pair(&self) -> Result<[(&PathBuf, Opened); 2]> {
        let [before, after] = match (self.inputs.as_slice(), self.run.as_slice()) {
            ([before, after], [] | [_]) => [before, after].map(|path| (path, self.run.first().copied())),
            ([before, after], &[first, second]) => [(before, Some(first)), (after, Some(second))],
            ([only], &[first, second]) => [(only, Some(first)), (only, Some(second))],
            _ => bail!(
                "diff takes two runs, <BEFORE> <AFTER>; give a run of several files as its folder, \
                 or choose two runs of one folder with --run previous,latest"
            ),
        };
        self.start_threads()?;
        let open = |(path, run)| -> Result<_> {
            Ok((path, self.open_run(std::slice::from_ref(path), run, ByDefault::LatestOfAFolder)?))
        };
        Ok([open(before)?, open(after)?])
    }

    fn open_run(&self, paths: &[PathBuf], run: Option<RunChoice>, default: ByDefault) -> Result<Opened> {
        let opened = self.prepare(runs::choose(inputs::open(paths)?, paths, run, default)?);
        self.check_categories(&opened);
        Ok(opened)
    }

    pub fn check_categories(&self, opened: &Opened) {
        categories::warn_of_unknown(&self.exclude, &opened.timeline);
    }

    pub fn start_threads(&self) -> Result<()> {
        super::threads::start(self.threads)
    }

    /// Opens all runs, and prints no note about them.
    pub fn open_these(&self, paths: &[PathBuf]) -> Result<Opened> {
        Ok(self.prepare(inputs::open(paths)?))
    }

    fn prepare(&self, mut opened: Opened) -> Opened {
        opened.has_chosen_ranks = !self.rank.is_empty();
        self.phase_names.iter().for_each(|PhaseNames(names)| opened.timeline.name_external_ids(names));
        if let Some(Align::Collectives) = self.align {
            opened.timeline.align_collectives().iter().for_each(report);
        }
        opened
    }

    pub fn selection(&self) -> Selection {
        Selection {
            from: self.from,
            to: self.to,
            range: self.range.clone().map(RangeChoice),
            step: self.step,
            ranks: self.rank.clone(),
            excluded: self.exclude.clone(),
        }
    }
}

fn report(Alignment { host, outcome }: &Alignment) {
    let host = terminal::plain(host);
    match outcome {
        None => terminal::say(format_args!("{host}: the reference clock")),
        Some(Ok(ClockOffset { offset, matches, spread })) => terminal::say(format_args!(
            "{host}: clock offset {:+.6} s, from {matches} collectives that agree within {}",
            *offset as f64 / 1e9,
            terminal::duration(*spread)
        )),
        Some(Err(error)) => terminal::warn(format_args!("{host}: not aligned, because {error}")),
    }
}

fn parse_time_bound(text: &str) -> Result<TimeBound, String> {
    if !text.contains(':') {
        return parse_duration(text).map(TimeBound::SinceStart);
    }
    let invalid = || "expected a wall-clock time such as 2026-03-01T12:00:05.5Z or 2026-03-01T13:00:05+01:00".into();
    let (local, seconds_ahead) = split_zone(text).ok_or_else(invalid)?;
    let since_1970 = humantime::parse_rfc3339_weak(local).ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let nanoseconds = since_1970.and_then(|since| i64::try_from(since.as_nanos()).ok());
    nanoseconds
        .and_then(|time| time.checked_sub(seconds_ahead * 1_000_000_000))
        .map(TimeBound::Wall)
        .ok_or_else(invalid)
}

/// Takes an ending such as `+01:00` off a time. With none, it is UTC.
fn split_zone(text: &str) -> Option<(&str, i64)> {
    let Some(sign) = text.rfind(['+', '-']).filter(|&sign| text[..sign].contains(':')) else { return Some((text, 0)) };
    let (hours, minutes) = text[sign + 1..].split_once(':')?;
    let seconds = i64::from(hours.parse::<u8>().ok()?) * 3600 + i64::from(minutes.parse::<u8>().ok()?) * 60;
    Some((&text[..sign], if text[sign..].starts_with('+') { seconds } else { -seconds }))
}

fn parse_step(text: &str) -> Result<StepChoice, &'static str> {
    match text {
        "slowest" => Ok(StepChoice::Slowest),
        _ => text.parse().map(StepChoice::Number).map_err(|_| "expected a step's number, or slowest"),
    }
}

fn parse_ranks(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected ranks such as 3 or 0,4-7".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_exact() {
        for (text, expected) in [
            ("0", TimeBound::SinceStart(0)),
            ("2.5s", TimeBound::SinceStart(2_500_000_000)),
            ("1.000000001s", TimeBound::SinceStart(1_000_000_001)),
            ("1m30s", TimeBound::SinceStart(90_000_000_000)),
            ("0.25ms", TimeBound::SinceStart(250_000)),
            ("1970-01-02T00:00:00.5Z", TimeBound::Wall(86_400_500_000_000)),
            ("1970-01-02 00:00:00", TimeBound::Wall(86_400_000_000_000)),
            ("1970-01-02T01:30:00+01:30", TimeBound::Wall(86_400_000_000_000)),
            ("1970-01-01T16:00:00-08:00", TimeBound::Wall(86_400_000_000_000)),
        ] {
            assert_eq!(parse_time_bound(text), Ok(expected), "{text}");
        }
        for text in ["", "5", "12:00", "soon", "1000years", "9999-01-01T00:00:00Z"] {
            assert!(parse_time_bound(text).is_err(), "{text}");
        }
    }
}
