"""Runs a model with its head on only the places that have a target, and gives logits in FP32."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class _WideProduct(torch.autograd.Function):  # type: ignore[misc]
    """x times the transpose of w, from FP16 to FP32. Logits can share an offset of 1,000 or more,
    where FP16 has steps of 0.5."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, w)
        return torch.mm(x, w.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ w.float().T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, Any]:
        (x, w), narrow = context.saved_tensors, gradient.half()
        wants_x, wants_w = context.needs_input_grad
        return narrow @ w if wants_x else None, narrow.T @ x if wants_w else None


def _apply_head(head: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    if dtype != torch.float16:
        return torch.nn.functional.linear(x, head.weight, head.bias)
    with torch.autocast(kind, enabled=False):
        logits = _WideProduct.apply(x.half(), head.weight.half())
    return logits if head.bias is None else logits + head.bias


@contextlib.contextmanager
def _picking(head: Any, shape: torch.Size, rows: torch.Tensor) -> Iterator[list[bool]]:
    """Yields a list that is not empty once the head has picked. Some models go round their head."""
    calls: list[bool] = []

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        if hidden.shape[:-1] != shape:
            return torch.nn.Linear.forward(head, hidden)
        calls.append(True)
        picked = hidden.flatten(0, 1)
        return _apply_head(head, picked if len(rows) == len(picked) else picked[rows])[None]

    if type(head) is not torch.nn.Linear:
        yield calls
        return
    head.forward = forward
    try:
        yield calls
    finally:
        del head.forward


def logits_at(model: Any, inputs: dict[str, Any], shape: torch.Size, rows: torch.Tensor) -> Any:
    """Returns the logits of the `rows` of a flattened table of `shape`, and the model's outputs.

    Whatever the model does to its head's output, such as capping it, is still done.
    """
    with _picking(model.get_output_embeddings(), shape, rows) as calls:
        outputs = model(**inputs, return_dict=True)
    logits = outputs.logits.flatten(0, -2)
    return (logits if calls else logits[rows]).float(), outputs
