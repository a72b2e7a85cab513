"""--unified, --memory, --flush and --gpu-counters against the doubles. tests/gpu has them on a GPU."""

import signal
import sys
from pathlib import Path

import pytest
from recorded import record
from support import ROOT, cuflow, report

ALLOCATED, FREED, NAMED, POOL_RESIZED, CONTEXT_ENDED = 1, 2, 3, 4, 5
DEVICE, MANAGED = 3, 5
MEMORY = """
def list_functions(cupti):
    cupti.double_list(DRIVER, 371, b"cuMemAllocManaged")
gpu = Gpu(before_start=list_functions)
gpu.ids["cuMemAllocManaged"] = DRIVER, 371
gpu.cupti.double_context(1, 1)

def allocate(address, size, memory=5, operation=1, pool=0, pool_size=0, context=1):
    parameters = (ctypes.c_size_t * 3)(0, size)
    gpu.cupti.double_pass(parameters)
    id = gpu.called("cuMemAllocManaged")
    now = time.monotonic_ns()
    head = struct.pack("<4I3Q8x4I16x", 49, operation, memory, id, address, parameters[1], now, 0, 0, context, 0)
    gpu.record(head + struct.pack("<2Q8xQ8x", bool(pool), pool, pool_size))

def page(counter, value, source=0, destination=0, flags=0, send=gpu.record):
    now = time.monotonic_ns()
    send(struct.pack("<2I4Q6I", 25, counter, value, now, now + 9, 0x7000, source, destination, 0, 0, flags, 0))
"""


@pytest.fixture
def with_memory(with_doubles):
    return lambda code, *options, **more: with_doubles(MEMORY + code, options=options, **more)


def notes(recording):
    return " ".join(row.text for row in recording.rows("Note"))


def test_each_kind_of_unified_record(with_memory):
    code = """
page(1, 4096, flags=2); page(2, 8192, flags=3); page(8, 512, 0, 1, flags=1); page(3, id(None), flags=2)
page(4, 7, flags=3); page(5, 4096, source=6); page(6, 0, source=2**32 - 1); page(7, 4096, 0, 2**32 - 1)
"""
    recording = with_memory(code, "--unified")
    fields = "kind", "direction", "bytes", "cause", "access", "faults", "source_device", "destination_device"
    assert [(*map(vars(row).get, fields), row.end - row.start) for row in recording.rows("Paging")] == [
        (1, 1, 4096, 2, 0, 0, None, 0, 9),
        (1, 2, 8192, 3, 0, 0, 0, None, 9),
        (1, 8, 512, 1, 0, 0, 0, 1, 9),
        (2, 0, 0, 0, 2, 0, None, None, 0),
        (3, 0, 0, 0, 3, 7, 0, None, 9),
        (4, 0, 4096, 0, 0, 0, 1, None, 0),
        (5, 0, 0, 0, 0, 0, None, None, 9),
        (6, 0, 4096, 0, 0, 0, 0, None, 0),
    ]
    [module] = recording.rows("Module")
    assert "python" in Path(module.path).name


def test_a_prefetch_that_the_driver_has_yet_to_report_is_not_lost_at_exit(with_memory):
    code = "page(1, 4096, flags=1, send=lambda it: gpu.cupti.double_record_at_flush(it, ctypes.c_size_t(len(it))))"
    assert [(row.bytes, row.cause) for row in with_memory(code, "--unified").rows("Paging")] == [(4096, 1)]


@pytest.mark.parametrize(("option", "kinds"), [("--unified", 0x1FE), ("--unified=transfers", 0x1E6), ("--memory", 0)])
def test_the_counters_that_are_asked_for(with_memory, option, kinds):
    assert int(with_memory("print(gpu.cupti.double_unified_counters())", option).done.stdout) == kinds


def test_a_system_without_unified_counters_is_said_so(with_memory):
    recording = with_memory("gpu.launch()", "--unified", DOUBLE_HAS_NO_UNIFIED_MEMORY=1)
    assert "unified memory is not being recorded" in recording.done.stderr
    assert recording.counts("kernels", status=1) == (1,)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], []),
        (["--unified"], [(MANAGED, 1000)]),
        (["--unified", "--page-align"], [(MANAGED, 4096)]),
        (["--memory", "--paused"], [(MANAGED, 1000), (DEVICE, 8192)]),
    ],
)
def test_which_allocations_are_recorded(with_memory, options, expected):
    recording = with_memory("allocate(0x7000, 1000); time.sleep(0.1); allocate(0x9000, 8192, memory=3)", *options)
    assert [(row.memory, row.bytes) for row in recording.rows("Allocation")] == expected


def test_pools_graph_memory_and_the_end_of_a_context(with_memory):
    code = """
for address in 0x100, 0x200:
    allocate(address, 10, memory=3, pool=0x100, pool_size=64)
allocate(0, 32, memory=3); allocate(0, 96, memory=3); allocate(0, 128, memory=3, operation=2)
allocate(0x300, 20, memory=3, context=2**32 - 1)  # a mapping, which holds no memory of its own
gpu.cupti.double_context(2, 1)
"""
    rows = sorted(with_memory(code, "--memory").rows("Allocation"), key=lambda row: row.start)
    assert [(row.change, row.bytes, row.pool, row.name) for row in rows] == [
        (POOL_RESIZED, 64, 0x100, ""),
        *2 * [(ALLOCATED, 10, 0x100, "")],
        *[(change, size, 0, "graph memory") for size in (32, 128) for change in (ALLOCATED, FREED)],
        (CONTEXT_ENDED, 0, 0, ""),
    ]
    assert rows[-1].context == rows[1].context == 1


def test_every_caller_lies_in_a_described_module(with_memory):
    code = """
def deep(level):
    return list(map(deep, [level - 1])) if level else allocate(0x7000, 1)
deep(20)
"""
    recording = with_memory(code, "--memory", "--stacks")
    callers, modules = recording.rows("Caller"), recording.rows("Module")
    assert [caller.depth for caller in callers] == list(range(len(callers)))
    assert len(callers) > 40
    assert {caller.correlation for caller in callers} == {recording.rows("Allocation")[0].correlation}
    paths = [next(it.path for it in modules if it.start <= caller.address < it.end) for caller in callers]
    assert not any("libcu" in Path(path).name for path in paths)
    assert any("libc.so" in module.path and len(module.build_id) == 40 for module in modules)


@pytest.mark.parametrize("ending", ["", "time.sleep(0.6); os._exit(0)"])
def test_the_file_keeps_the_names_of_its_callers(run, with_memory, ending):
    recording = with_memory(f"allocate(0x7000, 1); {ending}", "--memory", "--stacks")
    assert any(row.function.startswith("Py_") for row in recording.rows("CodeLocation"))
    assert (len(list(run.iterdir())), recording.check()["damaged"]) == (1, 0)


@pytest.mark.parametrize(("last", "lacks"), [("100ms", True), ("1m", False)])
def test_a_snapshot_knows_whether_it_lacks_allocations(run, tmp_path, with_memory, last, lacks):
    with_memory("allocate(0x7000, 1); time.sleep(1); allocate(0x9000, 1)", "--memory")
    cuflow("ctl", run, "snapshot", "--last", last, "-o", tmp_path / "last.cuflow.zst")
    assert {row["lacks_beginning"] for row in report("memory", tmp_path / "last.cuflow.zst")} == {lacks}
    assert {(row["lacks_beginning"], row["exited"]) for row in report("memory", run)} == {(False, True)}


def test_arrays_are_named_from_python(run):
    code = """
import cuflow, types
def array(**interface):
    return types.SimpleNamespace(__cuda_array_interface__={"data": (4096, False), "typestr": "<f4"} | interface)
cuflow.name(array(shape=(2, 8)), "dense")
cuflow.name(array(shape=(4,), strides=(-8,)), "reversed")
cuflow.name(array(shape=(0, 8), strides=(32, 4)), "empty")
tensor = types.SimpleNamespace(data_ptr=lambda: 64, element_size=lambda: 2, shape=(3, 2), stride=lambda: (1, 3))
cuflow.name(tensor, "tensor")
cuflow.name(8192, "whole")
"""
    rows = record(run, sys.executable, "-c", code, PYTHONPATH=ROOT / "python").rows("Allocation")
    named = [(row.name, row.address, row.bytes) for row in rows if row.change == NAMED]
    assert named == [("dense", 4096, 64), ("reversed", 4072, 28), ("tensor", 64, 12), ("whole", 8192, 0)]


def test_a_flushed_launch_waits_for_its_kernel(with_doubles):
    code = """
        gpu = Gpu()
        gpu.call("cudaLaunchKernel", 0, 7)
        gpu.kernel(7, is_unfinished=True)
        now = ctypes.c_uint64(time.monotonic_ns())
        threading.Timer(0.1, gpu.cupti.double_finish, [now, now]).start()
        gpu.call("cudaLaunchKernel", 1, 7)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    recording = with_doubles(code, options=["--flush", "kernel"], status=-signal.SIGKILL)
    assert recording.counts("kernels", "unlinked", "untimed") == (1, 0, 0)


def test_counters_that_a_gpu_lacks_get_one_note(with_doubles):
    code = "Gpu().replay(); time.sleep(1.2); os.fork() or os._exit(0)"
    recording = with_doubles(code, libraries=["driver-13", "cupti-13", "nvml"], options=["--gpu-counters"])
    assert {(row.name, row.value, row.unit, row.device) for row in recording.rows("Counter")} == {
        ("Utilisation", 97, "%", 0),
        ("Memory busy", 40, "%", 0),
        ("Power", 250, "W", 0),
        ("SM clock", 1000, "MHz", 0),
        ("Memory clock", 2000, "MHz", 0),
        ("PCIe sent", 1, "MiB/s", 0),
        ("PCIe received", 2, "MiB/s", 0),
        ("Throttled by the power cap", 1, "", 0),
        ("Throttled by heat", 0, "", 0),
        ("Throttled by the hardware", 0, "", 0),
    }
    assert notes(recording).count("does not offer") == 1
    assert "Temperature, NVLink sent, NVLink received" in notes(recording)


def gauges(with_doubles, **variables):
    libraries = ["driver-13", "cupti-13", "nvml"]
    return with_doubles("Gpu().replay(); time.sleep(1.2)", libraries, options=["--gpu-counters"], **variables)


def test_counters_come_from_the_functions_that_cuda_14_keeps(with_doubles):
    found = {(row.name, row.value) for row in gauges(with_doubles, DOUBLE_NVML_14=1).rows("Counter")}
    assert found >= {("Temperature", 61), ("Throttled by heat", 1), ("Throttled by the power cap", 0)}


def test_a_mig_instance_does_not_get_the_counters_of_its_card(with_doubles):
    recording = gauges(with_doubles, DOUBLE_MIG=1)
    assert (recording.rows("Counter"), "it is a MIG instance" in notes(recording)) == ([], True)


@pytest.mark.parametrize("options", ["--stacks", "--memory --page-align", "--flush kernel --api none"])
def test_options_that_would_do_nothing_are_refused(run, options):
    cuflow("record", "-o", run, *options.split(), "--", "true", status=2)
