//! Finds a process's collectives, and what is known of the identity of each.

use std::hash::BuildHasher;

use cuflow_format::Interval;
use cuflow_meaning::mpi::waits_for_all;
use foldhash::fast::FixedState;

use super::vote::CollectiveEnd;
use crate::collective::{annotation_details, kernel_details};
use crate::{MpiCall, Row, View};

/// The first collectives are enough to align by, and the limit bounds the time and memory that a long trace takes.
const MAX_COLLECTIVES: usize = 8192;

pub struct Collectives {
    all: Vec<Collective>,
    has_details: bool,
}

struct Collective {
    end: i64,
    /// `name` is a hash of the kernel's name. `details` is a hash of its group, operation and size.
    name: u64,
    details: Option<u64>,
}

impl Collectives {
    /// `view` holds one process.
    pub fn of(view: &View) -> Self {
        let mut all = Vec::new();
        let mut annotations = foldhash::HashMap::<i64, (Interval, u64)>::default();
        let mut annotated = foldhash::HashMap::<u64, u64>::default();
        for plan in view.plan(&|_| {}).time_slices {
            if all.len() >= MAX_COLLECTIVES {
                break;
            }
            let time_slice = plan.load();
            for event in time_slice.events() {
                match event.row {
                    Row::Range(range) if !range.open => {
                        let call = MpiCall::of(event.chunk, event.row).filter(|call| waits_for_all(call.name));
                        let hash = call.map(|it| FixedState::default().hash_one((it.communicator, it.sequence)));
                        all.extend(hash.map(|hash| Collective {
                            end: event.time().end,
                            name: hash,
                            details: Some(hash),
                        }));
                    }
                    Row::Span(span) if span.device.is_none() => {
                        let details = annotation_details(event.chunk, span);
                        annotations.extend(details.map(|details| (span.track, (event.time(), details))));
                    }
                    Row::Call(call) => {
                        if let Some((_, details)) =
                            annotations.get(&call.thread).filter(|(time, _)| event.time().start < time.end)
                        {
                            annotated.extend(event.launched().iter().map(|work| (work.number, *details)));
                        }
                    }
                    row if row.queue().is_some() => {
                        let from_annotation = annotated.remove(&event.number());
                        let Row::Kernel(kernel) = row else { continue };
                        let name = &time_slice.process().symbol(kernel.name).short;
                        if time_slice.process().is_communication(kernel.name) {
                            let details = kernel_details(event.chunk, row)
                                .or_else(|| event.launched_for().map(details_of))
                                .or(from_annotation);
                            all.push(Collective {
                                end: event.time().end,
                                name: FixedState::default().hash_one(name),
                                details,
                            });
                        }
                    }
                    _ => {}
                }
            }
        }
        all.truncate(MAX_COLLECTIVES);
        Self { has_details: all.iter().any(|collective| collective.details.is_some()), all }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn shares_any_with(&self, other: &Self) -> bool {
        !self.comparable_with(other).0.is_empty()
    }

    /// For each of the two processes, the collectives of a kind that the other ran too. A kind is a hash of the details
    /// if both processes have details, and otherwise of the name.
    pub fn comparable_with(&self, other: &Self) -> (Vec<CollectiveEnd>, Vec<CollectiveEnd>) {
        let kind = |it: &Collective| it.details.filter(|_| self.has_details && other.has_details).unwrap_or(it.name);
        let shared = |own: &Self, other: &Self| {
            let theirs: foldhash::HashSet<_> = other.all.iter().map(kind).collect();
            let collective_ends =
                own.all.iter().map(|collective| CollectiveEnd { kind: kind(collective), end: collective.end });
            collective_ends.filter(|collective_end| theirs.contains(&collective_end.kind)).collect()
        };
        (shared(self, other), shared(other, self))
    }
}

/// Only the communicator identifies a send or a receive, because the two sides differ in name and size.
fn details_of(collective: &crate::Collective) -> u64 {
    let is_pair = matches!(&*collective.operation, "Send" | "Recv");
    FixedState::default().hash_one((&collective.communicator, (!is_pair).then_some(collective)))
}
