"""Records the places where a guessed value left the GPU, and may have decided something."""

from __future__ import annotations

import json
import linecache
import os
import re
import sysconfig
from types import FrameType
from typing import Literal

import torch

from memgauge import _native
from memgauge._dry_run.patch import callers
from memgauge._dry_run.values import comparisons, memory

# The job may use a number for anything. Only a second run with other guesses shows what for.
Kind = Literal["shape", "branch", "number"]

_HIDDEN = tuple(os.path.dirname(str(it.__file__)) + os.sep for it in (torch, _native))
_LIBRARIES = tuple(sysconfig.get_path(it) + os.sep for it in ("stdlib", "purelib", "platlib"))

# What these read decides nothing. The first prints a tensor, and the second validates arguments.
# The third is `SyncBatchNorm`, whose exact counts are marked as guesses as they travel with some.
# The last draws initial weights again until all are within bounds, which other guesses never are.
_HARMLESS = (
    torch._tensor_str.__file__,
    torch.distributions.distribution.__file__,
    torch.nn.modules._functions.__file__,
    torch.nn.init.__file__,
)

# As in `if loss.isnan() or loss > 100`. A dry run assumes that the job does not diverge.
_TEST_FOR_DIVERGENCE = re.compile(r"\bis(nan|inf|finite)\(")

# A job may have any number of such places, and a report names only the first few.
_MAX_PLACES = 64

_recorded: set[str] = set()


def record_if_compared(level: int) -> bool:
    """Called when a guessed float is read. Returns whether it may have decided a branch."""
    place = comparisons.find(_frames(), _is_library)
    return place is not None and record("branch", level, place)


def record(kind: Kind, level: int, place: tuple[str, int] | None = None) -> bool:
    """Returns whether the guess may have decided something. `place` defaults to the caller's."""
    if any(it.f_code.co_filename in _HARMLESS for it in callers()):
        return False
    places = [*filter(None, [place]), *((it.f_code.co_filename, it.f_lineno) for it in _frames())]
    if kind == "branch" and places and _TEST_FOR_DIVERGENCE.search(linecache.getline(*places[0])):
        return False
    own = next((it for it in places if not _is_library(it[0])), None)
    first, caller = (
        it and {"file": it[0], "line": it[1]} for it in (next(iter(places), None), own)
    )
    decision = {
        "kind": kind,
        "is_choice": level == memory.CHOSEN,
        "place": first,
        "caller": None if caller == first else caller,
    }
    text = json.dumps(decision)
    if text not in _recorded and len(_recorded) < _MAX_PLACES:
        _native.set_fact(None, f"guess/{len(_recorded)}", text)
        _recorded.add(text)
    return True


def _frames() -> list[FrameType]:
    """The calling thread's frames outside PyTorch and memgauge, innermost first."""
    return [it for it in callers() if not it.f_code.co_filename.startswith(_HIDDEN)]


def _is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file
