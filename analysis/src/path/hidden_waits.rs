//! Waits of the host for the GPU that are no call in the trace. JAX sleeps until a host function wakes it, and some
//! profilers record no synchronise.

use cuflow_format::Interval;
use cuflow_meaning::{CallKind, omits_waits};

use super::events::{Call, Events};
use super::label::Labels;

const SHORTEST: i64 = 200_000;

/// A pause between calls holds a wait if the GPU runs dry in its later half.
pub fn add(events: &mut Events, labels: &mut Labels) {
    let always_may_wait = omits_waits(&events.process.producer);
    if !always_may_wait && events.calls.iter().all(|call| call.kind != CallKind::HostFunction) {
        return;
    }
    events.calls.sort_by_key(|call| call.time.start);
    let mut work = Vec::from_iter(events.work.iter().map(|work| (work.issued, work.time.end)));
    work.sort_unstable();
    let (mut work, name) = (work.into_iter().peekable(), labels.strings.intern("(a wait with no call)"));
    let (mut host_until, mut gpu_until, mut waits) = (i64::MIN, i64::MIN, Vec::new());
    let end = events.thread_ends.iter().map(|(&thread, &end)| (end, thread)).max();
    let resumptions = events.calls.iter().skip(1).map(|next| (next.time.start, next.thread)).chain(end);
    for (last, (resumed, thread)) in events.calls.iter().zip(resumptions) {
        host_until = host_until.max(last.time.end);
        let issued = std::iter::from_fn(|| work.next_if(|&(issued, _)| issued <= host_until));
        gpu_until = issued.map(|(_, end)| end).fold(gpu_until, i64::max);
        let (waited, rest) = (gpu_until.saturating_sub(host_until), resumed.saturating_sub(gpu_until));
        let may_wait = always_may_wait || last.kind == CallKind::HostFunction;
        if may_wait && waited >= SHORTEST && (0..waited).contains(&rest) {
            let wait = Call::new(Interval::new(host_until, gpu_until), thread, name);
            waits.push(Call { kind: CallKind::StreamSync, is_guessed: true, ..wait });
        }
    }
    events.calls.extend(waits);
}
