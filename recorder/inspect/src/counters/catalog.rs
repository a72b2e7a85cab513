//! The metrics that a GPU offers, and the plan of passes that collects some of them.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use super::abi::{self, texts};
use super::claim::Claim;
use super::{c_string, chip_name, presets};
use crate::driver::Handle;
use crate::launch::Launch;
use crate::library::text_of;
use crate::{Result, recorder};

const NAME_WIDTH: usize = 48;

/// A metric's name is a base, such as `dram__bytes_read`, and a suffix, such as `.sum.per_second`.
pub struct Catalog {
    /// Kept for the life of the process.
    evaluator: Handle,
    /// CUPTI may go on reading both.
    _chip: CString,
    _availability: Vec<u8>,
    /// Each base name, with its type of metric.
    bases: BTreeMap<String, u32>,
}

// SAFETY: the evaluator belongs to no thread, and hooks run under one lock.
unsafe impl Send for Catalog {}

pub struct Plan {
    catalog: Catalog,
    /// Each metric's name and unit.
    pub metrics: Vec<(CString, String)>,
    pub config: Vec<u8>,
    pub passes: usize,
}

impl Catalog {
    pub fn of(launch: &Launch) -> Result<Self> {
        let (chip, mut bases) = (chip_name(launch.device)?, BTreeMap::new());
        let availability = Claim::take(launch)?.availability;
        // SAFETY: the image is CUPTI's own, and CUPTI says how many names it gives.
        unsafe {
            let start = abi::HostInitialize {
                profilerType: abi::RANGE_PROFILER,
                pChipName: chip.as_ptr(),
                pCounterAvailabilityImage: availability.as_ptr(),
                ..Default::default()
            };
            let evaluator = start.call()?.pHostObject;
            for kind in [abi::COUNTER, abi::RATIO, abi::THROUGHPUT] {
                let found =
                    abi::BaseMetrics { pHostObject: evaluator, metricType: kind, ..Default::default() }.call()?;
                // Names with a group prefix are for sampling over time, and are left out.
                let names = texts(found.ppMetricNames, found.numMetrics).into_iter().filter(|name| !name.contains('.'));
                bases.extend(names.map(|name| (name, kind)));
            }
            Ok(Self { evaluator, _chip: chip, _availability: availability, bases })
        }
    }

    /// The unit and the description.
    fn describe(&self, name: &str) -> Option<(String, String)> {
        let name = c_string(name);
        let asked = abi::Properties { pHostObject: self.evaluator, pMetricName: name.as_ptr(), ..Default::default() };
        // SAFETY: the name outlives the call, which gives C strings.
        unsafe { asked.call().ok().map(|found| (text_of(found.pDimUnit).into(), text_of(found.pDescription).into())) }
    }

    /// The full name, where a base alone gets its usual suffix. Otherwise, what might have been meant.
    fn complete(&self, name: &str) -> Result<String, Vec<String>> {
        let (base, suffix) = name.split_at(name.find('.').unwrap_or(name.len()));
        let kind = *self.bases.get(base).ok_or_else(|| self.nearest(base))?;
        if suffix.is_empty() {
            return Ok(usual_name(base, kind));
        }
        let c_base = c_string(base);
        let asked = abi::SubMetrics {
            pHostObject: self.evaluator,
            metricType: kind,
            pMetricName: c_base.as_ptr(),
            ..Default::default()
        };
        // SAFETY: the name outlives the call, and CUPTI says how many suffixes it gives.
        let suffixes = unsafe { asked.call().map(|found| texts(found.ppSubMetrics, found.numOfSubmetrics)) };
        match suffixes.unwrap_or_default().iter().any(|known| known == suffix) {
            true => Ok(name.into()),
            false => Err(vec![usual_name(base, kind)]),
        }
    }

    /// The few known names that share the longest start and end with `base`.
    fn nearest(&self, base: &str) -> Vec<String> {
        let distance = |known: &str| {
            let start = known.bytes().zip(base.bytes()).take_while(|(a, b)| a == b).count();
            let end = known.bytes().rev().zip(base.bytes().rev()).take_while(|(a, b)| a == b).count();
            known.len().max(base.len()) - (start + end).min(known.len()).min(base.len())
        };
        let mut near: Vec<_> = self.bases.iter().filter(|(known, _)| 3 * distance(known) < base.len()).collect();
        near.sort_by_key(|(known, _)| distance(known));
        near.into_iter().take(3).map(|(known, &kind)| usual_name(known, kind)).collect()
    }

    /// A line for each preset and each metric, with its name, unit and description.
    pub fn listing(&self) -> String {
        let preset = |name: &str| {
            let metrics = presets::metrics_of(name).unwrap_or_default();
            let offered: Vec<_> = metrics.iter().filter_map(|metric| self.complete(metric).ok()).collect();
            format!("{name:NAME_WIDTH$}  preset: {}\n", offered.join(", "))
        };
        let metric = |(base, &kind): (&String, _)| {
            let name = usual_name(base, kind);
            let (unit, description) = self.describe(&name).unwrap_or_default();
            format!("{name:NAME_WIDTH$}  {} [{unit}]\n", description.replace('\n', " ")).replace(" []", "")
        };
        presets::NAMES.into_iter().map(preset).chain(self.bases.iter().map(metric)).collect()
    }

    /// Names are checked first, since one that CUPTI refuses spoils the evaluator for all.
    fn resolve(&self, wanted: &[String]) -> Vec<String> {
        let mut names = Vec::new();
        for name in wanted {
            match presets::metrics_of(name) {
                Some(preset) => names.extend(preset.iter().filter_map(|name| self.complete(name).ok())),
                None => names.extend(self.complete(name).inspect_err(|near| warn_of_unknown(name, near))),
            }
        }
        let mut seen = std::collections::BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        names
    }

    pub fn plan(self, wanted: &[String]) -> Result<Plan> {
        let with_unit = |name: &String| (c_string(name), self.describe(name).unwrap_or_default().0);
        let metrics: Vec<_> = self.resolve(wanted).iter().map(with_unit).collect();
        if metrics.is_empty() {
            return Err("this GPU has none of the metrics that were asked for".into());
        }
        let evaluator = self.evaluator;
        let mut plan = Plan { catalog: self, metrics, config: Vec::new(), passes: 0 };
        let names = plan.names();
        // All metrics are added in one call. Each call gets passes of its own, and counts by instruction would then all
        // repeat the first.
        let add = abi::AddMetrics {
            pHostObject: evaluator,
            ppMetricNames: names.as_ptr(),
            numMetrics: names.len(),
            ..Default::default()
        };
        // SAFETY: the names outlive the call, and the image has the size that CUPTI asked for.
        unsafe {
            add.call().map_err(|_| "CUPTI cannot collect these metrics for a kernel. Ask for fewer, to find which")?;
            let size = abi::ConfigSize { pHostObject: evaluator, ..Default::default() }.call()?.configImageSize;
            plan.config.resize(size, 0);
            let image = plan.config.as_mut_ptr();
            abi::ConfigImage {
                pHostObject: evaluator,
                configImageSize: size,
                pConfigImage: image,
                ..Default::default()
            }
            .call()?;
            let passes = abi::Passes { configImageSize: size, pConfigImage: image, ..Default::default() };
            plan.passes = passes.call()?.numOfPasses;
        }
        Ok(plan)
    }
}

fn usual_name(base: &str, kind: u32) -> String {
    let suffix = match kind {
        abi::COUNTER => ".sum",
        abi::RATIO if base.ends_with("hit_rate") => ".pct",
        abi::RATIO => ".ratio",
        _ => ".avg.pct_of_peak_sustained_elapsed",
    };
    [base, suffix].concat()
}

fn warn_of_unknown(name: &str, near: &[String]) {
    let guess = if near.is_empty() { String::new() } else { format!("Did you mean {}? ", near.join(" or ")) };
    recorder::warn(&format!("this GPU has no metric {name}. {guess}`cuflow doctor --metrics` lists those that it has"));
}

impl Plan {
    pub fn names(&self) -> Vec<*const c_char> {
        self.metrics.iter().map(|(name, _)| name.as_ptr()).collect()
    }

    /// A value for each metric, from the counters of one kernel.
    pub fn evaluate(&self, counters: &[u8]) -> Result<Vec<f64>> {
        let (names, mut values) = (self.names(), vec![f64::NAN; self.metrics.len()]);
        let evaluate = abi::Evaluate {
            pHostObject: self.catalog.evaluator,
            pCounterDataImage: counters.as_ptr(),
            counterDataImageSize: counters.len(),
            ppMetricNames: names.as_ptr(),
            numMetrics: names.len(),
            pMetricValues: values.as_mut_ptr(),
            ..Default::default()
        };
        // SAFETY: each pointer is to as much as its count says.
        unsafe { evaluate.call() }.map(|_| values)
    }
}
