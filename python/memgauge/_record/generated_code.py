"""Records which of the user's lines and layers each part of Inductor's generated code stands for.

The generated code names Dynamo's nodes in a comment above each kernel, and those have the stack and
the layer. Inductor keeps a stack for each kernel too. If the code came from its cache, that stack
may be from an older version of the script, or from another script with the same graph.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memgauge import _native
from memgauge._adapters import pytorch
from memgauge._boot._memgauge_import_hook import after_import
from memgauge._guard import catch_errors
from memgauge._paths import Path

_ACTION = "find the lines and layers of compiled code"
_GRAPHS = "torch._dynamo.output_graph"

# A capture repeats its facts, so these may take only this share of its size cap.
_CAP_SHARE = 256
# A fact must fit into one record of a capture.
_FACT_BYTES = 8000

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_ALLOCATION = re.compile(r"= (empty_strided|empty_generic|torch\.ops\.|extern_kernels\.)")
_SOURCE_NODES = re.compile(r"Source Nodes: \[(.*?)\]")

# The file, the line and the function.
_Frame = tuple[str, int, str]
# The outermost frame comes first.
_Stack = tuple[_Frame, ...]


@dataclass
class _Graph:
    # The stack and the layer of each node, by its name.
    nodes: dict[str, tuple[_Stack, str]]
    # Where the frames that the cached code names are now.
    moved: dict[_Frame, _Frame] = field(default_factory=dict)

    def learn_moves(self, kernels: list[_Kernel]) -> None:
        """A forward kernel has the stack of its last node."""
        current = {stack for stack, _ in self.nodes.values()}
        for kernel in (it for it in kernels if it.stack not in current):
            found = [self.nodes[name][0] for name in kernel.names if name in self.nodes]
            functions = [name for *_, name in kernel.stack]
            if found and [name for *_, name in found[-1]] == functions:
                self.moved.update(zip(kernel.stack, found[-1], strict=True))

    def origin(self, kernel: _Kernel) -> tuple[_Stack, str]:
        """Not every name in a comment is Dynamo's, so a node must have the kernel's stack."""
        stack = tuple(map(self._now, kernel.stack))
        nodes = filter(None, map(self.nodes.get, reversed(kernel.names)))
        return next((it for it in nodes if it[0] == stack), (stack, ""))

    def _now(self, frame: _Frame) -> _Frame:
        """A line is taken to have moved with the nearest known line of its function."""
        file, line, name = frame
        known = (it for it in self.moved if (it[0], it[2]) == (file, name))
        if (near := min(known, key=lambda it: abs(it[1] - line), default=None)) is None:
            return frame
        return self.moved[near][0], self.moved[near][1] + line - near[1], name


class _Kernel(NamedTuple):
    """The generated lines that allocate a kernel's buffers and launch it."""

    start: int
    end: int
    stack: _Stack
    names: list[str]
    allocates: bool


class GeneratedCode:
    def __init__(self) -> None:
        # A backward graph finds its forward graph by the stacks that the two share.
        self._graphs: dict[_Stack, _Graph] = {}
        self._recorded: set[str] = set()
        self._bytes_left = self._file_count = 0
        self._undo: pytorch.Undo | None = None
        self._is_waiting = False

    def start(self, size_cap: int) -> None:
        """Called for each new capture, which has none of the earlier facts."""
        self._recorded, self._file_count = set(), 0
        self._bytes_left = size_cap // _CAP_SHARE
        self.record_new_files()
        if not (self._undo or self._is_waiting):
            self._is_waiting = True
            after_import(_GRAPHS, self._hook)

    def stop(self) -> None:
        self._bytes_left, self._graphs = 0, {}
        if self._undo:
            self._undo()
            self._undo = None

    def _hook(self) -> None:
        self._is_waiting = False
        if self._bytes_left > 0:
            graphs = getattr(sys.modules[_GRAPHS], "OutputGraph", None)
            self._undo = pytorch.after_method(graphs, "call_user_compiler", self._compiled)

    def _compiled(self, _: object, module: Any = None, *__: object) -> None:
        with catch_errors(_ACTION):
            nodes = module.graph.nodes if self._bytes_left > 0 else ()
            graph = _Graph({it.name: (_stack(it.stack_trace), _layer(it)) for it in nodes})
            self._graphs.update((stack, graph) for stack, _ in graph.nodes.values() if stack)
            self.record_new_files(graph)

    def record_new_files(self, graph: _Graph | None = None) -> None:
        """A backward graph is compiled at its first use, so this is also called after each step."""
        cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
        line_maps = getattr(cache, "linemaps", {})
        if len(line_maps) == self._file_count or self._bytes_left <= 0:
            return
        self._file_count = len(line_maps)
        for path, line_map in line_maps.copy().items():
            if line_map and path not in self._recorded and self._bytes_left > 0:
                self._recorded.add(path)
                # The job may have emptied Inductor's cache.
                with catch_errors(_ACTION), contextlib.suppress(FileNotFoundError):
                    self._record(Path(path), graph, *line_map)

    def _record(
        self, path: Path, graph: _Graph | None, starts: tuple[int, ...], traces: tuple[str, ...]
    ) -> None:
        source = path.read_text(encoding="utf-8")
        is_backward, lines, kernels = "tangents_" in source, source.split("\n"), []
        for start, end, trace in zip(starts, (*starts[1:], len(lines) + 1), traces, strict=True):
            code = "\n".join(lines[start - 1 : end - 1])
            names = ", ".join(_SOURCE_NODES.findall(code)).split(", ")
            if stack := _stack(trace):
                kernels.append(_Kernel(start, end, stack, names, bool(_ALLOCATION.search(code))))
        if is_backward or not graph:
            graph = next(filter(None, (self._graphs.get(it.stack) for it in kernels)), _Graph({}))
        else:
            graph.learn_moves(kernels)
            self._graphs.update((kernel.stack, graph) for kernel in kernels)
        origins = [(it.start, it.end, *graph.origin(it)) for it in kernels if it.allocates]
        for number, text in enumerate(_facts(origins, is_backward)):
            self._bytes_left -= len(text)
            if self._bytes_left >= 0:
                _native.set_fact(None, f"generated/{path.name}/{number}", text)


def _facts(origins: list[tuple[int, int, _Stack, str]], is_backward: bool) -> Iterator[str]:
    frames: dict[_Frame, int] = {}
    rows = [
        (start, end, [frames.setdefault(frame, len(frames)) for frame in stack], layer)
        for start, end, stack, layer in origins
    ]
    fact = {"is_backward": is_backward, "frames": list(frames), "lines": rows}
    if rows and len(text := json.dumps(fact, separators=(",", ":"))) <= _FACT_BYTES:
        yield text
    elif half := len(origins) // 2:
        yield from _facts(origins[:half], is_backward)
        yield from _facts(origins[half:], is_backward)


def _stack(trace: str | None) -> _Stack:
    return tuple((file, int(line), name) for file, line, name in _FRAME.findall(trace or ""))


def _layer(node: Any) -> str:
    """Turns a path like `L['self']._modules['blocks'][3].mlp` into `self.blocks.3.mlp Mlp`."""
    if not (modules := node.meta.get("nn_module_stack")):
        return ""
    expression, kind = next(reversed(modules.values()))
    skipped = ("L", "G", "getattr", "_modules", *pytorch.WRAPPED_ATTRIBUTES)
    path = ".".join(word for word in re.findall(r"\w+", expression) if word not in skipped)
    return f"{path} {getattr(kind, '__name__', '')}"
