//! Joins the cycles of a torch.profiler schedule into one process. The profiler writes a file for each cycle.

use std::sync::Arc;

use cuflow_format::{Call, Correlation, Event, Flow, Interval, NAMED_THREADS, Note, NoteKind, Subject, Symbol};

use crate::catalog::ReadState;
use crate::chunks::decoded::holds_annotations;
use crate::{Input, Process, ProcessNote};

/// If correlation ids start again after a longer pause than this, they belong to another run, whatever the step numbers
/// say.
const LONGEST_PAUSE: i128 = 3_600_000_000_000;

/// Maps the symbols, thread ids and correlation ids of a later cycle's file to those of the joined process.
#[derive(Default)]
pub(crate) struct Renumbering {
    symbols: foldhash::HashMap<Symbol, Symbol>,
    threads: foldhash::HashMap<i64, i64>,
    /// Zero, unless the ids start again. Work must not be linked to a call of another cycle.
    correlation_offset: u64,
}

impl Renumbering {
    pub fn symbol(&self, symbol: Symbol) -> Symbol {
        self.symbols.get(&symbol).copied().unwrap_or_default()
    }

    pub fn thread(&self, thread: i64) -> i64 {
        self.threads.get(&thread).copied().unwrap_or(thread)
    }

    /// A thread, or a stream if there is a `device`.
    pub fn track(&self, track: i64, device: Option<u32>) -> i64 {
        if device.is_some() { track } else { self.thread(track) }
    }

    pub fn correlation(&self, id: Option<Correlation>) -> Option<Correlation> {
        id.map(|id| Correlation(id.0.saturating_add(self.correlation_offset)))
    }
}

/// Marks each imported process that has the pid of an earlier one, as in a container, but counts from the start again.
pub(crate) fn mark_restarts(processes: &mut [Process], inputs: &[Input], read_state: &ReadState) {
    let key = |it: &Process| (it.pid, it.rank, it.host.clone(), it.producer.clone());
    let imported =
        processes.iter().enumerate().filter(|(_, it)| it.is_imported() && !it.is_capture_only && it.extent.is_timed());
    let mut sorted = Vec::from_iter(imported.map(|(index, it)| (key(it), it.on_wall_clock(it.extent), index)));
    sorted.sort_unstable();
    for group in sorted.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1) {
        let steps = Vec::from_iter(group.iter().map(|&(.., index)| first_step(&processes[index], inputs, read_state)));
        for (pair, steps) in group.windows(2).zip(steps.windows(2)) {
            let ((_, [_, end], earlier), (_, [start, _], later)) = (&pair[0], &pair[1]);
            let ids = call_ids(&processes[*earlier]).max().zip(call_ids(&processes[*later]).min());
            let repeats_ids = ids.is_some_and(|(last, first)| first <= last);
            processes[*later].is_restart = start >= end
                && match (steps[0], steps[1]) {
                    // Step numbers are the better sign, because ids may also start again when CUPTI is detached between
                    // cycles.
                    (Some(earlier), Some(later)) => later <= earlier || repeats_ids && start - end > LONGEST_PAUSE,
                    _ => repeats_ids,
                };
        }
    }
}

/// The number of the process's first `ProfilerStep`.
fn first_step(process: &Process, inputs: &[Input], read_state: &ReadState) -> Option<u64> {
    let chunks = process.chunks.iter().filter(|entry| holds_annotations(entry.header.kind));
    chunks.filter_map(|entry| entry.decode(inputs, read_state)).find_map(|chunk| {
        let names = chunk.rows().filter_map(|row| chunk.annotation(row));
        names.filter_map(|name| cuflow_meaning::torch::profiler_step_number(chunk.text(name))).min()
    })
}

fn is_cycle(process: &Process) -> bool {
    process.producer == "torch.profiler" && process.pid != 0 && !process.is_capture_only && process.extent.is_timed()
}

/// Gives a profiled process the same [`Process::key`] whichever of its cycles are read, unless two would share one.
pub(crate) fn assign_keys(processes: &mut [Process]) {
    let keys = Vec::from_iter(processes.iter().map(|process| is_cycle(process).then(|| process.identity_hash())));
    let mut counts = foldhash::HashMap::<_, usize>::default();
    keys.iter().for_each(|key| *counts.entry(key).or_default() += 1);
    for (process, key) in processes.iter_mut().zip(&keys) {
        process.key = key.filter(|_| counts[key] == 1).unwrap_or(process.key);
    }
}

pub(crate) fn join(processes: &mut Vec<Process>) {
    // A process writes the same base time into all its files, so its offset to the wall clock helps to identify it.
    let key = |it: &Process| (it.pid, it.rank, it.world_size, it.anchors.first().copied(), it.host.clone());
    let cycles = processes.iter().enumerate().filter(|(_, process)| is_cycle(process));
    let mut sorted = Vec::from_iter(cycles.map(|(index, process)| (key(process), process.extent.start, index)));
    sorted.sort_unstable();
    let mut is_absorbed = vec![false; processes.len()];
    let groups = Vec::from_iter(sorted.chunk_by(|a, b| a.0 == b.0 && !processes[b.2].is_restart));
    for group in groups.into_iter().filter(|group| group.len() > 1) {
        // Cycles never overlap, so these files come from several processes with one pid, as in containers. Nothing says
        // which file is whose.
        if group.windows(2).any(|pair| processes[pair[0].2].extent.end > pair[1].1) {
            continue;
        }
        let mut joined = Joined::new(std::mem::take(&mut processes[group[0].2]));
        for &(.., index) in &group[1..] {
            joined.append(std::mem::take(&mut processes[index]));
            is_absorbed[index] = true;
        }
        processes[group[0].2] = joined.process;
    }
    let mut is_absorbed = is_absorbed.into_iter();
    processes.retain(|_| is_absorbed.next() == Some(false));
}

struct Joined {
    process: Process,
    symbols: foldhash::HashMap<Arc<str>, Symbol>,
    last_symbol: u32,
    /// The threads that the files name rather than number.
    threads: foldhash::HashMap<String, i64>,
    last_thread: i64,
    last_call: Option<u64>,
}

impl Joined {
    fn new(process: Process) -> Self {
        let threads = foldhash::HashMap::from_iter(named_threads(&process).into_iter().map(|(id, name)| (name, id)));
        Self {
            symbols: process.symbols.iter().map(|(&symbol, name)| (name.raw.clone(), symbol)).collect(),
            last_symbol: process.symbols.keys().map(|symbol| symbol.0).max().unwrap_or(0),
            last_thread: threads.values().copied().max().unwrap_or(NAMED_THREADS.start),
            last_call: call_ids(&process).max(),
            threads,
            process,
        }
    }

    /// `cycle` comes after all that is joined so far.
    fn append(&mut self, cycle: Process) {
        let renumbering = Arc::new(self.renumber(&cycle));
        let process = &mut self.process;
        for ((subject, id, parent), label) in cycle.labels {
            let id = if subject == Subject::Thread { renumbering.thread(id) } else { id };
            process.labels.insert((subject, id, parent), label);
        }
        for mut entry in cycle.chunks {
            if entry.header.kind != Flow::KIND {
                entry.header.shift_correlations(renumbering.correlation_offset);
            }
            entry.renumbering = Some(renumbering.clone());
            process.chunks.push(entry);
        }
        let time = Interval::new(process.extent.end, cycle.extent.start);
        process.notes.push(ProcessNote { kind: NoteKind::Gap, count: 0, text: Note::BETWEEN_CYCLES.into(), time });
        process.notes.extend(cycle.notes);
        process.cycle_ends.push(process.extent.end);
        process.extent.end = cycle.extent.end;
        process.inputs.extend(cycle.inputs);
        process.absorbed.extend(cycle.absorbed.into_iter().chain([cycle.source]));
        process.has_command_values |= cycle.has_command_values;
        process.devices.extend(cycle.devices);
        if process.name.is_empty() {
            process.name = cycle.name;
        }
    }

    fn renumber(&mut self, cycle: &Process) -> Renumbering {
        let starts_again = |last: &u64| call_ids(cycle).any(|id| id <= *last);
        let correlation_offset = self.last_call.filter(starts_again).map_or(0, |last| last.saturating_add(1));
        self.last_call = self.last_call.max(call_ids(cycle).max().map(|id| id.saturating_add(correlation_offset)));
        let mut renumbering = Renumbering { correlation_offset, ..Renumbering::default() };
        let mut symbols = Vec::from_iter(&cycle.symbols);
        symbols.sort_unstable_by_key(|(symbol, _)| **symbol);
        for (&symbol, name) in symbols {
            let joined = *self.symbols.entry(name.raw.clone()).or_insert_with(|| {
                self.last_symbol = self.last_symbol.saturating_add(1);
                self.process.symbols.insert(Symbol(self.last_symbol), name.clone());
                Symbol(self.last_symbol)
            });
            renumbering.symbols.insert(symbol, joined);
        }
        for (id, name) in named_threads(cycle) {
            let joined = *self.threads.entry(name).or_insert_with(|| {
                self.last_thread += 1;
                self.last_thread
            });
            renumbering.threads.insert(id, joined);
        }
        renumbering
    }
}

/// The lowest and highest correlation id of each chunk of calls.
fn call_ids(process: &Process) -> impl Iterator<Item = u64> {
    let calls = process.chunks.iter().filter(|entry| entry.header.kind == Call::KIND);
    calls
        .map(|entry| entry.header.correlations())
        .filter(|ids| !ids.is_empty())
        .flat_map(|ids| [ids.start().0, ids.end().0])
}

/// In order of their ids.
fn named_threads(process: &Process) -> Vec<(i64, String)> {
    let named =
        process.labels.iter().filter(|((subject, id, _), _)| *subject == Subject::Thread && NAMED_THREADS.contains(id));
    let mut threads = Vec::from_iter(named.map(|(&(_, id, _), (_, name))| (id, name.clone())));
    threads.sort_unstable();
    threads
}
