"""A slow step costs each of several GPUs what it costs one."""

import re

import pytest
from simulated import MS, Cuda
from support import cuflow, report
from synthetic import write

LAYOUTS = pytest.mark.parametrize(("ranks", "gpus"), [(1, 1), (1, 4), (4, 1), (2, 8)])


def job(folder, ranks, gpus, stall=0, kernels=(), load=0, outside=0):
    """Step 11 of 20 has the `stall`, and `kernels` of these lengths on its first GPUs. Time `outside` follows it."""
    for rank in range(ranks):
        cuda = Cuda(pid=100 + rank, rank=rank)
        for step in range(20):
            lengths = dict(enumerate(kernels if step == 11 else ()))
            with cuda.phase(f"step {step}"):
                with cuda.phase("load"):
                    cuda.work(load + (stall if step == 11 else 0))
                for gpu in range(gpus):
                    cuda.launch_on(gpu, lengths.get(gpu, 20 * MS))
                cuda.work(max(lengths.values(), default=20 * MS))
            if outside and step == 11:
                with cuda.phase("save"):
                    cuda.work(outside)
        write(folder / f"{rank}.cuflow", cuda.trace)
    return folder


def costs(run):
    return {it["rule"]: it["per_step_ns"] for it in report("findings", run)}


def screen(run):
    return " ".join(cuflow("report", run).stdout.split())


@LAYOUTS
def test_one_long_stall_is_one_finding_at_its_whole_cost(tmp_path, ranks, gpus):
    run = job(tmp_path, ranks, gpus, stall=3000 * MS)
    assert costs(run) == pytest.approx({"slow_step": 150 * MS}, rel=0.01)
    assert f"the GPU{'s' * (gpus > 1)} waited 3.00 s on load" in screen(run)
    assert "did not recur" not in cuflow("report", run, "--section", "findings").stdout


@LAYOUTS
def test_a_habit_leaves_out_the_stalls_of_the_slow_step(tmp_path, ranks, gpus):
    run = job(tmp_path, ranks, gpus, stall=40 * MS, load=10 * MS)
    assert costs(run) == pytest.approx({"host_stall": 9.5 * MS, "slow_step": 2 * MS}, rel=0.06)
    assert f"{18 * ranks * gpus} host stalls" in screen(run)


@LAYOUTS
@pytest.mark.parametrize("slow_gpus", [1, 8])
def test_longer_kernels_cost_the_gpus_that_wait_for_them_too(tmp_path, ranks, gpus, slow_gpus):
    run = job(tmp_path, ranks, gpus, kernels=[220 * MS] * slow_gpus)
    assert costs(run) == pytest.approx({"slow_step": 10 * MS}, rel=0.01)
    assert "spent longer on solve" in screen(run) and "in no finding" not in screen(run)
    assert ("s in all instead of" in screen(run)) == (gpus > 1)


@LAYOUTS
def test_a_little_more_work_on_each_gpu_does_not_hide_a_stall(tmp_path, ranks, gpus):
    assert "waited 100 ms on load" in screen(job(tmp_path, ranks, gpus, stall=100 * MS, kernels=[40 * MS] * 8))


@LAYOUTS
def test_a_wait_between_steps_is_no_longer_than_the_time_between_them(tmp_path, ranks, gpus):
    assert "waited 3.00 s on save" in screen(job(tmp_path, ranks, gpus, outside=3000 * MS))


def loop(cuda, stalls, phase="load", steps=20, after=lambda cuda, step: None):
    for step in range(steps):
        with cuda.phase(f"step {step}"):
            with cuda.phase(phase):
                cuda.work(stalls.get(step, 0))
            cuda.launch_on(0, 20 * MS), cuda.work(20 * MS), after(cuda, step)
    return cuda.trace


def wasted(folder, *traces):
    for number, trace in enumerate(traces):
        write(folder / f"{number}.cuflow", trace)
    rows = report("findings", folder)
    assert sum(it["share"] for it in rows) <= 1
    return {it["rule"]: it["wasted_ns"] for it in rows}


def test_gpus_that_were_only_touched_at_the_start_lose_nothing(tmp_path):
    cuda = Cuda()
    for gpu in 1, 2, 3:
        cuda.launch_on(gpu, MS)
    cuda.work(5 * MS)
    assert wasted(tmp_path, loop(cuda, {11: 300 * MS}))["slow_step"] == pytest.approx(300 * MS, rel=0.01)
    assert int(re.search(r"waited (\d+) ms on load", screen(tmp_path))[1]) == pytest.approx(300, rel=0.02)


def test_a_stall_after_the_last_operation_is_no_share_of_the_recorded_time(tmp_path):
    def save(cuda, step):
        with cuda.phase("save"):
            cuda.work(1000 * MS * (step == 19))

    assert wasted(tmp_path, loop(Cuda(), {}, after=save))["slow_step"] < MS
    assert costs(tmp_path) == pytest.approx({"slow_step": 50 * MS}, rel=0.01)


def test_waits_for_a_late_rank_count_once(tmp_path):
    def rank(number):
        def reduce(cuda, step):
            length = MS + 1000 * MS * (step == 11 and number > 0)
            cuda.launch_on(0, length, "ncclDevKernel_AllReduce"), cuda.work(length)

        return loop(Cuda(pid=100 + number, rank=number), {11: 1000 * MS * (number == 0)}, after=reduce)

    assert wasted(tmp_path, *map(rank, range(4)))["slow_step"] == pytest.approx(1000 * MS, rel=0.01)


def test_a_process_that_is_no_rank_adds_nothing(tmp_path):
    traces = loop(Cuda(pid=1), {11: 1000 * MS}), loop(Cuda(pid=2), {11: 800 * MS}, "save")
    assert wasted(tmp_path, *traces)["slow_step"] == pytest.approx(1000 * MS, rel=0.01)


def test_a_habit_loses_only_its_own_stall_to_the_slow_step(tmp_path):
    once = loop(Cuda(pid=1, rank=0), {11: 1000 * MS}, steps=80)
    often = loop(Cuda(pid=2, rank=1), {11: 900 * MS} | dict.fromkeys([30, 50, 70], 700 * MS), steps=80)
    assert wasted(tmp_path, once, often) == pytest.approx({"slow_step": 1900 * MS, "host_stall": 2100 * MS}, rel=0.01)


def test_longer_kernels_on_gpus_that_take_turns_are_the_cause(tmp_path):
    cuda = Cuda()
    for step in range(20):
        with cuda.phase(f"step {step}"):
            for gpu in range(4):
                cuda.launch_on(gpu, (110 if step == 11 else 10) * MS), cuda.sync()
    assert "the GPUs spent longer on solve (440 ms in all" in screen(write(tmp_path / "run.cuflow", cuda.trace))


def test_a_rare_stall_is_mentioned_beside_a_slow_step_of_a_habit(tmp_path):
    def save(cuda, step):
        with cuda.phase("save"):
            cuda.work(700 * MS * (step == 33))

    trace = loop(Cuda(), {11: 1000 * MS} | dict.fromkeys([20, 25, 30], 300 * MS), steps=40, after=save)
    found = cuflow("report", write(tmp_path / "run.cuflow", trace), "--section", "findings").stdout
    assert "Step 11 took" in found and "did not recur left another 700 ms" in found
