//! Corrects the clocks of hosts, from the fact that the ranks of a collective leave it together.

mod collectives;
mod vote;

use rayon::prelude::*;

use self::collectives::Collectives;
pub use self::vote::{AlignError, ClockOffset};
use crate::open::clocks;
use crate::{Process, Timeline};

/// A host tries this many processes of other hosts before it gives up.
const MAX_PARTNERS: usize = 16;

/// The result of aligning one host's clock.
#[derive(Clone, Debug)]
pub struct Alignment {
    /// The host's name, or else its first process's title.
    pub host: String,
    /// None for the reference host, whose clock the others are moved to.
    pub outcome: Option<Result<ClockOffset, AlignError>>,
}

impl Timeline {
    /// Moves each host onto the clock of the first host that runs collectives. A host whose offset is uncertain keeps
    /// its recorded times.
    pub fn align_collectives(&mut self) -> Vec<Alignment> {
        let view = self.everything();
        let found: Vec<_> = view.split_by_process().par_iter().map(Collectives::of).collect();
        let hosts = hosts(&self.processes);
        let takes_part = |host: &Vec<usize>| host.iter().any(|&process| !found[process].is_empty());
        let reference = hosts.iter().position(takes_part);
        let mut outcomes: Vec<_> = vec![Some(Err(AlignError::NoCollectives)); hosts.len()];
        // Each process that is on the reference clock, with how far it was moved.
        let mut settled: Vec<(usize, i64)> = Vec::new();
        if let Some(reference) = reference {
            outcomes[reference] = None;
            settled.extend(hosts[reference].iter().map(|&process| (process, 0)));
        }
        // Later pipeline stages share no group with the reference host. So each round compares with the hosts that the
        // previous round aligned.
        let mut partners = 0..settled.len();
        while !partners.is_empty() {
            for (host, outcome) in hosts.iter().zip(&mut outcomes).filter(|(host, _)| takes_part(host)) {
                let Some(Err(error)) = *outcome else { continue };
                let estimate = estimate(host, &settled[partners.clone()], &found).map_err(|new| new.max(error));
                settled.extend(estimate.iter().flat_map(|found| host.iter().map(|&process| (process, found.offset))));
                *outcome = Some(estimate);
            }
            partners = partners.end..settled.len();
        }
        settled.into_iter().for_each(|(process, offset)| self.processes[process].shift_by(offset));
        let moved = clocks::count_from_start(&mut self.processes);
        self.wall_start = self.wall_start.zip(moved).and_then(|(start, moved)| start.checked_add(moved));

        let name = |first: &Process| if first.host.is_empty() { first.title() } else { first.host.clone() };
        let describe = |(host, outcome): (&Vec<usize>, _)| Alignment { host: name(&self.processes[host[0]]), outcome };
        hosts.iter().zip(outcomes).map(describe).collect()
    }
}

fn estimate(host: &[usize], partners: &[(usize, i64)], found: &[Collectives]) -> Result<ClockOffset, AlignError> {
    let pairs = host.iter().flat_map(|&own| partners.iter().map(move |&partner| (own, partner)));
    let related = pairs.filter(|&(own, (partner, _))| found[own].shares_any_with(&found[partner]));
    let mut error = AlignError::TooFew;
    for (own, (partner, moved)) in related.take(MAX_PARTNERS) {
        let (partner, own) = found[partner].comparable_with(&found[own]);
        match vote::offset(&partner, &own) {
            Ok(estimate) => return Ok(ClockOffset { offset: estimate.offset.saturating_add(moved), ..estimate }),
            Err(reason) => error = error.max(reason),
        }
    }
    Err(error)
}

/// The processes of each host. Processes that name no host are grouped only if they read the same clock.
fn hosts(processes: &[Process]) -> Vec<Vec<usize>> {
    let mut hosts: Vec<Vec<usize>> = Vec::new();
    for (process_index, process) in processes.iter().enumerate() {
        let is_neighbour = |&other: &usize| {
            let other = &processes[other];
            (process.clock != 0 && other.clock == process.clock)
                || (!process.host.is_empty() && other.host == process.host)
        };
        match hosts.iter_mut().find(|host| host.iter().any(is_neighbour)) {
            Some(host) => host.push(process_index),
            None => hosts.push(vec![process_index]),
        }
    }
    hosts
}
