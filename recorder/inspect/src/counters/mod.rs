//! The instruments that read the GPU's hardware: metrics, PC sampling, and counts by instruction.

mod abi;
mod cache;
mod catalog;
mod claim;
mod code;
mod disassembly;
mod metrics;
mod presets;
mod sampling;
mod sass;
pub mod settings;

use std::ffi::CString;

use crate::instrument::Instrument;
use crate::library::text_of;
use crate::settings::{CHECKPOINT_OPTIMIZE, parsed};
use crate::{Result, recorder};

/// A record of PC sampling has had its present size only since then.
const CUDA_12_8: u32 = 26;

/// Sampling goes first: if the range profiler runs before the first sampling, CUPTI ties no sample to any code.
pub(crate) fn chosen() -> Result<Vec<Box<dyn Instrument>>> {
    let mut all = Vec::<Box<dyn Instrument>>::new();
    if let Some(interval) = parsed(settings::PC_INTERVAL)? {
        all.push(Box::new(sampling::Sampling::new(interval)));
    }
    if parsed::<u8>(settings::SASS_METRICS)?.is_some_and(|flag| flag != 0) {
        all.push(Box::new(sass::Sass::default()));
    }
    if let Some(names) = parsed(settings::METRICS)? {
        all.push(Box::new(metrics::Metrics::new(names, parsed(settings::LISTING)?)));
    }
    let is_optimized = parsed::<u8>(CHECKPOINT_OPTIMIZE)?.is_some_and(|flag| flag != 0);
    if is_optimized && !all.is_empty() { Err(settings::NOT_OPTIMIZED.into()) } else { Ok(all) }
}

fn check_cupti() -> Result {
    if recorder::cupti_version() < CUDA_12_8 {
        return Err(
            "it needs CUPTI 12.8 or later. Run `pip install 'nvidia-cuda-cupti-cu12>=12.8'` in an environment of its \
                    own, and set CUFLOW_CUPTI to the libcupti in it"
                .into(),
        );
    }
    // CUPTI opens these by name, which fails if its folder is not on the loader's path.
    ["libnvperf_target.so", "libnvperf_host.so"].into_iter().try_for_each(|name| recorder::beside_cupti(name).map(drop))
}

/// The first failure, if every device that was tried has one.
fn refusal<'a, T: 'a>(tries: impl Iterator<Item = &'a Result<T>>) -> Option<String> {
    let failures = tries.map(|outcome| outcome.as_ref().err()).collect::<Option<Vec<_>>>();
    failures?.first().map(|cause| cause.to_string())
}

/// Also starts CUPTI's profiler.
fn chip_name(device: u32) -> Result<CString> {
    // SAFETY: the structs take no pointer, and CUPTI gives a C string.
    unsafe {
        abi::Initialize::default().call()?;
        let chip = abi::ChipName { deviceIndex: device as usize, ..Default::default() }.call()?;
        Ok(c_string(&text_of(chip.pChipName)))
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// While it lives, kernels are not traced.
///
/// Tracing adds instructions to each warp, which metrics would count, and leaves the counts by instruction at zero.
/// So those instruments leave their first run alone, since it may be the program's own, which needs its slice.
struct TracingPause(());

impl TracingPause {
    fn begin() -> Result<Self> {
        recorder::trace_kernels(false).map(Self)
    }
}

impl Drop for TracingPause {
    fn drop(&mut self) {
        if let Err(cause) = recorder::trace_kernels(true) {
            let text = format!("kernels are no longer recorded: CUPTI did not resume after counting ({cause})");
            recorder::warn(&text);
            let now = cuflow_format::Interval::at(recorder::now());
            recorder::write(|rows| rows.note(cuflow_format::NoteKind::Incomplete, now, 0, &text));
        }
    }
}
