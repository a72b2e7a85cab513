//! Picks the program's own place out of a stack, and puts it in words.

use super::{Binary, Code, Epoch, Frame, Spot, within_call};
use crate::names::function_name;

/// Libraries that stand between a program's call and the recorder, by how their file's name begins.
const CUDA_LIBRARIES: [&str; 4] = ["libcuda.so", "libcudart", "libcupti", "libcuflow"];
/// How the symbols of a statically linked CUDA runtime begin, apart from those of its API.
const STATIC_RUNTIME: [&str; 3] = ["libcudart_static_", "__cuda", "_ZN6cudart"];
/// Headers whose containers allocate for the program.
const CONTAINERS: [&str; 3] = ["/thrust/", "/cub/", "/include/c++/"];
const MAX_FRAMES: usize = 256;

/// Where a call was made from.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub place: Option<String>,
    /// From the innermost that is not CUDA's.
    pub stack: Vec<String>,
}

/// One frame of a stack, with as much as is known of it.
#[derive(Clone, Copy)]
struct Step<'c> {
    /// In its binary, if it has one.
    address: u64,
    binary: Option<&'c Binary>,
    frame: Option<&'c Frame>,
}

impl Code {
    /// `returns` are the return addresses of a stack, innermost first.
    pub fn site(&self, returns: &[u64], epoch: Epoch, with_stack: bool) -> Site {
        let steps = returns.iter().flat_map(|&address| self.steps(within_call(address), epoch));
        let steps = Vec::from_iter(steps.skip_while(Step::is_cuda).take(MAX_FRAMES));
        Site {
            place: own_step(&steps).map(Step::words),
            stack: steps.iter().filter(|_| with_stack).map(Step::words).collect(),
        }
    }

    /// Such as `main (solver.cu:42)`.
    pub fn place(&self, instruction: u64, epoch: Epoch) -> Option<String> {
        own_step(&self.steps(instruction, epoch)).map(Step::words)
    }

    fn steps(&self, address: u64, epoch: Epoch) -> Vec<Step<'_>> {
        let spot = self.spot(address, epoch);
        let bare = match spot {
            Some(Spot { binary, address }) => Step { address, binary: Some(&self.binaries[binary]), frame: None },
            None => Step { address, binary: None, frame: None },
        };
        match spot.and_then(|spot| self.frames.get(&spot)) {
            Some(frames) => frames.iter().take(MAX_FRAMES).map(|frame| Step { frame: Some(frame), ..bare }).collect(),
            None => vec![bare],
        }
    }
}

fn own_step<'s, 'c>(steps: &'s [Step<'c>]) -> Option<&'s Step<'c>> {
    let is_container = |frame: &Frame| CONTAINERS.iter().any(|folder| frame.file.contains(folder));
    steps.iter().find(|step| !step.frame.is_some_and(is_container)).or(steps.first())
}

impl Binary {
    pub(super) fn is_cuda(&self) -> bool {
        CUDA_LIBRARIES.iter().any(|library| file_name(&self.path).starts_with(library))
    }
}

impl Step<'_> {
    fn is_cuda(&self) -> bool {
        let is_runtime = |Frame { function, file, .. }: &Frame| {
            // The wrappers are templates, so their names are mangled.
            let unmangled = function.trim_start_matches(['_', 'Z', 'L']).trim_start_matches(|it: char| it.is_numeric());
            let is_api = unmangled.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase));
            let is_inner = STATIC_RUNTIME.iter().any(|start| function.starts_with(start));
            // A function of the program may have such a name too, but then it has a file of its own.
            if file.is_empty() { is_api || is_inner } else { file_name(file) == "cuda_runtime.h" }
        };
        self.binary.is_some_and(Binary::is_cuda) || self.frame.is_some_and(is_runtime)
    }

    fn words(&self) -> String {
        let place = match (self.frame, self.binary) {
            (Some(frame), _) if frame.line != 0 => format!("{}:{}", file_name(&frame.file), frame.line),
            (_, Some(binary)) => format!("{}+{:#x}", file_name(&binary.path), self.address),
            (_, None) => format!("{:#x}", self.address),
        };
        match self.frame.filter(|frame| !frame.function.is_empty()) {
            Some(frame) => format!("{} ({place})", function_name(&frame.function)),
            None => place,
        }
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
