"""What --unified, --memory, --flush and --gpu-counters store, on a real GPU."""

import shutil
import signal
from collections import Counter

import pytest
from recorded import record

MIB = 1 << 20
MIGRATION, HOST_FAULT, DEVICE_FAULT, THRASHING, THROTTLING = 1, 2, 3, 4, 5
TO_DEVICE, TO_HOST = 1, 2
ALLOCATED, FREED, NAMED, POOL_RESIZED, CONTEXT_ENDED = 1, 2, 3, 4, 5
PINNED, DEVICE, ARRAY, MANAGED, STATIC = 2, 3, 4, 5, 6


@pytest.fixture
def run(tmp_path, memory, cupti):
    def recorded(arguments, options, **more):
        program = [memory, *arguments.split()]
        return record(tmp_path / "run", *program, options=options.split(), CUFLOW_CUPTI=cupti, timeout=60, **more)

    return recorded


def moved(recording):
    rows = [row for row in recording.rows("Paging") if row.kind == MIGRATION]
    return tuple(sum(row.bytes for row in rows if row.direction == way) for way in (TO_DEVICE, TO_HOST))


def changes(recording, change):
    return sorted((row.memory, row.bytes) for row in recording.rows("Allocation") if row.change == change)


@pytest.mark.parametrize("ending", ["free", "exit", "reset", "kill"])
def test_no_migration_is_lost_however_the_program_ends(run, ending):
    recording = run(f"bounce {ending}", "--unified", status=-signal.SIGKILL if ending == "kill" else 0)
    assert recording.done.stdout == "10\n"
    assert moved(recording) == (14 * MIB, 10 * MIB)
    assert {row.kind for row in recording.rows("Paging")} == {MIGRATION, HOST_FAULT, DEVICE_FAULT}
    assert len(changes(recording, CONTEXT_ENDED)) == (ending == "reset")
    assert recording.counts("kernels", "unlinked", "untimed") == (10, 0, 0)


def test_no_migration_is_lost_at_a_free(run):
    assert moved(run("hurry", "--unified")) == (1000 * MIB, 1000 * MIB)


def test_transfers_alone(run):
    recording = run("bounce", "--unified=transfers")
    assert moved(recording) == (14 * MIB, 10 * MIB)
    assert {row.kind for row in recording.rows("Paging")} == {MIGRATION}


def test_a_prefetch_just_before_the_exit_is_kept_and_told_from_a_fault(run):
    # The driver reports it unasked in about two runs of three.
    for _ in range(10):
        recording = run("prefetch", "--unified")
        assert moved(recording) == (2 * MIB, 0)
        assert {row.cause for row in recording.rows("Paging") if row.kind == MIGRATION} == {1}
        shutil.rmtree(recording.folder)


def test_thrashing_and_throttling(run):
    assert {row.kind for row in run("thrash", "--unified").rows("Paging")} >= {THRASHING, THROTTLING}


@pytest.mark.parametrize(("option", "distance"), [("", 1024), ("--page-align", 4096)])
def test_padding_to_pages(run, option, distance):
    left, right = (int(word, 16) for word in run("share-a-page", f"--unified {option}").done.stdout.split())
    assert (left % 4096, right - left) == (0, distance)


@pytest.mark.parametrize("option", ["", "--paused"])
def test_every_kind_of_allocation(run, option):
    recording = run("every-kind", f"--memory {option}")
    sizes = {PINNED: [5, 6], DEVICE: [7, 11, 12, 64], ARRAY: [9], MANAGED: [1]}
    freed = [(memory, size * MIB) for memory in sizes for size in sizes[memory]]
    assert changes(recording, FREED) == freed
    assert changes(recording, ALLOCATED) == sorted([*freed, (DEVICE, 3 * MIB), (STATIC, 1024)])
    pool = [row.bytes for row in recording.rows("Allocation") if row.change == POOL_RESIZED]
    assert pool[0] >= 11 * MIB
    assert pool[-1] == 0
    made = {row.correlation for row in recording.rows("Allocation") if row.change == ALLOCATED and not row.name}
    assert {row.correlation for row in recording.rows("Caller")} == made


@pytest.mark.parametrize("option", ["", "--flush kernel"])
def test_what_graphs_allocate(run, option):
    recording = run("graph", f"--memory {option}")
    held = [0]
    for row in recording.rows("Allocation"):
        if row.name == "graph memory":
            held.append(held[-1] + (row.bytes if row.change == ALLOCATED else -row.bytes))
    assert [max(held), held[-1]] == [int(line) for line in recording.done.stdout.split()]
    assert recording.counts("kernels", "unlinked") == (4, 0)


def test_flushed_kernels_outlive_an_immediate_kill(run):
    recording = run("launch-and-die", "--flush kernel", status=-signal.SIGKILL)
    assert recording.counts("kernels", "unlinked", "untimed") == (7, 0, 0)


def test_flushing_leaves_a_failing_kernel_its_error(run):
    recording = run("fail", "--flush kernel")
    assert recording.done.stdout == "cudaErrorLaunchFailure\n"
    assert len(recording.rows("Kernel")) == 2


def test_counters_follow_the_load(run):
    rows = run("work", "--gpu-counters").rows("Counter")
    most = {name: max(row.value for row in rows if row.name == name) for name in {row.name for row in rows}}
    print(most)
    assert min(Counter(row.name for row in rows).values()) >= 5
    assert most["Utilisation"] > 50
    assert most["PCIe received"] > 1000
    assert most["Memory used by all processes"] > 1024
    assert 50 < most["Power"] < 2000


def test_gpu_counters_begin_with_the_recording(run):
    recording = run("work", "--gpu-counters --delay 800ms")
    assert sum(row.name == "Utilisation" for row in recording.rows("Counter")) >= 2
