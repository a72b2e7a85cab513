"""GPU work that has no ordinary record: it is recorded where CUPTI allows, and flagged where it does not."""

import subprocess

import pytest
from recorded import Recording
from support import check, cuflow, report

LOADED, LAUNCHED = 6, 8
ON_HOST = 2**31 - 1
# Any ELF file will do for a module that imports a function.
SHOW = "gpu.cupti.double_module({}, 1, cubin := Path('{}').read_bytes(), ctypes.c_size_t(len(cubin)))"


def module(tmp_path, function):
    source = f"void {function}(); void kernel() {{ {function}(); }}"
    subprocess.run(["gcc", "-c", "-xc", "-", "-o", tmp_path / "module"], input=source, text=True, check=True)
    return tmp_path / "module"


@pytest.mark.parametrize(
    ("function", "graphs", "said"),
    [
        ("__cudaCDP2LaunchDeviceV2", "nodes", "kernels that launch other kernels"),
        ("cudaGraphLaunch", "nodes", "kernels that launch graphs"),
        ("cudaGraphLaunch", "whole", None),
        ("cudaGraphSetConditional", "nodes", None),
    ],
)
def test_code_that_launches_from_the_gpu_is_a_finding(with_doubles, tmp_path, function, graphs, said):
    code = f"gpu = Gpu(); {SHOW.format(LOADED, module(tmp_path, function))}; gpu.launch()"
    findings = with_doubles(code, options=["--graphs", graphs]).check(status=int(bool(said)))["findings"]
    assert [said in finding for finding in findings] == ([True] if said else [])


def test_a_module_that_was_loaded_in_a_gap_is_seen_when_it_runs(run, start_job, tmp_path):
    job = start_job("--paused")
    job.do("work('detaches')")
    cuflow("ctl", run, "start")
    job.do(SHOW.format(LAUNCHED, module(tmp_path, "cudaLaunchDevice")))
    job.end()
    assert "dynamic parallelism" in check(run, status=1)["findings"][0]


def test_a_module_that_is_cut_short_does_no_harm(with_doubles, tmp_path):
    code = f"""
        gpu, cubin = Gpu(), Path("{module(tmp_path, "other")}").read_bytes()
        for size in range(len(cubin)):
            gpu.cupti.double_module({LOADED}, size, cubin[:size], ctypes.c_size_t(size))
        gpu.launch()
    """
    assert with_doubles(code).counts("kernels", "findings") == (1, [])


def test_whole_graphs_that_start_on_the_host_or_are_launched_by_the_gpu(with_doubles):
    code = f"""
        gpu, now = Gpu(), time.monotonic_ns()
        for turn, end_device in enumerate([3, {ON_HOST}]):
            id, start = gpu.called("cudaGraphLaunch"), now + 10_000 * turn
            place = {ON_HOST}, 5, {ON_HOST}, 13, 0, end_device, 1
            gpu.record(struct.pack("<2I2Q4IQ2I", GRAPH, id, start, start + 1000, *place))
        gpu.record(struct.pack("<2I2Q4I2Q", DEVICE_GRAPH, 3, now + 20_000, now + 25_000, 2, 5, 1, 1, 1 << 57, 0))
    """
    recording = with_doubles(code, options=["--graphs", "whole"])
    runs = [(run["args"]["device"], run["args"]["stream"], run["dur"]) for run in recording.slices("gpu_graph")]
    assert runs == [(3, 13, 1), (3, 13, 1), (3, 13, 5)]
    assert [row["busy_ns"] for row in report("gpu", recording.folder)] == [7000]


def test_decompression_is_a_copy(with_doubles):
    code = """
        gpu, now = Gpu(more_calls=["cuMemBatchDecompressAsync"]), time.monotonic_ns()
        id = gpu.called("cuMemBatchDecompressAsync")
        gpu.record(struct.pack("<8I4Q", DECOMPRESS, 0, 1, 7, 0, 0, id, 12, 4096, 0, now, now + 3000))
    """
    recording = with_doubles(code)
    [copy] = recording.slices("gpu_memcpy")
    assert (copy["dur"], copy["args"]["bytes"], copy["args"]["decompressed blocks"]) == (3, 4096, 12)
    assert recording.counts("unlinked") == (0,)


def test_the_body_of_a_loop_has_no_id_and_is_tied_to_no_other_call(with_doubles):
    code = """
        gpu = Gpu()
        gpu.kernel(gpu.called(correlation=0))
        struct.pack_into("<QII", gpu.kernels[0][0], 144, 6, 0, 2)
        gpu.kernel(0, b"body")
    """
    recording = with_doubles(code)
    assert (recording.launches(), recording.counts("kernels", "unlinked")) == (
        {("cudaLaunchKernel", "tick"): 1},
        (2, 1),
    )


def test_a_graph_that_may_have_been_built_in_a_gap_gets_a_note(run, start_job):
    job = start_job("--paused")
    job.do("work('detaches')")
    cuflow("ctl", run, "start")
    job.do("gpu.kernel(gpu.called('cudaGraphLaunch'))")
    job.end()
    assert "only the last turn" in " ".join(Recording(run).check()["notes"])
