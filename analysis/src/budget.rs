//! Where the time of a step goes, in parts that add up.

use crate::gpus::{GpuId, IntervalUnion};
use crate::steady::SteadyState;
use crate::usage::Usage;

/// How long a GPU did each of these things, where each includes those before it: computing, running any kernel, that or
/// a pageable copy, that or any copy to or from the host, and being busy.
pub(crate) type Levels = [i64; 5];

/// Sums a GPU's [`Levels`] within steady steps, and between them.
#[derive(Default)]
pub(crate) struct StepTotals {
    pub within: Levels,
    pub between: Levels,
    /// The next edge of a step: twice the step's position for its start, and one more for its end.
    next_edge: usize,
    at_last_edge: Levels,
}

impl StepTotals {
    /// Call it before adding an operation that starts `now`. Returns the time of the next edge.
    pub fn pass_edges(&mut self, now: i64, steady: &SteadyState, unions: [IntervalUnion; 5]) -> i64 {
        while let Some(step) = steady.steps.get(self.next_edge / 2) {
            let is_end = self.next_edge % 2 == 1;
            let edge = if is_end { step.time.end } else { step.time.start };
            if edge > now {
                return edge;
            }
            let before = std::mem::replace(&mut self.at_last_edge, unions.map(|union| union.before(edge)));
            if is_end || step.gap > Some(0) {
                let sums = if is_end { &mut self.within } else { &mut self.between };
                (0..sums.len()).for_each(|level| sums[level] += self.at_last_edge[level] - before[level]);
            }
            self.next_edge += 1;
        }
        i64::MAX
    }
}

/// Times that are summed over `steps`. With no steps, that is 1 and they are of the GPU's recorded span.
#[derive(Clone, Copy, Default)]
pub struct Budget {
    pub steps: i64,
    pub compute: i64,
    pub exposed_comm: i64,
    pub exposed_copy: i64,
    pub idle: i64,
    /// Parts of `exposed_copy`.
    pub exposed_pageable: i64,
    pub exposed_pinned: i64,
    /// These are in none of the others.
    pub between_steps: i64,
    pub idle_between_steps: i64,
    /// As `between_steps`, if the first step, and each after a break, had the usual gap before it.
    gaps: i64,
}

impl Budget {
    pub fn of(usage: &Usage, id: GpuId) -> Self {
        let (gpu, steady) = (&usage.gpus[&id], &usage.steady[id.process.0]);
        let (time, [compute, kernels, with_pageable, with_pinned, busy]) = match steady.has_steps() {
            true => (steady.steps.iter().map(|step| step.time.duration()).sum(), gpu.step_totals.within),
            false => (gpu.recorded(), gpu.unions().map(|union| union.total)),
        };
        let between_steps = steady.steps.iter().filter_map(|step| step.gap).sum();
        Self {
            steps: steady.steps.len().max(1) as i64,
            compute,
            exposed_comm: kernels - compute,
            exposed_copy: busy - kernels,
            idle: time - busy,
            exposed_pageable: with_pageable - kernels,
            exposed_pinned: with_pinned - with_pageable,
            between_steps,
            idle_between_steps: between_steps - gpu.step_totals.between[4],
            gaps: steady.gaps().sum(),
        }
    }

    /// Of each GPU that is judged, in order.
    pub fn of_each(usage: &Usage) -> impl Iterator<Item = (GpuId, Self)> + Clone {
        let judged = usage.gpus.keys().filter(|id| usage.steady[id.process.0].is_judged());
        judged.map(|&id| (id, Self::of(usage, id)))
    }

    /// Summed over the GPUs that are judged, so that [`Budget::per_step`] gives the mean of one GPU.
    pub fn of_all(usage: &Usage) -> Self {
        Self::of_each(usage).fold(Self::default(), |a, (_, b)| {
            let sum = |part: fn(&Self) -> i64| part(&a).saturating_add(part(&b));
            Self {
                steps: sum(|it| it.steps),
                compute: sum(|it| it.compute),
                exposed_comm: sum(|it| it.exposed_comm),
                exposed_copy: sum(|it| it.exposed_copy),
                idle: sum(|it| it.idle),
                exposed_pageable: sum(|it| it.exposed_pageable),
                exposed_pinned: sum(|it| it.exposed_pinned),
                between_steps: sum(|it| it.between_steps),
                idle_between_steps: sum(|it| it.idle_between_steps),
                gaps: sum(|it| it.gaps),
            }
        })
    }

    pub fn busy(&self) -> i64 {
        self.compute.saturating_add(self.exposed_comm).saturating_add(self.exposed_copy)
    }

    pub fn total(&self) -> i64 {
        self.busy().saturating_add(self.idle)
    }

    /// The steps, and the time between them.
    pub fn judged(&self) -> i64 {
        self.total().saturating_add(self.between_steps)
    }

    pub fn per_step(&self, time: i64) -> i64 {
        time / self.steps.max(1)
    }

    /// From the end of one step to the start of the next.
    pub fn mean_gap(&self) -> i64 {
        self.per_step(self.gaps)
    }

    /// Of the mean step: compute, exposed communication, exposed copies and idle time. They add up to it exactly.
    pub fn parts(&self) -> [i64; 4] {
        let ends = [0, self.compute, self.busy() - self.exposed_copy, self.busy(), self.total()];
        [0, 1, 2, 3].map(|part| self.per_step(ends[part + 1]) - self.per_step(ends[part]))
    }
}
