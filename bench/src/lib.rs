//! What the benchmarks share: a real trace, made longer by repetition, and a timed run of the command.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cuflow_format::{
    Args, Batch, Call, Correlation, Device, Encoder, Event, Interval, Kernel, Label, Memcpy, Memset, Process, Range,
    SourceId, Store, SymbolName, Text, TraceFile, Writer,
};
use wait4::Wait4;

/// How a trace is made longer.
#[derive(Clone, Copy)]
pub struct Repetition {
    /// At least, over all ranks.
    pub events: u64,
    pub ranks: u32,
    /// Chunks keep their size, up to this many rows.
    pub chunk: usize,
}

/// Returns how many events it wrote, and how long they last.
pub fn repeat(
    trace: &Path,
    Repetition { events: wanted, ranks, chunk }: Repetition,
    output: &Path,
) -> Result<(u64, i64)> {
    let is_recording = cuflow_format::is_trace(&File::open(trace).with_context(|| trace.display().to_string())?)?;
    let original = if is_recording { TraceFile::open(trace)? } else { cuflow_import::import(trace, |_, _| {})? };
    let source = original.headers().iter().find(|header| header.kind == Kernel::KIND).context("no kernels")?.source;
    let own = || original.headers().iter().enumerate().filter(|(_, header)| header.source == source);
    let period = own().map(|(_, header)| header.time).fold(Interval::EMPTY, Interval::cover).duration() + 1;
    let id_period = own().map(|(_, header)| header.correlations().end().0).max().unwrap_or(0) + 1;

    let mut writer = Writer::new(BufWriter::new(File::create(output)?))?;
    for (index, _) in own().filter(|(_, header)| header.kind.is_table()) {
        writer.append(&original.read(index)?)?;
    }
    let (kernels, copies) = (batches::<Kernel>(&original, source)?, batches::<Memcpy>(&original, source)?);
    let (memsets, calls) = (batches::<Memset>(&original, source)?, batches::<Call>(&original, source)?);
    let ranges = batches::<Range>(&original, source)?;
    let mut encoders = vec![Encoder::new(source)];
    for rank in 1..ranks {
        encoders.push(another_rank(&original, source, rank)?);
    }
    let (mut events, mut turn) = (0, 0);
    while events < wanted || turn % encoders.len() != 0 {
        let (round, encoder) = ((turn / ranks as usize) as i64, &mut encoders[turn % ranks as usize]);
        let later = |time: Interval| Interval::new(time.start + round * period, time.end + round * period);
        let args = Args::default();
        macro_rules! push {
            ($($batches:ident: $kind:ident),*) => {$(
                for rows in $batches.iter().flat_map(|batch| batch.rows.chunks(chunk)) {
                    for &row in rows {
                        let correlation = row.correlation.map(|id| Correlation(id.0 + round as u64 * id_period));
                        encoder.push($kind { time: later(row.time), correlation, args, ..row });
                    }
                    events += rows.len() as u64;
                    encoder.write_all(&mut writer)?;
                }
            )*};
        }
        push!(kernels: Kernel, copies: Memcpy, memsets: Memset, calls: Call);
        for (batch, rows) in ranges.iter().flat_map(|batch| batch.rows.chunks(chunk).map(move |rows| (batch, rows))) {
            for &row in rows {
                encoder.push_with(|to| Range {
                    time: later(row.time),
                    name: to.text(batch.text(row.name)),
                    args,
                    ..row
                });
            }
            events += rows.len() as u64;
            encoder.write_all(&mut writer)?;
        }
        turn += 1;
    }
    writer.finish()?;
    Ok((events, (turn / encoders.len()) as i64 * period))
}

/// It keeps the pid, as in a container, since that tells which of the threads is the main one.
fn another_rank(original: &TraceFile, first: SourceId, rank: u32) -> Result<Encoder> {
    let mut encoder = Encoder::new(SourceId(first.0.wrapping_add(rank.into())));
    let pid = batches::<Process>(original, first)?.first().map_or(0, |batch| batch.rows[0].pid);
    encoder.push(Process { pid, rank: Some(rank), ..Process::default() });
    macro_rules! copy {
        ($kind:ident { $($field:ident: $value:expr),* }) => {
            for batch in batches::<$kind>(original, first)? {
                for &row in &batch.rows {
                    encoder.push_with(|to| $kind { name: to.text(batch.text(row.name)), $($field: $value,)* ..row });
                }
            }
        };
    }
    copy!(SymbolName {});
    copy!(Label {});
    copy!(Device { uuid: Text::default(), args: Args::default() });
    Ok(encoder)
}

fn batches<E: Event>(trace: &TraceFile, source: SourceId) -> Result<Vec<Batch<E>>> {
    let own =
        trace.headers().iter().enumerate().filter(|(_, header)| (header.kind, header.source) == (E::KIND, source));
    Ok(own.map(|(index, _)| trace.decode(index)).collect::<Result<_, _>>()?)
}

/// The `cuflow` of the same build as this benchmark.
pub fn command() -> Result<Command> {
    let program = std::env::current_exe()?.with_file_name("../cuflow");
    ensure!(program.exists(), "build cuflow first, with cargo build --release");
    Ok(Command::new(program))
}

pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_mib: u64,
}

/// Runs a command in silence. It must succeed.
pub fn measure(command: &mut Command) -> Result<Cost> {
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let start = Instant::now();
    let used = command.spawn()?.wait4()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(used.status.success(), "{command:?} ended with {}", used.status);
    let cpu_seconds = (used.rusage.utime + used.rusage.stime).as_secs_f64();
    Ok(Cost { seconds, cpu_seconds, peak_mib: used.rusage.maxrss >> 20 })
}
