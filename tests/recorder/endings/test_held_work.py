"""What the recorder learns beside events: stuck work, external ids, and where graphs were captured."""

import json

import pytest
from jobs import eventually
from recorded import Recording
from support import check, cuflow


def test_stuck_work_is_named_in_every_segment_and_forgotten_once_it_ends(run, start_job):
    job = start_job("--rotate", "700ms")
    job.do("""
        gpu.launch(3)
        start = time.monotonic_ns()
        for name in b'stuck', b'behind', b'behind':
            gpu.launch(name=name, times=(0, 0), is_unfinished=True)
    """)
    eventually(lambda: len(list(run.glob("*-0*.cuflow"))) >= 3)
    newest = sorted(run.glob("*-0*.cuflow"))[-1]
    for inputs in [run], [newest, *run.glob(f"*-{job.process.pid}.cuflow")]:
        (stream,) = check(*inputs, status=1)["waiting"]["groups"][0]["processes"][0]["streams"]
        assert (stream["name"], stream["queued"]) == ("stuck", [{"name": "behind", "count": 2}])
    job.do(
        "for at in start, start + 9, start + 18: gpu.cupti.double_finish(ctypes.c_uint64(at), ctypes.c_uint64(at + 9))"
    )
    job.end()
    assert Recording(run).counts("kernels", "untimed", "hung", "waiting") == (6, 0, False, None)


def hang_with_cupti_stuck(job):
    job.do("""
        gpu.cupti.double_hold_flushes(True), time.sleep(0.3)
        gpu.launch(100)
        start = time.monotonic_ns()
        gpu.launch(name=b'stuck', times=(0, 0), is_unfinished=True)
    """)


@pytest.mark.parametrize("ending", ["alive", "kill", "exit"])
def test_a_hang_is_named_though_cupti_never_answers(run, start_job, ending):
    job = start_job()
    hang_with_cupti_stuck(job)
    eventually(lambda: any("did not answer" in note for note in check(run, status=None)["notes"]))
    eventually(lambda: "stuck" in str(check(run, status=None)["waiting"]))
    # Neither the program's own calls nor a snapshot wait for CUPTI.
    job.do("import cuflow; cuflow.stop(), cuflow.start()")
    assert "not answered" not in cuflow("ctl", run, "snapshot", "--last", "1m").stderr
    if ending == "kill":
        job.process.kill(), job.process.wait()
    elif ending == "exit":
        assert "CUPTI did not answer as the program exited" in job.end()
    summary = check(run, status=1)
    (stream,) = summary["waiting"]["groups"][0]["processes"][0]["streams"]
    assert (summary["kernels"], summary["hung"], stream["name"]) == (100, True, "stuck")
    assert summary["finished"] == (ending == "exit")


def test_nothing_is_lost_when_cupti_answers_at_last(run, start_job):
    job = start_job()
    hang_with_cupti_stuck(job)
    eventually(lambda: check(run, status=None)["kernels"] == 100)
    job.do("gpu.cupti.double_finish(ctypes.c_uint64(start), ctypes.c_uint64(start + 9))")
    job.do("gpu.cupti.double_hold_flushes(False), gpu.launch(5)")
    job.end()
    assert Recording(run).counts("kernels", "untimed", "hung") == (106, 0, False)


def phases(run):
    return json.loads(cuflow("report", run, "--section", "phases", "--format", "json").stdout)


def test_external_ids_around_the_same_calls_keep_their_order(run, start_job):
    job = start_job("--external-ids")
    job.do("""
        for id in (1, 2):
            gpu.cupti.cuptiActivityPushExternalCorrelationId(1, ctypes.c_uint64(id))
        gpu.launch()
        for _ in range(2):
            gpu.cupti.cuptiActivityPopExternalCorrelationId(1, ctypes.byref(ctypes.c_uint64()))
        gpu.launch()
    """)
    job.end()
    assert [row["path"] for row in phases(run) if row["kind"]] == ["external id 1", "external id 1 / external id 2"]


def test_external_ids_nest_and_run_from_their_first_call_to_their_last(run, start_job):
    job = start_job("--external-ids", "--phase-names", "1=compute")
    job.do("""
        push = lambda id: gpu.cupti.cuptiActivityPushExternalCorrelationId(1, ctypes.c_uint64(id))
        def pop():
            id = ctypes.c_uint64()
            assert gpu.cupti.cuptiActivityPopExternalCorrelationId(1, ctypes.byref(id)) == 0
            return id.value
        push(1), time.sleep(0.01), gpu.launch()
        for _ in range(3):
            push(2**63), gpu.launch(2), pop()
        time.sleep(0.01), pop(), gpu.launch(), push(0), gpu.launch()
    """)
    cuflow("ctl", run, "stop")
    assert job.do("gpu.launch(); answer = pop(), gpu.cupti.double_detachments()") == (0, 0)
    job.end()
    found = {row["name"]: (row["entered"], row["kernels"], row["wall_ns"]) for row in phases(run)}
    assert [found[name][:2] for name in ["compute", f"external id {2**63}", "external id 0"]] == [
        (1, 7),
        (3, 6),
        (1, 1),
    ]
    calls = Recording(run).slices("cuda_runtime")
    assert found["compute"][2] == round((calls[6]["ts"] + calls[6]["dur"] - calls[0]["ts"]) * 1000)


def test_a_replayed_kernel_knows_where_it_was_captured(run, start_job):
    job = start_job()
    job.do("""
        with phase('capture'):
            gpu.cupti.double_node(5, 0)
        gpu.cupti.double_node(6, 5)
        struct.pack_into('<QII', gpu.kernels[0][0], 144, 6, 0, 2)
        with phase('replay'):
            gpu.kernel(gpu.called('cudaGraphLaunch'))
    """)
    job.end()
    assert Recording(run).slices("kernel")[0]["args"]["captured in"] == "capture"


CAPTURE = """
    recorder = ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH'])
    begin, end = recorder.cuflow_pytorch_begin, recorder.cuflow_pytorch_end
    recorder.cuflow_pytorch_capture(True)
    with phase('capture'):
        begin(b'forward (Model)')
        for node in range(1, 3000):
            begin(b'mlp (MLP%d)' % node), begin(b'aten::mm, op_id = 1, sizes = [[2, 3], [3, %d]]' % node)
            gpu.cupti.double_node(node, 0), gpu.called('cudaLaunchKernel')
            end(), end()
        end()
    gpu.cupti.double_node(9000, 1500)
    recorder.cuflow_pytorch_capture(False)
    struct.pack_into('<QII', gpu.kernels[0][0], 144, 9000, 0, 2)
"""
REPLAY = "gpu.kernel(gpu.called('cudaGraphLaunch'))"


def assert_is_attributed(*inputs):
    events = map(json.loads, cuflow("dump", *inputs, "--format", "json").stdout.splitlines())
    args = [event["args"] for event in events if event["category"] == "kernel"][-1]
    assert (args["module"], args["operator"], args["shapes"]) == ("Model/MLP1500", "aten::mm", [[2, 3], [3, 1500]])
    assert args["captured in"].startswith("capture / forward (Model) / mlp (MLP1500) / aten::mm")


def test_a_graph_that_is_captured_before_recording_starts_keeps_its_operators(run, start_job):
    job = start_job("--paused")
    assert job.do("gpu.launch(); answer = gpu.cupti.double_detachments()") == 1
    job.do(CAPTURE)
    assert job.do("time.sleep(1.1); gpu.launch(); answer = gpu.cupti.double_detachments()") == 2
    cuflow("ctl", run, "start")
    job.do(REPLAY)
    job.end()
    assert_is_attributed(run)
    assert (Recording(run).counts("kernels", "api_calls"), Recording(run).names("nvtx")) == ((1, 1), {})


@pytest.mark.parametrize("options", [[], ["--rotate", "1s"]])
def test_snapshots_and_late_segments_keep_the_operators_of_a_graph(run, start_job, tmp_path, options):
    job = start_job(*options)
    job.do(CAPTURE)
    job.do(f"for _ in range(25): {REPLAY}; time.sleep(0.1)")
    cuflow("ctl", run, "snapshot", "--last", "300ms", "-o", snapshot := tmp_path / "late.cuflow.zst")
    job.end()
    assert not Recording(snapshot).names("nvtx")
    for inputs in [snapshot, run, *sorted(run.glob("*.cuflow"))[1:2]]:
        assert_is_attributed(inputs)
