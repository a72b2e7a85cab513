//! torch.profiler on ROCm and MTIA, and with CUPTI's range profiler.

use cuflow_format::NoteKind;
use cuflow_meaning::launches_kernel;
use foldhash::{HashMap, HashSet};

use super::MAX_LINKS;
use crate::Cause;
use crate::json::{Event, Id, Member, find};
use crate::receiver::{Draft, Receiver};

/// A copy comes soon after its call in the file.
const REMEMBERED_SIZES: usize = 1 << 16;
/// The range profiler reads no more kernels than fit in its buffer.
const MAX_RANGES: usize = 1 << 16;

#[derive(Default)]
pub struct Kineto {
    /// Of ROCm's copies, which only their calls give. By the remainder of a correlation id.
    sizes: HashMap<usize, (i64, i64)>,
    /// The start and the correlation id of each kernel's launch.
    launches: Vec<(i64, i64)>,
    pub ranges_seen: usize,
    /// The correlation ids of MTIA's event records and waits, which are no work.
    orders: HashSet<i64>,
    is_linked: bool,
}

impl Kineto {
    pub fn link(&mut self) -> bool {
        self.is_linked = true;
        self.launches.sort_unstable();
        // The range profiler measures every kernel, in the order of launching.
        if self.launches.len() != self.ranges_seen {
            self.launches.clear();
        }
        !self.launches.is_empty() || !self.orders.is_empty()
    }

    pub fn call(&mut self, event: &Event, args: &[Member], to: &mut dyn Receiver) -> Result<(), Cause> {
        let integer = |key| find(args, key)?.integer::<i64>();
        if event.name.starts_with(b"hipMem") {
            let sized = integer("correlation").zip(integer("size"));
            self.sizes.extend(sized.map(|(id, size)| (id as usize % REMEMBERED_SIZES, (id, size))));
        } else if !self.is_linked
            && self.launches.len() < MAX_RANGES
            && str::from_utf8(&event.name).is_ok_and(launches_kernel)
        {
            self.launches.extend(event.start.zip(integer("correlation")));
        }
        to.event(event, args)
    }

    pub fn sized<'a>(&self, work: Draft<'a>) -> Draft<'a> {
        let size = |id: i64| self.sizes.get(&(id as usize % REMEMBERED_SIZES)).filter(|it| it.0 == id);
        let bytes = work.integer("correlation").and_then(size).map(|it| it.1);
        work.with_some("bytes", bytes)
    }

    pub fn range(&mut self, range: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        // Without `profiler_measure_per_kernel`, one range covers everything.
        if range.event.name.starts_with(b"__profile__") {
            return range.send(to);
        }
        if self.ranges_seen == 0 {
            let text = "the range profiler measures counters and no times; it divides the run evenly among the kernels";
            to.spool().note(NoteKind::Remark, 0, text);
        }
        let launch = self.launches.get(self.ranges_seen).filter(|_| self.is_linked);
        self.ranges_seen += 1;
        range.category("kernel").with_some("correlation", launch.map(|launch| launch.1)).send(to)
    }

    pub fn mtia_task<'a>(&mut self, mut task: Draft<'a>) -> Draft<'a> {
        match &*task.event.name {
            b"event_record" | b"event_wait" | b"synchronize" => {
                self.orders.extend(task.integer("correlation").filter(|_| self.orders.len() < MAX_LINKS));
                task.category("device_task")
            }
            b"dma_request" => {
                let direction = task.take("direction").map(|direction| direction.into_text());
                task.named(direction.unwrap_or(b"Memcpy".into())).category("gpu_memcpy").renamed("size", "bytes")
            }
            _ => task.category("kernel"),
        }
    }

    /// Arrows to work come from correlation ids. Those to anything else stay arrows.
    pub fn launch_arrow(&self, event: &Event, to: &mut dyn Receiver) -> Result<(), Cause> {
        match event.id {
            Some(Id::Number(id)) if self.is_linked && self.orders.contains(&id) => {
                Draft::of(event, &[]).category("device_task").send(to)
            }
            _ => to.event(event, &[]),
        }
    }
}
