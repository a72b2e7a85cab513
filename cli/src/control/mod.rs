//! Commands that act on a running job from outside: control, snapshots, compression and suspension.

pub mod compression;
pub mod ctl;
pub mod dumps;
mod snapshot;
pub mod suspend;
pub mod watch;
