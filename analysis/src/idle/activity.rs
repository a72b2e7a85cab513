//! Cuts an idle gap into what the launching thread was doing during it.

use cuflow_format::Interval;
use cuflow_timeline::Launch;

use crate::gpus::Pauses;
use crate::host::{Activity, Cause, Threads};

/// Work starts within this long of its launch's return, unless something holds it back.
const LAUNCH_LATENCY: i64 = 20_000;

/// An activity, and how much of a gap it took.
pub(super) type TimedActivity = (Activity, i64);

/// A gap, and the launch that ended it.
pub(super) struct IdleGap {
    pub gap: Interval,
    /// The part of the gap that is to be explained.
    pub part: Interval,
    pub launch: Option<Launch>,
    /// The work's [`cuflow_timeline::Event::phase_thread`].
    pub phase_thread: Option<i64>,
}

impl IdleGap {
    /// Appends the thread's activities during `part`. Their lengths add up to `part`, minus the time that was not
    /// recorded.
    #[inline(always)]
    pub fn explain(&self, threads: &mut impl Threads, pauses: &Pauses, breakdown: &mut Vec<TimedActivity>) {
        let (part, paused) = (self.part, pauses.hidden(self.gap));
        // If recording was paused during the gap, neither the next launch nor the reason for its delay is known.
        let Some(launch) = self.launch.filter(|_| paused == 0) else {
            return breakdown.push((Activity::bare(Cause::Unknown), (part.duration() - paused).max(0)));
        };
        let launched = launch.end.clamp(part.start, part.end);
        let mut rest = part.end - launched;
        if launched > part.start {
            let own = threads.advance(launch.thread, part.end);
            let phase_thread = self.phase_thread.map(|thread| threads.advance(thread, part.end));
            let phase_thread = phase_thread.map(|handle| threads.get(handle));
            threads.get(own).during(
                Interval::new(part.start, launched),
                #[inline(always)]
                |time, own| match phase_thread {
                    // A thread with no phase, such as PyTorch's for backward, takes the phase of the thread that it
                    // works for.
                    Some(phase_thread) if own.phase().is_none() => phase_thread.during(time, |time, other| {
                        let activity = if own == Activity::default() { other } else { own.in_phase(other.phase()) };
                        breakdown.push((activity, time.duration()));
                    }),
                    _ => breakdown.push((own, time.duration())),
                },
            );
            let latency = rest.min(LAUNCH_LATENCY);
            match breakdown.last_mut() {
                Some((activity, length)) if activity.cause() != Cause::Host => *length += latency,
                _ => breakdown.push((Activity::bare(Cause::Launch), latency)),
            }
            rest -= latency;
        }
        breakdown.extend((rest > 0).then_some((Activity::bare(Cause::Queued), rest)));
    }
}
