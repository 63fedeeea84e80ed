"""Brings a collated batch to the device and to a recipe's type."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def copy_batch(batch: Any, device: torch.device, to_half: bool) -> Any:
    """Returns a copy that the script may change, since the batch may be needed again."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = torch.float32 if value.dtype in SIXTEEN_BITS else value.dtype
            if to_half and value.is_floating_point():
                dtype = torch.float16
            return value.to(device, dtype, copy=True)
        if isinstance(value, PackedSequence):  # Its sizes must stay on the CPU.
            return value.to(device)._replace(data=convert(value.data))
        if isinstance(value, tuple):
            items = map(convert, value)
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, MutableMapping):
            mapping = copy.copy(value)
            for key, item in value.items():
                mapping[key] = convert(item)
            return mapping
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            record = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(record, field.name, convert(getattr(value, field.name)))
            return record
        own = copy.deepcopy(value)
        if callable(getattr(own, "to", None)) and (moved := own.to(device)) is not None:
            own = moved
        for name, item in getattr(own, "__dict__", {}).items():
            if isinstance(item, torch.Tensor):
                vars(own)[name] = convert(item)
        return own

    return convert(batch)
