//! The top level: an object with `traceEvents`, or a bare array of events.

use std::fs::File;

use cuflow_format::NoteKind;

use super::cursor::{Limit, MAX_EVENT_ARRAYS, MAX_MEMBERS, MAX_OTHER_ITEMS, MAX_VALUE_BYTES};
use super::pieces::{self, Ending, Fault, Piece};
use super::value::Member;
use super::window::{Text, Window};
use crate::error::Position;
use crate::receiver::Receiver;
use crate::{Cause, Progress};

/// Notes what is cut off or malformed, and fails if that leaves nothing.
pub fn read(file: &File, receiver: &mut dyn Receiver, progress: Progress) -> Result<(), Cause> {
    let mut window = Window::new(file, progress)?;
    let mut document = Document {
        receiver,
        has_array: false,
        events: 0,
        event_bytes: 0,
        strays: 0,
        blanks: 0,
        faults: 0,
        first_fault: None,
    };
    let is_whole = match document.top_level(&mut window) {
        Err(fault @ Cause::Syntax { .. }) => {
            document.fault(|| fault);
            true
        }
        Err(Cause::Limit { position, limit: limit @ Limit::OtherBytes }) if document.strays > 0 => {
            return Err(over_limit(position, limit, document.events > 0));
        }
        is_whole => is_whole? && !window.is_cut(),
    };
    document.finish(is_whole)
}

/// JSON that has shown no sign of a trace so far may be anything, such as a vocabulary beside the traces.
fn over_limit(position: Position, limit: Limit, seems_a_trace: bool) -> Cause {
    let cause = Cause::Limit { position, limit };
    if seems_a_trace { cause } else { Cause::NotATrace(format!("it has no event before it is {cause}")) }
}

struct Document<'a> {
    receiver: &'a mut dyn Receiver,
    has_array: bool,
    events: u64,
    event_bytes: u64,
    /// Items of the array that are not events.
    strays: u64,
    blanks: u64,
    faults: u64,
    first_fault: Option<Cause>,
}

impl Document<'_> {
    /// This and the next two return false if the file is cut short.
    fn top_level(&mut self, window: &mut Window) -> Result<bool, Cause> {
        let is_whole = match window.peek()? {
            Some(b'[') => self.array(window)?,
            Some(b'{') => self.object(window)?,
            Some(_) => return Err(Cause::NotATrace("it is not a JSON object or array".into())),
            None => return Err(Cause::Empty),
        };
        if is_whole && window.peek()?.is_some() {
            return Err(Cause::Syntax { position: window.text.position(0), expected: "the end of the file" });
        }
        Ok(is_whole)
    }

    fn object(&mut self, window: &mut Window) -> Result<bool, Cause> {
        window.advance(1);
        let (mut is_event, mut keys, mut arrays) = (false, 0, 0);
        loop {
            match window.peek()? {
                None => return Ok(false),
                Some(b',') => {
                    window.advance(window.text.rest().iter().take_while(|byte| b", \n\t\r".contains(byte)).count())
                }
                Some(b'}') => break,
                Some(_) => {
                    let Some(key) = window.parse(|cursor| Ok(cursor.key()?.into_owned()))? else { return Ok(false) };
                    keys += 1;
                    if keys > MAX_MEMBERS {
                        return Err(over_limit(window.text.position(0), Limit::Keys, self.has_array));
                    }
                    is_event |= key == b"ph";
                    if key == b"traceEvents" && window.peek()? == Some(b'[') {
                        arrays += 1;
                        if arrays > MAX_EVENT_ARRAYS {
                            return Err(Cause::Limit { position: window.text.position(0), limit: Limit::EventArrays });
                        }
                        if !self.array(window)? {
                            return Ok(false);
                        }
                    } else if let Some(value) = window.parse(|cursor| Ok(cursor.value()?.into_owned()))? {
                        self.receiver.metadata(Member { key: key.into(), value });
                    } else {
                        return Ok(false);
                    }
                }
            }
        }
        window.advance(1);
        match (self.has_array, is_event) {
            (true, _) => Ok(true),
            (false, true) => Err(Cause::Unsupported(
                "events with no array around them; put `[` before the first and `]` after the last".into(),
            )),
            (false, false) if window.peek()? == Some(b'{') => Err(Cause::NotATrace(
                "it is JSON lines, with no \"traceEvents\" array; from Nsight Systems, export with `--type sqlite`"
                    .into(),
            )),
            (false, false) => Err(Cause::NotATrace("the JSON has no \"traceEvents\" array".into())),
        }
    }

    fn array(&mut self, window: &mut Window) -> Result<bool, Cause> {
        self.has_array = true;
        window.advance(1);
        let mut spares = Vec::new();
        loop {
            let is_last = window.is_last();
            let ending = window.read_during(|text| self.items(text, is_last, &mut spares))?;
            window.event_bytes = self.event_bytes;
            match ending {
                Ending::Closed => return Ok(true),
                _ if is_last => return Ok(false),
                _ => {}
            }
        }
    }

    /// Returns how much of the text it used, and why it stopped.
    fn items(
        &mut self,
        text: &Text,
        is_last: bool,
        spares: &mut Vec<Piece<'static>>,
    ) -> Result<(usize, Ending), Cause> {
        let syntax = |Fault { at, expected }| Cause::Syntax { position: text.position(at), expected: expected.words() };
        let (mut used, mut ending) = (0, Ending::Starved);
        pieces::parse(text.rest(), spares, |piece| {
            for (event, args) in piece.events() {
                self.events += 1;
                self.receiver.event(event, args)?;
            }
            self.event_bytes += piece.event_bytes;
            self.strays += piece.strays;
            self.blanks += piece.blanks;
            piece.faults.iter().for_each(|&fault| self.fault(|| syntax(fault)));
            (used, ending) = (piece.end, piece.ending);
            Ok::<_, Cause>(())
        })?;
        if self.strays + self.faults > self.events + MAX_OTHER_ITEMS {
            return Err(over_limit(text.position(used), Limit::OtherItems, self.events + self.faults > 0));
        }
        let is_too_long = text.rest().len() - used > MAX_VALUE_BYTES;
        match ending {
            Ending::Refused(limit) => Err(Cause::Limit { position: text.position(used), limit }),
            Ending::Starved if is_too_long => Err(Cause::Limit { position: text.position(used), limit: Limit::Value }),
            Ending::Stuck(fault) if is_last || is_too_long => Err(syntax(fault)),
            _ => Ok((used, ending)),
        }
    }

    fn fault(&mut self, describe: impl FnOnce() -> Cause) {
        self.faults += 1;
        self.first_fault.get_or_insert_with(describe);
    }

    fn finish(self, is_whole: bool) -> Result<(), Cause> {
        let spool = self.receiver.spool();
        match (self.first_fault, self.events) {
            (Some(fault), 0) => return Err(fault),
            (None, 0) if self.strays > self.blanks => {
                return Err(Cause::NotATrace("no item of its JSON array is an event with a \"ph\"".into()));
            }
            (None, 0) if !is_whole => return Err(Cause::CutBeforeEvents),
            (Some(fault), _) => {
                let text = match self.faults {
                    1 => format!("the file is damaged, and what could not be read is left out: {fault}"),
                    faults => {
                        format!("the file is damaged in {faults} places, which are left out; the first is {fault}")
                    }
                };
                spool.note(NoteKind::Incomplete, 0, &text);
            }
            (None, _) => {}
        }
        if !is_whole {
            let text = format!("the file is cut short; whole events before the cut: {}", self.events);
            spool.note(NoteKind::Incomplete, 0, &text);
        }
        spool.skip("items of the event array that have no \"ph\"", self.strays - self.blanks);
        Ok(())
    }
}
