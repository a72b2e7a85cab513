//! Whether a browser can hold an export, and what to do if it cannot.

use cuflow_convert::{Conversion, Format};
use cuflow_timeline::View;

use crate::terminal::counted;

/// A browser gives Perfetto 4 GB. A plain event with its arrow takes 330 bytes of that, or 830 from JSON, and
/// arguments of its own can double that.
fn browser_events(format: Format) -> u64 {
    match format {
        Format::Perfetto => 5_000_000,
        Format::Json | Format::GzippedJson => 2_500_000,
    }
}

pub struct TooBig {
    pub complaint: String,
    /// Arguments that select a window that fits, from the start.
    pub window: String,
    /// A length for `--split`.
    pub length: String,
}

pub fn too_big(view: &View, conversion: &Conversion, format: Format) -> Option<TooBig> {
    let (events, limit) = (conversion.events(), browser_events(format));
    if events <= limit {
        return None;
    }
    let span = view.span();
    let fitting = conversion.window_holding(limit / 2);
    let length = round_down(fitting.duration().min(span.duration() / (2 * events / limit) as i64));
    let start = fitting.start / length * length;
    Some(TooBig {
        complaint: format!(
            "{} are too many for a browser, which copes with about {} in this format",
            counted(events, "event", "events"),
            indicatif::HumanCount(limit)
        ),
        window: format!("--from {} --to {}", as_argument(start), as_argument(start + length)),
        length: as_argument(length),
    })
}

/// To 1, 2 or 5 times a power of ten.
fn round_down(nanoseconds: i64) -> i64 {
    let power = 10i64.pow(nanoseconds.max(1).ilog10());
    power * [5, 2].into_iter().find(|&digit| nanoseconds / power >= digit).unwrap_or(1)
}

fn as_argument(nanoseconds: i64) -> String {
    let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1000, "us")];
    let (size, unit) = units.into_iter().find(|(size, _)| nanoseconds % size == 0).unwrap_or((1, "ns"));
    format!("{}{unit}", nanoseconds / size)
}
