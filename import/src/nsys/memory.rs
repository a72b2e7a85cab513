//! Allocations, and unified memory's migrations and page faults.

use cuflow_format::{Builder, Memory, Number, Span, SpanStyle, Subject, Value};
use foldhash::HashMap;

use super::cuda::{OWN, Work, correlation, memory_kind};
use super::{GlobalId, Importer, Row};
use crate::Cause;
use crate::vocabulary::Sample;

const UNIFIED: &str = "unified_memory";
/// Tracks of a GPU that are no stream of its own.
const MIGRATIONS: (i64, &str) = (-2, "Unified memory migrations");
const FAULTS: (i64, &str) = (-3, "Unified memory faults");
const ALLOCATIONS: (i64, &str) = (-4, "Allocations");
/// Above every real thread id, which has 24 bits.
const CPU_FAULTS: (i64, &str) = (1 << 24, "Unified memory faults");

const CAUSES: [&str; 6] =
    ["unknown", "user prefetch", "page fault", "speculative prefetch", "eviction", "access counters"];
const ACCESSES: [&str; 5] = ["unknown", "read", "write", "atomic", "prefetch"];

fn text_arg(spans: &mut Builder<Span>, key: &str, text: impl AsRef<[u8]>) {
    if !text.as_ref().is_empty() {
        let text = Value::Text(spans.text(text));
        spans.arg(key, text);
    }
}

fn named_arg(spans: &mut Builder<Span>, key: &str, names: &[&str], row: &Row, column: usize) {
    match row.optional(column).and_then(|number: usize| names.get(number)) {
        Some(name) => text_arg(spans, key, name),
        None => row.arg(column, key, spans),
    }
}

fn address_arg(spans: &mut Builder<Span>, row: &Row, column: usize) {
    row.unsigned(column).inspect(|address| text_arg(spans, "address", format!("{address:#x}")));
}

fn memory_name(memory: Memory) -> &'static str {
    match memory {
        Memory::Pageable | Memory::Host => "Pageable",
        Memory::Pinned => "Pinned",
        Memory::Device | Memory::Array | Memory::DeviceStatic => "Device",
        Memory::Managed | Memory::ManagedStatic => "Managed",
        Memory::Unknown => "Unknown",
    }
}

impl Importer<'_> {
    pub(super) fn memory(&mut self) -> Result<(), Cause> {
        self.gpu_faults()?;
        self.cpu_faults()?;
        self.allocations()
    }

    pub(super) fn label_track(&mut self, process: GlobalId, device: u32, track: i64, name: impl AsRef<[u8]>) {
        self.label(process, (Subject::Stream, track, Some(device)), name.as_ref());
    }

    /// A row of the table of copies, of one of the three unified kinds.
    pub(super) fn migration(&mut self, row: &Row, work: &Work, kind: usize) -> Result<(), Cause> {
        let (device, (track, track_name)) = (work.queue.device, MIGRATIONS);
        self.label_track(row.global_id(2), device, track, track_name);
        self.encoder(work.slot)?.push_with(|spans| {
            row.arg(OWN, "bytes", spans);
            row.arg(OWN + 2, "source device", spans);
            row.arg(OWN + 3, "destination device", spans);
            address_arg(spans, row, OWN + 4);
            named_arg(spans, "cause", &CAUSES, row, OWN + 5);
            let name = spans.text(["Migration HtoD", "Migration DtoH", "Migration DtoD"][kind - 11]);
            let (args, category) = (spans.take_args(), spans.text(UNIFIED));
            Span { time: work.time, track, args, name, category, device: Some(device), ..Span::default() }
        });
        Ok(())
    }

    fn gpu_faults(&mut self) -> Result<(), Cause> {
        let columns = ["start", "end", "globalPid", "deviceId", "address", "numberOfPageFaults", "faultAccessType"];
        self.database.each("CUDA_UM_GPU_PAGE_FAULT_EVENTS", &columns, |row| {
            let Some((time, slot)) = self.timed(row)? else { return Ok(()) };
            let (device, (track, track_name)) = (row.get(3), FAULTS);
            self.label_track(row.global_id(2), device, track, track_name);
            self.encoder(slot)?.push_with(|spans| {
                address_arg(spans, row, 4);
                row.arg(5, "faults", spans);
                named_arg(spans, "access", &ACCESSES, row, 6);
                let (args, name, category) = (spans.take_args(), spans.text("GPU page faults"), spans.text(UNIFIED));
                Span { time, track, args, name, category, device: Some(device), ..Span::default() }
            });
            Ok(())
        })
    }

    fn cpu_faults(&mut self) -> Result<(), Cause> {
        let columns = ["start", "end", "globalPid", "address", "CpuInstruction", "module", "sourceFile", "sourceLine"];
        self.database.each("CUDA_UM_CPU_PAGE_FAULT_EVENTS", &columns, |row| {
            let Some((time, slot)) = self.timed(row)? else { return Ok(()) };
            let (track, track_name) = CPU_FAULTS;
            self.label(row.global_id(2), (Subject::Thread, track, None), track_name.as_bytes());
            let (function, module) = (self.strings.of(row, 4)?, self.strings.of(row, 5)?);
            let file = if row.get::<i64>(7) > 0 { Some(self.strings.of(row, 6)?) } else { None };
            self.encoder(slot)?.push_with(|spans| {
                address_arg(spans, row, 3);
                text_arg(spans, "function", function);
                text_arg(spans, "module", module);
                if let Some(file) = file {
                    text_arg(spans, "file", file);
                    row.arg(7, "line", spans);
                }
                let (args, name, category) = (spans.take_args(), spans.text("CPU page fault"), spans.text(UNIFIED));
                Span { time, track, args, name, category, style: SpanStyle::Instant, ..Span::default() }
            });
            Ok(())
        })
    }

    /// Each is a moment, and moves a counter of the memory that is held.
    fn allocations(&mut self) -> Result<(), Cause> {
        #[rustfmt::skip]
        let columns = [
            "start", "end", "globalPid", "deviceId", "address", "bytes", "memKind", "memoryOperationType", "name",
            "correlationId", "localMemoryPoolSize",
        ];
        // Freeing what was allocated before the capture began must not take the counter below zero.
        let mut live: HashMap<_, i64> = HashMap::default();
        let mut totals: HashMap<_, i64> = HashMap::default();
        self.database.each_where("CUDA_GPU_MEMORY_USAGE_EVENTS", &columns, "ORDER BY 1", |row| {
            let Some((time, slot)) = self.timed(row)? else { return Ok(()) };
            let (device, (track, track_name)) = (row.get(3), ALLOCATIONS);
            let (memory, is_free) = (memory_name(memory_kind(row.optional(6))), row.get::<i64>(7) == 1);
            let (series, bytes) = ((slot, device, memory), row.get(5));
            let block = (series, row.unsigned(4));
            let released = if is_free { live.remove(&block) } else { live.insert(block, bytes) }.unwrap_or(0);
            let total = totals.entry(series).or_default();
            *total = total.saturating_add(if is_free { 0 } else { bytes }).saturating_sub(released);

            self.label_track(row.global_id(2), device, track, track_name);
            let variable = self.strings.of(row, 8)?;
            let process = self.encoder(slot)?;
            let name = format!("{memory} memory");
            Sample {
                time: time.start,
                name: name.as_bytes(),
                value: Number::Int(*total),
                unit: "bytes",
                device: Some(device),
            }
            .push(process);
            process.push_with(|spans| {
                row.arg(5, "bytes", spans);
                address_arg(spans, row, 4);
                text_arg(spans, "variable", variable);
                row.arg(10, "pool bytes", spans);
                Span {
                    time,
                    correlation: correlation(row, 9),
                    track,
                    open: false,
                    args: spans.take_args(),
                    name: spans.text(format!("{} ({memory})", if is_free { "Free" } else { "Allocate" })),
                    style: SpanStyle::Instant,
                    category: spans.text("cuda_memory"),
                    device: Some(device),
                }
            });
            Ok(())
        })
    }
}
