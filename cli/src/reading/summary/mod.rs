//! What some inputs hold, and whether they are whole. As JSON, this is the output of `check`.

pub mod ranks;

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use cuflow_analysis::hang::Waiting;
use cuflow_format::{Health, NoteKind, Subject};
use cuflow_job::settings::{MARKS_LOST, WHY_MARKS_ARE_LOST};
use cuflow_timeline::{Counts, CountsByProcess, MissingWork, Process, View};
use serde::Serialize;

use self::ranks::{Cause, Shortfall};
use super::inputs::{self, Opened};
use crate::terminal::{self, counted, plain};

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    pub dropped: u64,
    /// Stretches of files, and whole files, that could not be read.
    pub damaged: usize,
    /// Launches whose GPU work should be in the trace, and is not.
    pub missing_work: u64,
    /// The missing ranks of the latest run that lacks some.
    pub missing_ranks: Vec<u32>,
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
    pub run: Option<usize>,
    /// As exports show it.
    pub command: String,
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
    #[serde(skip)]
    pub has_pytorch_marks: bool,
    #[serde(skip)]
    pub has_full_command: bool,
    #[serde(skip)]
    pub has_command_values: bool,
}

/// A file can be damaged in thousands of places.
const DAMAGE_SHOWN: usize = 3;

/// NVTX domains are numbered from 1 as they are made, and a program has a few.
const DOMAINS_SEARCHED: i64 = 256;

/// Events that can be read in a few tens of milliseconds.
const READ_AT_ONCE: u64 = 250_000;

impl Summary {
    /// Other ranks may be still to come, or on other hosts, so none counts as missing.
    pub fn of_paths(paths: &[PathBuf]) -> Result<Self> {
        let mut opened = inputs::open(paths)?;
        opened.has_chosen_ranks = true;
        let view = opened.timeline.everything();
        let is_small = view.quick_counts().into_iter().sum::<Counts>().events() <= READ_AT_ONCE;
        Ok(if is_small { Self::exact(&opened, &view) } else { Self::with_hang(&opened, &view) })
    }

    /// From headers and tables alone: see [`View::quick_counts`].
    pub fn quick(opened: &Opened, view: &View) -> Self {
        Self::new(opened, view, view.quick_counts())
    }

    /// As [`Summary::quick`], and reads enough calls to find a hang and missing work, which no output shows.
    pub fn with_hang(opened: &Opened, view: &View) -> Self {
        let (waiting, missing) = (waiting_by_run(view), view.quick_missing_work());
        Self::quick(opened, view).with_missing_work(&missing).with_waiting(waiting)
    }

    /// Reads every selected event.
    pub fn exact(opened: &Opened, view: &View) -> Self {
        let progress = terminal::progress("Checking", view.quick_counts().into_iter().sum::<Counts>().events());
        // These run before the summary is made, so that any damage that they meet is reported.
        let (waiting, (by_process, missing)) = (waiting_by_run(view), view.check(&|rows| progress.inc(rows)));
        Self::new(opened, view, by_process).with_missing_work(&missing).with_waiting(waiting)
    }

    /// The latest run that hangs is told of in full, and is the first finding.
    fn with_waiting(mut self, mut all: Vec<Waiting>) -> Self {
        all.sort_by_key(Waiting::is_hang);
        let hangs = all.iter().rev().filter(|waiting| waiting.is_hang());
        self.findings.splice(..0, hangs.map(|hang| format!("hang: {}", hang.summary)));
        let waiting = all.pop();
        Self { hung: waiting.as_ref().is_some_and(Waiting::is_hang), waiting, ..self }
    }

    fn with_missing_work(mut self, by_process: &[MissingWork]) -> Self {
        let launches = |count| counted(count, "launch", "launches");
        for (process, missing) in self.processes.iter().zip(by_process).filter(|(_, missing)| missing.lost > 0) {
            let when = match missing.has_kernels {
                true => format!("the first is at {}", terminal::duration(missing.first_lost)),
                false => "the trace has none of its kernels".into(),
            };
            let (name, pid) = (process.files.last().map_or("", String::as_str), process.pid);
            let (kernels, copies) = (missing.lost - missing.lost_copies, missing.lost_copies);
            let lines = [
                (kernels > 0).then(|| format!("{} with no kernel; {when}", launches(kernels))),
                (copies > 0).then(|| format!("{} with no copy on the GPU", counted(copies, "copy call", "copy calls"))),
            ];
            for line in lines.into_iter().flatten() {
                self.findings.push(plain(&format!("{name}: missing GPU work: pid {pid} made {line}")));
            }
            self.missing_work += missing.lost;
        }
        let explained = by_process.iter().map(|missing| missing.explained).sum();
        self.notes.extend((explained > 0).then(|| {
            format!("no GPU work: {} that ran beyond an edge of the trace, or ran nothing", launches(explained))
        }));
        self
    }

    fn new(opened: &Opened, view: &View, by_process: CountsByProcess) -> Self {
        let timeline = &opened.timeline;
        let start = timeline.wall_start().and_then(|start| u64::try_from(start).ok());
        let mut summary = Self {
            counts: by_process.iter().copied().sum(),
            dropped: 0,
            damaged: opened.unreadable.len(),
            missing_work: 0,
            missing_ranks: Vec::new(),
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
        for (index, input) in timeline.input_indexes().zip(timeline.inputs()) {
            summary.add_file(&input.path.display().to_string(), input.store.health(), &timeline.damage(index));
        }
        for (process, counts) in view.processes().zip(by_process) {
            let files = process.inputs.iter().map(|&input| timeline.input(input).path.display().to_string());
            summary.add_process(process, counts, files.collect(), start.is_some());
        }
        for shortfall in view.split_by_run().iter().filter_map(|run| Shortfall::of(opened, run)) {
            let lines = match shortfall.cause {
                Cause::Lost => &mut summary.findings,
                Cause::NotProfiled => &mut summary.omissions,
                Cause::NotGiven | Cause::Unranked => &mut summary.notes,
            };
            lines.push(shortfall.describe());
            summary.missing_ranks = shortfall.missing;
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
                NoteKind::Incomplete => {
                    // An export has its source's count.
                    self.dropped = self.dropped.saturating_add(count);
                    self.findings.push(format!("{name}: incomplete: {text}"));
                }
                NoteKind::Attached if count > 1 => self.notes.push(format!("{name}: {text}, attached {count} times")),
                NoteKind::Skipped => self.omissions.push(format!("{name}: skipped {records}: {text}")),
                NoteKind::Detail => {
                    self.notes.push(format!("{name}: {text} in {}", counted(count, "window", "windows")))
                }
                NoteKind::LastSeen => {}
                _ => self.notes.push(format!("{name}: {text}")),
            }
        }
        if has_wall_clock && !process.has_wall_clock() && process.span().is_timed() {
            let line = format!("{name}: it has no wall clock, so it is shown as starting with the others");
            // An archive may hold many such processes.
            self.omissions.extend((self.omissions.last() != Some(&line)).then_some(line));
        }
        let description = process.description.as_ref().map(|batch| (batch, batch.rows[0]));
        if description
            .is_some_and(|(batch, row)| batch.args(row.args).iter().any(|it| batch.text(it.key) == MARKS_LOST))
        {
            self.omissions.push(format!("{name}: --pytorch marked nothing in this process: {WHY_MARKS_ARE_LOST}"));
        }
        let has_full_command = description.is_some_and(|(_, row)| row.full_command);
        let is_pytorch = |domain| process.label(Subject::Domain, domain, None) == Some("PyTorch");
        self.processes.push(ProcessSummary {
            name: process.name.clone(),
            host: process.host.clone(),
            pid: process.pid,
            rank: process.rank,
            run: process.run,
            command: process.command.clone(),
            gpus: process.devices.keys().filter_map(|&id| process.device_name(id)).map(String::from).collect(),
            files,
            counts,
            title: plain(&process.title()),
            has_gaps: process.notes.iter().any(|note| note.kind == NoteKind::Gap),
            has_pytorch_marks: counts.ranges > 0 && (1..=DOMAINS_SEARCHED).any(is_pytorch),
            has_full_command,
            has_command_values: process.has_command_values,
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

/// What is waited for in each run that has unfinished GPU work, oldest first.
fn waiting_by_run(view: &View) -> Vec<Waiting> {
    let has_several = view.timeline().runs().len() > 1;
    let find = |run: &View| {
        let mut waiting = Waiting::find(run)?;
        let number = run.processes().next()?.run.filter(|_| has_several);
        waiting.summary.insert_str(0, &number.map(|number| format!("in run {number}, ")).unwrap_or_default());
        Some(waiting)
    };
    view.split_by_run().iter().filter_map(find).collect()
}
