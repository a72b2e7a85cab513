//! `--metrics`: the range profiler, with a run of the launch for each pass that it needs.
//!
//! CUPTI can replay a kernel itself, but then leaves the cache as its own restoring did, and the kernel off the timeline.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cuflow_format::{Interval, Metric, Number};

use super::cache::Evictor;
use super::catalog::{Catalog, Plan};
use super::claim::Claim;
use super::settings::Names;
use super::{TracingPause, abi, check_cupti};
use crate::driver::Handle;
use crate::instrument::{Instrument, Next};
use crate::launch::Launch;
use crate::{Result, recorder};

pub struct Metrics {
    wanted: Names,
    listing: Option<PathBuf>,
    /// By device. A failure is kept, so that later launches pay for no checkpoint.
    plans: BTreeMap<u32, Result<Plan>>,
    session: Option<Session>,
}

/// The profiler, switched on for one launch.
struct Session {
    profiler: Handle,
    is_counting: bool,
    counters: Vec<u8>,
    evictor: Option<Evictor>,
    _tracing_pause: TracingPause,
    _claim: Claim,
}

// SAFETY: it lives within one launch, on that launch's thread.
unsafe impl Send for Session {}

impl Metrics {
    pub fn new(wanted: Names, listing: Option<PathBuf>) -> Self {
        Self { wanted, listing, plans: BTreeMap::new(), session: None }
    }

    fn plan(&mut self, launch: &Launch) -> Result<&Plan> {
        let plan = self.plans.entry(launch.device).or_insert_with(|| {
            let catalog = Catalog::of(launch)?;
            if let Some(path) = &self.listing {
                std::fs::write(path, catalog.listing()).map_err(|error| format!("{}: {error}", path.display()))?;
            }
            let plan = catalog.plan(&self.wanted.0)?;
            recorder::remark(&format!(
                "metrics on GPU {}: {}, passes: {}",
                launch.device,
                plan.metrics.len(),
                plan.passes
            ));
            Ok(plan)
        });
        plan.as_ref().map_err(String::clone)
    }
}

/// CUPTI 12.8 knows no metric's suffixes, and counts nothing in the runs that we make.
fn check_version() -> Result {
    const CUDA_13_0: u32 = 130_000;
    let advice = "it needs CUPTI 13, and a driver for CUDA 13. Run `pip install nvidia-cuda-cupti` in an environment of its own, \
                and set CUFLOW_CUPTI to the libcupti in it";
    if recorder::cupti_version() < CUDA_13_0 { Err(advice.into()) } else { Ok(()) }
}

impl Instrument for Metrics {
    fn flag(&self) -> &'static str {
        "--metrics"
    }

    fn refusal(&self) -> Option<String> {
        check_version().err().or_else(|| super::refusal(self.plans.values()))
    }

    fn repeats(&mut self, launch: &Launch) -> Result<bool> {
        check_version().and_then(|()| check_cupti())?;
        // The plan waits for this instrument's turn, since making it before any sampling would spoil that.
        match self.plans.get(&launch.device) {
            Some(Err(cause)) => Err(cause.clone()),
            _ => Ok(true),
        }
    }

    fn before(&mut self, launch: &Launch, run: u32) -> Result {
        if run == 0 {
            return self.plan(launch).map(drop);
        }
        if self.session.is_none() {
            self.session = Some(Session::open(self.plan(launch)?, launch)?);
        }
        self.session.as_mut().map_or(Ok(()), Session::start)
    }

    fn after(&mut self, launch: &Launch, run: u32) -> Result<Next> {
        let Some(session) = &mut self.session else { return Ok(Next::Again) };
        if session.stop()? {
            return Ok(Next::Done);
        }
        match run as usize <= self.plan(launch)?.passes {
            true => Ok(Next::Again),
            false => Err("CUPTI asked for more passes than it had planned".into()),
        }
    }

    fn end(&mut self, launch: &Launch, is_complete: bool) -> Result {
        let Some(mut session) = self.session.take().filter(|_| is_complete) else { return Ok(()) };
        let plan = self.plan(launch)?;
        let values = plan.evaluate(session.decode()?)?;
        let time = Interval::new(launch.time, recorder::now());
        recorder::write(|rows| {
            for ((name, unit), value) in plan.metrics.iter().zip(values) {
                let is_count = value.fract() == 0.0 && (0.0..2f64.powi(53)).contains(&value);
                let number = if is_count { Number::Uint(value as u64) } else { Number::Float(value) };
                rows.push_with(|row| Metric {
                    time,
                    correlation: Some(launch.correlation),
                    device: launch.device,
                    kernel: launch.symbol,
                    name: row.text(name.as_bytes()),
                    value: value.is_finite().then_some(number),
                    unit: row.text(unit),
                });
            }
        });
        Ok(())
    }
}

impl Session {
    fn open(plan: &Plan, launch: &Launch) -> Result<Self> {
        let (_claim, _tracing_pause, names) = (Claim::take(launch)?, TracingPause::begin()?, plan.names());
        let evictor = Evictor::new(launch).inspect_err(|cause| {
            recorder::warn(&format!("the cache is not emptied between passes, so memory metrics may be off: {cause}"));
        });
        // SAFETY: the images have the sizes given, and outlive the profiler, which dropping the session disables.
        unsafe {
            let profiler = abi::RangeEnable { ctx: launch.context, ..Default::default() }.call()?.pRangeProfilerObject;
            let mut session = Self {
                profiler,
                is_counting: false,
                counters: Vec::new(),
                evictor: evictor.ok(),
                _tracing_pause,
                _claim,
            };
            let sized = abi::DataSize {
                pRangeProfilerObject: profiler,
                pMetricNames: names.as_ptr(),
                numMetrics: names.len(),
                maxNumOfRanges: 1,
                maxNumRangeTreeNodes: 1,
                ..Default::default()
            };
            let size = sized.call()?.counterDataSize;
            session.counters.resize(size, 0);
            let counters = session.counters.as_mut_ptr();
            abi::DataInitialize {
                pRangeProfilerObject: profiler,
                counterDataSize: size,
                pCounterData: counters,
                ..Default::default()
            }
            .call()?;
            abi::RangeConfig {
                pRangeProfilerObject: profiler,
                configSize: plan.config.len(),
                pConfig: plan.config.as_ptr(),
                counterDataImageSize: size,
                pCounterDataImage: counters,
                range: abi::AUTO_RANGE,
                replayMode: abi::USER_REPLAY,
                maxRangesPerPass: 1,
                numNestingLevels: 1,
                minNestingLevel: 1,
                targetNestingLevel: 1,
                ..Default::default()
            }
            .call()?;
            Ok(session)
        }
    }

    fn start(&mut self) -> Result {
        self.evictor.iter().try_for_each(Evictor::evict)?;
        // SAFETY: the profiler is enabled.
        unsafe { abi::RangeStart { pRangeProfilerObject: self.profiler, ..Default::default() }.call() }?;
        self.is_counting = true;
        Ok(())
    }

    /// Whether that was the last pass.
    fn stop(&mut self) -> Result<bool> {
        self.is_counting = false;
        // SAFETY: the profiler is enabled.
        let stopped = unsafe { abi::RangeStop { pRangeProfilerObject: self.profiler, ..Default::default() }.call() }?;
        Ok(stopped.isAllPassSubmitted != 0)
    }

    fn decode(&mut self) -> Result<&[u8]> {
        // SAFETY: the profiler is enabled, and the image has the size given.
        let (decoded, info) = unsafe {
            let decoded = abi::Decode { pRangeProfilerObject: self.profiler, ..Default::default() }.call()?;
            let (image, size) = (self.counters.as_ptr(), self.counters.len());
            (
                decoded,
                abi::DataInfo { pCounterDataImage: image, counterDataImageSize: size, ..Default::default() }.call()?,
            )
        };
        match info.numTotalRanges + decoded.numOfRangeDropped {
            1 if info.numTotalRanges == 1 => Ok(&self.counters),
            kernels => Err(format!("CUPTI counted {kernels} kernels for one launch")),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.is_counting {
            _ = self.stop();
        }
        // SAFETY: the profiler is enabled, and is not used again.
        _ = unsafe { abi::RangeDisable { pRangeProfilerObject: self.profiler, ..Default::default() }.call() };
    }
}
