//! Reads a planned time slice from its chunks.

use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use cuflow_format::{Api, Correlation, Interval, Queue, RangeStyle, SpanStyle, Symbol};

use super::{GpuWork, Group, HostCall, OtherEvent, OutsideIds, RowAddress, TimeSlice, WorkKind};
use crate::util::sort::sort_nearly_sorted;
use crate::{DenseMap, NameIndex, Row, SlicePlan};

/// The selected events, in the order of their rows.
#[derive(Default)]
struct Lists {
    work: Vec<GpuWork>,
    calls: Vec<HostCall>,
    others: Vec<OtherEvent>,
    kernel_names: DenseMap<Symbol>,
    call_names: DenseMap<(Symbol, Api)>,
}

impl<'v> SlicePlan<'v> {
    /// A chunk that is damaged gives no events, and shows in [`crate::Timeline::damage`].
    pub fn load(&self) -> TimeSlice<'v> {
        let (process, filter) = (self.process(), self.filter);
        let chunks =
            Vec::from_iter(self.chunks.iter().filter_map(|&entry| Some((entry, self.timeline.decoded(entry)?))));
        let (mut lists, mut outside_ids) = (Lists::default(), OutsideIds::new(self.starts.start));
        lists.work.reserve(self.events());
        lists.calls.reserve(self.events());
        // Chunks are read kind by kind, which leaves few runs for the sort to merge.
        let mut by_kind = Vec::from_iter(chunks.iter().zip(0..));
        by_kind.sort_by_key(|((entry, _), _)| entry.header.kind);
        let (starts, holds_all, mut untimed) = (self.starts, filter.holds_everything(), 0);
        let to_timeline = process.to_timeline_in_loop();
        for ((entry, chunk), chunk_index) in by_kind {
            let counts_untimed = self.estimated.contains(&entry.first_row);
            chunk.for_each(
                #[inline(always)]
                |row_index, row| {
                    let time = to_timeline(row.time());
                    if !time.is_timed() {
                        untimed += u64::from(counts_untimed);
                    } else if (starts.start..=starts.end).contains(&time.start)
                        && (holds_all || filter.holds(chunk, chunk.row(row_index.into()), time))
                    {
                        lists.add(row, time, RowAddress { chunk: chunk_index, row: row_index });
                    } else if let Some(id) = row.queue().and(row.correlation()) {
                        outside_ids.add(time.start, id..=id);
                    }
                },
            );
        }
        self.untimed.store(untimed, Ordering::Relaxed);
        let Lists { mut work, mut calls, mut others, kernel_names, call_names } = lists;
        sort_nearly_sorted(&mut work, GpuWork::sort_key);
        sort_nearly_sorted(&mut calls, HostCall::sort_key);
        sort_nearly_sorted(&mut others, OtherEvent::sort_key);
        let mut time_slice = TimeSlice {
            timeline: self.timeline,
            filter,
            attribution: OnceLock::new(),
            work_attribution: OnceLock::new(),
            paging: OnceLock::new(),
            places: OnceLock::new(),
            process,
            chunks: chunks.into_iter().map(|(entry, chunk)| (entry.first_row, chunk)).collect(),
            work,
            launches: Vec::new(),
            launch_numbers: Vec::new(),
            calls,
            others,
            kernel_names: kernel_names.entries().iter().map(|entry| entry.0).collect(),
            call_names: call_names.entries().iter().map(|entry| entry.0).collect(),
            outside_ids,
            order: OnceLock::new(),
            launched: OnceLock::new(),
        };
        time_slice.find_launches();
        if !filter.launch_windows.is_empty() {
            time_slice.drop_work_launched_elsewhere();
        }
        time_slice
    }
}

impl Lists {
    #[inline(always)]
    fn add(&mut self, row: Row, time: Interval, address: RowAddress) {
        let kind = match row {
            Row::Kernel(kernel) => WorkKind::Kernel(NameIndex(self.kernel_names.index_of(kernel.name, || ()) as u32)),
            Row::Memcpy(_) => WorkKind::Copy,
            Row::Memset(_) => WorkKind::Memset,
            Row::GraphRun(_) => WorkKind::GraphRun,
            Row::Call(call) => {
                let (name, api) = (NameIndex(self.call_names.index_of((call.name, call.api), || ()) as u32), call.api);
                let (thread, is_open, is_plain) =
                    (call.thread, call.open, !call.open && call.result == 0 && call.args.is_empty());
                return self.calls.push(HostCall { time, thread, name, is_open, is_plain, api, address });
            }
            _ => {
                let (group, depth) = order_among_ties(row);
                return self.others.push(OtherEvent { time, address, group, depth });
            }
        };
        let (Queue { device, stream, .. }, id) = (row.queue().unwrap_or_default(), row.correlation());
        let (is_node, has_id, id) = (row.node().is_some(), id.is_some(), id.unwrap_or(Correlation(0)));
        self.work.push(GpuWork { time, device, stream, kind, is_node, has_id, id, address });
    }
}

#[inline]
fn order_among_ties(row: Row) -> (Group, u8) {
    match row {
        Row::Range(range) if range.style == RangeStyle::Mark => (Group::Instant, 4),
        Row::Span(span) if span.style == SpanStyle::Instant => (Group::Instant, 4),
        Row::Counter(_) | Row::Allocation(_) => (Group::Instant, 4),
        Row::Paging(_) => (Group::Gpu, 1),
        // Before instants, so that it can bind to a slice of no length. A start comes before its end.
        Row::Flow(flow) => (Group::Instant, flow.step as u8),
        Row::Range(range) => (Group::Host, range.depth.saturating_add(1).try_into().unwrap_or(u8::MAX)),
        _ => (Group::Host, 2),
    }
}
