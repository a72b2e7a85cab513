//! Host time by CUDA function.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_format::{Api, Symbol};
use cuflow_timeline::{Process, Slab, View};

use crate::distribution::Distributions;
use crate::{Facts, Gatherer, Section, Table, Unit, words};

pub const SECTION: Section =
    Section { name: "api", about: "host time by CUDA call", preview: 3, needs: |pass| pass.need::<Calls>(), table };

#[derive(Default)]
struct Calls {
    /// Each with its series of durations.
    functions: BTreeMap<(String, Api), usize>,
    /// The same, for the current process.
    symbols: foldhash::HashMap<(Symbol, Api), usize>,
    durations: Distributions,
    open: u64,
}

impl Gatherer for Calls {
    fn new(_: &View) -> Self {
        Self::default()
    }

    fn begin(&mut self, _: usize, _: &Process) {
        self.symbols.clear();
    }

    fn add(&mut self, slab: &Slab) {
        for (_, event, call) in slab.calls() {
            let series = *self.symbols.entry((call.name, call.api)).or_insert_with(|| {
                let name = slab.process().symbol(call.name).full.clone();
                *self.functions.entry((name, call.api)).or_insert_with(|| self.durations.push())
            });
            self.durations.add(series, event.time().duration());
            self.open += u64::from(call.open);
        }
    }
}

fn table(facts: &Facts) -> Table {
    let Calls { functions, durations, open, .. } = facts.get();
    let mut rows: Vec<_> = functions.iter().map(|((name, api), &series)| (name, *api, &durations[series])).collect();
    rows.sort_by_key(|(.., times)| Reverse(times.total));
    let unfinished = format!("{} had not returned when recording ended.", words::counted(*open, "call", "calls"));
    Table::of(&rows)
        .column("name", "call", Unit::Name, |(name, ..)| name.as_str())
        .column("api", "", Unit::Text, |&(_, api, _)| if api == Api::Runtime { "runtime" } else { "driver" })
        .durations(|(.., times)| times)
        .notes(durations.note())
        .notes((*open > 0).then_some(unfinished))
        .or_say("No CUDA call was recorded.")
}
