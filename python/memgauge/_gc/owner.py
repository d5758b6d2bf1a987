"""The one owner of the collector's state. Whoever changes it does so here, and it is put back."""

from __future__ import annotations

import atexit
import gc
import os
import threading

from memgauge import _native
from memgauge._adapters.accelerators import Accelerator


class Owner:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: list[object] = []
        self._was_enabled = True
        # Set while the heap is frozen by us.
        self._thaw: _native.Thaw | None = None
        atexit.register(self._restore)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_child)

    def hold(self, holder: object) -> None:
        """Turns automatic collection off, until every holder has released it."""
        with self._lock:
            if not self._holders:
                self._was_enabled = gc.isenabled()
            if holder not in self._holders:
                self._holders.append(holder)
            gc.disable()

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders:
                    (gc.enable if self._was_enabled else gc.disable)()

    def may_freeze(self) -> bool:
        """Not if the job has frozen objects itself, as ours could not be thawed without those."""
        return self._thaw is not None or gc.get_freeze_count() < _native.MAX_FROZEN_BY_PYTHON

    def freeze(self) -> None:
        if self._thaw is None:
            self._thaw = _native.Thaw()
            gc.callbacks.insert(0, self._thaw)
        gc.freeze()

    def thaw(self) -> None:
        if self._drop_thaw():
            gc.unfreeze()

    def _drop_thaw(self) -> bool:
        thaw, self._thaw = self._thaw, None
        if thaw is not None and thaw in gc.callbacks:
            gc.callbacks.remove(thaw)
        return thaw is not None

    def collect_unfrozen(self) -> None:
        (self._thaw.collect_the_rest if self._thaw else gc.collect)()

    def _restore(self) -> None:
        self.thaw()
        for holder in list(self._holders):
            self.release(holder)

    def _in_child(self) -> None:
        """A worker collects by itself. What is frozen stays so: a visit would copy its pages."""
        self._lock = threading.RLock()
        self._drop_thaw()
        self._restore()


def must_wait() -> bool:
    """A free during the capture of a graph could touch a stream, and spoil it."""
    accelerator = Accelerator.in_use()
    return accelerator is not None and accelerator.is_capturing_a_graph()


def empty_cache() -> None:
    if accelerator := Accelerator.in_use():
        accelerator.module.empty_cache()


owner = Owner()
