"""What a second of detail in every sixty adds to PyTorch steps under `--light`. Needs a GPU.

usage: detail.py CUFLOW [PERIODS]

The windows come more often than that, and each is judged as in sampling.py. The programs start at once, and then take
turns.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import tracers
import workloads
from sampling import BASELINE, SLOWED, lost_seconds

PERIOD, USUAL_PERIOD = 2 * (SLOWED + BASELINE), 60
WORKLOADS = "launch_bound", "generating", "compiled_launch_bound", "compiled_generating"


def measure(workload: str, periods: str) -> None:
    step = getattr(workloads, workload)()
    for _ in range(20):
        step()
    tracers.wait_for_turn()
    first = ((time.time() + BASELINE) // PERIOD + 1) * PERIOD
    windows, steps = [first + PERIOD * period for period in range(int(periods))], []
    while (start := time.time()) < windows[-1] + PERIOD - 0.1:
        step()
        steps.append((time.time(), time.time() - start))
    # These differ if CUPTI leaves a cost behind.
    before = statistics.median(seconds for end, seconds in steps if end < first)
    between = statistics.median(seconds for end, seconds in steps if end > first and end % PERIOD > SLOWED)
    print(f"{workload}: a step takes {before * 1e3:.2f} ms before the windows, and {between * 1e3:.2f} between them")
    for name, offset in ("detail", 0), ("control", PERIOD / 2):
        print(f"  {name}:", *(f"{lost_seconds(steps, window + offset) / USUAL_PERIOD:.2%}" for window in windows))


def main(cuflow: str, periods: str = "3") -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = "--light", f"--detail=1s/{PERIOD}s"
        started = {
            name: tracers.start_paused(cuflow, [*options, f"-o{folder}/{name}"], __file__, name, periods)
            for name in WORKLOADS
        }
        tracers.wait_until_ready(started.values())
        for name, process in started.items():
            print(process.communicate("\n")[0], end="  ")
            print(tracers.contents(Path(cuflow), Path(folder, name)), flush=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1] in WORKLOADS else main(*sys.argv[1:])
