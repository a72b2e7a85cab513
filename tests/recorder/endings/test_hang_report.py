"""The hang report, from the files of the real recorder."""

from jobs import eventually
from support import check, cuflow


def test_a_launch_that_gets_no_kernel_is_a_hang_once_the_process_is_quiet(with_doubles):
    code = """
        gpu = Gpu()
        gpu.launch(3)
        gpu.called()
        time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    summary = with_doubles(code, status=-9).check(status=1)
    [stream] = summary["waiting"]["groups"][0]["processes"][0]["streams"]
    assert (summary["hung"], stream["name"], stream["queued"]) == (True, "cudaLaunchKernel", [])


def test_a_long_kernel_at_the_end_of_a_segment_is_no_hang(run, start_job):
    job = start_job("--rotate", "700ms")
    job.do("start = time.monotonic_ns(); gpu.launch(name=b'long', times=(0, 0), is_unfinished=True)")
    eventually(lambda: len(list(run.glob("*-0*.cuflow"))) >= 3)
    job.do("gpu.cupti.double_finish(ctypes.c_uint64(start), ctypes.c_uint64(time.monotonic_ns()))")
    job.end()
    waiting = check(*sorted(run.glob("*.cuflow"))[:3])["waiting"]
    assert waiting["summary"].endswith(" had long in flight")
    assert waiting["groups"][0]["processes"][0]["state"] == "cut_off"
    assert check(run)["waiting"] is None


def test_a_process_that_exits_while_it_waits_is_hung_even_with_a_segment_missing(run, start_job):
    job = start_job("--rotate", "700ms")
    job.do("gpu.launch(name=b'stuck', times=(0, 0), is_unfinished=True)")
    eventually(lambda: len(list(run.glob("*-0*.cuflow"))) >= 3)
    job.end()
    sorted(run.glob("*.cuflow"))[1].unlink()
    assert check(run, status=1)["waiting"]["summary"].endswith(" exited while waiting in stuck")


def test_a_snapshot_shows_the_wait(run, start_job):
    job = start_job()
    job.do("phase('step').__enter__(); gpu.launch(name=b'stuck', times=(0, 0), is_unfinished=True)")
    eventually(lambda: check(run, status=1)["hung"])
    [process] = check(cuflow("ctl", run, "snapshot").stdout.strip(), status=1)["waiting"]["groups"][0]["processes"]
    assert (process["state"], process["streams"][0]["name"]) == ("cut_off", "stuck")
    assert process["threads"][0]["ranges"][0]["name"] == "step"


def test_a_stop_hides_no_hang(run, start_job):
    job = start_job()
    job.do("start = time.monotonic_ns(); gpu.launch(name=b'long', times=(0, 0), is_unfinished=True)")
    eventually(lambda: check(run, status=1)["hung"])
    job.do("import cuflow; cuflow.stop(); gpu.launch(); time.sleep(0.5)")
    assert check(run, status=1)["hung"]
    job.do("gpu.cupti.double_finish(ctypes.c_uint64(start), ctypes.c_uint64(time.monotonic_ns()))")
    eventually(lambda: check(run, status=1)["waiting"] is None)
