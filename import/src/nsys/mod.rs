//! Nsight Systems: its reports, and its SQLite exports of schemas 2 and 3. Any table may be missing, and so may most
//! columns.

mod cuda;
mod devices;
mod export;
mod files;
mod memory;
mod mpi;
mod nvtx;
mod report;
mod spans;
mod stacks;
mod tables;
mod target;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use cuflow_format::{Encoder, Interval, NoteKind, Subject, Symbol};
use foldhash::{HashMap, HashSet};

use crate::common::{NO_TIME, is_plausible};
use crate::row::Row;
use crate::spool::{Labelled, ProcessIndex, Spool};
use crate::sqlite::Database;
use crate::{Cause, Progress};
pub(crate) use export::is_export;
use tables::{Source, Strings, Tables};

/// Rows between two reports of progress.
const PROGRESS_ROWS: u64 = 1 << 14;

/// `file` is at `path`. The user knows it as `name`.
pub(crate) fn import_report(name: &Path, path: &Path, file: &File, progress: Progress) -> Result<Spool, Cause> {
    let direct = report::Report::open(file).and_then(|report| {
        let (left_out, mut spool) = (report.left_out()?, import(&report, file, progress)?);
        left_out.iter().for_each(|(what, count)| spool.skip(what, *count));
        Ok(spool)
    });
    let Err(Cause::Misfit(misfit)) = direct else { return direct };
    let folder = tempfile::tempdir().map_err(Cause::spool)?;
    let exported = folder.path().join("export.sqlite");
    if !export::run(path, &exported) {
        return Err(export::advice(name, &misfit));
    }
    let database = Database::open(&exported, &File::open(&exported).map_err(Cause::Read)?)?;
    let mut spool = import(&database, file, progress)?;
    spool.note(NoteKind::Remark, 0, &format!("it was read through `nsys export`, because {misfit}"));
    Ok(spool)
}

pub(crate) fn import(source: &dyn Source, file: &File, progress: Progress) -> Result<Spool, Cause> {
    let (length, tables) = (file.metadata().map_err(Cause::Read)?.len(), Tables::new(source));
    let rows = tables.event_rows().max(1);
    let mut report =
        |done: u64| progress((u128::from(done.min(rows)) * u128::from(length) / u128::from(rows)) as u64, length);
    let mut importer = Importer {
        tables: &tables,
        strings: Strings::new(source),
        spool: Spool::new(file)?,
        processes: BTreeMap::new(),
        busy_gpus: HashSet::default(),
        callers: HashSet::default(),
        stacks: Default::default(),
        mpi_calls: Vec::new(),
        has_too_many_mpi_calls: false,
        symbols: HashMap::default(),
        labels: BTreeMap::new(),
        latest: i64::MIN,
        rows: 0,
        progress: &mut report,
    };
    importer.cuda()?;
    importer.memory()?;
    let period = importer.samples()?;
    importer.system_calls(period)?;
    importer.mpi_tables()?;
    importer.spans()?;
    // After the rest, because a range that never closed ends with the last event.
    importer.nvtx()?;
    importer.write_mpi()?;
    importer.target()?;
    for (table, rows) in tables.unread_events()? {
        importer.spool.skip(&format!("rows of {table}"), rows);
    }
    (importer.progress)(rows);
    Ok(importer.spool)
}

/// A `globalPid` or `globalTid`: 8 bits of hardware, 8 of virtual machine, 24 of pid and 24 of tid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct GlobalId(i64);

impl GlobalId {
    const MASK: i64 = (1 << 24) - 1;

    fn of_process(hardware: i64, machine: i64, pid: i64) -> Self {
        Self((hardware & 0xFF) << 56 | (machine & 0xFF) << 48 | (pid & Self::MASK) << 24)
    }

    fn process(self) -> Self {
        Self(self.0 & !Self::MASK)
    }

    fn pid(self) -> i64 {
        self.0 >> 24 & Self::MASK
    }

    fn tid(self) -> i64 {
        self.0 & Self::MASK
    }
}

impl Row<'_> {
    fn global_id(&self, column: usize) -> GlobalId {
        GlobalId(self.get(column))
    }
}

/// A process that has had an event. The tables that describe processes list all those of the machine.
struct Traced {
    process_index: ProcessIndex,
    uses_cuda: bool,
}

struct Importer<'a> {
    tables: &'a Tables<'a>,
    strings: Strings<'a>,
    spool: Spool,
    processes: BTreeMap<GlobalId, Traced>,
    /// Each process with the GPUs that it ran work on.
    busy_gpus: HashSet<(ProcessIndex, u32)>,
    /// The threads that called CUDA.
    callers: HashSet<GlobalId>,
    stacks: stacks::Stacks,
    /// They come from several tables, and are written once all are known.
    mpi_calls: Vec<mpi::Call>,
    has_too_many_mpi_calls: bool,
    /// By process and string id.
    symbols: HashMap<(ProcessIndex, i64), Symbol>,
    /// By process, which may turn out to have no event.
    labels: BTreeMap<(GlobalId, Labelled), Vec<u8>>,
    latest: i64,
    rows: u64,
    progress: &'a mut dyn FnMut(u64),
}

impl Importer<'_> {
    fn process_index(&mut self, id: GlobalId, uses_cuda: bool) -> Result<ProcessIndex, Cause> {
        if let Some(traced) = self.processes.get_mut(&id.process()) {
            traced.uses_cuda |= uses_cuda;
            return Ok(traced.process_index);
        }
        let process_index = if self.processes.is_empty() { ProcessIndex(0) } else { self.spool.add_process()? };
        self.processes.insert(id.process(), Traced { process_index, uses_cuda });
        Ok(process_index)
    }

    /// The encoder for one row of a table of events.
    fn encoder(&mut self, process_index: ProcessIndex) -> Result<&mut Encoder, Cause> {
        self.rows += 1;
        if self.rows.is_multiple_of(PROGRESS_ROWS) {
            (self.progress)(self.rows);
        }
        self.spool.process(process_index)
    }

    fn label(&mut self, id: GlobalId, labelled: Labelled, name: &[u8]) {
        if self.labels.get(&(id.process(), labelled)).is_none_or(|known| known != name) {
            self.labels.insert((id.process(), labelled), name.into());
        }
    }

    fn label_track(&mut self, process: GlobalId, device: u32, track: i64, name: impl AsRef<[u8]>) {
        self.label(process, (Subject::Stream, track, Some(device)), name.as_ref());
    }

    /// The time of a row whose first columns are its start and its end. With no end it is a moment.
    fn time(&mut self, row: &Row) -> Option<Interval> {
        let start = row.optional(0).filter(|&start| is_plausible(start))?;
        let time = Interval::new(start, row.optional(1).unwrap_or(start));
        is_plausible(time.end).then(|| {
            self.latest = self.latest.max(time.end);
            time
        })
    }

    /// The time and process of a row whose third column is a global id. A row with no time is counted as skipped.
    fn timed(&mut self, row: &Row) -> Result<Option<(Interval, ProcessIndex)>, Cause> {
        let Some(time) = self.time(row) else {
            self.spool.skip(NO_TIME, 1);
            return Ok(None);
        };
        Ok(Some((time, self.process_index(row.global_id(2), false)?)))
    }
}
