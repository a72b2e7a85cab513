//! Which events of one process are selected. All times here are timeline times.

use std::sync::Arc;

use cuflow_format::{Call, Direction, Event, Interval, Kind, Role};

use crate::chunks::decoded::is_gpu_work;
use crate::process::inspections::Inspections;
use crate::{DecodedChunk, Row, Step};

pub(crate) const ALWAYS: Interval = Interval::new(i64::MIN, i64::MAX);

#[derive(Clone)]
pub(crate) struct ProcessFilter {
    /// An index into [`crate::Timeline::processes`].
    pub process: usize,
    pub window: Interval,
    /// An event is selected only if it is in all of these.
    pub launch_windows: Vec<LaunchWindow>,
    pub excluded: Arc<[String]>,
    pub steps: crate::steps::CachedSteps,
    /// Events that these inspections distorted are left out.
    pub hidden: Option<Arc<Inspections>>,
    pub hides_estimates: bool,
}

/// An interval of the host's time, with the GPU work that was launched in it, however much later that work ran.
#[derive(Clone, Copy)]
pub(crate) struct LaunchWindow {
    /// Half open: what starts at its end belongs to the next window.
    pub host: Interval,
    /// Covers the work that it launched.
    pub gpu: Interval,
    /// It is one of several that tile the timeline, so each call and each operation must be in exactly one.
    pub is_tile: bool,
    /// Set if this window is a step that the user chose.
    pub step: Option<Step>,
}

impl LaunchWindow {
    pub fn holds(&self, moment: i64) -> bool {
        (self.host.start..self.host.end).contains(&moment)
    }

    fn meets(&self, time: Interval) -> bool {
        self.holds(time.start) || (time.start < self.host.start && self.host.start < time.end)
    }
}

impl ProcessFilter {
    pub fn new(process: usize, window: Interval, excluded: Arc<[String]>) -> Self {
        Self {
            process,
            window,
            launch_windows: Vec::new(),
            excluded,
            steps: Arc::default(),
            hidden: None,
            hides_estimates: false,
        }
    }

    pub fn is_all_time(&self) -> bool {
        self.window == ALWAYS && self.launch_windows.is_empty()
    }

    /// Whether every event that has a time is selected.
    pub fn holds_everything(&self) -> bool {
        self.is_all_time() && self.excluded.is_empty() && self.hidden.is_none() && !self.hides_estimates
    }

    /// Whether an event's time alone says if it is selected.
    pub fn is_only_a_window(&self) -> bool {
        self.launch_windows.is_empty() && self.excluded.is_empty() && !self.hides_estimates
    }

    /// Whether a chunk, or a part of one, that covers this time can hold a selected event.
    pub fn may_hold(&self, kind: Kind, time: Interval) -> bool {
        let reaches = |launch_window: &LaunchWindow| match kind {
            Call::KIND => time.overlaps(launch_window.host),
            _ if is_gpu_work(kind) && !launch_window.is_tile => time.overlaps(launch_window.gpu),
            _ => time.overlaps(launch_window.host) || time.overlaps(launch_window.gpu),
        };
        time.overlaps(self.window) && self.launch_windows.iter().all(reaches)
    }

    /// Every chunk that [`ProcessFilter::may_hold`] accepts overlaps this time.
    pub fn reach(&self) -> Interval {
        self.launch_windows.last().map_or(self.window, |it| it.host.cover(it.gpu))
    }

    #[inline]
    pub fn shows_category(&self, category: &str) -> bool {
        !self.excluded.iter().any(|excluded| excluded == category)
    }

    /// Whether a row is selected. GPU work must also pass [`ProcessFilter::holds_work`].
    #[inline(always)]
    pub fn holds(&self, chunk: &DecodedChunk, row: Row, time: Interval) -> bool {
        let in_window = |launch_window: &LaunchWindow| match row {
            Row::Call(_) => Self::window_holds_call(launch_window, time),
            Row::Paging(_) if launch_window.is_tile => launch_window.holds(time.start),
            // A migration or fault that brings pages to a GPU is selected with the work that needed them.
            Row::Paging(row) if row.device().is_some() && row.direction != Direction::DeviceToHost => {
                time.overlaps(launch_window.gpu) || launch_window.meets(time)
            }
            // A wait or an allocation is drawn beside a stream, but has the time of its call.
            Row::Span(span) if span.correlation.is_some() => launch_window.meets(time),
            Row::Span(span) if span.device.is_some() && !launch_window.is_tile => match span.role {
                // An annotation that merely overlaps the work belongs to the range before or after.
                Role::Annotation => {
                    time.overlaps(launch_window.gpu)
                        && [time, launch_window.gpu].contains(&time.cover(launch_window.gpu))
                }
                _ => time.overlaps(launch_window.gpu) || launch_window.meets(time),
            },
            // Work that is ruled out here needs no search for its launch.
            _ if row.queue().is_some() => {
                time.overlaps(launch_window.gpu) || launch_window.is_tile && launch_window.holds(time.start)
            }
            _ => launch_window.meets(time),
        };
        time.overlaps(self.window)
            && self.launch_windows.iter().all(in_window)
            && (self.excluded.is_empty() || self.shows_category(chunk.category(row)))
            && self.hidden.as_ref().is_none_or(|inspections| inspections.distortion(row).is_none())
            && !(self.hides_estimates && chunk.estimate_error(row).is_some())
    }

    #[inline]
    pub fn holds_call(&self, category: &str, time: Interval) -> bool {
        time.overlaps(self.window)
            && self.launch_windows.iter().all(|launch_window| Self::window_holds_call(launch_window, time))
            && self.shows_category(category)
    }

    #[inline]
    pub fn holds_work(&self, category: &str, time: Interval, launch_start: Option<i64>) -> bool {
        let in_window = |launch_window: &LaunchWindow| match launch_start {
            Some(start) => launch_window.holds(start),
            None => launch_window.is_tile && launch_window.holds(time.start),
        };
        time.overlaps(self.window) && self.launch_windows.iter().all(in_window) && self.shows_category(category)
    }

    fn window_holds_call(launch_window: &LaunchWindow, time: Interval) -> bool {
        if launch_window.is_tile { launch_window.holds(time.start) } else { launch_window.meets(time) }
    }
}
