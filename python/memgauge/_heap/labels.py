"""Tells the captures which blocks are parameters, gradients and optimizer state.

It asks at updates 1, 2, 4, 8 and so on, so it has no steady cost. The report knows the gradients of
the other steps by their likeness to those.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from memgauge import _native
from memgauge._adapters import pytorch
from memgauge._guard import OneThreadAtATime


class Labeller:
    def __init__(self) -> None:
        self._updates, self.has_optimizer = 0, False
        self._turns = OneThreadAtATime()
        # By id, as a module may define equality.
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def restart(self) -> None:
        """For a new capture, which may be that of a forked child."""
        self._updates, self.has_optimizer = 0, False
        self._turns = OneThreadAtATime()

    def is_due(self, by_optimizer: bool) -> bool:
        """Counts an update. Until there is an optimizer, the user's steps stand in for those."""
        self._updates = 1 if by_optimizer != self.has_optimizer else self._updates + 1
        self.has_optimizer = by_optimizer
        return self._updates.bit_count() == 1

    def label_at_an_update(self, optimizer: torch.optim.Optimizer | None) -> None:
        """`optimizer` is the one that this thread has just run."""
        self._label_in_turn(self._updates.bit_length() % 4 == 1, optimizer)

    def at_the_end(self, failed: bool) -> None:
        if failed or not self._updates:
            self._label_in_turn(search=True, stepped=None)

    def _label_in_turn(self, search: bool, stepped: torch.optim.Optimizer | None) -> None:
        with self._turns.turn() as is_my_turn:
            if is_my_turn:
                self._label(search, stepped)

    def _label(self, search: bool, stepped: torch.optim.Optimizer | None) -> None:
        found: list[Any] = [] if stepped is None else [stepped]
        if search:
            found += _native.instances_of(torch.nn.Module, torch.optim.Optimizer)
        self._owners.update((id(each), each) for each in found)
        labels: dict[tuple[str, int, int], tuple[str, str]] = {}
        fixed: dict[int, int] = {}
        with pytorch.plain_tensors():
            for tensor, role, module in _roles(list(self._owners.values()), stepped):
                for kind, index, address, _ in pytorch.storages(tensor):
                    labels.setdefault((kind, index, address), (role, module))
                    if role == "parameter" and kind == "cpu" and pytorch.may_be_mapped(tensor):
                        fixed[tensor.data_ptr()] = tensor.nbytes
        _native.label([(*block, *label) for block, label in labels.items()])
        if fixed:
            _native.note_mapped_parameters(list(fixed.items()))


def _roles(
    owners: list[Any], stepped: torch.optim.Optimizer | None
) -> Iterator[tuple[torch.Tensor, str, str]]:
    modules = [it for it in owners if isinstance(it, torch.nn.Module)]
    optimizers = [it for it in owners if isinstance(it, torch.optim.Optimizer)]
    parents = {id(it): each for each in modules for _, it in _items(each, "_modules")}
    names: dict[int, str] = {}
    parameters: dict[int, torch.Tensor] = {}
    for module in modules:
        for _, each in _items(module, "_parameters"):
            if isinstance(each, torch.Tensor) and id(each) not in parameters:
                parameters[id(each)], names[id(each)] = each, _owner_name(module, parents)
    parameters.update((id(it), it) for each in optimizers for it in _parameters_of(each))

    gradients = pytorch.gradients(list(parameters.values()))
    if stepped is not None:
        gradients |= pytorch.gradients(_parameters_of(stepped), of_this_thread=True)
    for key, parameter in parameters.items():
        name = names.get(key, "")
        yield parameter, "parameter", name
        # Megatron accumulates in a buffer of its own.
        both = (gradients.get(key), vars(parameter).get("main_grad"))
        yield from ((it, "gradient", name) for it in both if isinstance(it, torch.Tensor))
    for optimizer in optimizers:
        for parameter, state in _items(optimizer, "state"):
            name = names.get(id(parameter), "")
            for value in list(state.values()) if isinstance(state, dict) else [state]:
                items = value if isinstance(value, list | tuple) else [value]
                yield from ((it, "state", name) for it in items if isinstance(it, torch.Tensor))


def _items(owner: object, attribute: str) -> list[tuple[Any, Any]]:
    """A copy, as another thread may add to the dict. An owner may be only half built."""
    mapping = vars(owner).get(attribute, {})
    return list((dict.copy(mapping) if isinstance(mapping, dict) else mapping).items())


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = vars(optimizer).get("param_groups", ())
    return [it for group in groups for it in group["params"] if isinstance(it, torch.Tensor)]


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
