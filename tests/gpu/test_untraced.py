"""Work that the GPU starts by itself is recorded where CUPTI allows, and flagged where it does not."""

import functools

import pytest
from recorded import record
from support import report


@pytest.fixture(scope="session")
def untraced(build):
    return functools.cache(lambda kind: build("untraced", f"-D{kind}", *["-rdc=true"] * (kind == "CHILD_KERNEL")))


@pytest.fixture
def run(tmp_path, untraced, cupti):
    def recorded(kind, *options, pause=0):
        return record(tmp_path / "run", untraced(kind), pause, options=options, CUFLOW_CUPTI=cupti)

    return recorded


@pytest.mark.parametrize(("kind", "said"), [("CHILD_KERNEL", "other kernels"), ("DEVICE_GRAPH", "launch graphs")])
def test_work_that_cupti_leaves_out_is_a_finding(run, kind, said):
    summary = run(kind).check(status=1)
    assert (summary["kernels"], [said in finding for finding in summary["findings"]]) == (2, [True])


def test_a_module_that_was_loaded_in_a_gap_is_seen_when_it_runs(run):
    assert "other kernels" in run("CHILD_KERNEL", "--delay", "3s", pause=2).check(status=1)["findings"][0]


def test_whole_graphs_include_those_that_the_gpu_launches(run, whole_graphs):
    runs = run("DEVICE_GRAPH", *whole_graphs)
    assert runs.counts("graph_runs", "findings") == (4, [])
    assert len({graph["args"]["stream"] for graph in runs.slices("gpu_graph")}) == 1
    assert [row["busy_ns"] > 1_500_000 for row in report("gpu", runs.folder)] == [True]


def test_a_whole_graph_that_starts_on_the_host_is_on_its_gpu(run, whole_graphs):
    assert [graph["args"]["device"] for graph in run("HOST_FIRST", *whole_graphs).slices("gpu_graph")] == [0, 0]


def test_every_turn_of_a_while_node_is_recorded(run):
    recording = run("WHILE_NODE")
    assert (recording.names("kernel"), recording.counts("findings")) == ({"busy": 8, "four_turns": 8}, ([],))


def test_a_while_node_that_was_built_in_a_gap_gets_a_note(run):
    assert "only the last turn" in " ".join(run("WHILE_NODE", "--delay", "3s", pause=2).check()["notes"])
