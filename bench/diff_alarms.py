"""How often `cuflow diff --fail-above 5%` fails two runs of the same job.

    python3 bench/diff_alarms.py CUFLOW FOLDER

What FOLDER lacks is recorded first, which needs a GPU and PyTorch.
"""

import itertools
import subprocess
import sys
from pathlib import Path

# Each job's width, batch and steps.
JOBS = {"gpu-bound": (4096, 4096, 40), "launch-bound": (128, 32, 200)}
RUNS = 7


def train(width: int, rows: int, steps: int) -> None:
    import torch._dynamo

    print(flush=True)
    input()
    parts = [part for _ in range(8) for part in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*parts).cuda().bfloat16()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(rows, width).cuda().bfloat16()
    for step in range(steps):
        with torch.cuda.nvtx.range(f"step {step}"):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()


def record(cuflow: str, job: str, runs: list[Path]) -> None:
    """All import PyTorch at once, which is slow. Each then has the machine to itself in its turn."""
    commands = ([cuflow, "record", "-o", str(run), "--", sys.executable, __file__, job] for run in runs)
    started = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for command in commands]
    for process in [process for process in started if process.stdout and process.stdout.readline()]:
        process.communicate(b"\n")


def main() -> None:
    if sys.argv[1] in JOBS:
        return train(*JOBS[sys.argv[1]])
    cuflow, folder = sys.argv[1], Path(sys.argv[2])
    for job in JOBS:
        runs = [folder / f"{job}-{number}" for number in range(RUNS)]
        record(cuflow, job, [run for run in runs if not run.exists()])
        pairs = list(itertools.permutations(runs, 2))
        for options in [], ["--gpu-time-only"]:
            commands = ([cuflow, "diff", *map(str, pair), "--fail-above", "5%", *options] for pair in pairs)
            alarms = sum(subprocess.run(command, capture_output=True).returncode != 0 for command in commands)
            print(" ".join([job, *options]) + f": {alarms} of {len(pairs)} ordered pairs fail")


if __name__ == "__main__":
    main()
