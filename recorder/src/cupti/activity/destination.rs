//! Where records go, and what decides whether they are kept.

use cuflow_format::{Correlation, Interval, Queue};
use cuflow_job::live::Packer;
use cuflow_job::settings::Settings;
use foldhash::HashMap;

use crate::cupti::switch::ids::{Gaps, Ids};

/// From CUPTI's numbers to those of `--light`.
#[derive(Default)]
pub struct LightNumbers {
    pub streams: HashMap<u32, u32>,
    pub graphs: HashMap<u32, u32>,
}

/// Where records go, and what decides whether they do.
pub struct Destination<'a> {
    pub packer: &'a mut Packer,
    /// CUPTI's version number.
    pub version: u32,
    pub flusher_thread: u32,
    pub ids: &'a Ids,
    pub gaps: &'a Gaps,
    pub light_numbers: &'a LightNumbers,
    pub settings: &'a Settings,
}

impl Destination<'_> {
    /// With the numbers that `--light` has for its stream and its graph, if any.
    #[inline]
    pub fn renamed(&self, queue: Queue) -> Queue {
        let LightNumbers { streams, graphs } = self.light_numbers;
        let renamed = |numbers: &HashMap<u32, u32>, own| numbers.get(&own).copied().unwrap_or(own);
        Queue { stream: renamed(streams, queue.stream), graph: renamed(graphs, queue.graph), ..queue }
    }

    /// None for work that was launched while recording was off.
    #[inline]
    pub fn correlation(&mut self, id: u32) -> Option<Correlation> {
        let id = self.ids.unique(id);
        // The id is widened even if the work is dropped, or the next wrap could be missed.
        Some(self.packer.widen(id)).filter(|_| !self.gaps.holds_call(id))
    }

    /// As [`Self::correlation`], but `Some(None)` for the body of a conditional node, whose id is 0 in CUPTI 12 and
    /// 13.0.
    #[inline]
    pub fn launch_of(&mut self, id: u32, queue: Queue, time: Interval) -> Option<Option<Correlation>> {
        match id == 0 && queue.graph != 0 {
            true => (!self.gaps.holds_time(time.start)).then_some(None),
            false => self.correlation(id).map(Some),
        }
    }

    pub fn correlation_even_in_gap(&mut self, id: u32) -> Correlation {
        self.packer.widen(self.ids.unique(id))
    }
}
