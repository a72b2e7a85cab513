//! Makes an [`AllocationTable`] by walking a process's Allocation rows in time order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cuflow_format::{Allocation, Change, Event, Interval, Memory};
use cuflow_meaning::function_name;

use super::origins::{Interner, OriginQuery, Origins};
use super::{AllocationTable, Block, MemoryClass, Origin};
use crate::{Process, Timeline};

/// Origins are looked up for this many allocations at once.
const QUERIES_AT_ONCE: usize = 1 << 14;
const MAX_NAME_CHARACTERS: usize = 1000;
const SMALL_VARIABLE_BYTES: u64 = 1 << 20;
const SMALL_VARIABLES: &str = "(static variables)";
/// `--page-align` pads to pages of the host, whose size other tools' traces do not give.
const HOST_PAGES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

struct TableBuilder<'t> {
    process: &'t Process,
    allocations: AllocationTable,
    origins: Origins<'t>,
    texts: Interner<Arc<str>>,
    classes: Interner<MemoryClass>,
    /// The indexes in the table of the live blocks, and of the live parts, by address.
    blocks: BTreeMap<u64, usize>,
    parts: BTreeMap<u64, usize>,
    /// By address: the first name of each live allocation whose remainder was taken for padding, with the size that the
    /// program gave.
    unpadded: foldhash::HashMap<u64, Block>,
    /// The context of each live allocation that ends with its context. `in_context` is the reverse index.
    contexts: foldhash::HashMap<u64, u32>,
    in_context: BTreeSet<(u32, u64)>,
    pools: foldhash::HashMap<(u64, Option<u32>), usize>,
    queries: Vec<OriginQuery>,
    /// The ends of the profiler cycles that are still ahead.
    cycle_ends: &'t [i64],
}

pub(super) fn read(timeline: &Timeline, process: &Process) -> AllocationTable {
    let mut chunks = process.chunks_of(|kind| kind == Allocation::KIND).peekable();
    let mut builder = TableBuilder {
        process,
        allocations: AllocationTable::default(),
        origins: Origins::new(timeline, process),
        texts: Interner::with_zero("".into()),
        classes: Interner::with_zero(MemoryClass::Other),
        blocks: BTreeMap::new(),
        parts: BTreeMap::new(),
        unpadded: Default::default(),
        contexts: Default::default(),
        in_context: BTreeSet::new(),
        pools: Default::default(),
        queries: Vec::new(),
        cycle_ends: &process.cycle_ends,
    };
    // Chunks are in order of start, so a row can be taken once the next chunk starts later.
    let (mut waiting, mut sort_at) = (Vec::new(), 0);
    while let Some(entry) = chunks.next() {
        let Some(batch) = timeline.batch::<Allocation>(entry) else { continue };
        for row in batch.rows.iter().filter(|row| row.time.is_timed()) {
            let name = name_of(row, batch.text(row.name));
            waiting.push((*row, if name.is_empty() { 0 } else { builder.texts.number(name.into()) }));
        }
        if let Some(next) = chunks.peek().filter(|_| waiting.len() >= sort_at) {
            builder.take_before(next.header.time.start.into(), &mut waiting);
            // Chunks that all overlap must not be sorted again and again.
            sort_at = 2 * waiting.len();
        }
    }
    builder.take_before(i128::MAX, &mut waiting);
    builder.find_origins();
    let (texts, classes, sites) = (builder.texts.all, builder.classes.all, builder.origins.sites.all);
    (builder.allocations.texts, builder.allocations.classes, builder.allocations.sites) = (texts, classes, sites);
    builder.allocations.index()
}

fn name_of(row: &Allocation, given: &str) -> String {
    match row.memory {
        // Libraries have thousands of small variables, so they share one name.
        Memory::DeviceStatic if row.change == Change::Allocated && row.bytes < SMALL_VARIABLE_BYTES => {
            SMALL_VARIABLES.into()
        }
        Memory::DeviceStatic | Memory::ManagedStatic => function_name(given),
        _ => given.chars().take(MAX_NAME_CHARACTERS).collect(),
    }
}

impl TableBuilder<'_> {
    /// Processes the rows that start before `time`. Each row comes with the id of its name.
    fn take_before(&mut self, time: i128, rows: &mut Vec<(Allocation, u32)>) {
        // Stable: an address may be freed and allocated again in one moment.
        rows.sort_by_key(|(row, _)| (row.time.start, row.change == Change::Named));
        let count = rows.partition_point(|(row, _)| i128::from(row.time.start) < time);
        rows.drain(..count).for_each(|(row, name)| self.take(&row, name));
    }

    fn take(&mut self, row: &Allocation, name: u32) {
        self.end_cycles_before(row.time.start);
        let now = self.process.to_timeline(row.time).start;
        let block = Block {
            address: row.address,
            bytes: row.bytes,
            life: Interval::new(now, i64::MAX),
            origin: Origin { name, ..Origin::default() },
            class: self.classes.number(MemoryClass::of(row)).try_into().unwrap_or(0),
            ordinal: 0,
            is_static: matches!(row.memory, Memory::DeviceStatic | Memory::ManagedStatic),
        };
        match row.change {
            Change::Allocated => self.allocate(block, row),
            Change::Freed => {
                self.allocations.unknown_frees += u64::from(!self.free(row.address, now) && row.address != 0)
            }
            Change::Named if name != 0 => self.name(block),
            Change::PoolResized => self.resize((row.pool, row.device), Block { address: row.pool, ..block }),
            Change::ContextEnded => {
                while let Some(&(_, address)) = self.in_context.range((row.context, 0)..=(row.context, u64::MAX)).next()
                {
                    self.free(address, now);
                }
            }
            Change::Named | Change::Unknown => {}
        }
    }

    /// Frees everything at the end of a profiler cycle. Frees between cycles go unseen, and the next cycle reports what
    /// is left as allocated before it.
    fn end_cycles_before(&mut self, time: i64) {
        while let Some((&end, later)) = self.cycle_ends.split_first().filter(|(end, _)| **end < time) {
            self.cycle_ends = later;
            let end = self.process.to_timeline(Interval::at(end)).start;
            while let Some(&address) = self.blocks.keys().next() {
                self.free(address, end);
            }
        }
    }

    fn allocate(&mut self, block: Block, row: &Allocation) {
        // The address is in use again, so any earlier owner's free went unrecorded.
        self.free(block.address, block.life.start);
        self.clear_parts(&block);
        let index = self.allocations.blocks.len();
        self.blocks.insert(block.address, index);
        self.allocations.blocks.push(block);
        if row.context != 0 && row.pool == 0 {
            self.contexts.insert(block.address, row.context);
            self.in_context.insert((row.context, block.address));
        }
        self.queries.extend(OriginQuery::of(row, index));
        if self.queries.len() == QUERIES_AT_ONCE {
            self.find_origins();
        }
    }

    fn free(&mut self, address: u64, now: i64) -> bool {
        let Some(index) = self.blocks.remove(&address) else { return false };
        self.contexts.remove(&address).inspect(|&context| _ = self.in_context.remove(&(context, address)));
        self.unpadded.remove(&address);
        self.allocations.blocks[index].life.end = now;
        self.clear_parts(&Block { life: Interval::at(now), ..self.allocations.blocks[index] });
        true
    }

    fn resize(&mut self, pool: (u64, Option<u32>), block: Block) {
        let blocks = &mut self.allocations.blocks;
        match self.pools.get(&pool).map(|&index| &mut blocks[index]) {
            Some(old) if old.bytes == block.bytes => return,
            Some(old) => old.life.end = block.life.start,
            None => {}
        }
        self.pools.insert(pool, blocks.len());
        blocks.push(block);
    }

    /// The first name given to a whole allocation holds for all of its life. Any other name holds from now on, as the
    /// name of a part.
    fn name(&mut self, mut part: Block) {
        let before = self.blocks.range(..=part.address).next_back().map(|(_, &index)| index);
        let mut key = None;
        if let Some(index) = before.filter(|&index| part.address < self.allocations.blocks[index].end()) {
            let whole = self.allocations.blocks[index];
            key = Some((whole.life.start, whole.address));
            (part.class, part.is_static) = (whole.class, whole.is_static);
            (part.address, part.bytes) = match part.bytes {
                0 => (whole.address, whole.bytes),
                bytes => (part.address, bytes.min(whole.end() - part.address)),
            };
            if self.is_all_but_padding(&part, &whole) {
                if whole.origin.name == 0 {
                    self.unpadded.insert(whole.address, part);
                }
                part.bytes = whole.bytes;
            } else if let Some(first) = self.unpadded.remove(&whole.address)
                && part.address >= first.end()
                && self.last_part_in(&whole).is_none()
            {
                // A program would not name padding, so the first name covered only a part after all.
                self.allocations.blocks[index].origin.name = 0;
                self.add_part(first, key);
            }
            if part.bytes == whole.bytes && whole.origin.name == 0 {
                self.allocations.blocks[index].origin.name = part.origin.name;
                return;
            }
        }
        let is_repeated = self.last_part_in(&part).map(|index| &self.allocations.parts[index]).is_some_and(|old| {
            old.origin.name == part.origin.name && old.address <= part.address && part.end() <= old.end()
        });
        if part.bytes > 0 && !is_repeated {
            self.clear_parts(&part);
            self.add_part(part, key);
        }
    }

    fn is_all_but_padding(&self, part: &Block, whole: &Block) -> bool {
        if part.address != whole.address || part.bytes == whole.bytes {
            return false;
        }
        // Once an allocation has a name, padding to a large page is assumed only for a name of the same size as the
        // first.
        let is_its_length =
            whole.origin.name == 0 || self.unpadded.get(&whole.address).is_some_and(|first| first.bytes == part.bytes);
        let pads_to = |page: u64| {
            part.bytes.checked_next_multiple_of(page) == Some(whole.bytes)
                && (page == self.process.page_bytes() || is_its_length && whole.address.is_multiple_of(page))
        };
        let has_part_in_rest =
            self.last_part_in(whole).is_some_and(|at| self.allocations.parts[at].address >= part.end());
        HOST_PAGES.into_iter().any(pads_to) && !has_part_in_rest
    }

    fn last_part_in(&self, block: &Block) -> Option<usize> {
        let last = self.parts.range(..block.end()).next_back().map(|(_, &index)| index);
        last.filter(|&index| self.allocations.parts[index].end() > block.address && block.bytes > 0)
    }

    /// Ends the named parts that overlap `block`, as of the start of its life. The bytes of those parts outside `block`
    /// keep their names.
    fn clear_parts(&mut self, block: &Block) {
        while let Some(index) = self.last_part_in(block) {
            let old = Block { life: Interval::new(block.life.start, i64::MAX), ..self.allocations.parts[index] };
            self.allocations.parts[index].life.end = block.life.start;
            self.parts.remove(&old.address);
            for (address, end) in [(old.address, block.address), (block.end(), old.end())] {
                if address < end {
                    self.add_part(Block { address, bytes: end - address, ..old }, self.allocations.wholes[index]);
                }
            }
        }
    }

    fn add_part(&mut self, part: Block, whole: Option<(i64, u64)>) {
        self.allocations.wholes.push(whole);
        self.parts.insert(part.address, self.allocations.parts.len());
        self.allocations.parts.push(part);
    }

    fn find_origins(&mut self) {
        for (index, phase, site) in self.origins.find(std::mem::take(&mut self.queries)) {
            let origin = &mut self.allocations.blocks[index].origin;
            (origin.phase, origin.site) = (phase.map_or(0, |phase| self.texts.number(phase)), site);
        }
    }
}
