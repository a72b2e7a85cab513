//! Rotation: closes the recording as a numbered segment, and carries on in a new file of the old name.

use std::collections::VecDeque;
use std::io;
use std::path::Path;

use cuflow_format::{
    Chunk, Context, Device, Encoder, Event, Frame, Interval, Kind, Label, Module, NoteKind, Process, Segment,
    SymbolName, Writer,
};
use cuflow_job::MappedFile;
use cuflow_job::folder::{Pruned, close_dead, prune, segment_path};
use cuflow_job::live::{LIVE_FRAME_BYTES, Packer, slots_path};
use cuflow_job::settings::{Rotation, SMALLEST_SEGMENT, Settings, Time};

use crate::nvtx::Names;
use crate::os::clock;
use crate::os::isolation::say;
use crate::session::Session;

/// Unless their size is given, `--keep` holds this many segments of each process.
const SEGMENTS_KEPT: u64 = 8;
const LARGEST_DEFAULT_SEGMENT: u64 = 64 << 20;

/// The tables that each segment needs, and the most bytes of each that are repeated. An encoder forgets its symbols
/// long before their limit. Labels reach theirs in a program that keeps starting threads.
const REPEATED: [(Kind, usize); 8] = [
    (Process::KIND, usize::MAX),
    (SymbolName::KIND, 32 << 20),
    (Frame::KIND, LIVE_FRAME_BYTES),
    (Label::KIND, 256 << 10),
    (Device::KIND, usize::MAX),
    (Context::KIND, 64 << 10),
    (Module::KIND, 256 << 10),
    (cuflow_format::Inspection::KIND, 64 << 10),
];

/// The same for how graphs were built, of which the oldest goes first. It may also take only this part of a process's
/// share of `--keep`.
const GRAPH_BYTES: u64 = 16 << 20;
const GRAPH_PART_OF_KEEP: u64 = 4 * SEGMENTS_KEPT;

pub struct Segments {
    /// A segment is closed at whichever comes first.
    bytes: Option<u64>,
    age: Option<Time>,
    ranks: u64,
    /// How many processes share the folder: the job's ranks, or the number last seen running if that is larger.
    processes: u64,
    number: u64,
    opened_at: i64,
    /// The segment's length before its first event.
    opening_bytes: u64,
    has_events: bool,
    /// The chunks of each kind in [`REPEATED`]. They are identical in every segment, so readers decode them only once.
    tables: [Vec<Chunk>; REPEATED.len()],
    graphs: VecDeque<Chunk>,
    graph_bytes: u64,
    has_forgotten_labels: bool,
    has_failed_to_prune: bool,
}

fn segment_bytes(settings: &Settings, processes: u64) -> Option<u64> {
    match settings.rotation {
        Some(Rotation::Size(size)) => Some(size.bytes),
        _ => Some((settings.keep?.bytes / SEGMENTS_KEPT / processes).clamp(SMALLEST_SEGMENT, LARGEST_DEFAULT_SEGMENT)),
    }
}

/// The hidden files may take half of `--keep`. Events beyond that wait in memory.
pub fn limit_hidden_file(session: &Session, processes: u64) {
    session.settings.keep.inspect(|keep| session.pool.limit_file(keep.bytes / 2 / processes));
}

/// None without `--keep`.
pub fn enforce_keep(settings: &Settings, ranks: u64) -> Option<io::Result<Pruned>> {
    let keep = settings.keep?.bytes;
    let reserved = |live: u64| {
        let processes = live.max(ranks);
        let bytes = segment_bytes(settings, processes).unwrap_or(0);
        // The smallest segments of many idle workers must not crowd out what has been recorded.
        if matches!(settings.rotation, Some(Rotation::Size(_))) { bytes } else { bytes.min(keep / 4 / processes) }
    };
    Some(prune(&settings.folder, keep, reserved))
}

impl Segments {
    /// None if the recording stays one file.
    pub fn begin(settings: &Settings, world_size: Option<u32>, events: &mut Encoder) -> Option<Self> {
        let ranks = u64::from(world_size.unwrap_or(1).max(1));
        let age = if let Some(Rotation::Time(age)) = settings.rotation { Some(age) } else { None };
        let bytes = segment_bytes(settings, ranks);
        if bytes.is_none() && age.is_none() {
            return None;
        }
        let opened_at = clock::now();
        events.push(Segment { number: 1, time: Interval::at(opened_at) });
        let tables = Default::default();
        Some(Self {
            bytes,
            age,
            ranks,
            processes: ranks,
            number: 1,
            opened_at,
            opening_bytes: 0,
            has_events: false,
            tables,
            graphs: VecDeque::new(),
            graph_bytes: 0,
            has_forgotten_labels: false,
            has_failed_to_prune: false,
        })
    }

    pub fn processes(&self) -> u64 {
        self.processes
    }

    /// Call with each chunk that is written.
    pub fn on_chunk(&mut self, chunk: &Chunk, settings: &Settings) {
        let kind = chunk.header().kind;
        self.has_events |= kind.is_event();
        if kind.describes_graph() {
            let limit = settings.keep.map_or(u64::MAX, |keep| keep.bytes / GRAPH_PART_OF_KEEP / self.processes);
            self.graph_bytes += chunk.bytes().len() as u64;
            self.graphs.push_back(chunk.clone());
            while let Some(oldest) = self.graphs.pop_front_if(|_| self.graph_bytes > limit.min(GRAPH_BYTES)) {
                self.graph_bytes -= oldest.bytes().len() as u64;
            }
        }
        let Some(index) = REPEATED.iter().position(|repeated| repeated.0 == kind) else { return };
        let tables = &mut self.tables[index];
        tables.push(chunk.clone());
        while tables.iter().map(|table| table.bytes().len()).sum::<usize>() > REPEATED[index].1 && tables.len() > 2 {
            self.has_forgotten_labels |= kind == Label::KIND;
            // Labels are dropped from the middle, since the first ones name long-lived threads.
            tables.remove(if matches!(kind, SymbolName::KIND | Frame::KIND) { 0 } else { tables.len() / 2 });
        }
    }

    pub fn is_due(&self, length: u64) -> bool {
        self.bytes.is_some_and(|bytes| length >= bytes.max(2 * self.opening_bytes))
            || self.has_events && self.age.is_some_and(|age| clock::now() - self.opened_at >= age.nanoseconds)
    }

    /// The last row of a segment.
    pub fn closing_row(&self, now: i64) -> Segment {
        Segment { number: self.number, time: Interval::new(self.opened_at, now) }
    }

    /// Call just after a checkpoint. A kill between any two steps leaves a file unfinished, so no loss is silent.
    pub fn rotate(&mut self, session: &Session, path: &Path, file: &mut Writer<MappedFile>) -> io::Result<()> {
        let (source, anchor) = (session.packer().events.source(), clock::anchor());
        let (mut closing, mut opening) = (Encoder::new(source), Encoder::new(source));
        for events in [&mut closing, &mut opening] {
            events.push(anchor);
            session.stretches.note(events, anchor.time);
        }
        closing.push(self.closing_row(anchor.time));
        opening.push(Segment { number: self.number + 1, time: Interval::at(anchor.time) });
        // Earlier warnings still apply, and the segment that holds them may be dropped.
        for warning in session.warnings() {
            opening.note(NoteKind::Incomplete, Interval::at(anchor.time), 0, &warning);
        }
        session.pool.begin_writing();
        closing.write_all(file)?;

        let draft = slots_path(path).with_extension("next");
        let mut step = || {
            let mut next = Writer::new(MappedFile::create(&draft)?)?;
            opening.write_all(&mut next)?;
            self.tables.iter().flatten().chain(&self.graphs).try_for_each(|table| next.append(table))?;
            if self.has_forgotten_labels {
                Names.describe_at(anchor.time, &mut opening);
                opening.write_all(&mut next)?;
            }
            file.sink().rename(&segment_path(path, source, self.number))?;
            Packer::carry_over(&session.pool, next.length());
            next.sink().rename(path).map(|()| next)
        };
        let next = step().inspect_err(|_| _ = std::fs::remove_file(&draft))?;
        (self.number, self.opened_at) = (self.number + 1, anchor.time);
        (self.opening_bytes, self.has_events) = (next.length(), false);
        match std::mem::replace(file, next).finish() {
            // Another rank has dropped it already.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            finished => drop(finished?),
        }
        self.clean_up(&session.settings);
        Ok(())
    }

    /// Numbers the last segment too, so that it can be compressed and dropped like the others.
    pub fn close(mut self, session: &Session, path: &Path, mut file: MappedFile) -> io::Result<()> {
        file.rename(&segment_path(path, session.packer().events.source(), self.number))?;
        self.clean_up(&session.settings);
        Ok(())
    }

    /// Makes segments of the files of dead processes, and then prunes.
    pub fn clean_up(&mut self, settings: &Settings) {
        // A folder that cannot be read is reported below.
        _ = settings.keep.map(|_| close_dead(&settings.folder));
        self.prune(settings);
    }

    pub fn prune(&mut self, settings: &Settings) {
        let cause = match enforce_keep(settings, self.ranks) {
            None => return,
            Some(Ok(Pruned { fits, live_processes })) => {
                self.processes = live_processes.max(self.ranks);
                self.bytes = segment_bytes(settings, self.processes);
                if fits {
                    return;
                }
                "there is no room for more than the open files and one segment; raise --keep".into()
            }
            Some(Err(error)) => error.to_string(),
        };
        if !std::mem::replace(&mut self.has_failed_to_prune, true) {
            say(&format!("{} may outgrow its limit: {cause}", settings.folder.display()));
        }
    }
}
