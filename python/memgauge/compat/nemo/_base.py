"""The base class of the replacements, through which NeMo saves them with a checkpoint."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from memgauge._adapters import lightning_support


def _bases() -> list[type]:
    """NeMo pickles a callback that is no `IOMixin`, and then refuses to load a class of ours."""
    try:
        return [importlib.import_module("nemo.lightning.io").IOMixin]
    except Exception:
        return []


if TYPE_CHECKING:
    _Callback = lightning_support.Callback
else:

    class _Callback(lightning_support.Callback, *_bases()):
        pass


class Callback(_Callback):
    def io_transform_args(self, init_fn: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Gives NeMo the constructor's arguments to save.

        The defaults are among them, because NeMo takes a single argument for the path of a pickle.
        """
        arguments = inspect.signature(init_fn).bind(self, *args, **kwargs)
        arguments.apply_defaults()
        return {name: _plain(it) for name, it in arguments.arguments.items() if it is not self}


def _plain(value: Any) -> Any:
    """NeMo pickles all arguments if one of them is of a type that JSON lacks."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, str) and iter(value) is not value:
        return list(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
