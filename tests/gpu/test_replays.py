"""Replays, checkpoints by hand, and suspending, on a real GPU."""

import os
import select
import subprocess
import sys
from pathlib import Path

import pytest
from recorded import environment, record
from support import ROOT, cuflow, report

OPTIMIZED, ON_HOST = ("--checkpoint-optimize",), ("--checkpoint-reserve-device", "all")


@pytest.fixture(scope="session")
def replay(build):
    return os.environ.get("CUFLOW_TEST_REPLAY") or build("replay", "-lcuda", f"-I{ROOT}/recorder/include")


@pytest.fixture
def recorded(tmp_path, replay, cupti):
    return lambda mode, *options: record(tmp_path / "run", replay, mode, options=options, CUFLOW_CUPTI=cupti)


@pytest.mark.parametrize(
    "options",
    [(), OPTIMIZED, ON_HOST, (*ON_HOST, "--checkpoint-reserve-host", "all")],
    ids=["plain", "optimized", "on_host", "on_disk"],
)
def test_a_reduction_repeats_exactly_and_an_atomic_sum_does_not(recorded, options):
    run = recorded("printing", "--replay", 10, *options)
    assert run.done.stdout == "run 1048576\n" * 10 + "sum 1048576\n"
    reduction, atomic = report("replay", run.folder)
    assert (reduction["short_name"], reduction["deterministic"], reduction["skipped"]) == (
        "reduce_in_place",
        True,
        None,
    )
    assert (len(reduction["durations_ns"]), reduction["checkpoint_bytes"]) == (10, (8 << 20) + 64)
    assert (atomic["short_name"], atomic["deterministic"], atomic["offset"] // 4) == ("atomic_sum", False, 10)
    assert atomic["allocation"] == "sums"
    assert [(row["short_name"], row["count"]) for row in report("kernels", run.folder)] == [("atomic_sum", 2)]
    assert sum(row["count"] for row in report("copies", run.folder)) == 4
    assert run.counts("unlinked", "dropped", "untimed") == (0, 0, 0)


def test_every_kind_of_launch_and_of_memory_is_replayed(recorded):
    run = recorded("kinds", "--replay", 3, "--kernel", "add_one", "--kernel-count", 100)
    assert run.done.stdout == "6 1 1 1 1 10\n"
    rows = report("replay", run.folder)
    assert [(row["deterministic"], len(row["durations_ns"]), row["skipped"]) for row in rows] == [(True, 3, None)] * 10


def test_a_difference_is_found_in_a_variable_a_pool_and_a_mapping(recorded):
    rows = report("replay", recorded("differences", "--replay", 10, "--kernel-count", 2).folder)
    assert [(row["deterministic"], row["offset"] // 4) for row in rows] == [(False, 0), (False, 100_000), (False, 2)]
    assert rows[0]["allocation"] == "total"


@pytest.mark.parametrize("options", [(), OPTIMIZED, ON_HOST], ids=["plain", "optimized", "on_host"])
def test_the_last_word_of_eight_gibibytes_is_compared(recorded, options):
    [row] = report("replay", recorded("large", "--replay", 5, *options).folder)
    assert (row["runs"], row["deterministic"], row["offset"] // 4) == (5, False, (2 << 30) - 1)
    print({key: row[key] for key in ("checkpoint_bytes", "save_ns", "restore_ns")})


def test_captures_and_collectives_are_skipped(recorded):
    run = recorded("unsafe", "--replay", 3)
    assert run.done.stdout == "3\n"
    captured, collective, replayed = report("replay", run.folder)
    assert "captured" in captured["skipped"]
    assert "collective" in collective["skipped"]
    assert replayed["deterministic"]


def test_other_threads_lose_nothing(recorded):
    run = recorded("threads", "--replay", 5, "--kernel", "add_one", "--kernel-count", 100)
    assert run.done.stdout == "lost 0 and 0 of 6\n"
    rows = report("replay", run.folder)
    assert [row["deterministic"] for row in rows] == [True] * 5 + [None]
    assert "pinned memory" in rows[5]["skipped"]


@pytest.mark.parametrize("options", [(), ("--paused",)], ids=["recording", "paused"])
def test_a_checkpoint_by_hand_rolls_back_until_its_memory_is_freed(recorded, options):
    run = recorded("by_hand", *options)
    assert run.done.stdout == "1 1 -1\n"
    assert "has been freed" in run.done.stderr
    assert run.names("checkpoint") == {"Checkpoint save": 1, "Checkpoint restore": 2, "Checkpoint free": 1}
    assert run.counts("unlinked", "dropped", "untimed") == (0, 0, 0)


def test_pytorch_kernels_replay_and_a_step_rolls_back(tmp_path):
    script = Path(__file__).with_name("torch_replay.py")
    run = record(tmp_path / "run", sys.executable, script, options=["--replay", 5], PYTHONPATH=ROOT / "python")
    assert run.done.stdout == "2097152.0 513.0\nFalse True\n"
    rows = report("replay", run.folder)
    assert [row["skipped"] for row in rows if row["skipped"]] == []

    def verdict(*parts):
        return next(row["deterministic"] for row in rows if any(part in row["name"] for part in parts))

    assert (verdict("MulFunctor"), verdict("gemm", "nvjet"), verdict("indexFunc")) == (True, True, False)


class Counter(subprocess.Popen):
    def __init__(self, *command):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment())
        assert self.stdout.readline() == b"1\n"

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


def test_a_suspended_program_waits_and_then_counts_on(replay):
    with Counter(replay, "counting") as counter:
        for count in 2, 3:
            cuflow("suspend", counter.pid)
            counter.stdin.write(b".")
            assert select.select([counter.stdout], [], [], 0.3)[0] == []
            cuflow("resume", counter.pid)
            assert int(counter.stdout.readline()) == count
        assert counter.communicate(b"." * 97, timeout=20)[0].split()[-1] == b"100"


def test_a_recorded_program_is_refused_and_runs_on(replay, cupti, tmp_path):
    variables = cuflow("env", "-o", tmp_path / "run", "--format", "plain").stdout.split()
    with Counter("env", *variables, f"CUFLOW_CUPTI={cupti}", replay, "counting") as counter:
        said = cuflow("suspend", counter.pid, status=2).stderr
        assert "has ever used CUPTI" in said
        assert "It is running as before" in said
        assert counter.communicate(b".", timeout=20)[0] == b"2\n"
