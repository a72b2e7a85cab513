//! The hidden file: its name, making and growing it, and reading copies of it in either of its layouts.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::geometry::{EXTRA_PAGES, HEADER_WORDS, MAX_FILE_PAGES, UNITS_PER_PAGE};
use super::pool::{Backing, Header, PAGE_WORDS, Pool, file_words};
use crate::mapped::{anonymous_words, map_ahead, reopen, reserve, shared_words};
use cuflow_format::SourceId;

pub(super) const SIGNATURE: u64 = u64::from_le_bytes(*b"CFSLOTS2");
/// The first layout had a fixed size: the same header, two checkpoints, and then blocks of one page each.
const FIRST_SIGNATURE: u64 = u64::from_le_bytes(*b"CFSLOTS1");
const FIRST_CHECKPOINT_WORDS: usize = 32_768;

/// The process that fills a pool.
#[derive(Clone, Copy)]
pub struct Owner {
    pub source: SourceId,
    pub clock: u64,
    pub pid: u32,
}

/// A process's reply to the latest command from `cuflow ctl`.
#[derive(Clone, Copy)]
pub struct ControlReply {
    pub serial: u64,
    pub is_paused: bool,
}

/// The file is opened anew each time that it grows, since no descriptor may stay open.
struct HiddenFile {
    path: PathBuf,
    inode: u64,
}

impl Backing for HiddenFile {
    fn extend(&self, words: Range<usize>) -> bool {
        let Ok(file) = reopen(&self.path, self.inode) else { return false };
        let (start, length) = (words.start as u64 * 8, words.len() as u64 * 8);
        // A nearly full disk may have allocated a part. Give that back, since the recording needs it more.
        reserve(&file, start, length).inspect_err(|_| _ = file.set_len(start)).is_ok()
    }
}

impl Pool<'static> {
    /// Creates the hidden file, which stays mapped and locked until the process ends.
    /// Events that wait for the writer may take `total_bytes`, in the file or in memory.
    pub fn create(path: &Path, owner: Owner, total_bytes: usize) -> io::Result<Self> {
        let budget_pages = (total_bytes / 8 / PAGE_WORDS).max(1);
        let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
        // The lock tells readers that the process is alive, and the mapping keeps it held once the file is closed. On a
        // file system without locks, a reader's own attempt fails too, so it leaves the recording alone.
        let _ = file.lock();
        reserve(&file, 0, file_words(1) as u64 * 8)?;
        let map = map_ahead(&file, 0, file_words(MAX_FILE_PAGES) as u64 * 8)?;
        // Reading ahead would hold a thread of the program for milliseconds, as it first touches a page.
        _ = map.advise(memmap2::Advice::Random);
        let words = shared_words(map);
        let backing = HiddenFile { path: path.into(), inode: file.metadata()?.ino() };
        let spare = anonymous_words((budget_pages + EXTRA_PAGES) * PAGE_WORDS)?;
        let mut pool = Self::new(words, 1, Some(Box::new(backing)), spare, budget_pages * PAGE_WORDS);
        pool.path = path.into();
        pool.header(Header::Source).store(owner.source.0, Relaxed);
        pool.header(Header::Clock).store(owner.clock, Relaxed);
        pool.header(Header::Pid).store(owner.pid.into(), Relaxed);
        pool.header(Header::Words).store(file_words(1) as u64, Relaxed);
        pool.header(Header::Signature).store(SIGNATURE, Release);
        Ok(pool)
    }

    /// The path of the hidden file.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl<'a> Pool<'a> {
    /// A pool over a copy of a hidden file. None if `file` is something else, or is incomplete.
    pub(super) fn from_copy(file: &'a mut Vec<AtomicU64>) -> Option<Self> {
        let header = |word: Header| Some(file.get(word as usize)?.load(Relaxed));
        let whole = file.get(..usize::try_from(header(Header::Words)?).ok()?)?;
        match header(Header::Signature)? {
            SIGNATURE => file.truncate(whole.len()),
            FIRST_SIGNATURE => *file = from_first_layout(whole)?,
            _ => return None,
        }
        Self::of_other_process(file)
    }

    /// Makes readers ignore the hidden file, since it may be left in a folder where nothing can be removed.
    pub fn invalidate(&self) {
        self.header(Header::Signature).store(0, Release);
    }

    /// Read by [`super::read_reply`].
    pub fn reply(&self, ControlReply { serial, is_paused }: ControlReply) {
        self.header(Header::Paused).store(is_paused.into(), Relaxed);
        self.header(Header::AppliedSerial).store(serial, Release);
    }
}

/// Blocks and checkpoints have the same contents in both layouts. Only their offsets differ.
fn from_first_layout(old: &[AtomicU64]) -> Option<Vec<AtomicU64>> {
    fn copy<'a>(from: &[AtomicU64], to: impl IntoIterator<Item = &'a AtomicU64>) {
        from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
    }
    let (checkpoints, blocks) = old.get(HEADER_WORDS..)?.split_at_checked(2 * FIRST_CHECKPOINT_WORDS)?;
    let new: Vec<_> = (0..file_words(MAX_FILE_PAGES)).map(|_| AtomicU64::new(0)).collect();
    let pool = Pool::of_other_process(&new)?;
    for (generation, words) in (0..).zip(checkpoints.chunks(FIRST_CHECKPOINT_WORDS)) {
        copy(words, pool.checkpoint_words(generation));
    }
    for (page, words) in blocks.chunks_exact(PAGE_WORDS).take(MAX_FILE_PAGES).enumerate() {
        let block = pool.block(page, 0, UNITS_PER_PAGE);
        copy(words, block.words);
        if block.ticket() != 0 {
            pool.publish(&block);
        }
    }
    copy(&old[..=Header::BlockCount as usize], &new);
    drop(pool);
    Some(new)
}

/// The hidden file of a recording.
pub fn slots_path(recording: &Path) -> PathBuf {
    let mut name = std::ffi::OsString::from(".");
    name.extend([recording.file_name().unwrap_or_default(), ".slots".as_ref()]);
    recording.with_file_name(name)
}

/// The name of the recording whose hidden file has this name.
pub(crate) fn recording_name(hidden: &str) -> Option<&str> {
    hidden.strip_prefix('.')?.strip_suffix(".slots").filter(|name| name.ends_with(".cuflow"))
}

/// The same number for all processes on one boot of one machine, which share their monotonic clock.
pub fn boot_clock() -> u64 {
    let Ok(boot) = std::fs::read("/proc/sys/kernel/random/boot_id") else { return 0 };
    // A container may be given a clock that is offset from its host's.
    let offsets = std::fs::read("/proc/self/timens_offsets").unwrap_or_default();
    let (first, second) = boot.split_at(boot.len() / 2);
    u64::from(crc32fast::hash(first)) << 32 | u64::from(crc32fast::hash(&[second, &offsets].concat()))
}
