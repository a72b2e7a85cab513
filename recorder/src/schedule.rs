//! When recording should be on, given the options and the latest start or stop.

use crate::settings::{Sampling, Settings, Time};

const NEVER: i64 = i64::MAX;

/// One moment on the process's clock and on the wall clock.
pub type Now = cuflow_format::Anchor;

pub struct Schedule {
    /// The program's own starts count from here on.
    delay_end: i64,
    from: i64,
    duration: Option<Time>,
    sampling: Option<Sampling>,
}

impl Schedule {
    /// `age` is how long the process has been running.
    pub fn new(settings: &Settings, now: i64, age: i64) -> Self {
        let delay_end = now + settings.delay.map_or(0, |delay| (delay.nanoseconds - age).max(0));
        let from = if settings.is_paused || settings.capture.is_some() { NEVER } else { delay_end };
        Self { delay_end, from, duration: settings.duration, sampling: settings.sampling }
    }

    /// As `cuflow ctl` does, which cuts a delay short.
    pub fn order(&mut self, start: bool, now: i64) {
        self.delay_end = self.delay_end.min(now);
        self.request(start, now);
    }

    /// As the program does.
    pub fn request(&mut self, start: bool, now: i64) {
        if now >= self.delay_end {
            self.from = if start { now } else { NEVER };
        }
    }

    fn until(&self) -> i64 {
        self.duration.map_or(NEVER, |duration| self.from.saturating_add(duration.nanoseconds))
    }

    /// By the wall clock, so that all ranks sample the same moments without talking to each other.
    pub fn is_on(&self, now: Now) -> bool {
        let is_sampled = |Sampling { on, period }| now.wall.rem_euclid(period.nanoseconds) < on.nanoseconds;
        (self.from..self.until()).contains(&now.time) && self.sampling.is_none_or(is_sampled)
    }

    /// In nanoseconds. [`Schedule::is_on`] stays as it is for at least this long.
    pub fn steady_for(&self, now: Now) -> i64 {
        let to_edge = |Sampling { on, period }| {
            let into = now.wall.rem_euclid(period.nanoseconds);
            (if into < on.nanoseconds { on } else { period }).nanoseconds - into
        };
        let ends = [self.from, self.until()].map(|time| time.saturating_sub(now.time));
        ends.into_iter().chain(self.sampling.map(to_edge)).filter(|&wait| wait > 0).min().unwrap_or(NEVER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = Time::seconds(1).nanoseconds;

    fn schedule(variables: &[(&str, &str)], age: i64) -> Schedule {
        let value =
            |name: &str| variables.iter().chain(&[("CUFLOW_DIR", "run")]).find(|it| it.0 == name).map(|it| it.1.into());
        Schedule::new(&Settings::read(&value).unwrap(), 0, age * SECOND)
    }

    /// The wall clock is 27 s ahead.
    fn at(second: i64) -> Now {
        Now { time: second * SECOND, wall: (second + 27) * SECOND }
    }

    fn seconds_on(schedule: &Schedule) -> Vec<i64> {
        (0..70).filter(|&second| schedule.is_on(at(second))).collect()
    }

    #[test]
    fn a_delay_counts_from_the_start_of_the_process_and_a_duration_from_its_end() {
        let options = [("CUFLOW_DELAY", "10s"), ("CUFLOW_DURATION", "3s")];
        assert_eq!(seconds_on(&schedule(&options, 4)), [6, 7, 8]);
        assert_eq!(seconds_on(&schedule(&options, 15)), [0, 1, 2]);
        assert_eq!([1, 6].map(|second| schedule(&options, 4).steady_for(at(second)) / SECOND), [5, 3]);
    }

    #[test]
    fn samples_follow_the_wall_clock() {
        let schedule = schedule(&[("CUFLOW_SAMPLE", "2s/30s")], 0);
        assert_eq!(seconds_on(&schedule), [3, 4, 33, 34, 63, 64]);
        assert_eq!([0, 3, 5].map(|second| schedule.steady_for(at(second)) / SECOND), [3, 2, 28]);
    }

    #[test]
    fn only_an_order_cuts_a_delay_short() {
        let options = [("CUFLOW_DELAY", "10s"), ("CUFLOW_DURATION", "2s"), ("CUFLOW_CAPTURE", "profiler")];
        let mut schedule = schedule(&options, 0);
        schedule.request(true, 5 * SECOND);
        assert_eq!(seconds_on(&schedule), []);
        schedule.order(true, 6 * SECOND);
        assert_eq!(seconds_on(&schedule), [6, 7]);
        schedule.request(true, 9 * SECOND);
        assert_eq!(seconds_on(&schedule), [9, 10]);
    }
}
