//! The commands that read traces, and what they share.

pub mod archive;
mod categories;
pub mod check;
pub mod convert;
pub mod diff;
pub mod dump;
pub mod inputs;
pub mod open;
mod options;
pub mod output;
mod removal;
pub mod report;
mod runs;
mod size;
pub mod summary;
pub mod symbols;
mod tables;
mod threads;
mod warnings;
pub mod whatif;
