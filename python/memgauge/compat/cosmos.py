"""A replacement for Cosmos's manual garbage collection.

`docs/replacing-other-tools.md` lists the differences.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import sys
import time
from typing import TYPE_CHECKING, Any

from memgauge import _arguments
from memgauge._gc.state import collect_on_schedule, empty_cache, gc_state, must_delay_collection
from memgauge._guard import catch_errors
from memgauge.compat import _log

__all__ = ["ManualGarbageCollection", "trigger_manual_gc"]

_BASE = "imaginaire.utils.callback"


def _bases() -> list[type]:
    """Each release of Cosmos has its own copy of `Callback`, and accepts no other class."""
    for package in ("", "cosmos_predict2._src.", "cosmos_transfer2._src."):
        with contextlib.suppress(Exception):
            importlib.import_module(package + _BASE)
    modules = [module for name, module in list(sys.modules.items()) if name.endswith(_BASE)]
    return list(dict.fromkeys(it.Callback for it in modules if hasattr(it, "Callback")))


if TYPE_CHECKING:
    _Callback = object
else:

    class _Callback(*_bases()):
        pass


def _announce(message: str, level: int = logging.INFO) -> None:
    """Cosmos has a logger of its own, and only that one writes to the job's `stdout.log`."""
    loaded = [it for name, it in list(sys.modules.items()) if name.endswith("imaginaire.utils.log")]
    if not loaded:
        return _log.log(message, level)
    with catch_errors("write to Cosmos's log"):
        getattr(loaded[0], logging.getLevelName(level).lower())(message)


def trigger_manual_gc(source: str | None = None) -> None:
    """Collects garbage and empties the device's cache, unless automatic collection is on."""
    with catch_errors("collect garbage"):
        if gc.isenabled() or must_delay_collection():
            return
        start = time.perf_counter()
        collect_on_schedule()
        collected = time.perf_counter()
        empty_cache()
        _announce(
            f"Collected garbage{f' for {source}' if source else ''} in {collected - start:.3f} s, "
            f"and emptied the device's cache in {time.perf_counter() - collected:.3f} s."
        )


class ManualGarbageCollection(_Callback):
    """Collects garbage every `every_n` steps, in place of Python's automatic collection.

    The callback fires every `every_n` steps, but does nothing until it fires for the `warm_up`th
    time. It then turns automatic collection off and starts to collect. It never runs a barrier,
    even if `barrier_after_run` is True.
    """

    def __init__(
        self,
        every_n: int | None = None,
        step_size: int = 1,
        barrier_after_run: bool = False,
        run_at_start: bool = False,
        *,
        warm_up: int = 5,
    ) -> None:
        if every_n is None:
            raise ValueError("every_n must be given: the number of steps between collections")
        self.every_n = _arguments.whole("every_n", every_n, 0)
        self.step_size = _arguments.whole("step_size", step_size, 1)
        self.barrier_after_run = False
        self.run_at_start = run_at_start
        self.warm = _arguments.whole("warm_up", warm_up, -sys.maxsize)
        self.counter = 0
        self._is_waiting = False
        if self.every_n == 0:
            _announce("every_n is 0, so garbage is never collected manually.", logging.WARNING)

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        at_start = self.run_at_start and iteration == 1
        if self.every_n and (at_start or iteration // self.step_size % self.every_n == 0):
            trainer = getattr(self, "trainer", None)
            self.every_n_impl(trainer, model, data_batch, output_batch, loss, iteration)
        elif self._is_waiting:
            self._collect(iteration)

    def every_n_impl(
        self,
        trainer: Any,
        model: Any,
        data_batch: Any,
        output_batch: Any,
        loss: Any,
        iteration: int,
    ) -> None:
        self.counter += 1
        if not 0 < self.warm <= self.counter:
            return
        gc_state.disable_automatic(self)
        if self.counter == self.warm:
            _announce("Automatic garbage collection is now off.", logging.WARNING)
        self._collect(iteration)

    def _collect(self, iteration: int) -> None:
        with catch_errors("collect garbage"):
            self._is_waiting = must_delay_collection()
            if not self._is_waiting:
                self.trigger_manual_gc(f"iteration {iteration}")

    def trigger_manual_gc(self, source: str | None = None) -> None:
        """Calls this module's function `trigger_manual_gc`."""
        trigger_manual_gc(source)

    def on_train_end(self, model: Any = None, iteration: int = 0) -> None:
        """Turns automatic collection on again. This also happens when the process exits."""
        gc_state.release(self)

    def on_app_end(self) -> None:
        gc_state.release(self)
