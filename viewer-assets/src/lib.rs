//! The page that hands a trace to the Perfetto UI.

/// Shows the UI in a frame and posts it the trace. It fetches two things from beside itself: `settings`, a JSON
/// object with `ui`, `title` and `fileName`, and `trace`.
pub const OPEN_PAGE: &str = include_str!("open.html");
