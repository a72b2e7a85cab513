"""The functions of recorder/src/pytorch.rs. They keep the interpreter's lock: to give it up can cost milliseconds."""

import ctypes
import os

# The path has its own variable, since another tool may have overwritten the injection variables.
_library = ctypes.PyDLL(os.environ["CUFLOW_PYTORCH_RECORDER"])

# With no declared types, bytes go as a C string, and a call takes half the time.
begin, end = _library.cuflow_pytorch_begin, _library.cuflow_pytorch_end

on_collection = _library.cuflow_pytorch_collection
on_collection.argtypes = ctypes.c_wchar_p, ctypes.py_object

capture, line = _library.cuflow_pytorch_capture, _library.cuflow_pytorch_line

got_batch = _library.cuflow_pytorch_batch
got_batch.argtypes = (ctypes.c_uint64,)

begin.restype = end.restype = capture.restype = line.restype = got_batch.restype = on_collection.restype = None
