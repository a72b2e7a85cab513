"""What a second of detail in every sixty costs a launch-bound PyTorch step under `--light`. Needs a GPU.

usage: detail.py CUFLOW [PERIODS]

The windows come more often than that, and each is judged as in sampling.py. The programs start at once, and then take
turns.
"""

import statistics
import subprocess
import sys
import tempfile
import time

import workloads
from sampling import BASELINE, SLOWED, lost_seconds

PERIOD, USUAL_PERIOD = 2 * (SLOWED + BASELINE), 60
MODES = "eager", "compiled"


def measure(mode: str, periods: int) -> None:
    import cuflow

    train = workloads.launch_bound(is_compiled=mode == "compiled")
    for _ in range(20):
        train()
    print(flush=True)
    input()
    cuflow.start()
    first = ((time.time() + BASELINE) // PERIOD + 1) * PERIOD
    windows, steps = [first + PERIOD * period for period in range(periods)], []
    while (start := time.time()) < windows[-1] + PERIOD - 0.1:
        train()
        steps.append((time.time(), time.time() - start))
    print(f"{mode}: a step takes {statistics.median(seconds for _, seconds in steps) * 1e3:.1f} ms")
    for name, offset in ("detail", 0), ("control", PERIOD / 2):
        print(f"  {name}:", *(f"{lost_seconds(steps, window + offset) / USUAL_PERIOD:.2%}" for window in windows))


def main(cuflow: str, periods: str = "3") -> None:
    def start(mode: str) -> subprocess.Popen[str]:
        options = "--light", "--paused", f"--detail=1s/{PERIOD}s", f"-o{tempfile.mkdtemp()}"
        command = [cuflow, "record", *options, "--", sys.executable, __file__, mode, periods]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    started = list(map(start, MODES))
    for process in [process for process in started if process.stdout and process.stdout.readline()]:
        print(process.communicate("\n")[0], end="")


if __name__ == "__main__":
    sys.path.append(f"{sys.path[0]}/../python")
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1] in MODES else main(*sys.argv[1:])
