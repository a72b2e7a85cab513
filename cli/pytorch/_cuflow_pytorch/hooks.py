"""Where in PyTorch each mark goes."""

from __future__ import annotations

import gc
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _Finder, _Loader, inductor, lines, marks, names, operators, recorder, say


def after_import(name: str) -> None:
    """A part that this PyTorch lacks is left out, and the others go on."""
    for what, install in _PARTS[name].items():
        try:
            install()
        except Exception as cause:
            say(f"cannot mark {what} in PyTorch {torch.__version__}: {cause!r}")


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], *args: Any, **keywords: Any) -> None:
    setattr(owner, name, wrapper(getattr(owner, name), *args, **keywords))


def _modules() -> None:
    if marks.DEPTH > 0:
        _wrap(torch.nn.Module, "__call__", marks.module_call)


def _backward() -> None:
    # `backward` and `grad` both end here. They are not wrapped: tensor subclasses compare them by identity.
    _wrap(torch.autograd, "_engine_run_backward", marks.marked, "backward")


def _optimizers() -> None:
    # Each class's `step` goes through this as its first optimiser is made.
    prepare = torch.optim.Optimizer.profile_hook_step
    torch.optim.Optimizer.profile_hook_step = staticmethod(
        lambda step: marks.marked(prepare(step), "optimizer", is_optimizer=True)
    )


def _loaders() -> None:
    data = torch.utils.data
    _wrap(data._utils.worker.WorkerInfo, "__init__", marks.worker_start)
    _wrap(data.DataLoader, "__iter__", marks.marked, "DataLoader start", hides_modules=True)
    _wrap(data.dataloader._BaseDataLoaderIter, "__next__", marks.marked, "DataLoader wait", hides_modules=True)
    _wrap(data.dataloader._MultiProcessingDataLoaderIter, "_next_data", marks.batch_wait)


def _collections() -> None:
    # Straight to the recorder: a Ctrl-C that came while a Python callback ran would be lost.
    gc.callbacks.append(recorder.on_collection)


def _operators() -> None:
    if os.environ.get("CUFLOW_PYTORCH") == "ops":
        operators.install()


def _skip_our_functions() -> None:
    """After a graph break torch.compile tries each function that is called. It would compile ours for each module."""
    for owner in lines, marks, names, operators, inductor, inductor._Site, _Finder, _Loader, sys.modules[__name__]:
        for value in vars(owner).values():
            if isinstance(value, types.FunctionType) and value.__module__.startswith(__package__):
                for code in _with_inner_code(value.__code__):
                    torch._dynamo.eval_frame.skip_code(code)


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)


def _compilation() -> None:
    _wrap(type(torch._dynamo.callback_handler), "install_callbacks", marks.compilation)


def _captures() -> None:
    _wrap(torch.cuda.CUDAGraph, "capture_begin", operators.starting_with)
    _wrap(torch.cuda.CUDAGraph, "capture_end", operators.stopping_after)


def _compiled_modules() -> None:
    _wrap(sys.modules["torch._dynamo.output_graph"].OutputGraph, "call_user_compiler", inductor.noting_modules)


def _compiled_kernels() -> None:
    _wrap(sys.modules["torch._inductor.codecache"].PyCodeCache, "load_by_key_path", inductor.marking_calls)


_EAGER = {
    "modules": _modules,
    "backward passes": _backward,
    "optimisers": _optimizers,
    "data loaders": _loaders,
    "garbage collection": _collections,
    "operators": _operators,
    "the operators of graphs": _captures,
}
_COMPILER = {"compiled code": _skip_our_functions, "compilation": _compilation, "compiled modules": _compiled_modules}
_PARTS = {
    "torch": _EAGER,
    "torch._dynamo": _COMPILER,
    "torch._inductor.codecache": {"compiled kernels": _compiled_kernels},
}
