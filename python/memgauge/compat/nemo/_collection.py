"""The replacement for NeMo's `GarbageCollectionCallback`."""

# nemo_run reads the constructor's annotations, and understands neither strings nor `|`.

import time
from typing import Any

from memgauge import _arguments
from memgauge._gc.state import collect_on_schedule, gc_state, must_delay_collection
from memgauge._guard import catch_errors
from memgauge.compat._log import log
from memgauge.compat.nemo._base import Callback


class IntervalError(AssertionError, ValueError):
    """An interval is not positive. This is also an AssertionError, which is what NeMo raises."""


def _interval(name: str, value: Any) -> int:
    try:
        return _arguments.whole(name, value, 1)
    except ValueError as error:
        raise IntervalError(*error.args) from None


class GarbageCollectionCallback(Callback):
    """Runs garbage collection on all ranks at the same steps, instead of automatically.

    Automatic collection is off during `fit` and `validate`. The callback collects when
    `global_step` reaches a multiple of `gc_interval_train`, and after every `gc_interval_val`
    validation batches.
    """

    def __init__(self, gc_interval_train: int, gc_interval_val: int) -> None:
        self.gc_interval_train = _interval("gc_interval_train", gc_interval_train)
        self.gc_interval_val = _interval("gc_interval_val", gc_interval_val)
        self.validation_global_step = 0
        self._global_step = 0
        self._due: str | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # This callback does not collect in `test` or `predict`, so leave automatic collection on
        # there.
        if stage in ("fit", "validate"):
            gc_state.disable_automatic(self)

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
        with catch_errors("collect garbage"):
            if self._due and not must_delay_collection():
                when, self._due, start = self._due, None, time.perf_counter()
                collect_on_schedule()
                log(f"Ran garbage collection at {when}, in {time.perf_counter() - start:.3f} s.")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        gc_state.release(self)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        gc_state.release(self)
