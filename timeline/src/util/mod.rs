//! Data structures and loops of general use.

pub(crate) mod dense_map;
pub(crate) mod heap;
pub(crate) mod interval_tree;
pub(crate) mod pipeline;
pub(crate) mod sort;
