//! Threads stamp events with the cycle counter where it is stable. The writer converts to CLOCK_MONOTONIC.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::Anchor;
use cuflow_job::live::TickRate;

/// The tick rate is measured over one to two times this: long enough to be precise, short enough to follow NTP.
const BASELINE_NANOSECONDS: i64 = 1_000_000_000;

static COUNTS_CYCLES: AtomicBool = AtomicBool::new(false);

/// Call once, before any stamp.
pub fn choose_ticks() {
    // The kernel stops offering x86's counter if it varies in rate or between cores. Arm's never does.
    let sources = || std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/available_clocksource");
    let is_stable =
        cfg!(target_arch = "aarch64") || sources().is_ok_and(|it| it.split_whitespace().any(|name| name == "tsc"));
    COUNTS_CYCLES.store(is_stable, Relaxed);
}

#[inline(always)]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    if COUNTS_CYCLES.load(Relaxed) {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        return unsafe { std::arch::x86_64::_rdtsc() };
    }
    #[cfg(target_arch = "aarch64")]
    if COUNTS_CYCLES.load(Relaxed) {
        let ticks;
        // Without the barrier, the read may come before the call that it times has ended.
        // SAFETY: Linux lets every program read the virtual counter, and that touches no memory.
        unsafe { std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags)) };
        return ticks;
    }
    super::seldom(now) as u64
}

/// The clock of the file. It never steps.
pub fn now() -> i64 {
    read(libc::CLOCK_MONOTONIC)
}

pub fn wall() -> i64 {
    read(libc::CLOCK_REALTIME)
}

pub fn anchor() -> Anchor {
    let (wall, time) = at_once(|| wall() as u64);
    Anchor { time, wall: wall as i64 }
}

/// In nanoseconds, or zero if the system does not tell.
pub fn age_of_process() -> i64 {
    /// The index of the start time among the fields after the process's name, which may hold spaces.
    const START_FIELD: usize = 19;
    let status = std::fs::read("/proc/self/stat").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let start = status.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(START_FIELD)?.parse::<i64>().ok());
    // SAFETY: the call takes a plain value.
    let ticks_per_second = unsafe { libc::sysconf(libc::_SC_CLK_TCK) }.max(1);
    start.map_or(0, |start| (read(libc::CLOCK_BOOTTIME) - start * (1_000_000_000 / ticks_per_second)).max(0))
}

fn read(clock: libc::clockid_t) -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Reads another clock and ours at the same moment. It keeps the quickest of a few tries, since one may be interrupted.
fn at_once(other: impl Fn() -> u64) -> (u64, i64) {
    let tries = (0..4).map(|_| (now(), other(), now()));
    let (before, other, after) = tries.min_by_key(|(before, _, after)| after - before).unwrap_or_default();
    (other, before.midpoint(after))
}

/// Measures how fast ticks go.
pub struct Calibration {
    older: (u64, i64),
    newer: (u64, i64),
}

impl Calibration {
    pub fn begin() -> Self {
        let first = at_once(ticks);
        Self { older: first, newer: first }
    }

    /// The conversion from ticks to time that is exact at this moment.
    pub fn rate(&mut self) -> TickRate {
        if !COUNTS_CYCLES.load(Relaxed) {
            let time = now();
            return TickRate { ticks: time as u64, time, ..TickRate::NANOSECONDS };
        }
        let (ticks, time) = at_once(ticks);
        if time - self.newer.1 > BASELINE_NANOSECONDS {
            self.older = std::mem::replace(&mut self.newer, (ticks, time));
        }
        let elapsed_ticks = ticks.wrapping_sub(self.older.0).max(1);
        let nanoseconds_per_tick = ((((time - self.older.1) as u128) << 32) / u128::from(elapsed_ticks)) as u64;
        TickRate { ticks, time, nanoseconds_per_tick }
    }
}
