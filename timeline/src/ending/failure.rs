//! Errors after which CUDA runs nothing more. The work that they leave unfinished has crashed, and is not waited for.

use cuflow_format::{Call, Event};

use super::End;
use crate::Row;

/// The same in the runtime and the driver: memory and link faults, a watchdog's timeout, and a kernel's exceptions.
const FATAL: [u32; 11] = [214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719];
/// Nearly every later call returns the error too.
const LAST_CHUNKS: usize = 8;

impl End<'_> {
    pub(super) fn fatal_error(&self) -> Option<u32> {
        let chunks = self.chunks(|kind| kind == Call::KIND);
        let is_reset = |call: &Call| call.result == 0 && self.process.symbol(call.name).short.contains("DeviceReset");
        let last_signs = self.pages(chunks.into_iter().rev().take(LAST_CHUNKS)).filter_map(|page| {
            let calls = page.rows().filter_map(|row| if let Row::Call(call) = row { Some(call) } else { None });
            let signs = calls.filter(|call| FATAL.contains(&call.result) || is_reset(call));
            signs.map(|call| (call.time.end, call.result)).max()
        });
        last_signs.max().map(|(_, result)| result).filter(|&result| result != 0)
    }
}
