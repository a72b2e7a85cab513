//! The names of kernels and functions. Ranks, runs and cycles repeat them, so each is stored and demangled once.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cuflow_meaning::{KernelClass, is_communication};

use crate::Name;

pub(crate) struct SharedName {
    /// As the producer gave it.
    pub raw: Arc<str>,
    readable: OnceLock<Name>,
    class: OnceLock<KernelClass>,
    is_communication: OnceLock<bool>,
}

impl SharedName {
    #[inline]
    pub fn readable(&self) -> &Name {
        self.readable.get_or_init(|| Name::sharing(&self.raw))
    }

    pub fn class(&self) -> KernelClass {
        *self.class.get_or_init(|| KernelClass::of(self.readable()))
    }

    pub fn is_communication(&self) -> bool {
        *self.is_communication.get_or_init(|| is_communication(self.readable()))
    }
}

#[derive(Default)]
pub(crate) struct Interner {
    names: Mutex<hashbrown::HashTable<Arc<SharedName>>>,
    hasher: foldhash::fast::RandomState,
}

impl Interner {
    pub fn intern(&self, raw: &str) -> Arc<SharedName> {
        let hash = |raw: &str| std::hash::BuildHasher::hash_one(&self.hasher, raw);
        let own_hash = hash(raw);
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = names.entry(own_hash, |name| *name.raw == *raw, |name| hash(&name.raw));
        entry
            .or_insert_with(|| {
                let (readable, class, is_communication) = Default::default();
                Arc::new(SharedName { raw: raw.into(), readable, class, is_communication })
            })
            .get()
            .clone()
    }
}
