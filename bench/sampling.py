"""What `--sample` costs a launch-bound PyTorch step. Needs a GPU.

usage: sampling.py CUFLOW [PERIODS]

Whole processes differ by more than the effect, so this loads the recorder into itself. It compares the steps around
each window with those just before and after, and does the same half a period later as a control.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import workloads

ON, PERIOD = 1, 30
# Seconds from the start of a window: those that may be slowed, and how many on each side are the baseline.
SLOWED, BASELINE = 2, 2

Step = tuple[float, float]


def lost_seconds(steps: list[Step], start: float) -> float:
    def ending_in(begin: float, end: float) -> list[float]:
        return [seconds for at, seconds in steps if begin <= at < end]

    usual = ending_in(start - BASELINE, start) + ending_in(start + SLOWED, start + SLOWED + BASELINE)
    slowed = ending_in(start, start + SLOWED)
    return sum(slowed) - len(slowed) * statistics.mean(usual)


def launch_microseconds() -> float:
    values = torch.zeros(64, device="cuda")

    def once() -> float:
        start = time.perf_counter()
        for _ in range(200):
            values.add_(1)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / 200 * 1e6

    return statistics.median(once() for _ in range(500))


def start_recorder(cuflow: str, folder: str) -> None:
    command = [cuflow, "env", "-o", folder, "--sample", f"{ON}s/{PERIOD}s", "--format", "plain"]
    os.environ.update(line.partition("=")[::2] for line in subprocess.check_output(command, text=True).splitlines())
    ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()


def main(cuflow: str, periods: int) -> None:
    train = workloads.launch_bound()

    def step() -> Step:
        start = time.time()
        train()
        end = time.time()
        return end, end - start

    steps = [step() for _ in range(30)]
    before = launch_microseconds()
    folder = tempfile.mkdtemp()
    start_recorder(cuflow, folder)
    first = ((time.time() + BASELINE + 1) // PERIOD + 1) * PERIOD
    windows = [first + PERIOD * period for period in range(periods)]
    while time.time() < windows[-1] + PERIOD / 2 + SLOWED + BASELINE:
        steps.append(step())

    print(f"step: {statistics.median(seconds for _, seconds in steps) * 1e3:.1f} ms")
    print(f"launch: {before:.2f} us before CUPTI was ever attached, {launch_microseconds():.2f} us between windows")
    for name, offset in ("sampled", 0), ("control", PERIOD / 2):
        shares = sorted(lost_seconds(steps, window + offset) / PERIOD for window in windows)
        print(f"{name}: {statistics.mean(shares):.2%} of a period ({shares[0]:.2%} to {shares[-1]:.2%})")
    subprocess.run([cuflow, "check", folder], check=False)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 5)
