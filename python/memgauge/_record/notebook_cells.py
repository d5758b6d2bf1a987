"""Records the names and the code of a notebook's cells, which are in no file."""

from __future__ import annotations

import linecache
import sys

from memgauge import _native

# These facts are written again in each part of a capture, so they must stay small.
_MAX_LINES = 500
_MAX_LINE_LENGTH = 200


class NotebookCells:
    """Only lines that are on a recorded stack are kept, as any other may hold a password."""

    def __init__(self) -> None:
        self._known_frames = 0
        self._lines_left = _MAX_LINES

    def record_new_lines(self) -> None:
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        # IPython names its cells from version 8 on.
        name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
        if not name_of:
            return
        lines, self._known_frames = _native.recorded_lines(self._known_frames)
        for file, line in lines:
            if self._lines_left > 0 and (name := name_of(file)):
                self._lines_left -= 1
                code = linecache.getline(file, line).rstrip()[:_MAX_LINE_LENGTH]
                _native.set_fact(None, f"cell/{file}", name[1])
                _native.set_fact(None, f"cell_line/{file}:{line}", code)
