//! What a running job and the `cuflow` command share: the slots that survive a crash, the folder of segments, control
//! commands, and settings.

pub mod captures;
pub mod folder;
pub mod live;
mod mapped;
mod recording;
pub mod settings;

pub use mapped::{MappedFile, anonymous_words};
pub use recording::{across_rotation, open_recording, read_recording};
