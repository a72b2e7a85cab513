"""Name the phases of a program for cuflow, and load traces as Arrow tables.

    with cuflow.phase("forward"):
        loss = model(batch)

`phase`, `name`, `start` and `stop` do nothing unless the program runs under `cuflow record` or `cuflow env`.
"""

import os

from . import _recorder
from ._checkpoints import CheckpointError, checkpoint
from ._names import name
from ._phases import phase
from ._tables import IncompleteTraceWarning, load

__all__ = [
    "CheckpointError",
    "IncompleteTraceWarning",
    "checkpoint",
    "get_include",
    "load",
    "name",
    "phase",
    "start",
    "stop",
]


def start() -> None:
    """Starts recording this whole process. With `cuflow record --paused`, it begins stopped."""
    if _recorder.start is not None:
        _recorder.start()


def stop() -> None:
    """Stops recording this whole process, until the next `start`."""
    if _recorder.stop is not None:
        _recorder.stop()


def get_include() -> str:
    """The folder that holds cuflow.h, for a compiler's `-I`."""
    return os.path.join(os.path.dirname(__file__), "include")
