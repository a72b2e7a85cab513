//! `--pytorch`: has every Python of the job load the hooks in `cli/pytorch/`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::library;

macro_rules! sources {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../../pytorch/", $path)))),*] };
}

/// Last the one that Python looks for, so that a rank that finds it finds all.
const SOURCES: &[(&str, &str)] = sources![
    "_cuflow_pytorch/__init__.py",
    "_cuflow_pytorch/hooks.py",
    "_cuflow_pytorch/marks.py",
    "_cuflow_pytorch/names.py",
    "_cuflow_pytorch/operators.py",
    "_cuflow_pytorch/recorder.py",
    "sitecustomize.py",
];

const FOLDER_PREFIX: &str = "cuflow-pytorch-";
const SEARCH_PATH: &str = "PYTHONPATH";

pub const NOT_REACHED: &str = "--pytorch marked nothing. Either no module, optimiser or loader ran, or Python did not \
    see our PYTHONPATH: a script replaced it, or Python ran with -E, -I or -S.";

#[derive(clap::Args)]
pub struct PyTorch {
    /// Mark PyTorch's modules, backward passes, optimisers, loaders, compilation and garbage collection; with =ops
    /// also each operator and its shapes, which is slower
    #[arg(long, value_enum, value_name = "WHAT", num_args = 0..=1, require_equals = true, default_missing_value = "modules")]
    pytorch: Option<Marks>,

    /// How many levels of modules to mark, where the model itself is the first
    #[arg(long, value_name = "N", default_value_t = 3, requires = "pytorch")]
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

    /// Unpacks the hooks beside the `recorder`.
    pub fn variables(&self, recorder: &Path) -> Result<Vec<(&'static str, OsString)>> {
        let inherited = std::env::var_os(SEARCH_PATH).filter(|paths| !paths.is_empty());
        let mut paths = Vec::from_iter(inherited.iter().flat_map(std::env::split_paths));
        // What an earlier `cuflow env` set must not linger.
        let is_ours =
            |path: &mut PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FOLDER_PREFIX));
        let had_ours = paths.extract_if(.., is_ours).count() > 0;
        let mut variables = Vec::new();
        if let Some(marks) = self.pytorch {
            paths.insert(0, unpack_beside(recorder)?);
            variables.extend([
                ("CUFLOW_PYTORCH", if marks == Marks::Ops { "ops" } else { "modules" }.into()),
                ("CUFLOW_PYTORCH_DEPTH", self.pytorch_depth.to_string().into()),
                ("CUFLOW_PYTORCH_RECORDER", recorder.into()),
            ]);
        }
        if had_ours || self.is_on() {
            let advice = "PYTHONPATH cannot hold a folder with a colon in its path; name another with --library-dir";
            variables.push((SEARCH_PATH, std::env::join_paths(paths).context(advice)?));
        }
        Ok(variables)
    }
}

fn unpack_beside(recorder: &Path) -> Result<PathBuf> {
    let mut hash = crc32fast::Hasher::new();
    SOURCES.iter().for_each(|(_, source)| hash.update(source.as_bytes()));
    let folder = recorder.with_file_name(format!("{FOLDER_PREFIX}{:08x}", hash.finalize()));
    SOURCES.iter().try_for_each(|(path, source)| library::install(&folder.join(path), source.as_bytes()))?;
    Ok(folder)
}
