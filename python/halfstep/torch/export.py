"""Has a program write its model, and makes the files durable."""

import shutil
from pathlib import Path

import torch

from ..worker.session import Fields
from .files import hash_file, sync
from .program import Program

EXPORT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STAGED_ADAPTER = ".adapter"  # The subfolder for a PEFT adapter that goes beside the model.


def export_model(program: Program, folder: Path, dtype: str) -> Fields:
    """Returns the fields of a Saved message. `dtype` is export.dtype."""
    folder.mkdir(parents=True, exist_ok=True)
    program.save(folder, EXPORT_TYPES.get(dtype))
    # The safetensors library makes files that only their owner can read.
    ordinary = folder / ".mode"
    ordinary.touch()
    for path in folder.rglob("*.safetensors"):
        shutil.copymode(ordinary, path)
    ordinary.unlink()
    for path in (*folder.rglob("*"), folder):
        sync(path)

    def list_files(place: Path) -> list[Fields]:
        files = sorted(path for path in place.glob("*") if path.is_file())
        return [{"name": path.name, "xxh3": hash_file(path, program.tick)} for path in files]

    return {
        "exported_files": list_files(folder),
        "adapter_files": list_files(folder / STAGED_ADAPTER),
    }
