//! The ordered parallel loop that every reader of a long trace uses.
//!
//! No thread waits for another. A worker takes the most advanced job that is ready, and leaves when there is none. So
//! loops can nest inside rayon's, and a slow item holds up only the serial stages.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How many items may be in flight for each thread. More keeps the cores busier, and takes more memory.
const ITEMS_PER_THREAD: usize = 2;

/// Each item goes through these in turn. The serial stages see items in order, so no result depends on the threads.
pub struct Stages<Load, Carry, Map, Merge> {
    /// Parallel. It is given the item's index.
    pub load: Load,
    /// Serial, so it should be quick. It gives each item the state that it inherits from earlier items.
    pub carry: Carry,
    /// Parallel. It gives one result for each of `merges`.
    pub map: Map,
    /// Each is serial, and they run beside each other. An error stops the loop.
    pub merges: Vec<Merge>,
}

/// Maps items in parallel, and merges the results in order. It stops at the first error.
pub fn map_in_order<'i, T: Sync, M: Send, E: Send>(
    items: &'i [T],
    map: impl Fn(&'i T) -> M + Sync,
    merge: impl FnMut(M) -> Result<(), E> + Send,
) -> Result<(), E> {
    let load = |index: usize| map(&items[index]);
    Stages { load, carry: |_, mapped| mapped, map: |_, mapped| vec![mapped], merges: vec![merge] }.run(items.len())
}

impl<Load, Carry, Map, Merge> Stages<Load, Carry, Map, Merge> {
    pub fn run<L: Send, C: Send, M: Send, E: Send>(self, items: usize) -> Result<(), E>
    where
        Load: Fn(usize) -> L + Sync,
        Carry: FnMut(usize, L) -> C + Send,
        Map: Fn(usize, C) -> Vec<M> + Sync,
        Merge: FnMut(M) -> Result<(), E> + Send,
    {
        let Self { load, carry, map, merges } = self;
        let threads = rayon::current_num_threads();
        let queues = Mutex::new(Queues {
            items,
            window: ITEMS_PER_THREAD * threads + 1,
            next_load: 0,
            carry: Serial::new(carry),
            carried: VecDeque::new(),
            merges: merges.into_iter().map(Serial::new).collect(),
            spare_workers: threads - 1,
            error: None,
        });
        let shared = Shared { load, map, queues };
        rayon::scope(|scope| shared.work(scope));
        shared.lock().error.take().map_or(Ok(()), Err)
    }
}

/// A serial stage, and the items that wait for it.
struct Serial<F, T> {
    /// None while a worker runs it.
    stage: Option<F>,
    next: usize,
    waiting: BTreeMap<usize, T>,
}

impl<F, T> Serial<F, T> {
    fn new(stage: F) -> Self {
        Self { stage: Some(stage), next: 0, waiting: BTreeMap::new() }
    }

    fn is_ready(&self) -> bool {
        self.stage.is_some() && self.waiting.contains_key(&self.next)
    }

    fn take(&mut self) -> Option<(F, usize, T)> {
        self.stage.as_ref()?;
        let item = self.waiting.remove(&self.next)?;
        Some((self.stage.take()?, self.next, item))
    }

    fn finish(&mut self, stage: F) {
        (self.stage, self.next) = (Some(stage), self.next + 1);
    }
}

struct Queues<Carry, Merge, L, C, M, E> {
    items: usize,
    window: usize,
    next_load: usize,
    carry: Serial<Carry, L>,
    carried: VecDeque<(usize, C)>,
    merges: Vec<Serial<Merge, M>>,
    spare_workers: usize,
    error: Option<E>,
}

enum Job<Carry, Merge, L, C, M> {
    Load(usize),
    Carry((Carry, usize, L)),
    Map((usize, C)),
    /// With the index of the merge.
    Merge(usize, (Merge, usize, M)),
}

impl<Carry, Merge, L, C, M, E> Queues<Carry, Merge, L, C, M, E> {
    fn can_load(&self) -> bool {
        let finished = self.merges.iter().map(|merge| merge.next).min().unwrap_or(self.carry.next);
        self.next_load < self.items.min(finished + self.window)
    }

    fn has_job(&self) -> bool {
        self.carry.is_ready() || self.merges.iter().any(Serial::is_ready) || !self.carried.is_empty() || self.can_load()
    }

    fn take_job(&mut self) -> Option<Job<Carry, Merge, L, C, M>> {
        if self.error.is_some() {
            return None;
        }
        (self.carry.take().map(Job::Carry))
            .or_else(|| self.merges.iter_mut().enumerate().find_map(|(index, it)| Some(Job::Merge(index, it.take()?))))
            .or_else(|| self.carried.pop_front().map(Job::Map))
            .or_else(|| {
                let index = self.can_load().then_some(self.next_load)?;
                self.next_load += 1;
                Some(Job::Load(index))
            })
    }
}

struct Shared<Load, Map, Q> {
    load: Load,
    map: Map,
    queues: Mutex<Q>,
}

impl<Load, Carry, Map, Merge, L: Send, C: Send, M: Send, E: Send> Shared<Load, Map, Queues<Carry, Merge, L, C, M, E>>
where
    Load: Fn(usize) -> L + Sync,
    Carry: FnMut(usize, L) -> C + Send,
    Map: Fn(usize, C) -> Vec<M> + Sync,
    Merge: FnMut(M) -> Result<(), E> + Send,
{
    fn lock(&self) -> MutexGuard<'_, Queues<Carry, Merge, L, C, M, E>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work<'s>(&'s self, scope: &rayon::Scope<'s>) {
        let mut queues = self.lock();
        while let Some(job) = queues.take_job() {
            if queues.spare_workers > 0 && queues.has_job() {
                queues.spare_workers -= 1;
                scope.spawn(|scope| self.work(scope));
            }
            drop(queues);
            match job {
                Job::Load(index) => {
                    let loaded = (self.load)(index);
                    queues = self.lock();
                    queues.carry.waiting.insert(index, loaded);
                }
                Job::Carry((mut carry, index, loaded)) => {
                    let carried = carry(index, loaded);
                    queues = self.lock();
                    queues.carry.finish(carry);
                    queues.carried.push_back((index, carried));
                }
                Job::Map((index, carried)) => {
                    let results = (self.map)(index, carried);
                    queues = self.lock();
                    queues.merges.iter_mut().zip(results).for_each(|(merge, it)| _ = merge.waiting.insert(index, it));
                }
                Job::Merge(index, (mut merge, _, result)) => {
                    let outcome = merge(result);
                    queues = self.lock();
                    queues.merges[index].finish(merge);
                    queues.error = queues.error.take().or(outcome.err());
                }
            }
        }
        queues.spare_workers += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use rayon::prelude::*;

    use super::*;

    fn on_threads(threads: usize, body: impl FnOnce() + Send) {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(body);
    }

    #[test]
    fn serial_stages_see_items_in_order_even_in_nested_loops() {
        let run = |items: usize| {
            let (mut sum, mut seen) = (0, [Vec::new(), Vec::new()]);
            let stages = Stages {
                load: |index: usize| {
                    (0..index % 7).for_each(|_| std::thread::yield_now());
                    index
                },
                carry: |_, loaded| {
                    sum += loaded;
                    sum
                },
                map: |index, sum| vec![index, sum],
                merges: seen
                    .iter_mut()
                    .map(|seen| {
                        |result| {
                            seen.push(result);
                            Ok::<_, ()>(())
                        }
                    })
                    .collect(),
            };
            stages.run(items).unwrap();
            assert_eq!(seen, [Vec::from_iter(0..items), (0..items).map(|index| index * (index + 1) / 2).collect()]);
        };
        for threads in [1, 2, 8] {
            on_threads(threads, || [0, 1, 5, 300].into_par_iter().for_each(run));
        }
    }

    #[test]
    fn an_error_stops_the_loop_and_little_is_read_ahead() {
        on_threads(4, || {
            let mapped = AtomicUsize::new(0);
            let map = |&item: &usize| (mapped.fetch_add(1, SeqCst), item).1;
            let outcome =
                map_in_order(&Vec::from_iter(0..1000), map, |item| if item < 10 { Ok(()) } else { Err(item) });
            assert_eq!(outcome, Err(10));
            assert!(mapped.into_inner() <= 11 + 4 * ITEMS_PER_THREAD);
        });
    }
}
