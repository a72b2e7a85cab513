"""`phase`, as a block and as a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

from ._recorder import phase_begin, phase_end

Function = TypeVar("Function", bound=Callable[..., Any])


def _is_compiling() -> bool:
    """Whether torch.compile is reading this code. A call into the recorder would cut its graph in two."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and cast(Any, compiler).is_dynamo_compiling() is True


def phase(name: str) -> Phase:
    """A named phase of this thread: `with phase("forward"):`, or `@phase("forward")` on a function.

    A decorated generator or coroutine is in the phase only while it runs. A `with` block must not span a `yield` or
    an `await`. Inside code that torch.compile has compiled, a phase does nothing.
    """
    if not isinstance(name, str):
        raise TypeError(f'a phase needs a name, as in cuflow.phase("forward"), not a {type(name).__name__}')
    # torch.compile can resume after a graph break in this kind of block. With ours it would compile nothing.
    return cast(Phase, contextlib.nullcontext()) if _is_compiling() else Phase(name)


class Phase:
    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        if phase_begin is not None:
            phase_begin(self._name.encode("utf-8", "backslashreplace"))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if phase_end is not None:
            phase_end()

    def __call__(self, function: Function) -> Function:
        # Also when not recorded, so that recording never makes a program fail.
        if inspect.isasyncgenfunction(function):
            raise TypeError("cuflow.phase cannot decorate an async generator; decorate the functions that it calls")
        if not isinstance(function, (types.FunctionType, types.MethodType, types.BuiltinFunctionType)):
            raise TypeError("cuflow.phase decorates functions; put it directly above the `def`")
        if phase_begin is None:
            return function
        # The wrappers call `phase` anew, since torch.compile cannot enter one that was made beforehand.
        name = self._name

        def call(*args: Any, **keywords: Any) -> Any:
            with phase(name):
                return function(*args, **keywords)

        def generate(*args: Any, **keywords: Any) -> Any:
            paused = function(*args, **keywords)
            return (yield from paused if _is_compiling() else _resume_within(name, paused))

        async def wait(*args: Any, **keywords: Any) -> Any:
            return await _resume_within(name, function(*args, **keywords))

        is_generator, is_coroutine = inspect.isgeneratorfunction(function), inspect.iscoroutinefunction(function)
        wrapper = generate if is_generator else wait if is_coroutine else call
        wrapper.__code__ = _copy_for(wrapper.__code__, getattr(function, "__code__", None))
        return cast(Function, functools.wraps(function)(wrapper))


@functools.lru_cache(maxsize=1024)
def _copy_for(wrapper: types.CodeType, wrapped: types.CodeType | None) -> types.CodeType:
    """torch.compile gives up on code that it has compiled a few times, so functions must not share a wrapper's."""
    return wrapper.replace()


@types.coroutine
def _resume_within(name: str, paused: Generator[Any, Any, Any] | Coroutine[Any, Any, Any]) -> Any:
    """Like `yield from`, but leaves the phase at each pause, when the thread goes on to other work."""
    resume: Callable[[Any], Any] = paused.send
    message = None
    while True:
        try:
            # In a list that is emptied as it is yielded, so that no batch of data is held while paused.
            with phase(name):
                produced = [resume(message)]
        except StopIteration as end:
            return end.value
        finally:
            message = None
        try:
            resume, message = paused.send, (yield produced.pop())
        except BaseException as error:
            resume, message = paused.throw, error
