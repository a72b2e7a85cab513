"""What each kernel of a real model is for, from one recording."""

import json
import sys
from pathlib import Path

import pytest
from recorded import record
from support import ROOT, check, cuflow, report

MODELS = Path(__file__).with_name("models.py")


def recorded(tmp_path, model, *options):
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": ROOT / "python"}
    recording = record(tmp_path / "run", sys.executable, MODELS, model, options=options, timeout=400, **variables)
    assert "cannot mark" not in recording.done.stderr
    return recording.folder


def attributed(folder, *keys, only=None):
    """The share of the time of the last `generate`, or else of the last 500 kernels, but for the optimiser's."""
    events = list(map(json.loads, cuflow("dump", folder, "--format", "json").stdout.splitlines()))
    start = max((at for at, it in enumerate(events) if it["name"].startswith("step[EXTEND")), default=0)
    events = events[start if not only else 0 :]
    kernels = [it for it in events if it["category"] == "kernel" and (not only or only in it["args"])]
    kernels = [it for it in kernels if "adam" not in it["args"].get("operator", "")][0 if start else -500 :]
    known = [it for it in kernels if all(key in it["args"] for key in keys)]
    share = sum(it["duration_ns"] for it in known) / sum(it["duration_ns"] for it in kernels)
    print(keys, share)
    return share


@pytest.mark.parametrize("model", ["generate", "generate_compiled"])
def test_generating(tmp_path, model):
    folder = recorded(tmp_path, model, "--pytorch=ops")
    passes = {row["stage"]: (row["requests"], row["count"]) for row in report("serving", folder)}
    assert passes["prefill"] in [(4, 3), (4, 4)] and passes["decode"][0] == 4 and 45 <= passes["decode"][1] <= 60
    classes = {row["class"]: row["share"] for row in report("modules", folder)}
    assert min(classes["LlamaAttention"], classes["LlamaMLP"]) > 0.1
    assert attributed(folder, "operator", "shapes", "module", "source") > 0.95
    assert any(row["operator"] == "aten::mm" and row["of_roof"] for row in report("efficiency", folder))


def test_graphs_that_were_captured_before_recording_began(tmp_path):
    folder = recorded(tmp_path, "generate_late", "--pytorch", "--paused", "--rotate", "500ms")
    last = [part for part in sorted(folder.glob("*.zst")) if check(part, status=None)["kernels"] > 500][-1]
    for part in folder, last:
        assert attributed(part, "operator", "shapes", "module", "source", only="captured in") > 0.95
        assert attributed(part, "captured in") > 0.5


def test_a_compiled_training_step(tmp_path):
    folder = recorded(tmp_path, "train_compiled", "--pytorch=ops")
    [mlp] = [row for row in report("modules", folder) if row["class"] == "LlamaMLP"]
    assert 1.5 * mlp["gpu_ns"] < mlp["backward_gpu_ns"] < 3 * mlp["gpu_ns"]
    assert attributed(folder, "operator", "shapes", "module", "source") > 0.95


def test_jax(tmp_path):
    folder = recorded(tmp_path, "jax_training")
    scopes = {row["class"]: row["share"] for row in report("modules", folder)}
    assert scopes["mlp"] > scopes["attention"] > 0.1
    assert attributed(folder, "operator", "module") > 0.95
