"""Names for arrays, by which reports of memory know them."""

from __future__ import annotations

import math
from typing import Any

from . import _recorder


def name(array: Any, name: str, nbytes: int = 0) -> None:
    """Names an array's memory until it is freed.

    `array` is a PyTorch tensor, has `__cuda_array_interface__` or `__array_interface__`, or is an address. For an
    address, `nbytes` says how much is meant; 0 is the whole allocation.
    """
    if _recorder.name is not None:
        address, size = (array, nbytes) if isinstance(array, int) else _extent(array)
        # An empty array must not stand for its whole allocation.
        if size or isinstance(array, int):
            _recorder.name(address, size, name.encode(errors="backslashreplace"))


def _extent(array: Any) -> tuple[int, int]:
    """From its lowest byte to its highest, whatever its strides."""
    if hasattr(array, "data_ptr"):
        item = array.element_size()
        address, shape, strides = array.data_ptr(), array.shape, [item * stride for stride in array.stride()]
    else:
        interface = getattr(array, "__cuda_array_interface__", None) or getattr(array, "__array_interface__", None)
        if interface is None:
            raise TypeError(f"cuflow.name needs an array or an address, not {type(array).__name__}")
        item = int(interface["typestr"][2:].partition("[")[0])
        address, shape, strides = interface["data"][0], interface["shape"], interface.get("strides")
    if strides is None or 0 in shape:
        return address, item * math.prod(shape)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    return address + sum(min(reach, 0) for reach in reaches), item + sum(map(abs, reaches))
