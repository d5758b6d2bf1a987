"""Puts Python's own file operations behind the shadows.

This needs no torch, and is done as Python starts, before a script can import any of them by name.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import pathlib
import shutil
from typing import Any

from memgauge._dry_run.patch import Wrapper, wrap
from memgauge._dry_run.shadows import Shadows

_ATTRIBUTES = ("chmod", "chown", "utime", "listxattr", "getxattr", "setxattr")
_WRAPPED = ("stat", "mkdir", "rename", "replace", "unlink", "symlink", "truncate", "open")


@functools.cache
def protect(scratch: pathlib.Path) -> Shadows:
    shadows = Shadows(scratch)
    atexit.register(shadows.remove_hollow_folders)
    originals = {name: getattr(os, name) for name in (*_WRAPPED, *_ATTRIBUTES)}
    _redirect_contents(shadows, scratch)
    _redirect_names(shadows)
    # The standard library tells what a function supports by looking it up in these.
    for supporters in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supporters.update([getattr(os, it) for it in originals if originals[it] in supporters])
    # Python 3.10's pathlib keeps its own references.
    if accessor := getattr(pathlib, "_NormalAccessor", None):
        for name in (*_WRAPPED, "chmod"):
            setattr(accessor, name, getattr(io if name == "open" else os, name))
    return shadows


def _anchored(path: Any, folder: int | None) -> Any:
    """A path that is relative to an open folder, as one that stands alone."""
    return path if folder is None else os.path.join(f"/proc/self/fd/{folder}", os.fsdecode(path))


def _redirect_contents(shadows: Shadows, scratch: pathlib.Path) -> None:
    @wrap("io:open", "builtins")
    def _open(original: Wrapper, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wxa+"):
            return original(shadows.for_reading(file), mode, *args, **kwargs)
        return original(shadows.for_writing(file, in_place="w" not in mode), mode, *args, **kwargs)

    @wrap("os:open")
    def _descriptor(original: Wrapper, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR):
            whole = _anchored(path, kwargs.get("dir_fd"))
            target = shadows.for_writing(whole, in_place=not flags & os.O_TRUNC)
            if target is not whole:
                path, flags = target, flags | os.O_CREAT
        return original(path, flags, *args, **kwargs)

    @wrap("os:truncate")
    def _truncate(original: Wrapper, path: Any, length: int) -> None:
        if (target := shadows.for_writing(path)) is not path:
            open(target, "ab").close()
        original(target, length)

    def _attributes(original: Wrapper, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(
            path if kwargs.get("dir_fd") else shadows.for_reading(path), *args, **kwargs
        )

    for name in _ATTRIBUTES:
        wrap(f"os:{name}")(_attributes)

    @wrap("os:stat")
    def _stat(original: Wrapper, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except FileNotFoundError:
            # Looking for a shadow comes back here.
            is_shadow = isinstance(path, str) and path.startswith(os.path.realpath(scratch))
            if is_shadow or kwargs.get("dir_fd") or (shadow := shadows.for_reading(path)) is path:
                raise
            return original(shadow)


def _redirect_names(shadows: Shadows) -> None:
    def leads_to_the_users(link: Any) -> bool:
        return os.path.islink(link) and shadows.holds_the_users(link)

    @wrap("os:mkdir")
    def _mkdir(original: Wrapper, path: Any, *args: Any, **kwargs: Any) -> None:
        original(path, *args, **kwargs)
        shadows.made_folder(_anchored(path, kwargs.get("dir_fd")))

    @wrap("os:symlink")
    def _symlink(original: Wrapper, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not leads_to_the_users(_anchored(dst, kwargs.get("dir_fd"))):
            original(src, dst, *args, **kwargs)

    @wrap("os:rename")
    @wrap("os:replace")
    def _rename(original: Wrapper, src: Any, dst: Any, **kwargs: Any) -> None:
        src = _anchored(src, kwargs.get("src_dir_fd"))
        dst = _anchored(dst, kwargs.get("dst_dir_fd"))
        if (shadow := shadows.for_reading(src)) is not src:
            original(shadow, shadows.for_writing(dst, saving=True))
        elif shadows.holds_the_users(src):
            # An old checkpoint is being moved aside. It stays, and an empty one takes the new name.
            if os.path.isfile(src):
                open(shadows.for_writing(dst, saving=True), "wb").close()
        elif os.path.isfile(src) and (shadow := shadows.for_writing(dst)) is not dst:
            shutil.move(src, shadow)
        elif not shadows.holds_the_users(dst):
            old = os.path.realpath(os.fsdecode(src))
            original(src, dst)
            shadows.renamed(old, os.path.realpath(os.fsdecode(dst)))
        elif os.path.islink(src):
            os.unlink(src)

    @wrap("os:remove")
    @wrap("os:unlink")
    def _unlink(original: Wrapper, path: Any, *, dir_fd: int | None = None) -> None:
        whole = _anchored(path, dir_fd)
        if leads_to_the_users(whole):
            return
        if os.path.islink(whole) or (target := shadows.for_writing(whole, deleting=True)) is whole:
            original(path, dir_fd=dir_fd)
        else:
            with contextlib.suppress(FileNotFoundError):
                original(target)

    @wrap("shutil:rmtree")
    def _rmtree(original: Wrapper, path: Any, *args: Any, **kwargs: Any) -> None:
        whole = _anchored(path, kwargs.get("dir_fd"))
        if not (shadows.holds_the_users(whole) or shadows.hides_any(whole)):
            original(path, *args, **kwargs)
