"""What cuflow, CUPTI's floor, torch.profiler and Nsight Systems cost PyTorch steps. Needs a GPU, nvcc and PyTorch.

Whole processes differ by more than the effect. So each tracer has a process, and they take turns in shuffled order. In
a turn it times two blocks of steps with CUPTI detached, whose ratio is the control, and then a traced block. Nsight
Systems cannot detach, nor can CUPTI once it times whole graphs. Those are compared with the other processes' untraced
blocks, beside a process with no tracer, and their intervals are too narrow.
"""

import json
import math
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import tracers

ROUNDS = {"launch-bound": 45, "GPU-bound": 6, "decoding": 8, "generate": 30}
ROUNDS |= {"compiled-launch-bound": 45, "compiled-generate": 15, "sharded": 30}
MANY_ROUNDS = 30
# Ends the name of a second process with the same tracer.
TWIN = " again"
NSYS = "Nsight Systems"
OPTIONS = ["cuflow --light", "cuflow --light" + TWIN, "cuflow --light --host-stacks=native", "cuflow --pytorch"]
PATIENCE_SECONDS = 150


class Worker:
    def __init__(self, address: Path, arguments: list[Any], wrapper: list[str] | None = None) -> None:
        self.listener, self.counts = socket.create_server(str(address), family=socket.AF_UNIX), ""
        self.listener.settimeout(PATIENCE_SECONDS)
        command: list[Any] = [*(wrapper or []), sys.executable, tracers.HERE / "steps_worker.py", address, *arguments]
        variables = os.environ | {"PYTHONPATH": str(tracers.HERE.parent / "python")}
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=variables)

    def wait_until_ready(self) -> None:
        connection, _ = self.listener.accept()
        connection.settimeout(PATIENCE_SECONDS)
        self.channel = connection.makefile("rw")

    def ask(self, line: str) -> Any:
        """None if it has died, which its exit status will show."""
        try:
            print(line, file=self.channel, flush=True)
            return json.loads(self.channel.readline() or "null")
        except OSError:
            self.process.kill()
            return None


def compare(workers: dict[str, Worker], workload: str, rounds: int, deadline: float) -> None:
    ratios, untraced = defaultdict(list), []
    controls: dict[str, list[float]] = defaultdict(list)
    for turn in range(rounds):
        # On the noisy workload, most of the time goes to telling cuflow from the floor.
        names = [it for it in workers if it.startswith(("cuflow", "floor")) or rounds < MANY_ROUNDS or turn % 3 == 0]
        answers = {name: workers[name].ask(f"turn {workload}") for name in random.sample(names, len(names))}
        answers = {name: answer for name, answer in answers.items() if answer}
        samples: list[Any] = [(name, *sample) for name, answer in answers.items() for sample in answer[0]]
        untraced.append(statistics.median(statistics.mean(plain) for _, plain, _ in samples if plain))
        for name, plain, traced in samples:
            tracer, workers[name].counts = name.removesuffix(TWIN), answers[name][1]
            ratios[tracer].append(traced / statistics.mean(plain or untraced[-1:]))
            controls[tracer] += [plain[1] / plain[0]] if plain else []
        if time.monotonic() > deadline:
            break
    print(f"\n{workload}: {statistics.median(untraced) * 1e3:.2f} ms untraced")
    for name in filter(ratios.get, workers):
        control = f"control {tracers.with_interval(controls[name])}" if controls[name] else "unpaired"
        print(f"  {name:37}{tracers.with_interval(ratios[name])}  {control}  {len(ratios[name])} turns", end="")
        print(f", whose geometric mean is {statistics.geometric_mean(ratios[name]):.3f}", flush=True)
    if gaps := [ours - least for ours, least in zip(ratios["cuflow"], ratios["floor"], strict=False)]:
        print(f"  {'cuflow less the floor':37}{tracers.with_interval(gaps)}  turn by turn", flush=True)


def main() -> None:
    options = tracers.parser(__doc__)
    options.add_argument("--rounds", type=float, default=1, help="as a multiple of the usual number")
    options.add_argument("--only", choices=ROUNDS, nargs="+", help="these workloads, for more turns in the same time")
    options.add_argument("--seconds", type=float, default=math.inf, help="the most for each workload's turns")
    args = options.parse_args()
    workloads = args.only or list(ROUNDS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        floor = tracers.build_floor(folder)
        kinds: dict[str, list[Any]] = {
            "cuflow": ["cuflow", args.cuflow, folder / "nodes"],
            "cuflow" + TWIN: ["cuflow", args.cuflow, folder / "twin"],
            "floor": ["floor", floor],
            "floor" + TWIN: ["floor", floor],
            "torch.profiler": ["torch.profiler"],
        }
        wrappers = {"no tracer": [], NSYS: tracers.under_nsys(args.nsys, folder / "nsys")}
        if "decoding" in workloads:
            wrappers["cuflow, whole graphs"] = [str(args.cuflow), "record", "--graphs=whole", f"-o{folder}/whole", "--"]
            wrappers["floor, whole graphs"] = ["env", f"CUDA_INJECTION64_PATH={floor}", "FLOOR_GRAPHS=whole"]
        kinds |= {name: ["fixed"] for name in wrappers}
        for name in OPTIONS:
            kinds[name], flags = ["light" if "--light" in name else "paused"], name.removesuffix(TWIN).split()[1:]
            wrappers[name] = [str(args.cuflow), "record", *flags, "--paused", f"-o{folder / name}", "--"]
        workers = {
            name: Worker(folder / f"{name}.socket", [",".join(workloads), *arguments], wrappers.get(name))
            for name, arguments in kinds.items()
            if re.search(args.tracers, name)
        }
        for worker in workers.values():
            worker.wait_until_ready()
        for name, worker in workers.items():
            if seconds := worker.ask("attach"):
                print(f"{name} attaches to a running PyTorch in {seconds * 1e3:.0f} ms")

        for workload in workloads:
            chosen = {name: it for name, it in workers.items() if workload == "decoding" or "whole" not in name}
            compare(chosen, workload, max(round(ROUNDS[workload] * args.rounds), 2), time.monotonic() + args.seconds)
        for worker in workers.values():
            worker.ask("end")
        for worker in workers.values():
            worker.process.wait()

        print("\nRecorded. The processes of cuflow and of the floor that detach have traced the same steps.")
        traces = {
            "cuflow": folder / "nodes",
            "cuflow" + TWIN: folder / "twin",
            "cuflow, whole graphs": folder / "whole",
        }
        traces |= {NSYS: folder / "nsys.nsys-rep"} | {name: folder / name for name in OPTIONS}
        for name, worker in workers.items():
            held = tracers.contents(args.cuflow, traces[name]) if name in traces else worker.counts
            print(f"  {name:37}{held}; exit status {worker.process.returncode}")


if __name__ == "__main__":
    main()
