//! The events that are free to time an operation with, by context.

use foldhash::HashMap;

use super::driver::Handle;

/// For each context. With none to spare, an operation is estimated.
const MAX_EVENTS: usize = 1 << 15;

#[derive(Default)]
pub struct Events(HashMap<Handle, OfContext>);

#[derive(Default)]
struct OfContext {
    spare: Vec<Handle>,
    made: usize,
}

impl Events {
    /// Zero stands for one that has yet to be made.
    pub fn take_pair(&mut self, context: Handle) -> Option<[Handle; 2]> {
        let OfContext { spare, made } = self.0.entry(context).or_default();
        (spare.len() >= 2 || *made < MAX_EVENTS).then(|| {
            *made += 2usize.saturating_sub(spare.len());
            [(); 2].map(|()| spare.pop().unwrap_or(0))
        })
    }

    /// Those of a context that has been forgotten are dropped.
    pub fn give_back(&mut self, context: Handle, events: impl IntoIterator<Item = Handle>) {
        if let Some(own) = self.0.get_mut(&context) {
            own.spare.extend(events.into_iter().filter(|&event| event != 0));
        }
    }

    /// Returns the spare events.
    pub fn forget_contexts(&mut self) -> Vec<Handle> {
        self.0.drain().flat_map(|(_, own)| own.spare).collect()
    }
}
