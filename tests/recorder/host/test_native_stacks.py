"""`record --host-stacks` on real programs in C++, Fortran and Rust."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest
from pyarrow.parquet import read_table
from recorded import record
from support import CUFLOW, ROOT, cuflow, report

SOURCE = Path(__file__).parents[1] / "stacks_client.cpp"
INCLUDE = f"-I{ROOT}/recorder/include"
OPTIMISED = ["-O2", "-g", "-fomit-frame-pointer"]
# Each program runs this first, however slowly the sampler starts.
AWAIT_SAMPLES = f"""until {CUFLOW} check "$CUFLOW_DIR" --format json | grep -q '"stacks": *[1-9]'; do sleep 0.1; done"""


@pytest.fixture
def build(tmp_path):
    def built(*flags, compiler="g++", sources=(SOURCE,)):
        command = [compiler, "-w", "-pthread", INCLUDE, *flags, *sources, "-ldl", "-o", tmp_path / "program"]
        subprocess.run(command, check=True, cwd=tmp_path)
        return tmp_path / "program"

    return built


def line_of(comment):
    return next(at for at, line in enumerate(SOURCE.read_text().split("\n"), 1) if line.endswith(f"// {comment}"))


def sampled(run, *program):
    recording = record(run, *program, options=["--host-stacks"], AWAIT_SAMPLES=AWAIT_SAMPLES)
    assert "warning" not in recording.done.stderr
    return recording


def stacks(run):
    cuflow("convert", run, "-o", run.with_name("tables.parquet"))
    return read_table(run.with_name("tables.parquet") / "stacks").to_pylist()


def functions(sample):
    return [title.rsplit(" (", 1)[0] for title in sample["stack"].split(";")]


def commonest(samples, function):
    """The stack that most samples under this function have, as one of them."""
    samples = [it for it in samples if function in functions(it)]
    assert len(samples) >= 10, function
    stack = Counter(it["stack"] for it in samples).most_common(1)[0][0]
    return next(it for it in samples if it["stack"] == stack)


@pytest.mark.parametrize("flags", [OPTIMISED, ["-O0", "-g", "-no-pie"]], ids=["optimised", "plain"])
def test_running_and_blocked_threads_have_their_lines_after_the_binary_is_gone(run, build, flags):
    program = build(*flags)
    sampled(run, program, "states")
    program.unlink()
    samples = stacks(run)
    expected = {
        "add_up": ("adds", None),
        "nap": ("sleeps", "asleep"),
        "take_lock": ("locks", "blocked on a lock"),
        "receive": ("reads", "blocked on a read"),
        "nap_under_an_array": ("sleeps under an array", "asleep"),
    }
    for function, (comment, blocked) in expected.items():
        sample = commonest(samples, function)
        found = sample["function"], sample["file"], sample["line"], sample["blocked"]
        assert found == (function, str(SOURCE), line_of(comment), blocked)
    assert f"compute (stacks_client.cpp:{line_of('inlines')});add_up" in commonest(samples, "add_up")["stack"]
    for function in "nap_under_an_array", "compute_under_an_array":
        names = functions(commonest(samples, function))
        assert names[names.index("main") :][:3] == ["main", "each_state", function]
    assert len({it["thread"] for it in samples}) == 3


def test_a_stripped_program_gets_one_place_for_each_function(run, build):
    program = build("-O2")
    symbols = subprocess.run(["nm", program], capture_output=True, text=True).stdout.splitlines()
    [start] = [int(line.split()[0], 16) for line in symbols if line.endswith(" compute")]
    subprocess.run(["strip", program], check=True)
    sampled(run, program, "states")
    running = Counter(it["name"] for it in stacks(run) if not it["blocked"])
    assert running.most_common(1)[0][0] == f"program+{start:#x}"


def test_a_thread_that_alternates_quickly_is_seen_in_both_states(run, build):
    sampled(run, build(*OPTIMISED), "alternate")
    seen = Counter((it["function"], it["blocked"]) for it in stacks(run))
    assert min(seen["nap", "asleep"], seen["add_up", None]) > 10


def test_the_program_notices_nothing(run, build):
    recording = sampled(run, build(*OPTIMISED), "harm")
    assert recording.done.stdout == "0\n"
    assert len({it["thread"] for it in stacks(run) if not it["blocked"]}) >= 3


def test_a_fork_is_sampled_and_an_exec_is_left_alone(run, build):
    sampled(run, build(*OPTIMISED), "fork")
    samples = stacks(run)
    [parent] = {it["process"] for it in samples if it["blocked"] == "blocked on a child process"}
    assert sum(it["function"] == "add_up" and it["process"] != parent for it in samples) > 10


def test_a_program_still_ends_with_its_last_thread(run, build):
    assert sampled(run, build(*OPTIMISED), "pthread_exit").counts("finished") == (True,)


BEGIN = """
#include <cuflow.h>
#include <stdlib.h>
void begin(void) { cuflow_phase_begin("main"), cuflow_phase_end(), system(getenv("AWAIT_SAMPLES")); }
"""
FORTRAN = """\
module mesh
contains
  subroutine relax(x)
    real, volatile :: x
    do i = 1, 100000; x = sqrt(x + i); end do
  end subroutine
end module
program solver
  use mesh
  interface; subroutine begin() bind(c); end subroutine; end interface
  call begin()
  x = 1; t = 0
  do while (t < 1); call relax(x); call cpu_time(t); end do
end program
"""
RUST = """\
extern "C" { fn begin(); }
mod mesh {
    #[inline(never)]
    pub fn relax() -> u64 {
        (0..100_000u64).map(std::hint::black_box).sum()
    }
}
fn main() {
    unsafe { begin() };
    let start = std::time::Instant::now();
    while start.elapsed().as_secs() < 1 { std::hint::black_box(mesh::relax()); }
}
"""


@pytest.mark.parametrize(
    "name, code, compile, function",
    [
        ("solver.f90", FORTRAN, ["gfortran", *OPTIMISED, "-fno-inline", "begin.o"], "mesh::relax"),
        ("solver.rs", RUST, ["rustc", "-O", "-g", "-Clink-arg=begin.o"], "solver::mesh::relax"),
    ],
    ids=["fortran", "rust"],
)
def test_other_languages_have_their_own_names_and_lines(run, tmp_path, name, code, compile, function):
    (tmp_path / "begin.c").write_text(BEGIN)
    (tmp_path / name).write_text(code)
    for command in ["gcc", "-c", "-fPIC", INCLUDE, "begin.c"], [*compile, name, "-o", "solver"]:
        subprocess.run(command, check=True, cwd=tmp_path)
    sampled(run, tmp_path / "solver")
    sample = commonest(stacks(run), function)
    assert (sample["function"], Path(sample["file"]).name, sample["line"]) == (function, name, 5)


@pytest.mark.parametrize("stacks_wanted", ["auto", "native"])
def test_blame_names_the_native_lines_under_python_when_asked(with_doubles, run, build, stacks_wanted):
    library = build(*OPTIMISED, "-shared", "-fPIC")
    code = f"""
        gpu, library = Gpu(), ctypes.CDLL({str(library)!r})
        def step():
            gpu.launch()
            library.compute(150)
            gpu.launch()
            library.nap(100_000)
        os.system(os.environ["AWAIT_SAMPLES"])
        for _ in range(10):
            step()
        gpu.launch()
    """
    with_doubles(code, options=[f"--host-stacks={stacks_wanted}"], AWAIT_SAMPLES=AWAIT_SAMPLES)
    # Each function's longest row.
    rows = {row["function"]: row for row in reversed(report("blame", run))}
    if stacks_wanted == "auto":
        assert "step" in rows and not {"add_up", "nap"} & set(rows)
        return
    assert (rows["add_up"]["line"], rows["add_up"]["blocked_ns"]) == (line_of("adds"), 0)
    assert (rows["nap"]["line"], rows["nap"]["blocked_ns"]) == (line_of("sleeps"), rows["nap"]["idle_ns"])
    [inside] = rows["nap"]["inside"]
    assert "usleep" in inside and inside.endswith(", asleep")
    names = functions(commonest(stacks(run), "add_up"))
    assert (names[:2], names[-2:]) == (["<module>", "step"], ["compute", "add_up"])
