"""`--pytorch=ops`: PyTorch's own NVTX range for each operator, as under `emit_nvtx`, which would also start CUDA.

PyTorch keeps that switch for each thread, and hands it on to the threads that run a backward pass.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from . import lines, recorder, say

is_wanted = False
_thread = threading.local()


def install() -> None:
    global is_wanted
    # A thread has one profiler, and PyTorch raises an error at a second. So ours gives way.
    for module, name in (
        (torch.autograd.profiler, "_prepare_profiler"),
        (torch.autograd.profiler, "_enable_profiler"),
        (torch.autograd.profiler_legacy, "_enable_profiler_legacy"),
    ):
        setattr(module, name, _stopping_ours_first(getattr(module, name)))
    if torch.version.cuda is None:
        say("marks no operators: this PyTorch was built without CUDA, and so has no NVTX")
        return
    is_wanted = True
    lines.start()
    start()
    atexit.register(stop)


def start() -> bool:
    """Turns operator ranges on for this thread. False if a profiler was on already."""
    if torch.autograd._profiler_enabled():
        return False
    profiler = torch._C._profiler
    options = True, False, False, False, False  # Shapes, but no memory, stacks, flops or modules.
    config = profiler.ProfilerConfig(profiler.ProfilerState.NVTX, *options, profiler._ExperimentalConfig())
    torch.autograd._enable_profiler(config, set())
    _thread.is_on = True
    return True


def stop() -> None:
    if vars(_thread).pop("is_on", False):
        torch.autograd._disable_profiler()


def is_on() -> bool:
    """In this thread, or in the one whose backward pass it runs."""
    return is_wanted or "is_on" in vars(_thread)


def starting_with(begin_capture: Any) -> Any:
    """A graph's operators cost nothing in its replays, so they are always marked, even while recording is off."""

    @functools.wraps(begin_capture)
    def begin(*args: Any, **keywords: Any) -> Any:
        recorder.capture(True)
        try:
            result = begin_capture(*args, **keywords)
        except BaseException:
            recorder.capture(False)
            raise
        _thread.is_for_capture = start()
        lines.start()
        return result

    return begin


def stopping_after(end_capture: Any) -> Any:
    @functools.wraps(end_capture)
    def end(*args: Any, **keywords: Any) -> Any:
        if vars(_thread).pop("is_for_capture", False):
            stop()
        if not is_wanted:
            lines.stop()
        try:
            return end_capture(*args, **keywords)
        finally:
            recorder.capture(False)

    return end


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """PyTorch logs an error at each operator whose shapes are symbols, as they are while it compiles."""
    was_hidden, _thread.is_hidden = vars(_thread).get("is_hidden", False), True
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        _thread.is_hidden = was_hidden
        torch.autograd._enable_record_function(not was_hidden)


def _stopping_ours_first(start_theirs: Any) -> Any:
    @functools.wraps(start_theirs)
    def stop_ours_first(*args: Any, **keywords: Any) -> Any:
        global is_wanted
        if is_wanted:
            say(f"marks no more operators in process {os.getpid()}: the program has started a profiler of its own")
        is_wanted = False
        lines.stop()
        stop()
        return start_theirs(*args, **keywords)

    return stop_ours_first
