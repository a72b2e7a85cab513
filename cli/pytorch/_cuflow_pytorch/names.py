"""What to call an optimiser, and a module: its attribute path from the module that calls it, and its class.

Nothing is stored on a model, so it pickles and copies as before.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

# DDP, torch.compile, FSDP and checkpointing hold the real module under these names. They use up no depth.
_WRAPPED = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

# By the id of a descendant: its class, its name, and how many levels it counts for.
Table = dict[int, tuple[type, bytes, int]]

_tables: dict[int, tuple[Table, weakref.ref[Any]]] = {}
# By the id of each optimiser that is alive and has stepped.
_optimizers: dict[int, tuple[bytes, weakref.ref[Any]]] = {}


def titled(what: str, thing: object) -> bytes:
    return f"{what} ({type(thing).__name__})".encode("utf-8", "backslashreplace")


def of_optimizer(optimizer: object) -> bytes:
    """The second of a class is `optimizer (Adam 2)`, so that a GAN's two turns are not taken for two steps."""
    key = id(optimizer)
    if key not in _optimizers:
        first, taken = titled("optimizer", optimizer), {name for name, _ in tuple(_optimizers.values())}
        name, numbers = first, itertools.count(2)
        while name in taken:
            name = b"%s %d)" % (first[:-1], next(numbers))
        _optimizers[key] = name, weakref.ref(optimizer, functools.partial(_optimizers.pop, key))
    return _optimizers[key][0]


def of_batch(module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bytes | None:
    """A pass of a language model of `transformers` that generates, in the words of SGLang's ranges."""
    if not type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")) or keywords["past_key_values"] is None:
        return None
    shape: Any = getattr(args[0] if args else keywords.get("input_ids"), "shape", ())
    if len(shape) != 2:
        return None
    requests, length = shape
    return (
        b"step[DECODE bs=%d]" % requests
        if length == 1
        else b"step[EXTEND bs=%d toks=%d]" % (requests, requests * length)
    )


def describe(module: Any, caller: Any) -> tuple[bytes, int]:
    """Its name and the levels that it counts for."""
    kind, name, levels = (_tables.get(id(caller)) or _index_descendants(caller))[0].get(id(module), (None, b"", 0))
    # Otherwise it is no part of its caller, or was put there since.
    return (name, levels) if kind is type(module) else (titled("forward", module), 1)


def _index_descendants(caller: Any) -> tuple[Table, weakref.ref[Any]]:
    table: Table = {}
    # Breadth first, so that a shared module has its shortest path.
    waiting = [("", caller)]
    for prefix, parent in waiting:
        children = getattr(parent, "_modules", {})
        for key, child in tuple(children.items()):
            if child is not None and id(child) not in table:
                table[id(child)] = type(child), titled(f"{prefix}{key}", child), int(key not in _WRAPPED)
                waiting.append((f"{prefix}{key}.", child))
    return _tables.setdefault(id(caller), (table, weakref.ref(caller, functools.partial(_tables.pop, id(caller)))))
