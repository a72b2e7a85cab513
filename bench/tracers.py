"""What the side-by-side benchmarks share: building the floor, running Nsight Systems, and intervals."""

import argparse
import importlib.util
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from measure import add_cuflow_option

HERE = Path(__file__).resolve().parent


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    add_cuflow_option(options)
    options.add_argument("--nsys", default="nsys", help="default: the one on PATH")
    options.add_argument("--tracers", default="", help="only those whose names match this pattern")
    return options


def cupti_folder() -> Path:
    """Of the CUPTI that PyTorch loads, which every tracer but Nsight Systems is then given."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations or [] if nvidia else []
    return next(library for folder in folders for library in Path(folder).glob("*/lib/libcupti.so.*")).parent.parent


def cupti_library() -> Path:
    return next(cupti_folder().glob("lib/libcupti.so.*"))


def build_floor(folder: Path) -> Path:
    output, library = folder / "floor.so", cupti_library()
    linked = ["-Xlinker", library, "-Xlinker", f"-rpath={library.parent}", "--cudart=none"]
    flags = ["-O2", "-std=c++17", "-shared", "-Xcompiler=-fPIC", f"-I{cupti_folder()}/include"]
    subprocess.run(["nvcc", *flags, HERE / "floor.cpp", *map(str, linked), "-o", output], check=True)
    return output


def under_nsys(nsys: str, output: Path) -> list[str]:
    """Its cheapest settings that still record each kernel, call and range."""
    quiet = ["--sample=none", "--cpuctxsw=none", "--cuda-graph-trace=node", "--force-overwrite=true"]
    return [nsys, "profile", "--trace=cuda,nvtx", *quiet, "--output", str(output)]


def start_paused(cuflow: str, options: list[str], *script: str) -> subprocess.Popen[str]:
    """Starts a script that calls `wait_for_turn`. Its turn comes with a line on its input."""
    command = [cuflow, "record", "--paused", *options, "--", sys.executable, *script]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_until_ready(processes: Iterable[subprocess.Popen[str]]) -> None:
    for process in processes:
        assert process.stdout and process.stdout.readline(), f"{process.args!r} has ended"


def wait_for_turn(warm_up: Callable[[], object] = lambda: None) -> None:
    """And then starts recording."""
    sys.path.append(str(HERE.parent / "python"))
    import cuflow

    print(flush=True)
    input()
    warm_up()
    cuflow.start()


def checked(cuflow: Path, trace: Path) -> Any:
    return json.loads(subprocess.run([cuflow, "check", trace, "--format", "json"], capture_output=True).stdout)


def contents(cuflow: Path, trace: Path) -> str:
    summary = checked(cuflow, trace)
    keys = "kernels", "graph_runs", "api_calls", "unlinked", "dropped", "untimed"
    remarks = [
        line for line in summary["findings"] + summary["notes"] if "stayed attached" in line or "missing" in line
    ]
    return "; ".join([", ".join(f"{summary[key]} {key}" for key in keys), *remarks])


def with_interval(values: list[float], digits: int = 3) -> str:
    """The median, and its 95% interval by resampling."""
    resample = random.Random(1).choices
    medians = sorted(statistics.median(resample(values, k=len(values))) for _ in range(1000))
    return f"{statistics.median(values):.{digits}f} ({medians[25]:.{digits}f} to {medians[974]:.{digits}f})"
