//! The streams and events that a call names, from its parameters.

use cuflow_format::{Correlation, Dependency, DependencyKind};
use cuflow_job::live::RowWords;

use super::roles::{self, Role};
use crate::cupti::abi::{CallbackData, SUCCESS};
use crate::cupti::library::{Cupti, Handle};
use crate::light::{LEGACY_STREAM, PER_THREAD_STREAM, STREAM_NON_BLOCKING};
use crate::os::clock::ticks;
use crate::os::isolation::preserving_errno;
use crate::session::{Session, process};
use crate::thread::slot_writer::SlotWriter;

/// # Safety
/// `data` must be what CUPTI passed at the exit of a call with this role that has succeeded, so that its handles are valid.
#[inline(never)]
pub unsafe fn write(slots: &mut SlotWriter, cupti: &Cupti, role: Role, data: &CallbackData, correlation: u32) {
    let (kind, parameters) = (roles::dependency(role), data.functionParams.cast::<Handle>());
    if parameters.is_null() {
        return;
    }
    // SAFETY: the parameters of these functions begin with the handles, and the flags, that are read for each kind.
    let (stream, event) = unsafe {
        match kind {
            DependencyKind::Record => (Some(*parameters.add(1)), Some(*parameters)),
            DependencyKind::StreamWait => (Some(*parameters), Some(*parameters.add(1))),
            DependencyKind::StreamSync | DependencyKind::HostFunction => (Some(*parameters), None),
            DependencyKind::EventSync => (None, Some(*parameters)),
            DependencyKind::BlockingStream
                if role & roles::LACKS_FLAGS != 0 || *parameters.add(1).cast::<u32>() & STREAM_NON_BLOCKING == 0 =>
            {
                (Some(*(*parameters).cast::<Handle>()), None)
            }
            _ => return,
        }
    };
    let is_per_thread = role & roles::IS_PER_THREAD != 0;
    let id_of = |stream: Handle| match (process::current().and_then(Session::light), stream.addr()) {
        (None, _) => stream_id(cupti, data.context, stream, is_per_thread),
        (Some(light), 0) => light.stream_id(if is_per_thread { PER_THREAD_STREAM } else { LEGACY_STREAM }),
        (Some(light), stream) => light.stream_id(stream),
    };
    let row = Dependency {
        correlation: Some(Correlation(correlation.into())),
        kind,
        stream: stream.and_then(id_of),
        event: event.map_or(0, |event| event.addr() as u64),
        ..Dependency::default()
    };
    slots.write(RowWords::of(&row).slot(ticks(), &[]));
}

pub fn stream_id(cupti: &Cupti, current: Handle, stream: Handle, is_per_thread: bool) -> Option<u32> {
    // A default stream is that of the current context. Any other may belong to another GPU's.
    let (context, stream, is_per_thread) = match stream.addr() {
        0 => (current, stream, is_per_thread),
        LEGACY_STREAM | PER_THREAD_STREAM => (current, Handle::default(), stream.addr() == PER_THREAD_STREAM),
        _ => (Handle::default(), stream, false),
    };
    let mut id = 0;
    // SAFETY: CUDA has just accepted the stream, CUPTI is attached, and `id` is valid to write.
    let result = preserving_errno(|| unsafe { (cupti.get_stream_id)(context, stream, is_per_thread.into(), &mut id) });
    (result == SUCCESS).then_some(id)
}
