//! The options that bound a recording: in disk space, and in time.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use cuflow_job::folder::{Recording, Snapshots, recordings};
use cuflow_job::live::{is_live, slots_path};
use cuflow_job::settings::{self, Capture, Rotation, Sampling, Size, StallLimits, Time};
use indicatif::HumanBytes;

use crate::terminal::{self, counted};

/// Keeps the text as it was typed, for the recorder to read with the same parser.
pub fn checked<T: FromStr<Err: Display>>(text: &str) -> Result<String, String> {
    text.parse::<T>().map(|_| text.into()).map_err(|why| why.to_string())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Leaving it on")]
pub struct Bounds {
    /// Close each file as a segment at this size or age, such as 64MiB or 5m
    #[arg(long, value_name = "SIZE|TIME", value_parser = checked::<Rotation>)]
    rotate: Option<String>,

    /// Drop the oldest segments to keep the folder within this size, such as 2GiB
    #[arg(long, value_name = "SIZE", value_parser = checked::<Size>)]
    keep: Option<String>,

    /// Save the recent past of every rank after a stall: gap=TIME on the GPU, range=TIME, or range:NAME=TIME
    #[arg(long, value_name = "STALL", value_parser = checked::<StallLimits>)]
    snapshot_when: Vec<String>,

    /// How much from before the stall to save [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = checked::<Time>, requires = "snapshot_when")]
    snapshot_last: Option<String>,

    /// The least time between two such snapshots [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = checked::<Time>, requires = "snapshot_when")]
    cooldown: Option<String>,

    /// Record nothing until this long after each process has started
    #[arg(long, value_name = "TIME", value_parser = checked::<Time>)]
    delay: Option<String>,

    /// Stop this long after each start; the program runs on
    #[arg(long, value_name = "TIME", value_parser = checked::<Time>)]
    duration: Option<String>,

    /// Record nothing until `cuflow ctl DIR start`, or the program's own start
    #[arg(long)]
    paused: bool,

    /// Record only between cudaProfilerStart and cudaProfilerStop, or inside each NVTX range of this name
    #[arg(long, value_name = "profiler|range:NAME", value_parser = checked::<Capture>)]
    capture: Option<String>,

    /// Record the first part of each period of the wall clock, such as 1s/30s
    #[arg(long, value_name = "ON/PERIOD", value_parser = checked::<Sampling>)]
    sample: Option<String>,

    /// With --light, attach CUPTI for the first part of each period of the wall clock, such as 1s/60s
    #[arg(long, value_name = "ON/PERIOD", value_parser = checked::<Sampling>, requires = "light")]
    detail: Option<String>,
}

impl Bounds {
    pub fn variables(&self) -> [(&'static str, Option<String>); 11] {
        [
            (settings::ROTATE, self.rotate.clone()),
            (settings::KEEP, self.keep.clone()),
            (settings::SNAPSHOT_WHEN, (!self.snapshot_when.is_empty()).then(|| self.snapshot_when.join(","))),
            (settings::SNAPSHOT_LAST, self.snapshot_last.clone()),
            (settings::COOLDOWN, self.cooldown.clone()),
            (settings::DELAY, self.delay.clone()),
            (settings::DURATION, self.duration.clone()),
            (settings::PAUSED, self.paused.then(|| "1".into())),
            (settings::CAPTURE, self.capture.clone()),
            (settings::SAMPLE, self.sample.clone()),
            (settings::DETAIL, self.detail.clone()),
        ]
    }

    /// Fails for options that cannot both be met.
    pub fn check(&self) -> anyhow::Result<()> {
        let (rotate, keep) = (self.rotate.as_deref().map(str::parse), self.keep.as_deref().map(str::parse::<Size>));
        if let (Some(Ok(Rotation::Size(segment))), Some(Ok(keep))) = (rotate, keep) {
            let has_room = keep.bytes / 2 >= segment.bytes;
            anyhow::ensure!(has_room, "--keep must be at least twice --rotate, or no closed segment would stay");
        }
        Ok(())
    }

    /// `--keep` drops the oldest segments of the folder, whichever run wrote them.
    pub fn warn_of_earlier_runs(&self, folder: &Path) {
        let Some(keep) = &self.keep else { return };
        let files = recordings(folder).unwrap_or_default();
        // Other ranks of this job may have started first.
        let running = Vec::from_iter(files.iter().filter(|file| is_live(&file.path)).map(process_name));
        // A killed process's last file becomes a segment.
        let can_be_dropped = |file: &&Recording| file.is_segment || slots_path(&file.path).exists();
        let earlier = files.iter().filter(can_be_dropped).filter(|file| !running.contains(&process_name(file)));
        let (count, bytes) = earlier.fold((0, 0), |(count, bytes), file| (count + 1, bytes + file.bytes));
        let snapshots = if running.is_empty() { Snapshots::of(folder).automatic().len() as u64 } else { 0 };
        let parts = [
            (count > 0).then(|| format!("{} ({})", counted(count, "segment", "segments"), HumanBytes(bytes))),
            (snapshots > 0).then(|| counted(snapshots, "automatic snapshot", "automatic snapshots")),
        ];
        if parts.iter().any(Option::is_some) {
            terminal::warn(format_args!(
                "{} holds {} of an earlier run, which --keep {keep} may drop. To keep that run, record to another folder",
                folder.display(),
                Vec::from_iter(parts.into_iter().flatten()).join(" and ")
            ));
        }
    }

    /// The job will close files that can be compressed while it runs.
    pub fn needs_compression(&self) -> bool {
        self.rotate.is_some() || self.keep.is_some() || !self.snapshot_when.is_empty()
    }
}

/// `HOST-rankN-PID`, with which the names of all files of one process begin.
fn process_name(file: &Recording) -> Option<&std::ffi::OsStr> {
    file.path.file_prefix()
}
