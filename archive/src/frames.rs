//! One zstd frame: where it lies, and its bytes to and from zstd.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;

use cuflow_format::{ChunkHeader, Damage, Fault, layout};
use zstd::bulk::Decompressor;

pub const MAGIC: [u8; 4] = 0xFD2F_B528u32.to_le_bytes();
pub const MAX_CONTENT_BYTES: u64 = layout::MAX_CHUNK_BYTES as u64;

const READ_BYTES: u64 = 32 << 10;
const DOES_NOT_DECOMPRESS: Fault = Fault::Malformed("a frame does not decompress");
const LEVEL: i32 = 3;
/// zstd allocates the window that a frame asks for. 8 MiB serves every level up to 19.
const MAX_WINDOW_LOG: u32 = 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub offset: u64,
    pub length: u64,
    pub content_offset: u64,
    pub content_length: u64,
}

impl Frame {
    pub fn content_end(&self) -> u64 {
        self.content_offset + self.content_length
    }

    pub fn damage(&self, fault: Fault) -> Damage {
        Damage { offset: self.offset, length: self.length, fault }
    }

    pub fn read(&self, file: &dyn FileExt) -> Result<Vec<u8>, Fault> {
        thread_local!(static CONTEXT: RefCell<Decompressor<'static>> = RefCell::default());
        let not_as_listed = Fault::Malformed("a frame is not the one listed");
        if self.length > 2 * self.content_length + READ_BYTES {
            return Err(not_as_listed);
        }
        // In one read, since a file that is not held open is opened for each.
        let mut compressed = vec![0; self.length as usize];
        file.read_exact_at(&mut compressed, self.offset)?;
        let mut content = Vec::with_capacity(self.content_length as usize);
        let length = CONTEXT.with_borrow_mut(|context| context.decompress_to_buffer(&compressed, &mut content));
        if length.map_err(|_| DOES_NOT_DECOMPRESS)? as u64 == self.content_length {
            Ok(content)
        } else {
            Err(not_as_listed)
        }
    }
}

/// `content` is whole chunks, or else a header or trailer.
pub fn compress(content: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), LEVEL)?;
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some(content.len() as u64))?;
    let (mut start, mut done) = (0, 0);
    while let Ok(header) = ChunkHeader::parse(&content[start..]) {
        let chunk = &content[start..][..header.total_bytes() as usize];
        for end in layout::plane_ends(chunk) {
            encoder.write_all(&content[done..start + end])?;
            // A flush ends zstd's block, so each byte plane gets its own Huffman table.
            encoder.flush()?;
            done = start + end;
        }
        start += chunk.len();
    }
    encoder.write_all(&content[done..])?;
    encoder.finish()
}

/// The content of the frame at `offset`, and the frame's length. Memory grows with what comes out, up to `limit`.
pub fn decompress(file: &File, offset: u64, limit: u64) -> Result<(Vec<u8>, u64), Fault> {
    let (mut decoder, mut content) = (decoder(file, offset)?, Vec::new());
    decoder.by_ref().take(limit + 1).read_to_end(&mut content).map_err(|error| match error.kind() {
        io::ErrorKind::Other => DOES_NOT_DECOMPRESS,
        _ => error.into(),
    })?;
    if content.len() as u64 > limit {
        return Err(Fault::Malformed("a frame is too large to read in place; try `zstd -d`"));
    }
    let input = decoder.finish();
    Ok((content, input.get_ref().offset - input.buffer().len() as u64 - offset))
}

/// As much of the first `length` bytes of content as can be had.
pub fn first_bytes(file: &File, length: u64) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    _ = decoder(file, 0)?.take(length).read_to_end(&mut content);
    Ok(content)
}

type Decoder<'a> = zstd::Decoder<'static, BufReader<Cursor<'a>>>;

fn decoder(file: &dyn FileExt, offset: u64) -> io::Result<Decoder<'_>> {
    let input = BufReader::with_capacity(READ_BYTES as usize, Cursor { file, offset });
    let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    Ok(decoder)
}

/// Up to `length` bytes: fewer at the end of the file.
pub fn read_bytes(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Cursor { file, offset }.take(length).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Threads share the file, and so cannot share its position.
struct Cursor<'a> {
    file: &'a dyn FileExt,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
