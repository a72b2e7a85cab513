"""Wrappers that put a range around a call.

PyTorch's hooks will not do for this. One global forward hook sends every module down a slow path and makes
torch.compile warn, a module's own hooks are pickled with it, and an optimiser's miss a step that raises.

Each wrapper does nothing while torch.compile traces it, and `hooks` tells it to start no graph at one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling

from . import lines, names, operators, recorder

DEPTH = int(os.environ["CUFLOW_PYTORCH_DEPTH"])


class _Thread(threading.local):
    # The innermost marked module that is running, and how many more levels are marked inside it.
    inside: tuple[Any, int] = None, DEPTH
    is_quiet = False
    # The module in whose call torch.compile is at work.
    compiling: Any = None


thread = _Thread()
_NO_MODULES = None, 0


def module_call(call: Any) -> Any:
    @functools.wraps(call)
    def call_module(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **keywords)
        outside = caller, room = thread.inside
        if lines.is_on and not thread.is_quiet:
            lines.watch(self)
        if not room:
            return call(self, *args, **keywords)
        name, levels = (names.titled("forward", self), 1) if caller is None else names.describe(self, caller)
        # Other threads mark operators only during the call: PyTorch complains if one ends with them on.
        has_own_operators = caller is None and operators.is_wanted and operators.start()
        batch = names.of_batch(self, args, keywords) if "past_key_values" in keywords else None
        try:
            thread.inside = self, room - levels
            if batch:
                recorder.begin(batch)
            recorder.begin(name)
            return call(self, *args, **keywords)
        finally:
            recorder.end()
            if batch:
                recorder.end()
            thread.inside = outside
            if has_own_operators:
                operators.stop()
            # An exception leaves `forward` unseen.
            if caller is None and lines.is_on:
                recorder.line(b"")

    return call_module


def marked(call: Any, title: str, *, is_optimizer: bool = False, hides_modules: bool = False) -> Any:
    fixed_name = title.encode()

    @functools.wraps(call)
    def call_marked(*args: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() or thread.is_quiet:
            return call(*args, **keywords)
        outside = _enter(names.of_optimizer(args[0]) if is_optimizer and args else fixed_name, hides_modules)
        try:
            return call(*args, **keywords)
        finally:
            _leave(*outside)

    return call_marked


def _enter(name: bytes, hides_modules: bool) -> tuple[tuple[Any, int], bool]:
    outside = thread.inside, operators.is_wanted and operators.start()
    if hides_modules:
        thread.inside = _NO_MODULES
    recorder.begin(name)
    return outside


def _leave(inside: tuple[Any, int], has_own_operators: bool) -> None:
    recorder.end()
    thread.inside = inside
    if has_own_operators:
        operators.stop()


def compilation(install_callbacks: Any) -> Any:
    """torch.compile enters that block for all its slow work. The callbacks themselves would not outlive a `reset`."""

    @functools.wraps(install_callbacks)
    @contextlib.contextmanager
    def compiling(*args: Any, **keywords: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as undo:
            # The graph that it records is the one that runs, so its kernels need their marks.
            if "CUDAGRAPH" in str(args[1:2]) and not thread.is_quiet:
                undo.callback(_leave, *_enter(b"compile", hides_modules=False))
            elif not thread.is_quiet:
                undo.callback(setattr, thread, "compiling", None)
                thread.compiling = thread.inside[0]
                undo.callback(_leave, *_enter(b"compile", hides_modules=True))
                # It runs modules and backward passes on tensors with no data.
                undo.callback(setattr, thread, "is_quiet", False)
                thread.is_quiet = True
                if operators.is_wanted:
                    undo.enter_context(operators.hidden())
            yield undo.enter_context(install_callbacks(*args, **keywords))

    return compiling


def batch_wait(get_data: Any) -> Any:
    """Workers prepare batches at their own pace, so this wait does not shrink when the rest of the step does."""

    @functools.wraps(get_data)
    def get_timed(*args: Any, **keywords: Any) -> Any:
        start = time.monotonic_ns()
        batch = get_data(*args, **keywords)
        if not thread.is_quiet:
            recorder.got_batch(time.monotonic_ns() - start)
        return batch

    return get_timed


def worker_start(start: Any) -> Any:
    """A DataLoader's workers record nothing. Otherwise each would write a new file in each epoch."""

    @functools.wraps(start)
    def start_worker(*args: Any, **keywords: Any) -> Any:
        thread.inside, thread.is_quiet = _NO_MODULES, True
        operators.stop()
        return start(*args, **keywords)

    return start_worker
