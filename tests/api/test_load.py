"""`cuflow.load`."""

import shutil
import subprocess
import sys
import tempfile

import cuflow
import pytest
import synthetic
from support import CUFLOW, ROOT, check

FIXTURE = ROOT / "tests/fixtures/train.cuflow"
pytestmark = pytest.mark.filterwarnings("error::cuflow.IncompleteTraceWarning")


@pytest.fixture(autouse=True)
def scratch_is_left_empty(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch=1"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("PATH", str(CUFLOW.parent))
    yield
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("options", [[], ["--range", "step 10"]])
def test_tables_hold_what_check_counts(options):
    tables, counts = cuflow.load(FIXTURE, options=options), check(FIXTURE, *options)
    kernels = tables["kernels"].to_pandas()
    assert (len(kernels), len(tables["calls"]), len(tables["flows"])) == (counts["kernels"], counts["api_calls"], 0)
    assert kernels.start_ns.dtype == "int64" and kernels.start_ns.is_monotonic_increasing
    assert {"forward", "backward"} <= set(kernels.phase)
    assert tables["processes"]["whole"].to_pylist() == [True]


def test_a_trace_that_is_not_whole_loads_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, lossy = synthetic.Process(1, "007", 0), synthetic.Process(2, "7")
    whole.kernel(10, 20)
    lossy.kernel(30, 40)
    lossy.note(synthetic.DROPPED, "no room\x1b", count=5)
    synthetic.write(tmp_path / "-lossy", lossy)
    with pytest.warns(cuflow.IncompleteTraceWarning, match=r"not whole \('dropped: no room\\x1b'\)") as caught:
        tables = cuflow.load(iter([synthetic.write(tmp_path / "whole", whole), "-lossy"]))
    assert caught[0].filename == __file__
    columns = tables["kernels"].select(["host", "rank", "start_ns"]).to_pydict()
    assert columns == {"host": ["007", "7"], "rank": [0, -1], "start_ns": [10, 30]}


def test_the_command_is_found_where_pip_install_target_puts_it(tmp_path):
    shutil.copytree(ROOT / "python/cuflow", tmp_path / "cuflow")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cuflow").symlink_to(CUFLOW)
    code = "import cuflow, sys; print(len(cuflow.load(sys.argv[1])['kernels']))"
    printed = subprocess.check_output([sys.executable, "-c", code, FIXTURE], env={"PYTHONPATH": tmp_path, "PATH": ""})
    assert int(printed) == check(FIXTURE)["kernels"]


def test_a_failure_names_its_cause(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="missing.cuflow: No such file"):
        cuflow.load(str(tmp_path / "missing.cuflow"))
    with pytest.raises(TypeError, match="list of words"):
        cuflow.load(FIXTURE, options="--rank 0")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="nor on PATH"):
        cuflow.load(FIXTURE)
