//! Decodes chunks of events, and keeps the recent ones.

pub(crate) mod cache;
pub(crate) mod decoded;
pub(crate) mod migrate;
pub(crate) mod prefetch;
mod table;
