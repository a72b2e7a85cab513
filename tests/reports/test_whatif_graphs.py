"""What `whatif` takes a graph's nodes to cost. The times are those of an H100."""

import pytest
from simulated import MS, US, Cuda
from synthetic import KERNEL, MEMSET, write
from test_whatif import whatif

ATTACHED = 6
RECORDER = "cuflow 0.1.0"


def trace(tmp_path, step, producer=RECORDER):
    cuda = Cuda(producer=producer)
    cuda.trace.note(ATTACHED, "CUPTI")
    return write(tmp_path / "run.cuflow", cuda.loop(step).trace)


def replay(cuda, launch, nodes, has_ids=True):
    """Each node is a gap, a length, and for a memset its bytes. The first gap is from the launch's start."""
    end = cuda.now
    cuda.call("cudaGraphLaunch", cuda.now + launch)
    for number, (gap, length, size) in enumerate(nodes, 1):
        start, end = end + gap, end + gap + length
        kind, detail = (MEMSET, size) if size else (KERNEL, cuda.trace.symbol("solve"))
        cuda.trace.work(kind, start, end, cuda.calls, 7, {4: number * has_ids, 6: detail})
    cuda.free[7] = end
    cuda.sync()


def test_the_wait_for_the_rest_of_a_graphs_launch_is_the_tracers(tmp_path):
    part = [(250, 2 * US, None)] * 199
    nodes = [(10 * US, 2 * US, None), *part, (343 * US, 2 * US, None), *part]
    said = whatif(trace(tmp_path, lambda cuda: replay(cuda, 800 * US, nodes)))
    assert said["replayed_ns"] == said["measured_ns"] > 1250 * US
    assert said["untraced_ns"] == pytest.approx(400 * 2050, abs=15 * US)
    assert "unexplained" not in {row["kind"] for row in said["path"]}


@pytest.mark.parametrize("change", ["", "--fix graph"])
def test_small_memsets_in_a_graph_keep_a_gap_on_either_side(tmp_path, change):
    def step(cuda):
        cuda.launch("first", US), cuda.launch("second", US)
        replay(cuda, 10 * US, [(12 * US, US, None), *[(1400, US, 4), (4700, 3 * US, None)] * 100])

    said = whatif(trace(tmp_path, step), change)
    assert said["predicted_ns" if change else "untraced_ns"] == pytest.approx(100 * 5200 + 15 * US, abs=10 * US)


@pytest.mark.parametrize(
    ("producer", "size", "gaps"), [(RECORDER, 4097, 0), (RECORDER, 4096, 1200), ("", 1 << 20, 400), ("", 4, 1200)]
)
def test_captured_work_runs_with_the_gaps_of_a_graph(tmp_path, producer, size, gaps):
    def step(cuda):
        for _ in range(300):
            cuda.work(10 * US), cuda.launch("solve", US)
            cuda.call("cudaMemsetAsync"), cuda.trace.work(MEMSET, *cuda.queue(7, US), 7, {6: size})
        cuda.sync()

    said = whatif(trace(tmp_path, step, producer), "--fix graph")
    assert said["predicted_ns"] == pytest.approx(300 * (2 * US + gaps) + 10 * US, abs=10 * US)


@pytest.mark.parametrize(("change", "kernel"), [("--scale kernel:.=0.5", 2 * US), ("--fix graph", 4 * US)])
def test_another_profilers_graph_keeps_its_gaps_however_long_its_launch(tmp_path, change, kernel):
    def step(cuda):
        cuda.launch("first", US), cuda.work(5 * US), cuda.launch("second", US)
        replay(cuda, 700 * US, [(12 * US, US, None), *[(1000, US, 4), (5 * US, 4 * US, None)] * 100], has_ids=False)

    said = whatif(trace(tmp_path, step, ""), change)
    assert said["predicted_ns"] == pytest.approx(100 * (7 * US + kernel) + 20 * US, abs=15 * US)


def launches(cuda, count):
    for number in range(count):
        cuda.launch(f"solve{number}", US), cuda.work(25 * US)


@pytest.mark.parametrize(
    ("stalls", "kept"),
    [
        ([0, 900], 0),
        ([0, 1100], 0),
        ([1500, 2000], 0),
        ([1500, 8000], 8000),
        ([8000, 1500], 8000),
        ([3500, 3000], 3500),
    ],
)
def test_a_graph_replaces_stalls_that_are_brief_beside_the_launches(tmp_path, stalls, kept):
    def step(cuda):
        launches(cuda, 1), cuda.work(stalls[0] * US), launches(cuda, 9)
        cuda.work(stalls[1] * US), launches(cuda, 790)
        cuda.sync()

    said = whatif(trace(tmp_path, step), "--fix graph")
    expected = [(it + 820) * US for it in (kept, sum(stalls))]
    assert [said["predicted_ns"], said["most_ns"]] == pytest.approx(expected, abs=50 * US)


@pytest.mark.parametrize("launched", [0, 1], ids=["before the run", "within it"])
@pytest.mark.parametrize("where", ["before an upload", "in a phase"])
def test_a_graph_leaves_a_brief_stall_that_is_the_programs_own(tmp_path, where, launched):
    def step(cuda):
        launches(cuda, launched)
        if where == "before an upload":
            cuda.work(2 * MS), cuda.launch("fill", US), cuda.upload(US)
        if where == "in a phase":
            with cuda.phase("tokenize"):
                cuda.work(2 * MS)
        launches(cuda, 800), cuda.sync()

    assert whatif(trace(tmp_path, step), "--fix graph")["least_ns"] == pytest.approx(2820 * US, abs=50 * US)


def training(cuda, backward_thread=101):
    cuda.launch("embed", US), launches(cuda, 100)
    cuda.thread = backward_thread
    launches(cuda, 200)
    cuda.thread = None
    launches(cuda, 100), cuda.sync()


# The code between launches is 25 us each, and 10 ms a step. So 150 us enter a model, and 500 us clean up.
@pytest.mark.parametrize("marks", ["", "--exclude nvtx"], ids=["marked", "inferred"])
@pytest.mark.parametrize(
    ("backward_thread", "head", "tail", "kept", "least_kept"),
    [
        (101, 300, 200, 0, 0),
        (101, 0, 500, 0, 0),
        (101, 800, 700, 850, 0),
        (101, 3000, 0, 2350, 1050),
        (None, 100, 0, 0, 0),
        (None, 300, 200, 350, 50),
        (None, 0, 2000, 1850, 1550),
    ],
)
def test_a_graph_replaces_the_frameworks_share_of_the_code_between_steps(
    tmp_path, marks, backward_thread, head, tail, kept, least_kept
):
    def step(cuda):
        cuda.work(head * US), training(cuda, backward_thread), cuda.work(tail * US)

    said = whatif(trace(tmp_path, step), f"--fix graph {marks}")
    expected = [(420 + it) * US for it in (kept, least_kept, head + tail)]
    # The first inferred step has no code before it.
    assert [said[f"{it}_ns"] for it in ("predicted", "least", "most")] == pytest.approx(expected, abs=40 * US, rel=0.03)


@pytest.mark.parametrize(("name", "kept"), [("log", 300), ("Optimizer.zero_grad#SGD.zero_grad", 0)])
def test_a_graph_leaves_a_phase_before_its_launches_unless_it_clears_gradients(tmp_path, name, kept):
    def step(cuda):
        with cuda.phase(name):
            cuda.work(300 * US)
        training(cuda)

    said = whatif(trace(tmp_path, step), "--fix graph")
    assert [said["predicted_ns"], said["least_ns"]] == pytest.approx([(420 + kept) * US] * 2, abs=30 * US)


def test_a_graph_replaces_the_code_between_a_blocking_upload_and_its_launches(tmp_path):
    def step(cuda):
        cuda.work(700 * US), cuda.upload(US), cuda.sync(), cuda.work(500 * US), training(cuda)

    assert whatif(trace(tmp_path, step), "--fix graph")["predicted_ns"] == pytest.approx(1130 * US, abs=40 * US)


def test_a_graph_replaces_the_code_before_a_steps_only_launch(tmp_path):
    said = whatif(trace(tmp_path, lambda cuda: launches(cuda, 1)), "--fix graph")
    assert said["untraced_ns"] > 25 * US and said["predicted_ns"] < 5 * US


@pytest.mark.parametrize(("fused", "kept"), [(20, 100), (1, 0)], ids=["the model", "one operator"])
def test_a_compiled_model_keeps_its_guards(tmp_path, fused, kept):
    def step(cuda):
        cuda.work(100 * US)
        for number in range(fused):
            cuda.launch(f"triton_poi_fused_add_{number}", US), cuda.work(25 * US)
        launches(cuda, 40 - fused), cuda.sync()

    said = whatif(trace(tmp_path, step), "--fix graph")
    assert [said["predicted_ns"], said["least_ns"]] == pytest.approx([(50 + kept) * US, 50 * US], abs=10 * US)


def test_only_a_steps_main_run_enters_a_model(tmp_path):
    def step(cuda):
        for _ in range(10):
            launches(cuda, 48), cuda.sync(), cuda.work(200 * US)

    said = whatif(trace(tmp_path, step), "--fix graph")
    assert said["most_ns"] - said["predicted_ns"] == pytest.approx(10 * 25 * US, abs=10 * US)


def test_own_work_between_launches_is_no_measure_of_the_frameworks(tmp_path):
    def step(cuda):
        cuda.launch("first", US), cuda.work(900 * US), launches(cuda, 4), cuda.sync()
        for _ in range(10):
            cuda.work(200 * US), cuda.launch("solve", US), cuda.sync()

    assert whatif(trace(tmp_path, step), "--fix graph")["predicted_ns"] > 10 * 175 * US


def test_the_clean_up_before_an_upload_stays_but_is_in_the_range(tmp_path):
    def step(cuda):
        cuda.upload(US), training(cuda), cuda.work(400 * US)

    said = whatif(trace(tmp_path, step), "--fix graph")
    assert [said["predicted_ns"], said["least_ns"]] == pytest.approx([820 * US, 420 * US], abs=30 * US)


def with_work_between_steps(tmp_path, between):
    cuda = Cuda().loop(training, before=lambda cuda, number: number and between(cuda))
    return whatif(write(tmp_path / "run.cuflow", cuda.trace), "--fix graph")


@pytest.mark.parametrize(
    "between",
    [
        lambda cuda: cuda.work(600 * US),
        lambda cuda: (cuda.sync(), cuda.work(600 * US)),
        lambda cuda: (cuda.work(600 * US), cuda.launch("evaluate", US), cuda.sync()),
    ],
    ids=["no call", "a wait", "a launch"],
)
def test_a_graph_leaves_the_code_between_marked_steps(tmp_path, between):
    said, alone = (with_work_between_steps(tmp_path, it) for it in (between, lambda cuda: None))
    assert said["gain_ns"] == pytest.approx(alone["gain_ns"], abs=15 * US)


def test_a_doubt_between_steps_is_in_the_range_of_the_gain_and_not_of_the_step(tmp_path):
    def evaluate(cuda):
        for _ in range(31):
            cuda.work(500 * US), cuda.launch("evaluate", US)
        cuda.sync()

    said = with_work_between_steps(tmp_path, evaluate)
    assert said["most_ns"] == pytest.approx(said["predicted_ns"], rel=0.02)
    assert said["most_gain_ns"] == pytest.approx(said["gain_ns"], rel=0.01)
    assert said["gain_ns"] - said["least_gain_ns"] == pytest.approx(15 * MS, rel=0.01)
    assert said["summary"][-1].startswith("That may be from")


@pytest.mark.parametrize("other", ["call", "thread"])
def test_other_calls_among_the_launches_do_not_hide_the_frameworks_pace(tmp_path, other):
    def step(cuda):
        cuda.work(120 * US)
        for _ in range(100):
            cuda.launch("solve", US), cuda.work(25 * US)
            if other == "call":
                cuda.call("cudaGetLastError")
            else:
                cuda.thread, cuda.now = 102, cuda.now - 27 * US
                cuda.launch_on(1, US)
                cuda.thread, cuda.now = None, cuda.now + 23 * US
        cuda.sync(7)

    said = whatif(trace(tmp_path, step, ""), "--fix graph")
    assert said["most_ns"] - said["predicted_ns"] == pytest.approx(120 * US, abs=10 * US)


def test_a_thread_that_only_waits_is_no_backward_pass(tmp_path):
    def step(cuda, waiter):
        cuda.work(600 * US), launches(cuda, 400)
        cuda.thread = waiter
        cuda.sync()
        cuda.thread = None

    alone, beside = (whatif(trace(tmp_path, lambda cuda, it=it: step(cuda, it)), "--fix graph") for it in (None, 102))
    assert beside["predicted_ns"] == alone["predicted_ns"]
