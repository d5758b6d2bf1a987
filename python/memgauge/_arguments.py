"""Validates the user's arguments. Each error message begins with the argument's name."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import Any

from memgauge import _native
from memgauge._paths import Path


def whole(name: str, value: Any, least: int) -> int:
    message = f"{name} must be a whole number, {least} or more, not {value!r}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(message)
    if not least <= operator.index(value) < 1 << 63:
        raise ValueError(message)
    return operator.index(value)


def optional_whole(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole(name, value, least)


def optional_size(name: str, value: Any) -> int | None:
    try:
        return None if value is None else _native.parse_size(str(value))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def ranks(name: str, value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of ranks, like [0], not {value!r}")
    return tuple(whole(f"{name}: each rank", each, 0) for each in value)


def folder(name: str, value: Any) -> Path:
    """Returns the folder as an absolute path, because the job may change its working folder."""
    message = f"{name} must be the path of a folder, not {value!r}"
    if not isinstance(value, str | os.PathLike):
        raise TypeError(message)
    if not (text := os.fsdecode(value)) or "\0" in text:
        raise ValueError(message)
    return Path(os.path.abspath(os.path.expanduser(text)))


def wants_cpp_stacks(value: Any) -> bool:
    if value not in ("python", "all"):
        raise ValueError(f'stacks must be "python" or "all", not {value!r}')
    return bool(value == "all")
