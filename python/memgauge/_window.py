"""`memgauge.Window`."""

from __future__ import annotations

import signal as signals
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from memgauge import _arguments


@dataclass(frozen=True)
class Window:
    """Steps `first` to `last` of a session, both included, to be written as a PyTorch snapshot.

    Steps count from 1, and with no `last` the window ends with the session. Only `ranks` keep its
    events and write snapshots; by default all do. A snapshot holds the latest `max_events` events,
    or with None all of them. `signal`, such as `signal.SIGUSR2`, asks for one at any time. Avoid
    SIGUSR1: under Slurm, Lightning takes it as the order to requeue the job.
    """

    first: int = 1
    last: int | None = None
    _: KW_ONLY
    ranks: Sequence[int] | None = None
    max_events: int | None = 1_000_000
    signal: int | None = None

    def __post_init__(self) -> None:
        _arguments.optional_whole("last", self.last, _arguments.whole("first", self.first, 1))
        _arguments.optional_whole("max_events", self.max_events, 1)
        object.__setattr__(self, "ranks", _arguments.ranks("ranks", self.ranks))
        if self.ranks == ():
            raise ValueError("ranks must name a rank, or be None for all")
        if self.signal is not None and self.signal not in _spare_signals():
            raise ValueError(
                "signal must be signal.SIGUSR1, signal.SIGUSR2 or a real-time signal, as the "
                f"others have a meaning for the job, not {self.signal!r}"
            )


def _spare_signals() -> list[int]:
    named = [getattr(signals, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signals, name)]
    return [*named, *range(getattr(signals, "SIGRTMIN", 1), getattr(signals, "SIGRTMAX", 0) + 1)]
