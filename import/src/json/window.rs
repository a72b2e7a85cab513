//! The part of the text that is in memory.

use std::fs::File;
use std::io::{self, Read, Seek};

use super::cursor::{Cursor, Limit, MAX_OTHER_BYTES, MAX_VALUE_BYTES, Stop};
use super::pieces::PIECE_BYTES;
use crate::error::Position;
use crate::{Cause, Progress, detect, packing};

/// Enough pieces for the threads to share evenly, and few enough to stay in the processor's cache.
const PIECES_PER_THREAD: usize = 16;
const MAX_PIECES: usize = 256;
/// Room before a block for what is left of the one before, which saves copying the block.
const HEADROOM: usize = 16 << 10;

fn block_bytes() -> usize {
    (rayon::current_num_threads() * PIECES_PER_THREAD).min(MAX_PIECES) * PIECE_BYTES
}

fn lines_in(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

struct Source<'a> {
    content: packing::Reader<&'a File>,
    /// The name of its compression.
    packing: Option<&'static str>,
    /// Headroom, then what is read and not yet in the window.
    block: Vec<u8>,
    ended: bool,
    /// The compressed stream lacks its end.
    cut: bool,
}

impl Source<'_> {
    fn read(&mut self, length: usize) -> Result<(), Cause> {
        self.block.resize(HEADROOM, 0);
        if self.ended {
            return Ok(());
        }
        self.block.reserve(length);
        match self.content.by_ref().take(length as u64).read_to_end(&mut self.block) {
            Ok(read) => self.ended = read < length,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => (self.ended, self.cut) = (true, true),
            Err(error) => return Err(Cause::reading(self.packing, error)),
        }
        Ok(())
    }
}

/// Bytes, and what came before them.
pub struct Text {
    bytes: Vec<u8>,
    /// How many of the bytes have been consumed.
    used: usize,
    /// The position of the first byte that has not been consumed.
    origin: Position,
}

impl Text {
    pub fn rest(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    /// The position of an offset in [`Text::rest`].
    pub fn position(&self, at: usize) -> Position {
        let before = &self.rest()[..at];
        Position { line: self.origin.line + lines_in(before), byte: self.origin.byte + before.len() as u64 }
    }

    fn advance(&mut self, length: usize) {
        self.origin = self.position(length);
        self.used += length;
    }

    /// The same, given the position of its end. That is quicker where little is left.
    fn advance_towards(&mut self, length: usize, end: Position) {
        self.used += length;
        let left = self.rest();
        self.origin = Position { line: end.line - lines_in(left), byte: end.byte - left.len() as u64 };
    }

    /// Takes in a block, and leaves a spare buffer in its place.
    fn append(&mut self, block: &mut Vec<u8>) {
        if let Some(start) = HEADROOM.checked_sub(self.rest().len()) {
            block[start..HEADROOM].copy_from_slice(self.rest());
            std::mem::swap(&mut self.bytes, block);
            self.used = start;
        } else {
            self.bytes.drain(..std::mem::take(&mut self.used));
            self.bytes.extend_from_slice(&block[HEADROOM..]);
        }
    }
}

pub struct Window<'a> {
    pub text: Text,
    /// How much of what has been used was events.
    pub event_bytes: u64,
    source: Source<'a>,
    file: &'a File,
    length: u64,
    progress: Progress<'a>,
}

impl<'a> Window<'a> {
    pub fn new(file: &'a File, progress: Progress<'a>) -> Result<Self, Cause> {
        let length = file.metadata().map_err(Cause::Read)?.len();
        let (content, packing) = packing::content(file).map_err(Cause::Read)?;
        // A buffer that grew would be copied to fresh pages.
        let [block, bytes] = [(); 2].map(|()| Vec::with_capacity(HEADROOM + block_bytes()));
        let source = Source { content, packing, block, ended: false, cut: false };
        let text = Text { bytes, used: 0, origin: Position { line: 1, byte: 0 } };
        let mut window = Self { text, event_bytes: 0, source, file, length, progress };
        window.extend()?;
        if window.text.rest().starts_with(detect::BYTE_ORDER_MARK) {
            window.advance(detect::BYTE_ORDER_MARK.len());
        }
        Ok(window)
    }

    /// The window reaches the end of the input.
    pub fn is_last(&self) -> bool {
        self.source.ended
    }

    pub fn is_cut(&self) -> bool {
        self.source.cut
    }

    pub fn advance(&mut self, length: usize) {
        self.text.advance(length);
    }

    fn extend(&mut self) -> Result<(), Cause> {
        self.read_during(|_| Ok((0, ())))
    }

    /// Reads on while `work` has the text. It returns how much of that it used, and its own result.
    pub fn read_during<T: Send>(
        &mut self,
        work: impl FnOnce(&Text) -> Result<(usize, T), Cause> + Send,
    ) -> Result<T, Cause> {
        let position = self.text.origin;
        if position.byte > MAX_OTHER_BYTES + 2 * self.event_bytes {
            return Err(Cause::Limit { position, limit: Limit::OtherBytes });
        }
        let Self { text, source, .. } = self;
        // Nothing is parsed during the first read, so blocks start small.
        let length = block_bytes().min(4 * PIECE_BYTES + position.byte as usize + text.rest().len());
        // Growing by half keeps a long value from being parsed anew after each block.
        let length = length.max(text.rest().len() / 2);
        // Whatever starts in so much text also ends in it, or is over a limit.
        let length = if text.rest().len() > 2 * MAX_VALUE_BYTES { 0 } else { length };
        let (worked, (read, end)) =
            rayon::join(|| work(text), || (source.read(length), text.position(text.rest().len())));
        let (used, result) = read.and(worked)?;

        text.advance_towards(used, end);
        text.append(&mut source.block);
        let done = self.file.stream_position().map_err(Cause::Read)?.min(self.length);
        if text.origin.byte > packing::most_unpacked(done) {
            return Err(Cause::TooMuch(packing::TOO_PACKED));
        }
        (self.progress)(done, self.length);
        Ok(result)
    }

    /// Moves to the next byte that is not white space, and returns it unless the input ends first.
    pub fn peek(&mut self) -> Result<Option<u8>, Cause> {
        loop {
            let mut cursor = Cursor::new(self.text.rest(), 0);
            let (next, skipped) = (cursor.peek().ok(), cursor.at);
            self.advance(skipped);
            if next.is_some() || self.is_last() {
                return Ok(next);
            }
            self.extend()?;
        }
    }

    /// Parses one thing and moves past it, unless the input ends first.
    pub fn parse<T>(&mut self, parse: impl Fn(&mut Cursor) -> Result<T, Stop>) -> Result<Option<T>, Cause> {
        loop {
            let mut cursor = Cursor::new(self.text.rest(), 0);
            let (parsed, at) = (parse(&mut cursor), cursor.at);
            let reached = if matches!(parsed, Err(Stop::End)) { self.text.rest().len() } else { at };
            match parsed {
                Err(Stop::Limit(limit)) => return Err(Cause::Limit { position: self.text.position(at), limit }),
                _ if reached > MAX_VALUE_BYTES => {
                    return Err(Cause::Limit { position: self.text.position(0), limit: Limit::Value });
                }
                Ok(value) => {
                    self.advance(at);
                    return Ok(Some(value));
                }
                Err(Stop::End) if self.is_last() => return Ok(None),
                Err(Stop::End) => self.extend()?,
                Err(Stop::Expected(expected)) => {
                    return Err(Cause::Syntax { position: self.text.position(at), expected: expected.words() });
                }
            }
        }
    }
}
