"""Switching, hangs and long runs, on a real GPU."""

import json
import os
import re
import signal
import subprocess
import time

import pytest
from recorded import record
from support import check, cuflow


@pytest.fixture
def run(tmp_path, production, cupti):
    def recorded(*arguments, options=()):
        return record(tmp_path / "run", production, *arguments, options=options, CUFLOW_CUPTI=cupti, timeout=300)

    return recorded


@pytest.fixture
def start(start_production, cupti):
    return lambda name, *options, arguments=(): start_production([name, *arguments], options, CUFLOW_CUPTI=cupti)


def counts_by_name(folder, section):
    rows = json.loads(cuflow("report", folder, "--section", section, "--format", "json").stdout)
    return {re.split("[(_]p|[(]", row["name"])[0]: row["count"] for row in rows}


def attachments(summary):
    return int(re.search(r"attached (\d+) times|$", " ".join(summary["notes"]))[1] or 1)


def stayed_attached(summary):
    return any("stayed attached" in note for note in summary["notes"])


def assert_windows(recording, count):
    summary = recording.check()
    assert (summary["kernels"], summary["unlinked"], summary["copies"], summary["skewed"]) == (50 * count, 0, 0, 0)
    assert recording.launches() == {
        ("cudaLaunchKernel", "alone"): 40 * count,
        ("cudaGraphLaunch", "in_graph"): 10 * count,
    }
    return summary


def test_windows_between_cuda_profiler_start_and_stop(run):
    assert attachments(assert_windows(run("profiler-windows", options=["--capture", "profiler"]), 20)) == 1


@pytest.mark.parametrize("api", ["work", "all"])
def test_windows_inside_a_range(run, api):
    recording = run("range-windows", options=["--capture", "range:window", "--api", api])
    summary = assert_windows(recording, 20)
    assert (attachments(summary), stayed_attached(summary), summary["ranges"]) == (5, False, 20)


@pytest.mark.parametrize(("program", "capture"), [("range-windows", "range:window"), ("profiler-windows", "profiler")])
def test_windows_of_whole_graphs(run, program, capture, whole_graphs):
    summary = run(program, options=["--capture", capture, *whole_graphs]).check()
    assert [summary[key] for key in ("kernels", "graph_runs", "unlinked")] == [800, 20, 0]
    assert (attachments(summary), stayed_attached(summary)) == (1, True)


def test_graphs_that_run_while_cupti_is_dormant_are_left_out(run):
    recording = run("sleeper", options=["--capture", "profiler"])
    assert (recording.counts("kernels"), recording.launches()) == ((10,), {("cudaGraphLaunch", "in_graph"): 10})


def test_windows_with_no_calls(run):
    recording = run("range-windows", options=["--capture", "range:window", "--api", "none"])
    assert recording.counts("kernels", "api_calls") == (1000, 0)


def test_windows_by_ctl(start):
    child, recording = start("on-demand", "--paused")
    for _ in range(20):
        for order in "start", "stop":
            cuflow("ctl", recording.folder, order)
            print(file=child.stdin, flush=True)
            child.stdout.readline()
    child.communicate()
    summary = assert_windows(recording, 20)
    assert (child.returncode, attachments(summary), stayed_attached(summary)) == (0, 21, False)


@pytest.mark.parametrize("kind", ["busy", "dozing", "dozing-with-graphs", "dozing-long", "capturing"])
def test_cycles_under_load_lose_and_crash_nothing(run, kind):
    cycles = int(os.environ.get("CUFLOW_TEST_CYCLES", 30))
    period = 1 if kind == "dozing-long" else 0.2
    recording = run("load", 4 + cycles * 0.22, kind, options=["--sample", f"100ms/{period}s"])
    summary = recording.check()
    print(kind, attachments(summary), "attachments,", summary["kernels"], "kernels,", stayed_attached(summary))
    print(summary["unlinked"], "unlinked,", summary["skewed"], "skewed")
    # A launch that stays under way for the whole of an attachment is recorded without its call.
    assert (summary["unlinked"] <= cycles // 10, summary["kernels"] > 100) == (True, True)
    if kind != "dozing-long":
        assert (attachments(summary) >= cycles, stayed_attached(summary)) == (True, False)
    calls, kernels = counts_by_name(recording.folder, "api"), counts_by_name(recording.folder, "kernels")
    assert kernels["in_graph"] == 10 * calls["cudaGraphLaunch"]
    # The other launches were captured, and a window may cut a capture short.
    captured = calls["cudaLaunchKernel"] - kernels["alone"] + summary["unlinked"]
    whole, begun = calls.get("cudaStreamEndCapture", 0), calls.get("cudaStreamBeginCapture", 0)
    print(captured, "captured in", whole, begun)
    assert abs(captured - 10 * whole) <= (10 * attachments(summary) if whole or begun else 0)


def test_a_long_run_has_flat_memory(run, production):
    kernels = int(os.environ.get("CUFLOW_TEST_FLOOD", 3_000_000))
    recording = run("flood", kernels, options=["--rotate", "8MiB"])
    untraced = subprocess.run([production, "flood", "100000"], capture_output=True, text=True, check=True).stdout
    host = [int(line.split()[0]) for line in recording.done.stdout.splitlines()]
    summary = recording.check()
    print(recording.done.stdout, "untraced:", untraced.splitlines()[-1], summary["kernels"], summary["api_calls"])
    assert (summary["kernels"] >= kernels, summary["unlinked"], summary["untimed"], summary["dropped"]) == (
        True,
        0,
        0,
        0,
    )
    # CUPTI 13.0 leaks 32 bytes for each kernel that is launched between graphs, under any tracer.
    leak = 32 * summary["api_calls"] >> 10 if "CUPTI 13.0" in " ".join(summary["notes"]) else 0
    assert (host[-1] - host[2] - leak < 8 << 10, max(host) - int(untraced.split()[-2]) - leak < 64 << 10) == (
        True,
        True,
    )
    if "CUFLOW_TEST_FLOOD" in os.environ:
        # Other processes' memory counts too, so this needs the GPU to itself.
        assert len({line.split()[1] for line in recording.done.stdout.splitlines()}) == 1


def assert_stall_is_explained(summary):
    (process,) = summary["waiting"]["groups"][0]["processes"]
    stuck, other = process["streams"]
    assert (summary["hung"], stuck["name"], stuck["launched_in"]) == (True, "spin", ["step 7", "exchange"])
    assert (sum(queued["count"] for queued in stuck["queued"]), other["name"]) == (5, "alone")
    assert other["stream"] != stuck["stream"]
    (thread,) = process["threads"]
    assert (thread["call"]["name"], thread["ranges"][0]["name"]) == ("cudaStreamSynchronize", "step 7")


def test_a_stall_is_explained_and_its_kernel_keeps_its_times(start, tmp_path):
    child, recording = start("stall")
    time.sleep(2)
    print(cuflow("check", recording.folder, status=1).stdout)
    assert_stall_is_explained(recording.check(status=1))
    cuflow("ctl", recording.folder, "snapshot", "--last", "100ms", "-o", tmp_path / "now.cuflow.zst")
    assert check(tmp_path / "now.cuflow.zst", status=1)["hung"]
    assert child.wait() == 0
    assert recording.counts("hung", "kernels", "untimed") == (False, 18, 0)
    assert 3_990_000 < max(kernel["dur"] for kernel in recording.slices("kernel")) < 4_100_000


def test_a_stall_is_explained_after_a_kill(start):
    child, recording = start("stall")
    time.sleep(2)
    os.kill(recording.check(status=1)["processes"][0]["pid"], signal.SIGKILL)
    child.wait()
    assert_stall_is_explained(recording.check(status=1))


@pytest.mark.parametrize("kind", ["lazy", "free", "free-host", "streams", "full-queue"])
def test_a_hang_keeps_finished_work_whatever_the_host_does_next(start, kind):
    child, recording = start("hang", arguments=[kind])
    time.sleep(2.5)
    alive = recording.check(status=1)
    os.kill(alive["processes"][0]["pid"], signal.SIGKILL)
    child.wait()
    for summary in alive, recording.check(status=1):
        stuck = summary["waiting"]["groups"][0]["processes"][0]["streams"][0]
        assert (summary["kernels"], summary["hung"], stuck["name"]) == (101, True, "spin")


def test_hundreds_of_threads_that_launch_lose_nothing(run):
    assert run("crowd").counts("kernels", "unlinked", "dropped") == (1000, 0, 0)


def test_new_threads_that_launch_graphs_survive_sampling(run):
    recording = run("newcomers", options=["--delay", "1s", "--sample", "100ms/200ms"])
    calls, kernels = counts_by_name(recording.folder, "api"), counts_by_name(recording.folder, "kernels")
    # A launch that stays under way for the whole of an attachment is recorded without its call.
    assert kernels["in_graph"] >= 10 * calls["cudaGraphLaunch"] > 100


def test_a_long_kernel_outlasts_a_stop(start):
    child, recording = start("stall")
    cuflow("ctl", recording.folder, "stop")
    assert child.wait() == 0
    assert recording.counts("kernels", "untimed") == (18, 0)


def test_an_idle_gpu_takes_a_snapshot_and_a_long_kernel_does_not(run, tmp_path):
    run("stall", options=["--snapshot-when", "gap=500ms"])
    assert not (tmp_path / "run/snapshots").exists()
    assert "the GPU was idle for over 500ms" in run("idle", options=["--snapshot-when", "gap=500ms"]).done.stderr
    (snapshot,) = (tmp_path / "run/snapshots").glob("*.cuflow.zst")
    assert check(snapshot)["kernels"] > 101 * 50
