"""Metrics against doubles of the device and the range profiler: what is measured, what is refused, and what is said."""

import subprocess
from pathlib import Path

import nvidia
import pytest
from support import cuflow, made_once, report

PROGRAM = """
from device import *
x = allocate()
cupti = ctypes.CDLL('libcupti.so.13')
if 'HAS_RIVAL' in os.environ:
    import socket
    rival = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    rival.bind('\\0cuflow-counters-' + os.getpid().to_bytes(16, 'little').hex())
launch('add', x, 2)
if 'RESETS' in os.environ:
    cupti.double_context(2, 1)
launch('add', x)
print(x[0], cupti.double_is_profiling() & 1)
"""


@pytest.fixture(scope="module")
def profilers(doubles, tmp_path_factory):
    made_once(tmp_path_factory, "profilers", lambda _: build_profilers(doubles))


def build_profilers(doubles):
    """CUPTI 13.0, and 12.4 under the same file name."""
    packages = [nvidia.CUPTI["13.0"], *nvidia.CUDA_HEADERS]
    includes = [f"-I{nvidia.package(package) / 'include'}" for package in packages]
    sources = [Path(__file__).parents[1] / name for name in ("double_cupti.cpp", "double_profiler.cpp")]
    for folder, version in ("profiler", 130001), ("old-profiler", 22):
        (doubles / folder).mkdir()
        library = doubles / folder / "libcupti.so.13"
        flags = ["-std=c++17", "-w", "-shared", "-fPIC", "-Wl,-soname,libcupti.so.13", f"-DVERSION={version}"]
        subprocess.run(["g++", *flags, *includes, *sources, "-o", library], check=True)
        for name in "host", "target":
            (doubles / folder / f"libnvperf_{name}.so").symlink_to(library)


@pytest.fixture
def measure(with_doubles, profilers):
    def measured(*options, cupti="profiler", **variables):
        run = with_doubles(PROGRAM, libraries=("device", "checkpoint", cupti), options=options, **variables)
        assert run.done.stdout == "3 0\n"
        assert run.names("kernel")["add"] >= 3 and run.counts("dropped") == (0,)
        return run

    return measured


def test_a_preset_gives_what_the_gpu_has_and_unknown_names_are_pointed_out(measure):
    names = "dram__byte_read.sum,smsp__inst_executed.all,smsp__inst_executed"
    run = measure("--metrics", "memory", "--metrics", names, "--kernel-count", 2)
    assert [(row["metric"], row["value"], row["launches"]) for row in report("metrics", run.folder)] == [
        (name, len(name), 2) for name in ("gpu__time_duration.sum", "dram__bytes_read.sum", "smsp__inst_executed.sum")
    ]
    assert "no metric dram__byte_read.sum. Did you mean dram__bytes_read.sum?" in run.done.stderr
    assert "no metric smsp__inst_executed.all. Did you mean smsp__inst_executed.sum?" in run.done.stderr
    kernels = [kernel for kernel in run.slices("kernel") if kernel["name"] == "add"]
    assert ["dram__bytes_read.sum" in kernel["args"] for kernel in kernels] == [True, True, False]
    assert [row["count"] for row in report("kernels", run.folder)] == [1]


@pytest.mark.parametrize(
    "option, failure, cure",
    [
        ("--metrics=cache", "cuptiProfilerGetCounterAvailability=35", "NVreg_RestrictProfilingToAdminUsers=0"),
        ("--metrics=cache", "cuptiRangeProfilerStart=26", "dcgmi profile --pause"),
        ("--metrics=cache", "cuptiRangeProfilerStop=8", "no memory for the counters"),
        ("--metrics=cache", "cuptiCheckpointSave=8", "too little memory for a checkpoint"),
        ("--metrics=no__such.sum", "", "none of the metrics"),
        ("--pc-sampling", "cuptiPCSamplingEnable=35", "--cap-add SYS_ADMIN"),
        ("--pc-sampling", "cuptiProfilerGetCounterAvailability=26 cuptiPCSamplingEnable=35", "dcgmi profile --pause"),
        ("--sass-metrics", "cuptiProfilerInitialize=43", "offers no such counters"),
    ],
)
def test_a_failure_is_said_once_with_its_cure_and_the_program_runs_on(measure, option, failure, cure):
    run = measure(option, "--kernel-count", 2, DOUBLE_FAILS=failure)
    assert run.done.stderr.count(cure) == 1
    shown = cuflow("report", run.folder, "--section", "metrics" if "=" in option else "stalls").stdout
    assert "skipped 2 launches, first of add" in shown and cure in shown
    assert cure in cuflow("report", run.folder).stdout


@pytest.mark.parametrize("option", ["--pc-sampling", "--metrics=cache"])
def test_without_permission_only_the_first_launch_is_disturbed(measure, option):
    failures = "cuptiPCSamplingEnable=35 cuptiProfilerGetCounterAvailability=35"
    run = measure(option, "--kernel-count", 3, DOUBLE_FAILS=failures)
    assert [row["count"] for row in report("kernels", run.folder)] == [2]


@pytest.mark.parametrize("option", ["--pc-sampling", "--metrics=cache"])
def test_recorded_processes_keep_each_other_from_the_counters(measure, option):
    run = measure(option, HAS_RIVAL=1)
    assert run.done.stderr.count("another recorded process has the GPU's counters") == 1


def test_a_restore_that_misses_memory_ends_the_measuring(with_doubles, profilers):
    libraries, options = ("device", "checkpoint", "profiler"), ["--metrics=cache", "--sass-metrics"]
    run = with_doubles(PROGRAM, libraries=libraries, options=options, DOUBLE_RESTORES_NOTHING=1)
    # The one run that follows any restore.
    assert (run.done.stdout, report("metrics", run.folder)) == ("4 0\n", [])
    assert (
        "memory may now be wrong" in run.done.stderr
        and "memory may now be wrong" in cuflow("report", run.folder).stdout
    )


def test_instructions_are_counted_until_their_context_ends(measure):
    run = measure("--sass-metrics", "--kernel-count", 3, RESETS=1)
    [row] = report("instructions", run.folder)
    executed, threads, divergent = (
        len(f"smsp__sass_{name}")
        for name in ("inst_executed", "thread_inst_executed", "branch_targets_threads_divergent")
    )
    assert (row["offset"], row["executed"], row["divergent_branches"]) == (16, 2 * executed, 2 * divergent)
    assert row["active_threads"] == threads / executed
    assert run.done.stderr.count("only one context") == 1


def test_an_old_cupti_is_named(measure):
    run = measure("--metrics", "cache", "--pc-sampling", "--sass-metrics", cupti="old-profiler")
    assert run.done.stderr.count("needs CUPTI 12.8 or later") == 2
    assert "--metrics skipped add: it needs CUPTI 13" in run.done.stderr
