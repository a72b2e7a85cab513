"""Drives double_device.cpp from inside a recorded Python program."""

import ctypes

cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)


def allocate(count=1, function="cuMemAlloc_v2"):
    numbers = ctypes.POINTER(ctypes.c_int)()
    getattr(cuda, function)(ctypes.byref(numbers), ctypes.c_size_t(4 * count))
    return numbers


def launch(kernel, numbers, times=1):
    """Every kernel adds one to the first number."""
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(numbers))
    for _ in range(times):
        cuda.cuLaunchKernel(kernel.encode(), 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
