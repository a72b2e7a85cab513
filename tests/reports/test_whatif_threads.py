"""`whatif` on threads that wait for each other. Each prediction is held against a run of the changed program."""

import random

import pytest
from simulated import MS, US, Cuda
from support import report
from synthetic import SPAN, write
from test_whatif import HALF, whatif


@pytest.fixture
def predict(tmp_path):
    def predicted(program, options):
        before, after = (write(tmp_path / f"{it}.cuflow", program(it).trace) for it in (False, True))
        said, truth = whatif(before, options), whatif(after)["measured_ns"]
        assert said["replayed_ns"] == pytest.approx(said["measured_ns"], rel=0.001)
        assert 0.98 * said["least_ns"] <= truth <= 1.02 * said["most_ns"]
        return said["predicted_ns"] / truth - 1, said

    return predicted


def taking_turns(solve, release=50 * US, code=lambda _: 100 * US, shows_blocks=False):
    """Each has a stream, and code of its own. With a `release`, it holds a lock that long after its wait."""

    def program(after):
        cuda, ready = Cuda(), {101: 0, 102: solve // 2}
        for turn in range(60):
            cuda.thread = 101 + turn % 2
            cuda.now = max(ready[cuda.thread], cuda.now + release if release else 0)
            if shows_blocks and turn > 1:
                cuda.trace.event(SPAN, ready[cuda.thread], cuda.now - US, None, {3: cuda.thread, 6: "sem_wait"})
            cuda.launch("solve", solve / (1 + after), cuda.thread), cuda.sync(cuda.thread)
            ready[cuda.thread] = cuda.now + code(turn)
        return cuda

    return program


@pytest.mark.parametrize(("solve", "release"), [(10 * MS, 50 * US), (10 * MS, 600 * US), (900 * US, 50 * US)])
def test_threads_take_turns_under_a_lock(predict, tmp_path, solve, release):
    assert abs(predict(taking_turns(solve, release), HALF)[0]) < 0.02
    assert report("path", tmp_path / "False.cuflow")[0]["share"] > 0.9


def test_a_lock_that_is_released_long_after_a_wait_is_in_the_range(predict):
    assert predict(taking_turns(10 * MS, 3 * MS), HALF)[1]["inferred_waits"] == 0


@pytest.mark.parametrize(("solve", "release", "code"), [(13 * MS, 50 * US, 8 * MS), (20 * MS, 3 * MS, 100 * US)])
def test_a_recorded_block_shows_how_much_of_a_pause_is_waiting(predict, solve, release, code):
    assert abs(predict(taking_turns(solve, release, lambda _: code, shows_blocks=True), HALF)[0]) < 0.03


def test_threads_that_only_sometimes_go_on_together_are_independent(predict):
    error, said = predict(taking_turns(10 * MS, None, lambda turn: (12 + turn % 7) * MS), HALF)
    assert abs(error) < 0.05 and said["inferred_waits"] == 0


def test_workers_wait_for_the_main_thread(predict):
    def step(cuda, after):
        with cuda.phase("prepare"):
            cuda.work(5 * MS if after else 30 * MS)
        for _ in range(20):
            cuda.launch("route", 20 * US)
        cuda.sync(7)
        start = cuda.now + 50 * US
        for worker in 101, 102:
            cuda.thread, cuda.now = worker, start
            for _ in range(15):
                cuda.launch("expert", 300 * US, worker)
        cuda.thread = None
        cuda.sync()

    error, _ = predict(lambda after: Cuda().loop(lambda cuda: step(cuda, after)), "--scale host:prepare=0.16667")
    assert abs(error) < 0.02


def producing(decode, solve, is_marked):
    """One thread decodes a batch, waits for one of two buffers, and uploads it for the other."""

    def program(after):
        cuda, uploaded, solved = Cuda(), 0, [0, 0]
        for _ in range(100):
            cuda.thread, decoded = 102, uploaded + decode[after] * MS
            is_marked and cuda.trace.range(uploaded, decoded, "decode", thread=102)
            cuda.now = max(decoded, solved[-2] + 50 * US)
            cuda.upload(500 * US, 20), cuda.sync(20)
            cuda.thread, uploaded, cuda.now = 101, cuda.now, max(solved[-1], cuda.now + 50 * US)
            cuda.launch("solve", solve[after] * MS), cuda.sync(7)
            solved.append(cuda.now)
        return cuda

    return program


def test_a_consumer_waits_for_its_producer(predict):
    assert abs(predict(producing([20, 10], [10, 10], True), "--scale host:decode=0.5")[0]) < 0.02


def test_a_producer_keeps_its_own_work_or_else_half_of_its_pause(predict):
    options = "--scale kernel:solve=0.2"
    assert abs(predict(producing([8, 8], [10, 2], True), options)[0]) < 0.02
    assert predict(producing([8, 8], [10, 2], False), options)[1]["predicted_ns"] == pytest.approx(5.3 * MS, rel=0.03)


def prefetching(read_time, waking=0, is_named=True, train=100 * US, long_step=None):
    cuda, read, trained = Cuda(), 0, 0
    for step in range(40):
        cuda.thread, cuda.now = 102, read + read_time
        if is_named:
            cuda.trace.range(read + 50 * US, cuda.now - 10 * US, "read", thread=102)
        cuda.upload(50 * US, 20), cuda.sync(20)
        cuda.thread, read = None, cuda.now
        cuda.work(waking)
        for _ in range(80 if step == long_step else 40):
            cuda.work(train), cuda.launch("train", 10 * US)
        cuda.sync(7), cuda.trace.range(trained, cuda.now, f"step {step}")
        trained = cuda.now
    return cuda


@pytest.mark.parametrize("waking", [0, 2 * MS], ids=["at once", "slowly"])
def test_a_thread_that_prefetches_keeps_the_work_that_it_names(predict, waking):
    error, _ = predict(lambda after: prefetching((8 if after else 16) * MS, waking), "--scale host:read=0.5")
    assert abs(error) < 0.02


def test_work_that_it_does_not_name_is_in_the_range(predict):
    _, said = predict(lambda after: prefetching(16 * MS, is_named=False, train=0 if after else 100 * US), "--fix graph")
    assert said["most_ns"] == pytest.approx(16 * MS, rel=0.02)


def test_a_step_that_waits_longer_after_a_graph_may_lose_nothing(tmp_path):
    cuda = prefetching(16 * MS, long_step=19)
    said = whatif(write(tmp_path / "run.cuflow", cuda.trace), "--fix graph --step 20")
    assert said["least_ns"] <= said["untraced_ns"] < 0.9 * said["predicted_ns"]


def test_a_helper_that_wakes_the_main_thread_does_not_follow_it_then(tmp_path):
    def step(cuda):
        cuda.thread = 102
        cuda.work(MS), cuda.launch("first", US, 20), cuda.work(10 * MS), cuda.launch("second", US, 20)
        cuda.thread, woken = None, cuda.now
        for _ in range(40):
            cuda.work(50 * US), cuda.launch("train", 10 * US)
        cuda.sync(7)
        cuda.thread, end, cuda.now = 102, cuda.now, woken + 100 * US
        cuda.launch("third", US, 20)
        cuda.thread, cuda.now = None, end

    said = whatif(write(tmp_path / "run.cuflow", Cuda().loop(step).trace))
    assert (said["dropped_waits"], said["replayed_ns"]) == (0, said["measured_ns"])


def test_a_thread_that_is_always_waiting_for_the_gpu_wakes_nobody_late(tmp_path):
    cuda = Cuda()
    for step in range(40):
        cuda.thread, cuda.now = 102, step * 10 * MS
        cuda.launch("serve", 9950 * US, 20), cuda.sync(20)
        cuda.thread, cuda.now = None, step * 10 * MS + 11_500 * US
        cuda.launch("first", 10 * US), cuda.launch("second", 10 * US), cuda.sync(7)
        cuda.trace.range(cuda.now - 10 * MS + US, cuda.now, f"step {step}")
    said = whatif(write(tmp_path / "run.cuflow", cuda.trace), "--scale kernel:serve=0.25")
    assert said["predicted_ns"] == pytest.approx(10 * MS, rel=0.02) and said["least_ns"] < 5 * MS


@pytest.mark.parametrize("name", [None, "prepare"])
def test_among_many_workers_a_pause_ends_with_anothers_wait_by_chance(predict, name):
    def program(after):
        cuda, choices = Cuda(), random.Random(1)
        for cuda.thread in range(101, 133):
            cuda.now = choices.randrange(10 * MS)
            for step in range(40):
                start = cuda.now
                cuda.work(choices.uniform(7, 9) * MS)
                name and cuda.trace.range(start, cuda.now, name, thread=cuda.thread)
                cuda.launch("solve", 2 * MS / (1 + after), cuda.thread), cuda.sync(cuda.thread)
                cuda.trace.range(start, cuda.now, f"step {step}", thread=cuda.thread)
        return cuda

    error, said = predict(program, HALF)
    assert abs(error) < 0.03 and said["inferred_waits"] == 0


@pytest.mark.parametrize(("options", "load", "serve"), [("host:load=0.25", 5, 400), ("kernel:serve=0.25", 20, 100)])
def test_a_busy_thread_beside_the_steps_neither_wakes_nor_holds_them(predict, options, load, serve):
    def program(after):
        cuda = Cuda()

        def step(cuda):
            with cuda.phase("load"):
                cuda.work((load if after else 20) * MS)
            for _ in range(200):
                cuda.launch("train", 50 * US)
            cuda.sync(7)

        end = cuda.loop(step, 30).now
        cuda.thread, cuda.now = 102, 0
        while cuda.now < end:
            cuda.work(400 * US), cuda.launch("serve", (serve if after else 400) * US, 20)
            for _ in range(2):
                cuda.launch("answer", US, 20)
            cuda.sync(20)
        return cuda

    assert abs(predict(program, f"--scale {options}")[0]) < 0.02


def test_a_thread_that_overtakes_another_makes_no_step_longer(tmp_path):
    cuda = Cuda()
    for turn in range(80):
        cuda.thread, cuda.now = 101 + turn % 2, turn * MS + turn % 7 * 50 * US
        turn % 2 and cuda.trace.range(cuda.now - 1500 * US, cuda.now, "prepare", thread=102)
        cuda.launch("solve", 100 * US, cuda.thread)
    said = whatif(write(tmp_path / "run.cuflow", cuda.trace), "--scale host:prepare=0")
    assert said["steps"] > 70 and said["predicted_ns"] <= 1.02 * said["untraced_ns"]


def like_jax(fetches):
    """It sleeps until its host function has run, or a second thread has fetched a result. Its own code is long."""

    def program(after):
        def step(cuda):
            cuda.work(6 * MS)
            cuda.replay([("solve", MS / (1 + after), 0, [at - 1] * (at > 0)) for at in range(3)])
            cuda.order(7, 9), cuda.host_function(0, 9)
            cuda.now = cuda.free[7] + 200 * US
            if fetches:
                cuda.thread = 102
                cuda.download(8), cuda.host_function(0, 8)
                cuda.thread = None
                cuda.work(400 * US)

        cuda = Cuda()
        for _ in range(40):
            with cuda.phase("step"):
                step(cuda)
            cuda.work(US)
        return cuda

    return program


@pytest.mark.parametrize("fetches", [False, True])
def test_a_thread_that_sleeps_for_its_result_waits_for_the_gpu(predict, fetches):
    assert abs(predict(like_jax(fetches), HALF)[0]) < 0.01


def test_a_lock_is_seen_though_its_holder_pauses_between_launches(predict):
    def program(after):
        cuda = Cuda()
        for turn in range(60):
            cuda.thread = 101 + turn % 2
            for _ in range(4):
                cuda.launch("prepare", 10 * US, cuda.thread), cuda.work(250 * US)
            cuda.launch("solve", 8 * MS / (1 + after), cuda.thread), cuda.sync(cuda.thread), cuda.work(300 * US)
        return cuda

    assert abs(predict(program, HALF)[0]) < 0.02


def test_a_thread_that_runs_just_behind_another_does_not_wait_for_it(predict):
    def program(after):
        cuda = Cuda()
        for thread, name, length in (101, "solve", 4 * MS / (1 + after)), (102, "other", 4 * MS):
            cuda.thread, cuda.now = thread, thread * 100 * US
            for number in range(40):
                start = cuda.now
                cuda.work(10 * MS), cuda.launch(name, length, thread), cuda.sync(thread)
                thread == 102 and cuda.trace.range(start, cuda.now, f"step {number}", thread=thread)
        return cuda

    assert abs(predict(program, HALF)[0]) < 0.01
