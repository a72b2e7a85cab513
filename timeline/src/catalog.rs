//! The catalog of a timeline: its chunks, the process that each belongs to, and the damage found in them.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use cuflow_format::{CapturedRange, ChunkHeader, Correlation, Damage, Event, Interval, SourceId, Store};
use hashbrown::HashTable;
use rayon::prelude::*;

use crate::chunks::cache::Cache;
use crate::open::cycles::Renumbering;
use crate::open::host_graphs::FallbackGpu;
use crate::open::{clocks, cycles, duplicates, ranks, runs};
use crate::process::symbols::Interner;
use crate::{DecodedChunk, InputIndex, Process, Run};

/// A store of chunks, and the path that names it in messages.
pub struct Input {
    pub path: PathBuf,
    pub store: Box<dyn Store>,
}

/// Timeline times are nanoseconds since the first event of any input, whatever is selected.
pub struct Timeline {
    pub(crate) inputs: Vec<Input>,
    pub(crate) processes: Vec<Process>,
    pub(crate) runs: Vec<Run>,
    pub(crate) wall_start: Option<i64>,
    repeated_events: u64,
    pub(crate) read_state: ReadState,
}

/// Where a chunk is stored: its input, and its index in that input's [`Store::headers`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChunkAddress {
    pub input: InputIndex,
    pub chunk_index: usize,
}

/// A distinct chunk, with the address of each copy of it.
pub(crate) struct ChunkEntry {
    pub header: ChunkHeader,
    pub address: ChunkAddress,
    pub copies: Vec<ChunkAddress>,
    /// Rows are numbered through the whole timeline, from 1.
    pub first_row: u64,
    /// Set if the chunk belongs to a later profiler cycle.
    pub renumbering: Option<Arc<Renumbering>>,
    /// The GPU for graph runs that name none.
    pub gpu: FallbackGpu,
}

/// The decoded chunks and the damage that reading has collected so far.
#[derive(Default)]
pub(crate) struct ReadState {
    pub cache: Cache,
    damage: Mutex<BTreeMap<(InputIndex, u64), Damage>>,
}

impl ReadState {
    /// Returns what was read, or records the damage for [`Timeline::damage`].
    pub fn ok_or_record<T>(&self, address: ChunkAddress, read: Result<T, Damage>) -> Option<T> {
        read.map_err(|damage| {
            self.damage.lock().unwrap_or_else(PoisonError::into_inner).insert((address.input, damage.offset), damage)
        })
        .ok()
    }
}

impl ChunkEntry {
    pub fn addresses(&self) -> impl Iterator<Item = ChunkAddress> {
        std::iter::once(self.address).chain(self.copies.iter().copied())
    }

    /// The approximate size of the chunk once decoded. None for a kind that has no [`DecodedChunk`].
    pub fn decoded_bytes(&self) -> Option<usize> {
        let ChunkHeader { kind, rows, length, .. } = self.header;
        let kind = if kind == CapturedRange::KIND { cuflow_format::Range::KIND } else { kind };
        // Strings and arguments grow about eightfold when decoded.
        Some(
            rows as usize * (DecodedChunk::row_bytes(kind)? + size_of::<(Correlation, u16)>())
                + 8 * length as usize
                + 512,
        )
    }

    /// None if every copy is damaged.
    pub fn decode(&self, inputs: &[Input], read_state: &ReadState) -> Option<DecodedChunk> {
        let mut chunk = self.addresses().find_map(|at| {
            read_state.ok_or_record(at, DecodedChunk::read(&*inputs[at.input.0].store, at.chunk_index))
        })?;
        self.renumbering.iter().for_each(|renumbering| chunk.renumber(renumbering));
        chunk.assign_gpu(self.gpu);
        Some(chunk)
    }
}

impl Timeline {
    /// Reads the tables of every input. Events are read only for imported processes that may be copies of each other.
    pub fn new(inputs: Vec<Input>) -> Self {
        Self::without(inputs, &foldhash::HashSet::default())
    }

    /// Rebuilds the timeline from only the `wanted` processes. Also returns the old index of each input that stays.
    pub fn retain(self, wanted: impl Fn(&Process) -> bool) -> (Self, Vec<InputIndex>) {
        // An input with no process at all is kept, so that its damage is still reported.
        let (mut is_needed, mut unwanted) = (vec![None; self.inputs.len()], foldhash::HashSet::default());
        for process in self.processes {
            let is_wanted = wanted(&process);
            process.inputs.iter().for_each(|&input| is_needed[input.0] = is_needed[input.0].max(Some(is_wanted)));
            if !is_wanted {
                unwanted.extend(process.absorbed.into_iter().chain([process.source]));
            }
        }
        let kept = self.inputs.into_iter().enumerate().filter(|&(index, _)| is_needed[index] != Some(false));
        let (indices, inputs) = kept.map(|(index, input)| (InputIndex(index), input)).unzip();
        (Self::without(inputs, &unwanted), indices)
    }

    fn without(inputs: Vec<Input>, unwanted: &foldhash::HashSet<SourceId>) -> Self {
        let (read_state, names) = (ReadState::default(), Interner::default());
        let read = |ranges| Process::read(entries(&inputs, ranges), &inputs, &read_state, &names);
        let mut processes: Vec<_> = ranges_by_source(&inputs, unwanted).into_par_iter().map(read).collect();
        let mut repeated_events = duplicates::remove(&mut processes, &inputs, &read_state);
        repeated_events += duplicates::remove_other_forms(&mut processes, &inputs, &read_state);
        crate::open::captures::mark(&mut processes);
        cycles::mark_restarts(&mut processes, &inputs, &read_state);
        cycles::join(&mut processes);
        cycles::assign_keys(&mut processes);
        repeated_events += duplicates::remove_exports(&mut processes, &inputs, &read_state);
        for process in &mut processes {
            process.inputs.sort_unstable();
            process.inputs.dedup();
            process.inputs.shrink_to_fit();
        }
        clocks::anchor(&mut processes);
        let runs = runs::assign(&mut processes);
        ranks::complete(&mut processes);
        // Stable, so that the order of the inputs decides only where nothing else does.
        processes.sort_by(|a, b| a.order().cmp(&b.order()));
        let mut next_row = 1;
        let mut number = |entry: &mut ChunkEntry| {
            entry.first_row = next_row;
            next_row += u64::from(entry.header.rows).max(1);
        };
        processes.iter_mut().flat_map(|process| &mut process.chunks).for_each(&mut number);
        processes.iter_mut().flat_map(|process| &mut process.captured_ranges).for_each(number);
        let wall_start = clocks::count_from_start(&mut processes);
        let timeline = Self { inputs, processes, runs, wall_start, repeated_events, read_state };
        // A damaged index loses no event, because a scan replaces it. It is checked so that the damage is still
        // reported.
        timeline.inputs.par_iter().enumerate().for_each(|(input, Input { store, .. })| {
            let indexes = store.headers().iter().enumerate().filter(|(_, header)| is_index(header));
            indexes
                .for_each(|(chunk_index, _)| timeline.verify(ChunkAddress { input: InputIndex(input), chunk_index }));
        });
        timeline
    }

    /// They take the place of what is known of every GPU.
    pub fn state_peaks(&mut self, peaks: cuflow_meaning::peaks::Peaks) {
        self.processes.iter_mut().for_each(|process| process.stated_peaks = peaks);
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    pub fn input(&self, index: InputIndex) -> &Input {
        &self.inputs[index.0]
    }

    pub fn input_indexes(&self) -> impl Iterator<Item = InputIndex> + use<> {
        (0..self.inputs.len()).map(InputIndex)
    }

    /// By rank, then run, host and pid.
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// How many imported events were left out because another input holds them too.
    pub fn repeated_events(&self) -> u64 {
        self.repeated_events
    }

    /// Time zero in nanoseconds since 1970, if any input has a wall clock.
    pub fn wall_start(&self) -> Option<i64> {
        self.wall_start
    }

    /// From zero to the end of the last event. Untimed if there is no event.
    pub fn span(&self) -> Interval {
        self.processes.iter().map(Process::span).fold(Interval::EMPTY, Interval::cover)
    }

    /// The damage found in an input so far. Damage inside a chunk is found when the chunk is read.
    pub fn damage(&self, input: InputIndex) -> Vec<Damage> {
        let found = self.read_state.damage.lock().unwrap_or_else(PoisonError::into_inner);
        let mut all = self.input(input).store.health().damage.clone();
        all.extend(found.range((input, 0)..=(input, u64::MAX)).map(|(_, damage)| damage.clone()));
        all.sort_by_key(|damage| damage.offset);
        all
    }

    /// None if every copy of the chunk is damaged.
    pub(crate) fn decoded(&self, entry: &ChunkEntry) -> Option<Arc<DecodedChunk>> {
        self.read_state
            .cache
            .get(entry.first_row, entry.decoded_bytes()?, || entry.decode(&self.inputs, &self.read_state))
    }

    /// The rows of a chunk that has no [`DecodedChunk`]. None if every copy is damaged.
    pub(crate) fn batch<E: Event>(&self, entry: &ChunkEntry) -> Option<cuflow_format::Batch<E>> {
        let batch = entry
            .addresses()
            .find_map(|at| self.read_state.ok_or_record(at, self.input(at.input).store.batch(at.chunk_index)));
        batch.map(|batch| entry.gpu.assign_pending(batch))
    }

    /// Decodes the chunks of one kind among `all`, and skips damaged ones.
    pub(crate) fn batches<E: Event>(&self, all: &[ChunkEntry]) -> impl Iterator<Item = cuflow_format::Batch<E>> {
        all.iter().filter(|entry| entry.header.kind == E::KIND).filter_map(|entry| self.batch(entry))
    }

    /// The header as it is in the file, before any renumbering.
    pub(crate) fn stored_header(&self, entry: &ChunkEntry) -> &ChunkHeader {
        &self.input(entry.address.input).store.headers()[entry.address.chunk_index]
    }

    /// Checks a chunk whose rows are not needed.
    pub(crate) fn verify(&self, address: ChunkAddress) {
        self.read_state.ok_or_record(address, self.input(address.input).store.read(address.chunk_index));
    }
}

/// Whether a chunk describes its file rather than a process.
fn is_index(header: &ChunkHeader) -> bool {
    header.kind.0 < 2
}

/// Consecutive headers of one input.
type HeaderRange = (InputIndex, Range<usize>);

/// Where each source's chunks are, in the order that the sources are first met.
fn ranges_by_source(inputs: &[Input], unwanted: &foldhash::HashSet<SourceId>) -> Vec<Vec<HeaderRange>> {
    let (mut sources, mut indices) = (Vec::<Vec<HeaderRange>>::new(), foldhash::HashMap::default());
    let stores: Vec<_> = inputs.iter().map(|input| &*input.store).collect();
    for ((input, store), stale) in (0..).map(InputIndex).zip(&stores).zip(cuflow_format::superseded(&stores)) {
        let is_current = |header: &ChunkHeader| stale.is_empty() || !stale.contains(&header.fingerprint());
        let is_wanted = |header: &ChunkHeader| !is_index(header) && !unwanted.contains(&header.source);
        for (chunk_index, header) in
            store.headers().iter().enumerate().filter(|(_, it)| is_wanted(it) && is_current(it))
        {
            let source = *indices.entry(header.source).or_insert_with(|| {
                sources.push(Vec::new());
                sources.len() - 1
            });
            match sources[source].last_mut() {
                Some((last, chunk_indexes)) if (*last, chunk_indexes.end) == (input, chunk_index) => {
                    chunk_indexes.end += 1
                }
                _ => sources[source].push((input, chunk_index..chunk_index + 1)),
            }
        }
    }
    sources
}

/// The distinct chunks of one source, in the order that they are first met.
fn entries(inputs: &[Input], ranges: Vec<HeaderRange>) -> Vec<ChunkEntry> {
    let (count, hasher) = (ranges.iter().map(|(_, it)| it.len()).sum(), foldhash::fast::RandomState::default());
    // Indices only, since opening a long recording is mostly the touching of fresh memory.
    let (mut entries, mut indices) = (Vec::<ChunkEntry>::with_capacity(count), HashTable::with_capacity(count));
    for address in ranges
        .into_iter()
        .flat_map(|(input, chunk_indexes)| chunk_indexes.map(move |chunk_index| ChunkAddress { input, chunk_index }))
    {
        let header = inputs[address.input.0].store.headers()[address.chunk_index];
        let is_same = |&index: &usize| entries[index].header.identity() == header.identity();
        let found = indices.entry(hasher.hash_one(header.identity()), is_same, |_| unreachable!("there is room"));
        let first = *found.or_insert(entries.len()).get();
        match entries.get_mut(first) {
            Some(entry) => entry.copies.push(address),
            None => entries.push(ChunkEntry {
                header,
                address,
                copies: Vec::new(),
                first_row: 0,
                renumbering: None,
                gpu: FallbackGpu::default(),
            }),
        }
    }
    entries
}
