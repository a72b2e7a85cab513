//! What curing each finding would gain, by the model of `whatif`.

use cuflow_analysis::path::{Effort, Modeller, Scenario};
use cuflow_timeline::View;

use super::Finding;

/// In a step, or with no steps in all.
#[derive(Clone, Copy)]
pub struct Gain {
    pub time: i64,
    /// How much of the critical path the cure removes. Something else may then take its place.
    pub on_path: i64,
}

/// Sets the gain of each finding whose cure the model knows.
pub fn predict(findings: &mut [Finding], view: &View) {
    let cures = findings.iter().filter_map(|finding| finding.change.clone());
    let scenario = |changes: Vec<_>| Scenario {
        has_details: changes.is_empty(),
        changes,
        is_untraced: true,
        ..Scenario::default()
    };
    let scenarios = Vec::from_iter([Vec::new()].into_iter().chain(cures.map(|cure| vec![cure])).map(scenario));
    let Some(modeller) = (scenarios.len() > 1).then(|| Modeller::new(view, Effort::GLANCE)).flatten() else { return };
    let study = modeller.study(&scenarios, &|_| {});
    if !study.outcomes[0].is_explained() {
        return;
    }
    for (finding, cured) in findings.iter_mut().filter(|finding| finding.change.is_some()).zip(&study.outcomes[1..]) {
        let time = (study.outcomes[0].period() - cured.period()).max(0);
        finding.gain = cured.matched[0].then_some(Gain { time, on_path: cured.changed_path });
    }
}
