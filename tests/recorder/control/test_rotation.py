"""Segments, the cap on a folder, and snapshots."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import eventually, kill_steady_client, recording_variables
from recorded import Recording, record
from support import CUFLOW, check, cuflow


def segments(run):
    return sorted(run.glob("*.*-0*.cuflow*"))


def bytes_in(run):
    return sum(file.stat().st_size for file in run.rglob("[!.]*.cuflow*"))


def test_segments_read_together_as_one_file_does(run, start_job):
    job = start_job("--rotate", "200ms", wrapped=True)
    job.do("""
        with phase('across'):
            for _ in range(5):
                launch = gpu.called()
                work('step', 100)
                time.sleep(0.6)
                gpu.kernel(launch, b'late')
    """)
    eventually(lambda: list(run.glob("*.zst")))
    assert "from 1 process" in job.end()
    files = segments(run)
    assert (len(files) >= 5, sorted(run.iterdir()), {file.suffix for file in files}) == (True, files, {".zst"})

    recording = Recording(run)
    assert recording.counts("kernels", "api_calls", "ranges", "unlinked", "finished") == (505, 505, 501, 0, True)
    assert recording.launches() == {("cudaLaunchKernel", "tick"): 500, ("cudaLaunchKernel", "late"): 5}
    assert recording.slices("nvtx")[0]["dur"] > 3e6

    alone = [check(file) for file in files]
    assert sum(summary["kernels"] for summary in alone) == 505
    assert {summary["processes"][0]["pid"] for summary in alone} == {recording.check()["processes"][0]["pid"]}
    assert "(unnamed)" not in cuflow("report", *files[-2:], "--section", "kernels").stdout
    assert any("begins at segment 2" in note for note in alone[1]["notes"])
    files[2].unlink()
    assert "segment 3 is missing" in check(run, status=1)["findings"][0]


def test_keep_caps_a_folder_that_ranks_share(run, client):
    variables = recording_variables(run, "--keep", "4MiB", WORLD_SIZE=2)
    ranks = [subprocess.Popen([client, "different", "400000"], env=variables | {"RANK": rank}) for rank in "01"]
    (run / "notes.cuflow.zst.txt").write_text("mine")
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert 1 << 20 < bytes_in(run) <= 4 << 20
    summary = check(run, status=None)
    assert (summary["damaged"], summary["finished"], (run / "notes.cuflow.zst.txt").exists()) == (0, True, True)
    assert not [finding for finding in summary["findings"] if "missing" in finding]
    assert any("earlier ones were dropped" in note for note in summary["notes"])


def test_a_complaint_outlives_its_segment(run, start_job):
    job = start_job("--rotate", "200ms")
    job.do("gpu.cupti.double_fail(b'gone'); [(work('step'), time.sleep(0.3)) for _ in range(3)]")
    job.end()
    assert "no longer being recorded" in check(segments(run)[-1], status=1)["findings"][0]


def test_kills_during_rotation_lose_nothing_in_silence(tmp_path, client):
    chance = random.Random(2)
    for attempt in range(int(os.environ.get("CUFLOW_TEST_KILLS", 6))):
        run = tmp_path / f"run{attempt}"
        done, numbers = kill_steady_client(client, run, chance.uniform(0.02, 0.3), "--rotate", "1ms")
        assert numbers == list(range(1, len(numbers) + 1))
        summary = check(run, status=None)
        assert summary["damaged"] == 0
        assert done <= len(numbers) or "may be missing" in summary["findings"][0]
        shutil.rmtree(run)


def test_a_folder_can_be_read_while_it_rotates(run, start_job):
    job = start_job("--rotate", "1ms", wrapped=True)
    job.do("threading.Thread(target=lambda: [(work('step', 9), time.sleep(0.01)) for _ in range(200)]).start()")
    counts = []
    while not counts or counts[-1] < 1800:
        summary = check(run, status=None)
        assert (summary["damaged"], summary["finished"]) == (0, False)
        assert not [finding for finding in summary["findings"] if "segment" in finding]
        counts.append(summary["api_calls"])
    assert counts[-1] == 1800


def test_a_sidecar_packs_what_is_closed_and_nothing_else(run, start_job):
    with subprocess.Popen([CUFLOW, "archive", "--watch", run], stderr=subprocess.PIPE, text=True) as sidecar:
        sidecar.stderr.readline()
        rotating, killed, running = start_job("--rotate", "200ms"), start_job(), start_job()
        for job in rotating, killed, running:
            job.do("work('step', 10); time.sleep(0.6)")
        killed.process.kill()
        killed.process.wait()
        (run / "other.cuflow").write_text("not a recording")
        eventually(lambda: len(list(run.glob("*.zst"))) >= 2)
        rotating.end()
        sidecar.send_signal(signal.SIGTERM)
        assert sidecar.communicate()[1].count("other.cuflow stays as it is") == 1
    (run / "other.cuflow").unlink()
    assert [file.name.endswith(f"-{running.process.pid}.cuflow") for file in run.glob("*.cuflow")] == [True]
    running.end()
    assert Recording(run).counts("kernels", "ranges") == (30, 30)


@pytest.mark.parametrize("options", [[], ["--rotate", "200ms"]])
def test_a_snapshot_holds_the_recent_past_of_every_rank(run, start_job, options, tmp_path):
    ranks = [start_job(*options, RANK=rank) for rank in range(2)]
    for job in ranks:
        job.do("work('old', 5)")
    time.sleep(3)
    for job in ranks:
        job.do("work('new', 7); still = phase('open'); still.__enter__()")
    path = cuflow("ctl", run, "snapshot", "--last", "2s").stdout.strip()
    assert path.startswith(f"{run}/snapshots/")
    summary = check(path)
    assert [(it["rank"], it["kernels"], it["ranges"]) for it in summary["processes"]] == [(0, 7, 8), (1, 7, 8)]
    for job in ranks:
        job.end()
    for inputs in [run], [run, path]:
        assert check(*inputs)["ranges"] == 26
    cuflow("ctl", run, "snapshot", "--last", "1h", "-o", tmp_path / "all.cuflow.zst")
    assert check(tmp_path / "all.cuflow.zst")["kernels"] == 24


def test_an_open_range_is_seen_while_its_process_rotates(run, start_job):
    job = start_job("--rotate", "1ms")
    job.do("""
        import threading
        still = phase('open'); still.__enter__()
        def burst():
            while True:
                for _ in range(50):
                    with phase('x' * 3000): pass
                time.sleep(0.002)
        threading.Thread(target=burst, daemon=True).start()
    """)
    for _ in range(20):
        summary = check(run, status=1)
        assert summary["open"] >= 1, str((summary["findings"], summary["notes"], summary["processes"][0]["files"][-3:]))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_recording_is_read_although_it_keeps_losing_its_name(run, start_job, is_named):
    """Rotation takes the name away for microseconds. This does so about half of the time."""
    job = start_job()
    job.do("still = phase('open'); still.__enter__()")
    (recording,) = run.glob("[!.]*.cuflow")
    is_done = threading.Event()

    def flicker():
        while not is_done.is_set():
            recording.rename(run / ".away").rename(recording)

    with ThreadPoolExecutor() as pool:
        flickering = pool.submit(flicker)
        try:
            seen = [check(recording if is_named else run, status=1)["open"] for _ in range(12)]
        finally:
            is_done.set()
    flickering.result()
    assert seen == [1] * 12


def snapshots(run):
    return sorted((run / "snapshots").glob("auto-*"))


def test_a_range_that_is_still_open_takes_one_snapshot_for_all_ranks(run, start_job):
    options = ["--snapshot-when", "range:step=500ms", "--rotate", "200ms"]
    ranks = [start_job(*options, RANK=rank) for rank in range(3)]
    for job in ranks:
        job.do("epoch = phase('epoch'); epoch.__enter__(); work('step 1', 5)")
    time.sleep(1.8)
    assert not snapshots(run)
    for job in ranks:
        job.do("slow = phase('step 2'); slow.__enter__()")
    (snapshot,) = eventually(lambda: snapshots(run))
    summary = check(snapshot)
    assert [(it["kernels"], it["open"]) for it in summary["processes"]] == [(5, 2)] * 3
    ranks[0].do("with phase('step 3'): time.sleep(0.8)")
    said = "".join(job.end() for job in ranks)
    assert (said.count('the range "step 2" took over 500ms'), snapshots(run)) == (1, [snapshot])


def test_a_gpu_gap_takes_a_snapshot_and_a_busy_gpu_does_not(run, start_job):
    job = start_job("--snapshot-when", "gap=400ms", "--cooldown", "1s", wrapped=True)
    job.do("""
        start = time.monotonic_ns()
        gpu.launch(), gpu.launch(times=(0, 0), is_unfinished=True)
        time.sleep(2)
        gpu.cupti.double_finish(ctypes.c_uint64(start), ctypes.c_uint64(time.monotonic_ns()))
        for _ in range(40):
            gpu.launch(), time.sleep(0.05)
    """)
    assert not snapshots(run)
    job.do("time.sleep(0.6); gpu.launch()")
    assert "the GPU was idle for over 400ms" in job.end()
    (snapshot,) = snapshots(run)
    assert (snapshot.suffix, check(snapshot)["kernels"]) == (".zst", 43)


def test_a_range_that_is_captured_can_take_a_snapshot(run, start_job):
    job = start_job("--capture", "range:step", "--snapshot-when", "range:step=100ms")
    job.do("with phase('step'): time.sleep(0.15)")
    assert "took over 100ms" in job.end()


def test_keep_counts_no_plain_recording_and_deletes_nothing_of_the_users(run, client):
    record(run, client, "different", 100_000)
    (run / "snapshots").mkdir()
    mine = [run / "snapshots" / name for name in [".cuflow-snapshots", "auto-20260101T000000.000Z.pftrace", "auto-x"]]
    for file in mine:
        file.write_bytes(bytes(1 << 20))
    before = set(run.rglob("*"))
    record(run, client, "different", 100_000, options=["--keep", "512KiB", "--rotate", "1h"])
    assert before < set(run.rglob("*"))
    assert 0 < sum(file.stat().st_size for file in segments(run)) <= 512 << 10


def test_workers_that_die_are_closed_like_segments(run, start_job):
    job = start_job("--keep", "2MiB")
    job.do("""
        work('parent', 1000)
        for _ in range(20):
            if os.fork() == 0:
                with phase('worker'): time.sleep(0.05)
                os._exit(0)
            os.wait()
    """)
    later = start_job("--keep", "2MiB")
    eventually(lambda: len(list(run.glob(".*.slots"))) == 2)
    assert (job.end(), later.end(), list(run.glob(".*"))) == ("", "", [])
    assert Recording(run).names("nvtx") == {"parent": 1000, "worker": 20}
