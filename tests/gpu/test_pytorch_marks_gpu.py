"""`record --pytorch` on a real GPU."""

import subprocess
import sys

import pytest
from recorded import environment, record
from support import ROOT, report

PROGRAM = [sys.executable, ROOT / "tests/api/torch_marked.py"]


def run(tmp_path, case, option):
    recording = record(tmp_path / "run", *PROGRAM, case, "cuda", options=[option], timeout=300)
    assert "cannot mark" not in recording.done.stderr and "RecordFunction" not in recording.done.stderr
    return recording


def run_beside_unrecorded(tmp_path, case, option):
    plain = subprocess.Popen([*PROGRAM, case, "cuda"], env=environment(), stdout=subprocess.PIPE, text=True)
    recording = run(tmp_path, case, option)
    assert (recording.done.stdout, 0) == (plain.communicate()[0], plain.returncode)
    return recording


def test_each_kernel_of_a_step_is_in_the_right_range(tmp_path):
    recording = run(tmp_path, "train", "--pytorch")
    kernels = {row["path"]: row["kernels"] for row in report("phases", recording.folder)}
    block = "forward (Model) / blocks.1 (Block)"
    assert kernels[block] - kernels[f"{block} / inner (Sequential)"] == 2 * 12, "a sine and a cosine"
    assert (kernels["optimizer (SGD)"], kernels["DataLoader wait"]) == (12, 0)
    assert kernels["(no phase)"] == 2 * 12, "the sum and its gradient"
    steps = report("steps", recording.folder)
    assert [row["origin"] for row in steps] == ["optimizer"] * 12
    assert {row["kernels"] for row in steps} == {(kernels["forward (Model)"] + kernels["backward"]) / 12 + 3}
    inferred = report("steps", recording.folder, "--exclude", "nvtx")
    assert [row["kernels"] for row in inferred] == [row["kernels"] for row in steps]


def test_operators_of_both_passes_get_their_kernels(tmp_path):
    ops = {row["name"]: row for row in report("ops", run(tmp_path, "train", "--pytorch=ops").folder)}
    # Each is also the other's derivative.
    assert [(ops[name]["count"], ops[name]["operations"]) for name in ("aten::sin", "aten::cos")] == [(48, 48)] * 2
    assert (ops["aten::tanh_backward"]["operations"], ops["aten::tanh"]["shapes"]) == (24, "[[4, 8]]")
    assert ops["aten::linear"]["gpu_ns"] == ops["aten::addmm"]["gpu_ns"] > ops["aten::linear"]["self_gpu_ns"] == 0


def test_torch_compile_makes_the_same_graphs(tmp_path):
    assert run_beside_unrecorded(tmp_path, "compiled", "--pytorch").names("nvtx")["compile"] >= 8


@pytest.mark.parametrize("option", ["--pytorch", "--pytorch=ops"])
def test_inductor_trains_to_the_same_loss(tmp_path, option):
    recording = run_beside_unrecorded(tmp_path, "inductor", option)
    assert (len(report("steps", recording.folder)), recording.names("nvtx")["compile"] > 0) == (8, True)


@pytest.mark.parametrize("option", ["--pytorch", "--pytorch=ops"])
def test_graphs_are_captured_and_replayed_kernels_keep_their_module(tmp_path, option):
    recording = run_beside_unrecorded(tmp_path, "captured", option)
    replayed = {row["path"]: row["captured_kernels"] for row in report("phases", recording.folder)}
    assert replayed["optimizer (SGD)"] == 20
    assert replayed["forward (Model) / head (Linear)"] >= 20
