"""Keeps our own errors out of the user's job."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator
from types import TracebackType

from memgauge import _native

# What has failed before, perhaps in other words.
_warned: set[str] = set()


class harmless:
    """Turns an exception in the block into one warning, or with no `doing` into nothing.

    Exits, interrupts and whatever the job's own signal handlers raise are the job's, and pass.
    """

    def __init__(self, doing: str | None) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        # A panic in Rust arrives as a BaseException of a class that cannot be imported.
        ours = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not ours or _passes_through_a_signal_handler(traceback):
            return False
        if self._doing and self._doing not in _warned:
            _warned.add(self._doing)
            _native.warn_once(f"cannot {self._doing}: {error}; the job goes on")
        return True


def _passes_through_a_signal_handler(traceback: TracebackType | None) -> bool:
    """Python calls a handler with the frame that it interrupts, which becomes its caller."""
    while traceback is not None:
        frame = traceback.tb_frame
        given = inspect.getargvalues(frame)
        rest = given.locals.get(given.varargs or "")
        arguments = [*map(given.locals.get, given.args), *(rest if type(rest) is tuple else ())]
        if frame.f_back is not None and any(each is frame.f_back for each in arguments):
            return True
        traceback = traceback.tb_next
    return False


class OneThreadAtATime:
    """For work that may be skipped. A thread that finds another at it does not wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Gives whether this thread may do the work."""
        acquired = self._lock.acquire(blocking=False)
        try:
            yield acquired
        finally:
            if acquired:
                self._lock.release()
