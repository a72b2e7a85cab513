//! What stands before the events. Its keys are torch.profiler's, which HolisticTraceAnalysis reads.

use cuflow_format::{Batch, Device};
use cuflow_timeline::{Process, View};

use super::json::Json;
use crate::JSON_SIGNATURE;
use crate::fields::Field;
use crate::perfetto::has_many_ranks;

pub fn opening(view: &View) -> Vec<u8> {
    let mut json = Json::default();
    json.raw(JSON_SIGNATURE).raw(",\n\"schemaVersion\": 1,\n\"displayTimeUnit\": \"ns\"");
    // A file of several ranks is no one rank's.
    if !has_many_ranks(view) {
        let with_gpu = view.processes().find(|process| !process.devices.is_empty());
        let main = view.processes().next().filter(|first| first.rank.is_some()).or(with_gpu);
        main.or(view.processes().next()).inspect(|process| job(&mut json, process));
        with_gpu.inspect(|process| devices(&mut json, process));
    }
    if let Some(start) = view.timeline().wall_start() {
        json.raw(",\n\"baseTimeNanoseconds\": ").int(start);
    }
    // With one event here, every other starts with a comma, so slabs need not know which comes first.
    json.raw(",\n\"traceEvents\": [\n{\"ph\":\"M\",\"name\":\"trace_source\",\"cat\":\"cuflow\",\"pid\":0,\"tid\":0");
    // HolisticTraceAnalysis keeps event numbers in the narrowest type that holds the correlation ids, and under
    // pandas 3 fails if they do not fit. It takes this for an event; viewers pass over it.
    json.raw(",\"ts\":").time(if view.span().is_timed() { view.span().start } else { 0 }).raw(",\"dur\":0");
    json.raw(",\"args\":{\"name\":\"cuflow\",\"correlation\":").int(i32::MAX).raw("}}");
    json.0
}

/// The rank, and what an imported file said at its top level.
fn job(json: &mut Json, process: &Process) {
    const WRITTEN: [&str; 7] = [
        "exporter",
        "schemaVersion",
        "displayTimeUnit",
        "baseTimeNanoseconds",
        "traceEvents",
        "deviceProperties",
        "host_name",
    ];
    let mut distributed = serde_json::Map::new();
    let mut rest = Json::default();
    if let Some(batch) = &process.description {
        for arg in batch.args(batch.rows[0].args) {
            match (batch.text(arg.key), Field::of(arg.value, |text| batch.text(text))) {
                ("distributedInfo", Field::Json(known)) => {
                    distributed = serde_json::from_str(known).unwrap_or_default()
                }
                (key, _) if key == "distributedInfo" || WRITTEN.contains(&key) => {}
                (key, value) => _ = rest.field(key, value),
            }
        }
    }
    distributed.remove("rank");
    distributed.extend(process.world_size.map(|size| ("world_size".into(), size.into())));
    // HolisticTraceAnalysis finds the rank with a pattern that needs the space.
    json.raw(",\n\"distributedInfo\": {\"rank\": ").int(process.rank.unwrap_or(0));
    distributed.iter().for_each(|(key, value)| _ = json.field(key, Field::Json(&value.to_string())));
    json.raw("}").raw(&rest.0);
    if !process.host.is_empty() {
        json.field("host_name", Field::Text(&process.host));
    }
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
