//! Ids for the names of phases, operators and calls, so that they are cheap to keep and compare.

use std::num::NonZeroU32;
use std::sync::Arc;

use cuflow_meaning::words::cut;

/// A trace can give each range a name of its own. Those past this many become one.
const MAX_STRINGS: usize = 20_000;
const MAX_CHARACTERS: usize = 200;
const OTHERS: &str = "(others)";

/// Numbered in the order that the strings were first met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StringId(NonZeroU32);

impl StringId {
    /// Dense, so that figures for each string can be kept in a vector.
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }

    /// Zero for none.
    #[inline]
    pub(crate) fn to_bits(id: Option<Self>) -> u32 {
        id.map_or(0, |id| id.0.get())
    }

    #[inline]
    pub(crate) fn from_bits(bits: u32) -> Option<Self> {
        NonZeroU32::new(bits).map(Self)
    }
}

#[derive(Clone, Default)]
pub struct StringTable {
    texts: Vec<Arc<str>>,
    ids: foldhash::HashMap<Arc<str>, StringId>,
    has_no_limit: bool,
}

impl StringTable {
    /// For the strings of one time slice. The table that adopts them decides which to keep.
    pub fn local() -> Self {
        Self { has_no_limit: true, ..Self::default() }
    }

    pub fn intern(&mut self, text: &str) -> StringId {
        if let Some(&id) = self.ids.get(text) {
            return id;
        }
        let has_room = self.has_no_limit || self.texts.len() < MAX_STRINGS;
        let kept = if has_room { cut(text, MAX_CHARACTERS) } else { OTHERS.into() };
        *self.ids.entry(kept.into()).or_insert_with_key(|text| {
            self.texts.push(text.clone());
            StringId(NonZeroU32::MIN.saturating_add(self.texts.len() as u32 - 1))
        })
    }

    pub fn text(&self, id: StringId) -> &str {
        &self.texts[id.index()]
    }

    /// Interns every string of another table. Returns their ids in this table, by [`StringId::index`].
    pub fn adopt(&mut self, other: &Self) -> Vec<StringId> {
        other.texts.iter().map(|text| self.intern(text)).collect()
    }
}
