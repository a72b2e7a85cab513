//! XLA's profiler, as JAX and TensorFlow use it. A pid is a plane, such as `/device:GPU:0` or `/host:CPU`.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::MAX_LINKS;
use crate::Cause;
use crate::json::{Event, Id, Member, find};
use crate::receiver::{Draft, Receiver};

const MAX_PLANES: usize = 1 << 12;
const MAX_OPERATORS: usize = 1 << 16;
const MAX_OPERATOR_BYTES: usize = 1 << 10;

#[derive(Default)]
pub struct Xla {
    /// Each with its GPU. None is the host.
    planes: HashMap<i64, Option<i64>>,
    /// By correlation id. GPUs come before the host in a file. None for a graph of several operators.
    launched: HashMap<i64, Option<Arc<[u8]>>>,
    operators: HashSet<Arc<[u8]>>,
}

impl Xla {
    pub fn metadata(&mut self, event: &Event, args: &[Member], to: &mut dyn Receiver) -> Result<(), Cause> {
        let name = find(args, "name").and_then(|name| str::from_utf8(name.text()?).ok());
        if let (b"process_name", Some(name), Some(pid)) = (&*event.name, name, event.pid.number())
            && self.planes.len() < MAX_PLANES
        {
            if let Some(Ok(gpu)) = name.strip_prefix("/device:GPU:").map(str::parse) {
                self.planes.insert(pid, Some(gpu));
            } else if name == "/host:CPU" {
                self.planes.insert(pid, None);
                to.producer("XLA");
                to.process(&event.pid)?;
                return to.name(event.pid.clone(), None, b"XLA");
            }
        }
        to.event(event, args)
    }

    pub fn owns(&self, pid: &Id) -> bool {
        !self.planes.is_empty() && pid.number().is_some_and(|pid| self.planes.contains_key(&pid))
    }

    pub fn slice(&mut self, slice: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        let slice = slice.renamed("correlation_id", "correlation");
        match slice.event.pid.number().and_then(|pid| self.planes[&pid]) {
            Some(gpu) => self.on_gpu(slice.with("device", gpu)).send(to),
            None => self.on_host(slice, to),
        }
    }

    fn on_gpu<'a>(&mut self, mut work: Draft<'a>) -> Draft<'a> {
        let kinds = [
            ("kernel_details", "kernel"),
            ("memcpy_details", "gpu_memcpy"),
            ("memset_details", "gpu_memset"),
            // CUDA's tracer spells it so.
            ("Memset_details", "gpu_memset"),
        ];
        // The rest is drawn from the work: modules, scopes and steps.
        let Some((details, category)) = kinds.into_iter().find_map(|(key, kind)| Some((work.take(key)?, kind))) else {
            return work.category("device_task");
        };
        if let Some(id) = work.integer("correlation").filter(|_| self.launched.len() < MAX_LINKS) {
            let operator = self.operator(&work.args);
            self.launched
                .entry(id)
                .and_modify(|known| _ = known.take_if(|it| Some(&*it) != operator.as_ref()))
                .or_insert(operator);
        }
        let details = String::from_utf8_lossy(&details.into_text()).into_owned();
        let detail = |key: &str| details.split_whitespace().find_map(|it| it.strip_prefix(key)?.strip_prefix(':'));
        let number = |key| detail(key)?.parse::<i64>().ok();
        let shape = |key| Vec::from_iter(detail(key)?.split(',').filter_map(|it| it.parse().ok())).try_into().ok();
        work.event.phase = b'X';
        work.event.duration.get_or_insert(0);
        if category != "kernel" {
            let memory = |key| match detail(key) {
                Some("pageable") => "Pageable",
                Some("pinned") => "Pinned",
                Some("device") => "Device",
                _ => "Unknown",
            };
            let ends = [("H2D", "HtoD"), ("D2H", "DtoH"), ("D2D", "DtoD"), ("P2P", "PtoP")];
            if let Some((_, ends)) =
                ends.iter().find(|it| work.event.name.strip_prefix(b"Memcpy") == Some(it.0.as_bytes()))
            {
                work = work
                    .named(format!("Memcpy {ends} ({} -> {})", memory("kind_src"), memory("kind_dst")).into_bytes());
            }
            return work.category(category).with_some("bytes", number("size").or(number("num_bytes")));
        }
        // ROCm's first versions left the registers and the shared memory unset.
        let registers = number("regs").filter(|&registers| registers <= 1024);
        let dynamic = number("dynamic_shared").filter(|_| registers.is_some());
        let shared = dynamic.zip(number("static_shared")).map(|(one, other)| one.saturating_add(other));
        let name = work.event.name.strip_suffix(b".kd").unwrap_or(&work.event.name).to_vec();
        work.named(name)
            .category(category)
            .with_shape("grid", shape("grid"))
            .with_shape("block", shape("block"))
            .with_some("registers per thread", registers)
            .with_some("shared memory", shared.or(number("group_mem")))
            .with_some("dynamic shared memory", dynamic)
    }

    /// The framework's operation with its scopes, or else the HLO instruction.
    fn operator(&mut self, args: &[Member]) -> Option<Arc<[u8]>> {
        let text = |key| find(args, key)?.text();
        let scoped = ["name", "tf_op"].into_iter().filter_map(text).find(|name| name.contains(&b'/'));
        let name = scoped.or(text("hlo_op")).filter(|name| name.len() <= MAX_OPERATOR_BYTES)?;
        if !self.operators.contains(name) && self.operators.len() < MAX_OPERATORS {
            self.operators.insert(name.into());
        }
        self.operators.get(name).cloned()
    }

    fn on_host(&mut self, slice: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        let name = String::from_utf8_lossy(&slice.event.name).into_owned();
        if let Some(id) = slice.integer("correlation") {
            if let Some(Some(operator)) = self.launched.get(&id) {
                Draft::of(&slice.event, &[]).named(&operator[..]).category("cpu_op").send(to)?;
            }
            return slice.category("cuda_runtime").send(to);
        }
        // The program's own names and XLA's are alike in the file, but XLA's start as C++ classes do.
        let is_xlas = name.starts_with(char::is_uppercase) || name.contains("::") || name.starts_with("end: ");
        let is_xlas = is_xlas || name.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase));
        match (name.strip_prefix('$'), slice.integer("step_num")) {
            _ if slice.event.duration.is_none_or(|duration| duration == 0) => slice,
            (Some(frame), _) => {
                let place =
                    frame.split_once(' ').and_then(|(place, function)| Some((place.rsplit_once(':')?, function)));
                let frame =
                    place.map_or(frame.into(), |((file, line), function)| format!("{file}({line}): {function}"));
                slice.named(frame.into_bytes()).category("python_function")
            }
            (_, Some(step)) => slice.named(format!("{name} step {step}").into_bytes()).category("user_annotation"),
            _ if find(&slice.args, "hlo_op").is_some() => slice.category("cpu_op"),
            _ if !is_xlas || name.starts_with("PjitFunction(") => slice.category("user_annotation"),
            _ => slice,
        }
        .send(to)
    }
}
