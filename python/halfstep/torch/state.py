"""All of a replica that rewinds with its weights: taking it, putting it back, and checking it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import Invalid
from . import tree
from .fingerprints import checksum_of, word_sums
from .gradients import extremes_of, peak_of
from .program import Program
from .rates import Rates
from .tensors import ModelTensors, plain_name

TensorReader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Snapshot:
    """A replica's state. The tensors are the live ones, unless they have been copied."""

    tree: Any
    tensors: dict[str, torch.Tensor]


def _has_extra_state(module: torch.nn.Module) -> bool:
    return type(module).get_extra_state is not torch.nn.Module.get_extra_state


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return bool(torch.equal(one.cpu(), other.cpu()))
    return one is other or (type(one) is type(other) and repr(one) == repr(other))


class State:
    def __init__(self, program: Program, tensors: ModelTensors, rates: Rates) -> None:
        self._program, self._tensors, self._rates = program, tensors, rates
        self._optimizer = program.optimizer
        self._first_groups = [
            {key: self._copied(value) for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]
        self._with_extra_state = {
            plain_name(name): module
            for name, module in program.model.named_modules()
            if _has_extra_state(module)
        }
        # Some models mask with a weight of minus infinity, which is no fault of training.
        self.finite_weights = {
            name: parameter
            for name, parameter in tensors.trained.items()
            if peak_of(extremes_of(parameter)) < float("inf")
        }
        self._frozen_sums = word_sums(tensors.frozen.values())
        self._written: list[int] = []
        self.step = 0

    @staticmethod
    def _copied(value: Any) -> Any:
        return copy.deepcopy(value) if isinstance(value, torch.Tensor | list | dict) else value

    def _optimizer_state(self) -> dict[str, Any]:
        """By the parameter's name. Some optimizers also keep values under names of their own."""
        state = self._optimizer.state
        own = {f"({key})": value for key, value in state.items() if isinstance(key, str)}
        trained = self._tensors.trained
        return {name: state[p] for name, p in trained.items() if state.get(p)} | own

    def take(self) -> Snapshot:
        # Only what training has changed is kept, so that a resume takes the script's settings.
        groups = [
            {
                key: value
                for key, value in group.items()
                if key != "params" and not (key in first and _are_equal(value, first[key]))
            }
            for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True)
        ]
        whole = {
            "step": self.step,
            "master": self._tensors.trained,
            "buffer": self._tensors.buffers,
            "optimizer": self._optimizer_state(),
            "groups": groups,
            "rates": self._rates.state(),
            "extra": {
                name: part.get_extra_state() for name, part in self._with_extra_state.items()
            },
            "program": self._program.state(),
        }
        tensors: dict[str, torch.Tensor] = {}
        return Snapshot(tree.split(whole, "", tensors), tensors)

    def load(self, stored: Any, read: TensorReader) -> None:
        """Takes the tree of a snapshot. `read` is asked for tensors one by one, in their order."""
        parts = stored["dict"]
        self._optimizer.state.clear()
        for section, own in (("master", self._tensors.trained), ("buffer", self._tensors.buffers)):
            for name, entry in parts[section]["dict"].items():
                value = tree.join(entry, read)
                if name in own and own[name].shape == value.shape:
                    own[name].detach().copy_(value)
                elif section == "master":  # A buffer that differs is a cache, and in no state_dict.
                    raise Invalid(f"the checkpoint's {name} is not a parameter of this model")
        for name, entry in parts["optimizer"]["dict"].items():
            self._load_optimizer_state(name, tree.join(entry, read))
        rest = {key: tree.join(parts[key], read) for key in ("groups", "rates", "extra", "program")}
        for group, first, changed in zip(
            self._optimizer.param_groups, self._first_groups, rest["groups"], strict=True
        ):
            for key in set(group) - {"params", *first}:
                del group[key]
            for key, value in changed.items():
                if isinstance(value, torch.Tensor) and isinstance(first.get(key), torch.Tensor):
                    changed[key] = value.to(first[key].device)
            group.update({key: self._copied(value) for key, value in first.items()} | changed)
        self.step = parts["step"]
        self._rates.load_state(rest["rates"], self.step)
        for name, extra in rest["extra"].items():
            self._with_extra_state[name].set_extra_state(extra)
        self._program.load_state(rest["program"])

    def _load_optimizer_state(self, name: str, values: Any) -> None:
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

    def _sums(self, only_masters: bool = False) -> list[int]:
        tensors = list(self._tensors.trained.values())
        if not only_masters:
            tensors += self._tensors.buffers.values()
            for values in self._optimizer_state().values():
                entries = sorted(values.items()) if isinstance(values, dict) else ()
                tensors += [value for _, value in entries if isinstance(value, torch.Tensor)]
        return word_sums(tensors)

    def digest(self) -> int:
        return checksum_of(self._sums() + word_sums(self._tensors.frozen.values()))

    def note_written(self) -> int:
        """Remembers the state as it is, for `has_changed`. Returns its checksum."""
        self._written = self._sums()
        return checksum_of(self._written)

    def has_changed(self, only_masters: bool) -> bool:
        sums = self._sums(only_masters)
        return sums != self._written[: len(sums)]

    def frozen_have_changed(self) -> bool:
        return word_sums(self._tensors.frozen.values()) != self._frozen_sums

    def parameter_sums(self) -> dict[str, int]:
        parameters = self._tensors.trained | self._tensors.frozen
        return dict(zip(parameters, word_sums(parameters.values()), strict=True))

    def corrupt(self) -> None:
        """For a drill: changes one weight."""
        weights = [weight for weight in self._tensors.trained.values() if weight.numel()]
        victim = weights[len(weights) // 2].detach()
        victim[(0,) * victim.ndim] += 2.0**-4
