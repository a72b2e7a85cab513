//! What becomes of the work that no mark has shown to have ended. It may be stuck.

use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::{Correlation, Encoder, Interval, Pending, Queue, Work};

use super::Lane;
use crate::control::gate;
use crate::light::Light;
use crate::light::collector::{Gpu, Round};
use crate::light::driver::Driver;
use crate::light::functions::Shape;
use crate::light::placement::Limit;
use crate::os::clock;
use crate::os::isolation::lock;
use crate::session::Session;

/// After this many rounds, the oldest unfinished work has been waiting for at least half a second.
const ROUNDS_OF_STALL: u32 = 3;
const MAX_REPORTED: usize = 4096;

impl Lane {
    /// One that waits for another is stalled only if that is.
    pub fn stalled_since(&self) -> Option<i64> {
        (self.stalled_rounds > 1 && !self.is_waiting()).then_some(self.stalled_since)
    }

    pub fn end_round(&mut self, light: &Light, gpu: &mut Gpu, session: &Session, round: Round) {
        let queue = Queue { stream: self.stream.id, ..gpu.queue };
        let is_quiet = !std::mem::take(&mut self.has_news) || round == Round::Eager;
        let is_final = matches!(round, Round::Forget | Round::Last);
        let is_running = match () {
            () if round == Round::Forget => Some(false),
            // A wait that is not over holds up the work that comes next.
            () if !self.has_work() => (is_final || !self.is_waiting() && self.likely <= clock::now()).then_some(false),
            () if self.is_held_up => Some(true),
            () if is_final => Some(self.stalled_rounds > 0),
            () => is_quiet.then(|| self.is_running(light)),
        };
        self.stalled_rounds = match is_running {
            Some(true) if !self.has_moved => self.stalled_rounds + 1,
            Some(true) => 1,
            _ => 0,
        };
        if self.stalled_rounds == 1 {
            let unmarked = if self.is_held_up { self.passed } else { self.items.len() };
            self.stalled_since = clock::now().max(self.likely_at(unmarked));
        }
        if is_final {
            let timings = self.operations(self.items.len()).filter_map(|operation| operation.timing.as_ref());
            gpu.used_events.extend(timings.flat_map(|timing| timing.events));
        }
        if is_running == Some(false) {
            self.estimate(self.items.len(), Limit { time: clock::now(), is_tight: false }, session, queue);
        } else if is_final {
            let events = &mut session.packer().events;
            self.operations(self.items.len()).for_each(|it| it.write(Interval::measured(0, 0), None, queue, events));
        } else if self.stalled_rounds == ROUNDS_OF_STALL
            || self.stalled_rounds > ROUNDS_OF_STALL && round == Round::Repeat
        {
            let suspects = self.suspects(&light.driver);
            self.report_stall(suspects, &mut session.packer().events, queue);
        }
        self.old = self.items.len();
    }

    /// A stream that cannot be asked is taken to have finished, unless it is a thread's own and that stays in one call.
    fn is_running(&mut self, light: &Light) -> bool {
        let _no_capture_or_destruction = lock(&light.stream_queries);
        let mut launches = light.launches.of(self.stream.key);
        let is_live = launches.stream(self.stream.key).is_some_and(|stream| stream.id == self.stream.id);
        // What has been launched since would pass for this.
        let has_more = is_live && launches.has_news(self.stream.key);
        drop(launches);
        // While recording is off or left to CUPTI, the stream may be busy with work that is not known here.
        let is_known = is_live && gate::is_open() && !gate::DETAIL.is_open();
        match self.stream.key.thread() {
            _ if has_more || !is_known => has_more,
            Some(thread) => {
                let earlier = std::mem::replace(&mut self.owners_call, light.owners.call_of(thread));
                self.owners_call.is_some() && (self.stalled_rounds == 0 || self.owners_call == earlier)
            }
            None => {
                let is_busy = !light.has_captures.load(Relaxed) && !light.driver.is_stream_done(self.stream.key.0);
                self.seen_busy = if is_busy { clock::now() } else { self.seen_busy };
                is_busy
            }
        }
    }

    /// How many operations may or may not be the one that runs. It is none if an event shows that the first has begun.
    fn suspects(&self, driver: &Driver) -> usize {
        match self.operations(self.items.len()).next().and_then(|first| first.timing.as_ref()) {
            Some(timing) => usize::from(!driver.is_done(timing.events[0])),
            None => self.operations(self.items.iter().take_while(|item| !item.is_mark()).count()).count(),
        }
    }

    fn report_stall(&self, suspects: usize, events: &mut Encoder, queue: Queue) {
        let time = Interval::at(clock::now());
        for (index, operation) in self.operations(self.items.len()).take(MAX_REPORTED).enumerate() {
            let (work, graph) = match operation.kind.shape {
                Shape::Kernel { .. } => (Work::Kernel, 0),
                Shape::Graph(_) => (Work::GraphRun, operation.kind.number),
                Shape::Copy(..) => (Work::Memcpy, 0),
                Shape::Memset(_) => (Work::Memset, 0),
            };
            let name = operation.name().map(|name| events.symbol(name)).unwrap_or_default();
            let (correlation, queue) = (Some(Correlation(operation.correlation)), Queue { graph, ..queue });
            events.push(Pending { time, correlation, queue, node: 0, name, work, may_be_first: index < suspects });
        }
    }
}
