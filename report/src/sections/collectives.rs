//! Time and bandwidth by kind of collective.

use std::cmp::Reverse;

use cuflow_analysis::Facts;
use cuflow_analysis::collectives::{CollectiveTotals, bus_bytes};
use cuflow_analysis::mpi::Mpi;
use cuflow_analysis::stragglers::Waits;
use cuflow_analysis::usage::Usage;

use crate::words::number;
use crate::{Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "collectives",
    about: "communication by operation, size and group, summed over GPUs",
    preview: 5,
    needs: |pass| {
        pass.need::<Usage>();
        pass.need::<Mpi>();
    },
    table,
};

struct Row<'a> {
    operation: &'a str,
    bytes: Option<u64>,
    ranks: Option<u32>,
    communicator: Option<&'a str>,
    count: u64,
    time: i64,
    /// None for MPI, whose calls are on the host.
    exposed: Option<i64>,
    wait: Option<i64>,
    has_unseen_waits: bool,
}

impl Row<'_> {
    fn transfer(&self) -> i64 {
        self.time - self.wait.unwrap_or(0)
    }

    fn moved(&self) -> Option<f64> {
        // MPI's size of an all-to-all is what goes to each rank.
        let parts = if self.exposed.is_none() && self.operation.ends_with("lltoall") { self.ranks? } else { 1 };
        Some(bus_bytes(self.operation, self.bytes?.checked_mul(parts.into())?, self.ranks?)? * self.count as f64)
    }
}

fn table(facts: &Facts) -> Table {
    let (usage, mpi, is_whole) = (facts.get::<Usage>(), facts.get::<Mpi>(), facts.view().absent_ranks().is_none());
    let Waits { totals, mut notes, .. } = Waits::of(usage);
    let on_gpus = totals.into_iter().map(|(key, CollectiveTotals { count, time, exposed, wait, most_gpus, .. })| {
        // Where the trace does not give a group's size, the GPUs that met in it do, if no rank is missing.
        let ranks = key.ranks.or(Some(most_gpus).filter(|&gpus| is_whole && gpus > 1));
        let (operation, communicator) =
            (usage.strings.text(key.operation), key.communicator.map(|id| usage.strings.text(id)));
        let has_unseen_waits = wait.is_none() || ranks != Some(most_gpus);
        Row {
            operation,
            bytes: key.bytes,
            ranks,
            communicator,
            count,
            time,
            exposed: Some(exposed),
            wait,
            has_unseen_waits,
        }
    });
    let on_hosts = mpi.matched().collectives.into_iter().map(|((name, bytes, communicator, ranks), totals)| Row {
        operation: mpi.strings.text(name),
        bytes,
        ranks: ranks.and_then(|ranks| ranks.try_into().ok()),
        communicator: communicator.map(|id| mpi.strings.text(id)),
        count: totals.count,
        time: totals.time,
        exposed: None,
        wait: totals.wait,
        has_unseen_waits: !is_whole,
    });
    let mut rows = Vec::from_iter(on_gpus.chain(on_hosts));
    rows.sort_by_key(|row| Reverse(row.time));
    let sized =
        rows.iter().filter(|row| row.exposed.is_some()).filter_map(|row| Some((row.moved()?, row.transfer() as f64)));
    let (bytes, time) = sized.fold((0.0, 0.0), |all, more| (all.0 + more.0, all.1 + more.1));
    notes.extend(
        (time > 0.0)
            .then(|| format!("Over all whose size is known, the bus bandwidth is {} GB/s.", number(bytes / time))),
    );
    notes.extend(rows.iter().any(|row| row.has_unseen_waits).then(|| {
        "Waits for ranks that are not in the trace count as transfer, so the true bandwidth may be higher.".into()
    }));
    Table::of(&rows)
        .column("operation", "operation", Unit::Name, |row| row.operation)
        .column("bytes", "size", Unit::Bytes, |row| row.bytes)
        .column("ranks", "ranks", Unit::Count, |row| row.ranks)
        .column("communicator", "group", Unit::Text, |row| row.communicator)
        .column("count", "count", Unit::Count, |row| row.count)
        .column("total_ns", "total", Unit::Time, |row| row.time)
        .column("exposed_ns", "exposed", Unit::Time, |row| row.exposed)
        .column("wait_ns", "waiting", Unit::Time, |row| row.wait)
        .column("transfer_ns", "transfer", Unit::Time, Row::transfer)
        .column("bus_gb_per_s", "bus bandwidth", Unit::Rate, |row| Some(row.moved()? / row.transfer() as f64))
        .notes(notes)
        .bars(&["total_ns"])
        .only_with_rows()
        .if_empty("No communication kernel ran.")
}
