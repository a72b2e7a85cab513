//! What a host thread is doing, in one word, since each idle gap copies and hashes several.

use cuflow_meaning::CallKind;

use crate::strings::StringId;

/// Why a GPU was idle. All but `Queued` and `Unknown` are things that a host thread does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    /// Outside any CUDA call.
    Host,
    Launch,
    Sync,
    Copy,
    Allocation,
    OtherCall,
    /// The next operation had been launched.
    Queued,
    /// Its launch was not recorded, or recording had been off.
    Unknown,
    /// The thread was held up by the profiler's own work.
    Profiler,
}

impl Cause {
    pub const ALL: [Self; 9] = [
        Self::Host,
        Self::Launch,
        Self::Sync,
        Self::Copy,
        Self::Allocation,
        Self::OtherCall,
        Self::Queued,
        Self::Unknown,
        Self::Profiler,
    ];

    /// Of a call. A copy can block too, but only its operation tells.
    #[inline]
    pub(super) fn can_block(self) -> bool {
        matches!(self, Self::Sync | Self::Allocation)
    }

    pub(super) fn of_call(name: &str) -> Self {
        match CallKind::of(name) {
            CallKind::DeviceSync | CallKind::StreamSync => Self::Sync,
            CallKind::AsyncCopy | CallKind::BlockingCopy => Self::Copy,
            CallKind::KernelLaunch | CallKind::GraphLaunch | CallKind::HostFunction | CallKind::Memset => Self::Launch,
            CallKind::Allocation => Self::Allocation,
            _ => Self::OtherCall,
        }
    }
}

/// What idle time is summed by. Ordered by cause, then phase, then name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Activity(u64);

const CAUSE_SHIFT: u32 = 56;
const PHASE_SHIFT: u32 = 32;
/// The ids of a pass's strings take far fewer bits.
const ID_MASK: u64 = (1 << 24) - 1;

impl Activity {
    #[inline]
    pub(crate) fn new(cause: Cause, phase: Option<StringId>, name: Option<StringId>) -> Self {
        let [phase, name] = [phase, name].map(|id| u64::from(StringId::to_bits(id)));
        Self((cause as u64) << CAUSE_SHIFT | phase << PHASE_SHIFT | name)
    }

    #[inline]
    pub(crate) fn bare(cause: Cause) -> Self {
        Self::new(cause, None, None)
    }

    #[inline]
    pub fn cause(self) -> Cause {
        Cause::ALL[(self.0 >> CAUSE_SHIFT) as usize]
    }

    /// The innermost phase.
    #[inline]
    pub fn phase(self) -> Option<StringId> {
        StringId::from_bits((self.0 >> PHASE_SHIFT & ID_MASK) as u32)
    }

    /// The outermost call, or else the outermost operator, which is the one that the program called.
    #[inline]
    pub fn name(self) -> Option<StringId> {
        StringId::from_bits((self.0 & ID_MASK) as u32)
    }

    #[inline]
    pub(crate) fn in_phase(self, phase: Option<StringId>) -> Self {
        Self(self.0 & !(ID_MASK << PHASE_SHIFT) | u64::from(StringId::to_bits(phase)) << PHASE_SHIFT)
    }
}
