"""Steps, marked and inferred: the section, the sentence, the track, the selection, and `diff`."""

import json
import random

import pytest
from exports import both_formats, convert
from support import corpus, cuflow, report
from synthetic import GAP, LABEL, MEMCPY, Process, write

US, MS = 1000, 1_000_000
MODEL = ["embed", *["norm", "gemm", "act", "gemm", "add"] * 4, "loss", *["grad", "gemm", "gemm"] * 4, "adam"]
DOWNLOAD, UPLOAD = "download", "upload"


class Job(Process):
    """A host that launches one operation after another, each of which the GPU runs as soon as it can."""

    def __init__(self, **identity):
        super().__init__(**identity)
        self.now = self.busy_until = self.launches = 0

    def run(self, names, pause=100 * US, lasts=2 * US, thread=None):
        self.now += pause
        for name in names:
            self.launches += 1
            self.call(self.now, self.now + 3 * US, self.launches, thread=thread)
            for node in name if isinstance(name, list) else [name]:
                start = max(self.now + 4 * US, self.busy_until)
                self.busy_until = start + lasts
                if node in (UPLOAD, DOWNLOAD):
                    self.work(MEMCPY, start, self.busy_until, self.launches, columns={7: 1 + (node == DOWNLOAD)})
                else:
                    self.kernel(start, self.busy_until, self.launches, node)
            self.now += 10 * US
        return self

    def marked(self, name, *args, columns=None, **options):
        start = self.now
        self.run(*args, **options)
        self.range(start, self.now, name, columns=columns)

    def wait(self):
        end = max(self.now, self.busy_until) + 5 * US
        self.call(self.now, end, name="cudaStreamSynchronize")
        self.now = end + US
        return self

    def loop(self, steps):
        for step in steps:
            self.run(step)
        return self


@pytest.fixture
def save(tmp_path):
    return lambda *jobs, name="run.cuflow": write(tmp_path / name, *jobs, chunk_rows=500)


def column(key, *arguments):
    return [row[key] for row in report("steps", *arguments)]


def said(*arguments):
    return cuflow("report", *arguments, "--section", "steps").stdout


def noise(count, kinds, seed=1):
    return random.Random(seed).choices([f"k{kind}" for kind in range(kinds)], k=count)


N = len(MODEL)
LAYERS = ["norm", "gemm", "act"] * 24
LOOPS = {
    "plain": ([MODEL] * 20, [N] * 20),
    "three steps": ([MODEL] * 3, [N] * 3),
    "one kernel": ([["solve"]] * 9, [1] * 9),
    "no kernel is alone in a step": ([list("aabbab")] * 12, [6] * 12),
    "set-up and an ending": ([noise(300, 40), *[MODEL] * 6, ["save", "norm"]], [N] * 6),
    "set-up with a step's kernels": ([["adam"] * 30 + ["embed"] * 30, *[MODEL] * 9], [N] * 9),
    "a first step that makes state": ([[*MODEL[:-1], *["fill"] * 20, "adam"], *[MODEL] * 9], [N + 20] + [N] * 9),
    "a longer step": ([*[MODEL] * 5, [*MODEL[:9], "x", "y", *MODEL[9:]], *[MODEL] * 5], [N] * 5 + [N + 2] + [N] * 5),
    "a shorter step": ([*[MODEL] * 5, MODEL[:6] + MODEL[11:], *[MODEL] * 5], [N] * 5 + [N - 5] + [N] * 5),
    "logging every fifth": (([MODEL] * 4 + [[*MODEL, "mean"]]) * 6 + [MODEL], ([N] * 4 + [N + 1]) * 6 + [N]),
    "epochs with validation": (([[UPLOAD, *MODEL]] * 40 + [noise(600, 9)]) * 4, [N] * 160),
    "layers are no steps": ([["embed", *LAYERS, "head", "sample", DOWNLOAD]] * 12, [75] * 12),
    "a loop inside a step": ([[UPLOAD, *["relax", "swap"] * 10, DOWNLOAD]] * 12, [20] * 12),
    "cut at both ends": ([MODEL[17:], *[MODEL] * 7, MODEL[:9]], [N] * 7),
    "a product for each shape": ([[f"{it}{at}" if it == "gemm" else it for it in MODEL] for at in range(9)], [N] * 9),
    "graph replays": ([[UPLOAD, noise(5, 5)[::order], "adam"] for order in (1, -1, -1) * 4], [6] * 12),
}


@pytest.mark.parametrize("steps, kernels", LOOPS.values(), ids=LOOPS)
def test_steps_are_inferred(save, steps, kernels):
    rows = report("steps", save(Job().loop(steps)))
    assert [row["kernels"] for row in rows] == kernels
    assert [(row["step"], row["origin"]) for row in rows] == [(step, "inferred") for step in range(len(kernels))]


@pytest.mark.parametrize(
    "names", [noise(3000, 2), noise(3000, 5), noise(3000, 400), list("abab"), MODEL * 2 + MODEL[:9], [UPLOAD] * 50, []]
)
def test_it_says_so_when_nothing_repeats(save, names):
    trace = save(Job().run(["first", *names]))
    assert (report("steps", trace), "no sequence of launches repeats" in cuflow("report", trace).stdout) == ([], True)
    assert "there are no steps" in cuflow("check", trace, "--step", "slowest", status=2).stderr


def test_a_host_that_runs_ahead_does_not_make_steps_look_short(save):
    job = Job()
    for _ in range(30):
        job.run([list("abcde")], pause=0, lasts=MS)
    assert set(column("wall_ns", save(job))[1:]) == set(column("busy_ns", save(job))) == {5 * MS}


def test_threads_that_take_turns_are_one_loop_and_a_thread_beside_it_does_not_upset_it(save):
    job, dice = Job(), random.Random(1)
    for _ in range(20):
        job.run(MODEL[:22]).run(MODEL[22:-1], pause=150 * US, thread=7).run(MODEL[-1:], pause=0)
    assert column("kernels", save(job)) == [N] * 20
    job = Job().loop([MODEL] * 20)
    for number, name in enumerate(noise(400, 30)):
        at = dice.randrange(job.now)
        job.launch(at, 10_000 + number, at + 9, at + 10, name, thread=8, stream=9)
    assert column("wall_ns", save(job))[1:] == [100 * US + N * 10 * US] * 19


def test_a_trace_with_no_calls_has_steps_too(save):
    job = Job().loop([MODEL] * 8)
    del job.rows[68]
    assert column("kernels", save(job)) == [N] * 8
    assert sum(row["count"] for row in report("kernels", save(job), "--step", 3)) == N


def test_no_step_spans_a_pause(save):
    job = Job().loop([*[MODEL] * 6, MODEL[:10]])
    job.note(GAP, "off", start=job.now, end=job.now + 500 * MS)
    job.now += 500 * MS
    rows = report("steps", save(job.loop([MODEL[20:], *[MODEL] * 6])))
    assert ([row["kernels"] for row in rows], max(row["wall_ns"] for row in rows) < MS) == ([N] * 12, True)


@pytest.mark.parametrize(
    "name, numbers",
    [
        ("ProfilerStep#{}", [5, 6, 7]),
        ("step {}", [5, 6, 7]),
        ("train_step", [0, 1, 2]),
        ("Epoch 1, batch {}", [5, 6, 7]),
    ],
)
def test_marked_steps_keep_their_times_and_numbers(save, name, numbers):
    job = Job()
    for number in 5, 6, 7:
        job.marked(name.format(number), MODEL * 2)
        job.marked("optimizer.step", ["adam"], pause=9 * MS)
    job.range(0, job.now, "outer step")
    rows = report("steps", save(job))
    expected = [(number, "marked", 100 * US + 2 * N * 10 * US, 2 * N) for number in numbers]
    assert [(row["step"], row["origin"], row["wall_ns"], row["kernels"]) for row in rows] == expected
    assert set(column("origin", save(job), "--exclude", "nvtx")) == {"inferred"}


def test_under_pytorch_a_step_runs_from_its_batch_past_its_last_optimiser(save):
    job, ours = Job(), {8: 1}
    job.table(LABEL, {1: 5, 2: 1, 4: "PyTorch"})
    for _ in range(4):
        for _ in range(2):
            job.marked("DataLoader wait", [], columns=ours)
            job.marked("forward (Net)", ["forward"], columns=ours)
        job.marked("optimizer (Muon)", ["muon"], columns=ours)
        job.marked("optimizer (AdamW)", ["adam"], columns=ours)
        job.run(["log"])
    job.marked("DataLoader wait", [], columns=ours)
    rows = report("steps", save(job))
    assert [(row["step"], row["origin"], row["kernels"]) for row in rows] == [(at, "optimizer", 5) for at in range(4)]


LOAD = ["DataLoader wait", "forward (Net)"]
TRAIN = [*LOAD, "backward", "optimizer (Adam)"]
GENERATE = ["forward (Generator)", "backward", "optimizer (Adam 2)"]
START = ["DataLoader start"]
MARKS = {
    "two optimisers": ((TRAIN + GENERATE) * 4, [7] * 4),
    "two that each load a batch": ((TRAIN + LOAD[:1] + GENERATE) * 4, [8] * 4),
    "two, of which one is rare": ((TRAIN * 2 + GENERATE) * 2, [4, 7] * 2),
    "from between two optimisers": ((GENERATE + TRAIN) * 3 + GENERATE, [3, 7, 7, 7]),
    "one after the other": (TRAIN[1:] * 3 + GENERATE * 3, [3] * 6),
    "validation after an epoch": ((START + TRAIN * 3 + START + LOAD * 9) * 2, [5, 4, 4] * 2),
    "validation within an epoch": (START + (TRAIN * 3 + START + LOAD * 9) * 2, [5, 4, 4, 4, 4, 4]),
}


@pytest.mark.parametrize("marks, kernels", MARKS.values(), ids=MARKS)
def test_under_pytorch_a_step_is_one_turn_of_training(save, marks, kernels):
    job = Job()
    job.table(LABEL, {1: 5, 2: 1, 4: "PyTorch"})
    for mark in marks:
        job.marked(mark, ["work"], columns={8: 1})
    assert column("kernels", save(job)) == kernels


def test_torch_profilers_optimiser_ends_each_step(save):
    job = Job()
    for step in range(4):
        job.run(noise(3 + step, 9, step)).marked("Optimizer.step#SGD.step", ["sgd"])
    assert (column("step", save(job)), column("kernels", save(job))) == ([1, 2, 3], [5, 6, 7])


def stalled(stall=38 * MS, lasts=2 * US, **identity):
    """Steps of 1.35 ms. The first is slow, and step 14 waits for data or runs slow kernels."""
    job = Job(**identity)
    for step in range(20):
        job.marked("load", [], pause=MS + stall * (step == 14))
        job.run(MODEL[:5], pause=0).run(MODEL[5:-1], pause=90 * MS * (step == 0))
        job.run(MODEL[-1:], pause=0, lasts=lasts if step == 14 else 2 * US)
        job.now = max(job.now, job.busy_until + 4 * US)
    return job


def test_the_slowest_step_is_named_with_what_the_gpu_waited_on(save):
    trace = save(stalled())
    rows = report("steps", trace)
    assert [(row["step"], row["warm_up"]) for row in rows if row["warm_up"] or row["outlier"]] == [
        (0, True),
        (14, False),
    ]
    assert (rows[14]["wall_ns"], rows[14]["idle_ns"], rows[14]["busy_ns"]) == (39_350 * US, 39_280 * US, 70 * US)
    sentence = "Step 14 took 39.4 ms instead of 1.35 ms; the GPU waited 38.0 ms on load"
    assert sentence in said(trace) and "What grew most: load (39.0 ms instead of 1.00 ms)" in said(trace)
    [finding] = (row for row in report("findings", trace) if row["rule"] == "slow_step")
    assert (finding["title"], finding["wasted_ns"]) == (sentence, 38 * MS)
    assert sentence in said(trace, "--step", "slowest")


def test_a_chosen_step_holds_the_wait_before_its_first_operation(save):
    trace = save(stalled())
    [gpu], [step] = (report(section, trace, "--step", 14) for section in ("gpu", "steps"))
    assert (step, gpu["span_ns"], gpu["idle_ns"]) == (report("steps", trace)[14], step["wall_ns"], step["idle_ns"])
    rows = report("blame", trace, "--step", 14)
    assert (rows[0]["function"], rows[0]["idle_ns"]) == ("load", 39 * MS)
    assert report("findings", trace, "--step", 14)[0]["share"] == pytest.approx(38 / 39.35)
    assert "1 outlier takes over 1.69 ms: step 14." in said(trace, "--step", 3)


def checkpointing(slow_step):
    """Two ranks that meet in each step. At the end of one, rank 0 saves for 250 ms."""
    jobs = [Job(pid=100 + rank, rank=rank) for rank in (0, 1)]
    for step in range(12):
        starts = [job.now for job in jobs]
        met = max(job.run(MODEL, lasts=300 * US).busy_until for job in jobs) + MS
        for job, start in zip(jobs, starts, strict=True):
            job.run(["ncclDevKernel_AllReduce"], pause=0, lasts=met - job.busy_until).wait()
            for _ in range(25 * (step == slow_step and job is jobs[0])):
                job.sample(job.now, job.now + 10 * MS, ("/job/train.py", 88, "save"))
                job.now += 10 * MS
            # So that the rank which waits has the longest step.
            job.now += 20 * US * (step == slow_step + 1 and job is jobs[1])
            job.range(start, job.now, f"step {step}")
    return jobs


@pytest.mark.parametrize("step", [6, 11])
def test_a_stall_at_the_end_of_a_step_is_that_steps_and_that_ranks(save, step):
    trace = save(*checkpointing(step))
    assert f"Step {step} of rank 0 took 262 ms instead of 11.6 ms; the GPU waited 250 ms on train.py:88" in said(trace)
    rows = report("steps", trace)
    assert [(row["rank"], row["step"]) for row in rows if row["idle_ns"] > MS] == [(0, step)]
    assert all(row["busy_ns"] + row["idle_ns"] == row["wall_ns"] for row in rows)
    assert column("step", trace, "--step", "slowest") == [step] * 2
    blamed = report("blame", trace, "--step", step)[0]
    assert (blamed["line"], blamed["idle_ns"]) == (88, pytest.approx(250 * MS, rel=0.001))
    assert "--host-stacks" not in cuflow("report", trace, "--step", 2, "--section", "blame").stdout


@pytest.mark.parametrize("mark", ["step", "Optimizer.step#SGD.step"])
def test_marks_do_not_hide_the_slow_step_of_a_host_that_runs_ahead(save, mark):
    job = Job()
    for step in range(60):
        start = job.now
        job.run(MODEL, lasts=500 * US)
        if step % 10 == 9:
            job.wait()
        job.now += 120 * MS * (step == 44)
        job.range(start, job.now, mark)
    trace = save(job)
    assert [row["step"] for row in report("steps", trace) if row["outlier"]] == [44]
    assert "Step 44 took 52.1 ms instead of 17.5 ms; the GPU waited 34.6 ms on " in said(trace)
    for step in 43, 44:
        [gpu], [row] = (report(section, trace, "--step", step) for section in ("gpu", "steps"))
        assert (gpu["span_ns"], gpu["busy_ns"]) == (row["wall_ns"], N * 500 * US)


def pausing(pauses, name="load"):
    """Steps of 1.35 ms, each of which begins with a pause that is longer by so many milliseconds."""
    job = Job()
    for step, pause in enumerate(pauses):
        job.marked(name.format(step), [], pause=MS + pause * MS)
        job.run([UPLOAD, *MODEL[1:]], pause=0)
    return job


def slow_steps(trace):
    return [row for row in report("findings", trace) if row["rule"] == "slow_step"]


def test_a_slow_step_answers_for_itself_alone_and_a_habit_is_none(save):
    [finding] = slow_steps(save(pausing([0, 0, 9] * 6 + [40, 0])))
    assert (finding["wasted_ns"], finding["count"], "--host-stacks" in finding["cure"]) == (40 * MS, 1, True)
    assert slow_steps(save(pausing([0, 0, 9] * 6))) == []


def test_host_code_is_no_cause_but_a_reason_to_record_stacks(save):
    job = Job()
    for step in range(11):
        job.run(MODEL, pause=MS + 40 * MS * (step == 9))
    trace = save(job)
    assert (slow_steps(trace), "record with --host-stacks" in said(trace)) == ([], True)


def test_the_numbered_layers_of_one_pass_are_no_steps(save):
    pauses = [0] * 9 + [40, 0]
    assert len(report("steps", save(pausing(pauses)))) == 11
    trace = save(pausing(pauses, name="blocks.{}"))
    assert report("steps", trace) == [] and "what repeats is the 11 layers of a single pass" in said(trace)


def test_a_slow_kernel_is_named(save):
    assert "; the GPU spent longer on adam (9.00 ms instead of 2.00 us)." in said(save(stalled(0, lasts=9 * MS)))


def test_steps_with_no_gpu_work_are_not_compared_by_it(save):
    job = Job()
    for number in range(20):
        job.marked(f"step {number}", [], pause=(50 if number == 12 else 1) * MS)
    shown = " ".join(cuflow("report", save(job), "--section", "steps").stdout.split())
    assert "Step 12 took" in shown and "it launched no GPU work either." in shown


def test_even_steps_are_no_finding(save):
    assert "slow_step" not in [row["rule"] for row in report("findings", save(stalled(0)))]
    assert "instead of" not in said(save(stalled(20 * US)))


def test_of_ranks_that_are_all_slow_the_one_with_an_idle_gpu_is_named(save):
    trace = save(stalled(0, lasts=39 * MS, rank=0, pid=1), stalled(rank=1, pid=2))
    assert "Step 14 of rank 1 took 39.4 ms instead of 1.35 ms; the GPU waited 38.0 ms on load" in said(trace)
    assert (column("rank", trace, "--step", "slowest"), column("step", trace, "--step", "slowest")) == (
        [0, 1],
        [14, 14],
    )


def test_a_stall_between_marked_steps_is_named(save):
    job = Job()
    for step in range(10):
        job.marked("load", [], pause=MS + 20 * MS * (step == 6))
        job.marked(f"step {step}", MODEL)
    assert "Before step 6, 21.0 ms passed outside any step instead of 1.00 ms; the GPU waited 21.0 ms on load" in said(
        save(job)
    )


@both_formats
def test_the_track_and_the_selection(save, tmp_path, suffix):
    trace = save(stalled())
    rows = report("steps", trace)
    drawn = [(f"step {row['step']}", row["start_ns"], row["start_ns"] + row["wall_ns"]) for row in rows]
    assert convert(tmp_path, suffix, trace).of("step") == [("step 0 (warm-up)", *drawn[0][1:]), *drawn[1:]]
    export = convert(tmp_path, suffix, trace, "--step", "slowest")
    assert (export.of("step"), [name for name, *_ in export.of("kernel")]) == ([drawn[14]], MODEL)
    assert convert(tmp_path, suffix, trace, "--exclude", "step").of("step") == []


def test_steps_keep_their_numbers_in_a_window_and_through_an_export(save, tmp_path):
    trace = save(stalled())
    start = column("start_ns", trace)
    assert column("step", trace, "--from", f"{start[7] - 1}ns", "--to", f"{start[10] + 1}ns") == [7, 8, 9]
    cuflow("convert", trace, "-o", tmp_path / "out.json")
    assert column("wall_ns", tmp_path / "out.json") == column("wall_ns", trace)
    assert report("steps", trace, "--threads", 1) == report("steps", trace, "--threads", 5)
    assert "the first here is 0 and the last is 19" in cuflow("report", trace, "--step", 20, status=2).stderr


def test_diff_leaves_out_set_up_and_as_much_warm_up_in_both(save):
    def run(name, warm_up, tuning):
        job = Job().run(["tune"], lasts=tuning)
        for step in range(102):
            job.now = job.busy_until
            job.run(MODEL, lasts=(50 if step < warm_up else 20) * US)
        return save(job, name=name)

    runs = run("before", 1, MS), run("after", 2, 3 * MS)
    done = cuflow("diff", *runs, "--fail-above", "5%", "--format", "json")
    counts = {row["name"]: (row["before_count"], row["after_count"]) for row in json.loads(done.stdout)["kernels"]}
    assert ("tune" in counts, counts["adam"], "2 steps of warm-up" in done.stderr) == (False, (100, 100), True)
    cuflow("diff", *runs, "--fail-above", "5%", "--keep-warm-up", status=1)
    assert "with up to 8.5% of a run's GPU time" in done.stderr


def test_diff_compares_a_set_up_that_is_much_of_the_work(save):
    def run(name, lasts):
        job = Job().run(noise(60, 30), lasts=lasts).wait()
        return save(job.loop([[*MODEL, DOWNLOAD]] * 20), name=name)

    done = cuflow("diff", run("before", 10 * US), run("after", 30 * US), "--fail-above", "5%", status=1)
    assert "Compared too: all before the first step, with up to 55.6% of" in done.stdout


@pytest.mark.parametrize(
    "name, steps, kernels",
    [
        ("kineto/h200-train.json.gz", 200, {310}),
        ("nsys/h200-train.sqlite", 210, {310, 437}),
        ("kineto/a100-nccl.json.gz", 3, {900}),
        ("kineto/v100-2021-schema.json.gz", 6, {1478}),
        ("kineto/h200-graph-streams.json.gz", 5, {56}),
        ("nsys/two-processes-nccl.sqlite", 0, set()),
        ("kineto/a100-alexnet.json.gz", 0, set()),
        ("nsys/saxpy-2022-schema.sqlite", 5, {1}),
    ],
)
def test_real_traces(name, steps, kernels):
    found = column("kernels", corpus() / name)
    assert (len(found), set(found)) == (steps, kernels)


def test_the_layers_of_a_real_pass_are_called_layers():
    text = said(corpus() / "nsys/two-processes-nccl.sqlite")
    assert "what repeats is the 16 layers of a single pass" in text
    assert "layers" not in said(corpus() / "kineto/h200-train.json.gz")


def test_a_step_ends_with_its_work_even_if_warm_up_holds_most_launches(save):
    job = Job()
    for step in range(12):
        start = job.now
        if step == 0:
            job.run([f"tuning{at}" for at in range(500)]).wait()
        job.run(["replay"], lasts=3 * MS)
        job.range(start, job.now, "step")
        job.wait()
    assert min(column("wall_ns", save(job))) > 3 * MS
