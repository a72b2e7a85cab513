//! One object of the event array.

use cuflow_format::Number;

use super::cursor::{Cursor, Limit, MAX_MEMBERS, Stop};
use super::value::{Bytes, Member, Value};

/// A pid, tid or id. Text that spells a number is that number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Id<'a> {
    Number(i64),
    Text(Bytes<'a>),
}

impl Default for Id<'_> {
    fn default() -> Self {
        Self::Number(0)
    }
}

impl<'a> Id<'a> {
    #[inline(always)]
    fn parse(cursor: &mut Cursor<'a>) -> Result<Self, Stop> {
        cursor.peek()?;
        match cursor.natural() {
            Some(number) => Ok(Self::Number(number)),
            None => cursor.value().map(Self::from_value),
        }
    }

    fn from_value(value: Value<'a>) -> Self {
        match (value.integer(), value) {
            (Some(number), _) => Self::Number(number),
            (None, Value::Number(Number::Uint(uint))) => Self::Number(uint as i64),
            (None, value) => Self::Text(value.into_text()),
        }
    }

    pub fn owned(&self) -> Id<'static> {
        match self {
            Self::Number(number) => Id::Number(*number),
            Self::Text(text) => Id::Text(text.to_vec().into()),
        }
    }

    pub fn number(&self) -> Option<i64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(_) => None,
        }
    }

    pub fn text(&self) -> Bytes<'_> {
        match self {
            Self::Number(number) => number.to_string().into_bytes().into(),
            Self::Text(text) => text[..].into(),
        }
    }
}

/// Its arguments are kept beside it. Times are nanoseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event<'a> {
    /// `ph`, or zero.
    pub phase: u8,
    pub name: Bytes<'a>,
    pub category: Bytes<'a>,
    pub pid: Id<'a>,
    pub tid: Id<'a>,
    pub start: Option<i64>,
    pub duration: Option<i64>,
    /// `id`, `id2` or `bind_id`.
    pub id: Option<Id<'a>>,
    /// The id means nothing outside its process.
    pub local_id: bool,
    /// `bp` says that a flow ends in the enclosing slice.
    pub binds_to_enclosing: bool,
    pub flow_in: bool,
    pub flow_out: bool,
}

impl<'a> Event<'a> {
    /// Appends its arguments to `args`.
    pub fn parse(cursor: &mut Cursor<'a>, args: &mut Vec<Member<'a>>) -> Result<Self, Stop> {
        let mut event = Self::default();
        let (first_arg, mut keys) = (args.len(), 0);
        cursor.object(|cursor, key| {
            keys += 1;
            if keys > MAX_MEMBERS {
                return Err(Stop::Limit(Limit::Keys));
            }
            match &*key {
                b"ph" => event.phase = if let [phase] = *text(cursor)? { phase } else { b'?' },
                b"name" => event.name = text(cursor)?,
                b"cat" => event.category = text(cursor)?,
                b"pid" => event.pid = Id::parse(cursor)?,
                b"tid" => event.tid = Id::parse(cursor)?,
                b"ts" => event.start = time(cursor)?,
                b"dur" => event.duration = time(cursor)?,
                b"args" if cursor.peek()? == b'{' => {
                    args.truncate(first_arg);
                    cursor.members(args)?;
                }
                b"args" => {
                    args.truncate(first_arg);
                    args.extend(Some(Member { key, value: cursor.value()? }).filter(|arg| arg.value != Value::Null));
                }
                b"id" | b"bind_id" => event.id = Some(Id::parse(cursor)?),
                b"id2" if cursor.peek()? == b'{' => cursor.object(|cursor, scope| {
                    (event.id, event.local_id) = (Some(Id::parse(cursor)?), *scope == *b"local");
                    Ok(())
                })?,
                b"bp" => event.binds_to_enclosing = *text(cursor)? == *b"e",
                b"flow_in" => event.flow_in = cursor.value()? == Value::Bool(true),
                b"flow_out" => event.flow_out = cursor.value()? == Value::Bool(true),
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        Ok(event)
    }

    pub fn owned(&self) -> Event<'static> {
        Event {
            name: self.name.to_vec().into(),
            category: self.category.to_vec().into(),
            pid: self.pid.owned(),
            tid: self.tid.owned(),
            id: self.id.as_ref().map(Id::owned),
            ..*self
        }
    }
}

#[inline(always)]
fn text<'a>(cursor: &mut Cursor<'a>) -> Result<Bytes<'a>, Stop> {
    if cursor.peek()? == b'"' { cursor.string() } else { cursor.value().map(Value::into_text) }
}

#[inline(always)]
fn time(cursor: &mut Cursor) -> Result<Option<i64>, Stop> {
    let (start, time) = (cursor.at, cursor.time()?);
    Ok(cursor
        .decimal_comma(start)
        .map_or(time, |text| super::decimal::nanoseconds(&text))
        .filter(|&time| crate::common::is_plausible(time)))
}
