//! The critical path of steps, found by walking back through a replay.

use cuflow_format::Interval;
use cuflow_timeline::{ProcessIndex, View};

use super::Model;
use super::graph::{Edge, Lane, Replay};
use super::label::{LabelId, What};
use super::steps::StepNodes;
use crate::gpus::Processes;

impl Model {
    /// Gives `each` the parts of every step's path, from the last back: the step's position, an edge, and its time. With
    /// no edge, nothing is known of that time.
    ///
    /// One walk goes through steps in a row. Work that ends each of them may overlap the next, and so hold up only the last.
    fn walk(&self, replay: &Replay, steps: &[StepNodes], mut each: impl FnMut(usize, Option<&Edge>, i64)) {
        let times = &replay.times;
        let mut unwalked = steps.len();
        while let Some(mut at) = unwalked.checked_sub(1) {
            let (end, mut gap, mut left) = (steps[at].end, 0, steps[at].duration(times));
            self.graph.walk_back(replay, end, |edge, mut time| {
                loop {
                    let skipped = time.min(gap);
                    let own = left.min(time - skipped);
                    (own > 0).then(|| each(at, Some(edge), own));
                    (gap, left, time) = (gap - skipped, left - own, time - skipped - own);
                    if left > 0 || at == 0 || !steps[at].follows(&steps[at - 1]) {
                        return left > 0;
                    }
                    (gap, left) = (steps[at].gap(times).saturating_add(gap), steps[at - 1].duration(times));
                    at -= 1;
                }
            });
            // A step that the walk did not get into gets a new one.
            let is_untouched = at + 1 < unwalked && left > 0 && left == steps[at].duration(times);
            (left > 0 && !is_untouched).then(|| each(at, None, left));
            unwalked = at + usize::from(is_untouched);
        }
    }

    /// By label, the time on the path of `steps`.
    pub(super) fn path_by_label(&self, replay: &Replay, steps: &[StepNodes]) -> Vec<i64> {
        let mut times = vec![0i64; self.labels.all().len()];
        self.walk(replay, steps, |_, edge, time| {
            let sum = &mut times[edge.map_or(LabelId::LATE_START, |edge| edge.label).index()];
            *sum = sum.saturating_add(time);
        });
        times
    }

    /// The path of each step as it was measured, by the stream or the host code that it runs through.
    pub(super) fn path_slices(&self, view: &View) -> Vec<(ProcessIndex, Interval, String)> {
        /// Less on the host, or between operations, goes with its neighbour.
        const SHORTEST: i64 = 20_000;
        let (graph, processes, mut all) = (&self.graph, Processes::of(view), Vec::new());
        let (mut current, mut now, mut last) = (None, 0, None);
        self.walk(&self.replay_unchanged(), &self.steps, |at, edge, time| {
            let (step, Some(edge)) = (self.steps[at], edge) else { return };
            if current.replace(at) != Some(at) {
                (now, last) = (graph.time(step.end), None);
            }
            let (lane, label) = (graph.lanes[edge.to as usize], self.labels.all()[edge.label.index()]);
            let is_loader = label.what == What::Loader;
            let place = (lane, lane.stream.is_none().then(|| self.labels.phase_name(label.place)), is_loader);
            now -= time;
            let is_slight = time < SHORTEST && matches!(label.what, What::Delay(_) | What::Wait { .. } | What::Nothing);
            match all.last_mut().filter(|_| last == Some(place) || last.is_some() && is_slight) {
                Some((_, Interval { start, .. }, _)) => *start = now,
                None => {
                    let name = match place {
                        (Lane { stream: Some((device, stream)), .. }, ..) => {
                            format!("GPU {device} stream {stream}")
                        }
                        (.., true) => "loader's workers".into(),
                        (_, Some(Some(phase)), _) => format!("host in {phase}"),
                        _ => "host".into(),
                    };
                    let other = (lane.process != step.process).then(|| format!("{}: ", processes.label(lane.process)));
                    all.push((step.process, Interval::new(now, now + time), other.unwrap_or_default() + &name));
                    last = Some(place);
                }
            }
        });
        all.reverse();
        all
    }
}
