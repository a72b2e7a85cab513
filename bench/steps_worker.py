"""One process of steps_cost.py or floor_gap.py. It holds one tracer, and times steps with it and without it."""

import contextlib
import ctypes
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import workloads

# For each workload: its step, and how many are timed in a row.
WORKLOADS = {"launch-bound": (workloads.launch_bound, 16), "GPU-bound": (workloads.gpu_bound, 4)}
WORKLOADS |= {"decoding": (workloads.decoding, 40), "generate": (workloads.generating, 8)}
WORKLOADS["compiled-launch-bound"] = (workloads.compiled_launch_bound, 16)
WORKLOADS["compiled-generate"] = (workloads.compiled_generating, 6)
WORKLOADS["sharded"] = (workloads.sharded, 8)
# The recorder stays attached this long after a stop, in case of another start.
LINGER_SECONDS = 1.05
# The first steps after CUPTI attaches are slower than the rest.
WARM_STEPS = 3


class Tracer:
    """As it is, it stands for any that cannot be taken out of a process."""

    counts = ""
    attach_seconds = 0.0
    detached_at = 0.0

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        yield

    def wait_until_detached(self) -> None:
        time.sleep(max(self.detached_at - time.monotonic(), 0))


class Light(Tracer):
    """The process runs under `record --light --paused`. It switches at once, so single steps take turns."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        import cuflow

        cuflow.start()
        yield
        cuflow.stop()


class Paused(Tracer):
    """The process runs under `record --paused`."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        import cuflow

        cuflow.start()
        yield
        cuflow.stop()
        self.detached_at = time.monotonic() + LINGER_SECONDS


class Cuflow(Paused):
    """It comes into a process that has been running without it."""

    def __init__(self, cuflow: str, folder: str) -> None:
        command = [cuflow, "env", "-o", folder, "--paused", "--format", "plain"]
        lines = subprocess.check_output(command, text=True).splitlines()
        os.environ.update(line.partition("=")[::2] for line in lines)
        start = time.perf_counter()
        ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
        self.attach_seconds = time.perf_counter() - start


class Floor(Tracer):
    def __init__(self, library: str) -> None:
        self.library = library
        start = time.perf_counter()
        with self.tracing():
            self.attach_seconds = time.perf_counter() - start

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        floor, totals = ctypes.CDLL(self.library), (ctypes.c_uint64 * 3)()
        floor.InitializeInjection()
        yield
        floor.detach(totals)
        self.counts = "{} kernels, {} graph_runs, calls from {} threads".format(*totals)


class Profiler(Tracer):
    def __init__(self) -> None:
        os.environ["TEARDOWN_CUPTI"], self.kernels, self.calls = "1", 0, 0

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
        events: Any = profile.profiler and profile.profiler.kineto_results.events()
        on_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
        self.kernels += sum(not event.name().startswith(("Memcpy", "Memset")) for event in on_gpu)
        self.calls += len(events) - len(on_gpu)
        self.counts = f"{self.kernels} kernels, {self.calls} api_calls"


def turn(tracer: Tracer, step: workloads.Step, count: int, is_paired: bool) -> list[tuple[list[float], float]]:
    """Samples of a step's time: untraced, twice, and traced."""
    if isinstance(tracer, Light):
        return [single_steps(tracer, step) for _ in range(count // 2)]
    plain = [timed(step, count // 2, warm_steps) for warm_steps in (1, 0) if is_paired]
    with tracer.tracing():
        return [(plain, timed(step, count, WARM_STEPS))]


def single_steps(tracer: Tracer, step: workloads.Step) -> tuple[list[float], float]:
    """Two of each, since the noise is skewed, and a ratio of unlike means would lean."""
    times = [0.0] * 4
    for which in random.sample(range(4), 4):
        with tracer.tracing() if which >= 2 else contextlib.nullcontext():
            # The first launches after a start are timed, as they are only four times a second otherwise.
            for _ in range(2):
                torch.ones(1, device="cuda")
                torch.cuda.synchronize()
            times[which] = timed(step, 1, 0)
    return times[:2], sum(times[2:]) / 2


def timed(step: workloads.Step, count: int, warm_steps: int) -> float:
    """The mean, so that a tracer's rare slow steps count."""
    for _ in range(warm_steps):
        step()
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def answer(order: str, tracer: Tracer, tracing: contextlib.ExitStack, step: workloads.Step, count: int) -> Any:
    if order == "step":
        return timed(step, 1, 0)
    tracing.close()
    tracer.wait_until_detached()
    if order == "turn":
        return [turn(tracer, step, count, type(tracer) is not Tracer), tracer.counts]
    if order == "start":
        tracing.enter_context(tracer.tracing())
    timed(step, 1, WARM_STEPS)
    return tracer.counts


def main(address: str, chosen: str, kind: str, *settings: str) -> None:
    steps = {name: (make(), count) for name, (make, count) in WORKLOADS.items() if name in chosen.split(",")}
    for step, count in steps.values():
        timed(step, count, WARM_STEPS)
    # Only one process runs at a time, so all get the same cores.
    cores = sorted(os.sched_getaffinity(0))[-4:]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        lines = (line.strip() for line in connection.makefile())
        output = connection.makefile("w")
        next(lines)
        kinds: dict[str, Any] = {"cuflow": Cuflow, "floor": Floor, "torch.profiler": Profiler, "fixed": Tracer}
        kinds |= {"light": Light, "paused": Paused}
        tracer, tracing = kinds[kind](*settings), contextlib.ExitStack()
        print(json.dumps(tracer.attach_seconds), file=output, flush=True)
        while (line := next(lines)) != "end":
            order, name = line.split()
            print(json.dumps(answer(order, tracer, tracing, *steps[name])), file=output, flush=True)
        print("null", file=output, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
