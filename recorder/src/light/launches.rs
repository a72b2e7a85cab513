//! What the program's threads share: its streams and kinds of work, and the operations that the collector has yet to take.
//! No lock here is held across a call of the driver.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};

use cuflow_format::Interval;
use foldhash::HashMap;

use super::driver::{Handle, PER_THREAD_STREAM};
use super::functions::Shape;
use super::items::{Item, Operation, Timing, Waiting};
use super::kinds::Kinds;
use super::launcher::Launcher;
use super::pairs::Ahead;
use super::run::{Part, Run};
use super::sampling::{Kind, MOST_UNTIMED, Turns};
use super::table::Table;
use crate::control::gate::{self, Generation};
use crate::os::ffi::thread_id;
use crate::os::isolation::lock;
use crate::session::process::count_dropped;

const SHARDS: usize = 64;

/// A stream's handle, and for a default stream the context and the thread that it belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamKey(pub Handle, Handle, u32);

impl StreamKey {
    fn shard(self) -> usize {
        const GOLDEN_RATIO: usize = 0x9e37_79b9_7f4a_7c15;
        (self.0 ^ self.1 ^ self.2 as usize).wrapping_mul(GOLDEN_RATIO) >> (usize::BITS - SHARDS.ilog2())
    }

    /// Null but for a default stream.
    pub fn context(self) -> Handle {
        self.1
    }

    /// Of a per-thread default stream.
    pub fn thread(self) -> Option<u32> {
        (self.0 == PER_THREAD_STREAM).then_some(self.2)
    }

    /// For a key that this thread has made.
    #[inline(always)]
    pub fn is_own(self, stream: Handle, context: Handle) -> bool {
        self.0 == stream && self.1 == context
    }

    /// What [`Self::context`] is for a stream that is not null.
    #[inline(always)]
    pub fn context_for(stream: Handle, current: impl FnOnce() -> Handle) -> Handle {
        if stream <= PER_THREAD_STREAM { current() } else { 0 }
    }

    pub fn new(stream: Handle, current: Handle) -> Self {
        thread_local!(static THREAD: u32 = thread_id());
        let thread = if stream == PER_THREAD_STREAM { THREAD.try_with(|id| *id).unwrap_or(0) } else { 0 };
        Self(stream, Self::context_for(stream, || current), thread)
    }
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub key: StreamKey,
    pub id: u32,
    pub context: Handle,
    /// It is the legacy default stream, or takes turns with that.
    pub is_blocking: bool,
}

struct StreamState {
    stream: Stream,
    /// Their times are still in ticks.
    items: Vec<Waiting>,
    /// How many operations and waits those are.
    count: usize,
    /// The only run on it that may be open.
    run: Option<Arc<Run>>,
    /// The latest operation, unless a wait has seen it end.
    unfinished: Option<u64>,
    /// One operation is timed when this runs out.
    countdown: u32,
    /// An operation on an idle stream shows how the clocks stand, so one is timed in each round.
    has_checked_clock: bool,
    period: Period,
}

/// Changes with each switch of either gate. A stream may have been given work in between that is not known here.
pub type Period = u32;

#[inline(always)]
pub fn period(recording: Generation, detail: Generation) -> Period {
    recording.0.wrapping_add(detail.0)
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
    pub turns: Turns,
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
            turns: Turns::default(),
        };
        shards.turns.earn_until(now);
        shards
    }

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

    /// Call once no kind is left.
    pub fn forget_graphs(&self) {
        lock(&self.graphs).0.clear();
    }

    pub fn graph_number(&self, graph: Handle) -> u32 {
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
    kinds: Kinds,
    /// Every run that a thread may still add to.
    runs: Vec<Arc<Run>>,
    /// What was left of streams when they were destroyed.
    retired: Vec<(Stream, Vec<Waiting>)>,
    retired_count: usize,
    /// The correlation ids of operations that were added, and whose calls then failed.
    pub failed: Vec<u64>,
    era: u32,
}

impl Launches {
    fn position(&self, key: StreamKey) -> Option<usize> {
        self.streams.iter().position(|state| state.stream.key == key)
    }

    pub fn stream(&self, key: StreamKey) -> Option<Stream> {
        Some(self.streams[self.position(key)?].stream)
    }

    pub fn table(&self) -> Option<Arc<Table>> {
        self.kinds.table.clone()
    }

    /// How many items the collector has yet to take, but for those that runs still hold.
    pub fn waiting(&self) -> usize {
        self.retired_count + self.streams.iter().map(|state| state.count).sum::<usize>()
    }

    pub fn has_news(&mut self, key: StreamKey) -> bool {
        self.position(key).is_some_and(|at| {
            self.streams[at].catch_up();
            self.streams[at].items.iter().any(|it| !matches!(it, Waiting::One(item) if item.only_orders()))
        })
    }

    /// `is_idle` if it can have had no work yet.
    pub fn add_stream(&mut self, stream: Stream, period: Period, is_idle: bool) {
        if self.position(stream.key).is_none() {
            self.streams.push(StreamState {
                stream,
                items: Vec::new(),
                count: 0,
                run: None,
                unfinished: (!is_idle).then_some(0),
                countdown: 0,
                has_checked_clock: false,
                period,
            });
        }
    }

    pub fn remove_streams(&mut self, is_gone: impl Fn(StreamKey) -> bool) {
        for mut state in self.streams.extract_if(.., |state| is_gone(state.stream.key)) {
            state.interrupt();
            self.retired_count += state.count;
            self.retired.push((state.stream, state.items));
        }
    }

    /// The next launch on each stream takes the lock.
    pub fn close_runs(&mut self) {
        self.streams.iter().flat_map(|state| &state.run).for_each(|run| run.close());
    }

    pub fn forget_code(&mut self) {
        self.close_runs();
        self.kinds = Kinds::default();
    }

    /// None if the stream is new.
    pub fn begin(
        &mut self,
        key: StreamKey,
        shape: Shape,
        launch: Launch,
        shards: &Shards,
        launcher: &mut Launcher,
    ) -> Option<Begun> {
        let at = self.position(key)?;
        self.kinds.make_room(|| shards.in_use.load(SeqCst).count_ones() as usize);
        let kind = self.kinds.find(shape, launcher.history, |graph| shards.graph_number(graph));
        let state = &mut self.streams[at];
        state.interrupt();
        let is_due = state.countdown == 0
            || state.period != launch.period
            || state.unfinished.is_none() && !state.has_checked_clock;
        let random = launcher.random;
        let begun = if is_due || random.chooses(kind.weight()) || shards.turns.take(&kind, random) {
            // A padded pair does not show how the clocks stand, so it is no substitute for one that is due.
            let is_padded = !is_due && kind.needs_padding();
            state.countdown = if is_padded { state.countdown - 1 } else { MOST_UNTIMED };
            Begun::Chosen(state.take_turn(kind, launch, self.era, is_padded))
        } else {
            state.countdown -= 1;
            if kind.awaits_first_turns() {
                self.kinds.pass_over(&kind, launcher.history);
            }
            let call = Interval::at(launch.start_ticks as i64);
            state.add(Operation { kind, correlation: launch.correlation, call, timing: None });
            Begun::Added
        };
        launcher.move_on(&shape);
        self.open_run(at, launcher);
        Some(begun)
    }

    /// Lets the thread's next launches on this stream take no lock, up to the one that is due to be timed.
    fn open_run(&mut self, stream: usize, launcher: &mut Launcher) {
        let state = &mut self.streams[stream];
        let Some(table) = &self.kinds.table else { return };
        let fits = |run: &Arc<Run>| {
            (run.stream.id, run.period) == (state.stream.id, state.period)
                && Arc::ptr_eq(&run.table, table)
                && !run.is_full()
        };
        let (fits, keeps_to_it) = (launcher.run.as_ref().is_some_and(fits), launcher.extend_streak(state.stream.id));
        if !fits && keeps_to_it {
            let run = Arc::new(Run::new(state.stream, state.period, self.era, table.clone(), launcher.run.as_deref()));
            self.runs.push(run.clone());
            launcher.run = Some(run);
        }
        if let Some(run) = launcher.run.as_ref().filter(|_| fits || keeps_to_it) {
            run.open(state.countdown as usize);
            if !state.run.as_ref().is_some_and(|known| Arc::ptr_eq(known, run)) {
                state.run = Some(run.clone());
            }
        }
    }

    /// False if its context has gone meanwhile, so that the collector must not hear of it.
    pub fn add(&mut self, Chosen { stream, kind, timing, era }: Chosen, correlation: u64, call: Interval) -> bool {
        let operation = Operation { kind, correlation, call, timing: timing.map(Box::new) };
        match self.streams.iter_mut().find(|state| state.stream.id == stream.id) {
            _ if era != self.era => return false,
            Some(state) => {
                state.catch_up();
                state.add(operation);
            }
            None => self.retire(stream, Waiting::One(Item::Operation(operation))),
        }
        true
    }

    /// False if the stream has had no work.
    pub fn add_item(&mut self, key: StreamKey, item: Item) -> bool {
        let Some(at) = self.position(key) else { return false };
        self.streams[at].catch_up();
        self.streams[at].push(Waiting::One(item));
        true
    }

    /// A call has waited for one stream, or else for all of `context`. Another thread may have launched more meanwhile.
    pub fn finish(&mut self, key: Option<StreamKey>, context: Handle, correlation: u64, mark: impl Fn() -> Item) {
        let is_meant = |stream: Stream| key.map_or(stream.context == context, |key| stream.key == key);
        for state in self.streams.iter_mut().filter(|state| is_meant(state.stream)) {
            state.catch_up();
            if state.unfinished.take_if(|latest| *latest < correlation).is_some() {
                state.note_period(period(gate::generation(), gate::DETAIL.generation()));
                state.push(Waiting::One(mark()));
                // Only a launch that takes the lock can check the clock.
                (!state.has_checked_clock).then(|| state.interrupt());
                state.countdown = MOST_UNTIMED;
                state.run.iter().filter(|run| !run.is_closed()).for_each(|run| run.open(MOST_UNTIMED as usize));
            }
        }
    }

    /// Takes what a run has gained.
    pub fn take_from(&mut self, run: &Arc<Run>) {
        let Some(part) = run.take() else { return };
        match self.streams.iter_mut().find(|state| state.stream.id == run.stream.id) {
            _ if run.era != self.era => (0..part.count()).for_each(|_| count_dropped()),
            Some(state) => state.add_part(part),
            None => self.retire(run.stream, Waiting::Many(part)),
        }
    }

    /// For a stream that was destroyed during the call.
    fn retire(&mut self, stream: Stream, waiting: Waiting) {
        self.retired_count += waiting.count();
        self.retired.push((stream, vec![waiting]));
    }

    /// Swaps each stream's items for the list that `spare` gives, so that the program's threads need not grow one.
    pub fn take_items(&mut self, mut spare: impl FnMut(Stream) -> Vec<Waiting>) -> Vec<(Stream, Vec<Waiting>)> {
        let mut runs = std::mem::take(&mut self.runs);
        runs.retain_mut(|run| {
            let is_in_use = Arc::get_mut(run).is_none();
            self.take_from(run);
            is_in_use
        });
        self.runs = runs;
        let mut taken = std::mem::take(&mut self.retired);
        self.retired_count = 0;
        for state in self.streams.iter_mut().filter(|state| !state.items.is_empty()) {
            // The next launch is to check the clock, and so must take the lock.
            state.unfinished.is_none().then(|| state.interrupt());
            (state.has_checked_clock, state.count) = (false, 0);
            taken.push((state.stream, std::mem::replace(&mut state.items, spare(state.stream))));
        }
        taken
    }

    pub fn forget_contexts(&mut self) {
        self.forget_code();
        self.streams.clear();
        self.era += 1;
    }
}

impl StreamState {
    fn push(&mut self, waiting: Waiting) {
        self.count += waiting.count();
        self.items.push(waiting);
    }

    fn add(&mut self, operation: Operation) {
        self.unfinished = Some(operation.correlation);
        self.push(Waiting::One(Item::Operation(operation)));
    }

    fn add_part(&mut self, part: Part) {
        self.unfinished = self.unfinished.max(Some(part.last_correlation()));
        self.countdown = self.countdown.saturating_sub(part.count() as u32);
        self.push(Waiting::Many(part));
    }

    /// Takes what its run has gained, which comes before anything else.
    fn catch_up(&mut self) {
        self.run.as_ref().and_then(Run::take).into_iter().for_each(|part| self.add_part(part));
    }

    /// The same, and the next launch takes the lock.
    fn interrupt(&mut self) {
        self.run.iter().for_each(|run| run.close());
        self.catch_up();
    }

    /// Returns whether it is a new one.
    fn note_period(&mut self, period: Period) -> bool {
        (self.period != period).then(|| self.push(Waiting::One(Item::Gap))).is_some()
    }

    fn take_turn(&mut self, kind: Arc<Kind>, launch: Launch, era: u32, is_padded: bool) -> Box<Chosen> {
        if self.note_period(launch.period) {
            (self.period, self.unfinished) = (launch.period, Some(0));
        }
        let ahead = match self.unfinished {
            _ if is_padded => Ahead::Padding,
            None => Ahead::Nothing,
            Some(_) => Ahead::Unknown,
        };
        // An event belongs to the context that is current when it is made.
        let timing = (self.stream.context == launch.current).then(|| {
            self.has_checked_clock |= ahead == Ahead::Nothing;
            Timing { events: [0; 2], opening: Interval::EMPTY, closed: 0, ahead }
        });
        Box::new(Chosen { stream: self.stream, kind, timing, era })
    }
}
