//! Domains, registered strings, and the names of categories, threads, devices and streams.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use cuflow_format::live::{MAX_DOMAIN, Slot, Tag};
use cuflow_format::{Encoder, Label, Subject};

use super::abi::{Message, Registered, ResourceAttributes};
use super::payloads::Schemas;
use crate::process::{self, with_names};
use crate::{clock, guard, thread};

/// The handle is the domain's number, and above that whether it is NCCL's.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Domain(usize);

impl Domain {
    pub const DEFAULT: Self = Self(0);
    const NCCL: usize = 1 << 32;

    #[inline(always)]
    pub fn is_nccl(self) -> bool {
        self.0 & Self::NCCL != 0
    }

    #[inline(always)]
    pub fn id(self) -> u32 {
        (self.0 as u32).min(MAX_DOMAIN)
    }
}

/// What a client registers once and then uses, also in a forked child.
pub struct Names {
    /// Libraries that create a domain of the same name share it.
    domains: BTreeMap<Vec<u8>, u32>,
    /// By domain and category.
    categories: BTreeMap<(u32, u32), Vec<u8>>,
    /// Some clients register a string again for each use.
    strings: BTreeMap<&'static [u8], &'static Registered>,
    pub(super) schemas: Schemas,
    /// How many each of NCCL's communicators has had.
    pub(super) collectives: BTreeMap<u64, u64>,
}

impl Names {
    pub const NONE: Self = Self {
        domains: BTreeMap::new(),
        categories: BTreeMap::new(),
        strings: BTreeMap::new(),
        schemas: BTreeMap::new(),
        collectives: BTreeMap::new(),
    };

    pub fn describe(&self, events: &mut Encoder) {
        let domains = self.domains.iter().map(|(name, &id)| (Subject::Domain, id, None, name));
        let categories =
            self.categories.iter().map(|(&(domain, id), name)| (Subject::Category, id, Some(domain), name));
        for (subject, id, parent, name) in domains.chain(categories) {
            events.push_with(|labels| Label { subject, id: id.into(), parent, name: labels.text(name), time: 0 });
        }
    }
}

fn label(subject: Subject, id: u32, parent: Option<u32>, text: &[u8]) {
    let extras = &[subject as u64, id.into(), parent.map_or(0, |parent| u64::from(parent) + 1)].map(u64::to_le_bytes);
    thread::with(|thread| thread.slots.write(Slot { extras, text, ..Slot::new(Tag::Label, clock::ticks()) }));
}

/// Libraries name things as they load. That alone makes no file: a session starts by describing [`Names`].
fn label_if_recording(subject: Subject, id: u32, parent: Option<u32>, text: &[u8]) {
    if process::current().is_some() {
        label(subject, id, parent, text);
    }
}

pub extern "C" fn create_domain<M: Message>(name: M) -> Domain {
    guard(|| {
        name.read(|name, _| {
            let (id, is_new) = with_names(|names| {
                let domains = &mut names.domains;
                match (domains.get(name), domains.len() as u32 + 1) {
                    (Some(&id), _) => (id, false),
                    (None, id @ ..=MAX_DOMAIN) => (*domains.entry(name.into()).or_insert(id), true),
                    (None, _) => (Domain::DEFAULT.id(), false),
                }
            });
            if is_new {
                label_if_recording(Subject::Domain, id, None, name);
            }
            Domain(id as usize | if name == b"NCCL" { Domain::NCCL } else { 0 })
        })
    })
}

pub extern "C" fn register<M: Message>(_: Domain, string: M) -> Option<&'static Registered> {
    guard(|| {
        string.read(|string, _| {
            with_names(|names| {
                let strings = &mut names.strings;
                strings.get(string).copied().or_else(|| {
                    let registered: &Registered = Box::leak(Box::new(Registered(string.to_vec().leak())));
                    Some(*strings.entry(registered.0).or_insert(registered))
                })
            })
        })
    })
}

pub extern "C" fn name_category_in<M: Message>(domain: Domain, category: u32, name: M) {
    guard(|| {
        name.read(|name, _| {
            let before = with_names(|names| names.categories.insert((domain.id(), category), name.into()));
            if before.as_deref() != Some(name) {
                label_if_recording(Subject::Category, category, Some(domain.id()), name);
            }
        });
    });
}

pub extern "C" fn name_category<M: Message>(category: u32, name: M) {
    name_category_in(Domain::DEFAULT, category, name);
}

pub extern "C" fn name_thread<M: Message>(id: u32, name: M) {
    // SAFETY: the call takes no argument. NVTX's documentation shows it as a way to name the calling thread.
    let posix = unsafe { libc::pthread_self() } as u32;
    name_thing(Subject::Thread, Some(if id == posix { thread::system_id() } else { id }), name);
}

pub extern "C" fn name_device<M: Message>(device: c_int, name: M) {
    name_thing(Subject::Device, device.try_into().ok(), name);
}

pub extern "C" fn name_context<M: Message>(context: *mut c_void, name: M) {
    name_thing(Subject::Context, guard(|| process::current()?.gpu.get()?.context_id(context)), name);
}

pub extern "C" fn name_stream<M: Message>(stream: *mut c_void, name: M) {
    name_thing(Subject::Stream, guard(|| process::current()?.gpu.get()?.stream_id(stream)), name);
}

fn name_thing(subject: Subject, id: Option<u32>, name: impl Message) {
    guard(|| id.map(|id| name.read(|name, _| label(subject, id, None, name))));
}

/// The newer way to name the same things. No handle is needed, since a name is never taken back.
pub extern "C" fn name_resource(_: Domain, resource: Option<&ResourceAttributes>) -> *const c_void {
    if let Some(resource) = resource {
        let (id, name) = (resource.identifier, resource.name());
        // The upper half is a class: generic, driver or runtime.
        match resource.identifierType {
            0x1_0003 | 0x1_0004 => name_thread(id as u32, name),
            0x4_0001 | 0x5_0000 => name_device(id as c_int, name),
            0x4_0002 => name_context(id as *mut c_void, name),
            0x4_0003 | 0x5_0001 => name_stream(id as *mut c_void, name),
            _ => {}
        }
    }
    std::ptr::null()
}
