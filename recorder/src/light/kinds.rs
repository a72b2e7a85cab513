//! Finds the kind of an operation.

use std::sync::Arc;

use foldhash::HashMap;

use super::driver::Handle;
use super::functions::Shape;
use super::sampling::{Code, Kind};
use super::table::{self, Key, Table};

const MAX_KINDS: usize = 1 << 16;

/// The code of the two operations that a thread launched last. One kernel and grid can serve problems of many sizes, as
/// cuBLAS's do, so this is part of a kind, unless that is a graph.
pub type History = [Handle; 2];

#[derive(Default)]
pub struct Kinds {
    all: HashMap<(Shape, History), Arc<Kind>>,
    code: HashMap<Handle, Arc<Code>>,
    /// It is replaced once it is full.
    pub table: Option<Arc<Table>>,
    in_table: usize,
}

impl Kinds {
    pub fn find(&mut self, shape: Shape, history: History, graph_number: impl FnOnce(Handle) -> u32) -> Arc<Kind> {
        if self.all.len() >= MAX_KINDS {
            self.all.clear();
            (self.table, self.in_table) = (None, 0);
        }
        let graph = if let Shape::Graph(graph) = shape { Some(graph) } else { None };
        let kind = self.all.entry((shape, graph.map_or(history, |_| [0; 2]))).or_insert_with(|| {
            let is_kernel = matches!(shape, Shape::Kernel { .. });
            let code = is_kernel.then(|| self.code.entry(shape.code()).or_default().clone());
            Arc::new(Kind::new(shape, graph.map_or(0, graph_number), code))
        });
        if kind.may_go_untimed() {
            if self.in_table == table::MAX_KINDS {
                (self.table, self.in_table) = (None, 0);
            }
            self.in_table +=
                usize::from(self.table.get_or_insert_with(Table::new).insert(Key::of(&shape, history), kind));
        }
        kind.clone()
    }

    pub fn forget_graph(&mut self, graph: Handle) {
        self.all.remove(&(Shape::Graph(graph), [0; 2]));
    }
}

#[cfg(test)]
mod tests {
    use super::super::sampling::{FirstTurns, Random};
    use super::*;

    #[test]
    fn the_work_before_a_kernel_is_part_of_its_kind() {
        let (mut kinds, shape) =
            (Kinds::default(), Shape::Kernel { function: 9, grid: [1; 3], block: [1; 3], shared_bytes: 0 });
        let found = [[7, 8], [8, 7], [7, 8]].map(|history| kinds.find(shape, history, |_| 0));
        assert!(Arc::ptr_eq(&found[0], &found[2]) && !Arc::ptr_eq(&found[0], &found[1]));
    }

    #[test]
    fn the_table_follows_a_kind_that_was_forgotten_and_found_again() {
        let (mut kinds, mut turns, hot) = (Kinds::default(), FirstTurns::default(), Shape::Memset(0));
        turns.now = i64::MAX / 2;
        for _ in 0..2 {
            let kind = kinds.find(hot, [0; 2], |_| 0);
            while turns.take(&kind, Random::new(1)) {}
            kinds.find(hot, [0; 2], |_| 0);
            let table = kinds.table.clone().unwrap();
            assert!(Arc::ptr_eq(table.kind(table.find(Key::of(&hot, [0; 2])).unwrap().0), &kind));
            (1..=MAX_KINDS as u64).for_each(|bytes| _ = kinds.find(Shape::Memset(bytes), [0; 2], |_| 0));
        }
    }

    #[test]
    fn a_new_graph_may_have_an_old_ones_handle() {
        let mut kinds = Kinds::default();
        let numbers = [1, 2, 3].map(|number| kinds.find(Shape::Graph(64), [number as Handle; 2], |_| number).number);
        kinds.forget_graph(64);
        assert_eq!((numbers, kinds.find(Shape::Graph(64), [0; 2], |_| 4).number), ([1; 3], 4));
    }
}
