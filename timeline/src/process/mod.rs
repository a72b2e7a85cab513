//! One process: its identity, its tables of names, and its chunks of events.

mod chunks;
pub(crate) mod counters;
mod estimates;
pub(crate) mod inspections;
pub(crate) mod stacks;
pub(crate) mod symbols;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, OnceLock};

use cuflow_format::{
    self as format, Anchor, Batch, Context, Device, Event, Interval, Label, Note, NoteKind, Subject, Symbol, SymbolName,
};

use cuflow_meaning::peaks::Peaks;
use cuflow_meaning::{CallKind, KernelClass};
use rayon::prelude::*;

use crate::catalog::{ChunkEntry, ReadState};
use crate::process::inspections::Inspections;
use crate::process::symbols::{Interner, SharedName};
use crate::util::interval_tree::CorrelationIndex;
use crate::{DecodedChunk, Input, InputIndex, Name};

/// Empty strings and a pid of zero are unknown.
#[derive(Default)]
pub struct Process {
    pub source: format::SourceId,
    /// An id that is the same in every conversion, for every copy of an imported trace, and for all cycles of a
    /// profiler.
    pub key: u64,
    pub host: String,
    pub pid: i64,
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    pub name: String,
    /// The command line without its values, unless the user asked the recorder to keep them.
    pub command: String,
    /// Its files hold a command line with values, whether or not that is shown.
    pub has_command_values: bool,
    pub producer: String,
    /// The number of its [`crate::Run`]. None for one that is imported or has no wall clock, and fits no run.
    pub run: Option<usize>,
    pub notes: Vec<ProcessNote>,
    /// The inputs that hold its chunks.
    pub inputs: Vec<InputIndex>,
    /// Its `Process` row, for the fields that are not copied here.
    pub description: Option<Batch<format::Process>>,
    /// Each batch holds one row.
    pub devices: BTreeMap<u32, Batch<Device>>,
    /// The sources of its copies and of its later profiler cycles.
    pub(crate) absorbed: Vec<format::SourceId>,
    /// When each of its profiler cycles but the last ended, on its own clock.
    pub(crate) cycle_ends: Vec<i64>,
    /// It is imported, and is a new process although an earlier one has the same pid.
    pub(crate) is_restart: bool,
    /// It is a trace of the capture of graphs that another trace of the same process replays.
    pub is_capture_only: bool,
    /// The GPU for graph runs that name none.
    pub(crate) gpu: crate::open::host_graphs::FallbackGpu,
    pub clock: u64,
    /// For each anchor, wall-clock time minus the process's own time.
    pub(crate) anchors: Vec<i128>,
    pub(crate) last_anchor: Option<i64>,
    /// From its first anchor to its last, on its own clock.
    pub(crate) anchored: Interval,
    /// Another run has a process with the same rank or name.
    pub(crate) needs_run_suffix: bool,
    /// The number of the first segment that is there, if it was rotated.
    pub(crate) first_segment: Option<u64>,
    /// The time of the last segment that is there, if it was rotated.
    pub(crate) last_segment: Option<Interval>,
    /// Timeline time minus the process's own time.
    pub(crate) shift: i128,
    /// Its chunks of events, in order of start.
    pub(crate) chunks: Vec<ChunkEntry>,
    /// Chunks that are not on the timeline: pending work, and kinds from a newer cuflow.
    pub(crate) other_chunks: Vec<ChunkEntry>,
    /// Chunks that say how its graphs were built, which are not events of the timeline.
    pub(crate) graph_nodes: Vec<ChunkEntry>,
    pub(crate) captured_ranges: Vec<ChunkEntry>,
    pub(crate) phases: crate::phases::Indexes,
    pub(crate) provenance: crate::provenance::Indexes,
    /// What the user says of its GPUs.
    pub(crate) stated_peaks: Peaks,
    pub(crate) memory: crate::memory::Indexes,
    /// The names that the user gave to its external ids.
    pub(crate) id_names: BTreeMap<u64, String>,
    /// Covers its events, on its own clock.
    pub(crate) extent: Interval,
    pub(crate) inspections: Arc<Inspections>,
    pub(crate) frames: crate::process::stacks::Frames,
    pub(crate) metrics: OnceLock<crate::process::counters::Metrics>,
    ids: OnceLock<CorrelationIndex>,
    indexes: chunks::Indexes,
    pub(crate) symbols: foldhash::HashMap<Symbol, Arc<SharedName>>,
    /// Each label comes with the time at which it was given.
    pub(crate) labels: foldhash::HashMap<(Subject, i64, Option<u32>), (i64, String)>,
    default_streams: Vec<(u32, u32)>,
}

/// A [`Note`], with its text.
#[derive(Clone, Debug)]
pub struct ProcessNote {
    pub kind: NoteKind,
    pub count: u64,
    pub text: String,
    pub(crate) time: Interval,
}

impl Process {
    pub(crate) fn read(
        mut entries: Vec<ChunkEntry>,
        inputs: &[Input],
        read_state: &ReadState,
        names: &Interner,
    ) -> Self {
        let source = entries.first().map(|entry| entry.header.source).unwrap_or_default();
        let mut process = Self { source, anchored: Interval::EMPTY, ..Self::default() };
        process.inputs = entries.iter().flat_map(ChunkEntry::addresses).map(|address| address.input).collect();
        process.inputs.dedup();
        let mut segments = BTreeMap::<u64, Interval>::new();
        let (mut inspections, mut contexts) = (Inspections::default(), Vec::new());
        let others: Vec<_> =
            entries.extract_if(.., |entry| DecodedChunk::row_bytes(entry.header.kind).is_none()).collect();
        process.extent = entries.iter().map(|entry| entry.header.time).fold(Interval::EMPTY, Interval::cover);
        entries.shrink_to_fit();
        process.chunks = entries;
        for entry in others {
            let table = Table { entry: &entry, inputs, read_state };
            match entry.header.kind {
                format::Process::KIND => table.each(|batch, row| process.describe(batch, row)),
                Anchor::KIND => table.each(|_, row: Anchor| {
                    process.anchors.push(row.wall as i128 - row.time as i128);
                    process.last_anchor = process.last_anchor.max(Some(row.time));
                    process.anchored = process.anchored.cover(Interval::at(row.time));
                }),
                SymbolName::KIND => table.each(|batch, row: SymbolName| {
                    process.symbols.insert(row.symbol, names.intern(batch.text(row.name)));
                }),
                Label::KIND => table.each(|batch, row: Label| {
                    let label =
                        process.labels.entry((row.subject, row.id, row.parent)).or_insert((row.time, String::new()));
                    if row.time >= label.0 {
                        *label = (row.time, batch.text(row.name).into());
                    }
                }),
                Device::KIND => table.each(|batch, row: Device| {
                    process.devices.insert(row.id, single_row_batch(batch, row));
                }),
                Context::KIND => table.each(|_, row: Context| {
                    contexts.push(row);
                    process.default_streams.extend(row.default_stream.map(|stream| (row.device, stream)));
                }),
                Note::KIND => table.each(|batch, Note { kind, time, count, text }| {
                    process.notes.push(ProcessNote { kind, count, text: batch.text(text).into(), time });
                }),
                format::Segment::KIND => table.each(|_, format::Segment { number, time }| {
                    segments.entry(number).and_modify(|known| *known = known.cover(time)).or_insert(time);
                }),
                format::Inspection::KIND => {
                    table.each(|batch, row: format::Inspection| inspections.add(row, batch.text(row.cause)));
                }
                format::Frame::KIND => table.each(|batch, row| process.frames.add(batch, row)),
                format::GraphNode::KIND => process.graph_nodes.push(entry),
                format::CapturedRange::KIND => process.captured_ranges.push(entry),
                kind if crate::memory::Indexes::holds(kind) => process.memory.chunks.push(entry),
                _ => process.other_chunks.push(entry),
            }
        }
        crate::open::gaps::join(&mut process.notes, process.extent.end.max(process.last_anchor.unwrap_or(i64::MIN)));
        process.notes.extend(crate::open::gaps::missing_segments(&segments));
        let mut labels = std::mem::take(&mut process.labels);
        let threads = labels.iter_mut().filter(|((subject, ..), _)| *subject == Subject::Thread);
        process.has_command_values = crate::open::redact::redact(&mut process, threads.map(|(_, (_, name))| name));
        process.labels = labels;
        process.inspections = inspections.into();
        process.first_segment = segments.keys().next().copied();
        process.last_segment = segments.into_values().next_back();
        process
            .chunks
            .par_sort_by_cached_key(|ChunkEntry { header, .. }| (header.time.start, header.kind, header.checksum));
        crate::open::host_graphs::choose_gpu(&mut process, &contexts, inputs, read_state);
        process.key = if process.is_imported() { process.content_hash() } else { source.0 };
        process
    }

    fn content_hash(&self) -> u64 {
        self.hash_with(self.chunks.iter().flat_map(|entry| [entry.header.checksum.into(), entry.header.time.start]))
    }

    /// The day tells apart jobs in containers that repeat their host name and pid.
    pub(crate) fn identity_hash(&self) -> u64 {
        const DAY: i128 = 86_400_000_000_000;
        self.hash_with([(self.on_wall_clock(self.extent)[0] / DAY) as i64].into_iter())
    }

    /// FNV-1a, which is the same in every build.
    fn hash_with(&self, more: impl Iterator<Item = i64>) -> u64 {
        let wall_offset = self.anchors.first().map_or(0, |&offset| offset as i64);
        let words = [self.pid, self.rank.map_or(-1, i64::from), wall_offset].into_iter().chain(more);
        let bytes = self.host.bytes().chain(self.name.bytes()).chain(words.flat_map(i64::to_le_bytes));
        bytes.fold(0xCBF2_9CE4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3))
    }

    /// Converts to the wall clock by the first anchor, for use before the clocks are aligned. An untimed interval
    /// becomes zero.
    pub(crate) fn on_wall_clock(&self, time: Interval) -> [i128; 2] {
        let offset = self.anchors.first().copied().unwrap_or(0);
        if time.is_timed() { [time.start, time.end].map(|time| i128::from(time) + offset) } else { [0; 2] }
    }

    fn describe(&mut self, batch: &Batch<format::Process>, row: format::Process) {
        [self.host, self.name, self.command, self.producer] =
            [row.host, row.name, row.command, row.producer].map(|text| batch.text(text).into());
        (self.pid, self.rank, self.world_size, self.clock) = (row.pid, row.rank, row.world_size, row.clock);
        self.description = Some(single_row_batch(batch, row));
    }

    pub(crate) fn order(&self) -> impl Ord {
        (self.rank.is_none(), self.rank, self.run.filter(|_| self.needs_run_suffix), &self.host, self.pid)
    }

    /// Whether it comes from another tool's file, or from an export, rather than from a recording.
    pub fn is_imported(&self) -> bool {
        let is_version = |rest: &str| rest.trim_start().chars().next().is_none_or(|first| first.is_ascii_digit());
        !self.producer.is_empty() && !self.producer.strip_prefix("cuflow").is_some_and(is_version)
    }

    /// Whether cuflow's recorder is known to have written it.
    pub fn is_recorded(&self) -> bool {
        !self.producer.is_empty() && !self.is_imported()
    }

    /// Whether it is only a stand-in for a `cuflow record` whose program wrote no file.
    pub(crate) fn is_placeholder(&self) -> bool {
        let is_marked = |batch: &Batch<format::Process>| {
            batch.args(batch.rows[0].args).iter().any(|arg| batch.text(arg.key) == crate::RECORDED_NOTHING)
        };
        self.chunks.is_empty() && self.description.as_ref().is_some_and(is_marked)
    }

    /// The id that all processes of one `cuflow record` share.
    pub fn record_id(&self) -> Option<u64> {
        self.description.as_ref().map(|batch| batch.rows[0].run).filter(|&id| id != 0)
    }

    /// The id that a scheduler or launcher gave its job.
    pub fn job(&self) -> Option<&str> {
        self.description.as_ref().map(|batch| batch.text(batch.rows[0].job)).filter(|job| !job.is_empty())
    }

    /// Such as ` (run 2)`, if that is needed to tell it from a process of another run. Otherwise empty.
    pub fn run_suffix(&self) -> String {
        self.run.filter(|_| self.needs_run_suffix).map(|run| format!(" (run {run})")).unwrap_or_default()
    }

    /// Such as `rank 3: python train.py on node7`.
    pub fn title(&self) -> String {
        let rank = self.rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
        let name = if self.name.is_empty() { "process" } else { &self.name };
        let on = if self.host.is_empty() { "" } else { " on " };
        format!("{rank}{name}{}{on}{}", self.run_suffix(), self.host)
    }

    /// Covers its events, in timeline time.
    pub fn span(&self) -> Interval {
        self.to_timeline(self.extent)
    }

    /// When each of its profiler cycles but the last ended, in timeline time.
    pub fn cycle_ends(&self) -> impl Iterator<Item = i64> {
        self.cycle_ends.iter().map(|&end| self.to_timeline(Interval::at(end)).end)
    }

    /// When a note applies, in timeline time, if it says.
    pub fn time_of(&self, note: &ProcessNote) -> Option<Interval> {
        (note.time.is_timed() && note.time != Interval::default()).then(|| self.to_timeline(note.time))
    }

    #[inline]
    pub(crate) fn to_timeline(&self, time: Interval) -> Interval {
        let shifted = |time: i64| match i64::try_from(self.shift) {
            Ok(shift) => time.saturating_add(shift).clamp(0, LAST_TIME),
            Err(_) => shift_far(time, self.shift),
        };
        if time.is_timed() { Interval::new(shifted(time.start), shifted(time.end)) } else { Interval::EMPTY }
    }

    /// [`Process::to_timeline`], which for nearly every time is one addition.
    #[inline(always)]
    pub(crate) fn to_timeline_in_loop(&self) -> impl Fn(Interval) -> Interval {
        let first = i64::try_from(-self.shift);
        let plain = first.map_or(Interval::EMPTY, |first| Interval::new(first, first.saturating_add(LAST_TIME)));
        #[inline(always)]
        move |time: Interval| match plain.start <= time.start && time.is_timed() && time.end <= plain.end {
            true => Interval::new(time.start - plain.start, time.end - plain.start),
            false => self.to_timeline(time),
        }
    }

    /// Demangled when first asked for.
    #[inline]
    pub fn symbol(&self, symbol: Symbol) -> &Name {
        static LOST: LazyLock<Name> = LazyLock::new(|| Name::new("(unnamed)"));
        self.symbols.get(&symbol).map_or(&LOST, |name| name.readable())
    }

    pub fn symbol_count(&self) -> usize {
        self.symbols.len()
    }

    /// As the producer gave it.
    pub fn raw_symbol(&self, symbol: Symbol) -> &str {
        self.symbols.get(&symbol).map_or("", |name| &name.raw)
    }

    /// Indexes [`Process::chunks`] by their correlation ids.
    pub(crate) fn ids(&self) -> &CorrelationIndex {
        self.ids.get_or_init(|| {
            CorrelationIndex::new(self.chunks.iter().map(|entry| entry.header.correlations()).enumerate())
        })
    }

    /// The name that the program gave to something. A label with no parent applies under any parent.
    pub fn label(&self, subject: Subject, id: i64, parent: Option<u32>) -> Option<&str> {
        let label = self.labels.get(&(subject, id, parent)).or_else(|| self.labels.get(&(subject, id, None)));
        label.map(|(_, name)| name.as_str()).filter(|label| !label.is_empty())
    }

    pub(crate) fn calls_any(&self, kind: CallKind) -> bool {
        self.symbols.values().any(|name| CallKind::of(&name.raw) == kind)
    }

    /// Of its host. That is the smallest amount that the driver migrates.
    pub fn page_bytes(&self) -> u64 {
        let stated = self.description.as_ref().map(|batch| batch.rows[0].page_bytes);
        stated.filter(|bytes| bytes.is_power_of_two()).unwrap_or(4096).into()
    }

    pub fn has_domain(&self, name: &std::ffi::CStr) -> bool {
        self.labels
            .iter()
            .any(|((subject, ..), (_, own))| *subject == Subject::Domain && own.as_bytes() == name.to_bytes())
    }

    pub fn kernel_class(&self, symbol: Symbol) -> KernelClass {
        self.symbols.get(&symbol).map_or(KernelClass::Other, |name| name.class())
    }

    pub fn is_communication(&self, kernel: Symbol) -> bool {
        self.symbols.get(&kernel).is_some_and(|name| name.is_communication())
    }

    pub fn peaks(&self, device: u32) -> Peaks {
        // ROCm's kernels have numbers that count the CPUs too.
        let is_alike = || self.devices.keys().all(|&id| self.device_name(id) == self.device_name(0));
        let known = self.devices.get(&device).or_else(|| self.devices.get(&0).filter(|_| is_alike())).map(|batch| {
            let row = &batch.rows[0];
            let bandwidth = batch.args(row.args).iter().find_map(|arg| match arg.value {
                format::Value::Number(number) if batch.text(arg.key) == "memoryBandwidth" => Some(number.to_f64()),
                _ => None,
            });
            Peaks::with_memory(bandwidth.unwrap_or(0.0)).or(Peaks::of_gpu(batch.text(row.name), row.multiprocessors))
        });
        self.stated_peaks.or(known.unwrap_or_default())
    }

    pub fn device_name(&self, device: u32) -> Option<&str> {
        let model = || self.devices.get(&device).map(|batch| batch.text(batch.rows[0].name));
        // XLA's label is a list of numbers for Nsight Systems.
        let label = self.label(Subject::Device, device.into(), None).filter(|label| !label.starts_with("Xla:#"));
        label.or_else(model).filter(|name| !name.is_empty())
    }

    pub fn is_default_stream(&self, device: u32, stream: u32) -> bool {
        self.default_streams.contains(&(device, stream))
    }
}

/// 146 years. Later times are clamped to this, which leaves outputs room to add to any time.
const LAST_TIME: i64 = i64::MAX / 2;

#[cold]
fn shift_far(time: i64, shift: i128) -> i64 {
    (i128::from(time) + shift).clamp(0, LAST_TIME.into()) as i64
}

fn single_row_batch<E: Event>(batch: &Batch<E>, row: E) -> Batch<E> {
    let mut batch = batch.clone();
    batch.rows = vec![row];
    batch
}

struct Table<'a> {
    entry: &'a ChunkEntry,
    inputs: &'a [Input],
    read_state: &'a ReadState,
}

impl Table<'_> {
    /// Reads every copy, so that damage to a spare one is reported too.
    fn each<E: Event>(&self, mut visit: impl FnMut(&Batch<E>, E)) {
        let copies = self.entry.addresses();
        let whole = copies.filter_map(|at| {
            self.read_state.ok_or_record(at, self.inputs[at.input.0].store.batch::<E>(at.chunk_index))
        });
        if let Some(mut batch) = whole.last() {
            std::mem::take(&mut batch.rows).into_iter().for_each(|row| visit(&batch, row));
        }
    }
}
