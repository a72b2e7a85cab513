//! Notes on stretches of time that are not over yet: a gap, or a window of detail.
//!
//! Each is written as it begins and then in parts, which readers join. So it is known after a kill, and in each segment.

use std::sync::Mutex;

use cuflow_format::{Encoder, Interval, Note, NoteKind};

use crate::os::isolation::lock;

/// Kept apart from [`super::Control`], whose lock is held across calls into CUPTI that may never return.
pub struct Stretches {
    pub gap: Stretch,
    pub detail: Stretch,
}

pub struct Stretch {
    kind: NoteKind,
    count: u64,
    text: &'static str,
    /// None unless it is open.
    written_until: Mutex<Option<i64>>,
}

impl Stretches {
    pub fn new() -> Self {
        let closed = |kind, count, text| Stretch { kind, count, text, written_until: Mutex::default() };
        Self {
            gap: closed(NoteKind::Gap, 0, Note::SWITCHED_OFF),
            detail: closed(NoteKind::Detail, 1, "CUPTI timed all GPU work"),
        }
    }

    /// Writes down those that are open, as far as `now`.
    pub fn note(&self, events: &mut Encoder, now: i64) {
        for stretch in [&self.gap, &self.detail] {
            stretch.write(&mut lock(&stretch.written_until), events, now);
        }
    }
}

impl Stretch {
    pub fn set(&self, is_open: bool, events: &mut Encoder, now: i64) {
        let mut written_until = lock(&self.written_until);
        // Readers take a last part of no length for one that never ended.
        let end = written_until.map_or(now, |start| now.max(start + 1));
        *written_until = written_until.or(is_open.then_some(now));
        self.write(&mut written_until, events, end);
        written_until.take_if(|_| !is_open);
    }

    fn write(&self, written_until: &mut Option<i64>, events: &mut Encoder, now: i64) {
        if let Some(start) = written_until {
            events.note(self.kind, Interval::new(*start, now.max(*start)), self.count, self.text);
            *start = now;
        }
    }
}
