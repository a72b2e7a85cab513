//! Takes the counters out of a range's name, so that `step 10` and `step 11` are one phase.
//!
//! Other numbers stay: `layer 3`, `conv1` and `blocks.10` say which part of the program it is.

use std::borrow::Cow;

use cuflow_format::RangeStyle;

use crate::{Page, Process, Row};

/// A number after one of these words counts.
#[rustfmt::skip]
const COUNTED: [&str; 16] = [
    "batch", "epoch", "frame", "iter", "iteration", "loop", "microbatch", "minibatch", "op_id", "req", "request",
    "round", "seq", "step", "timestep", "token",
];

/// A phase's name, and what was taken out of it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Folded<'a> {
    pub name: Cow<'a, str>,
    /// Keys and values.
    pub counters: Vec<(&'a str, &'a str)>,
}

impl<'a> Folded<'a> {
    /// Of a row that is a phase.
    pub fn of(process: &'a Process, page: &'a Page, row: Row) -> Option<Self> {
        let name = process.annotation(page, row)?;
        // An external id is an identity, whatever its name.
        let is_external = matches!(row, Row::Range(range) if range.style == RangeStyle::External);
        Some(if is_external { Self { name: name.into(), counters: Vec::new() } } else { Self::new(name) })
    }

    fn new(text: &'a str) -> Self {
        let (mut name, mut counters, mut kept_from, mut from) = (String::new(), Vec::new(), 0, 0);
        while let Some(start) = text[from..].find(|it: char| it.is_ascii_digit()).map(|found| from + found) {
            from = end_of_digits(text, start);
            if let Some(Counter { key, cut_from, value_from, value_to, cut_to }) = counter(text, kept_from, start, from)
            {
                name.push_str(&text[kept_from..cut_from]);
                counters.push((key, &text[value_from..value_to]));
                (kept_from, from) = (cut_to, cut_to);
            }
        }
        let name = match (name.is_empty(), &text[kept_from..]) {
            (true, "") => return Self { name: text.into(), counters: Vec::new() },
            (true, rest) => rest.trim_start_matches(if counters.is_empty() { &[][..] } else { &[' ', ':'] }).into(),
            (false, rest) => (name + rest).into(),
        };
        Self { name, counters }
    }
}

/// Places in a name.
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
            assert_eq!(Folded::new(text), Folded { name: name.into(), counters: counters.into() });
        }
    }

    #[test]
    fn numbers_that_say_which_stay() {
        let names = ["layer 3", "conv1", "phase 2", "external id 1", "step 1.5", "batch 2d", "footstep 3", "7", "#7"];
        for name in names.into_iter().chain(["Optimizer.step#SGD.step", "## backward ##", " padded", ""]) {
            assert_eq!(Folded::new(name), Folded { name: name.into(), counters: Vec::new() });
        }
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
            let (name, mut rest) = (Folded::new(&text).name, text.chars());
            prop_assert!(name.chars().all(|kept| rest.any(|it| it == kept)));
        }
    }
}
