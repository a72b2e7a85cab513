"""Phases and diffs of programs whose counts are known, on a real GPU."""

import json
import sys
from pathlib import Path

import pytest
from recorded import record
from support import ROOT, cuflow

LOOP = [sys.executable, Path(__file__).with_name("torch_phases.py")]


def phases(folder, *keys):
    rows = json.loads(cuflow("report", folder, "--section", "phases", "--format", "json").stdout)
    return {row["name"]: tuple(row[key] for key in keys) for row in rows}


def test_cuptis_own_external_ids(tmp_path, build, cupti):
    library = Path(cupti)
    program = build("external_ids", f"-I{library.parent.parent}/include", "-Xlinker", library)
    options = ["--external-ids", "--phase-names", "0=setup,1=compute,2=cleanup,3=round"]
    recording = record(tmp_path / "run", program, options=options, LD_LIBRARY_PATH=library.parent)
    assert recording.done.stdout == "8\n"
    assert phases(recording.folder, "entered", "kernels", "operations") == {
        "setup": (1, 0, 2),
        "compute": (1, 7, 7),
        "round": (3, 6, 6),
        "cleanup": (1, 0, 1),
    }


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    def recorded(scale=1):
        folder = tmp_path_factory.mktemp("loop") / "run"
        return record(folder, *LOOP, scale, PYTHONPATH=ROOT / "python", timeout=300).folder

    return recorded


def test_a_training_loop(loop):
    found = phases(loop(), "entered", "kernels")
    expected = {"step": (50, 350), "data": (50, 50), "forward": (50, 100), "backward": (50, 150), "optimizer": (50, 50)}
    assert {name: found[name] for name in expected} == expected


def test_diff_passes_a_repeat_and_catches_a_tenth_more_work(loop):
    """Needs the GPU to itself."""
    before, again, slower = loop(), loop(), loop(1.1)
    cuflow("diff", before, again, "--fail-above", "5%")
    assert "sin" in cuflow("diff", before, slower, "--fail-above", "5%", status=1).stdout
