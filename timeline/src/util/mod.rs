//! Data structures of general use.

pub(crate) mod dense_map;
pub(crate) mod heap;
pub(crate) mod interval_tree;
pub(crate) mod sort;
