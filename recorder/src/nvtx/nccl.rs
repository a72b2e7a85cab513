//! Gives each of NCCL's calls its identity. All ranks make the collectives of a communicator in one order, so to
//! count them here gives each a number that all agree on. They are counted while recording is off too.

use std::cell::Cell;
use std::ffi::c_int;

use cuflow_format::live::{Attributes, NcclCall};

use super::abi::{Attributed, Message};
use super::events;
use super::names::Domain;
use crate::guard;
use crate::process::with_names;

thread_local! {
    /// How many of `ncclGroupStart` are open, and the calls since the outermost.
    static GROUP: Cell<(u32, Option<NcclCall>)> = const { Cell::new((0, None)) };
}

#[derive(Clone, Copy)]
struct Identified(Attributed, Option<NcclCall>);

impl Message for Identified {
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        self.0.read(body)
    }

    fn nccl_call(self) -> Option<NcclCall> {
        self.1
    }
}

/// `nvtxDomainRangePushEx`.
pub extern "C" fn push_in_any(domain: Domain, message: Attributed) -> c_int {
    if domain.is_nccl() { push(domain, message) } else { events::push_in(domain, message) }
}

#[cold]
#[inline(never)]
fn push(domain: Domain, message: Attributed) -> c_int {
    let call = guard(|| message.read(|function, _| grouped(function, identify(domain, function, message))));
    events::push_in(domain, Identified(message, call))
}

fn identify(domain: Domain, function: &[u8], message: Attributed) -> Option<NcclCall> {
    let payload = message.first_payload()?;
    let schema = payload.schema(domain)?;
    let bytes = u64::from_ne_bytes(payload.bytes_at(schema.bytes)?);
    let communicator = payload.bytes_at(schema.communicator).map_or(0, u64::from_ne_bytes);
    let peer = payload.bytes_at(schema.peer).map(u32::from_ne_bytes);
    let count =
        || with_names(|names| *names.collectives.entry(communicator).and_modify(|count| *count += 1).or_insert(1));
    // Only two ranks know of a send.
    let sequence = if communicator == 0 || peer.is_some() { 0 } else { count() };
    Some(NcclCall { operation: NcclCall::operation_of(function), communicator, bytes, sequence, peer, grouped: 0 })
}

/// The calls of a group launch nothing until its end, so that range speaks for them all.
fn grouped(function: &[u8], call: Option<NcclCall>) -> Option<NcclCall> {
    let (depth, so_far) = GROUP.get();
    match (function, call) {
        (b"ncclGroupStart", _) => GROUP.set((depth.saturating_add(1), so_far)),
        (b"ncclGroupEnd", _) if depth > 1 => GROUP.set((depth - 1, so_far)),
        (b"ncclGroupEnd", _) => return GROUP.take().1,
        (_, Some(call)) if depth > 0 => {
            GROUP.set((depth, Some(so_far.map_or(NcclCall { grouped: 1, ..call }, |first| joined(first, call)))));
        }
        _ => {}
    }
    call
}

fn joined(first: NcclCall, next: NcclCall) -> NcclCall {
    // Over several communicators it launches several kernels, and nothing tells which is whose.
    let is_alike = first.communicator == next.communicator;
    NcclCall {
        communicator: if is_alike { first.communicator } else { 0 },
        sequence: if is_alike { first.sequence } else { 0 },
        bytes: first.bytes.saturating_add(next.bytes),
        peer: first.peer.filter(|_| first.peer == next.peer),
        grouped: first.grouped.saturating_add(1),
        ..first
    }
}
