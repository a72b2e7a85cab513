//! Gives CUPTI up when another profiler wants it, or when the recording has failed.

pub mod intercept;
#[cfg(target_arch = "x86_64")]
mod proton;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::activity::kinds;
use super::library::CUDA_13_0_UPDATE_1;
use super::switch::{Attachment, barrier};
use super::{Gpu, abi};
use crate::control::gate;
use crate::os::clock;
use crate::os::isolation::lock;
use crate::session::Session;

/// How long a handover waits for work in flight to get its times. A profiler is slow to start anyway.
const HANDOVER_GRACE: Duration = Duration::from_millis(500);

impl Gpu {
    pub fn take_ownership(&self) {
        self.owns_cupti.store(true, Release);
    }

    pub fn is_ours(&self) -> bool {
        self.owns_cupti.load(Acquire)
    }

    /// Leaves CUPTI as another tool expects to find it. Runs on the thread that is starting that tool.
    fn hand_over(&self, session: &Session, tool: impl FnOnce() -> String) {
        if !self.owns_cupti.load(Acquire) {
            return;
        }
        // Named before our lock is taken, since naming it takes the loader's lock.
        let tool = tool();
        self.with_state(|state| {
            self.mark_lost(session, &format!("{tool} has started, and only one tool can hold CUPTI"));
            let deadline = Instant::now() + HANDOVER_GRACE;
            while self.is_flushing() && Instant::now() < deadline {
                barrier::pause();
            }
            if state.attachment != Attachment::Detached {
                self.disable_tracing();
                self.drain(session, HANDOVER_GRACE);
                let _ = self.cupti.set_flag(abi::ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER, false);
                // SAFETY: a plain value.
                unsafe { (self.cupti.set_thread_id_type)(abi::ACTIVITY_THREAD_ID_TYPE_DEFAULT) };
            }
            self.is_handed_over.store(true, Relaxed);
        });
    }

    /// Detects a tool that took CUPTI without passing through [`intercept`]: such a tool replaces our clock.
    pub fn is_still_ours(&self, session: &Session) -> bool {
        if !self.owns_cupti.load(Acquire) {
            return false;
        }
        let (before, mut time) = (clock::now(), 0);
        // SAFETY: `time` is valid to write.
        let result = unsafe { (self.cupti.get_timestamp)(&mut time) };
        if result == abi::SUCCESS && !(before..=clock::now()).contains(&(time as i64)) {
            self.mark_lost(
                session,
                "another profiler in the program has taken over CUPTI, or it has failed and reset itself",
            );
            self.unsubscribe();
        }
        self.owns_cupti.load(Acquire)
    }

    /// Stops calling CUPTI, and warns the user. True the first time.
    pub fn mark_lost(&self, session: &Session, cause: &str) -> bool {
        let was_owner = self.owns_cupti.swap(false, AcqRel);
        if was_owner {
            lock(&self.collector).are_buffers_invalid = true;
            match (session.settings.is_light, gate::DETAIL.is_open()) {
                (false, _) => session.warn_incomplete(&format!("GPU work is no longer being recorded: {cause}")),
                (true, true) => {
                    session.warn_incomplete(&format!("a moment of GPU work is missing, and --light goes on: {cause}"))
                }
                (true, false) => session.warn(&format!("there is no more detail, and --light goes on: {cause}")),
            }
            session.wake_writer();
        }
        was_owner
    }

    /// Call when writing the file has failed. False if records will keep coming.
    pub fn give_up(&self) -> bool {
        self.with_state(|state| Some(state.attachment == Attachment::Detached || self.disable_tracing()))
            .unwrap_or(true)
    }

    /// In an older CUPTI, switching kernel records off can deadlock the program.
    pub fn can_switch_kernels_off(&self) -> bool {
        self.version >= CUDA_13_0_UPDATE_1
    }

    /// Switches off what we safely can. False if records will keep coming.
    pub fn disable_tracing(&self) -> bool {
        let can_switch_off = self.can_switch_kernels_off();
        if self.unsubscribe() && can_switch_off {
            for kind in kinds::all() {
                // SAFETY: a plain value.
                unsafe { (self.cupti.disable)(kind) };
            }
        }
        can_switch_off
    }

    fn unsubscribe(&self) -> bool {
        let subscriber = self.subscriber.swap(std::ptr::null_mut(), AcqRel);
        // SAFETY: the subscription was live, and the swap lets only one thread end it.
        !subscriber.is_null() && unsafe { (self.cupti.unsubscribe)(subscriber) } == abi::SUCCESS
    }
}
