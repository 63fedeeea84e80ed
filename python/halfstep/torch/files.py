"""Writes safetensors files, and checks them.

The library's own writer needs all the tensors on the host at once, gives no checksum, and hides
the operating system's error.
"""

import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash

from ..errors import Invalid
from ..worker.session import Fields
from .fingerprints import bytes_of

BLOCK_BYTES = 64 << 20
TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def describe_tensor(name: str, tensor: torch.Tensor) -> Fields:
    if tensor.dtype not in TYPE_NAMES:
        raise Invalid(f"{name} is of the type {tensor.dtype}, which safetensors cannot hold")
    return {"dtype": TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}


def empty_tensor(description: Fields, device: torch.device | str) -> torch.Tensor:
    return torch.empty(description["shape"], dtype=TYPES[description["dtype"]], device=device)


def blocks_of(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """The tensors' bytes, brought to the host a block at a time."""
    for tensor in tensors:
        for block in bytes_of(tensor).split(BLOCK_BYTES):
            yield memoryview(block.cpu().numpy())


def read_into(file: BinaryIO, tensor: torch.Tensor) -> torch.Tensor:
    """Fills `tensor`, which lies in order on the host."""
    file.readinto(bytes_of(tensor).numpy())  # type: ignore[attr-defined]
    return tensor


def safetensors_blocks(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    # The widest types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: Fields = {"__metadata__": {"format": "pt", "producer": "halfstep"}}
    offset = 0
    for name in names:
        start, offset = offset, offset + tensors[name].nbytes
        header[name] = describe_tensor(name, tensors[name]) | {"data_offsets": [start, offset]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    yield from blocks_of(tensors[name] for name in names)


def write_file(
    path: Path, blocks: Iterable[bytes | memoryview], on_progress: Callable[[], None]
) -> Fields:
    """Writes and syncs a file. Returns the fields of its Shard message."""
    hasher = xxhash.xxh3_64()
    with path.open("wb") as file:
        for block in blocks:
            hasher.update(block)
            file.write(block)
            on_progress()
        file.flush()
        os.fsync(file.fileno())
        return {"file": path.name, "size_bytes": file.tell(), "xxh3": hasher.hexdigest()}


def hash_file(path: Path, on_progress: Callable[[], None]) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
            on_progress()
    return hasher.hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
