"""The current device's statistics, for tools that keep no capture."""

from __future__ import annotations

from typing import Any

from memgauge import _native
from memgauge._adapters import peak_statistics
from memgauge._adapters.accelerators import Accelerator
from memgauge._guard import harmless
from memgauge._record.recorder import Recording, recorder


class Meter:
    """An accelerator keeps its own. Until the job has one, the recorder counts the CPU's bytes."""

    def __init__(self) -> None:
        self._counter: Recording | None = None
        self._peaks = peak_statistics.Peaks()

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter, ()

    def start(self) -> None:
        with harmless("count the CPU's tensors"):
            self._source()

    def stop(self) -> None:
        counter, self._counter = self._counter, None
        if counter:
            with harmless("stop counting the CPU's tensors"):
                counter.release()

    def _source(self) -> Accelerator | _native.Recording:
        if accelerator := Accelerator.in_use():
            self.stop()
            return accelerator
        if not (self._counter and recorder.is_open(self._counter)):
            self._counter = recorder.open_in_memory(0)
        recorder.catch_up(thorough=False)
        return self._counter.handle

    def readings(self, keys: list[tuple[str, str]]) -> _native.Readings:
        """Each key of `memory_stats()` under its name. Peaks are the run's."""
        with harmless("read the allocator's statistics"):
            source = self._source()
            if not isinstance(source, Accelerator):
                return _native.Readings.of_cpu(keys, *source.cpu_bytes())
            statistics = peak_statistics.OF_THE_RUN.statistics(source, source.current_index())
            return _native.Readings.of_allocator(keys, statistics)
        return _native.Readings.of_allocator(keys, {})

    def allocated_and_peak_reserved(self) -> tuple[int, int]:
        source = self._source()
        if not isinstance(source, Accelerator):
            return source.cpu_bytes()
        statistics = peak_statistics.OF_THE_RUN.statistics(source, source.current_index())
        return _bytes(statistics, "allocated", "current"), _bytes(statistics, "reserved", "peak")

    def take_peaks(self) -> tuple[int, int]:
        """The reserved and the allocated peak since the last call. It resets PyTorch's."""
        source = self._source()
        if not isinstance(source, Accelerator):
            peak = source.step(True)
            return peak, peak
        statistics = self._peaks.statistics(source, source.current_index())
        self._peaks.reset(source, source.current_index())
        return _bytes(statistics, "reserved", "peak"), _bytes(statistics, "allocated", "peak")


def _bytes(statistics: Any, kind: str, figure: str) -> int:
    return int(statistics[f"{kind}_bytes"]["all"][figure])
