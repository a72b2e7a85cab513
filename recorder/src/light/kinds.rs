//! Finds the kind of an operation. A program repeats itself, so each kind remembers which came next, and that one is
//! fetched into the cache ahead of its launch.

use std::sync::Arc;

use foldhash::HashMap;

use super::driver::Handle;
use super::functions::Shape;
use super::sampling::{Code, Kind};
use crate::os::pages::prefetch_for_write;

const MAX_KINDS: usize = 1 << 16;

#[derive(Default)]
pub struct Kinds {
    entries: Vec<Entry>,
    /// By fingerprint.
    indexes: HashMap<u64, usize>,
    code: HashMap<Handle, Arc<Code>>,
}

struct Entry {
    fingerprint: u64,
    kind: Arc<Kind>,
    next: usize,
    /// Of the next entry's kind. It is never read through.
    next_address: usize,
}

/// What a stream was given last.
#[derive(Default)]
pub struct History {
    code: [Handle; 2],
    latest: usize,
    expected: usize,
}

impl Kinds {
    #[inline(always)]
    pub fn find(&mut self, shape: Shape, history: &mut History, graph_number: impl FnOnce(Handle) -> u32) -> Arc<Kind> {
        let fingerprint = shape.fingerprint(history.code);
        let index = match self.entries.get(history.expected) {
            Some(entry) if entry.fingerprint == fingerprint => history.expected,
            _ => self.look_up(fingerprint, shape, history.latest, graph_number),
        };
        let entry = &self.entries[index];
        *history = History { code: [history.code[1], shape.code()], latest: index, expected: entry.next };
        prefetch_for_write(self.entries.as_ptr().wrapping_add(entry.next).cast());
        prefetch_for_write(std::ptr::without_provenance(entry.next_address));
        entry.kind.clone()
    }

    #[inline(never)]
    fn look_up(&mut self, fingerprint: u64, shape: Shape, after: usize, number: impl FnOnce(Handle) -> u32) -> usize {
        if self.entries.len() >= MAX_KINDS {
            self.entries.clear();
            self.indexes.clear();
        }
        let index = *self.indexes.entry(fingerprint).or_insert_with(|| {
            let number = if let Shape::Graph(graph) = shape { number(graph) } else { 0 };
            let is_kernel = matches!(shape, Shape::Kernel { .. });
            let code = is_kernel.then(|| self.code.entry(shape.code()).or_default().clone());
            let kind = Arc::new(Kind::new(shape, number, code));
            self.entries.push(Entry { fingerprint, kind, next: 0, next_address: 0 });
            self.entries.len() - 1
        });
        let address = Arc::as_ptr(&self.entries[index].kind).addr();
        self.entries.get_mut(after).into_iter().for_each(|it| (it.next, it.next_address) = (index, address));
        index
    }

    pub fn forget_graph(&mut self, graph: Handle) {
        if let Some(index) = self.indexes.remove(&Shape::Graph(graph).fingerprint([0; 2])) {
            self.entries[index].fingerprint = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_the_same_whether_or_not_it_was_expected() {
        let (mut kinds, mut history) = (Kinds::default(), History::default());
        let mut find = |function| {
            let shape = Shape::Kernel { function, grid: [1; 3], block: [1; 3], shared_bytes: 0 };
            kinds.find(shape, &mut history, |_| 0)
        };
        let found = [7, 8, 9, 7, 8, 9, 7, 8, 5, 7, 8, 9].map(&mut find);
        assert_eq!(found.each_ref().map(|kind| kind.shape.code()), [7, 8, 9, 7, 8, 9, 7, 8, 5, 7, 8, 9]);
        assert!(Arc::ptr_eq(&found[2], &found[5]) && Arc::ptr_eq(&found[2], &found[11]));
        assert!(!Arc::ptr_eq(&found[6], &found[9]), "the work before them differs");
    }

    #[test]
    fn a_new_graph_may_have_an_old_ones_handle() {
        let (mut kinds, mut history) = (Kinds::default(), History::default());
        let numbers = [1, 2, 3].map(|number| kinds.find(Shape::Graph(64), &mut history, |_| number).number);
        kinds.forget_graph(64);
        assert_eq!((numbers, kinds.find(Shape::Graph(64), &mut history, |_| 4).number), ([1; 3], 4));
    }
}
