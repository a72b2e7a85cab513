"""What each tracer costs an empty launch, an NVTX range, a program's start and its exit. Needs a GPU and nvcc.

Each run is a process. The tracers take turns in shuffled order, and "untraced" runs twice as a control.
"""

import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import tracers

COLUMNS = "launch, ns", "from 8 threads, ns", "NVTX pair, ns", "start, ms", "exit, ms"


def measure(command: list[str], variables: dict[str, str]) -> tuple[list[float], str]:
    """As in COLUMNS, and what it wrote to stderr."""
    spawned = time.monotonic_ns()
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    gone, [line] = time.monotonic_ns(), re.findall("measured (.*)", done.stdout)
    _, ready, one, eight, pair, ended = map(float, line.split())
    return [one, eight, pair, (ready - spawned) / 1e6, (gone - ended) / 1e6], done.stderr


def main() -> None:
    options = tracers.parser(__doc__)
    options.add_argument("--rounds", type=int, default=9)
    options.add_argument("--launches", type=int, default=40_000, help="of each kind; a multiple of 40")
    options.add_argument("--nsys-rounds", type=int, default=3, help="its exit takes seconds")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, expected = Path(scratch), 2 * args.launches + 1
        program, run = folder / "launches", folder / "run"
        subprocess.run(["nvcc", "-O2", "-arch=native", tracers.HERE / "launches.cu", "-o", program], check=True)
        cupti = {"CUFLOW_CUPTI": str(tracers.cupti_library())}
        modes: dict[str, tuple[list[str], dict[str, str]]] = {
            "untraced": ([], {}),
            "control": ([], {}),
            "floor": ([], {"CUDA_INJECTION64_PATH": str(tracers.build_floor(folder))}),
            "cuflow": ([str(args.cuflow), "record", f"-o{run}", "--"], cupti),
            "cuflow --host-stacks": ([str(args.cuflow), "record", "--host-stacks", f"-o{run}", "--"], cupti),
            "cuflow --light": ([str(args.cuflow), "record", "--light", f"-o{run}", "--"], {}),
            "cuflow --gpu-dumps": ([str(args.cuflow), "record", "--light", "--gpu-dumps", f"-o{run}", "--"], {}),
            "Nsight Systems": (tracers.under_nsys(args.nsys, folder / "nsys"), {}),
        }
        results = defaultdict(list)
        for turn in range(args.rounds):
            for name in random.sample(list(modes), len(modes)):
                if name == "Nsight Systems" and turn >= args.nsys_rounds or not re.search(args.tracers, name):
                    continue
                shutil.rmtree(run, ignore_errors=True)
                figures, said = measure([*modes[name][0], str(program), str(args.launches)], modes[name][1])
                results[name].append(figures)
                if name == "floor" and int(said) != expected:
                    raise SystemExit(f"the floor saw {said.strip()} kernels of {expected}")
                if name.startswith("cuflow") or name == "Nsight Systems" and turn == 0:
                    trace = run if name.startswith("cuflow") else folder / "nsys.nsys-rep"
                    summary = tracers.checked(args.cuflow, trace)
                    if [summary[key] for key in ("kernels", "unlinked", "ranges")] != [expected, 0, args.launches]:
                        raise SystemExit(f"{name} did not record everything: {summary}")
    print(f"{'':22}", *(f"{column:26}" for column in COLUMNS))
    for name in filter(results.get, modes):
        print(f"{name:22}", *(f"{tracers.with_interval(list(it), 0):26}" for it in zip(*results[name], strict=True)))


if __name__ == "__main__":
    main()
