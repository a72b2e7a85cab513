"""What `--pytorch` and `--host-stacks` cost a launch-bound PyTorch step. Needs a GPU.

usage: host_code.py CUFLOW [SECONDS]

Whole processes differ by more than the effect. So one process, recorded with both options, switches each part on and
off in shuffled order, and compares each mode with the steps just before and after it, in which all is off.
"""

import gc
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# For each mode: whether it records, has PyTorch's marks, and is sampled.
MODES = {
    "control": (False, False, False),
    "record": (True, False, False),
    "host-stacks": (True, False, True),
    "pytorch": (True, True, False),
    "both": (True, True, True),
}
STEPS, SETTLING_STEPS = 7, 2
# A recording stops by itself after this long, and CUPTI is then detached at the next call.
WINDOW_SECONDS = 0.3


def measure(seconds: float) -> None:
    import cuflow
    import torch
    import workloads

    train = workloads.launch_bound()
    hooked = [(torch.nn.Module, "__call__"), (torch.autograd, "_engine_run_backward"), (torch.optim.AdamW, "step")]
    hooks = [(owner, name, getattr(owner, name)) for owner, name in hooked]
    collection_hooks = list(gc.callbacks)

    def switch(is_marked: bool, is_sampled: bool) -> None:
        for owner, name, hook in hooks:
            setattr(owner, name, hook if is_marked else hook.__wrapped__)
        gc.callbacks[:] = collection_hooks if is_marked else []
        # The sampler is `cuflow record`, which is our parent.
        os.kill(os.getppid(), signal.SIGCONT if is_sampled else signal.SIGSTOP)

    def step() -> float:
        start = time.perf_counter()
        train()
        return time.perf_counter() - start

    def timed() -> float:
        return statistics.median([step() for _ in range(STEPS)][SETTLING_STEPS:])

    ratios: dict[str, list[float]] = {mode: [] for mode in MODES}
    try:
        for _ in range(30):
            step()
        switch(False, False)
        detached, end = [timed()], time.monotonic() + seconds
        while time.monotonic() < end:
            for mode in random.sample(list(MODES), len(MODES)):
                records, is_marked, is_sampled = MODES[mode]
                switch(is_marked, is_sampled)
                began = time.monotonic()
                if records:
                    cuflow.start()
                with cuflow.phase(mode):
                    traced, is_whole = timed(), time.monotonic() < began + WINDOW_SECONDS
                while records and time.monotonic() < began + WINDOW_SECONDS + 0.1:
                    step()
                switch(False, False)
                detached.append(timed())
                ratios[mode] += [traced / statistics.mean(detached[-2:])] * is_whole
    finally:
        switch(True, True)
    print(json.dumps({"step": statistics.median(detached), "ratios": ratios}))


def recorded(cuflow: str, folder: str, mode: str) -> tuple[int, int, int]:
    """The kernels, marks and stacks in its second turn."""
    done = subprocess.run([cuflow, "check", folder, "--range", f"{mode}:2", "--format", "json"], capture_output=True)
    counts = json.loads(done.stdout or '{"kernels": 0, "ranges": 1, "stacks": 0}')
    return counts["kernels"], counts["ranges"] - 1, counts["stacks"]


def main(cuflow: str, seconds: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = ["-o", folder, "--pytorch", "--host-stacks", "--paused", "--duration", f"{WINDOW_SECONDS}s"]
        command = [cuflow, "record", *options, "--", sys.executable, __file__, "--measure", seconds]
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent.parent / "python")}
        results = json.loads(subprocess.check_output(command, env=variables))
        print(f"all off: {results['step'] * 1e3:.1f} ms a step")
        for mode, values in results["ratios"].items():
            medians = sorted(statistics.median(random.choices(values, k=len(values))) for _ in range(1000))
            kernels, marks, stacks = counts = recorded(cuflow, folder, mode)
            print(
                f"{mode:12}{statistics.median(values):.3f} (95%: {medians[25]:.3f} to {medians[974]:.3f}) in "
                f"{len(values)} turns; one held {kernels} kernels, {marks} marks and {stacks} stacks"
            )
            if tuple(count > 0 for count in counts) != MODES[mode]:
                print(f"  which is not what {mode} claims")
        notes = json.loads(subprocess.run([cuflow, "check", folder, "--format", "json"], capture_output=True).stdout)
        print(*notes["findings"], *notes["notes"], sep="\n")


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        measure(float(sys.argv[2]))
    else:
        main(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "120")
