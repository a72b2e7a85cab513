//! Durations and occupancy by kernel name.

use std::hash::BuildHasher;
use std::sync::Arc;

use cuflow_format::Symbol;
use cuflow_timeline::{DenseMap, Name, Process, Row, TimeSlice, WorkKind};

use crate::distribution::{Distribution, Distributions, Grouped, SeriesId};
use crate::occupancy::{self, Occupancy};
use crate::operations::Operation;
use crate::steady::{Cursor, SteadyState};
use crate::{Accumulator, Context, Mapper};

#[derive(Default)]
pub struct Kernels {
    /// By [`SeriesId`].
    all: Vec<Kernel>,
    pub durations: Distributions,
    /// Holds no names, since there may be a million.
    by_full_name: hashbrown::HashTable<SeriesId>,
    hasher: foldhash::fast::RandomState,
    pub has_graph_runs: bool,
    /// Copies and memsets.
    pub steady_copies: Tally,
    steady: Arc<[SteadyState]>,
}

/// Operations in the steady state, and their summed durations.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: u64,
    pub time: i64,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, other: Self) {
        *self = Self { count: self.count + other.count, time: self.time.saturating_add(other.time) };
    }
}

pub struct Kernel {
    pub name: Name,
    pub steady: Tally,
    /// The time run at each occupancy. There are few, since it is a whole number of warps.
    occupancies: Box<[(Occupancy, i64)]>,
}

/// What ran as one operation, within one process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum KernelKey {
    Kernel(Symbol),
    Graph(u32),
}

impl KernelKey {
    /// None for a copy or a memset.
    #[inline]
    pub fn of(row: Row) -> Option<Self> {
        match row {
            Row::Kernel(kernel) => Some(Self::Kernel(kernel.name)),
            Row::GraphRun(run) => Some(Self::Graph(run.queue.graph)),
            _ => None,
        }
    }

    pub fn name(self, process: &Process) -> Name {
        match self {
            Self::Kernel(symbol) => process.symbol(symbol).clone(),
            Self::Graph(graph) => Name::of_graph(graph),
        }
    }
}

/// The kernels and whole graphs of one time slice.
pub struct Partial {
    kernels: Vec<Kernel>,
    durations: Grouped,
    has_graph_runs: bool,
    steady_copies: Tally,
}

impl Accumulator for Kernels {
    type Partial = Partial;

    fn new(context: &Context) -> Self {
        Self { steady: context.steady(), ..Self::default() }
    }

    fn mapper(&self) -> Mapper<Partial> {
        let steady = self.steady.clone();
        Box::new(move |facts| map(facts.time_slice, &steady[facts.process.0]))
    }

    fn merge(&mut self, partial: Partial, _: &[Operation], _: &Process) {
        for (Kernel { name, steady, occupancies }, values) in partial.durations.with(partial.kernels) {
            let series = self.series_of(name);
            self.durations.extend(series, values);
            let kernel = &mut self.all[series.0 as usize];
            kernel.steady.add(steady);
            for (occupancy, time) in occupancies {
                let index = kernel.index_of(occupancy);
                kernel.add_time(index, time);
            }
        }
        self.steady_copies.add(partial.steady_copies);
        self.has_graph_runs |= partial.has_graph_runs;
    }
}

fn map(time_slice: &TimeSlice, steady: &SteadyState) -> Partial {
    let (process, new) =
        (time_slice.process(), |name| Kernel { name, steady: Tally::default(), occupancies: Box::default() });
    let mut kernels = Vec::from_iter(time_slice.kernel_names().iter().map(|&name| new(process.symbol(name).clone())));
    // For each kernel and shape, the index of its occupancy.
    let mut shapes = DenseMap::default();
    // The same for each kernel's latest shape, which is most often its next.
    let mut latest = vec![None; kernels.len()];
    let (mut graphs, mut durations) = (DenseMap::default(), Vec::with_capacity(time_slice.work().len()));
    let (mut steady_copies, mut cursor) = (Tally::default(), Cursor::default());
    for (index, work) in time_slice.work().iter().enumerate() {
        let duration = work.time.duration();
        let tally = if steady.holds_next(work.time, &mut cursor) {
            Tally { count: 1, time: duration }
        } else {
            Tally::default()
        };
        match (work.kind, time_slice.with_kernel(work, |it| occupancy::inputs(&it.launch))) {
            (WorkKind::Kernel(name), Some(shape)) => {
                let kernel = &mut kernels[name.index()];
                let (key, latest) = ((work.device, shape), &mut latest[name.index()]);
                if latest.is_none_or(|(known, _)| known != key) {
                    let occupancy = shapes.entry((name.index(), key), || {
                        let device = &process.devices.get(&work.device)?.rows[0];
                        let occupancy = time_slice.with_kernel(work, |it| occupancy::theoretical(device, &it.launch));
                        Some(kernel.index_of(occupancy??))
                    });
                    *latest = Some((key, *occupancy));
                }
                if let Some((_, Some(occupancy))) = *latest {
                    kernel.add_time(occupancy, duration);
                }
                kernel.steady.add(tally);
                durations.push((name.index(), duration));
            }
            (WorkKind::GraphRun, _) => {
                let Row::GraphRun(run) = time_slice.work_event(index).row else { continue };
                let graph = graphs.entry(run.queue.graph, || {
                    kernels.push(new(Name::of_graph(run.queue.graph)));
                    kernels.len() - 1
                });
                kernels[*graph].steady.add(tally);
                durations.push((*graph, duration));
            }
            _ => steady_copies.add(tally),
        }
    }
    let has_graph_runs = !graphs.entries().is_empty();
    Partial {
        durations: Grouped::new(kernels.len(), durations.iter().copied()),
        kernels,
        has_graph_runs,
        steady_copies,
    }
}

impl Kernels {
    /// In the order that they were first seen.
    pub fn iter(&self) -> impl Iterator<Item = (&Kernel, &Distribution)> + Clone {
        self.all.iter().zip(0..).map(|(kernel, series)| (kernel, &self.durations[SeriesId(series)]))
    }

    fn series_of(&mut self, name: Name) -> SeriesId {
        let full_name = |series: &SeriesId| &self.all[series.0 as usize].name.full;
        let (hash, is_same) = (self.hasher.hash_one(&name.full), |series: &_| *full_name(series) == name.full);
        let entry = self.by_full_name.entry(hash, is_same, |series| self.hasher.hash_one(full_name(series)));
        *entry
            .or_insert_with(|| {
                self.all.push(Kernel { name, steady: Tally::default(), occupancies: Box::default() });
                self.durations.push()
            })
            .get()
    }
}

impl Kernel {
    fn index_of(&mut self, occupancy: Occupancy) -> usize {
        self.occupancies.iter().position(|(known, _)| *known == occupancy).unwrap_or_else(|| {
            self.occupancies = self.occupancies.iter().copied().chain([(occupancy, 0)]).collect();
            self.occupancies.len() - 1
        })
    }

    #[inline]
    fn add_time(&mut self, occupancy: usize, time: i64) {
        self.occupancies[occupancy].1 = self.occupancies[occupancy].1.saturating_add(time);
    }

    /// The mean occupancy, weighted by time, with the limit under which the kernel ran longest.
    pub fn occupancy(&self) -> Option<Occupancy> {
        let (longest, _) = self.occupancies.iter().max_by_key(|(_, time)| *time)?;
        let time: f64 = self.occupancies.iter().map(|&(_, time)| time as f64).sum();
        let rest = self.occupancies.iter().map(|&(it, own)| (it.share - longest.share) * own as f64 / time.max(1.0));
        Some(Occupancy { share: longest.share + rest.sum::<f64>(), ..*longest })
    }
}
