//! Turns the events of one process, of any kind and in any order, into chunks.

use std::any::Any;
use std::io;

use crate::{Builder, Chunk, Event, Interval, Note, NoteKind, Sink, SourceId, Symbol, SymbolName, Writer};

/// Past this, known names are forgotten and get new symbols, which keeps memory bounded.
const REMEMBERED_SYMBOL_BYTES: usize = 8 << 20;

pub struct Encoder {
    source: SourceId,
    /// By kind, so tables come out before the events that use them.
    builders: Vec<Option<Box<dyn AnyBuilder>>>,
    /// From another encoder of the same source.
    ready: Vec<Chunk>,
    symbols: foldhash::HashMap<Box<[u8]>, Symbol>,
    symbol_bytes: usize,
    last_symbol: u32,
}

trait AnyBuilder: Any + Send {
    fn take_chunks(&mut self, source: SourceId, partial: bool) -> Vec<Chunk>;
}

impl<E: Event> AnyBuilder for Builder<E> {
    fn take_chunks(&mut self, source: SourceId, partial: bool) -> Vec<Chunk> {
        Builder::take_chunks(self, source, partial)
    }
}

impl Encoder {
    pub fn new(source: SourceId) -> Self {
        Self::with_symbols_after(source, 0)
    }

    /// For a source whose lower symbols another encoder defines.
    pub fn with_symbols_after(source: SourceId, last_symbol: u32) -> Self {
        Self {
            source,
            builders: Vec::new(),
            ready: Vec::new(),
            symbols: Default::default(),
            symbol_bytes: 0,
            last_symbol,
        }
    }

    pub fn source(&self) -> SourceId {
        self.source
    }

    #[inline]
    pub fn builder<E: Event>(&mut self) -> &mut Builder<E> {
        let kind = E::KIND.0 as usize;
        if self.builders.len() <= kind {
            self.builders.resize_with(kind + 1, || None);
        }
        let builder: &mut dyn Any = &mut **self.builders[kind].get_or_insert_with(|| Box::new(Builder::<E>::default()));
        builder.downcast_mut().expect("each event type has a kind of its own")
    }

    pub fn push<E: Event>(&mut self, row: E) {
        self.builder().push(row);
    }

    /// Pushes a row that needs strings or arguments from its builder.
    #[inline]
    pub fn push_with<E: Event>(&mut self, make: impl FnOnce(&mut Builder<E>) -> E) {
        let builder = self.builder();
        let row = make(builder);
        builder.push(row);
    }

    /// It may use this encoder's symbols.
    pub fn push_chunk(&mut self, chunk: Chunk) {
        self.ready.push(chunk);
    }

    pub fn note(&mut self, kind: NoteKind, time: Interval, count: u64, text: &str) {
        self.push_with(|notes| Note { kind, time, count, text: notes.text(text) });
    }

    /// The symbol for a kernel or function name, defined on first use.
    pub fn symbol(&mut self, name: &[u8]) -> Symbol {
        if let Some(&symbol) = self.symbols.get(name) {
            return symbol;
        }
        if self.symbol_bytes > REMEMBERED_SYMBOL_BYTES {
            self.symbols.clear();
            self.symbol_bytes = 0;
        }
        self.last_symbol += 1;
        let symbol = Symbol(self.last_symbol);
        self.symbols.insert(name.into(), symbol);
        self.symbol_bytes += name.len() + size_of::<(Box<[u8]>, Symbol)>();
        self.push_with(|names| SymbolName { symbol, name: names.text(name) });
        symbol
    }

    /// Writes the chunks that have filled up. Call it now and then, to keep memory bounded.
    pub fn write_full<S: Sink>(&mut self, writer: &mut Writer<S>) -> io::Result<()> {
        self.take_chunks(false).iter().try_for_each(|chunk| writer.append(chunk))
    }

    pub fn write_all<S: Sink>(&mut self, writer: &mut Writer<S>) -> io::Result<()> {
        self.take_chunks(true).iter().try_for_each(|chunk| writer.append(chunk))
    }

    /// The full chunks, or with `partial` all rows. Either way, the tables that they need come first.
    pub fn take_chunks(&mut self, partial: bool) -> Vec<Chunk> {
        let (mut tables, mut events) = (Vec::new(), std::mem::take(&mut self.ready));
        for (kind, builder) in self.builders.iter_mut().enumerate().rev() {
            let Some(builder) = builder else { continue };
            if crate::Kind(kind as u32).is_table() {
                tables.splice(..0, builder.take_chunks(self.source, partial || !events.is_empty()));
            } else {
                events.splice(..0, builder.take_chunks(self.source, partial));
            }
        }
        tables.append(&mut events);
        tables
    }
}
