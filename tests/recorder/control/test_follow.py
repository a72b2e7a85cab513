"""`cuflow dump --follow`, beside the real recorder."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
from jobs import eventually
from recorded import environment
from support import CUFLOW, ROOT, cuflow


@contextmanager
def following(path, out):
    """Gives the lines so far. The command must end by itself."""
    with (
        out.open("w") as file,
        subprocess.Popen([CUFLOW, "dump", path, "--follow", "--format", "json"], stdout=file) as command,
    ):
        try:
            yield lambda: [json.loads(line) for line in out.read_text().split("\n")[:-1]]
            assert command.wait(30) == 0
        finally:
            command.kill()


def kernels(lines):
    return [line["args"]["correlation"] for line in lines if line["category"] == "kernel"]


@pytest.mark.parametrize("follows", ["folder", "file"])
def test_each_event_comes_once_through_rotation(run, start_job, tmp_path, follows):
    job = start_job("--rotate", "200ms", wrapped=True)
    path = run if follows == "folder" else next(file for file in run.glob("*.cuflow") if len(file.suffixes) == 1)
    with following(path, tmp_path / "lines") as lines:
        for done in range(100, 500, 100):
            job.do("work('step', 100)")
            eventually(lambda done=done: len(kernels(lines())) == done)
        eventually(lambda: list(run.glob("*.zst")))
        job.do("work('last')")
        job.end()
    assert len(set(kernels(lines()))) == 401
    assert Counter(line["name"] for line in lines()) == {"tick": 401, "cudaLaunchKernel": 401, "step": 400, "last": 1}
    starts = [line["start_ns"] for line in lines() if line["name"] == "step"]
    assert starts == sorted(starts)


def record_script(run, script):
    """In the shell script, `mark NAME` is a program that records one range, and `$RUN` is the folder."""
    code = "import sys, cuflow\nwith cuflow.phase(sys.argv[1]): pass"
    variables = environment(PYTHONPATH=ROOT / "python", PYTHON=sys.executable, CODE=code, RUN=run, COMMAND=CUFLOW)
    script = 'set -e; mark() { "$PYTHON" -c "$CODE" "$1"; }; ' + script
    return cuflow("record", "-o", run, "--", "sh", "-c", script, env=variables, timeout=30)


@pytest.mark.parametrize("follows", ["folder", "parent"])
def test_it_lasts_as_long_as_record(tmp_path, follows):
    run = tmp_path / "runs/run"
    with following(run if follows == "folder" else run.parent, tmp_path / "lines") as lines:
        record_script(run, "mark first; sleep 1; mark second")
    assert [line["name"] for line in lines()] == ["first", "second"]


def test_the_job_neither_inherits_nor_is_hindered_by_what_shows_that_record_runs(run):
    script = 'mark only; flock -n "$RUN" true; "$COMMAND" dump --follow "$RUN"; readlink /proc/$$/fd/* || true'
    shown = record_script(run, script).stdout
    assert "only" in shown and str(run) not in shown.splitlines()


def test_it_waits_for_a_job_and_ends_with_its_kill(run, start_job, tmp_path):
    with following(run, tmp_path / "lines") as lines:
        job = start_job()
        job.do("work('step', 10); stuck = phase('stuck'); stuck.__enter__()")
        eventually(lambda: len(kernels(lines())) == 10)
        job.process.kill()
    ranges = Counter((line["name"], "unfinished" in line["args"]) for line in lines() if line["category"] == "nvtx")
    assert ranges == {("step", False): 10, ("stuck", True): 1}
