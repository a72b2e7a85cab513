//! The page that hands a trace to the Perfetto UI, and the style and script of the HTML report.

/// Shows the UI in a frame and posts it the trace. It fetches two things from beside itself: `settings`, a JSON
/// object with `ui`, `title` and `fileName`, and `trace`.
pub const OPEN_PAGE: &str = include_str!("open.html");

pub const REPORT_STYLE: &str = include_str!("report.css");

/// Sorts any table of the page by the heading that is clicked: by `data-value`, or as text if the heading's class is
/// `text`.
pub const REPORT_SCRIPT: &str = include_str!("report.js");
