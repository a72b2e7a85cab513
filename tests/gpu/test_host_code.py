"""Python stacks and NCCL's payloads, from PyTorch on a real GPU."""

import sys
from pathlib import Path

import pytest
from planted_faults import SCRIPT, assert_all_are_named
from recorded import record
from support import report


@pytest.mark.parametrize("workers", [0, 2])
def test_planted_faults_are_named(tmp_path, workers):
    options = ["--pytorch", "--host-stacks"]
    recording = record(tmp_path / "run", sys.executable, SCRIPT, workers, options=options, timeout=300)
    assert (recording.done.stdout, recording.counts("dropped", "unlinked")) == ("60 True\n", (0, 0))
    assert_all_are_named(recording.folder)


def test_collectives_have_an_identity(tmp_path):
    recording = record(tmp_path / "run", sys.executable, Path(__file__).with_name("torch_nccl.py"), timeout=300)
    ranges = recording.slices("nvtx")
    assert not any(it["args"].get("unfinished") for it in ranges)
    calls = [it["args"] for it in ranges if it["name"] in ("ncclAllReduce", "ncclAllGather")]
    first = calls[0]["communicator"]
    assert [(it["collective"], it["communicator"] == first, it["sequence"], it["message bytes"]) for it in calls] == [
        *(("AllReduce", True, sequence, 4096) for sequence in (1, 2, 3)),
        ("AllGather", True, 4, 4096),
        ("AllGather", False, 1, 1024),
    ]
    assert [it["args"].get("sequence") for it in recording.slices("gpu_memcpy")][-2:] == [4, 1]
    [kernel] = [it["args"] for it in recording.slices("kernel") if it["name"].startswith("nccl")]
    assert (kernel["collective"], kernel["communicator"], kernel["message bytes"]) == ("Send", first, 8192)
    assert report("ranks", recording.folder)[0]["last_collective"] == f"Send of 8192 bytes on communicator {first}"
