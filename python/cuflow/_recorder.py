"""The recorder's functions, found as cuflow.h finds them. Each is None if this process is not recorded."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any


def _find_table() -> Any:
    # A variable may name another tool. Only the file's name can tell, since to load a tool is to start it.
    paths = (os.environ.get(name, "") for name in ("NVTX_INJECTION64_PATH", "CUDA_INJECTION64_PATH"))
    path = next((path for path in paths if os.path.basename(path).startswith("libcuflow")), None)
    if path is None:
        return None

    import ctypes

    class Table(ctypes.Structure):
        # Phases keep the interpreter's lock: to give it up can cost a busy program milliseconds.
        _fields_ = [
            ("size", ctypes.c_size_t),
            ("phase_begin", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)),
            ("phase_end", ctypes.PYFUNCTYPE(ctypes.c_int)),
            ("start", ctypes.CFUNCTYPE(None)),
            ("stop", ctypes.CFUNCTYPE(None)),
            ("name", ctypes.PYFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p)),
            ("checkpoint", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint32, ctypes.POINTER(ctypes.c_uint64))),
        ]

    try:
        get_table = ctypes.CDLL(path).cuflow_get_table
    except (OSError, AttributeError) as cause:
        # Not a warning, which the program may have made an error.
        print(f"cuflow: the Python package does nothing: cannot load {cause}", file=sys.stderr)
        return None
    get_table.restype = ctypes.POINTER(Table)
    return get_table().contents


_table = _find_table()


def _function(name: str) -> Any:
    """An earlier recorder lacks what lies beyond its table's size."""
    is_there = _table is not None and _table.size > getattr(type(_table), name).offset
    return getattr(_table, name) if is_there else None


phase_begin: Callable[[bytes], int] | None = _function("phase_begin")
phase_end: Callable[[], int] | None = _function("phase_end")
start: Callable[[], None] | None = _function("start")
stop: Callable[[], None] | None = _function("stop")
name: Callable[[int, int, bytes], None] | None = _function("name")
checkpoint: Callable[[int, Any], bytes | None] | None = _function("checkpoint")
