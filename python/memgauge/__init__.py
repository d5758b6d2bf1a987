"""Records and explains the memory of PyTorch training.

`Session` records a block of code, and `load` reads what was recorded, or any PyTorch snapshot.
Importing this package does not import torch.
"""

from memgauge._native import VERSION as __version__

# Not from `typing`, whose import would be a tenth of the time of `memgauge report`.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from memgauge._answers import (
        DevicePeak,
        DeviceReport,
        File,
        Finding,
        Fit,
        Holder,
        Oom,
        Peak,
        Report,
        Site,
        Unreadable,
    )
    from memgauge._load import ReadError, Trace, load
    from memgauge._session import Session
    from memgauge._window import Window
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'memgauge' has no attribute {name!r}")
        from memgauge import _answers, _load, _session, _window

        homes = (_answers, _load, _session, _window)
        return next(getattr(home, name) for home in homes if hasattr(home, name))

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "DevicePeak",
    "DeviceReport",
    "File",
    "Finding",
    "Fit",
    "Holder",
    "Oom",
    "Peak",
    "ReadError",
    "Report",
    "Session",
    "Site",
    "Trace",
    "Unreadable",
    "Window",
    "__version__",
    "load",
]
