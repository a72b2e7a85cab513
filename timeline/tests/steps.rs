//! Steps in a trace with more launches than are ever held at once. tests/test_steps.py has the smaller cases.

use cuflow_format::{Call, Correlation, Encoder, Interval, Kernel, SourceId, TraceFile, Writer};
use cuflow_timeline::{Input, StepOrigin, Timeline};

const STEPS: i64 = 2700;
const LAUNCHES: i64 = 100;
const EACH: i64 = 10;
/// The GPU runs this many launches behind, and so across many chunks' edges.
const LAG: i64 = 700;

#[test]
fn a_cycle_from_the_middle_cuts_every_step() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("long.cuflow");
    let mut writer = Writer::new(std::fs::File::create(&path)?)?;
    let mut process = Encoder::new(SourceId(1));
    for launch in 0..STEPS * LAUNCHES {
        let (at, correlation) = (launch * EACH, Some(Correlation(launch as u64 + 1)));
        let name = process.symbol([&b"embed"[..], b"even", b"odd"][(launch % LAUNCHES).min(1 + launch % 2) as usize]);
        process.push(Call { time: Interval::new(at, at + 5), correlation, ..Call::default() });
        let time = Interval::new(at + LAG * EACH, at + (LAG + 1) * EACH);
        process.push(Kernel { time, correlation, name, ..Kernel::default() });
        if launch % 9973 == 0 {
            process.write_all(&mut writer)?;
        }
    }
    process.write_all(&mut writer)?;
    writer.finish()?;

    let timeline = Timeline::new(vec![Input { store: Box::new(TraceFile::open(&path)?), path }]);
    let steps = timeline.everything().steps().remove(0).steps;
    assert_eq!((&steps.origin, steps.all.len()), (&StepOrigin::Inferred(LAUNCHES as usize), STEPS as usize));
    let length = LAUNCHES * EACH;
    for (step, number) in steps.all.iter().zip(0..) {
        assert_eq!((step.launches.start, step.time.end), (number * length, (number + 1) * length + LAG * EACH));
    }
    Ok(())
}
