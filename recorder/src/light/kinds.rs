//! Finds the kind of an operation.

use std::collections::hash_map::IntoValues;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::driver::Handle;
use super::family::Family;
use super::functions::Shape;
use super::sampling::Kind;
use super::table::{self, Key, Table};

/// Shards share this, though each may have an eighth of it. One more would double the map.
const MAX_KINDS: usize = 7 << 13;
const MOST_SHARES: usize = 8;

/// The code of the two operations that a thread launched last. One kernel and grid can serve problems of many sizes, as
/// cuBLAS's do, so this is part of a kind, unless that is a graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct History(pub u64);

impl History {
    pub const NONE: Self = Self(0);

    /// The lower half of a handle is enough to tell them apart.
    #[inline(always)]
    pub fn add(&mut self, shape: &Shape) {
        self.0 = self.0 << 32 | u64::from(shape.code() as u32);
    }
}

#[derive(Default)]
pub struct Kinds {
    all: HashMap<(Shape, History), Arc<Kind>>,
    /// One is freed for each launch that takes the lock. All at once would hold a launch up for over 10 ms.
    forgotten: Option<IntoValues<(Shape, History), Arc<Kind>>>,
    families: HashMap<Shape, Arc<Family>>,
    /// It is replaced once it is full.
    pub table: Option<Arc<Table>>,
    in_table: usize,
}

impl Kinds {
    /// Forgets all once it has more than its share.
    pub fn make_room(&mut self, shards_in_use: impl FnOnce() -> usize) {
        self.forgotten.take_if(|kinds| kinds.next().is_none());
        if self.all.len() >= MAX_KINDS / MOST_SHARES && self.all.len() * shards_in_use() >= MAX_KINDS {
            let empty = HashMap::with_capacity_and_hasher(self.all.len(), Default::default());
            self.forgotten = Some(std::mem::replace(&mut self.all, empty).into_values());
            (self.table, self.in_table) = (None, 0);
        }
    }

    pub fn find(&mut self, shape: Shape, history: History, graph_number: impl FnOnce(Handle) -> u32) -> Arc<Kind> {
        let graph = if let Shape::Graph(graph) = shape { Some(graph) } else { None };
        let kind = self.all.entry((shape, graph.map_or(history, |_| History::NONE))).or_insert_with(|| {
            let family = shape.family().map(|family| self.families.entry(family).or_default().clone());
            Arc::new(Kind::new(shape, graph.map_or(0, graph_number), family))
        });
        let kind = kind.clone();
        if kind.may_go_untimed() {
            self.put_in_table(Key::of(&shape, history), &kind);
        }
        kind
    }

    /// For a new kind that the budget had no turn for. None can come before the collector's next round.
    pub fn pass_over(&mut self, kind: &Arc<Kind>, history: History) {
        // One that never comes again would only fill the table.
        if kind.was_passed_over.swap(true, Relaxed) {
            let key = Key::of(&kind.shape, history);
            self.put_in_table(key, kind).put_off_turns(key, kind);
        }
    }

    fn put_in_table(&mut self, key: Key, kind: &Arc<Kind>) -> &Table {
        if self.in_table == table::MAX_KINDS {
            (self.table, self.in_table) = (None, 0);
        }
        let table = self.table.get_or_insert_with(Table::new);
        self.in_table += usize::from(table.insert(key, kind));
        table
    }

    pub fn forget_graph(&mut self, graph: Handle) {
        self.all.remove(&(Shape::Graph(graph), History::NONE));
    }
}

#[cfg(test)]
mod tests {
    use super::super::sampling::{Random, Turns};
    use super::*;

    #[test]
    fn the_work_before_a_kernel_is_part_of_its_kind() {
        let (mut kinds, shape) =
            (Kinds::default(), Shape::Kernel { function: 9, grid: [1; 3], block: [1; 3], shared_bytes: 0 });
        let after = |graphs: [Handle; 2]| {
            let mut history = History(6);
            graphs.into_iter().for_each(|graph| history.add(&Shape::Graph(graph)));
            history
        };
        let found = [[7, 8], [8, 7], [7, 8]].map(|before| kinds.find(shape, after(before), |_| 0));
        assert!(Arc::ptr_eq(&found[0], &found[2]) && !Arc::ptr_eq(&found[0], &found[1]));
    }

    #[test]
    fn the_table_follows_a_kind_that_was_forgotten_and_found_again() {
        let (mut kinds, turns, hot) = (Kinds::default(), Turns::default(), Shape::Memset(0));
        turns.earn_until(i64::MAX / 2);
        for _ in 0..2 {
            let kind = kinds.find(hot, History::NONE, |_| 0);
            while turns.take(&kind, Random::new(1)) {}
            kinds.find(hot, History::NONE, |_| 0);
            let table = kinds.table.clone().unwrap();
            assert!(Arc::ptr_eq(table.kind(table.find(Key::of(&hot, History::NONE)).unwrap().0), &kind));
            (1..=MAX_KINDS as u64 / 8).for_each(|bytes| _ = kinds.find(Shape::Memset(bytes), History::NONE, |_| 0));
            kinds.make_room(|| 1);
            assert!(kinds.table.is_some());
            kinds.make_room(|| 8);
            assert!(kinds.all.is_empty());
        }
    }

    #[test]
    fn a_kind_that_was_passed_over_takes_no_lock_for_a_turn_until_the_next_round() {
        let (mut kinds, shape) = (Kinds::default(), Shape::Memset(0));
        let kind = kinds.find(shape, History::NONE, |_| 0);
        kinds.pass_over(&kind, History::NONE);
        assert!(kinds.table.is_none() && kind.awaits_first_turns());
        for _ in 0..2 {
            kinds.pass_over(&kind, History::NONE);
            let table = kinds.table.as_ref().unwrap();
            let weight = || table.find(Key::of(&shape, History::NONE)).unwrap().1;
            assert_eq!(weight(), kind.weight());
            table.update_weights();
            assert!(weight() == kind.turn_weight() && weight() > 100 * kind.weight());
        }
    }

    #[test]
    fn a_new_graph_may_have_an_old_ones_handle() {
        let mut kinds = Kinds::default();
        let numbers = [1, 2, 3].map(|number| kinds.find(Shape::Graph(64), History(number.into()), |_| number).number);
        kinds.forget_graph(64);
        assert_eq!((numbers, kinds.find(Shape::Graph(64), History::NONE, |_| 4).number), ([1; 3], 4));
    }
}
