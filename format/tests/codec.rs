//! Whatever goes into a chunk comes out of it, and no payload makes a reader panic.

use cuflow_format::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn config() -> ProptestConfig {
    ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Mostly small and repeating, as real columns are, with the extremes among them.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 0..3u64, 2 => 1000..1010u64, 1 => any::<u64>(), 1 => Just(u64::MAX - 1), 1 => Just(1 << 63)]
}

fn kernel() -> impl Strategy<Value = Kernel> {
    (any::<bool>(), proptest::array::uniform12(word())).prop_map(|(is_linked, words)| {
        let small = words.map(|word| word as u32);
        Kernel {
            time: Interval::new(words[0] as i64, words[1] as i64),
            correlation: is_linked.then_some(Correlation(words[2])),
            queue: Queue { device: small[3], context: small[4], stream: small[5], graph: small[6] },
            node: words[7],
            name: Symbol(small[8]),
            launch: Launch {
                grid: [small[9], 1, 2],
                block: [3, small[10], 4],
                cluster: [5, 6, small[11]],
                ..Launch::default()
            },
            ..Kernel::default()
        }
    })
}

fn number() -> impl Strategy<Value = Number> {
    prop_oneof![any::<i64>().prop_map(Number::Int), word().prop_map(Number::Uint), any::<f64>().prop_map(Number::Float)]
}

fn only_chunk(encoder: &mut Encoder) -> Chunk {
    let [chunk] = encoder.take_chunks(true).try_into().unwrap();
    Chunk::parse(chunk.bytes().to_vec()).unwrap()
}

/// A chunk with this payload and the right checksums, as a faulty or hostile writer could make.
fn with_payload(chunk: &Chunk, payload: &[u8]) -> Chunk {
    let mut header = chunk.bytes()[..ChunkHeader::SIZE].to_vec();
    header[8..12].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[56..60].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let checksum = crc32fast::hash(&header[..60]);
    header[60..].copy_from_slice(&checksum.to_le_bytes());
    Chunk::parse([&header, payload].concat()).unwrap()
}

fn chunk_of(kernels: &[Kernel]) -> Chunk {
    let mut encoder = Encoder::new(SourceId(1));
    for &kernel in kernels {
        encoder.push_with(|row| {
            row.arg("key", Value::Bool(true));
            Kernel { args: row.take_args(), ..kernel }
        });
    }
    only_chunk(&mut encoder)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn kernels_round_trip_under_a_header_that_covers_them(kernels in vec(kernel(), 1..300)) {
        let mut encoder = Encoder::new(SourceId(7));
        kernels.iter().for_each(|&kernel| encoder.push(kernel));
        let chunk = only_chunk(&mut encoder);
        prop_assert_eq!(&chunk.decode::<Kernel>().unwrap().rows, &kernels);
        for kernel in kernels {
            prop_assert_eq!(chunk.header().time.cover(kernel.time), chunk.header().time);
            prop_assert!(kernel.correlation.is_none_or(|id| chunk.header().correlations().contains(&id)));
        }
    }

    #[test]
    fn names_and_arguments_round_trip(rows in vec((vec(any::<u8>(), 0..6), vec(number(), 0..4)), 1..100)) {
        let mut encoder = Encoder::new(SourceId(7));
        for (name, numbers) in &rows {
            encoder.push_with(|row| {
                numbers.iter().for_each(|&number| row.arg(name, Value::Number(number)));
                Range { name: row.text(name), payload: numbers.first().copied(), args: row.take_args(), ..Range::default() }
            });
        }
        let batch = only_chunk(&mut encoder).decode::<Range>().unwrap();
        for (range, (name, numbers)) in batch.rows.iter().zip(&rows) {
            prop_assert_eq!(batch.text(range.name), String::from_utf8_lossy(name));
            prop_assert_eq!(range.payload, numbers.first().copied());
            let expected: Vec<_> = numbers.iter().map(|&number| Arg { key: range.name, value: Value::Number(number) }).collect();
            prop_assert_eq!(batch.args(range.args), expected);
        }
    }

    #[test]
    fn a_changed_payload_is_refused_or_can_be_read_through(
        kernels in vec(kernel(), 1..20),
        changes in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let chunk = chunk_of(&kernels);
        let mut payload = chunk.bytes()[ChunkHeader::SIZE..].to_vec();
        changes.iter().for_each(|(index, byte)| *index.get_mut(&mut payload) = *byte);
        if let Ok(batch) = with_payload(&chunk, &payload).decode::<Kernel>() {
            prop_assert_eq!(batch.rows.len(), kernels.len());
            let keys = batch.rows.iter().flat_map(|kernel| batch.args(kernel.args)).map(|arg| batch.text(arg.key));
            prop_assert!(keys.map(str::len).all(|length| length < 4 * payload.len()));
        }
    }
}

#[test]
fn a_column_from_a_newer_writer_is_skipped() {
    let chunk = chunk_of(&[Kernel { node: 5, ..Kernel::default() }]);
    let newer = [200, 0, 9, 9, 1, 2, 0xAB, 0xCD];
    let longer = with_payload(&chunk, &[&newer, &chunk.bytes()[ChunkHeader::SIZE..]].concat());
    assert_eq!(longer.decode::<Kernel>().unwrap().rows, chunk.decode::<Kernel>().unwrap().rows);
}

#[test]
fn a_note_from_a_newer_writer_counts_as_loss() {
    assert_eq!([0, 1, 99].map(NoteKind::from_number), [NoteKind::Remark, NoteKind::Dropped, NoteKind::Incomplete]);
    assert_eq!(Memory::from_number(99), Memory::Unknown);
}

#[test]
fn a_huge_count_is_refused_before_anything_is_allocated() {
    let chunk = chunk_of(&[Kernel::default()]);
    let four_billion_arguments = [5, 0, 0, 0, 1, 5, 0xFF, 0xFF, 0xFF, 0xFF, 0x0F];
    let refusal = with_payload(&chunk, &four_billion_arguments).decode::<Kernel>().unwrap_err();
    assert_eq!(refusal, Fault::Malformed("too many values or columns"));
}

#[test]
fn the_specification_lists_every_field_under_its_number() {
    let specification = include_str!("../../docs/format.md");
    macro_rules! check {
        ($($row:ident),*) => {$(
            let start = format!("| {} | {} |", $row::KIND.0, stringify!($row));
            let line = specification.lines().find(|line| line.starts_with(&start)).expect(&start);
            for (number, name) in $row::FIELDS {
                assert!(line.contains(&format!(" {number} `{name}`")), "{start} {number} {name}");
            }
        )*};
    }
    check!(Process, Anchor, SymbolName, Label, Device, Context, Note, Segment);
    check!(Kernel, Memcpy, Memset, GraphRun, Call, Range, Span, Counter, Flow, Pending, GraphNode);
    check!(Dependency, GraphEdge, CapturedRange);
    check!(Inspection, Replay, Skipped);
    check!(Frame, Sample);
    check!(Module, CodeLocation, Paging, Allocation, Caller);
    check!(Metric, Instruction, Warps);
}
