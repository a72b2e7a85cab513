//! CUPTI's external correlation ids, as ranges.
//!
//! CUPTI reports them only beside its API activity records, which slow every trivial call, and then only the
//! innermost. So at each recorded call we read the thread's stacks ourselves, by popping them and pushing them back.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::Number;
use cuflow_job::live::{Attributes, EXTERNAL_KINDS, MAX_DOMAIN, Slot, Tag};
use cuflow_job::settings::PhaseNames;

use crate::control::gate::{self, Generation};
use crate::cupti::abi::SUCCESS;
use crate::cupti::library::Cupti;
use crate::os::clock::ticks;
use crate::thread::nesting::Nesting;
use crate::thread::slot_writer::SlotWriter;

const KINDS: usize = EXTERNAL_KINDS as usize;

static HAS_PROGRAM_PUSHED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// For each kind, since the last call: how the depth has changed, and the lowest that this has been.
    static MOVES: Cell<[(i32, i32); KINDS]> = const { Cell::new([(0, 0); KINDS]) };
}

/// Call when the program pushes or pops an id. Only this tells an id that was pushed again from one that stayed.
pub fn on_push_or_pop(kind: u32, step: i32) {
    HAS_PROGRAM_PUSHED.store(true, Relaxed);
    let mut moves = MOVES.get();
    if let Some((depth, lowest)) = moves.get_mut((kind as usize).wrapping_sub(1)) {
        *depth = depth.saturating_add(step);
        *lowest = (*lowest).min(*depth);
    }
    MOVES.set(moves);
}

/// Whether the program uses external ids, so that its next pop would fail if CUPTI were detached. The stacks are read
/// too, since it may have pushed before we were loaded.
pub fn are_in_use(cupti: &Cupti) -> bool {
    HAS_PROGRAM_PUSHED.load(Relaxed) || (1..=EXTERNAL_KINDS).any(|kind| !stack(cupti, kind).is_empty())
}

/// Outermost first.
fn stack(cupti: &Cupti, kind: u32) -> Vec<u64> {
    let pop = || {
        let mut id = 0;
        // SAFETY: `id` is valid to write.
        (unsafe { (cupti.pop_external_id)(kind, &mut id) } == SUCCESS).then_some(id)
    };
    let mut ids: Vec<_> = std::iter::from_fn(pop).collect();
    ids.reverse();
    for &id in &ids {
        // SAFETY: plain values.
        unsafe { (cupti.push_external_id)(kind, id) };
    }
    ids
}

/// A thread's stacks, as of its last recorded call.
pub struct ExternalIds {
    stacks: [(Vec<u64>, Nesting); KINDS],
    generation: Generation,
}

impl ExternalIds {
    pub const NONE: Self =
        Self { stacks: [const { (Vec::new(), Nesting::OUTSIDE) }; KINDS], generation: Generation(0) };

    /// Ends and begins ranges, for a call that is about to be recorded. Returns the ticks at which it starts.
    #[inline(never)]
    pub fn catch_up(&mut self, cupti: &Cupti, slots: &mut SlotWriter, names: &PhaseNames) -> u64 {
        let stacks: [_; KINDS] = std::array::from_fn(|index| stack(cupti, index as u32 + 1));
        let (moves, now) = (MOVES.take(), ticks());
        let is_after_gap = std::mem::replace(&mut self.generation, gate::DETAIL.generation()) != self.generation;
        for ((kind, ids), ((before, nesting), (_, lowest))) in (1..).zip(stacks).zip(self.stacks.iter_mut().zip(moves))
        {
            let untouched = if is_after_gap { 0 } else { before.len().saturating_add_signed(lowest as isize) };
            let kept = before.iter().zip(&ids).take(untouched).take_while(|(old, new)| old == new).count();
            let domain = MAX_DOMAIN + kind;
            for _ in kept..before.len() {
                nesting.end(slots, Slot { domain, ..Slot::new(Tag::Pop, now) });
            }
            for &id in &ids[kept..] {
                let name = names.0.get(&id).cloned().unwrap_or_else(|| format!("external id {id}"));
                let extras = &Attributes { category: kind, color: None, payload: Some(Number::Uint(id)) }.to_words();
                nesting.begin(slots, Slot { domain, extras, text: name.as_bytes(), ..Slot::new(Tag::Push, now) });
            }
            *before = ids;
        }
        now
    }
}
