"""How close the figures of `--light` are to a full recording's, and its steps to the program's own clock. Needs a GPU.

usage: light_accuracy.py CUFLOW [SECONDS]

Each workload runs once in each mode, with no marks. The programs start at once, and then take turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

WORKLOADS = "launch_bound", "generating", "decoding", "gpu_bound"
MODES = {"light": ["--light"], "full": []}
LONG_KERNEL_NS, TOP_SHARE = 20_000, 0.005


def run(workload: str, seconds: str) -> None:
    import cuflow
    import workloads

    step = getattr(workloads, workload)()
    for _ in range(5):
        step()
    print(flush=True)
    input()
    cuflow.start()
    steps, start = 0, time.perf_counter()
    while (passed := time.perf_counter() - start) < float(seconds):
        step()
        steps += 1
    print(steps, passed)


def score(light: Any, full: Any, seconds: float, counts: list[int]) -> str:
    """Of two reports. The steps of the first took `seconds`."""
    ours, exact = (report["gpu"][0]["busy_ns"] / count for report, count in zip((light, full), counts, strict=True))
    step = light["budget"][0]["step_ns"] / (seconds * 1e9 / counts[0])
    means = {row["name"]: row["mean_ns"] for row in light["kernels"]}
    top = [row for row in full["kernels"] if row["mean_ns"] > LONG_KERNEL_NS and row["share"] > TOP_SHARE]
    errors = [means[row["name"]] / row["mean_ns"] - 1 for row in top if row["name"] in means]
    worst = f"the worst of {len(errors)} top kernels {max(errors, key=abs):+.1%}" if errors else "no long kernel"
    return f"step {step - 1:+.1%}; GPU time {ours / exact - 1:+.1%} of {exact / 1e6:.2f} ms; {worst}"


def main(cuflow: str, seconds: str = "5") -> None:
    def start(workload: str, mode: str) -> subprocess.Popen[str]:
        options = *MODES[mode], "--paused", f"-o{folder}/{workload}-{mode}"
        command = [cuflow, "record", *options, "--", sys.executable, __file__, workload, seconds]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def report(workload: str, mode: str) -> Any:
        command = [cuflow, "report", f"{folder}/{workload}-{mode}", "--format=json"]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    with tempfile.TemporaryDirectory() as folder:
        started = {(workload, mode): start(workload, mode) for workload in WORKLOADS for mode in MODES}
        for process in started.values():
            assert process.stdout and process.stdout.readline()
        for workload in WORKLOADS:
            said = [started[workload, mode].communicate("\n")[0].split() for mode in MODES]
            light, full = (report(workload, mode) for mode in MODES)
            print(f"{workload}: {score(light, full, float(said[0][1]), [int(it[0]) for it in said])}")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))
    run(*sys.argv[1:]) if sys.argv[1] in WORKLOADS else main(*sys.argv[1:])
