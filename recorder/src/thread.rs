//! What an application thread does for an event: fill a slot in a block of its own.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use cuflow_format::live::{Cursor, MAX_DEPTH, Slot, Tag};

use crate::gate::{self, Stretch};
use crate::session::Session;
use crate::{clock, guard, process};

/// The writer is woken early each time this many blocks have been taken.
const BLOCKS_PER_WAKE: u64 = 32;
const FETCH_AHEAD_BYTES: usize = 384;

/// How deep a thread is in the ranges of one domain, or in calls.
#[derive(Clone, Copy)]
pub struct Nesting {
    depth: u32,
    /// From this depth on, beginnings were dropped. Their ends must not close anything else.
    dropped_from: u32,
}

impl Nesting {
    pub const OUTSIDE: Self = Self { depth: 0, dropped_from: u32::MAX };

    /// Returns the depth of the new level.
    #[inline(always)]
    pub fn begin(&mut self, slots: &mut Slots, slot: Slot) -> u32 {
        let depth = self.depth;
        self.depth = depth.saturating_add(1);
        if depth >= self.dropped_from || depth >= MAX_DEPTH {
            count_dropped();
        } else if slots.write(Slot { depth, ..slot }) {
            return depth;
        }
        self.dropped_from = self.dropped_from.min(depth);
        depth
    }

    /// Returns the depth of the level that ended, if there was one.
    #[inline(always)]
    pub fn end(&mut self, slots: &mut Slots, slot: Slot) -> Option<u32> {
        self.depth = self.depth.checked_sub(1)?;
        if self.depth < self.dropped_from {
            slots.write(Slot { depth: self.depth, ..slot });
        } else if self.depth == self.dropped_from {
            self.dropped_from = u32::MAX;
        }
        Some(self.depth)
    }
}

/// A thread's ranges in one domain. They are written even in a gap, since they may last until recording starts.
#[derive(Clone, Copy)]
pub struct Ranges {
    nesting: Nesting,
    /// The latest gap in which one began, and the depth from which all that are open began in it.
    gap: (Stretch, u32),
    /// Of the outermost that `--capture` names.
    pub captured_depth: Option<u32>,
}

impl Ranges {
    pub const NONE: Self = Self { nesting: Nesting::OUTSIDE, gap: (Stretch(0), 0), captured_depth: None };

    /// As [`Nesting::begin`].
    #[inline(always)]
    pub fn push(&mut self, slots: &mut Slots, slot: Slot) -> u32 {
        let (depth, stretch) = (self.nesting.begin(slots, slot), gate::stretch());
        if stretch.is_gap() {
            self.gap = (stretch, if self.gap.0 == stretch { self.gap.1.min(depth) } else { depth });
        }
        depth
    }

    /// As [`Nesting::end`].
    #[inline(always)]
    pub fn pop(&mut self, slots: &mut Slots, slot: Slot) -> Option<u32> {
        let stretch = gate::stretch();
        if stretch.is_gap() && self.gap.0 == stretch && self.nesting.depth > self.gap.1 {
            return self.nesting.end(slots, Slot { extras: &[1u64.to_le_bytes()], ..slot });
        }
        self.nesting.end(slots, slot)
    }
}

pub struct Slots {
    cursor: Cursor<'static>,
    /// The session that the cursor and id belong to. In a forked child that is at first the parent's.
    session: *const Session,
    id: i64,
    name: [u8; 16],
}

pub struct Thread {
    pub slots: Slots,
    /// By domain.
    pub ranges: Vec<Ranges>,
    pub calls: crate::cupti::OpenCalls,
}

thread_local! {
    // Without a destructor, so that it still works in the program's own destructors and exit handlers.
    static THREAD: ManuallyDrop<RefCell<Thread>> = const { ManuallyDrop::new(RefCell::new(Thread::NEW)) };
}

/// Its destructor runs after those of C++ and Rust thread-locals, and runs again if they record.
static EXIT_KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

pub fn set_up() {
    let mut key = 0;
    // SAFETY: `key` is valid to write, and the destructor's library is never unloaded.
    if unsafe { libc::pthread_key_create(&mut key, Some(thread_ends)) } == 0 {
        EXIT_KEY.get_or_init(|| key);
    }
}

/// An event from a signal handler that interrupted another is counted as dropped.
#[inline(always)]
pub fn with<T: Default>(body: impl FnOnce(&mut Thread) -> T) -> T {
    guard(|| {
        THREAD.with(|thread| match thread.try_borrow_mut() {
            Ok(mut thread) => body(&mut thread),
            Err(_) => {
                count_dropped();
                T::default()
            }
        })
    })
}

pub fn system_id() -> u32 {
    // SAFETY: the call takes no argument. The `gettid` wrapper would need glibc 2.30.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

unsafe extern "C" fn thread_ends(_: *mut c_void) {
    with(|thread| {
        let Thread { mut slots, ranges, .. } = std::mem::replace(thread, Thread::NEW);
        ranges.iter().filter_map(|ranges| ranges.captured_depth).for_each(|_| crate::control::capture_range(false));
        if slots.is_current() {
            slots.tell_name();
            slots.write(Slot::new(Tag::ThreadEnds, clock::ticks()));
            slots.cursor.let_go();
        }
    });
}

#[cold]
fn count_dropped() {
    process::start().inspect(|session| session.pool.count_dropped(1));
}

/// A block comes back from the writer in another core's cache.
#[inline(always)]
fn fetch_to_write(_place: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which never faults, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _place, options(nostack, readonly, preserves_flags));
    }
}

impl Thread {
    const NEW: Self = Self {
        slots: Slots { cursor: Cursor::NONE, session: std::ptr::dangling(), id: 0, name: [0; 16] },
        ranges: Vec::new(),
        calls: crate::cupti::OpenCalls::NONE,
    };
}

impl Slots {
    /// False if the event was dropped, and counted.
    #[inline(always)]
    pub fn write(&mut self, slot: Slot) -> bool {
        fetch_to_write(self.cursor.place().wrapping_add(FETCH_AHEAD_BYTES));
        self.is_current() && self.cursor.try_write(&slot) || self.write_slowly(slot)
    }

    #[inline(always)]
    fn is_current(&self) -> bool {
        process::current().map_or(std::ptr::null(), std::ptr::from_ref) == self.session
    }

    #[cold]
    #[inline(never)]
    fn write_slowly(&mut self, mut slot: Slot) -> bool {
        process::start().is_some_and(|session| {
            if !self.is_current() {
                self.introduce(session);
                // Starting the session is our time, not the event's.
                slot.ticks = clock::ticks();
            }
            let is_written = self.write_to(session, &slot);
            let is_an_event = !matches!(slot.tag, Tag::ThreadBegins | Tag::ThreadEnds);
            session.pool.count_dropped((is_an_event && !is_written).into());
            is_written
        })
    }

    fn write_to(&mut self, session: &'static Session, slot: &Slot) -> bool {
        self.cursor.write(slot, &session.pool, self.id, |ticket| {
            if ticket % BLOCKS_PER_WAKE == 0 {
                crate::unnoticed(|| session.wake_writer());
            }
        })
    }

    fn introduce(&mut self, session: &Session) {
        *self = Self { session, id: system_id().into(), ..Thread::NEW.slots };
        if let Some(&key) = EXIT_KEY.get() {
            // SAFETY: the key exists. The value only has to be other than null for the destructor to run.
            unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
        }
        self.tell_name();
    }

    /// Records the system's name for this thread, if it has changed.
    fn tell_name(&mut self) {
        let mut name = [0u8; 16];
        // SAFETY: the call writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        if std::mem::replace(&mut self.name, name) != name {
            let text = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes();
            self.write(Slot { text, ..Slot::new(Tag::ThreadBegins, clock::ticks()) });
        }
    }
}
