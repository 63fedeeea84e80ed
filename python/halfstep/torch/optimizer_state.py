"""Takes an optimizer's state, and puts it back."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .tensors import ModelTensors


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, torch.Tensor | list | dict) else value


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return bool(torch.equal(one.cpu(), other.cpu()))
    return one is other or (type(one) is type(other) and repr(one) == repr(other))


class OptimizerState:
    """Most optimizers have all their state in `.state`, which is kept by the parameters' names.

    One that has a `state_dict` of its own, as a wrapper does, is asked for that instead.
    """

    def __init__(self, tensors: ModelTensors) -> None:
        self._tensors, self._optimizer = tensors, tensors.optimizer
        self._has_own_form = (
            type(self._optimizer).state_dict is not torch.optim.Optimizer.state_dict
        )
        self._first_groups = [
            {key: _copied(value) for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]

    def _by_name(self) -> dict[str, Any]:
        """Some optimizers also keep values under names of their own."""
        state = self._optimizer.state
        own = {f"({key})": value for key, value in state.items() if isinstance(key, str)}
        return {name: state[p] for name, p in self._tensors.trained.items() if state.get(p)} | own

    def take(self) -> dict[str, Any]:
        """Returns sections of a snapshot, with the live tensors."""
        # Only what training has changed is kept, so that a resume takes the script's settings.
        groups = [
            {
                key: value
                for key, value in group.items()
                if key != "params" and not (key in first and _are_equal(value, first[key]))
            }
            for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True)
        ]
        if self._has_own_form:
            return {"optimizer": {}, "state_dict": self._optimizer.state_dict(), "groups": groups}
        return {"optimizer": self._by_name(), "state_dict": None, "groups": groups}

    def tensors(self) -> list[torch.Tensor]:
        """In no order that replicas agree on."""
        values = self._optimizer.state_dict() if self._has_own_form else self._by_name()
        return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]

    def load(self, sections: dict[str, Any], join: Callable[[Any], Any]) -> None:
        """`join` makes a value of each stored part, and is called in the order of `take`."""
        if self._has_own_form:
            device = self._tensors.device
            stored = join(sections["state_dict"])
            self._optimizer.load_state_dict(
                tree_map_only(torch.Tensor, lambda t: t.to(device) if t.ndim else t.cpu(), stored)
            )
        else:
            self._optimizer.state.clear()
            for name, entry in sections["optimizer"]["dict"].items():
                self._load_entry(name, join(entry))
        changes = join(sections["groups"])
        if not any(changes):  # A job file may have regrouped its parameters since.
            changes = [{} for _ in self._first_groups]
        for group, first, changed in zip(
            self._optimizer.param_groups, self._first_groups, changes, strict=True
        ):
            for key in set(group) - {"params", *first}:
                del group[key]
            for key, value in changed.items():
                if isinstance(value, torch.Tensor) and isinstance(first.get(key), torch.Tensor):
                    changed[key] = value.to(first[key].device)
            group.update({key: _copied(value) for key, value in first.items()} | changed)

    def _load_entry(self, name: str, values: Any) -> None:
        """Optimizer.load_state_dict would hold two copies, and change the types of some."""
        if name not in self._tensors.trained:
            self._optimizer.state[name[1:-1]] = values
            return
        parameter = self._tensors.trained[name]
        counts_on_device = any(
            group.get("fused") or group.get("capturable") for group in self._optimizer.param_groups
        )

        def place(key: str, value: Any) -> Any:
            if isinstance(value, list):
                return [place(key, item) for item in value]
            if not isinstance(value, torch.Tensor):
                return value
            if value.shape == parameter.shape and key != "step" and not value.is_sparse:
                return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            return value.to(
                parameter.device if value.ndim or counts_on_device else "cpu", copy=True
            )

        self._optimizer.state[parameter] = {key: place(key, value) for key, value in values.items()}
