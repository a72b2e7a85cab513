"""Replays and checkpoints against a double of the device: what is chosen, what is refused, and what is said."""

import json
import subprocess

import pytest
from recorded import environment, record
from support import ROOT, cuflow, report

ADD = "_ZN4demo3addIiEEvPT_"
ONE_LAUNCH = "x = allocate(); launch('add', x); print(x[0])"


@pytest.fixture
def on_device(with_doubles):
    def recorded(code, *options, libraries=("device", "checkpoint", "cupti-13"), **variables):
        code = f"import sys; sys.path.append({str(ROOT / 'python')!r})\nimport cuflow\nfrom device import *\n{code}"
        return with_doubles(code, libraries=libraries, options=options, **variables)

    return recorded


def test_replays_are_compared_and_the_program_sees_one_run(on_device):
    code = "x, y = allocate(), allocate(30_000); launch('add', x, 3); launch('noisy', y); print(x[0], y[0])"
    run = on_device(code, "--replay", 4)
    assert run.done.stdout == "3 1\n"
    add, noisy = report("replay", run.folder)
    assert (add["name"], add["deterministic"], add["runs"], add["allocation"]) == ("add", True, 4, None)
    assert (len(add["durations_ns"]), add["checkpoint_bytes"]) == (4, 120_004)
    assert (noisy["deterministic"], noisy["differing_runs"]) == (False, 3)
    assert (noisy["offset"], noisy["offset_is_exact"]) == (80_000, True)
    assert noisy["allocation"].startswith("allocation 2 (117 KiB of device memory")
    assert [(row["name"], row["count"]) for row in report("kernels", run.folder)] == [("add", 2)]
    assert {row["name"]: row["count"] for row in report("api", run.folder)} == {"cuLaunchKernel": 2, "cuMemAlloc": 2}
    assert run.counts("unlinked", "dropped", "unknown", "api_calls") == (0, 0, 0, 6)
    assert run.names("checkpoint") == {"Checkpoint save": 2, "Checkpoint restore": 6, "Checkpoint free": 2}


@pytest.mark.parametrize("pattern", ["^add<int>$", "demo::add", "^_ZN4demo"])
def test_a_kernel_is_chosen_by_any_of_its_names_with_a_skip_and_a_count(on_device, pattern):
    code = f"x = allocate(); launch('other', x); launch('{ADD}', x, 6)"
    run = on_device(code, "--replay", 2, "--kernel", pattern, "--kernel-skip", 3, "--kernel-count", 2)
    launches = run.slices("cuda_driver")[1:]
    assert ["distorted by" in call.get("args", {}) for call in launches] == [False] * 4 + [True, True, False]


def test_launches_count_only_while_recording_and_cupti_stays_attached(on_device):
    code = """
import time
for _ in range(3):
    time.sleep(0.02)
    x = allocate(30_000)
    launch('noisy', x)
cuflow.start()
launch('noisy', x)
print(ctypes.CDLL('libcupti.so.13').double_detachments(), x[0])"""
    run = on_device(code, "--replay", 2, "--paused")
    assert run.done.stdout == "0 2\n"
    assert [row["allocation"][:12] for row in report("replay", run.folder)] == ["allocation 3"]


def test_other_threads_are_held_so_that_no_restore_undoes_their_work(on_device):
    code = """
import threading
x, y = allocate(), allocate()
other = threading.Thread(target=launch, args=['count', y, 500])
other.start()
launch('add', x, 5)
other.join()
print(x[0], y[0])"""
    run = on_device(code, "--replay", 10, "--kernel", "add", "--kernel-count", 5)
    assert run.done.stdout == "5 500\n"
    assert [row["deterministic"] for row in report("replay", run.folder)] == [True] * 5


def test_a_launch_under_capture_is_skipped_and_does_not_count(on_device):
    code = "x = allocate(); cuda.cuStreamBeginCapture_v2(); launch('add', x, 3); cuda.cuStreamEndCapture()\n"
    skipped, replayed = report("replay", on_device(code + "launch('add', x)", "--replay", 2).folder)
    assert (skipped["deterministic"], replayed["deterministic"]) == (None, True)
    assert "graph was being captured" in skipped["skipped"]


@pytest.mark.parametrize(
    "code, variables, words",
    [
        (ONE_LAUNCH.replace("add", "ncclDevKernel_AllReduce"), {}, "it is a collective"),
        (ONE_LAUNCH, {"DOUBLE_FAILS": "cuptiCheckpointSave=8"}, "lower --checkpoint-reserve-device"),
        (ONE_LAUNCH, {"DOUBLE_FAILS": "cuptiCheckpointSave=15"}, "could not save a checkpoint (CUPTI_ERROR_NOT_INIT"),
        (ONE_LAUNCH, {"DOUBLE_FAILS": "cuptiCheckpointRestore=1"}, "memory may now be wrong"),
        (ONE_LAUNCH, {"DOUBLE_FAILS": "cuCtxSynchronize=700"}, "earlier GPU work failed: CUDA error 700"),
        (ONE_LAUNCH, {"DOUBLE_FAILS": "cuModuleLoadData=2"}, "its memory cannot be compared"),
        (ONE_LAUNCH, {"libraries": ("device", "cupti-13")}, "libcheckpoint.so comes with CUPTI"),
        (
            "x, pinned = allocate(), allocate(1, 'cuMemHostAlloc'); launch('indirect', x); print(pinned[0])",
            {},
            "pinned memory at",
        ),
    ],
    ids=["collective", "memory", "save", "restore", "fault", "compare", "library", "pinned"],
)
def test_what_cannot_be_replayed_runs_once_and_says_why(on_device, code, variables, words):
    run = on_device(code, "--replay", 3, **variables)
    assert run.done.stdout == "1\n"
    assert words in run.done.stderr
    [row] = report("replay", run.folder)
    assert row["deterministic"] is None
    assert words in row["skipped"]


@pytest.mark.parametrize(
    "making, reason",
    [
        ("ctypes.pointer(ctypes.c_int())", "ordinary host memory"),
        ("allocate(); cuda.cuIpcOpenMemHandle_v2()", "another process"),
    ],
)
def test_memory_that_no_checkpoint_holds_is_written_once(on_device, making, reason):
    run = on_device(f"x = {making}; launch('add', x); print(x[0])", "--replay", 5)
    assert (run.done.stdout, reason in report("replay", run.folder)[0]["skipped"]) == ("1\n", True)


def test_a_replay_is_no_queue_and_no_regression(on_device, tmp_path):
    code = """
x = allocate()
for step in range(12):
    with cuflow.phase('both'):
        launch('add', x), launch('other', x, 9)
"""
    run = on_device(code, "--replay", 3, "--kernel", "other", "--kernel-count", 90)
    assert f"next: cuflow report {run.folder}" in run.done.stderr
    assert max(max(event["args"].values()) for event in run.events() if event["ph"] == "C") == 1
    rows = json.loads(cuflow("diff", run.folder, run.folder, "--keep-warm-up", "--format", "json").stdout)["phases"]
    assert [(row["before_count"], row["after_count"]) for row in rows] == [(2, 2)]


def test_the_time_of_a_replay_is_no_stall(on_device):
    code = "x = allocate(); launch('other', x); launch('add', x); launch('other', x)"
    options = "--replay", 2, "--kernel", "add", "--snapshot-when", "gap=500ms"
    run = on_device(code, *options, DOUBLE_RESTORE_SECONDS=2)
    assert (report("replay", run.folder)[0]["restore_ns"] > 2e9, "snapshot" in run.done.stderr) == (True, False)


def test_a_kill_during_a_replay_is_said(on_device):
    code = "import threading; threading.Timer(1.5, os.kill, [os.getpid(), 9]).start(); launch('add', allocate())"
    run = on_device(code, "--replay", 2, status=-9, DOUBLE_RESTORE_SECONDS=30)
    shown = cuflow("report", run.folder, "--section", "replay")
    assert "recording ends during one" in shown.stdout + shown.stderr


def test_a_restore_that_misses_memory_is_caught(on_device):
    assert "did not bring back" in on_device(ONE_LAUNCH, "--replay", 3, DOUBLE_RESTORES_NOTHING=1).done.stderr


def test_the_checkpoints_options_reach_cupti(on_device):
    options = "--checkpoint-optimize", "--checkpoint-reserve-device", "all", "--checkpoint-reserve-host", "8MiB"
    run = on_device(ONE_LAUNCH, "--replay", 4, *options, DOUBLE_SHOWS_OPTIONS=1)
    assert "options 700 8 1\n" in run.done.stderr
    assert (run.done.stdout, report("replay", run.folder)[0]["runs"]) == ("1\n", 4)


@pytest.mark.parametrize(
    "options, words",
    [(("--kernel", "gemm"), "--kernel gemm matches none"), (("--kernel-skip", 1), "--kernel-skip is 1")],
)
def test_a_choice_that_comes_to_nothing_says_so(on_device, options, words):
    assert words in on_device(ONE_LAUNCH, "--replay", 2, *options).done.stderr


@pytest.mark.parametrize(
    "options, words",
    [
        (("--kernel", "add"), "--replay"),
        (("--replay", 1), "from 2 to"),
        (("--replay", 2, "--kernel", "add("), "--kernel <REGEX>"),
        (("--replay", 2, "--checkpoint-reserve-host", "512"), "such as 2GiB"),
    ],
)
def test_bad_options_are_refused_before_the_program_runs(run, options, words):
    done = record(run, "echo", "ran", options=options, status=2).done
    assert done.stdout == ""
    assert words in done.stderr


def test_an_ordinary_recording_does_not_load_the_inspector(on_device):
    code = "launch('add', allocate()); print('inspect.so' in open('/proc/self/maps').read())"
    assert on_device(code).done.stdout == "False\n"
    assert on_device(code, "--replay", 2).done.stdout == "True\n"


@pytest.mark.parametrize("options", [(), ("--paused",)])
def test_a_checkpoint_by_hand_rolls_back_and_shows_on_the_timeline(on_device, options):
    code = """
x = allocate()
with cuflow.checkpoint() as saved:
    for _ in range(2):
        launch('add', x, 3)
        cuda.cuMemFree_v2(allocate())
        saved.restore()
        print(x[0])
    cuda.cuMemFree_v2(x)
    try:
        saved.restore()
    except cuflow.CheckpointError as error:
        print(error)
saved.restore()"""
    run = on_device(code, *options, status=1)
    assert run.done.stdout.startswith("0\n0\ncannot restore a checkpoint: the memory at")
    assert "CheckpointError: cannot restore a checkpoint: there is no such checkpoint" in run.done.stderr
    assert run.names("checkpoint") == {"Checkpoint save": 1, "Checkpoint restore": 2, "Checkpoint free": 1}


@pytest.mark.parametrize(
    "fails, words", [("cuCtxGetCurrent=1", "no CUDA context"), ("cuptiCheckpointSave=8", "too little memory")]
)
def test_a_checkpoint_by_hand_raises_where_it_cannot_work(on_device, fails, words):
    assert words in on_device("with cuflow.checkpoint(): pass", status=1, DOUBLE_FAILS=fails).done.stderr


def test_the_header_fails_loudly_without_cuflow_and_without_cuda(run, tmp_path):
    source = "#include <cuflow.h>\nint main(void) { return cuflow_checkpoint_restore(cuflow_checkpoint_save()) + 8; }"
    program = tmp_path / "program"
    command = ["gcc", "-xc", "-", f"-I{ROOT}/recorder/include", "-o", program, "-ldl"]
    subprocess.run(command, input=source, text=True, check=True)
    alone = subprocess.run([program], env=environment(), capture_output=True, text=True)
    assert alone.returncode == 7
    assert "cannot save a checkpoint: the program is not running under `cuflow record`" in alone.stderr
    assert "cannot save a checkpoint: this process has not used CUDA" in record(run, program, status=7).done.stderr


def test_env_sets_the_same_variables(tmp_path):
    lines = cuflow("env", "-o", tmp_path, "--format", "plain", "--replay", 5, env=environment()).stdout.split()
    assert {"CUFLOW_KERNEL=.", "CUFLOW_REPLAY=5"} <= set(lines)
