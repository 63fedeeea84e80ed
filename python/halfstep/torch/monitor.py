"""Watches the outputs of a model's modules, and their gradients, for one pass at a time."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .gradients import extremes_of
from .tensors import plain_name, uncompiled

MAX_SEGMENTS = 256
CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
SMALLEST_FP16 = 2.0**-25  # A smaller value rounds to zero.


def label_of(path: str) -> str:
    """Names a module for people. The layers of a top-level `nn.Sequential` have only numbers."""
    path = plain_name(path)
    return f"model.{path}" if path[:1].isdigit() else path or "model"


def find_segments(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Cuts a model into the parts that statistics name: its blocks, and the layers around them."""

    def cut(prefix: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, child in module.named_children():
            child = uncompiled(child)
            has_blocks = any(isinstance(part, torch.nn.ModuleList) for part in child.modules())
            is_block = isinstance(module, CONTAINERS) and not isinstance(child, CONTAINERS[:2])
            if (has_blocks or isinstance(child, CONTAINERS)) and not is_block:
                yield from cut(f"{prefix}{name}.", child)
            elif next(child.parameters(), None) is not None:
                yield prefix + name, child

    root = uncompiled(model)
    found = {label_of(path): part for path, part in cut("", root) if _takes_hooks(part)}
    return dict(list(found.items())[:MAX_SEGMENTS]) or {"model": root} if _takes_hooks(root) else {}


def _takes_hooks(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def floating_tensors(output: Any) -> list[torch.Tensor]:
    return [
        leaf
        for leaf in tree_leaves(output)
        if isinstance(leaf, torch.Tensor)
        and leaf.is_floating_point()
        and leaf.layout == torch.strided
        and leaf.numel() > 0
    ]


@contextlib.contextmanager
def hooks() -> Iterator[list[Any]]:
    """Yields a list for the handles of hooks. Compiled code would not call them, so none runs."""
    handles: list[Any] = []
    try:
        with torch.compiler.set_stance("force_eager"):
            yield handles
    finally:
        for handle in handles:
            handle.remove()


@dataclass(frozen=True)
class Reading:
    """The range of one tensor."""

    name: str  # Of a parameter, or of the module that has the tensor as its output.
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


def _read(noted: list[tuple[str, list[torch.Tensor]]]) -> list[Reading]:
    """Brings them all from the device at once."""
    if not noted:
        return []
    device = noted[0][1][0].device
    rows = [value.to(device, torch.float64) for _, extremes in noted for value in extremes]
    pairs = torch.stack(rows).view(-1, 2).tolist()
    return [Reading(name, *pair) for (name, _), pair in zip(noted, pairs, strict=True)]


class Monitor:
    """Gathers readings in the order in which the pass makes the tensors."""

    def __init__(self, model: torch.nn.Module, counts_small_at: float | None = None) -> None:
        """At the scale `counts_small_at`, it also counts the gradients that FP16 would flush."""
        self._model, self._small_scale = model, counts_small_at
        self._outputs: list[tuple[str, list[torch.Tensor]]] = []
        self._gradients: list[tuple[str, list[torch.Tensor]]] = []
        self._handles: list[Any] = []
        self.small: list[tuple[str, int, int]] = []  # A name, its non-zero values, and the flushed.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with hooks() as self._handles:
            for name, module in self._model.named_modules():
                if _takes_hooks(module) and module is uncompiled(module):
                    hook = functools.partial(self._on_forward, label_of(name))
                    self._handles.append(module.register_forward_hook(hook))
            yield

    def _on_forward(self, name: str, module: Any, inputs: Any, output: Any) -> None:
        for tensor in floating_tensors(output):
            self.watch(name, tensor)

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        self._outputs.append((name, extremes_of(tensor)))
        # The gradient of a loss in FP32 is the loss scale itself, which FP16 never has to hold.
        if tensor.requires_grad and (tensor.numel() > 1 or tensor.dtype == torch.float16):
            self._handles.append(tensor.register_hook(functools.partial(self._on_backward, name)))

    def _on_backward(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        self.note_gradient(name, gradient)
        if self._small_scale is not None and gradient.dtype == torch.bfloat16:
            nonzero = int(gradient.count_nonzero())
            kept = int((gradient.abs() > SMALLEST_FP16 / self._small_scale).count_nonzero())
            self.small.append((name, nonzero, nonzero - kept))

    def note_gradient(self, name: str, gradient: torch.Tensor) -> None:
        if extremes := extremes_of(gradient):
            self._gradients.append((name, extremes))

    def outputs(self) -> list[Reading]:
        return _read(self._outputs)

    def gradients(self) -> list[Reading]:
        return _read(self._gradients)


class Drill:
    """Plants a fault in the output of the middle segment, for the ordinary detection to find."""

    def __init__(self, segments: dict[str, torch.nn.Module], faults: set[str]) -> None:
        self._later_half = list(segments.values())[len(segments) // 2 :]
        self._faults = faults
        self._victim: torch.nn.Module | None = None

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        with hooks() as handles:
            handles += [part.register_forward_hook(self._on_forward) for part in self._later_half]
            yield

    def _on_forward(self, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        tensors = floating_tensors(output)
        if self._victim is None and tensors and tensors[0].requires_grad:
            self._victim = module
        if module is not self._victim:
            return None
        return tree_map_only(
            torch.Tensor, lambda t: self._plant(t) if t is tensors[0] else t, output
        )

    def plant_in_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """For a model none of whose later segments has run."""
        return loss if self._victim is not None else self._plant(loss)

    def _plant(self, tensor: torch.Tensor) -> torch.Tensor:
        if "out_of_memory" in self._faults:
            torch.empty(1 << 50, dtype=torch.uint8, device=tensor.device)
        planted = tensor * (math.nan if "forward_nan" in self._faults else 1)
        if "gradient_overflow" in self._faults and planted.requires_grad:
            planted.register_hook(lambda gradient: torch.full_like(gradient, math.inf))
        return planted
