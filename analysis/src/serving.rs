//! A language model's passes, by stage and size of batch.

use std::collections::BTreeMap;

use cuflow_format::Interval;
use cuflow_meaning::cost::token_ids;
use cuflow_meaning::serving::{Batch, Stage, is_language_model};
use cuflow_timeline::{CallId, Event, Process, ProcessIndex, TimeSlice};

use crate::distribution::Distribution;
use crate::operations::Operation;
use crate::{Accumulator, Context, Mapper, SliceFacts};

/// A longer pause after a pass, if it is also longer than the pass, is a wait for requests.
const LONGEST_TURNAROUND: i64 = 10_000_000;
const WARM_UP_FACTOR: i64 = 3;

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub passes: u64,
    /// Of the passes whose tokens are known, with their time.
    pub tokens: (u64, i64),
    /// From each pass's first GPU work to the next's.
    pub time: i64,
    pub gpu: i64,
}

#[derive(Default)]
pub struct Serving {
    /// By process, stage and count of requests.
    pub totals: BTreeMap<(ProcessIndex, Stage, u64), Totals>,
    process: ProcessIndex,
    passes: Passes,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum PassId {
    /// The number of a server's range.
    Range(u64),
    Module(CallId),
}

#[derive(Clone, Copy)]
struct ModelPass {
    batch: Option<Batch>,
    work: Interval,
    gpu: i64,
    has_compiled: bool,
}

#[derive(Default)]
pub struct Passes(foldhash::HashMap<PassId, ModelPass>);

impl Passes {
    fn add(&mut self, id: PassId, more: ModelPass) {
        let pass = self.0.entry(id).or_insert(ModelPass { gpu: 0, ..more });
        *pass = ModelPass {
            batch: pass.batch.or(more.batch),
            work: pass.work.cover(more.work),
            gpu: pass.gpu.saturating_add(more.gpu),
            has_compiled: pass.has_compiled || more.has_compiled,
        };
    }

    fn of(SliceFacts { time_slice, .. }: &SliceFacts) -> Self {
        let (mut passes, mut batches) = (Self::default(), foldhash::HashMap::default());
        let (phases, process) = (time_slice.phases_of_work(), time_slice.process());
        if !time_slice.has_provenance() && phases.all_instances().iter().all(|range| range.batch(process).is_none()) {
            return passes;
        }
        let compiles = phases.compilation();
        for event in time_slice.work_events() {
            if let Some((id, batch)) = pass_of(time_slice, &event, &mut batches) {
                let (work, has_compiled) = (event.time(), compiles(event.index));
                passes.add(id, ModelPass { batch, work, gpu: work.duration(), has_compiled });
            }
        }
        passes
    }
}

/// `batches` remembers what each range says.
fn pass_of(
    time_slice: &TimeSlice,
    work: &Event,
    batches: &mut foldhash::HashMap<u64, Option<Batch>>,
) -> Option<(PassId, Option<Batch>)> {
    let marked = time_slice.phases_of_work().instances(work.index).find_map(|range| {
        let batch = (*batches.entry(range.number).or_insert_with(|| range.batch(time_slice.process())))?;
        Some((PassId::Range(range.number), Some(batch)))
    });
    marked.or_else(|| {
        let provenance = work.provenance()?;
        let model = provenance.modules().filter(|module| is_language_model(module.class)).last()?;
        let ids = provenance.operators().find_map(|operator| token_ids(operator.name, operator.shapes()?));
        Some((PassId::Module(model.id?), ids.map(|[requests, length]| Batch::of_token_ids(requests, length))))
    })
}

impl Accumulator for Serving {
    type Partial = Passes;

    fn new(_: &Context) -> Self {
        Self::default()
    }

    fn mapper(&self) -> Mapper<Passes> {
        Box::new(Passes::of)
    }

    fn begin(&mut self, index: ProcessIndex, _: &Process) {
        self.process = index;
    }

    fn merge(&mut self, partial: Passes, _: &[Operation], _: &Process) {
        partial.0.into_iter().for_each(|(id, pass)| self.passes.add(id, pass));
    }

    fn end(&mut self, process: &Process) {
        let (mut passes, mut is_marked) = (Vec::new(), false);
        for (id, pass) in self.passes.0.drain() {
            is_marked |= matches!(id, PassId::Range(_));
            passes.extend(
                pass.batch
                    .filter(|_| !pass.has_compiled)
                    .map(|batch| (pass.work.start, pass.work.end, batch.stage, batch.requests, batch.tokens, pass.gpu)),
            );
        }
        // A model that never decodes is being trained or scored.
        if !is_marked && passes.iter().all(|pass| pass.2 != Stage::Decode) {
            return;
        }
        passes.sort_unstable();
        let starts = passes.iter().skip(1).map(|pass| Some(pass.0)).chain([None]);
        let mut lengths = BTreeMap::<_, Vec<_>>::new();
        passes.iter().for_each(|it| lengths.entry((it.2, it.3, it.4)).or_default().push(it.1 - it.0));
        let median = |(like, all): (_, Vec<_>)| Some((like, Distribution::of(all.into_iter()).median()?));
        let mut cold = BTreeMap::from_iter(lengths.into_iter().filter(|_| process.is_recorded()).filter_map(median));
        for (&(start, end, stage, requests, tokens, gpu), next) in passes.iter().zip(starts) {
            // A recording begins with the program, whose first passes load code and take memory.
            let like = (stage, requests, tokens);
            if cold.get(&like).is_some_and(|&median| end - start > median.saturating_mul(WARM_UP_FACTOR)) {
                continue;
            }
            cold.remove(&like);
            let time = next.filter(|next| next - end <= LONGEST_TURNAROUND.max(end - start)).unwrap_or(end) - start;
            let totals = self.totals.entry((self.process, stage, requests)).or_default();
            (totals.passes, totals.time, totals.gpu) =
                (totals.passes + 1, totals.time.saturating_add(time), totals.gpu.saturating_add(gpu));
            if let Some(tokens) = tokens {
                totals.tokens = (totals.tokens.0.saturating_add(tokens), totals.tokens.1.saturating_add(time));
            }
        }
    }
}
