//! Writes one thread's slots into blocks of the session's pool.

use cuflow_job::live::{Cursor, Slot, Tag};

use crate::os::clock;
use crate::os::ffi::thread_id;
use crate::os::isolation::preserving_errno;
use crate::os::pages::prefetch_for_write;
use crate::os::thread_name::ThreadName;
use crate::session::Session;
use crate::session::process::{self, count_dropped};

const PREFETCH_BYTES: usize = 384;

#[repr(C)]
pub struct SlotWriter {
    /// The session that the cursor and id belong to. In a forked child that is at first the parent's.
    session: *const Session,
    cursor: Cursor<'static>,
    id: i64,
    name: ThreadName,
}

impl SlotWriter {
    pub const NEW: Self = Self { cursor: Cursor::NONE, session: std::ptr::dangling(), id: 0, name: ThreadName::EMPTY };

    /// False if the event was dropped, and counted.
    #[inline(always)]
    pub fn write(&mut self, slot: Slot) -> bool {
        prefetch_for_write(self.cursor.next_address().wrapping_add(PREFETCH_BYTES));
        self.is_current() && self.cursor.try_write(&slot) || self.write_slowly(slot)
    }

    #[inline(always)]
    fn is_current(&self) -> bool {
        process::is_current(self.session)
    }

    #[cold]
    #[inline(never)]
    fn write_slowly(&mut self, mut slot: Slot) -> bool {
        // Starting the session and waking the writer make system calls.
        let is_written = preserving_errno(|| {
            process::start().is_some_and(|session| {
                if !self.is_current() {
                    self.join_session(session);
                    // Starting the session is our time, not the event's.
                    slot.ticks = clock::ticks();
                }
                self.cursor.write(&slot, &session.pool, self.id, || session.try_wake_writer())
            })
        });
        if !is_written && !matches!(slot.tag, Tag::ThreadBegins | Tag::ThreadEnds) {
            count_dropped();
        }
        is_written
    }

    /// Forgets the current block without touching it. The next slot takes a new one.
    pub fn abandon_block(&mut self) {
        (self.cursor, self.id) = (Cursor::NONE, thread_id().into());
    }

    /// Records that the thread ends, and submits its last block.
    pub fn end_thread(&mut self) {
        if let Some(session) = process::current().filter(|_| self.is_current()) {
            self.record_name();
            self.write(Slot::new(Tag::ThreadEnds, clock::ticks()));
            self.cursor.submit(&session.pool);
        }
    }

    fn join_session(&mut self, session: &Session) {
        *self = Self { session, id: thread_id().into(), ..Self::NEW };
        self.record_name();
    }

    /// Records the system's name for this thread, if it has changed.
    fn record_name(&mut self) {
        let name = ThreadName::current();
        if std::mem::replace(&mut self.name, name) != name {
            let text = name.as_c_str().to_bytes();
            self.write(Slot { text, ..Slot::new(Tag::ThreadBegins, clock::ticks()) });
        }
    }
}
