"""All of a replica that rewinds with its weights: taking it, putting it back, and checking it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import Invalid
from . import tree
from .fingerprints import checksum_of, word_sums
from .gradients import extremes_of, peak_of
from .optimizer_state import OptimizerState
from .program import Program
from .rates import Rates
from .tensors import ModelTensors, plain_name

TensorReader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Snapshot:
    """A replica's state. The tensors are the live ones, unless they have been copied."""

    tree: Any
    tensors: dict[str, torch.Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def _has_extra_state(module: torch.nn.Module) -> bool:
    return type(module).get_extra_state is not torch.nn.Module.get_extra_state


class State:
    def __init__(self, program: Program, tensors: ModelTensors, rates: Rates) -> None:
        self._program, self._tensors, self._rates = program, tensors, rates
        self._optimizer = OptimizerState(tensors)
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
        self._base_sums = word_sums(self._tensors.unstored)
        self._written: list[int] = []
        self.step = 0

    def take(self) -> Snapshot:
        whole = {
            "step": self.step,
            **self._tensors.stored(),
            **self._optimizer.take(),
            "paused": [name for name, p in self._tensors.trained.items() if not p.requires_grad],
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

        def join(part: Any) -> Any:
            return tree.join(part, read)

        for section, own in self._tensors.stored().items():
            for name, entry in parts[section]["dict"].items():
                value = join(entry)
                if name in own and own[name].shape == value.shape:
                    own[name].detach().copy_(value)
                elif section != "buffer":  # A buffer that differs is a cache, and in no state_dict.
                    raise Invalid(f"the checkpoint's {name} is not a parameter of this model")
        self._optimizer.load(parts, join)
        paused = set(parts["paused"])
        for name, parameter in self._tensors.trained.items():
            parameter.requires_grad_(name not in paused)
        self.step = parts["step"]
        self._rates.load_state(join(parts["rates"]), self.step)
        for name, extra in join(parts["extra"]).items():
            self._with_extra_state[name].set_extra_state(extra)
        self._program.load_state(join(parts["program"]))

    def _sums(self, only_masters: bool = False) -> list[int]:
        if only_masters:
            return word_sums(self._tensors.trained.values())
        weights = [tensor for own in self._tensors.stored().values() for tensor in own.values()]
        sums = word_sums(weights + self._optimizer.tensors())
        return sums[: len(weights)] + sorted(sums[len(weights) :])

    def digest(self) -> int:
        return checksum_of(self._sums() + word_sums(self._tensors.unstored))

    def note_written(self) -> int:
        """Remembers the state as it is, for `has_changed`. Returns its checksum."""
        self._written = self._sums()
        return checksum_of(self._written)

    def has_changed(self, only_masters: bool) -> bool:
        sums = self._sums(only_masters)
        return sums != self._written[: len(sums)]

    def frozen_have_changed(self, forget: bool = False) -> bool:
        """Of those that no checkpoint has. With `forget`, they count as unchanged from now on."""
        before, now = self._base_sums, word_sums(self._tensors.unstored)
        if forget:
            self._base_sums = now
        return now != before

    def parameter_sums(self) -> dict[str, int]:
        parameters = self._tensors.trained | self._tensors.frozen
        return dict(zip(parameters, word_sums(parameters.values()), strict=True))

    def corrupt(self) -> None:
        """For a drill: changes one weight."""
        weights = [weight for weight in self._tensors.trained.values() if weight.numel()]
        victim = weights[len(weights) // 2].detach()
        victim[(0,) * victim.ndim] += 2.0**-4
