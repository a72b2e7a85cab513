//! A short cut for events in plain, valid JSON with the usual keys, as nearly all are.
//!
//! It gives up on anything else, and [`Event::parse`] then starts again. So it has no errors to carry, and is twice as fast.

use super::cursor::{Cursor, find_quote_or_backslash};
use super::decimal;
use super::event::{Event, Id};
use super::value::{Member, Value};
use crate::common::is_plausible;

/// It sees no further, so it cannot pass any limit.
const MAX_BYTES: usize = 64 << 10;

/// `bytes` starts with the opening brace. Fills in `event` and appends to `args` even if it gives up. Returns its length.
pub fn event<'a>(bytes: &'a [u8], event: &mut Event<'a>, args: &mut Vec<Member<'a>>) -> Option<usize> {
    let (bytes, first_arg) = (&bytes[..bytes.len().min(MAX_BYTES)], args.len());
    let mut rest = Rest(bytes.get(1..)?);
    loop {
        rest.open_key()?;
        let word = u64::from_le_bytes(*rest.0.first_chunk()?);
        if rest.key(word, b"ph\":") {
            let [phase] = *rest.string()? else { return None };
            event.phase = phase;
        } else if rest.key(word, b"cat\":") {
            event.category = rest.string()?.into();
        } else if rest.key(word, b"name\":") {
            event.name = rest.string()?.into();
        } else if rest.key(word, b"pid\":") {
            event.pid = Id::Number(rest.natural()?);
        } else if rest.key(word, b"tid\":") {
            event.tid = Id::Number(rest.natural()?);
        } else if rest.key(word, b"ts\":") {
            event.start = Some(rest.time()?);
        } else if rest.key(word, b"dur\":") {
            event.duration = Some(rest.time()?);
        } else if rest.key(word, b"args\":") && args.len() == first_arg {
            rest.members(args)?;
        } else if rest.key(word, b"id\":") {
            event.id = Some(Id::Number(rest.natural()?));
        } else if rest.key(word, b"bp\":") {
            event.binds_to_enclosing = rest.string()? == b"e";
        } else {
            return None;
        }
        if rest.is_last()? {
            return Some(bytes.len() - rest.0.len());
        }
    }
}

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        self.0.strip_prefix(&[byte]).map(|rest| self.0 = rest).is_some()
    }

    /// Moves past a line's end, and spaces.
    #[inline(always)]
    fn indent(&mut self) -> Option<()> {
        self.eat(b'\n');
        loop {
            let others = u64::from_le_bytes(*self.0.first_chunk()?) ^ u64::from_le_bytes([b' '; 8]);
            self.0 = &self.0[others.trailing_zeros() as usize / 8..];
            if others != 0 {
                return Some(());
            }
        }
    }

    #[inline(always)]
    fn open_key(&mut self) -> Option<()> {
        match self.0 {
            [b' ', b'"', rest @ ..] | [b'"', rest @ ..] => self.0 = rest,
            _ => self.indent().filter(|()| self.eat(b'"'))?,
        }
        Some(())
    }

    /// `word` is the next eight bytes.
    #[inline(always)]
    fn key<const LENGTH: usize>(&mut self, word: u64, key: &[u8; LENGTH]) -> bool {
        let mut padded = [0; 8];
        padded[..LENGTH].copy_from_slice(key);
        let is_it = word & u64::MAX >> (64 - 8 * LENGTH) == u64::from_le_bytes(padded);
        if is_it {
            self.0 = &self.0[LENGTH..];
            self.eat(b' ');
        }
        is_it
    }

    /// After a member's value.
    #[inline(always)]
    fn is_last(&mut self) -> Option<bool> {
        if self.eat(b',') {
            return Some(false);
        }
        self.indent().filter(|()| self.eat(b'}')).map(|()| true)
    }

    /// Up to the closing quote.
    #[inline(always)]
    fn text(&mut self) -> Option<&'a [u8]> {
        let text;
        (text, self.0) = self.0.split_at(find_quote_or_backslash(self.0)?);
        self.eat(b'"').then_some(text)
    }

    #[inline(always)]
    fn string(&mut self) -> Option<&'a [u8]> {
        self.eat(b'"').then_some(())?;
        self.text()
    }

    #[inline(always)]
    fn natural(&mut self) -> Option<i64> {
        let (value, length @ 1..) = decimal::digits(self.0) else { return None };
        self.0 = self.0.get(length..)?;
        Some(value)
    }

    #[inline(always)]
    fn time(&mut self) -> Option<i64> {
        let (time, length) = decimal::plain_nanoseconds(self.0).filter(|&(time, _)| is_plausible(time))?;
        self.0 = self.0.get(length..)?;
        Some(time)
    }

    #[inline(always)]
    fn members(&mut self, members: &mut Vec<Member<'a>>) -> Option<()> {
        self.eat(b'{').then_some(())?;
        loop {
            self.open_key()?;
            let key = self.text().filter(|_| self.eat(b':'))?.into();
            self.eat(b' ');
            let mut after = Self(self.0);
            match after.natural().filter(|_| matches!(after.0, [b',' | b'\n' | b'}', ..])) {
                Some(natural) => {
                    // Unlike a push, this builds it in place.
                    members.extend(std::iter::once_with(|| Member { key, value: natural.into() }));
                    *self = after;
                }
                None => {
                    let (value, length) = other_value(self.0)?;
                    members.push(Member { key, value });
                    self.0 = &self.0[length..];
                }
            }
            if self.is_last()? {
                return Some(());
            }
        }
    }
}

#[inline(never)]
fn other_value(bytes: &[u8]) -> Option<(Value<'_>, usize)> {
    let mut cursor = Cursor::in_arguments(bytes);
    Some((cursor.value().ok()?, cursor.at))
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENTS: [&str; 3] = [
        "{\n    \"ph\": \"X\", \"cat\": \"kernel\", \"name\": \"add<2>\", \"pid\": 0, \"tid\": 7,\n    \"ts\": 1712195495.25, \
         \"dur\": 1,\n    \"args\": {\n            \"id\": 6,      \"share\": 0.2, \"grid\": [1, 8], \"kind\": \"a\", \"n\": 3\n    }\n  }",
        r#"{"ph":"f","id":13,"pid":2,"tid":3,"ts":4,"cat":"ac2g","name":"ac2g","bp":"e"}"#,
        r#"{"args": {"a": 1, "b": null}, "ph": "i", "ts": 999999999999999.999, "name": "a", "name": "b"}"#,
    ];

    /// Returns whether it took the short cut.
    fn agrees(text: &[u8]) -> bool {
        let bytes = [text, br#", {"ph": "X"}]"#].concat();
        let (mut quick, mut quick_args, mut args) = Default::default();
        let Some(length) = event(&bytes, &mut quick, &mut quick_args) else { return false };
        let mut cursor = Cursor::new(&bytes, 0);
        let slow = Event::parse(&mut cursor, &mut args);
        assert_eq!((Ok(quick), quick_args, length), (slow, args, cursor.at), "{}", text.escape_ascii());
        true
    }

    #[test]
    fn it_gives_what_the_parser_does_or_nothing() {
        for text in EVENTS.map(str::as_bytes) {
            assert!(agrees(text));
            for at in 1..text.len() {
                for other in
                    ["", ",", ",5", "\"", "\\", " ", "\n", "\r\n", "}", "{", ":", ".", "e3", "-", "99999999999999"]
                {
                    for removed in 0..=1 {
                        agrees(&[&text[..at], other.as_bytes(), &text[at + removed..]].concat());
                    }
                }
            }
        }
    }
}
