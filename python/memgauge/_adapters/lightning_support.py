"""The base of our Lightning callbacks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import torch

from memgauge._guard import harmless


def _bases() -> list[type]:
    """Lightning comes under two names, and each accepts only its own `Callback`."""
    bases, errors = [], []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(importlib.import_module(package).Callback)
        except Exception as error:
            errors.append(error)
    if not bases:
        raise ImportError("this needs Lightning: pip install 'memgauge[lightning]'") from errors[0]
    return list(dict.fromkeys(bases))


if TYPE_CHECKING:
    _Either = object
else:

    class _Either(*_bases()):
        pass


class Callback(_Either):
    @property
    def state_key(self) -> str:
        """One base looks to the other like a callback with state, whose key must be unique."""
        return f"{type(self).__qualname__}@{id(self):x}"

    def __getstate__(self) -> dict[str, Any]:
        """Lightning lends each callback two methods of the model, which must not come along."""
        return {key: it for key, it in vars(self).items() if key not in ("log", "log_dict")}

    def _log(self, module: Any, metrics: dict[str, float]) -> None:
        with harmless("log the memory metrics"):
            log = getattr(self, "log", None) or module.log
            # Lightning would copy a Python number to the GPU. A CPU tensor stays where it is.
            values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu")
            for name, value in zip(metrics, values, strict=True):
                log(name, value, batch_size=1)
