"""The commands' answers as typed objects. Each field is the `--json` key of the same name."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Site:
    """A line of code. When grouping by file, only `file` is set."""

    file: str
    line: int | None
    function: str | None
    code: str | None


@dataclass(frozen=True, kw_only=True)
class Holder:
    """Live memory from one place.

    `attribution` is "site", or says why there is none: "before_history", "no_stack" or "unlisted".
    `inside` has the largest shares of it, by the line in a library that the site called into.
    """

    bytes: int
    blocks: int
    attribution: str
    site: Site | None
    inside: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Oom:
    """A request that failed."""

    bytes: int
    device_free_bytes: int | None
    step: int | None
    site: Site | None
    survived: bool
    requested_bytes: int
    reserved_bytes: int
    holders: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The verdict of a dry run. `fits` is None if the job stopped for another reason."""

    fits: bool | None
    overhead_bytes: int
    spare_bytes: int


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    """One device of one process, at its peak of requested bytes."""

    rank: int
    pid: int | None
    device_type: str
    device_index: int
    peak_requested_bytes: int
    peak_step: int | None
    holders: tuple[Holder, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class DeviceReport(DevicePeak):
    """One device of one process, over the whole recording. It lists only the largest holders."""

    simulated: bool
    name: str | None
    capacity_bytes: int | None
    fit: Fit | None
    steps: int
    events: int
    peak_reserved_bytes: int
    final_requested_bytes: int
    final_reserved_bytes: int
    ooms: int
    last_oom: Oom | None
    timeline: tuple[int | None, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that went wrong."""

    kind: str
    rank: int
    bytes: int | None
    site: Site | None
    message: str


@dataclass(frozen=True, kw_only=True)
class File:
    """A file that was read. `kind` is "capture" or "snapshot"."""

    path: str
    rank: int
    kind: str
    program: str | None
    host: str | None
    pid: int | None
    mesh: dict[str, int] = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class Unreadable:
    """A file that could not be read, and why."""

    path: str
    message: str


@dataclass(frozen=True, kw_only=True)
class _Answer:
    schema: int
    unreadable: tuple[Unreadable, ...]
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        problems = (f"Could not read {file.path}: {file.message}" for file in self.unreadable)
        return "\n".join([self._text, *problems])


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(_Answer):
    """What `memgauge report` says. Printing it gives the command's text."""

    devices: tuple[DeviceReport, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    files: tuple[File, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class Peak(_Answer):
    """What `memgauge peak` says. Printing it gives the command's text."""

    by: str
    devices: tuple[DevicePeak, ...]
