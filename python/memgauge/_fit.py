"""`memgauge.dry_run` and `memgauge.fit`, which run the commands of those names."""

from __future__ import annotations

import collections
import json
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

from memgauge import _arguments
from memgauge._answers import FitSearch
from memgauge._load import Trace, build, captures_in, load

Word = str | os.PathLike[str] | int | float


class DryRunError(RuntimeError):
    """A dry run recorded nothing on the GPU. The message ends with what the job printed last."""


def dry_run(
    job: str | os.PathLike[str] | Sequence[Word],
    *args: Word,
    gpu: str | None = None,
    like: str | os.PathLike[str] | None = None,
    capacity: int | str | None = None,
    overhead: int | str | None = None,
    world_size: int | None = None,
    rank: int | None = None,
    devices: int | None = None,
    steps: int | None = None,
    max_time: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
    allow_write: Iterable[str | os.PathLike[str]] = (),
) -> Trace:
    """Runs `memgauge dry-run` in a process of its own, and gives the result as `load` does.

    `job` is a script, or a command as a list, such as `["torchrun", "train.py"]`. `args` follow it.
    The keywords are the command's options. Without `out`, the captures are deleted with the result.
    An interrupt, like `max_time`, gives the figures so far.

    Raises `DryRunError` if an option is refused, or if the job put nothing on the GPU.
    """
    folder = tempfile.TemporaryDirectory(prefix="memgauge-")
    options: dict[str, object] = {
        "gpu": gpu,
        "like": like and os.path.expanduser(like),
        "capacity": _arguments.optional_size("capacity", capacity),
        "overhead": _arguments.optional_size("overhead", overhead),
        "world-size": world_size,
        "rank": rank,
        "devices": devices,
        "steps": steps,
        "max-time": max_time,
        "out": (captures := os.path.expanduser(folder.name if out is None else out)),
    }
    earlier = captures_in(captures)
    output = _run(["dry-run", *_words(options, allow_write, job, args)], subprocess.DEVNULL)
    trace = load(*new) if (new := sorted(captures_in(captures) - earlier)) else None
    if trace is None or not any(device.simulated for device in trace.devices):
        folder.cleanup()
        raise DryRunError(f"the dry run gave no verdict:\n{output}")
    weakref.finalize(trace, folder.cleanup)
    return trace


def fit(
    job: str | os.PathLike[str] | Sequence[Word],
    *args: Word,
    vary: Mapping[str, range | str | Iterable[Word]],
    gpu: str | Iterable[str] | None = None,
    like: str | os.PathLike[str] | None = None,
    margin: int | str | None = None,
    capacity: int | str | None = None,
    overhead: int | str | None = None,
    world_size: int | str | None = None,
    devices: int | None = None,
    steps: int | None = None,
    max_time: float | str | None = None,
    jobs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    allow_write: Iterable[str | os.PathLike[str]] = (),
) -> FitSearch:
    """Runs `memgauge fit`, with each `{name}` in the job's arguments replaced as `vary` says.

    A `range` is searched for the largest value that fits, and each value of a list gets a result of
    its own. Text is read as the command reads it, as in "1..256". The other arguments are those of
    `dry_run`. Without `out`, no capture is kept.

    Raises `DryRunError` if an option is refused. A job that fails gives a result with an `error`.
    """
    with (
        tempfile.TemporaryDirectory(prefix="memgauge-") as folder,
        tempfile.TemporaryFile() as file,
    ):
        options: dict[str, object] = {
            "gpu": gpu if gpu is None or isinstance(gpu, str) else ",".join(gpu),
            "like": like and os.path.expanduser(like),
            "margin": margin,
            "capacity": _arguments.optional_size("capacity", capacity),
            "overhead": _arguments.optional_size("overhead", overhead),
            "world-size": world_size,
            "devices": devices,
            "steps": steps,
            "max-time": max_time,
            "jobs": jobs,
            "out": os.path.expanduser(folder if out is None else out),
        }
        varied = [f"--vary={name}={_values(name, values)}" for name, values in vary.items()]
        output = _run(["fit", "--json", *varied, *_words(options, allow_write, job, args)], file)
        file.seek(0)
        if not (text := file.read()):
            raise DryRunError(f"the search gave no answer:\n{output}")
    answer = json.loads(text)
    for result in answer["results"]:
        if out is None:
            result["capture"] = None
        if advice := result["advice"]:
            parts = [it for it in (advice["plan"], *advice["cures"]) if it]
            advice["_text"] = "\n".join(it["message"] for it in parts)
    search: FitSearch = build(FitSearch, answer)
    return search


def _values(name: str, values: range | str | Iterable[Word]) -> str:
    """The values of one name, as `--vary` takes them."""
    if isinstance(values, str):
        return values
    if isinstance(values, range) and values:
        return f"{min(values[0], values[-1])}..{max(values[0], values[-1])}:{abs(values.step)}"
    if not isinstance(values, Iterable):
        raise TypeError(f"vary: {name} must be a range or a list, not {values!r}")
    texts = [str(value) for value in values]
    if any("," in text for text in texts):
        raise ValueError(f"vary: a value of {name} has a comma, which separates values")
    return ",".join(texts)


def _words(
    options: dict[str, object],
    allow_write: Iterable[str | os.PathLike[str]],
    job: str | os.PathLike[str] | Sequence[Word],
    args: Sequence[Word],
) -> list[str]:
    """The options that are set, and then the job."""
    paths = [allow_write] if isinstance(allow_write, (str, os.PathLike)) else allow_write
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [f"--allow-write={os.path.expanduser(path)}" for path in paths]
    if isinstance(job, (str, os.PathLike)):
        target: list[Word] = [os.path.expanduser(job)]
    else:
        target = ["--", *job]
    return [*flags, *map(str, (*target, *args))]


def _run(arguments: list[str], stdout: int | IO[bytes]) -> str:
    """Copies the job's errors and progress to where a notebook shows them. Returns their end."""
    # A notebook's kernel may run in an environment that is not on its PATH.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    last: collections.deque[str] = collections.deque(maxlen=20)
    with subprocess.Popen(
        [sys.executable, "-m", "memgauge", *arguments],
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as process:
        while process.returncode is None:
            try:
                for line in process.stderr or ():
                    sys.stderr.write(line)
                    last.append(line)
                process.wait()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
    return "".join(last).rstrip()
