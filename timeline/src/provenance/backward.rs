//! Follows a step of a backward pass to the forward operator that has its sequence number.

use cuflow_format::{Number, Value};
use cuflow_meaning::torch::{OperatorRange, SEQUENCE_KEY};

use super::scopes::{Moment, ScopeId, Scopes, module_class};
use crate::chunks::decoded::holds_annotations;
use crate::{DecodedChunk, Process, Row, Timeline};

/// The backward work of any further ones has no module.
const MAX_OPERATORS: usize = 1 << 21;

/// Each forward operator's number, start and thread, in order. Empty if the process has no modules.
pub(super) struct Index(Vec<(u64, i64, i64)>);

fn sequence(chunk: &DecodedChunk, row: Row) -> Option<u64> {
    match row {
        Row::Range(range) => OperatorRange::parse(chunk.text(range.name))?.sequence,
        _ => match chunk.arg(row, SEQUENCE_KEY)? {
            Value::Number(Number::Int(number)) => number.try_into().ok(),
            Value::Number(Number::Uint(number)) => Some(number),
            _ => None,
        },
    }
}

impl Index {
    fn new(timeline: &Timeline, process: &Process) -> Self {
        let (mut operators, mut has_modules) = (Vec::new(), false);
        let entries = process.chunks_of(holds_annotations);
        for chunk in process.captured_ranges.iter().chain(entries).filter_map(|entry| timeline.decoded(entry)) {
            for row in chunk.rows() {
                has_modules = has_modules || module_class(process, &chunk, row).is_some();
                let is_forward =
                    chunk.operator(row).is_some_and(|it| !it.name.contains("Backward") && it.subject == it.name);
                let found = is_forward.then(|| sequence(&chunk, row)).flatten().zip(row.thread());
                operators.extend(found.map(|(number, thread)| (number, row.time().start, thread)));
            }
            if operators.len() >= MAX_OPERATORS {
                break;
            }
        }
        operators.sort_unstable();
        Self(if has_modules { operators } else { Vec::new() })
    }
}

pub(super) fn forward_of(timeline: &Timeline, scopes: &Scopes, innermost: ScopeId) -> Option<Moment> {
    let step = &scopes[scopes[innermost].backward?];
    let (number, process) = (sequence(&step.chunk, step.row())?, &timeline.processes[step.process]);
    let Index(operators) = process.provenance.forward.get_or_init(|| Index::new(timeline, process));
    // Operators that need no gradient share the number of the next that does.
    let before = operators.partition_point(|it| (it.0, it.1) < (number, step.row().time().start));
    let &(_, time, thread) = operators[..before].last().filter(|it| it.0 == number)?;
    Some(Moment { process: step.process, time, thread })
}
