"""Repeats passes under a Monitor, to say where a bad value began and how well FP16 was used."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..worker.failures import is_out_of_memory
from ..worker.session import Fields
from .gradients import extremes_of, peak_of
from .monitor import Monitor, Reading, label_of
from .passes import Passes, Piece
from .precision import FP16_MAX, FP16_RECIPES
from .sources import MicroBatch, Span

MAX_INVOLVED = 16
MAX_SAMPLES_TRIED = 512
# The least value that FP16 rounds to infinity.
FP16_OVERFLOW = 65520.0
# A gradient that overflowed still has most of its bits at a scale that is lower by this.
SCALE_STRIDE = 2.0**12
MAX_STRIDES = 4


def make_fault(cause: str, tensor: str, magnitude: float = math.nan, **more: Any) -> Fields:
    return {"cause": f"CAUSE_{cause.upper()}", "tensor": tensor, "magnitude": magnitude, **more}


def largest(readings: list[Reading]) -> Reading:
    """A reading that is not finite is the largest."""
    return max(
        readings, key=lambda r: r.peak if r.is_finite else math.inf, default=Reading("", 0, 0)
    )


def find_bad_weight(weights: dict[str, torch.Tensor], recipe: str) -> Fields | None:
    for name, weight in weights.items():
        peak = peak_of(extremes_of(weight))
        if not math.isfinite(peak):
            return make_fault("non_finite_weight", name, peak)
        if recipe in FP16_RECIPES and peak >= FP16_OVERFLOW:
            return make_fault("weight_too_large", name, peak)
    return None


class Diagnosis:
    """For the pieces of one attempt. Call it outside `precision.using`."""

    def __init__(
        self,
        passes: Passes,
        recipe: str,
        scale: float,
        drills: frozenset[str],
        load: Callable[[Span], MicroBatch | None],
    ) -> None:
        self._passes, self._recipe, self._scale = passes, recipe, scale
        self._drills, self._load = drills - {"out_of_memory"}, load
        self._names = list(passes.tensors.trained)

    def _replay(self, piece: Piece, recipe: str, scale: float, monitor: Monitor) -> float:
        def sink(number: int, gradient: torch.Tensor) -> None:
            monitor.note_gradient(self._names[number], gradient)

        with self._passes.precision.using(recipe):
            passed = self._passes.train(
                piece, recipe, scale, sink, monitor=monitor, drills=self._drills
            )
        return float(passed.loss)

    def _largest_gradient(self, piece: Piece, recipe: str, scale: float) -> Reading:
        monitor = Monitor(self._passes.program.model)
        self._replay(piece, recipe, scale, monitor)
        return largest(monitor.gradients())

    def find_fault(self, pieces: list[Piece], measures: bool) -> Fields | None:
        """The first forward fault; or else the first overflow, with the size of the largest."""
        overflows = []
        for piece in pieces:
            monitor = Monitor(self._passes.program.model)
            if not math.isfinite(self._replay(piece, self._recipe, self._scale, monitor)):
                return self._forward_fault(piece, monitor.outputs())
            if bad := next((r for r in monitor.gradients() if not r.is_finite), None):
                overflows.append((piece, bad))
        if not overflows:
            return None
        sizes = (
            [self._measure_overflow(piece) for piece, _ in overflows] if measures else [math.inf]
        )
        indices = [index for piece, _ in overflows for index in piece.loaded.indices]
        involved = self.locations(indices)
        return make_fault("gradient_overflow", overflows[0][1].name, max(sizes), involved=involved)

    def _measure_overflow(self, piece: Piece) -> float:
        for strides in range(1, MAX_STRIDES + 1):
            ratio = SCALE_STRIDE**strides
            if (top := self._largest_gradient(piece, self._recipe, self._scale / ratio)).is_finite:
                # What overflowed may have been within a module, where no hook sees it.
                return max(top.peak * ratio, FP16_OVERFLOW)
        return math.inf

    def _forward_fault(self, piece: Piece, outputs: list[Reading]) -> Fields:
        bad = [reading for reading in outputs if not reading.is_finite]
        # Minus infinity alone is often a mask.
        first = next((r for r in bad if not r.high < math.inf), bad[0] if bad else None)
        name = "loss" if first is None else first.name
        overflowed = name != "loss" and first is not None and not math.isnan(first.high)
        involved = self.locations(self._find_bad_samples(piece) or piece.loaded.indices)
        cause = "forward_overflow" if overflowed else "forward_nan"
        return make_fault(cause, name, involved=involved)

    def _find_bad_samples(self, piece: Piece) -> list[int]:
        """The samples whose loss is not finite when each is scored alone."""
        found: list[int] = []
        first = piece.span.first
        with self._passes.evaluating(self._recipe), torch.compiler.set_stance("force_eager"):
            for position in range(first, first + min(piece.span.count, MAX_SAMPLES_TRIED)):
                span = Span(position, 1, history=piece.span.history)
                try:
                    if (alone := self._load(span)) is None or alone.targets == 0:
                        continue
                    loss = self._passes.score(Piece(span, alone, piece.share), self._recipe).loss
                except Exception:
                    return []  # Some losses need more than one sample.
                if not math.isfinite(loss):
                    found += alone.indices
                if len(found) == MAX_INVOLVED:
                    break
        return found

    def locations(self, indices: list[int]) -> list[Fields]:
        return list(map(self._passes.program.train_set.locate, indices[:MAX_INVOLVED]))

    def find_peak(self, pieces: list[Piece]) -> Reading | None:
        """The largest gradient of any tensor. None if all would be zero at any scale."""
        top = largest([self._largest_gradient(p, self._recipe, self._scale) for p in pieces])
        # BF16 has the range to show what FP16 has flushed.
        if top.peak == 0 and not any(self._largest_gradient(p, "bf16", 1).peak for p in pieces):
            return None
        return top

    def describe_segments(self, watched: Monitor, counted: Piece | None) -> list[Fields]:
        """As SegmentStats messages. Flushed gradients are counted in a BF16 pass over `counted`."""
        is_fp16 = self._recipe in FP16_RECIPES
        counter = Monitor(self._passes.program.model, counts_small_at=self._scale)
        try:
            if is_fp16 and counted is not None:
                self._replay(counted, "bf16", 1, counter)
        except Exception as error:
            # Statistics are not worth a step, and not every model or device can run in BF16.
            if not isinstance(error, RuntimeError | TypeError) and not is_out_of_memory(error):
                raise
        limit = FP16_MAX if is_fp16 else torch.finfo(torch.float32).max
        segments = {
            name: {"name": name, "nonzero": 0, "flushed": 0}
            | dict.fromkeys(("activation_headroom", "gradient_headroom"), math.inf)
            for name in self._passes.segments
        }

        def segment_of(path: str) -> Any:
            name = label_of(path)
            while name and name not in segments:
                name = name.rpartition(".")[0]
            return segments.get(name or "model")

        for key, readings in (
            ("activation_headroom", watched.outputs()),
            ("gradient_headroom", watched.gradients()),
        ):
            for reading in readings:
                if (segment := segment_of(reading.name)) and 0 < reading.peak < math.inf:
                    segment[key] = min(segment[key], math.log2(limit / reading.peak))
        for name, nonzero, flushed in counter.small:
            if segment := segment_of(name):
                segment["nonzero"] += nonzero
                segment["flushed"] += flushed
        return list(segments.values())
