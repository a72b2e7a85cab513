#!/usr/bin/env python3
"""Writes a very large trace in torch.profiler's layout, converts it, and prints the peak memory.

Exits 1 unless every kernel is read and the peak is under 1 GiB. The files are made in TMPDIR and removed.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import add_cuflow_option, run

TARGET_BYTES = 1 << 30
LAUNCHES_PER_STEP = 500

HEAD = '{"schemaVersion": 1, "baseTimeNanoseconds": 1790000000000000000, "traceEvents": ['
TAIL = '\n  {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": %d}\n]}\n'
STEP = """
  {"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#%d", "pid": 900, "tid": 900, "ts": %d, "dur": %d},"""
HOST = """
  {
    "ph": "X", "cat": "cpu_op", "name": "aten::op%(kind)d", "pid": 900, "tid": 900,
    "ts": %(time)d.125, "dur": 15.500,
    "args": {
      "External id": %(id)d, "Input type": ["float", "float"], "Input Dims": [[%(kind)d, 512], [512, 64]]
    }
  },
  {
    "ph": "X", "cat": "python_function", "name": "model.py(%(kind)d): forward", "pid": 900, "tid": 900,
    "ts": %(time)d.001, "dur": 17.250,
    "args": {
      "Python parent id": 1, "Python id": %(id)d
    }
  },"""
CUDA = """
  {
    "ph": "X", "cat": "kernel", "name": "void at::native::elementwise_kernel<%(kind)d, float>(int, float*)",
    "pid": 0, "tid": 7, "ts": %(work)d.333, "dur": 6.752,
    "args": {
      "External id": %(id)d, "device": 0, "context": 1, "stream": 7, "correlation": %(id)d,
      "registers per thread": 32, "shared memory": 0, "warps per SM": 5.818182, "grid": [64, 1, 1], "block": [384, 1, 1]
    }
  },
  {"ph": "f", "id": %(id)d, "pid": 0, "tid": 7, "ts": %(work)d.333, "cat": "ac2g", "name": "ac2g", "bp": "e"},
  {
    "ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 900, "tid": 900,
    "ts": %(time)d.750, "dur": 4.479,
    "args": {
      "External id": %(id)d, "cbid": 211, "correlation": %(id)d
    }
  },
  {"ph": "s", "id": %(id)d, "pid": 900, "tid": 900, "ts": %(time)d.750, "cat": "ac2g", "name": "ac2g"},"""


def start(launch: int) -> int:
    return 7_000_000_000_000 + launch * 20


def fill(template: str, launch: int) -> str:
    return template % {"id": launch + 1, "kind": launch % 97, "time": start(launch), "work": start(launch) + 4000}


def text(launches: int) -> Iterator[str]:
    """As torch.profiler does, it writes all of the host's events before any of CUDA's."""
    yield HEAD
    for step, first in enumerate(range(0, launches, LAUNCHES_PER_STEP)):
        yield STEP % (step, start(first), LAUNCHES_PER_STEP * 20)
    for template in (HOST, CUDA):
        yield from (fill(template, launch) for launch in range(launches))
    yield TAIL % (start(launches) + 5000)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    add_cuflow_option(parser)
    options = parser.parse_args()

    launches = int(options.gigabytes * 1e9 / len(fill(HOST + CUDA, 0)))
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        with trace.open("w") as file:
            file.writelines(text(launches))
        usage = run(options.cuflow, "convert", trace, "-o", Path(folder, "out.pftrace"))
        counts = json.loads(run(options.cuflow, "check", trace, "--format", "json").stdout)
        size = trace.stat().st_size

    print(f"{size / 1e9:.2f} GB, {counts['kernels']:,} of {launches:,} kernels, {counts['unlinked']} unlinked")
    print(f"convert: peak memory {usage.peak_bytes / 2**20:.0f} MiB, wall {usage.wall:.1f} s, CPU {usage.cpu:.1f} s")
    return 0 if (counts["kernels"], counts["unlinked"]) == (launches, 0) and usage.peak_bytes < TARGET_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
