"""Asks IPython about its cells, if the job runs in it."""

from __future__ import annotations

import sys


def cell_name(file: str) -> str | None:
    """Returns a name like `In[3]` if `file` stands for a cell. That needs IPython 8 or later."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return str(found[1]) if name_of and (found := name_of(file)) else None
