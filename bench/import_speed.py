#!/usr/bin/env python3
"""Times `cuflow convert` on a Chrome JSON trace against Python's json.loads on the same text.

Exits 1 unless converting takes under a third of the time. json.loads gets the text already in memory.
"""

import argparse
import gzip
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import add_cuflow_option, run

TARGET = 1 / 3


def time_json_loads(text: str) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    parsed = json.loads(text)
    times = time.perf_counter() - wall, time.process_time() - cpu
    # Only now, so that freeing it is not timed.
    del parsed
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a .json or .json.gz file; it is unzipped before timing")
    parser.add_argument("--runs", type=int, default=7)
    add_cuflow_option(parser)
    options = parser.parse_args()

    content = options.trace.read_bytes()
    content = gzip.decompress(content) if options.trace.suffix == ".gz" else content
    text = content.decode()
    times: dict[str, list[tuple[float, float]]] = {"json.loads": [], "convert to .pftrace": [], "convert to .json": []}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        trace.write_bytes(content)
        # In turn, so that a busy spell of the machine slows all alike.
        for _ in range(options.runs):
            times["json.loads"].append(time_json_loads(text))
            for suffix in (".pftrace", ".json"):
                usage = run(options.cuflow, "convert", trace, "-o", Path(folder, "out" + suffix))
                times[f"convert to {suffix}"].append((usage.wall, usage.cpu))

    medians = {name: [statistics.median(column) for column in zip(*runs, strict=True)] for name, runs in times.items()}
    base_wall, base_cpu = medians["json.loads"]
    print(f"{len(content) / 1e6:.0f} MB, {os.cpu_count()} cores, median of {options.runs} runs")
    for name, (wall, cpu) in medians.items():
        print(f"{name:20} wall {wall:.3f} s ({wall / base_wall:.2f}x)   CPU {cpu:.3f} s ({cpu / base_cpu:.2f}x)")
    return 0 if medians["convert to .pftrace"][0] / base_wall < TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
