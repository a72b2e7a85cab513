//! The recent past of a recording or an archive: its tables and graphs, and the chunks that end after a given time.

use std::collections::BTreeMap;
use std::io;

use cuflow_format::{Anchor, Chunk, ChunkHeader, Damage, Event, Health, Sink, SourceId, Store, Writer};

pub struct RecentChunks<'a> {
    store: &'a dyn Store,
    indexes: Vec<usize>,
    headers: Vec<ChunkHeader>,
    health: Health,
}

/// The last anchor of each source.
fn anchors(store: &dyn Store) -> BTreeMap<SourceId, Anchor> {
    let mut latest = BTreeMap::<SourceId, Anchor>::new();
    for (index, header) in store.headers().iter().enumerate().filter(|(_, header)| header.kind == Anchor::KIND) {
        for anchor in store.batch::<Anchor>(index).map_or(Vec::new(), |batch| batch.rows) {
            let known = latest.entry(header.source).or_insert(anchor);
            *known = std::cmp::max_by_key(*known, anchor, |anchor| anchor.time);
        }
    }
    latest
}

/// When a chunk's last event ended, on the wall clock.
fn wall_end(header: &ChunkHeader, anchors: &BTreeMap<SourceId, Anchor>) -> Option<i64> {
    let anchor = anchors.get(&header.source).filter(|_| header.kind.is_event() && header.time.is_timed())?;
    Some(header.time.end.saturating_sub(anchor.time).saturating_add(anchor.wall))
}

/// When the store's last event ended, in nanoseconds since 1970.
pub fn latest_wall_time(store: &dyn Store) -> Option<i64> {
    let anchors = anchors(store);
    store.headers().iter().filter_map(|header| wall_end(header, &anchors)).max()
}

impl<'a> RecentChunks<'a> {
    /// None if the store ended before `since`, which is in nanoseconds since 1970.
    pub fn new(store: &'a dyn Store, since: i64) -> Option<Self> {
        let (anchors, all) = (anchors(store), store.headers());
        let end = |index: usize| wall_end(&all[index], &anchors);
        let reaches = (0..all.len()).filter_map(end).chain(anchors.values().map(|it| it.wall)).any(|end| end >= since);
        let is_wanted = |&index: &usize| {
            let kind = all[index].kind;
            kind.is_table() || kind.describes_graph() || kind.is_event() && end(index).is_none_or(|end| end >= since)
        };
        let indexes: Vec<_> = (0..all.len()).filter(is_wanted).collect();
        let mut health = store.health().clone();
        let is_live = std::mem::take(&mut health.live);
        if is_live {
            // A snapshot of a running process ends here by design, so it must not read as cut short.
            (health.finished, health.tail_missing) = (true, false);
        }
        let headers = indexes.iter().map(|&index| all[index]).collect();
        (reaches || is_live).then_some(Self { store, indexes, headers, health })
    }

    /// Writes the chunks as a file of their own, which records any damage to the original under `name`.
    pub fn write(&self, name: &str, sink: impl Sink) -> io::Result<()> {
        let (mut writer, mut own) = (Writer::new(sink)?, self.health.clone());
        let mut seen = foldhash::HashSet::default();
        for index in (0..self.indexes.len()).filter(|&index| seen.insert(self.headers[index])) {
            match self.read(index) {
                Ok(chunk) => writer.append(&chunk)?,
                Err(damage) => own.damage.push(damage),
            }
        }
        let origins =
            Health { provisional: own.provisional.clone(), inherited: vec![(name.into(), own)], ..Health::default() };
        origins.origin_chunks().iter().try_for_each(|chunk| writer.append(chunk))?;
        writer.finish().map(drop)
    }
}

impl Store for RecentChunks<'_> {
    fn headers(&self) -> &[ChunkHeader] {
        &self.headers
    }

    fn read(&self, index: usize) -> Result<Chunk, Damage> {
        self.store.read(self.indexes[index])
    }

    fn health(&self) -> &Health {
        &self.health
    }

    fn offset(&self, index: usize) -> u64 {
        self.store.offset(self.indexes[index])
    }
}
