//! Parses a stretch of the event array on many threads.
//!
//! Each piece starts at a guess: the next `}, {`. The guess is right if the piece before ends exactly there, and
//! otherwise the piece is parsed again from where that one did end. So the result is that of one pass from the left.

use std::sync::{Mutex, PoisonError};

use cuflow_pipeline::map_in_order;

use super::cursor::{Cursor, Expected, Limit, MAX_VALUE_BYTES, Stop};
use super::event::Event;
use super::plain;
use super::value::Member;

pub const PIECE_BYTES: usize = 64 << 10;

/// Where the text is not JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub at: usize,
    pub expected: Expected,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// At the next piece's start, or past it.
    #[default]
    Reached,
    /// At an event that the buffer does not hold whole.
    Starved,
    /// At a malformed event, with none after it in the buffer.
    Stuck(Fault),
    /// After the array's closing bracket.
    Closed,
    /// At an event that is over a limit.
    Refused(Limit),
}

#[derive(Default)]
pub struct Piece<'a> {
    /// Each with its count of arguments.
    events: Vec<(Event<'a>, usize)>,
    args: Vec<Member<'a>>,
    /// The length of the objects that have a phase.
    pub event_bytes: u64,
    /// Items of the array that are not events.
    pub strays: u64,
    /// The strays that are `{}`, which is no loss. JAX ends its events with one, and rocprof begins with one.
    pub blanks: u64,
    /// Malformed events that were passed over.
    pub faults: Vec<Fault>,
    pub end: usize,
    pub ending: Ending,
}

impl<'a> Piece<'a> {
    pub fn events(&self) -> impl Iterator<Item = (&Event<'a>, &[Member<'a>])> {
        let mut args = &self.args[..];
        self.events.iter().map(move |(event, count)| (event, args.split_off(..*count).unwrap_or_default()))
    }

    /// Keeps only its memory. Getting that anew for each piece costs a fifth of the time in page faults.
    fn into_spare(self) -> Piece<'static> {
        fn emptied<T, U>(items: Vec<T>) -> Vec<U> {
            items.into_iter().filter_map(|_| None).collect()
        }
        let args = if self.args.capacity() <= PIECE_BYTES { emptied(self.args) } else { Vec::new() };
        Piece { events: emptied(self.events), args, ..Piece::default() }
    }

    /// Parses the items that start in `start..until`.
    fn parse(bytes: &'a [u8], start: usize, until: usize, spare: Piece<'static>) -> Self {
        let mut piece = Self { end: start, ..spare };
        piece.ending = loop {
            let mut cursor = Cursor::new(bytes, piece.end);
            let next = cursor.peek();
            piece.end = cursor.at;
            let parsed = match next {
                Err(_) => break Ending::Starved,
                Ok(_) if piece.end >= until => break Ending::Reached,
                Ok(b']') => {
                    piece.end += 1;
                    break Ending::Closed;
                }
                Ok(b',') => {
                    piece.end += 1;
                    continue;
                }
                Ok(b'{') => match piece.plain_event(&bytes[piece.end..]) {
                    Some(length) => {
                        piece.end += length;
                        continue;
                    }
                    None => piece.event(&mut cursor),
                },
                Ok(_) => piece.stray(&mut cursor),
            };
            piece.end = match parsed {
                Ok(()) if cursor.at - piece.end > MAX_VALUE_BYTES => break Ending::Refused(Limit::Value),
                Ok(()) => cursor.at,
                Err(Stop::End) => break Ending::Starved,
                Err(Stop::Limit(limit)) => break Ending::Refused(limit),
                Err(Stop::Expected(expected)) => {
                    let fault = Fault { at: cursor.at, expected };
                    let Some(next) = next_event(bytes, cursor.at) else { break Ending::Stuck(fault) };
                    piece.faults.push(fault);
                    next
                }
            };
        };
        piece
    }

    /// Returns its length. None leaves all as it was.
    fn plain_event(&mut self, bytes: &'a [u8]) -> Option<usize> {
        let before = self.args.len();
        self.events.extend(std::iter::once_with(Default::default));
        let (event, args) = self.events.last_mut()?;
        let Some(length) = plain::event(bytes, event, &mut self.args).filter(|_| event.phase != 0) else {
            self.events.pop();
            self.args.truncate(before);
            return None;
        };
        *args = self.args.len() - before;
        self.event_bytes += length as u64;
        Some(length)
    }

    fn event(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Stop> {
        let (before, start) = (self.args.len(), cursor.at);
        let event = Event::parse(cursor, &mut self.args).inspect_err(|_| self.args.truncate(before))?;
        if event.phase == 0 {
            self.args.truncate(before);
            self.strays += 1;
            self.blanks += u64::from(cursor.at - start == 2);
            return Ok(());
        }
        self.event_bytes += (cursor.at - start) as u64;
        self.events.push((event, self.args.len() - before));
        Ok(())
    }

    /// Only a whole item between commas counts. Anything else is what is left of a broken event.
    fn stray(&mut self, cursor: &mut Cursor) -> Result<(), Stop> {
        let start = cursor.at;
        cursor.skip()?;
        if cursor.at == start || !matches!(cursor.peek()?, b',' | b']') {
            return Err(Stop::Expected(Expected::Comma));
        }
        self.strays += 1;
        Ok(())
    }
}

/// The opening brace of the first `}, {` at or after `from`.
fn likely_event(bytes: &[u8], from: usize) -> Option<usize> {
    memchr::memchr_iter(b'}', &bytes[from..]).find_map(|brace| {
        let mut cursor = Cursor::new(bytes, from + brace + 1);
        if cursor.peek() != Ok(b',') {
            return None;
        }
        cursor.at += 1;
        (cursor.peek() == Ok(b'{')).then_some(cursor.at)
    })
}

/// Where to go on after a fault: the next object that has a phase, unlike those among a broken event's arguments.
fn next_event(bytes: &[u8], mut from: usize) -> Option<usize> {
    loop {
        let start = likely_event(bytes, from)?;
        let mut cursor = Cursor::new(bytes, start);
        match Event::parse(&mut cursor, &mut Vec::new()) {
            Err(Stop::End) => return None,
            // One byte back, which is the closing brace if it had one.
            Ok(Event { phase: 0, .. }) | Err(Stop::Expected(_)) => from = cursor.at - 1,
            Ok(_) | Err(Stop::Limit(_)) => return Some(start),
        }
    }
}

/// `bytes` starts between two items. `take` gets the pieces in order, while later ones are parsed. Every piece but the last
/// has the ending `Reached`.
pub fn parse<'a, E: Send>(
    bytes: &'a [u8],
    spares: &mut Vec<Piece<'static>>,
    mut take: impl FnMut(&Piece<'a>) -> Result<(), E> + Send,
) -> Result<(), E> {
    let (mut bounds, mut start) = (Vec::new(), 0);
    while let Some(next) = likely_event(bytes, (start + PIECE_BYTES).min(bytes.len())) {
        bounds.push((std::mem::replace(&mut start, next), next));
    }
    bounds.push((start, usize::MAX));
    // Whoever parses the next piece empties a used one, since `take` is the stage that all wait for.
    let used = Mutex::new(std::mem::take(spares));
    let lock = || used.lock().unwrap_or_else(PoisonError::into_inner);
    let guess = |&(start, until): &_| {
        let spare: Piece<'a> = lock().pop().unwrap_or_default();
        (start, until, Piece::parse(bytes, start, until, spare.into_spare()))
    };
    let mut end = 0;
    // It stops with no error after the last piece.
    let stopped = map_in_order(&bounds, guess, |(start, until, guess)| {
        let piece = if start == end { guess } else { Piece::parse(bytes, end, until, guess.into_spare()) };
        take(&piece).map_err(Some)?;
        let is_last = piece.ending != Ending::Reached;
        end = piece.end;
        lock().push(piece);
        if is_last { Err(None) } else { Ok(()) }
    });
    spares.extend(lock().drain(..).map(Piece::into_spare));
    stopped.err().flatten().map_or(Ok(()), Err)
}
