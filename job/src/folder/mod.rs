//! The folder that a job records into, as its processes and the command both see it.

mod control_command;
mod dumps;
mod recent;
mod retention;
mod rotating;
mod segments;
mod snapshots;

pub use control_command::{ControlCommand, Order};
pub use dumps::{DumpRequest, Dumps};
pub use recent::{RecentChunks, latest_wall_time};
pub use retention::{Pruned, prune};
pub use rotating::{LiveSegments, live_recording};
pub use segments::{Recording, abandoned, close_abandoned, close_dead, recordings, segment_path, unclosed};
pub use snapshots::{Snapshots, is_snapshot_folder};
