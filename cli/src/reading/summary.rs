//! What some inputs hold, and whether they are whole. As JSON, this is the output of `check`.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use cuflow_format::{Health, NoteKind};
use cuflow_timeline::{Census, Counts, Process, View};
use serde::Serialize;

use super::hang::Waiting;
use super::inputs::{self, Opened};
use crate::terminal::{self, counted, plain};

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    pub dropped: u64,
    /// Stretches of files, and whole files, that could not be read.
    pub damaged: usize,
    /// Every file was closed by its writer.
    pub finished: bool,
    /// A GPU had stopped finishing work.
    pub hung: bool,
    pub waiting: Option<Waiting>,
    /// RFC 3339.
    pub start: Option<String>,
    pub duration_ns: i64,
    pub processes: Vec<ProcessSummary>,
    /// Why the trace is not whole. Each is one line, safe to print.
    pub findings: Vec<String>,
    /// What was left out on purpose.
    pub omissions: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct ProcessSummary {
    pub name: String,
    pub host: String,
    pub pid: i64,
    pub rank: Option<u32>,
    pub gpus: Vec<String>,
    pub files: Vec<String>,
    #[serde(flatten)]
    pub counts: Counts,
    #[serde(skip)]
    pub title: String,
    /// CUPTI was attached, so a lack of GPU work means that there was none.
    #[serde(skip)]
    pub attached: bool,
    #[serde(skip)]
    pub has_gaps: bool,
}

/// A file can be damaged in thousands of places.
const DAMAGE_SHOWN: usize = 3;

/// Events that can be read in a few tens of milliseconds.
const READ_AT_ONCE: u64 = 250_000;

impl Summary {
    /// Of all of some files and folders: exact, unless reading them would keep the user waiting.
    pub fn of_paths(paths: &[PathBuf]) -> Result<Self> {
        let opened = inputs::open(paths)?;
        let view = opened.timeline.everything();
        let quick = Self::quick(&opened, &view);
        let is_small = quick.counts.events() <= READ_AT_ONCE;
        Ok(if is_small { Self::exact(&opened, &view) } else { quick.with(Waiting::find(&view)) })
    }

    /// From headers and tables alone: see [`View::quick_census`].
    pub fn quick(opened: &Opened, view: &View) -> Self {
        Self::new(opened, view, view.quick_census())
    }

    /// As [`Summary::quick`], and reads the end of each process to find a hang, whose work is in no output.
    pub fn with_hang(opened: &Opened, view: &View) -> Self {
        let waiting = Waiting::find(view);
        Self::quick(opened, view).with(waiting)
    }

    /// Reads every selected event.
    pub fn exact(opened: &Opened, view: &View) -> Self {
        let progress = terminal::progress("Checking", view.quick_census().into_iter().sum::<Counts>().events());
        // First, so that any damage that it meets is reported.
        let waiting = Waiting::find(view);
        Self::new(opened, view, view.census(&|rows| progress.inc(rows))).with(waiting)
    }

    fn with(mut self, waiting: Option<Waiting>) -> Self {
        let hang = waiting.as_ref().filter(|waiting| waiting.is_hang());
        self.findings.splice(..0, hang.map(|hang| format!("hang: {}", hang.summary)));
        Self { hung: hang.is_some(), waiting, ..self }
    }

    fn new(opened: &Opened, view: &View, census: Census) -> Self {
        let timeline = &opened.timeline;
        let start = timeline.wall_start().and_then(|start| u64::try_from(start).ok());
        let mut summary = Self {
            counts: census.iter().copied().sum(),
            dropped: 0,
            damaged: opened.unreadable.len(),
            finished: true,
            hung: false,
            waiting: None,
            start: start.map(|at| humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(at)).to_string()),
            duration_ns: view.span().duration().max(0),
            processes: Vec::new(),
            findings: opened.unreadable.clone(),
            omissions: Vec::new(),
            notes: Vec::new(),
        };
        for (place, input) in timeline.inputs().iter().enumerate() {
            summary.add_file(&input.path.display().to_string(), input.store.health(), &timeline.damage(place));
        }
        for (process, counts) in view.processes().zip(census) {
            let files = process.inputs.iter().map(|&input| timeline.inputs()[input].path.display().to_string());
            summary.add_process(process, counts, files.collect(), start.is_some());
        }
        summary.add_counts();
        summary.notes.extend(cuflow_report::distortion(view));
        for line in summary.findings.iter_mut().chain(&mut summary.omissions).chain(&mut summary.notes) {
            *line = plain(line);
        }
        summary
    }

    fn add_file(&mut self, name: &str, health: &Health, damage: &[cuflow_format::Damage]) {
        for (source, health) in &health.inherited {
            self.add_file(&format!("{name}: its source {source}"), health, &health.damage);
        }
        self.finished &= health.finished;
        self.damaged += damage.len();
        self.findings.extend(damage.iter().take(DAMAGE_SHOWN).map(|damage| format!("{name}: {damage}")));
        if damage.len() > DAMAGE_SHOWN {
            self.findings.push(format!("{name}: damaged in {} places in all", damage.len()));
        }
        let state = if health.live { "its process is still running" } else { "it was cut short or never closed" };
        if health.tail_missing {
            self.findings.push(format!("{name}: unfinished: {state}, so its last events may be missing"));
        } else if !health.finished {
            self.notes.push(format!("{name}: not closed, but nothing is missing"));
        }
    }

    fn add_process(&mut self, process: &Process, counts: Counts, files: Vec<String>, has_wall_clock: bool) {
        let name = files.last().map_or("", String::as_str);
        let mut totals: Vec<(NoteKind, &str, u64)> = Vec::new();
        for note in &process.notes {
            match totals.iter_mut().rev().take(64).find(|(kind, text, _)| (*kind, *text) == (note.kind, &note.text)) {
                Some((_, _, count)) => *count = count.saturating_add(note.count),
                None => totals.push((note.kind, &note.text, note.count)),
            }
        }
        for (kind, text, count) in totals {
            let records = counted(count, "record", "records");
            match kind {
                NoteKind::Dropped => {
                    self.dropped = self.dropped.saturating_add(count);
                    self.findings.push(format!("{name}: dropped {records}: {text}"));
                }
                NoteKind::Incomplete => self.findings.push(format!("{name}: incomplete: {text}")),
                NoteKind::Attached if count > 1 => self.notes.push(format!("{name}: {text}, attached {count} times")),
                NoteKind::Skipped => self.omissions.push(format!("{name}: skipped {records}: {text}")),
                NoteKind::LastSeen => {}
                _ => self.notes.push(format!("{name}: {text}")),
            }
        }
        if has_wall_clock && !process.has_wall_clock() && process.span().is_timed() {
            self.omissions.push(format!("{name}: it has no wall clock, so it is shown as starting with the others"));
        }
        self.processes.push(ProcessSummary {
            name: process.name.clone(),
            host: process.host.clone(),
            pid: process.pid,
            rank: process.rank,
            gpus: process.devices.keys().filter_map(|&id| process.device_name(id)).map(String::from).collect(),
            files,
            counts,
            title: plain(&process.title()),
            has_gaps: process.notes.iter().any(|note| note.kind == NoteKind::Gap),
            attached: process.notes.iter().any(|note| note.kind == NoteKind::Attached),
        });
    }

    fn add_counts(&mut self) {
        let Counts { untimed, unlinked, skewed, open, unknown, .. } = self.counts;
        let events = |count| counted(count, "event", "events");
        let operations = |count| counted(count, "GPU operation", "GPU operations");
        let add = |list: &mut Vec<String>, count, line| list.extend((count > 0).then_some(line));
        add(&mut self.findings, untimed, format!("untimed: {} with no measured start or end", events(untimed)));
        add(&mut self.omissions, unknown, format!("skipped {} that only a newer cuflow reads", events(unknown)));
        add(&mut self.notes, unlinked, format!("unlinked: {} with no recorded launch", operations(unlinked)));
        add(&mut self.notes, skewed, format!("skewed: {} timed before the launch", operations(skewed)));
        add(
            &mut self.notes,
            open,
            format!("open: {} that never ended", counted(open, "range or call", "ranges or calls")),
        );
    }
}
