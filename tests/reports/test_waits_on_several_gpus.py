"""A thread that blocks holds up each GPU that it feeds."""

import pytest
from simulated import MS, US, Cuda
from support import report
from synthetic import MEMCPY, write

GPUS = pytest.mark.parametrize("gpus", [1, 2, 4])


def findings(folder, cuda):
    return {it["rule"]: it for it in report("findings", write(folder / "run.cuflow", cuda.trace))}


def feeding(gpus, wait, host=5 * MS):
    def step(cuda):
        cuda.work(host)
        for gpu in range(gpus):
            cuda.launch_on(gpu, 10 * MS)
        wait(cuda)

    return Cuda().loop(step)


def costs(found):
    return {rule: it["per_step_ns"] for rule, it in found.items()}


@GPUS
def test_one_wait_costs_each_gpu_as_much(tmp_path, gpus):
    assert costs(findings(tmp_path, feeding(gpus, Cuda.sync))) == pytest.approx({"sync_in_loop": 5 * MS}, rel=0.06)


@GPUS
def test_so_does_waiting_for_each_in_turn(tmp_path, gpus):
    cuda = feeding(gpus, lambda cuda: [cuda.sync(20 + gpu) for gpu in range(gpus)])
    assert costs(findings(tmp_path, cuda)) == pytest.approx({"sync_in_loop": 5 * MS}, rel=0.06)


@GPUS
def test_a_stall_has_what_outlasts_the_wait(tmp_path, gpus):
    found = findings(tmp_path, feeding(gpus, Cuda.sync, host=30 * MS))
    assert costs(found) == pytest.approx({"sync_in_loop": 10 * MS, "host_stall": 20 * MS}, rel=0.06)


@GPUS
@pytest.mark.parametrize("read", [slice(1), slice(-1, None), slice(None)], ids=["first", "last", "each"])
def test_reading_a_result_from_any_gpu_has_the_same_cure(tmp_path, gpus, read):
    def item(cuda, gpu):
        cuda.call("cudaMemcpyAsync")
        cuda.trace.work(MEMCPY, *cuda.queue(20 + gpu, 2 * US), 20 + gpu, {3: gpu, 6: 4, 7: 2, 8: 3, 9: 2})
        cuda.sync(20 + gpu)

    found = findings(tmp_path, feeding(gpus, lambda cuda: [item(cuda, gpu) for gpu in range(gpus)[read]]))
    assert costs(found) == pytest.approx({"sync_in_loop": 5 * MS}, rel=0.06)
    assert ".item()" in found["sync_in_loop"]["cure"]


def test_a_gpu_with_little_work_loses_nothing_to_the_waits_for_another(tmp_path):
    def step(cuda):
        cuda.work(5 * MS), cuda.launch_on(0, 10 * MS)
        if next(numbers) % 8 == 0:
            cuda.launch_on(1, 100 * US)
        cuda.sync()

    numbers = iter(range(40))
    wasted = findings(tmp_path, Cuda().loop(step))["sync_in_loop"]["wasted_ns"]
    assert wasted == pytest.approx(38 * 5 * MS, rel=0.01)


@GPUS
def test_two_waits_are_no_loop_and_each_counts_once(tmp_path, gpus):
    numbers = iter(range(40))
    twice = feeding(gpus, lambda cuda: next(numbers) in (10, 20) and cuda.sync())
    assert "sync_in_loop" not in findings(tmp_path, twice)
    assert "queue 38 more times" in findings(tmp_path, feeding(gpus, Cuda.sync))["sync_in_loop"]["evidence"]


@pytest.mark.parametrize("lengths", [(2, 10), (10, 2)])
def test_a_gpu_that_has_less_to_do_loses_no_more_than_it_worked(tmp_path, lengths):
    def step(cuda):
        cuda.work(5 * MS), [cuda.launch_on(gpu, length * MS) for gpu, length in enumerate(lengths)], cuda.sync()

    assert costs(findings(tmp_path, Cuda().loop(step)))["sync_in_loop"] == pytest.approx((5 + 2) / 2 * MS, rel=0.06)


def test_gpus_that_waits_make_take_turns_lose_each_others_time(tmp_path):
    cuda = Cuda().loop(lambda cuda: [(cuda.launch_on(gpu, 10 * MS), cuda.sync(20 + gpu)) for gpu in (0, 1)])
    assert costs(findings(tmp_path, cuda)) == pytest.approx({"sync_in_loop": 10 * MS}, rel=0.06)


def test_a_wait_for_a_gpu_that_stays_busy_costs_no_other(tmp_path):
    def step(cuda):
        event = next(events)
        cuda.launch_on(0, 10 * MS), cuda.record(event, 20), cuda.sync(event=event - 1)
        cuda.launch("side", 10 * US, 30), cuda.work(400 * US), cuda.launch_on(1, 3 * MS)

    events = iter(range(2, 42))
    assert "sync_in_loop" not in findings(tmp_path, Cuda().loop(step))


def test_each_thread_holds_up_its_own_gpus(tmp_path):
    cuda = Cuda()
    for cuda.thread, gpus, length in (101, (0, 1), 10 * MS), (102, (2, 3), 13 * MS):
        cuda.now = 0
        for _ in range(40):
            cuda.work(5 * MS)
            [cuda.launch_on(gpu, length) for gpu in gpus], [cuda.sync(20 + gpu) for gpu in gpus]
    found = findings(tmp_path, cuda)
    assert list(found) == ["sync_in_loop"]
    assert found["sync_in_loop"]["wasted_ns"] == pytest.approx(4 * 38 * 5 * MS, rel=0.02)


def test_the_busiest_gpu_loses_the_time_that_it_waits_for_another(tmp_path):
    def step(cuda):
        cuda.launch_on(0, 20 * MS), cuda.sync(20)
        cuda.launch_on(0, 2 * MS), cuda.launch_on(1, 8 * MS), cuda.sync(21)

    assert costs(findings(tmp_path, Cuda().loop(step)))["sync_in_loop"] == pytest.approx(6 / 2 * MS, rel=0.06)
