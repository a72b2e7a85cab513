//! The environment variables that configure the recorder, read here and written by the command.

mod memory;
mod values;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub use memory::*;
pub use values::*;

pub const FOLDER: &str = "CUFLOW_DIR";
pub const API: &str = "CUFLOW_API";
pub const GRAPHS: &str = "CUFLOW_GRAPHS";
pub const EXTERNAL_IDS: &str = "CUFLOW_EXTERNAL_IDS";
pub const PHASE_NAMES: &str = "CUFLOW_PHASE_NAMES";
pub const FLUSH: &str = "CUFLOW_FLUSH";
pub const GPU_COUNTERS: &str = "CUFLOW_GPU_COUNTERS";
pub const ROTATE: &str = "CUFLOW_ROTATE";
pub const KEEP: &str = "CUFLOW_KEEP";
pub const DELAY: &str = "CUFLOW_DELAY";
pub const DURATION: &str = "CUFLOW_DURATION";
pub const PAUSED: &str = "CUFLOW_PAUSED";
pub const CAPTURE: &str = "CUFLOW_CAPTURE";
pub const SAMPLE: &str = "CUFLOW_SAMPLE";
pub const DETAIL: &str = "CUFLOW_DETAIL";
/// What the user is told when `--light` attaches CUPTI.
pub const AFTER_DETAIL: &str =
    "CUPTI has been attached for detail, so from now on the driver refuses `cuflow suspend` and GPU core dumps";
pub const END_HANG: &str = "CUFLOW_END_HANG";
pub const HARDWARE_TRACING: &str = "CUFLOW_HARDWARE_TRACING";
pub const SNAPSHOT_WHEN: &str = "CUFLOW_SNAPSHOT_WHEN";
pub const SNAPSHOT_LAST: &str = "CUFLOW_SNAPSHOT_LAST";
pub const COOLDOWN: &str = "CUFLOW_COOLDOWN";
/// The serial of a start or stop that was in the folder before the job was set up, and which the job must ignore.
pub const STALE_COMMAND: &str = "CUFLOW_OLD_ORDER";
/// The random number that all processes of one `record` share.
pub const RUN: &str = "CUFLOW_RUN";
pub const FULL_COMMAND: &str = "CUFLOW_FULL_COMMAND";
/// What `--pytorch` marks. The hooks in `cli/pytorch/` read it.
pub const PYTORCH: &str = "CUFLOW_PYTORCH";
/// The hooks set this to the pid of each Python that has loaded them.
pub const PYTORCH_PID: &str = "CUFLOW_PYTORCH_PID";
/// An argument of the `Process` row of a Python that should have loaded the hooks, and did not.
pub const MARKS_LOST: &str = "pytorch marks lost";
/// Why a Python may fail to load the hooks.
pub const WHY_MARKS_ARE_LOST: &str =
    "Python ran with -S, is older than 3.9, or saw neither the PYTHONPATH nor the LD_PRELOAD that cuflow set";
/// `0` leaves the program's links to CUPTI's entry points alone.
pub const PATCH: &str = "CUFLOW_PATCH";
/// Asks for the library that inspects kernels, which reads this and its other variables for itself.
pub const KERNEL: &str = "CUFLOW_KERNEL";
/// The folder in which `record --host-stacks` looks for processes to sample.
pub const SAMPLER: &str = "CUFLOW_SAMPLER";
/// Asks for native stacks even of a program that is Python.
pub const NATIVE_STACKS: &str = "CUFLOW_NATIVE_STACKS";
/// Asks for the regions of OpenACC and OpenMP.
pub const OFFLOAD: &str = "CUFLOW_OFFLOAD";
/// The recorder's path, for the library that `--light` preloads.
pub const LIGHT: &str = "CUFLOW_LIGHT";
const MEMORY_KIB: &str = "CUFLOW_MEMORY_KIB";
pub const CUPTI: &str = "CUFLOW_CUPTI";
pub const HOST: &str = "CUFLOW_HOST";

/// The variables that change what is recorded, or when.
pub const OPTIONS: [&str; 9] = [API, GRAPHS, ROTATE, KEEP, DELAY, DURATION, PAUSED, CAPTURE, SAMPLE];

/// The variables through which CUDA and NVTX load a tool. Each names one library.
pub const INJECTIONS: [&str; 2] = ["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"];

const DEFAULT_MEMORY_KIB: usize = 48 << 10;
const MAX_MEMORY_KIB: usize = 16 << 20;

/// A setting with a few named values, the first of which is the default.
pub trait Choice: Copy + PartialEq + 'static {
    const NAMED: &[(&str, Self)];

    fn name(self) -> &'static str {
        Self::NAMED.iter().find(|named| named.1 == self).map_or("", |named| named.0)
    }

    fn from_name(name: &str) -> Option<Self> {
        Self::NAMED.iter().find(|named| named.0 == name).map(|named| named.1)
    }
}

/// Which CUDA calls are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    Work,
    All,
    None,
}

impl Choice for Calls {
    const NAMED: &[(&str, Self)] = &[("work", Self::Work), ("all", Self::All), ("none", Self::None)];
}

impl Choice for bool {
    const NAMED: &[(&str, Self)] = &[("0", false), ("1", true)];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Graphs {
    Nodes,
    Whole,
}

impl Choice for Graphs {
    const NAMED: &[(&str, Self)] = &[("nodes", Self::Nodes), ("whole", Self::Whole)];
}

/// When the GPU's records are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Periodic,
    Kernel,
}

impl Choice for Flush {
    const NAMED: &[(&str, Self)] = &[("periodic", Self::Periodic), ("kernel", Self::Kernel)];
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub folder: PathBuf,
    pub calls: Calls,
    pub graphs: Graphs,
    pub flush: Flush,
    pub memory: MemorySettings,
    pub is_light: bool,
    pub has_gpu_counters: bool,
    pub has_external_ids: bool,
    pub phase_names: PhaseNames,
    pub rotation: Option<Rotation>,
    pub keep: Option<Size>,
    pub delay: Option<Time>,
    pub duration: Option<Time>,
    pub is_paused: bool,
    pub capture: Option<Capture>,
    pub sampling: Option<Sampling>,
    pub detail: Option<Sampling>,
    pub end_hang: Option<Time>,
    pub has_hardware_tracing: bool,
    pub snapshot_when: StallLimits,
    pub snapshot_last: Time,
    pub cooldown: Time,
    pub stale_command: u64,
    pub patches_cupti: bool,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

impl Settings {
    pub fn read(value: Variables) -> Result<Self, String> {
        let folder = value(FOLDER).ok_or(format!("{FOLDER} is not set; `cuflow env` prints what to set"))?;
        Ok(Self {
            // The program may change its working folder.
            folder: std::path::absolute(&folder).map_err(|error| format!("{FOLDER} is {folder:?}: {error}"))?,
            calls: choice(value, API)?,
            graphs: choice(value, GRAPHS)?,
            flush: choice(value, FLUSH)?,
            memory: MemorySettings::read(value)?,
            is_light: value(LIGHT).is_some(),
            has_gpu_counters: choice(value, GPU_COUNTERS)?,
            has_external_ids: choice(value, EXTERNAL_IDS)?,
            phase_names: parsed(value, PHASE_NAMES)?.unwrap_or_default(),
            rotation: parsed(value, ROTATE)?,
            keep: parsed(value, KEEP)?,
            delay: parsed(value, DELAY)?,
            duration: parsed(value, DURATION)?,
            is_paused: choice(value, PAUSED)?,
            capture: parsed(value, CAPTURE)?,
            sampling: parsed(value, SAMPLE)?,
            detail: parsed(value, DETAIL)?,
            end_hang: parsed(value, END_HANG)?,
            has_hardware_tracing: choice(value, HARDWARE_TRACING)?,
            snapshot_when: parsed(value, SNAPSHOT_WHEN)?.unwrap_or_default(),
            snapshot_last: parsed(value, SNAPSHOT_LAST)?.unwrap_or(Time::seconds(10)),
            cooldown: parsed(value, COOLDOWN)?.unwrap_or(Time::seconds(60)),
            stale_command: parsed(value, STALE_COMMAND)?.unwrap_or(0),
            patches_cupti: value(PATCH).is_none() || choice(value, PATCH)?,
        })
    }
}

/// Where the library that inspects kernels lies, given the recorder's path.
pub fn inspector_beside(recorder: &Path) -> PathBuf {
    recorder.with_extension("inspect.so")
}

/// The most memory that events may take while they wait to be written.
pub fn memory_bytes() -> Result<usize, String> {
    let Some(text) = variable(MEMORY_KIB) else { return Ok(DEFAULT_MEMORY_KIB << 10) };
    let kib = text.to_str().and_then(|text| text.parse::<usize>().ok()).filter(|&kib| kib <= MAX_MEMORY_KIB);
    Ok(kib.ok_or(format!("{MEMORY_KIB} is {text:?}; expected a number up to {MAX_MEMORY_KIB}"))? << 10)
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn parsed<T: FromStr<Err: std::fmt::Display>>(value: Variables, name: &str) -> Result<Option<T>, String> {
    let parse = |text: OsString| text.to_string_lossy().parse().map_err(|why| format!("{name} is {text:?}; {why}"));
    value(name).map(parse).transpose()
}

fn choice<C: Choice>(value: Variables, name: &str) -> Result<C, String> {
    let Some(value) = value(name) else { return Ok(C::NAMED[0].1) };
    value.to_str().and_then(C::from_name).ok_or_else(|| {
        let names: Vec<_> = C::NAMED.iter().map(|named| named.0).collect();
        format!("{name} is {value:?}; expected one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cupti_is_patched_unless_that_is_turned_off() {
        let patches = |set: Option<&str>| {
            let value = |name: &str| match name {
                FOLDER => Some(OsString::from("run")),
                PATCH => set.map(OsString::from),
                _ => None,
            };
            Settings::read(&value).map(|settings| settings.patches_cupti)
        };
        assert_eq!([None, Some("1"), Some("0")].map(patches), [Ok(true), Ok(true), Ok(false)]);
        assert!(patches(Some("no")).is_err());
    }
}
