"""Tells the captures which blocks are parameters, gradients and optimizer state.

It asks at updates 1, 2, 4, 8 and so on, so it has no steady cost. The report knows the gradients of
the other steps by their likeness to those.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from memgauge import _native, _torch


class Labeller:
    def __init__(self) -> None:
        self._updates, self.has_optimizer = 0, False
        # By id, as a module may define equality. A frozen heap cannot be searched again.
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def restart(self) -> None:
        """For a new capture."""
        self._updates, self.has_optimizer = 0, False

    def is_due(self, by_optimizer: bool) -> bool:
        """Counts an update. Until there is an optimizer, the user's steps stand in for those."""
        self._updates = 1 if by_optimizer != self.has_optimizer else self._updates + 1
        self.has_optimizer = by_optimizer
        return self._updates.bit_count() == 1

    def label_at_an_update(self) -> None:
        self.label(search=self._updates.bit_length() % 4 == 1)

    def at_the_end(self, failed: bool) -> None:
        if failed or not self._updates:
            self.label(search=True)

    def label(self, search: bool) -> None:
        if search:
            found: list[Any] = _native.instances_of(torch.nn.Module, torch.optim.Optimizer)
            self._owners.update((id(each), each) for each in found)
        labels: dict[tuple[str, int, int], tuple[str, str]] = {}
        fixed: dict[int, int] = {}
        with _torch.plain_tensors():
            for tensor, role, module in _roles(list(self._owners.values())):
                for kind, index, address, _ in _torch.storages(tensor):
                    labels.setdefault((kind, index, address), (role, module))
                    if role == "parameter" and kind == "cpu" and _torch.may_be_mapped(tensor):
                        fixed[tensor.data_ptr()] = tensor.nbytes
        _native.label([(*block, *label) for block, label in labels.items()])
        if fixed:
            _native.note_mapped_parameters(list(fixed.items()))


def _roles(owners: list[Any]) -> Iterator[tuple[torch.Tensor, str, str]]:
    modules = [it for it in owners if isinstance(it, torch.nn.Module)]
    optimizers = [vars(it) for it in owners if isinstance(it, torch.optim.Optimizer)]
    parents = {id(it): each for each in modules for it in vars(each).get("_modules", {}).values()}
    parameters: dict[int, tuple[Any, str]] = {}
    for module in modules:
        for each in vars(module).get("_parameters", {}).values():
            parameters.setdefault(id(each), (each, _owner_name(module, parents)))
    for optimizer in optimizers:
        for group in optimizer.get("param_groups", ()):
            for each in group["params"]:
                parameters.setdefault(id(each), (each, ""))

    for parameter, name in parameters.values():
        if isinstance(parameter, torch.Tensor):
            yield parameter, "parameter", name
            # Megatron accumulates in a buffer of its own.
            gradients = (
                parameter.grad if parameter.is_leaf else None,
                vars(parameter).get("main_grad"),
            )
            yield from ((it, "gradient", name) for it in gradients if isinstance(it, torch.Tensor))
    for optimizer in optimizers:
        for parameter, state in optimizer.get("state", {}).items():
            name = parameters.get(id(parameter), (None, ""))[1]
            values = state.values() if isinstance(state, dict) else [state]
            for value in values:
                items = value if isinstance(value, list | tuple) else [value]
                yield from ((it, "state", name) for it in items if isinstance(it, torch.Tensor))


def _owner_name(module: Any, parents: dict[int, Any]) -> str:
    """The class of the innermost module around it that is not torch's, as for activations."""
    around = module
    for _ in range(64):
        if around is None:
            break
        # FSDP puts a class of its own in front of the user's.
        classes = (it for it in type(around).__mro__ if issubclass(it, torch.nn.Module))
        if own := next((it for it in classes if not it.__module__.startswith("torch.")), None):
            return own.__name__
        around = parents.get(id(around))
    return type(module).__name__
