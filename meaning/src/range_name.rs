//! Takes the counters out of a range's name, so that `step 10` and `step 11` are one phase.
//!
//! Other numbers stay: `layer 3`, `conv1` and `blocks.10` say which part of the program it is.

use std::borrow::Cow;

use crate::serving::Batch;

/// A number after one of these words is a counter.
#[rustfmt::skip]
const COUNTED: [&str; 16] = [
    "batch", "epoch", "frame", "iter", "iteration", "loop", "microbatch", "minibatch", "op_id", "req", "request",
    "round", "seq", "step", "timestep", "token",
];

/// A range's name without its counters, and what was taken out of it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RangeName<'a> {
    pub name: Cow<'a, str>,
    /// Keys and values.
    pub counters: Vec<(&'a str, &'a str)>,
}

impl<'a> RangeName<'a> {
    pub fn new(text: &'a str) -> Self {
        if let Some(batch) = Batch::of_range(text) {
            return Self { name: batch.stage.name().into(), counters: vec![("batch", text)] };
        } else if let Some((name, counters)) =
            crate::xla::phase_name(text).map(|name| (name, crate::xla::details(text)))
        {
            return Self { name: name.into(), counters };
        }
        let counters = Vec::from_iter(counters(text).map(|it| (it.key, &text[it.value_from..it.value_to])));
        match (!counters.is_empty()).then(|| String::from_iter(kept_parts(text))).filter(|name| name != text) {
            Some(name) => Self { name: name.into(), counters },
            None => Self { name: text.into(), counters: Vec::new() },
        }
    }
}

/// Whether a phase of this name is a compiler's work, such as tuning kernels.
pub fn names_compilation(phase: &str) -> bool {
    phase == "compile" || phase.starts_with("XlaCompile") || phase.starts_with("XlaAutotuner")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameMatch {
    Exact,
    /// With a counter in it, or a number after it: `step 10`, `step#3` and `fwd-1`, but not `stepper`.
    Numbered,
}

/// Whether a range has the name that a user asked for. It allocates nothing, so the recorder can use it.
pub fn match_range_name(wanted: &str, name: &[u8]) -> Option<NameMatch> {
    let rest = name.strip_prefix(wanted.as_bytes());
    let is_number = |rest: &[u8]| {
        let goes_on_counting = wanted.ends_with(|last: char| last.is_ascii_digit()) && rest[0].is_ascii_digit();
        let has_no_word = rest.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_alphabetic());
        rest.iter().any(u8::is_ascii_digit) && has_no_word && !goes_on_counting
    };
    let is_same_without_counters = |name| {
        Batch::of_range(name).map(|batch| batch.stage.name()).or(crate::xla::phase_name(name)) == Some(wanted)
            || kept_parts(name).try_fold(wanted, str::strip_prefix) == Some("")
    };
    match rest {
        Some([]) => Some(NameMatch::Exact),
        Some(rest) if is_number(rest) => Some(NameMatch::Numbered),
        _ => str::from_utf8(name).is_ok_and(is_same_without_counters).then_some(NameMatch::Numbered),
    }
}

/// The stretches of a name between its counters. A name that is nothing but counters keeps them.
fn kept_parts(text: &str) -> impl Iterator<Item = &str> {
    let cuts = counters(text).map(|it| (it.cut_from, it.cut_to)).chain([(text.len(), usize::MAX)]);
    cuts.scan((0, true), move |(from, is_empty), (cut_from, cut_to)| {
        let part = &text[std::mem::replace(from, cut_to)..cut_from];
        let is_all_that_is_left = cut_to == usize::MAX && *is_empty && part.len() < text.len();
        *is_empty &= part.is_empty();
        Some(match part {
            "" if is_all_that_is_left => text,
            _ if is_all_that_is_left => part.trim_start_matches([' ', ':']),
            _ => part,
        })
    })
}

fn counters(text: &str) -> impl Iterator<Item = Counter<'_>> {
    let (mut floor, mut from) = (0, 0);
    std::iter::from_fn(move || {
        loop {
            let start = from + text.as_bytes()[from..].iter().position(u8::is_ascii_digit)?;
            from = end_of_digits(text, start);
            if let Some(found) = counter(text, floor, start, from) {
                (floor, from) = (found.cut_to, found.cut_to);
                return Some(found);
            }
        }
    })
}

/// A counter, and its byte offsets in a name.
struct Counter<'a> {
    key: &'a str,
    cut_from: usize,
    value_from: usize,
    value_to: usize,
    cut_to: usize,
}

fn end_of_digits(text: &str, start: usize) -> usize {
    start + text[start..].bytes().take_while(u8::is_ascii_digit).count()
}

/// The counter that the digits from `start` to `end` are part of. Nothing before `floor` is looked at.
fn counter(text: &str, floor: usize, start: usize, end: usize) -> Option<Counter<'_>> {
    // No key is longer, and a name of nothing but numbers then takes no longer than another.
    let floor = text.ceil_char_boundary(floor.max(start.saturating_sub(48)));
    let (before, after) = (&text[floor..start], &text[end..]);
    let cut = |key, kept: &str, value_to, cut_to| {
        Some(Counter { key, cut_from: floor + kept.len(), value_from: start, value_to, cut_to })
    };

    // `, op_id = 7`, as PyTorch's `emit_nvtx` adds, and its list of the ids of an operator's inputs.
    if let Some((kept, key)) = before.rsplit_once(',') {
        let (key, value) = key.split_once('=').map_or(("", ""), |(key, value)| (key.trim(), value.trim_start()));
        let value_from = start - value.len();
        if key == "input_op_ids" && value.starts_with('[') {
            let value_to = after.find(']').map_or(text.len(), |found| end + found + 1);
            return cut(key, kept, value_to, value_to).map(|counter| Counter { value_from, ..counter });
        }
        let is_key = !key.is_empty() && key.chars().all(|it| it.is_alphanumeric() || matches!(it, '_' | ' '));
        if is_key && matches!(value, "" | "-") && (after.is_empty() || after.starts_with(',')) {
            return cut(key, kept, end, end).map(|counter| Counter { value_from, ..counter });
        }
    }

    // Not the start of `3d` or `1.5`.
    let has_digits_after =
        |mark| after.strip_prefix(mark).is_some_and(|it| it.starts_with(|it: char| it.is_ascii_digit()));
    if after.starts_with(char::is_alphabetic) || has_digits_after('.') {
        return None;
    }
    if let Some(kept) = before.strip_suffix('#') {
        return cut("number", kept.trim_end(), end, end);
    }
    let end = if has_digits_after('/') { end_of_digits(text, end + 1) } else { end };
    let brackets =
        [('[', ']'), ('(', ')')].into_iter().find(|it| before.ends_with(it.0) && text[end..].starts_with(it.1));
    let brackets = usize::from(brackets.is_some());
    let kept = before[..before.len() - brackets].trim_end_matches([' ', '_', '-', ':', '=']);
    let key = COUNTED.into_iter().find(|word| ends_with_word(kept, word))?;
    cut(key, kept, end, end + brackets)
}

/// `train_step` and `TrainStep` end with the word `step`, and `footstep` does not.
fn ends_with_word(text: &str, word: &str) -> bool {
    let Some((rest, last)) = text.len().checked_sub(word.len()).and_then(|at| text.split_at_checked(at)) else {
        return false;
    };
    let is_hump = last.starts_with(char::is_uppercase) && rest.ends_with(char::is_lowercase);
    last.eq_ignore_ascii_case(word) && (is_hump || !rest.ends_with(char::is_alphabetic))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn counters_become_arguments() {
        let cases: [(_, _, &[_]); _] = [
            ("aten::to, seq = 9, op_id = 7", "aten::to", &[("seq", "9"), ("op_id", "7")]),
            ("MulBackward0, stashed seq = -1", "MulBackward0", &[("stashed seq", "-1")]),
            ("FSDP::pre_forward (blocks.3), op_id = 7", "FSDP::pre_forward (blocks.3)", &[("op_id", "7")]),
            (
                "aten::mm, op_id = 7, sizes = [[2, 3]], input_op_ids = [(5,0), (6,0)]",
                "aten::mm, sizes = [[2, 3]]",
                &[("op_id", "7"), ("input_op_ids", "[(5,0), (6,0)]")],
            ),
            ("ProfilerStep#3", "ProfilerStep", &[("number", "3")]),
            ("#3 load", "load", &[("number", "3")]),
            ("step 10", "step", &[("step", "10")]),
            ("iteration5", "iteration", &[("iteration", "5")]),
            ("train_step_12", "train_step", &[("step", "12")]),
            ("TrainStep[4]", "TrainStep", &[("step", "4")]),
            ("Epoch 1/20, batch: 7 (größe)", "Epoch, batch (größe)", &[("epoch", "1/20"), ("batch", "7")]),
            ("step=3: forward", "step: forward", &[("step", "3")]),
        ];
        for (text, name, counters) in cases {
            assert_eq!(RangeName::new(text), RangeName { name: name.into(), counters: counters.into() });
        }
    }

    #[test]
    fn numbers_that_say_which_stay() {
        let names = ["layer 3", "conv1", "phase 2", "external id 1", "step 1.5", "batch 2d", "footstep 3", "7", "#7"];
        for name in names.into_iter().chain(["Optimizer.step#SGD.step", "## backward ##", " padded", ""]) {
            assert_eq!(RangeName::new(name), RangeName { name: name.into(), counters: Vec::new() });
        }
    }

    #[test]
    fn a_range_is_named_with_or_without_its_counter() {
        let found = |wanted: &str, name: &str| match_range_name(wanted, name.as_bytes());
        for name in ["step 10", "step#3", "step_7", "step7", "step-1", "step, op_id = 7"] {
            assert_eq!(found("step", name), Some(NameMatch::Numbered), "{name}");
        }
        for name in ["stepper", "step two", "step 1 of 2", "my step", "step.", ""] {
            assert_eq!(found("step", name), None, "{name}");
        }
        assert_eq!([found("fwd", "fwd-1"), found("Epoch, batch", "Epoch 1, batch 7")], [Some(NameMatch::Numbered); 2]);
        assert_eq!((found("step 10", "step 10"), found("step 10", "step 100")), (Some(NameMatch::Exact), None));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_name_keeps_some_of_its_characters(
            parts in prop::collection::vec(prop::sample::select(
                &["step", "7", "#", ", ", " = ", "-", "[", "]", "é", "/", "input_op_ids", "語語語語語語語", " "][..]
            ), 1..24)
        ) {
            let text = parts.concat();
            let (name, mut rest) = (RangeName::new(&text).name, text.chars());
            prop_assert!(match_range_name(&name, text.as_bytes()).is_some());
            prop_assert!(name.chars().all(|kept| rest.any(|it| it == kept)));
        }
    }
}
