//! Finds the operators and modules that a thread is in at some moments.

use std::sync::Arc;

use cuflow_format::{RangeStyle, Role, Subject};
use cuflow_meaning::{torch, xla};

use crate::phases::ranges::{self, Style};
use crate::util::sort::sort_nearly_sorted;
use crate::{DecodedChunk, Operator, Process, Row, Timeline};

/// Deeper scopes count for those around them.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Moment {
    /// Among the timeline's.
    pub process: usize,
    /// On that process's own clock.
    pub time: i64,
    pub thread: i64,
}

pub(super) type ScopeId = u32;

/// A call of an operator or a module.
pub(super) struct Scope {
    pub chunk: Arc<DecodedChunk>,
    row: u16,
    /// Its [`crate::Event::number`].
    pub number: u64,
    pub process: usize,
    pub is_module: bool,
    parent: Option<ScopeId>,
    /// The innermost step of a backward pass that it is, or is in.
    pub backward: Option<ScopeId>,
    /// The classes of the modules that it is or is in.
    pub path: Option<Arc<str>>,
}

impl Scope {
    pub fn row(&self) -> Row<'_> {
        self.chunk.row(self.row.into())
    }

    pub fn operator(&self) -> Option<Operator<'_>> {
        (!self.is_module).then(|| self.chunk.operator(self.row()))?
    }

    pub fn is_backward_module(&self) -> bool {
        self.is_module && is_backward_module(&self.chunk, self.row())
    }

    /// It stands in for a module where XLA names no scope.
    pub fn jitted_function(&self) -> Option<&str> {
        jitted_function(&self.chunk, self.row())
    }

    /// Its class, or the scopes that XLA names an operator by. From the outside in.
    pub fn classes(&self) -> impl DoubleEndedIterator<Item = &str> {
        let own = self.is_module.then(|| class_in(&self.chunk, self.row())).flatten();
        own.into_iter().chain(self.operator().into_iter().flat_map(|operator| xla::scopes(operator.name)))
    }
}

pub(super) fn is_backward_module(chunk: &DecodedChunk, row: Row) -> bool {
    matches!(row, Row::Range(range) if torch::is_backward_module(chunk.text(range.name)))
}

fn jitted_function<'a>(chunk: &'a DecodedChunk, row: Row) -> Option<&'a str> {
    if let Row::Range(range) = row { xla::module(chunk.text(range.name)) } else { None }
}

fn class_in<'a>(chunk: &'a DecodedChunk, row: Row) -> Option<&'a str> {
    match row {
        Row::Span(span) if span.role == Role::Module && span.device.is_none() => Some(chunk.text(span.subject)),
        Row::Range(range) if range.domain != 0 && range.style == RangeStyle::Nested => {
            torch::module_class(chunk.text(range.name))
        }
        _ => None,
    }
}

pub(super) fn module_class<'a>(process: &Process, chunk: &'a DecodedChunk, row: Row) -> Option<&'a str> {
    class_in(chunk, row).filter(|_| match row {
        Row::Range(range) => process.label(Subject::Domain, range.domain.into(), None) == Some(torch::DOMAIN),
        _ => true,
    })
}

#[derive(Default)]
pub(super) struct Scopes {
    all: Vec<Scope>,
    /// Equal paths share their text.
    paths: foldhash::HashSet<Arc<str>>,
}

impl std::ops::Index<ScopeId> for Scopes {
    type Output = Scope;

    fn index(&self, id: ScopeId) -> &Scope {
        &self.all[id as usize]
    }
}

impl Scopes {
    pub fn may_be_in(process: &Process) -> bool {
        !Self::range_index(process).is_empty()
    }

    fn range_index(process: &Process) -> &ranges::Index {
        process.provenance.scopes.get_or_init(|| ranges::Index::new(process))
    }

    pub fn outwards(&self, innermost: Option<ScopeId>) -> impl Iterator<Item = &Scope> {
        std::iter::successors(innermost.map(|id| &self[id]), |scope| Some(&self[scope.parent?]))
    }

    /// The innermost scope at each moment that has one, with the number that came with the moment.
    pub fn at(&mut self, timeline: &Timeline, moments: impl Iterator<Item = (usize, Moment)>) -> Vec<(usize, ScopeId)> {
        let (mut moments, mut innermost) = (Vec::from_iter(moments), Vec::new());
        sort_nearly_sorted(&mut moments, |(_, moment)| (moment.process, moment.time));
        for moments in moments.chunk_by(|a, b| a.1.process == b.1.process) {
            self.sweep(timeline, moments, &mut innermost);
        }
        innermost
    }

    fn sweep(&mut self, timeline: &Timeline, moments: &[(usize, Moment)], innermost: &mut Vec<(usize, ScopeId)>) {
        let process = &timeline.processes[moments[0].1.process];
        let describe = |chunk: &DecodedChunk, row: Row| {
            let is_scope = module_class(process, chunk, row).is_some()
                || chunk.operator(row).is_some()
                || jitted_function(chunk, row).is_some();
            row.thread().filter(|_| is_scope).map(|thread| (thread, Style::Nested))
        };
        let times = Vec::from_iter(moments.iter().map(|(_, moment)| moment.time));
        let found = Self::range_index(process).around((timeline, process), &times, describe, |_| true);
        if found.ranges.is_empty() {
            return;
        }
        // By thread: each open scope with its end.
        let (mut open, mut ranges) =
            (foldhash::HashMap::<i64, Vec<(i64, ScopeId)>>::default(), found.ranges.iter().peekable());
        let close = |stack: &mut Vec<(i64, ScopeId)>, now| while stack.pop_if(|(end, _)| *end <= now).is_some() {};
        for &(asker, moment) in moments {
            while let Some(range) = ranges.next_if(|range| range.time.start <= moment.time) {
                let stack = open.entry(range.thread).or_default();
                close(stack, range.time.start);
                if stack.len() < MAX_DEPTH {
                    let (chunk, parent) = (found.chunks[range.chunk as usize].clone(), stack.last().copied());
                    let scope = Scope {
                        is_module: module_class(process, &chunk, chunk.row(range.row.into())).is_some(),
                        chunk,
                        row: range.row,
                        number: range.number,
                        process: moment.process,
                        parent: parent.map(|(_, id)| id),
                        backward: None,
                        path: None,
                    };
                    // Rounded times can make a child seem to outlast its parent.
                    stack.push((parent.map_or(range.time.end, |(end, _)| end.min(range.time.end)), self.add(scope)));
                }
            }
            if let Some(stack) = open.get_mut(&moment.thread) {
                close(stack, moment.time);
                innermost.extend(stack.last().map(|&(_, id)| (asker, id)));
            }
        }
    }

    fn add(&mut self, mut scope: Scope) -> ScopeId {
        let (id, parent) = (self.all.len() as ScopeId, scope.parent.map(|id| &self.all[id as usize]));
        let is_backward = scope.operator().is_some_and(|operator| operator.subject != operator.name);
        scope.backward = is_backward.then_some(id).or(parent.and_then(|parent| parent.backward));
        let outer = parent.and_then(|parent| parent.path.clone());
        scope.path = match Vec::from_iter(scope.classes()) {
            own if own.is_empty() => outer,
            own => {
                let path = Vec::from_iter(outer.as_deref().into_iter().chain(own)).join("/");
                let shared = self.paths.get(&*path).cloned().unwrap_or_else(|| path.into());
                self.paths.insert(shared.clone());
                Some(shared)
            }
        };
        self.all.push(scope);
        id
    }
}
