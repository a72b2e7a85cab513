//! What a time slice's Paging rows were about: which allocations, which kernel, and which host code.

use std::sync::Arc;

use cuflow_format::{Correlation, Event as _, GraphRun, Interval, Kernel, Paging, Value};

use super::AllocationShare;
use super::pages::AddressMap;
use crate::util::interval_tree::IntervalTree;
use crate::{Event, EventIndex, Row, TimeSlice};

/// What is known of a Paging row beyond the row itself.
#[derive(Clone, Debug)]
pub struct PagingDetails {
    /// The event's index in its time slice.
    pub event: EventIndex,
    /// At least one. The largest comes first, and their bytes add up to the row's.
    pub shares: Vec<AllocationShare>,
    /// The kernel that the GPU was running halfway through the event. Of several, the last to start.
    pub kernel: Option<RunningKernel>,
    /// The host code that faulted, such as `main (solver.cu:42)`.
    pub code: Option<Arc<str>>,
}

/// A kernel, or a graph that was recorded whole.
#[derive(Clone, Debug)]
pub struct RunningKernel {
    pub name: Arc<str>,
    pub correlation: Option<Correlation>,
}

/// Asks which kernel was running. It holds a time on the process's own clock, a GPU (None for any), and the index of
/// the [`PagingDetails`] to fill in.
type KernelQuery = (i64, Option<u32>, usize);

impl TimeSlice<'_> {
    /// The details of each Paging row, in the order of the events. They are found on first use.
    pub fn paging(&self) -> &[PagingDetails] {
        self.paging.get_or_init(|| {
            if !self.has_kind(Paging::KIND) {
                return Vec::new();
            }
            let rows = self.other_events().filter_map(|event| match event.row {
                Row::Paging(row) => Some((event.index, event, row)),
                _ => None,
            });
            self.explain(&Vec::from_iter(rows))
        })
    }

    fn explain(&self, rows: &[(EventIndex, Event, &Paging)]) -> Vec<PagingDetails> {
        let Some((first, last)) = rows.first().zip(rows.last()) else { return Vec::new() };
        let (timeline, process) = (self.timeline, self.process());
        let starts = Interval::new(first.1.time().start, last.1.time().start);
        let mut address_map = AddressMap::during(timeline.allocations(process), starts, process.page_bytes());
        let mut locations = foldhash::HashMap::default();
        let mut code = |row: &Paging| {
            let code = (row.instruction != 0).then(|| timeline.code(process))?;
            let key @ (instruction, epoch) = (row.instruction, code.epoch(row.time.start));
            locations.entry(key).or_insert_with(|| code.location(instruction, epoch).map(Arc::<str>::from)).clone()
        };
        let mut details = Vec::from_iter(rows.iter().map(|(index, event, row)| {
            address_map.move_to(event.time().start);
            let shares = address_map.divide(row.address, row.bytes);
            PagingDetails { event: *index, shares, kernel: None, code: code(row).or_else(|| imported_code(event)) }
        }));
        let ask =
            |(at, (.., row)): (usize, &(_, _, &Paging))| (row.time.start.midpoint(row.time.end), row.device(), at);
        self.find_kernels(rows.iter().enumerate().map(ask).collect(), &mut details);
        details
    }

    /// Finds the running kernels, in whichever chunks they are stored and whether or not they are selected.
    fn find_kernels(&self, mut queries: Vec<KernelQuery>, details: &mut [PagingDetails]) {
        queries.sort_unstable();
        let process = self.process();
        let index = process.memory.kernels.get_or_init(|| {
            let headers = process.chunks.iter().map(|entry| entry.header).enumerate();
            let headers = headers.filter(|(_, header)| matches!(header.kind, Kernel::KIND | GraphRun::KIND));
            IntervalTree::new(headers.map(|(chunk_index, header)| (chunk_index, header.time.start..=header.time.end)))
        });
        let is_asked = |time: Interval| {
            let next = queries.get(queries.partition_point(|query| query.0 < time.start));
            next.is_some_and(|query| query.0 <= time.end)
        };
        let mut chunk_indexes = index.overlapping(&(queries[0].0..=queries[queries.len() - 1].0));
        chunk_indexes.sort_unstable();
        let chunks = chunk_indexes
            .into_iter()
            .map(|chunk_index| &process.chunks[chunk_index])
            .filter(|entry| is_asked(entry.header.time));
        let (mut kernels, mut names) = (Vec::new(), foldhash::HashMap::<_, Arc<str>>::default());
        for chunk in chunks.filter_map(|entry| self.timeline.decoded(entry)) {
            for (row, queue) in
                chunk.rows().filter(|row| is_asked(row.time())).filter_map(|row| Some((row, row.queue()?)))
            {
                let name = match row {
                    Row::Kernel(kernel) => {
                        names.entry(kernel.name).or_insert_with(|| process.symbol(kernel.name).short.clone()).clone()
                    }
                    _ => format!("Graph {}", queue.graph).into(),
                };
                kernels.push((row.time(), queue.device, RunningKernel { name, correlation: row.correlation() }));
            }
        }
        kernels.sort_by_key(|(time, ..)| time.start);

        let (mut coming, mut started) = (kernels.iter().peekable(), foldhash::HashMap::<_, Vec<_>>::default());
        for &(now, device, at) in &queries {
            while let Some(kernel) = coming.next_if(|(time, ..)| time.start <= now) {
                [None, Some(kernel.1)].into_iter().for_each(|device| started.entry(device).or_default().push(kernel));
            }
            let started = started.entry(device).or_default();
            while started.pop_if(|(time, ..)| time.end < now).is_some() {}
            details[at].kernel = started.last().map(|(.., running)| running.clone());
        }
    }
}

/// The host code of an imported fault, which the other tool has already named.
fn imported_code(event: &Event) -> Option<Arc<str>> {
    let arg = event.chunk.args(event.row.args()).iter().find(|arg| event.chunk.text(arg.key) == "function")?;
    if let Value::Text(function) = arg.value { Some(event.chunk.text(function).into()) } else { None }
}
