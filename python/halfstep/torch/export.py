"""Writes the model for use without Halfstep."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from ..worker.session import Fields
from .files import hash_file, safetensors_blocks, sync, write_file
from .precision import swapped
from .program import Program
from .tensors import ModelTensors, plain_name, uncompiled

EXPORT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def export_model(
    program: Program,
    tensors: ModelTensors,
    folder: Path,
    dtype: str,
    on_progress: Callable[[], None],
) -> list[Fields]:
    """Returns the files as ExportedFile messages. With no `dtype`, the weights keep their types."""
    folder.mkdir(parents=True, exist_ok=True)
    model = uncompiled(program.model)
    parameters = [p for p in (tensors.trained | tensors.frozen).values() if p.is_floating_point()]
    narrowed = [(p, p.detach().to(EXPORT_TYPES[dtype])) for p in parameters if dtype]
    with swapped(narrowed):
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(str(folder))
        else:
            weights = {
                plain_name(name): tensor
                for name, tensor in model.state_dict().items()
                if isinstance(tensor, torch.Tensor)
            }
            write_file(folder / "model.safetensors", safetensors_blocks(weights), on_progress)
    program.save_companions(folder)
    # The safetensors library makes files that only their owner can read.
    ordinary = folder / ".mode"
    ordinary.touch()
    for path in folder.rglob("*.safetensors"):
        shutil.copymode(ordinary, path)
    ordinary.unlink()
    for path in (*folder.rglob("*"), folder):
        sync(path)
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [{"name": path.name, "xxh3": hash_file(path, on_progress)} for path in files]
