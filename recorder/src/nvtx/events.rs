//! Ranges and marks.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::live::{Attributes, Slot, Tag};

use super::abi::Message;
use super::names::Domain;
use crate::clock::ticks;
use crate::settings::{Capture, RangeName};
use crate::thread::{self, Ranges};
use crate::{control, gate, guard, process};

/// What a pop returns when there was nothing to pop.
const NOTHING_OPEN: c_int = -1;

/// The number zero is never given out, so that it can stand for a start that was dropped.
static LAST_RANGE: AtomicU64 = AtomicU64::new(0);

/// Below its number, a range's id says whether `--capture` names it, and holds the end of its stretch's number.
const CAPTURED: u64 = 1 << 16;
const STRETCH_BITS: u64 = CAPTURED - 1;
const FIRST_RANGE: u64 = CAPTURED << 1;

#[inline(always)]
fn is_captured(message: impl Message) -> bool {
    match process::current().or_else(|| guard(process::start)).map(|session| &session.settings.capture) {
        Some(Some(Capture::Range(wanted))) => is_named(message, wanted),
        _ => false,
    }
}

#[cold]
fn is_named(message: impl Message, wanted: &RangeName) -> bool {
    guard(|| message.read(|name, _| wanted.matches(name)))
}

/// Shows `body` the slot of a push or mark. Attributes take room only if there are some.
#[inline(always)]
fn with_slot<T>(tag: Tag, domain: Domain, message: impl Message, body: impl FnOnce(Slot) -> T) -> T {
    message.read(|text, attributes| {
        let words = attributes.to_words();
        let with_call = message.nccl_call().map(|call| {
            let ([a, b, c], [d, e, f, g]) = (words, call.to_words());
            [a, b, c, d, e, f, g]
        });
        let extras = match &with_call {
            Some(all) => &all[..],
            None if attributes == Attributes::default() => &[],
            None => &words[..],
        };
        body(Slot { domain: domain.id(), extras, text, ..Slot::new(tag, ticks()) })
    })
}

#[inline(always)]
fn ranges_of(all: &mut Vec<Ranges>, domain: Domain) -> &mut Ranges {
    let place = domain.id() as usize;
    if all.len() <= place {
        all.resize(place + 1, Ranges::NONE);
    }
    &mut all[place]
}

#[inline(always)]
pub extern "C" fn push_in<M: Message>(domain: Domain, message: M) -> c_int {
    let is_captured = is_captured(message);
    thread::with(|thread| {
        let ranges = ranges_of(&mut thread.ranges, domain);
        let starts_capture = is_captured && ranges.captured_depth.is_none();
        if starts_capture {
            // First, so that attaching CUPTI is no part of the range.
            control::capture_range(true);
        }
        let depth = with_slot(Tag::Push, domain, message, |slot| ranges.push(&mut thread.slots, slot));
        if starts_capture {
            ranges.captured_depth = Some(depth);
        }
        depth as c_int
    })
}

#[inline(always)]
pub extern "C" fn pop_in(domain: Domain) -> c_int {
    let depth = thread::with(|thread| {
        let slot = Slot { domain: domain.id(), ..Slot::new(Tag::Pop, ticks()) };
        let ranges = thread.ranges.get_mut(slot.domain as usize)?;
        let depth = ranges.pop(&mut thread.slots, slot)?;
        if ranges.captured_depth.take_if(|captured| *captured == depth).is_some() {
            control::capture_range(false);
        }
        Some(depth)
    });
    depth.map_or(NOTHING_OPEN, |depth| depth as c_int)
}

/// A range that ends now, and that only now proves worth having. It begins no earlier than the thread's last event.
pub fn range_since(start: u64, domain: Domain, name: &[u8]) {
    if gate::is_open() {
        thread::with(|thread| {
            let slot = Slot { domain: domain.id(), text: name, ..Slot::new(Tag::Push, start) };
            ranges_of(&mut thread.ranges, domain).push(&mut thread.slots, slot)
        });
        pop_in(domain);
    }
}

pub extern "C" fn mark_in<M: Message>(domain: Domain, message: M) {
    // The session sets the gate as it begins.
    if guard(process::start).is_some() && gate::is_open() {
        thread::with(|thread| with_slot(Tag::Mark, domain, message, |slot| thread.slots.write(slot)));
    }
}

pub extern "C" fn start_in<M: Message>(domain: Domain, message: M) -> u64 {
    let captured = is_captured(message).then(|| control::capture_range(true)).map_or(0, |()| CAPTURED);
    thread::with(|thread| {
        message.read(|text, attributes| {
            let number = LAST_RANGE.fetch_add(FIRST_RANGE, Relaxed) + FIRST_RANGE;
            let range = number | captured | u64::from(gate::stretch().0) & STRETCH_BITS;
            let [first, second, third] = attributes.to_words();
            let extras = &[first, second, third, range.to_le_bytes()];
            let slot = Slot { domain: domain.id(), extras, text, ..Slot::new(Tag::Start, ticks()) };
            if thread.slots.write(slot) { range } else { captured }
        })
    })
}

pub extern "C" fn end(range: u64) {
    if range >= FIRST_RANGE {
        let stretch = gate::stretch();
        let is_unwanted = stretch.is_gap() && (range ^ u64::from(stretch.0)) & STRETCH_BITS == 0;
        let slot = Slot { extras: &[range, is_unwanted.into()].map(u64::to_le_bytes), ..Slot::new(Tag::End, ticks()) };
        thread::with(|thread| thread.slots.write(slot));
    }
    if range & CAPTURED != 0 {
        control::capture_range(false);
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
