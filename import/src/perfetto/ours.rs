//! cuflow's own Perfetto export, whose tracks get the pids, tids and names of its JSON export.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::tracks::{Descriptor, Place};
use crate::Cause;
use crate::chrome::export::FIRST_BORROWED_TID;
use crate::json::{Event, Id, Member, Value, quote};
use crate::receiver::{Draft, Receiver};
use crate::wire::{integer, part, parts};

/// A process whose pid another has is numbered from here.
const BEYOND_PIDS: i64 = 1 << 22;
/// Arrows with lower ids are launches. The export writes an id's bytes in reverse.
const FIRST_OTHER_ARROW: u64 = 1 << 50;
const MAX_IN_FLIGHT: usize = 1 << 22;
/// Where threads lie among their process's tracks.
const THREAD_ORDERS: std::ops::RangeInclusive<i32> = -(1 << 28)..=0;

#[derive(Default)]
pub struct Ours {
    /// By the uuid of a process's track, in a trace of several ranks.
    pids: HashMap<u64, i64>,
    taken: HashSet<i64>,
    /// For each arrow of a launch but its first, that first one.
    launched_with: HashMap<i64, i64>,
    gpus: BTreeMap<i64, Vec<u8>>,
    /// The members of the JSON export's `cuflowSource`.
    source: Vec<u8>,
}

fn name(descriptor: Descriptor) -> String {
    String::from_utf8_lossy(descriptor.name()).into()
}

/// As the export writes an array or an object. Text that only looks like one tends to have spaces.
fn is_compact_json(text: &[u8]) -> bool {
    match text {
        [b'[', b'"', .., b'"', b']'] => memchr::memmem::find(text, b"\", \"").is_none(),
        [b'[', .., b']'] | [b'{', b'"', .., b'}'] => memchr::memmem::find(text, b", ").is_none(),
        _ => false,
    }
}

/// Splits `python 17`.
fn numbered(name: &str) -> Option<(&str, i64)> {
    name.rsplit_once(' ').and_then(|(name, number)| Some((name, number.parse().ok()?)))
}

impl Ours {
    pub fn new(to: &mut dyn Receiver) -> Result<Self, Cause> {
        let event = Event { phase: b'M', name: b"trace_source".into(), ..Event::default() };
        Draft::of(&event, &[]).with("name", &b"cuflow"[..]).send(to)?;
        Ok(Self::default())
    }

    pub fn attributes(&mut self, attributes: &[u8]) {
        for attribute in parts(attributes, 1).filter(|_| self.source.len() < 1 << 20).collect::<Vec<_>>() {
            let Some(key) = part(attribute, 1).strip_prefix(b"cuflow.") else { continue };
            quote(key, &mut self.source);
            self.source.extend(b":[");
            for line in part(attribute, 3).split(|&byte| byte == b'\n') {
                quote(line, &mut self.source);
                self.source.push(b',');
            }
            self.source.extend(b"],");
        }
    }

    /// `line` is a track and its ancestors.
    pub fn place(&mut self, line: &[(u64, Descriptor)], to: &mut dyn Receiver) -> Result<Option<Place>, Cause> {
        let (pid, within) = match line {
            [within @ .., (uuid, process), (_, root)] if root.name() == b"Ranks" && root.process().is_none() => {
                (self.pid_of_rank(*uuid, &name(*process), to)?, within)
            }
            [within @ .., (_, root)] if root.process().is_some() => (root.process().map_or(0, |it| it.0), within),
            _ => return Ok(None),
        };
        let Some(&(uuid, own)) = within.first() else { return Ok(None) };
        let (own_name, borrowed) = (name(own), FIRST_BORROWED_TID + i64::from(uuid as u32));
        let is_threads = THREAD_ORDERS.contains(&(integer(own.0, 12).unwrap_or(1) as i32));
        let parent = within.get(1).map(|it| it.1);
        let (tid, name) = match (own.thread(), parent) {
            (Some((_, tid, name)), _) => (tid, String::from_utf8_lossy(name).into()),
            (_, Some(parent)) => match (parent.thread(), name(parent).strip_prefix("GPU ")) {
                (Some((_, tid, name)), _) => {
                    // A thread whose id a viewer cannot hold has it in its name.
                    let name = String::from_utf8_lossy(name);
                    let id = numbered(&name).filter(|_| tid >= FIRST_BORROWED_TID).map_or(tid, |it| it.1);
                    (borrowed, format!("{own_name} of thread {id}"))
                }
                (_, Some(gpu)) => {
                    let (number, model) = gpu.split_once(" (").unwrap_or((gpu, ""));
                    let model = model.strip_suffix(')').zip(number.parse().ok().filter(|_| self.gpus.len() < 256));
                    self.gpus.extend(model.map(|(model, number)| (number, model.into())));
                    let without_rank = numbered(&own_name).and_then(|(name, _)| name.strip_suffix(" of rank"));
                    (borrowed, format!("GPU {number} {}", without_rank.unwrap_or(&own_name)))
                }
                _ => (borrowed, own_name),
            },
            _ if is_threads => {
                match (own_name.strip_suffix(')').and_then(|it| it.rsplit_once(" (")), numbered(&own_name)) {
                    (Some((name, thread)), _) => (borrowed, format!("{name} of thread {thread}")),
                    (_, Some((name, tid @ 1..FIRST_BORROWED_TID))) => (tid, name.into()),
                    _ => (borrowed, own_name),
                }
            }
            _ => (borrowed, own_name),
        };
        Ok(Some(Place { pid, tid: Id::Number(tid), name: name.into() }))
    }

    /// Takes back what the export did to fit Perfetto, and drops the arrows that cuflow draws by itself.
    pub fn as_in_json<'a>(&mut self, mut slice: Draft<'a>, arrows: &mut Vec<(u64, bool)>) -> Draft<'a> {
        for Member { value, .. } in &mut slice.args {
            match value {
                Value::Text(text) if **text == *b"null" => *value = Value::Null,
                Value::Text(text) if is_compact_json(text) => *value = Value::Nested(std::mem::take(text)),
                _ => {}
            }
        }
        // The export has no correlation ids. A launch gets that of its first arrow, and so does all its work.
        slice.take("wait_on_cuda_event_record_corr_id");
        let launches = arrows.extract_if(.., |(id, _)| id.swap_bytes() < FIRST_OTHER_ARROW);
        let launches = Vec::from_iter(launches.map(|(id, _)| id.swap_bytes() as i64 + 1));
        let mut id = launches.first().copied();
        if matches!(&*slice.event.category, b"kernel" | b"gpu_memcpy" | b"gpu_memset" | b"gpu_graph") {
            arrows.clear();
            id = id.map(|own| self.launched_with.remove(&own).unwrap_or(own));
        } else if self.launched_with.len() < MAX_IN_FLIGHT {
            self.launched_with.extend(launches.iter().skip(1).map(|&other| (other, launches[0])));
        }
        slice.with_some("correlation", id)
    }

    fn pid_of_rank(&mut self, uuid: u64, name: &str, to: &mut dyn Receiver) -> Result<i64, Cause> {
        if let Some(&pid) = self.pids.get(&uuid) {
            return Ok(pid);
        }
        let (title, own) = numbered(name).unwrap_or((name, 0));
        let pid = if own > 0 && self.taken.insert(own) { own } else { BEYOND_PIDS + self.pids.len() as i64 };
        self.pids.insert(uuid, pid);
        to.name(Id::Number(pid), None, title.as_bytes())?;
        Ok(pid)
    }

    pub fn finish(&self, to: &mut dyn Receiver) {
        to.gpus(self.gpus.iter().map(|(&number, name)| (number, &name[..], 0)));
        to.top("cuflowSource", Value::Nested([b"{", &self.source[..], b"}"].concat().into()));
    }
}
