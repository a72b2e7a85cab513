"""How well `cuflow whatif` predicts: it sees a program before a change, and the change is then measured.

    python3 bench/whatif/predictions.py CUFLOW FOLDER

A shared host has slow spells, so the prediction, like each measured time, is the median of five blocks of steps.
What FOLDER lacks is recorded first, which needs a GPU, nvcc and PyTorch. Scoring needs none of them.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BLOCKS = 5
CHANGES = {
    "cuda-gpu-bound": "--scale kernel:solve=0.5",
    "cuda-launch-bound-kernel": "--scale kernel:.=0.5",
    "cuda-launch-bound-graph": "--fix graph",
    "cuda-short-branch": "--scale kernel:side=0.5",
    "cuda-long-branch": "--scale kernel:solve=0.25",
    "cuda-graph-branch": "--scale kernel:solve=0.25",
    "cuda-sync": "--fix sync",
    "cuda-pageable-copy": "--fix copies",
    "cuda-host-phase": "--scale host:assemble=0.25",
    "cuda-default-stream": "--scale kernel:solve=0.25",
    "cuda-full-queue": "--scale kernel:solve=0.5",
    "cuda-host-function": "--scale kernel:solve=0.5",
    "torch-graph": "--fix graph",
    "torch-smaller-products": "--scale class:matrix=0.5",
    "torch-item": "--fix sync",
    "torch-host-phase": "--scale host:augment=0.5",
    "torch-upload": "--fix copies",
    "torch-faster-loader": "--scale loader=0.5",
    "torch-loader-bound": "--scale kernel:.=0.5",
    "torch-fused-decoding": "--scale kernel:tanh=0",
    "torch-two-streams": "--scale class:matrix=0.25",
    # These were first run once the model was final.
    "cuda-download": "--fix copies",
    "cuda-copy-bound": "--scale kernel:solve=0.5",
    "cuda-relay": "--scale kernel:side=0.25",
    "torch-encoder-graph": "--fix graph",
    "torch-checks": "--fix sync",
    "torch-activations": "--scale kernel:sigmoid=0",
    "torch-averaging": "--scale phase:average=0.25",
    "torch-upload-images": "--fix copies",
    "torch-upload-deep": "--fix copies",
    "torch-upload-loop": "--fix copies",
}


def record(cuflow: str, folder: Path, names: list[str]) -> None:
    """All programs start at once, since starting is slow. Each then has the GPU to itself in its turn."""
    built = folder / "pairs"
    if not built.exists():
        include = ROOT / "recorder/include"
        subprocess.run(["nvcc", "-O2", "-arch=native", "-I", include, HERE / "pairs.cu", "-o", built], check=True)
    running = {}
    for name in names:
        language, pair = name.split("-", 1)
        program = [str(built)] if language == "cuda" else [sys.executable, str(HERE / "pairs.py")]
        options = ["--pytorch"] if "loader" in name else []
        command = [cuflow, "record", "--paused", *options, "-o", str(folder / name), "--", *program, pair]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "python"), "OMP_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        running[name] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
    ready = {name: it for name, it in running.items() if it.stdout and it.stdout.readline() == "ready\n"}
    for name, process in ready.items():
        times = [int(word) for word in process.communicate("\n")[0].split()]
        (folder / f"{name}.json").write_text(json.dumps({"before_ns": times[::2], "after_ns": times[1::2]}))


def score(cuflow: str, folder: Path) -> None:
    print(
        "| Program | Change | Recorded | Replayed | Before | Estimated | After | Predicted | Error |",
        "|---" * 9 + "|",
        sep="\n",
    )
    errors = []
    for name, change in CHANGES.items():
        times = json.loads((folder / f"{name}.json").read_text())
        before, after = (statistics.median(times[key]) for key in ("before_ns", "after_ns"))
        command = [cuflow, "whatif", str(folder / name), *change.split(), "--format", "json"]
        blocks = [json.loads(subprocess.check_output([*command, f"--range=block:{it + 1}"])) for it in range(BLOCKS)]
        said = sorted(blocks, key=lambda block: block["predicted_ns"])[BLOCKS // 2]
        errors.append(said["predicted_ns"] / after - 1)
        cells = said["measured_ns"], said["replayed_ns"], before, said["untraced_ns"], after, said["predicted_ns"]
        print(f"| {name} | `{change}`", *(f"{cell / 1e6:.3f}" for cell in cells), f"{errors[-1]:+.1%} |", sep=" | ")
    print(f"\nMedian error {statistics.median(map(abs, errors)):.1%}, and at most {max(map(abs, errors)):.1%}.")


def main() -> None:
    cuflow, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in CHANGES if not (folder / f"{name}.json").exists()]:
        record(cuflow, folder, missing)
    score(cuflow, folder)


if __name__ == "__main__":
    main()
