"""Puts the replacements into a NeMo recipe, which names the originals."""

from __future__ import annotations

import importlib
from typing import Any, TypeVar

from memgauge.compat.nemo._collection import GarbageCollectionCallback
from memgauge.compat.nemo._monitor import MemoryMonitor
from memgauge.compat.nemo._profile import MemoryProfileCallback

_Recipe = TypeVar("_Recipe")

_REPLACEMENTS = {
    it.__name__: it for it in (GarbageCollectionCallback, MemoryMonitor, MemoryProfileCallback)
}


def replace_callbacks(recipe: _Recipe) -> _Recipe:
    """Swaps NeMo's three memory callbacks for their replacements, anywhere in `recipe`.

    `recipe` is a `run.Partial` or a `run.Config`. It is changed in place, and returned. The
    callbacks keep their arguments.
    """
    fiddle: Any = importlib.import_module("fiddle")
    if not isinstance(recipe, fiddle.Buildable):
        raise TypeError(f"recipe must be a run.Partial or a run.Config, not {recipe!r}")
    for part, _ in list(importlib.import_module("fiddle.daglish").iterate(recipe)):
        named = fiddle.get_callable(part) if isinstance(part, fiddle.Buildable) else None
        is_nemos = getattr(named, "__module__", "").startswith("nemo.lightning.")
        if is_nemos and (replacement := _REPLACEMENTS.get(getattr(named, "__name__", ""))):
            fiddle.update_callable(part, replacement)
    return recipe
