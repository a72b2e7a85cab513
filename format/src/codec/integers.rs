//! A column of 64-bit integers, as values or differences, one by one or in runs.

use super::planes;
use super::varint::{self, unzigzag, zigzag};
use crate::Fault;

pub const DELTA: u8 = 1;
const RUNS: u8 = 2;

/// To choose an encoding, this many neighbouring values are looked at in each of `SAMPLE_BLOCKS` blocks.
const SAMPLE: usize = 32;
const SAMPLE_BLOCKS: usize = 8;

/// Appends `values` in the encoding that promises to be smallest, and returns it. Overwrites `values`.
pub fn encode(values: &mut [u64], out: &mut Vec<u8>) -> u8 {
    let encoding = choose(values);
    if encoding & DELTA != 0 {
        let mut previous = 0;
        for value in values.iter_mut() {
            (*value, previous) = (zigzag(value.wrapping_sub(previous)), *value);
        }
    }
    if encoding & RUNS != 0 {
        for run in values.chunk_by(u64::eq) {
            varint::put(out, run[0]);
            varint::put(out, run.len() as u64);
        }
    } else {
        values.iter().for_each(|&value| varint::put(out, value));
    }
    encoding
}

/// Samples rather than measures, because this runs inside the traced process.
fn choose(values: &[u64]) -> u8 {
    let mut sizes = [0; 4];
    for block in values.chunks((values.len() / SAMPLE_BLOCKS).max(SAMPLE)) {
        let mut previous_step = None;
        for pair in block.windows(2).take(SAMPLE) {
            let step = zigzag(pair[1].wrapping_sub(pair[0]));
            sizes[0] += varint::size(pair[1]);
            sizes[usize::from(DELTA)] += varint::size(step);
            if step != 0 {
                sizes[usize::from(RUNS)] += varint::size(pair[1]) + 1;
            }
            if previous_step.replace(step) != Some(step) {
                sizes[usize::from(DELTA | RUNS)] += varint::size(step) + 1;
            }
        }
    }
    (0..4).min_by_key(|&encoding| sizes[usize::from(encoding)]).unwrap_or(0)
}

/// The value of a column that is a single run.
pub fn only_value(encoding: u8, mut bytes: &[u8], count: usize) -> Option<u64> {
    let (value, run) = (varint::take(&mut bytes).ok()?, varint::take(&mut bytes).ok()?);
    (encoding == RUNS && run == count as u64 && bytes.is_empty()).then_some(value)
}

/// Replaces `values` with the `count` integers in `bytes`. The caller has bounded `count`.
pub fn decode(encoding: u8, mut bytes: &[u8], count: usize, values: &mut Vec<u64>) -> Result<(), Fault> {
    match encoding {
        ..planes::OFFSETS => {}
        planes::OFFSETS | planes::DIFFERENCES => return planes::decode(encoding, bytes, count, values),
        _ => return Err(Fault::UnknownEncoding(encoding)),
    }
    values.clear();
    if encoding & RUNS != 0 {
        expand_runs(&mut bytes, count, values)?;
    } else if bytes.len() == count && bytes.is_ascii() {
        values.extend(std::mem::take(&mut bytes).iter().map(|&byte| u64::from(byte)));
    } else {
        values.resize(count, 0);
        for value in values.iter_mut() {
            *value = varint::take_of_any_length(&mut bytes)?;
        }
    }
    if !bytes.is_empty() {
        return Err(Fault::Malformed("a column is longer than its count"));
    }
    if encoding & DELTA != 0 {
        add_up(values);
    }
    Ok(())
}

fn expand_runs(bytes: &mut &[u8], count: usize, values: &mut Vec<u64>) -> Result<(), Fault> {
    /// This many are written whatever a run's length, which is mostly less and hard to predict.
    const SHORT_RUN: usize = 4;
    values.resize(count + SHORT_RUN, 0);
    let mut done = 0;
    while done < count {
        let (value, run) = (varint::take(bytes)?, varint::take(bytes)? as usize);
        if run > count - done {
            return Err(Fault::Malformed("a run is longer than its column"));
        }
        values[done..][..SHORT_RUN].fill(value);
        if run > SHORT_RUN {
            values[done..][..run].fill(value);
        }
        done += run;
    }
    values.truncate(count);
    Ok(())
}

/// Turns zigzag differences into values.
fn add_up(values: &mut [u64]) {
    let mut previous = 0u64;
    for value in values {
        previous = previous.wrapping_add(unzigzag(*value));
        *value = previous;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(values: &[u64]) -> (u8, usize) {
        let (mut bytes, mut back) = (Vec::new(), Vec::new());
        let encoding = encode(&mut values.to_vec(), &mut bytes);
        decode(encoding, &bytes, values.len(), &mut back).unwrap();
        assert_eq!(back, values);
        (encoding, bytes.len())
    }

    #[test]
    fn each_pattern_gets_its_encoding() {
        let column = |value: fn(u64) -> u64| (0..1000).map(value).collect::<Vec<_>>();
        assert_eq!(round_trip(&column(|i| i * 37 % 101)), (0, 1000));
        assert_eq!(round_trip(&column(|i| (1 << 40) + i * 20 + i * i % 7)), (DELTA, 1005));
        assert_eq!(round_trip(&column(|_| 7)), (RUNS, 3));
        assert_eq!(round_trip(&column(|i| i * 3)), (DELTA | RUNS, 5));
    }
}
