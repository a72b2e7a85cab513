//! What an application thread writes for one event: a few 64-bit words.
//!
//! ```text
//! word 0   bits 0-3 tag, 4-6 count of extras, 7 continued, 8-21 depth, 22-37 domain, 38-63 bytes of text
//! word 1   ticks
//! then     the extras, then the text, padded with zeros
//! ```

/// Eight bytes, little-endian, so that a run of words can also be read as text.
pub type Word = [u8; 8];

pub const MAX_DEPTH: u32 = (1 << 14) - 1;
const DOMAIN_MASK: u32 = (1 << 16) - 1;
/// CUPTI's external ids are pushed and popped like ranges, in the domain that is their kind above [`MAX_DOMAIN`].
pub const EXTERNAL_KINDS: u32 = 5;
pub const MAX_DOMAIN: u32 = DOMAIN_MASK - EXTERNAL_KINDS;
pub const MAX_TEXT: usize = (1 << 26) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Extras: [`super::Attributes`], if any, and then any [`super::NcclCall`] or [`super::MpiCall`].
    Push = 1,
    /// Extras: 1 if the range is not wanted, having passed while recording was off. Any text renames it.
    Pop = 2,
    /// Extras: [`super::Attributes`], the range's id.
    Start = 3,
    /// Extras: the range's id, and as for a pop. So is the text.
    End = 4,
    /// Extras: [`super::Attributes`], if any.
    Mark = 5,
    /// Extras: CUPTI's 32-bit correlation id or a larger one of our own, the [`cuflow_format::Api`]. The text is the function.
    Enter = 6,
    /// Extras: the result, which may be left out if it is zero.
    Exit = 7,
    /// Extras: the [`cuflow_format::Subject`], its id, its parent plus one.
    Label = 8,
    /// The thread's name in the system, which a label overrides.
    ThreadBegins = 9,
    ThreadEnds = 10,
    /// A leading piece of a text too long for a block. The depth counts the pieces.
    Piece = 11,
    /// Only in files of 0.1.0. Extras: the node, its original.
    GraphNode = 12,
    /// Only in files of 0.1.0. The name of some memory. Extras: its address, its bytes.
    Name = 13,
    /// A row of any kind: see [`super::RowWords`].
    Row = 14,
}

#[derive(Clone, Copy, Debug)]
pub struct Slot<'a> {
    pub tag: Tag,
    /// How many ranges of this domain, or how many calls, are open around it.
    pub depth: u32,
    pub domain: u32,
    pub ticks: u64,
    /// At most seven.
    pub extras: &'a [Word],
    pub text: &'a [u8],
    /// Its text began in pieces.
    pub continued: bool,
}

impl<'a> Slot<'a> {
    #[inline]
    pub const fn new(tag: Tag, ticks: u64) -> Self {
        Self { tag, depth: 0, domain: 0, ticks, extras: &[], text: &[], continued: false }
    }

    #[inline]
    pub fn word_count(&self) -> usize {
        2 + self.extras.len() + self.text.len().div_ceil(8)
    }

    #[inline(always)]
    pub fn encode(&self, mut put: impl FnMut(u64)) {
        let small = self.tag as u64 | (self.extras.len() as u64) << 4 | u64::from(self.continued) << 7;
        put(small | u64::from(self.depth) << 8 | u64::from(self.domain) << 22 | (self.text.len() as u64) << 38);
        put(self.ticks);
        let (whole, rest) = self.text.as_chunks();
        self.extras.iter().for_each(|&word| put(u64::from_le_bytes(word)));
        whole.iter().for_each(|&word| put(u64::from_le_bytes(word)));
        if !rest.is_empty() {
            put(match self.text.last_chunk() {
                Some(&last) => u64::from_le_bytes(last) >> (64 - 8 * rest.len()),
                None => rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
            });
        }
    }

    #[inline]
    pub(super) fn append_to(&self, words: &mut Vec<Word>) {
        self.encode(|word| words.push(word.to_le_bytes()));
    }

    /// Takes the next slot, unless `words` is empty or starts with something else.
    #[inline(always)]
    pub fn take(words: &mut &'a [Word]) -> Option<Self> {
        use Tag::*;
        let (&[head, ticks], rest) = words.split_first_chunk()?;
        let head = u64::from_le_bytes(head);
        let tags =
            [Push, Pop, Start, End, Mark, Enter, Exit, Label, ThreadBegins, ThreadEnds, Piece, GraphNode, Name, Row];
        let tag = *tags.get((head as usize & 15).checked_sub(1)?)?;
        let text_bytes = (head >> 38) as usize;
        let (extras, rest) = rest.split_at_checked(head as usize >> 4 & 7)?;
        let (text, rest) = rest.split_at_checked(text_bytes.div_ceil(8))?;
        *words = rest;
        Some(Self {
            tag,
            depth: (head >> 8) as u32 & MAX_DEPTH,
            domain: (head >> 22) as u32 & DOMAIN_MASK,
            ticks: u64::from_le_bytes(ticks),
            extras,
            text: &text.as_flattened()[..text_bytes],
            continued: head & 0x80 != 0,
        })
    }

    /// Of a push or pop of one of CUPTI's external ids.
    #[inline]
    pub(super) fn is_external(&self) -> bool {
        self.domain > MAX_DOMAIN
    }

    /// Takes the next slot if it is the exit of this one, or a plain pop of it.
    #[inline(always)]
    pub(super) fn take_end(&self, words: &mut &'a [Word]) -> Option<Self> {
        let mut rest = *words;
        let next = Self::take(&mut rest)?;
        let is_end = match (self.tag, next.tag) {
            (Tag::Push, Tag::Pop) => next.extras.is_empty() && next.text.is_empty(),
            tags => tags == (Tag::Enter, Tag::Exit),
        };
        (is_end && (self.depth, self.domain) == (next.depth, next.domain)).then(|| {
            *words = rest;
            next
        })
    }

    /// This beginning, with the name that its end gives it, if any.
    #[inline]
    pub(super) fn renamed_by(&self, end: &Self) -> Self {
        Self { text: if end.text.is_empty() { self.text } else { end.text }, ..*self }
    }

    /// Zero if it has no such extra.
    #[inline]
    pub(super) fn extra(&self, place: usize) -> u64 {
        self.extras.get(place).copied().map_or(0, u64::from_le_bytes)
    }
}
