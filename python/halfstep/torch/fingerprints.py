"""Checksums by which samples and tensors are known again."""

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch
import xxhash

MAX_DEPTH = 8


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's elements in order, as a row of bytes. It is a view if they lie in order."""
    row = tensor.detach().reshape(-1)
    return (row if row.stride(0) == 1 else row.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )


def _feed(hasher: Any, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        dense = value if value.layout == torch.strided else value.to_dense()
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        hasher.update(bytes_of(dense).cpu().numpy())
    elif isinstance(value, numpy.ndarray) and value.dtype != object:
        hasher.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, os.PathLike):  # Files may move.
        hasher.update(os.fsencode(os.path.basename(value)))
    elif isinstance(value, bytes):
        hasher.update(value)
    elif isinstance(value, str | numbers.Number | numpy.generic | None):
        hasher.update(f"{value},".encode(errors="surrogatepass"))
    elif hasattr(value, "tobytes") and not isinstance(value, numpy.ndarray):  # An image.
        hasher.update(value.tobytes())
    elif depth < MAX_DEPTH:
        if isinstance(value, Mapping):
            parts = sorted(value.items(), key=lambda item: str(item[0]))
        elif isinstance(value, list | tuple | numpy.ndarray):
            parts = list(value)
        else:
            parts = sorted(getattr(value, "__dict__", {}).items())
        hasher.update(f"[{len(parts)}".encode())
        for part in parts:
            _feed(hasher, part, depth + 1)


def fingerprint(values: Iterable[Any]) -> str:
    """A checksum of tensors, arrays, images, numbers and text, and of whatever holds them."""
    hasher = xxhash.xxh3_64()
    for value in values:
        _feed(hasher, value, 0)
    return hasher.hexdigest()


def word_sums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The sum of each tensor's 64-bit words, which any one changed bit changes.

    It runs on the tensors' device at the speed of memory, so it can be taken at every step.
    """
    by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    for place, tensor in enumerate(tensors):
        row = bytes_of(tensor if tensor.layout == torch.strided else tensor.to_dense())
        if row.storage_offset() % 8:
            row = row.clone()
        whole = row.numel() // 8 * 8
        if whole == row.numel() > 0:
            total = row.view(torch.int64).sum()
        else:
            total = row[whole:].sum() + (row[:whole].view(torch.int64).sum() if whole else 0)
        by_device.setdefault(tensor.device, []).append((place, total))
    sums: dict[int, int] = {}
    for entries in by_device.values():
        places, totals = zip(*entries, strict=True)
        sums.update(zip(places, torch.stack(totals).tolist(), strict=True))
    return [sums[place] for place in range(len(sums))]


def checksum_of(sums: list[int]) -> int:
    return xxhash.xxh3_64_intdigest(numpy.array(sums, dtype=numpy.int64).tobytes())
