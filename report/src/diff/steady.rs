//! Two runs less their set-up and warm-up.

use cuflow_timeline::View;

use crate::Report;
use crate::words::counted;

/// With fewer steps left, the loop may not be what the program is about.
const FEWEST_STEPS: usize = 5;

pub struct Steady<'t> {
    pub views: [View<'t>; 2],
    /// The same in both, so that a phase around the loop still holds as many steps in each.
    warm_up: usize,
}

impl<'t> Steady<'t> {
    /// None unless both have enough steps.
    pub fn of(views: &[View<'t>; 2]) -> Option<Self> {
        let found = views.each_ref().map(View::steps);
        let warm_up = found.iter().flatten().map(|found| found.steps.warm_up).max()?;
        let has_enough = found.iter().all(|run| run.iter().any(|found| found.in_window.end >= warm_up + FEWEST_STEPS));
        has_enough.then(|| Self { views: views.each_ref().map(|view| view.starting_at_step(warm_up)), warm_up })
    }

    pub fn note_in(&self, report: &mut Report) {
        let what = match self.warm_up {
            0 => "all before the first step".into(),
            steps => format!("set-up and {} of warm-up", counted(steps as u64, "step", "steps")),
        };
        report.tables[0].notes.push(format!("Left out of both runs: {what}. --keep-warm-up compares that too."));
    }
}
