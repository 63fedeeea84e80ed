"""Puts a model's tensors in a recipe's types for a while, and leaves their values untouched."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import Invalid
from .batches import SIXTEEN_BITS
from .tensors import ModelTensors, plain_name, uncompiled

AUTOCAST_TYPES = {"fp16_autocast": torch.float16, "bf16": torch.bfloat16}
FP16_RECIPES = ("fp16", "fp16_autocast")
FP16_MAX = 65504.0

Swaps = list[tuple[torch.Tensor, torch.Tensor]]


@contextlib.contextmanager
def swapped(swaps: Swaps) -> Iterator[None]:
    """Gives each tensor the other's contents. It stays the same object, so ties and hooks hold."""
    held = [(tensor, tensor.data) for tensor, _ in swaps]
    for tensor, contents in swaps:
        tensor.data = contents
    try:
        yield
    finally:
        for tensor, contents in held:
            tensor.data = contents


def _kept_in_fp32(tensors: ModelTensors) -> set[int]:
    """Running statistics and rotary frequencies need FP32, and some models say what else does."""
    kept = {id(buffer) for name, buffer in tensors.buffers.items() if name.endswith("inv_freq")}
    named = set(getattr(uncompiled(tensors.model), "_keep_in_fp32_modules", None) or ())
    for name, module in tensors.model.named_modules():
        if isinstance(module, torch.nn.modules.batchnorm._NormBase) or named & {*name.split(".")}:
            kept.update(map(id, (*module.parameters(), *module.buffers())))
    return kept


class Precision:
    """A pass gets copies of the buffers, so that only a verdict changes the real ones."""

    def __init__(self, tensors: ModelTensors) -> None:
        self._tensors = tensors
        self._kept = _kept_in_fp32(tensors)
        self._recipe = ""  # That the copies are for.
        self._trained: Swaps = []
        self._frozen: Swaps = []
        self._buffers: Swaps = []
        self._originals: list[torch.Tensor] = []  # The real buffers, while the copies stand in.
        # Where each module keeps its buffers. Rotary frequencies are a cache of the module's own.
        self._slots = [
            (f"{plain_name(path)}.{key}".lstrip("."), module, key, buffer)
            for path, module in tensors.model.named_modules()
            for key, buffer in module._buffers.items()
            if not key.endswith("inv_freq")
        ]
        # oneDNN has no LSTM in 16 bits for most processors, and PyTorch asks it even so.
        self._avoids_onednn = tensors.device.type == "cpu" and any(
            isinstance(module, torch.nn.LSTM) for module in tensors.model.modules()
        )

    def _type_of(self, tensor: torch.Tensor, recipe: str, is_buffer: bool) -> torch.dtype:
        if recipe == "fp16" and tensor.is_floating_point() and id(tensor) not in self._kept:
            return torch.float16
        # A frozen matrix that autocast would narrow again can stay as it is.
        fits = tensor.dtype == AUTOCAST_TYPES.get(recipe) and tensor.ndim > 1 and not is_buffer
        return torch.float32 if tensor.dtype in SIXTEEN_BITS and not fits else tensor.dtype

    def _copies(self, tensors: dict[str, torch.Tensor], recipe: str, is_buffer: bool) -> Swaps:
        types = [(t, self._type_of(t, recipe, is_buffer)) for t in tensors.values()]
        return [(t, t.detach().to(to, copy=True)) for t, to in types if is_buffer or to != t.dtype]

    def release(self) -> None:
        """Frees the copies."""
        self._recipe, self._trained, self._frozen, self._buffers = "", [], [], []

    @property
    def copy_bytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._trained + self._frozen)

    @contextlib.contextmanager
    def using(self, recipe: str) -> Iterator[None]:
        """Within this, the model computes in `recipe` and its buffers are copies."""
        if recipe != self._recipe:
            self.release()
            self._trained = self._copies(self._tensors.trained, recipe, is_buffer=False)
            self._frozen = self._copies(self._tensors.frozen, recipe, is_buffer=False)
            self._buffers = self._copies(self._tensors.buffers, recipe, is_buffer=True)
            self._recipe = recipe
        else:
            for master, copy in self._trained + (
                self._frozen if self._tensors.stored_frozen else []
            ):
                copy.copy_(master.detach())
        self._originals = [buffer.data for buffer, _ in self._buffers]
        had_onednn = torch.backends.mkldnn.enabled
        with swapped(self._trained + self._frozen + self._buffers):
            try:
                torch.backends.mkldnn.enabled &= not (self._avoids_onednn and recipe != "fp32")
                yield
            finally:
                torch.backends.mkldnn.enabled = had_onednn
                self._rebind()

    def autocast(self) -> Any:
        """Enter it for each pass, since it caches the weights that it has cast."""
        dtype = AUTOCAST_TYPES.get(self._recipe)
        return torch.autocast(self._tensors.device.type, dtype, enabled=dtype is not None)

    def _assigned(self) -> list[tuple[str, torch.nn.Module, str, Any]]:
        """The slots in which a module has put another tensor, but for caches that have grown."""
        slots = []
        for slot in self._slots:
            _, module, key, buffer = slot
            if (now := module._buffers[key]) is buffer:
                continue
            fits = now is not None and buffer is not None and now.shape == buffer.shape
            if fits or key not in module._non_persistent_buffers_set:
                slots.append(slot)
        return slots

    def _assigned_values(self) -> dict[int, torch.Tensor]:
        values = {}
        for name, module, key, buffer in self._assigned():
            now = values[id(buffer)] = module._buffers[key]
            if now is None or buffer is None or now.shape != buffer.shape:
                raise Invalid(
                    f"training changes the shape of the buffer {name}; give it its final shape "
                    "first, or if it is a cache register it with persistent=False"
                )
        return values

    def _rebind(self) -> None:
        for _, module, key, buffer in self._assigned():
            module._buffers[key] = buffer

    def take_assigned_buffers(self) -> None:
        """Outside `using`: keeps the values of tensors that were put in buffers' places."""
        assigned = self._assigned_values()
        for buffer in self._tensors.buffers.values() if assigned else ():
            buffer.detach().copy_(assigned.get(id(buffer), buffer).detach())
        self._rebind()

    def reset_buffers(self) -> None:
        """Within `using`: undoes what earlier passes did to the buffers."""
        self._rebind()
        for (buffer, copy), original in zip(self._buffers, self._originals, strict=True):
            buffer.data = copy.copy_(original)

    def changed_buffers(self) -> list[torch.Tensor] | None:
        """Within `using`: all buffers in their own types, if a pass has changed any."""
        assigned = self._assigned_values()
        values, differences = [], []
        for (name, buffer), (_, copy), original in zip(
            self._tensors.buffers.items(), self._buffers, self._originals, strict=True
        ):
            now = assigned.get(id(buffer), buffer)
            if now.shape != original.shape:
                raise Invalid(
                    f"the forward pass resizes the buffer {name}; give it its final shape"
                )
            values.append(now.detach().to(original.device))
            differences.append(
                (values[-1] != original.to(copy.dtype)).any().to(self._tensors.device)
            )
        # One read for them all, since each would make the host wait for a GPU.
        changed = torch.stack(differences).tolist() if differences else []
        if not any(changed):
            return None
        return [
            value.to(original, copy=True) if has_changed else original
            for value, original, has_changed in zip(values, self._originals, changed, strict=True)
        ]
