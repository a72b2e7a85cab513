"""The recorder's disk and memory follow what is recorded, and what must be dropped is what matters least."""

import gzip
import itertools
import signal
import subprocess
import sys
from collections import Counter

import nvidia
import pytest
from jobs import eventually, recording_variables
from recorded import Recording, record
from support import CUFLOW, ROOT, check

LARGEST_HIDDEN_FILE = (7680 + 4) << 10


def bytes_in(run):
    """Hidden files too."""
    return sum(file.stat().st_size for file in run.iterdir())


def run_with_env(run, *program, options=(), **more):
    variables = recording_variables(run, *options)
    return subprocess.run([*map(str, program)], env=variables, capture_output=True, text=True, timeout=100, **more)


def test_a_process_that_recorded_little_leaves_little_once_another_starts(run, client):
    assert run_with_env(run, client, "kill", 0).returncode == -signal.SIGKILL
    assert check(run)["ranges"] == 1003
    run_with_env(run, client, "wait", 0, input="\n")
    assert bytes_in(run) < 192 << 10
    assert check(run)["ranges"] == 1009


@pytest.mark.parametrize(
    ("options", "most"), [([], 8 * LARGEST_HIDDEN_FILE + 80 * (128 << 10)), (["--keep", "10MiB"], 10 << 20)]
)
def test_few_of_many_workers_that_die_at_once_have_reserved_room(run, client, options, most):
    run_with_env(run, client, "workers-at-once", 80, options=options)
    assert bytes_in(run) <= most
    assert check(run)["ranges"] == 80


def crowd_out(run):
    """Leaves the next process to start with the smallest hidden file."""
    run.mkdir()
    for pid in range(8):
        (run / f".node-{pid}.cuflow.slots").touch()


@pytest.mark.parametrize("is_crowded", [False, True])
def test_the_program_never_waits_for_the_hidden_file_to_grow(run, client, slow_disk, is_crowded):
    if is_crowded:
        crowd_out(run)
    recording = record(run, client, "burst", 300_000, LD_PRELOAD=slow_disk, STALL_SECONDS=1, CUFLOW_HOST="node")
    assert recording.counts("ranges", "dropped") == (300_000, 0)


def test_the_writer_grows_a_hidden_file_that_started_small(run, start_job):
    crowd_out(run)
    job = start_job(CUFLOW_HOST="node")
    job.do("work('burst', 2000)")
    eventually(lambda: (run / f".node-{job.process.pid}.cuflow.slots").stat().st_size > 64 << 10)


def test_keep_holds_when_a_pid_is_used_again(run, client):
    run_with_env(run, client, "exec-again", 30, options=["--keep", "1MiB"])
    assert bytes_in(run) <= 1 << 20
    assert len(list(run.glob(".*.slots"))) < 5


def test_a_running_process_is_not_taken_for_dead_without_its_lock(run, client, start_job):
    job = start_job()
    job.do("work('before')")
    # Nobody locks the copy, as on a file system whose locks do not hold.
    [hidden] = run.glob(".*.slots")
    content = hidden.read_bytes()
    hidden.unlink()
    hidden.write_bytes(content)
    run_with_env(run, client, "wait", 0, input="\n")
    assert hidden.read_bytes() == content


def test_the_times_of_a_thread_always_go_forward(run, client):
    ranges = record(run, client, "ranges", 5000).rows("Range")
    times = [time for row in sorted(ranges, key=lambda row: row.start) for time in (row.start, row.end)]
    assert len(times) == 10_000 and all(earlier < later for earlier, later in itertools.pairwise(times))


@pytest.mark.parametrize("options", [[], ["--keep", "10MiB"]])
def test_dead_workers_take_what_they_recorded(run, client, options):
    assert run_with_env(run, client, "workers", 160, 10, options=options).stderr == ""
    hidden = [file.stat().st_size for file in run.glob(".*.slots")]
    assert bytes_in(run) - sum(hidden) < 160 * (4 << 10)
    assert len(hidden) < 20 and sum(hidden) < 3 * LARGEST_HIDDEN_FILE
    assert Recording(run).counts("ranges", "dropped") == (1600, 0)


def test_keep_holds_with_the_hidden_files_of_dead_workers(run, client):
    run_with_env(run, client, "workers", 80, 2000, options=["--keep", "1MiB"])
    assert 512 << 10 < bytes_in(run) <= 1 << 20


def test_a_running_process_closes_the_file_of_a_dead_one(run, start_job):
    running, dying = start_job(), start_job()
    for job in running, dying:
        job.do("with phase('step'): pass")
    dying.process.kill()
    dying.process.wait()
    eventually(lambda: len(list(run.glob(".*.slots"))) == 1)
    running.end()
    assert Recording(run).names("nvtx") == {"step": 2}


def test_a_burst_before_a_sudden_exit_is_kept(run, client):
    run_with_env(run, client, "workers", 1, 100_000)
    assert Recording(run).counts("ranges", "dropped") == (100_000, 0)


def test_events_wait_in_memory_when_the_hidden_file_cannot_grow(run, client):
    assert record(run, client, "without-hidden-file", 100_000).counts("ranges", "dropped") == (100_001, 0)


def test_the_hidden_file_of_the_first_release_is_read_whole(tmp_path):
    for name, hidden in ("killed.cuflow", ""), ("killed.cuflow.slots", "."):
        packed = ROOT / f"tests/fixtures/slots-1/{name}.gz"
        (tmp_path / f"{hidden}{name}").write_bytes(gzip.decompress(packed.read_bytes()))
    summary = check(tmp_path)
    assert (summary["ranges"], summary["open"], summary["findings"]) == (1003, 3, [])


@pytest.mark.parametrize(("program", "status"), [("crowd", 0), ("killed-crowd", -9)])
def test_every_one_of_many_threads_keeps_its_range(run, client, program, status):
    assert record(run, client, program, 2000, 1, status=status).counts("ranges", "dropped") == (2000, 0)


def test_blocks_that_threads_hold_leave_room_for_events(run, client):
    recording = record(run, client, "crowd", 300, 2, CUFLOW_MEMORY_KIB=1024)
    assert recording.counts("ranges", "dropped") == (600, 0)


@pytest.mark.parametrize("flood", ["pushes", "starts", "marks", "another domain", "another thread"])
def test_outer_ranges_are_the_last_to_go(run, client, slow_disk, flood):
    stalled = {"LD_PRELOAD": slow_disk, "STALL_SECONDS": 1, "CUFLOW_MEMORY_KIB": 256}
    recording = record(run, client, "flood", 50_000, flood, **stalled)
    (dropped, still_open), names = recording.counts("dropped", "open", status=1), recording.names("nvtx")
    assert (names["tick"] + dropped, dropped > 0, still_open) == (500_000, True, 0)
    assert (names["train"], names["step"], names["batch"]) == (1, 10, 10)


def test_registered_strings_take_no_memory_and_stay_right(run, client):
    recording = record(run, client, "register", 1_000_000, options=["--rotate", "64KiB"])
    grown_kib, descriptors, child_status = map(int, recording.done.stdout.split())
    assert (grown_kib < 12 << 10, descriptors, child_status) == (True, 0, 0)
    expected = Counter({f"request {number} of a million": 2 for number in range(0, 1_000_000, 1000)})
    assert recording.names("nvtx") == expected + Counter(["only the child's", "only the parent's"])


def test_a_domain_keeps_its_name_when_threads_crowd_it_out_of_the_tables(run, client):
    record(run, client, "late-domain", 12_000, options=["--rotate", "50ms"])
    for file in sorted(run.iterdir())[:-2]:
        file.unlink()
    assert Recording(run).slices("nvtx")[-1]["args"] == {"domain": "late"}


def test_the_benchmark_of_the_recorder_gives_all_its_figures():
    command = [sys.executable, ROOT / "bench/recorder.py", nvidia.package(nvidia.NVTX) / "include", CUFLOW]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert (len(lines), lines[-1].endswith("bytes an event")) == (5, True)
