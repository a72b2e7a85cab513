//! Holds each call of an operator in a time slice against its GPU's peaks.

use cuflow_format::{Direction, Interval};
use cuflow_meaning::KernelClass;
use cuflow_meaning::cost::{Cost, Family, InputTexts, types_in_kernel};
use cuflow_meaning::peaks::{Peaks, Resource};
use cuflow_timeline::{CallId, Row};

use crate::SliceFacts;
use crate::operations::OperationKind;
use crate::strings::{StringId, StringTable};

/// Each time is in nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub id: CallId,
    /// Its operator, shapes and types.
    pub names: [StringId; 3],
    pub cost: Cost,
    pub peaks: Peaks,
    pub device: u32,
    pub stream: u32,
    pub work: Interval,
    pub gpu: i64,
    /// No other work of its stream lies between it and that stream's call before.
    pub follows_call: bool,
    /// What the names of its kernels say.
    stated: Option<Resource>,
}

impl Call {
    /// The type decides, but only a kernel's name tells FP32 from TF32.
    pub fn arithmetic(&self) -> Option<Resource> {
        match (self.cost.family, self.cost.arithmetic) {
            (Family::Matrix, Some(Resource::Fp32)) => {
                self.stated.filter(|it| matches!(it, Resource::Fp32 | Resource::Tf32))
            }
            (Family::Matrix, known) => known.or(self.stated),
            _ => None,
        }
    }

    pub fn memory_time(&self) -> Option<f64> {
        Some(self.cost.bytes? / self.peaks.per_nanosecond(Resource::Memory)?)
    }

    pub fn compute_time_as(&self, arithmetic: Resource) -> Option<f64> {
        Some(self.cost.flops? / self.peaks.per_nanosecond(arithmetic)?)
    }

    /// The arithmetic of other families never takes as long as their memory.
    pub fn compute_time(&self) -> Option<f64> {
        if self.cost.family == Family::Matrix { self.compute_time_as(self.arithmetic()?) } else { Some(0.0) }
    }
}

#[derive(Default)]
pub struct Calls {
    pub(super) strings: StringTable,
    /// In order of start.
    pub(super) all: Vec<Call>,
    pub(super) product_time: i64,
}

impl Calls {
    pub(super) fn of(SliceFacts { time_slice, operations, host, .. }: &SliceFacts) -> Self {
        // The operators of a replay are those of its capture, which may be outside the selection.
        let may_have_any = host.has_operators || time_slice.work().iter().any(|work| work.is_node);
        if !may_have_any && !time_slice.process().is_imported() || !time_slice.has_provenance() {
            return Self::default();
        }
        let (process, mut calls) = (time_slice.process(), Self { strings: StringTable::local(), ..Self::default() });
        let describe = |&name| (process.kernel_class(name), Resource::of_kernel(&process.symbol(name).full));
        let kernels = Vec::from_iter(time_slice.kernel_names().iter().map(describe));
        let (mut known, mut peaks) = (foldhash::HashMap::default(), foldhash::HashMap::default());
        let (mut positions, mut is_last_known) = (foldhash::HashMap::default(), foldhash::HashMap::default());
        let (mut typed, compiles) = (foldhash::HashMap::default(), time_slice.phases_of_work().compilation());
        for ((event, work), operation) in time_slice.work_events().zip(time_slice.work()).zip(*operations) {
            let (class, stated) = event.name_index().map_or((KernelClass::Copy, None), |name| kernels[name.index()]);
            if class == KernelClass::MatrixProduct {
                calls.product_time = calls.product_time.saturating_add(work.time.duration());
            }
            let operator = event.provenance().filter(|_| !compiles(event.index)).and_then(|it| it.operator());
            let follows_call = is_last_known.insert((work.device, work.stream), operator.is_some()) == Some(true);
            let Some(operator) = operator else { continue };
            let position = *positions.entry(operator.id).or_insert_with(|| {
                let inputs = operator.inputs();
                let (names, cost) = *known.entry((operator.name, inputs)).or_insert_with(|| {
                    (
                        [operator.name, inputs.shapes, inputs.types].map(|it| calls.strings.intern(it)),
                        Cost::of(operator.name, inputs),
                    )
                });
                let (id, device, stream) = (operator.id, work.device, work.stream);
                let peaks = *peaks.entry(device).or_insert_with(|| process.peaks(device));
                calls.all.push(Call {
                    id,
                    names,
                    cost,
                    peaks,
                    device,
                    stream,
                    work: work.time,
                    gpu: 0,
                    follows_call,
                    stated: None,
                });
                calls.all.len() - 1
            });
            let call = &mut calls.all[position];
            (call.work, call.gpu) = (call.work.cover(work.time), call.gpu.saturating_add(work.time.duration()));
            call.stated = call.stated.max(stated);
            if let (Row::Kernel(kernel), None) = (event.row, call.cost.bytes) {
                let with_types = *typed.entry((call.names, kernel.name)).or_insert_with(|| {
                    let inputs = Some(operator.inputs()).filter(|it| it.types.is_empty())?;
                    let types = &types_in_kernel(operator.name, &process.symbol(kernel.name).full)?;
                    Some(Cost::of(operator.name, InputTexts { types, ..inputs }))
                });
                call.cost = with_types.unwrap_or(call.cost);
            }
            // These are limited by a link, and not by the GPU.
            let leaves_gpu = matches!(event.row, Row::Memcpy(copy) if copy.direction != Direction::DeviceToDevice);
            if call.cost.family != Family::Matrix && (leaves_gpu || operation.kind == OperationKind::Communication) {
                call.cost = Cost::default();
            }
        }
        calls
    }
}
