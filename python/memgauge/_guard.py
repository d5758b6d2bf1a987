"""Keeps our own errors out of the user's job."""

from __future__ import annotations

from types import TracebackType

from memgauge import _native


class harmless:
    """Turns an exception in the block into one warning. Exits and interrupts pass."""

    def __init__(self, doing: str) -> None:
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
        if ours:
            _native.warn_once(f"cannot {self._doing}: {error}; the job goes on")
        return ours
