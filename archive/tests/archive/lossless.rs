use std::collections::HashSet;

use cuflow_format::{
    Batch, Call, Chunk, ChunkHeader, Encoder, Event, Health, Kernel, Label, Range, SourceId, Store, TraceFile,
};

use crate::support::*;

fn batches<E: Event>(store: &impl Store) -> Vec<String> {
    let mut batches: Vec<Batch<E>> = store.read_all().unwrap();
    batches.sort_by_key(|batch| batch.rows[0].time().start);
    batches.iter().map(|batch| format!("{batch:?}")).collect()
}

fn whole() -> Health {
    Health { finished: true, ..Health::default() }
}

#[test]
fn every_row_comes_back_from_the_archive_and_from_zstd() {
    let plain = file_bytes(&recording(1, 3, 9000));
    let (original, packed) = (trace(&plain), pack(&[&trace(&plain)]));
    assert!(packed.len() < plain.len());
    let (archive, unpacked) = (open(&packed).unwrap(), trace(&zstd::decode_all(&packed[..]).unwrap()));
    fn contents(store: &impl Store) -> [Vec<String>; 3] {
        assert_eq!(*store.health(), whole());
        [batches::<Kernel>(store), batches::<Call>(store), batches::<Range>(store)]
    }
    assert!(contents(&archive) == contents(&original) && contents(&unpacked) == contents(&original));
    assert!(readable(&archive).0.iter().any(|chunk| memchr::memmem::find(chunk.bytes(), b"8: \xFF\xFE").is_some()));
}

#[test]
fn the_bytes_do_not_depend_on_the_threads() {
    let files = [1, 2, 3].map(|source| trace(&file_bytes(&recording(source, 400, 100))));
    let with_threads = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| pack(&files.each_ref().map(|file| file as &dyn Store)))
    };
    let packed = with_threads(1);
    assert!(packed == with_threads(5));
    let archive = open(&packed).unwrap();
    assert!(archive.headers().len() > 3 * 1024, "the index takes several chunks");
    assert_eq!(*archive.health(), whole());
    assert_same(&open(&pack(&[&archive])).unwrap(), &archive);
}

#[test]
fn overlapping_archives_of_segments_and_their_sources_hold_each_chunk_once() {
    let chunks = recording(1, 6, 500);
    let segments: Vec<TraceFile> = chunks.chunks(7).map(|segment| trace(&file_bytes(segment))).collect();
    let early = open(&pack(&[&segments[0], &segments[1]])).unwrap();
    let late = open(&pack(&[&segments[1], &segments[2]])).unwrap();
    let all: [&dyn Store; 4] = [&early, &late, &segments[0], &segments[2]];
    let is_data = |header: &&ChunkHeader| header.kind.is_event() || header.kind.is_table();
    let seen: HashSet<_> = all.iter().flat_map(|it| it.headers()).filter(is_data).map(ChunkHeader::identity).collect();
    assert_eq!(seen, chunks.iter().map(|chunk| chunk.header().identity()).collect());
    assert_same(&open(&pack(&all)).unwrap(), &trace(&file_bytes(&chunks)));
}

/// A chunk as another version might write it, following `docs/format.md`.
fn foreign_chunk(kind: u32, payload: &[u8]) -> Chunk {
    let mut bytes = b"\xCFchk".to_vec();
    bytes.extend([kind, payload.len() as u32, 100].map(u32::to_le_bytes).as_flattened());
    bytes.extend([1, 10, 20, u64::MAX, 0].map(u64::to_le_bytes).as_flattened());
    bytes.extend(crc32fast::hash(payload).to_le_bytes());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Chunk::parse([&bytes, payload].concat()).unwrap()
}

#[test]
fn what_this_version_does_not_know_is_kept() {
    let values: Vec<u8> = (20..120).collect();
    let column = |head: [u8; 4]| [&head[..], &[100, 100], &values].concat();
    let (new_values, new_field) = (column([7, 0, 0, 0]), column([200, 3, 0, 0]));
    let (new_encoding, new_type) = (column([201, 0, 0, 77]), column([202, 0, 9, 0]));
    let payload = [&new_values[..], &new_field, &new_encoding, &new_type].concat();
    let chunks = [(Call::KIND.0, &payload[..]), (900, &payload), (40, &payload), (901, b"not columns")];
    let chunks = chunks.map(|(kind, payload)| foreign_chunk(kind, payload));
    let (kept, _) = readable(&open(&pack(&[&trace(&file_bytes(&chunks))])).unwrap());
    let of_kind = |kind| kept.iter().find(|chunk| chunk.header().kind.0 == kind).unwrap();

    let planes = |field, part| [field, part, 0, 4, 100, 101, 20].into_iter().chain(0..100).collect::<Vec<u8>>();
    let expected = [planes(7, 0), planes(200, 3), new_encoding, new_type].concat();
    for kind in [Call::KIND.0, 900] {
        assert!(of_kind(kind).bytes()[ChunkHeader::SIZE..].starts_with(&expected));
    }
    assert_eq!([of_kind(40), of_kind(901)], [&chunks[2], &chunks[3]]);
}

#[test]
fn a_later_label_is_still_later() {
    let mut encoder = Encoder::new(SourceId(1));
    let label = |name| {
        encoder.push_with(|rows| Label { name: rows.text(name), ..Label::default() });
        encoder.take_chunks(true).remove(0)
    };
    let names = ["z", "a", "m", "b"];
    let archive = open(&pack(&[&trace(&file_bytes(&names.map(label)))])).unwrap();
    let labels = archive.read_all::<Label>().unwrap();
    assert_eq!(labels.iter().map(|batch| batch.text(batch.rows[0].name)).collect::<Vec<_>>(), names);
}

#[test]
fn reading_back_notices_a_missing_chunk_and_a_changed_value() {
    let chunks = recording(1, 2, 200);
    let (all, fewer) = (trace(&file_bytes(&chunks)), trace(&file_bytes(&chunks[..chunks.len() - 1])));
    assert_eq!(open(&pack(&[&all])).unwrap().holds(&sources(&[&all]), &|_| {}), Ok(()));
    let refusal = open(&pack(&[&fewer])).unwrap().holds(&sources(&[&all]), &|_| {}).unwrap_err();
    assert!(refusal.starts_with("it differs from 0 at offset "), "{refusal}");

    // Adding CRC-32's own polynomial changes values and not the checksum, so only comparing them can tell.
    let column = |start: [u8; 5]| foreign_chunk(900, &[&[1, 0, 1, 0, 1, 5][..], &start].concat());
    let (first, second) = (column([0; 5]), column([0x41, 0x06, 0x71, 0xDB, 0x01]));
    assert_eq!(first.header(), second.header());
    let archive = open(&pack(&[&trace(&file_bytes(&[first]))])).unwrap();
    assert!(archive.holds(&sources(&[&trace(&file_bytes(&[second]))]), &|_| {}).is_err());
}

#[test]
fn a_file_compressed_by_zstd_itself_and_an_archive_of_nothing_are_whole() {
    let plain = file_bytes(&recording(1, 3, 100));
    let archive = open(&zstd::encode_all(&plain[..], 3).unwrap()).unwrap();
    assert_eq!(*archive.health(), whole());
    assert_same(&archive, &trace(&plain));
    assert_eq!(*open(&pack(&[])).unwrap().health(), whole());
}
