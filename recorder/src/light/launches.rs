//! What the program's threads share: its streams and kinds of work, and the operations that the collector has yet to take.
//! No lock here is held across a call of the driver.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};

use cuflow_format::Interval;
use foldhash::HashMap;

use super::driver::{Handle, LEGACY_STREAM, PER_THREAD_STREAM};
use super::functions::Shape;
use super::sampling::{Code, Kind, Sampler};
use crate::os::ffi::thread_id;
use crate::os::isolation::lock;
use crate::os::pages::prefetch_for_write;

const MAX_KINDS: usize = 1 << 16;
const SHARDS: usize = 61;
const PREFETCH_ITEMS: usize = 4;

/// A stream's handle, and for a default stream the context and the thread that it belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamKey(pub Handle, Handle, u32);

impl StreamKey {
    fn shard(self) -> usize {
        (self.0 ^ self.1 ^ self.2 as usize) % SHARDS
    }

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
    /// The code of the last two operations.
    history: [Handle; 2],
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
pub struct Begun {
    pub stream: Stream,
    pub kind: Arc<Kind>,
    pub generation: u64,
    /// If it is to be timed, whether its stream is known to be idle.
    pub turn: Option<bool>,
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
    pub fn of(&self, key: StreamKey) -> MutexGuard<'_, Launches> {
        lock(&self.all[key.shard()].0)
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
        self.each().for_each(|mut launches| _ = launches.kinds.remove(&(Shape::Graph(graph), [0; 2])));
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
    /// Counts the times that all contexts were forgotten.
    pub generation: u64,
    /// How many items the collector has yet to take.
    pub waiting: usize,
    pub sampler: Sampler,
    streams: HashMap<StreamKey, StreamState>,
    /// What was left of streams when they were destroyed.
    retired: Vec<(Stream, Vec<Item>)>,
    /// One kernel and grid can serve problems of many sizes, as cuBLAS's do. The work before it tells those apart.
    kinds: HashMap<(Shape, [Handle; 2]), Arc<Kind>>,
    code: HashMap<Handle, Arc<Code>>,
}

impl Launches {
    pub fn stream(&self, key: StreamKey) -> Option<Stream> {
        self.streams.get(&key).map(|state| state.stream)
    }

    pub fn has_items(&self, key: StreamKey) -> bool {
        self.streams.get(&key).is_some_and(|state| !state.items.is_empty())
    }

    /// `is_idle` if it can have had no work yet.
    pub fn add_stream(&mut self, stream: Stream, period: Period, is_idle: bool) {
        self.streams.entry(stream.key).or_insert_with(|| StreamState {
            stream,
            items: Vec::new(),
            unfinished: (!is_idle).then_some(0),
            countdown: 0,
            has_checked_clock: false,
            history: [0; 2],
            period,
        });
    }

    pub fn remove_stream(&mut self, key: StreamKey) {
        self.retired.extend(self.streams.remove(&key).map(|state| (state.stream, state.items)));
    }

    pub fn forget_code(&mut self) {
        self.kinds.retain(|(shape, _), _| !matches!(shape, Shape::Kernel { .. }));
        self.code.clear();
    }

    /// None if the stream is new.
    #[inline(always)]
    pub fn begin(
        &mut self,
        key: StreamKey,
        current: Handle,
        shape: Shape,
        period: Period,
        shards: &Shards,
    ) -> Option<Begun> {
        let state = self.streams.get_mut(&key)?;
        let history = state.history;
        state.history = [history[1], shape.code()];
        let kind_key = (shape, if matches!(shape, Shape::Graph(_)) { [0; 2] } else { history });
        let kind = match self.kinds.get(&kind_key) {
            Some(kind) => kind.clone(),
            None => new_kind(&mut self.kinds, &mut self.code, shards, kind_key),
        };
        if std::mem::replace(&mut state.period, period) != period {
            (state.unfinished, state.countdown) = (Some(0), 0);
        }
        let was_idle = state.unfinished.is_none();
        let is_chosen = state.countdown == 0 || was_idle && !state.has_checked_clock || self.sampler.chooses(&kind);
        // An event belongs to the context that is current when it is made.
        let turn = (is_chosen && state.stream.context == current).then_some(was_idle);
        state.countdown = if turn.is_some() { self.sampler.countdown() } else { state.countdown.saturating_sub(1) };
        state.has_checked_clock |= turn == Some(true);
        Some(Begun { stream: state.stream, kind, generation: self.generation, turn })
    }

    #[inline(always)]
    pub fn add(&mut self, stream: Stream, operation: Operation) {
        self.waiting += 1;
        let Some(state) = self.streams.get_mut(&stream.key).filter(|state| state.stream.id == stream.id) else {
            return self.retired.push((stream, vec![Item::Operation(operation)]));
        };
        state.unfinished = Some(operation.correlation);
        state.items.push(Item::Operation(operation));
        prefetch_for_write(state.items.as_ptr().wrapping_add(state.items.len() + PREFETCH_ITEMS).cast());
    }

    /// A call has waited for one stream, or else for all of `context`. Another thread may have launched more meanwhile.
    pub fn finish(&mut self, key: Option<StreamKey>, context: Handle, call: Interval, correlation: u64) {
        let finish = |state: &mut StreamState| {
            if state.unfinished.take_if(|latest| *latest < correlation).is_some() {
                state.items.push(Item::Finished(call));
                self.waiting += 1;
            }
        };
        match key {
            Some(key) => self.streams.get_mut(&key).into_iter().for_each(finish),
            None => self.streams.values_mut().filter(|state| state.stream.context == context).for_each(finish),
        }
    }

    /// Swaps each stream's items for the list that `spare` gives, so that the program's threads touch no new memory.
    pub fn take_items(&mut self, mut spare: impl FnMut(Stream) -> Vec<Item>) -> Vec<(Stream, Vec<Item>)> {
        let mut taken = std::mem::take(&mut self.retired);
        self.waiting = 0;
        for state in self.streams.values_mut().filter(|state| !state.items.is_empty()) {
            state.has_checked_clock = false;
            taken.push((state.stream, std::mem::replace(&mut state.items, spare(state.stream))));
        }
        taken
    }

    pub fn forget_contexts(&mut self) {
        self.generation += 1;
        self.streams.clear();
        self.forget_code();
    }
}

#[cold]
fn new_kind(
    kinds: &mut HashMap<(Shape, [Handle; 2]), Arc<Kind>>,
    code: &mut HashMap<Handle, Arc<Code>>,
    shards: &Shards,
    key: (Shape, [Handle; 2]),
) -> Arc<Kind> {
    if kinds.len() >= MAX_KINDS {
        kinds.clear();
    }
    let number = if let Shape::Graph(graph) = key.0 { shards.graph_number(graph) } else { 0 };
    let code = matches!(key.0, Shape::Kernel { .. }).then(|| code.entry(key.0.code()).or_default().clone());
    kinds.entry(key).or_insert(Arc::new(Kind::new(key.0, number, code))).clone()
}
