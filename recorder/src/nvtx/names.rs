//! Domains, registered strings, and the names of categories, threads, devices and streams.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use cuflow_format::{Encoder, Label, Subject};
use cuflow_job::live::{MAX_DOMAIN, Slot, Tag};

use super::abi::{Message, ResourceAttributes};
use super::strings::{ADDRESS_BITS, StoredBytes, hash_of};
use super::table::Table;
use crate::os::clock;
use crate::os::ffi::thread_id;
use crate::os::isolation::{catch_panic, preserving_errno};
use crate::os::signals::{self, Caller};
use crate::session::{Session, process};
use crate::thread;

/// Maps the hash of a domain's name to its number (high bits) and the name's address (low bits). Libraries that use the
/// same name share a domain.
static DOMAINS: Table<{ 1 << 17 }> = Table::new();
static LAST_DOMAIN: AtomicU32 = AtomicU32::new(0);
/// The address of each category's name, by domain and category.
static CATEGORIES: Table<{ 1 << 16 }> = Table::new();

/// The handle holds the domain's number, and in a higher bit whether it is NCCL's.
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

/// The domains and categories that this process has named, or its parent before the fork.
pub struct Names;

impl Names {
    pub fn describe(&self, events: &mut Encoder) {
        self.describe_at(0, events);
    }

    pub fn describe_at(&self, time: i64, events: &mut Encoder) {
        let domains = DOMAINS.iter().map(|(_, name)| (Subject::Domain, (name >> ADDRESS_BITS) as u32, None, name));
        let categories =
            CATEGORIES.iter().map(|(key, name)| (Subject::Category, key as u32, Some((key >> 32) as u32), name));
        for (subject, id, parent, name) in domains.chain(categories) {
            // SAFETY: both tables hold addresses of stored strings.
            let name = unsafe { StoredBytes::at(name) }.map_or(&[][..], StoredBytes::bytes);
            events.push_with(|labels| Label { subject, id: id.into(), parent, name: labels.text(name), time });
        }
    }
}

fn label(subject: Subject, id: u32, parent: Option<u32>, text: &[u8]) {
    let extras = &[subject as u64, id.into(), parent.map_or(0, |parent| u64::from(parent) + 1)].map(u64::to_le_bytes);
    thread::write(Slot { extras, text, ..Slot::new(Tag::Label, clock::ticks()) });
}

/// Libraries name things as they load. That alone makes no file: a session starts by describing [`Names`].
fn label_if_recording(subject: Subject, id: u32, parent: Option<u32>, text: &[u8]) {
    if process::has_begun() {
        label(subject, id, parent, text);
    }
}

pub extern "C" fn create_domain<M: Message>(name: M) -> Domain {
    catch_panic(|| {
        name.read(|name, _| {
            let key = hash_of(name);
            let id = DOMAINS.get(key).or_else(|| add_domain(key, name)).map_or(0, |entry| entry >> ADDRESS_BITS);
            Domain(id as usize | if name == b"NCCL" { Domain::NCCL } else { 0 })
        })
    })
}

/// None once all numbers are taken.
fn add_domain(key: u64, name: &[u8]) -> Option<u64> {
    let id = LAST_DOMAIN.fetch_update(SeqCst, SeqCst, |last| (last < MAX_DOMAIN).then_some(last + 1)).ok()? + 1;
    let entry = DOMAINS.insert(key, u64::from(id) << ADDRESS_BITS | StoredBytes::new(name)?.address())?;
    label_if_recording(Subject::Domain, (entry >> ADDRESS_BITS) as u32, None, name);
    Some(entry)
}

pub extern "C" fn register<M: Message>(_: Domain, string: M) -> Option<StoredBytes> {
    catch_panic(|| string.read(|string, _| StoredBytes::new(string)))
}

pub extern "C" fn name_category_in<M: Message>(domain: Domain, category: u32, name: M) {
    catch_panic(|| {
        name.read(|name, _| {
            let entry = CATEGORIES.value(u64::from(domain.id()) << 32 | u64::from(category));
            match entry.and_then(|entry| Some((entry, StoredBytes::new(name)?.address()))) {
                Some((entry, address)) if entry.swap(address, SeqCst) == address => {}
                Some(_) => label_if_recording(Subject::Category, category, Some(domain.id()), name),
                // There is no room to remember it until a session starts.
                None => label(Subject::Category, category, Some(domain.id()), name),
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
    name_object(Subject::Thread, Some(if id == posix { thread_id() } else { id }), name);
}

pub extern "C" fn name_device<M: Message>(device: c_int, name: M) {
    name_object(Subject::Device, device.try_into().ok(), name);
}

pub extern "C" fn name_context<M: Message>(context: *mut c_void, name: M) {
    name_object(Subject::Context, query_cuda(|session| session.gpu.get()?.context_id(context)), name);
}

pub extern "C" fn name_stream<M: Message>(stream: *mut c_void, name: M) {
    let id = |session: &Session| match session.light() {
        Some(light) => light.stream_id(stream.addr()),
        None => session.gpu.get()?.stream_id(stream),
    };
    name_object(Subject::Stream, query_cuda(id), name);
}

/// Returns None in a signal handler, which may have interrupted CUDA or CUPTI while they hold a lock.
fn query_cuda(query: impl FnOnce(&Session) -> Option<u32>) -> Option<u32> {
    preserving_errno(|| {
        let session = process::current().filter(|it| it.gpu.get().is_some() || it.light().is_some())?;
        if signals::caller() != Caller::Ordinary {
            process::count_dropped();
            return None;
        }
        signals::deferring(|| query(session))
    })
}

fn name_object(subject: Subject, id: Option<u32>, name: impl Message) {
    catch_panic(|| id.map(|id| name.read(|name, _| label(subject, id, None, name))));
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
