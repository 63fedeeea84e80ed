"""One try at a step: this rank's passes, the sum over all ranks, and the report."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..worker.failures import first_sentence, is_out_of_memory
from ..worker.session import Fields
from .diagnosis import Diagnosis, find_bad_weight, largest, make_fault
from .fingerprints import bytes_of
from .gradients import FIXED_POINT_LIMIT, GradientSum, extremes_of, peak_of
from .group import Group
from .loader import Loader
from .monitor import Monitor, Reading
from .passes import Passes, PassResult, Piece
from .program import Share
from .scores import Scores
from .sources import Span

REQUESTS = ("validate", "checkpoint", "stop")
FLAGS = 3  # That `Attempt.run` sums with the gradients.
# Hooks on every module cost up to a sixth of a pass. The adaptive scale remembers a peak for its
# window, so between such steps the peak of the parameters' gradients is enough.
WATCH_EVERY_STEPS = 25
# Under this, the coordinator takes the peak to mean that the scale is too low.
MIN_USEFUL_PEAK = 1
# The share of a gradient's norm that `reduce_check` allows for rounding.
CHECK_TOLERANCES = {"fp32": 1e-4, "exact": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


def deal(spans: list[Span], group: Group, rotation: int, share_ends: Sequence[int]) -> list[Span]:
    """This rank's run of a step's micro-batches. Low ranks get work first."""
    place = (group.rank + rotation) % group.size
    ends = [0, *(share_ends or range(1, group.size + 1))]
    first, last = (-(-len(spans) * end // ends[-1]) for end in ends[place : place + 2])
    return spans[first:last]


def drill_factors(task: Any, rank: int) -> tuple[float, float]:
    """What multiplies this rank's gradient, and its time, as in common/spec/drills.h."""
    own = [
        d for d in task.drills if d.HasField("factor") and (d.fault == "spike" or d.rank == rank)
    ]
    gradient = math.prod(drill.factor for drill in own if drill.fault != "slow_worker")
    return gradient, math.prod(drill.factor for drill in own if drill.fault == "slow_worker")


@dataclass
class _Ran:
    """What one of the attempt's passes left."""

    piece: Piece
    result: PassResult | None = None
    extremes: list[torch.Tensor] = field(default_factory=list)  # Of its parameters' gradients.
    peak: float = 0


class Attempt:
    """After `run`, `sums` has the gradient and `buffers` the new buffers, for the verdict."""

    def __init__(
        self,
        task: Any,
        spec: Any,
        passes: Passes,
        loader: Loader,
        sums: GradientSum,
        finite_weights: dict[str, torch.Tensor],
    ) -> None:
        self.task, self._spec, self._passes = task, spec, passes
        self._loader, self._sums, self._finite_weights = loader, sums, finite_weights
        self._group, self._source = sums.group, passes.program.train_set
        self._error_factor, self._slowdown = drill_factors(task, self._group.rank)
        own = {
            d.fault for d in task.drills if d.rank == self._group.rank and not d.HasField("factor")
        }
        self.has_corruption_drill = "corrupt_replica" in own
        self._drills = frozenset(own - {"corrupt_replica"})
        self._spans = self._source.spans(task.first_sample, task.samples, task.micro_size)
        self._ran: list[_Ran] = []
        self._scale = task.loss_scale
        interval = min(WATCH_EVERY_STEPS, spec.loss_scale.window or 1)
        is_watched = task.wants_segments or (task.wants_peak and (task.step - 1) % interval == 0)
        self._monitor = Monitor(passes.program.model) if is_watched else None
        self._tracks_peaks = task.wants_peak or sums.is_exact
        self.buffers: list[torch.Tensor] | None = None
        self.grad_norm = math.nan
        self._load_seconds = 0.0

    def prepare(self, requests: dict[str, bool]) -> dict[str, bool]:
        """Loads this rank's micro-batches. Returns the `requests` that any rank has."""
        task, group, source, seed = self.task, self._group, self._source, self._passes.seed
        started = time.perf_counter()
        dealt = deal(self._spans, group, task.rotation, task.share_ends)
        mine = self._spans[:1] if task.is_spot_check else dealt
        ahead = list(dict.fromkeys(mine + dealt))
        for later in range(1, 1 + -(-self._loader.processes // max(1, len(mine)))):
            first = task.first_sample + later * task.samples
            ahead += deal(
                source.spans(first, task.samples, task.micro_size), group, 0, task.share_ends
            )
        self._loader.expect(source, seed, ahead)
        loaded = []
        for span in mine:
            self._passes.program.activity += 1
            if (micro_batch := self._loader.take(source, seed, span)) and micro_batch.targets:
                loaded.append((span, micro_batch))
        self._load_seconds = time.perf_counter() - started

        targets = [0.0] * (self._spans[-1].group + 1)
        asked = [float(requests.get(name, False)) for name in REQUESTS]
        if source.count is None and not self._passes.program.makes_requests:
            for span in self._spans:
                targets[span.group] += span.count
        else:
            for span, micro_batch in loaded:
                targets[span.group] += micro_batch.targets
            totals = group.sum_numbers(targets + asked)
            targets, asked = totals[: len(targets)], totals[len(targets) :]
        for span, micro_batch in loaded:
            share = Share(micro_batch.targets / targets[span.group], len(targets), sum(targets))
            self._ran.append(_Ran(Piece(span, micro_batch, share)))
        if task.scales_sum:
            self._scale *= sum(targets) or 1
        return {name: True for name, ranks in zip(REQUESTS, asked, strict=True) if ranks}

    def run(self) -> Fields:
        """Returns the fields of a Trained message."""
        self._sums.begin(self._scale, self.task.wire_scale)
        started, shortage = time.perf_counter(), None
        try:
            self._run_passes()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            shortage = first_sentence(error)
        scores = self._add_scores() if shortage is None else Scores(False)
        if self._slowdown > 1:
            time.sleep((time.perf_counter() - started) * (self._slowdown - 1))
        limit = FIXED_POINT_LIMIT * self._scale / len(self._spans)
        bad = [
            ran
            for ran in self._ran
            if ran.result is None
            or not math.isfinite(ran.result.loss)
            or not ran.peak < (limit if self._sums.is_exact else math.inf)
        ]
        has_useful_peak = any(ran.peak >= MIN_USEFUL_PEAK for ran in self._ran)
        passed = time.perf_counter()
        any_bad, any_useful_peak, buffers_changed = self._sums.finish(
            [bool(bad), has_useful_peak, self.buffers is not None]
        )
        self.buffers = self._share_buffers() if buffers_changed and not any_bad else None
        norms = self._sums.norms()
        self.grad_norm = math.nan if any_bad else math.hypot(*norms)
        own_loss = {"has_own_loss": self._passes.program.has_own_loss}
        trained = {"scores": scores.fields() | own_loss, "grad_norm": self.grad_norm}
        trained |= {"worked": bool(self._ran), **self._describe_sum(norms)}
        forward = min(self._passes.take_forward_seconds(), passed - started)
        trained["timings"] = {
            "forward_seconds": self._load_seconds + forward,
            "backward_seconds": passed - started - forward,
            "reduce_seconds": time.perf_counter() - passed,
        }
        if shortage is not None:
            return trained | self._describe_shortage(shortage)
        if not math.isfinite(self.grad_norm):
            return trained | self._describe_fault(bad, limit)
        return trained | self._describe_health(any_useful_peak)

    def _run_passes(self) -> None:
        task, sums, program = self.task, self._sums, self._passes.program
        rendezvous = self._group.rendezvous
        with self._passes.precision.using(task.recipe):
            for ran in self._ran:

                def sink(number: int, gradient: torch.Tensor, ran: _Ran = ran) -> None:
                    rendezvous.check()
                    program.activity += 1
                    if self._tracks_peaks:
                        ran.extremes += extremes_of(gradient)
                    if self._error_factor != 1:
                        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                        gradient = gradient * self._error_factor
                    sums.add(number, gradient)

                sums.begin_pass(is_last=ran is self._ran[-1])
                # The step's first micro-batch decides the buffers, on whichever rank it is.
                is_first = ran.piece.span == self._spans[0]
                ran.result = self._passes.train(
                    ran.piece,
                    task.recipe,
                    self._scale,
                    sink,
                    monitor=self._monitor,
                    drills=self._drills,
                    wants_buffers=is_first,
                )
                self.buffers = ran.result.buffers if is_first else self.buffers

    def _add_scores(self) -> Scores:
        scores = Scores(self._sums.is_exact)
        for ran in self._ran:
            ran.peak, ran.extremes, share = peak_of(ran.extremes), [], ran.piece.share
            if (result := ran.result) is not None:
                weight = share.of_step * share.targets
                scores.add(result.loss, result.metrics, weight, ran.piece.loaded.targets)
                scores.processed_tokens += ran.piece.loaded.tokens
        return scores

    def _share_buffers(self) -> list[torch.Tensor]:
        own = self.buffers or list(self._passes.tensors.buffers.values())
        if self._group.size == 1:
            return own
        packed = torch.cat([bytes_of(buffer).to(self._group.device) for buffer in own])
        self._group.broadcast(packed, root=-self.task.rotation % self._group.size)
        parts = packed.split([buffer.nbytes for buffer in own])
        return [
            part.clone().view(buffer.dtype).view(buffer.shape) if buffer.numel() else buffer
            for part, buffer in zip(parts, own, strict=True)
        ]

    def _describe_sum(self, norms: list[float]) -> Fields:
        names = list(self._passes.tensors.trained)
        fields: Fields = {"peak_parameter": names[norms.index(max(norms))]}
        if not math.isfinite(self.grad_norm):
            bad = [name for name, norm in zip(names, norms, strict=True) if not math.isfinite(norm)]
            fields["bad_tensor"] = bad[-1] if bad else fields["peak_parameter"]
        if (wire_peak := self._sums.wire_peak()) is not None:
            fields["wire_peak"] = wire_peak
        if self._sums.own_norm is not None:
            fields["own_norm"] = self._sums.own_norm
        if self.task.wants_parameter_norms and self._group.rank == 0:
            pairs = zip(names, norms, strict=True)
            fields["parameter_norms"] = [{"name": name, "norm": norm} for name, norm in pairs]
        if self.task.wants_locations:
            indices = [index for ran in self._ran for index in ran.piece.loaded.indices]
            fields["locations"] = self._diagnosis().locations(indices)
        return fields

    def _describe_shortage(self, detail: str) -> Fields:
        self._passes.precision.release()
        advice = "make the samples or the model smaller, or train less of it, as with LoRA"
        if self._sums.is_exact and self.task.micro_size > 1:
            advice = "lower batch.micro_size"
        fault = make_fault("out_of_memory", "", detail=detail, advice=advice)
        return {"fault": fault, "scores": {"loss_sum": math.nan}}

    def _diagnosis(self) -> Diagnosis:
        def load(span: Span) -> Any:
            return self._loader.take(self._source, self._passes.seed, span)

        return Diagnosis(self._passes, self.task.recipe, self._scale, self._drills, load)

    def _describe_fault(self, bad: list[_Ran], exact_limit: float) -> Fields:
        """For an attempt in which some rank has had a bad value."""
        if fault := find_bad_weight(self._finite_weights, self.task.recipe):
            return {"fault": fault}
        # Without the peaks, any micro-batch may have had the bad gradient.
        suspects = [ran.piece for ran in (bad if self._tracks_peaks else bad or self._ran)]
        diagnosis = self._diagnosis()
        try:
            fault = diagnosis.find_fault(suspects, measures=self.task.wants_peak)
        except Exception as error:
            if not is_out_of_memory(error):  # Without it the coordinator still names a parameter.
                raise
        if large := [ran for ran in bad if exact_limit <= ran.peak < math.inf and not fault]:
            involved = diagnosis.locations(large[0].piece.loaded.indices)
            magnitude = large[0].peak / self._scale
            fault = make_fault("wire_overflow", "a parameter", magnitude, involved=involved)
        fields: Fields = {} if fault is None else {"fault": fault}
        if self.task.wants_peak and bad:
            fields["stored_peak"] = math.inf if fault is None else fault["magnitude"]
        return fields

    def _describe_health(self, any_useful_peak: bool) -> Fields:
        """For an attempt whose gradient is finite."""
        task, pieces = self.task, [ran.piece for ran in self._ran]
        fields: Fields = {}
        if self._spec.precision.reduce_check and (fault := self._check_sum()):
            fields["fault"] = fault
        if task.wants_peak and pieces:
            peak = max(ran.peak for ran in self._ran)
            watched = self._monitor.gradients() if self._monitor is not None else []
            finite = [reading for reading in watched if reading.is_finite]
            top: Reading | None = largest([Reading("a parameter", 0, peak), *finite])
            if not any_useful_peak:
                top = self._diagnosis().find_peak(pieces)
            if top is not None and top.is_finite:
                fields |= {"stored_peak": top.peak, "peak_tensor": top.name}
        if task.wants_segments and self._monitor is not None and pieces:
            counted = pieces[0] if pieces[0].span == self._spans[0] else None
            fields["segments"] = self._diagnosis().describe_segments(self._monitor, counted)
        return fields

    def _check_sum(self) -> Fields | None:
        """Computes the gradient again, sums it after the backward pass, and compares."""
        tensors = self._passes.tensors
        plain = [torch.zeros(p.shape, device=tensors.device) for p in tensors.trained.values()]

        def sink(number: int, gradient: torch.Tensor) -> None:
            plain[number].add_(gradient.to(plain[number].dtype), alpha=1 / self._scale)

        # Under a monitor if the first passes were, since a compiled model then has other dropout.
        monitor = self._monitor and Monitor(self._passes.program.model)
        with self._passes.precision.using(self.task.recipe):
            for ran in self._ran:
                self._passes.train(ran.piece, self.task.recipe, self._scale, sink, monitor=monitor)
        for tensor in plain:
            self._group.sum(tensor)
        allowed = CHECK_TOLERANCES[self._spec.precision.reduce] * self.grad_norm + 2.0**-36
        for number, name in enumerate(tensors.trained):
            if not (off := float((plain[number] - self._sums.unscaled(number)).norm())) <= allowed:
                detail = f"off by {off:.3g}, where the whole has a norm of {self.grad_norm:.3g}"
                return make_fault("reduce_mismatch", name, detail=detail)
        return None
