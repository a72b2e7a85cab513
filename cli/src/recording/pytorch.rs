//! `--pytorch`: has every Python of the job load the hooks in `cli/pytorch/`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cuflow_job::settings;

use super::library;
use super::search_paths::{PRELOAD_FILE, PYTORCH_FOLDER, can_be_preloaded};

macro_rules! sources {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../../pytorch/", $path)))),*] };
}

/// `sitecustomize.py` is written last, so that a rank that finds it also finds the rest.
const SOURCES: &[(&str, &str)] = sources![
    "_cuflow_pytorch/__init__.py",
    "_cuflow_pytorch/hooks.py",
    "_cuflow_pytorch/inductor.py",
    "_cuflow_pytorch/lines.py",
    "_cuflow_pytorch/marks.py",
    "_cuflow_pytorch/names.py",
    "_cuflow_pytorch/operators.py",
    "_cuflow_pytorch/recorder.py",
    "sitecustomize.py",
];

/// Built from `preload.c`.
const PRELOAD: &[u8] = include_bytes!(env!("CUFLOW_PYTORCH_PRELOAD"));

pub fn marked_nothing() -> String {
    format!("--pytorch marked nothing. Either no module, optimiser or loader ran, or {}.", settings::WHY_MARKS_ARE_LOST)
}

#[derive(clap::Args)]
pub struct PyTorch {
    /// Mark PyTorch's modules, backward passes, optimisers, loaders, compilation and garbage collection; with =ops
    /// also each operator and its shapes, which is slower
    #[arg(long, value_enum, value_name = "WHAT", num_args = 0..=1, require_equals = true, default_missing_value = "modules")]
    pytorch: Option<Marks>,

    /// How many levels of modules to mark, where the model itself is the first
    #[arg(long, value_name = "N", default_value_t = 4, requires = "pytorch")]
    pytorch_depth: u16,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Marks {
    Modules,
    Ops,
}

impl PyTorch {
    pub fn is_on(&self) -> bool {
        self.pytorch.is_some()
    }

    pub fn settings(&self) -> [(&'static str, Option<String>); 2] {
        [
            (settings::PYTORCH, self.pytorch.map(|marks| if marks == Marks::Ops { "ops" } else { "modules" }.into())),
            ("CUFLOW_PYTORCH_DEPTH", self.is_on().then(|| self.pytorch_depth.to_string())),
        ]
    }

    /// Unpacks the hooks beside the `recorder`. Returns the entries for `PYTHONPATH` and for `LD_PRELOAD`. Either one gets
    /// the hooks into a Python, so a script may replace the other.
    pub fn unpack(&self, recorder: &Path) -> Result<[Option<PathBuf>; 2]> {
        let folder = self.is_on().then(|| unpack_beside(recorder)).transpose()?;
        let preload = folder.as_ref().map(|folder| folder.join(PRELOAD_FILE)).filter(|path| can_be_preloaded(path));
        Ok([folder, preload])
    }
}

fn unpack_beside(recorder: &Path) -> Result<PathBuf> {
    let sources = SOURCES.iter().map(|&(path, source)| (path, source.as_bytes()));
    let files = Vec::from_iter(sources.chain([(PRELOAD_FILE, PRELOAD)]));
    let mut hash = crc32fast::Hasher::new();
    files.iter().for_each(|(_, content)| hash.update(content));
    let folder = recorder.with_file_name(format!("{PYTORCH_FOLDER}{:08x}", hash.finalize()));
    files.iter().try_for_each(|(path, content)| library::install(&folder.join(path), content))?;
    Ok(folder)
}
