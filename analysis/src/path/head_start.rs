//! A change alters how far the host runs ahead of the GPU. A long loop settles, but a few steps would count the difference.

use super::Model;
use super::graph::{NodeId, Replay};
use super::steps::StepNodes;

/// A smaller part of the steps' time is not worth another replay.
const NOTABLE_PART: i64 = 200;

/// Steps in a row.
#[derive(Clone, Copy)]
struct Run<'m>(&'m [StepNodes]);

impl Run<'_> {
    /// With the gap before each step.
    fn time(self, times: &[i64]) -> i64 {
        self.0.iter().flat_map(|step| [step.gap(times), step.duration(times)]).fold(0, i64::saturating_add)
    }

    fn host_time(self, times: &[i64]) -> i64 {
        let ends = self.0[0].on_host.zip(self.0[self.0.len() - 1].on_host);
        ends.map_or(0, |([start, _], [_, end])| times[end as usize].saturating_sub(times[start as usize]))
    }

    /// What it would take beyond its time in `changed`, if the host's pace is that in `host`. Only a head start that the
    /// trace had and did not use up counts. One that the change itself builds up may rightly hide a stall.
    fn lacking(self, measured: &[i64], changed: &[i64], host: &[i64]) -> i64 {
        let first = self.0[0];
        let at = |node: NodeId| measured[node as usize];
        let had =
            first.on_host.map_or(0, |[start, _]| at(first.before.unwrap_or(first.start)).saturating_sub(at(start)));
        let used = |host, steps| self.host_time(host).saturating_sub(self.time(steps));
        used(host, changed).min(had).saturating_sub(used(measured, measured).max(0)).max(0)
    }

    /// By how much the work that it gives its busiest stream is longer than itself.
    fn overrun(self, main_work: &[NodeId], times: &[i64]) -> i64 {
        let (mut busy, mut until) = (0i64, i64::MIN);
        for &node in &main_work[self.0[0].main_work[0]..self.0[self.0.len() - 1].main_work[1]] {
            let (start, end) = (times[node as usize].max(until), times[node as usize + 1].max(until));
            (busy, until) = (busy.saturating_add(end.saturating_sub(start).max(0)), end);
        }
        busy.saturating_sub(self.time(times)).max(0)
    }

    /// Shortens the first step by up to `most`, but not below the shortest of the others.
    fn start_later(self, times: &mut [i64], most: i64) {
        let (first, shortest) = (self.0[0], self.0[1..].iter().map(|step| step.duration(times)).min());
        let shift = most.min(first.duration(times) - shortest.unwrap_or(0)).max(0);
        for node in first.before.into_iter().chain([first.start]) {
            times[node as usize] += shift;
        }
    }
}

impl Model {
    fn runs(&self) -> impl Iterator<Item = Run<'_>> {
        self.steps.chunk_by(|earlier, step| step.follows(earlier)).map(Run)
    }

    /// Without waits, each step runs beside the work of the one before. The first of a trace has none before it, and would
    /// gain less than in a loop, so it is started late enough to gain as much as the others, or to be as short.
    pub(super) fn start_with_a_queue(&self, times: &mut [i64]) {
        for run in self.runs().filter(|run| run.0.len() > 2) {
            let gain = |step: &StepNodes| step.duration(&self.graph.times) - step.duration(times);
            let lacking = run.0[1..].iter().map(gain).min().unwrap_or(0).saturating_sub(gain(&run.0[0]));
            run.start_later(times, lacking);
        }
    }

    /// The last step may leave work to the next, which is not counted. A loop can do so only while its GPU has time to spare.
    pub(super) fn keep_to_the_gpu(&self, times: &mut [i64]) {
        for run in self.runs() {
            let lacking = run.overrun(&self.main_work, times) - run.overrun(&self.main_work, &self.graph.times);
            let end = &mut times[run.0[run.0.len() - 1].end as usize];
            *end = end.saturating_add(lacking.max(0));
        }
    }

    /// While a faster GPU works off the host's head start, steps are quicker than the host could keep up.
    /// Only `from_rest`, a replay with no head start, shows the host's pace, since a full queue may have held it back.
    pub(super) fn keep_to_the_host(&self, replay: Replay, from_rest: impl FnOnce() -> Replay) -> Replay {
        let lacking = |run: Run, host: &Replay| run.lacking(&self.graph.times, &replay.times, &host.times);
        let is_too_quick =
            |host: &Replay| self.runs().any(|run| lacking(run, host) > run.time(&replay.times) / NOTABLE_PART);
        let Some(mut settled) = is_too_quick(&replay).then(from_rest).filter(is_too_quick) else { return replay };
        for run in self.runs() {
            // The first step now also fills the queue, which a loop does only once.
            let time = run.time(&replay.times).saturating_add(lacking(run, &settled));
            let filling = run.time(&settled.times).saturating_sub(time);
            run.start_later(&mut settled.times, filling);
        }
        settled
    }
}
