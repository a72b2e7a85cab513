//! Threads that wait for each other, as for a lock or a free buffer. One goes on when another's wait for the GPU has ended.

use cuflow_format::Interval;

use super::events::{Events, STALL};
use super::hidden_waits::{POLL_ERROR_PART, is_a_habit, start_of_last_phase};

pub struct WakeUp {
    /// The other thread's call, in [`Events::calls`]. The sleep ends with it.
    pub cause: usize,
    pub time: Interval,
}

/// For the calls of threads that take turns, in their order. `waits` are the long waits of all threads, in order of end.
pub fn find(events: &Events, own: &[usize], waits: &[usize]) -> Vec<WakeUp> {
    let (calls, mut sites) = (&events.calls, foldhash::HashMap::<_, (u64, Vec<WakeUp>)>::default());
    let cause_of = |next: usize, error: i64| {
        let ended = waits.partition_point(|&wait| calls[wait].time.end <= calls[next].time.start);
        waits[..ended].last().copied().filter(|&cause| calls[next].time.start - calls[cause].time.end <= error)
    };
    for &[last, next] in own.array_windows().filter(|_| !waits.is_empty()) {
        let (start, length) = (calls[last].time.end, calls[next].time.start - calls[last].time.end);
        if length >= STALL {
            let (pauses, fits) = sites.entry([last, next].map(|call| calls[call].name)).or_default();
            *pauses += 1;
            fits.extend(cause_of(next, (length / POLL_ERROR_PART).min(STALL)).map(|cause| {
                let time = Interval::new(start, calls[cause].time.end);
                WakeUp { cause, time: Interval::new(start_of_last_phase(events, calls[next].thread, time), time.end) }
            }));
        }
    }
    sites.retain(|_, (pauses, fits)| is_a_habit(fits.len() as u64, *pauses));
    // The pause before its first call is not seen.
    let first = own.first().filter(|&&first| sites.keys().any(|&[_, next]| next == calls[first].name));
    let first = first.and_then(|&first| cause_of(first, STALL));
    let mut all = Vec::from_iter(first.map(|cause| WakeUp { cause, time: Interval::at(calls[cause].time.end) }));
    all.extend(sites.into_values().flat_map(|(_, fits)| fits));
    all.sort_unstable_by_key(|wake_up| wake_up.time.end);
    all
}

/// Those of `calls` that may wake another thread.
pub fn long_waits<'a>(events: &'a Events, calls: &'a [usize]) -> impl Iterator<Item = usize> {
    calls.iter().copied().filter(|&call| {
        let call = &events.calls[call];
        call.time.duration() >= STALL
            && !call.is_guessed
            && (call.kind.is_sync() || events.blocking_copy(call).is_some())
    })
}
