"""What each kernel is for: its operator and modules, also when it is replayed from a graph."""

import json

import pyarrow.parquet
import pytest
from profiled import Profile
from support import ROOT, cuflow, query, report
from synthetic import GRAPH_NODE, KERNEL, LABEL, Process, write


def kernels(*inputs):
    events = map(json.loads, cuflow("dump", *inputs, "--format", "json").stdout.splitlines())
    found = [event for event in events if event["category"] == "kernel"]
    return [tuple(event["args"].get(key) for key in ("operator", "shapes", "module")) for event in found]


def modules(*inputs):
    keys = "count", "gpu_ns", "self_gpu_ns", "backward_gpu_ns"
    return {row["class"]: tuple(row[key] for key in keys) for row in report("modules", *inputs)}


def layer(profile, number, batch=8, is_named=False):
    with profile.module(f"Layer_{number}"):
        with profile.module(f"Linear_{number}"), profile.operator("aten::linear"):
            profile.op("aten::mm", [[batch, 4], [4, 4]], 30, "gemm", is_named, **{"Sequence number": number})
        profile.op("aten::relu", [[batch, 4]], 10, "relu", is_named)


def of_layer(batch):
    return [("aten::mm", [[batch, 4], [4, 4]], "Layer/Linear"), ("aten::relu", [[batch, 4]], "Layer")]


REPLAY = ("gemm", 30), ("relu", 10)


def test_modules_sum_by_class_and_own_their_backward_passes(tmp_path):
    profile = Profile()
    for number in range(2):
        layer(profile, number)
    profile.thread = 101
    with profile.operator("autograd::engine::evaluate_function: MmBackward0", **{"Sequence number": 1}):
        profile.op("aten::mm", [[4, 8], [8, 4]], 50)
    path = profile.save(tmp_path / "a.json")
    assert modules(path) == {"Layer": (2, 80_000, 20_000, 50_000), "Linear": (2, 60_000, 60_000, 50_000)}
    assert kernels(path) == [*of_layer(8) * 2, ("aten::mm", [[4, 8], [8, 4]], "Layer/Linear")]
    assert kernels(path, "--from", "25us")[:2] == of_layer(8)


def test_every_output_has_them(tmp_path):
    layer(profile := Profile(), 0)
    path = profile.save(tmp_path / "a.json")
    cuflow("convert", path, "-o", tmp_path / "a.parquet")
    row = pyarrow.parquet.read_table(tmp_path / "a.parquet/kernels").to_pylist()[0]
    assert [row[key] for key in ("operator", "shapes", "module", "class")] == [
        "aten::mm",
        "[[8,4],[4,4]]",
        "Layer/Linear",
        "matrix product",
    ]

    cuflow("convert", path, "-o", tmp_path / "a.pftrace")
    frames = """with recursive stack(id, depth) as (
        select min(c.id), 0 from stack_profile_callsite c join stack_profile_frame f on f.id = frame_id
        where name = 'gemm'
        union all select parent_id, stack.depth + 1 from stack_profile_callsite c join stack using (id))
        select f.name from stack join stack_profile_callsite using (id) join stack_profile_frame f on f.id = frame_id
        order by stack.depth desc"""
    (stack,) = query(tmp_path / "a.pftrace", frames)
    assert [frame["name"] for frame in stack] == ["Layer", "Linear", "aten::linear", "aten::mm", "gemm"]
    assert kernels(tmp_path / "a.pftrace") == of_layer(8)


@pytest.fixture
def captured(tmp_path):
    """A server's trace of capturing one graph for each of two sizes of batch."""

    def save(is_named):
        profile = Profile()
        for batch in 16, 8:
            with profile.range(f"capture_{batch}_FULL"), profile.capture():
                layer(profile, 0, batch, is_named)
        profile.launch("warm_up", 500)
        return profile.save(tmp_path / "capture.json")

    return save


@pytest.mark.parametrize("is_named", [False, True])
def test_a_replay_gets_the_operators_of_the_capture_for_its_batch(captured, tmp_path, is_named):
    captured(is_named)
    profile = Profile(start=10**8, first_id=1000)
    for requests in 7, 9, 9:
        with profile.range(f"execute_context_0(0)_generation_{requests}({requests})"):
            profile.replay(*REPLAY)
    profile.save(tmp_path / "serving.json")
    assert kernels(tmp_path)[1:] == of_layer(8) + of_layer(16) * 2
    assert modules(tmp_path) == {"Layer": (3, 120_000, 30_000, 0), "Linear": (3, 90_000, 90_000, 0)}
    assert {row["name"]: row["self_gpu_ns"] for row in report("ops", tmp_path)}["aten::mm"] == 90_000
    assert [(row["count"], row["flops"]) for row in report("efficiency", tmp_path)][0] == (2, 2 * 2 * 16 * 4 * 4)
    assert [row["short_name"] for row in report("kernels", tmp_path)] == ["gemm", "relu"]


@pytest.mark.parametrize(
    ("is_named", "batch", "replay"),
    [
        (False, "", REPLAY),
        (False, "step[DECODE bs=17]", REPLAY),
        (False, "step[DECODE bs=8]", [("gemm", 30, 7), ("relu", 10, 8)]),
        (False, "step[DECODE bs=8]", [*REPLAY, ("relu", 10)]),
        (True, "step[DECODE bs=8]", [("gemm", 30), ("gelu", 10)]),
    ],
)
def test_a_replay_that_fits_no_one_capture_gets_nothing(captured, tmp_path, is_named, batch, replay):
    captured(is_named)
    profile = Profile(start=10**8, first_id=1000)
    with profile.range(batch or "unknown"):
        profile.replay(*replay)
    profile.save(tmp_path / "serving.json")
    assert set(kernels(tmp_path)) == {(None, None, None)}


def test_a_fused_kernel_of_a_compiled_graph_is_its_own_operator(tmp_path):
    profile = Profile()
    with profile.operator("Torch-Compiled Region: 0/0"):
        profile.replay(("triton_poi_fused_add_mul_0", 10), ("gemm", 30))
    rows = report("ops", profile.save(tmp_path / "a.json"))
    assert [(row["name"], row["self_gpu_ns"], row["gpu_ns"]) for row in rows] == [
        ("Torch-Compiled Region: 0/0", 30_000, 40_000),
        ("triton_poi_fused_add_mul_0", 10_000, 10_000),
    ]


def test_a_recorded_node_gets_the_ranges_around_its_capture(tmp_path):
    process = Process()
    process.table(LABEL, {1: 5, 2: 1, 4: "PyTorch"})
    process.range(0, 90, "mlp (LlamaMLP)", columns={8: 1})
    process.range(5, 80, "mine (Other)")
    process.range(10, 20, "aten::mm, op_id = 7, sizes = [[2, 3], [3, 4]]")
    process.range(100, 190, "Thunk:#name=jit(step)/layer1/attention/dot_general,hlo_op=dot.1#")
    process.call(1000, 1010, 1, "cudaGraphLaunch")
    for node, time in (1, 15), (2, 150):
        process.event(GRAPH_NODE, time, time, None, {3: 100, 4: node})
        process.work(KERNEL, 1000 + time, 1020 + time, 1, columns={4: node, 6: process.symbol("gemm")})
    path = write(tmp_path / "a.cuflow", process)
    assert kernels(path) == [
        ("aten::mm", [[2, 3], [3, 4]], "LlamaMLP"),
        ("jit(step)/layer1/attention/dot_general", None, "jit(step)/layer1/attention"),
    ]
    assert modules(path)["attention"] == (None, 20, 20, 0)


def recorded_kernels(name, *selection):
    """Of tests/gpu/models.py, on an H100."""
    dumped = cuflow("dump", ROOT / f"tests/fixtures/{name}.cuflow.zst", *selection, "--format", "json").stdout
    return [event["args"] for event in map(json.loads, dumped.splitlines()) if event["category"] == "kernel"]


@pytest.mark.parametrize(("part", "products"), [("eager", 18), ("replayed", 18), ("training", 18)])
def test_each_product_of_a_real_llamas_mlp_has_its_line(part, products):
    """Two layers of three products each. There are three passes, or one with its two gradients."""
    in_mlp = [it for it in recorded_kernels("llama", "--range", part) if it.get("module", "").endswith("LlamaMLP")]
    found = [it for it in in_mlp if it["operator"] == "aten::mm" and it["class"] == "matrix product"]
    assert len(found) == products
    assert all(it["source"].endswith("modeling_llama.py:175") and "5632" in str(it["shapes"]) for it in found)


def test_real_generation_has_its_stages():
    rows = report("serving", ROOT / "tests/fixtures/llama.cuflow.zst")
    assert [(row["stage"], row["count"], row["tokens"]) for row in rows] == [("prefill", 2, 2048), ("decode", 4, 16)]


def test_real_jax_replays_have_their_scopes():
    last_step = recorded_kernels("jax", "--step", "29")
    assert all({"operator", "module"} <= it.keys() for it in last_step)
    assert {"mlp", "attention"} <= {it["module"].split("/")[-1] for it in last_step}
