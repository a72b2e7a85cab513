//! Numbers messages and collectives so that all ranks agree, with no message of our own. They are counted while recording
//! is off too.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cuflow_job::live::MpiCall;

use super::library::{Members, Word};

/// Past these, the messages of new channels and new requests get no arrow.
const MAX_CHANNELS: usize = 1 << 18;
const MAX_REQUESTS: usize = 1 << 18;
const MAX_GROUPS: usize = 1 << 16;

/// The same in every process.
fn mix(hash: u64, word: u64) -> u64 {
    let mixed = (hash ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_left(31)
}

#[derive(Default)]
struct WordHasher(u64);

impl Hasher for WordHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("every key is a word");
    }

    fn write_u64(&mut self, word: u64) {
        self.0 = word.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

type Map<V> = HashMap<u64, V, BuildHasherDefault<WordHasher>>;

/// It is known by its members, so a duplicate is the same one.
pub struct Communicator {
    pub id: u32,
    pub members: Members,
    pub collectives: Arc<AtomicU64>,
}

impl Communicator {
    /// The rank in the world of one that is sent to or received from. None for a wildcard, or for no process.
    pub fn peer(&self, rank: c_int) -> Option<u32> {
        let peers = self.members.remote.as_ref().unwrap_or(&self.members.own);
        (*peers.get(usize::try_from(rank).ok()?)?).try_into().ok()
    }
}

/// One side of a message. Its ranks are those of the world.
#[derive(Clone)]
pub struct Envelope {
    pub communicator: u32,
    pub is_send: bool,
    own: Option<u32>,
    pub peer: Option<u32>,
    pub tag: c_int,
    /// Only of a receive with a wildcard, whose status names a rank of it.
    pub wildcard: Option<Arc<Communicator>>,
}

impl Envelope {
    #[inline]
    pub fn new(of: &Arc<Communicator>, is_send: bool, [peer, tag]: [c_int; 2], any_source: c_int) -> Self {
        let own = of.members.own.get(of.members.own_rank as usize).and_then(|&own| own.try_into().ok());
        let wildcard = (!is_send && (peer == any_source || tag < 0)).then(|| of.clone());
        Self { communicator: of.id, is_send, own, peer: of.peer(peer), tag, wildcard }
    }
}

#[derive(Clone)]
pub struct Request {
    pub envelope: Envelope,
    pub is_persistent: bool,
    pub is_active: bool,
    /// Another thread may be given the same handle as soon as this one completes.
    pub serial: u64,
}

#[derive(Default)]
pub struct Tables {
    communicators: Map<Arc<Communicator>>,
    /// By a communicator's id. They outlive it, since another with its members may come.
    collectives: Map<Arc<AtomicU64>>,
    /// How many messages each channel has had.
    channels: Map<u64>,
    requests: Map<Request>,
    serial: u64,
}

impl Tables {
    /// `describe` gives its members and the size of the world. It is called once for each.
    #[inline]
    pub fn communicator(
        &mut self,
        handle: Word,
        describe: impl FnOnce() -> Option<(Members, usize)>,
    ) -> Option<&Arc<Communicator>> {
        Some(match self.communicators.entry(handle as u64) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Self::new_communicator(&mut self.collectives, describe()?)),
        })
    }

    #[cold]
    fn new_communicator(
        counts: &mut Map<Arc<AtomicU64>>,
        (members, world_size): (Members, usize),
    ) -> Arc<Communicator> {
        let hash = |ranks: &Vec<c_int>| ranks.iter().fold(1, |hash, &rank| mix(hash, rank as u64));
        let id = match &members.remote {
            None if members.own.iter().copied().eq(0..world_size as c_int) => MpiCall::WORLD,
            remote => ((hash(&members.own) ^ remote.as_ref().map_or(0, hash)) as u32).max(MpiCall::WORLD + 1),
        };
        let collectives = counts.get(&id.into()).cloned().unwrap_or_default();
        if counts.len() < MAX_GROUPS {
            counts.insert(id.into(), collectives.clone());
        }
        Arc::new(Communicator { id, members, collectives })
    }

    pub fn free_communicator(&mut self, handle: Word) {
        self.communicators.remove(&(handle as u64));
    }

    /// The id of the next message with this envelope. Messages between two ranks with one tag never overtake.
    #[inline]
    pub fn next_message(&mut self, &Envelope { communicator, is_send, own, peer, tag, .. }: &Envelope) -> Option<u64> {
        let (own, peer) = (u64::from(own?), u64::from(peer?));
        let ends = if is_send { own << 32 | peer } else { peer << 32 | own };
        let channel = mix(mix(1, u64::from(communicator) << 32 | u64::from(tag as u32)), ends);
        // A rank may send to itself.
        let key = channel ^ u64::from(is_send);
        let count = match self.channels.len() {
            ..MAX_CHANNELS => self.channels.entry(key).or_default(),
            _ => self.channels.get_mut(&key)?,
        };
        *count += 1;
        // In order, they take a byte or two in the file.
        Some((channel >> 2).wrapping_add(*count))
    }

    pub fn add_request(&mut self, handle: Word, envelope: Envelope, is_persistent: bool) {
        self.serial += 1;
        if self.requests.len() < MAX_REQUESTS {
            self.requests.insert(
                handle as u64,
                Request { envelope, is_persistent, is_active: !is_persistent, serial: self.serial },
            );
        }
    }

    pub fn request(&mut self, handle: Word) -> Option<&mut Request> {
        self.requests.get_mut(&(handle as u64))
    }

    pub fn free_request(&mut self, handle: Word) {
        self.requests.remove(&(handle as u64));
    }

    pub fn complete(&mut self, handle: Word, serial: u64) {
        match self.requests.entry(handle as u64) {
            Entry::Occupied(request) if request.get().serial != serial => {}
            Entry::Occupied(request) if request.get().is_persistent => request.into_mut().is_active = false,
            Entry::Occupied(request) => _ = request.remove(),
            Entry::Vacant(_) => {}
        }
    }
}
