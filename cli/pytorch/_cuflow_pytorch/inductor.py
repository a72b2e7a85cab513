"""Marks the modules and the operator of each kernel that torch.compile's code launches.

Inductor writes a Python function that calls each kernel in turn. In memory, each call is put inside a `_Site`.
What is compiled and cached stays as it was, and a cached graph is marked like a new one.
"""

from __future__ import annotations

import ast
import bisect
import functools
import json
import re
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from . import marks, operators, recorder, say

# Each module's path and class, from the outside in.
Modules = tuple[tuple[str, str], ...]

_SOURCES = re.compile(r"Source Nodes: \[(.*?)\], Original ATen: \[(.*?)\]")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PATH_NOISE = re.compile(r"^[LG]\['\w+'\]|_modules|slice\(.*?\)|getattr|\bL\['\w+'\]")
_TYPES = {"bfloat16": "c10::BFloat16", "float16": "c10::Half", "float32": "float", "float64": "double", "int64": "long"}
_TYPES |= {"int32": "int", "int16": "short", "int8": "signed char", "uint8": "unsigned char"}
_CONVOLUTION = "bias", "stride", "padding", "dilation", "transposed", "output_padding", "groups"
_MAX_GRAPHS = 256


class _Graph:
    """The nodes of one of Dynamo's graphs. Inductor keeps their names and their stacks, even in its cache."""

    def __init__(self, nodes: Any = ()) -> None:
        self.root = type(marks.thread.compiling).__name__ if marks.thread.compiling is not None else ""
        self.by_name: dict[str, tuple[str, Modules]] = {}
        self.by_place: dict[str, set[Modules]] = {}
        for node in nodes:
            stack = node.meta.get("nn_module_stack", {}).values()
            modules = tuple((_plain_path(path), getattr(kind, "__name__", str(kind))) for path, kind in stack)
            self.by_name[node.name] = (place := _place(node.stack_trace)), modules
            self.by_place.setdefault(place, set()).add(modules)


# By the id of their compilation, which that of a backward pass shares.
_graphs: dict[str, _Graph] = {}


class _Thread(threading.local):
    open: tuple[bytes, ...] = ()


_thread = _Thread()


def noting_modules(call_compiler: Any) -> Any:
    @functools.wraps(call_compiler)
    def call_noting(self: Any, graph: Any, *args: Any, **keywords: Any) -> Any:
        if len(_graphs) >= _MAX_GRAPHS:
            del _graphs[next(iter(_graphs))]
        _graphs[_compilation()] = _Graph(graph.graph.nodes)
        return call_compiler(self, graph, *args, **keywords)

    return call_noting


def _compilation() -> str:
    return str(torch._guards.CompileContext.current_compile_id())


def _place(trace: str | None) -> str:
    return " ".join(map(":".join, _FRAME.findall(trace or "")))


def _plain_path(path: str) -> str:
    """`layers.0`, from `L['self']._modules['layers']._modules['0']` or `L['self'].layers[0]`."""
    return ".".join(re.findall(r"\w+", _PATH_NOISE.sub("", path)))


def marking_calls(load: Any) -> Any:
    @functools.wraps(load)
    def load_marked(key: str, path: str, linemap: Any = None, *args: Any, **keywords: Any) -> Any:
        module = load(key, path, linemap, *args, **keywords)
        if hasattr(module, "call") and not hasattr(module, "_cuflow_sites"):
            try:
                _mark(module, path, linemap or [])
            except Exception as cause:
                say(f"cannot mark the kernels of a compiled graph: {cause!r}")
        return module

    return staticmethod(load_marked)


def _mark(module: Any, path: str, linemap: list[tuple[int, str | None]]) -> None:
    with open(path, encoding="utf-8") as file:
        source = file.read()
    rewriter = _Rewriter(source, linemap)
    module._cuflow_sites, module._cuflow_leave = rewriter.sites, _enter
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and re.fullmatch(r"call|partition_\d+", node.name):
            function = getattr(module, node.name)
            guard: Any = ast.parse("try: pass\nfinally: _cuflow_leave(())").body[0]
            guard.body = [rewriter.visit(statement) for statement in node.body]
            node.body = [guard]
            code = compile(ast.fix_missing_locations(ast.Module([node], [])), path, "exec")
            inner = next(it for it in code.co_consts if isinstance(it, types.CodeType))
            getattr(function, "__func__", function).__code__ = inner


class _Rewriter(ast.NodeTransformer):
    def __init__(self, source: str, linemap: list[tuple[int, str | None]]) -> None:
        self.sites: list[_Site] = []
        self._lines, self._linemap = source.split("\n"), linemap
        self._graph = _graphs.get(_compilation()) or next(reversed(_graphs.values()), _Graph())
        self._starts = [line for line, _ in linemap]
        self._is_backward = "_backward" in self._lines[0]
        self._has_fixed_shapes = not re.search(r"^ +[su]\d+ = ", source, re.MULTILINE)

    def visit_Call(self, call: ast.Call) -> ast.Call:
        callee = ast.unparse(call.func)
        if callee.startswith("extern_kernels."):
            operator = "aten::" + callee.split(".")[1]
        elif callee.startswith("torch.ops.") and not callee.startswith("torch.ops.inductor"):
            operator = "::".join(callee.split(".")[2:4])
        elif re.fullmatch(r"\w+\.run|cpp_fused\w*", callee):
            operator = callee.removesuffix(".run")
        else:
            return call
        place, modules = self._origin(call.lineno)
        self.sites.append(_Site(operator, self._ranges(modules), place.rpartition(" ")[2], self._has_fixed_shapes))
        site: Any = ast.parse(f"_cuflow_sites[{len(self.sites) - 1}]", mode="eval").body
        for node in ast.walk(site):
            ast.copy_location(node, call)
        return ast.copy_location(ast.Call(site, [call.func, *call.args], call.keywords), call)

    def _origin(self, line: int) -> tuple[str, Modules]:
        """That of the last node that the kernel fuses. If several could be that, the modules that they share."""
        before = bisect.bisect_right(self._starts, line)
        # Code that is cut up for CUDA graphs has no stacks.
        place = _place(self._linemap[before - 1][1]) if before else ""
        comment = next(filter(None, map(_SOURCES.search, reversed(self._lines[max(line - 8, 0) : line]))), None)
        names, fused = (comment[1].split(", "), comment[2]) if comment else ([], "")
        if self._is_backward:
            # Its own nodes are named after their operators, and so may be like unrelated ones of the forward pass.
            names = [name for name in names if f"aten.{name.rstrip('_0123456789')}," not in f"{fused},"]
        named = [self._graph.by_name[name] for name in names if name in self._graph.by_name]
        named = [node for node in named if node[0] == place or place not in self._graph.by_place or not place]
        if named:
            return named[-1]
        shared: list[tuple[str, str]] = []
        for level in zip(*self._graph.by_place.get(place, ()) if place else ()):
            paths, kinds = map(set, zip(*level))
            if len(kinds) > 1:
                break
            shared.append((paths.pop() if len(paths) == 1 else "", kinds.pop()))
        return place, tuple(shared)

    def _ranges(self, modules: Modules) -> tuple[bytes, ...]:
        names: list[bytes] = []
        outer, suffix = "", " backward" * self._is_backward
        if self._is_backward and self._graph.root and not (modules and modules[0][1] == self._graph.root):
            modules = ("", self._graph.root), *modules
        for path, kind in modules:
            # The compiled module itself is marked as it is called.
            if path or names or self._is_backward or kind != self._graph.root:
                own = path.removeprefix(outer).lstrip(".") or "module"
                names.append(f"{own} ({kind}){suffix}".encode("utf-8", "backslashreplace"))
            outer = path
        return tuple(names)


def _enter(ranges: tuple[bytes, ...]) -> None:
    before, shared = _thread.open, 0
    while shared < min(len(before), len(ranges)) and before[shared] == ranges[shared]:
        shared += 1
    for _ in before[shared:]:
        recorder.end()
    for name in ranges[shared:]:
        recorder.begin(name)
    _thread.open = ranges


class _Site:
    def __init__(self, operator: str, ranges: tuple[bytes, ...], source: str, has_fixed_shapes: bool) -> None:
        self._operator, self._ranges, self._source = operator, ranges, source
        self._has_fixed_shapes, self._name = has_fixed_shapes, b""

    def __call__(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if marks.thread.is_quiet:
            return function(*args, **keywords)
        ranges = self._ranges[: marks.thread.inside[1]]
        if ranges != _thread.open:
            _enter(ranges)
        if not (self._name and self._has_fixed_shapes):
            self._name = self._describe(args, keywords)
        try:
            recorder.begin(self._name)
            if not operators.is_on():
                return function(*args, **keywords)
            with operators.hidden():
                return function(*args, **keywords)
        finally:
            recorder.end()

    def _describe(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> bytes:
        """As `emit_nvtx` names an operator's range, with the lists that only torch.profiler has."""
        if self._operator == "aten::convolution":
            args = *args, *map(keywords.get, _CONVOLUTION[len(args) - 2 :])
        elif "attention" in self._operator:
            args = _with_defaults(self._operator, args, keywords)
        columns = [_describe_input(argument) for argument in args[:24]]
        sizes, strides, kinds, values = (json.dumps([column[at] for column in columns]) for at in range(4))
        lists = f"sizes = {sizes}, input_op_ids = [], strides = {strides}, types = {kinds}, values = {values}"
        return f"{self._operator}, op_id = 0, {lists}, source = {self._source}".encode("utf-8", "backslashreplace")


def _with_defaults(operator: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    namespace, _, name = operator.partition("::")
    default = getattr(getattr(getattr(torch.ops, namespace, None), name, None), "default", None)
    rest = default._schema.arguments[len(args) :] if default else ()
    return *args, *(keywords.get(parameter.name, parameter.default_value) for parameter in rest)


def _describe_input(value: Any) -> tuple[list[int], list[int], str, str]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        kind = str(value.dtype).removeprefix("torch.")
        kind = _TYPES.get(kind, kind.replace("float8", "c10::Float8"))
        return list(value.shape), list(value.stride()), kind, ""
    is_plain = (
        isinstance(value, (int, float)) or isinstance(value, (list, tuple)) and all(type(it) is int for it in value)
    )
    return [], [], "", (str(list(value) if isinstance(value, tuple) else value) if is_plain else "")
