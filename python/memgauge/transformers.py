"""A callback for the Transformers `Trainer`."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import Any

from memgauge._callbacks import SessionPlan
from memgauge._guard import harmless

try:
    from transformers import trainer_callback
except ImportError as error:
    raise ImportError("this needs Transformers: pip install 'memgauge[transformers]'") from error

__all__ = ["MemgaugeCallback"]


class MemgaugeCallback(trainer_callback.TrainerCallback):
    """Runs a `memgauge.Session` for each `train`, and logs its metrics beside the loss.

    The arguments are `Session`'s. `out` is `memgauge` in the trainer's `output_dir` unless given.
    """

    def __init__(self, out: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._plan = SessionPlan(out, options)
        self._unlogged: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._unlogged = {}
        self._plan.start(str(args.output_dir))
        with harmless("reach the trainer's loggers"):
            handler = _handler()
            # The loggers must see our metrics, and they come first. It is a new list, as the
            # handler is going through the old one.
            handler.callbacks = sorted(handler.callbacks, key=lambda it: it is not self)
            for each in handler.callbacks:
                if isinstance(each, _PRINTERS) and "on_log" not in vars(each):
                    vars(each)["on_log"] = functools.partial(_print_without_metrics, each)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._plan.before_step()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._plan.validation_step()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._plan.note_pause()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._plan.note_pause()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._plan.session:
            self._unlogged.update(self._plan.session.step())

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The other logs are also what `evaluate` and `train` return.
        if "loss" in (logs := kwargs.get("logs") or {}):
            for entry in (logs, *state.log_history[-1:]):
                entry.update(self._unlogged)
            self._unlogged = {}

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._plan.close(None)


_PRINTERS = (trainer_callback.PrinterCallback, trainer_callback.ProgressCallback)


def _handler() -> Any:
    """Whoever is calling the callbacks. They are given neither it nor the trainer."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "call_event":
            return frame.f_locals["self"]
        frame = frame.f_back
    raise RuntimeError("no Trainer is calling this callback")


def _print_without_metrics(printer: Any, *args: Any, logs: Any = None, **kwargs: Any) -> Any:
    """Twenty more figures on each line would bury the loss."""
    shown = {key: value for key, value in (logs or {}).items() if not key.startswith("memory/")}
    return type(printer).on_log(printer, *args, logs=shown, **kwargs)
