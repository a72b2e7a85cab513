//! The options that `record` and `env` share.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use cuflow_job::folder::ControlCommand;
use cuflow_job::settings::{self, Calls, Choice, Flush, Graphs, INJECTIONS, PhaseNames};

use super::bounds::{Bounds, checked};
use super::inspect::Inspecting;
use super::library::Location;
use super::memory::MemoryOptions;
use super::pytorch::PyTorch;
use super::{preloads, search_paths};
use crate::control::dumps;
use crate::reading::output;
use crate::terminal;

#[rustfmt::skip]
const NEED_CUPTI: [&str; 12] = [
    "api", "graphs", "flush", "external_ids", "memory", "unified", "gpu_counters", "replay", "metrics", "pc_sampling",
    "sass_metrics", "hardware_tracing",
];

#[derive(clap::Args)]
pub struct Recording {
    /// The folder for the files, one a process [default: the first free of cuflow-1, cuflow-2, ...]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,

    /// Do without CUPTI: record every launch, time a few, and estimate the rest
    #[arg(long, conflicts_with_all = NEED_CUPTI)]
    light: bool,

    /// With --light, arm the driver, so that `cuflow ctl DIR dump` can show where a stuck kernel stands
    #[arg(long, requires = "light", conflicts_with = "detail")]
    gpu_dumps: bool,

    /// Which CUDA calls to record: those that do work or wait, all (much slower), or none (and so no arrows)
    #[arg(long, default_value = Calls::NAMED[0].0, value_parser = choice::<Calls>())]
    api: Calls,

    /// Record each node of a graph replay, or one event for the whole of it, which costs less
    #[arg(long, default_value = Graphs::NAMED[0].0, value_parser = choice::<Graphs>())]
    graphs: Graphs,

    /// When GPU work is written: four times a second, or before each launch returns. `kernel` is for debugging step by
    /// step: the host waits for every kernel and copy, so nothing overlaps, and launches are many times slower
    #[arg(long, default_value = Flush::NAMED[0].0, value_parser = choice::<Flush>())]
    flush: Flush,

    /// Have the GPU's hardware time the kernels. It needs Blackwell, and CUPTI can then never be detached
    #[arg(long)]
    hardware_tracing: bool,

    /// Record the ids that the program pushes with cuptiActivityPushExternalCorrelationId, as phases
    #[arg(long)]
    external_ids: bool,

    /// What to call those phases, such as 0=setup,1=compute
    #[arg(long, value_name = "ID=NAME,...", value_parser = checked::<PhaseNames>, requires = "external_ids")]
    phase_names: Option<String>,

    /// Keep the whole command line, with any secrets in it [default: the program, its script and the names of options]
    #[arg(long)]
    pub full_command: bool,

    #[command(flatten)]
    pub pytorch: PyTorch,

    /// Record MPI calls, with their peers, tags and sizes, and an arrow for each message
    #[arg(long)]
    pub mpi: bool,

    /// Record the regions of OpenACC and of OpenMP's `target`, as phases
    #[arg(long)]
    offload: bool,

    #[command(flatten)]
    library: Location,

    #[command(flatten)]
    pub bounds: Bounds,

    #[command(flatten)]
    memory: MemoryOptions,

    #[command(flatten)]
    pub inspecting: Inspecting,
}

fn choice<C: Choice + Send + Sync>() -> impl TypedValueParser<Value = C> {
    PossibleValuesParser::new(C::NAMED.iter().map(|named| named.0)).try_map(|name| C::from_name(&name).ok_or("unknown"))
}

pub struct SetUp {
    /// The folder's path as the user would write it, which may be relative.
    pub folder: PathBuf,
    pub is_new_folder: bool,
    pub variables: Vec<(&'static str, OsString)>,
}

impl Recording {
    /// Fails now for anything that would otherwise fail once the job is running. Every process gets the id `run`.
    pub fn set_up(&self, run: Option<u64>) -> Result<SetUp> {
        self.bounds.check()?;
        self.inspecting.check()?;
        let has_calls = self.api != Calls::None;
        anyhow::ensure!(has_calls || !self.external_ids, "--external-ids tags calls, so it cannot go with --api none");
        let is_periodic = self.flush == Flush::Periodic;
        anyhow::ensure!(has_calls || is_periodic, "--flush kernel waits in calls, so it cannot go with --api none");
        let needs_cupti = self.bounds.variables().contains(&(settings::CAPTURE, Some("profiler".into())));
        anyhow::ensure!(!self.light || !needs_cupti, "--capture profiler needs CUPTI, so it cannot go with --light");
        let library = self.library.unpack()?;
        let [python_path, python_preload] = self.pytorch.unpack(&library)?;
        let wanted = [(self.mpi, preloads::MPI), (self.light, preloads::LIGHT)].into_iter().filter(|it| it.0);
        let preloads = python_preload.map(Ok).into_iter().chain(wanted.map(|(_, it)| it.unpack_beside(&library)));
        let tools = Vec::from_iter(self.offload.then(|| library.clone()));
        let lists = search_paths::LISTS.into_iter().zip([
            Vec::from_iter(python_path),
            preloads.collect::<Result<_>>()?,
            tools.clone(),
            tools,
        ]);
        let lists = lists.map(|(name, ours)| search_paths::prepend(name, ours)).collect::<Result<Vec<_>>>()?;
        let is_new_folder = !self.output.as_ref().is_some_and(|folder| folder.exists());
        let folder = match &self.output {
            Some(folder) => folder.clone(),
            None => first_free_folder().context("cannot make a folder here; name another place with -o")?,
        };
        output::prepare_folder(&folder)?;
        warn_of_other_tool();
        self.bounds.warn_of_earlier_runs(&folder);
        let chosen = [
            (settings::API, Some(self.api.name().into())),
            (settings::GRAPHS, Some(self.graphs.name().into())),
            (settings::FLUSH, (!is_periodic).then(|| self.flush.name().into())),
            (settings::EXTERNAL_IDS, self.external_ids.then(|| "1".into())),
            (settings::HARDWARE_TRACING, self.hardware_tracing.then(|| "1".into())),
            (settings::PHASE_NAMES, self.phase_names.clone()),
            (settings::FULL_COMMAND, self.full_command.then(|| "1".into())),
            (settings::RUN, run.map(|run| run.to_string())),
            (
                settings::STALE_COMMAND,
                Some(ControlCommand::read(&folder).switch_serial).filter(|&old| old != 0).map(|old| old.to_string()),
            ),
        ];
        let mut variables = essential_variables(&library, &std::path::absolute(&folder)?);
        for (name, value) in chosen
            .into_iter()
            .chain(self.bounds.variables())
            .chain(self.memory.variables())
            .chain(self.inspecting.variables())
            .chain(self.pytorch.settings())
            .chain([(settings::OFFLOAD, self.offload.then(|| "1".into()))])
            .chain([(settings::LIGHT, self.light.then(|| library.to_string_lossy().into()))])
        {
            // What an earlier `cuflow env` set must not linger.
            variables.extend(value.or(std::env::var_os(name).map(|_| String::new())).map(|value| (name, value.into())));
        }
        variables.extend(self.pytorch.is_on().then(|| ("CUFLOW_PYTORCH_RECORDER", library.clone().into())));
        variables.extend(self.mpi.then(|| (preloads::MPI_RECORDER, library.into())));
        variables.extend((self.mpi || self.light).then(preloads::allow_before_sanitizer));
        if self.gpu_dumps {
            variables.extend(dumps::arm(&std::path::absolute(&folder)?)?);
        }
        variables.extend(lists.into_iter().flatten());
        Ok(SetUp { folder, is_new_folder, variables })
    }
}

pub fn essential_variables(library: &Path, folder: &Path) -> Vec<(&'static str, OsString)> {
    INJECTIONS.map(|name| (name, library.into())).into_iter().chain([(settings::FOLDER, folder.into())]).collect()
}

fn first_free_folder() -> io::Result<PathBuf> {
    let create = |number| {
        let folder = PathBuf::from(format!("cuflow-{number}"));
        fs::create_dir(&folder).map(|()| folder)
    };
    let is_taken =
        |created: &io::Result<_>| created.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists);
    (1u32..).map(create).find(|created| !is_taken(created)).unwrap_or(Err(io::ErrorKind::AlreadyExists.into()))
}

/// The name and value of a variable through which another tool injects itself.
pub fn other_tool() -> Option<(&'static str, PathBuf)> {
    let is_ours =
        |library: &Path| library.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libcuflow"));
    let mut injected = INJECTIONS.into_iter().filter_map(|name| Some((name, PathBuf::from(std::env::var_os(name)?))));
    injected.find(|(_, library)| !library.as_os_str().is_empty() && !is_ours(library))
}

fn warn_of_other_tool() {
    if let Some((name, library)) = other_tool() {
        terminal::warn(format_args!("{name} names another tool, {}; cuflow takes its place", library.display()));
    }
}
