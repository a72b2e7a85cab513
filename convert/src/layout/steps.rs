//! Draws a process's steps on a track of their own.

use cuflow_timeline::{SelectedSteps, StepOrigin};

use super::{Canvas, Mark, Place};

pub const CATEGORY: &str = "step";

pub(super) fn draw(SelectedSteps { steps, reached, .. }: &SelectedSteps, canvas: &mut Canvas) {
    // The track would only repeat the stream's.
    if steps.origin == StepOrigin::Inferred(1) && steps.all.len() > 10_000 {
        return;
    }
    for (place, step) in steps.all.iter().enumerate().take(reached.end).skip(reached.start) {
        let slot = canvas.tracks.slot(Place::Steps, |_| 0);
        let name = format!("step {}{}", step.number, if place < steps.warm_up { " (warm-up)" } else { "" });
        canvas.draw(slot, step.time.start, Mark::Begin { name, category: CATEGORY });
        canvas.draw(slot, step.time.end, Mark::End);
    }
}
