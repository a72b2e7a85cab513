//! When recording should be on, given the options and the latest start or stop.

use cuflow_job::settings::{Sampling, Settings, Time};

const NEVER: i64 = i64::MAX;

/// One moment on the process's clock and on the wall clock.
pub type Now = cuflow_format::Anchor;

/// Recording is on once it is both allowed and wanted.
pub struct Schedule {
    /// Set by the delay, and by `cuflow ctl`.
    allowed_from: i64,
    /// Set by the program. Without `--capture`, `cuflow ctl start` sets it too.
    wanted_from: i64,
    has_capture: bool,
    duration: Option<Time>,
    sampling: Option<Sampling>,
    detail: Option<Sampling>,
    /// The window of detail that `cuflow ctl` has asked for.
    detail_until: i64,
    /// Its length, while CUPTI has yet to be attached for it.
    awaited_detail: Option<i64>,
}

fn is_sampled(Sampling { on, period }: Sampling, now: Now) -> bool {
    now.wall.rem_euclid(period.nanoseconds) < on.nanoseconds
}

impl Schedule {
    pub fn new(settings: &Settings, delay_end: i64) -> Self {
        let has_capture = settings.capture.is_some();
        Self {
            allowed_from: if settings.is_paused && has_capture { NEVER } else { delay_end },
            wanted_from: if settings.is_paused || has_capture { NEVER } else { i64::MIN },
            has_capture,
            duration: settings.duration,
            sampling: settings.sampling,
            detail: settings.detail,
            detail_until: i64::MIN,
            awaited_detail: None,
        }
    }

    /// A start or stop from `cuflow ctl`. A start cuts a delay short, and a stop overrides whatever the program asks.
    pub fn command(&mut self, start: bool, now: i64) {
        self.allowed_from = if start { now } else { NEVER };
        if start && !self.has_capture {
            self.wanted_from = now;
        }
    }

    /// A start or stop from the program.
    pub fn request(&mut self, start: bool, now: i64) {
        self.wanted_from = if start { now } else { NEVER };
    }

    pub fn ask_for_detail(&mut self, nanoseconds: i64, now: i64) {
        (self.detail_until, self.awaited_detail) = (now.saturating_add(nanoseconds), Some(nanoseconds));
    }

    /// The time that attaching has taken is not part of the window.
    pub fn detail_begins(&mut self, now: i64) {
        self.detail_until = self.awaited_detail.take().map_or(self.detail_until, |length| now.saturating_add(length));
    }

    pub fn wants_detail(&self, now: Now) -> bool {
        now.time < self.detail_until || self.detail.is_some_and(|detail| is_sampled(detail, now))
    }

    fn from(&self) -> i64 {
        self.allowed_from.max(self.wanted_from)
    }

    fn until(&self) -> i64 {
        self.duration.map_or(NEVER, |duration| self.from().saturating_add(duration.nanoseconds))
    }

    /// Sampling follows the wall clock, so that all ranks sample the same moments without talking to each other.
    pub fn is_on(&self, now: Now) -> bool {
        (self.from()..self.until()).contains(&now.time)
            && self.sampling.is_none_or(|sampling| is_sampled(sampling, now))
    }

    /// In nanoseconds. What is wanted stays as it is for at least this long.
    pub fn steady_for(&self, now: Now) -> i64 {
        let to_edge = |Sampling { on, period }| {
            let into = now.wall.rem_euclid(period.nanoseconds);
            (if into < on.nanoseconds { on } else { period }).nanoseconds - into
        };
        let ends = [self.from(), self.until(), self.detail_until].map(|time| time.saturating_sub(now.time));
        ends.into_iter()
            .chain([self.sampling, self.detail].into_iter().flatten().map(to_edge))
            .filter(|&wait| wait > 0)
            .min()
            .unwrap_or(NEVER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = Time::seconds(1).nanoseconds;

    fn schedule(variables: &[(&str, &str)], delay: i64) -> Schedule {
        let value =
            |name: &str| variables.iter().chain(&[("CUFLOW_DIR", "run")]).find(|it| it.0 == name).map(|it| it.1.into());
        Schedule::new(&Settings::read(&value).unwrap(), delay * SECOND)
    }

    /// The wall clock is 27 s ahead.
    fn at(second: i64) -> Now {
        Now { time: second * SECOND, wall: (second + 27) * SECOND }
    }

    fn seconds_on(schedule: &Schedule) -> Vec<i64> {
        (0..70).filter(|&second| schedule.is_on(at(second))).collect()
    }

    #[test]
    fn a_duration_counts_from_the_end_of_the_delay() {
        let schedule = schedule(&[("CUFLOW_DURATION", "3s")], 6);
        assert_eq!(seconds_on(&schedule), [6, 7, 8]);
        assert_eq!([1, 6].map(|second| schedule.steady_for(at(second)) / SECOND), [5, 3]);
    }

    #[test]
    fn samples_follow_the_wall_clock() {
        let schedule = schedule(&[("CUFLOW_SAMPLE", "2s/30s")], 0);
        assert_eq!(seconds_on(&schedule), [3, 4, 33, 34, 63, 64]);
        assert_eq!([0, 3, 5].map(|second| schedule.steady_for(at(second)) / SECOND), [3, 2, 28]);
    }

    #[test]
    fn detail_comes_by_the_wall_clock_or_for_its_whole_length_once_cupti_is_there() {
        let mut schedule = schedule(&[("CUFLOW_DETAIL", "1s/30s")], 0);
        schedule.ask_for_detail(3 * SECOND, 0);
        schedule.detail_begins(2 * SECOND);
        assert_eq!(Vec::from_iter((2..70).filter(|&second| schedule.wants_detail(at(second)))), [2, 3, 4, 33, 63]);
        assert_eq!([4, 5].map(|second| schedule.steady_for(at(second)) / SECOND), [1, 28]);
    }

    #[test]
    fn a_capture_waits_for_the_delay_and_only_an_order_cuts_that_short() {
        let mut schedule = schedule(&[("CUFLOW_DURATION", "2s"), ("CUFLOW_CAPTURE", "profiler")], 10);
        schedule.request(true, 5 * SECOND);
        assert_eq!(seconds_on(&schedule), [10, 11]);
        schedule.command(true, 6 * SECOND);
        assert_eq!(seconds_on(&schedule), [6, 7]);
        schedule.request(true, 9 * SECOND);
        assert_eq!(seconds_on(&schedule), [9, 10]);
    }

    #[test]
    fn an_order_to_stop_outlasts_the_programs_starts() {
        let mut schedule = schedule(&[("CUFLOW_CAPTURE", "range:step")], 0);
        schedule.command(false, SECOND);
        schedule.request(true, 2 * SECOND);
        assert_eq!(seconds_on(&schedule), []);
        schedule.request(false, 3 * SECOND);
        schedule.command(true, 4 * SECOND);
        assert_eq!(seconds_on(&schedule), []);
        schedule.request(true, 68 * SECOND);
        assert_eq!(seconds_on(&schedule), [68, 69]);
    }
}
