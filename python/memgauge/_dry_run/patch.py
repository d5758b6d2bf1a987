"""Wraps a function for the rest of a dry run."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from memgauge._boot._memgauge_watch import after_import

Wrapper = Callable[..., Any]


def wrap(path: str, *aliases: str) -> Callable[[Wrapper], Wrapper]:
    """Replaces `module:name` or `module:Class.name`, as soon as the module has been imported.

    The decorated function gets the original, then the arguments. `aliases` are modules that may
    have imported the name already. A name that this version of the library lacks is passed over.
    """
    module, _, qualified = path.partition(":")
    *owners, name = qualified.split(".")

    def decorator(wrapper: Wrapper) -> Wrapper:
        def replace() -> None:
            owner: object = sys.modules[module]
            for part in owners:
                owner = getattr(owner, part, None)
            if (original := getattr(owner, name, None)) is None:
                return

            @functools.wraps(original)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            # A built-in function does not become a method where a class keeps it.
            plain = inspect.isbuiltin(original) and not owners
            new = staticmethod(replacement) if plain else replacement
            setattr(owner, name, new)
            for alias in aliases:
                if getattr(sys.modules.get(alias), name, None) is original:
                    setattr(sys.modules[alias], name, new)

        after_import(module, replace)
        return wrapper

    return decorator


def by_name(function: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, all as keywords."""
    return {**dict(zip(inspect.signature(function).parameters, args, strict=False)), **kwargs}
