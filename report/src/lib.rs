//! A timeline as tables that say where the time went.
//!
//! Each [`Section`] names the [`Accumulator`](cuflow_analysis::Accumulator)s that it needs. One [`Pass`] feeds them
//! every event, and the section then makes a [`Table`] of their facts. A table knows the unit of each column, so no
//! section has any code for the terminal, JSON, CSV or HTML.
//!
//! ```
//! use cuflow_format::{Encoder, Interval, Kernel, SourceId, TraceFile, Writer};
//! use cuflow_report::{Report, Section};
//! use cuflow_timeline::{Input, Timeline};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("example.cuflow");
//! let mut writer = Writer::new(std::fs::File::create(&path)?)?;
//! let mut process = Encoder::new(SourceId(1));
//! let name = process.symbol(b"saxpy");
//! process.push(Kernel { time: Interval::new(100, 250), name, ..Kernel::default() });
//! process.write_all(&mut writer)?;
//! writer.finish()?;
//!
//! let timeline = Timeline::new(vec![Input { store: Box::new(TraceFile::open(&path)?), path }]);
//! let view = timeline.everything();
//! let report = Report::new(&view, &view.plan(&|_| {}), &[Section::named("kernels").unwrap()], &|_| {});
//! let mut csv = Vec::new();
//! report.tables[0].write_csv(&mut csv)?;
//! assert!(String::from_utf8(csv)?.contains("saxpy,saxpy,1,150,"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cells;
pub mod diff;
pub mod hang;
mod overview;
mod render;
mod sections;
mod table;
pub mod whatif;

use std::collections::BTreeSet;

use cuflow_analysis::Pass;
use cuflow_format::Interval;
use cuflow_meaning::words;
use cuflow_timeline::{Plan, View};

pub use cells::Cell;
pub use render::Detail;
pub use sections::phases::PHASES_WITH_IDS;
pub use sections::{SECTIONS, Section};
pub use table::{Table, Unit};

/// Some tables, and what a reader must know to trust them.
#[derive(Default)]
pub struct Report {
    pub title: String,
    /// Sentences that go before the tables.
    pub headline: Vec<String>,
    /// JSON has the headline and the footer too, as `summary`.
    pub has_summary: bool,
    /// Single values for JSON, by key.
    pub figures: Vec<(&'static str, Cell)>,
    /// Why the figures may be wrong, such as dropped events.
    pub caveats: Vec<String>,
    /// What was left out of them on purpose: see [`distortion`].
    pub left_out: Vec<String>,
    pub tables: Vec<Table>,
    /// The last line.
    pub footer: Option<String>,
}

/// The options that select a recent window of detail of a recording by `--light`.
fn exact_window(view: &View) -> Option<String> {
    // The options are rounded outwards, to microseconds.
    let inside = |time: Interval| Interval::new(time.start + 1000, time.end - 1000);
    view.recent_detail().map(|time| sections::findings::window(inside(time)))
}

/// What to do for an answer that needs the time of every kernel.
pub fn how_to_time_all(view: &View) -> String {
    exact_window(view).map_or("Record without --light, or with --detail".into(), |window| format!("Add {window}"))
}

/// Says what [`View::undistorted`] leaves out, or what is only estimated, if anything.
pub fn distortion(view: &View) -> Option<String> {
    if view.has_estimates() {
        let text = "--light counts every launch but times only some, so GPU times are estimates. --section kernels gives their errors";
        return Some(exact_window(view).map_or(text.into(), |window| format!("{text}, and {window} has exact times")));
    }
    let of_process =
        |process| cuflow_timeline::Process::inspections(process).filter(move |it| view.reaches(process, it.0));
    let (times, causes): (Vec<_>, BTreeSet<_>) = view.processes().flat_map(of_process).unzip();
    let stretches = words::counted(times.len() as u64, "stretch", "stretches");
    let total = words::time(times.iter().map(|time| time.duration()).fold(0, i64::saturating_add));
    let causes = causes.into_iter().take(8).collect::<Vec<_>>().join(" and ");
    let is_cut = view.processes().any(cuflow_timeline::Process::ends_in_an_inspection);
    let cut = if is_cut { ". A process's recording ends during one, so that one has no result" } else { "" };
    let has_capture = view.timeline().processes().iter().any(|it| it.is_capture_only)
        && view.processes().all(|it| !it.is_capture_only);
    let capture =
        has_capture.then(|| "the trace of the graphs' capture serves only to say what their kernels are".into());
    (!times.is_empty()).then(|| {
        format!("times are distorted by {causes} in {stretches}, {total} in all. Statistics leave out the GPU work and calls in them; ranges around them look longer{cut}")
    }).or(capture)
}

impl Report {
    /// Reads the view once, however many sections there are. `progress` is told of events as they are read.
    pub fn new(view: &View, plan: &Plan, sections: &[&Section], progress: &(dyn Fn(u64) + Sync)) -> Self {
        let mut pass = Pass::new(view);
        sections.iter().for_each(|section| (section.needs)(&mut pass));
        let facts = pass.run(plan, progress);
        let mut tables: Vec<_> = sections.iter().map(|section| section.make(&facts)).collect();
        if let [Table { follow_up: Some(follow_up), .. }] = tables[..] {
            tables.push(follow_up.make(&facts));
        }
        let has_headline =
            sections.iter().any(|section| section.name == sections::findings::SECTION.name) && sections.len() > 1;
        let headline = if has_headline { overview::headline(&facts) } else { Vec::new() };
        Self { headline, tables, left_out: distortion(view).into_iter().collect(), ..Self::default() }
    }
}
