"""Real GPU core dumps, of kernels that give up by themselves, beside what cuda-gdb reads in them."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from recorded import environment, record
from support import CUFLOW, cuflow, report

HERE = Path(__file__).parent
FLAGS = "skip_global_memory,skip_shared_memory,skip_local_memory,skip_constbank_memory"


@pytest.fixture(scope="module")
def programs(build):
    stuck = build("stuck", "-lineinfo")
    return {kind: [stuck, kind] for kind in ("spin", "barrier", "fault", "load")} | {
        "triton": [sys.executable, HERE / "stuck_triton.py"]
    }


def remark_at(row):
    return Path(row["file"]).read_text().splitlines()[row["line"] - 1]


@pytest.mark.parametrize(("kind", "lanes"), [("spin", 7), ("barrier", 128), ("triton", 128)])
def test_a_hung_job_is_ended_with_the_place_of_its_warps(tmp_path, programs, kind, lanes):
    options = ["--light", "--gpu-dumps", "--end-hang", "1s"]
    recording = record(tmp_path / "run", *programs[kind], options=options, status=-6)
    rows = report("warps", recording.folder)
    assert sum(row["lanes"] for row in rows if remark_at(row).endswith("spins")) == lanes
    assert ("waiting at a barrier" in {row["state"] for row in rows}) == (kind != "triton")
    assert ", running\n" in cuflow("check", recording.folder, status=1).stdout


def test_a_hung_job_is_ended_on_command(tmp_path, programs):
    order = f"read waiting; sleep 1.2; {CUFLOW} ctl {tmp_path}/run dump"
    job = "sh", "-c", f"{programs['spin'][0]} spin | ({order})"
    recording = record(tmp_path / "run", *job, options=["--light", "--gpu-dumps"])
    assert "A dump has ended 1 process" in recording.done.stderr
    assert sum(row["lanes"] for row in report("warps", recording.folder) if remark_at(row).endswith("spins")) == 7


@pytest.mark.parametrize("kind", ["spin", "barrier", "triton"])
def test_lines_are_those_of_cuda_gdb(tmp_path, programs, kind):
    dump, pipe = tmp_path / "core.nvcudmp", tmp_path / "pipe"
    variables = {"CUDA_COREDUMP_FILE": dump, "CUDA_COREDUMP_PIPE": pipe, "CUDA_COREDUMP_GENERATION_FLAGS": FLAGS}
    variables = environment(CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1, **variables)
    with subprocess.Popen(programs[kind], env=variables, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        subprocess.run(["sh", "-c", f"sleep 1; echo >{pipe}"], timeout=3, check=True)
    command = ["cuda-gdb", "-batch", "-ex", f"target cudacore {dump}", "-ex", "info cuda threads"]
    theirs, ours = Counter(), Counter()
    for count, line in re.findall(
        r"(\d+) 0x\w+ +\S+ +(\d+) *$", subprocess.getoutput(subprocess.list2cmdline(command)), re.M
    ):
        theirs[int(line)] += int(count)
    for row in report("warps", dump):
        # cuda-gdb shows the instruction after a barrier, which is of the next line.
        ours[row["line"] if "barrier" not in row["state"] else None] += row["lanes"]
    waiting = ours.pop(None, 0)
    assert (ours - theirs, (theirs - ours).total()) == ({}, waiting)


@pytest.mark.parametrize(("kind", "line"), [("fault", ("= 1;", "}")), ("load", "// faults")])
def test_arming_does_not_hide_a_fault(tmp_path, programs, kind, line):
    """A store does not hold its warp, which may have gone on to its end by the time of the fault."""
    recording = record(tmp_path / "run", *programs[kind], options=["--light", "--gpu-dumps"], status=-6)
    assert "a fault on the GPU ended the process" in recording.done.stderr
    [row] = report("warps", recording.folder)
    assert (row["state"], row["function"][:5], remark_at(row).endswith(line)) == ("illegal address", "fault", True)
