//! What the program's threads share: its streams and kinds of work, and the operations that the collector has yet to take.
//! Its lock is never held across a call of the driver.

use std::sync::Arc;

use cuflow_format::Interval;
use foldhash::{HashMap, HashSet};

use super::driver::{Handle, LEGACY_STREAM, PER_THREAD_STREAM};
use super::functions::Shape;
use super::sampling::{Code, Kind, Sampler};
use crate::os::ffi::thread_id;
use crate::os::pages::prefetch_for_write;

const MAX_KINDS: usize = 1 << 16;
/// For each context. With none to spare, an operation is estimated.
const MAX_EVENTS: usize = 1 << 15;
const PREFETCH_ITEMS: usize = 4;

/// A stream's handle, and for a default stream the context and the thread that it belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamKey(pub Handle, Handle, u32);

impl StreamKey {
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

/// The events that an operation is to be timed with. Zero stands for one that has yet to be made.
pub struct Turn {
    pub events: [Handle; 2],
    pub was_idle: bool,
}

#[derive(Default)]
struct Events {
    spare: Vec<Handle>,
    made: usize,
}

#[derive(Default)]
pub struct Launches {
    /// The streams on which a capture began.
    pub captures: HashSet<StreamKey>,
    /// Counts the times that all contexts were forgotten.
    pub generation: u64,
    /// How many items have not been written, here and in the collector.
    pub waiting: usize,
    pub sampler: Sampler,
    streams: HashMap<StreamKey, StreamState>,
    /// What was left of streams when they were destroyed.
    retired: Vec<(Stream, Vec<Item>)>,
    /// One kernel and grid can serve problems of many sizes, as cuBLAS's do. The work before it tells those apart.
    kinds: HashMap<(Shape, [Handle; 2]), Arc<Kind>>,
    graphs_seen: u32,
    code: HashMap<Handle, Arc<Code>>,
    events: HashMap<Handle, Events>,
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

    pub fn forget_graph(&mut self, graph: Handle) {
        self.kinds.remove(&(Shape::Graph(graph), [0; 2]));
    }

    pub fn forget_code(&mut self) {
        self.kinds.retain(|(shape, _), _| !matches!(shape, Shape::Kernel { .. }));
        self.code.clear();
    }

    /// The next operation of a stream, and its events if it is to be timed. None if the stream is new.
    #[inline(always)]
    pub fn begin(
        &mut self,
        key: StreamKey,
        current: Handle,
        shape: Shape,
        period: Period,
    ) -> Option<(Stream, Arc<Kind>, Option<Turn>)> {
        let state = self.streams.get_mut(&key)?;
        let history = state.history;
        state.history = [history[1], shape.code()];
        let kind_key = (shape, if matches!(shape, Shape::Graph(_)) { [0; 2] } else { history });
        let kind = match self.kinds.get(&kind_key) {
            Some(kind) => kind.clone(),
            None => new_kind(&mut self.kinds, &mut self.code, &mut self.graphs_seen, kind_key),
        };
        if std::mem::replace(&mut state.period, period) != period {
            (state.unfinished, state.countdown) = (Some(0), 0);
        }
        let was_idle = state.unfinished.is_none();
        let is_chosen = state.countdown == 0 || was_idle && !state.has_checked_clock || self.sampler.chooses(&kind);
        // An event belongs to the context that is current when it is made.
        if !is_chosen || state.stream.context != current {
            state.countdown = state.countdown.saturating_sub(1);
            return Some((state.stream, kind, None));
        }
        state.countdown = self.sampler.countdown();
        state.has_checked_clock |= was_idle;
        let events = self.events.entry(current).or_default().take_pair();
        Some((state.stream, kind, events.map(|events| Turn { events, was_idle })))
    }

    pub fn give_back(&mut self, context: Handle, events: impl IntoIterator<Item = Handle>) {
        self.events.entry(context).or_default().spare.extend(events.into_iter().filter(|&event| event != 0));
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
        for state in self.streams.values_mut().filter(|state| !state.items.is_empty()) {
            state.has_checked_clock = false;
            taken.push((state.stream, std::mem::replace(&mut state.items, spare(state.stream))));
        }
        taken
    }

    /// Returns the spare events.
    pub fn forget_contexts(&mut self) -> Vec<Handle> {
        self.generation += 1;
        self.streams.clear();
        self.forget_code();
        self.events.drain().flat_map(|(_, events)| events.spare).collect()
    }
}

impl Events {
    fn take_pair(&mut self) -> Option<[Handle; 2]> {
        (self.spare.len() >= 2 || self.made < MAX_EVENTS).then(|| {
            self.made += 2usize.saturating_sub(self.spare.len());
            [(); 2].map(|()| self.spare.pop().unwrap_or(0))
        })
    }
}

#[cold]
fn new_kind(
    kinds: &mut HashMap<(Shape, [Handle; 2]), Arc<Kind>>,
    code: &mut HashMap<Handle, Arc<Code>>,
    graphs_seen: &mut u32,
    key: (Shape, [Handle; 2]),
) -> Arc<Kind> {
    if kinds.len() >= MAX_KINDS {
        kinds.retain(|(shape, _), _| matches!(shape, Shape::Graph(_)));
    }
    *graphs_seen += u32::from(matches!(key.0, Shape::Graph(_)));
    let code = matches!(key.0, Shape::Kernel { .. }).then(|| code.entry(key.0.code()).or_default().clone());
    kinds.entry(key).or_insert(Arc::new(Kind::new(key.0, *graphs_seen, code))).clone()
}
