//! The slowest step, if it is an outlier and the trace says why.

use cuflow_timeline::Line;

use super::{Evidence, Finding};
use crate::waste::{Moment, Waste};
use crate::words::{counted, time};

pub const RULE: &str = "slow_step";

/// Less is the scheduler's noise.
const LEAST_EXCESS: i64 = 1_000_000;

pub fn find(Evidence { steps, view, usage, threshold, .. }: &Evidence) -> Vec<Finding> {
    let finding = || {
        let story = steps.story(view).filter(|story| story.is_outlier && story.has_cause)?;
        let median = steps.loops[story.process].spread.median;
        let gpu = *usage.gpus.keys().find(|gpu| gpu.process == story.process)?;
        let mut waste = Waste::default();
        for outlier in steps.measured_in(story.process).filter(|step| step.is_outlier()) {
            waste.add(outlier.wall() - median, Moment { gpu, time: outlier.step().time });
        }
        // One step of twice the time is news, however long the run.
        if waste.most < LEAST_EXCESS || (waste.time < *threshold && waste.most < median) {
            return None;
        }
        let others = match waste.count - 1 {
            0 => String::new(),
            more => format!(
                " {} lost {} more.",
                counted(more, "other outlier", "other outliers"),
                time(waste.time - waste.most)
            ),
        };
        let place = story.culprit.as_ref();
        Some(Finding {
            rule: RULE,
            title: story.headline.clone(),
            waste,
            evidence: format!("{}{others}", story.contrast),
            cure: if story.is_on_gpu {
                "Look at it with --step slowest: a larger batch or shape, a late rank, or a throttled GPU."
            } else {
                "Look at it with --step slowest: a late batch, a checkpoint, garbage collection, or a busy CPU."
            },
            line: place.and_then(|it| Some(Line::new(&it.function, it.file.as_ref()?, it.line.unwrap_or(0)))),
        })
    };
    Vec::from_iter(finding())
}
