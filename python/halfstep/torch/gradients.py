"""Takes each gradient from autograd as it is made, and sums it over passes and workers."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import Invalid
from .group import Group
from .tensors import ModelTensors

WIRE_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "exact": torch.int64}
# Under `reduce: exact` a gradient is a whole number of 2^-44, and a sum must stay under 2^18.
FIXED_POINT_ONE = 2.0**44
FIXED_POINT_LIMIT = 2.0**18

Sink = Callable[[int, torch.Tensor], None]  # Takes a parameter's number, and a gradient of it.


def peak_of(extremes: list[torch.Tensor]) -> float:
    """The largest magnitude among scalars. It is NaN if any is."""
    return float(torch.stack(extremes).abs().max()) if extremes else 0.0


def extremes_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The least and the greatest value, on the device. They carry a NaN through."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return list(torch.aminmax(values.detach())) if values.numel() else []


def _without_factor(hook: Callable[[Any], Any], factor: float, gradient: torch.Tensor) -> Any:
    plain = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / factor
    changed = hook(plain)
    restored = ((plain if changed is None else changed) * factor).to(gradient.dtype)
    # A hook that clips must not hide an overflow.
    return restored if gradient.is_sparse else torch.where(gradient.isfinite(), restored, gradient)


class GradientTap:
    """Passes each gradient to a sink and frees it, so that no second copy of them all is held."""

    def __init__(self, tensors: ModelTensors) -> None:
        self._sink: Sink | None = None
        unwanted = [(None, p) for p in tensors.frozen.values() if p.requires_grad]
        self._parameters = [*enumerate(tensors.trained.values()), *unwanted]
        self._handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._take, number))
            for number, parameter in self._parameters
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def clear(self) -> None:
        for _, parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad = None

    def backward(self, loss: torch.Tensor, factor: float, sink: Sink) -> None:
        """Gives `sink` the gradients of `loss`, times `factor`.

        As in a plain loop, they add to any that the loss function has left in `.grad`, and the
        script's own hooks on parameters see them without the factor.
        """
        left = [(number, p) for number, p in self._parameters if p.grad is not None]
        for _, parameter in left:
            parameter.grad = parameter.grad.detach() * factor
        tables = [p._backward_hooks for _, p in self._parameters if p._backward_hooks]
        hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
        for table, key, hook in hooks:
            table[key] = functools.partial(_without_factor, hook, factor)
        self._sink = sink
        try:
            (loss * factor).backward()
            for number, parameter in left:
                self._take(number, parameter)
        except RuntimeError as error:
            if left and "backward through the graph a second time" in str(error):
                raise Invalid(
                    "the loss function has called backward on the loss that it returns; remove "
                    "that call, and those to the optimizer's step and zero_grad"
                ) from error
            raise
        finally:
            self._sink = None
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook

    def _take(self, number: int | None, parameter: torch.Tensor) -> None:
        if self._sink is not None:
            gradient, parameter.grad = parameter.grad, None
            if number is not None and gradient is not None:
                self._sink(number, gradient)


@dataclass
class _Bucket:
    start: int
    end: int = 0
    members: list[int] = field(default_factory=list)
    awaited: int = 0  # The members whose last gradient has yet to come.


class GradientSum:
    """The gradient of a step, in one buffer, whose buckets are summed while backward runs.

    A bucket leaves once each of its parameters has had as many gradients in the last pass as it has
    ever had in one. A gradient that comes after all is summed in a second round. The buffer ends
    with marks that tell every rank which parameters any has used, and what else it must know.
    """

    ALIGNMENT = 16
    USED, LATE, SPARSE, KINDS_OF_MARK = range(4)

    def __init__(
        self, tensors: ModelTensors, group: Group, reduce: str, bucket_bytes: int, flags: int
    ) -> None:
        self.group, self._parameters = group, list(tensors.trained.values())
        self.is_exact = reduce == "exact"
        count = len(self._parameters)
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in self._parameters))
        self._offsets, self._buckets = [0] * count, [_Bucket(0)]
        end = 0
        for number in reversed(range(count)):  # About the order of the backward pass.
            if (end - self._buckets[-1].start) * dtype.itemsize >= bucket_bytes:
                self._buckets.append(_Bucket(end))
            self._offsets[number] = end
            end += -(-self._parameters[number].numel() // self.ALIGNMENT) * self.ALIGNMENT
            self._buckets[-1].members.append(number)
            self._buckets[-1].end = end
        self._bucket_of = {number: bucket for bucket in self._buckets for number in bucket.members}
        size = end + self.KINDS_OF_MARK * count + flags
        self._sums = torch.zeros(size, dtype=dtype, device=tensors.device)
        has_wire = reduce in WIRE_TYPES and (group.size > 1 or self.is_exact)
        self._wire = (
            torch.zeros_like(self._sums, dtype=WIRE_TYPES[reduce]) if has_wire else self._sums
        )
        self._narrows = has_wire and not self.is_exact
        self._views = self._views_of(self._sums)
        self._slots = self._views_of(self._wire) if self.is_exact else self._views
        self._most_arrivals: list[int] | None = None
        self.begin(1, 1)

    def _views_of(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Each is laid out as its parameter is, which fused optimizers count on."""
        return [
            buffer.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), offset)
            for p, offset in zip(self._parameters, self._offsets, strict=True)
        ]

    @property
    def bytes(self) -> int:
        return int(self._sums.nbytes + (self._wire is not self._sums) * self._wire.nbytes)

    def begin(self, scale: float, wire_scale: float) -> None:
        """Starts an attempt, whose gradients come multiplied by `scale`."""
        count = len(self._parameters)
        self._scale, self._wire_factor = scale, wire_scale / scale
        self.own_norm: float | None = None  # After `finish`: as in the Trained message.
        self._marks = [[0] * count for _ in range(self.KINDS_OF_MARK)]
        self._is_written, self._arrivals = [False] * count, [0] * count
        self._expected = self._most_arrivals or [1] * count
        self._late: dict[int, torch.Tensor] = {}
        self._works: list[Any] = []
        self._wire_extremes: list[torch.Tensor] = []
        self._own_squares: list[torch.Tensor] = []
        self._is_last_pass = False

    def begin_pass(self, is_last: bool) -> None:
        self._note_arrivals()
        self._is_last_pass = is_last
        for bucket in self._buckets if is_last else ():
            bucket.awaited = sum(self._expected[number] > 0 for number in bucket.members)

    def _note_arrivals(self) -> None:
        if any(self._arrivals):
            most = self._most_arrivals or self._arrivals
            self._most_arrivals = list(map(max, most, self._arrivals))
            self._arrivals = [0] * len(self._arrivals)

    def add(self, number: int, gradient: torch.Tensor) -> None:
        """The sink of a GradientTap. It may change `gradient`."""
        self._marks[self.USED][number] = 1
        if gradient.is_sparse:
            self._marks[self.SPARSE][number], gradient = 1, gradient.to_dense()
        if self.is_exact:
            wide = gradient.to(self._sums.dtype)
            self._measure_own(wide.reshape(-1))
            wide = wide * (FIXED_POINT_ONE / self._scale)
            gradient = wide.round_().long()
        bucket, slot = self._bucket_of[number], self._slots[number]
        if self._works and bucket.start < self._buckets[len(self._works)].start:
            self._marks[self.LATE][number] = 1
            self._late[number] = gradient.to(slot.dtype) + self._late.get(number, 0)
        elif self._is_written[number]:
            slot.add_(gradient)
        else:
            slot.copy_(gradient)
            self._is_written[number] = True
        self._arrivals[number] += 1
        if self._is_last_pass and self._arrivals[number] == self._expected[number]:
            bucket.awaited -= 1
            # The last bucket takes the marks with it, and so waits for `finish`.
            while len(self._works) < len(self._buckets) - 1:
                if self._buckets[len(self._works)].awaited:
                    break
                self._launch()

    def _measure_own(self, values: torch.Tensor) -> None:
        if self.group.size > 1:
            self._own_squares.append(torch.dot(values, values))

    def _launch(self) -> None:
        bucket = self._buckets[len(self._works)]
        for number in bucket.members:
            if not self._is_written[number]:
                self._slots[number].zero_()
        if not self.is_exact:
            self._measure_own(self._sums[bucket.start : bucket.end])
        if self._narrows:
            scaled = self._sums[bucket.start : bucket.end].mul_(self._wire_factor)
            self._wire_extremes += extremes_of(scaled)
            self._wire[bucket.start : bucket.end].copy_(scaled)
        end = None if bucket is self._buckets[-1] else bucket.end
        self._works.append(self.group.start_sum(self._wire[bucket.start : end]))

    def finish(self, flags: list[bool]) -> list[bool]:
        """Waits for the sums. Returns for each of `flags` whether any rank has set it."""
        self._note_arrivals()
        count, end = len(self._parameters), self._buckets[-1].end
        self._wire[end:] = torch.tensor([*itertools.chain(*self._marks), *flags])
        while len(self._works) < len(self._buckets):
            self._launch()
        for work in self._works:
            self.group.wait(work)
        marks = self._wire[end:].tolist()
        # A late gradient is not in its bucket, as it would be on a worker that expected it.
        if self._own_squares and (self.is_exact or not self._late):
            self.own_norm = math.sqrt(sum(torch.stack(self._own_squares).tolist())) / self._scale
        self._marks = [
            marks[kind * count : (kind + 1) * count] for kind in range(self.KINDS_OF_MARK)
        ]
        if self._narrows:
            self._sums.copy_(self._wire)
            self._scale *= self._wire_factor
        for number in [number for number in range(count) if self._marks[self.LATE][number]]:
            slot = self._slots[number]
            late = self._late.get(number, slot.new_zeros(())).expand_as(slot).contiguous()
            slot.add_(self.group.sum(late), alpha=self._wire_factor if self._narrows else 1)
        if self.is_exact:
            self._sums.copy_(self._wire).mul_(1 / FIXED_POINT_ONE)
            self._scale = 1
        self._works, self._late = [], {}
        return [bool(mark) for mark in marks[self.KINDS_OF_MARK * count :]]

    def wire_peak(self) -> float | None:
        """The largest value that this rank put on a wire of 16 bits, if there is one."""
        return peak_of(self._wire_extremes) if self._narrows else None

    def norms(self) -> list[float]:
        """After `finish`: the norm of each parameter's unscaled gradient."""
        norms = torch.stack(torch._foreach_norm(self._views)).tolist()
        return [norm / self._scale for norm in norms]

    def unscaled(self, number: int) -> torch.Tensor:
        return self._views[number] / self._scale

    @contextlib.contextmanager
    def installed(self, clip_factor: float) -> Iterator[None]:
        """Within this, `.grad` is the clipped sum, or None for a parameter that no rank used."""
        if (factor := clip_factor / self._scale) != 1:
            self._sums.mul_(factor)
        used, sparse = self._marks[self.USED], self._marks[self.SPARSE]
        for number, (parameter, view) in enumerate(zip(self._parameters, self._views, strict=True)):
            if used[number]:
                gradient = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
                parameter.grad = gradient.to_sparse(1) if sparse[number] else gradient
        try:
            yield
        finally:
            for parameter in self._parameters:
                parameter.grad = None
