//! How fast `cuflow` converts, checks and reports on a real trace that is made longer by repetition, and in how much memory.
//!
//! ```text
//! cargo build --release && cargo run --release --example convert -- [TRACE] [--events N]
//! ```

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use cuflow_bench::{Cost, measure, repeat};

#[derive(Parser)]
struct Options {
    /// Its first process with kernels is repeated: kernels, copies, memsets, calls and ranges
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/train.cuflow"))]
    trace: PathBuf,

    #[arg(long, default_value_t = 10_000_000)]
    events: u64,

    /// Keep the long trace here
    #[arg(long)]
    keep: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let folder = tempfile::tempdir()?;
    let input = options.keep.unwrap_or_else(|| folder.path().join("long.cuflow"));
    let (events, length) = repeat(&options.trace, options.events, usize::MAX, &input)?;
    let cores = std::thread::available_parallelism()?.get();
    println!("{events} events, {:.1} bytes each, {cores} cores", fs::metadata(&input)?.len() as f64 / events as f64);
    println!("job               threads  seconds  CPU seconds  M events/s  peak MiB  bytes/event  plain write, s");

    let window = [length / 2, length / 2 + 10_000_000_000].map(|time| format!("{time}ns"));
    let window = ["--from", &window[0], "--to", &window[1]];
    let jobs: [(_, _, _, &[&str]); 9] = [
        ("Perfetto", 1, Some("out.pftrace"), &[]),
        ("Perfetto", cores, Some("out.pftrace"), &[]),
        ("JSON", cores, Some("out.json"), &[]),
        ("gzipped JSON", cores, Some("out.json.gz"), &[]),
        ("Parquet", 1, Some("out.parquet"), &[]),
        ("Parquet", cores, Some("out.parquet"), &[]),
        ("check", cores, None, &[]),
        ("report", cores, None, &[]),
        ("Perfetto, 10 s", cores, Some("out.pftrace"), &window),
    ];
    for (name, threads, output, selection) in jobs {
        let output = output.map(|name| folder.path().join(name));
        let mut command = cuflow_bench::command()?;
        command.arg(if output.is_some() { "convert" } else { name }).arg(&input).args(selection);
        command.args(["--threads", &threads.to_string()]);
        command.args(output.iter().flat_map(|output| [OsStr::new("-o"), output.as_os_str()]));

        let Cost { seconds, cpu_seconds, peak_mib } = measure(&mut command)?;
        let whole = |figure: f64| if selection.is_empty() { format!("{figure:.2}") } else { "-".into() };
        let rate = whole(events as f64 / seconds / 1e6);
        print!("{name:17} {threads:7} {seconds:8.2} {cpu_seconds:12.2} {rate:>11} {peak_mib:9}");
        if let Some(output) = output {
            print!(" {:>12}", whole(size(&output)? as f64 / events as f64));
            if output.is_file() {
                print!(" {:15.2}", time_plain_write(&output)?);
            }
        }
        println!();
    }
    Ok(())
}

/// Of a file, or of all that a folder holds.
fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(fs::metadata(path)?.len())
    }
}

/// The limit of any converter: writing as many bytes from memory, in place of the file.
fn time_plain_write(path: &Path) -> Result<f64> {
    let (mut left, mut block) = (fs::metadata(path)?.len() as usize, Vec::new());
    File::open(path)?.take(8 << 20).read_to_end(&mut block)?;
    fs::remove_file(path)?;
    let (start, mut file) = (Instant::now(), File::create(path)?);
    while left > 0 {
        left -= file.write(&block[..left.min(block.len())])?;
    }
    let seconds = start.elapsed().as_secs_f64();
    fs::remove_file(path)?;
    Ok(seconds)
}
