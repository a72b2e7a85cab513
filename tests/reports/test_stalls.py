"""Host stalls, where a wait or other GPUs share the idle time."""

import pytest
from simulated import MS, US, Cuda
from support import report
from synthetic import write


def findings(tmp_path, step, steps=20):
    return {it["rule"]: it for it in report("findings", write(tmp_path / "run.cuflow", Cuda().loop(step, steps).trace))}


def test_a_stall_that_is_mostly_laid_to_the_wait_before_it_is_still_worth_its_length(tmp_path):
    def step(cuda):
        with cuda.phase("load"):
            cuda.work(20 * MS)
        cuda.launch("solve", 18 * MS), cuda.sync(7)

    assert findings(tmp_path, step)["host_stall"]["gain_ns"] == pytest.approx(20 * MS, rel=0.01)


@pytest.mark.parametrize("load", [0, 3 * MS])
def test_launching_on_another_gpu_is_no_stall(tmp_path, load):
    def step(cuda):
        with cuda.phase("load"):
            cuda.work(load)
        for gpu in 0, 1:
            for _ in range(600):
                cuda.work(6 * US), cuda.launch_on(gpu, 2 * US)

    found = findings(tmp_path, step)
    assert set(found) == ({"launch_bound", "host_stall"} if load else {"launch_bound"})
    assert not load or "3.01 ms each" in found["host_stall"]["evidence"]


@pytest.mark.parametrize(("kernel", "rules"), [(60 * US, set()), (2 * US, {"launch_bound"})])
def test_a_gpu_with_little_work_beside_a_busy_one_is_not_launch_bound(tmp_path, kernel, rules):
    def step(cuda):
        for _ in range(500):
            cuda.work(20 * US), cuda.launch_on(0, kernel)
        cuda.launch_on(1, 50 * US), cuda.sync()

    found = findings(tmp_path, step)
    assert {rule: it["device"] for rule, it in found.items()} == {"other_idle": 1} | dict.fromkeys(rules, 0)
    assert "little work: GPU 1 computes for" in found["other_idle"]["evidence"]


def test_a_long_stall_is_named_before_a_gpu_with_little_work(tmp_path):
    stalls = iter([0] * 9 + [3000 * MS, 0, 0, 3000 * MS] + [0] * 7)

    def step(cuda):
        cuda.launch_on(0, 4 * MS), cuda.launch_on(1, 500 * US), cuda.sync()
        with cuda.phase("checkpoint"):
            cuda.work(next(stalls))

    assert "longest wait is 3.00 s, mostly in checkpoint" in findings(tmp_path, step)["other_idle"]["evidence"]


def test_time_in_a_collective_is_not_a_gpus_work(tmp_path):
    def step(cuda):
        cuda.launch_on(0, 20 * MS), cuda.launch_on(1, MS), cuda.launch_on(1, 5 * MS, "ncclDevKernel_SendRecv")
        cuda.launch_on(2, MS), cuda.sync()

    assert "GPU 1 computes for 5.0% as long as GPU 0" in findings(tmp_path, step)["other_idle"]["evidence"]


def test_many_gpus_that_one_thread_feeds_in_turn_are_launch_bound(tmp_path):
    def step(cuda):
        for launch in range(800):
            cuda.work(60 * US), cuda.launch_on(launch % 20, 5 * US)

    assert set(findings(tmp_path, step)) == {"launch_bound"}


def test_the_threads_of_each_gpu_wait_for_a_stall_of_the_one_that_feeds_them(tmp_path):
    def side_by_side(cuda, first_thread):
        start = cuda.now
        for gpu in range(4):
            cuda.thread, cuda.now = first_thread + gpu, start + (30 + 3 * gpu) * US
            for _ in range(40):
                cuda.work(6 * US), cuda.launch_on(gpu, 60 * US)
        cuda.thread = None
        cuda.work(30 * US)

    def step(cuda):
        with cuda.phase("load"):
            cuda.work(10 * MS)
            for gpu in range(4):
                cuda.launch_on(gpu, 20 * US)
        side_by_side(cuda, 110), cuda.launch_on(0, 20 * US), side_by_side(cuda, 120), cuda.launch_on(0, 20 * US)
        cuda.sync()

    assert findings(tmp_path, step)["host_stall"]["gain_ns"] == pytest.approx(10 * MS, rel=0.1)


def test_one_long_gap_on_each_of_many_gpus_is_not_many_short_ones(tmp_path):
    cuda = Cuda()
    for pause in 50 * MS, 0:
        for gpu in range(16):
            cuda.launch_on(gpu, 100 * US)
        cuda.work(pause)
    found = report("findings", write(tmp_path / "run.cuflow", cuda.trace))
    assert "longest wait is" in next(it for it in found if it["rule"] == "other_idle")["evidence"]
