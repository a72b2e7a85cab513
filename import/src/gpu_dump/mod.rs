//! CUDA's core dump of a GPU: where the warps of its kernels stood.

mod cubin;
mod places;
mod tables;

use std::fs::File;

use cuflow_format::{Anchor, Encoder, Process};
use foldhash::HashMap;

use self::cubin::Cubin;
use self::places::{Block, Lanes, Places, Warp};
use self::tables::{Dump, Entry, Table};
use crate::Cause;
use crate::spool::{ProcessIndex, Spool};

pub(crate) const PRODUCER: &str = "CUDA core dump";
/// Of a warp, from driver 590. Any value above this is that of a barrier wider than a warp.
const WARP_BARRIER: u32 = 1;
const NO_BARRIER_KNOWN: u32 = u32::MAX;

pub(crate) fn import(file: &File) -> Result<Spool, Cause> {
    let (dump, mut spool) = (Dump::open(file)?, Spool::new(file)?);
    let (clock, seconds) = (spool.clock(), dump.metadata()?.u32(28));
    let encoder = spool.process(ProcessIndex(0))?;
    encoder.push_with(|rows| Process {
        clock,
        name: rows.text(PRODUCER),
        producer: rows.text(PRODUCER),
        ..Process::default()
    });
    if seconds > 0 {
        encoder.push(Anchor { time: 0, wall: i64::from(seconds) * 1_000_000_000 });
    }
    places(&dump)?.write(encoder, 0);
    Ok(spool)
}

pub(crate) fn add_places(file: &File, encoder: &mut Encoder, time: i64) -> Result<(), Cause> {
    places(&Dump::open(file)?).map(|places| places.write(encoder, time))
}

fn places(dump: &Dump) -> Result<Places, Cause> {
    let mut places = Places::default();
    for device in dump.entries(Table::Devices, &Entry::default())? {
        Device::new(dump, &device)?.add_to(&mut places)?;
    }
    Ok(places)
}

fn fault_address(multiprocessor: &Entry) -> Option<u64> {
    (multiprocessor.u32(8) != 0 && multiprocessor.u32(12) != 0).then(|| multiprocessor.u64(16))
}

struct Device<'a> {
    dump: &'a Dump<'a>,
    entry: &'a Entry,
    /// By id, each grid's entry address and module.
    grids: HashMap<u64, (u64, u64)>,
    /// By handle. Only the modules that have a grid or a fault.
    cubins: HashMap<u64, Cubin>,
}

impl<'a> Device<'a> {
    fn new(dump: &'a Dump, entry: &'a Entry) -> Result<Self, Cause> {
        let grids =
            dump.entries(Table::Grids, entry)?.into_iter().map(|grid| (grid.u64(0), (grid.u64(24), grid.u64(32))));
        let (grids, mut cubins): (HashMap<_, _>, _) = (grids.collect(), HashMap::default());
        cubins.extend(grids.values().map(|&(_, module)| (module, Cubin::default())));
        // A kernel that ends just after its fault has no grid any more.
        let mut faults = Vec::from_iter(dump.entries(Table::Multiprocessors, entry)?.iter().filter_map(fault_address));
        for context in dump.entries(Table::Contexts, entry)? {
            for module in dump.entries(Table::Modules, &context)? {
                let has_grid = cubins.contains_key(&module.u64(0));
                if has_grid || !faults.is_empty() {
                    let cubin = Cubin::new(dump.bytes(Table::Cubin, &module)?);
                    let found = faults.extract_if(.., |address| cubin.function(*address).is_some()).count();
                    cubins.extend((has_grid || found > 0).then_some((module.u64(0), cubin)));
                }
            }
        }
        Ok(Self { dump, entry, grids, cubins })
    }

    fn add_to(&self, places: &mut Places) -> Result<(), Cause> {
        let (device, unknown) = (self.entry.u32(24), Cubin::default());
        let code = |grid| self.grids.get(&grid).map_or((0, &unknown), |(entry, module)| (*entry, &self.cubins[module]));
        for multiprocessor in self.dump.entries(Table::Multiprocessors, self.entry)? {
            let mut has_fault = false;
            for block in self.dump.entries(Table::Blocks, &multiprocessor)? {
                let warps = self.dump.entries(Table::Warps, &block)?;
                let warps = warps.iter().map(|warp| self.warp(warp)).collect::<Result<Vec<_>, _>>()?;
                has_fault |= warps.iter().flat_map(|warp| &warp.lanes).any(|lanes| lanes.exception != 0);
                let ((entry, cubin), index) = (code(block.u64(0)), Some([8, 12, 16].map(|offset| block.u32(offset))));
                places.add(&Block { device, entry, cubin, index, warps });
            }
            // The warps that faulted may have exited before the dump was made.
            let (exception, address) = (multiprocessor.u32(8), multiprocessor.u64(16));
            if exception != 0 && !has_fault {
                let holder = |address| self.cubins.values().find_map(|it| Some((it.kernel_start(address)?, it)));
                let (entry, cubin) = fault_address(&multiprocessor).and_then(holder).unwrap_or((0, &unknown));
                let lanes = vec![Lanes { address, callers: Vec::new(), exception, is_active: true, count: 0 }];
                places.add(&Block {
                    device,
                    entry,
                    cubin,
                    index: None,
                    warps: vec![Warp { lanes, is_at_barrier: None }],
                });
            }
        }
        Ok(())
    }

    fn warp(&self, warp: &Entry) -> Result<Warp, Cause> {
        let (valid, active, error_address) = (warp.u32(12), warp.u32(16), (warp.u32(24) != 0).then(|| warp.u64(0)));
        let mut all = Vec::<Lanes>::new();
        for lane in self.dump.entries(Table::Lanes, warp)?.iter().take(32) {
            let (bit, exception) = (1u32.checked_shl(lane.u32(16)).unwrap_or(0), lane.u32(32));
            let mut callers = self.dump.entries(Table::Backtrace, lane)?;
            callers.sort_by_key(|frame| frame.u32(16));
            let callers =
                Vec::from_iter(callers.iter().take(cuflow_format::MAX_STACK_FRAMES).map(|frame| frame.u64(8)));
            // A warp runs on for a few instructions after a fault.
            let address = error_address.filter(|_| exception != 0).unwrap_or(lane.u64(0));
            let lanes = Lanes { address, callers, exception, is_active: active & bit != 0, count: 1 };
            match all.iter_mut().find(|other| other.stands_with(&lanes)) {
                _ if valid & bit == 0 => {}
                Some(other) => other.count += 1,
                None => all.push(lanes),
            }
        }
        let scope = warp.optional_u32(64).filter(|&scope| scope != NO_BARRIER_KNOWN);
        Ok(Warp { lanes: all, is_at_barrier: scope.map(|scope| scope > WARP_BARRIER) })
    }
}
