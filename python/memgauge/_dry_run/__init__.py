"""The job's side of `memgauge dry-run`.

It stands in for the rest of a cluster, and keeps the run's garbage from files and dashboards.
"""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import torch

from memgauge._dry_run import checkpoints, compilers, distributed, trackers


def begin(scratch: Path) -> None:
    """Called in every process of the job, once torch has been imported."""
    if (torch.version.cuda or "").split(".")[0] not in ("12", "13"):
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        _refuse(
            f"dry-run needs PyTorch's build for CUDA 12 or 13, and torch {torch.__version__} has "
            f"{build}. That build runs with no GPU: pip install --force-reinstall torch"
        )
    try:
        checkpoints.protect(scratch)
        trackers.silence()
        distributed.stand_in()
        compilers.stand_in()
    except Exception:
        # Unlike recording, this is not to be done without: the job would overwrite real files.
        _refuse(f"dry-run cannot prepare torch {torch.__version__}:\n{traceback.format_exc()}")


def _refuse(message: str) -> NoReturn:
    print(f"memgauge: error: {message}", file=sys.stderr, flush=True)
    os._exit(2)
