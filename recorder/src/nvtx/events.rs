//! Ranges and marks.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_job::live::{Attributes, MpiCall, Slot, Tag};
use cuflow_job::settings::{Capture, WantedRange};

use super::abi::{Message, Text};
use super::names::Domain;
use crate::control::{gate, requests};
use crate::os::clock::ticks;
use crate::os::isolation::catch_panic;
use crate::session::process;
use crate::thread::{self, Thread};

/// What a pop returns when there was nothing to pop.
const NOTHING_OPEN: c_int = -1;

/// The number zero is never given out, so that it can stand for a start that was dropped.
static LAST_RANGE: AtomicU64 = AtomicU64::new(0);

/// The low bits of a range's id say whether `--capture` names it, and hold the low bits of the gate's generation.
const CAPTURED: u64 = 1 << 16;
const GENERATION_BITS: u64 = CAPTURED - 1;
const FIRST_RANGE: u64 = CAPTURED << 1;

#[inline(always)]
fn is_captured(message: impl Message) -> bool {
    match process::current().or_else(process::start).map(|session| &session.settings.capture) {
        Some(Some(Capture::Range(wanted))) => is_named(message, wanted),
        _ => false,
    }
}

#[cold]
fn is_named(message: impl Message, wanted: &WantedRange) -> bool {
    catch_panic(|| message.read(|name, _| wanted.matches(name)))
}

/// Calls `body` with the slot of a push or mark. Attributes take room only if there are some.
#[inline(always)]
fn with_slot<T>(tag: Tag, domain: Domain, message: impl Message, body: impl FnOnce(Slot) -> T) -> T {
    message.read(
        #[inline(always)]
        |text, attributes| {
            let (words, with_call);
            let extras = match message.nccl_call() {
                Some(call) => {
                    let ([a, b, c], [d, e, f, g]) = (attributes.to_words(), call.to_words());
                    with_call = [a, b, c, d, e, f, g];
                    &with_call[..]
                }
                None if attributes == Attributes::default() => &[],
                None => {
                    words = attributes.to_words();
                    &words[..]
                }
            };
            body(Slot { domain: domain.id(), extras, text, ..Slot::new(tag, ticks()) })
        },
    )
}

#[inline(always)]
fn record_push(thread: &mut Thread, mut slot: Slot, is_captured: bool) -> Option<u32> {
    let ranges = thread.ranges.of(slot.domain)?;
    let starts_capture = is_captured && ranges.captured_depth.is_none();
    if starts_capture {
        // First, so that attaching CUPTI is no part of the range.
        requests::capture_range(true);
        slot.ticks = ticks();
    }
    let depth = ranges.push(&mut thread.slots, slot);
    if starts_capture {
        ranges.captured_depth = Some(depth);
    }
    Some(depth)
}

#[inline(always)]
fn record_pop(thread: &mut Thread, slot: Slot) -> Option<u32> {
    let ranges = thread.ranges.of(slot.domain)?;
    let depth = ranges.pop(&mut thread.slots, slot)?;
    if ranges.captured_depth.take_if(|captured| *captured == depth).is_some() {
        requests::capture_range(false);
    }
    Some(depth)
}

/// For an event that a signal handler had to leave for later.
pub fn record_deferred(thread: &mut Thread, slot: Slot) {
    match slot.tag {
        Tag::Push => _ = record_push(thread, slot, is_captured(Text::of(slot.text))),
        Tag::Pop => _ = record_pop(thread, slot),
        _ => _ = thread.slots.write(slot),
    }
}

pub fn push_mpi(domain: Domain, name: &[u8], call: MpiCall, ticks: u64) {
    let ([a, b, c], [d, e, f]) = (Attributes::default().to_words(), call.to_words());
    let (is_captured, extras) = (is_captured(Text::of(name)), &[a, b, c, d, e, f]);
    let slot = Slot { domain: domain.id(), extras, text: name, ..Slot::new(Tag::Push, ticks) };
    thread::record(
        slot,
        #[inline(always)]
        |thread, slot| record_push(thread, slot, is_captured),
    );
}

#[inline(always)]
pub extern "C" fn push_in<M: Message>(domain: Domain, message: M) -> c_int {
    let is_captured = is_captured(message);
    let depth = with_slot(
        Tag::Push,
        domain,
        message,
        #[inline(always)]
        |slot| {
            thread::record(
                slot,
                #[inline(always)]
                |thread, slot| record_push(thread, slot, is_captured),
            )
        },
    );
    depth.unwrap_or(0) as c_int
}

/// Unless `name` is empty, the range gets that name.
#[inline(always)]
#[expect(clippy::redundant_closure, reason = "a function that is passed by name is not always inlined")]
pub fn pop_as(domain: Domain, name: &[u8], ticks: u64) -> c_int {
    let slot = Slot { domain: domain.id(), text: name, ..Slot::new(Tag::Pop, ticks) };
    thread::record(
        slot,
        #[inline(always)]
        |thread, slot| record_pop(thread, slot),
    )
    .map_or(NOTHING_OPEN, |depth| depth as c_int)
}

#[inline(always)]
pub extern "C" fn pop_in(domain: Domain) -> c_int {
    pop_as(domain, &[], ticks())
}

/// Records a range after the fact, from `start` until now. It begins no earlier than the thread's last event.
pub fn range_since(start: u64, domain: Domain, name: &[u8]) {
    if gate::is_open() {
        let slot = Slot { domain: domain.id(), text: name, ..Slot::new(Tag::Push, start) };
        thread::record(slot, |thread, slot| record_push(thread, slot, false));
        pop_in(domain);
    }
}

#[expect(clippy::redundant_closure, reason = "a function that is passed by name is not always inlined")]
pub extern "C" fn mark_in<M: Message>(domain: Domain, message: M) {
    // The session sets the gate as it begins.
    match process::start() {
        Some(_) if gate::is_open() => {
            _ = with_slot(
                Tag::Mark,
                domain,
                message,
                #[inline(always)]
                |slot| thread::write(slot),
            )
        }
        Some(_) => {}
        None => process::count_dropped(),
    }
}

pub extern "C" fn start_in<M: Message>(domain: Domain, message: M) -> u64 {
    let captured = is_captured(message).then(|| requests::capture_range(true)).map_or(0, |()| CAPTURED);
    message.read(
        #[inline(always)]
        |text, attributes| {
            let number = LAST_RANGE.fetch_add(FIRST_RANGE, Relaxed) + FIRST_RANGE;
            let range = number | captured | u64::from(gate::generation().0) & GENERATION_BITS;
            let [first, second, third] = attributes.to_words();
            let extras = &[first, second, third, range.to_le_bytes()];
            let slot = Slot { domain: domain.id(), extras, text, ..Slot::new(Tag::Start, ticks()) };
            if thread::write(slot) { range } else { captured }
        },
    )
}

/// Unless `name` is empty, the range gets that name.
#[inline(always)]
pub fn end_as(range: u64, name: &[u8]) {
    if range >= FIRST_RANGE {
        let generation = gate::generation();
        let is_unwanted = generation.is_gap() && (range ^ u64::from(generation.0)) & GENERATION_BITS == 0;
        let extras = &[range.to_le_bytes(), u64::from(is_unwanted).to_le_bytes()];
        thread::write(Slot { extras, text: name, ..Slot::new(Tag::End, ticks()) });
    }
    if range & CAPTURED != 0 {
        requests::capture_range(false);
    }
}

pub extern "C" fn end(range: u64) {
    end_as(range, &[]);
}

pub extern "C" fn end_in(_: Domain, range: u64) {
    end(range);
}

pub extern "C" fn push<M: Message>(message: M) -> c_int {
    crate::pytorch::push_with_line(message).unwrap_or_else(|| push_in(Domain::DEFAULT, message))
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
