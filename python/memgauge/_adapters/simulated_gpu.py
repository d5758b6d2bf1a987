"""What the simulated GPU, if it is loaded into this process, has to tell the report."""

from __future__ import annotations

import ctypes
import functools
import sys

from memgauge import _native

_ALWAYS = (
    "On a simulated GPU every value read back is zero, so shapes and branches that depend on data "
    "may differ. Other streams never lag, so a real peak may be a little higher."
)

_notes = [_ALWAYS]


@functools.cache
def _library() -> ctypes.CDLL | None:
    process = ctypes.CDLL(None) if sys.platform == "linux" else None
    return process if hasattr(process, "memgauge_simgpu_notes") else None


def is_active() -> bool:
    return _library() is not None


def note(sentence: str) -> None:
    """Says in the report what stood in for something, and which way the error leans."""
    if sentence not in _notes:
        _notes.append(sentence)
        record_facts()


def record_facts() -> None:
    if library := _library():
        overhead, text = ctypes.c_uint64(), ctypes.create_string_buffer(1 << 14)
        library.memgauge_simgpu_overhead(ctypes.byref(overhead))
        library.memgauge_simgpu_notes(text, ctypes.c_size_t(len(text)))
        _native.set_fact(None, "overhead", str(overhead.value))
        for sentence in (*_notes, *text.value.decode().splitlines()):
            _native.set_fact(None, f"note/{sentence[:60]}".replace("=", " "), sentence)
