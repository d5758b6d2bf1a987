"""Decides which writes of a dry run go to a scratch folder. Its checkpoints and results are zeros.

Skipping them would not do: a script opens its file before it saves, renames it afterwards, deletes
the one before, and may load it again. So each of those sees a scratch copy instead.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memgauge import _native, _simulation

_open, _rename = io.open, os.rename
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
# A larger file that is opened in place is a data set, and is not copied.
_MAX_COPY = 64 << 20
_NAMED = 6


class Shadows:
    """A file with a copy in the scratch folder is shadowed, for every process of the job."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = os.path.realpath(scratch)
        self._mirror = os.path.join(self._scratch, "checkpoints")
        # Downloaded weights are real, and belong in their caches.
        caches = [*map(os.environ.get, _CACHE_VARIABLES), os.path.expanduser("~/.cache")]
        self._caches = tuple(os.path.realpath(it) + os.sep for it in caches if it)
        self._pid = os.getpid()
        self._new_folders: set[str] = set()
        # Files that were absent or empty until this process wrote to them.
        self._own: set[str] = set()
        self._began = os.lstat(os.path.join(self._scratch, "lib")).st_ctime_ns
        self._spared: dict[str, None] = {}

    def for_reading(self, target: Any) -> Any:
        # Most runs save nothing, and resolving every path that Python opens would slow them.
        path = _real(target) if os.access(self._mirror, os.F_OK) else None
        return self._mirror + path if path and os.path.isfile(self._mirror + path) else target

    def for_writing(
        self, target: Any, *, saving: bool = False, in_place: bool = False, deleting: bool = False
    ) -> Any:
        """`saving` says that it is a checkpoint; `in_place`, that what is there is to stay."""
        path = _real(target)
        if not path or path.startswith(self._scratch + os.sep):
            return target
        exists = os.access(path, os.F_OK)
        if (exists and not os.path.isfile(path)) or path.startswith("/proc/"):
            return target
        shadow = self._mirror + path
        if os.access(shadow, os.F_OK):
            return shadow
        if saving or self._guards(path, exists, in_place):
            self.mark(os.path.dirname(path))
        elif exists and not deleting and self._is_earlier_work(target, path, in_place):
            self._spare(path)
        else:
            if not exists or os.path.getsize(path) == 0:
                self._own.add(path)
            return target
        if in_place and exists:
            # Another process of the job may have come first.
            with contextlib.suppress(FileExistsError), _open(shadow, "xb") as new:  # noqa: SIM117
                with _open(path, "rb") as old:
                    shutil.copyfileobj(old, new)
        return shadow

    def _is_earlier_work(self, target: Any, path: str, in_place: bool) -> bool:
        """Whether it had contents before the dry run, like a real run's results or its log."""
        # `/dev/stdout` may lead to a log.
        if path.startswith(self._caches) or os.fsdecode(target).startswith("/dev/"):
            return False
        state = os.lstat(path)
        fits = state.st_size <= _MAX_COPY or not in_place
        return state.st_size > 0 and state.st_ctime_ns <= self._began and fits

    def _spare(self, path: str) -> None:
        os.makedirs(self._mirror + os.path.dirname(path), exist_ok=True)
        self._spared[_name(path)] = None
        names = [*self._spared][:_NAMED] + ["others"] * (len(self._spared) > _NAMED)
        _simulation.note(
            "Files of an earlier run are as they were, and what this one wrote to them was "
            f"dropped: {', '.join(names)}."
        )

    def hides_any(self, folder: Any) -> bool:
        """Whether a file in it has a shadow, so that deleting it would leave it there."""
        shadows = _files(self._mirror + (_real(folder) or os.devnull), depth=99)
        return any(os.access(it.removeprefix(self._mirror), os.F_OK) for it in shadows)

    def mark(self, folder: Any) -> None:
        """Notes that a checkpoint was meant for a folder."""
        _simulation.note("Checkpoints went to a temporary folder, and yours are untouched.")
        os.makedirs(self._mirror + (_real(folder) or ""), exist_ok=True)

    def _guards(self, path: str, exists: bool, in_place: bool) -> bool:
        if not exists:
            return _native.is_weights(_name(path), b"") and not path.startswith(self._caches)
        if _native.is_checkpoint_companion(_name(path)):
            return self.holds_the_users(os.path.dirname(path), depth=2)
        # Data sets come in those other formats too, and are opened in place without being changed.
        return self.holds_the_users(path) and (not in_place or _is_weights(path))

    def holds_the_users(self, target: Any, depth: int = 99) -> bool:
        """Whether a file or a folder may have weights that this process did not write."""
        files = (it for it in _files(_real(target) or "", depth) if it not in self._own)
        return any(
            _is_weights(it)
            or (_native.may_be_weights(_name(it)) and not it.startswith(self._caches))
            for it in files
            if not it.startswith(self._scratch + os.sep)
        )

    def made_folder(self, folder: Any) -> None:
        self._new_folders.add(_real(folder) or "")

    def renamed(self, old: str, new: str) -> None:
        """Follows a file or a folder that has really been renamed."""
        for paths in (self._new_folders, self._own):
            moved = {it for it in paths if it == old or it.startswith(old + os.sep)}
            paths -= moved
            paths |= {new + it.removeprefix(old) for it in moved}
        if os.path.isdir(self._mirror + old):
            self.mark(os.path.dirname(new))
            with contextlib.suppress(OSError):
                _rename(self._mirror + old, self._mirror + new)

    def remove_hollow_folders(self) -> None:
        """A `checkpoint-500` with no weights in it would be picked up by the next real run."""
        for folder in list(self._new_folders) if os.getpid() == self._pid else ():
            if os.path.isdir(self._mirror + folder) and _native.is_checkpoint_folder(_name(folder)):
                # This is guarded too, in case a real job has saved there meanwhile.
                shutil.rmtree(folder, ignore_errors=True)


def _real(target: Any) -> str | None:
    with contextlib.suppress(TypeError, ValueError, OSError):
        return os.path.realpath(os.fsdecode(target))
    return None


def _name(path: str) -> str:
    return os.path.basename(path).encode(errors="replace").decode()


def _files(path: str, depth: int) -> Iterator[str]:
    if os.access(path, os.F_OK) and os.path.isfile(path):
        yield path
    for parent, folders, names in os.walk(path):
        yield from (os.path.join(parent, name) for name in names)
        if parent.count(os.sep) - path.count(os.sep) >= depth:
            folders.clear()


def _is_weights(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with _open(path, "rb") as file:
                return _native.is_weights(_name(path), file.read(512))
    return False
