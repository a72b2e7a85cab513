use cuflow_format::{Chunk, OpenError, Store};

use crate::support::*;

fn example() -> Vec<u8> {
    let files = [1, 2].map(|source| trace(&file_bytes(&recording(source, 2, 80))));
    pack(&[&files[0], &files[1]])
}

/// Where each frame ends, by zstd's own account.
fn frame_ends(bytes: &[u8]) -> Vec<usize> {
    let next = |&at: &usize| zstd::zstd_safe::find_frame_compressed_size(&bytes[at..]).ok().map(|size| at + size);
    std::iter::successors(next(&0), next).collect()
}

/// The chunks that survive, and whether the archive passes as whole.
fn survivors(bytes: &[u8]) -> Option<(Vec<Chunk>, bool)> {
    let archive = open(bytes).ok()?;
    let (chunks, is_all) = readable(&archive);
    Some((chunks, is_all && archive.health().damage.is_empty() && !archive.health().tail_missing))
}

#[test]
fn the_seek_table_lists_every_frame() {
    let bytes = example();
    let ends = frame_ends(&bytes);
    let mut words = vec![0x184D_2A5E, 8 * (ends.len() - 1) + 9];
    for (start, &end) in [0].iter().chain(&ends).zip(&ends[..ends.len() - 1]) {
        words.extend([end - start, zstd::decode_all(&bytes[*start..end]).unwrap().len()]);
    }
    words.push(ends.len() - 1);
    let table = words.iter().flat_map(|&word| (word as u32).to_le_bytes());
    assert_eq!(bytes[ends[ends.len() - 2]..], table.chain([0]).chain(0x8F92_EAB1u32.to_le_bytes()).collect::<Vec<_>>());
}

#[test]
fn a_cut_is_noticed_and_leaves_every_whole_frame() {
    let bytes = example();
    let ends = frame_ends(&bytes);
    assert!((1..ends[0]).all(|cut| matches!(open(&bytes[..cut]), Err(OpenError::CutInHeader { .. }))));
    for cut in ends.iter().flat_map(|end| [end - 1, *end, end + 2, end + 11]).filter(|&cut| cut < bytes.len()) {
        let Some(&last) = ends.iter().rfind(|&&end| end <= cut) else { continue };
        let (chunks, is_whole) = survivors(&bytes[..cut]).unwrap();
        assert!(!is_whole, "cut at {cut}");
        assert!(chunks == readable(&trace(&zstd::decode_all(&bytes[..last]).unwrap())).0, "cut at {cut}");
    }
}

#[test]
fn one_damaged_byte_costs_at_most_its_frame() {
    let bytes = example();
    let (all, ends) = (survivors(&bytes).unwrap().0, frame_ends(&bytes));
    let mut losses = Vec::new();
    for (start, end) in [0].iter().chain(&ends).zip(&ends) {
        let mut damaged = bytes.clone();
        damaged[(start + end) / 2] ^= 0x10;
        let (chunks, is_whole) = survivors(&damaged).unwrap();
        assert!(!is_whole, "frame at {start}");
        losses.push(all.len() - chunks.len());
    }
    // The header, tables, three kinds of two processes, tables again, the index, the trailer and the seek table.
    assert_eq!(losses, [0, 0, 2, 2, 2, 2, 2, 2, 0, 0, 0, 0]);
}

#[test]
fn random_damage_never_invents_events_or_hides_their_loss() {
    let (bytes, mut random) = (example(), Random(4));
    let all = survivors(&bytes).unwrap().0;
    let mut noticed = 0;
    for round in 0..3000 {
        let mut damaged = bytes.clone();
        for _ in 0..=random.below(3) {
            // The end holds the lengths, so it gets half of the blows.
            let reach = [damaged.len(), damaged.len().min(500)][random.below(2)];
            let at = damaged.len() - 1 - random.below(reach);
            let stretch = at..damaged.len().min(at + 1 + random.below(64));
            match random.below(6) {
                0 => damaged[at] ^= 1 << random.below(8),
                1 => damaged[stretch].fill([0, 0xFF][random.below(2)]),
                2 => damaged[stretch].fill_with(|| random.below(256) as u8),
                3 => _ = damaged.drain(stretch.start.max(1)..stretch.end),
                4 => _ = damaged.splice(at..at, bytes[random.below(bytes.len())..].iter().take(700).copied()),
                _ => damaged.truncate(at + 1),
            }
        }
        let Some((chunks, is_whole)) = survivors(&damaged) else { continue };
        assert!(chunks.iter().all(|chunk| all.contains(chunk)), "round {round}");
        assert!(!is_whole || chunks == all, "round {round}");
        noticed += u32::from(!is_whole);
    }
    assert!(noticed > 2900, "{noticed}");
}

#[test]
fn a_newer_version_and_other_zstd_files_are_refused() {
    let compressed = |content: &[u8]| open(&zstd::encode_all(content, 3).unwrap());
    assert!(matches!(compressed(b"\x89CUFLOW\n\x02\0\0\0"), Err(OpenError::Newer { found: 2, .. })));
    assert!(matches!(compressed(b"{\"traceEvents\": []}"), Err(OpenError::NotATrace { .. })));
}
