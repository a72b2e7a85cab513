//! NVTX's extension for structured payloads. Their schemas are read for where NCCL keeps what it says of a call.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use cuflow_format::live::Attributes;

use super::abi::{Message, ModuleInfo, PayloadData, SchemaAttributes};
use super::events::{end, mark_in, pop_in, push_in, start_in};
use super::names::Domain;
use crate::guard;
use crate::process::with_names;

const MODULE: u16 = 2;
const FIRST_DYNAMIC_ID: u64 = 1 << 32;
/// Which of a schema's attributes are set.
const HAS_NAME: u64 = 1 << 1;
const HAS_ENTRIES: u64 = 1 << 4;
const HAS_COUNT: u64 = 1 << 5;
const HAS_ID: u64 = 1 << 8;
/// A client that registers a schema for each event must not fill the memory.
const MAX_SCHEMAS: usize = 4096;

/// By domain and id.
pub type Schemas = BTreeMap<(u32, u64), Schema>;

/// With the offsets of the entries that NCCL's calls have.
#[derive(Clone, Copy, Default)]
pub struct Schema {
    name: &'static [u8],
    pub communicator: Option<usize>,
    pub bytes: Option<usize>,
    pub peer: Option<usize>,
}

/// Points a client's functions at ours. NCCL ends some ranges only through them.
///
/// # Safety
/// `module` must be NVTX's.
pub unsafe fn install(module: &ModuleInfo) {
    if module.moduleId != MODULE || module.segmentsCount == 0 {
        return;
    }
    let functions = [
        (0, register_schema as *const c_void),
        (2, mark as _),
        (3, push as _),
        (4, pop as _),
        (5, start as _),
        (6, end_range as _),
    ];
    // SAFETY: there is a first segment, and it has `slotCount` places for functions.
    unsafe {
        let segment = &*module.segments;
        for (id, function) in functions.into_iter().filter(|&(id, _)| id < segment.slotCount) {
            segment.functionSlots.add(id).write(function);
        }
    }
}

/// Returns its id, or zero.
extern "C" fn register_schema(domain: Domain, attributes: Option<&SchemaAttributes>) -> u64 {
    let register = || {
        let attributes = attributes?;
        let has = |field| attributes.fieldMask & field != 0;
        let mut schema = Schema::default();
        let count = Some(attributes.numEntries).filter(|&count| has(HAS_COUNT) && count > 0).unwrap_or(usize::MAX);
        if domain.is_nccl() && has(HAS_ENTRIES) && !attributes.entries.is_null() {
            // SAFETY: there are `count` entries, or else they end with one of no type.
            let entries = (0..count).map(|place| unsafe { &*attributes.entries.add(place) });
            for entry in entries.take_while(|entry| entry._type != 0) {
                entry.name.read(|name, _| match name {
                    b"NCCL communicator ID" => schema.communicator = Some(entry.offset as usize),
                    b"Message size [bytes]" => schema.bytes = Some(entry.offset as usize),
                    b"Peer rank" => schema.peer = Some(entry.offset as usize),
                    _ => {}
                });
            }
        }
        with_names(|names| {
            let schemas = Some(&mut names.schemas).filter(|schemas| schemas.len() < MAX_SCHEMAS)?;
            let chosen = Some(attributes.schemaId).filter(|&id| has(HAS_ID) && id != 0);
            let id = chosen.unwrap_or(FIRST_DYNAMIC_ID + schemas.len() as u64);
            schemas.entry((domain.id(), id)).or_insert_with(|| {
                let name = has(HAS_NAME).then(|| attributes.name.read(|name, _| &*name.to_vec().leak()));
                Schema { name: name.unwrap_or_default(), ..schema }
            });
            Some(id)
        })
    };
    guard(register).unwrap_or(0)
}

impl PayloadData {
    pub fn schema(&self, domain: Domain) -> Option<Schema> {
        with_names(|names| names.schemas.get(&(domain.id(), self.schemaId)).copied())
    }

    pub fn bytes_at<const N: usize>(&self, offset: Option<usize>) -> Option<[u8; N]> {
        let offset = offset.filter(|offset| offset.saturating_add(N) <= self.size && !self.payload.is_null())?;
        // SAFETY: the bytes lie within the payload, which outlives the NVTX call.
        Some(unsafe { self.payload.byte_add(offset).cast::<[u8; N]>().read() })
    }
}

/// An event that has only payloads is named after the schema of the first.
#[derive(Clone, Copy)]
struct SchemaName(&'static [u8]);

impl SchemaName {
    fn of(domain: Domain, payloads: *const PayloadData, count: usize) -> Self {
        // SAFETY: NVTX's caller gives `count` payloads.
        let first = unsafe { if count > 0 { payloads.as_ref() } else { None } };
        Self(guard(|| first?.schema(domain)).map_or(&[], |schema| schema.name))
    }
}

impl Message for SchemaName {
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        body(self.0, Attributes::default())
    }
}

extern "C" fn mark(domain: Domain, payloads: *const PayloadData, count: usize) {
    mark_in(domain, SchemaName::of(domain, payloads, count));
}

extern "C" fn push(domain: Domain, payloads: *const PayloadData, count: usize) -> c_int {
    push_in(domain, SchemaName::of(domain, payloads, count))
}

extern "C" fn pop(domain: Domain, _: *const PayloadData, _: usize) -> c_int {
    pop_in(domain)
}

extern "C" fn start(domain: Domain, payloads: *const PayloadData, count: usize) -> u64 {
    start_in(domain, SchemaName::of(domain, payloads, count))
}

extern "C" fn end_range(_: Domain, range: u64, _: *const PayloadData, _: usize) {
    end(range);
}
