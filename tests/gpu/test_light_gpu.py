"""`record --light` on a real GPU."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from recorded import Recording, environment, record
from support import CUFLOW, check, cuflow

HERE, LIGHT = Path(__file__).parent, ["--light"]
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
    "TORCHINDUCTOR_DETERMINISTIC": "1",
}


def work(folder):
    """Each kernel by name and shape, and the other work by category."""
    events = map(json.loads, cuflow("dump", folder, "--format", "json").stdout.splitlines())
    return Counter(
        (it["name"], str(it["args"]["grid"]), str(it["args"]["block"])) if it["category"] == "kernel" else it["category"]
        for it in events
        if it["category"] in ("kernel", "gpu_memcpy", "gpu_memset", "gpu_graph")
    )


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
    assert_same_work(tmp_path, sys.executable, HERE / script, *arguments)


@pytest.mark.parametrize("kind", ["busy", "capturing"])
def test_captures_are_not_spoilt(tmp_path, production, kind):
    summary = record(tmp_path / "run", production, "load", 3, kind, options=LIGHT).check()
    assert summary["kernels"] == 20 * summary["graph_runs"] > 0


@pytest.fixture
def start(tmp_path, production):
    children = []

    def started(*arguments, options=()):
        command = [CUFLOW, "record", "-o", tmp_path / "run", *LIGHT, *options, "--", production, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, env=environment(), **pipes))
        children[-1].stdout.readline()
        return children[-1], Recording(tmp_path / "run")

    yield started
    for child in children:
        child.terminate()
        child.communicate()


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
