"""The job's side of `memgauge dry-run`.

It stands in for the rest of a cluster, and keeps the run's garbage from files and dashboards.
"""

from __future__ import annotations

from pathlib import Path

from memgauge._dry_run import files


def before_the_script(scratch: str) -> None:
    """Called as each Python of the job starts."""
    files.protect(Path(scratch))


def after_torch(scratch: str) -> None:
    """Called in each process of the job that imports torch."""
    import torch

    from memgauge._dry_run import checkpoints, compilers, distributed, trackers

    if (torch.version.cuda or "").split(".")[0] not in ("12", "13"):
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        raise RuntimeError(
            f"it needs PyTorch's build for CUDA 12 or 13, and torch {torch.__version__} has "
            f"{build}. That build runs with no GPU: pip install --force-reinstall torch"
        )
    checkpoints.protect(files.protect(Path(scratch)))
    trackers.silence()
    distributed.stand_in()
    compilers.stand_in()
