"""Metrics and stalls on a real GPU. Each program checks its own results. Nothing else may use the GPU's counters."""

import csv
import os
import subprocess
import sys

import counted
import pytest
from recorded import environment, record
from support import cuflow, report

ALL = ["--pc-sampling", "--sass-metrics", "--metrics", "occupancy"]


@pytest.fixture(scope="session")
def kernels(build):
    return os.environ.get("CUFLOW_TEST_COUNTERS") or build("counters", "-lineinfo")


def need_cupti_13(cupti):
    if str(cupti).endswith(".so.12"):
        pytest.skip("--metrics needs CUPTI 13")


@pytest.fixture
def measure(tmp_path, kernels, cupti):
    def measured(names, *options, complaints=0):
        if "--metrics" in options:
            need_cupti_13(cupti)
        recording = record(tmp_path / "run", kernels, *names, options=options, CUFLOW_CUPTI=cupti, timeout=60)
        assert recording.done.stdout == "right\n"
        said = [line for line in recording.done.stderr.splitlines() if " skipped " in line or "no metric" in line]
        assert len(said) == complaints, recording.done.stderr
        assert recording.counts("dropped", "untimed") == (0, 0)
        return recording

    return measured


def test_bytes_and_instructions_are_those_of_nsight_compute(measure, kernels):
    metrics, names = "dram__bytes_read.sum,dram__bytes_write.sum,smsp__inst_executed.sum", ["copy", "product"]
    command = ["ncu", "--clock-control", "none", "--csv", "--print-units", "base", "--metrics", metrics, kernels]
    lines = subprocess.check_output([*command, *names], text=True).splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    theirs = {(row["Kernel Name"], row["Metric Name"]): float(row["Metric Value"].replace(",", "")) for row in rows}
    ours = counted.values(measure(names, "--metrics", metrics).folder)
    print(*(f"{key}: {ours[key]:.0f} to {value:.0f}" for key, value in theirs.items()), sep="\n")
    # Written bytes count only with those read: a few MiB of them depend on what is still in the cache at the end.
    for name in names:
        (read, written, executed), expected = ([of[name, it] for it in metrics.split(",")] for of in (ours, theirs))
        assert [read, read + written, executed] == pytest.approx(
            [expected[0], sum(expected[:2]), expected[2]], rel=0.05
        )


def test_every_preset_and_the_verdicts(measure):
    recording = measure(counted.MEASURED, "--metrics", "occupancy,memory,cache,tensor,roofline")
    counted.assert_verdicts_and_operations(recording.folder)
    slices = [event for event in recording.slices("kernel") if event["name"] in counted.MEASURED]
    assert [event["name"] for event in slices] == counted.MEASURED
    assert all(event["args"]["smsp__inst_executed.sum"] > 0 for event in slices)


def test_a_planted_slow_line_tops_the_stalls(measure):
    recording = measure(["planted"], "--pc-sampling")
    counted.assert_the_slow_line_is_on_top(recording.folder)
    assert recording.names("kernel") == {"planted": 2}


def test_each_sample_is_counted_once(measure):
    recording = measure(["product"], "--pc-sampling", "--pc-interval", "2048", "--metrics", "sm__cycles_active.sum")
    samples = sum(row["samples"] for row in report("stalls", recording.folder))
    cycles = counted.values(recording.folder)["product", "sm__cycles_active.sum"]
    assert samples == pytest.approx(cycles / 2048, rel=0.05)


def test_all_instruments_together_and_after_a_reset(measure):
    options = [*ALL, "--kernel-count", "3", "--replay", "2"]
    recording = measure(["planted", "reset", "planted"], *options, complaints=1)
    assert "--sass-metrics skipped planted: CUPTI can count in only one context" in recording.done.stderr
    assert {row["launches"] for row in report("metrics", recording.folder)} == {3}
    counted.assert_the_slow_line_is_on_top(recording.folder)
    counted.assert_executions(recording.folder, launches=2)
    executed = sum(row["executed"] for row in report("stalls", recording.folder))
    assert executed == 2 * counted.values(recording.folder)["planted", "smsp__inst_executed.sum"]
    assert [row["count"] for row in report("kernels", recording.folder)] == [1]


def test_an_unknown_metric_and_a_captured_launch_are_explained(measure):
    recording = measure(["graph", "chase"], "--metrics", "dram__byte_read.sum,smsp__inst_executed", complaints=2)
    assert "Did you mean dram__bytes_read.sum" in recording.done.stderr and "captured" in recording.done.stderr
    assert list(counted.values(recording.folder)) == [("chase", "smsp__inst_executed.sum")]


@pytest.mark.parametrize("options", [["--pc-sampling"], ["--metrics", "occupancy"]], ids=["sampling", "metrics"])
def test_processes_that_vie_for_the_counters_lose_no_work(tmp_path, kernels, cupti, options):
    if "--metrics" in options:
        need_cupti_13(cupti)
    script = 'for _ in 1 2 3 4; do "$0" planted planted planted copy & done; wait'
    options = [*options, "--kernel-count", "9"]
    recording = record(tmp_path / "run", "sh", "-c", script, kernels, options=options, CUFLOW_CUPTI=cupti, timeout=90)
    assert recording.done.stdout == "right\n" * 4 and "no longer" not in recording.done.stderr
    assert recording.names("kernel")["copy"] >= 4 and recording.counts("dropped", "untimed") == (0, 0)
    assert report("metrics" if "--metrics" in options else "stalls", recording.folder)


def test_doctor_lists_what_the_gpu_offers(cupti):
    need_cupti_13(cupti)
    listed = cuflow("doctor", "--metrics", env=environment(CUFLOW_CUPTI=cupti)).stdout.splitlines()
    assert len(listed) > 1000 and {"roofline", "dram__bytes_read.sum"} <= {line.split()[0] for line in listed if line}


def test_pytorch(tmp_path):
    code = """
import torch
a = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
print((a @ a).add_(64)[0, 0].item())
"""
    options = ["--kernel", "nvjet|gemm|OnSelf_add", "--pc-sampling", "--sass-metrics", "--metrics", "roofline"]
    recording = record(tmp_path / "run", sys.executable, "-c", code, options=options, timeout=300)
    assert recording.done.stdout == "4160.0\n" and " skipped " not in recording.done.stderr, recording.done.stderr
    product, addition = report("roofline", recording.folder)
    assert (product["arithmetic"], product["bound"]) == ("tensor bf16", "compute")
    assert product["operations"] == pytest.approx(2 * 4096**3, rel=0.1)
    for kernel in product, addition:
        rows = [row for row in report("stalls", recording.folder) if row["name"] == kernel["name"]]
        assert rows[0]["samples"] and rows[0]["executed"] and rows[0]["instruction"]
