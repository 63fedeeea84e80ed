"""Splits nested state into JSON and tensors, so that none of it needs pickle.

In the JSON, a list and a plain value stand for themselves. Any other value is an object of one key:
"tensor", "sparse", "dict", "items" (a dict with other keys than text), "tuple", "set" or "float".
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from ..errors import Invalid


def split(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Returns the JSON of `value`, and adds its tensors to `tensors` under their paths."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, torch.Tensor):
        while path in tensors:  # Keys may have slashes of their own.
            path += "'"
        tensors[path] = value.detach() if value.layout == torch.strided else value.to_dense()
        return {"sparse" if value.is_sparse else "tensor": path}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        items = {k: split(v, f"{path}/{k}".lstrip("/"), tensors) for k, v in value.items()}
        if all(isinstance(key, str) for key in value):
            return {"dict": items}
        return {"items": [[split(key, path, tensors), item] for key, item in items.items()]}
    if isinstance(value, list | tuple | set):
        parts = [split(part, f"{path}/{i}", tensors) for i, part in enumerate(value)]
        kind = "tuple" if isinstance(value, tuple) else "set"
        return parts if isinstance(value, list) else {kind: parts}
    raise Invalid(
        f"{path} is a {type(value).__name__}, but a checkpoint holds only tensors, numbers, text, "
        "and lists and dicts of those"
    )


def join(tree: Any, tensor_at: Callable[[str], Any]) -> Any:
    """The reverse of `split`, with whatever `tensor_at` returns for each tensor's path."""
    if isinstance(tree, list):
        return [join(part, tensor_at) for part in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensor_at(content)
    if kind == "sparse":
        return tensor_at(content).to_sparse(1)
    if kind == "dict":
        return {key: join(item, tensor_at) for key, item in content.items()}
    return {"items": dict, "tuple": tuple, "set": set, "float": float}[kind](
        join(content, tensor_at)
    )
