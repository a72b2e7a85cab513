//! The peak of each kind of memory, what made it up, and what was never freed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuflow_format::Interval;
use cuflow_timeline::{Block, Ledger, Origin, Stock};

use crate::gpus::Owners;
use crate::words::{bytes, counted, time};
use crate::{Facts, Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "memory",
    about: "what made up each peak of memory, and what was never freed",
    preview: 3,
    // The ledger has it all.
    needs: |_| {},
    table,
};

/// A job of many ranks has its peaks in the rows.
const MAX_NOTES: usize = 8;
/// To people. Programs get them all.
const FRAMES_SHOWN: usize = 16;

#[derive(Clone, Copy, Default)]
struct Peak {
    bytes: u64,
    time: i64,
}

#[derive(Clone, Copy, Default)]
struct Amount {
    count: u64,
    bytes: u64,
}

/// Of the allocations that share an origin.
#[derive(Default)]
struct Holding {
    at_peak: Amount,
    unfreed: Amount,
    made: Amount,
}

struct Line<'a> {
    process: usize,
    ledger: &'a Ledger,
    stock: Stock,
    origin: Origin,
    holding: Holding,
    peak: Peak,
    pools: Option<Peak>,
}

fn table(facts: &Facts) -> Table {
    let (view, owners) = (facts.view(), Owners::of(facts.view()));
    let (mut rows, mut notes) = (Vec::new(), Vec::new());
    for process in (0..view.processes().len()).filter(|&process| view.span_of(process).is_timed()) {
        let (ledger, window) = (view.timeline().ledger(owners.get(process)), view.span_of(process));
        let peaks = peaks(ledger, window);
        let first = rows.len();
        rows.extend(holdings(ledger, window, &peaks).into_iter().map(|((stock, origin), holding)| {
            let pools = peaks.get(&Stock::Pools(stock.device())).copied().filter(|_| stock.device().is_some());
            Line { process, ledger, stock, origin, holding, peak: peaks[&stock], pools }
        }));
        let owner = || owners.among_several(process).map(|owner| format!("{owner}: ")).unwrap_or_default();
        let is_to_the_end = window.end == owners.get(process).span().end;
        let summaries = rows[first..].chunk_by(|a, b| a.stock == b.stock).map(|rows| summary(rows, is_to_the_end));
        notes.extend(summaries.chain(unknown_frees(ledger)).map(|note| owner() + &note));
    }
    if notes.len() > MAX_NOTES {
        notes.splice(MAX_NOTES.., ["The other peaks are under peak_bytes in JSON and CSV.".into()]);
    }
    rows.sort_by_key(|row| (row.process, row.stock, Reverse((row.holding.at_peak.bytes, row.holding.unfreed.bytes))));

    let stack = |row: &Line| row.ledger.stack(row.origin).to_vec();
    Table::of(&rows)
        .column("", "process", Unit::Text, |row| owners.among_several(row.process))
        .column("allocation", "allocation", Unit::Name, |row| row.ledger.title(row.origin).into_owned())
        .column("memory", "", Unit::Text, |row| row.stock.name().to_lowercase())
        .column("", "memory", Unit::Text, |row| stock_name(row.stock))
        .column("bytes_at_peak", "at peak", Unit::Bytes, |row| row.holding.at_peak.bytes)
        .column("share", "share", Unit::Share, |row| row.holding.at_peak.bytes as f64 / row.peak.bytes as f64)
        .column("count_at_peak", "blocks", Unit::Count, |row| row.holding.at_peak.count)
        .column("unfreed_bytes", "never freed", Unit::Bytes, |row| row.holding.unfreed.bytes)
        .column("unfreed_count", "", Unit::Count, |row| row.holding.unfreed.count)
        .column("count", "made", Unit::Count, |row| row.holding.made.count)
        .column("bytes", "", Unit::Bytes, |row| row.holding.made.bytes)
        .column("peak_bytes", "", Unit::Bytes, |row| row.peak.bytes)
        .column("peak_ns", "", Unit::Time, |row| row.peak.time)
        .column("pool_peak_bytes", "", Unit::Bytes, |row| Some(row.pools?.bytes))
        .column("name", "", Unit::Text, |row| row.ledger.name(row.origin))
        .column("phase", "", Unit::Text, |row| row.ledger.phase(row.origin))
        .column("site", "", Unit::Text, |row| row.ledger.site(row.origin))
        .column("stack", "", Unit::Text, stack)
        .column("", "Stack", Unit::Prose, |row| brief(row.ledger.stack(row.origin)))
        .process(|row| owners.get(row.process))
        .column("device", "", Unit::Id, |row| row.stock.device())
        .preview_by(|row| Reverse(row.holding.at_peak.bytes))
        .notes(notes)
        .only_with_rows()
        .or_say("No allocation was recorded. `cuflow record --memory` records them.")
}

/// The first time that each stock was at its most.
fn peaks(ledger: &Ledger, window: Interval) -> BTreeMap<Stock, Peak> {
    let mut stocks = BTreeMap::<Stock, (i128, Peak)>::new();
    for (time, stock, change) in ledger.changes(window) {
        let (held, peak) = stocks.entry(stock).or_insert((0, Peak { bytes: 0, time }));
        *held += i128::from(change);
        let bytes = u64::try_from(*held).unwrap_or(u64::MAX);
        if bytes > peak.bytes {
            *peak = Peak { bytes, time };
        }
    }
    stocks.into_iter().map(|(stock, (_, peak))| (stock, peak)).collect()
}

fn holdings(ledger: &Ledger, window: Interval, peaks: &BTreeMap<Stock, Peak>) -> BTreeMap<(Stock, Origin), Holding> {
    let mut holdings = BTreeMap::<_, Holding>::new();
    let mut add = |block: &Block, whole: Option<&Block>| {
        let stock = ledger.stock(block);
        let Some(peak) = peaks.get(&stock).filter(|_| !matches!(stock, Stock::Pools(_))) else { return };
        let (is_at_peak, is_unfreed) = (block.is_live(peak.time), block.is_live(window.end) && !block.is_static);
        let is_made = whole.is_none() && Interval::at(block.life.start).overlaps(window);
        if is_at_peak || is_unfreed || is_made {
            let Holding { at_peak, unfreed, made } = holdings.entry((stock, block.origin)).or_default();
            for (amount, _) in
                [(at_peak, is_at_peak), (unfreed, is_unfreed), (made, is_made)].into_iter().filter(|it| it.1)
            {
                *amount = Amount { count: amount.count + 1, bytes: amount.bytes.saturating_add(block.bytes) };
            }
        }
        // A named part is taken out of its allocation, so that the rows still add up.
        if let Some(whole) = whole.and_then(|whole| holdings.get_mut(&(stock, whole.origin))) {
            whole.at_peak.bytes = whole.at_peak.bytes.saturating_sub(block.bytes * u64::from(is_at_peak));
            whole.unfreed.bytes = whole.unfreed.bytes.saturating_sub(block.bytes * u64::from(is_unfreed));
        }
    };
    ledger.blocks().iter().for_each(|block| add(block, None));
    ledger.parts().for_each(|(part, whole)| add(part, Some(whole)));
    holdings
}

fn brief(stack: &[String]) -> Option<String> {
    let rest = if stack.len() > FRAMES_SHOWN { " < …" } else { "" };
    (!stack.is_empty()).then(|| stack[..stack.len().min(FRAMES_SHOWN)].join(" < ") + rest)
}

fn stock_name(stock: Stock) -> String {
    stock.device().map_or_else(|| stock.name().to_lowercase(), |device| format!("GPU {device}"))
}

/// Of the rows of one stock.
fn summary(rows: &[Line], is_to_the_end: bool) -> String {
    let Line { stock, peak, pools, .. } = &rows[0];
    let unfreed = rows.iter().map(|row| row.holding.unfreed.bytes).fold(0, u64::saturating_add);
    let unfreed = match unfreed {
        0 => "all was freed".into(),
        _ if is_to_the_end => format!("{} was never freed", bytes(unfreed)),
        _ => format!("{} was held at the end of the selection", bytes(unfreed)),
    };
    let pools = pools.map(|pools| format!(" Its pools kept up to {}.", bytes(pools.bytes))).unwrap_or_default();
    format!("Peak of {} memory: {}, at {}; {unfreed}.{pools}", stock_name(*stock), bytes(peak.bytes), time(peak.time))
}

fn unknown_frees(ledger: &Ledger) -> Option<String> {
    let count = counted(ledger.unknown_frees, "allocation was", "allocations were");
    (ledger.unknown_frees > 0)
        .then(|| format!("{count} freed but made outside the trace, so more was held than is shown."))
}
