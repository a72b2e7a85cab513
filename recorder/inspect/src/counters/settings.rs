//! The variables behind `--metrics`, `--pc-sampling` and `--sass-metrics`.

use std::fmt;
use std::str::FromStr;

use super::presets;

pub const METRICS: &str = "CUFLOW_METRICS";
/// Sampling is on if it is set.
pub const PC_INTERVAL: &str = "CUFLOW_PC_INTERVAL";
pub const SASS_METRICS: &str = "CUFLOW_SASS_METRICS";
/// Between `doctor` and its probe: a file for the list of all that the GPU offers.
pub const LISTING: &str = "CUFLOW_INTERNAL_METRIC_LIST";

pub const NOT_OPTIMIZED: &str = "--checkpoint-optimize cannot go with --metrics, --pc-sampling or --sass-metrics: \
    they allocate GPU memory between restores, which an optimized checkpoint does not survive. Leave it out";

/// Presets and metrics, with commas between them. Only the GPU can tell whether a metric exists.
#[derive(Clone)]
pub struct Names(pub Vec<String>);

impl FromStr for Names {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let checked = |name: &str| {
            let is_metric =
                name.contains("__") && name.chars().all(|it| it.is_ascii_alphanumeric() || "_.".contains(it));
            (is_metric || presets::metrics_of(name).is_some()).then(|| name.into()).ok_or_else(|| {
                let presets = presets::NAMES.join(", ");
                format!("{name:?} is neither a preset ({presets}) nor a metric; `cuflow doctor --metrics` lists those")
            })
        };
        list.split(',').map(str::trim).map(checked).collect::<Result<_, _>>().map(Self)
    }
}

/// Cycles between two samples of one multiprocessor.
#[derive(Clone, Copy)]
pub struct Cycles(u32);

impl Cycles {
    pub(super) fn power(self) -> u32 {
        self.0.ilog2()
    }
}

impl Default for Cycles {
    fn default() -> Self {
        Self(1024)
    }
}

impl FromStr for Cycles {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cycles = text.parse().ok().filter(|&cycles: &u32| cycles.is_power_of_two() && cycles >= 32);
        cycles.map(Self).ok_or_else(|| "give a power of two from 32 to 2147483648, such as 8192".into())
    }
}

impl fmt::Display for Cycles {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
