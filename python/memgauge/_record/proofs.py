"""Tries the private interfaces that the native recorder relies on, before it relies on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from memgauge import _native


@functools.cache
def doubt_about_stacks() -> str | None:
    """Why Python's frames cannot be read natively, or None if they can."""

    def generator() -> Iterator[str | None]:
        yield _native.prove_stacks()

    # Between them: a generator, a call from C, and names of each width that Python stores.
    call: Callable[[], str | None] = functools.partial(next, generator())
    for name in ("é", "\u4e2d", "\U0001f600"):
        call = functools.partial(_renamed(name), call)
    return call()


def _renamed(name: str) -> Callable[[Callable[[], str | None]], str | None]:
    def relay(call: Callable[[], str | None]) -> str | None:
        return call()

    relay.__code__ = relay.__code__.replace(co_name=name)
    return relay


@functools.cache
def doubt_about_cpu_hooks() -> str | None:
    """Why the CPU allocator cannot be heard, or None if it can."""
    from memgauge._adapters import pytorch

    return _native.prove_cpu_hooks(pytorch.make_and_free_a_tensor)


def missing() -> list[str]:
    """What a capture of this process will lack, as sentences."""
    if doubt := doubt_about_cpu_hooks():
        return [
            f"CPU allocations and their stacks are not recorded, because {doubt}. Live tensors are "
            "counted between steps instead, so the peaks within a step are missing."
        ]
    if doubt := doubt_about_stacks():
        return [
            f"Python stacks are missing on the CPU, because {doubt}. Allocations are recorded "
            "without them."
        ]
    return []
