//! PyTorch's naming conventions: those of torch.profiler's spans, of `emit_nvtx`'s ranges, and of its threads.

use cuflow_format::Role;

/// The name of torch.profiler's range around each step, before `#` and the step's number.
pub const PROFILER_STEP: &str = "ProfilerStep";
const BACKWARD_MODULE: &str = " backward";
const BACKWARD_NODE: &str = "autograd::engine::evaluate_function: ";
/// What `emit_nvtx` puts after an operator's name.
const RANGE_SUFFIXES: [&str; 3] = [", seq = ", ", stashed seq = ", ", op_id = "];
/// How the names of PyTorch's own ranges begin, where those may have no inputs.
const OWN_PREFIXES: [&str; 5] = ["aten::", "autograd::", "torch::", "Optimizer.", "enumerate(DataLoader)"];

/// The fields of a [`cuflow_format::Span`] that say what it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpanMeaning<'a> {
    pub role: Role,
    pub subject: &'a str,
    /// Of a frame.
    pub file: &'a str,
    pub line: u32,
}

impl<'a> SpanMeaning<'a> {
    /// From torch.profiler's category and name. cuflow's JSON export and the files of 0.1.0 use the same ones.
    pub fn of(category: &str, name: &'a str) -> Self {
        let of = |role, subject| Self { role, subject, ..Self::default() };
        match category {
            "user_annotation" | "gpu_user_annotation" => of(Role::Annotation, ""),
            // Before annotations had a category of their own.
            "cpu_op" | "Operator" if profiler_step_suffix(name).is_some() => of(Role::Annotation, ""),
            "cpu_op" | "Operator" => match name.strip_prefix(BACKWARD_NODE) {
                Some(node) => of(Role::BackwardOperator, node),
                None => of(Role::Operator, ""),
            },
            "python_function" => match name.strip_prefix("nn.Module: ") {
                Some(instance) => of(Role::Module, instance.rsplit_once('_').map_or(instance, |(class, _)| class)),
                None => Self::of_frame(name).unwrap_or(of(Role::Other, "")),
            },
            // ONNX Runtime's.
            "Node" if name.ends_with("_kernel_time") => of(Role::Operator, ""),
            "Session" if name == "model_run" => of(Role::Annotation, ""),
            "cuda_sync" => of(Role::Wait, ""),
            "overhead" => of(crate::overhead_role(name), ""),
            _ => of(Role::Other, ""),
        }
    }

    /// Such as `train.py(12): step`. The line is the function's first. Built-in functions have no file.
    fn of_frame(name: &'a str) -> Option<Self> {
        let (location, function) = name.split_once("): ")?;
        let (file, line) = location.rsplit_once('(')?;
        Some(Self { role: Role::Frame, subject: function, file, line: line.parse().ok()? })
    }
}

/// Whether an operator's argument with this key holds the shapes of its inputs.
pub fn is_shapes_key(key: &[u8]) -> bool {
    key.eq_ignore_ascii_case(b"Input Dims")
}

/// The keys of an operator's other arguments.
pub const STRIDES_KEY: &str = "Input Strides";
pub const TYPES_KEY: &str = "Input type";
pub const VALUES_KEY: &str = "Concrete Inputs";
pub const SEQUENCE_KEY: &str = "Sequence number";
/// The domain of the ranges of `--pytorch`.
pub const DOMAIN: &str = "PyTorch";

/// The number in a name such as `ProfilerStep#3`.
pub fn profiler_step_number(name: &str) -> Option<u64> {
    profiler_step_suffix(name)?.parse().ok()
}

fn profiler_step_suffix(name: &str) -> Option<&str> {
    name.strip_prefix(PROFILER_STEP)?.strip_prefix('#')
}

/// A range of `emit_nvtx` or `--pytorch=ops`, such as `aten::mm, op_id = 7, sizes = [[2, 3], [3, 4]]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperatorRange<'a> {
    pub name: &'a str,
    pub shapes: Option<&'a str>,
    /// The program named it with `record_function`, so it is a phase too.
    pub is_annotation: bool,
    /// It ties a backward operator to its forward one.
    pub sequence: Option<u64>,
}

impl<'a> OperatorRange<'a> {
    /// What `--pytorch` puts before the line of source, which comes last.
    pub const SOURCE: &'static str = ", source = ";

    pub fn parse(text: &'a str) -> Option<Self> {
        let mut commas = text.match_indices(',').map(|(at, _)| text.split_at(at));
        let (name, rest) = commas.find(|(_, rest)| RANGE_SUFFIXES.iter().any(|suffix| rest.starts_with(suffix)))?;
        let rest = rest.split_once(Self::SOURCE).map_or(rest, |(rest, _)| rest);
        let shapes = rest.split_once(", sizes = ").and_then(|(_, rest)| rest.split(", input_op_ids").next());
        let is_own = rest.contains("seq = ")
            || shapes.is_some_and(|shapes| shapes.starts_with("[["))
            || Self::is_compiled(text)
            || OWN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let sequence = rest.split_once("seq = ").and_then(|(_, rest)| rest.split(',').next()?.parse().ok());
        Some(Self { name, shapes, is_annotation: !is_own, sequence })
    }

    /// Whether `--pytorch` has put it around a call in compiled code. Those are no phases.
    pub fn is_compiled(text: &str) -> bool {
        text.len() > 64 && text.contains(", input_op_ids = [], strides = ")
    }

    /// The strides, types and values of the inputs, and the line of source. Only `--pytorch` adds them, and to eager
    /// code only the line.
    pub fn details(text: &str) -> [&str; 4] {
        let mut rest = text;
        let mut details = [Self::SOURCE, ", values = ", ", types = ", ", strides = "].map(|key| {
            let (before, value) = rest.split_once(key).unwrap_or((rest, ""));
            rest = before;
            value
        });
        details.reverse();
        details
    }

    /// As [`SpanMeaning::subject`].
    pub fn subject(&self) -> &'a str {
        self.name.strip_prefix(BACKWARD_NODE).unwrap_or(self.name)
    }
}

/// The class in the name of a range that `--pytorch` puts around a module, such as `layers.0 (LlamaDecoderLayer)`.
pub fn module_class(range: &str) -> Option<&str> {
    let (path, class) = range.trim_end_matches(BACKWARD_MODULE).strip_suffix(')')?.rsplit_once(" (")?;
    (path != "optimizer").then_some(class)
}

/// Whether a module's range is around compiled kernels of its backward pass.
pub fn is_backward_module(range: &str) -> bool {
    range.ends_with(BACKWARD_MODULE)
}

/// Whether a kernel is one that Inductor made. Its name then lists the operators that it fuses.
pub fn is_fused_kernel(name: &str) -> bool {
    name.starts_with("triton_") && name.contains("_fused")
}

/// Whether a range of this name is around an optimizer's `zero_grad`.
pub fn clears_gradients(range: &str) -> bool {
    range.contains("zero_grad")
}

/// Whether a thread of this name runs backward passes for other threads.
pub fn is_autograd_thread(name: &str) -> bool {
    name.contains("pt_autograd")
}

/// Whether a range of this name probably holds a backward pass.
pub fn names_a_backward_pass(name: &str) -> bool {
    let has = |word: &[u8]| name.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word));
    has(b"backward") || has(b"bwd")
}

pub fn names_an_optimizer_step(name: &str) -> bool {
    name.starts_with("Optimizer.step#")
}

/// Whether torch.profiler's range of this name gets a batch from a DataLoader's workers.
pub fn gets_batch_from_workers(name: &str) -> bool {
    name == "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
}

/// Whether this is the function in which a DataLoader waits for its workers.
pub fn waits_for_workers(function: &str) -> bool {
    function.ends_with("_try_get_data")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_get_their_roles() {
        for (category, name, expected) in [
            ("cpu_op", "aten::mm", (Role::Operator, "", "", 0)),
            ("Operator", "ProfilerStep#3", (Role::Annotation, "", "", 0)),
            (
                "cpu_op",
                "autograd::engine::evaluate_function: MmBackward0",
                (Role::BackwardOperator, "MmBackward0", "", 0),
            ),
            ("python_function", "a (1)/b.py(12): f", (Role::Frame, "f", "a (1)/b.py", 12)),
            ("python_function", "nn.Module: My_Linear_0", (Role::Module, "My_Linear", "", 0)),
            ("python_function", "<built-in function len>", (Role::Other, "", "", 0)),
            ("overhead", "CUPTI flushes buffers", (Role::Profiler, "", "", 0)),
            ("overhead", "Lazy function loading", (Role::Other, "", "", 0)),
        ] {
            let SpanMeaning { role, subject, file, line } = SpanMeaning::of(category, name);
            assert_eq!((role, subject, file, line), expected, "{name}");
        }
    }

    #[test]
    fn a_range_of_record_function_is_an_annotation_too() {
        let parse = |text| OperatorRange::parse(text).map(|range| (range.name, range.shapes, range.is_annotation));
        assert_eq!(
            parse("my::op, op_id = 7, sizes = [[2]], input_op_ids = [(5,0)]"),
            Some(("my::op", Some("[[2]]"), false))
        );
        assert_eq!(parse("load, then crop, op_id = 7"), Some(("load, then crop", None, true)));
        assert_eq!(parse("forward"), None);
    }
}
