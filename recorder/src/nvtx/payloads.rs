//! NVTX's extension for structured payloads, which may give an event its name, category and colour.

use std::ffi::{c_int, c_void};

use cuflow_job::live::{Attributes, NcclCall};

use super::abi::{Attributed, Message, ModuleInfo, PayloadData, Text};
use super::events::{end_as, mark_in, pop_as, push_in, start_in};
use super::names::Domain;
use super::nccl;
use super::schemas::{Role, Schema, register_enum, register_schema, visit_entries};
use crate::os::isolation::catch_panic;

const MODULE: u16 = 2;

/// Points a client's functions at ours. NCCL ends some ranges only through them.
///
/// # Safety
/// `module` must be NVTX's.
pub unsafe fn install(module: &ModuleInfo) {
    if module.moduleId != MODULE || module.segmentsCount == 0 {
        return;
    }
    let functions =
        [register_schema as *const c_void, register_enum as _, mark as _, push as _, pop as _, start as _, end as _];
    // SAFETY: there is a first segment, and it has `slotCount` places for functions.
    unsafe {
        let segment = &*module.segments;
        for (id, function) in functions.into_iter().enumerate().take(segment.slotCount) {
            segment.functionSlots.add(id).write(function);
        }
    }
}

/// An event's attributes, and the values that its payloads override them with. If several do, the last wins.
#[derive(Clone, Copy, Default)]
struct Event {
    attributes: Attributed,
    text: Option<Text>,
    category: Option<u32>,
    color: Option<u32>,
    call: Option<NcclCall>,
}

impl Event {
    fn new(domain: Domain, attributes: Attributed, payloads: &[PayloadData]) -> Self {
        let mut event = Self { attributes, ..Self::default() };
        catch_panic(|| {
            visit_entries(domain, payloads, &mut |entry| match entry.role() {
                Role::Message => event.text = entry.text().or(event.text),
                Role::Category => event.category = entry.number().map(|it| it as u32).or(event.category),
                Role::Color => event.color = entry.number().map(|it| it as u32).or(event.color),
                _ => {}
            });
        });
        event
    }

    /// An event with no message is named after the schema of its first payload.
    fn of_payloads(domain: Domain, payloads: Payloads, count: usize) -> Self {
        let payloads = payloads.first(count);
        let event = Self::new(domain, Attributed::default(), payloads);
        let schema_name = || Some(Text::of(Schema::find(domain, payloads.first()?.schemaId)?.name()));
        Self { text: event.text.or_else(|| catch_panic(schema_name)), ..event }
    }
}

impl Message for Event {
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        self.attributes.read(|name, given| {
            let attributes = Attributes {
                category: self.category.unwrap_or(given.category),
                color: self.color.or(given.color),
                ..given
            };
            self.text.unwrap_or(Text::of(name)).read(|name, _| body(name, attributes))
        })
    }

    fn nccl_call(self) -> Option<NcclCall> {
        self.call
    }
}

/// `nvtxDomainRangePushEx`.
#[inline(always)]
pub extern "C" fn push_attributed_in(domain: Domain, attributes: Attributed) -> c_int {
    #[inline(never)]
    fn push_with_payloads(domain: Domain, attributes: Attributed) -> c_int {
        let payloads = attributes.payloads();
        let event = Event::new(domain, attributes, payloads);
        let identify = || event.read(|function, _| nccl::on_call(domain, function, payloads));
        push_in(domain, Event { call: domain.is_nccl().then(|| catch_panic(identify)).flatten(), ..event })
    }
    let is_plain = !domain.is_nccl() && !attributes.has_payloads();
    if is_plain { push_in(domain, attributes) } else { push_with_payloads(domain, attributes) }
}

pub extern "C" fn mark_attributed_in(domain: Domain, attributes: Attributed) {
    match attributes.payloads() {
        [] => mark_in(domain, attributes),
        payloads => mark_in(domain, Event::new(domain, attributes, payloads)),
    }
}

pub extern "C" fn start_attributed_in(domain: Domain, attributes: Attributed) -> u64 {
    match attributes.payloads() {
        [] => start_in(domain, attributes),
        payloads => start_in(domain, Event::new(domain, attributes, payloads)),
    }
}

pub extern "C" fn push_attributed(attributes: Attributed) -> c_int {
    push_attributed_in(Domain::DEFAULT, attributes)
}

pub extern "C" fn mark_attributed(attributes: Attributed) {
    mark_attributed_in(Domain::DEFAULT, attributes);
}

pub extern "C" fn start_attributed(attributes: Attributed) -> u64 {
    start_attributed_in(Domain::DEFAULT, attributes)
}

/// Only NVTX's callers make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Payloads(*const PayloadData);

impl Payloads {
    fn first<'a>(self, count: usize) -> &'a [PayloadData] {
        // SAFETY: it is not null, so the caller gives `count` payloads, which outlive the call.
        if self.0.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(self.0, count) } }
    }
}

extern "C" fn mark(domain: Domain, payloads: Payloads, count: usize) {
    mark_in(domain, Event::of_payloads(domain, payloads, count));
}

extern "C" fn push(domain: Domain, payloads: Payloads, count: usize) -> c_int {
    push_in(domain, Event::of_payloads(domain, payloads, count))
}

extern "C" fn pop(domain: Domain, payloads: Payloads, count: usize) -> c_int {
    let payloads = payloads.first(count);
    if domain.is_nccl() {
        catch_panic(|| nccl::forget_if_destroyed(domain, payloads));
    }
    Event::new(domain, Attributed::default(), payloads).read(|name, _| pop_as(domain, name, crate::os::clock::ticks()))
}

extern "C" fn start(domain: Domain, payloads: Payloads, count: usize) -> u64 {
    start_in(domain, Event::of_payloads(domain, payloads, count))
}

extern "C" fn end(domain: Domain, range: u64, payloads: Payloads, count: usize) {
    Event::new(domain, Attributed::default(), payloads.first(count)).read(|name, _| end_as(range, name));
}
