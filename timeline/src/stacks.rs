//! Python frames, and whose code each is: people look for the line of their own, not for PyTorch's.

use std::sync::Arc;

use cuflow_format::{Batch, Frame, MAX_STACK_FRAMES};
use serde::Serialize;

use crate::Process;

/// In the path of the hooks of `record --pytorch`.
const HOOKS: &str = "_cuflow_pytorch/";
/// Folders that installers fill.
const INSTALLED: [&str; 2] = ["site-packages", "dist-packages"];
/// torch.profiler cuts those off, so that only the first name of a path tells.
#[rustfmt::skip]
const PACKAGES: [&str; 20] = [
    "PIL", "accelerate", "apex", "datasets", "deepspeed", "diffusers", "lightning", "numpy", "pandas", "peft",
    "pytorch_lightning", "scipy", "timm", "torch", "torchaudio", "torchvision", "tqdm", "transformer_engine",
    "transformers", "triton",
];
#[rustfmt::skip]
const STANDARD: [&str; 32] = [
    "_weakrefset", "abc", "asyncio", "collections", "concurrent", "contextlib", "copy", "copyreg", "dataclasses",
    "enum", "functools", "genericpath", "importlib", "inspect", "json", "logging", "multiprocessing", "os", "pathlib",
    "pickle", "posixpath", "queue", "random", "re", "runpy", "selectors", "socket", "subprocess", "threading", "typing",
    "warnings", "weakref",
];

/// From the least telling to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Author {
    /// Its standard library, and our hooks.
    Python,
    PyTorch,
    Package,
    User,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Line {
    pub function: Arc<str>,
    pub file: Arc<str>,
    /// Zero if unknown.
    pub line: u32,
    #[serde(skip)]
    pub author: Author,
}

impl Line {
    pub fn new(function: &str, file: &str, line: u32) -> Self {
        Self { function: function.into(), file: file.into(), line, author: Author::of(file) }
    }

    /// From torch.profiler's name for a frame, such as `train.py(12): step`. The line is the function's first.
    pub fn imported(name: &str) -> Option<Self> {
        let (place, function) = name.split_once("): ")?;
        let (file, line) = place.rsplit_once('(')?;
        Some(Self::new(function, file, line.parse().ok()?))
    }

    /// Such as `loader.py:88`.
    pub fn place(&self) -> String {
        let name = self.file.rsplit('/').next().unwrap_or_default();
        if self.line == 0 { name.into() } else { format!("{name}:{}", self.line) }
    }

    /// Such as `Images.__getitem__ (loader.py:88)`.
    pub fn title(&self) -> String {
        format!("{} ({})", self.function, self.place())
    }

    /// Whether it only passes a call on: in an import, a call of a module, or a hook of ours.
    pub fn is_plumbing(&self) -> bool {
        match self.author {
            Author::Python => self.file.starts_with("<frozen importlib") || self.file.contains(HOOKS),
            Author::PyTorch => self.function.ends_with("_call_impl"),
            _ => false,
        }
    }

    /// Of a stack that goes from the innermost out: the innermost line of the most telling author.
    pub fn telling<'a>(stack: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        stack.min_by_key(|line| std::cmp::Reverse(line.author))
    }
}

impl Author {
    fn of(file: &str) -> Self {
        let mut parts = file.split('/');
        let of_package = |name: Option<&str>| match name {
            Some("torch") => Self::PyTorch,
            Some("cuflow") => Self::Python,
            _ => Self::Package,
        };
        if parts.any(|part| INSTALLED.contains(&part)) {
            return of_package(parts.next());
        }
        let first = file.split(['/', '.']).next().unwrap_or_default();
        let is_standard = file.contains("/lib/python3") || file.contains("/lib64/python3") || STANDARD.contains(&first);
        let is_launcher = file.contains("/bin/") && !file.ends_with(".py");
        let is_ours = file.contains(HOOKS) || file.contains("/cuflow-pytorch-") || file.contains("cuflow/_phases.py");
        match file {
            _ if is_standard || is_launcher || is_ours || file.starts_with("<frozen ") => Self::Python,
            // The code that torch.compile and torch.fx write.
            _ if file.contains("/torchinductor_") || file.starts_with("<eval_with_key>") => Self::PyTorch,
            _ if PACKAGES.contains(&first) => of_package(Some(first)),
            _ => Self::User,
        }
    }
}

/// Whether this is the function in which PyTorch's DataLoader waits for its workers.
pub fn waits_for_workers(function: &str) -> bool {
    function.ends_with("_try_get_data")
}

/// A process's frames by id, each with its caller. Many stacks pass through one line.
#[derive(Default)]
pub(crate) struct Frames {
    by_id: foldhash::HashMap<u64, (u64, Arc<Line>)>,
    lines: foldhash::HashSet<Arc<Line>>,
}

impl Frames {
    pub fn add(&mut self, batch: &Batch<Frame>, row: Frame) {
        let line = Line::new(batch.text(row.function), batch.text(row.file), row.line);
        let line = self.lines.get(&line).cloned().unwrap_or_else(|| Arc::new(line));
        self.lines.insert(line.clone());
        self.by_id.insert(row.id, (if row.caller < row.id { row.caller } else { 0 }, line));
    }
}

impl Process {
    pub fn has_stacks(&self) -> bool {
        !self.frames.by_id.is_empty()
    }

    pub fn frame(&self, id: u64) -> Option<&Line> {
        self.frames.by_id.get(&id).map(|(_, line)| &**line)
    }

    /// The frames of a sample with their ids, from the innermost out. It ends early where a frame has been lost.
    pub fn stack(&self, innermost: u64) -> impl Iterator<Item = (u64, &Line)> + Clone {
        let find = |id: u64| self.frames.by_id.get(&id).filter(|_| id != 0).map(|frame| (id, frame));
        let frames = std::iter::successors(find(innermost), move |(_, (caller, _))| find(*caller));
        frames.take(MAX_STACK_FRAMES).map(|(id, (_, line))| (id, &**line))
    }
}

#[cfg(test)]
mod tests {
    use super::Author::*;
    use super::*;

    #[test]
    fn files_are_told_apart_by_where_they_lie() {
        let files = [
            ("/opt/torch/project/train.py", User),
            ("train.py", User),
            ("<string>", User),
            ("/home/a/bin/train.py", User),
            ("/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module.py", PyTorch),
            ("torch/nn/modules/module.py", PyTorch),
            ("/tmp/torchinductor_a/xy/cxyz.py", PyTorch),
            ("/usr/lib/python3/dist-packages/vllm/engine.py", Package),
            ("transformers/trainer.py", Package),
            ("/usr/lib/python3.12/queue.py", Python),
            ("threading.py", Python),
            ("<frozen runpy>", Python),
            ("/opt/venv/bin/vllm", Python),
            ("/home/a/.cache/cuflow/cuflow-pytorch-0123abcd/_cuflow_pytorch/hooks.py", Python),
        ];
        files.into_iter().for_each(|(file, author)| assert_eq!(Author::of(file), author, "{file}"));
    }

    #[test]
    fn only_frames_with_a_file_are_imported() {
        assert_eq!(Line::imported("a (1)/b.py(12): f"), Some(Line::new("f", "a (1)/b.py", 12)));
        assert_eq!(["nn.Module: Linear_0", "<built-in function len>"].map(Line::imported), [None, None]);
    }
}
