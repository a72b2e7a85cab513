//! The stretches that a recording does not cover: where it was switched off, and where a segment is missing.

use std::collections::BTreeMap;

use cuflow_format::{Interval, Note, NoteKind};

use crate::ProcessNote;

/// A recorder notes a gap or a window of detail as it begins, and then in parts. This leaves one note for each.
/// One that never ended lasts until `end`.
pub(crate) fn join(notes: &mut Vec<ProcessNote>, end: i64) {
    [NoteKind::Gap, NoteKind::Detail].into_iter().for_each(|kind| join_kind(notes, kind, end));
}

fn join_kind(notes: &mut Vec<ProcessNote>, kind: NoteKind, end: i64) {
    let mut parts: Vec<_> = notes.extract_if(.., |note| note.kind == kind && note.time.is_timed()).collect();
    parts.sort_by_key(|part| (part.time.start, part.time.end));
    if let Some(last) = parts.last_mut().filter(|last| last.time.start == last.time.end) {
        last.time.end = last.time.end.max(end);
    }
    parts.dedup_by(|next, gap| {
        let goes_on = next.time.start <= gap.time.end && next.text == gap.text;
        if goes_on {
            gap.time = gap.time.cover(next.time);
        }
        goes_on
    });
    notes.append(&mut parts);
}

/// Notes on missing segments, given the time of each segment that is present. Consecutive segments are a whole
/// recording wherever they start. A hole between them is a loss.
pub(crate) fn missing_segments(segments: &BTreeMap<u64, Interval>) -> Vec<ProcessNote> {
    let note = |kind, time, text| ProcessNote { kind, count: 0, text, time };
    let mut notes = Vec::new();
    if let Some(first) = segments.keys().next().filter(|&&first| first > 1) {
        let text = format!("it begins at segment {first}; the earlier ones were dropped or not given");
        notes.push(note(NoteKind::Remark, Interval::EMPTY, text));
    }
    for ((&before, earlier), (&after, later)) in segments.iter().zip(segments.iter().skip(1)) {
        let text = match after - before {
            1 => continue,
            2 => format!("segment {} is missing", before + 1),
            _ => format!("segments {} to {} are missing", before + 1, after - 1),
        };
        // It is also noted as a gap, so that the time is not taken for an idle GPU.
        notes.push(note(NoteKind::Gap, Interval::new(earlier.end, later.start), Note::MISSING_SEGMENT.into()));
        notes.push(note(NoteKind::Incomplete, Interval::EMPTY, text));
    }
    notes
}
