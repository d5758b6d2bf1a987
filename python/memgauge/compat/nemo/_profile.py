"""The replacement for NeMo's `MemoryProfileCallback`."""

# nemo_run reads the constructor's annotations, and understands neither strings nor `|`.
# ruff: noqa: UP007

import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, Union

from memgauge import _arguments, _native
from memgauge._adapters import pytorch
from memgauge._guard import catch_errors
from memgauge._paths import Path
from memgauge._windows.history import History, Why
from memgauge.compat._log import log
from memgauge.compat._statistics import StatisticsReader
from memgauge.compat.nemo._base import Callback
from memgauge.compat.nemo._cycles import CycleReport

_MAX_EVENTS = 100_000
_MANY_STEPS = 1000


class MemoryProfileCallback(Callback):
    """Writes the latest 100,000 allocator events to `<dir>/memory_snapshot-rank<rank>.pickle`.

    The snapshot is written when training ends, also after an exception, and when an allocation
    fails. Only the ranks in `ranks` record. If the list is empty, all ranks do. With `warn_cycles`,
    the callback reports tensors that only a reference cycle kept alive.
    """

    def __init__(
        self,
        dir: Union[str, os.PathLike[str]] = "/mem_profile",
        warn_cycles: bool = True,
        ranks: Union[list[int], Sequence[int], None] = [],  # noqa: B006
    ) -> None:
        folder = _arguments.folder("dir", dir)
        self.dir = dir
        self.warn_cycles = warn_cycles
        self.ranks = list(_arguments.ranks("ranks", ranks) or ())
        self._statistics = StatisticsReader()
        self._history: History | None = None
        self._cycles: CycleReport | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            if self.enable_on_rank():
                reason = f"dir must be a writable folder, but {folder} is not"
                raise type(error)(f"{reason}: {error.strerror}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_history": None, "_cycles": None}

    def enable_on_rank(self) -> bool:
        """Whether this rank records."""
        return not self.ranks or pytorch.rank() in self.ranks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._statistics.start()
        if self._history or not self.enable_on_rank():
            return
        if stage == "fit" and not 0 <= trainer.max_steps <= _MANY_STEPS:
            log(
                f"With max_steps={trainer.max_steps}, the memory snapshot may hold only the end of "
                f"the run: it keeps the latest {_MAX_EVENTS:,} events.",
                logging.WARNING,
            )
        with catch_errors("record the memory history"):
            # Read the rank now, because the process group may be destroyed before the dump.
            path = (
                _arguments.folder("dir", self.dir) / f"memory_snapshot-rank{pytorch.rank()}.pickle"
            )
            written: list[Why] = []
            self._history = History(
                _MAX_EVENTS, False, lambda why: self._dump(path, why, written), self.warn_cycles
            )
            if self.warn_cycles:
                self._cycles = CycleReport(
                    path.with_name(f"memory_cycles-rank{pytorch.rank()}.txt")
                )

    def _dump(self, path: Path, why: Why, written: list[Why]) -> None:
        if not written:
            with catch_errors(f"keep the snapshot of an earlier run in {path.parent}"):
                _move_aside(path)
        if self._history and self._history.save(path):
            written.append(why)
            log(f"Wrote {path}. To read it: memgauge report {path}")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._history:
            with catch_errors("record a failed allocation"):
                self._history.dump_if_oom()
        if self._cycles:
            self._cycles.update(final=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        with catch_errors("read the allocator's statistics"):
            allocated, reserved = (
                it / 2**30 for it in self._statistics.allocated_and_peak_reserved()
            )
            log(
                f"Rank {pytorch.rank()} ends with {allocated:.3f} GiB allocated, after a peak of "
                f"{reserved:.3f} GiB reserved."
            )
        self._stop(lambda history: history.finish())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(lambda history: history.finish(exception))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop(History.close)

    def _stop(self, how: Callable[[History], None]) -> None:
        self._statistics.stop()
        if self._cycles:
            self._cycles.update(final=True)
        if self._history:
            with catch_errors("finish the memory history"):
                how(self._history)
        self._history = self._cycles = None


def _move_aside(path: Path) -> None:
    """Moves an earlier snapshot away, so that a job that restarts does not overwrite it."""
    if path.is_file():
        (earlier := path.parent / "earlier").mkdir(exist_ok=True)
        when = time.strftime("%Y-%m-%d-%H-%M", time.localtime(path.stat().st_mtime))
        path.rename(_native.unused_name(earlier, when, f"-{path.name}"))
