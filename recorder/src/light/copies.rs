//! What a copy moves, from the arguments of its call.

use cuflow_format::{Direction, Memory};
use cuflow_meaning::SMALL_COPY_BYTES;

use super::driver::Driver;
use super::functions::Arguments;

/// Which arguments a function for copying takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// The target, the source and the size.
    Linear(Direction),
    /// Each address is followed by its context.
    Peer,
    /// A `CUDA_MEMCPY2D`.
    Rows,
    /// A `CUDA_MEMCPY3D`, or its like for peers.
    Slices,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Transfer {
    pub direction: Direction,
    pub from: Memory,
    pub to: Memory,
    pub bytes: u64,
    /// Its call waits for it, and it is large enough to be most of that call.
    pub runs_in_call: bool,
}

/// One end of a copy of several dimensions. Its position has `BEFORE` words, and its layout `AFTER`.
#[repr(C)]
struct End<const BEFORE: usize, const AFTER: usize> {
    position: [usize; BEFORE],
    kind: u32,
    host: usize,
    device: usize,
    layout: [usize; AFTER],
}

#[repr(C)]
struct Block<const BEFORE: usize, const AFTER: usize, const DIMENSIONS: usize> {
    ends: [End<BEFORE, AFTER>; 2],
    size: [u64; DIMENSIONS],
}

impl<const BEFORE: usize, const AFTER: usize, const DIMENSIONS: usize> Block<BEFORE, AFTER, DIMENSIONS> {
    /// # Safety
    /// `address` must be null, or that of such a structure.
    unsafe fn read(address: usize, driver: &Driver) -> Option<([Memory; 2], u64)> {
        const HOST: u32 = 1;
        const ARRAY: u32 = 3;
        // SAFETY: the caller's promise.
        let Self { ends, size } = unsafe { (address as *const Self).as_ref() }?;
        let memory = |end: &End<BEFORE, AFTER>| match end.kind {
            ARRAY => Memory::Array,
            kind => driver.memory_at(if kind == HOST { end.host } else { end.device }),
        };
        Some((ends.each_ref().map(memory), size.iter().fold(1, |bytes, &size| size.saturating_mul(bytes))))
    }
}

impl Transfer {
    /// The driver does a copy within the GPU as it does a kernel, and puts a small upload among its commands.
    pub fn uses_copy_engine(&self) -> bool {
        let is_on_host = |end| matches!(end, Memory::Pageable | Memory::Pinned);
        is_on_host(self.to) || is_on_host(self.from) && self.bytes > SMALL_COPY_BYTES
    }

    /// None if the GPU has nothing to do.
    pub fn of(form: Form, is_async: bool, arguments: &Arguments, driver: &Driver) -> Option<Self> {
        let ([from, to], bytes) = match form {
            Form::Linear(direction) => {
                // Each query takes a lock of the driver's, so an end that the function names is not asked about.
                let end = |at: usize, to_or_from_gpu| match direction {
                    Direction::DeviceToDevice => Memory::Device,
                    _ if direction == to_or_from_gpu => Memory::Device,
                    _ => driver.memory_at(arguments[at]),
                };
                ([end(1, Direction::DeviceToHost), end(0, Direction::HostToDevice)], arguments[2] as u64)
            }
            Form::Peer => ([Memory::Device; 2], arguments[4] as u64),
            // SAFETY: that is the function's first parameter, and the call has not returned.
            Form::Rows => unsafe { Block::<2, 2, 2>::read(arguments[0], driver) }?,
            // SAFETY: as above.
            Form::Slices => unsafe { Block::<4, 4, 3>::read(arguments[0], driver) }?,
        };
        use Memory::{Array, Pageable, Pinned};
        let direction = match (from, to) {
            _ if form == Form::Peer && arguments[1] != arguments[3] => Direction::PeerToPeer,
            (Pageable | Pinned, Pageable | Pinned) => return None,
            (Pageable | Pinned, Array) => Direction::HostToArray,
            (Array, Pageable | Pinned) => Direction::ArrayToHost,
            (Pageable | Pinned, _) => Direction::HostToDevice,
            (_, Pageable | Pinned) => Direction::DeviceToHost,
            (Array, Array) => Direction::ArrayToArray,
            (Array, _) => Direction::ArrayToDevice,
            (_, Array) => Direction::DeviceToArray,
            _ => Direction::DeviceToDevice,
        };
        let waits_for = |end| end == Pageable || !is_async && !matches!(end, Memory::Device | Array);
        let runs_in_call = bytes > SMALL_COPY_BYTES && (waits_for(from) || waits_for(to));
        (bytes > 0).then_some(Self { direction, from, to, bytes, runs_in_call })
    }
}
