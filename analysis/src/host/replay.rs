//! Builds each thread's history within a time slice.

use cuflow_format::Interval;
use cuflow_timeline::{DenseMap, HostCall, TimeSlice};

use super::{Activity, Cause, History, Host, Span};
use crate::strings::StringId;

/// Most calls come from the first few threads, whose histories would otherwise be copied again and again as they grow.
const BUSY_THREADS: usize = 4;

/// Each reaches to the time slice's last start.
pub struct Histories<'h> {
    host: &'h Host,
    by_thread: DenseMap<i64, History<Activity>>,
}

impl<'h> Histories<'h> {
    /// `on_wait` gets the thread, time and activity of each call that can block, unless it is inside another.
    #[inline(never)]
    pub fn of(host: &'h Host, time_slice: &TimeSlice, mut on_wait: impl FnMut(i64, Interval, Activity)) -> Self {
        let (mut all, mut calls) = (Self { host, by_thread: DenseMap::default() }, time_slice.calls());
        let (mut spans, count) = (host.spans.spans.iter().peekable(), host.spans.spans.len() + calls.len());
        let bare = |(_, (name, cause)): &(_, (StringId, _))| Activity::new(*cause, None, Some(host.ids[name.index()]));
        let by_name = Vec::from_iter(host.spans.calls.entries().iter().map(bare));
        while let Some(call) = calls.first() {
            while let Some(span) = spans.next_if(|span| Span::sort_key(span.time) <= Span::sort_key(call.time)) {
                span.enter(all.history(span.thread, count), &host.ids);
            }
            let history = all.history(call.thread, count);
            let (around, room) = (history.at(call.time.start), history.room());
            let until = room.end.min(spans.peek().map_or(i64::MAX, |span| span.time.start));
            let is_plain = |[own, next]: &[HostCall; 2]| {
                own.thread == call.thread
                    && own.time.start < own.time.end
                    && own.time.end < next.time.start.min(until)
                    && !by_name[own.name.index()].cause().can_block()
            };
            let has_room = around.cause() == Cause::Host && room.contains(&call.time.start);
            let plain = calls.array_windows().take_while(|pair| has_room && is_plain(pair)).count();
            if plain > 0 {
                let inside = |call: &HostCall| (call.time, by_name[call.name.index()].in_phase(around.phase()));
                history.pass_through(calls[..plain].iter().map(inside));
            } else if let Some(activity) = host.spans.span_of(call).enter(history, &host.ids)
                && activity.cause().can_block()
            {
                on_wait(call.thread, call.time, activity);
            }
            calls = &calls[plain.max(1)..];
        }
        spans.for_each(|span| _ = span.enter(all.history(span.thread, count), &host.ids));
        for index in 0..all.by_thread.entries().len() {
            all.by_thread[index].at(host.spans.starts.end);
        }
        all
    }

    #[inline(always)]
    fn history(&mut self, thread: i64, most_spans: usize) -> &mut History<Activity> {
        let is_early = self.by_thread.entries().len() < BUSY_THREADS;
        self.by_thread.entry_of_repeated(thread, || {
            let mut history = self.host.resume(thread);
            history.reserve(if is_early { most_spans } else { 0 });
            history
        })
    }

    pub fn into_all(self) -> Vec<(i64, History<Activity>)> {
        self.by_thread.into_entries()
    }
}

/// Histories by thread.
pub trait Threads {
    /// Brings a thread's history up to `now`. Returns a handle to it for [`Threads::get`].
    fn advance(&mut self, thread: i64, now: i64) -> i64;

    fn get(&self, handle: i64) -> &History<Activity>;
}

impl Threads for Histories<'_> {
    #[inline(always)]
    fn advance(&mut self, thread: i64, _: i64) -> i64 {
        let index = self.by_thread.index_of_repeated(thread, || {
            let mut history = self.host.resume(thread);
            history.at(self.host.spans.starts.end);
            history
        });
        index as i64
    }

    #[inline(always)]
    fn get(&self, handle: i64) -> &History<Activity> {
        &self.by_thread[handle as usize]
    }
}

impl Threads for foldhash::HashMap<i64, History<Activity>> {
    fn advance(&mut self, thread: i64, now: i64) -> i64 {
        self.entry(thread).or_default().at(now);
        thread
    }

    fn get(&self, handle: i64) -> &History<Activity> {
        &self[&handle]
    }
}
