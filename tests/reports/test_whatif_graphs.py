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
    for _ in range(count):
        cuda.launch("solve", US), cuda.work(25 * US)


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
        cuda.work(stalls[0] * US), launches(cuda, 10)
        cuda.work(stalls[1] * US), launches(cuda, 790)
        cuda.sync()

    said = whatif(trace(tmp_path, step), "--fix graph")
    expected = [(it + 820) * US for it in (kept, sum(stalls))]
    assert [said["predicted_ns"], said["most_ns"]] == pytest.approx(expected, abs=50 * US)


@pytest.mark.parametrize("where", ["before an upload", "in a phase", "after a wait"])
def test_a_graph_leaves_a_brief_stall_that_is_the_programs_own(tmp_path, where):
    def step(cuda):
        if where == "before an upload":
            cuda.work(2 * MS), cuda.launch("fill", US), cuda.upload(US)
        if where == "in a phase":
            with cuda.phase("tokenize"):
                cuda.work(2 * MS)
        launches(cuda, 800), cuda.sync()
        if where == "after a wait":
            cuda.work(2 * MS)

    assert whatif(trace(tmp_path, step), "--fix graph")["least_ns"] == pytest.approx(2820 * US, abs=50 * US)


@pytest.mark.parametrize(("backward_thread", "doubt"), [(None, 0), (101, 400 * US)])
def test_a_graph_may_replace_the_clean_up_after_a_backward_pass(tmp_path, backward_thread, doubt):
    def step(cuda):
        cuda.work(US), launches(cuda, 100)
        cuda.thread = backward_thread
        launches(cuda, 200)
        cuda.thread = None
        launches(cuda, 100), cuda.sync(), cuda.work(400 * US)

    said = whatif(trace(tmp_path, step), "--fix graph")
    assert [said["predicted_ns"], said["least_ns"] + doubt] == pytest.approx([820 * US] * 2, abs=30 * US)
