//! What stands before the events. Its keys are torch.profiler's, which HolisticTraceAnalysis reads.

use cuflow_format::{Batch, Device};
use cuflow_timeline::{Process, View};

use super::json::Json;
use crate::JSON_SIGNATURE;
use crate::fields::Field;

pub fn opening(view: &View) -> Vec<u8> {
    let mut json = Json::default();
    json.raw(JSON_SIGNATURE).raw(",\n\"schemaVersion\": 1,\n\"displayTimeUnit\": \"ns\"");
    let with_gpu = view.processes().find(|process| !process.devices.is_empty());
    let mut ranked = view.processes().filter(|process| process.rank.is_some());
    let first = ranked.next();
    // A file of several ranks is no one rank's.
    if ranked.all(|other| Some(other.rank) == first.map(|first| first.rank)) {
        // HolisticTraceAnalysis finds the rank with a pattern that needs the space.
        json.raw(",\n\"distributedInfo\": {\"rank\": ").int(first.and_then(|process| process.rank).unwrap_or(0));
        if let Some(size) = first.and_then(|process| process.world_size) {
            json.raw(", \"world_size\": ").int(size);
        }
        json.raw("}");
        with_gpu.inspect(|process| devices(&mut json, process));
    }
    if let Some(start) = view.timeline().wall_start() {
        json.raw(",\n\"baseTimeNanoseconds\": ").int(start);
    }
    // Every event then starts with a comma, so slabs need not know which comes first.
    json.raw(",\n\"traceEvents\": [\n{\"ph\":\"M\",\"name\":\"trace_source\",\"args\":{\"name\":\"cuflow\"}}");
    json.0
}

fn devices(json: &mut Json, process: &Process) {
    json.raw(",\n\"deviceProperties\": [");
    for batch in process.devices.values() {
        device(json.comma().raw("{"), batch);
        json.raw("}");
    }
    json.raw("]");
}

fn device(json: &mut Json, batch: &Batch<Device>) {
    let device = batch.rows[0];
    json.field("id", Field::count(device.id)).field("name", Field::Text(batch.text(device.name)));
    let threads = u64::from(device.warp_size) * u64::from(device.warps_per_multiprocessor);
    let known = [
        ("totalGlobalMem", device.memory_bytes),
        ("numSms", device.multiprocessors.into()),
        ("warpSize", device.warp_size.into()),
        ("maxThreadsPerMultiprocessor", threads),
        ("regsPerMultiprocessor", device.registers_per_multiprocessor.into()),
        ("sharedMemPerMultiprocessor", device.shared_bytes_per_multiprocessor.into()),
        ("computeMajor", device.compute_major.into()),
    ];
    for (key, value) in known.into_iter().filter(|&(_, value)| value != 0) {
        json.field(key, Field::count(value));
    }
    if device.compute_major != 0 {
        json.field("computeMinor", Field::count(device.compute_minor));
    }
    for arg in batch.args(device.args) {
        json.field(batch.text(arg.key), Field::of(arg.value, |text| batch.text(text)));
    }
}
