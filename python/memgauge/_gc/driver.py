"""Carries out a schedule. It counts its own steps, so that it goes on if recording fails."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
import weakref

import torch

from memgauge import _native
from memgauge._adapters import training_hooks
from memgauge._gc import plan
from memgauge._gc.owner import empty_cache, must_wait, owner
from memgauge._guard import OneThreadAtATime, harmless
from memgauge._record.fork_warning import THREAD_NAME
from memgauge._record.recorder import recorder

# With no step for this many seconds, or for this many times the last step, Python takes over again.
_PATIENCE = (10.0, 8)

_MAX_ROOTS = 256

# The open ones. The latest is in charge.
_drivers: list[Driver] = []


class Driver(training_hooks.Listener):
    def __init__(self, wanted: plan.GcSchedule, yields: bool = False) -> None:
        """It takes charge, unless it `yields` to those that are open."""
        self._plan = wanted
        self._schedule = _native.GcSchedule(
            None if wanted.every == "auto" else wanted.every,
            wanted.warm_up,
            wanted.validation_every,
            plan.budget_bytes(wanted),
            owner.may_freeze(),
        )
        self._number, self._manual, self._has_frozen = 0, False, False
        self._last_step = time.monotonic()
        self._deadline = self._last_step + _PATIENCE[0]
        self._deadline_lock = threading.RLock()
        self._roots = _Roots()
        self._turns = OneThreadAtATime()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name=f"{THREAD_NAME}-gc", daemon=True).start()
        if _drivers and not yields:
            _drivers[-1]._let_go()
        _drivers.insert(0 if yields else len(_drivers), self)
        training_hooks.subscribe(self)
        if self._is_in_charge():
            self._hold()

    def optimizer_updated(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._manual:
            self.step(manual=False)

    def step(self, manual: bool = True) -> None:
        self._number = self._number + 1 if manual == self._manual else 1
        self._manual = manual
        # Another thread may end a step between the two readings.
        elapsed = max(time.monotonic() - self._last_step, 0)
        if self._is_in_charge():
            was_thawed = self._schedule.freezes() and not self._has_frozen
            if was_thawed or self._roots.one_was_dropped():
                self._schedule.ask_for_deep()
            self._schedule.step(self._number, int(elapsed * 1e6))
            self._carry_out(elapsed)
        self._last_step = time.monotonic()

    def validation_step(self) -> None:
        if self._is_in_charge():
            self._schedule.validation_step()
            self._carry_out()

    def collect(self) -> None:
        self._schedule.ask_for_deep()
        self._carry_out()

    def close(self) -> None:
        if self in _drivers:
            _drivers.remove(self)
            self._closed.set()
            training_hooks.unsubscribe(self)
            self._let_go()

    def _is_in_charge(self) -> bool:
        return _drivers[-1:] == [self]

    def _hold(self) -> None:
        if self._schedule.is_warm():
            owner.hold(self)
        _native.set_fact(None, "gc", str(self._plan.every))

    def _let_go(self) -> None:
        if self._has_frozen:
            owner.thaw()
        self._has_frozen = False
        owner.release(self)

    def _hold_for_a_step(self, seconds: float) -> None:
        with self._deadline_lock:
            self._deadline = time.monotonic() + max(_PATIENCE[0], _PATIENCE[1] * seconds)
        self._hold()

    def _carry_out(self, step_seconds: float = 0) -> None:
        self._hold_for_a_step(step_seconds)
        with harmless("collect garbage"), self._turns.turn() as is_my_turn:
            while is_my_turn and (order := self._schedule.due()) and not must_wait():
                (deep, is_probe), start = order, time.perf_counter()
                (self._collect_deeply if deep else owner.collect_unfrozen)()
                pause = time.perf_counter() - start
                # The fallback recorder has yet to hear of the frees.
                recorder.catch_up(thorough=False)
                self._schedule.done(int(pause * 1e6))
                if self._plan.empty_cache and not is_probe:
                    empty_cache()
                # Our own pause is no sign that steps have stopped. A finalizer may have closed us.
                if self._is_in_charge():
                    self._hold_for_a_step(step_seconds)
            return
        # Better Python's own collections than none.
        self.close()

    def _collect_deeply(self) -> None:
        owner.thaw()
        gc.collect()
        if self._schedule.freezes():
            self._roots = _Roots(_native.instances_of(torch.nn.Module))
            self._has_frozen = True
            owner.freeze()

    def _watch(self) -> None:
        """A job may go on for hours between two steps, in an evaluation that tells us nothing."""
        while not self._closed.wait(max(self._deadline - time.monotonic(), _PATIENCE[0] / 10)):
            with self._deadline_lock:
                if time.monotonic() >= self._deadline:
                    owner.release(self)


class _Roots:
    """The frozen models. One that loses a reference may be garbage that only a thaw would find."""

    def __init__(self, modules: list[torch.nn.Module] | None = None) -> None:
        children = {
            id(it) for each in modules or () for it in list(vars(each).get("_modules", {}).values())
        }
        roots = [weakref.ref(each) for each in modules or () if id(each) not in children]
        self._roots = roots[:_MAX_ROOTS]
        self._counts: list[int] | None = None

    def one_was_dropped(self) -> bool:
        # The first counts are taken here too, as the job may hold more references elsewhere.
        counts = [sys.getrefcount(root()) if root() is not None else 0 for root in self._roots]
        self._counts = self._counts or counts
        return any(0 < now < before for now, before in zip(counts, self._counts, strict=True))


def collect() -> None:
    """A deep collection: by the schedule in charge, if there is one."""
    if _drivers:
        _drivers[-1].collect()
    elif not must_wait():
        gc.collect()


def _in_child() -> None:
    for driver in _drivers:
        training_hooks.unsubscribe(driver)
    _drivers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
