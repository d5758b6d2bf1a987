"""`memgauge.Session`."""

from __future__ import annotations

import contextlib
import importlib
import os
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Literal

from memgauge import _arguments, _native
from memgauge._gc import plan
from memgauge._guard import harmless
from memgauge._window import Window

if TYPE_CHECKING:
    from memgauge._gc.driver import Driver
    from memgauge._record.recorder import Recorder, Recording
    from memgauge._windows.snapshots import Snapshots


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

    With `gc="auto"`, or a number of steps, all ranks run Python's collector at the same steps, and
    not whenever each happens to. A `GcSchedule` has more options.

    With `aggregate_every=N`, every Nth `step()` runs one collective on the default process group,
    so all ranks must make the same calls. A `window` of steps is written as a PyTorch snapshot.

    A bad argument raises here. After that nothing does: a failure prints one warning, and the job
    goes on.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        gc: int | Literal["auto"] | plan.GcSchedule | None = None,
        aggregate_every: int | None = None,
        window: Window | None = None,
        max_size: int | str = _native.DEFAULT_SIZE_CAP,
        stacks: Literal["python", "all"] = "python",
    ) -> None:
        self._out = _arguments.folder("out", out)
        self._gc = plan.of_argument(gc)
        self._aggregate_every = _arguments.optional_whole("aggregate_every", aggregate_every, 1)
        if not isinstance(window, Window | None):
            raise TypeError(f"window must be like memgauge.Window(10, 12), not {window!r}")
        self._window = window
        try:
            self._size_cap = _native.parse_size_cap(str(max_size))
        except ValueError as error:
            raise ValueError(f"max_size: {error}") from None
        self._cpp_stacks = _arguments.wants_cpp_stacks(stacks)
        self._open = False
        self._steps = 0
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None
        self._snapshots: Snapshots | None = None
        self._driver: Driver | None = None

    def start(self) -> Session:
        """Starts recording, for code that cannot use `with`. Does nothing if already started."""
        if self._open:
            return self
        self._open, self._steps = True, 0
        with harmless(f"record into {self._out}"):
            # First, since under `memgauge run` importing torch imports the modules below.
            importlib.import_module("torch")
            from memgauge._record.recorder import recorder
            from memgauge._windows.snapshots import Snapshots

            self._recorder = recorder
            self._recording = recorder.open(self._out, self._size_cap, self._cpp_stacks)
            self._snapshots = Snapshots(self._recording, self._out, self._window, self._cpp_stacks)
        if self._gc:
            with harmless("take over the garbage collector"):
                from memgauge._gc.driver import Driver

                self._driver = Driver(self._gc)
        return self

    def step(self) -> dict[str, float]:
        """Ends a step, and gives its `memory/*` metrics. Sizes are decimal gigabytes.

        Without this call, each optimizer update ends a step.
        """
        if not self._open:
            _native.warn_once("step() does nothing outside `with Session(...)` or before start()")
            return {}
        if self._driver:
            with harmless("collect garbage"):
                self._driver.step()
        readings = None
        if self._recorder and self._recording:
            with harmless("record a step"):
                readings = self._recorder.step(self._recording)
        metrics = readings.metrics() if readings else {}
        self._steps += 1
        # Whatever has failed on this rank, the others are waiting for it.
        if self._aggregate_every and self._steps % self._aggregate_every == 0:
            with harmless("aggregate the metrics over ranks"):
                from memgauge._adapters.collectives import aggregate

                metrics.update(aggregate(readings or _native.Readings(), with_ranks=True))
        return metrics

    def validation_step(self) -> None:
        """Ends a step of validation, for the collector's budget and its `validation_every`."""
        if self._driver:
            with harmless("collect garbage"):
                self._driver.validation_step()

    def collect(self) -> None:
        """Runs a deep collection, which also frees what was frozen and has since died.

        Call it on all ranks at a natural pause, such as after a checkpoint.
        """
        with harmless("collect garbage"):
            importlib.import_module("torch")
            from memgauge._gc.driver import collect

            collect()

    def dump(self) -> Path | None:
        """Writes a PyTorch snapshot now: of the window if one is open, and else of the capture.

        Gives its path, or None on a rank that the window leaves out, or if it cannot be written.
        """
        if not self._open:
            _native.warn_once("dump() does nothing outside `with Session(...)` or before start()")
        return self._snapshots.dump("call") if self._snapshots else None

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
        recording, snapshots, driver = self._recording, self._snapshots, self._driver
        self._recording, self._snapshots, self._driver, self._open = None, None, None, False
        with contextlib.ExitStack() as last:
            last.enter_context(harmless("close the capture"))
            if recording:
                last.callback(recording.release, error)
            if snapshots:
                last.callback(snapshots.close, error)
            if driver:
                driver.close()
