"""How close the figures of `--light` are to CUPTI's, and its steps to the program's own clock. Needs a GPU.

usage: light_accuracy.py CUFLOW [SECONDS]

Each workload runs with no marks, and then goes on in a window of detail: some kernels differ by over 10% between
processes. The programs start at once, and then take turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tracers

WORKLOADS = "launch_bound", "generating", "decoding", "gpu_bound", "compiled_launch_bound", "classifying"
# A GPU that has been idle is faster for its first seconds of work.
WARM_UP_SECONDS, ATTACH_SECONDS, DETAIL_SECONDS = 3, 0.5, 1.5
LONG_KERNEL_NS, TOP_SHARE = 20_000, 0.005


def mean_step(step: Callable[[], None], seconds: float) -> float:
    for _ in range(5):
        step()
    steps, start = 0, time.perf_counter()
    while (passed := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return passed / steps


def run(workload: str, cuflow: str, output: str, seconds: str) -> None:
    """Prints the time of a step without detail, and how long ago those steps ended."""
    import workloads

    step = getattr(workloads, workload)()
    tracers.wait_for_turn(lambda: mean_step(step, WARM_UP_SECONDS))
    own_step, end = mean_step(step, float(seconds)), time.perf_counter()
    subprocess.run([cuflow, "ctl", output, "detail", "60s"], stdout=subprocess.DEVNULL, check=True)
    mean_step(step, DETAIL_SECONDS + ATTACH_SECONDS)
    print(own_step, time.perf_counter() - end)


def score(light: Any, full: Any, own_step_ns: float) -> str:
    """Of two reports, and a step of the first by the program's own clock."""
    ours, exact = (it["budget"][0]["step_ns"] - it["budget"][0]["idle_ns"] for it in (light, full))
    step = light["budget"][0]["step_ns"] / own_step_ns
    means = {row["name"]: row["mean_ns"] for row in light["kernels"]}
    top = [row for row in full["kernels"] if row["mean_ns"] > LONG_KERNEL_NS and row["share"] > TOP_SHARE]
    errors = [means[row["name"]] / row["mean_ns"] - 1 for row in top if row["name"] in means]
    worst = f"the worst of {len(errors)} top kernels {max(errors, key=abs):+.1%}" if errors else "no long kernel"
    return f"step {step - 1:+.1%}; GPU time {ours / exact - 1:+.1%} of {exact / 1e6:.2f} ms; {worst}"


def main(cuflow: str, seconds: str = "5") -> None:
    def start(workload: str, output: str) -> subprocess.Popen[str]:
        return tracers.start_paused(cuflow, ["--light", f"-o{output}"], __file__, workload, cuflow, output, seconds)

    def report(workload: str, end: float | None = None, length: float = 0) -> Any:
        window = [] if end is None else [f"--from={end - length:.6f}s", f"--to={end:.6f}s"]
        command = [cuflow, "report", f"{folder}/{workload}", *window, "--format=json"]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    with tempfile.TemporaryDirectory() as folder:
        started = {workload: start(workload, f"{folder}/{workload}") for workload in WORKLOADS}
        tracers.wait_until_ready(started.values())
        for workload, process in started.items():
            own_step, since_light = map(float, process.communicate("\n")[0].split())
            gpu = report(workload)["gpu"][0]
            end = (gpu["start_ns"] + gpu["span_ns"]) / 1e9
            light, full = report(workload, end - since_light, float(seconds)), report(workload, end, DETAIL_SECONDS)
            print(f"{workload}: {score(light, full, own_step * 1e9)}")


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1] in WORKLOADS else main(*sys.argv[1:])
