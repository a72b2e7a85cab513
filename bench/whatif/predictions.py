"""How well `cuflow whatif` predicts: it sees a program before a change, and the change is then measured.

    python3 bench/whatif/predictions.py CUFLOW FOLDER

A shared host has slow spells. So in each of several turns, a program is timed before and after the change and then
recorded, all within a second. The result is that of the turn with the median error.
What FOLDER lacks is recorded first, which needs a GPU, nvcc, PyTorch, transformers, timm, JAX and CuPy.
Scoring needs none of them.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TURNS = 7
# A program gets this many if the quartiles of its untraced times differ by more than this.
MOST_TURNS, STEADY = 25, 1.05
# The recorder stays attached this long after a stop.
LINGER_SECONDS = 1.05
# CUPTI may not leave these, so a second process, which is not recorded, gives their times.
NEVER_DETACHED = "jax", "ranks"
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
    "torch-upload-recurrent": "--fix copies",
    "torch-upload-table": "--fix copies",
    "torch-upload-attention": "--fix copies",
    "cuda-default-barrier": "--scale kernel:side=0.25",
    "torch-sampling": "--fix sync",
    "torch-upload-wide": "--fix copies",
    "torch-upload-narrow": "--fix copies",
    "torch-upload-rows": "--fix copies",
    "torch-upload-convnext": "--fix copies",
    "torch-upload-lstm": "--fix copies",
    "torch-upload-spectra": "--fix copies",
    "torch-upload-tuning": "--fix copies",
    "torch-upload-mobile": "--fix copies",
    "torch-upload-shallow": "--fix copies",
    "torch-upload-thin": "--fix copies",
    "torch-upload-sliced": "--fix copies",
    "torch-upload-small": "--fix copies",
    "torch-upload-layer": "--fix copies",
    "torch-upload-autoencoder": "--fix copies",
    "torch-upload-denoising": "--fix copies",
    "torch-upload-pyramid": "--fix copies",
    "torch-upload-probe": "--fix copies",
    "cuda-taking-turns": "--scale kernel:solve=0.5",
    "torch-delegating": "--scale class:matrix=0.5",
    "torch-prefetching": "--scale host:read=0.5",
    "jax-logging": "--fix sync",
    "jax-tokenizing": "--scale host:tokenize=0.25",
    "cupy-diffusion": "--fix graph",
    "torch-vit-graph": "--fix graph",
    "model-whisper-graph": "--fix graph",
    "model-compiled-graph": "--fix graph",
    "model-efficientnet-graph": "--fix graph",
    "model-training-graph": "--fix graph",
    "model-convnext-graph": "--fix graph",
    "model-densenet-graph": "--fix graph",
    "model-mobilenet-graph": "--fix graph",
    "model-encoder-graph": "--fix graph",
    "model-fed-graph": "--fix graph",
    "model-served-graph": "--fix graph",
    "model-logging-graph": "--fix graph",
    "model-printing-graph": "--fix graph",
    "model-compiled-mixer-graph": "--fix graph",
    "model-agent-graph": "--fix graph",
    "model-unmarked-graph": "--fix graph --exclude nvtx",
    # The model was not developed on these.
    "torch-clipping": "--fix sync",
    "torch-waiting": "--fix sync",
    "cuda-polling": "--scale kernel:solve=0.5",
    "torch-mixer-item": "--fix sync",
    "torch-upload-clustering": "--fix copies",
    "torch-upload-deit": "--fix copies",
    "torch-upload-outliers": "--fix copies",
    "torch-upload-regnet": "--fix copies",
    "jax-deep": "--scale kernel:.=0.5",
    "jax-predicting": "--fix sync",
    "jax-hidden-phase": "--scale host:tokenize=0.25",
    "jax-powers": "--scale class:matrix=0.5",
    "cupy-gradients": "--fix sync",
    "cupy-gravity": "--fix graph",
    "cupy-spectrogram": "--fix copies",
    "cupy-sorting": "--scale phase:sort=0.25",
    "model-bert-item": "--fix sync:log",
    "model-gpt-clipping": "--scale phase:clip=0",
    "model-speech-graph": "--fix graph",
    "model-unrolled-graph": "--fix graph",
    "model-accumulating-graph": "--fix graph",
    "model-xcit-graph": "--fix graph --exclude nvtx",
    "model-large-graph": "--scale host:augment=0.25",
    "model-triton-kernel": "--scale kernel:iterate=0.5",
    "ranks-straggler": "--fix straggler",
    "ranks-slow-rank": "--scale host:decode.1=0.25",
    "ranks-quick-rank": "--scale host:decode.0=0.25",
}


def is_steady(turns: list[list[int]]) -> bool:
    return all(high < STEADY * low for low, _, high in map(statistics.quantiles, zip(*turns, strict=True)))


def start(command: list[str]) -> subprocess.Popen[str]:
    variables = {"PYTHONPATH": str(ROOT / "python"), "OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | variables)


def answer(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline()


def take_turn(process: subprocess.Popen[str]) -> list[int]:
    print(file=process.stdin, flush=True)
    return [int(word) for word in answer(process).split()]


def record(cuflow: str, folder: Path, names: list[str]) -> None:
    """All programs start at once, since starting is slow. Each then has the GPU to itself in its turn."""
    built = folder / "pairs"
    if not built.exists():
        include = ROOT / "recorder/include"
        subprocess.run(["nvcc", "-O2", "-arch=native", "-I", include, HERE / "pairs.cu", "-o", built], check=True)
    running = {}
    for name in names:
        family, pair = name.split("-", 1)
        program = [str(built), pair] if family == "cuda" else [sys.executable, str(HERE / f"{family}_pairs.py"), pair]
        options = ["--pytorch"] if "loader" in name else []
        recorded = [cuflow, "record", "--paused", *options, "-o", str(folder / name), "--", *program]
        running[name] = [start(program), start(recorded)] if family in NEVER_DETACHED else [start(recorded)]
    ready = {name: all_of for name, all_of in running.items() if all(answer(it) == "ready\n" for it in all_of)}
    times: dict[str, list[list[int]]] = {name: [] for name in ready}
    for turn in range(MOST_TURNS):
        for name, processes in ready.items():
            if turn < TURNS or not is_steady(times[name]):
                times[name].append([take_turn(process) for process in processes][0])
        time.sleep(LINGER_SECONDS)
    for name, processes in ready.items():
        for process in processes:
            process.communicate()
        (folder / f"{name}.json").write_text(json.dumps(times[name]))


def score(cuflow: str, folder: Path) -> None:
    print(
        "| Program | Change | Recorded | Replayed | Before | Estimated | After | Predicted | Error |",
        "|---" * 9 + "|",
        sep="\n",
    )
    errors = []
    for name, change in CHANGES.items():
        command = [cuflow, "whatif", str(folder / name), *change.split(), "--format", "json"]
        turns = [
            (json.loads(subprocess.check_output([*command, f"--range=block:{turn}"])), before, after)
            for turn, (before, after) in enumerate(json.loads((folder / f"{name}.json").read_text()), 1)
        ]
        said, before, after = sorted(turns, key=lambda turn: turn[0]["predicted_ns"] / turn[2])[len(turns) // 2]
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
