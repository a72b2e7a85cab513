//! Copies the ranges in which a graph's nodes are made. Replays need them long after their own rows are gone, or if
//! recording was off.

use cuflow_format::{CapturedRange, Encoder, Interval};

use super::slot::Slot;

/// Those that one thread had open at its latest node.
#[derive(Default)]
pub(super) struct CapturedRanges {
    /// Each with its start and its domain.
    open: Vec<(i64, u32, Vec<u8>)>,
    latest_node: i64,
}

impl CapturedRanges {
    /// `open` are the slots that began the thread's open ranges. No two have the same time.
    pub fn add_node<'a>(&mut self, events: &mut Encoder, thread: i64, time: i64, open: impl Iterator<Item = Slot<'a>>) {
        let mut open = Vec::from_iter(open.filter(|slot| !slot.is_external()));
        open.sort_unstable_by_key(|slot| slot.ticks);
        let same = self.open.iter().zip(&open).take_while(|(known, slot)| known.0 == slot.ticks as i64).count();
        self.write_from(same, events, thread);
        self.open.extend(open[same..].iter().map(|slot| (slot.ticks as i64, slot.domain, slot.text.into())));
        self.latest_node = time;
    }

    pub fn finish(mut self, events: &mut Encoder, thread: i64) {
        self.write_from(0, events, thread);
    }

    fn write_from(&mut self, first: usize, events: &mut Encoder, thread: i64) {
        for (start, domain, name) in self.open.drain(first..) {
            let time = Interval::new(start, self.latest_node.saturating_add(1));
            events.push_with(|rows| CapturedRange { time, thread, name: rows.text(name), domain });
        }
    }
}
