"""A PyTorch worker's checkpoints: state.json, and a safetensors file from each rank."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..errors import Invalid
from ..worker.failures import DATA_LOSS, TaskError
from ..worker.session import Fields
from .files import hash_file, safetensors_blocks, sync, write_file
from .precision import Swaps
from .state import Snapshot
from .tensors import ModelTensors

FORMAT_VERSION = 1
STATE_FILE = "state.json"


def share_of(snapshot: Snapshot, rank: int, size: int) -> Snapshot:
    """The tensors that this rank writes. Each goes to the rank that has the fewest bytes so far."""
    loads, own = [0] * size, {}
    for name, tensor in sorted(snapshot.tensors.items(), key=lambda e: (-e[1].nbytes, e[0])):
        # Ranks agree on these. Any other tensor is known only to the rank whose tree names it.
        is_shared = name.startswith(("master/", "frozen/", "optimizer/"))
        writer = loads.index(min(loads)) if is_shared else 0
        loads[writer] += tensor.nbytes * is_shared
        if writer == rank:
            own[name] = tensor
    return Snapshot(snapshot.tree if rank == 0 else None, own)


def write_share(
    share: Snapshot, folder: Path, rank: int, on_progress: Callable[[], None]
) -> list[Fields]:
    """Returns the files as Shard messages."""
    folder.mkdir(parents=True, exist_ok=True)
    shards = []
    if share.tensors:
        blocks = safetensors_blocks(share.tensors)
        shards.append(write_file(folder / f"rank-{rank}.safetensors", blocks, on_progress))
    if share.tree is not None:
        text = json.dumps({"format_version": FORMAT_VERSION, "state": share.tree})
        shards.append(write_file(folder / STATE_FILE, [text.encode()], on_progress))
    sync(folder)
    return shards


class Checkpoint:
    """A checkpoint whose files have the checksums that its manifest gives."""

    def __init__(self, folder: Path, on_progress: Callable[[], None]) -> None:
        try:
            shards = json.loads((folder / "manifest.json").read_bytes())["shards"]
            for shard in shards:
                if hash_file(folder / shard["file"], on_progress) != shard["xxh3"]:
                    why = "its checksum is not the manifest's"
                    raise TaskError(DATA_LOSS, f"{folder / shard['file']} is damaged: {why}")
        except FileNotFoundError as error:
            if not folder.is_dir():
                raise Invalid(
                    f"this worker does not see {folder}; mount the coordinator's volume at the "
                    "same path on every worker"
                ) from None
            raise TaskError(DATA_LOSS, f"{error.filename} is missing") from None
        names = [shard["file"] for shard in shards]
        if STATE_FILE not in names:
            raise Invalid(f"{folder} is a checkpoint of the native engine, which alone can load it")
        stored = json.loads((folder / STATE_FILE).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise Invalid(
                f"{folder / STATE_FILE} has format {stored['format_version']}, but this release "
                f"reads up to {FORMAT_VERSION}; use a later Halfstep"
            )
        self.tree: Any = stored["state"]
        self._on_progress = on_progress
        self._paths: dict[str, Path] = {}
        for path in (folder / name for name in names if name != STATE_FILE):
            with safe_open(path, "pt") as file:
                self._paths |= dict.fromkeys(file.keys(), path)

    def has(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str) -> torch.Tensor:
        self._on_progress()
        # Opened for each tensor, since what has been read of a mapped file stays in memory.
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name).clone()


def mean_weights(checkpoints: list[Checkpoint], tensors: ModelTensors) -> Swaps:
    """The mean of each stored weight and buffer. Whole numbers are the first checkpoint's."""
    swaps = []
    for section, own in tensors.stored().items():
        for name, tensor in own.items():
            if not checkpoints or not checkpoints[0].has(key := f"{section}/{name}"):
                continue
            mean = checkpoints[0].read(key)
            if mean.is_floating_point() and len(checkpoints) > 1:
                others = (checkpoint.read(key) for checkpoint in checkpoints[1:])
                mean = sum(others, start=mean.double()) / len(checkpoints)
            if mean.shape == tensor.shape:
                swaps.append((tensor, torch.empty_like(tensor).copy_(mean)))
    return swaps
