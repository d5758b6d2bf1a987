"""The class of the paths that memgauge makes inside a job.

NeMo wraps the constructor of each class among a trainer's arguments. If one is a `pathlib.Path`, no
other can be made in that process. This subclass keeps the constructor that it should have.
"""

import os
import pathlib
from typing import TYPE_CHECKING

__all__ = ["Path"]

if TYPE_CHECKING:
    from pathlib import Path
else:

    class Path(pathlib.PosixPath if os.name == "posix" else pathlib.WindowsPath):
        __slots__ = ()
        __init__ = pathlib.Path.__init__
