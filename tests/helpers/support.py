"""What every end-to-end test uses: the built command, and Perfetto's own trace processor."""

import fcntl
import functools
import gc
import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CUFLOW = Path(os.environ.get("CUFLOW_BIN", ROOT / "target/debug/cuflow")).resolve()

# Tests hold millions of events, which the collector would otherwise keep scanning.
gc.set_threshold(200_000)


def cuflow(*args, status=0, timeout=120, **options):
    """Runs the command and checks its exit status, unless that is None."""
    command = [CUFLOW, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout, **options)
    assert status is None or done.returncode == status, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def check(*inputs, status=0):
    return json.loads(cuflow("check", *inputs, "--format", "json", status=status).stdout)


def report(section, *arguments):
    """The rows of one section."""
    return json.loads(cuflow("report", *arguments, "--section", section, "--format", "json").stdout)


@functools.cache
def trace_processor():
    """It ends when this process does, which closes its input."""
    command = [ROOT / "tests/tools/tpq", "--check", "--serve"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


def query(trace, *statements):
    """The rows of each SQL statement. Fails on any import problem."""
    server = trace_processor()
    print(json.dumps([os.path.abspath(trace), *statements]), file=server.stdin, flush=True)
    line = server.stdout.readline()
    if not line:
        trace_processor.cache_clear()
    answer = json.loads(line or '{"error": "the trace processor ended"}')
    assert "error" not in answer, answer["error"]
    return answer["results"]


def made_once(tmp_path_factory, name, make):
    """A folder that `make` has filled, in whichever of pytest's workers asked first."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"once-{name}"
    folder.mkdir(exist_ok=True)
    with open(folder / ".made", "a") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not os.path.getsize(mark.name):
            make(folder)
            mark.write("yes")
    return folder


def corpus():
    if "CUFLOW_CORPUS" not in os.environ:
        pytest.skip("set CUFLOW_CORPUS to a folder of real traces with an expected.json")
    return Path(os.environ["CUFLOW_CORPUS"])
