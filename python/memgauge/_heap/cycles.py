"""Puts a reference cycle into words. It runs inside a collection."""

from __future__ import annotations

from typing import Any

import torch

from memgauge._adapters import pytorch
from memgauge._heap import object_paths

_MAX_LINKS = 8


def tensors(objects: list[Any]) -> list[tuple[int, int, int]]:
    """The place of each tensor among `objects`, with the address and the size of its storage."""
    found, seen = [], set()
    with pytorch.plain_tensors():
        for place, each in enumerate(objects):
            if issubclass(type(each), torch.Tensor):
                for _, _, address, size in pytorch.storages(each)[:1] or [("", 0, 0, 0)]:
                    found.append((place, address, 0 if address in seen else size))
                    seen.add(address)
    return found


def describe(ring: list[Any], tail: list[Any]) -> str:
    """As in "`Probe.callback -> method -> Probe`, holding `.hidden`"."""
    # It starts at something that the user wrote, and not inside its plumbing.
    for _ in ring:
        if not object_paths.is_plumbing(ring[-1], ring[0]):
            break
        ring, tail = [ring[-1], *ring[:-1]], [ring[0], *tail]
    links = [
        object_paths.name_of(owner) + how for owner, how in object_paths.links([*ring, ring[0]])
    ]
    if len(links) > _MAX_LINKS:
        links[_MAX_LINKS // 2 : -_MAX_LINKS // 2] = ["..."]
    loop = " -> ".join([*links, object_paths.name_of(ring[0])])
    held = "".join(how for _, how in object_paths.links([ring[0], *tail])[:_MAX_LINKS])
    held = held.removeprefix(object_paths.CAPTURES).removeprefix(object_paths.VARIABLE)
    return f"`{loop}`" + (f", holding `{held}`" if held else "")
