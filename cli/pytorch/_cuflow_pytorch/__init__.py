"""Waits for the program to import PyTorch, and hooks it then. Until then it costs next to nothing."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_WATCHED = ("torch", "torch._dynamo", "torch._inductor.codecache")


def watch_imports() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    _announce_hooks()
    os.register_at_fork(after_in_child=_announce_hooks)
    for name in _WATCHED:
        # A .pth file, which runs before us, may have imported it already.
        if name in sys.modules:
            _hook(name)


def _announce_hooks() -> None:
    """The recorder warns of a Python that has not set this variable. `putenv` leaves `os.environ` unchanged."""
    os.putenv("CUFLOW_PYTORCH_PID", str(os.getpid()))


def say(text: str) -> None:
    """Does not use `warnings`, which the program may have turned into errors."""
    if sys.stderr is not None:
        sys.stderr.write(f"cuflow: --pytorch {text}\n")


def _hook(name: str) -> None:
    try:
        from . import hooks

        hooks.after_import(name)
    except Exception as cause:
        say(f"cannot mark {name}: {cause!r}")


class _Finder:
    """Finds nothing itself. It wraps the loader of what the other finders find."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Another tool's finder may ask all the others in the same way.
        if name not in _WATCHED or self._is_asking:
            return None
        self._is_asking = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _hook(self._spec.name)
