//! The host stalls of one phase, by size, so that one huge stall is not averaged in with a habit.

use crate::strings::StringId;
use crate::waste::{Occurrence, Waste};

/// Something must happen this often to count as recurring.
pub const REPEATS: u64 = 3;
/// Each size is this many times the one before, from a millisecond up.
const SIZE_RATIO: i64 = 4;

/// How long a stall left the GPU idle, roughly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size(u8);

impl Size {
    const COUNT: usize = 8;
    /// It dwarfs any other, since no finding is about warm-up or the program's exit.
    pub const UNSTEADY: Self = Self(u8::MAX);

    pub fn of(time: i64) -> Self {
        Self((time / 1_000_000).checked_ilog(SIZE_RATIO).unwrap_or(0).min(Self::COUNT as u32 - 1) as u8)
    }

    pub fn dwarfs(self, other: Self) -> bool {
        self.0 > other.0 + 1
    }
}

#[derive(Clone, Default)]
pub struct Stalls {
    by_size: [Waste; Size::COUNT],
    /// How many ended with a copy to the GPU, as a wait for data does.
    pub before_uploads: u64,
    /// The longest part of any of them, and the call or operator that it was spent in.
    pub longest: (i64, Option<StringId>),
    /// The longest of each GPU whose stalls have been merged in.
    pub worst_of_each: Vec<(i64, Occurrence)>,
}

impl Stalls {
    pub(super) fn add(&mut self, time: i64, at: Occurrence, longest: (i64, Option<StringId>), is_before_upload: bool) {
        self.by_size[usize::from(Size::of(time).0)].add(time, at);
        self.before_uploads += u64::from(is_before_upload);
        self.longest = self.longest.max(longest);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.by_size.iter_mut().zip(other.by_size).for_each(|(own, more)| own.merge(more));
        self.before_uploads += other.before_uploads;
        let Waste { most, worst, .. } = other.all();
        self.worst_of_each.push((most, worst));
        self.longest = self.longest.max(other.longest);
    }

    /// Removes those that do not recur: all if they are few, or else the one or two that dwarf the rest.
    pub(super) fn take_rare(&mut self) -> Waste {
        let (mut count, sizes) = (0, (0..Size::COUNT as u8).map(Size));
        let recurring = sizes.clone().rfind(|size| {
            count += self.by_size[usize::from(size.0)].count;
            count >= REPEATS
        });
        let larger = sizes.zip(&mut self.by_size).filter(|(size, _)| recurring.is_none_or(|it| size.dwarfs(it)));
        let mut rare: Waste = larger.map(|(_, waste)| std::mem::take(waste)).sum();
        if self.all().count < REPEATS {
            rare.merge(self.by_size.iter_mut().map(std::mem::take).sum());
        }
        if rare.most >= self.longest.0 && self.longest.0 > self.all().most {
            self.longest = (0, None);
        }
        rare
    }

    pub fn all(&self) -> Waste {
        self.by_size.into_iter().sum()
    }

    /// The few largest, if they take most of the time. The mean is then no fair summary.
    pub fn dominant(&self) -> Option<Waste> {
        let (all, mut largest) = (self.all(), Waste::default());
        for waste in self.by_size.into_iter().rev() {
            if largest.time <= all.time / 2 {
                largest.merge(waste);
            }
        }
        (largest.count * 4 <= all.count).then_some(largest)
    }
}
