"""`checkpoint`: a copy of the GPU's memory, to go back to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from . import _recorder

# As in cuflow.h.
_SAVE, _RESTORE, _FREE = 0, 1, 2


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, restored or freed."""


class Checkpoint:
    def __init__(self, number: int) -> None:
        self._number = number

    def restore(self) -> None:
        """Puts device and pinned memory back as they were. Python's own objects stay as they are."""
        _act(_RESTORE, "restore", self._number)


@contextlib.contextmanager
def checkpoint() -> Iterator[Checkpoint]:
    """Saves the current GPU's memory, and frees that copy when the block ends. It restores only when asked:

        with cuflow.checkpoint() as saved:
            step()
            saved.restore()

    Raises `CheckpointError` where it cannot work, as in a program that does not run under `cuflow record`.
    """
    number = _act(_SAVE, "save", 0)
    try:
        yield Checkpoint(number)
    finally:
        _act(_FREE, "free", number)


def _act(action: int, verb: str, number: int) -> int:
    if _recorder.checkpoint is None:
        raise CheckpointError(f"cannot {verb} a checkpoint: the program is not running under `cuflow record`")

    import ctypes

    place = ctypes.c_uint64(number)
    cause = _recorder.checkpoint(action, place)
    if cause is not None:
        raise CheckpointError(f"cannot {verb} a checkpoint: {cause.decode(errors='replace')}")
    return place.value
