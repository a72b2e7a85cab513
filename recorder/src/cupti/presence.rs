//! Where each thread that calls CUDA is, for the thread that wants to take CUPTI away.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use super::ids::is_before;

/// A list that only grows, and takes no lock that a fork could copy. Threads that end pass their seats on.
static FIRST: AtomicPtr<Seat> = AtomicPtr::new(null_mut());

/// A thread that has made no call for this many of the writer's rounds is not waited for.
const ROUNDS_TO_FORGET: u64 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// In the program's own code. It may call CUDA at any moment.
    Away = 0,
    InCuda = 1,
    /// Held at the exit of a call.
    Waiting = 2,
}

#[derive(Default)]
#[repr(align(64))]
struct Seat {
    /// The id of its latest call, then two bits of [`Place`], then the epoch in which that was so.
    word: AtomicU64,
    launches_graphs: AtomicBool,
    /// The word at the last [`age`], and how often it has been found the same.
    seen: AtomicU64,
    idle_rounds: AtomicU64,
    is_taken: AtomicBool,
    next: AtomicPtr<Seat>,
}

fn seats() -> impl Iterator<Item = &'static Seat> {
    // SAFETY: each pointer is null or a seat that was leaked.
    let follow = |link: &AtomicPtr<Seat>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&FIRST), move |seat| follow(&seat.next))
}

fn word(place: Place, epoch: u32, id: u32) -> u64 {
    u64::from(epoch) << 34 | (place as u64) << 32 | u64::from(id)
}

/// A thread's seat.
pub struct Presence(Option<&'static Seat>);

impl Presence {
    pub const NONE: Self = Self(None);

    #[inline(always)]
    fn seat(&mut self) -> &'static Seat {
        #[cold]
        fn take() -> &'static Seat {
            seats().find(|seat| !seat.is_taken.swap(true, Acquire)).unwrap_or_else(|| {
                let seat: &Seat = Box::leak(Box::new(Seat { is_taken: true.into(), ..Seat::default() }));
                let link = |first| {
                    seat.next.store(first, Relaxed);
                    Some(std::ptr::from_ref(seat).cast_mut())
                };
                _ = FIRST.fetch_update(AcqRel, Acquire, link);
                seat
            })
        }
        self.0.get_or_insert_with(take)
    }

    #[inline(always)]
    pub fn tell(&mut self, place: Place, epoch: u32, id: u32) {
        self.seat().word.store(word(place, epoch, id), Release);
    }

    pub fn move_to(&mut self, place: Place, epoch: u32) {
        let id = self.seat().word.load(Relaxed) as u32;
        self.tell(place, epoch, id);
    }

    /// Whether another thread is in a call, or held at its exit.
    pub fn has_company(&mut self, epoch: u32) -> bool {
        let own = self.seat();
        let is_there =
            |found: u64| [Place::InCuda, Place::Waiting].iter().any(|&it| found == word(it, epoch, found as u32));
        seats().any(|seat| !std::ptr::eq(seat, own) && is_there(seat.word.load(Relaxed)))
    }

    #[inline(always)]
    pub fn launches_graph(&mut self) {
        self.seat().launches_graphs.store(true, Relaxed);
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if let Some(seat) = self.0 {
            seat.word.fetch_and(!word(Place::InCuda, 0, 0) & !word(Place::Waiting, 0, 0), Relaxed);
            seat.launches_graphs.store(false, Relaxed);
            seat.is_taken.store(false, Release);
        }
    }
}

/// Call once a round.
pub fn age() {
    for seat in seats() {
        let found = seat.word.load(Relaxed);
        let rounds = if seat.seen.swap(found, Relaxed) == found { seat.idle_rounds.load(Relaxed) + 1 } else { 0 };
        seat.idle_rounds.store(rounds, Relaxed);
    }
}

#[derive(Default)]
pub struct Survey {
    pub is_any_in_cuda: bool,
    pub has_graphs: bool,
    /// A thread that has ever launched a graph.
    pub is_graph_thread_away: bool,
    /// A thread that has made a call lately.
    pub is_caller_away: bool,
    /// Of this epoch's calls.
    pub last_id: Option<u32>,
}

pub fn survey(epoch: u32) -> Survey {
    let mut survey = Survey::default();
    for seat in seats() {
        let (found, launches_graphs) = (seat.word.load(Acquire), seat.launches_graphs.load(Relaxed));
        let is = |place| found == word(place, epoch, found as u32);
        survey.is_any_in_cuda |= is(Place::InCuda);
        let is_idle = seat.seen.load(Relaxed) == found && seat.idle_rounds.load(Relaxed) >= ROUNDS_TO_FORGET;
        survey.is_caller_away |= is(Place::Away) && !is_idle && seat.is_taken.load(Relaxed);
        survey.has_graphs |= launches_graphs;
        survey.is_graph_thread_away |= launches_graphs && !is(Place::InCuda) && !is(Place::Waiting);
        if (is(Place::Away) || is(Place::Waiting)) && survey.last_id.is_none_or(|last| is_before(last, found as u32)) {
            survey.last_id = Some(found as u32);
        }
    }
    survey
}
