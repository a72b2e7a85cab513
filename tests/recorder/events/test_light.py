"""`record --light`, on a double of the driver whose GPU runs in real time."""

import json
import re
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from exports import convert
from gpu_dump import SECRET
from recorded import record
from support import CUFLOW, ROOT, check, cuflow, made_once, report
from test_gpu_dumps import STORE, Program

HERE, ERROR = Path(__file__).parents[1], "estimate error ns"


def compile(*arguments, folder):
    subprocess.run(["g++", "-std=c++17", "-O1", "-w", "-pthread", *arguments, "-ldl"], cwd=folder, check=True)


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return made_once(tmp_path_factory, "light", build_program) / "client"


def build_program(folder):
    compile(
        HERE / "double_light.cpp",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic,-soname,libcuda.so.1",
        "-olibcuda.so.1",
        folder=folder,
    )
    compile(
        HERE / "light_client.cpp",
        f"-I{ROOT}/recorder/include",
        "libcuda.so.1",
        f"-Wl,-rpath,{folder}",
        "-oclient",
        folder=folder,
    )


def events(run, category):
    all = map(json.loads, cuflow("dump", run, "--format", "json").stdout.splitlines())
    return [event for event in all if event["category"] == category]


def test_every_way_to_the_driver_is_counted(run, program):
    recording = record(run, program, "each way", options=["--light"])
    kernels = events(run, "kernel")
    names = "linked", "by_dlsym", "by_address", "per_thread", "extended", "cooperative"
    assert Counter(kernel["name"] for kernel in kernels) == dict.fromkeys(names, 300)
    assert {str(kernel["args"]["grid"]) for kernel in kernels} == {"[8, 2, 1]"}
    assert len({kernel["stream"] for kernel in kernels}) == 4
    assert recording.counts("copies", "memsets", "graph_runs", "unlinked", "findings") == (1, 1, 1, 0, [])
    calls = Counter((call["name"], call["args"].get("result", 0)) for call in events(run, "cuda_driver"))
    assert [calls["cuLaunchKernel", result] for result in (0, 1, 400)] == [1200, 100, 1]
    assert calls["cuLaunchKernelEx", 0] == 300
    assert events(run, "gpu_memset")[0]["args"]["bytes"] == 100
    [copy] = events(run, "gpu_memcpy")
    assert (copy["name"], ERROR in copy["args"]) == ("Memcpy HtoD (Pageable -> Device)", False)


def test_totals_are_close_and_a_timeline_has_only_what_was_measured(run, program):
    recording = record(run, program, "steps", options=["--light"])
    rows = {row["name"]: row for row in report("kernels", run)}
    assert [rows[name]["count"] for name in ("gemm", "scale", "tick")] == [2400, 4800, 7200]
    assert rows["gemm"]["total_ns"] == pytest.approx(2400 * 200_000, rel=0.05)
    assert rows["scale"]["total_ns"] == pytest.approx(4800 * 30_000, rel=0.05)
    assert 0.75 * 2400 < rows["gemm"]["estimated"] < 0.95 * 2400 < 0.95 * 7200 < rows["tick"]["estimated"]
    assert all(row["error_ns"] >= 150 * row["estimated"] for row in rows.values())
    assert len(report("steps", run)) == 60
    assert "GPU times are estimates" in cuflow("report", run).stdout
    assert recording.names("kernel") == {name: row["count"] - row["estimated"] for name, row in rows.items()}
    assert convert(run.parent, ".pftrace", run).counter("queue depth") == recording.slices("gpu_range") == []
    drawn = run.parent / "drawn.json"
    assert "busier than it looks" in cuflow("convert", run, "-o", drawn).stderr
    assert "busier than it looks" in " ".join(cuflow("report", drawn).stdout.split())
    assert "Record without --light" in cuflow("whatif", run, status=2).stderr


def test_the_time_of_a_call_on_an_idle_gpu_is_not_that_of_its_work(run, program):
    record(run, program, "slow host", options=["--light"])
    for category, truth in ("kernel", 3000), ("gpu_memcpy", 4000):
        measured = [it["duration_ns"] for it in events(run, category) if ERROR not in it["args"]]
        assert statistics.median(measured) == pytest.approx(truth, abs=700)


def test_short_work_on_an_idle_gpu_is_timed_behind_padding(run, program):
    record(run, program, "launch-bound", options=["--light"])
    times = defaultdict(list)
    for it in events(run, "kernel") + events(run, "gpu_memset") + events(run, "gpu_memcpy"):
        times[it["name"].split(" (")[0]].append(it["duration_ns"])
    truth = {"tick": 3000, "after_copy": 3000, "Memset": 2000, "Memcpy DtoH": 1500}
    assert {name: statistics.median(each) for name, each in times.items()} == pytest.approx(truth, rel=0.05)


def test_pairs_count_as_much_delayed_only_around_a_kernel_with_large_parameters(run, program):
    record(run, program, "uneven", options=["--light"])
    medians = {row["name"]: row["median_ns"] for row in report("kernels", run)}
    assert medians["large"] == pytest.approx(3000, rel=0.05) and medians["small"] > 3300


def test_a_driver_that_refuses_padding_is_asked_once_and_gives_rougher_times(run, program):
    assert record(run, program, "no padding", options=["--light"]).done.stdout == "1\n"
    row = report("kernels", run)[0]
    assert (row["count"], row["mean_ns"]) == (80_000, pytest.approx(3000, abs=1000))


def test_launches_that_block_are_not_padded(run, program):
    assert record(run, program, "no padding", options=["--light"], CUDA_LAUNCH_BLOCKING="1").done.stdout == "0\n"


def test_a_pair_that_marks_a_streams_progress_is_not_padded(run, program):
    pairs, paddings = map(int, record(run, program, "no waits", options=["--light"]).done.stdout.split())
    assert pairs - paddings >= 40_000 // 384 > paddings > 0


def test_a_busy_gpu_is_not_padded(run, program):
    # A new kernel's first turns are. Otherwise about 80 would be.
    assert int(record(run, program, "GPU-bound", options=["--light"]).done.stdout) < 10


def test_the_clocks_are_checked_after_each_pause(run, program):
    record(run, program, "bursts", options=["--light"])
    measured = [it for it in events(run, "kernel") if ERROR not in it["args"]]
    for burst in range(1, 5):
        times = [it["duration_ns"] for it in measured if it["args"]["grid"] == [burst, 1, 1]]
        # One check may be off by over a microsecond. With no correction, pairs are 4 us off.
        assert statistics.median(times) == pytest.approx(3000, abs=2000)


def test_the_clocks_are_followed_on_a_stream_that_is_never_waited_for(run, program):
    record(run, program, "sparse", options=["--light"])
    late = [it["duration_ns"] for it in events(run, "kernel")[1000:] if ERROR not in it["args"]]
    assert statistics.median(late) == pytest.approx(3000, abs=700)


def test_a_copy_of_managed_memory_keeps_the_time_that_its_call_waits(run, program):
    record(run, program, "managed", options=["--light"])
    # A busy machine makes some of the calls longer.
    assert min(it["duration_ns"] for it in events(run, "gpu_memcpy")) == pytest.approx(1e6, rel=0.05)


def test_a_launch_that_a_kill_interrupts_keeps_its_name(run, program):
    record(run, program, "stuck launch", options=["--light"], status=-9)
    calls = events(run, "cuda_driver")
    assert Counter(call["name"] for call in calls) == {"cuLaunchKernel": 201}
    assert calls[-1]["duration_ns"] > 100_000_000


def test_a_thread_may_launch_as_it_ends(run, program):
    recording = record(run, program, "late launches", options=["--light"])
    assert recording.counts("kernels", "api_calls", "dropped") == (200, 201, 0)


def test_a_child_that_was_forked_in_a_pause_and_only_launches_can_be_started(run, program):
    record(run, program, "told to start", f"{CUFLOW} ctl {run} start", options=["--light", "--paused"])
    assert Counter(kernel["name"] for kernel in events(run, "kernel")) == {"scale": 100}


def test_calls_that_find_no_room_are_counted_and_none_is_left_open(run, program, slow_disk):
    stalled = {"LD_PRELOAD": slow_disk, "STALL_SECONDS": 1, "CUFLOW_MEMORY_KIB": 256}
    recording = record(run, program, "flood", options=["--light"], **stalled)
    kernels, calls, dropped, still_open = recording.counts("kernels", "api_calls", "dropped", "open", status=1)
    assert (kernels, calls + dropped, dropped > 0, still_open) == (200_000, 200_001, True, 0)


def test_pairs_that_hold_up_other_threads_are_rare(run, program):
    pairs = int(record(run, program, "slow pairs", options=["--light"]).done.stdout)
    [row] = report("kernels", run)
    rests = check(run)["duration_ns"] / 50_000_000
    # Otherwise one launch in 384 would have a pair.
    assert row["count"] == 100_000 and 4 <= pairs < 100 + 4 * rests


def test_launches_that_take_no_lock_keep_their_shapes_and_their_order(run, program):
    recording = record(run, program, "without locks", options=["--light"])
    grids = defaultdict(list)
    for kernel in events(run, "kernel"):
        place, thread, _ = kernel["args"]["grid"]
        grids[kernel["name"], thread].append(place - 1)
    rounds = {("turns", 1): (10_000, 7), ("shapes", 1): (15_000, 2500), ("capture", 1): (1400, 7)}
    rounds |= {("child", 1): (700, 7)} | {("race", thread): (14_000, 7) for thread in (1, 2, 3, 4)}
    assert grids == {name: [at % shapes for at in range(count)] for name, (count, shapes) in rounds.items()}
    assert recording.counts("unlinked", "findings") == (0, [])


def test_work_that_there_seems_to_be_no_time_for_keeps_its_order(run, program):
    record(run, program, "squeezed", options=["--light"])
    kernels = events(run, "kernel")
    assert len({kernel["start_ns"] for kernel in kernels}) == len(kernels)
    assert [kernel["args"]["grid"][0] - 1 for kernel in kernels] == [at % 7 for at in range(10_001)]


def test_a_blocking_copy_stays_in_its_call_when_another_thread_launches_meanwhile(run, program):
    record(run, program, "launch during a copy", options=["--light"])
    [copy], [call] = events(run, "gpu_memcpy"), [it for it in events(run, "cuda_driver") if it["name"] == "cuMemcpy"]
    assert copy["start_ns"] + copy["duration_ns"] < call["start_ns"] + call["duration_ns"] + 100_000


def test_one_kernel_at_two_sizes_of_problem_is_not_averaged(run, program):
    record(run, program, "two sizes", options=["--light"])
    assert {row["name"]: row["gpu_ns"] / 400 for row in report("phases", run)} == pytest.approx(
        {"small": 23_000, "large": 130_000}, rel=0.1
    )


# A runtime call goes to the driver between CUPTI's callbacks, and a direct one gets its callbacks inside the driver.
LAUNCHER = """
import ctypes, subprocess, sys, time
from double import Gpu
gpu, driver = Gpu(), ctypes.CDLL("libcuda.so.1")
class Kernel(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("nanoseconds", ctypes.c_long), ("rest", ctypes.c_long * 3)]
tick, count, end = ctypes.byref(Kernel(b"tick", 3000)), 0, time.monotonic() + 3
while time.monotonic() < end:
    count += 1
    gpu.call("cudaLaunchKernel", 0, count)
    assert driver.cuLaunchKernel(tick, 1, 1, 1, 1, 1, 1, 0, None, None, tick) == 0
    gpu.kernel(count)
    gpu.call("cudaLaunchKernel", 1, count)
    if count == 100 and sys.argv[1:]:
        order = subprocess.Popen(sys.argv[1:])
    time.sleep(0.001)
print(count)
"""


@pytest.mark.parametrize("how", ["option", "command", "never"])
def test_detail_counts_nothing_twice(run, program, doubles, how):
    options = ["--light", *["--detail", "300ms/700ms"] * (how == "option")]
    order = [CUFLOW, "ctl", run, "detail", "500ms"] * (how == "command")
    variables = {"LD_LIBRARY_PATH": f"{program.parent}:{doubles}/cupti-13", "PYTHONPATH": HERE}
    recording = record(run, sys.executable, "-c", LAUNCHER, *order, options=options, **variables)
    calls, launched = recording.names("cuda_runtime") + recording.names("cuda_driver"), int(recording.done.stdout)
    assert (calls.total(), *recording.counts("kernels", "unlinked")) == (launched, launched, 0)
    assert (calls["cudaLaunchKernel"] > 50, calls["cuLaunchKernel"] > 50) == (how != "never", True)
    assert ("refuses `cuflow suspend`" in recording.done.stderr) == (how != "never")
    if how != "never":
        window = re.search(r"Add (--from \S+ --to \S+)", cuflow("whatif", run, status=2).stderr)[1].split()
        assert "estimate" not in cuflow("report", run, *window).stdout
        assert "tick" in {row["name"] for row in report("kernels", run, *window)}


# Replays two graphs in turn, which may be new in each step.
REPLAYER = """
import ctypes, os, struct, subprocess, sys, time
from double import Gpu
gpu, driver = Gpu(), ctypes.CDLL("libcuda.so.1")
class Graph(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("nanoseconds", ctypes.c_long), ("rest", ctypes.c_long * 3)]
graphs, count, end = [], 0, time.monotonic() + 3
while time.monotonic() < end:
    if not graphs or sys.argv[1] == "new graphs":
        graphs += [Graph(b"first", 3000), Graph(b"second", 9000)]
    for graph in graphs[-2:]:
        count += 1
        gpu.call("cudaGraphLaunch", 0, count)
        assert driver.cuGraphLaunch(ctypes.byref(graph), None) == 0
        struct.pack_into("<Q4xI", gpu.kernels[0][0], 144, 1, ctypes.addressof(graph) % 2**32)
        gpu.kernel(count, graph.name), gpu.kernel(count, graph.name)
        gpu.call("cudaGraphLaunch", 1, count)
    if count == 200:
        order = subprocess.Popen(sys.argv[2:])
    time.sleep(0.004)
print(count // 2, flush=True)
if sys.argv[1] == "killed":
    time.sleep(0.6), os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("case, detail", [("exits", "1s"), ("exits", "60s"), ("killed", "60s"), ("new graphs", "60s")])
def test_graphs_keep_their_numbers_and_steps_in_a_window_of_detail(run, program, doubles, case, detail):
    command = sys.executable, "-c", REPLAYER, case, CUFLOW, "ctl", run, "detail", detail
    variables = {"LD_LIBRARY_PATH": f"{program.parent}:{doubles}/cupti-13", "PYTHONPATH": HERE}
    recording = record(run, *command, options=["--light"], status=-9 * (case == "killed"), **variables)
    if case != "new graphs":
        assert {(it["name"], it["args"]["graph id"]) for it in events(run, "kernel")} == {("first", 1), ("second", 2)}
        assert len(report("steps", run)) == int(recording.done.stdout)
    assert "CUPTI timed all GPU work in 1 window" in cuflow("check", run).stdout
    window = re.search(r"Add (--from \S+ --to \S+)", cuflow("whatif", run, status=2).stderr)[1].split()
    assert "A step takes" in cuflow("whatif", run, *window).stdout
    assert "Graph 1" not in {row["name"] for row in report("kernels", run, *window)}


def test_a_program_with_a_sanitizer_starts(run, tmp_path):
    (tmp_path / "empty.cpp").write_text("int main() {}")
    compile("empty.cpp", "-fsanitize=address", "-oempty", folder=tmp_path)
    assert record(run, tmp_path / "empty", options=["--light", "--mpi"], ASAN_OPTIONS="detect_leaks=0").files == []


def test_captures_forks_and_what_the_program_destroys_are_left_alone(run, program):
    record(run, program, "lifetimes", options=["--light"])
    assert Counter(kernel["name"] for kernel in events(run, "kernel")) == {"tick": 800, "gemm": 2000}
    assert (check(run)["findings"], check(run)["hung"]) == ([], False)


@pytest.mark.parametrize(("scenario", "stuck"), [("spin", "spin"), ("collective", "ncclDevKernel_AllReduce")])
def test_after_a_kill_the_stuck_kernel_is_named(run, program, scenario, stuck):
    record(run, program, scenario, options=["--light"], status=-9)
    summary = check(run, status=1)
    [stream] = summary["waiting"]["groups"][0]["processes"][0]["streams"]
    assert (summary["hung"], summary["kernels"]) == (True, 200)
    assert (stream["name"], stream["queued"]) == (stuck, [{"name": "scale", "count": 5}])


def test_a_stuck_kernel_that_was_not_timed_is_among_those_named(run, program):
    record(run, program, "untimed spin", options=["--light"], status=-9)
    assert re.search(
        "waits in (tick or )?spin$",
        check(run, status=1)["waiting"]["summary"],
    )


@pytest.mark.parametrize(
    ("scenario", "stuck"),
    [
        ("stuck collective", "ncclDevKernel_AllReduce"),
        ("waiting collective", "tick"),
        ("per-thread spin", "tick"),
        ("release", "ncclDevKernel_AllReduce"),
    ],
)
def test_a_hang_is_laid_to_the_work_that_runs(run, program, scenario, stuck):
    record(run, program, scenario, options=["--light"], status=-9)
    assert check(run, status=1)["waiting"]["summary"].endswith(f"waits in {stuck}")
    assert f"{stuck}, unfinished" in cuflow("check", run, status=1).stdout


def test_the_last_release_of_a_context_ends_its_work(run, program):
    record(run, program, "last release", options=["--light"], status=-9)
    assert (check(run, status=None)["hung"], check(run, status=None)["kernels"]) == (False, 1)


def test_threads_that_end_keep_the_work_of_their_own_streams(run, program):
    recording = record(run, program, "short-lived threads", options=["--light"])
    assert recording.counts("kernels", "untimed", "findings") == (50_000, 0, [])


def fitted_steps(run, program, scenario, kernels):
    """The time of each step's kernels, and what the recording makes of it, as a ratio."""
    truths = map(int, record(run, program, scenario, options=["--light"]).done.stdout.split())
    times = [it["duration_ns"] for it in events(run, "kernel") if it["name"] == "gemm"]
    return [(truth, sum(times[kernels * step :][:kernels]) / truth) for step, truth in enumerate(truths)]


@pytest.mark.parametrize("scenario", ["event waits", "new grids"])
def test_kernels_that_vary_are_fitted_to_waits_for_events(run, program, scenario):
    # On a busy machine the thread wakes late from many of its waits.
    assert statistics.quantiles(abs(ratio - 1) for _, ratio in fitted_steps(run, program, scenario, 30))[0] < 0.03


@pytest.mark.parametrize("waits_every", [1, 400], ids=["in step", "far ahead"])
def test_waits_between_streams_are_followed(run, program, waits_every):
    record(run, program, "hand-overs", waits_every, options=["--light"])
    means = {row["name"]: row["mean_ns"] for row in report("kernels", run)}
    assert means == pytest.approx({"gemm": 200_000, "scale": 100_000}, rel=0.03)
    assert report("gpu", run)[0]["busy_ns"] == pytest.approx(2400 * 300_000, rel=0.03)


@pytest.mark.parametrize(("flags", "waits_every", "busy"), [(0, 1, 400_000), (0, 300, 400_000), (1, 1, 200_000)])
def test_the_default_stream_takes_turns_with_blocking_ones(run, program, flags, waits_every, busy):
    record(run, program, "default turns", flags, waits_every, options=["--light"])
    means = {row["name"]: row["mean_ns"] for row in report("kernels", run)}
    assert means == pytest.approx({"gemm": 200_000, "scale": 100_000}, rel=0.03)
    assert report("gpu", run)[0]["busy_ns"] == pytest.approx(1800 * busy, rel=0.05)


def test_hundreds_of_blocking_streams_lose_nothing(run, program):
    assert record(run, program, "many streams", options=["--light"]).counts("kernels", "dropped") == (200_000, 0)


@pytest.mark.parametrize("scenario", [("slow queries", 1000), ("one slow query", 1_500_000)], ids=["always", "once"])
def test_an_exit_waits_for_a_slow_collector(run, program, scenario):
    assert record(run, program, *scenario, options=["--light"]).counts("graph_runs") == (300,)


def test_an_exit_does_not_wait_for_a_driver_that_never_answers(run, program):
    assert "did not answer at the exit" in record(run, program, "slow queries", 10**9, options=["--light"]).done.stderr


def test_threads_that_share_streams_and_an_event_leave_none_waiting(run, program):
    assert record(run, program, "tangle", options=["--light"], status=-9).counts("kernels", "dropped") == (80_000, 0)
    assert "Hang" not in cuflow("check", run, status=None).stdout


@pytest.mark.parametrize("scenario", ["sharded", "prefetched"])
def test_kernels_that_vary_are_fitted_between_waits(run, program, scenario):
    steps = sorted(fitted_steps(run, program, scenario, 48))
    for shortest_or_longest in steps[:40], steps[80:]:
        # Unfitted, even the best quarter of either would be over a fifth off.
        assert statistics.quantiles(abs(ratio - 1) for _, ratio in shortest_or_longest)[0] < 0.15


def test_a_streams_wait_outlasts_a_threads_wait_for_an_earlier_event(run, program):
    record(run, program, "earlier event", options=["--light"])
    assert report("gpu", run)[0]["busy_ns"] == pytest.approx(200 * 7_000_000, rel=0.03)


def test_kernels_are_not_stretched_over_a_wait_before_an_event(run, program):
    record(run, program, "later event", options=["--light"])
    assert {row["name"]: row["mean_ns"] for row in report("kernels", run)}["gemm"] == pytest.approx(200_000, rel=0.03)


@pytest.mark.parametrize("scenario", ["only waits", "only records"])
def test_a_stream_that_only_orders_others_neither_hangs_nor_fills_up(run, program, scenario):
    record(run, program, scenario, options=["--light"], status=-9)
    said = cuflow("check", run, status=None).stdout
    assert "Hang" not in said and "dropped" not in said


def test_a_kernel_beside_another_may_have_waited_for_room(run, program):
    record(run, program, "side by side", options=["--light"])
    errors = {row["name"]: row["error_ns"] / row["total_ns"] for row in report("kernels", run)}
    assert errors["gemm"] < 0.2 and errors["scale"] > 0.7
    assert re.search(r" us +([7-9]\d|10\d)\.\d% .* scale\n", cuflow("report", run).stdout)


def test_a_kernel_beside_an_upload_may_read_long(run, program):
    record(run, program, "beside an upload", options=["--light"])
    errors = {row["name"]: row["error_ns"] / row["count"] for row in report("kernels", run)}
    assert errors["gemm"] < 4000 < 6000 < errors["scale"]


def test_a_copy_within_a_gpu_must_be_larger_to_be_always_timed(run, program):
    record(run, program, "large copies", options=["--light"])
    timed = Counter(
        (it["name"][7:11], it["args"]["bytes"]) for it in events(run, "gpu_memcpy") if ERROR not in it["args"]
    )
    assert timed["DtoD", 1 << 20] < 20 and min(timed["DtoD", 64 << 20], timed["HtoD", 1 << 20]) > 390


def test_copies_and_memsets_of_new_sizes_go_by_their_like(run, program):
    truths = map(int, record(run, program, "new sizes", options=["--light"]).done.stdout.split())
    totals = [sum(it["duration_ns"] for it in events(run, kind)) for kind in ("gpu_memcpy", "gpu_memset")]
    assert totals == pytest.approx(list(truths), rel=0.15)


@pytest.mark.parametrize("what", ["allocation", "prefetch", "host code"])
def test_other_time_before_a_wait_is_not_the_kernels(run, program, what):
    record(run, program, "distraction", what, options=["--light"])
    [row] = report("kernels", run)
    assert row["max_ns"] < 20_000_000 and row["error_ns"] < 300_000_000


def test_work_that_is_not_recorded_does_not_lengthen_what_is(run, program):
    record(run, program, "partly", options=["--light", "--capture", "range:forward"])
    [row] = report("kernels", run)
    assert row["mean_ns"] == pytest.approx(30_000, rel=0.05)


def test_an_event_stands_for_its_latest_record_on_any_thread(run, program):
    record(run, program, "shared event", options=["--light"])
    assert report("kernels", run)[0]["mean_ns"] == pytest.approx(200_000, rel=0.03)


def test_a_copy_between_gpus_names_them(run, program):
    record(run, program, "peers", options=["--light"])
    keys = "source device", "destination device"
    copies = [(it["name"].split()[1], *map(it["args"].get, keys)) for it in events(run, "gpu_memcpy")]
    assert copies == [("DtoD", None, None), ("PtoP", 1, 0)]


def test_a_graph_with_the_handle_of_one_before_a_reset_is_another(run, program):
    record(run, program, "graph after a reset", options=["--light"])
    assert {row["name"] for row in report("kernels", run)} == {"Graph 1", "Graph 2"}


def test_diff_allows_for_the_error_of_estimates(tmp_path, program):
    for name, nanoseconds in ("before", 1000), ("close", 1150), ("slower", 3000):
        record(tmp_path / name, program, "brief", nanoseconds, options=["--light"])
    for name, status in ("close", 0), ("slower", 1):
        cuflow("diff", tmp_path / "before", tmp_path / name, "--fail-above", "5%", "--gpu-time-only", status=status)


def test_a_kernel_that_is_slow_only_once_is_no_idle_time(run, program):
    record(run, program, "slow kernel", options=["--light"])
    assert report("kernels", run)[0]["total_ns"] == pytest.approx(1.26e9, rel=0.1)


def test_another_librarys_function_may_have_a_name_like_the_drivers(run, program, tmp_path):
    (tmp_path / "own.cpp").write_text('extern "C" double cuLoadFactor(double a, double b) { return a * b; }')
    compile("own.cpp", "-shared", "-fPIC", "-oown.so", folder=tmp_path)
    code = f"""from ctypes import *
for _ in range(2):
    function = CDLL("{tmp_path}/own.so").cuLoadFactor
    function.restype = c_double
    print(function(c_double(2), c_double(3)))
    CDLL("{program.parent}/libcuda.so.1")"""
    assert record(run, sys.executable, "-c", code, options=["--light"]).done.stdout == "6.0\n6.0\n"


@pytest.mark.parametrize("by_command", [False, True])
def test_a_dump_ends_a_hung_job_and_only_its_places_are_kept(run, tmp_path, program, by_command):
    options = ["--light", "--gpu-dumps", *["--end-hang", "1s"] * (not by_command)]
    order = f"(sleep 1.5; {CUFLOW} ctl {run} dump) &" * by_command
    job = "sh", "-c", f"{order} {program} spin; echo $?; wait"
    recording = record(run, *job, options=options, DOUBLE_DUMP=Program(tmp_path).hang())
    assert (recording.done.stdout, "A dump has ended 1 process" in recording.done.stderr) == ("134\n", by_command)
    assert [row["lanes"] for row in report("warps", run)] == [7, 25, 224]
    said = cuflow("check", run, status=1).stdout
    assert "\n    exchange: 7 lanes of block 3 at flag.cu:4, running\n" in said and "waits in spin" in said
    assert not [file for file in run.rglob("*") if file.is_file() and SECRET in file.read_bytes()]


def test_a_hang_is_ended_while_the_host_goes_on_launching(run, tmp_path, program):
    job, options = ("sh", "-c", f"{program} 'spin and launch'; echo $?"), ["--light", "--gpu-dumps", "--end-hang", "1s"]
    recording = record(run, *job, options=options, DOUBLE_DUMP=Program(tmp_path).hang())
    assert (recording.done.stdout, recording.counts("api_calls", status=1)[0] < 800) == ("134\n", True)
    assert "waits in spin" in cuflow("check", run, status=1).stdout


def test_a_dump_that_nobody_ordered_is_of_a_fault(run, tmp_path, program):
    job = "sh", "-c", f"{program} spin & sleep 1; echo >$(ls {run}/.cuflow-dumps/*.pipe); wait"
    dump = (built := Program(tmp_path)).dump({}, error_address=built.at(STORE), lost_exception=14)
    recording = record(run, *job, options=["--light", "--gpu-dumps"], DOUBLE_DUMP=dump)
    assert "a fault on the GPU ended the process" in recording.done.stderr
    assert "exchange: a warp at flag.cu:13, illegal address" in cuflow("check", run, status=1).stdout
    assert not list((run / ".cuflow-dumps").iterdir())


@pytest.mark.parametrize("scenario", ["steps", "backlog", "'unmarked backlog'"])
def test_a_job_that_gets_on_is_not_dumped(run, program, scenario):
    job = "sh", "-c", f"(sleep 0.4; {CUFLOW} ctl {run} dump) & {program} {scenario}; echo $?; wait"
    done = record(run, *job, options=["--light", "--gpu-dumps", "--end-hang", "300ms"]).done
    assert (done.stdout, "none was ended" in done.stderr) == ("0\n", True)


@pytest.mark.parametrize(("scenario", "snapshots"), [("idle", 1), ("long kernel", 0)])
def test_a_gpu_that_falls_idle_gets_a_snapshot(run, program, scenario, snapshots):
    record(run, program, scenario, options=["--light", "--keep", "64MiB", "--snapshot-when", "gap=700ms"])
    assert [check(it)["kernels"] for it in run.glob("snapshots/auto-*")] == [206] * snapshots


def test_a_lost_preload_is_a_finding(run, program):
    recording = record(run, "env", "LD_PRELOAD=", program, "each way", options=["--light"])
    assert "overwritten LD_PRELOAD" in recording.done.stderr and "LD_PRELOAD" in str(check(run, status=1)["findings"])


def test_dlsym_answers_as_before(run, tmp_path):
    library = '#include <dlfcn.h>\nextern "C" int getppid() { return 1 + ((int (*)())dlsym(RTLD_NEXT, "getppid"))(); }'
    (tmp_path / "other.cpp").write_text(library)
    compile("other.cpp", "-shared", "-fPIC", "-oother.so", folder=tmp_path)
    code = """
import ctypes, os
assert os.getppid() == 1 + int(open("/proc/self/stat").read().split()[3])
libc = ctypes.CDLL(None)
assert not libc.dlsym(None, b"cuLaunchKernel") and not hasattr(libc, "cuLaunchKernel")
"""
    assert record(run, sys.executable, "-c", code, options=["--light"], LD_PRELOAD=tmp_path / "other.so").files == []


def test_options_that_need_cupti_are_refused(run):
    for option in "--memory", "--capture=profiler":
        assert "--light" in cuflow("record", "-o", run, "--light", option, "--", "true", status=2).stderr
