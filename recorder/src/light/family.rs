//! What an operation of a shape that has never been timed is taken to last, from the others of its [`Shape::family`].

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use super::driver::KernelFacts;
use super::functions::Shape;
use super::pairs::SHORTEST;

/// For an operation of which nothing is known. Bytes add to it, at so many a nanosecond over the bus and within a GPU.
const BASE: i64 = 2_000;
const BUS_RATE: u64 = 25;
const MEMORY_RATE: u64 = 2_000;
/// A GPU runs about this many of a kernel's threads at once. With more, the kernel may take longer in proportion.
const THREADS_AT_ONCE: i64 = 250_000;
/// It is taken to once this many times more have spoken for that than against it. Only so many are remembered.
const ENOUGH_VOTES: i64 = 2;
const MOST_VOTES: i64 = 4;
/// No new shape is taken to last more than this many times the longest that has been timed.
const MOST_GROWTH: i64 = 4;

/// Only the collector adds to it. The program's threads read it with no lock, and may get a mix of two times.
#[derive(Default)]
pub struct Family {
    /// Of a kernel. Set once it has been launched.
    pub facts: OnceLock<KernelFacts>,
    pub skips_padding: AtomicBool,
    /// Its latest and its longest time at any shape, beyond the base for that.
    latest: AtomicI64,
    longest: AtomicI64,
    /// Of the latest, or zero.
    threads: AtomicI64,
    votes: AtomicI64,
}

impl Family {
    pub fn add(&self, shape: &Shape, duration: i64) {
        let (time, latest) = (duration - base(shape), self.latest.load(Relaxed));
        let scaled = self.scaled_to(shape);
        if (scaled - latest).abs() > (latest / 8).max(BASE) {
            let vote = if (time - scaled).abs() < (time - latest).abs() { 1 } else { -1 };
            self.votes.store((self.votes.load(Relaxed) + vote).clamp(-MOST_VOTES, MOST_VOTES), Relaxed);
        }
        self.latest.store(time, Relaxed);
        self.longest.fetch_max(time, Relaxed);
        self.threads.store(threads(shape), Relaxed);
    }

    /// Its likely time, and its longest.
    pub fn guess(&self, shape: &Shape) -> [i64; 2] {
        let (latest, longest) = (self.latest.load(Relaxed), self.longest.load(Relaxed));
        let times = match self.votes.load(Relaxed) {
            ENOUGH_VOTES.. => [self.scaled_to(shape).min(longest.saturating_mul(MOST_GROWTH)); 2],
            _ => [latest, longest],
        };
        times.map(|time| (base(shape) + time).max(SHORTEST))
    }

    fn scaled_to(&self, shape: &Shape) -> i64 {
        let ratio = threads(shape) as f64 / self.threads.load(Relaxed).max(THREADS_AT_ONCE) as f64;
        let latest = self.latest.load(Relaxed);
        if latest > 0 { (latest as f64 * ratio) as i64 } else { latest }
    }
}

fn base(shape: &Shape) -> i64 {
    let crosses_bus = matches!(shape, Shape::Copy(transfer) if !transfer.is_within_gpu());
    BASE + (shape.bytes().unwrap_or(0) / if crosses_bus { BUS_RATE } else { MEMORY_RATE }) as i64
}

/// Fewer than run at once take no less time.
fn threads(shape: &Shape) -> i64 {
    let Shape::Kernel { grid, block, .. } = shape else { return THREADS_AT_ONCE };
    grid.iter().chain(block).fold(1, |all: i64, &size| all.saturating_mul(size.into())).max(THREADS_AT_ONCE)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of other grids, in microseconds, after pairs of a grid and a time.
    fn guesses(pairs: &[(u32, i64)]) -> [i64; 4] {
        let family = Family::default();
        let shape = |x| Shape::Kernel { function: 64, grid: [x, 2, 1], block: [125, 1, 1], shared_bytes: 0 };
        pairs.iter().for_each(|&(grid, time)| family.add(&shape(grid), time * 1000));
        [1, 5_000, 30_000, u32::MAX].map(|grid| family.guess(&shape(grid))[0] / 1000)
    }

    #[test]
    fn a_new_shape_goes_by_its_threads_only_where_others_have() {
        assert_eq!(guesses(&[(2_000, 6), (20_000, 42), (10_000, 22)]), [4, 12, 62, 162]);
        assert_eq!(guesses(&[(2_000, 22), (20_000, 22), (10_000, 22)]), [22; 4]);
        assert_eq!(guesses(&[(10_000, 22)]), [22; 4]);
    }
}
