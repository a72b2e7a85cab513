"""`record --pytorch`. Set CUFLOW_TEST_TORCH to a python that has PyTorch, if this one lacks it. No GPU is involved."""

import importlib.util
import os
import subprocess
import sys
import venv
from collections import Counter
from pathlib import Path

import pytest
from recorded import environment, record
from support import CUFLOW, ROOT, cuflow, made_once, report

TORCH = os.environ.get("CUFLOW_TEST_TORCH") or (importlib.util.find_spec("torch") and sys.executable)
needs_torch = pytest.mark.skipif(not TORCH, reason="set CUFLOW_TEST_TORCH to a python that has PyTorch")
PROGRAM = Path(__file__).with_name("torch_marked.py")

# Only as much of PyTorch as modules need. The other hooks must say that they found nothing, and do no harm.
SMALL_TORCH = {
    "__init__.py": "from . import compiler, nn\n__version__ = '0.1'",
    "compiler.py": "def is_dynamo_compiling(): return False",
    "nn.py": """
class Module:
    def __init__(self, **modules): self._modules = modules
    def __call__(self): [module() for module in self._modules.values()]
""",
}
SMALL_MODEL = """
import sys
assert "torch" not in sys.modules and "ctypes" not in sys.modules
import torch
assert type(torch.__loader__).__name__ == type(torch.__spec__.loader).__name__ == "SourceFileLoader"
M = torch.nn.Module
M(module=M(a=M(b=M(c=M()))))()
"""


def python(tmp_path, code, *options, **variables):
    return record(tmp_path / "run", sys.executable, "-c", code, options=options or ["--pytorch"], **variables)


def entered(recording):
    rows = report("phases", recording.folder)
    return Counter({row["path"]: row["entered"] for row in rows if row["name"] != "garbage collection"})


@pytest.fixture
def small_torch(tmp_path):
    (tmp_path / "site/torch").mkdir(parents=True)
    for name, source in SMALL_TORCH.items():
        (tmp_path / "site/torch" / name).write_text(source)
    return tmp_path / "site"


@pytest.mark.parametrize("depth, deepest", [(1, "forward"), (2, "a"), (3, "b"), (9, "c")])
def test_modules_are_marked_to_a_depth_that_wrappers_do_not_use_up(tmp_path, small_torch, depth, deepest):
    recording = python(tmp_path, SMALL_MODEL, "--pytorch", f"--pytorch-depth={depth}", PYTHONPATH=small_torch)
    names = ["forward", "module", "a", "b", "c"]
    path = " / ".join(f"{name} (Module)" for name in names[: names.index(deepest) + 1])
    assert max(entered(recording), key=len) == path
    assert "--pytorch cannot mark optimisers in PyTorch 0.1" in recording.done.stderr


def test_children_are_reached_and_the_users_sitecustomize_runs_once_in_each(tmp_path, small_torch):
    (small_torch / "sitecustomize.py").write_text("import os\nos.write(1, b'theirs\\n')\nmine = 1")
    code = f"""
import sitecustomize, subprocess, sys
assert sitecustomize.mine == 1 and not any("cuflow-pytorch" in path for path in sys.path)
subprocess.run([sys.executable, "-c", {SMALL_MODEL!r}], check=True)
"""
    recording = python(tmp_path, code, PYTHONPATH=small_torch)
    assert (recording.done.stdout, len(recording.files)) == ("theirs\n" * 2, 1)
    assert entered(recording)["forward (Module)"] == 1


def test_a_sitecustomize_that_imports_torch_or_fails_behaves_as_before(tmp_path, small_torch):
    (small_torch / "sitecustomize.py").write_text("import torch\nimport missing_module")
    recording = python(tmp_path, "import torch; torch.nn.Module()()", PYTHONPATH=small_torch)
    assert "Error in sitecustomize" in recording.done.stderr and "missing_module" in recording.done.stderr
    assert entered(recording) == {"forward (Module)": 1}


@pytest.mark.parametrize("launch", ["$PYTHON", "LD_PRELOAD= $PYTHON", "PYTHONPATH=$SITES $PYTHON"])
def test_a_sitecustomize_may_import_the_next_one(tmp_path, small_torch, launch):
    (small_torch / "sitecustomize.py").write_text("print('inner')")
    (outer := tmp_path / "outer").mkdir()
    (outer / "sitecustomize.py").write_text(
        "import os, sys\nsys.path.remove(os.path.dirname(__file__))\nme = sys.modules.pop(__name__)\n"
        "import sitecustomize\nsys.modules[__name__] = me\nprint('outer')"
    )
    sites = f"{outer}:{small_torch}"
    variables = {"PYTHONPATH": sites, "SITES": sites, "PYTHON": sys.executable, "CODE": SMALL_MODEL}
    recording = record(tmp_path / "run", "sh", "-c", f'{launch} -c "$CODE"', options=["--pytorch"], **variables)
    assert (recording.done.stdout, entered(recording)["forward (Module)"]) == ("inner\nouter\n", 1)


def test_a_python_without_torch_notices_nothing(tmp_path):
    code = "import sys; print(sys.path, sorted(name for name in sys.modules if 'cuflow' not in name))"
    plain = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    done = python(tmp_path, code).done
    assert done.stdout.replace("'__future__', ", "") == plain.stdout.replace("'__future__', ", "")
    assert "Error" not in done.stderr


LAUNCHES = {
    "path replaced": "PYTHONPATH=$SITE $PYTHON",
    "path put first": "PYTHONPATH=$SITE:$PYTHONPATH $PYTHON",
    "preload replaced": "LD_PRELOAD= PYTHONPATH=$PYTHONPATH:$SITE $PYTHON",
    "isolated": "$VENV -I",
    "environment ignored": "$VENV -E",
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_marks_survive_a_script_that_changes_how_python_starts(tmp_path, small_torch, launch):
    (small_torch / "sitecustomize.py").write_text("import os\nos.write(1, b'theirs\\n')\nmine = 1")
    venv.create(tmp_path / "venv")
    [packages] = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "site.pth").write_text(str(small_torch))
    code = (
        f"{SMALL_MODEL}\nimport sitecustomize\nassert sitecustomize.mine == 1 and 'cuflow-pytorch' not in str(sys.path)"
    )
    variables = {"SITE": small_torch, "PYTHON": sys.executable, "VENV": tmp_path / "venv/bin/python", "CODE": code}
    script = f'{LAUNCHES[launch]} -c "$CODE"'
    recording = record(tmp_path / "run", "sh", "-c", script, options=["--pytorch"], **variables)
    assert (recording.done.stdout, entered(recording)["forward (Module)"]) == ("theirs\n", 1)
    assert "nothing" not in recording.done.stderr


def test_children_that_are_forked_or_given_another_path_are_marked(tmp_path, small_torch):
    code = f"""
import os, subprocess, sys, torch
subprocess.run([sys.executable, "-c", {SMALL_MODEL!r}], env=os.environ | {{"PYTHONPATH": "{small_torch}"}}, check=True)
if os.fork() == 0:
    torch.nn.Module()()
else:
    os.wait()
"""
    recording = python(tmp_path, code, PYTHONPATH=small_torch)
    assert (len(recording.files), recording.check()["omissions"]) == (2, [])


@pytest.mark.parametrize("launch", ["PYTHONPATH=$PACKAGE LD_PRELOAD= $PYTHON", "PYTHONPATH=$PACKAGE $PYTHON -S"])
def test_a_python_that_cannot_be_reached_says_so_whatever_else_it_marks(tmp_path, launch):
    code = "import cuflow\nwith cuflow.phase('its own'): pass"
    variables = {"PACKAGE": Path(__file__).parents[2] / "python", "PYTHON": sys.executable, "CODE": code}
    script = f'{launch} -c "$CODE"'
    wrapped = record(tmp_path / "wrapped", "sh", "-c", script, options=["--pytorch"], **variables)
    assert "--pytorch marked nothing. " in wrapped.done.stderr

    script = f'eval "$({CUFLOW} env -o {tmp_path}/run --pytorch)"; {script}'
    done = subprocess.run(["sh", "-c", script], env=environment(**variables), capture_output=True, text=True)
    assert "--pytorch marks nothing in this process" in done.stderr
    assert "--pytorch marked nothing in this process" in cuflow("check", tmp_path / "run").stdout


def test_other_programs_run_as_before_even_under_a_sanitizer(tmp_path):
    source = 'int puts(const char *); int main(void) { return puts("ran") < 0; }'
    build = ["gcc", "-fsanitize=address", "-xc", "-", "-o", tmp_path / "app"]
    if subprocess.run(build, input=source, text=True).returncode != 0:
        pytest.skip("this gcc has no AddressSanitizer")
    done = record(tmp_path / "run", tmp_path / "app", options=["--pytorch"]).done
    assert done.stdout == "ran\n" and all(line.startswith("cuflow: ") for line in done.stderr.splitlines())


def test_env_keeps_the_lists_of_the_shell_that_runs_its_lines(tmp_path):
    lines = cuflow("env", "-o", tmp_path, "--pytorch", env=environment(PYTHONPATH="", LD_PRELOAD="")).stdout
    script = f'LD_PRELOAD=libm.so.6 PYTHONPATH=/theirs\n{lines}echo "${{LD_PRELOAD#*:}} ${{PYTHONPATH#*:}}"'
    assert subprocess.run(["sh", "-uc", script], capture_output=True, text=True).stdout == "libm.so.6 /theirs\n"
    again, empty = f"{lines}{CUFLOW} env -o {tmp_path}", environment(PYTHONPATH="", LD_PRELOAD="")
    later = subprocess.run(["sh", "-c", again], env=empty, capture_output=True, text=True).stdout
    assert all(f"export {name}=''" in later for name in ["LD_PRELOAD", "PYTHONPATH", "CUFLOW_PYTORCH"])


def test_env_adds_to_the_path_and_takes_back_what_it_added(tmp_path):
    def path_after(before, *options):
        done = cuflow("env", "-o", tmp_path, "--format", "plain", *options, env=environment(PYTHONPATH=before))
        return dict(line.split("=", 1) for line in done.stdout.splitlines()).get("PYTHONPATH")

    ours, theirs = path_after("/theirs", "--pytorch").split(":")
    assert (Path(ours, "sitecustomize.py").exists(), theirs) == (True, "/theirs")
    assert path_after(f"{ours}:/theirs", "--pytorch=ops") == f"{ours}:/theirs"
    assert (path_after(f"{ours}:/theirs"), path_after("/theirs"), path_after("", "--pytorch")) == (theirs, None, ours)
    assert "--pytorch" in cuflow("env", "--pytorch-depth", "2", status=2).stderr


def run(tmp_path, case, option="--pytorch"):
    recording = record(tmp_path / "run", TORCH, PROGRAM, case, "cpu", options=[option], timeout=600)
    assert "cannot mark" not in recording.done.stderr
    return recording


@needs_torch
def test_training_is_marked_and_loader_workers_write_no_files(tmp_path):
    recording = run(tmp_path, "train")
    parts = ["", *(f" / inner (Sequential){leaf}" for leaf in ("", " / 0 (Linear)", " / 1 (Tanh)"))]
    inside = [f"blocks.{at} (Block){inner}" for at in (0, 1) for inner in parts]
    each_step = ["forward (Model)", *(f"forward (Model) / {path}" for path in [*inside, "head (Linear)"])]
    expected = dict.fromkeys([*each_step, "backward", "optimizer (SGD)"], 12)
    assert entered(recording) == expected | {"DataLoader start": 2, "DataLoader wait": 14}
    assert (len(recording.files), recording.names("nvtx")["garbage collection"] > 0) == (1, True)


@needs_torch
def test_two_optimisers_share_a_step_and_validation_is_in_none(tmp_path):
    recording = run(tmp_path, "adversarial")
    assert entered(recording)["optimizer (SGD)"] == entered(recording)["optimizer (SGD 2)"] == 12
    steps = report("steps", recording.folder)
    assert (len(steps), [row["step"] for row in steps if row["gap_ns"]]) == (12, [6])


@needs_torch
@pytest.mark.parametrize("option", ["--pytorch", "--pytorch=ops"])
def test_models_pickle_copy_and_export_and_errors_leave_no_range_open(tmp_path, option):
    recording = run(tmp_path, "survives", option)
    assert entered(recording)["forward (Identity)"] == entered(recording)["forward (Softplus)"] == 1
    assert not any(event["args"].get("unfinished") for event in recording.slices("nvtx"))
    assert "profiler" not in recording.done.stderr.lower()


@needs_torch
@pytest.mark.parametrize("option", ["--pytorch", "--pytorch=ops"])
def test_torch_compile_makes_the_same_graphs(tmp_path, tmp_path_factory, option):
    def run_plain(folder):
        (folder / "out").write_bytes(subprocess.check_output([TORCH, PROGRAM, "compiled", "cpu"], env=environment()))

    recording = run(tmp_path, "compiled", option)
    assert recording.done.stdout == (made_once(tmp_path_factory, "plain-graphs", run_plain) / "out").read_text()
    assert recording.names("nvtx")["compile"] >= 8
    assert "Exception in RecordFunction" not in recording.done.stderr


@needs_torch
def test_operators_have_shapes_until_the_program_starts_its_own_profiler(tmp_path):
    recording = run(tmp_path, "profiled", "--pytorch=ops")
    if "built without CUDA" in recording.done.stderr:
        pytest.skip("this PyTorch has no NVTX")
    linear = [event["name"] for event in recording.slices("nvtx") if event["name"].startswith("aten::linear")]
    assert (len(linear), "sizes = [[4, 8], [1, 8], [1]]" in linear[2]) == (3, True)
    assert (recording.done.stdout, "marks no more operators" in recording.done.stderr) == ("3\n", True)
    assert entered(recording)["forward (Model)"] == 3


LINES = """
import cuflow, torch
from _cuflow_pytorch import lines
def operator(name):
    with cuflow.phase(f"aten::{name}, op_id = 1"): return 0
class Inner(torch.nn.Module):
    def forward(self, fails):
        return operator("inner") / (not fails)
class Outer(torch.nn.Module):
    @torch.no_grad()
    def forward(self, fails=False):
        operator("first")
        with cuflow.phase("mine"): return Inner()(fails), operator("after")
lines.start()
Outer()(), operator("outside"), torch.jit.trace(torch.nn.Identity(), torch.ones(1))(torch.ones(1))
try: Outer()(True)
except ZeroDivisionError: operator("caught")
lines.stop()
Outer()()
"""


@needs_torch
def test_an_operator_has_the_line_of_the_innermost_forward(tmp_path):
    """The ranges are made by hand, since a PyTorch for the CPU has none."""
    if subprocess.run([TORCH, "-c", "import sys; sys.monitoring"], capture_output=True).returncode:
        pytest.skip("lines need Python 3.12")
    (script := tmp_path / "lines.py").write_text(LINES)
    recording = record(tmp_path / "run", TORCH, script, options=["--pytorch"], PYTHONPATH=ROOT / "python")
    names = [it["name"] for it in sorted(recording.slices("nvtx"), key=lambda it: it["ts"])]
    found = [it[6:].replace(", op_id = 1", "").replace(", source = lines.py", "") for it in names if "aten::" in it]
    assert " ".join(found) == "first:12 inner:8 after:13 outside first:12 inner:8 caught first inner after"
    assert names.count("mine") == 3


BLOCKS = """
import torch
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 32, bias=False), torch.nn.Linear(32, 16, bias=False)
    def forward(self, x):
        return x + self.down(self.up(x).tanh())
torch.manual_seed(0)
model = torch.compile(torch.nn.Sequential(Block(), Block()))
for _ in range(3):
    model(torch.ones(8, 16)).sum().backward()
print(sum(weight.grad.sum().item() for weight in model.parameters()))
"""


@needs_torch
def test_compiled_kernels_have_their_module_operator_and_line_even_from_a_cache(tmp_path):
    (script := tmp_path / "blocks.py").write_text(BLOCKS)
    # Inductor would compile a probe for each set of vector instructions.
    variables = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCHINDUCTOR_VEC_ISA_OK": 0}
    plain = subprocess.run([TORCH, script], env=environment(**variables), capture_output=True, text=True)
    recording = record(tmp_path / "run", TORCH, script, options=["--pytorch"], timeout=300, **variables)
    assert (recording.done.stdout, "cannot mark" in recording.done.stderr) == (plain.stdout, False)
    phases = entered(recording)
    assert [phases[path] for path in phases if path.endswith("1 (Block) / up (Linear)")] == [3]
    assert any(path.startswith("backward / ") and path.endswith("up (Linear) backward") for path in phases)
    assert not any("aten::" in path for path in phases)
    product = "aten::mm, op_id = 0, sizes = [[8, 16], [16, 32]], input_op_ids = [], strides = [[16, 1], [1, 16]], "
    assert f'{product}types = ["float", "float"], values = ["", ""], source = {script}:8' in {
        row.name for row in recording.rows("Range")
    }
