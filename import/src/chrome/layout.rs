//! What each pid and tid of a trace stands for.
//!
//! In torch.profiler's files a pid is a process, one of its GPUs, or a heading such as `Spans`, and the metadata that
//! says so comes last. So events are placed by what is known so far, and [`Layout::settle`] checks that afterwards.

use cuflow_format::{Correlation, NAMED_THREADS, NoteKind, Subject};
use foldhash::HashMap;

use super::export::{self, Lane, Lanes};
use super::owners::Owners;
use crate::Cause;
use crate::common::{WHOLE_DEVICE, WHOLE_DEVICE_NAME};
use crate::json::{Event, Id, Member};
use crate::spool::{ProcessIndex, Spool};

const MAX_TRACKS: usize = (NAMED_THREADS.end - NAMED_THREADS.start) as usize;
const MAX_NAME_BYTES: usize = 128 << 20;
/// A larger pid is not the number of a GPU.
const MAX_DEVICE: u32 = 255;

/// Where an event's category says that it happened.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Host,
    Gpu,
    Either,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Location {
    pub process_index: ProcessIndex,
    pub device: Option<u32>,
    /// A thread, or a stream of `device`.
    pub track: i64,
}

#[derive(Default)]
pub struct Pid {
    pub id: Id<'static>,
    pub name: Vec<u8>,
    pub labels: Vec<u8>,
    /// Set once the pid has had a host event.
    pub process_index: Option<ProcessIndex>,
    pub makes_calls: bool,
    is_host: bool,
    /// The GPU that it has had work for.
    device: Option<u32>,
    /// The pid that launched that work.
    owner: Option<usize>,
    /// Where that work went.
    work_processes: Vec<ProcessIndex>,
}

#[derive(Default)]
struct Track {
    pid: usize,
    tid: Id<'static>,
    name: Vec<u8>,
    is_host: bool,
    /// Its device and stream, if it has had GPU events.
    stream: Option<(u32, i64)>,
    /// Where its events went, as a thread and as a stream.
    locations: [Option<Location>; 2],
    /// Whether events that could be either were taken for each of the two.
    guessed: [bool; 2],
    lane: Option<Lane>,
}

#[derive(Default)]
pub struct Layout {
    pub pids: Vec<Pid>,
    /// The file is cuflow's own, in which every pid is a process.
    pub is_export: bool,
    lanes: Lanes,
    pid_numbers: HashMap<Id<'static>, usize>,
    tracks: Vec<Track>,
    track_numbers: HashMap<(Id<'static>, Id<'static>), usize>,
    last_track: usize,
    name_bytes: usize,
    has_host: bool,
    has_first_process: bool,
    owners: Owners,
    unsure_owners: u64,
}

impl Layout {
    fn track(&mut self, pid: &Id, tid: &Id) -> Result<usize, Cause> {
        // Most events are on the track of the one before.
        if self.tracks.get(self.last_track).is_none_or(|last| last.tid != *tid || self.pids[last.pid].id != *pid) {
            self.last_track = self.find_track(pid, tid)?;
        }
        Ok(self.last_track)
    }

    fn find_track(&mut self, pid: &Id, tid: &Id) -> Result<usize, Cause> {
        let known: &HashMap<(Id, Id), usize> = &self.track_numbers;
        if let Some(&number) = known.get(&(pid.clone(), tid.clone())) {
            return Ok(number);
        }
        if self.tracks.len() == MAX_TRACKS {
            return Err(Cause::TooMuch("more than 1,048,576 threads and streams"));
        }
        self.count_name(pid.text().len() + tid.text().len())?;
        let pid_number = *self.pid_numbers.entry(pid.owned()).or_insert_with(|| {
            self.pids.push(Pid { id: pid.owned(), ..Pid::default() });
            self.pids.len() - 1
        });
        self.track_numbers.insert((pid.owned(), tid.owned()), self.tracks.len());
        self.tracks.push(Track { pid: pid_number, tid: tid.owned(), ..Track::default() });
        Ok(self.tracks.len() - 1)
    }

    fn count_name(&mut self, bytes: usize) -> Result<(), Cause> {
        self.name_bytes += bytes;
        if self.name_bytes > MAX_NAME_BYTES {
            return Err(Cause::TooMuch("the names of processes and threads take more than 128 MiB"));
        }
        Ok(())
    }

    fn process_index(&mut self, pid: usize, spool: &mut Spool) -> Result<ProcessIndex, Cause> {
        if let Some(process_index) = self.pids[pid].process_index {
            return Ok(process_index);
        }
        let process_index =
            if std::mem::replace(&mut self.has_first_process, true) { spool.add_process()? } else { ProcessIndex(0) };
        Ok(*self.pids[pid].process_index.insert(process_index))
    }

    pub fn process(&mut self, pid: &Id, spool: &mut Spool) -> Result<(), Cause> {
        let track = self.track(pid, &Id::default())?;
        let pid = self.tracks[track].pid;
        (self.has_host, self.pids[pid].is_host, self.pids[pid].makes_calls) = (true, true, true);
        self.pids[pid].owner = Some(pid);
        self.process_index(pid, spool).map(drop)
    }

    fn number(&self, track: usize) -> i64 {
        if let Some(lane) = self.tracks[track].lane {
            return lane.track;
        }
        let number = match &self.tracks[track].tid {
            Id::Number(number) => Some(*number),
            Id::Text(text) => text.strip_prefix(b"stream ").and_then(|rest| str::from_utf8(rest).ok()?.parse().ok()),
        };
        number.unwrap_or(NAMED_THREADS.start + track as i64)
    }

    /// Takes a metadata event.
    pub fn name(&mut self, event: &Event, args: &[Member], spool: &mut Spool) -> Result<(), Cause> {
        let key: &[u8] = match &*event.name {
            b"process_name" | b"thread_name" => b"name",
            b"process_labels" => b"labels",
            b"process_sort_index" | b"thread_sort_index" => return Ok(()),
            _ if export::is_signature(event, args) => {
                self.is_export = true;
                return Ok(());
            }
            _ => b"",
        };
        let Some(arg) = args.iter().find(|arg| *arg.key == *key) else {
            spool.skip("metadata events that name no process or thread", 1);
            return Ok(());
        };
        let mut name = arg.value.clone().into_text().trim_ascii().to_vec();
        let track = self.track(&event.pid, &event.tid)?;
        let track = &mut self.tracks[track];
        if let (true, b"thread_name", Id::Number(tid)) = (self.is_export, &*event.name, &event.tid) {
            let flat_name = String::from_utf8_lossy(&name).into_owned();
            let (lane, given_name) = self.lanes.parse(*tid, &flat_name);
            (track.lane, name) = (Some(lane), given_name.into());
            track.stream = lane.device.map(|device| (device, lane.track));
        }
        let kept = match &*event.name {
            b"thread_name" => &mut track.name,
            b"process_name" => &mut self.pids[track.pid].name,
            _ => &mut self.pids[track.pid].labels,
        };
        let growth = name.len().saturating_sub(kept.len());
        *kept = name;
        self.count_name(growth)
    }

    /// What cuflow's own export says of the event's track; nothing for other files.
    pub fn lane(&mut self, event: &Event) -> Result<Lane, Cause> {
        let track = self.is_export.then(|| self.track(&event.pid, &event.tid)).transpose()?;
        Ok(track.and_then(|track| self.tracks[track].lane).unwrap_or_default())
    }

    pub fn call(&mut self, event: &Event, id: Option<Correlation>, spool: &mut Spool) -> Result<Location, Cause> {
        let track = self.track(&event.pid, &event.tid)?;
        let pid = self.tracks[track].pid;
        self.pids[pid].makes_calls = true;
        id.inspect(|&id| self.owners.call(pid, id));
        self.host(track, spool)
    }

    /// `device` and `stream` come from the event's arguments, which take precedence over its pid and tid.
    pub fn gpu(
        &mut self,
        event: &Event,
        device: Option<u32>,
        stream: Option<i64>,
        id: Option<Correlation>,
        spool: &mut Spool,
    ) -> Result<Location, Cause> {
        let track = self.track(&event.pid, &event.tid)?;
        let pid = self.tracks[track].pid;
        let (known_device, known_stream) = self.stream(track);
        let (device, stream) = (device.unwrap_or(known_device), stream.unwrap_or(known_stream));
        self.pids[pid].device = Some(device);
        self.tracks[track].stream = Some((device, stream));
        id.inspect(|&id| self.owners.work(pid, id));
        self.on_gpu(track, spool)
    }

    pub fn locate(&mut self, event: &Event, side: Side, spool: &mut Spool) -> Result<Location, Cause> {
        if side == Side::Either
            && let Some(name) = heading(event)
        {
            let track = self.track(&Id::Text(b"".into()), &Id::Text(name.into()))?;
            let location = Location { process_index: ProcessIndex(0), device: None, track: self.number(track) };
            return Ok(*self.tracks[track].locations[0].insert(location));
        }
        let track = self.track(&event.pid, &event.tid)?;
        if side == Side::Host {
            return self.host(track, spool);
        }
        let is_stream = self.is_stream(track);
        self.tracks[track].guessed[usize::from(is_stream)] = true;
        if is_stream { self.on_gpu(track, spool) } else { self.on_thread(track, spool) }
    }

    fn host(&mut self, track: usize, spool: &mut Spool) -> Result<Location, Cause> {
        let pid = self.tracks[track].pid;
        (self.has_host, self.pids[pid].is_host, self.tracks[track].is_host) = (true, true, true);
        self.on_thread(track, spool)
    }

    fn on_thread(&mut self, track: usize, spool: &mut Spool) -> Result<Location, Cause> {
        if let Some(location) = self.tracks[track].locations[0] {
            return Ok(location);
        }
        let location = Location {
            process_index: self.process_index(self.tracks[track].pid, spool)?,
            device: None,
            track: self.number(track),
        };
        Ok(*self.tracks[track].locations[0].insert(location))
    }

    fn on_gpu(&mut self, track: usize, spool: &mut Spool) -> Result<Location, Cause> {
        let pid = self.tracks[track].pid;
        let process_index = match if self.is_export { Some(pid) } else { self.pids[pid].owner } {
            Some(owner) => self.process_index(owner, spool)?,
            None => self.pids[pid].process_index.unwrap_or_default(),
        };
        if !self.pids[pid].work_processes.contains(&process_index) {
            self.pids[pid].work_processes.push(process_index);
        }
        let (device, stream) = self.stream(track);
        Ok(*self.tracks[track].locations[1].insert(Location { process_index, device: Some(device), track: stream }))
    }

    fn stream(&self, track: usize) -> (u32, i64) {
        self.tracks[track].stream.unwrap_or_else(|| {
            let pid = &self.pids[self.tracks[track].pid];
            let numbered = || pid.id.number()?.try_into().ok().filter(|&device| device <= MAX_DEVICE);
            (pid.gpu().or_else(numbered).unwrap_or(0), self.number(track))
        })
    }

    /// Both the pid and the track must say so, because a process in a container may have the pid 1, like its second
    /// GPU.
    fn is_stream(&self, track: usize) -> bool {
        let (track, pid) = (&self.tracks[track], &self.pids[self.tracks[track].pid]);
        !track.is_host
            && (track.stream.is_some() || !self.is_export && self.has_host && !pid.is_host && pid.gpu().is_some())
    }

    /// Decides which process each GPU belongs to. Returns whether every event already went where it belongs.
    pub fn settle(&mut self) -> bool {
        if self.is_export {
            return true;
        }
        let callers: Vec<usize> = (0..self.pids.len()).filter(|&pid| self.pids[pid].makes_calls).collect();
        let first_host = callers.first().copied().or_else(|| self.pids.iter().position(|pid| pid.is_host));
        let mut is_right =
            (0..self.tracks.len()).all(|track| !self.tracks[track].guessed[usize::from(!self.is_stream(track))]);
        for number in 0..self.pids.len() {
            let pid = &self.pids[number];
            let voted = self.owners.of(number);
            if callers.len() > 1 && pid.device.is_some() && !pid.makes_calls && !voted.is_some_and(|(_, sure)| sure) {
                self.unsure_owners += 1;
            }
            let is_own = pid.makes_calls || callers.is_empty() && (pid.is_host || first_host.is_none());
            let owner = if is_own { Some(number) } else { voted.map(|(caller, _)| caller).or(first_host) };
            let owner = owner.filter(|&owner| self.pids[owner].process_index.is_some());
            let process_index = owner.and_then(|owner| self.pids[owner].process_index).unwrap_or_default();
            is_right &= pid.work_processes.iter().all(|&used| used == process_index);
            self.pids[number].owner = owner;
        }
        is_right
    }

    /// Prepares a second pass. It forgets where events went, and keeps what they showed about each pid and tid.
    pub fn restart(mut self) -> Self {
        self.has_first_process = false;
        self.pids.iter_mut().for_each(|pid| pid.process_index = None);
        self.tracks.iter_mut().for_each(|track| track.locations = [None; 2]);
        self
    }

    /// The process of a file that has only GPU work. Two such files may differ in nothing else.
    pub fn stand_in(&self) -> Pid {
        let Some(pid) = self.pids.iter().find(|pid| pid.device.is_some()) else { return Pid::default() };
        let is_device_number = pid.id.number() == pid.device.map(i64::from);
        let id = if is_device_number { Id::default() } else { pid.id.clone() };
        Pid { id, name: pid.name.clone(), ..Pid::default() }
    }

    /// Labels the tracks that had events.
    pub fn finish(&self, spool: &mut Spool) -> Result<(), Cause> {
        for track in &self.tracks {
            let name: &[u8] = match &track.tid {
                Id::Text(tid) if track.name.is_empty() => tid,
                _ => &track.name,
            };
            for Location { process_index, device, track: id } in track.locations.into_iter().flatten() {
                let (subject, name) = match device {
                    Some(_) if id == WHOLE_DEVICE => (Subject::Stream, WHOLE_DEVICE_NAME),
                    Some(_) if name.starts_with(b"stream ") && !self.is_export => continue,
                    Some(_) => (Subject::Stream, name),
                    None => (Subject::Thread, thread_name(name, id)),
                };
                if !name.is_empty() {
                    spool.label(process_index, (subject, id, device), name)?;
                }
            }
        }
        if self.unsure_owners > 0 {
            let text = "the file merges several processes and leaves unclear which one launched some of the GPU work, \
                so arrows may be wrong; give cuflow the original files instead";
            spool.note(NoteKind::Remark, 0, text);
        }
        Ok(())
    }
}

impl Pid {
    fn gpu(&self) -> Option<u32> {
        self.device.or_else(|| str::from_utf8(self.labels.strip_prefix(b"GPU ")?).ok()?.parse().ok())
    }
}

/// The track for what torch.profiler says of itself, under pids that are not processes.
fn heading(event: &Event) -> Option<&'static [u8]> {
    match (&event.pid, &*event.category) {
        (Id::Number(-1), b"overhead") => Some(b"Profiler overhead"),
        (Id::Text(pid), b"Trace" | b"") if matches!(&**pid, b"Spans" | b"Traces" | b"") => Some(b"PyTorch Profiler"),
        _ => None,
    }
}

/// `python` of `thread 12 (python)`.
fn thread_name(name: &[u8], id: i64) -> &[u8] {
    let inner = name.strip_prefix(format!("thread {id} (").as_bytes()).and_then(|rest| rest.strip_suffix(b")"));
    inner.unwrap_or(name)
}
