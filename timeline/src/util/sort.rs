//! Sorts events, which arrive in long runs that are nearly in order: a call is written after the calls inside it.

/// An item that belongs further back than this is set aside, and merged in at the end.
const REACH: usize = 16;
/// Those are most often in order themselves, as the copies that follow the kernels are. After this many rounds, they are not.
const ROUNDS: u32 = 3;

/// Stable. The standard sort gives up on a run at its first swapped pair, and merges slowly where one run is sparse.
#[inline]
pub(crate) fn sort_nearly_sorted<T: Copy, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    sort(items, &key, ROUNDS);
}

fn sort<T: Copy, K: Ord>(items: &mut [T], key: &impl Fn(&T) -> K, rounds: u32) {
    if rounds == 0 {
        return items.sort_by_key(key);
    }
    // The first `kept` items are in order.
    let (mut kept, mut next, mut late, mut displaced) = (0, 0, Vec::new(), Vec::new());
    while let Some(first) = items.get(next).map(key) {
        let after = items[..kept].iter().rev().take(REACH).take_while(|item| first < key(item)).count();
        let (place, limit) = (kept - after, (after > 0).then(|| key(&items[kept - after])));
        let goes_on =
            |pair: &&[T]| key(&pair[0]) <= key(&pair[1]) && limit.as_ref().is_none_or(|it| key(&pair[1]) < *it);
        let run = next..next + 1 + items[next..].windows(2).take_while(goes_on).count();
        next = run.end;
        if after == REACH {
            late.reserve(items.len() - run.start);
            late.extend_from_slice(&items[run]);
        } else {
            items[place..kept].clone_into(&mut displaced);
            kept += run.len();
            if run.start != place {
                items.copy_within(run, place);
            }
            items[kept - after..kept].copy_from_slice(&displaced);
        }
    }
    sort(&mut late, key, rounds - 1);
    while let Some(last) = late.last().map(key) {
        let place = count_leading(&items[..kept], |item| key(item) <= last);
        items.copy_within(place..kept, place + late.len());
        let before = items[..place].last().map(key);
        let rest = count_leading(&late, |item| Some(key(item)) < before);
        items[place + rest..][..late.len() - rest].copy_from_slice(&late[rest..]);
        kept = place;
        late.truncate(rest);
    }
}

/// `partition_point`, for one that is near the end.
#[inline(always)]
fn count_leading<T>(items: &[T], is_leading: impl Fn(&T) -> bool) -> usize {
    let mut near = items.len().saturating_sub(2);
    while near > 0 && !is_leading(&items[near]) {
        near = near.saturating_sub(items.len() - near);
    }
    near + items[near..].partition_point(is_leading)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_sorts_as_the_standard_sort_does(
            offsets in prop::collection::vec(prop_oneof![9 => 0..4usize, 1 => 0..200usize], 0..200)
        ) {
            let keys = offsets.iter().enumerate().map(|(index, offset)| index.saturating_sub(*offset) / 2);
            let mut items = Vec::from_iter(keys.enumerate());
            let mut expected = items.clone();
            expected.sort_by_key(|item| item.1);
            super::sort_nearly_sorted(&mut items, |item| item.1);
            prop_assert_eq!(items, expected);
        }
    }
}
