"""Tells listeners of what a training process does. torch is hooked only while there are some."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from torch.optim import Optimizer

from memgauge._adapters import pytorch
from memgauge._guard import harmless


class Listener:
    def optimizer_updated(self, optimizer: Optimizer) -> None:
        """An optimizer has finished an update."""

    def joined_group(self, rank: int, world_size: int) -> None:
        """The default process group has been made."""

    def spawned(self) -> None:
        """This is a process of `torch.multiprocessing.spawn`."""


_listeners: list[Listener] = []
_undo: list[pytorch.Undo] = []
_lock = threading.RLock()


def subscribe(listener: Listener) -> None:
    with _lock:
        if not _undo:
            _undo.append(pytorch.after_optimizer_update(_optimizer_updated))
            _undo.append(pytorch.after_group_change(lambda: _tell(_joined_group)))
            _undo.append(pytorch.after_spawn(lambda: _tell(lambda it: it.spawned())))
        if listener not in _listeners:
            _listeners.append(listener)


def unsubscribe(listener: Listener) -> None:
    with _lock:
        if listener in _listeners:
            _listeners.remove(listener)
        while _undo and not _listeners:
            _undo.pop()()


def _optimizer_updated(optimizer: Optimizer) -> None:
    _tell(lambda listener: listener.optimizer_updated(optimizer))


def _joined_group(listener: Listener) -> None:
    if rank := pytorch.group_rank():
        listener.joined_group(*rank)


def _tell(news: Callable[[Listener], None]) -> None:
    # Not over a copy: a listener that is added by an earlier one must hear this too.
    for listener in _listeners:
        with harmless("follow the job's progress"):
            news(listener)


def _replace_lock() -> None:
    """The thread that held it at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)
