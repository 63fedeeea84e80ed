"""One forward and backward pass over a micro-batch, which gives the same bits when repeated."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..errors import Invalid
from .batches import copy_batch
from .gradients import GradientTap, Sink
from .monitor import Drill, Monitor, find_segments
from .precision import Precision
from .program import Program, Share
from .seeds import reseed
from .sources import MicroBatch, Span
from .tensors import ModelTensors, uncompiled

MAX_METRICS = 64


@dataclass(frozen=True)
class Piece:
    """A micro-batch, with its place in the step."""

    span: Span
    loaded: MicroBatch
    share: Share


@dataclass(frozen=True)
class PassResult:
    loss: torch.Tensor
    metrics: dict[str, Any]  # Numbers, or tensors that have one.
    buffers: list[torch.Tensor] | None = None  # If they were asked for, and have changed.


def _unpack(returned: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    loss, metrics = returned if is_pair else (returned, {})
    if not isinstance(loss, torch.Tensor) or not isinstance(metrics, Mapping):
        raise Invalid(
            f"the loss function returned a {type(returned).__name__}, but must return the loss as "
            "a tensor, or that and a dict of metrics"
        )
    if loss.numel() != 1:
        raise Invalid(f"the loss has the shape {list(loss.shape)}, but must be the batch's mean")
    if len(metrics) > MAX_METRICS:
        raise Invalid(f"the loss function named {len(metrics)} metrics; the limit is {MAX_METRICS}")
    values = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name in ("", "loss"):
            raise Invalid(f'{name!r} cannot name a metric; choose a text other than "loss"')
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise Invalid(f"the metric {name} has {value.numel()} values, but must be their mean")
        values[name] = value.detach() if isinstance(value, torch.Tensor) else float(value)
    return loss.reshape(()), values


class Passes:
    """Runs a program's model. Call `train` and `score` within `precision.using`."""

    def __init__(self, program: Program, tensors: ModelTensors) -> None:
        self.program, self.tensors = program, tensors
        self.precision = Precision(tensors)
        self.segments = find_segments(program.model)
        self.seed = 0
        self._forward_seconds = 0.0
        self._scores_with_gradients = False
        self._tap = GradientTap(tensors)
        self._undo_recomputation: list[Callable[[], None]] | None = None

    def close(self) -> None:
        self._tap.close()
        self.precision.release()
        for undo in self._undo_recomputation or ():
            undo()

    def take_forward_seconds(self) -> float:
        """The host's time in the forward passes of `train`, since the last call."""
        seconds, self._forward_seconds = self._forward_seconds, 0.0
        return seconds

    def recompute(self) -> None:
        """Turns gradient checkpointing on, until `close`."""
        if self._undo_recomputation is not None:
            return
        self._undo_recomputation = []
        model = uncompiled(self.program.model)
        if getattr(model, "supports_gradient_checkpointing", False):
            if not model.is_gradient_checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
                self._undo_recomputation.append(model.gradient_checkpointing_disable)
            return
        for segment in self.segments.values():
            # A second run would see the buffers that the first has changed.
            has_state = any(
                next(part.buffers(recurse=False), None) is not None
                for part in segment.modules()
                if not isinstance(part, torch.nn.modules.batchnorm._NormBase)
            )
            if not has_state and "forward" not in vars(segment):
                segment.forward = functools.partial(
                    checkpoint, segment.forward, use_reentrant=False
                )
                self._undo_recomputation.append(functools.partial(delattr, segment, "forward"))

    @contextlib.contextmanager
    def evaluating(self, recipe: str) -> Iterator[None]:
        """Within this, the model is in evaluation mode and in `recipe`, and has no gradients."""
        modes = [(module, module.training) for module in self.program.model.modules()]
        self.program.model.eval()
        try:
            with self.precision.using(recipe), self.precision.autocast(), torch.no_grad():
                self.precision.reset_buffers()
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _forward(self, piece: Piece, recipe: str, purpose: str) -> tuple[Any, dict[str, Any]]:
        self.program.activity += 1
        batch = copy_batch(piece.loaded.batch, self.tensors.device, to_half=recipe == "fp16")
        reseed(self.seed, purpose, piece.span.first, self.tensors.device)
        return _unpack(self.program.loss(batch, piece.share))

    def score(self, piece: Piece, recipe: str) -> PassResult:
        """A forward pass alone, within `evaluating`."""
        try:
            with torch.set_grad_enabled(self._scores_with_gradients):
                loss, metrics = self._forward(piece, recipe, "score")
        except RuntimeError as error:
            # A loss may take a gradient itself, as a gradient penalty does.
            if self._scores_with_gradients or "require" not in str(error):
                raise
            self._scores_with_gradients = True
            return self.score(piece, recipe)
        self._tap.clear()
        return PassResult(loss.detach(), metrics)

    def train(
        self,
        piece: Piece,
        recipe: str,
        scale: float,
        sink: Sink,
        *,
        monitor: Monitor | None = None,
        drills: frozenset[str] = frozenset(),
        wants_buffers: bool = False,
    ) -> PassResult:
        """Gives `sink` the gradients of the piece's part of the step's loss, times `scale`."""
        self.precision.reset_buffers()
        self._tap.clear()
        drill = Drill(self.segments, set(drills)) if drills else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            if drill is not None:
                stack.enter_context(drill.armed())
            if monitor is not None:
                stack.enter_context(monitor.watching())
            started = time.perf_counter()
            with self.precision.autocast():
                loss, metrics = self._forward(piece, recipe, "pass")
            self._forward_seconds += time.perf_counter() - started
            if drill is not None:
                loss = drill.plant_in_loss(loss)
            if monitor is not None:
                monitor.watch("loss", loss)
            # Before the backward pass, in which gradient checkpointing would change them again.
            buffers = self.precision.changed_buffers() if wants_buffers else None
            wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
            self._tap.backward(wide, scale * piece.share.of_step, sink)
        return PassResult(wide.detach(), metrics, buffers)
