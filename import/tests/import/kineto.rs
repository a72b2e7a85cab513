//! torch.profiler's files.

use crate::support::*;

pub const MODERN: &str = include_str!("../inputs/kineto.json");

#[test]
fn a_modern_trace_keeps_everything() {
    assert_lines(&import(MODERN), &[], include_str!("../inputs/kineto.txt"));
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let expected = lines(&import(MODERN));
    let (head, rest) = MODERN.split_once("\"traceEvents\"").unwrap();
    let metadata_last = format!("{{\"traceEvents\"{}, {} }}", rest.trim_end().trim_end_matches('}'), &head[1..]);
    let (first, second) = MODERN.split_at(999);
    let variants = [
        format!("\u{FEFF}{MODERN}").into_bytes(),
        MODERN.replace('\n', "\r\n").into_bytes(),
        MODERN.replace('\n', "").replace("\": ", "\":").replace(", \"", ",\"").into_bytes(),
        MODERN.replace("\": ", "\"\t:\n ").replace("[[8, 16]", "[ [ 8 ,\n16 ] ").into_bytes(),
        MODERN.replace("é", "\\u00e9").replace("😀", "\\ud83d\\uDE00").replace("\"ph\"", "\"\\u0070h\"").into_bytes(),
        MODERN.replace("7342545679512.333", "7.342545679512333E+12").replace("\"pid\": 900", "\"pid\": 900.0").into(),
        MODERN.replace("\"dur\": 6.752", "\"dur\": \"6.752\"").replace("\"tid\": 901", "\"tid\": \"901\"").into(),
        metadata_last.into_bytes(),
        gzip(MODERN),
        [gzip(first), gzip(second)].concat(),
    ];
    for (number, variant) in variants.iter().enumerate() {
        assert_eq!(lines(&import(variant)), expected, "variant {number}");
    }
}
