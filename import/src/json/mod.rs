//! Chrome's trace JSON, read as a stream and parsed in parallel.
//!
//! The parser is our own because times must stay exact decimals, parsing must start in mid-array, and torch.profiler
//! writes JSON by pasting strings together, which a strict parser refuses.

mod cursor;
mod decimal;
mod document;
mod event;
mod pieces;
mod plain;
mod strings;
mod tree;
mod value;
mod window;

pub(crate) use cursor::Limit;
pub(crate) use document::read;
pub(crate) use event::{Event, Id};
pub(crate) use strings::quote;
pub(crate) use tree::Tree;
pub(crate) use value::{Bytes, Member, Value, find};
