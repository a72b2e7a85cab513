//! Finds the kind of an operation. A program repeats itself, so each kind remembers which came next, and that one is
//! fetched into the cache ahead of its launch.

use std::sync::Arc;

use foldhash::HashMap;

use super::driver::Handle;
use super::functions::Shape;
use super::sampling::{Code, Kind};
use crate::os::pages::prefetch_for_write;

const MAX_KINDS: usize = 1 << 16;
const NONE: u32 = u32::MAX;

#[derive(Default)]
pub struct Kinds {
    entries: Vec<Entry>,
    indexes: HashMap<Key, u32>,
    code: HashMap<Handle, Arc<Code>>,
}

/// One kernel and grid can serve problems of many sizes, as cuBLAS's do. So the code of the two operations before it
/// counts too, unless it is a graph.
type Key = (Shape, [Handle; 2]);

struct Entry {
    shape: Shape,
    kind: Arc<Kind>,
    /// The entry that came next last time, and the one that did before that, as after a loop's last turn.
    next: u32,
    other: u32,
    /// Of the next entry's kind. It is never read through.
    next_address: usize,
}

/// What a stream was given last.
pub struct History {
    code: [Handle; 2],
    latest: u32,
    expected: u32,
}

impl History {
    pub const NONE: Self = Self { code: [0; 2], latest: NONE, expected: NONE };
}

impl Kinds {
    #[inline(always)]
    pub fn find(
        &mut self,
        shape: &Shape,
        history: &mut History,
        graph_number: impl FnOnce(Handle) -> u32,
    ) -> &Arc<Kind> {
        let index = match self.entries.get(history.expected as usize) {
            Some(entry) if entry.shape.is(shape) => history.expected,
            _ => self.find_unexpected(*shape, history, graph_number),
        };
        let entry = &self.entries[index as usize];
        *history = History { code: [history.code[1], shape.code()], latest: index, expected: entry.next };
        prefetch_for_write(self.entries.as_ptr().wrapping_add(entry.next as usize).cast());
        prefetch_for_write(std::ptr::without_provenance(entry.next_address));
        &entry.kind
    }

    #[inline(never)]
    fn find_unexpected(&mut self, shape: Shape, history: &History, number: impl FnOnce(Handle) -> u32) -> u32 {
        let other = self.entries.get(history.latest as usize).map_or(NONE, |latest| latest.other);
        let is_other = self.entries.get(other as usize).is_some_and(|entry| entry.shape.is(&shape));
        let index = if is_other { other } else { self.look_up(shape, history, number) };
        let address = Arc::as_ptr(&self.entries[index as usize].kind).addr();
        if let Some(latest) = self.entries.get_mut(history.latest as usize) {
            (latest.next, latest.other, latest.next_address) = (index, latest.next, address);
        }
        index
    }

    #[inline(never)]
    fn look_up(&mut self, shape: Shape, history: &History, number: impl FnOnce(Handle) -> u32) -> u32 {
        if self.entries.len() >= MAX_KINDS {
            self.entries.clear();
            self.indexes.clear();
        }
        let graph = if let Shape::Graph(graph) = shape { Some(graph) } else { None };
        *self.indexes.entry((shape, graph.map_or(history.code, |_| [0; 2]))).or_insert_with(|| {
            let is_kernel = matches!(shape, Shape::Kernel { .. });
            let code = is_kernel.then(|| self.code.entry(shape.code()).or_default().clone());
            let kind = Arc::new(Kind::new(shape, graph.map_or(0, number), code));
            self.entries.push(Entry { shape, kind, next: NONE, other: NONE, next_address: 0 });
            self.entries.len() as u32 - 1
        })
    }

    pub fn forget_graph(&mut self, graph: Handle) {
        if let Some(index) = self.indexes.remove(&(Shape::Graph(graph), [0; 2])) {
            self.entries[index as usize].shape = Shape::Graph(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_the_same_whether_or_not_it_was_expected() {
        let (mut kinds, mut history) = (Kinds::default(), History::NONE);
        let mut find = |function| {
            let shape = Shape::Kernel { function, grid: [1; 3], block: [1; 3], shared_bytes: 0 };
            kinds.find(&shape, &mut history, |_| 0).clone()
        };
        let found = [7, 8, 9, 7, 8, 9, 7, 8, 5, 7, 8, 9].map(&mut find);
        assert_eq!(found.each_ref().map(|kind| kind.shape.code()), [7, 8, 9, 7, 8, 9, 7, 8, 5, 7, 8, 9]);
        assert!(Arc::ptr_eq(&found[2], &found[5]) && Arc::ptr_eq(&found[2], &found[11]));
        assert!(!Arc::ptr_eq(&found[6], &found[9]), "the work before them differs");
    }

    #[test]
    fn a_new_graph_may_have_an_old_ones_handle() {
        let (mut kinds, mut history) = (Kinds::default(), History::NONE);
        let numbers = [1, 2, 3].map(|number| kinds.find(&Shape::Graph(64), &mut history, |_| number).number);
        kinds.forget_graph(64);
        assert_eq!((numbers, kinds.find(&Shape::Graph(64), &mut history, |_| 4).number), ([1; 3], 4));
    }
}
