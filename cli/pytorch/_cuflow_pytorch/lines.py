"""While operators are marked, tells the recorder which line of a module's `forward` is running. It needs Python 3.12.

Only those functions are watched, so no other code is slowed. PyTorch's own layers count as the line that calls them.
"""

from __future__ import annotations

import inspect
import os
import sys
from types import CodeType
from typing import Any

import torch

from . import recorder

_monitoring: Any = getattr(sys, "monitoring", None)
# Python has not set these aside for debuggers, coverage or profilers.
_FREE_TOOLS = 4, 3
_MAX_FUNCTIONS = 4096
# The second is code that torch.fx has written.
_PYTORCHS = os.path.dirname(torch.__file__) + os.sep, "<eval_with_key>"

is_on = False
_tool: int | None = None
# By the id of each `forward`'s code. PyTorch's own have no file name.
_seen: dict[int, tuple[CodeType, bytes]] = {}


def start() -> None:
    global is_on, _tool
    if _monitoring and _tool is None:
        _tool = next((tool for tool in _FREE_TOOLS if _monitoring.get_tool(tool) is None), None)
        if _tool is not None:
            _monitoring.use_tool_id(_tool, "cuflow")
            _monitoring.register_callback(_tool, _monitoring.events.LINE, _at_line)
            _monitoring.register_callback(_tool, _monitoring.events.PY_RETURN, _at_return)
    is_on = _tool is not None


def stop() -> None:
    global is_on
    is_on = False
    for code, _ in tuple(_seen.values()):
        _monitoring.set_local_events(_tool, code, 0)
    _seen.clear()
    recorder.line(b"")


def watch(module: Any) -> None:
    forward: Any = getattr(type(module), "forward", None)
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is not None and id(code) not in _seen and len(_seen) < _MAX_FUNCTIONS:
        is_pytorchs = code.co_filename.startswith(_PYTORCHS)
        _seen[id(code)] = code, b"" if is_pytorchs else os.fsencode(os.path.basename(code.co_filename))
        if not is_pytorchs:
            _monitoring.set_local_events(_tool, code, _monitoring.events.LINE | _monitoring.events.PY_RETURN)


def _at_line(code: CodeType, line: int) -> None:
    if seen := _seen.get(id(code)):
        recorder.line(b"%s:%d" % (seen[1], line))


def _at_return(*_: Any) -> None:
    """The caller may go on in the middle of its line."""
    frame = sys._getframe(1).f_back
    while frame and not _seen.get(id(frame.f_code), (None, b""))[1]:
        frame = frame.f_back
    if frame:
        _at_line(frame.f_code, frame.f_lineno)
    else:
        recorder.line(b"")
