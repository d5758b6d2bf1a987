"""`memgauge.Session`."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Literal

from memgauge import _native
from memgauge._guard import harmless

if TYPE_CHECKING:
    from memgauge._recorder import Recording


class Session:
    """Records this process's tensor memory into a capture in the folder `out`.

    ```
    with memgauge.Session("runs/mem") as session:
        for batch in loader:
            train_step(batch)
            metrics = session.step()
    ```

    Give every rank the same folder: each process makes a file of its own. `max_size` bounds that
    file, in bytes or as text like "256MiB". `stacks="all"` adds C++ frames on an accelerator, at
    a far higher cost.

    A bad argument raises here. After that nothing does: a failure prints one warning, and the job
    goes on.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        max_size: int | str = _native.DEFAULT_SIZE_CAP,
        stacks: Literal["python", "all"] = "python",
    ) -> None:
        if not isinstance(out, str | os.PathLike):
            raise TypeError(f"out must be the path of a folder, not {out!r}")
        if not os.fspath(out) or "\0" in os.fspath(out):
            raise ValueError(f"out must be the path of a folder, not {out!r}")
        try:
            self._size_cap = _native.parse_size_cap(str(max_size))
        except ValueError as error:
            raise ValueError(f"max_size: {error}") from None
        if stacks not in ("python", "all"):
            raise ValueError(f'stacks must be "python" or "all", not {stacks!r}')
        self._cpp_stacks = stacks == "all"
        self._out = Path(os.path.abspath(os.path.expanduser(out)))
        self._open = False
        self._recording: Recording | None = None

    def start(self) -> Session:
        """Starts recording, for code that cannot use `with`. Does nothing if already started."""
        if self._open:
            return self
        self._open = True
        with harmless(f"record into {self._out}"):
            # First, since under `memgauge run` importing torch imports the module below.
            importlib.import_module("torch")
            from memgauge._recorder import recorder

            self._recording = recorder.open(self._out, self._size_cap, self._cpp_stacks)
        return self

    def step(self) -> dict[str, float]:
        """Ends a step, and gives its `memory/*` metrics, in decimal gigabytes.

        Without this call, each optimizer update ends a step.
        """
        if not self._open:
            _native.warn_once("step() does nothing outside `with Session(...)` or before start()")
        if self._recording is not None:
            with harmless("record a step"):
                return self._recording.step()
        return {}

    def close(self) -> None:
        """Stops recording and finishes the capture. The end of the process does so too."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Session:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recording, self._recording, self._open = self._recording, None, False
        if recording is not None:
            with harmless("close the capture"):
                recording.release(error)
