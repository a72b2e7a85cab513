//! The tracks of one process: what they are called, how they are grouped and ordered, and their ids.

use std::sync::Arc;

use cuflow_format::Subject;
use cuflow_timeline::Process;

use super::gpu_phases::PhaseKind;
use super::lanes::Lanes;

/// What a track is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TrackKey {
    Thread(i64),
    /// NVTX start and end ranges, by the thread that began them.
    FreeRanges(i64),
    /// CUPTI's external ids, by the thread whose calls they tagged.
    ExternalIds(i64),
    /// The flame chart of a thread.
    Stacks(i64),
    /// The flame chart of a data loader's worker, by its pid.
    Worker(i64),
    Async {
        category: StringId,
    },
    /// Gaps and loss.
    Recording,
    Steps,
    Path,
    Stream {
        device: u32,
        stream: u32,
    },
    /// Phases drawn over the work that they launched.
    GpuPhases {
        device: u32,
        stream: u32,
        kind: PhaseKind,
    },
    DeviceSpans {
        device: u32,
        stream: i64,
        category: StringId,
    },
    Counter {
        device: Option<u32>,
        name: StringId,
        unit: StringId,
    },
}

/// One lane's id in each format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrackId {
    pub uuid: u32,
    pub tid: u32,
}

/// A track, to be declared before its first event.
pub struct Track {
    pub track_id: TrackId,
    pub role: TrackRole,
    pub parent: u32,
    /// Its order among its siblings.
    pub order: i32,
    pub name: String,
    /// For JSON, which has no groups and does not merge lanes.
    pub flat_name: String,
}

pub enum TrackRole {
    Process,
    Group,
    Thread {
        id: i64,
    },
    /// More slices of the thread whose own track has this uuid.
    BesideThread {
        id: i64,
        thread: u32,
    },
    Slices,
    Stream,
    Steps,
    Counter {
        unit: Arc<str>,
    },
}

/// A position in [`Tracks::known`].
#[derive(Clone, Copy)]
pub struct TrackIndex(usize);

/// A category, name or unit, interned by [`Tracks::intern`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StringId(u32);

struct TrackLanes {
    lanes: Lanes,
    track_ids: Vec<TrackId>,
}

/// Thread ids that JSON tracks borrow. Viewers sort by id, so these come after real threads, and GPUs last.
const FIRST_HOST_TID: u32 = 900_000_000;
const FIRST_GPU_TID: u32 = 1_000_000_000;

pub struct Tracks<'v> {
    pub process: &'v Process,
    root: u32,
    pub next_uuid: u32,
    /// The tracks that have not been handed to an encoder yet.
    pub undeclared: Vec<Track>,
    known: Vec<TrackLanes>,
    indexes: foldhash::HashMap<TrackKey, TrackIndex>,
    recent: [(TrackKey, TrackIndex); 2],
    gpus: foldhash::HashMap<u32, u32>,
    strings: Vec<Arc<str>>,
    string_ids: foldhash::HashMap<Arc<str>, StringId>,
    used_tids: foldhash::HashSet<u32>,
    spare_tid: u32,
}

impl<'v> Tracks<'v> {
    /// `order` is the process's position among the others.
    pub fn new(process: &'v Process, order: usize, first_uuid: u32) -> Self {
        let mut tracks = Self {
            process,
            root: first_uuid,
            next_uuid: first_uuid,
            undeclared: Vec::new(),
            known: Vec::new(),
            indexes: Default::default(),
            recent: [(TrackKey::Recording, TrackIndex(0)); 2],
            gpus: Default::default(),
            strings: Vec::new(),
            string_ids: Default::default(),
            used_tids: Default::default(),
            spare_tid: FIRST_HOST_TID,
        };
        tracks.find(TrackKey::Recording);
        tracks.declare(TrackRole::Process, 0, order as i32, 0, process.title(), process.title());
        tracks
    }

    pub fn intern(&mut self, text: &str) -> StringId {
        self.string_ids.get(text).copied().unwrap_or_else(|| {
            let (string, id) = (Arc::<str>::from(text), StringId(self.strings.len() as u32));
            self.strings.push(string.clone());
            self.string_ids.insert(string, id);
            id
        })
    }

    pub fn lanes(&self, key: TrackKey) -> Option<&Lanes> {
        self.indexes.get(&key).map(|&known| &self.known[known.0].lanes)
    }

    /// Lets `choose` pick a lane, and makes it if it is new.
    #[inline]
    pub fn choose_lane(&mut self, key: TrackKey, choose: impl FnOnce(&mut Lanes) -> usize) -> TrackId {
        // Runs of events share a track, or go back and forth between two.
        if self.recent[0].0 != key {
            self.recent.swap(0, 1);
            if self.recent[0].0 != key {
                self.recent[0] = (key, self.find(key));
            }
        }
        self.choose_lane_at(self.recent[0].1, key, choose)
    }

    /// Like [`Self::choose_lane`], given the index that [`Self::find`] returned for `key`.
    #[inline]
    pub fn choose_lane_at(
        &mut self,
        track: TrackIndex,
        key: TrackKey,
        choose: impl FnOnce(&mut Lanes) -> usize,
    ) -> TrackId {
        let known = &mut self.known[track.0];
        let lane = choose(&mut known.lanes);
        known.track_ids.get(lane).copied().unwrap_or_else(|| self.add_lane(key))
    }

    /// The index of a track, which is added if it is new.
    pub fn find(&mut self, key: TrackKey) -> TrackIndex {
        *self.indexes.entry(key).or_insert_with(|| {
            let nests = matches!(
                key,
                TrackKey::Thread(_) | TrackKey::FreeRanges(_) | TrackKey::ExternalIds(_) | TrackKey::DeviceSpans { .. }
            );
            self.known.push(TrackLanes { lanes: Lanes::new(nests), track_ids: Vec::new() });
            TrackIndex(self.known.len() - 1)
        })
    }

    #[cold]
    pub fn add_lane(&mut self, key: TrackKey) -> TrackId {
        let known = self.find(key);
        let lane = self.known[known.0].track_ids.len();
        let (device, order) = position(key);
        let parent = device.map_or(self.root, |device| self.gpu(device));
        let name = self.name(key, lane);
        let (role, mut flat_name, wanted_tid) = match (key, device) {
            (TrackKey::Counter { unit, .. }, _) => {
                (TrackRole::Counter { unit: self.strings[unit.0 as usize].clone() }, String::new(), None)
            }
            (TrackKey::Thread(id), _) if lane == 0 => {
                let tid = u32::try_from(id).ok().filter(|&tid| tid != 0);
                // Viewers add the id themselves, if it is one that they can hold.
                (TrackRole::Thread { id }, if tid.is_some() { name.clone() } else { format!("{name} {id}") }, tid)
            }
            (TrackKey::Thread(id) | TrackKey::FreeRanges(id) | TrackKey::ExternalIds(id) | TrackKey::Stacks(id), _) => {
                let thread = self.choose_lane(TrackKey::Thread(id), |_| 0).uuid;
                (TrackRole::BesideThread { id, thread }, format!("{name} of thread {id}"), None)
            }
            (_, Some(device)) => {
                let within_gpu = order as u32 % 400_000 * 25 + lane.min(24) as u32;
                let tid = FIRST_GPU_TID + device % 100 * 10_000_000 + within_gpu;
                let role = if matches!(key, TrackKey::Stream { .. }) { TrackRole::Stream } else { TrackRole::Slices };
                (role, format!("GPU {device} {name}"), Some(tid))
            }
            (TrackKey::Steps | TrackKey::Path, _) => (TrackRole::Steps, name.clone(), None),
            (_, None) => (TrackRole::Slices, name.clone(), None),
        };
        if lane > 0 {
            flat_name += &format!(" ({})", lane + 1);
        }
        let tid = self.unused_tid(wanted_tid);
        let track_id = self.declare(role, parent, order, tid, name, flat_name);
        self.known[known.0].track_ids.push(track_id);
        track_id
    }

    fn unused_tid(&mut self, wanted: Option<u32>) -> u32 {
        wanted.filter(|&tid| self.used_tids.insert(tid)).unwrap_or_else(|| {
            while !self.used_tids.insert(self.spare_tid) {
                self.spare_tid += 1;
            }
            self.spare_tid
        })
    }

    fn declare(
        &mut self,
        role: TrackRole,
        parent: u32,
        order: i32,
        tid: u32,
        name: String,
        flat_name: String,
    ) -> TrackId {
        let track_id = TrackId { uuid: self.next_uuid, tid };
        self.next_uuid += 1;
        self.undeclared.push(Track { track_id, role, parent, order, name, flat_name });
        track_id
    }

    fn gpu(&mut self, device: u32) -> u32 {
        self.gpus.get(&device).copied().unwrap_or_else(|| {
            let model = self.process.device_name(device).map(|name| format!(" ({name})")).unwrap_or_default();
            let order = 4 + device.min(1 << 30) as i32;
            let uuid =
                self.declare(TrackRole::Group, self.root, order, 0, format!("GPU {device}{model}"), String::new()).uuid;
            self.gpus.insert(device, uuid);
            uuid
        })
    }

    fn name(&self, key: TrackKey, lane: usize) -> String {
        let text = |id: StringId| &*self.strings[id.0 as usize];
        match key {
            TrackKey::Thread(_) if lane > 0 => "overlapping slices".into(),
            TrackKey::Thread(id) => {
                let role = if id == self.process.pid { "main thread" } else { "thread" };
                self.process.label(Subject::Thread, id, None).unwrap_or(role).into()
            }
            TrackKey::FreeRanges(_) => "start/end ranges".into(),
            TrackKey::Stacks(_) => "sampled stacks".into(),
            TrackKey::Worker(pid) => format!("DataLoader worker {pid}"),
            TrackKey::ExternalIds(_) => "external ids".into(),
            TrackKey::Async { category } if text(category).is_empty() => "async".into(),
            TrackKey::Async { category } => text(category).into(),
            TrackKey::Recording => "recording".into(),
            TrackKey::Steps => "steps".into(),
            TrackKey::Path => "critical path".into(),
            TrackKey::Stream { device, stream } => {
                let default = || self.process.is_default_stream(device, stream).then_some("default");
                match self.process.label(Subject::Stream, stream.into(), Some(device)).or_else(default) {
                    Some(label) => format!("stream {stream} ({label})"),
                    None => format!("stream {stream}"),
                }
            }
            TrackKey::GpuPhases { stream, kind, .. } => format!("stream {stream} {}", kind.title()),
            TrackKey::DeviceSpans { device, stream, category } => {
                let kind = text(category);
                match (u32::try_from(stream), self.process.label(Subject::Stream, stream, Some(device))) {
                    (Ok(stream), _) => format!("stream {stream} {kind}"),
                    (_, label) => label.unwrap_or(kind).into(),
                }
            }
            TrackKey::Counter { name, .. } => text(name).into(),
        }
    }
}

/// The GPU that a track is grouped under, if any, and its order there or in its process.
fn position(key: TrackKey) -> (Option<u32>, i32) {
    const LAST: i64 = 1 << 28;
    // Tracks of a whole device have negative numbers, and go after its streams.
    let of_stream = |stream: i64, row| ((if stream < 0 { LAST } else { stream.min(LAST) }) * 5 + row) as i32;
    match key {
        TrackKey::Recording => (None, i32::MIN),
        TrackKey::Steps => (None, i32::MIN + 1),
        TrackKey::Path => (None, i32::MIN + 2),
        TrackKey::Thread(id) | TrackKey::FreeRanges(id) | TrackKey::ExternalIds(id) | TrackKey::Stacks(id) => {
            (None, id.clamp(0, LAST) as i32 - LAST as i32)
        }
        TrackKey::Async { .. } | TrackKey::Worker(_) => (None, 1),
        TrackKey::Counter { device: None, .. } => (None, 2),
        TrackKey::GpuPhases { device, stream, kind } => (Some(device), of_stream(stream.into(), kind as i64)),
        TrackKey::DeviceSpans { device, stream, .. } => (Some(device), of_stream(stream, 3)),
        TrackKey::Stream { device, stream } => (Some(device), of_stream(stream.into(), 4)),
        TrackKey::Counter { device, name, .. } => (device, of_stream(LAST, 5 + i64::from(name.0.min(1 << 20)))),
    }
}
