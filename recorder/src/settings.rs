//! The environment variables that steer the recorder, read here and written by the command.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const FOLDER: &str = "CUFLOW_DIR";
const API: &str = "CUFLOW_API";
const GRAPHS: &str = "CUFLOW_GRAPHS";
const MEMORY: &str = "CUFLOW_MEMORY_KIB";
pub(crate) const CUPTI: &str = "CUFLOW_CUPTI";
pub(crate) const HOST: &str = "CUFLOW_HOST";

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Graphs {
    Nodes,
    Whole,
}

impl Choice for Graphs {
    const NAMED: &[(&str, Self)] = &[("nodes", Self::Nodes), ("whole", Self::Whole)];
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub folder: PathBuf,
    pub calls: Calls,
    pub graphs: Graphs,
}

impl Settings {
    /// All that a program's environment needs, given the path of this library.
    pub fn variables(&self, library: &Path) -> Vec<(&'static str, OsString)> {
        let ours = [
            (FOLDER, self.folder.clone().into()),
            (API, self.calls.name().into()),
            (GRAPHS, self.graphs.name().into()),
        ];
        INJECTIONS.map(|name| (name, library.into())).into_iter().chain(ours).collect()
    }

    pub(crate) fn from_environment() -> Result<Self, String> {
        let folder = variable(FOLDER).ok_or(format!("{FOLDER} is not set; `cuflow env` prints what to set"))?;
        Ok(Self { folder: folder.into(), calls: choice(API)?, graphs: choice(GRAPHS)? })
    }
}

/// The most that events waiting to be written may take.
pub(crate) fn memory_bytes() -> Result<usize, String> {
    let Some(text) = variable(MEMORY) else { return Ok(DEFAULT_MEMORY_KIB << 10) };
    let kib = text.to_str().and_then(|text| text.parse::<usize>().ok()).filter(|&kib| kib <= MAX_MEMORY_KIB);
    Ok(kib.ok_or(format!("{MEMORY} is {text:?}; expected a number up to {MAX_MEMORY_KIB}"))? << 10)
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn choice<C: Choice>(name: &str) -> Result<C, String> {
    let Some(value) = variable(name) else { return Ok(C::NAMED[0].1) };
    value.to_str().and_then(C::from_name).ok_or_else(|| {
        let names: Vec<_> = C::NAMED.iter().map(|named| named.0).collect();
        format!("{name} is {value:?}; expected one of {}", names.join(", "))
    })
}
