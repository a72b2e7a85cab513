//! cuflow's own Chrome export, read back.
//!
//! JSON has no groups and no lanes, so the export gives each lane a tid and says in its name what it belongs to.

use cuflow_format::{Encoder, Inspection, Interval, Note, NoteKind};
use foldhash::HashMap;

use crate::common::{WHOLE_DEVICE, WHOLE_DEVICE_NAME};
use crate::json::{Event, Member};
use crate::spool::Spool;

/// The export gives tids from here to tracks that are not a thread's first lane.
pub const FIRST_BORROWED_TID: i64 = 900_000_000;

/// An export starts with this event.
pub fn is_signature(event: &Event, args: &[Member]) -> bool {
    *event.name == *b"trace_source" && args.iter().any(|arg| arg.value.text() == Some(b"cuflow"))
}

/// Writes the gap or the inspection that a slice stands for. False for any other slice.
pub fn write_pause(event: &Event, time: Interval, events: &mut Encoder) -> bool {
    // One that lay outside the trace is drawn a nanosecond long, at its edge.
    let is_note = *event.category == *Note::CATEGORY.as_bytes() && time.duration() > 1;
    let Some(text) = is_note.then(|| str::from_utf8(&event.name).ok()).flatten() else { return false };
    match text.strip_prefix(Note::DISTORTED_BY) {
        Some(cause) => events.push_with(|rows| Inspection { time, correlation: None, cause: rows.text(cause) }),
        None if Note::GAPS.contains(&text) => events.note(NoteKind::Gap, time, 0, text),
        None => return false,
    }
    true
}

/// Takes what an export says of its source out of the top level, and makes notes of it.
pub fn take_source(top: &mut Vec<Member<'static>>, spool: &mut Spool) {
    for source in top.extract_if(.., |member| *member.key == *b"cuflowSource") {
        let members = source.value.members();
        let find = |key| crate::json::find(&members, key);
        let mut dropped = find("dropped").and_then(|count| count.integer()).unwrap_or(0);
        for (key, kind) in [("findings", NoteKind::Incomplete), ("omissions", NoteKind::Remark)] {
            let Some(lines) = find(key) else { continue };
            lines.for_each_item(|line| {
                let text = format!("{}{}", Note::INHERITED, String::from_utf8_lossy(&line.into_text()));
                spool.note(kind, std::mem::take(&mut dropped), &text);
            });
        }
        if find("partial").is_some() {
            spool.note(NoteKind::Gap, 0, "it was exported from part of a run");
        }
    }
}

/// `rank 3: python on node-7`, of which the rank and the host may be missing.
pub struct Title<'a> {
    pub rank: Option<u32>,
    pub name: &'a str,
    pub host: &'a str,
}

impl<'a> Title<'a> {
    pub fn parse(title: &'a str) -> Self {
        let ranked = title.strip_prefix("rank ").and_then(|rest| rest.split_once(": "));
        let ranked = ranked.and_then(|(rank, rest)| Some((rank.parse().ok()?, rest)));
        let rest = ranked.map_or(title, |(_, rest)| rest);
        let (name, host) = rest.rsplit_once(" on ").filter(|(_, host)| !host.contains(' ')).unwrap_or((rest, ""));
        Self { rank: ranked.map(|(rank, _)| rank), name: if name == "process" { "" } else { name }, host }
    }
}

/// What a tid of the export stands for.
#[derive(Clone, Copy, Default)]
pub struct Lane {
    pub device: Option<u32>,
    /// A thread, or a stream of `device`.
    pub track: i64,
    /// It holds NVTX's start and end ranges.
    pub is_free: bool,
    /// It holds what cuflow drew from other events, and will draw again.
    pub is_derived: bool,
}

#[derive(Default)]
pub struct Lanes {
    /// The tracks of a GPU that are no stream, by name.
    whole_device: HashMap<String, i64>,
}

impl Lanes {
    /// Also returns the name that the program gave, if this lane shows one.
    pub fn parse<'a>(&mut self, tid: i64, name: &'a str) -> (Lane, &'a str) {
        let thread = |track| Lane { track, ..Lane::default() };
        if tid < FIRST_BORROWED_TID {
            return (thread(tid), given_name(name));
        }
        if name == "steps" || name == "critical path" {
            return (Lane { is_derived: true, ..thread(tid) }, "");
        }
        let first_lane = name.strip_suffix(')').and_then(|name| name.rsplit_once(" ("));
        let first_lane = first_lane.filter(|(_, lane)| lane.parse::<u32>().is_ok()).map(|(name, _)| name);
        if let Some((device, rest)) = on_gpu(first_lane.unwrap_or(name)) {
            return self.gpu_lane(device, rest);
        }
        let numbered = first_lane.unwrap_or(name).rsplit_once(' ');
        match numbered.and_then(|(name, id)| Some((name, id.parse::<i64>().ok()?))) {
            Some(("overlapping slices of thread", id)) => (thread(id), ""),
            Some(("start/end ranges of thread", id)) => (Lane { is_free: true, ..thread(id) }, ""),
            Some(("external ids of thread", id)) => (thread(id), ""),
            // A thread whose id JSON viewers cannot hold.
            Some((name, id)) if !matches!(u32::try_from(id), Ok(1..)) => (thread(id), given_name(name)),
            _ => (thread(tid), given_name(name)),
        }
    }

    fn gpu_lane<'a>(&mut self, device: u32, name: &'a str) -> (Lane, &'a str) {
        let lane = |track| Lane { device: Some(device), track, ..Lane::default() };
        let stream = name.strip_prefix("stream ").map(|rest| rest.split_once(' ').unwrap_or((rest, "")));
        if let Some((Ok(stream), rest)) = stream.map(|(stream, rest)| (stream.parse(), rest)) {
            let label = rest.strip_prefix('(').and_then(|label| label.strip_suffix(')'));
            let is_derived = matches!(rest, "phases" | "captured phases" | "external ids");
            return (Lane { is_derived, ..lane(stream) }, label.unwrap_or_default());
        }
        let next = WHOLE_DEVICE - 1 - self.whole_device.len() as i64;
        let is_syncs = name.as_bytes() == WHOLE_DEVICE_NAME;
        (lane(if is_syncs { WHOLE_DEVICE } else { *self.whole_device.entry(name.into()).or_insert(next) }), name)
    }
}

fn given_name(name: &str) -> &str {
    if matches!(name, "thread" | "main thread") { "" } else { name }
}

/// Splits `GPU 1 stream 7`.
fn on_gpu(name: &str) -> Option<(u32, &str)> {
    let (device, rest) = name.strip_prefix("GPU ")?.split_once(' ')?;
    Some((device.parse().ok()?, rest))
}

/// A counter's device, name and unit; `None` for one that cuflow derives from launches and copies.
pub fn series<'a>(name: &'a str, key: &'a str) -> Option<(Option<u32>, &'a str, &'a str)> {
    let unit = if key == "value" { "" } else { key };
    let Some((device, name)) = on_gpu(name) else { return Some((None, name, unit)) };
    let is_copy_rate = name.strip_suffix(" bandwidth").is_some_and(|it| it == "Unknown" || it.get(1..3) == Some("to"));
    let is_derived = (name, unit) == ("queue depth", "ops") || is_copy_rate && unit == "GB/s";
    (!is_derived).then_some((Some(device), name, unit))
}
