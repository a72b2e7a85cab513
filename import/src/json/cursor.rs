//! JSON values in a buffer that may end anywhere.
//!
//! It also takes what torch.profiler writes by mistake: a bare quote, backslash or control character in a string,
//! `nan` and `inf`, a decimal comma, a key with no value, and a comma too many.

use cuflow_format::Number;

use super::decimal;
use super::value::{Bytes, Member, Value, number};

const MAX_DEPTH: usize = 256;
const MAX_STRING_BYTES: usize = 16 << 20;
/// The largest event, or top-level value other than the events.
pub const MAX_VALUE_BYTES: usize = 24 << 20;
pub const MAX_MEMBERS: usize = 1 << 16;
pub const MAX_EVENT_ARRAYS: usize = 16;
/// The most that a file may hold in top-level values, white space and unreadable text. Each byte of events raises the
/// limit by one byte.
pub const MAX_OTHER_BYTES: u64 = 128 << 20;
/// Items of the event array that are not events, beyond one for each event.
pub const MAX_OTHER_ITEMS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("arrays and objects are nested more than {MAX_DEPTH} deep")]
    Depth,
    #[error("a string is longer than {} MiB", MAX_STRING_BYTES >> 20)]
    String,
    #[error("an event or top-level value is longer than {} MiB", MAX_VALUE_BYTES >> 20)]
    Value,
    #[error("an event has more than {MAX_MEMBERS} arguments")]
    Members,
    #[error("an event, or the top level, has more than {MAX_MEMBERS} keys")]
    Keys,
    #[error("the key \"traceEvents\" comes more than {MAX_EVENT_ARRAYS} times")]
    EventArrays,
    #[error("white space and other text outweigh the events by more than {} MiB", MAX_OTHER_BYTES >> 20)]
    OtherBytes,
    #[error("items that are not events outnumber the events by more than {MAX_OTHER_ITEMS}")]
    OtherItems,
}

/// Why a value was not parsed. The cursor is left at the trouble.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A result that holds a smaller error is moved in pieces, and reading it whole then stalls the processor.
#[repr(align(8))]
pub enum Stop {
    /// The buffer ends before the value does.
    End,
    Expected(Expected),
    Limit(Limit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    Value,
    Key,
    Colon,
    Comma,
}

impl Expected {
    pub fn words(self) -> &'static str {
        match self {
            Self::Value => "a value",
            Self::Key => "a key in quotes",
            Self::Colon => "a colon",
            Self::Comma => "a comma or a closing bracket",
        }
    }
}

pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], at: usize) -> Self {
        Self { bytes, at, depth: 0 }
    }

    /// At the value of one of an event's arguments.
    pub fn in_arguments(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, depth: 2 }
    }

    /// Moves to the next byte that is not white space, and returns it.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<u8, Stop> {
        let mut at = self.at;
        let next = loop {
            match self.bytes.get(at) {
                Some(&byte) if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\t' | b'\r') => break Ok(byte),
                Some(_) => at += 1,
                None => break Err(Stop::End),
            }
        };
        self.at = at;
        next
    }

    /// Moves past the next value if it is a plain whole number, as most are.
    #[inline(always)]
    pub fn natural(&mut self) -> Option<i64> {
        let rest = &self.bytes[self.at..];
        let (value, digits) = decimal::digits(rest);
        (digits > 0 && ends_word(*rest.get(digits)?)).then(|| {
            self.at += digits;
            value
        })
    }

    /// Microseconds, as nanoseconds; `None` for a value that is not a number.
    #[inline(always)]
    pub fn time(&mut self) -> Result<Option<i64>, Stop> {
        let first = self.peek()?;
        if let Some((time, length)) = decimal::plain_nanoseconds(&self.bytes[self.at..])
            && self.bytes.get(self.at + length).is_some_and(|&byte| ends_word(byte))
        {
            self.at += length;
            return Ok(Some(time));
        }
        Ok(match first {
            b'"' | b'[' | b'{' => decimal::nanoseconds(&self.value()?.into_text()),
            _ => decimal::nanoseconds(self.word()?),
        })
    }

    /// After a member's whole number that began at `start`: moves past a decimal comma and its digits, and returns the
    /// number with a point. No key can start with a digit.
    #[inline(always)]
    pub fn decimal_comma(&mut self, start: usize) -> Option<Vec<u8>> {
        let [b',', fraction @ ..] = &self.bytes[self.at..] else { return None };
        let whole = fraction.first().filter(|byte| byte.is_ascii_digit()).and(self.bytes.get(start..self.at))?;
        let whole = Some(whole.trim_ascii()).filter(|whole| matches!(number(whole), Some(Number::Int(_))))?;
        let length = fraction.iter().position(|&byte| ends_word(byte))?;
        self.at += 1 + length;
        Some([whole, &fraction[..length]].join(&b'.'))
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8, otherwise: Expected) -> Result<(), Stop> {
        if self.peek()? != byte {
            return Err(Stop::Expected(otherwise));
        }
        self.at += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn value(&mut self) -> Result<Value<'a>, Stop> {
        self.peek()?;
        match self.natural() {
            Some(natural) => Ok(Value::Number(Number::Int(natural))),
            None => self.other_value(),
        }
    }

    fn other_value(&mut self) -> Result<Value<'a>, Stop> {
        Ok(match self.peek()? {
            b'"' => Value::Text(self.string()?),
            b'[' | b'{' => {
                let start = self.at;
                self.skip()?;
                Value::Nested(self.bytes[start..self.at].into())
            }
            _ => match self.word()? {
                b"null" | b"" => Value::Null,
                b"true" => Value::Bool(true),
                b"false" => Value::Bool(false),
                word => Value::Number(number(word).ok_or_else(|| {
                    self.at -= word.len();
                    Stop::Expected(Expected::Value)
                })?),
            },
        })
    }

    pub fn skip(&mut self) -> Result<(), Stop> {
        match self.peek()? {
            b'[' => self.array(Self::skip),
            b'{' => self.object(|cursor, _| cursor.skip()),
            _ => self.value().map(drop),
        }
    }

    /// A number or literal, unchecked; empty where a value was left out.
    #[inline]
    pub fn word(&mut self) -> Result<&'a [u8], Stop> {
        let rest = &self.bytes[self.at..];
        let length = rest.iter().position(|&byte| ends_word(byte)).ok_or(Stop::End)?;
        if length == 0 && !matches!(rest[0], b',' | b'}') {
            return Err(Stop::Expected(Expected::Value));
        }
        self.at += length;
        Ok(&rest[..length])
    }

    /// The cursor is at the opening quote.
    #[inline(always)]
    pub fn string(&mut self) -> Result<Bytes<'a>, Stop> {
        let rest = &self.bytes[self.at + 1..];
        // Nearly every string is short, plain and followed at once by punctuation.
        let (length, escaped) = match find_quote_or_backslash(rest).map(|length| (length, &rest[length..])) {
            Some((length @ ..=MAX_STRING_BYTES, [b'"', b',' | b':' | b'}' | b']', ..])) => (length, false),
            _ => Self::measure_string(rest)?,
        };
        self.at += length + 2;
        Ok(if escaped { super::strings::unescape(&rest[..length]).into() } else { rest[..length].into() })
    }

    /// Its length, and whether it has an escape. A quote ends it only if what follows could follow a string.
    #[cold]
    fn measure_string(rest: &[u8]) -> Result<(usize, bool), Stop> {
        let (mut length, mut escaped) = (0, false);
        loop {
            let found = rest.get(length..).and_then(find_quote_or_backslash);
            length = found.map_or(rest.len(), |found| length + found);
            if length > MAX_STRING_BYTES {
                return Err(Stop::Limit(Limit::String));
            }
            if *rest.get(length).ok_or(Stop::End)? == b'\\' {
                (length, escaped) = (length + 2, true);
            } else if matches!(Cursor::new(rest, length + 1).peek()?, b',' | b':' | b'}' | b']') {
                return Ok((length, escaped));
            } else {
                length += 1;
            }
        }
    }

    /// A key and its colon.
    #[inline(always)]
    pub fn key(&mut self) -> Result<Bytes<'a>, Stop> {
        if self.peek()? != b'"' {
            return Err(Stop::Expected(Expected::Key));
        }
        let key = self.string()?;
        self.expect(b':', Expected::Colon)?;
        Ok(key)
    }

    /// `member` gets each key, and must move past its value.
    #[inline(always)]
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, Bytes<'a>) -> Result<(), Stop>) -> Result<(), Stop> {
        self.sequence(b'{', b'}', |cursor| {
            let key = cursor.key()?;
            member(cursor, key)
        })
    }

    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result<(), Stop>) -> Result<(), Stop> {
        self.sequence(b'[', b']', item)
    }

    /// Appends an object's members.
    pub fn members(&mut self, members: &mut Vec<Member<'a>>) -> Result<(), Stop> {
        let full = members.len() + MAX_MEMBERS;
        self.object(|cursor, key| {
            if members.len() == full {
                return Err(Stop::Limit(Limit::Members));
            }
            let start = cursor.at;
            let value = cursor.value()?;
            let fraction = cursor.decimal_comma(start).and_then(|text| number(&text));
            members.push(Member { key, value: fraction.map_or(value, Value::Number) });
            Ok(())
        })
    }

    #[inline(always)]
    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.expect(open, Expected::Value)?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Stop::Limit(Limit::Depth));
        }
        let mut separated = true;
        loop {
            match self.peek()? {
                b',' => (self.at, separated) = (self.at + 1, true),
                byte if byte == close => break,
                _ if separated => {
                    item(self)?;
                    separated = false;
                }
                _ => return Err(Stop::Expected(Expected::Comma)),
            }
        }
        self.at += 1;
        self.depth -= 1;
        Ok(())
    }
}

#[inline(always)]
fn ends_word(byte: u8) -> bool {
    byte == b',' || !(byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+'))
}

#[inline(always)]
pub fn find_quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 0xFF;
    // Eight bytes at a time beats a call to memchr, until the string proves long.
    let mut searched = 0;
    for word in bytes.as_chunks().0.iter().take(4) {
        let word = u64::from_le_bytes(*word);
        let zero_bytes = |word: u64| word.wrapping_sub(ONES) & !word & (ONES << 7);
        let found = zero_bytes(word ^ (ONES * u64::from(b'"'))) | zero_bytes(word ^ (ONES * u64::from(b'\\')));
        if found != 0 {
            return Some(searched + found.trailing_zeros() as usize / 8);
        }
        searched += 8;
    }
    memchr::memchr2(b'"', b'\\', &bytes[searched..]).map(|found| searched + found)
}
