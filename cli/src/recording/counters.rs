//! The options that read the GPU's hardware counters.

use cuflow_inspect::counters::settings::{self, Cycles, Names};

use super::bounds::checked;

#[derive(clap::Args)]
pub struct Counters {
    /// Measure each chosen launch: presets (occupancy, memory, cache, tensor, roofline) or names from `doctor --metrics`
    #[arg(long, value_name = "NAME,...", value_parser = checked::<Names>)]
    metrics: Vec<String>,

    /// Sample where the warps of each chosen launch wait, and why
    #[arg(long)]
    pc_sampling: bool,

    /// Cycles between samples, a power of two [default: 1024]
    #[arg(long, value_name = "CYCLES", requires = "pc_sampling")]
    pc_interval: Option<Cycles>,

    /// Count how often each instruction ran, and how often its branches diverged
    #[arg(long)]
    sass_metrics: bool,
}

impl Counters {
    pub fn is_asked(&self) -> bool {
        !self.metrics.is_empty() || self.pc_sampling || self.sass_metrics
    }

    pub fn variables(&self) -> [(&'static str, Option<String>); 3] {
        [
            (settings::METRICS, (!self.metrics.is_empty()).then(|| self.metrics.join(","))),
            (settings::PC_INTERVAL, self.pc_sampling.then(|| self.pc_interval.unwrap_or_default().to_string())),
            (settings::SASS_METRICS, self.sass_metrics.then(|| "1".into())),
        ]
    }
}
