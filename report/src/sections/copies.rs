//! Copies by direction and kind of memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_format::{Direction, Memory};
use cuflow_timeline::{Row, Slab, View};

use crate::distribution::Distributions;
use crate::{Facts, Gatherer, Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "copies",
    about: "bytes and bandwidth by kind of copy",
    preview: 3,
    needs: |pass| pass.need::<Copies>(),
    table,
};

#[derive(Default)]
struct Copies {
    /// Each with its series of durations, and its bytes.
    kinds: BTreeMap<Kind, (usize, u64)>,
    durations: Distributions,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    direction: Direction,
    source: Memory,
    destination: Memory,
}

impl Gatherer for Copies {
    fn new(_: &View) -> Self {
        Self::default()
    }

    fn add(&mut self, slab: &Slab) {
        for (_, event) in slab.work() {
            let Row::Memcpy(copy) = event.row else { continue };
            let kind = Kind { direction: copy.direction, source: copy.source, destination: copy.destination };
            let (series, bytes) = self.kinds.entry(kind).or_insert_with(|| (self.durations.push(), 0));
            *bytes = bytes.saturating_add(copy.bytes);
            self.durations.add(*series, event.time().duration());
        }
    }
}

fn table(facts: &Facts) -> Table {
    let Copies { kinds, durations } = facts.get();
    let mut rows: Vec<_> = kinds.iter().map(|(&kind, &(series, bytes))| (kind, bytes, &durations[series])).collect();
    rows.sort_by_key(|(.., times)| Reverse(times.total));
    let key = |name: &str| name.to_lowercase().replace(' ', "_");
    Table::of(&rows)
        .column("name", "copy", Unit::Name, |(Kind { direction, source, destination }, ..)| {
            format!("{} ({} -> {})", direction.name(), source.name(), destination.name())
        })
        .column("direction", "", Unit::Text, |(kind, ..)| key(kind.direction.name()))
        .column("source", "", Unit::Text, |(kind, ..)| key(kind.source.name()))
        .column("destination", "", Unit::Text, |(kind, ..)| key(kind.destination.name()))
        .durations(|(.., times)| times)
        .column("bytes", "bytes", Unit::Bytes, |&(_, bytes, _)| bytes)
        .column("gb_per_s", "bandwidth", Unit::Rate, |&(_, bytes, times)| bytes as f64 / times.total as f64)
        .notes(durations.note())
        .or_say("Nothing was copied.")
}
