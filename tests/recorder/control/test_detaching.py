"""CUPTI is detached only where no thread can use the GPU meanwhile. The double shows what is asked of it."""

import subprocess

import pytest
from jobs import eventually
from recorded import Recording
from support import CUFLOW, check, cuflow

KERNEL = 10
THREAD = """
    def beside(body, name=b'other'):
        is_ready = threading.Event()
        run = lambda: (ctypes.CDLL(None).prctl(15, name), body(is_ready))
        threading.Thread(target=run, daemon=True).start(), is_ready.wait(), time.sleep(0.05)
    def sleeps(is_ready): is_ready.set(), time.sleep(600)
    def waits(is_ready): is_ready.set(), threading.Event().wait()
    launching = lambda then: lambda is_ready: (gpu.launch(), then(is_ready))
"""


def library(path, source=""):
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


def outcome(run, job):
    """Stops the job, and returns whether CUPTI left and whether kernels are still on. A later window must be exact."""
    before = job.do("answer = gpu.cupti.double_detachments()")
    cuflow("ctl", run, "stop")

    def has_left():
        return job.do("gpu.launch(); answer = gpu.cupti.double_detachments()") > before

    eventually(lambda: has_left() or "CUPTI stayed attached" in str(check(run, status=None)["notes"]))
    found = has_left(), job.do(f"answer = gpu.cupti.double_is_on({KERNEL}) & 1 == 1")
    cuflow("ctl", run, "start")
    job.do("gpu.launch(3, name=b'again')")
    job.end()
    assert Recording(run).names("kernel")["again"] == 3
    return {(True, False): "detached", (False, False): "switched off", (False, True): "left on"}[found]


@pytest.mark.parametrize(
    ("threads", "expected"),
    [
        ("beside(waits), beside(launching(waits))", "detached"),
        ("beside(sleeps)", "switched off"),
        ("beside(launching(sleeps))", "switched off"),
    ],
)
def test_every_thread_must_be_held_or_wait_for_another(run, start_job, threads, expected):
    job = start_job()
    job.do(THREAD), job.do(threads)
    assert outcome(run, job) == expected


@pytest.mark.parametrize(
    ("threads", "version", "expected"),
    [
        ("beside(sleeps), beside(launching(waits), b'pt_autograd_0')", 130001, "detached"),
        ("beside(sleeps), beside(launching(waits))", 130001, "switched off"),
        ("beside(sleeps)", 130000, "left on"),
    ],
)
def test_pytorchs_threads_that_launch_nothing_are_not_waited_for(run, start_job, tmp_path, threads, version, expected):
    job = start_job(DOUBLE_CUPTI_VERSION=version)
    job.do(f"ctypes.CDLL('{library(tmp_path / 'libtorch_cuda.so')}')"), job.do(THREAD), job.do(threads)
    assert outcome(run, job) == expected


def test_a_python_thread_cannot_make_its_first_launch_while_cupti_leaves_pytorch(run, start_job, tmp_path):
    job = start_job(DOUBLE_FINALIZE_MS=1500)
    job.do(f"ctypes.CDLL('{library(tmp_path / 'libtorch_cuda.so')}'); gpu.launch()")
    cuflow("ctl", run, "stop")
    job.do("timer = threading.Timer(1, gpu.launch); timer.start(); gpu.launch(); timer.join()")
    assert job.do("answer = gpu.cupti.double_detachments()") == 1
    job.end()


def test_a_flush_that_is_stuck_holds_neither_the_program_nor_a_stop(run, start_job):
    job = start_job()
    job.do("gpu.launch(name=b'before'); gpu.cupti.double_hold_flushes(True)")
    cuflow("ctl", run, "stop")
    assert job.do("gpu.launch(3, name=b'after'); answer = gpu.cupti.double_detachments()") == 0
    job.do("gpu.cupti.double_hold_flushes(False)")
    job.end()
    assert Recording(run).names("kernel") == {"before": 1}


def test_a_window_that_never_opens_is_a_finding_and_the_writer_goes_on(run, start_job):
    job = start_job("--paused", "--rotate", "500ms")
    job.do("work('detaches'); gpu.cupti.double_hold_attaching(True)")
    ordering = subprocess.Popen([CUFLOW, "ctl", run, "start"], stderr=subprocess.DEVNULL)
    eventually(lambda: "did not answer" in str(check(run, status=None)["notes"]))
    ordering.kill(), ordering.wait()
    assert "CUPTI did not answer as the program exited" in job.end()
    assert check(run, status=1)["finished"]


def test_a_thread_of_nccls_that_has_set_up_is_not_waited_for(run, start_job, tmp_path):
    source = """
        #include <pthread.h>
        #include <unistd.h>
        static void* serve(void* set_up) { ((void (*)())set_up)(); for (;;) sleep(1); }
        void start(void* set_up) { pthread_t thread; pthread_create(&thread, 0, serve, set_up); }
    """
    job = start_job()
    job.do(f"""
        ctypes.CDLL('{library(tmp_path / "libtorch_cuda.so")}')
        is_ready = threading.Event()
        set_up = ctypes.CFUNCTYPE(None)(lambda: (gpu.launch(), is_ready.set()) and None)
        ctypes.CDLL('{library(tmp_path / "libnccl.so.2", source)}').start(set_up), is_ready.wait()
    """)
    assert outcome(run, job) == "detached"


@pytest.mark.parametrize(("version", "expected"), [(19, "left on"), (23, "left on"), (24, "detached")])
def test_cupti_before_12_6_is_never_detached(run, start_job, version, expected):
    job = start_job(DOUBLE_CUPTI_VERSION=version)
    job.do("gpu.called('cudaGraphInstantiate')")
    assert outcome(run, job) == expected


@pytest.mark.parametrize(
    ("call", "other", "expected"),
    [("cuLaunchHostFunc", True, "switched off"), ("cuGraphConditionalHandleCreate", False, "left on")],
)
def test_what_the_program_has_used_can_keep_cupti(run, start_job, call, other, expected):
    job = start_job(MORE_CALLS=call)
    job.do(THREAD), job.do(f"gpu.called('{call}'), {other} and beside(waits)")
    assert outcome(run, job) == expected
