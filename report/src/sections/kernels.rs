//! GPU time by kernel name.

use std::cmp::Reverse;

use cuflow_format::{Launch, Symbol};
use cuflow_timeline::{Name, Process, Row, Slab, View};

use crate::distribution::{Distribution, Distributions};
use crate::occupancy::{self, Occupancy};
use crate::{Facts, Gatherer, Section, Table, Unit};

pub const SECTION: Section =
    Section { name: "kernels", about: "GPU time by kernel", preview: 6, needs: |pass| pass.need::<Kernels>(), table };

#[derive(Default)]
pub struct Kernels {
    /// Each has the series of durations with its own number.
    all: Vec<Kernel>,
    durations: Distributions,
    by_name: foldhash::HashMap<String, usize>,
    /// Of the current process.
    by_symbol: foldhash::HashMap<Symbol, Recent>,
    has_graph_runs: bool,
}

pub struct Kernel {
    pub name: Name,
    /// The time run at each occupancy. There are few, since it is a whole number of warps.
    occupancies: Vec<(Occupancy, i64)>,
}

/// A kernel's last shape, which is most often its next.
struct Recent {
    kernel: usize,
    shape: Option<(u32, Launch)>,
    occupancy: Option<usize>,
}

impl Gatherer for Kernels {
    fn new(_: &View) -> Self {
        Self::default()
    }

    fn begin(&mut self, _: usize, _: &Process) {
        self.by_symbol.clear();
    }

    fn add(&mut self, slab: &Slab) {
        for (_, event) in slab.work() {
            match event.row {
                Row::Kernel(kernel) => self.add_kernel(slab.process(), kernel, event.time().duration()),
                Row::GraphRun(run) => {
                    let kernel = self.named(&Name::new(&format!("Graph {}", run.queue.graph)));
                    self.durations.add(kernel, event.time().duration());
                    self.has_graph_runs = true;
                }
                _ => {}
            }
        }
    }
}

impl Kernels {
    /// In the order that they were first seen.
    pub fn iter(&self) -> impl Iterator<Item = (&Kernel, &Distribution)> {
        self.all.iter().enumerate().map(|(number, kernel)| (kernel, &self.durations[number]))
    }

    fn named(&mut self, name: &Name) -> usize {
        *self.by_name.entry(name.full.clone()).or_insert_with(|| {
            self.all.push(Kernel { name: name.clone(), occupancies: Vec::new() });
            self.durations.push()
        })
    }

    #[inline]
    fn add_kernel(&mut self, process: &Process, row: &cuflow_format::Kernel, duration: i64) {
        let recent = match self.by_symbol.get_mut(&row.name) {
            Some(recent) => recent,
            None => {
                let kernel = self.named(process.symbol(row.name));
                self.by_symbol.entry(row.name).or_insert(Recent { kernel, shape: None, occupancy: None })
            }
        };
        self.durations.add(recent.kernel, duration);
        let occupancies = &mut self.all[recent.kernel].occupancies;
        let shape = Some((row.queue.device, Launch { grid: [0; 3], ..row.launch }));
        if recent.shape != shape {
            let device = process.devices.get(&row.queue.device);
            let found = device.and_then(|device| occupancy::theoretical(&device.rows[0], &row.launch));
            recent.shape = shape;
            recent.occupancy = found.map(|found| {
                occupancies.iter().position(|(known, _)| *known == found).unwrap_or_else(|| {
                    occupancies.push((found, 0));
                    occupancies.len() - 1
                })
            });
        }
        if let Some(place) = recent.occupancy {
            occupancies[place].1 = occupancies[place].1.saturating_add(duration);
        }
    }
}

impl Kernel {
    /// Weighted by time, and with the limit under which it ran longest.
    fn occupancy(&self) -> Option<Occupancy> {
        let (longest, _) = self.occupancies.iter().max_by_key(|(_, time)| *time)?;
        let time: f64 = self.occupancies.iter().map(|&(_, time)| time as f64).sum();
        let rest = self.occupancies.iter().map(|&(it, own)| (it.share - longest.share) * own as f64 / time.max(1.0));
        Some(Occupancy { share: longest.share + rest.sum::<f64>(), ..*longest })
    }
}

fn table<'a>(facts: &'a Facts) -> Table {
    let kernels = facts.get::<Kernels>();
    let mut rows: Vec<_> = kernels.iter().collect();
    rows.sort_by_key(|(kernel, times)| (Reverse(times.total), &kernel.name.full));
    let mut numbering = crate::words::Numbering::default();
    let number = |(kernel, times): (&'a Kernel, _)| (kernel, times, numbering.label(&kernel.name.short));
    let rows: Vec<_> = rows.into_iter().map(number).collect();
    let is_inspected = facts.view().processes().any(|process| process.inspections().next().is_some());
    let graphs = "A graph that was recorded whole is one row, with its kernels and copies unseen.";
    Table::of(&rows)
        .column("name", "", Unit::Name, |(kernel, ..)| &*kernel.name.full)
        .column("short_name", "", Unit::Name, |(kernel, ..)| &*kernel.name.short)
        .column("", "kernel", Unit::Name, |(.., label)| label.as_str())
        .durations(|(_, times, _)| times)
        .column("occupancy", "occupancy", Unit::Share, |(kernel, ..)| kernel.occupancy().map(|it| it.share))
        .column("occupancy_limit", "", Unit::Text, |(kernel, ..)| kernel.occupancy().and_then(|it| it.limit))
        .notes(kernels.durations.note())
        .notes(kernels.has_graph_runs.then(|| graphs.into()))
        .bars(&["total_ns"])
        .or_say(if is_inspected { "No kernel ran, but for those that were inspected." } else { "No kernel ran." })
}
