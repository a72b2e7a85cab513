//! Takes any bytes the whole way that a command would: open or import, count, export, report and archive.

#![no_main]

use std::io::{self, Write};

use cuflow_archive::{Archive, Source};
use cuflow_convert::{Conversion, Format};
use cuflow_format::{ChunkHeader, Store, TraceFile};
use cuflow_report::{Report, SECTIONS};
use cuflow_timeline::{Input, TimeBound, Selection, Timeline};

libfuzzer_sys::fuzz_target!(
    init: rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap(),
    |bytes: &[u8]| read(bytes).unwrap()
);

fn read(bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(&if bytes.starts_with(b"\x89CUFLOW") { resealed(bytes) } else { bytes.to_vec() })?;
    let path = file.path().to_owned();
    let store: Box<dyn Store> = if let Ok(recording) = cuflow_job::open_recording(&path) {
        Box::new(recording)
    } else if let Ok(archive) = Archive::open(&path) {
        Box::new(archive)
    } else if let Ok(imported) = cuflow_import::import(&path, |_, _| {}) {
        Box::new(imported)
    } else {
        return Ok(());
    };

    let (sources, mut packed) = ([Source { name: "input".into(), store: &*store }], tempfile::tempfile()?);
    cuflow_archive::write(&sources, &[], &mut packed, &|_| {})?;
    let archive = Archive::from_file(packed, &path).map_err(io::Error::other)?;
    // Two chunks can be forged to have one checksum, but a fuzzer that is given the checksums will not do it.
    archive.holds(&sources, &|_| {}).map_err(io::Error::other)?;

    let timeline = Timeline::new(vec![Input { path, store }]);
    let later_half = Selection { from: Some(TimeBound::SinceStart(timeline.span().end / 2)), ..Selection::default() };
    let (view, format) = match bytes.len() % 3 {
        0 => (timeline.everything(), Format::Perfetto),
        1 => (timeline.everything(), Format::Json),
        _ => (timeline.select(&later_half).unwrap_or_else(|_| timeline.everything()), Format::Json),
    };
    view.counts(&|_| {});
    view.endings();
    Conversion::new(&view, &|_| {}).write(format, &mut io::sink(), &|_| {})?;
    let report = Report::new(&view, &view.plan(&|_| {}), &Vec::from_iter(SECTIONS), &|_| {});
    report.tables.iter().try_for_each(|table| table.write_csv(io::sink()))?;
    Ok(())
}

/// Makes each chunk reach to the next mark and gives it the right checksums, so that changes reach the decoder.
fn resealed(bytes: &[u8]) -> Vec<u8> {
    let mut sealed = bytes.to_vec();
    let end = bytes.len()
        - if bytes[bytes.len().saturating_sub(16)..].starts_with(b"\xCFend") { 16.min(bytes.len()) } else { 0 };
    let marks: Vec<_> = memchr::memmem::find_iter(&bytes[..end], b"\xCFchk").chain([end]).collect();
    for pair in marks.windows(2) {
        let Some((header, payload)) = sealed[pair[0]..pair[1]].split_at_mut_checked(ChunkHeader::SIZE) else {
            continue;
        };
        header[8..12].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        header[56..60].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        let own = crc32fast::hash(&header[..60]);
        header[60..].copy_from_slice(&own.to_le_bytes());
    }
    sealed
}
