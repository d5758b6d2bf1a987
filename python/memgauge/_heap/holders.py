"""Searches for the variable that holds tensors whose number grows from step to step."""

from __future__ import annotations

import collections
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from memgauge import _native
from memgauge._adapters import ipython, pytorch
from memgauge._heap import object_paths
from memgauge._heap.variables import is_library, running_frames

_MAX_NODES = 300_000
_MAX_LABELLED_TENSORS = 64

# The holders that are found in loops are numbered from here, apart from those found in steps.
_FIRST_NUMBER_IN_LOOPS = 101

# A variable's name, file and value.
Variable = tuple[str, str, Any]


def find_holders(search: _native.HolderSearch, step: int, in_loop: bool) -> bool:
    """Takes a census after a step or a loop's iteration, and returns whether it found growth."""
    variables = list(_variables())
    keyed = [(hash((name, file)), value) for name, file, value in variables]
    with pytorch.plain_tensors():
        # Threads that run the same function have variables with the same name. These can look like
        # one variable that has grown, although none of its objects has. Such a result has an empty
        # chain of objects, so drop it.
        found = [it for it in search.take_census(keyed, torch.Tensor, _measure) if it[1]]
        first = _FIRST_NUMBER_IN_LOOPS if in_loop else 1
        when = f"{'iteration' if in_loop else 'step'} {step:,}"
        for number, (variable, chain, tensors, nodes) in enumerate(found, first):
            name, file, _ = variables[variable]
            holder = _describe(name, file, chain, len(tensors), nodes, when)
            _native.set_fact(None, f"holder/{number}", holder)
            queues = [it for it in chain if isinstance(it, collections.deque)]
            max_len = queues[-1].maxlen if queues else None
            _native.set_fact(None, f"max_len/{number}", str(max_len or ""))
            blocks = (
                it[:3] for each in tensors[-_MAX_LABELLED_TENSORS:] for it in pytorch.storages(each)
            )
            _native.label([(block, "held", str(number), None, None) for block in blocks])
    return bool(found)


def _describe(name: str, file: str, chain: list[Any], tensors: int, nodes: int, when: str) -> str:
    if len(chain) > 1 and object_paths.is_internal_container(chain[-2], chain[-1]):
        chain = chain[:-1]
    name, file, chain = _from_nearest_global(name, file, chain)
    path, _ = object_paths.PathWriter().write(name, chain)
    home = "the notebook" if ipython.cell_name(file) else os.path.basename(file)
    place = f" in {home}" if file else ""
    if isinstance(chain[-1], torch.Tensor):
        return f"`{path}`, a tensor{place}" + (
            f", holding a graph of {nodes:,} nodes at {when}" if nodes else ""
        )
    kind = object_paths.name_of(chain[-1])
    article = "an" if kind[:1].lower() in "aeio" else "a"
    graphs = " and their graphs" if nodes else ""
    return f"`{path}`, {article} {kind}{place}, holding {tensors:,} tensors{graphs} at {when}"


def _from_nearest_global(name: str, file: str, chain: list[Any]) -> tuple[str, str, list[Any]]:
    """Any function of a script leads to its globals, but those are known by their own names."""
    for at, names in reversed(list(enumerate(chain[:-1]))):
        if type(names) is dict and "__builtins__" in names and names.get("__name__") == "__main__":
            key = next((key for key, it in names.copy().items() if it is chain[at + 1]), None)
            if key is not None:
                return key, str(names.get("__file__", "")), chain[at + 1 :]
    return name, file, chain


def _variables() -> Iterator[Variable]:
    """Yields the job's variables. The user's own come first, so that they win a tie.

    If two reference chains are equally long, the search reports the first.
    """
    frames = sorted(running_frames(), key=lambda it: is_library(it[0].f_code.co_filename))
    for frame, names in frames:
        file = frame.f_code.co_filename
        # A library's `*args` and `**kwargs` only pass on what a variable of the job holds.
        passed_on = inspect.getargs(frame.f_code)[1:] if is_library(file) else ()
        yield from ((name, file, it) for name, it in names.items() if name not in passed_on)
        if not is_library(file):
            yield from ((name, file, value) for name, value in frame.f_globals.copy().items())
    for name, module in sys.modules.copy().items():
        yield name, "", module


def _measure(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """Returns each tensor's bytes, and its count of autograd nodes that no earlier tensor has."""
    sizes = []
    seen: set[object] = set()
    for tensor in tensors:
        before, unvisited = len(seen), [pytorch.node_of(tensor)]
        while unvisited and len(seen) < _MAX_NODES:
            if (node := unvisited.pop()) is not None and node not in seen:
                seen.add(node)
                unvisited.extend(each for each, _ in node.next_functions)
        sizes.append((sum(it[3] for it in pytorch.storages(tensor)), len(seen) - before))
    return sizes
