//! The bytes depend on the trace alone.

use std::io;

use cuflow_convert::{Conversion, Format};
use cuflow_format::{Call, Correlation, Encoder, Interval, Kernel, Memcpy, Queue, Range, SourceId, TraceFile, Writer};
use cuflow_timeline::{Input, Timeline};

/// Each is four events.
const LAUNCHES: [i64; 3] = [20_000, 3, 500];

fn timeline() -> io::Result<Timeline> {
    let mut writer = Writer::new(tempfile::tempfile()?)?;
    for (launches, source) in LAUNCHES.into_iter().zip(1..) {
        let mut process = Encoder::new(SourceId(source));
        for number in 0..launches {
            let (at, correlation) = (number * 100, Some(Correlation(number as u64)));
            let queue = Queue { stream: number as u32 % 5, ..Queue::default() };
            let name = process.symbol(format!("kernel_{}", number % 37).as_bytes());
            let time = Interval::new(at + number * 7919 % 90_000, at + 90_100);
            process.push(Call { time: Interval::new(at, at + 30), correlation, thread: number % 3, ..Call::default() });
            process.push(Kernel { time, correlation, queue, name, ..Kernel::default() });
            process.push(Memcpy { time, correlation, queue, bytes: number as u64, ..Memcpy::default() });
            process.push_with(|ranges| Range {
                time: Interval::new(at, at + 450),
                name: ranges.text(number.to_string()),
                ..Range::default()
            });
        }
        process.write_all(&mut writer)?;
    }
    let path = std::path::PathBuf::from("busy.cuflow");
    let store = Box::new(TraceFile::from_file(writer.finish()?, &path).map_err(io::Error::other)?);
    Ok(Timeline::new(vec![Input { path, store }]))
}

#[test]
fn any_thread_count_writes_the_same_bytes() {
    for format in [Format::Perfetto, Format::Json] {
        let [one, many] = [1, 5].map(|threads| {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                let (timeline, mut bytes) = (timeline().unwrap(), Vec::new());
                let written = Conversion::new(&timeline.everything(), &|_| {}).write(format, &mut bytes, &|_| {});
                assert_eq!(written.unwrap().events, 4 * LAUNCHES.iter().sum::<i64>() as u64);
                bytes
            })
        });
        assert!(one == many, "{format:?}");
    }
}
