"""Recording only some of the time. The double shows what CUPTI is asked to do; tests/gpu shows that this is safe."""

import os
import signal
import time

import pytest
from jobs import eventually, recording_variables
from recorded import Recording
from support import cuflow

KERNEL = 10
DETACHMENTS = "answer = gpu.cupti.double_detachments()"


def gaps(run):
    events = Recording(run).events()
    tracks = {(event["pid"], event["tid"]) for event in events if event.get("name") == "recording was switched off"}
    edges = [event for event in events if event["ph"] in "BE" and (event["pid"], event["tid"]) in tracks]
    edges.sort(key=lambda edge: (edge["pid"], edge["ts"]))
    return [begin | {"dur": end["ts"] - begin["ts"]} for begin, end in zip(edges[::2], edges[1::2], strict=True)]


def test_ctl_steers_every_rank(run, start_job):
    ranks = [start_job("--paused", RANK=rank) for rank in range(2)]
    for window in range(3):
        for order, said in ("start", "Recording in 2 processes"), ("stop", "Stopped recording in 2 processes"):
            assert said in cuflow("ctl", run, order).stderr
            for job in ranks:
                job.do(f"work('{order}', 50)")
                job.do("gpu.correlation = 0" if order == "stop" else "")
        assert [job.do(DETACHMENTS) for job in ranks] == [window + 1] * 2
    assert [job.end() for job in ranks] == ["", ""]
    recording = Recording(run)
    assert recording.counts("kernels", "api_calls", "unlinked") == (300, 300, 0)
    assert recording.names("nvtx") == {"start": 300}
    # CUPTI counts from 1 again each time.
    assert len({(kernel["pid"], kernel["args"]["correlation"]) for kernel in recording.slices("kernel")}) == 300
    assert len([gap for gap in gaps(run) if gap["dur"] > 1]) == 4


def test_cupti_stays_on_for_whole_graphs_and_windows_are_still_exact(run, start_job):
    job = start_job("--paused", "--graphs", "whole")
    for order in "stop", "start", "stop":
        cuflow("ctl", run, order)
        job.do(f"work('{order}', 50)")
        assert (job.do(DETACHMENTS), job.do(f"answer = gpu.cupti.double_is_on({KERNEL}) & 1")) == (0, 1)
    job.end()
    summary = Recording(run).check()
    assert (summary["kernels"], summary["api_calls"], summary["unlinked"]) == (50, 50, 0)
    assert sum("whole graphs" in note for note in summary["notes"]) == 1


def test_an_order_reaches_a_process_that_starts_later_but_not_a_later_job(run, start_job):
    variables = recording_variables(run, "--paused")
    assert "will follow this command" in cuflow("ctl", run, "start").stderr
    start_job(variables=variables).do("work('ordered')")
    start_job("--paused").do("work('later job')")
    assert [event["name"] for event in Recording(run).slices("nvtx")] == ["ordered"]


def test_ctl_names_a_process_that_does_not_answer(run, start_job):
    job = start_job()
    job.process.send_signal(signal.SIGSTOP)
    assert f"{job.process.pid}.cuflow: its process has not answered" in cuflow("ctl", run, "stop", status=1).stderr


def test_ctl_needs_a_folder(tmp_path):
    assert "no such folder" in cuflow("ctl", tmp_path / "typo", "start", status=2).stderr
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("content", ["", "nonsense", "7 7", None])
def test_orders_that_cannot_be_read_are_ignored(run, start_job, content):
    job = start_job()
    os.mkfifo(run / ".cuflow-switch") if content is None else (run / ".cuflow-switch").write_text(content)
    job.do("time.sleep(0.3); work('on')")
    job.end()
    assert Recording(run).counts("kernels") == (1,)


def test_ranges_that_reach_into_a_window_keep_their_true_times(run, start_job):
    job = start_job("--paused")
    job.do("outer = phase('outer'); outer.__enter__(); work('before')")
    cuflow("ctl", run, "start")
    job.do("work('inside'); late = phase('late'); late.__enter__()")
    cuflow("ctl", run, "stop")
    job.do("work('after'); late.__exit__(None, None, None); outer.__exit__(None, None, None); work('after')")
    job.end()
    outer, inside, late = Recording(run).slices("nvtx")
    assert [outer["name"], inside["name"], late["name"]] == ["outer", "inside", "late"]
    first, last = sorted(gaps(run), key=lambda gap: gap["ts"])
    assert outer["ts"] < first["ts"] + first["dur"] < inside["ts"] < last["ts"] < late["ts"] + late["dur"]


def test_a_delay_and_a_duration(run, start_job):
    job = start_job("--delay", "3s", "--duration", "1s")
    job.do("work('early')")
    eventually(lambda: job.do(f"answer = gpu.cupti.double_is_on({KERNEL}) & 1"))
    job.do("time.sleep(0.1); work('inside'); time.sleep(1.1); work('late')")
    assert job.do(DETACHMENTS) == 2
    job.end()
    assert Recording(run).names("nvtx") == {"inside": 1}


def test_all_ranks_sample_by_the_wall_clock(run, start_job):
    ranks = [start_job("--sample", "500ms/1s", RANK=rank) for rank in range(2)]
    for into in [0.25, 0.75] * 2:
        time.sleep((into - time.time()) % 1)
        for job in ranks:
            job.do("work('on' if time.time() % 1 < 0.5 else 'off')")
    assert [job.end() for job in ranks] == ["", ""]
    assert Recording(run).names("nvtx") == {"on": 4}


def test_capture_inside_a_range(run, start_job):
    job = start_job("--capture", "range:step")
    job.do("""
        for number in range(20):
            work('stepper')
            with phase(f'step {number}'):
                work('inside', 25), work('step', 25)
    """)
    # It stays attached between ranges that follow each other closely.
    assert job.do(DETACHMENTS) == 1
    job.do("time.sleep(1.1); work('outside')")
    assert job.do(DETACHMENTS) == 2
    job.end()
    assert Recording(run).counts("kernels", "api_calls", "ranges", "unlinked") == (1000, 1000, 1020, 0)


def test_capture_by_cuda_profiler_start(with_doubles):
    recording = with_doubles(
        """
        names = [b"cuProfilerStart", b"cuProfilerStop"]
        gpu = Gpu(before_start=lambda cupti: [cupti.double_list(DRIVER, 2000 + id, names[id]) for id in (0, 1)])
        gpu.ids |= {"cuProfilerStart": (DRIVER, 2000), "cuProfilerStop": (DRIVER, 2001)}
        for pause in 0, 1.1, 0:
            gpu.launch(7)
            gpu.called("cuProfilerStart"), gpu.launch(50), gpu.called("cuProfilerStop")
            time.sleep(pause)
            gpu.launch(7)
            print(gpu.cupti.double_is_on(KERNEL) & 1, gpu.cupti.double_detachments())
        """,
        options=["--capture", "profiler"],
    )
    assert recording.done.stdout == "1 0\n0 0\n1 0\n"
    assert recording.counts("kernels", "api_calls", "unlinked") == (150, 150, 0)


def test_work_in_flight_at_a_stop_keeps_its_times(run, start_job):
    job = start_job()
    job.do("gpu.launch(times=(0, 0), is_unfinished=True); start = time.monotonic_ns()")
    cuflow("ctl", run, "stop")
    job.do("gpu.launch()")
    assert job.do(DETACHMENTS) == 0
    job.do(
        "gpu.cupti.double_finish(ctypes.c_uint64(start), ctypes.c_uint64(start + 7000)); time.sleep(0.3); gpu.launch()"
    )
    assert job.do(DETACHMENTS) == 1
    job.end()
    assert [kernel["dur"] for kernel in Recording(run).slices("kernel")] == [7]


def test_a_profiler_that_starts_in_a_gap_keeps_cupti(run, start_job):
    job = start_job("--paused")
    job.do("work('detaches'); handle = ctypes.c_void_p(); callback = ctypes.CFUNCTYPE(None)(lambda: None)")
    assert job.do("answer = gpu.cupti.cuptiSubscribe(ctypes.byref(handle), callback, None)") == 0
    cuflow("ctl", run, "start")
    assert job.do("answer = gpu.cupti.double_kinds_on()") == 0
    assert "only one tool can hold CUPTI" in job.end()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rotate", "10M"], "such as 64MiB or 5m"),
        (["--keep", "1h"], "such as 64MiB or 2GB"),
        (["--rotate", "1MiB", "--keep", "1MiB"], "at least twice"),
        (["--sample", "30s/1s"], "such as 1s/30s"),
        (["--capture", "step"], "range:NAME"),
        (["--snapshot-when", "gap"], "gap=TIME"),
        (["--delay", "5"], "such as 500ms"),
    ],
)
def test_bad_options_are_refused_before_the_program_runs(run, options, message):
    done = cuflow("record", "-o", run, *options, "--", "echo", "ran", status=2)
    assert (message in done.stderr, done.stdout, run.exists()) == (True, "", False)


def test_env_clears_what_an_earlier_env_set(run):
    assert "export CUFLOW_PAUSED=''" in cuflow("env", "-o", run, env=recording_variables(run, "--paused")).stdout
