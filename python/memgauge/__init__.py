"""Records and explains the memory of PyTorch training.

`Session` records a block of code, and `load` reads what was recorded, or any PyTorch snapshot.
Importing this package does not import torch.
"""

from memgauge._native import VERSION as __version__

# This is not imported from `typing`, as that import would take 10% of `memgauge report`'s time.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from memgauge._answers import (
        Advice,
        BlockFacts,
        Candidate,
        Cause,
        Change,
        Check,
        Cure,
        Cures,
        DevicePeak,
        DeviceReport,
        Diff,
        File,
        Finding,
        Fit,
        FitResult,
        FitSearch,
        FitTrial,
        GcPauses,
        Holder,
        KeptBy,
        Leak,
        Leaks,
        LoggedOom,
        Loop,
        Match,
        Oom,
        Peak,
        Plan,
        RankPauses,
        Report,
        Site,
        Tune,
        Unreadable,
        Verdict,
    )
    from memgauge._fit import DryRunError, dry_run, fit
    from memgauge._gc.plan import GcSchedule
    from memgauge._load import ReadError, Trace, load
    from memgauge._session import Session
    from memgauge._window import Window
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'memgauge' has no attribute {name!r}")
        from memgauge import _answers, _fit, _load, _session, _window
        from memgauge._gc import plan

        homes = (_answers, _load, _fit, _session, _window, plan)
        return next(getattr(home, name) for home in homes if hasattr(home, name))

    def __dir__() -> list[str]:
        return __all__


def load_ipython_extension(shell: object) -> None:
    """Adds the cell magic `%%memgauge`. IPython calls this for `%load_ext memgauge`."""
    from memgauge import _magic

    _magic.register(shell)


__all__ = [
    "Advice",
    "BlockFacts",
    "Candidate",
    "Cause",
    "Change",
    "Check",
    "Cure",
    "Cures",
    "DevicePeak",
    "DeviceReport",
    "Diff",
    "DryRunError",
    "File",
    "Finding",
    "Fit",
    "FitResult",
    "FitSearch",
    "FitTrial",
    "GcPauses",
    "GcSchedule",
    "Holder",
    "KeptBy",
    "Leak",
    "Leaks",
    "LoggedOom",
    "Loop",
    "Match",
    "Oom",
    "Peak",
    "Plan",
    "RankPauses",
    "ReadError",
    "Report",
    "Session",
    "Site",
    "Trace",
    "Tune",
    "Unreadable",
    "Verdict",
    "Window",
    "__version__",
    "dry_run",
    "fit",
    "load",
]
