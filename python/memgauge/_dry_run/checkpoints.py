"""Sends a dry run's checkpoints to a scratch folder. They hold zeros, and must replace nothing.

Skipping the writes would not do: a script opens its file before it saves, renames it afterwards,
deletes the one before, and may load it again. So each of those sees the scratch copy instead.
"""

from __future__ import annotations

import atexit
import builtins
import concurrent.futures
import contextlib
import hashlib
import io
import os
import pathlib
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from memgauge import _native, _simulation
from memgauge._dry_run.patch import Wrapper, by_name, wrap

# Above this, tensors are saved as holes in the file.
_MAX_REAL_BYTES = 1 << 30

_open, _stat, _rmtree = io.open, os.stat, shutil.rmtree


class _Shadows:
    """A file that has a copy in the scratch folder is shadowed, for every process of the job."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = os.path.realpath(scratch)
        self._folder = os.path.join(self._scratch, "checkpoints")
        # Downloaded weights are real, and belong in their caches.
        homes = [
            os.environ.get(it) for it in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
        ]
        caches = filter(None, [*homes, os.path.expanduser("~/.cache")])
        self._caches = tuple(os.path.realpath(it) + os.sep for it in caches)
        self.new_folders: set[str] = set()
        self._spoiled_folders: set[str] = set()
        self._pid = os.getpid()
        # Files that were absent or empty until this process wrote to them.
        self._own: set[str] = set()

    def _shadow(self, path: str) -> str:
        return os.path.join(self._folder, hashlib.sha256(os.fsencode(path)).hexdigest())

    def for_reading(self, target: Any) -> Any:
        # Most runs save nothing, and resolving every path that Python opens would slow them.
        path = _real(target) if os.access(self._folder, os.F_OK) else None
        return self._shadow(path) if path and os.access(self._shadow(path), os.F_OK) else target

    def for_writing(self, target: Any, is_checkpoint: bool = False) -> Any:
        path = _real(target)
        if not path or path.startswith((self._scratch + os.sep, "/dev/", "/proc/")):
            return target
        if not (is_checkpoint or self.for_reading(path) != path or self._guards(path)):
            if not os.access(path, os.F_OK) or _stat(path).st_size == 0:
                self._own.add(path)
            return target
        _simulation.note("Checkpoints went to a temporary folder, and yours are untouched.")
        os.makedirs(self._folder, exist_ok=True)
        self._spoiled_folders.add(os.path.dirname(path))
        return self._shadow(path)

    def _guards(self, path: str) -> bool:
        folder, name = os.path.split(path)
        if not os.access(path, os.F_OK):
            return _native.is_weights(_text(name), b"") and not path.startswith(self._caches)
        if _native.is_checkpoint_companion(_text(name)):
            return any(_is_weights(os.path.join(folder, other)) for other in os.listdir(folder))
        return os.path.isfile(path) and self.holds_the_users(path)

    def holds_the_users(self, target: Any) -> bool:
        """Whether a file or a folder has weights that this process did not write."""
        paths = [os.fsdecode(target)]
        paths += [os.path.join(it, name) for it, _, names in os.walk(paths[0]) for name in names]
        return any(_real(it) not in self._own and _is_weights(it) for it in paths)

    def remove_spoiled_folders(self) -> None:
        """A `checkpoint-500` with no weights in it would be picked up by the next real run."""
        for folder in self.new_folders & self._spoiled_folders:
            if os.getpid() == self._pid and _native.is_checkpoint_folder(
                _text(os.path.basename(folder))
            ):
                _rmtree(folder, ignore_errors=True)


def _real(target: Any) -> str | None:
    with contextlib.suppress(TypeError, ValueError, OSError):
        return os.path.realpath(os.fsdecode(target))
    return None


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _is_weights(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with _open(path, "rb") as file:
                return _native.is_weights(_text(os.path.basename(path)), file.read(512))
    return False


def protect(scratch: Path) -> None:
    shadows = _Shadows(scratch)
    atexit.register(shadows.remove_spoiled_folders)
    _redirect_libraries(shadows)
    names = ("stat", "mkdir", "rename", "replace", "unlink")
    originals = {name: getattr(os, name) for name in (*names, "open")}
    _redirect_files(shadows)
    # The standard library tells what a function supports by looking it up in these.
    for supporters in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supporters.update(getattr(os, it) for it in originals if originals[it] in supporters)
    # Python 3.10's pathlib keeps its own references.
    if accessor := getattr(pathlib, "_NormalAccessor", None):
        accessor.open = io.open
        for name in names:
            setattr(accessor, name, getattr(os, name))


def _redirect_libraries(shadows: _Shadows) -> None:
    """These write from C++ or Rust, past Python's `open`."""

    @wrap("torch.serialization:save", "torch")
    def _save(original: Wrapper, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [it for it in tree_leaves(obj) if isinstance(it, torch.Tensor) and it.is_cuda]
        large = sum(it.numel() * it.element_size() for it in tensors) > _MAX_REAL_BYTES
        holes = getattr(torch.serialization, "skip_data", None) if large else None
        with (holes or contextlib.nullcontext)():
            return original(obj, shadows.for_writing(f, is_checkpoint=True), *args, **kwargs)

    @wrap("torch.serialization:load", "torch")
    def _load(original: Wrapper, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(shadows.for_reading(f), *args, **kwargs)

    @wrap("safetensors.torch:save_file")
    def _save_file(
        original: Wrapper, tensors: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> Any:
        large = sum(it.nbytes for it in tensors.values()) > _MAX_REAL_BYTES
        filename = shadows.for_writing(filename, is_checkpoint=True)
        return original({} if large else tensors, filename, *args, **kwargs)

    # For a script that had imported the function above before it imported torch.
    @wrap("safetensors.torch:serialize_file")
    @wrap("safetensors.numpy:serialize_file")
    def _serialize(
        original: Wrapper, tensors: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return original(tensors, shadows.for_writing(filename, is_checkpoint=True), *args, **kwargs)

    @wrap("safetensors.torch:load_file")
    def _load_file(original: Wrapper, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(shadows.for_reading(filename), *args, **kwargs)

    saver, package = "torch.distributed.checkpoint.state_dict_saver", "torch.distributed.checkpoint"

    @wrap(f"{saver}:save", package)
    @wrap(f"{saver}:save_state_dict", package)
    def _save_shards(*_: Any, **__: Any) -> None:
        _simulation.note("Distributed checkpoints were skipped, with any memory that they take.")

    @wrap(f"{saver}:async_save", package)
    def _save_later(*_: Any, **__: Any) -> concurrent.futures.Future[None]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_result(_save_shards())
        return done


def _redirect_files(shadows: _Shadows) -> None:
    @wrap("io:open", builtins.__name__)
    def _open_file(original: Wrapper, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wxa+"):
            return original(shadows.for_reading(file), mode, *args, **kwargs)
        target = shadows.for_writing(file)
        if target is not file and "w" not in mode and shadows.for_reading(file) is file:
            with (
                contextlib.suppress(FileNotFoundError),
                _open(file, "rb") as old,
                _open(target, "xb") as new,
            ):
                shutil.copyfileobj(old, new)
        return original(target, mode, *args, **kwargs)

    @wrap("os:open")
    def _open_descriptor(
        original: Wrapper, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if flags & (os.O_TRUNC | os.O_EXCL) and kwargs.get("dir_fd") is None:
            target = shadows.for_writing(path)
            path, flags = target, flags if target is path else flags | os.O_CREAT
        return original(path, flags, *args, **kwargs)

    @wrap("os:stat")
    def _stat_file(original: Wrapper, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except FileNotFoundError:
            if kwargs or (shadow := shadows.for_reading(path)) is path:
                raise
            return original(shadow)

    @wrap("os:mkdir")
    def _mkdir(original: Wrapper, path: Any, *args: Any, **kwargs: Any) -> None:
        original(path, *args, **kwargs)
        shadows.new_folders.add(_real(path) or "")

    @wrap("os:rename")
    @wrap("os:replace")
    def _rename(original: Wrapper, src: Any, dst: Any, **kwargs: Any) -> None:
        if (shadow := shadows.for_reading(src)) is not src:
            original(shadow, shadows.for_writing(dst, is_checkpoint=True))
        elif shadows.holds_the_users(src):
            # An old checkpoint is being moved aside. It stays, and an empty one takes the new name.
            if os.path.isfile(src):
                _open(shadows.for_writing(dst, is_checkpoint=True), "wb").close()
        elif os.path.isfile(src) and (shadow := shadows.for_writing(dst)) is not dst:
            shutil.move(src, shadow)
        else:
            original(src, dst, **kwargs)

    @wrap("os:remove")
    @wrap("os:unlink")
    def _unlink(original: Wrapper, path: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or (target := shadows.for_writing(path)) is path:
            original(path, **kwargs)
        else:
            with contextlib.suppress(FileNotFoundError):
                original(target)

    @wrap("shutil:rmtree")
    def _remove_tree(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        if not shadows.holds_the_users(by_name(original, args, kwargs)["path"]):
            original(*args, **kwargs)
