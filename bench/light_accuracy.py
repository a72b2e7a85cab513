"""How close the figures of `--light` are to a full recording's, and its steps to the program's own clock. Needs a GPU.

usage: light_accuracy.py CUFLOW [SECONDS]

Each workload runs once in each mode, with no marks. The programs start at once, and then take turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from typing import Any

import tracers

WORKLOADS = "launch_bound", "generating", "decoding", "gpu_bound", "compiled_launch_bound", "classifying"
MODES = {"light": ["--light"], "full": []}
LONG_KERNEL_NS, TOP_SHARE = 20_000, 0.005


def run(workload: str, seconds: str) -> None:
    import workloads

    step = getattr(workloads, workload)()
    tracers.wait_for_turn()
    for _ in range(5):
        step()
    steps, start = 0, time.perf_counter()
    while (passed := time.perf_counter() - start) < float(seconds):
        step()
        steps += 1
    print(passed / steps)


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
    def start(workload: str, mode: str) -> subprocess.Popen[str]:
        options = [*MODES[mode], f"-o{folder}/{workload}-{mode}"]
        return tracers.start_paused(cuflow, options, __file__, workload, seconds)

    def report(*arguments: str) -> Any:
        command = [cuflow, "report", *arguments, "--format=json"]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    def report_of_turn(run: str) -> Any:
        gpu = report(run)["gpu"][0]
        return report(run, f"--from={(gpu['start_ns'] + gpu['span_ns']) / 1e9 - float(seconds):.6f}s")

    with tempfile.TemporaryDirectory() as folder:
        started = {(workload, mode): start(workload, mode) for workload in WORKLOADS for mode in MODES}
        tracers.wait_until_ready(started.values())
        for workload in WORKLOADS:
            own_step_ns, _ = (float(started[workload, mode].communicate("\n")[0]) * 1e9 for mode in MODES)
            light, full = (report_of_turn(f"{folder}/{workload}-{mode}") for mode in MODES)
            print(f"{workload}: {score(light, full, own_step_ns)}")


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1] in WORKLOADS else main(*sys.argv[1:])
