//! What is done beside a running job, through its folder.

pub mod ctl;
pub mod packing;
mod snapshot;
pub mod suspend;
pub mod watch;
