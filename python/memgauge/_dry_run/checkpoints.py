"""Puts behind the shadows the savers and loaders that go past Python's `open`, in C++ or Rust."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from memgauge import _simulation
from memgauge._dry_run.patch import Wrapper, wrap
from memgauge._dry_run.shadows import Shadows

# Above this, a checkpoint is saved without its data.
_MAX_REAL_BYTES = 1 << 30

# Each function with the modules that import it, and the place and name of its file's argument.
_SAVERS = [
    (["torch.serialization:save", "torch"], 1, "f"),
    (["torch.jit._serialization:save", "torch.jit"], 1, "f"),
    (["torch.jit._script:RecursiveScriptModule.save"], 1, "f"),
    (["torch.jit._script:RecursiveScriptModule._save_for_lite_interpreter"], 1, "f"),
    (["torch.export:save"], 1, "f"),
    (["torch.package.package_exporter:PackageExporter.__init__"], 1, "f"),
    (["safetensors.torch:serialize_file"], 1, "filename"),
    (["safetensors.numpy:serialize_file"], 1, "filename"),
]
_LOADERS = [
    (["torch.serialization:load", "torch"], 0, "f"),
    (["torch.jit._serialization:load", "torch.jit"], 0, "f"),
    (["torch.export:load"], 0, "f"),
    (["safetensors:safe_open", "safetensors.torch", "safetensors.numpy"], 0, "filename"),
]


def protect(shadows: Shadows) -> None:
    for_saving = functools.partial(shadows.for_writing, saving=True)
    for names, place, keyword in _SAVERS:
        wrap(*names)(_redirecting(for_saving, place, keyword))
    for names, place, keyword in _LOADERS:
        wrap(*names)(_redirecting(shadows.for_reading, place, keyword))

    @wrap("torch.serialization:save", "torch")
    def _save(original: Wrapper, obj: Any, *args: Any, **kwargs: Any) -> Any:
        holes = getattr(torch.serialization, "skip_data", None) if _is_large(obj) else None
        with (holes or contextlib.nullcontext)():
            return original(obj, *args, **kwargs)

    @wrap("safetensors.torch:save_file")
    def _save_file(original: Wrapper, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return original({} if _is_large(tensors) else tensors, *args, **kwargs)

    saver, package = "torch.distributed.checkpoint.state_dict_saver", "torch.distributed.checkpoint"

    @wrap(f"{saver}:save", package)
    @wrap(f"{saver}:save_state_dict", package)
    def _save_shards(*_: Any, checkpoint_id: Any = None, **options: Any) -> None:
        _simulation.note("Distributed checkpoints were skipped, with any memory that they take.")
        shadows.mark(checkpoint_id or getattr(options.get("storage_writer"), "path", None))

    @wrap(f"{saver}:async_save", package)
    def _save_later(*_: Any, **options: Any) -> concurrent.futures.Future[None]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_result(_save_shards(**options))
        # Later releases may give an object with a future for each stage.
        vars(done).update(staging_completion=done, upload_completion=done)
        return done


def _redirecting(redirect: Callable[[Any], Any], place: int, keyword: str) -> Wrapper:
    def wrapper(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        if place < len(args):
            args = (*args[:place], redirect(args[place]), *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = redirect(kwargs[keyword])
        return original(*args, **kwargs)

    return wrapper


def _is_large(state: object) -> bool:
    tensors = [it for it in tree_leaves(state) if isinstance(it, torch.Tensor)]
    return sum(it.numel() * it.element_size() for it in tensors) > _MAX_REAL_BYTES
