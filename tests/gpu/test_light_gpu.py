"""`record --light` on a real GPU."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from recorded import record
from support import check, cuflow, report

HERE, LIGHT = Path(__file__).parent, ["--light"]
KEYS = "grid", "block", "bytes"
FRAMEWORKS = {
    "triton and cublas": ["torch_known.py", "features"],
    "nccl": ["torch_nccl.py"],
    "transformers": ["models.py", "generate"],
    "cudnn": ["models.py", "convolutions"],
    "jax": ["models.py", "jax_training"],
    "cupy": ["models.py", "cupy_arrays"],
}
# Autotuners launch more or less from run to run.
STEADY = {
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def work(folder):
    """Each kernel by name and shape, and each copy by its kinds of memory and size."""
    events = map(json.loads, cuflow("dump", folder, "--format", "json").stdout.splitlines())
    kinds = "kernel", "gpu_memcpy", "gpu_memset"
    described = ((it["name"], [it["args"].get(key) for key in KEYS]) for it in events if it["category"] in kinds)
    return Counter((name.split(" (")[0] if "Memset" in name else name, str(keys)) for name, keys in described)


def assert_same_work(tmp_path, *program):
    light = record(tmp_path / "light", *program, options=LIGHT, timeout=300, **STEADY)
    full = record(tmp_path / "full", *program, options=["--graphs=whole"], timeout=300, **STEADY)
    assert light.done.stdout == full.done.stdout
    assert light.counts("kernels", "graph_runs", "findings") == full.counts("kernels", "graph_runs", "findings")
    assert work(light.folder) == work(full.folder)


@pytest.mark.parametrize("name", ["launches-and-graph", "storm", "reset", "fork-after"])
def test_plain_cuda_has_cuptis_counts(tmp_path, program, name):
    assert_same_work(tmp_path, program, name)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_frameworks_have_cuptis_counts(tmp_path, name):
    script, *arguments = FRAMEWORKS[name]
    if "triton" in name:
        # Only the first run tunes what it compiles.
        subprocess.run([sys.executable, HERE / script, *arguments], check=True)
    assert_same_work(tmp_path, sys.executable, HERE / script, *arguments)


@pytest.mark.parametrize("kind", ["busy", "capturing"])
def test_captures_are_not_spoilt(tmp_path, production, kind):
    summary = record(tmp_path / "run", production, "load", 3, kind, options=LIGHT).check()
    assert summary["kernels"] == 20 * summary["graph_runs"] > 0


@pytest.fixture
def start(start_production):
    return lambda *arguments, options=(): start_production(arguments, [*LIGHT, *options])


@pytest.mark.parametrize("kind", ["lazy", "free", "free-host", "streams", "full-queue"])
def test_a_hang_is_named_after_a_kill(start, kind):
    child, recording = start("hang", kind)
    time.sleep(2.5)
    os.kill(recording.check(status=None)["processes"][0]["pid"], signal.SIGKILL)
    child.wait()
    summary = recording.check(status=1)
    stuck = summary["waiting"]["groups"][0]["processes"][0]["streams"][0]
    assert (summary["kernels"], summary["hung"], stuck["name"]) == (101, True, "spin")


def test_a_recorded_job_can_be_suspended(start):
    child, recording = start("on-demand")

    def launch():
        print(file=child.stdin, flush=True)
        child.stdout.readline()

    launch()
    time.sleep(0.5)
    pid = recording.check(status=None)["processes"][0]["pid"]
    cuflow("suspend", pid)
    time.sleep(1)
    cuflow("resume", pid)
    launch()
    child.communicate()
    assert (child.returncode, *recording.counts("kernels", "graph_runs")) == (0, 80, 2)


def test_torch_profiler_runs_beside_it(tmp_path):
    recording = record(tmp_path / "run", sys.executable, HERE / "torch_known.py", "with_torch_profiler", options=LIGHT)
    assert (recording.done.stdout, *recording.counts("kernels")) == ("20\n", 30)


def test_nsight_systems_runs_beside_it(tmp_path, program, nsys):
    profile = [nsys, "profile", "--trace=cuda", "--sample=none", "-o", tmp_path / "theirs"]
    recording = record(tmp_path / "run", *profile, program, "launches", options=LIGHT)
    assert recording.counts("kernels") == (check(tmp_path / "theirs.nsys-rep")["kernels"],) == (33,)


def test_an_idle_gpu_takes_a_snapshot(tmp_path, production):
    recording = record(tmp_path / "run", production, "idle", options=[*LIGHT, "--snapshot-when", "gap=500ms"])
    assert "the GPU was idle for over 500ms" in recording.done.stderr


def test_detail_counts_nothing_twice_and_keeps_each_stream(tmp_path, production):
    options = [*LIGHT, "--detail", "100ms/300ms"]
    recording = record(tmp_path / "run", production, "soak", 600_000, 2, options=options)
    counts = {row["short_name"]: row["count"] for row in report("kernels", recording.folder)}
    launched = int(recording.done.stdout.split()[-1])
    assert counts["alone"] + counts["in_graph"] + 10 * recording.check()["graph_runs"] == launched
    assert (counts["in_graph"] > 0, recording.check()["unlinked"] < 3) == (True, True)
    assert len({kernel["args"]["stream"] for kernel in recording.slices("kernel")[::97]}) == 2


def test_detail_by_command(start):
    child, recording = start("on-demand")
    for window in range(3):
        if window == 1:
            cuflow("ctl", recording.folder, "detail", "500ms")
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        time.sleep(1)
    child.communicate()
    assert recording.counts("kernels", "graph_runs", "unlinked") == (130, 2, 0)
    assert recording.names("cuda_runtime")["cudaLaunchKernel"] == 40
    lines = cuflow("dump", recording.folder, "--format", "json").stdout.splitlines()
    assert {json.loads(line)["args"].get("graph id") for line in lines} == {None, 1}


@pytest.mark.parametrize("mode", ["eager", "reduce-overhead"])
def test_pytorch_detaches_after_detail(tmp_path, mode):
    program = sys.executable, HERE / "torch_known.py", "trained", mode
    recording = record(tmp_path / "run", *program, options=[*LIGHT, "--detail", "200ms/600ms"], timeout=300)
    notes = " ".join(recording.check()["notes"])
    assert (recording.done.stdout, "stayed attached" in notes) == ("True\n", False), notes
    assert int(re.search(r"attached (\d+) times", notes)[1]) >= 6


def test_a_soak_has_flat_memory_and_a_small_archive(tmp_path, production):
    """The program fails unless the GPU's own count of its kernels is right."""
    launches = int(os.environ.get("CUFLOW_TEST_SOAK", 800_000))
    recording = record(tmp_path / "run", production, "soak", launches, 8, options=LIGHT, timeout=600)
    *memory, kernels = map(int, recording.done.stdout.split())
    summary, archive = recording.check(), tmp_path / "run.cuflow.zst"
    cuflow("archive", recording.folder, "-o", archive)
    per_event = archive.stat().st_size / sum(summary[key] for key in ("kernels", "graph_runs", "api_calls"))
    print(memory, "KiB;", per_event, "bytes an event")
    assert (summary["kernels"] + summary["graph_runs"], summary["dropped"]) == (launches, 0)
    assert summary["kernels"] + 10 * summary["graph_runs"] == kernels
    assert (memory[-1] - memory[4] < 64 << 10, per_event <= 4) == (True, True)


HAND_OVERS = """
import torch
square, values = torch.randn(4096, 4096, device="cuda").bfloat16(), torch.randn(64 << 20, device="cuda").bfloat16()
streams = [torch.cuda.Stream(), torch.cuda.Stream()]
for step in range(1000):
    with torch.cuda.nvtx.range(f"step {step}"):
        for turn in range(12):
            streams[turn % 2].wait_stream(streams[1 - turn % 2])
            with torch.cuda.stream(streams[turn % 2]):
                square @ square if turn % 2 else values.sin()
        torch.cuda.synchronize()
"""


DEFAULT_TURNS = """
import cupy
values, streams = cupy.ones(32 << 20, "f"), [cupy.cuda.Stream.null, cupy.cuda.Stream()]
for step in range(1000):
    for turn in range(12):
        with streams[turn % 2]:
            (cupy.sin if turn % 2 else cupy.cos)(values, out=values)
    cupy.cuda.Device().synchronize()
"""


@pytest.mark.parametrize("code", [HAND_OVERS, DEFAULT_TURNS], ids=["events", "default stream"])
def test_work_that_waits_for_another_stream_is_not_placed_beside_it(tmp_path, code):
    pytest.importorskip(code.split()[1])
    record(tmp_path / "run", sys.executable, "-c", code, options=LIGHT)
    kernels = sum(row["total_ns"] for row in report("kernels", tmp_path / "run"))
    assert report("gpu", tmp_path / "run")[0]["busy_ns"] > 0.95 * kernels


@pytest.mark.parametrize("options", [[], LIGHT], ids=["full", "light"])
def test_copies_between_two_gpus_are_named_so(tmp_path, options):
    torch = pytest.importorskip("torch")
    if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("needs two GPUs with peer access")
    code = "import torch; [torch.ones(1 << 24, device=0).to(1) for _ in range(20)]; torch.cuda.synchronize(1)"
    copies = record(tmp_path / "run", sys.executable, "-c", code, options=options).names("gpu_memcpy")
    assert copies == {"Memcpy PtoP (Device -> Device)": 20}
