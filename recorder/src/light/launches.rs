//! What the program's threads share: its streams and kinds of work, and the operations that the collector has yet to take.
//! No lock here is held across a call of the driver.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};

use cuflow_format::Interval;
use foldhash::HashMap;

use super::driver::{Handle, LEGACY_STREAM, PER_THREAD_STREAM};
use super::functions::Shape;
use super::kinds::{History, Kinds};
use super::sampling::{Kind, Sampler};
use crate::os::ffi::thread_id;
use crate::os::isolation::lock;
use crate::os::pages::prefetch_for_write;

const SHARDS: usize = 64;
const PREFETCH_ITEMS: usize = 4;

/// A stream's handle, and for a default stream the context and the thread that it belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamKey(pub Handle, Handle, u32);

impl StreamKey {
    fn shard(self) -> usize {
        const GOLDEN_RATIO: usize = 0x9e37_79b9_7f4a_7c15;
        (self.0 ^ self.1 ^ self.2 as usize).wrapping_mul(GOLDEN_RATIO) >> (usize::BITS - SHARDS.ilog2())
    }

    #[inline(always)]
    pub fn new(stream: Handle, current: Handle) -> Self {
        thread_local!(static THREAD: u32 = thread_id());
        match stream {
            LEGACY_STREAM => Self(stream, current, 0),
            PER_THREAD_STREAM => Self(stream, current, THREAD.try_with(|id| *id).unwrap_or(0)),
            _ => Self(stream, 0, 0),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub key: StreamKey,
    pub id: u32,
    pub context: Handle,
}

struct StreamState {
    stream: Stream,
    /// Their times are still in ticks.
    items: Vec<Item>,
    /// The latest operation, unless a wait has seen it end.
    unfinished: Option<u64>,
    /// One operation is timed when this runs out.
    countdown: u32,
    /// An operation on an idle stream shows how the clocks stand, so one is timed in each round.
    has_checked_clock: bool,
    history: History,
    period: Period,
}

/// Changes with each switch of either gate. A stream may have been given work in between that is not known here.
pub type Period = u32;

pub enum Item {
    Operation(Operation),
    /// A call that waited for all of the stream.
    Finished(Interval),
}

pub struct Operation {
    pub kind: Arc<Kind>,
    pub correlation: u64,
    /// Only its start is known, unless it was chosen.
    pub call: Interval,
    pub timing: Option<Box<Timing>>,
}

#[derive(Clone, Copy)]
pub struct Timing {
    pub events: [Handle; 2],
    /// From before the first was asked for to after the second was.
    pub recorded: Interval,
    /// The stream was known to be idle at the first.
    pub was_idle: bool,
}

/// An operation that is about to be launched.
pub enum Begun {
    /// Most are only counted. They are added at once, and taken back if their call fails.
    Added,
    Chosen(Box<Chosen>),
}

/// It is added once its call has returned, with its name and its events.
pub struct Chosen {
    pub stream: Stream,
    pub kind: Arc<Kind>,
    pub timing: Option<Timing>,
    /// How often contexts had been forgotten.
    era: u32,
}

/// The call that launches an operation.
#[derive(Clone, Copy)]
pub struct Launch {
    pub correlation: u64,
    pub start_ticks: u64,
    pub period: Period,
    /// The thread's context.
    pub current: Handle,
}

/// Streams are spread over many locks, so that threads with streams of their own do not wait for each other.
pub struct Shards {
    all: Box<[Shard; SHARDS]>,
    /// A bit for each that has had a stream.
    in_use: AtomicU64,
    /// Each graph's number, and the last that was given. Locked after a shard.
    graphs: Mutex<(HashMap<Handle, u32>, u32)>,
}

#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<Launches>);

impl Shards {
    pub fn new(now: i64) -> Self {
        let shards = Self {
            all: Box::new(std::array::from_fn(|_| Shard::default())),
            in_use: 0.into(),
            graphs: Mutex::default(),
        };
        shards.all.iter().for_each(|shard| lock(&shard.0).sampler.now = now);
        shards
    }

    #[inline(always)]
    pub fn shard(&self, key: StreamKey) -> &Mutex<Launches> {
        &self.all[key.shard()].0
    }

    pub fn of(&self, key: StreamKey) -> MutexGuard<'_, Launches> {
        lock(self.shard(key))
    }

    /// The same, for adding a stream.
    pub fn begin_using(&self, key: StreamKey) -> MutexGuard<'_, Launches> {
        self.in_use.fetch_or(1 << key.shard(), SeqCst);
        self.of(key)
    }

    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Launches>> {
        let in_use = self.in_use.load(SeqCst);
        (0..SHARDS).filter(move |shard| in_use >> shard & 1 == 1).map(|shard| lock(&self.all[shard].0))
    }

    pub fn forget_graph(&self, graph: Handle) {
        self.each().for_each(|mut launches| launches.kinds.forget_graph(graph));
        lock(&self.graphs).0.remove(&graph);
    }

    fn graph_number(&self, graph: Handle) -> u32 {
        let (numbers, last) = &mut *lock(&self.graphs);
        *numbers.entry(graph).or_insert_with(|| {
            *last += 1;
            *last
        })
    }
}

#[derive(Default)]
pub struct Launches {
    /// Seldom more than one.
    streams: Vec<StreamState>,
    /// How many items the collector has yet to take.
    pub waiting: usize,
    pub sampler: Sampler,
    kinds: Kinds,
    /// What was left of streams when they were destroyed.
    retired: Vec<(Stream, Vec<Item>)>,
    /// The correlation ids of operations that were added, and whose calls then failed.
    pub failed: Vec<u64>,
    era: u32,
}

impl Launches {
    fn state(&self, key: StreamKey) -> Option<&StreamState> {
        self.streams.iter().find(|state| state.stream.key == key)
    }

    pub fn stream(&self, key: StreamKey) -> Option<Stream> {
        self.state(key).map(|state| state.stream)
    }

    pub fn has_items(&self, key: StreamKey) -> bool {
        self.state(key).is_some_and(|state| !state.items.is_empty())
    }

    /// `is_idle` if it can have had no work yet.
    pub fn add_stream(&mut self, stream: Stream, period: Period, is_idle: bool) {
        if self.state(stream.key).is_none() {
            self.streams.push(StreamState {
                stream,
                items: Vec::new(),
                unfinished: (!is_idle).then_some(0),
                countdown: 0,
                has_checked_clock: false,
                history: History::NONE,
                period,
            });
        }
    }

    pub fn remove_stream(&mut self, key: StreamKey) {
        let removed = self.streams.extract_if(.., |state| state.stream.key == key);
        self.retired.extend(removed.map(|state| (state.stream, state.items)));
    }

    pub fn forget_code(&mut self) {
        self.kinds = Kinds::default();
    }

    /// None if the stream is new.
    #[inline(always)]
    pub fn begin(&mut self, key: StreamKey, shape: &Shape, launch: Launch, shards: &Shards) -> Option<Begun> {
        let state = self.streams.iter_mut().find(|state| state.stream.key == key)?;
        let kind = self.kinds.find(shape, &mut state.history, |graph| shards.graph_number(graph)).clone();
        let is_due = state.countdown == 0 || state.period != launch.period;
        if is_due || state.unfinished.is_none() && !state.has_checked_clock || self.sampler.chooses(&kind) {
            return Some(Begun::Chosen(state.take_turn(kind, launch, &mut self.sampler, self.era)));
        }
        state.countdown -= 1;
        let call = Interval::at(launch.start_ticks as i64);
        state.add(Operation { kind, correlation: launch.correlation, call, timing: None });
        self.waiting += 1;
        Some(Begun::Added)
    }

    /// False if its context has gone meanwhile, so that the collector must not hear of it.
    pub fn add(&mut self, Chosen { stream, kind, timing, era }: Chosen, correlation: u64, call: Interval) -> bool {
        let operation = Operation { kind, correlation, call, timing: timing.map(Box::new) };
        match self.streams.iter_mut().find(|state| state.stream.id == stream.id) {
            _ if era != self.era => return false,
            Some(state) => state.add(operation),
            None => self.retired.push((stream, vec![Item::Operation(operation)])),
        }
        self.waiting += 1;
        true
    }

    /// A call has waited for one stream, or else for all of `context`. Another thread may have launched more meanwhile.
    pub fn finish(&mut self, key: Option<StreamKey>, context: Handle, call: Interval, correlation: u64) {
        for state in &mut self.streams {
            let is_meant = key.map_or(state.stream.context == context, |key| state.stream.key == key);
            if state.unfinished.take_if(|latest| is_meant && *latest < correlation).is_some() {
                state.items.push(Item::Finished(call));
                self.waiting += 1;
            }
        }
    }

    /// Swaps each stream's items for the list that `spare` gives, so that the program's threads touch no new memory.
    pub fn take_items(&mut self, mut spare: impl FnMut(Stream) -> Vec<Item>) -> Vec<(Stream, Vec<Item>)> {
        let mut taken = std::mem::take(&mut self.retired);
        self.waiting = 0;
        for state in self.streams.iter_mut().filter(|state| !state.items.is_empty()) {
            state.has_checked_clock = false;
            taken.push((state.stream, std::mem::replace(&mut state.items, spare(state.stream))));
        }
        taken
    }

    pub fn forget_contexts(&mut self) {
        self.streams.clear();
        self.era += 1;
        self.forget_code();
    }
}

impl StreamState {
    #[inline(always)]
    fn add(&mut self, operation: Operation) {
        self.unfinished = Some(operation.correlation);
        self.items.push(Item::Operation(operation));
        prefetch_for_write(self.items.as_ptr().wrapping_add(self.items.len() + PREFETCH_ITEMS).cast());
    }

    #[cold]
    fn take_turn(&mut self, kind: Arc<Kind>, launch: Launch, sampler: &mut Sampler, era: u32) -> Box<Chosen> {
        if self.period != launch.period {
            (self.period, self.unfinished, self.countdown) = (launch.period, Some(0), 0);
        }
        let (stream, was_idle) = (self.stream, self.unfinished.is_none());
        self.countdown = sampler.countdown();
        // An event belongs to the context that is current when it is made.
        let timing = (stream.context == launch.current).then(|| {
            self.has_checked_clock |= was_idle;
            Timing { events: [0; 2], recorded: Interval::EMPTY, was_idle }
        });
        Box::new(Chosen { stream, kind, timing, era })
    }
}
