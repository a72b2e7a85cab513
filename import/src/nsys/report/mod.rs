//! A `.nsys-rep` or `.qdrep`, seen as the tables of its export.
//!
//! The format has no specification. Whatever does not fit what is known of it ends the reading with [`Cause::Misfit`].

mod batch;
mod columns;
mod container;
mod derived;
mod payloads;
mod schema;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use rayon::prelude::*;

use super::tables::{Order, Source, Visit};
use super::{GlobalId, nvtx};
use crate::Cause;
use crate::row::{Row, ValueRef};
use crate::wire::{self, Field};
use batch::Batch;
use columns::Decoder;
use container::{Block, Container, misfit};
use payloads::Payloads;
use schema::{Class, Rows};

const MAX_COLUMNS: usize = 32;
/// More gain nothing, since one thread visits their rows.
const MAX_BLOCKS_AT_ONCE: usize = 8;
const MAX_CLASSES: usize = 256;
/// Events that are read in order of time are held meanwhile.
const MAX_SORTED_BYTES: usize = 1 << 30;
/// The fields of a block's message.
const EVENT: u32 = 1;
const SAMPLE: u32 = 2;

/// What one block holds.
#[derive(Default)]
struct Contents {
    events: Vec<(Class, u64)>,
    /// For each event, the position of its class in `events`. They repeat, so this is packed with LZ4.
    order: Box<[u8]>,
    samples: u64,
}

pub struct Report<'a> {
    file: &'a File,
    container: Container,
    /// For each block.
    contents: Vec<Contents>,
    counts: BTreeMap<Class, u64>,
    string_bytes: Vec<u8>,
    strings: Vec<Range<u32>>,
    tables: BTreeMap<&'static str, (&'static Rows, Decoder)>,
}

impl<'a> Report<'a> {
    pub fn open(file: &'a File) -> Result<Self, Cause> {
        let container = Container::open(file)?;
        let survey = |buffers: &mut _, block: &Block| survey(block.read(file, buffers)?);
        let contents: Vec<_> =
            container.blocks.par_iter().map_init(Default::default, survey).collect::<Result<_, _>>()?;
        let mut counts = BTreeMap::new();
        contents
            .iter()
            .flat_map(|it| &it.events)
            .for_each(|&(class, count)| *counts.entry(class).or_default() += count);
        let (found, expected) = (counts.values().sum::<u64>(), wire::integer(&container.header, 1).unwrap_or(0));
        if found != expected {
            return misfit(format!("it has {found} events, and its header says {expected}"));
        }

        let string_bytes = container.strings.read(file, &mut Default::default())?.to_vec();
        let (mut rest, mut strings) = (&string_bytes[..], Vec::new());
        while !rest.is_empty() {
            if let (1, Field::Bytes(text)) = wire::next(&mut rest)? {
                let end = string_bytes.len() - rest.len();
                strings.push((end - text.len()) as u32..end as u32);
            }
        }
        if wire::integer(&container.header, 3) != Some(strings.len() as u64) {
            return misfit("it does not have as many strings as its header says");
        }
        let tables = schema::TABLES.iter().map(|(name, rows, columns)| {
            let leading: &[_] = match rows {
                Rows::Frames(..) => &["id", "stackDepth"],
                _ if *name == nvtx::EVENTS => &["jsonText", "binaryData", "globalTid", "domainId"],
                _ => &[],
            };
            (*name, (rows, Decoder::new(leading, columns.iter().copied().flatten())))
        });
        Ok(Self { file, container, contents, counts, string_bytes, strings, tables: tables.collect() })
    }

    /// The events that are in no table, by name. GPU work of a new kind would falsify every figure.
    pub fn left_out(&self) -> Result<Vec<(String, u64)>, Cause> {
        let mut left_out = vec![("samples of metrics other than a GPU's".into(), derived::other_samples(self)?)];
        for (class, &count) in self.counts.iter().filter(|(class, _)| !class.is_bookkeeping()) {
            let what = match class {
                _ if self.tables.values().any(|it| matches!(it.0, Rows::Events(of) if of.contains(class))) => continue,
                Class::OnGpu(kind) => return misfit(format!("it has GPU work of kind {kind}")),
                &schema::JIT => "CUDA's compiler".into(),
                Class::OnThread(class) => format!("class {class}"),
                Class::Other(kind) => format!("kind {kind}"),
            };
            left_out.push((format!("Nsight Systems events of {what}"), count));
        }
        Ok(left_out)
    }

    fn text(&self, id: i64) -> Option<&[u8]> {
        let range = self.strings.get(id as usize)?;
        Some(&self.string_bytes[range.start as usize..range.end as usize])
    }

    /// The blocks with any of these events, each with the number of its first event in the file.
    fn blocks_with(&self, classes: &[Class]) -> Vec<(&Block, &Contents, u64)> {
        let (mut blocks, mut before) = (Vec::new(), 0);
        for (block, contents) in self.container.blocks.iter().zip(&self.contents) {
            blocks.extend(
                contents.events.iter().any(|(class, _)| classes.contains(class)).then_some((block, contents, before)),
            );
            before += contents.events.iter().map(|it| it.1).sum::<u64>();
        }
        blocks
    }

    /// `visit` also gets each event's number in the file.
    fn each_event(
        &self,
        (block, contents, first): (&Block, &Contents, u64),
        classes: &[Class],
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let is_wanted = Vec::from_iter(contents.events.iter().map(|(class, _)| classes.contains(class)));
        let order = lz4_flex::block::decompress_size_prepended(&contents.order).expect("it was packed here");
        let mut buffers = Default::default();
        let events = (first..).zip(wire::parts(block.read(self.file, &mut buffers)?, EVENT)).zip(order);
        let mut wanted = events.filter(|(_, class)| is_wanted[usize::from(*class)]);
        wanted.try_for_each(|((ordinal, event), _)| visit(ordinal, schema::body(event)?.1))
    }

    /// Other threads `decode` the next blocks while this one visits the rows of the last.
    fn each_batch(
        &self,
        classes: &[Class],
        decode: impl Fn(&mut Batch, u64, &[u8]) -> Result<(), Cause> + Sync,
        mut visit: impl FnMut(&Batch) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let batch_of = |&block: &(&Block, &Contents, u64)| {
            let mut batch = Batch::default();
            self.each_event(block, classes, |ordinal, event| decode(&mut batch, ordinal, event)).map(|()| batch)
        };
        let mut ready = Vec::new();
        for blocks in self.blocks_with(classes).chunks(MAX_BLOCKS_AT_ONCE) {
            let mut next = Ok(Vec::new());
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| next = blocks.par_iter().with_max_len(1).map(batch_of).collect());
                ready.iter().try_for_each(&mut visit)
            })?;
            ready = next?;
        }
        ready.iter().try_for_each(visit)
    }

    fn each_event_by_time(
        &self,
        classes: &[Class],
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let (mut bytes, mut events) = (Vec::new(), Vec::new());
        for block in self.blocks_with(classes) {
            self.each_event(block, classes, |ordinal, body| {
                events.push((wire::integer(body, 1).unwrap_or(0) as i64, ordinal, bytes.len(), body.len()));
                bytes.extend_from_slice(body);
                if bytes.len() > MAX_SORTED_BYTES { misfit("its allocations take more than 1 GiB") } else { Ok(()) }
            })?;
        }
        events.sort_unstable();
        events.into_iter().try_for_each(|(_, ordinal, start, length)| visit(ordinal, &bytes[start..][..length]))
    }

    fn each_sample(&self, mut visit: impl FnMut(&[u8]) -> Result<(), Cause>) -> Result<(), Cause> {
        let mut buffers = Default::default();
        for (block, _) in self.container.blocks.iter().zip(&self.contents).filter(|(_, it)| it.samples > 0) {
            wire::parts(block.read(self.file, &mut buffers)?, SAMPLE).try_for_each(&mut visit)?;
        }
        Ok(())
    }
}

fn survey(mut message: &[u8]) -> Result<Contents, Cause> {
    let (mut contents, mut order) = (Contents::default(), Vec::new());
    while !message.is_empty() {
        match wire::next(&mut message)? {
            (EVENT, Field::Bytes(event)) => {
                let class = Class::of(event)?;
                let known = contents.events.iter().position(|it| it.0 == class);
                order.push(known.unwrap_or(contents.events.len()) as u8);
                match known {
                    Some(known) => contents.events[known].1 += 1,
                    None if contents.events.len() < MAX_CLASSES => contents.events.push((class, 1)),
                    None => return misfit("it has too many kinds of event"),
                }
            }
            (SAMPLE, Field::Bytes(_)) => contents.samples += 1,
            (number, _) => return misfit(format!("a block has a field {number}")),
        }
    }
    Ok(Contents { order: lz4_flex::block::compress_prepend_size(&order).into_boxed_slice(), ..contents })
}

fn each_at(message: &[u8], path: &[u32], visit: &mut dyn FnMut(&[u8]) -> Result<(), Cause>) -> Result<(), Cause> {
    let Some((&number, rest)) = path.split_first() else { return visit(message) };
    wire::parts(message, number).try_for_each(|inner| each_at(inner, rest, visit))
}

impl Source for Report<'_> {
    fn tables(&self) -> Vec<&str> {
        self.tables.keys().copied().chain(derived::TABLES.map(|table| table.0)).collect()
    }

    fn columns(&self, table: &str) -> Vec<&str> {
        let derived = derived::TABLES.iter().find(|it| it.0 == table).map(|it| it.1);
        self.tables.get(table).map(|it| &it.1.names[..]).or(derived).unwrap_or_default().into()
    }

    fn scan(&self, table: &str, columns: &[Option<usize>], order: Order, visit: Visit) -> Result<(), Cause> {
        let mut emit = |all: &[ValueRef]| {
            visit(&Row(&Vec::from_iter(columns.iter().map(|column| column.map_or(ValueRef::Null, |at| all[at])))))
        };
        let Some((rows, decoder)) = self.tables.get(table) else {
            return derived::TABLES.iter().filter(|it| it.0 == table).try_for_each(|it| it.2(self, &mut emit));
        };
        let payloads = (table == nvtx::EVENTS).then(|| Payloads::new(&self.container.payloads));
        let decode = |batch: &mut Batch, ordinal: u64, depth: Option<i64>, message: &[u8]| {
            let mut all = [ValueRef::Null; MAX_COLUMNS];
            depth.inspect(|&depth| all[..2].copy_from_slice(&[ordinal as i64, depth].map(ValueRef::Integer)));
            decoder.fill(&mut all, message, ordinal, self.strings.len())?;
            match (&payloads, &all[1..4]) {
                (Some(payloads), &[ValueRef::Text(payload), ValueRef::Integer(thread), ValueRef::Integer(domain)]) => {
                    let json = payloads.json(GlobalId(thread).process().0 as u64, domain as u64, payload);
                    batch
                        .push(&[&[json.as_deref().map_or(ValueRef::Null, ValueRef::Text)], &all[1..]].concat(), columns)
                }
                _ => batch.push(&all, columns),
            }
        };
        let mut visit = |batch: &Batch| batch.visit(columns.len(), visit);
        let mut alone = |ordinal, message: &[u8]| {
            let mut batch = Batch::default();
            decode(&mut batch, ordinal, None, message).and_then(|()| visit(&batch))
        };
        match **rows {
            Rows::Events(classes) if order == Order::Time => self.each_event_by_time(classes, alone),
            Rows::Threads(path) => each_at(&self.container.threads, path, &mut |it| alone(0, it)),
            Rows::Target(path) => each_at(&self.container.target, path, &mut |it| alone(0, it)),
            Rows::Events(classes) => self.each_batch(classes, |batch, at, event| decode(batch, at, None, event), visit),
            Rows::Frames(classes, number) => {
                let frames = |batch: &mut Batch, ordinal, event: &[u8]| {
                    let mut frames = (0..).zip(wire::parts(event, number));
                    frames.try_for_each(|(depth, frame)| decode(batch, ordinal, Some(depth), frame))
                };
                self.each_batch(classes, frames, visit)
            }
        }
    }

    fn count(&self, table: &str) -> Result<u64, Cause> {
        Ok(self.estimate(table))
    }

    fn estimate(&self, table: &str) -> u64 {
        match self.tables.get(table) {
            Some((Rows::Events(classes), _)) => classes.iter().filter_map(|class| self.counts.get(class)).sum(),
            None if table == derived::METRICS => self.contents.iter().map(|it| it.samples).sum(),
            _ => 0,
        }
    }

    fn string(&self, id: i64) -> Result<Option<Rc<[u8]>>, Cause> {
        self.text(id).map_or_else(|| misfit(format!("it has no string {id}")), |text| Ok(Some(text.into())))
    }
}
