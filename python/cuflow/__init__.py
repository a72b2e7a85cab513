"""Name the phases of a program for cuflow, and load traces as Arrow tables.

    with cuflow.phase("forward"):
        loss = model(batch)

Phases do nothing unless the program runs under `cuflow record` or `cuflow env`.
"""

import os

from ._phases import phase
from ._tables import IncompleteTraceWarning, load

__all__ = ["IncompleteTraceWarning", "get_include", "load", "phase"]


def get_include() -> str:
    """The folder that holds cuflow.h, for a compiler's `-I`."""
    return os.path.join(os.path.dirname(__file__), "include")
