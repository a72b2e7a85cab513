//! Ranges and marks.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::live::{Attributes, Slot, Tag};

use super::abi::Message;
use super::names::Domain;
use crate::clock::ticks;
use crate::thread::{self, Nesting};

/// What a pop returns when there was nothing to pop.
const NOTHING_OPEN: c_int = -1;

/// Zero is never given out, so that it can stand for a start that was dropped.
static LAST_RANGE: AtomicU64 = AtomicU64::new(0);

/// Shows `body` the slot of a push or mark. Attributes take room only if there are some.
#[inline(always)]
fn with_slot<T>(tag: Tag, domain: Domain, message: impl Message, body: impl FnOnce(Slot) -> T) -> T {
    message.read(|text, attributes| {
        let words = attributes.to_words();
        let extras = if attributes == Attributes::default() { &[] } else { &words[..] };
        body(Slot { domain: domain.id(), extras, text, ..Slot::new(tag, ticks()) })
    })
}

#[inline(always)]
pub extern "C" fn push_in<M: Message>(domain: Domain, message: M) -> c_int {
    thread::with(|thread| {
        let place = domain.id() as usize;
        if thread.ranges.len() <= place {
            thread.ranges.resize(place + 1, Nesting::OUTSIDE);
        }
        with_slot(Tag::Push, domain, message, |slot| thread.ranges[place].begin(&mut thread.slots, slot)) as c_int
    })
}

#[inline(always)]
pub extern "C" fn pop_in(domain: Domain) -> c_int {
    let slot = Slot { domain: domain.id(), ..Slot::new(Tag::Pop, ticks()) };
    let depth = thread::with(|thread| thread.ranges.get_mut(slot.domain as usize)?.end(&mut thread.slots, slot));
    depth.map_or(NOTHING_OPEN, |depth| depth as c_int)
}

pub extern "C" fn mark_in<M: Message>(domain: Domain, message: M) {
    thread::with(|thread| with_slot(Tag::Mark, domain, message, |slot| thread.slots.write(slot)));
}

pub extern "C" fn start_in<M: Message>(domain: Domain, message: M) -> u64 {
    thread::with(|thread| {
        message.read(|text, attributes| {
            let range = LAST_RANGE.fetch_add(1, Relaxed) + 1;
            let [first, second, third] = attributes.to_words();
            let extras = &[first, second, third, range.to_le_bytes()];
            let slot = Slot { domain: domain.id(), extras, text, ..Slot::new(Tag::Start, ticks()) };
            if thread.slots.write(slot) { range } else { 0 }
        })
    })
}

pub extern "C" fn end(range: u64) {
    if range != 0 {
        let slot = Slot { extras: &[range.to_le_bytes()], ..Slot::new(Tag::End, ticks()) };
        thread::with(|thread| thread.slots.write(slot));
    }
}

pub extern "C" fn end_in(_: Domain, range: u64) {
    end(range);
}

pub extern "C" fn push<M: Message>(message: M) -> c_int {
    push_in(Domain::DEFAULT, message)
}

pub extern "C" fn pop() -> c_int {
    pop_in(Domain::DEFAULT)
}

pub extern "C" fn mark<M: Message>(message: M) {
    mark_in(Domain::DEFAULT, message);
}

pub extern "C" fn start<M: Message>(message: M) -> u64 {
    start_in(Domain::DEFAULT, message)
}
