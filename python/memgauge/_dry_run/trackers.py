"""The environment turns experiment trackers off. These are for scripts that overrule it."""

from __future__ import annotations

import os
from typing import Any

from memgauge._dry_run.patch import Wrapper, wrap


def silence() -> None:
    scratch = os.environ["MLFLOW_TRACKING_URI"]

    @wrap("wandb:init")
    def _wandb(original: Wrapper, *args: Any, **options: Any) -> Any:
        return original(*args, **{**options, "mode": "disabled"})

    @wrap("wandb:login")
    def _login(*_: Any, **__: Any) -> bool:
        return True

    # Every client, however it was given its address, gets its store here.
    @wrap("mlflow.tracking._tracking_service.utils:_get_store")
    def _mlflow(original: Wrapper, *_: Any, **__: Any) -> Any:
        return original(scratch)
