//! How small `cuflow archive` makes a real trace, and how fast a long one is archived and one second of it opened.
//!
//! ```text
//! cargo build --release && cargo run --release --example archive -- [TRACE] [--events N] [--chunk N]
//! ```

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cuflow_bench::{Cost, measure};

#[derive(Parser)]
struct Options {
    /// It is archived as it is; then its first process with kernels is repeated
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/train.cuflow"))]
    trace: PathBuf,

    #[arg(long, default_value_t = 100_000_000)]
    events: u64,

    /// Cut chunks down to this many events, as a slow recording's are
    #[arg(long, default_value = "65536")]
    chunk: NonZeroUsize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let folder = tempfile::tempdir()?;
    let size = |name: &str| fs::metadata(folder.path().join(name)).map(|file| file.len());
    let trace = options.trace.canonicalize().with_context(|| options.trace.display().to_string())?;
    let once = cuflow(folder.path())?.arg("archive").arg(&trace).args(["-o", "once.cuflow.zst"]).output()?;
    let said = String::from_utf8_lossy(&once.stderr);
    ensure!(once.status.success(), "{said}");
    println!("{said}{} bytes, from {}\n", size("once.cuflow.zst")?, fs::metadata(&trace)?.len());

    let repetition = cuflow_bench::Repetition { events: options.events, ranks: 1, chunk: options.chunk.get() };
    let (events, length) = cuflow_bench::repeat(&trace, repetition, &folder.path().join("long.cuflow"))?;
    let cores = std::thread::available_parallelism()?.get();
    let plain = size("long.cuflow")?;
    println!("{events} events over {:.0} s, {cores} cores", length as f64 / 1e9);
    println!("job                       seconds  CPU seconds  peak MiB");
    let window = format!("-o out.pftrace --from {}ns --to {}ns", length / 2, length / 2 + 1_000_000_000);
    let jobs = [
        ("archive, 1 thread", "archive long.cuflow -o long.cuflow.zst --threads 1".into()),
        ("archive", "archive long.cuflow -o long.cuflow.zst".into()),
        ("1 s of the recording", format!("convert long.cuflow {window}")),
        ("1 s of the archive", format!("convert long.cuflow.zst {window}")),
        ("check the recording", "check long.cuflow".into()),
        ("check the archive", "check long.cuflow.zst".into()),
        ("archive --remove", "archive long.cuflow -o long.cuflow.zst --remove".into()),
    ];
    for (name, arguments) in jobs {
        let Cost { seconds, cpu_seconds, peak_mib } = measure(cuflow(folder.path())?.args(arguments.split(' ')))?;
        println!("{name:24} {seconds:8.2} {cpu_seconds:12.2} {peak_mib:9}");
    }
    let [plain, packed] = [plain, size("long.cuflow.zst")?].map(|bytes| bytes as f64 / events as f64);
    println!("bytes an event: {plain:.2} recorded, {packed:.2} archived");
    Ok(())
}

fn cuflow(folder: &Path) -> Result<Command> {
    let mut command = cuflow_bench::command()?;
    command.current_dir(folder);
    Ok(command)
}
