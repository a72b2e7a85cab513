//! cuflow's own Chrome export. `tests/test_import.py` checks this against what the converter really writes.

use crate::support::*;

pub const SAMPLE: &str = include_str!("../inputs/export.json");

#[test]
fn an_export_gives_back_the_events_that_it_was_made_from() {
    let expected = r#"
        Process 100 host="node-7" rank=1 name="python train.py" producer="cuflow export" | exporter: "cuflow" | schemaVersion: 1
        Process 200 producer="cuflow export"
        Anchor 100 time=1000 wall=1790000000000001000
        Anchor 200 time=1000 wall=1790000000000001000
        Label 100 subject=Domain id=2147483648 name="NCCL"
        Label 100 subject=Stream id=7 parent=0 name="compute"
        Label 100 subject=Stream id=-2 parent=0 name="Unified memory migrations"
        Call 100 time=1000..2000 correlation=5 thread=100 name="cudaGraphLaunch" result=700
        Kernel 200 time=0..0 correlation=5 queue=1/1/7/0 name="void scale<float>(float*)" launch=[4,1,1]/[32,1,1]/16/64/128/8/[2,1,1]
        GraphRun 100 time=3000..5000 correlation=5 queue=0/1/7/2
        Range 100 time=0..9000 thread=100 open=true name="step" domain=2147483648 category=4 payload=0.5 color=4278255360
        Range 100 time=1000..3000 thread=100 name="across" style=Free end_thread=101
        Span 100 time=6000..7000 track=-2 name="Migration HtoD" category="unified_memory" device=0 | bytes: 4096
        Counter 100 time=1000..1000 name="Device memory" value=512 unit="bytes" device=0"#;
    assert_lines(&import(SAMPLE), &[], expected);
}
