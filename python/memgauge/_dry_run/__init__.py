"""The job's side of `memgauge dry-run`.

It stands in for the rest of a cluster, and keeps the run's false results from dashboards.
"""

from __future__ import annotations


def after_torch() -> None:
    """Called in each process of the job that imports torch."""
    import torch

    from memgauge._dry_run import checkpoints, compilers, distributed, trackers

    if (torch.version.cuda or "").split(".")[0] not in ("12", "13"):
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        raise RuntimeError(
            f"it needs PyTorch's build for CUDA 12 or 13, and torch {torch.__version__} has "
            f"{build}. That build runs with no GPU: pip install --force-reinstall torch"
        )
    checkpoints.stand_in()
    trackers.silence()
    distributed.stand_in()
    compilers.stand_in()
