//! Other producers' Chrome JSON.

use crate::support::*;

const WORK: &[&str] = &["Call", "Kernel", "Memcpy", "Memset", "Flow", "Note"];

pub const ASCEND: &str = r#"[
    {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 100, "tid": 100, "ts": "10.000", "dur": 10},
    {"ph": "X", "cat": "enqueue", "name": "Enqueue@mm", "pid": 100, "tid": 100, "ts": "12.000", "dur": 1, "args": {"correlation_id": 7}},
    {"ph": "X", "name": "MatMulV2", "pid": 900, "tid": 2, "ts": "30.500", "dur": 20, "args": {"Task Type": "AI_CORE", "connection_id": 40}},
    {"ph": "X", "name": "NOTIFY_WAIT", "pid": 900, "tid": 2, "ts": "51", "dur": 2, "args": {"Task Type": "NOTIFY_WAIT"}},
    {"ph": "X", "name": "Node@launch", "pid": 800, "tid": 101, "ts": "22", "dur": 2, "args": {"connection_id": 40}},
    {"ph": "X", "cat": "dequeue", "name": "Dequeue@mm", "pid": 100, "tid": 101, "ts": "21", "dur": 5, "args": {"correlation_id": 7}},
    {"ph": "s", "cat": "async_npu", "name": "torch_to_npu", "id": 1, "pid": 100, "tid": 100, "ts": "10.000"},
    {"ph": "f", "cat": "async_npu", "name": "torch_to_npu", "id": 1, "pid": 900, "tid": 2, "ts": "30.500", "bp": "e"}]"#;

pub const ONNX: &str = r#"[
    {"ph": "X", "cat": "Node", "name": "conv_kernel_time", "pid": 50, "tid": 50, "ts": 10, "dur": 50, "args": {"op_name": "Conv"}},
    {"ph": "X", "cat": "Kernel", "name": "MemcpyHostToDevice", "pid": -1, "tid": -1, "ts": 20, "dur": 30,
     "args": {"op_name": "Conv", "stream": "7", "grid_x": "-1", "grid_y": "-1", "grid_z": "-1"}},
    {"ph": "X", "cat": "Kernel", "name": "conv_fwd", "pid": -1, "tid": -1, "ts": 70, "dur": 100, "args": {"op_name": "Conv",
     "stream": "7", "grid_x": "4", "grid_y": "2", "grid_z": "1", "block_x": "32", "block_y": "1", "block_z": "1"}}]"#;

pub const MTIA: &str = r#"[
    {"ph": "X", "cat": "mtia_runtime", "name": "enqueueCommand", "pid": 100, "tid": 100, "ts": 10, "dur": 2, "args": {"correlation": 1}},
    {"ph": "X", "cat": "mtia_ccp_events", "name": "pe_exe", "pid": 0, "tid": 3, "ts": 20, "dur": 5,
     "args": {"correlation": 1, "device": 0, "stream": 3}},
    {"ph": "X", "cat": "mtia_ccp_events", "name": "event_wait", "pid": 0, "tid": 3, "ts": 25, "dur": 5, "args": {"device": 0, "stream": 3}},
    {"ph": "X", "cat": "mtia_ccp_events", "name": "dma_request", "pid": 0, "tid": 3, "ts": 30, "dur": 5,
     "args": {"device": 0, "stream": 3, "direction": "host_to_device", "size": 64}}]"#;

#[test]
fn an_ascend_task_is_linked_to_the_launch_in_its_operator() {
    let expected = r#"
        Call 100 time=12000..13000 correlation=7 thread=100 name="Enqueue@mm"
        Kernel 100 time=30500..50500 correlation=7 queue=0/0/2/0 name="MatMulV2" | Task Type: "AI_CORE" | connection_id: 40"#;
    assert_lines(&import(ASCEND), WORK, expected);
}

#[test]
fn at_ascends_default_level_arrows_link_tasks_and_a_collective_is_one_kernel() {
    let trace = r#"[
    {"ph": "X", "cat": "enqueue", "name": "Enqueue@Hccl", "pid": 100, "tid": 100, "ts": "12", "dur": 1, "args": {"correlation_id": 7}},
    {"ph": "X", "cat": "dequeue", "name": "Dequeue@Hccl", "pid": 100, "tid": 101, "ts": "21", "dur": 5, "args": {"correlation_id": 7}},
    {"ph": "s", "cat": "HostToDevice", "name": "h", "id": "263", "pid": 102401, "tid": 101, "ts": "22"},
    {"ph": "X", "name": "SDMA", "pid": 102433, "tid": 4, "ts": "30", "dur": 2, "args": {"Task Type": "SDMA", "connection_id": 40}},
    {"ph": "X", "name": "hcom_allReduce__271_0_1", "pid": 102465, "tid": 0, "ts": "30", "dur": 20, "args": {"connection_id": 40}},
    {"ph": "f", "cat": "HostToDevice", "name": "h", "id": "263", "pid": 102465, "tid": 0, "ts": "30", "bp": "e"}]"#;
    let expected = r#"
        Call 100 time=12000..13000 correlation=7 thread=100 name="Enqueue@Hccl"
        Kernel 100 time=30000..50000 correlation=7 queue=0/0/1000/0 name="hcom_allReduce" | connection_id: 40"#;
    assert_lines(&import(trace), WORK, expected);
}

#[test]
fn onnx_runtime_has_copies_and_its_work_is_linked_to_nodes() {
    let expected = r#"
        Call 50 time=20000..20000 correlation=1 thread=50 name="(launch)"
        Call 50 time=59999..59999 correlation=2 thread=50 name="(launch)"
        Kernel 50 time=70000..170000 correlation=2 queue=0/0/7/0 name="conv_fwd" launch=[4,2,1]/[32,1,1]/0/0/0/0/[0,0,0] | op_name: "Conv"
        Memcpy 50 time=20000..50000 correlation=1 queue=0/0/7/0 direction=HostToDevice | name: "MemcpyHostToDevice" | op_name: "Conv""#;
    assert_lines(&import(ONNX), WORK, expected);
}

#[test]
fn mtia_has_kernels_and_copies_and_a_wait_is_neither() {
    let expected = r#"
        Call 100 time=10000..12000 correlation=1 thread=100 name="enqueueCommand"
        Kernel 100 time=20000..25000 correlation=1 queue=0/0/3/0 name="pe_exe"
        Memcpy 100 time=30000..35000 queue=0/0/3/0 bytes=64 direction=HostToDevice | name: "host_to_device""#;
    assert_lines(&import(MTIA), WORK, expected);
}

#[test]
fn xpu_calls_launch_kernels() {
    let json = r#"[
        {"ph": "X", "cat": "xpu_runtime", "name": "urEnqueueKernelLaunch", "pid": 100, "tid": 100, "ts": 10, "dur": 2, "args": {"correlation": 1}},
        {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 64, "ts": 20, "dur": 5, "args": {"correlation": 1, "device": 0}}]"#;
    let expected = r#"
        Call 100 time=10000..12000 correlation=1 thread=100 name="urEnqueueKernelLaunch"
        Kernel 100 time=20000..25000 correlation=1 queue=0/0/64/0 name="gemm""#;
    assert_lines(&import(json), WORK, expected);
}

#[test]
fn the_range_profilers_ranges_are_kernels_in_the_order_of_launching() {
    let json = r#"[
        {"ph": "X", "cat": "cuda_profiler_range", "name": "a", "pid": 0, "tid": 0, "ts": 1, "dur": 10, "args": {"flops": 8}},
        {"ph": "X", "cat": "cuda_profiler_range", "name": "b", "pid": 0, "tid": 0, "ts": 11, "dur": 10},
        {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 100, "tid": 100, "ts": 5, "dur": 1, "args": {"correlation": 9}},
        {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 100, "tid": 100, "ts": 2, "dur": 1, "args": {"correlation": 4}}]"#;
    let expected = r#"
        Kernel 100 time=1000..11000 correlation=4 name="a" | flops: 8
        Kernel 100 time=11000..21000 correlation=9 name="b"
        Note 100 text="the range profiler measures counters and no times; it divides the run evenly among the kernels""#;
    assert_lines(&import(json), &["Kernel", "Note"], expected);
}

#[test]
fn a_rocm_copy_has_the_size_that_its_call_gives() {
    let json = r#"[
        {"ph": "X", "cat": "cuda_runtime", "name": "hipMemcpyWithStream", "pid": 100, "tid": 100, "ts": 1, "dur": 9,
         "args": {"correlation": 1, "size": 4096}},
        {"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy HtoD", "pid": 2, "tid": 0, "ts": 5, "dur": 2, "args": {"correlation": 1}}]"#;
    assert_eq!(rows::<cuflow_format::Memcpy>(&import(json))[0].bytes, 4096);
}

#[test]
fn decimal_commas_and_windows_paths_are_read_as_meant() {
    let json = r#"[{"ph": "X", "cat": "user_annotation", "name": "torch\nn\functional.py(12): relu", "pid": 1, "tid": 1,
        "ts": 10,250, "dur": 2,5, "args": {"dims": [1,250]}}]"#;
    let expected = r#"
        Span 1 time=10250..12750 track=1 name="torch\\nn\\functional.py(12): relu" category="user_annotation" role=Annotation | dims: [1,250]"#;
    assert_lines(&import(json), &["Span", "Range", "Note"], expected);
}

#[test]
fn viztracer_gives_its_base_time_and_says_when_it_dropped_events() {
    let json = r#"{"traceEvents": [{"ph": "X", "cat": "fee", "name": "main", "pid": 1, "tid": 1, "ts": 5, "dur": 1}],
        "viztracer_metadata": {"overflow": true, "baseTimeNanoseconds": 1790000000000000000}}"#;
    let expected = r#"
        Anchor 1 time=5000 wall=1790000000000005000
        Note 1 kind=Incomplete text="VizTracer's buffer was full, and it dropped the earliest events""#;
    assert_lines(&import(json), &["Anchor", "Note"], expected);
}
