"""How far cuflow's full mode is above CUPTI's floor. Needs a GPU, nvcc and PyTorch.

A host's speed drifts within the blocks of steps_cost.py by more than this gap. Here a process of each takes single
steps in turn, first with both detached and then with both attached. The ratio of those two ratios leaves out the drift
and what differs between processes. The control is the same for two halves of the detached steps.

Each process rests half of the time, so one of cuflow's flushes has half as many records as in a busy program.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import tracers
from measure import add_cuflow_option
from steps_cost import ROUNDS, Worker

# For the detached steps, and again for the attached ones.
PHASE_SECONDS = 2


def alternate(workers: list[Worker], order: str, workload: str, seconds: float) -> tuple[float, float]:
    """The first's time over the second's, and the second's mean step. Means let rare slow steps count."""
    for worker in workers:
        worker.ask(f"{order} {workload}")
    times: dict[Worker, list[float]] = {worker: [] for worker in workers}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        # In this order each follows itself as often as the other, and a steady drift cancels.
        for worker in (pair := random.sample(workers, 2)) + pair[::-1]:
            times[worker].append(worker.ask(f"step {workload}"))
    ours, least = map(statistics.mean, times.values())
    return ours / least, least


def compare(workers: list[Worker], workload: str, seconds: float) -> None:
    ratios, controls, floors, end = [], [], [], time.monotonic() + seconds
    while time.monotonic() < end:
        (first, early), (second, late) = (alternate(workers, "stop", workload, PHASE_SECONDS / 2) for _ in range(2))
        attached, traced = alternate(workers, "start", workload, PHASE_SECONDS)
        ratios.append(attached / statistics.mean([first, second]))
        controls.append(second / first)
        floors.append(traced / statistics.mean([early, late]))
    gaps, nulls = ([(it - 1) * statistics.median(floors) for it in each] for each in (ratios, controls))
    print(f"{workload}, in {len(ratios)} turns: the floor is {tracers.with_interval(floors)}.")
    print(f"  cuflow is {tracers.with_interval(gaps)} above it; control {tracers.with_interval(nulls)}", flush=True)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    add_cuflow_option(options)
    options.add_argument("--only", choices=ROUNDS, nargs="+", default=["launch-bound", "generate", "decoding"])
    options.add_argument("--seconds", type=float, default=120, help="for each workload")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kinds = [["cuflow", args.cuflow, folder / "run"], ["floor", tracers.build_floor(folder)]]
        workers = [Worker(folder / f"{kind[0]}.socket", [",".join(args.only), *kind]) for kind in kinds]
        for worker in workers:
            worker.wait_until_ready()
            worker.ask("attach")
        for workload in args.only:
            compare(workers, workload, args.seconds)
        for worker in workers:
            worker.counts = worker.ask(f"stop {args.only[-1]}")
            worker.ask("end")
            worker.process.wait()
        print(f"cuflow recorded {tracers.contents(args.cuflow, folder / 'run')}. The floor saw {workers[1].counts}.")


if __name__ == "__main__":
    main()
