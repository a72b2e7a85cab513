//! The `.cuflow` file inside an archive, decompressed a frame at a time as it is asked for.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cuflow_format::Fault;

use crate::frames::Frame;

/// Enough for each thread to keep one partly read frame of every common kind of chunk.
const CACHED_BYTES_PER_THREAD: u64 = 4 << 20;
const CACHED_FRAMES_PER_THREAD: usize = 16;

/// The most recently used come last. All archives share it, so that a thousand take no more memory than one.
static CACHE: Mutex<VecDeque<Cached>> = Mutex::new(VecDeque::new());

pub type Compressed = Arc<dyn FileExt + Send + Sync>;

struct Cached {
    file: Compressed,
    frame: Frame,
    slot: Slot,
}

type Slot = Arc<OnceLock<Result<Vec<u8>, Fault>>>;

pub struct Content {
    pub file: Compressed,
    /// In order, and with no gaps in their content.
    pub frames: Vec<Frame>,
}

impl Content {
    pub fn length(&self) -> u64 {
        self.frames.last().map_or(0, Frame::content_end)
    }

    /// The frame that holds this offset of the content.
    pub fn frame_at(&self, offset: u64) -> Option<&Frame> {
        self.frames.get(self.frames.partition_point(|frame| frame.content_end() <= offset))
    }

    /// The bytes must lie in one frame.
    pub fn bytes(&self, offset: u64, length: u64) -> Result<Vec<u8>, Fault> {
        let frame = self.frame_at(offset).filter(|frame| length <= frame.content_end() - offset);
        let frame = frame.ok_or(Fault::Malformed("a chunk reaches past its frame"))?;
        let slot = self.slot(frame);
        let content = slot.get_or_init(|| frame.read(&*self.file)).as_ref().map_err(Fault::clone)?;
        Ok(content[(offset - frame.content_offset) as usize..][..length as usize].to_vec())
    }

    fn slot(&self, frame: &Frame) -> Slot {
        let threads = rayon::current_num_threads();
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        let is_wanted = |cached: &Cached| cached.frame == *frame && Arc::ptr_eq(&cached.file, &self.file);
        if let Some(cached) = cache.iter().rposition(is_wanted).and_then(|index| cache.remove(index)) {
            let slot = cached.slot.clone();
            cache.push_back(cached);
            return slot;
        }
        let (slot, mut bytes) = (Slot::default(), cache.iter().map(|cached| cached.frame.content_length).sum::<u64>());
        let mut evicted = Vec::new();
        while cache.len() > CACHED_FRAMES_PER_THREAD * threads || bytes > CACHED_BYTES_PER_THREAD * threads as u64 {
            bytes -= cache.front().map_or(0, |cached| cached.frame.content_length);
            evicted.extend(cache.pop_front());
        }
        cache.push_back(Cached { file: self.file.clone(), frame: *frame, slot: slot.clone() });
        // Freeing a frame may wait for the thread that allocated it, so it comes after this.
        drop(cache);
        slot
    }
}

impl Drop for Content {
    fn drop(&mut self) {
        CACHE.lock().unwrap_or_else(PoisonError::into_inner).retain(|cached| !Arc::ptr_eq(&cached.file, &self.file));
    }
}

/// Lets the archive's index be read by the same code as a plain file's.
impl FileExt for Content {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        buffer.copy_from_slice(&self.bytes(offset, buffer.len() as u64).map_err(io::Error::other)?);
        Ok(buffer.len())
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
