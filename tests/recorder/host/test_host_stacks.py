"""`record --host-stacks` on real Python processes."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from jobs import eventually
from pyarrow.parquet import read_table
from recorded import environment, record
from support import CUFLOW, ROOT, check, cuflow, report

# Each program waits until it has been sampled, however slowly the sampler starts.
PRELUDE = f"""\
import json, os, subprocess, sys, threading, time
import cuflow
def stacks():
    command = [{str(CUFLOW)!r}, "check", os.environ["CUFLOW_DIR"], "--format", "json"]
    processes = json.loads(subprocess.run(command, capture_output=True).stdout)["processes"]
    return sum(process["stacks"] for process in processes if process["pid"] == os.getpid())
def begin():
    with cuflow.phase("begin"):
        while not stacks():
            time.sleep(0.05)
"""
PYTHON = os.environ.get("CUFLOW_TEST_PYTHON", sys.executable)


@pytest.fixture
def script(tmp_path):
    def written(code):
        path = tmp_path / "job.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        return path

    return written


@pytest.fixture
def sampled(run, script, doubles):
    def recorded(code, *options, **more):
        more |= {"LD_LIBRARY_PATH": f"{doubles}/driver-13:{doubles}/cupti-13"}
        more |= {"PYTHONPATH": f"{ROOT}/python:{ROOT}/tests/recorder"}
        return record(run, PYTHON, script(code), options=["--host-stacks", *options], **more)

    return recorded


def table(name, *inputs):
    output = inputs[0].with_name("tables.parquet")
    shutil.rmtree(output, ignore_errors=True)
    cuflow("convert", *inputs, "-o", output)
    return read_table(output / name).to_pylist()


def line_of(text, tmp_path):
    return next(at for at, line in enumerate((tmp_path / "job.py").read_text().split("\n"), 1) if text in line)


def test_threads_have_their_own_ids_lines_and_times(sampled, run, tmp_path):
    code = """
        def nap():
            with cuflow.phase("nap"):
                time.sleep(0.6)
        begin()
        other = threading.Thread(target=nap)
        other.start()
        nap()
        other.join()
    """
    recording = sampled(code)
    assert " stacks" in recording.done.stderr and "warning" not in recording.done.stderr
    assert recording.counts("unknown", "dropped", "finished") == (0, 0, True)
    naps, stacks = [it for it in table("ranges", run) if it["name"] == "nap"], table("stacks", run)
    assert len({nap["thread"] for nap in naps}) == 2
    for nap in naps:
        asleep = [it for it in stacks if (it["thread"], it["line"]) == (nap["thread"], line_of("(0.6)", tmp_path))]
        moments = sorted(it["start_ns"] + it["duration_ns"] - nap["start_ns"] for it in asleep)
        assert 5 < len(moments) < 90 and moments[0] >= 0 and moments[-2] <= nap["duration_ns"]
        assert (asleep[0]["function"], asleep[0]["file"]) == ("nap", str(tmp_path / "job.py"))


def test_each_process_that_records_is_sampled_and_no_other(sampled):
    code = """
        if len(sys.argv) > 1:
            begin()
            if not os.fork():
                begin()
                os._exit(0)
            os.wait()
        else:
            for rank in [subprocess.Popen([sys.executable, __file__, "rank"]) for _ in range(2)]:
                rank.wait()
    """
    assert [process["stacks"] > 0 for process in sampled(code).check()["processes"]] == [True] * 4


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_is_blamed_while_it_is_waited_for(sampled, run, tmp_path, method):
    """With the two functions of PyTorch's that the sampler knows a loader by."""
    code = f"""
        import multiprocessing
        def _worker_loop(orders, batches):
            while orders.get():
                time.sleep(0.1)  # slow
                batches.put(1)
        def _try_get_data(batches):
            batches.get()
        if __name__ == "__main__":
            from double import Gpu
            context, gpu = multiprocessing.get_context("{method}"), Gpu()
            orders, batches = context.Queue(), context.Queue()
            for _ in range(2):
                context.Process(target=_worker_loop, args=(orders, batches), daemon=True).start()
            begin()
            for _ in range(25):
                gpu.launch()
                orders.put(1)
                _try_get_data(batches)
    """
    assert len(sampled(code).files) == 1
    slow = line_of("# slow", tmp_path)
    assert [row["samples"] > 5 for row in report("blame", run) if row["line"] == slow] == [True]
    workers = [it for it in table("stacks", run) if it["of_worker"]]
    assert {it["stack"].split()[0] for it in workers} == {"_worker_loop"}
    assert sum(it["line"] == slow for it in workers) > 0.8 * len(workers)


def test_a_pause_has_no_samples(sampled, run):
    code = """
        def unseen():
            time.sleep(0.3)
        begin()
        cuflow.stop()
        unseen()
        cuflow.start()
        before = stacks()
        while stacks() == before:
            pass
    """
    sampled(code)
    stacks = sorted(table("stacks", run), key=lambda it: it["start_ns"])
    assert "unseen" not in {it["function"] for it in stacks}
    holes = [b["start_ns"] - a["start_ns"] - a["duration_ns"] for a, b in zip(stacks, stacks[1:], strict=False)]
    assert max(holes) >= 0.3e9


def test_every_segment_and_archive_has_its_frames(sampled, run, tmp_path):
    sampled("begin()\ntime.sleep(1.5)  # long", "--rotate", "300ms", "--keep", "1MiB")
    middle = sorted(run.glob("*.zst"))[-2]
    assert {it["line"] for it in table("stacks", shutil.copy(middle, tmp_path / "one"))} == {
        line_of("# long", tmp_path)
    }
    cuflow("archive", run, "-o", tmp_path / "all.cuflow.zst")
    assert table("stacks", tmp_path / "all.cuflow.zst") == table("stacks", run)


def test_a_hang_is_quoted_live_in_a_snapshot_and_after_all_is_killed(run, script, doubles, tmp_path):
    code = """
        from double import Gpu
        Gpu().launch(name=b"stuck", times=(0, 0), is_unfinished=True)
        begin()
        print(flush=True)
        time.sleep(100)  # hung
    """
    paths = {"LD_LIBRARY_PATH": f"{doubles}/driver-13:{doubles}/cupti-13", "TMPDIR": tmp_path}
    variables = environment(PYTHONPATH=f"{ROOT}/python:{ROOT}/tests/recorder", **paths)
    command = [CUFLOW, "record", "-o", run, "--host-stacks", "--", PYTHON, script(code)]
    quote = f"at <module> (job.py:{line_of('# hung', tmp_path)})"
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, start_new_session=True) as job:
        try:
            job.stdout.readline()
            eventually(lambda: quote in cuflow("check", run, status=None).stdout)
            assert quote in cuflow("check", cuflow("ctl", run, "snapshot").stdout.strip(), status=1).stdout
            live = check(run, status=1)["stacks"]
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    eventually(lambda: "still running" not in cuflow("check", run, status=1).stdout)
    summary = check(run, status=1)
    [thread] = summary["waiting"]["groups"][0]["processes"][0]["threads"]
    assert (thread["stack"][-1]["line"], summary["stacks"] >= live) == (line_of("# hung", tmp_path), True)


def test_a_kill_loses_no_sample_and_raises_no_alarm(sampled, run):
    recording = sampled("begin()\nprint(stacks(), flush=True)\nos.kill(os.getpid(), 9)", status=-9)
    summary = recording.check()
    assert (summary["stacks"] >= int(recording.done.stdout), summary["finished"]) == (True, False)
    assert all(it["stack"].startswith("<module> (job.py:") for it in table("stacks", run))


def test_a_system_that_forbids_it_is_told_how_to_allow_it(run, script):
    code = """
        import ctypes
        PR_SET_DUMPABLE = 4
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        with cuflow.phase("private"):
            time.sleep(1)
    """
    # Root may read any process, unless it gives that right up.
    command = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"] if os.geteuid() == 0 else []
    command += [CUFLOW, "record", "-o", run, "--host-stacks", "--", PYTHON, script(code)]
    done = subprocess.run(command, env=environment(PYTHONPATH=ROOT / "python"), capture_output=True, text=True)
    summary = check(run)
    assert (done.returncode, done.stderr.count("system forbids"), summary["stacks"], summary["ranges"]) == (0, 1, 0, 1)
    assert "CAP_SYS_PTRACE" in done.stderr and "system forbids" in str(summary["notes"])
