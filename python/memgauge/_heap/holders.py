"""When tensors pile up from step to step, looks once for the variable that holds them."""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from memgauge import _native
from memgauge._adapters import pytorch
from memgauge._heap import object_paths

_MAX_NODES = 300_000
_LABELLED = 64

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

# Its name, its file and its value.
Variable = tuple[str, str, Any]


def look(search: _native.HolderSearch, step: int) -> None:
    variables = list(_variables())
    keyed = [(hash((name, file)), value) for name, file, value in variables]
    with pytorch.plain_tensors():
        # Threads that run the same function have variables of the same name. Those can look like
        # one variable that has grown, though no object below it has.
        found = [it for it in search.take_census(keyed, torch.Tensor, _weigh) if it[1]]
        for number, (variable, way, tensors, nodes) in enumerate(found, 1):
            name, file, _ = variables[variable]
            holder = _describe(name, file, way, len(tensors), nodes, step)
            _native.set_fact(None, f"holder/{number}", holder)
            blocks = (it[:3] for each in tensors[-_LABELLED:] for it in pytorch.storages(each))
            _native.label([(*block, "held", str(number)) for block in blocks])


def _describe(name: str, file: str, way: list[Any], tensors: int, nodes: int, step: int) -> str:
    if len(way) > 1 and object_paths.is_plumbing(way[-2], way[-1]):
        way = way[:-1]
    path = name + "".join(how for _, how in object_paths.links(way))
    place = f" in {os.path.basename(file)}" if file else ""
    if isinstance(way[-1], torch.Tensor):
        return f"`{path}`, a tensor{place}" + (
            f", holding a graph of {nodes:,} nodes at step {step:,}" if nodes else ""
        )
    kind = object_paths.name_of(way[-1])
    article = "an" if kind[:1].lower() in "aeio" else "a"
    graphs = " and their graphs" if nodes else ""
    return (
        f"`{path}`, {article} {kind}{place}, holding {tensors:,} tensors{graphs} at step {step:,}"
    )


def _variables() -> Iterator[Variable]:
    """The user's own first, as of two ways of one length the first is taken."""
    frames = [*_callers(sys._getframe(1)), *_native.frames_of_other_threads()]
    frames = [it for it in frames if not it.f_code.co_filename.startswith(_OURS)]
    frames.sort(key=lambda it: it.f_code.co_filename.startswith(_LIBRARIES))
    for frame in frames:
        file = frame.f_code.co_filename
        yield from ((name, file, value) for name, value in _locals(frame).items())
        if not file.startswith(_LIBRARIES):
            yield from ((name, file, value) for name, value in frame.f_globals.copy().items())
    for name, module in sys.modules.copy().items():
        yield name, "", module


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before 3.13, asking leaves a copy in the frame, which would keep this step's tensors."""
    shared = _native.locals_of(frame)
    own = dict(shared)
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # The frame, the name above and the argument. A fourth would be the job's own `locals()`.
    if sys.version_info < (3, 13) and is_function and sys.getrefcount(shared) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            if frame.f_trace is None:
                shared.pop(name, None)
    return own


def _weigh(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """The bytes of each, and the nodes of its graph that no earlier one has."""
    weights = []
    seen: set[object] = set()
    for tensor in tensors:
        before, unvisited = len(seen), [tensor.grad_fn]
        while unvisited and len(seen) < _MAX_NODES:
            if (node := unvisited.pop()) is not None and node not in seen:
                seen.add(node)
                unvisited.extend(each for each, _ in node.next_functions)
        weights.append((sum(it[3] for it in pytorch.storages(tensor)), len(seen) - before))
    return weights
