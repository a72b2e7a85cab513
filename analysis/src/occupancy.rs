//! Theoretical occupancy: the share of a multiprocessor's warps that blocks of one shape can keep resident.
//!
//! The rules are those of the CUDA toolkit's occupancy calculator, with all of the shared memory available.

use cuflow_format::{Device, Launch};

const WARP_THREADS: u64 = 32;
/// A warp's registers are allocated in multiples of this.
const REGISTER_UNIT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Occupancy {
    pub share: f64,
    /// What runs out first, if the share is under 1.
    pub limit: Option<&'static str>,
}

/// All of a launch that [`theoretical`] depends on.
#[inline]
pub(crate) fn inputs(
    &Launch { block: [x, y, z], registers, static_shared_bytes, dynamic_shared_bytes, .. }: &Launch,
) -> impl Copy + Eq + std::hash::Hash + use<> {
    let both = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    (both(x, y), both(z, registers), both(static_shared_bytes, dynamic_shared_bytes))
}

/// None if the trace does not say enough, or the GPU is not one of NVIDIA's.
pub fn theoretical(device: &Device, launch: &Launch) -> Option<Occupancy> {
    let capability = (device.compute_major, device.compute_minor);
    let max_warps = u64::from(device.warps_per_multiprocessor);
    let threads = launch.block.iter().try_fold(1, |product: u64, &side| product.checked_mul(side.into()))?;
    let is_described = device.registers_per_multiprocessor > 0 && device.shared_bytes_per_multiprocessor > 0;
    if !is_described || u64::from(device.warp_size) != WARP_THREADS || threads == 0 || launch.registers == 0 {
        return None;
    }
    let warps = threads.div_ceil(WARP_THREADS);

    // Each scheduler has a register file of its own, so what is left over in one is lost.
    let schedulers = if capability == (6, 0) { 2 } else { 4 };
    let warp_registers = (u64::from(launch.registers) * WARP_THREADS).next_multiple_of(REGISTER_UNIT);
    let register_warps = u64::from(device.registers_per_multiprocessor) / schedulers / warp_registers * schedulers;

    // Since Ampere, the driver keeps 1 KiB of each block's shared memory.
    let (reserved, unit) = if device.compute_major >= 8 { (1024, 128) } else { (0, 256) };
    let shared = u64::from(launch.static_shared_bytes) + u64::from(launch.dynamic_shared_bytes) + reserved;
    let shared_blocks = u64::from(device.shared_bytes_per_multiprocessor).checked_div(shared.next_multiple_of(unit));

    let max_blocks = match (device.blocks_per_multiprocessor, capability) {
        (known @ 1.., _) => known.into(),
        (_, (..=3, _) | (7, 5) | (8, 1..=8)) => 16,
        (_, (8, 9) | (10, 1) | (11, 0) | (12, _)) => 24,
        _ => 32,
    };
    let limits = [
        ((max_warps / warps).min(max_blocks), "block size"),
        (register_warps / warps, "registers"),
        (shared_blocks.unwrap_or(u64::MAX), "shared memory"),
    ];
    // The kernel did run, so if no block fits, the trace describes it wrongly.
    let (blocks, limit) = limits.into_iter().min_by_key(|(blocks, _)| *blocks).filter(|(blocks, _)| *blocks > 0)?;
    let resident = blocks * warps;
    Some(Occupancy { share: resident as f64 / max_warps as f64, limit: (resident < max_warps).then_some(limit) })
}
