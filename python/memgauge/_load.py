"""`memgauge.load`."""

from __future__ import annotations

import dataclasses
import functools
import html
import json
import os
import typing
from typing import Any, Literal, TypeVar

from memgauge import _arguments, _native
from memgauge._answers import Check, Cures, DeviceReport, Diff, Finding, Leaks, Peak, Report, Tune

_A = TypeVar("_A", Report, Peak, Leaks, Diff, Check, Tune, Cures)


class ReadError(ValueError):
    """No file that was named could be read. The message gives the cause for each."""


class Trace:
    """One run's memory, as `load` gives it."""

    def __init__(self, run: _native.Run) -> None:
        self._run = run
        self._report = _answer(Report, *run.report())

    def report(self) -> Report:
        """The answer of `memgauge report`."""
        return self._report

    def peak(
        self, by: Literal["line", "file", "module", "layer", "tensor", "kind", "phase"] = "line"
    ) -> Peak:
        """The answer of `memgauge peak`."""
        return _answer(Peak, *self._run.peak(by))

    def leaks(self) -> Leaks:
        """The answer of `memgauge leaks`."""
        return _answer(Leaks, *self._run.leaks())

    def diff(self, after: Trace) -> Diff:
        """The answer of `memgauge diff`, from this run to `after`."""
        return _answer(Diff, *self._run.diff(_run_of("after", after)))

    def check(
        self,
        *,
        max_peak: int | str | None = None,
        max_reserved: int | str | None = None,
        baseline: Trace | None = None,
        tolerance: int | str | None = None,
        no_leaks: bool = False,
    ) -> Check:
        """The answer of `memgauge check`. Sizes are bytes, or text like "80GiB"."""
        answer = self._run.check(
            _arguments.optional_size("max_peak", max_peak),
            _arguments.optional_size("max_reserved", max_reserved),
            None if baseline is None else _run_of("baseline", baseline),
            _arguments.optional_size("tolerance", tolerance),
            no_leaks,
        )
        return _answer(Check, *answer)

    def advise(self, capacity: int | str | None = None) -> Cures:
        """The answer of `memgauge advise`. It reads the file again.

        Raises `ValueError` if no memory was recorded.
        """
        return _answer(Cures, *self._run.advise(_arguments.optional_size("capacity", capacity)))

    def tune(self, *settings: str, capacity: int | str | None = None) -> Tune:
        """The answer of `memgauge tune`, for these settings or with none for a search.

        It reads the file again. Raises `ValueError` for a bad setting, or with nothing to replay.
        """
        return _answer(
            Tune, *self._run.tune(settings, _arguments.optional_size("capacity", capacity))
        )

    @property
    def devices(self) -> tuple[DeviceReport, ...]:
        """The report's devices."""
        return self._report.devices

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The report's findings."""
        return self._report.findings

    def __repr__(self) -> str:
        return repr(self._report)

    def _repr_html_(self) -> str | None:
        """What a notebook shows. A frame keeps the page's styles apart from the notebook's."""
        if (page := self._run.html()) is None:
            return None
        style = "width: 100%; height: 900px; border: 0"
        source = html.escape(page)
        return f'<iframe title="memgauge" sandbox style="{style}" srcdoc="{source}"></iframe>'


def _run_of(name: str, trace: object) -> _native.Run:
    if not isinstance(trace, Trace):
        raise TypeError(f"{name} must be what memgauge.load() gives, not {trace!r}")
    return trace._run


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Trace:
    """Reads snapshots, captures, or folders of either, as the ranks of one run.

    A log with an out-of-memory message gives only `report().logs`.

    Raises `ReadError` if nothing can be read. If only some files cannot, the report lists them
    under `unreadable`.
    """
    trace = Trace(_native.load([os.path.expanduser(each) for each in (path, *more)]))
    report = trace.report()
    if not report.files and not report.logs:
        raise ReadError("\n".join(f"{file.path}: {file.message}" for file in report.unreadable))
    return trace


def captures_in(folder: str | os.PathLike[str]) -> set[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {os.path.join(folder, name) for name in names if name.endswith(".memgauge")}


def _answer(kind: type[_A], data: str, text: str) -> _A:
    answer: _A = build(kind, {**json.loads(data), "_text": text.rstrip()})
    return answer


def build(kind: Any, value: Any) -> Any:
    """Turns parsed JSON into `kind`: a dataclass, a tuple of one type, or an optional of either."""
    if isinstance(value, list):
        kind = kind if typing.get_origin(kind) is tuple else typing.get_args(kind)[0]
        return tuple(build(typing.get_args(kind)[0], item) for item in value)
    if not isinstance(value, dict) or typing.get_origin(kind) is dict:
        return value
    record: Any = kind if dataclasses.is_dataclass(kind) else typing.get_args(kind)[0]
    if typing.get_origin(record) is dict:
        return value
    return record(**{name: build(hint, value[name]) for name, hint in _hints(record).items()})


_hints = functools.cache(typing.get_type_hints)
