"""`GarbageCollectionCallback`."""

from __future__ import annotations

import gc
import time
from typing import Any

from memgauge import _arguments
from memgauge._adapters.lightning_support import Callback
from memgauge._gc.owner import must_wait, owner
from memgauge._guard import harmless
from memgauge.compat._log import log


class IntervalError(AssertionError, ValueError):
    """NeMo asserts that an interval is positive."""


def _interval(name: str, value: Any) -> int:
    try:
        return _arguments.whole(name, value, 1)
    except ValueError as error:
        raise IntervalError(*error.args) from None


class GarbageCollectionCallback(Callback):
    """Turns automatic collection off while the trainer runs, and collects on all ranks together.

    It does so when `global_step` reaches a multiple of `gc_interval_train`, and after every
    `gc_interval_val`th validation batch.
    """

    def __init__(self, gc_interval_train: int, gc_interval_val: int) -> None:
        self.gc_interval_train = _interval("gc_interval_train", gc_interval_train)
        self.gc_interval_val = _interval("gc_interval_val", gc_interval_val)
        self.validation_global_step = 0
        self._global_step = 0
        self._due: str | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Nothing would collect during a test or a prediction.
        if stage in ("fit", "validate"):
            owner.hold(self)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        before, self._global_step = self._global_step, trainer.global_step
        if self._global_step != before and self._global_step % self.gc_interval_train == 0:
            self._due = f"training step {self._global_step}"
        self._collect()

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self.validation_global_step += 1
        if self.validation_global_step % self.gc_interval_val == 0:
            self._due = f"validation step {self.validation_global_step}"
        self._collect()

    def _collect(self) -> None:
        with harmless("collect garbage"):
            if self._due and not must_wait():
                when, self._due, start = self._due, None, time.perf_counter()
                gc.collect()
                log(f"Ran garbage collection at {when}, in {time.perf_counter() - start:.3f} s.")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        owner.release(self)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        owner.release(self)
