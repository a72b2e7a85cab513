//! What an edge of the graph stands for.

use std::hash::Hash;
use std::sync::Arc;

use cuflow_meaning::{Name, names_a_step};
use cuflow_timeline::{Author, ProcessIndex};

use crate::idle::stalls::Size;
use crate::strings::{StringId, StringTable};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LabelId(u32);

impl LabelId {
    pub const NOTHING: Self = Self(0);
    /// The edge only converts between the clocks of two ranks.
    pub const OTHER_CLOCK: Self = Self(1);
    pub const LATE_START: Self = Self(2);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum What {
    Nothing,
    OtherClock,
    /// In [`Labels::kernels`]. For a collective it is the transfer, without any wait for other ranks.
    Kernel(u32),
    /// A copy or a memset. It is large if it is to or from the host, and pinning or overlapping it could matter.
    Copy {
        name: StringId,
        is_large: bool,
    },
    /// The time that a large copy would take, pinned and on a stream of its own.
    OverlappedCopy(StringId),
    /// A call's own time, without any wait.
    Call {
        name: StringId,
        pace: Pace,
    },
    Host(Pace),
    /// Recording was off, so nothing is known of this time.
    Pause,
    /// cuflow held the program, to inspect a kernel.
    Inspection,
    /// From the end of the work that a call waited for to the call's return.
    Wait {
        name: StringId,
        kind: WaitKind,
    },
    Delay(DelayKind),
    /// A data loader's workers prepare a batch.
    Loader,
    /// This process arrives at a collective, or at the end of a trace with no steps.
    Arrival(ProcessIndex),
}

/// What a stretch of the host's time is part of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pace {
    Plain,
    /// A run of launches that a graph could replace.
    Dispatch,
    /// The same, but it may be the program's own work, since it is long or comes before the run.
    DoubtfulDispatch,
    Stall(Size),
    /// A stall, or part of one, that is brief beside a run of launches, so a graph most likely replaces it too.
    DispatchStall(Size),
    /// A call that allocates or frees, and is as long as a stall.
    SlowAllocation(Size),
    /// A large copy holds its thread.
    Copying,
    /// A synchronise is held by something that the trace does not show.
    UnseenWait,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum WaitKind {
    Sync,
    /// A synchronisation that follows a large copy at once, as in PyTorch's `to`.
    SyncAfterCopy,
    LargeCopy,
    Free,
    FullQueue,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum DelayKind {
    Launch,
    /// Of a large copy, which may have to be staged first.
    CopyLaunch,
    /// From one operation to the next. With what it would take once captured, unless they are in a graph already.
    Gap(Option<u16>),
    HostFunction,
    /// The operation was ready, for all that the trace shows.
    Unexplained,
    /// A wait that the trace neither shows nor rules out.
    Possible,
    /// The host code that a guessed wait may have been.
    PossibleCode,
    /// The wait for another thread that host code may have been.
    PossibleSleep,
    /// The slowest pace that a loader's workers can have.
    PossibleLoader,
    /// Their pace in a long loop, for a batch that they had in stock.
    NoStock,
    /// Holds the host back at the start of the measured steps, until the earlier work has ended.
    NoHeadStart,
    /// What a straggler does after the last collective that it is late for, in a trace with no steps.
    StragglersRest,
    /// The time before a thread's first call.
    LateStart,
}

/// A phase or a frame, under those around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScopeId(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scope {
    pub parent: Option<ScopeId>,
    pub name: StringId,
    /// For a frame, the one that stands for its whole stack.
    shown: Option<(Author, StringId)>,
}

/// Where a thread is in the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub phase: Option<ScopeId>,
    /// The phase is that of the thread that it works for.
    pub is_phase_borrowed: bool,
    pub code: Option<ScopeId>,
    /// The outermost one.
    pub operator: Option<StringId>,
    pub is_in_profiler: bool,
    /// What seems host code may be a wait for another thread.
    pub may_sleep: bool,
    /// It comes before a run of launches, and may be the framework's rather than the program's own.
    pub may_be_dispatch: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Label {
    pub what: What,
    /// For GPU work, that of its launch.
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartKind {
    Kernel,
    Copy,
    Call,
    /// This and the next three are host code, by the best name that the trace has for it.
    Line,
    Phase,
    Operator,
    Host,
    Loader,
    Delay,
    Unexplained,
}

impl PartKind {
    pub fn name(self) -> &'static str {
        ["kernel", "copy", "call", "line", "phase", "operator", "host", "loader", "delay", "unexplained"][self as usize]
    }
}

/// Something on the critical path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub kind: PartKind,
    pub name: Arc<str>,
    /// Of a kernel.
    pub full_name: Option<Arc<str>>,
}

struct Interner<T> {
    all: Vec<T>,
    ids: foldhash::HashMap<T, u32>,
}

impl<T: Copy + Eq + Hash> Interner<T> {
    fn new() -> Self {
        Self { all: Vec::new(), ids: Default::default() }
    }

    fn id(&mut self, item: T) -> u32 {
        *self.ids.entry(item).or_insert_with(|| {
            self.all.push(item);
            self.all.len() as u32 - 1
        })
    }
}

pub struct Labels {
    pub strings: StringTable,
    /// Each with its name as the producer gave it.
    pub kernels: Vec<(Name, Arc<str>)>,
    scopes: Interner<Scope>,
    labels: Interner<Label>,
}

impl Default for Labels {
    fn default() -> Self {
        let (scopes, labels) = (Interner::new(), Interner::new());
        let mut new = Self { strings: StringTable::local(), kernels: Vec::new(), scopes, labels };
        [What::Nothing, What::OtherClock, What::Delay(DelayKind::LateStart)]
            .into_iter()
            .for_each(|what| _ = new.plain(what));
        new
    }
}

impl Labels {
    pub fn id(&mut self, what: What, place: Place) -> LabelId {
        LabelId(self.labels.id(Label { what, place }))
    }

    pub fn plain(&mut self, what: What) -> LabelId {
        self.id(what, Place::default())
    }

    /// By [`LabelId::index`].
    pub fn all(&self) -> &[Label] {
        &self.labels.all
    }

    /// Each comes after its parent.
    pub fn scopes(&self) -> &[Scope] {
        &self.scopes.all
    }

    pub fn scope(&self, id: ScopeId) -> Scope {
        self.scopes.all[id.index()]
    }

    /// `author` is that of a frame. Its stack is shown as [`cuflow_timeline::StackFrame::representative`] would be.
    pub fn enter(&mut self, parent: Option<ScopeId>, name: StringId, author: Option<Author>) -> ScopeId {
        let outer = parent.and_then(|parent| self.scope(parent).shown);
        let shown = author.map(|author| outer.filter(|outer| outer.0 > author).unwrap_or((author, name)));
        ScopeId(self.scopes.id(Scope { parent, name, shown }))
    }

    pub fn part(&self, label: usize) -> Part {
        let Label { what, place } = self.labels.all[label];
        let (kind, name) = match what {
            What::Kernel(index) => {
                let Name { short, full } = self.kernels[index as usize].0.clone();
                return Part { kind: PartKind::Kernel, name: short, full_name: Some(full) };
            }
            What::Copy { name, .. } | What::OverlappedCopy(name) => (PartKind::Copy, self.strings.text(name)),
            What::Call { name, .. } | What::Wait { name, .. } => (PartKind::Call, self.strings.text(name)),
            What::Host(_) | What::Delay(DelayKind::PossibleCode) => self.host_part(place),
            What::Pause => (PartKind::Host, "a pause in recording"),
            What::Inspection => (PartKind::Host, "the inspection of a kernel"),
            What::Loader | What::Delay(DelayKind::PossibleLoader | DelayKind::NoStock) => {
                (PartKind::Loader, "the data loader's workers")
            }
            What::Delay(DelayKind::Launch | DelayKind::CopyLaunch) => (PartKind::Delay, "from a launch to its work"),
            What::Delay(DelayKind::HostFunction) => (PartKind::Host, "a host function on a stream"),
            What::Delay(DelayKind::Unexplained) => (PartKind::Unexplained, "queued behind something unrecorded"),
            What::Delay(DelayKind::Gap(_) | DelayKind::Possible | DelayKind::NoHeadStart) => {
                (PartKind::Delay, "between GPU operations")
            }
            What::Delay(DelayKind::StragglersRest) => (PartKind::Delay, "the straggler's later work"),
            What::Delay(DelayKind::LateStart) => (PartKind::Delay, "until a process or thread first calls CUDA"),
            What::Nothing | What::OtherClock | What::Arrival(_) | What::Delay(DelayKind::PossibleSleep) => {
                (PartKind::Host, "host code")
            }
        };
        Part { kind, name: name.into(), full_name: None }
    }

    fn host_part(&self, place: Place) -> (PartKind, &str) {
        let line = place.code.and_then(|code| self.scope(code).shown).map(|(_, name)| self.strings.text(name));
        let phase = self.phase_name(place).filter(|name| !names_a_step(name));
        let operator = place.operator.map(|name| self.strings.text(name));
        let profiler = place.is_in_profiler.then_some("the profiler's own work");
        [(PartKind::Host, profiler), (PartKind::Line, line), (PartKind::Phase, phase), (PartKind::Operator, operator)]
            .into_iter()
            .find_map(|(kind, name)| Some((kind, name?)))
            .unwrap_or((PartKind::Host, "host code"))
    }

    /// From the innermost out.
    pub fn phases_around(&self, place: Place) -> impl Iterator<Item = ScopeId> {
        std::iter::successors(place.phase, |&inner| self.scope(inner).parent)
    }

    /// Of the innermost phase.
    pub fn phase_name(&self, place: Place) -> Option<&str> {
        place.phase.map(|phase| self.strings.text(self.scope(phase).name))
    }
}

impl ScopeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
