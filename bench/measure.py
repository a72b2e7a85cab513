"""Runs the built command and measures it."""

import argparse
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

RELEASE_BUILD = Path(__file__).resolve().parent.parent / "target/release/cuflow"


class Usage(NamedTuple):
    wall: float
    cpu: float
    # Linux starts a child's peak at its parent's size, so this is exact only if the caller is the smaller.
    peak_bytes: int
    stdout: str


def add_cuflow_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cuflow", type=Path, default=RELEASE_BUILD, help="default: the release build")


def run(*command: str | Path) -> Usage:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        start = time.perf_counter()
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        raise SystemExit(f"{command[0]} ended with status {child.returncode}:\n{output}")
    return Usage(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output)
