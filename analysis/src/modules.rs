//! GPU time by class of module.

use std::sync::Arc;

use cuflow_timeline::{CallId, Process};

use crate::operations::Operation;
use crate::recent_calls::RecentCalls;
use crate::steady::SteadyState;
use crate::strings::{StringId, StringTable};
use crate::{Accumulator, Context, Mapper, SliceFacts};

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub calls: u64,
    pub gpu: i64,
    /// Outside any module within it.
    pub own_gpu: i64,
    /// Of the backward passes of its operators.
    pub backward_gpu: i64,
}

#[derive(Default)]
pub struct Modules {
    pub classes: StringTable,
    pub totals: foldhash::HashMap<StringId, Totals>,
    pub gpu: i64,
    /// Of work that has no module, forward or backward.
    pub outside: i64,
    /// Of set-up, warm-up and compilation, which is in none of the others.
    pub left_out: i64,
    recent: RecentCalls,
    steady: Arc<[SteadyState]>,
}

#[derive(Default)]
pub struct Partial {
    classes: StringTable,
    totals: foldhash::HashMap<StringId, Totals>,
    replayed: foldhash::HashSet<(StringId, CallId)>,
    inside: i64,
    left_out: i64,
}

impl Partial {
    fn of(SliceFacts { time_slice, .. }: &SliceFacts, steady: &SteadyState) -> Self {
        let mut partial = Self { classes: StringTable::local(), ..Self::default() };
        for class in time_slice
            .other_events()
            .filter(|event| steady.holds(event.time()))
            .filter_map(|event| event.module_class())
        {
            partial.totals.entry(partial.classes.intern(class)).or_default().calls += 1;
        }
        let mut seen = Vec::new();
        let compiles = time_slice.has_provenance().then(|| time_slice.phases_of_work().compilation());
        for event in time_slice.work_events() {
            let time = event.time().duration();
            if !steady.holds(event.time()) || compiles.as_ref().is_some_and(|compiles| compiles(event.index)) {
                partial.left_out = partial.left_out.saturating_add(time);
                continue;
            }
            let Some(provenance) = event.provenance() else { continue };
            let forward = provenance.modules().map(|module| (module.class, module.id, false));
            // A forward pass that is run again for a checkpoint counts as forward.
            let is_forward = provenance.modules().next().is_some();
            let backward = provenance.forward_modules().filter(|_| !is_forward).map(|class| (class, None, true));
            seen.clear();
            for (class, call, is_backward) in forward.chain(backward) {
                // A module that launches the graph has been counted as a call of the host.
                let launches =
                    || provenance.modules().any(|it| it.class == class && it.id.is_some_and(|id| !id.is_replay()));
                let class = partial.classes.intern(class);
                partial.replayed.extend(call.filter(|call| call.is_replay() && !launches()).map(|call| (class, call)));
                let totals = partial.totals.entry(class).or_default();
                totals.own_gpu = totals.own_gpu.saturating_add(if seen.is_empty() && !is_backward { time } else { 0 });
                if !seen.contains(&class) {
                    let sum = if is_backward { &mut totals.backward_gpu } else { &mut totals.gpu };
                    *sum = sum.saturating_add(time);
                    seen.push(class);
                }
            }
            partial.inside = partial.inside.saturating_add(if seen.is_empty() { 0 } else { time });
        }
        partial
    }
}

impl Accumulator for Modules {
    type Partial = Partial;

    fn new(context: &Context) -> Self {
        Self { steady: context.steady(), ..Self::default() }
    }

    fn mapper(&self) -> Mapper<Partial> {
        let steady = self.steady.clone();
        Box::new(move |facts| Partial::of(facts, &steady[facts.process.0]))
    }

    fn merge(&mut self, partial: Partial, operations: &[Operation], _: &Process) {
        let (ids, gpu) = (
            self.classes.adopt(&partial.classes),
            operations
                .iter()
                .map(|it| it.time.duration())
                .fold(0, i64::saturating_add)
                .saturating_sub(partial.left_out),
        );
        self.left_out = self.left_out.saturating_add(partial.left_out);
        (self.gpu, self.outside) = (self.gpu.saturating_add(gpu), self.outside.saturating_add(gpu - partial.inside));
        for (class, more) in partial.totals {
            let totals = self.totals.entry(ids[class.index()]).or_default();
            totals.calls += more.calls;
            totals.gpu = totals.gpu.saturating_add(more.gpu);
            totals.own_gpu = totals.own_gpu.saturating_add(more.own_gpu);
            totals.backward_gpu = totals.backward_gpu.saturating_add(more.backward_gpu);
        }
        for (class, call) in partial.replayed {
            self.totals.entry(ids[class.index()]).or_default().calls += u64::from(self.recent.is_new(call));
        }
        self.recent.end_time_slice();
    }
}
