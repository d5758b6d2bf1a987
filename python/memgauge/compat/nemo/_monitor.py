"""The replacements for NeMo's `MemoryMonitor` and `reduce_value`."""

# nemo_run reads the constructor's annotations, and understands neither strings nor `|`.
# ruff: noqa: UP007, UP045

import math
import numbers
import struct
from collections.abc import Callable, Mapping
from typing import Any, Optional, Union

import torch

from memgauge import _arguments, _native
from memgauge._adapters import collectives
from memgauge._guard import catch_errors
from memgauge.compat._statistics import StatisticsReader
from memgauge.compat.nemo._base import Callback


class MemoryMonitor(Callback):
    """Logs the allocator's statistics as `memory/<name>` after each training batch.

    `memory_keys` maps keys of `torch.cuda.memory_stats()` to metric names, and replaces the nine
    default metrics. After the first batch, and then every `dist_aggregate_batch_interval` batches,
    each metric's `_avg`, `_min` and `_max` over all ranks are logged too.
    """

    def __init__(
        self,
        memory_keys: Union[dict[str, str], Mapping[str, str], None] = None,
        dist_aggregate_batch_interval: Optional[int] = None,
    ) -> None:
        _pairs(memory_keys)
        _arguments.optional_whole("dist_aggregate_batch_interval", dist_aggregate_batch_interval, 0)
        self.memory_keys = memory_keys
        self.dist_aggregate_batch_interval = dist_aggregate_batch_interval
        self._statistics = StatisticsReader()
        # Under NeMo, `batch_idx` counts micro-batches, and may never be a multiple of the interval.
        self._batches = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._batches = 0
            self._statistics.start()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        readings = self._statistics.readings(_pairs(self.memory_keys))
        metrics, interval = readings.metrics(), self.dist_aggregate_batch_interval
        if interval and self._batches % interval == 0:
            with catch_errors("aggregate the metrics over ranks"):
                metrics.update(collectives.aggregate(readings, with_ranks=False))
        self._batches += 1
        self._log(pl_module, metrics)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._statistics.stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._statistics.stop()


def _pairs(keys: Any) -> list[tuple[str, str]]:
    pairs = list(keys.items()) if isinstance(keys, Mapping) else []
    if keys and not (pairs and all(isinstance(word, str) for pair in pairs for word in pair)):
        raise TypeError(f"memory_keys must map keys of memory_stats() to names, not {keys!r}")
    if len(pairs) > _native.MAX_METRICS:
        raise ValueError(f"memory_keys may have at most {_native.MAX_METRICS} entries")
    return pairs


_OPERATIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "avg": lambda values: sum(values) / len(values),
    "sum": sum,
    "min": min,
    "max": max,
}


def reduce_value(value: float | torch.Tensor, reduce_op: str = "mean") -> float:
    """Reduces a number over all ranks with one collective. Integers stay exact."""
    if reduce_op not in _OPERATIONS:
        raise ValueError(f"reduce_op must be one of {', '.join(_OPERATIONS)}, not {reduce_op!r}")
    number: Any = value.item() if hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"value must be a number, not {value!r}")
    # One rank may have an int where another has a float, so each rank also sends the type.
    if isinstance(number, int) and abs(number) < 1 << 63:
        mine = struct.pack("qqd", True, number, 0)
    else:
        mine = struct.pack("qqd", False, 0, number)
    sent = struct.iter_unpack("qqd", collectives.gather(mine))
    values = [whole if is_whole else real for is_whole, whole, real in sent]
    return math.nan if any(map(math.isnan, values)) else _OPERATIONS[reduce_op](values)
