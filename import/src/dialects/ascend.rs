//! torch_npu's `trace_view.json`.
//!
//! An operator puts its launch in a queue. Another thread takes it out and calls CANN, whose `connection_id` the task
//! has too. The first of those stands for the launch, since only it lies in the operator. At the default level CANN's
//! calls are left out, and only an arrow leads from that thread to the task.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::MAX_LINKS;
use crate::Cause;
use crate::json::{Event, Id, find};
use crate::receiver::{Draft, Receiver};

/// Keeps CANN's ids clear of the queue's.
const FIRST_CONNECTION: i64 = 1 << 40;
/// Collectives lie on a track for each group, which gets a stream from here on.
const FIRST_GROUP: i64 = 1000;
/// The low bits of the pids of one device's tracks are the same.
const DEVICES: i64 = 32;

/// A task's pid, tid and start.
type Place = (i64, i64, i64);

fn place(event: &Event) -> Option<Place> {
    Some((event.pid.number()?, event.tid.number()?, event.start?))
}

#[derive(Default)]
pub struct Ascend {
    /// The process with the operators. CANN's events have its threads, under a pid of their own.
    host: Option<Id<'static>>,
    /// By thread and start: the end and the id of each launch that was taken from the queue.
    dequeued: BTreeMap<(i64, i64), (i64, i64)>,
    /// The thread, start and connection of each of CANN's launches.
    launches: Vec<(i64, i64, i64)>,
    /// The queue's id for a connection.
    links: Option<HashMap<i64, i64>>,
    /// Both ends of each of CANN's arrows.
    arrows: HashMap<Id<'static>, [Option<Place>; 2]>,
    /// The queue's id for a task.
    arrow_links: HashMap<Place, i64>,
    /// Their connections. The tasks that share one are its parts.
    collectives: HashSet<i64>,
    devices: Vec<Id<'static>>,
}

impl Ascend {
    pub fn link(&mut self) -> bool {
        let queued = |thread, start| {
            let (_, &(end, id)) = self.dequeued.range((thread, i64::MIN)..=(thread, start)).next_back()?;
            (start <= end).then_some(id)
        };
        let link = |&(thread, start, connection): &(i64, i64, i64)| Some((connection, queued(thread, start)?));
        self.links = Some(self.launches.iter().filter_map(link).collect());
        let link = |[from, to]: [Option<Place>; 2]| Some((to?, queued(from?.1, from?.2)?));
        self.arrow_links = std::mem::take(&mut self.arrows).into_values().filter_map(link).collect();
        self.has_links() || !self.collectives.is_empty()
    }

    fn has_links(&self) -> bool {
        !(self.launches.is_empty() && self.arrow_links.is_empty() || self.devices.is_empty())
    }

    /// Those of launches are drawn again from the links.
    pub fn arrow(&mut self, event: &Event, to: &mut dyn Receiver) -> Result<(), Cause> {
        let is_wanted = self.links.is_none() && *event.category == *b"HostToDevice" && self.arrows.len() < MAX_LINKS;
        if let Some(id) = event.id.as_ref().filter(|_| is_wanted) {
            self.arrows.entry(id.owned()).or_default()[usize::from(event.phase == b'f')] = place(event);
        }
        if self.has_links() { Ok(()) } else { to.event(event, &[]) }
    }

    pub fn queued(&mut self, slice: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        let Some(id) = slice.integer("correlation_id") else { return slice.send(to) };
        self.host.get_or_insert_with(|| slice.event.pid.owned());
        if *slice.event.category == *b"enqueue" {
            return slice.category("cuda_runtime").renamed("correlation_id", "correlation").send(to);
        }
        if let (Some(thread), Some(start), Some(duration)) =
            (slice.event.tid.number(), slice.event.start, slice.event.duration)
            && self.dequeued.len() < MAX_LINKS
        {
            self.dequeued.insert((thread, start), (start + duration, id));
        }
        slice.send(to)
    }

    pub fn launch(&mut self, mut call: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        let Some(connection) = call.integer("connection_id") else { return call.send(to) };
        match &self.links {
            Some(links) if links.contains_key(&connection) => return call.send(to),
            None if self.launches.len() < MAX_LINKS => {
                self.launches.push((call.event.tid.number().unwrap_or(0), call.event.start.unwrap_or(0), connection));
            }
            _ => {}
        }
        call.event.pid = self.host.clone().unwrap_or(call.event.pid);
        call.category("cuda_runtime").with("correlation", FIRST_CONNECTION.wrapping_add(connection)).send(to)
    }

    pub fn task(&mut self, task: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        to.producer("torch_npu");
        let kind = find(&task.args, "Task Type").and_then(|kind| kind.text()).unwrap_or_default();
        let kind = String::from_utf8_lossy(kind).to_ascii_uppercase();
        let category = match () {
            () if task.integer("connection_id").is_some_and(|it| self.collectives.contains(&it)) => "device_task",
            () if kind.contains("DMA") || kind.contains("MEMCPY") => "gpu_memcpy",
            () if kind.split('_').any(|word| word.starts_with("AI") || word == "KERNEL" || word == "DSA") => "kernel",
            () => "device_task",
        };
        let known = self.devices.iter().position(|device| *device == task.event.pid);
        if known.is_none() && self.devices.len() < 256 {
            self.devices.push(task.event.pid.owned());
        }
        let (device, stream, id) = (known.unwrap_or(self.devices.len() - 1), task.event.tid.number(), self.id(&task));
        let task = task.category(category).renamed("data size(Byte)", "bytes").with("device", device as i64);
        task.with_some("stream", stream).with_some("correlation", id).send(to)
    }

    pub fn collective(&mut self, mut task: Draft, to: &mut dyn Receiver) -> Result<(), Cause> {
        self.collectives.extend(task.integer("connection_id").filter(|_| self.collectives.len() < MAX_LINKS));
        let number = |pid: &Id| pid.number().map(|pid| pid % DEVICES);
        let Some(device) = self.devices.iter().position(|it| number(it) == number(&task.event.pid)) else {
            return task.send(to);
        };
        let (id, stream) = (self.id(&task), FIRST_GROUP.saturating_add(task.event.tid.number().unwrap_or(0)));
        (task.event.pid, task.event.tid) = (self.devices[device].clone(), Id::Number(stream));
        // What follows counts the calls.
        let name = &task.event.name;
        task.event.name = name[..memchr::memmem::find(name, b"__").unwrap_or(name.len())].to_vec().into();
        let task = task.category("kernel").with("device", device as i64);
        task.with("stream", stream).with_some("correlation", id).send(to)
    }

    fn id(&self, task: &Draft) -> Option<i64> {
        let connection = task.integer("connection_id");
        let linked = connection.and_then(|it| self.links.as_ref()?.get(&it));
        let linked = linked.or_else(|| self.arrow_links.get(&place(&task.event)?)).copied();
        linked.or(connection.map(|it| FIRST_CONNECTION.wrapping_add(it)))
    }
}
