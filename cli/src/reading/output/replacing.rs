//! Whether a file may be replaced. Any trace may be the only copy of its events.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cuflow_archive::Archive;
use cuflow_format::{ChunkHeader, Store, superseded};

const ADVICE: &str = "choose another name, delete it, or add --force";
const BLOCK_BYTES: u64 = 1 << 20;
/// JSON with no event in this many blocks may still have one later.
const MAX_BLOCKS: usize = 256;
/// Every event of a Chrome trace has it.
const EVENT_KEY: &str = "\"ph\"";
const RECORDING_START: &[u8] = b"\x89CUFLOW\n";

/// As [`ensure_no_loss`], for an archive that has been written.
pub fn ensure_held_by(old: &Path, archive: &Path) -> Result<()> {
    if old.exists() { ensure_no_loss(old, &[&Archive::open(archive)?]) } else { Ok(()) }
}

/// Fails if `path` holds events that the stores lack, or might.
pub fn ensure_no_loss(path: &Path, new: &[&dyn Store]) -> Result<()> {
    let in_doubt = || format!("it exists and may be an only copy; {ADVICE}");
    let file = match cuflow_job::across_rotation(path, File::open) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file.with_context(in_doubt)?,
    };
    let is_named_as_archive = path.extension().is_some_and(|ending| ending == "zst");
    let old: Box<dyn Store> = if file.metadata()?.len() == 0 {
        return Ok(());
    } else if cuflow_format::is_trace(&file)? {
        Box::new(cuflow_job::open_recording(path).with_context(in_doubt)?)
    } else if is_named_as_archive || cuflow_archive::is_archive(&file)? {
        Box::new(Archive::open(path).with_context(in_doubt)?)
    } else if is_other_trace(&file)? {
        bail!("it is another profiler's trace or a packed one, and may be an only copy; {ADVICE}");
    } else {
        return Ok(());
    };
    let is_intact = old.health().finished && old.health().damage.is_empty();
    ensure!(is_intact, "it is damaged or unfinished, so it may hold more than can be read; {ADVICE}");

    // The old file's provisional chunks of a running process are no loss if the new stores hold a later state of that
    // process.
    let stores = Vec::from_iter([&*old as &dyn Store].into_iter().chain(new.iter().copied()));
    let stale: HashSet<_> = superseded(&stores).swap_remove(0).into_iter().collect();
    let held: HashSet<_> = new.iter().flat_map(|store| store.headers()).map(ChunkHeader::identity).collect();
    let is_lost = |chunk: &&ChunkHeader| !held.contains(&chunk.identity()) && !stale.contains(&chunk.fingerprint());
    let is_any_lost = old.headers().iter().filter(|chunk| chunk.kind.is_event()).any(|chunk| is_lost(&chunk));
    ensure!(!is_any_lost, "it holds other events, and may be their only copy; {ADVICE}");
    Ok(())
}

/// Whether it is, or may be, a trace that cuflow cannot make again.
fn is_other_trace(file: &File) -> io::Result<bool> {
    let (mut content, _) = cuflow_import::packing::content(file)?;
    let mut block = Vec::new();
    // What could be read of a cut gzip stream counts.
    _ = content.by_ref().take(BLOCK_BYTES).read_to_end(&mut block);
    if cuflow_convert::is_export(&block) {
        return Ok(false);
    } else if block.starts_with(RECORDING_START) || cuflow_import::may_hold_binary_trace(&block) {
        return Ok(true);
    } else if !matches!(
        block.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&block).trim_ascii_start(),
        [] | [b'{' | b'[', ..]
    ) {
        return Ok(false);
    }
    for _ in 0..MAX_BLOCKS {
        if String::from_utf8_lossy(&block).contains(EVENT_KEY) {
            return Ok(true);
        }
        block.drain(..block.len().saturating_sub(EVENT_KEY.len()));
        let kept = block.len();
        _ = content.by_ref().take(BLOCK_BYTES).read_to_end(&mut block);
        if block.len() == kept {
            return Ok(false);
        }
    }
    Ok(true)
}
