"""cuflow.h and the Python package, with the real recorder. No GPU is involved."""

import importlib.util
import json
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from recorded import environment, record
from support import ROOT

HERE = Path(__file__).resolve().parent
PACKAGE = {"PYTHONPATH": ROOT / "python"}
STRICT = ["-O2", "-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wconversion", "-Werror"]
COMPILERS = {"c99": ["gcc", "-std=c99"], "c++98": ["g++", "-std=c++98"], "c++20": ["g++", "-std=c++20"]}
PYTHON = """
import cuflow, sys, threading

if sys.argv[1:]:
    for name, then in 2 * [("before", [cuflow.start] * 2), ("between", [cuflow.stop]), ("after", [])]:
        with cuflow.phase(name):
            pass
        [switch() for switch in then]
    sys.exit()

def work():
    for _ in range(100):
        with cuflow.phase("worker"):
            pass

threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
with cuflow.phase("outer"), cuflow.phase("inner"):
    pass
[thread.join() for thread in threads]
"""


@pytest.fixture(scope="module", params=[*COMPILERS, "python"])
def program(request, tmp_path_factory):
    """The same phases, in each language."""
    if request.param == "python":
        return [sys.executable, "-c", PYTHON]
    output = tmp_path_factory.mktemp("api") / "phases"
    sources = [HERE / "phases.c", HERE / "other_file.c", f"-I{ROOT}/python/cuflow/include"]
    subprocess.run([*COMPILERS[request.param], *STRICT, *sources, "-pthread", "-o", output], check=True)
    return [output]


def unrecorded(program, **variables):
    return subprocess.run(program, env=environment(**PACKAGE, **variables), capture_output=True, text=True, check=True)


def paths(recording):
    """Each range with those around it, in order of start."""
    found, stacks = [], {}
    for event in recording.slices("nvtx"):
        assert "unfinished" not in event["args"]
        around = [outer for outer in stacks.get(event["tid"], []) if outer["ts"] + outer["dur"] > event["ts"]]
        stacks[event["tid"]] = [*around, event]
        found.append("/".join(outer["name"] for outer in stacks[event["tid"]]))
    return found


def python_phases(tmp_path, code):
    """The code's own assertions must also hold when it is not recorded."""
    program = [sys.executable, "-c", "from cuflow import phase\n" + textwrap.dedent(code)]
    assert unrecorded(program).stderr == ""
    return paths(record(tmp_path / "run", *program, **PACKAGE))


def test_phases_are_recorded_from_every_thread(tmp_path, program):
    recording = record(tmp_path / "run", *program, **PACKAGE)
    assert Counter(paths(recording)) == {"worker": 400, "outer": 1, "outer/inner": 1}
    assert recording.counts("dropped", "finished") == (0, True)


@pytest.mark.parametrize(("options", "before"), [(["--paused"], []), ([], ["before"])])
def test_start_and_stop_choose_what_is_recorded(tmp_path, program, options, before):
    recording = record(tmp_path / "run", *program, "windows", options=options, **PACKAGE)
    assert paths(recording) == [*before, "between", "between"]
    assert recording.counts("dropped", "finished") == (0, True)
    assert unrecorded([*program, "windows"]).stderr == ""


def test_only_our_recorder_is_loaded_and_only_its_own_functions_are_called(tmp_path, program):
    other = tmp_path / "libcuflow/libToolsInjection64.so"
    other.parent.mkdir()
    subprocess.run(["gcc", "-shared", "-fPIC", HERE / "double.c", "-o", other], check=True)
    earlier = tmp_path / "libcuflow-0.0.1.so"
    earlier.symlink_to(other)
    for variables in {}, {"NVTX_INJECTION64_PATH": other, "CUDA_INJECTION64_PATH": other, "CUFLOW_DIR": tmp_path}:
        done = unrecorded(program, **variables)
        assert (done.stdout, done.stderr) == ("", "")
    done = unrecorded(program, NVTX_INJECTION64_PATH=other, CUDA_INJECTION64_PATH=earlier)
    assert Counter(done.stdout.split()) == {"loaded": 1, "worker": 400, "outer": 1, "inner": 1}


def test_a_recorder_that_is_not_there_is_named_once(tmp_path, program):
    (line,) = unrecorded(program, NVTX_INJECTION64_PATH=tmp_path / "libcuflow-gone.so").stderr.splitlines()
    assert f"does nothing: cannot load {tmp_path}/libcuflow-gone.so" in line


def test_a_static_program_runs_and_says_why_it_has_no_phases(tmp_path):
    sources = [HERE / "phases.c", HERE / "other_file.c", f"-I{ROOT}/recorder/include"]
    subprocess.run(["gcc", "-static", *sources, "-pthread", "-o", tmp_path / "static"], check=True)
    assert record(tmp_path / "run", tmp_path / "static").done.stderr.count("link dynamically") == 1


def test_a_program_with_no_phase_leaves_no_file_and_imports_little(tmp_path):
    assert record(tmp_path / "run", sys.executable, "-c", "import cuflow", **PACKAGE).files == []
    code = "import cuflow, sys; print({'ctypes', 'pyarrow', 'subprocess', 'torch'} & set(sys.modules))"
    assert unrecorded([sys.executable, "-S", "-c", code]).stdout == "set()\n"


def test_a_decorated_function_stays_itself(tmp_path):
    code = """
    import inspect, pickle

    @phase("factorial")
    def factorial(n, *, self=1):
        "Doc."
        return n * factorial(n - 1) if n else self

    class Model:
        @phase("größe \\udcff")
        def fail(self):
            raise KeyError(7)

    assert factorial(2) == 2 and pickle.loads(pickle.dumps(factorial)) is factorial
    assert (factorial.__doc__, str(inspect.signature(factorial))) == ("Doc.", "(n, *, self=1)")
    try:
        Model().fail()
    except KeyError:
        with phase("after"):
            pass
    """
    nested = ["factorial", "factorial/factorial", "factorial/factorial/factorial"]
    assert python_phases(tmp_path, code) == [*nested, "größe \\udcff", "after"]


def test_a_generator_is_in_its_phase_only_while_it_runs(tmp_path):
    code = """
    import inspect, weakref

    class Batch:
        pass

    @phase("data")
    def batches():
        try:
            assert (yield Batch()) == "sent"
            yield 2
        except KeyError:
            return "caught"
        finally:
            with phase("cleanup"):
                pass

    assert inspect.isgeneratorfunction(batches)
    first = batches()
    assert weakref.ref(next(first))() is None
    with phase("train"):
        pass
    assert first.send("sent") == 2
    try:
        first.throw(KeyError())
    except StopIteration as end:
        assert end.value == "caught"
    second = batches()
    next(second)
    second.close()
    """
    ending = ["data", "data/cleanup"]
    assert python_phases(tmp_path, code) == ["data", "train", "data", *ending, "data", *ending]


def test_coroutines_that_take_turns_keep_their_own_phases(tmp_path):
    code = """
    import asyncio, inspect

    async def serve(name, delay):
        await asyncio.sleep(delay)
        with phase(name):
            return name

    async def main():
        a, b, slow = (phase(name)(serve) for name in ["a", "b", "slow"])
        assert inspect.iscoroutinefunction(a)
        waiting = asyncio.ensure_future(slow("never", 100))
        assert await asyncio.gather(a("x", 0), b("y", 0)) == ["x", "y"]
        waiting.cancel()
        await asyncio.wait([waiting])
        assert waiting.cancelled()

    asyncio.run(main())
    """
    assert python_phases(tmp_path, code) == ["slow", "a", "b", "a", "a/x", "b", "b/y", "slow"]


def test_what_cannot_be_decorated_is_refused_whether_or_not_it_is_recorded(tmp_path):
    code = """
    async def stream():
        yield

    def refusal(function, argument):
        try:
            function(argument)
        except TypeError as error:
            return str(error)

    with phase("checked"):
        assert "needs a name" in refusal(phase, refusal)
        assert "async generator" in refusal(phase("x"), stream)
        for other in dict, staticmethod(refusal), property(refusal), phase("callable"):
            assert "above the `def`" in refusal(phase("x"), other)
    """
    assert python_phases(tmp_path, code) == ["checked"]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed; a CPU build will do")
def test_torch_compile_makes_the_graphs_that_it_would_without_phases(tmp_path):
    program = [sys.executable, HERE / "compiled.py"]
    recording = record(tmp_path / "run", *program, **PACKAGE, timeout=600)
    for done in recording.done, unrecorded(program):
        assert json.loads(done.stdout) == [[3], [2, 1], 10 * [[1]]]
    assert paths(recording) == 24 * ["outside"]
