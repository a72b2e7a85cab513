//! Counts, sums and quantiles of many series of durations, in bounded memory.

use std::ops::Index;

/// How many different values are kept, over all series, before they are rounded.
const MAX_VALUES: usize = 1 << 19;
/// Values are counted in batches of this many, so that each series's table is in the processor's cache while it is
/// updated.
const MAX_PENDING: usize = 1 << 18;
/// The leading bits that the first rounding keeps, which leaves an error under 0.1%. Each later one keeps one fewer.
const FIRST_BITS: u32 = 10;
const FEWEST_BITS: u32 = 3;

/// A series with fewer values keeps them in a list, which is smaller than a table.
const FEWEST_COUNTED: u64 = 16;

/// One series of a [`Distributions`]. They are numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeriesId(pub u32);

/// The series share one budget, so a quantile is exact unless the whole trace is very varied.
#[derive(Default)]
pub struct Distributions {
    series: Vec<Distribution>,
    values: usize,
    pending: usize,
    bits: Option<u32>,
}

/// The count, total, minimum and maximum are always exact. Quantiles may be rounded.
#[derive(Default)]
pub struct Distribution {
    pub count: u64,
    pub total: i64,
    pub min: i64,
    pub max: i64,
    /// None while all values are equal. A trace may have a million kernels that each ran once.
    values: Option<Box<Values>>,
}

#[derive(Default)]
struct Values {
    counts: foldhash::HashMap<i64, u64>,
    pending: Vec<i64>,
}

impl Distributions {
    pub fn push(&mut self) -> SeriesId {
        self.series.push(Distribution::default());
        SeriesId(self.series.len() as u32 - 1)
    }

    /// No value is negative.
    pub fn extend(&mut self, series: SeriesId, values: &[i64]) {
        self.series[series.0 as usize].extend(values);
        self.pending += values.len();
        if self.pending >= MAX_PENDING {
            self.count_pending();
        }
    }

    fn count_pending(&mut self) {
        let long = self.series.iter_mut().filter(|series| series.count >= FEWEST_COUNTED);
        self.values = 0;
        for Values { counts, pending } in long.filter_map(|series| series.values.as_deref_mut()) {
            for value in std::mem::take(pending) {
                let value = self.bits.map_or(value, |bits| round(value, bits));
                // Quicker than `entry` for a value that is there, as most are.
                match counts.get_mut(&value) {
                    Some(count) => *count += 1,
                    None => _ = counts.insert(value, 1),
                }
            }
            self.values += counts.len();
        }
        self.pending = 0;
        while self.values > MAX_VALUES && self.bits != Some(FEWEST_BITS) {
            self.coarsen();
        }
    }

    fn coarsen(&mut self) {
        let bits = self.bits.map_or(FIRST_BITS, |bits| bits - 1);
        (self.bits, self.values) = (Some(bits), 0);
        for Values { counts, .. } in self.series.iter_mut().filter_map(|series| series.values.as_deref_mut()) {
            for (value, count) in std::mem::take(counts) {
                *counts.entry(round(value, bits)).or_default() += count;
            }
            self.values += counts.len();
        }
    }

    /// A note to print under a table, if quantiles are no longer exact.
    pub fn note(&self) -> Option<String> {
        self.bits.map(|bits| format!("Medians and p99 are within {:.2}%.", 100.0 / f64::from(1 << bits)))
    }
}

impl Index<SeriesId> for Distributions {
    type Output = Distribution;

    fn index(&self, series: SeriesId) -> &Distribution {
        &self.series[series.0 as usize]
    }
}

/// The values of one time slice, sorted into groups that are numbered from zero.
pub struct Grouped {
    values: Vec<i64>,
    ends: Vec<usize>,
}

impl Grouped {
    /// Each item is a group's number and a value.
    #[inline]
    pub fn new(groups: usize, items: impl Iterator<Item = (usize, i64)> + Clone) -> Self {
        let (mut ends, mut total) = (vec![0; groups], 0);
        items.clone().for_each(|(group, _)| ends[group] += 1);
        // Each begins as its group's start, and moves to its end as the group is filled.
        ends.iter_mut().for_each(|end| total += std::mem::replace(end, total));
        let mut values = vec![0; total];
        items.for_each(|(group, value)| {
            values[ends[group]] = value;
            ends[group] += 1;
        });
        Self { values, ends }
    }

    /// Pairs each group that has values with the item of `keys` at its number.
    pub fn with<K>(&self, keys: impl IntoIterator<Item = K>) -> impl Iterator<Item = (K, &[i64])> {
        let groups = [&0].into_iter().chain(&self.ends).zip(&self.ends).map(|(&start, &end)| &self.values[start..end]);
        keys.into_iter().zip(groups).filter(|(_, values)| !values.is_empty())
    }
}

/// The middle of the values that begin with the same `bits` bits.
#[inline]
fn round(value: i64, bits: u32) -> i64 {
    let dropped = (i64::BITS - value.leading_zeros()).saturating_sub(bits);
    (value >> dropped << dropped) | (1 << dropped >> 1)
}

impl Distribution {
    /// Exact, for values that are already in memory.
    pub fn of(values: impl Iterator<Item = i64>) -> Self {
        let mut all = Self::default();
        all.extend(&Vec::from_iter(values));
        all
    }

    fn extend(&mut self, values: &[i64]) {
        let (count, only_value) = (self.count, self.min);
        let Some(&first) = values.first() else { return };
        let so_far = (if count == 0 { first } else { self.min }, self.max, self.total);
        (self.min, self.max, self.total) =
            values.iter().fold(so_far, |(min, max, total), &it| (min.min(it), max.max(it), total.saturating_add(it)));
        self.count += values.len() as u64;
        if self.min < self.max {
            let earlier = || match count {
                ..FEWEST_COUNTED => Values { pending: vec![only_value; count as usize], ..Values::default() },
                _ => Values { counts: [(only_value, count)].into_iter().collect(), ..Values::default() },
            };
            self.values.get_or_insert_with(|| earlier().into()).pending.extend(values);
        }
    }

    pub fn mean(&self) -> Option<i64> {
        self.total.checked_div(self.count as i64)
    }

    /// Of an even number of values, halfway between the middle two.
    pub fn median(&self) -> Option<i64> {
        Some(self.nth(self.count.div_ceil(2))?.midpoint(self.nth(self.count / 2 + 1)?))
    }

    /// The least value that this share of the values does not exceed.
    pub fn percentile(&self, percent: u64) -> Option<i64> {
        self.nth((self.count * percent).div_ceil(100))
    }

    /// `rank` counts from 1.
    fn nth(&self, rank: u64) -> Option<i64> {
        let Some(Values { counts, pending }) = self.values.as_deref() else {
            return (self.count > 0).then_some(self.min);
        };
        if counts.is_empty() {
            return Some(*pending.clone().select_nth_unstable(rank.max(1) as usize - 1).1);
        }
        let counted = counts.iter().map(|(&value, &count)| (value, count));
        let mut counts = Vec::from_iter(counted.chain(pending.iter().map(|&value| (value, 1))));
        counts.sort_unstable();
        let mut seen = 0;
        let reached = counts.into_iter().find(|(_, count)| {
            seen += count;
            seen >= rank
        });
        reached.map(|(value, _)| value.clamp(self.min, self.max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(values: impl IntoIterator<Item = i64>) -> Distributions {
        let mut all = Distributions::default();
        let series = all.push();
        values.into_iter().for_each(|value| all.extend(series, &[value]));
        all
    }

    #[test]
    fn few_values_give_exact_quantiles() {
        let summary = |all: Distributions| {
            (all[SeriesId(0)].mean(), all[SeriesId(0)].median(), all[SeriesId(0)].percentile(99), all.note())
        };
        assert_eq!(summary(of([])), (None, None, None, None));
        assert_eq!(summary(of([7; 30].into_iter().chain([9]))), (Some(7), Some(7), Some(9), None));
        assert_eq!(summary(of([7])), (Some(7), Some(7), Some(7), None));
        assert_eq!(summary(of([1_000_003, 0, 10, 20])), (Some(250_008), Some(15), Some(1_000_003), None));
        assert_eq!(summary(of((1..=201).rev())), (Some(101), Some(101), Some(199), None));
    }

    #[test]
    fn many_values_are_rounded_within_the_stated_error_and_sums_stay_exact() {
        let count = (MAX_VALUES + MAX_PENDING) as i64 + 1001;
        let all = of((1..=count).map(|value| value * 3));
        assert_eq!(all.note().unwrap(), "Medians and p99 are within 0.10%.");
        assert!(all.values < 10_000);
        assert_eq!(
            (all[SeriesId(0)].min, all[SeriesId(0)].max, all[SeriesId(0)].total),
            (3, 3 * count, 3 * count * (count + 1) / 2)
        );
        for (found, exact) in
            [(all[SeriesId(0)].median(), 3 * (count + 1) / 2), (all[SeriesId(0)].percentile(99), count * 297 / 100)]
        {
            assert!((found.unwrap() - exact).abs() * 1000 < exact);
        }
    }
}
