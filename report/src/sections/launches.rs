//! How far ahead of each GPU its host ran.

use cuflow_timeline::{Process, Slab, View};

use super::gpu::NO_WORK;
use crate::distribution::Distributions;
use crate::gpus::{ByGpu, GpuId, Owners};
use crate::{Facts, Gatherer, Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "launches",
    about: "the delay from a launch to the start of its work, and how much was queued",
    preview: 0,
    needs: |pass| pass.need::<Launches>(),
    table,
};

#[derive(Default)]
struct Launches {
    process: usize,
    gpus: ByGpu<Queue>,
    delays: Distributions,
}

#[derive(Default)]
struct Queue {
    /// Its series of delays.
    series: usize,
    unlinked: u64,
    skewed: u64,
    /// Launched and not yet started.
    depth: u64,
    deepest: u64,
    /// The depth after each launch, summed, and how many those were.
    depths: u64,
    launches: u64,
}

impl Gatherer for Launches {
    fn new(_: &View) -> Self {
        Self::default()
    }

    fn begin(&mut self, place: usize, _: &Process) {
        self.process = place;
    }

    fn add(&mut self, slab: &Slab) {
        for event in slab.events() {
            let start = event.time().start;
            for work in event.launched().iter().filter(|work| work.is_selected) {
                let queue = self.queue(work.queue.device);
                queue.depth += u64::from(work.time.start > start);
                queue.deepest = queue.deepest.max(queue.depth);
                queue.depths = queue.depths.saturating_add(queue.depth);
                queue.launches += 1;
            }
            let Some(queue) = event.row.queue().map(|queue| self.queue(queue.device)) else { continue };
            let Some(launch) = event.launch() else {
                queue.unlinked += 1;
                continue;
            };
            queue.depth = queue.depth.saturating_sub((launch.is_selected && launch.start < start).into());
            queue.skewed += u64::from(start < launch.start);
            let series = queue.series;
            self.delays.add(series, (start - launch.start).max(0));
        }
    }
}

impl Launches {
    #[inline]
    fn queue(&mut self, device: u32) -> &mut Queue {
        let new = || Queue { series: self.delays.push(), ..Queue::default() };
        self.gpus.entry(GpuId { process: self.process, device }).or_insert_with(new)
    }
}

fn table(facts: &Facts) -> Table {
    let Launches { gpus, delays, .. } = facts.get();
    let rows: Vec<_> = gpus.iter().map(|(&id, queue)| (id, (queue, &delays[queue.series]))).collect();
    super::gpu::identify(Table::of(&rows), &Owners::of(facts.view()))
        .column("count", "count", Unit::Count, |(_, (_, delays))| delays.count)
        .column("unlinked", "unlinked", Unit::Count, |(_, (queue, _))| queue.unlinked)
        .column("skewed", "", Unit::Count, |(_, (queue, _))| queue.skewed)
        .column("mean_delay_ns", "mean delay", Unit::Time, |(_, (_, delays))| delays.mean())
        .column("median_delay_ns", "median", Unit::Time, |(_, (_, delays))| delays.median())
        .column("p99_delay_ns", "p99", Unit::Time, |(_, (_, delays))| delays.percentile(99))
        .column("max_delay_ns", "max", Unit::Time, |(_, (_, delays))| (delays.count > 0).then_some(delays.max))
        .column("mean_queue_depth", "mean queue", Unit::Number, |(_, (it, _))| it.depths as f64 / it.launches as f64)
        .column("max_queue_depth", "max queue", Unit::Count, |(_, (it, _))| (it.launches > 0).then_some(it.deepest))
        .notes(delays.note())
        .or_say(NO_WORK)
}
