//! How much of each kernel's time `--light` estimated, and how far off that may be.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuflow_timeline::{Event, Process};

use crate::gpus::overlap;
use crate::kernels::{Kernel, KernelKey};
use crate::operations::{HostCopy, Operation, OperationKind};
use crate::{Accumulator, Context, Mapper, SliceFacts};

/// While an upload fills the bus, a pair of events reads long by up to this.
const UPLOAD_DELAY: i64 = 7_000;

#[derive(Clone, Copy, Default)]
pub struct Estimated {
    pub count: u64,
    /// Of their sum. Estimates of one kernel share their samples, so their errors add up.
    pub error: i64,
}

/// By a kernel's full name.
#[derive(Default)]
pub struct Estimates(foldhash::HashMap<Arc<str>, Estimated>);

impl Estimates {
    /// None if all kernels' times are exact.
    pub fn of(&self, kernel: &Kernel) -> Option<Estimated> {
        (!self.0.is_empty()).then(|| self.0.get(&kernel.name.full).copied().unwrap_or_default())
    }
}

/// Each operation, with whether its duration was estimated, and the error of that duration.
pub(crate) fn of_work<'a>(
    &SliceFacts { time_slice, operations, .. }: &SliceFacts<'a>,
) -> impl Iterator<Item = (Event<'a>, Estimated)> {
    let (is_light, mut computes_until) = (time_slice.process().is_light(), BTreeMap::new());
    let uploads = operations.iter().take_while(|_| is_light).filter(|it| it.host_copy == Some(HostCopy::Upload));
    let uploads = BTreeMap::from_iter(uploads.map(|it| ((it.device, it.time.start), it.time)));
    time_slice.work_events().zip(operations).map(move |(event, &Operation { time, device, kind, .. })| {
        if !(is_light && event.is_from_light()) {
            return (event, Estimated::default());
        }
        let own = event.chunk.estimate_error(event.row);
        let mut error = own.unwrap_or(0);
        if kind == OperationKind::Compute {
            // While an earlier kernel runs on another stream, this one may run too or wait for room. Events cannot tell.
            let until = computes_until.entry(device).or_insert(i64::MIN);
            error = error.max(time.end.min(*until).saturating_sub(time.start));
            *until = time.end.max(*until);
            let upload = uploads.range((device, i64::MIN)..(device, time.end)).next_back();
            error = error.max(upload.map_or(0, |(_, &upload)| overlap(upload, time)).min(UPLOAD_DELAY));
        }
        (event, Estimated { count: own.is_some().into(), error })
    })
}

impl Accumulator for Estimates {
    type Partial = Vec<(KernelKey, Estimated)>;

    fn new(_: &Context) -> Self {
        Self::default()
    }

    fn mapper(&self) -> Mapper<Self::Partial> {
        Box::new(|facts| {
            if !facts.time_slice.process().is_light() {
                return Vec::new();
            }
            let in_doubt = of_work(facts).filter(|(_, it)| it.count > 0 || it.error > 0);
            in_doubt.filter_map(|(event, estimated)| Some((KernelKey::of(event.row)?, estimated))).collect()
        })
    }

    fn merge(&mut self, partial: Self::Partial, _: &[Operation], process: &Process) {
        for (kernel, Estimated { count, error }) in partial {
            let sum = self.0.entry(kernel.name(process).full).or_default();
            *sum = Estimated { count: sum.count + count, error: sum.error.saturating_add(error) };
        }
    }
}
