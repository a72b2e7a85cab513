//! Sends a row of any kind of event through a slot, so that a new kind needs no tag and no code in the packer.
//!
//! The slot's domain is the kind. Its extras are the fields that are not zero, and its depth is a mask of their numbers.

use cuflow_format::{Encoder, Event, Kind, KindVisitor, RowContext};

use super::correlation::CorrelationUnwrapper;
use super::slot::{MAX_DEPTH, Slot, Tag, Word};

const MAX_EXTRAS: usize = 7;

/// A row, as the words of a slot. Its time and thread are those of the slot.
pub struct RowWords {
    kind: Kind,
    mask: u32,
    count: usize,
    extras: [Word; MAX_EXTRAS],
}

impl RowWords {
    /// At most seven fields may be set, and their numbers must be at most 14.
    #[inline(always)]
    pub fn of<E: Event>(row: &E) -> Self {
        let mut words = Self { kind: E::KIND, mask: 0, count: 0, extras: Default::default() };
        row.to_words(
            #[inline(always)]
            |number, word| {
                let (bit, count) = (bit_of(number), words.count);
                let fits = bit != 0 && count < MAX_EXTRAS;
                debug_assert!(fits || word == 0, "field {number} of {row:?} does not fit in a slot");
                if fits && word != 0 {
                    words.extras[count] = word.to_le_bytes();
                    (words.mask, words.count) = (words.mask | bit, count + 1);
                }
            },
        );
        words
    }

    /// `text` goes into each field that holds [`cuflow_format::Text::SENT`].
    #[inline]
    pub fn slot<'a>(&'a self, ticks: u64, text: &'a [u8]) -> Slot<'a> {
        let extras = &self.extras[..self.count];
        Slot { depth: self.mask, domain: self.kind.0, extras, text, ..Slot::new(Tag::Row, ticks) }
    }
}

/// Zero for a field that the mask has no room for.
#[inline]
fn bit_of(field: u8) -> u32 {
    1u32.checked_shl(u32::from(field) - 1).unwrap_or(0) & MAX_DEPTH
}

/// Pushes the row of a slot whose ticks are already a time. Returns false if its kind is unknown.
pub(super) fn pack(events: &mut Encoder, ids: &mut CorrelationUnwrapper, thread: i64, slot: &Slot) -> bool {
    Kind(slot.domain).visit(Unpack { events, ids, thread, slot }).is_some()
}

struct Unpack<'a> {
    events: &'a mut Encoder,
    ids: &'a mut CorrelationUnwrapper,
    thread: i64,
    slot: &'a Slot<'a>,
}

impl KindVisitor for Unpack<'_> {
    type Output = ();

    fn visit<E: Event>(self) {
        let Self { events, ids, thread, slot } = self;
        let word = |number| match slot.depth & bit_of(number) {
            0 => 0,
            bit => slot.extra((slot.depth & (bit - 1)).count_ones() as usize),
        };
        // A thread knows only the low half of a correlation id. Its word is one more than the id.
        let word = |number| match word(number) {
            sent @ 1.. if E::FIELDS.contains(&(number, "correlation")) => ids.widen((sent - 1) as u32).0 + 1,
            other => other,
        };
        events.push_with(|rows| {
            E::from_words(word, RowContext { time: slot.ticks as i64, thread, text: rows.text(slot.text) })
        });
    }
}

#[cfg(test)]
mod tests {
    use cuflow_format::{Correlation, Interval, Skipped, SourceId, Symbol, Text};

    use super::*;

    #[test]
    fn a_row_of_a_kind_that_the_packer_never_names_comes_through() {
        let sent =
            Skipped { correlation: Some(Correlation(0)), name: Symbol(9), reason: Text::SENT, ..Skipped::default() };
        let (mut words, mut events) = (Vec::new(), Encoder::new(SourceId(1)));
        RowWords::of(&sent).slot(50, b"too large").append_to(&mut words);
        assert!(pack(&mut events, &mut Default::default(), 7, &Slot::take(&mut &words[..]).unwrap()));

        let batch = events.take_chunks(true)[0].decode::<Skipped>().unwrap();
        assert_eq!(batch.rows, [Skipped { time: Interval::at(50), reason: batch.rows[0].reason, ..sent }]);
        assert_eq!(batch.text(batch.rows[0].reason), "too large");
    }
}
