"""What recording costs: time on the application's thread, and bytes on disk. Needs g++ and no GPU.

usage: python3 bench/recorder.py NVTX_INCLUDE [CUFLOW]

NVTX_INCLUDE holds nvtx3/, as a CUDA toolkit's include folder does. CUPTI's own cost is not measured here.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tracers

ROOT = Path(__file__).resolve().parent.parent
COUNTED = "kernels", "copies", "memsets", "api_calls", "ranges"


def output(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder: Path, include: str) -> Path:
    doubles = {"libcuda.so.1": ("driver", 13000), "libcupti.so.13": ("cupti", 130001)}
    for name, (source, version) in doubles.items():
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", f"-DVERSION={version}"]
        output("g++", "-O2", *flags, ROOT / f"tests/recorder/double_{source}.cpp", "-o", folder / name)
    libraries = [*(folder / name for name in doubles), f"-Wl,-rpath,{folder}"]
    output("g++", "-O2", "-w", f"-I{include}", ROOT / "bench/recorder.cpp", *libraries, "-o", folder / "bench")
    return folder / "bench"


def main(include: str, cuflow: str = str(ROOT / "target/release/cuflow")) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        measured = output(cuflow, "record", "-o", run, "--", build(Path(scratch), include))
        clock, launch, cold, pair, calls, ranges = map(float, measured.split())
        # Its launches have no kernels, so `check` exits with a finding.
        summary = tracers.checked(Path(cuflow), run)
    if (summary["api_calls"], summary["ranges"]) != (calls, ranges):
        sys.exit(f"not every event was recorded: {summary}")
    print(f"two reads of the clock  {clock:6.1f} ns")
    print(f"a launch                {launch:6.1f} ns  {launch / clock:.2f}x")
    print(f"one with cold caches    {cold:6.1f} ns  {cold / clock:.2f}x")
    print(f"an NVTX push and pop    {pair:6.1f} ns  {pair / clock:.2f}x")

    example = ROOT / "tests/fixtures/train.cuflow"
    summary = json.loads(output(cuflow, "check", example, "--format", "json"))
    print(f"{example.name:24}{example.stat().st_size / sum(summary[key] for key in COUNTED):6.1f} bytes an event")


if __name__ == "__main__":
    main(*sys.argv[1:])
