"""Tells listeners of what a training process does. torch is hooked only while there are some."""

from __future__ import annotations

from collections.abc import Callable

from memgauge import _torch
from memgauge._guard import harmless


class Listener:
    def optimizer_updated(self) -> None:
        """An optimizer has finished an update."""

    def joined_group(self, rank: int, world_size: int) -> None:
        """The default process group has been made."""

    def spawned(self) -> None:
        """This is a process of `torch.multiprocessing.spawn`."""


_listeners: list[Listener] = []
_undo: list[_torch.Undo] = []


def subscribe(listener: Listener) -> None:
    if not _undo:
        _undo.append(
            _torch.after_optimizer_update(lambda: _tell(lambda it: it.optimizer_updated()))
        )
        _undo.append(_torch.after_group_change(lambda: _tell(_joined_group)))
        _undo.append(_torch.after_spawn(lambda: _tell(lambda it: it.spawned())))
    if listener not in _listeners:
        _listeners.append(listener)


def unsubscribe(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    while _undo and not _listeners:
        _undo.pop()()


def _joined_group(listener: Listener) -> None:
    if rank := _torch.group_rank():
        listener.joined_group(*rank)


def _tell(news: Callable[[Listener], None]) -> None:
    # Not over a copy: a listener that is added by an earlier one must hear this too.
    for listener in _listeners:
        with harmless("follow the job's progress"):
            news(listener)
