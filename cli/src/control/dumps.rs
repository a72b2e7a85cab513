//! GPU core dumps of a job that hangs: arming the driver, and keeping only where the warps stood.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cuflow_format::{Encoder, Writer};
use cuflow_job::folder::{DumpRequest, Dumps};
use cuflow_job::live::is_live;
use cuflow_job::settings::variable;

use crate::reading::output::{Draft, Readers};
use crate::terminal;

/// `skip_abort` is not among them, since it can hide a real fault.
const FLAGS: &str = "skip_global_memory,skip_shared_memory,skip_local_memory,skip_constbank_memory";
const ON_EXCEPTION: &str = "CUDA_ENABLE_COREDUMP_ON_EXCEPTION";
/// Above the symbols of a process, and those of its hidden file.
const FIRST_SYMBOL: u32 = 3 << 30;
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(50);

/// The driver's variables.
pub fn arm(folder: &Path) -> Result<[(&'static str, OsString); 4]> {
    // With 1 its dumps would go to the hidden folder, and with 0 the driver takes no order either.
    ensure!(variable(ON_EXCEPTION).is_none(), "--gpu-dumps also dumps at a fault, so unset {ON_EXCEPTION}");
    let dumps = Dumps::of(folder);
    dumps.create().with_context(|| format!("cannot write in {}", folder.display()))?;
    let [pipe, file] = dumps.paths("%h", "%p");
    Ok([
        ("CUDA_ENABLE_USER_TRIGGERED_COREDUMP", "1".into()),
        ("CUDA_COREDUMP_PIPE", pipe.into()),
        ("CUDA_COREDUMP_FILE", file.into()),
        ("CUDA_COREDUMP_GENERATION_FLAGS", FLAGS.into()),
    ])
}

/// A process that a fault has ended has a dump too, which nobody ordered.
pub fn has_dump(request: &DumpRequest) -> bool {
    request.is_ordered || request.dump.exists()
}

/// Turns the dump of each process that has ended into a small file beside its recording. True if others
/// have been ordered.
pub fn store_finished(folder: &Path) -> bool {
    let dumps = Dumps::of(folder);
    let (running, ended): (Vec<_>, Vec<_>) = dumps.requests().into_iter().partition(|it| is_live(&it.recording));
    for request in ended {
        let (name, is_dumped) = (request.recording.display(), has_dump(&request));
        if is_dumped && !request.is_ordered {
            terminal::warn(format_args!("{name}: a fault on the GPU ended the process; `cuflow check` says where"));
        }
        // Another command may have done it meanwhile.
        if is_dumped
            && let Err(error) = store(&request)
            && !request.recording.with_extension("warps.cuflow").exists()
        {
            terminal::warn(format_args!("{name}: no warps were saved: {error:#}"));
        }
        dumps.remove(&request);
    }
    running.iter().any(|request| request.is_ordered)
}

pub fn store_all(folder: &Path) -> Result<()> {
    let start = Instant::now();
    while store_finished(folder) {
        ensure!(
            start.elapsed() < TIMEOUT,
            "{}: a process is still writing its dump. Try again later",
            folder.display()
        );
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn store(DumpRequest { recording, source, time, dump, .. }: &DumpRequest) -> Result<()> {
    let mut encoder = Encoder::with_symbols_after(*source, FIRST_SYMBOL);
    cuflow_import::add_gpu_dump(dump, &mut encoder, *time)?;
    let mut draft = Draft::beside(&recording.with_extension("warps.cuflow"))?;
    let mut writer = Writer::new(draft.file())?;
    encoder.write_all(&mut writer)?;
    writer.finish()?;
    draft.publish(Readers::of(recording).unwrap_or(Readers::Everyone), |_| Ok(()))
}
